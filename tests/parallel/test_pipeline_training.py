import random
import time

import pytest

import pelton as pt
from parallel.networks import assert_as_on_one_device, every_count, grads, in_stages, network
from pelton import nn
from pelton.nn import functional as F
from pelton.parallel import Pipeline, cpu_devices
from twins import assert_same, batch

WAYS = {
    "list": lambda model, count: Pipeline(in_stages(model, count)),
    "devices": lambda model, count: Pipeline(in_stages(model, count), cpu_devices(count)),
    "compiled": lambda model, count: Pipeline(map(pt.jit, in_stages(model, count))),
    "split": lambda model, count: Pipeline.split(model, batch()[:1], count),
    "split on devices": lambda model, count: Pipeline.split(model, batch()[:1], count, cpu_devices(count)),
}


@every_count
@pytest.mark.parametrize("microbatches", [1, 3, 4, 20])
@pytest.mark.parametrize("way", WAYS)
def test_loss_and_gradients_are_those_of_the_whole_batch(count, microbatches, way):
    model, (x, y) = network(), batch()
    loss = WAYS[way](model, count).train_step(x, y, F.cross_entropy, microbatches)
    assert_as_on_one_device(loss, model, x, y)


@pytest.mark.parametrize("way", WAYS)
def test_steps_follow_the_optimizer(way):
    def train(model, step):
        optimizer = pt.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for seed in range(3):
            optimizer.zero_grad()
            step(*batch(seed))
            optimizer.step()
        return list(model.parameters())

    model, twin = network(), network()
    pipeline = WAYS[way](model, 3)
    assert_same(
        train(model, lambda x, y: pipeline.train_step(x, y, F.cross_entropy, 3)),
        train(twin, lambda x, y: F.cross_entropy(twin(x), y).backward()),
    )


@pytest.mark.parametrize("way", ["list", "split"])
def test_tied_weights_skips_and_a_frozen_stage(way):
    def stages():
        pt.manual_seed(0)
        frozen, tied = nn.Linear(6, 3).requires_grad_(False), nn.Linear(3, 3)
        return tied, [frozen, lambda x: (tied(x), x), lambda a, b: (pt.tanh(a), a * b), lambda a, b: tied(a) + b]

    def whole(parts):
        return lambda x: parts[3](*parts[2](*parts[1](parts[0](x))))

    (tied, parts), (twin, twins), (x, y) = stages(), stages(), batch()
    pipeline = Pipeline(parts) if way == "list" else Pipeline.split(whole(parts), [x], 3)
    expected = F.cross_entropy(whole(twins)(x), y)
    expected.backward()
    assert_same((pipeline.train_step(x, y, F.cross_entropy, 3), grads(tied)), (expected, grads(twin)))


@pytest.mark.parametrize("way", ["list", "split"])
def test_gradients_reach_what_made_the_batch(way):
    def run(step):
        scale, (x, y) = pt.Tensor(pt.ones(6), True), batch()
        step(network(), pt.tanh(x * scale), y)
        return scale.grad

    assert_same(
        run(lambda model, x, y: WAYS[way](model, 2).train_step(x, y, F.cross_entropy, 3)),
        run(lambda model, x, y: F.cross_entropy(model(x), y).backward()),
    )


@every_count
def test_a_stage_holds_no_more_microbatches_than_there_are_stages(count):
    held, most = [0] * count, [0] * count
    weights = [pt.Tensor(pt.ones(6), True) for _ in range(count)]

    def stage(at):
        def release(_):
            held[at] -= 1

        def work(x):
            held[at] += 1
            most[at] = max(most[at], held[at])
            output = x * weights[at]
            output.register_hook(release)
            return output

        return work

    Pipeline(map(stage, range(count))).train_step(*batch(rows=32), F.cross_entropy, 16)
    assert (held, most) == ([0] * count, [count - at for at in range(count)])


@pytest.mark.parametrize("seed", range(30))
def test_delays_and_failures_in_either_direction(seed):
    rng = random.Random(seed)
    count, microbatches, model, (x, y) = rng.randint(1, 4), rng.randint(1, 6), network(), batch()
    failing = [(rng.randrange(count), rng.randrange(microbatches), rng.random() < 0.5)]
    delays = [rng.choice([0, 1e-4, 2e-3]) for _ in range(7)]

    def troubled(at, layers):
        calls = []

        def trouble(number, is_backward):
            time.sleep(delays[(at + number + is_backward) % 7])
            if (at, number, is_backward) in failing:
                raise ArithmeticError("injected")

        def work(x):
            calls.append(number := len(calls))
            trouble(number, False)
            output = layers(x)
            output.register_hook(lambda _: trouble(number, True))
            return output

        return work

    pipeline = Pipeline([troubled(*pair) for pair in enumerate(in_stages(model, count))])
    with pytest.raises(ArithmeticError, match=f"stage {failing[0][0]} failed on microbatch {failing[0][1]}: injected"):
        pipeline.train_step(x, y, F.cross_entropy, microbatches)
    failing.clear()
    model.zero_grad()
    assert_as_on_one_device(pipeline.train_step(x, y, F.cross_entropy, microbatches), model, x, y)


def test_a_loss_must_be_one_number():
    with pytest.raises(ValueError, match="one element"):
        Pipeline([network()]).train_step(*batch(), lambda output, y: output)


@pytest.mark.parametrize("microbatches", [2, 4, 7])
@pytest.mark.parametrize("classes", [None, [1.0, 5, 2]])
def test_padded_and_weighted_labels(microbatches, classes):
    model, twin, x, y = network(), network(), batch(rows=7)[0], pt.asarray([0, -100, -100, -100, 1, 2, 1])
    weight = classes and pt.asarray(classes)
    expected = F.cross_entropy(twin(x), y, weight)
    expected.backward()
    weigh = classes and (lambda y: weight[y[y >= 0]].sum())
    loss = WAYS["list"](model, 2).train_step(x, y, lambda out, y: F.cross_entropy(out, y, weight), microbatches, weigh)
    assert_same((loss, grads(model)), (expected, grads(twin)))


def test_a_stage_and_the_loss_may_change_their_input():
    model, (x, y) = network(), batch()
    pipeline = Pipeline([model[0], lambda x: model[1:](x.mul_(2).div_(2))])
    assert_as_on_one_device(pipeline.train_step(x, y, lambda out, y: F.cross_entropy(out.add_(1), y)), model, x, y)


def test_gradients_on_several_devices_are_clipped():
    grads = [pt.asarray([3.0]), pt.asarray([4.0], device="cpu:1")]
    weights = [pt.Tensor(grad * 0, True) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    assert nn.utils.clip_grad_norm_(weights, 1).item() == 5
    assert [weight.grad.item() for weight in weights] == pytest.approx([0.6, 0.8])
