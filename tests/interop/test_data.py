"""`utils.data` against PyTorch's: the same program gives the same batches."""

import inspect
from collections import OrderedDict, UserDict, UserList, deque, namedtuple
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np
import pytest
import torch

import pelton as pt
from pelton.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")
Pair = namedtuple("Pair", "x y")
LIBRARIES = ((torch, torch.utils.data), (pt, data))


def described(value):
    if isinstance(value, pt.Tensor | torch.Tensor):
        dtype = value.dtype.name if isinstance(value, pt.Tensor) else str(value.dtype).removeprefix("torch.")
        return dtype, tuple(value.shape), value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return type(value), list(map(described, value))
    return repr(value)


def assert_same(program):
    theirs, ours = (described(program(*library)) for library in LIBRARIES)
    assert ours == theirs


SAMPLES = [
    lambda xp, at: (at, at / 2, at > 1, f"n{at}", b"b"),
    lambda xp, at: [np.float32(at), np.uint8(at), np.bool_(at), np.float64(at), np.array(at), np.str_("s")],
    lambda xp, at: {"a": xp.ones(2) * at, "b": {"c": xp.asarray(at), "d": [at, "x"]}, "none": xp.ones(0)},
    lambda xp, at: [xp.asarray(at / 3, dtype=dtype) for dtype in (xp.bfloat16, xp.float64, xp.bool, xp.uint8)],
    lambda xp, at: Pair(np.arange(6, dtype=np.int16).reshape(2, 3).T + at, np.ones(2, bool)),
    lambda xp, at: (np.arange(30_000, dtype=np.float32) + at)[::2],
    lambda xp, at: (np.ones(2, np.float32 if at else np.int64), at / 2 if at else 1, xp.asarray(at / 2 if at else 1)),
    lambda xp, at: [kind(a=at) for kind in (OrderedDict, UserDict)] + [MappingProxyType({"a": at})],
    lambda xp, at: [deque([at]), UserList([at]), range(at, at + 2), (), {}],
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_samples_are_collated_and_converted_alike(sample):
    assert_same(lambda xp, data: data.default_collate([sample(xp, at) for at in range(3)]))
    assert_same(lambda xp, data: data.default_convert(sample(xp, 1)))


def test_collation_passes_gradients_back_and_can_be_traced():
    def loss(x):
        rows, numbers = data.default_collate([(row, row[0]) for row in x])
        return rows.sum() + numbers.sum()

    assert pt.grad(loss)(pt.ones((2, 2))).tolist() == [[2, 1], [2, 1]]
    assert pt.jit(loss)(pt.ones((2, 2))).item() == 6


def test_tensors_of_pytorch_are_collated_into_ours():
    batch = data.default_collate([torch.ones(2), torch.zeros(2)])
    assert (type(batch), batch.tolist()) == (pt.Tensor, [[1, 1], [0, 0]])


@pytest.mark.parametrize(
    ("batch", "kind", "message"),
    [
        ([None], TypeError, "not NoneType"),
        ([np.array(["a"])], TypeError, "not arrays of <U1"),
        ([[1], [1, 2]], ValueError, "lengths 1, 2"),
        ([np.ones(2), np.ones(1)], ValueError, r"\(2,\), \(1,\)"),
    ],
)
def test_what_pytorch_cannot_collate_is_refused(batch, kind, message):
    with pytest.raises((TypeError, RuntimeError)):
        torch.utils.data.default_collate(batch)
    with pytest.raises(kind, match=message):
        data.default_collate(batch)


def stream(data, count):
    class Uneven(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return iter(range(count) if info is None else range(100 * info.id, 103 * info.id + count))

        def __len__(self):
            return count

    return Uneven()


class Bulk:
    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return [10 * index + len(indices) for index in indices]


def table(xp, data):
    return data.TensorDataset(xp.arange(14.0).reshape(7, 2), xp.arange(7))


LOADERS = [
    lambda xp, data: (table(xp, data), {"batch_size": 3}),
    lambda xp, data: (table(xp, data), {"batch_size": 3, "drop_last": True, "pin_memory": False}),
    lambda xp, data: (table(xp, data), {"batch_size": None, "sampler": data.BatchSampler(range(7), 4, False)}),
    lambda xp, data: (table(xp, data), {"batch_sampler": [[6, -1], (2,), np.array([0, 1])]}),
    lambda xp, data: (table(xp, data) + data.Subset(table(xp, data), [5, 1]), {"batch_size": 4, "sampler": [8, -2, 0]}),
    lambda xp, data: (data.StackDataset(a=Bulk(), b=table(xp, data)), {"batch_size": 4}),
    lambda xp, data: (data.Subset(data.StackDataset(Bulk(), "abcdefg"), [1, 4]), {"collate_fn": tuple}),
    lambda xp, data: ({"a": np.ones(2), "b": np.zeros(1)}, {"batch_size": None, "sampler": "ba"}),
    lambda xp, data: ([], {"batch_size": 2}),
    lambda xp, data: (stream(data, 3), {"batch_size": 2}),
    lambda xp, data: (stream(data, 3) + stream(data, 2), {"batch_size": 2, "drop_last": True}),
    lambda xp, data: (stream(data, 0), {"batch_size": None}),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", LOADERS)
def test_loaders_give_the_same_batches(make, workers):
    def program(xp, data):
        dataset, options = make(xp, data)
        loader = data.DataLoader(dataset, num_workers=workers, **options)
        return list(loader), len(loader), loader.batch_size, loader.drop_last, loader.prefetch_factor

    assert_same(program)


@pytest.mark.parametrize("count", [0, 1, 7, 9])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_the_same_shares(count, drop_last):
    def program(_, data):
        samplers = [data.DistributedSampler(range(count), 3, rank, False, drop_last=drop_last) for rank in range(3)]
        return [(list(sampler), len(sampler), sampler.total_size) for sampler in samplers]

    assert_same(program)


@pytest.mark.parametrize("lengths", [[3, 8], [0.3, 0.3, 0.4], [0.8, 0.2], [11, 0]])
def test_splits_have_the_same_lengths_and_every_sample(lengths):
    def program(_, data):
        parts = data.random_split(range(11), lengths)
        return list(map(len, parts)), sorted(sample for part in parts for sample in part)

    assert_same(program)


@pytest.mark.parametrize(
    "program",
    [
        lambda data: data.DataLoader([1], num_workers=-1),
        lambda data: data.DataLoader([1], timeout=-1),
        lambda data: data.DataLoader([1], 0),
        lambda data: data.DataLoader([], shuffle=True),
        lambda data: data.DataLoader([1], prefetch_factor=2),
        lambda data: data.DataLoader([1], persistent_workers=True),
        lambda data: data.DataLoader([1], shuffle=True, sampler=[0]),
        lambda data: data.DataLoader([1], 2, batch_sampler=[[0]]),
        lambda data: data.DataLoader([1], None, drop_last=True),
        lambda data: data.DataLoader([1], num_workers=1, multiprocessing_context="none"),
        lambda data: data.DataLoader(stream(data, 1), shuffle=True),
        lambda data: setattr(data.DataLoader([1]), "batch_size", 2),
        lambda data: data.random_split(range(5), [2, 2]),
        lambda data: data.StackDataset([1], [1, 2]),
        lambda data: data.DistributedSampler([1], 2, 2),
        lambda data: data.WeightedRandomSampler([[1.0]], 1),
    ],
)
def test_the_same_arguments_are_refused(program):
    for _, module in LIBRARIES:
        with pytest.raises(ValueError):
            program(module)


@pytest.mark.parametrize("name", sorted(set(data.__all__) - {"Sampler", "Dataset", "IterableDataset"}))
def test_signatures_are_the_same(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, None if each.name == "generator" else each.default) for each in found]

    assert parameters(data) == parameters(torch.utils.data)
