"""Stages cut from one function."""

import itertools
import re

import pytest

import pelton as pt
from parallel.networks import assert_as_on_one_device, every_count, network
from pelton import nn
from pelton.nn import functional as F
from pelton.parallel import Pipeline, cpu_devices, stage
from twins import assert_same, batch


def stages_with(pipeline, operation):
    """A stage's number, once for each time that it has the operation."""
    texts = re.split(r"(?m)^stage \d+: ", pipeline.text())[1:]
    return [at for at, text in enumerate(texts) for _ in re.findall(rf"= {operation}\b", text)]


@every_count
@pytest.mark.parametrize("dynamic", [None, {"x": {0: "rows"}}])
def test_each_item_has_its_own_sizes(count, dynamic):
    model, items = network(), [batch(rows, rows)[0] for rows in (8, 3, 1, 5, 3)]
    pipeline = Pipeline.split(lambda x: model(x) / x.shape[0], items[:1], count, cpu_devices(count), dynamic=dynamic)
    assert len(pipeline) == count
    assert_same(list(pipeline.map(items)), [model(x) / len(x) for x in items])


def test_a_mark_spreads_to_its_producers():
    def marked(x):
        a, b = pt.sin(x), pt.cos(x)
        with stage(0):
            c = pt.exp(a)
        with stage(1):
            d = pt.tanh(c + b)
        with stage(2):
            e = d * a
        return {"root": pt.sqrt(abs(e)), "early": c}

    x = batch()[0]
    pipeline = Pipeline.split(marked, [x])
    assert [stages_with(pipeline, name) for name in ("sin", "exp", "cos", "tanh", "sqrt")] == [[0], [0], [1], [1], [2]]
    assert_same(pipeline.run(x, loops=3), marked(x))


def test_marks_in_a_module_train():
    class Marked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x):
            for at, layer in enumerate(self.layers):
                with stage(at):
                    x = layer(x)
            return x

    model, (x, y) = Marked(), batch()
    pipeline = Pipeline.split(model, [x])
    assert len(pipeline) == 4
    assert_as_on_one_device(pipeline.train_step(x, y, F.cross_entropy, 3), model, x, y)


def test_values_cannot_go_back():
    def backwards(x):
        with stage(1):
            x = pt.exp(x)
        with stage(0):
            return pt.sin(x)

    with pytest.raises(ValueError, match="stage 0 needs the result of exp in stage 1"):
        Pipeline.split(backwards, [pt.ones(2)])


def test_the_cut_goes_by_cost():
    big, small = pt.ones((256, 256)), pt.ones((256, 64))
    pipeline = Pipeline.split(lambda x: x @ big @ small @ small.T @ small @ small.T, [pt.ones((256, 256))])
    assert stages_with(pipeline, "matmul") == [0, 1, 1, 1, 1]


def test_more_stages_than_operations():
    assert Pipeline.split(lambda a, b: (a + b, a), [pt.ones(1)] * 2, 4).run(pt.ones(1), pt.ones(1))[0].item() == 2


@every_count
def test_state_sees_the_items_in_order(count):
    total = pt.zeros(())

    def accumulate(x):
        before = total * 1
        total.add_(pt.sqrt(x * x))
        return before + x

    pipeline = Pipeline.split(accumulate, [pt.ones(())], count, in_flight=4)
    results = pipeline.map(pt.asarray(float(n)) for n in range(30))
    assert [result.item() for result in results] == list(itertools.accumulate(range(30)))


def test_batch_statistics_and_dropout():
    def made():
        pt.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Dropout())

    model, twin, items = made(), made(), [batch(0)[0]] * 3
    masks = {str((result == 0).tolist()) for result in Pipeline.split(model, items[:1]).map(items)}
    [twin(x) for x in items]
    assert len(masks) == 3
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))


def test_sizes_from_data_and_loops_cross_stages():
    def work(x):
        with stage(0):
            positive = x[x > 0]
        with stage(1):
            return pt.while_loop(lambda y: y.sum() < 100, lambda y: y * 2, positive) + positive.shape[0]

    items = [batch(seed)[0] for seed in range(4)]
    assert_same(list(Pipeline.split(work, items[:1]).map(items)), [work(x) for x in items])


def test_a_failure_names_its_stage():
    def look_up(index):
        with stage(0):
            index = index + 1
        with stage(1):
            return pt.arange(3.0)[index]

    pipeline = Pipeline.split(look_up, [pt.asarray([0])])
    with pytest.raises(IndexError, match="stage 1 failed on item 2"):
        list(pipeline.map(pt.asarray([n]) for n in range(5)))
    assert pipeline.run(pt.asarray([1])).item() == 2


@every_count
def test_an_onnx_model(count, tmp_path):
    x, y = batch()
    pt.onnx.export(network(), (x,), tmp_path / "network.onnx", dynamic={"input": {0: "rows"}})
    model, twin = pt.onnx.load(tmp_path / "network.onnx"), pt.onnx.load(tmp_path / "network.onnx")
    pipeline = Pipeline.split(model, [x], count)
    assert_same(list(pipeline.map([x, x[:3]])), [network()(x), network()(x[:3])])
    expected = F.cross_entropy(twin(x), y)
    expected.backward()
    loss = pipeline.train_step(x, y, F.cross_entropy, 3)
    assert_same(
        [loss, *(each.grad for each in model.parameters())], [expected, *(each.grad for each in twin.parameters())]
    )


def test_a_training_step_cannot_be_split():
    model = network()
    with pytest.raises(NotImplementedError, match="train_step"):
        Pipeline.split(pt.enable_grad()(lambda x: model(x).sum().backward()), batch()[:1])
