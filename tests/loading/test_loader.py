"""The loader's own promises: seeds, gathers, errors and whole batches. tests/interop has the rest."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import pelton as pt
from loading.samples import Calling, noisy, plain
from pelton import _core
from pelton.utils import data
from pelton.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    assert not multiprocessing.active_children()


def test_a_seed_decides_the_order_and_every_random_number_of_the_workers():
    def epochs(seed, **options):
        pt.manual_seed(seed)
        loader = DataLoader(Calling(8, noisy), 2, shuffle=True, **options)
        return np.array([plain(loader), plain(loader)])

    first = epochs(0, num_workers=2)
    np.testing.assert_array_equal(epochs(0, num_workers=2), first)
    assert len(np.unique(first[:, :, 1:])) == 2 * 8 * 3
    assert not np.isin(epochs(1, num_workers=2)[:, :, 1:], first).any()
    persistent = epochs(0, num_workers=2, persistent_workers=True)
    assert len(np.unique(persistent[:, :, 1:])) == 2 * 8 * 3
    assert first[0, :, 0].tolist() != first[1, :, 0].tolist()
    assert first[:, :, 0].tolist() == persistent[:, :, 0].tolist()


def test_a_generator_leaves_the_random_numbers_of_the_process_alone():
    before = pt.get_rng_state().tolist()
    orders = [plain(DataLoader(range(20), 20, True, generator=pt.Generator().manual_seed(seed))) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    assert pt.get_rng_state().tolist() == before


def test_a_worker_knows_itself_and_keeps_the_seed_of_its_init_function():
    def init(number):
        np.random.seed(number)
        data.get_worker_info().dataset.count = 10 + number

    def sample(_):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.dataset.count, np.random.rand(), info.seed - info.id

    rows = list(DataLoader(Calling(4, sample), None, num_workers=2, worker_init_fn=init))
    draws = [np.random.RandomState(number).rand(2) for number in (0, 1)]
    assert rows == [[at % 2, 2, 10 + at % 2, draws[at % 2][at // 2], rows[0][4]] for at in range(4)]
    assert data.get_worker_info() is None


def test_random_samplers_draw_evenly_or_by_weight():
    pt.manual_seed(0)
    drawn = list(data.RandomSampler(range(4), num_samples=10))
    assert (sorted(drawn[:4]), sorted(drawn[4:8]), len(set(drawn[8:]))) == ([0, 1, 2, 3], [0, 1, 2, 3], 2)
    assert Counter(data.RandomSampler(range(3), True, 9000)) == pytest.approx(dict.fromkeys(range(3), 3000), abs=200)
    assert len(list(islice(data.RandomSampler(range(3), True, 10**15), 5))) == 5
    assert Counter(data.WeightedRandomSampler([1, 0, 3], 8000)) == pytest.approx({0: 2000, 2: 6000}, abs=200)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, False)) == [0, 2]
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]


def test_ranks_share_one_order_that_changes_with_the_epoch():
    def shares(epoch):
        samplers = [data.DistributedSampler(range(12), 3, rank) for rank in range(3)]
        return [index for sampler in samplers for index in (sampler.set_epoch(epoch), list(sampler))[1]]

    assert sorted(shares(0)) == sorted(shares(1)) == list(range(12))
    assert shares(0) == shares(0) != shares(1)
    share = pt.parallel.pmap(
        lambda _: pt.asarray(list(data.DistributedSampler(range(4), shuffle=False))), pt.parallel.cpu_devices(2)
    )
    assert plain(share(pt.zeros(2))) == [[0, 2], [1, 3]]


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * field for field in super().__getitem__(index)]


class Backwards(data.Subset):
    def __getitem__(self, index):
        return self.dataset[self.indices[-1 - index]]


@pytest.mark.parametrize(
    ("make", "expected", "gathers"),
    [
        (data.TensorDataset, [[[0, 1, 2, 3]]], 1),
        (lambda x: x, [[0, 1, 2, 3]], 1),
        (lambda x: data.Subset(data.TensorDataset(x, -x), pt.asarray([1, 3])), [[[1, 3], [-1, -3]]], 2),
        (lambda x: data.Subset(data.Subset(data.TensorDataset(x), [3, 2, 1]), range(1, 3)), [[[2, 1]]], 1),
        (lambda x: data.Subset(data.TensorDataset(x), [-1, 0]), [[[3, 0]]], 0),
        (lambda x: data.Subset(Doubled(x), np.array([3, 1])), [[[6, 2]]], 0),
        (lambda x: Backwards(data.TensorDataset(x), [3, 1]), [[[1, 3]]], 0),
    ],
)
def test_rows_are_gathered_at_once_unless_a_subclass_has_its_own_samples(make, expected, gathers, monkeypatch):
    calls, take = [], _core.take
    monkeypatch.setattr(_core, "take", lambda *arguments: calls.append(1) or take(*arguments))
    assert (plain(DataLoader(make(pt.arange(4)), 4)), len(calls)) == (expected, gathers)


def test_a_gathered_batch_is_a_copy_that_passes_gradients_back_and_checks_its_indices():
    x = pt.ones(3, requires_grad=True)
    next(iter(DataLoader(data.TensorDataset(x), 2)))[0].sum().backward()
    assert x.grad.tolist() == [1, 1, 0]
    next(iter(DataLoader(rows := pt.ones(3), 3))).zero_()
    assert rows.tolist() == [1, 1, 1]
    with pytest.raises(IndexError):
        next(iter(DataLoader(data.TensorDataset(rows), sampler=[3])))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_works(method, monkeypatch):
    monkeypatch.syspath_prepend(os.path.dirname(os.path.dirname(__file__)))
    loader = DataLoader(data.TensorDataset(pt.arange(5)), 2, num_workers=1, multiprocessing_context=method)
    assert plain(loader) == [[[0, 1]], [[2, 3]], [[4]]]


def test_batches_of_any_kind_and_size_arrive_whole_and_hold_no_descriptor():
    def batch(index):
        x = pt.arange(index**3).reshape(index, index, index)
        tensors = [x.mT, x > 2, x.to(pt.bfloat16), x.sum(), pt.nn.Parameter(pt.ones(1)), pt.ones(1, requires_grad=True)]
        return {"tensors": tensors, "array": np.full(index * 999, index), "text": "ä" * index}

    def described(batch):
        tensors = [(type(x), x.dtype, x.shape, x.requires_grad, x.tolist()) for x in batch["tensors"]]
        return tensors, batch["array"].tolist(), batch["text"]

    before = len(os.listdir("/dev/fd"))
    kept = list(DataLoader(Calling(20, batch), None, num_workers=2, collate_fn=lambda sample: sample))
    assert len(os.listdir("/dev/fd")) == before
    assert list(map(described, kept)) == [described(batch(index)) for index in range(20)]


def test_out_of_order_a_slow_batch_holds_up_no_other():
    gate = multiprocessing.Event()
    samples = Calling(9, lambda index: index if index or gate.wait(60) else None)
    batches = iter(DataLoader(samples, None, num_workers=2, prefetch_factor=1, in_order=False))
    assert list(islice(batches, 8)) == list(range(1, 9))
    gate.set()
    assert list(batches) == [0]


def test_persistent_workers_stay_and_start_each_epoch_afresh():
    loader = DataLoader(Calling(8, lambda index: (index, os.getpid())), None, num_workers=2, persistent_workers=True)
    first = list(loader)
    next(iter(loader))
    assert list(loader) == first
    assert {pid for _, pid in first} == {child.pid for child in multiprocessing.active_children()}


def test_a_stream_that_is_its_own_iterator_is_read_once():
    class Counting(data.IterableDataset):
        def __iter__(self):
            self.count = 0
            return self

        def __next__(self):
            self.count = (self.count + 1) % 6
            if not self.count:
                raise StopIteration
            return self.count

    assert plain(islice(DataLoader(Counting(), 2), 9)) == [[1, 2], [3, 4], [5]]


class PickyError(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} gave {code}")
        self.code, self.lock = code, None


def locked_error():
    (error := PickyError("a", 1)).lock = threading.Lock()
    return error


def local_error():
    class LocalError(LookupError):
        pass

    return LocalError("here")


@pytest.mark.parametrize(
    ("make", "kind", "attributes"),
    [
        (lambda: ValueError("bad sample"), ValueError, {}),
        (lambda: KeyError(7), KeyError, {"args": (7,)}),
        (lambda: FileNotFoundError(2, "gone", "a.png"), FileNotFoundError, {"errno": 2, "filename": "a.png"}),
        (lambda: PickyError("a", 404), PickyError, {"code": 404}),
        (locked_error, PickyError, {}),
        (local_error, LookupError, {}),
        (StopIteration, pt.errors.ExecutionError, {}),
    ],
)
def test_the_error_of_a_worker_keeps_its_class_and_traceback(make, kind, attributes):
    def failing_sample(index):
        if index == 1:
            raise make()
        return index

    with pytest.raises(kind) as caught:
        list(DataLoader(Calling(9, failing_sample), num_workers=2))
    text = "".join(traceback.format_exception(caught.value))
    assert (caught.type, {name: getattr(caught.value, name) for name in attributes}) == (kind, attributes)
    assert "DataLoader worker 1" in text and "in failing_sample" in text and str(make()) in text
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_can_go_on_after_an_error(workers):
    batches = iter(DataLoader(Calling(4, lambda index: 6 // index), None, num_workers=workers))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (len(batches), list(batches), list(batches)) == (4, [6, 3, 2], [])


@pytest.mark.parametrize(
    ("sample", "options", "kind", "message"),
    [
        (lambda _: os._exit(3), {}, RuntimeError, "worker [01] .* exit code 3"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), {}, RuntimeError, r"signal 9 \(SIGKILL\)"),
        (lambda at: os._exit(4) if at else time.sleep(60), {}, RuntimeError, "worker 1 .* exit code 4"),
        (lambda _: time.sleep(60), {"timeout": 0.05}, RuntimeError, "timed out after 0.05 seconds"),
        (lambda _: threading.Lock(), {}, TypeError, "cannot pickle"),
        (lambda _: pt.ones(2)[pt.asarray([5])], {}, IndexError, "DataLoader worker 0"),
        (int, {"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "DataLoader worker 0"),
    ],
)
def test_whatever_stops_a_worker_is_reported(sample, options, kind, message):
    with pytest.raises(kind, match=message):
        list(DataLoader(Calling(4, sample), None, num_workers=2, **options))


def test_persistent_workers_are_replaced_after_a_death():
    loader = DataLoader(range(9), None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    multiprocessing.active_children()[0].kill()
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(batches)
    with pytest.raises(RuntimeError, match="workers are gone"):
        next(batches)
    assert list(loader) == list(range(9))


def test_what_pytorch_has_besides_is_named():
    with pytest.raises(AttributeError, match=r"torch\.utils\.data\.IterDataPipe is a PyTorch feature"):
        _ = data.IterDataPipe
