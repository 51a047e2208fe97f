"""An error that depends on values is seen: where its result is read, at a later step, at a save, or at exit."""

import pickle
import subprocess
import sys

import pytest

import pelton as pt
from pelton import nn

GOOD, BAD = [0, 1, 1], [0, 1, 2]
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "compiled"])


def trainer(wrap):
    model = nn.Linear(4, 2)
    # Two optimizers take two steps before the loss can be read.
    optimizers = [pt.optim.SGD([weight], lr=0.1) for weight in model.parameters()]

    @wrap
    def step(labels):
        model.zero_grad()
        logits = model(pt.randn(3, 4))
        loss = nn.functional.cross_entropy(logits, labels) + logits[:, labels].sum()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    return model, lambda labels: step(pt.asarray(labels))


@eager_and_compiled
def test_a_later_step_raises_it_once(wrap):
    _, step = trainer(wrap)
    step(BAD)
    with pytest.raises(IndexError, match="test_late_errors"):
        step(GOOD), step(GOOD)
    for _ in range(3):
        step(GOOD)


@eager_and_compiled
def test_a_batch_whose_error_was_read_is_only_skipped(wrap):
    _, step = trainer(wrap)
    skipped = []
    for at, labels in enumerate([GOOD, BAD, BAD, GOOD, BAD, GOOD, GOOD, GOOD]):
        loss = step(labels)
        try:
            loss.item()
        except IndexError:
            skipped.append(at)
    assert skipped == [1, 2, 4]


def test_a_loop_without_an_optimizer_stops_too():
    weight = pt.ones(2, requires_grad=True)
    with pytest.raises(IndexError):
        for _ in range(100):
            weight.grad = None
            weight[pt.asarray(BAD)].sum().backward()
            weight.data -= weight.grad


@eager_and_compiled
def test_a_caught_failure_that_lives_on_in_a_hidden_state_stops_the_training(wrap):
    embedding, head = nn.Embedding(2, 4), nn.Linear(4, 1)
    optimizer = pt.optim.SGD(head.parameters(), lr=0.1)

    @wrap
    def step(hidden, tokens):
        optimizer.zero_grad()
        hidden = (hidden + embedding(tokens)).tanh()
        head(hidden).sum().backward()
        optimizer.step()
        return hidden.detach()

    hidden = step(pt.zeros((3, 4)), pt.asarray(BAD))
    with pytest.raises(IndexError):
        pt.sync()
    with pytest.raises(RuntimeError, match=r"keep being dropped.*index 2"):
        for _ in range(10):
            hidden = step(hidden, pt.asarray(GOOD))
            pt.sync()


@pytest.mark.parametrize("saved", [lambda model: model, nn.Module.state_dict], ids=["module", "state"])
def test_pickling_weights_raises_it(saved):
    model, step = trainer(pt.jit)
    step(BAD)
    pickle.dumps(pt.ones(2))
    with pytest.raises(IndexError):
        pickle.dumps(saved(model))
    pickle.dumps(saved(model))


class InterruptedOnce:
    """An integer whose first conversion Ctrl-C interrupts."""

    is_pending = True

    def __index__(self):
        if self.is_pending:
            self.is_pending = False
            raise KeyboardInterrupt
        return 1


class InterruptedSequence(InterruptedOnce):
    __len__ = InterruptedOnce.__index__


@pytest.mark.parametrize("argument", [InterruptedOnce, InterruptedSequence])
@pytest.mark.parametrize("use", [lambda x, n: x[n], lambda x, n: x[:n], lambda x, n: x[:1].reshape(n)])
def test_ctrl_c_is_not_lost_in_the_conversion_of_an_argument(use, argument):
    with pytest.raises(KeyboardInterrupt):
        use(pt.ones(2), argument())


SAVES = {
    "state": lambda model, path: pt.save(model.state_dict(), path),
    "executable": lambda model, path: pt.jit(model).compile(pt.ones(4)).save(path),
    "export": lambda model, path: pt.onnx.export(model, (pt.ones(4),), path),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_save_raises_it_and_writes_nothing(save, tmp_path):
    model, step = trainer(pt.jit)
    step(BAD)
    with pytest.raises(IndexError):
        save(model, tmp_path / "model")
    assert not [*tmp_path.iterdir()]
    save(model, tmp_path / "model")


def test_many_that_are_read_do_not_crowd_out_one_that_is_not():
    failed = [pt.ones(1)[pt.asarray([at])] for at in range(1, 101)]
    for result in failed[:-1]:
        with pytest.raises(IndexError):
            result.item()
    with pytest.raises(IndexError, match="100"):
        pt.sync()


QUEUED = """
import multiprocessing, sys
import pelton as pt

def fail():
    x = pt.ones((1024, 1024))
    for _ in range(5):
        x = x @ x / 1024
    return x[pt.asarray([2000])]
"""


@pytest.mark.parametrize(
    ("ending", "status", "is_printed"),
    [
        ("fail()", 1, True),
        ("fail(); sys.exit(0)", 1, True),
        ("try: fail().tolist()\nexcept IndexError: pass", 0, False),
        (
            "p = multiprocessing.get_context('fork').Process(target=fail); p.start(); p.join(); sys.exit(p.exitcode)",
            1,
            True,
        ),
    ],
)
def test_the_exit_tells_of_one_that_is_unread(ending, status, is_printed, tmp_path):
    code = f"{QUEUED}\nlog = open('log', 'w'); log.write('kept')\n{ending}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("index 2000")) == (status, is_printed), done.stderr
    assert (tmp_path / "log").read_text() == "kept"
