"""pmap, DataParallel and the collectives among their shards."""

import threading

import numpy as np
import pytest

import pelton as pt
from parallel.collectives import COLLECTIVES
from parallel.networks import assert_as_on_one_device, every_count, grads, network
from pelton import distributed as dist
from pelton import nn
from pelton.nn import functional as F
from pelton.parallel import DataParallel, cpu_devices, pmap
from twins import assert_same, batch

eager_and_compiled = pytest.mark.parametrize("wrap", [lambda fn: fn, pt.jit], ids=["eager", "compiled"])


def test_cpu_devices_are_named_in_order():
    assert cpu_devices(3) == [pt.Device("cpu:0"), pt.Device("cpu:1"), pt.Device("cpu:2")]
    assert cpu_devices(1) == [pt.ones(1).device]


@pytest.mark.parametrize("count", [0, -1, 65, 10**30, 1.5, "2"])
def test_other_counts_are_refused(count):
    with pytest.raises(pt.Error):
        cpu_devices(count)


def test_two_cpu_devices_do_not_mix():
    with pytest.raises(RuntimeError, match=r"cpu.*cpu:1"):
        pt.ones(2) + pt.ones(2).to_device("cpu:1")


@every_count
@eager_and_compiled
def test_pmap_splits_rows_as_numpy_does(count, wrap):
    x, devices = np.arange(14.0).reshape(7, 2), cpu_devices(count)
    results = pmap(wrap(lambda x, scale: {"scaled": x * scale}), devices)(pt.asarray(x), scale=2)
    assert [result["scaled"].tolist() for result in results] == [
        (2 * part).tolist() for part in np.array_split(x, count)
    ]
    assert [result["scaled"].device for result in results] == devices


def test_shards_run_at_the_same_time():
    meeting = threading.Barrier(3, timeout=60)
    assert sorted(pmap(lambda x: meeting.wait(), cpu_devices(3))(pt.ones(3))) == [0, 1, 2]


def test_shards_have_the_callers_modes_and_random_streams_of_their_own():
    def draws():
        pt.manual_seed(5)
        return [part.tolist() for part in pmap(lambda x: pt.rand(4), cpu_devices(3))(pt.ones(3))]

    first = draws()
    assert first == draws()
    assert len(set(map(tuple, first))) == 3
    with pt.no_grad():
        assert pmap(lambda x: pt.is_grad_enabled(), cpu_devices(2))(pt.ones(2)) == [False, False]


@pytest.mark.parametrize(("arguments", "message"), [((1, 2), "first axis"), ((np.ones(3), np.ones(4)), "differ")])
def test_what_is_no_batch_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pmap(lambda a, b: a, cpu_devices(2))(*arguments)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


@pytest.mark.parametrize("count", [2, 5])
def test_the_mean_of_uneven_parts(count):
    x = pt.Tensor(pt.arange(12.0).reshape(3, 4), True)
    mean = DataParallel(Mean(), cpu_devices(count))(x)
    mean.backward()
    assert mean.item() == pytest.approx(5.5)
    np.testing.assert_allclose(x.grad.numpy(), np.full((3, 4), 1 / 12), rtol=1e-6)


@every_count
@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize("compiled", ["nothing", "the module", "the step"])
def test_data_parallel_equals_one_device(count, rows, compiled):
    model, (x, y) = network(), batch(rows=rows)
    spread = DataParallel(Compiled(model) if compiled == "the module" else model, cpu_devices(count))

    def step(x, y):
        loss = F.cross_entropy(spread(x), y)
        loss.backward()
        return loss

    assert_as_on_one_device((pt.jit(step) if compiled == "the step" else step)(x, y), model, x, y)


class Compiled(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.run = module, pt.jit(lambda x: module(x))

    def forward(self, x):
        return self.run(x)


def test_data_parallel_trains_as_one_device():
    def train(wrap):
        model = wrap(network())
        optimizer = pt.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for seed in range(4):
            x, y = batch(seed, 7)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return list(model.parameters())

    assert_same(train(lambda model: DataParallel(model, cpu_devices(3))), train(lambda model: model))


def test_the_first_shard_updates_the_buffers():
    norm, alone, (x, _) = nn.BatchNorm1d(6), nn.BatchNorm1d(6), batch()
    DataParallel(norm, cpu_devices(2))(x)
    alone(x[:4])
    assert_same(dict(norm.state_dict()), dict(alone.state_dict()))


def test_a_second_derivative_passes_through_shards():
    def penalty(wrap):
        model, (x, _) = network(), batch()
        x = pt.Tensor(x, True)
        (slope,) = pt.autograd.grad((wrap(model)(x) ** 2).sum(), [x], create_graph=True)
        (slope**2).sum().backward()
        return grads(model)

    assert_same(penalty(lambda model: DataParallel(model, cpu_devices(3))), penalty(lambda model: model), 1e-4)


@every_count
@eager_and_compiled
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_and_their_gradients(count, wrap, name):
    collective, meaning = COLLECTIVES[name]
    rng = np.random.default_rng(0)
    parts = rng.uniform(0.5, 2, (count, 12, 2))
    expected = meaning(parts)
    weights, direction = rng.standard_normal(expected.shape), rng.standard_normal(parts.shape)
    x = pt.Tensor(parts.reshape(-1, 2), True)
    results = pmap(wrap(lambda x: collective(x)), cpu_devices(count))(x)
    joined = pt.stack([result.to_device("cpu") for result in results])
    (joined * pt.asarray(weights)).sum().backward()
    np.testing.assert_allclose(joined.numpy(), expected, rtol=1e-12)
    slope = ((meaning(parts + 1e-6 * direction) - meaning(parts - 1e-6 * direction)) * weights).sum() / 2e-6
    assert (x.grad.numpy().reshape(parts.shape) * direction).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("dtype", [pt.bool, pt.uint8, pt.int64, pt.bfloat16, pt.float16], ids=str)
def test_collectives_keep_the_dtype(dtype):
    x = pt.asarray([1, 0, 0, 0]).astype(dtype)
    for result in pmap(lambda x: (dist.all_reduce(x), dist.all_gather(x)), cpu_devices(2))(x):
        assert_same(result, (x[:2], x), 0)


def test_uneven_parts_are_gathered():
    x = pt.Tensor(pt.arange(3.0), True)
    results = pmap(dist.all_gather, cpu_devices(4))(x)
    assert [result.tolist() for result in results] == [[0, 1, 2]] * 4
    (results[2] * pt.asarray([1.0, 2, 3], device="cpu:2")).sum().backward()
    assert x.grad.tolist() == [1, 2, 3]


@eager_and_compiled
def test_each_shard_knows_its_rank(wrap):
    results = pmap(wrap(lambda x: x * dist.rank() + dist.world_size()), cpu_devices(3))(pt.ones(3))
    assert [result.item() for result in results] == [3, 4, 5]


@eager_and_compiled
def test_gradients_are_averaged_inside_the_shards(wrap):
    model, (x, y) = network(), batch()
    weights = list(model.parameters())

    def averaged(x, y):
        own = pt.autograd.grad(F.cross_entropy(model(x), y), weights)
        return [dist.all_reduce(grad, "mean") for grad in own]

    results = pmap(wrap(averaged), cpu_devices(2))(x, y)
    assert_same(results, [list(pt.autograd.grad(F.cross_entropy(model(x), y), weights))] * 2)


def test_a_failing_shard_wakes_the_others():
    def work(x):
        if dist.rank() == 1:
            raise KeyError("mine")
        return dist.all_reduce(x)

    with pytest.raises(KeyError, match="mine") as caught:
        pmap(work, cpu_devices(3))(pt.ones(3))
    assert caught.value.__notes__ == ["in shard 1, on cpu:1"]


@eager_and_compiled
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (dist.broadcast, r"do not match.*all_reduce\(sum\).*broadcast"),
        (lambda x: dist.all_reduce(x[:1]), r"do not match.*\[2\].*\[1\]|do not match.*\(2,\).*\(1,\)"),
        (lambda x: x, "shard 1 has finished without it"),
    ],
    ids=["kind", "shape", "missing"],
)
def test_mismatched_collectives_are_an_error(wrap, other, message):
    work = wrap(lambda x: other(x) if dist.rank() else dist.all_reduce(x))
    with pytest.raises(RuntimeError, match=message):
        [result.tolist() for result in pmap(work, cpu_devices(2))(pt.ones(4))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dist.all_reduce(x, "median"), "median"),
        (lambda x: dist.broadcast(x, 2), "only 2 members"),
        (lambda x: dist.reduce_scatter(x), "do not divide"),
    ],
)
def test_bad_arguments_of_collectives(call, message):
    with pytest.raises(ValueError, match=message):
        pmap(call, cpu_devices(2))(pt.ones(6))


def test_a_collective_needs_a_group():
    with pytest.raises(RuntimeError, match="init"):
        dist.all_reduce(pt.ones(2))
    with pytest.raises(NotImplementedError, match=r"pmap\(jit\(fn\)\)"):
        pt.jit(pmap(dist.all_reduce, cpu_devices(2)))(pt.ones(2))


def test_compiled_shards_that_would_wait_for_each_other_are_refused():
    count = pt.zeros(())
    with pytest.raises(NotImplementedError, match="that the shards share"):
        pmap(pt.jit(lambda x: (count.add_(1), dist.all_reduce(x))), cpu_devices(2))(pt.ones(2))
    own = [pt.zeros(()), pt.zeros(())]
    drawing = pt.jit(lambda x: dist.all_reduce(own[dist.rank()].add_(pt.rand(()) * 0 + 1)))
    assert [total.item() for total in pmap(drawing, cpu_devices(2))(pt.ones(2))] == [2, 2]


def test_data_parallel_inside_checkpoint():
    model, (x, y) = network(), batch()
    loss = F.cross_entropy(pt.checkpoint(DataParallel(model, cpu_devices(2)), x), y)
    loss.backward()
    assert_as_on_one_device(loss, model, x, y)


def test_each_shard_has_its_own_attributes():
    meeting = threading.Barrier(3, timeout=60)

    class Keeping(nn.Module):
        calls = 0

        def forward(self, x):
            self.kept, self.calls = x, self.calls + 1
            meeting.wait()
            return self.kept

    inner = Keeping()
    assert DataParallel(nn.Sequential(inner), cpu_devices(3))(pt.arange(3.0)).tolist() == [0, 1, 2]
    assert inner.calls == 1


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.mean(0)[:3], "is not the batch"),
        (lambda x: (x > 0).all(), "0-d bool"),
        (lambda x: pt.Tensor(x, True).sum().backward(), "return the loss"),
    ],
)
def test_what_would_differ_from_the_whole_batch_is_refused(forward, message):
    module = type("Odd", (nn.Module,), {"forward": staticmethod(forward)})()
    with pytest.raises(pt.Error, match=message):
        DataParallel(module, cpu_devices(2))(batch()[0])
