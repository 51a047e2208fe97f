"""What each rank of a job does: the functions that are named on the command line."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np

import pelton as pt
from parallel.collectives import COLLECTIVES
from parallel.networks import grads, network
from pelton import distributed as dist
from pelton import nn
from pelton.nn import functional as F
from twins import assert_same, batch

WRAPS = (lambda fn: fn, pt.jit)


def own_rows(*tensors):
    return [tensor[dist.rank() :: dist.world_size()] for tensor in tensors]


def collectives():
    rng = np.random.default_rng(0)
    parts = rng.uniform(0.5, 2, (dist.world_size(), 12, 2))
    for collective, meaning in COLLECTIVES.values():
        expected = meaning(parts)
        weights, direction = rng.standard_normal(expected.shape), rng.standard_normal(parts.shape)
        slope = ((meaning(parts + 1e-6 * direction) - meaning(parts - 1e-6 * direction)) * weights).sum() / 2e-6
        for wrap in WRAPS:
            x = pt.Tensor(parts[dist.rank()], True)
            result = wrap(lambda x, collective=collective: collective(x))(x)
            result.backward(pt.asarray(weights[dist.rank()]))
            np.testing.assert_allclose(result.numpy(), expected[dist.rank()], rtol=1e-12)
            total = dist.all_reduce((x.grad * pt.asarray(direction[dist.rank()])).sum())
            np.testing.assert_allclose(total.item(), slope, rtol=1e-6)


def dtypes_and_layouts():
    size, grid = dist.world_size(), np.arange(6).reshape(2, 3)
    for dtype in (pt.uint8, pt.int16, pt.int64, pt.uint64, pt.float16, pt.bfloat16, pt.float32):
        x = pt.asarray(grid).astype(dtype).T
        assert_same(dist.all_reduce(x), x * size, 0)
        assert_same(dist.broadcast(x[::2]), x[::2], 0)
    assert dist.all_reduce(pt.asarray([dist.rank() == 0, False])).tolist() == [True, False]
    assert dist.all_reduce(pt.zeros((0, 3))).shape == (0, 3)
    assert np.isnan(dist.all_reduce(pt.asarray(np.nan if dist.rank() == size - 1 else 1.0), "max").item())
    assert dist.all_gather(pt.full(dist.rank(), dist.rank())).tolist() == [r for r in range(size) for _ in range(r)]
    dist.barrier()


def a_ring():
    rank, size = dist.rank(), dist.world_size()
    dist.send(pt.full((rank + 1, 100_000), float(rank)).T, (rank + 1) % size)
    dist.send(pt.asarray(rank), (rank + 1) % size)
    sender, into = (rank - 1) % size, pt.asarray(-1)
    assert_same(dist.recv(sender), pt.full((100_000, sender + 1), float(sender)), 0)
    dist.recv(into, sender)
    assert into.item() == sender


def in_pieces():
    """No call may give MPI more than a piece, which stands for the 2 GiB that a C int can count."""
    from pelton.distributed import _job, _transport

    class Counting:
        def __getattr__(self, name):
            def call(*args, **kwargs):
                buffers = [each[0] if isinstance(each, list) else each for each in args]
                assert all(len(each) <= 40 for each in buffers if isinstance(each, _transport.MPI.buffer))
                return getattr(world, name)(*args, **kwargs)

            return call

    pt.sync()
    dist.barrier()
    transport = _job._job.transport
    world, usual = transport._world, _transport._PIECE_BYTES
    transport._world, _transport._PIECE_BYTES = Counting(), 40
    collectives()
    dist.send(pt.arange(99), (dist.rank() + 1) % dist.world_size())
    assert dist.recv((dist.rank() - 1) % dist.world_size()).tolist() == [*range(99)]
    dist.barrier()
    transport._world, _transport._PIECE_BYTES = world, usual


def the_smallest_half_precision_gradient():
    model = nn.Linear(1, 1, bias=False, dtype=pt.float16)
    dist.DistributedDataParallel(model)(pt.full(1, 2.0**-24, pt.float16)).backward()
    assert model.weight.grad.item() == 2.0**-24


def a_slow_chain():
    """Each rank waits long enough to tell the one before it, but nothing is wrong."""
    if dist.rank():
        dist.recv(dist.rank() - 1)
    else:
        time.sleep(0.7)
    dist.send(pt.ones(1), (dist.rank() + 1) % dist.world_size())
    if dist.rank() == 0:
        dist.recv(dist.world_size() - 1)


def a_share_of_the_cores():
    assert pt.get_num_threads() == max(1, THREADS // dist.world_size())
    assert (dist.local_rank(), dist.is_initialized()) == (dist.rank(), True)


def training(wrap, model, seeds, optimizer=None, whole=False):
    optimizer = optimizer or pt.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss if whole else dist.all_reduce(loss, "mean")

    losses = [step(*(batch(seed, 12) if whole else own_rows(*batch(seed, 12)))) for seed in seeds]
    return losses, grads(model), list(model.parameters())


def data_parallel():
    expected = training(WRAPS[0], network(), range(3), whole=True)
    for wrap in WRAPS:
        for cap in (0, 0.001, 1):
            model = network()
            with pt.no_grad():
                model[3].weight.add_(dist.rank())
            assert_same(training(wrap, dist.DistributedDataParallel(model, bucket_cap_mb=cap), range(3)), expected)
    compiled = pt.jit(dist.DistributedDataParallel(model := network()))
    x, y = own_rows(*batch(0, 12))
    F.cross_entropy(compiled(x), y).backward()
    assert_same(grads(model), training(WRAPS[0], network(), [0], whole=True)[1])


def accumulation():
    model, twin = dist.DistributedDataParallel(network()), network()
    first = next(model.parameters())
    first.grad = kept = pt.zeros(first.shape)
    for seed in range(4):
        x, y = own_rows(*batch(seed, 12))
        if seed % 2:
            F.cross_entropy(model(x), y).backward()
        else:
            model(x)
            pt.sync()
            dist.barrier()
            before = dist.bytes_exchanged()
            with model.no_sync():
                F.cross_entropy(model(x), y).backward()
            assert dist.bytes_exchanged() == before
        pt.sync()
        dist.barrier()
        x, y = batch(seed, 12)
        F.cross_entropy(twin(x), y).backward()
    assert_same(grads(model), grads(twin))
    assert first.grad is kept


def compiled_accumulation():
    expected = [2 * grad for grad in training(WRAPS[0], network(), [0], whole=True)[1]]
    x, y = own_rows(*batch(0, 12))
    for is_inside in (False, True):
        model = dist.DistributedDataParallel(network())
        add = pt.jit(lambda x, y, model=model: F.cross_entropy(model(x), y).backward())

        def both(x, y, model=model, add=add):
            with model.no_sync():
                add(x, y)
            add(x, y)

        step = pt.jit(both) if is_inside else both
        for _ in range(2):
            model.zero_grad()
            step(x, y)
            assert_same(grads(model), expected)


def a_gradient_penalty():
    def penalty(model, x):
        x = pt.Tensor(x, True)
        (slope,) = pt.autograd.grad(model(x).sum(), [x], create_graph=True)
        (slope**2).sum(1).mean().backward()
        return grads(model)

    x = batch(0, 12)[0]
    assert_same(penalty(dist.DistributedDataParallel(network()), *own_rows(x)), penalty(network(), x), 1e-4)


def other_stages():
    stages = [abs, dist.all_reduce]
    pt.parallel.Pipeline(stages[:: (-1) ** dist.rank()]).run(pt.ones(2))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.unused, self.shared = (nn.Parameter(pt.ones(2)) for _ in range(3))

    def forward(self):
        return (self.shared + (self.first if dist.rank() == 0 else 0)).sum()


def weights_that_only_some_ranks_use():
    dist.DistributedDataParallel(model := Branches())().backward()
    assert_same(grads(model), [pt.full(2, 1 / dist.world_size()), None, pt.ones(2)])


def buckets_leave_during_backward():
    """The first layer's gradient waits until some bytes have been exchanged, which is forever without overlap."""

    class Waiting(pt.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return pt.host_callback(wait, pt.Spec(grad.shape, grad.dtype), grad)

    def wait(grad):
        while dist.bytes_exchanged() < before + 4 * 16 * 16:
            time.sleep(0.001)
        return grad

    for wrap in WRAPS:
        layers = network()
        layers[0].register_forward_hook(lambda module, inputs, output: Waiting.apply(output))
        model = dist.DistributedDataParallel(layers, bucket_cap_mb=0)
        before = dist.bytes_exchanged()
        assert_same(training(wrap, model, [0]), training(WRAPS[0], network(), [0], whole=True))


def save_checkpoint():
    model = dist.DistributedDataParallel(network())
    optimizer = pt.optim.AdamW(model.parameters(), lr=0.01)
    training(pt.jit, model, range(2), optimizer)
    if dist.rank() == 0:
        pt.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint")


def resume():
    model, twin, stored = dist.DistributedDataParallel(network()), network(), pt.load("checkpoint")
    optimizer, twins = (pt.optim.AdamW(each.parameters(), lr=0.01) for each in (model, twin))
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    training(WRAPS[0], twin, range(2), twins, whole=True)
    expected = training(WRAPS[0], twin, range(2, 4), twins, whole=True)
    assert_same(training(pt.jit, model, range(2, 4), optimizer), expected, 1e-4)


def a_forked_child_is_no_rank():
    if (child := os.fork()) == 0:
        try:
            dist.all_reduce(pt.ones(1))
        except RuntimeError:
            os._exit((pt.ones(1) * 7).int().item())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert dist.all_reduce(pt.ones(1)).item() == dist.world_size()


def from_another_thread():
    totals = []
    thread = threading.Thread(target=lambda: totals.append(dist.all_reduce(pt.ones(1)).item()))
    thread.start()
    thread.join()
    assert totals == [dist.world_size()]


def on_a_plugin():
    assert dist.device() == pt.get_default_device() == pt.providers.get("example").devices[dist.rank() % 2]
    for wrap in WRAPS:
        total = wrap(lambda x: dist.all_reduce(x * x) + x)(pt.asarray([1.0, dist.rank()]))
        assert (total.device, total.tolist()) == (dist.device(), [4, 5 + dist.rank()])


def other_programs():
    pt.jit(lambda x: dist.all_reduce(pt.sin(x) if dist.rank() else pt.cos(x)))(pt.ones(2)).tolist()


def other_collectives():
    (dist.broadcast if dist.rank() else dist.all_reduce)(pt.ones(2)).tolist()


def other_shapes():
    dist.all_reduce(pt.ones(2 + dist.rank())).tolist()


def other_models():
    dist.DistributedDataParallel(nn.Linear(2, 2, bias=dist.rank() == 0))
    dist.barrier()


def one_leaves_early():
    if dist.rank() == 0:
        dist.barrier()


def one_exits_with_an_error():
    if dist.rank() == 1:
        sys.exit(3)
    dist.barrier()


def all_receive():
    dist.recv((dist.rank() + 1) % dist.world_size())


def nothing_is_sent():
    if dist.rank() == 0:
        dist.recv(1)
    dist.barrier()


def no_tensor_passed_through_the_host():
    """The ranks tell each other only sizes and flags."""
    assert dist.bytes_exchanged() < 200 or dist.world_size() == 1


def one_runs_out_of_memory():
    x, _ballast = pt.asarray(np.ones(1 << 20, np.float32)), pt.asarray(np.ones(10 * dist.rank() << 20, np.uint8))
    with contextlib.suppress(MemoryError):
        dist.all_reduce(x).numpy()
    dist.all_reduce(x[:1]).item()


def pytorchs_interface():
    import pelton.torch as torch

    theirs = torch.distributed
    theirs.init_process_group("gloo")
    rank, ranks = theirs.get_rank(), range(theirs.get_world_size())
    total, mean, first, parts, objects = (
        *(torch.tensor([rank + 1.0]) for _ in range(3)),
        [torch.zeros(()) for _ in ranks],
        [],
    )
    theirs.all_reduce(total, async_op=True).wait()
    theirs.reduce(mean, 0, theirs.ReduceOp.AVG)
    theirs.broadcast(first, 0)
    theirs.all_gather(parts, torch.tensor(2.0 * rank))
    theirs.all_gather_object(objects, "a" * rank)
    assert (total.item(), first.item()) == (sum(ranks) + len(ranks), 1) and os.environ["RANK"] == str(rank)
    assert mean.item() == (rank + 1 if rank else total.item() / len(ranks))
    assert [part.item() for part in parts] == [2 * each for each in ranks] and objects == ["a" * each for each in ranks]
    model = torch.nn.parallel.DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=False)
    model(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad.item() == len(ranks) - 1
    theirs.destroy_process_group()


def one_raises():
    if dist.rank() == 1:
        raise LookupError("the rank's own error")
    time.sleep(1000)


def one_dies():
    if dist.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def one_program_fails():
    pt.jit(lambda index: dist.all_reduce(pt.ones(2)[index]))(pt.asarray([9 * dist.rank()])).tolist()


def an_error_is_never_read():
    dist.all_reduce(pt.ones(2 + dist.rank()))


if __name__ == "__main__":
    THREADS = pt.get_num_threads()
    dist.init(os.environ.get("PROVIDER"))
    for name in sys.argv[1:]:
        globals()[name]()
    print("done")
