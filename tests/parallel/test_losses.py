"""A batch that goes through in parts has the loss and the gradients of the whole, whatever the loss."""

from functools import partial

import pytest

import pelton as pt
from parallel.networks import grads, in_stages, network
from pelton import nn
from pelton.nn import functional as F
from pelton.parallel import DataParallel, Pipeline, cpu_devices
from twins import assert_same, batch

# With four parts, the second has only the label 0.
LABELS, CLASSES = pt.asarray([1, 2, 0, 0, 2, 0, 1, 1]), pt.asarray([0.0, 5, 2])
VALUES = pt.linspace(0, 1, 24).reshape(8, 3)

OWN = {
    "ignored": (nn.CrossEntropyLoss(ignore_index=0), LABELS),
    "ignored int32": (F.cross_entropy, pt.where(LABELS == 0, -100, LABELS).int()),
    "weighted": (nn.NLLLoss(CLASSES), LABELS),
    "smoothed": (partial(F.cross_entropy, weight=CLASSES, label_smoothing=0.2), LABELS),
    "summed": (nn.CrossEntropyLoss(CLASSES, reduction="sum"), LABELS),
    "soft labels": (nn.CrossEntropyLoss(CLASSES), VALUES),
    "squares": (F.mse_loss, VALUES),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=CLASSES), VALUES),
    "batchmean": (partial(F.kl_div, reduction="batchmean"), VALUES),
}


def accumulated(out, y):
    loss = F.cross_entropy(out, y, ignore_index=0)
    loss += F.nll_loss(out, y, CLASSES)
    loss /= 4
    return loss


OF_OWN = {
    "summed the old way": (partial(F.mse_loss, size_average=False), VALUES),
    "lambda": (lambda out, y: F.cross_entropy(out, y, CLASSES, ignore_index=2), LABELS),
    "several": (lambda out, y: sum([F.cross_entropy(out, y, ignore_index=0), 0.3 * F.l1_loss(out, out * 0)]), LABELS),
    "accumulated": (accumulated, LABELS),
    "weights made anew": (lambda out, y: F.cross_entropy(out, y, pt.asarray([1.0, 5, 2])), LABELS),
}
OTHERS = {
    "masked mean": (lambda out, y: (out.sum(1) * (y > 0)).sum() / (y > 0).sum(), LABELS),
    "root": (lambda out, y: F.mse_loss(out, y).sqrt(), VALUES),
    "root in place": (lambda out, y: F.mse_loss(out, y).sqrt_(), VALUES),
    "divided by the rows": (lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y), LABELS),
    "contrastive": (lambda out, y: F.cross_entropy(out @ out.T, pt.arange(len(y))), LABELS),
    "two views": (lambda out, y: F.cross_entropy(((z := pt.concat([out, -out])) @ z.T)[:, 1:], y.tile(2)), LABELS),
    "of the mean row": (lambda out, y: F.mse_loss(out.mean(0), y.mean(0)), VALUES),
    "balanced": (lambda out, y: F.cross_entropy(out, y, 1 / (1 + F.one_hot(y, 3).sum(0).float())), LABELS),
    "balanced binary": (lambda out, y: F.binary_cross_entropy_with_logits(out, y, pos_weight=y.sum(0)), VALUES),
    "of no rows": (lambda out, y: F.mse_loss(out, y) + F.l1_loss(CLASSES, CLASSES * 2, reduction="sum"), VALUES),
}
LOSSES = OWN | OF_OWN | OTHERS


def expected(loss_fn, x, y):
    twin = network()
    (loss := loss_fn(twin(x), y)).backward()
    return loss, grads(twin)


@pytest.mark.parametrize(("way", "microbatches"), [("list", 4), ("list", 3), ("split", 4)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_pipeline(name, way, microbatches):
    (loss_fn, y), model, x = LOSSES[name], network(), batch()[0]
    pipeline = Pipeline(in_stages(model, 3), cpu_devices(3)) if way == "list" else Pipeline.split(model, [x], 2)
    assert_same((pipeline.train_step(x, y, loss_fn, microbatches), grads(model)), expected(loss_fn, x, y))


@pytest.mark.parametrize(
    ("loss_fn", "y", "weigh"),
    [*((*case, None) for case in OWN.values()), (*OTHERS["masked mean"], lambda y: (y > 0).sum())],
)
def test_a_pipeline_alternates_where_it_can_weigh(loss_fn, y, weigh):
    model, held = network(), [0]

    def first(x):
        held.append(held[-1] + 1)
        (output := model(x)).register_hook(lambda _: held.append(held[-1] - 1))
        return output

    loss = Pipeline([first, lambda x: x]).train_step(x := batch()[0], y, loss_fn, 8, weigh)
    assert max(held) == 2
    assert_same((loss, grads(model)), expected(loss_fn, x, y))


def test_a_pipeline_calls_another_loss_once_on_the_whole_batch():
    seen = []
    stages = [network(), lambda out: {"logits": out, "name": "last"}]
    target = {"labels": LABELS, "factor": pt.asarray(2.0)}
    Pipeline(stages).train_step(batch()[0], target, lambda *pair: seen.append(pair) or pair[0]["logits"].sum())
    [(output, got)] = seen
    assert (output["logits"].shape, output["name"]) == ((8, 3), "last")
    assert_same(got, target)


def test_a_pipeline_refuses_outputs_that_it_cannot_join():
    with pytest.raises(ValueError, match="give weigh="):
        Pipeline([network(), pt.mean]).train_step(batch()[0], LABELS, lambda out, y: out)
    with pytest.raises(ValueError, match="a row for each"):
        Pipeline([network(), lambda out: out[:, :1]]).train_step(batch()[0], VALUES[:, 0], F.mse_loss)


def test_a_batch_with_every_label_ignored_has_no_mean():
    model = network()
    assert Pipeline([model]).train_step(batch()[0], LABELS * 0, nn.CrossEntropyLoss(ignore_index=0)).isnan().item()
    assert not any(grad.any() for grad in grads(model))


class WithLoss(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.network, self.loss_fn, self.rows, self.calls = network(), loss_fn, [], 0
        self.register_buffer("steps", pt.zeros(()))

    def forward(self, x, y):
        self.rows.append(len(x))
        self.calls += 1
        self.steps.add_(1)
        loss = self.loss_fn(out := self.network(x), y)
        return {"loss": loss, "out": out, "logged": loss.detach()}


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("name", LOSSES)
def test_data_parallel(name, count):
    (loss_fn, y), x = LOSSES[name], batch()[0]
    spread = DataParallel(module := WithLoss(loss_fn), cpu_devices(count))
    for _ in range(2):
        module.zero_grad()
        module.rows.clear()
        result = spread(x, y)
        result["loss"].backward()
        assert_same((result["loss"], grads(module)), expected(loss_fn, x, y))
        assert_same((result["logged"], result["out"]), (result["loss"], network()(x)))
    assert (module.calls, module.steps.item(), len(module.rows)) == (2, 2, 1 if name in OTHERS else count)


@pytest.mark.parametrize("name", ["ignored", "masked mean"])
def test_data_parallel_under_jit(name):
    (loss_fn, y), model, x = LOSSES[name], network(), batch()[0]
    module = type("Both", (nn.Module,), {"forward": lambda self, x, y: loss_fn(model(x), y)})()
    (loss := pt.jit(DataParallel(module, cpu_devices(4)))(x, y)).backward()
    assert_same((loss, grads(model)), expected(loss_fn, x, y))


def test_data_parallel_does_not_add_up_integers_or_split_a_shared_mask():
    largest = type("Largest", (nn.Module,), {"forward": lambda self, x: x.max()})()
    assert DataParallel(largest, cpu_devices(2))(pt.arange(4)).item() == 3
    masked = type("Masked", (nn.Module,), {"forward": lambda self, x, mask: x * mask})()
    x, mask = pt.ones((2, 2, 2)), pt.tril(pt.ones((2, 2)))
    assert_same(DataParallel(masked, cpu_devices(2))(x, mask), x * mask)


def test_data_parallel_shows_hooks_each_row_once():
    module, seen = WithLoss(OF_OWN["several"][0]), []
    module.network.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    DataParallel(module, cpu_devices(2))(batch()[0], LABELS)
    assert seen == [4, 4]


def test_data_parallel_does_not_take_a_stack_of_losses_for_rows():
    def both(self, x, y):
        return pt.stack([F.cross_entropy(x, y, ignore_index=0), F.nll_loss(x, y)])

    module = type("Both", (nn.Module,), {"forward": both})()
    assert_same(DataParallel(module, cpu_devices(4))(VALUES, LABELS), module(VALUES, LABELS))


def test_data_parallel_leaves_the_whole_batchs_loss_in_an_attribute():
    def keep(self, x, y):
        self.loss = F.cross_entropy(x, y, ignore_index=0)
        return x

    DataParallel(module := type("Keep", (nn.Module,), {"forward": keep})(), cpu_devices(2))(VALUES, LABELS)
    assert_same(module.loss, F.cross_entropy(VALUES, LABELS, ignore_index=0))


@pytest.mark.parametrize("way", ["list", "split"])
def test_a_failed_step_leaves_the_gradients_as_they_were(way):
    model, x, bad = network(), batch()[0], pt.asarray([1, 2, 0, 0, 2, 0, 1, 9])
    pipeline = Pipeline(in_stages(model, 3), cpu_devices(3)) if way == "list" else Pipeline.split(model, [x], 2)
    with pytest.raises(IndexError):
        pipeline.train_step(x, bad, F.cross_entropy, 8)
    assert all(weight.grad is None for weight in model.parameters())
    pipeline.train_step(x, LABELS, F.cross_entropy, 8)
    with pytest.raises(IndexError):
        pipeline.train_step(x, bad, F.cross_entropy, 8)
    assert_same(grads(model), expected(F.cross_entropy, x, LABELS)[1])
