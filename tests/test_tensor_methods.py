import copy
import operator
import pickle

import numpy as np
import pytest

import pelton as pt
from conformance.harness import ALL
from pelton import nn
from pelton._tensor_methods import deferred
from tensor_methods import TORCH_CALLS, operands


def assert_same(ours, expected):
    pairs = zip(ours, expected, strict=True) if isinstance(expected, tuple) else [(ours, expected)]
    for mine, other in pairs:
        np.testing.assert_allclose(np.asarray(mine), np.asarray(other), rtol=1e-6, strict=True)


@pytest.mark.parametrize(("call", "meaning"), TORCH_CALLS.items(), ids=list(TORCH_CALLS))
def test_calls_in_pytorchs_style(call, meaning):
    assert_same(eval(call, operands(pt.asarray)), eval(meaning, operands(np.asarray)))


@pytest.mark.parametrize(
    "call",
    [
        "x.size, x.size // 5, x.itemsize, x.nbytes, len(x), i.tolist()",
        "x.T, x.mT, x.transpose(), x.transpose(2, 0, 1), m.transpose((0, 1)), x.ravel(), x.copy()",
        "x.sum(), x.sum(1), x.mean(axis=(0, 1), keepdims=True), x.prod(0), i.sum(dtype='int8')",
        "x.max(), x.max(axis=1), x.min((0, 2), keepdims=True), x.argmin(), x.argmax(1), mask.any(), mask.all(0)",
        "x.var(axis=None), x.std(axis=1), x.var(1, ddof=1), x.std(axis=(0, 1), keepdims=True), x.std(1, keepdims=True)",
        "x.cumsum(), m.cumprod(), x.argsort(axis=1), x.take(v, axis=1), x.take(v), x.repeat(2, axis=0)",
        "x.clip(1, 1.5), x.round(), x.round(1), x.astype('int8'), x.astype(np.float64), x.dot(m.T), x[:1].squeeze()",
        "np.sum(x), np.mean(x, 0), np.max(x, 1), np.var(x, 1), np.all(mask), np.transpose(x), np.exp(x)",
        "np.sort(x), np.argsort(x), np.nonzero(mask), np.repeat(x, 2), np.reshape(x, -1), np.concatenate([x, y])",
        "np.argwhere(mask), np.flatnonzero(mask), np.var(x), np.std(x), np.squeeze(x[:1], 0), np.where(mask)",
        "np.float32(2) * x, np.ones(4, 'f4') + x, list(m), 3 in i, 7 in i, [5, 6, 7][v[0]]",
    ],
)
def test_calls_in_numpys_style(call):
    assert_same(eval(call, operands(pt.asarray)), eval(call, operands(np.asarray)))


@pytest.mark.parametrize("name", ["split", "sort"])
def test_numpys_keyword_is_refused_where_only_the_function_has_its_meaning(name):
    with pytest.raises(pt.Error, match=f"NumPy's meaning use pelton.{name}"):
        getattr(pt.ones((2, 2)), name)(1, axis=1)


def test_a_method_that_is_missing_is_named_as_pytorchs():
    assert not hasattr(pt.ones(1), "svd")
    with pytest.raises(pt.Error, match=r"Tensor\.svd is a PyTorch feature that Pelton lacks"):
        pt.ones((2, 2)).svd()


def test_each_deferred_method_exists_and_has_a_docstring():
    names = {*deferred.NAMES} - {*deferred.LACKING}
    assert [name for name in names if not getattr(pt.Tensor, name).__doc__] == []


def test_conversions_to_python():
    assert (int(pt.asarray(-2.7)), float(pt.asarray([3])), complex(pt.asarray(0.5))) == (-2, 3.0, 0.5 + 0j)
    assert operator.index(pt.asarray(2**64 - 1, pt.uint64)) == 2**64 - 1
    assert pt.asarray([0.5]) and not pt.asarray(0)
    assert f"{pt.asarray(0.25):.1%} {pt.asarray(7)} {pt.asarray([7])}" == "25.0% 7 Tensor([7])"
    assert type(pickle.loads(pickle.dumps(pt.ones(3).size))) is int


def test_a_conversion_that_changes_nothing_gives_the_tensor_itself():
    x = pt.ones(2)
    assert x.float() is x.to(pt.float32) is x.to_device("cpu") is x.astype(pt.float32, copy=False) is pt.asarray(x) is x


@pytest.mark.parametrize(
    "call",
    [
        "x.clone()", "x.copy()", "x.astype(x.dtype)", "x.to(copy=True)", "pt.asarray(x,copy=True)",
        "copy.copy(x)", "+x", "pt.clip(x)", "pt.conj(x)", "pt.roll(x,0)", "pt.roll(x,(),())", "pt.tile(x,1)",
        "pt.repeat(x,1,0)", "pt.pad(x,0)", "pt.diff(x,0)", "pt.concat([x])", "pt.stack([x])",
        "pt.reshape(x,-1,copy=True)", "pt.sum(x,())", "pt.floor(x)", "pt.sort(x)", "pt.cumsum(x)", "pt.meshgrid(x)[0]",
        "pt.full(2,x)", "pt.round(x,1)", "x.topk(2).indices", "x.max(dim=0).values", "x**1",
    ],
)  # fmt: skip
def test_a_new_value_can_be_changed_without_changing_its_source(call):
    x = pt.asarray([1, 2])
    assert not eval(call).zero_().any()
    assert x.tolist() == [1, 2]


def test_in_place_methods_are_differentiated():
    x = pt.asarray([1.0, 2.0, 3.0], requires_grad=True)
    (x * 1).mul_(x).add_(x, alpha=3).masked_fill_(x == 1, 0).clamp_(max=12).sum().backward()
    assert x.grad.tolist() == [0, 7, 0]


def test_scatter_into_a_corner_is_differentiated():
    x, source = pt.ones((2, 2), requires_grad=True), pt.ones((2, 2), requires_grad=True)
    x.scatter(1, pt.asarray([[1]]), source).sum().backward()
    assert (x.grad.tolist(), source.grad.tolist()) == ([[1, 0], [1, 1]], [[1, 0], [0, 0]])


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (pt.asarray(2), "Tensor(2)"),
        (pt.asarray([True, False]), "Tensor([ True, False])"),
        (pt.asarray([[1.5, 2], [3, np.nan]]), "Tensor([[1.5, 2. ],\n        [3. , nan]])"),
        (pt.ones(1, pt.bfloat16, requires_grad=True), "Tensor([1.], dtype=bfloat16, requires_grad=True)"),
        (pt.zeros(0), "Tensor([])"),
        (pt.zeros((2, 0), pt.int64), "Tensor([], shape=(2, 0), dtype=int64)"),
        (pt.arange(2000), "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,))"),
    ],
    ids=range(7),
)
def test_repr(x, text):
    assert repr(x) == str(x) == text


def test_repr_of_a_large_tensor_reads_only_what_it_shows():
    row = np.arange(1 << 20)
    expected = np.array2string(np.broadcast_to(row, (1 << 20, 7, 1 << 20)), separator=", ", prefix="Tensor(")
    assert repr(pt.broadcast_to(row, (1 << 20, 7, 1 << 20))) == f"Tensor({expected}, shape=(1048576, 7, 1048576))"


@pytest.mark.parametrize("size", [2, 5000])
def test_repr_of_a_failed_tensor_shows_its_error(size):
    text = repr(pt.ones(3)[pt.full(size, 7)])
    assert f"shape=({size},)" in text and "OutOfRangeError" in text and "7" in text


class Tagged(pt.Tensor):
    pass


def pickled(value):
    return pickle.loads(pickle.dumps(value))


duplicators = pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])


@duplicators
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_a_duplicate_has_the_same_bits(duplicate, dtype):
    raw = np.random.default_rng(0).integers(0, 2 if dtype is pt.bool else 256, (64, 64 * dtype.itemsize), np.uint8)
    whole = pt._core.from_numpy(raw.view(f"u{dtype.itemsize}"), dtype, False)
    for x in (whole, whole.T[::-2], whole[0, 0], whole[:0]):
        twin = duplicate(x)
        assert (twin.dtype, twin.shape) == (dtype, x.shape)
        assert pt._core.to_bytes(twin).tobytes() == pt._core.to_bytes(x).tobytes()


@duplicators
@pytest.mark.parametrize("cls", [Tagged, nn.Parameter])
def test_a_duplicate_keeps_class_attributes_and_identity(duplicate, cls):
    x = cls(pt.ones(2), requires_grad=True)
    x.notes = ["tied"]
    first, second = duplicate([x, x])
    assert first is second is not x
    assert (type(first), first.requires_grad, first.is_leaf) == (cls, True, True)
    assert first.notes == ["tied"] and first.notes is not x.notes
    first.data.zero_()
    assert x.tolist() == [1, 1]


@duplicators
def test_a_duplicate_keeps_an_attribute_that_leads_back_to_it(duplicate):
    x = Tagged(pt.ones(2))
    x.itself = x
    twin = duplicate(x)
    assert twin.itself is twin


def test_a_deep_copy_has_a_gradient_of_its_own():
    x = pt.ones(2, requires_grad=True)
    (x * 3).sum().backward()
    twin = copy.deepcopy(x)
    twin.sum().backward()
    assert (x.grad.tolist(), twin.grad.tolist()) == ([3, 3], [4, 4])


def test_a_duplicate_of_shared_memory_is_not_shared():
    array = np.ones(2)
    twin = copy.deepcopy(pt.asarray(array, copy=False))
    array[:] = 0
    assert twin.tolist() == [1, 1]


def test_functions_and_dtypes_pickle_by_name():
    assert pickled([pt.exp, pt.add, pt.sum, pt.int8]) == [pt.exp, pt.add, pt.sum, pt.int8]


@pytest.mark.parametrize("call", ["x.mm(y.mT)", "m.bmm(m.T)", "x.bmm(y[:1].mT)", "m.index_add(0, v, m[:1])"])
def test_methods_that_do_not_broadcast_in_pytorch_refuse_to(call):
    with pytest.raises(pt.errors.InvalidValueError, match=call[2:].partition("(")[0]):
        eval(call, operands(pt.asarray))


def test_index_add_passes_gradients_to_both_operands():
    x, source = pt.zeros((3, 2), requires_grad=True), pt.ones((3, 2), requires_grad=True)
    seed = np.arange(6, dtype=np.float32).reshape(3, 2)
    x.index_add(0, pt.asarray([2, 0, 2]), source, alpha=3).backward(seed)
    assert_same((x.grad, source.grad), (seed, 3 * seed[[2, 0, 2]]))
