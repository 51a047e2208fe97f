"""Making tensors, what the namespace says about itself, and its errors. Values are in the conformance suite."""

import array
import collections
import importlib
import pkgutil

import numpy as np
import pytest

import pelton as pt
from conformance.harness import ALL, INTEGERS


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        (True, pt.bool, True),
        (3, pt.int64, 3),
        (0.5, pt.float32, 0.5),
        ([], pt.float32, []),
        ([[], []], pt.float32, [[], []]),
        ([True, 2], pt.int64, [1, 2]),
        (((1, 2.5), [True, 1e300]), pt.float32, [[1, 2.5], [1, np.inf]]),
        ([2**63 - 1], pt.int64, [2**63 - 1]),
        (range(3), pt.int64, [0, 1, 2]),
        (collections.deque([0.5]), pt.float32, [0.5]),
        (np.float64(0.1), pt.float64, 0.1),
        ([np.int8(1), np.int8(2)], pt.int8, [1, 2]),
        ([np.float16(1), 2], pt.float16, [1, 2]),
        ([np.ones(2), np.zeros(2)], pt.float64, [[1, 1], [0, 0]]),
        ([pt.asarray(1, pt.int8), 2.5], pt.float32, [1, 2.5]),
        ([[1, 2], pt.asarray([3.5, 4])], pt.float32, [[1, 2], [3.5, 4]]),
        (np.array([1], np.longlong), pt.int64, [1]),
        (b"ab", pt.uint8, [97, 98]),
        (array.array("d", [0.1]), pt.float64, [0.1]),
    ],
    ids=repr,
)
def test_asarray(data, dtype, values):
    x = pt.asarray(data)
    assert (x.dtype, x.tolist()) == (dtype, values)


def test_asarray_does_not_pass_through_the_default_dtype():
    assert pt.asarray([0.1, pt.asarray(1.0)], pt.float64).tolist() == [0.1, 1]
    assert pt.asarray(0.1, pt.float64).item() == 0.1
    assert pt.asarray([2**64 - 1], pt.uint64).item() == 2**64 - 1


def test_asarray_takes_an_object_that_gives_an_array():
    class Fresh:
        def __array__(self, dtype=None, copy=None):
            return np.arange(3, dtype=np.int16)

    assert pt.asarray(Fresh()).dtype is pt.int16
    with pytest.raises(ValueError, match="only copies"):
        pt.asarray(Fresh(), copy=False)


@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, memoryview, lambda a: np.broadcast_to(a[:, ::2], (2, 2, 2))]
)
def test_copy_false_shares_memory(view):
    source = np.zeros((2, 3))
    x = pt.asarray(view(source), copy=False)
    source += np.arange(6).reshape(2, 3)
    assert x.tolist() == view(source).tolist()


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1], None),
        (1, None),
        (np.ones(2)[::-1], None),
        (np.ones(2, ">f4"), None),
        (np.ones(2), pt.int8),
        (pt.ones(2), pt.int8),
    ],
    ids=range(6),
)
def test_copy_false_raises_where_it_cannot_share(data, dtype):
    with pytest.raises(ValueError, match="copy=False"):
        pt.asarray(data, dtype, copy=False)


def test_requires_grad_leaves_the_source_alone():
    source = pt.ones(2)
    x = pt.asarray(source, requires_grad=True)
    assert (x.requires_grad, x.is_leaf, source.requires_grad) == (True, True, False)


@pytest.mark.parametrize(
    "call",
    [
        "asarray([1.0],", "zeros(2,", "ones(2,", "empty(2,", "full(2,1.0,", "zeros_like(x,", "ones_like(x,",
        "empty_like(x,", "full_like(x,2,", "arange(2.0,", "linspace(0,1,2,", "eye(2,", "rand(2,", "randn(2,",
        "rand_like(x,", "randn_like(x,", "randint(2,(2,),", "randperm(2,",
    ],
)  # fmt: skip
def test_every_creation_function_takes_the_options(call):
    def create(**options):
        return eval(f"pt.{call}**options)", {"pt": pt, "x": pt.ones(2), "options": options})

    x = create(dtype=pt.float64, device="cpu", requires_grad=True)
    assert (x.dtype, x.device, x.requires_grad, x.is_leaf) == (pt.float64, pt.Device("cpu"), True, True)
    with pytest.raises(pt.Error, match="cuda"):
        create(device="cuda")


def test_ranges_at_the_ends_of_their_dtypes():
    assert pt.arange(2**64 - 2, 2**64, dtype=pt.uint64).tolist() == [2**64 - 2, 2**64 - 1]
    assert pt.arange(-(2**63), 2**63, 2**63).tolist() == [-(2**63), 0]
    assert pt.linspace(0.1, 0.7, 4, dtype=pt.float64)[-1].item() == 0.7
    assert pt.linspace(-1, 1, 5, dtype=pt.int8).tolist() == np.linspace(-1, 1, 5, dtype=np.int8).tolist()
    assert pt.clip(pt.asarray([0, 255], pt.uint8), -1, 300).tolist() == [0, 255]


def test_limits():
    for dtype in INTEGERS:
        limits = np.iinfo(dtype.name)
        assert pt.iinfo(dtype) == (limits.bits, limits.max, limits.min, dtype)
    for dtype in (pt.float16, pt.float32, pt.float64):
        limits = np.finfo(dtype.name)
        assert pt.finfo(pt.ones(1, dtype)) == (limits.bits, limits.eps, limits.max, limits.min, limits.tiny, dtype)
    assert pt.finfo(pt.bfloat16).max == np.uint32(0x7F7F0000).view(np.float32)


@pytest.mark.parametrize(
    "kind", ["bool", "signed integer", "integral", "real floating", "numeric", ("bool", "integral")]
)
def test_kinds(kind):
    expected = np.__array_namespace_info__().dtypes(kind=kind)
    assert pt.__array_namespace_info__().dtypes(kind=kind).keys() == {
        name for name in expected if "complex" not in name
    }
    for dtype in ALL:
        assert pt.isdtype(dtype, kind) == np.isdtype(np.dtype(dtype.name.replace("bfloat", "float")), kind)


def test_a_tensor_leads_to_the_namespace():
    assert pt.ones(1).__array_namespace__(api_version=pt.__array_api_version__) is pt
    info = pt.__array_namespace_info__()
    assert info.default_device() in info.devices()
    assert info.default_dtypes()["real floating"] is pt.asarray(1.0).dtype
    assert pt.ones((1,) * info.capabilities()["max dimensions"]).tolist()


def test_all_of_the_namespace_is_exported_and_documented():
    for topic in pkgutil.iter_modules(pt._array.__path__, "pelton._array."):
        for name in getattr(importlib.import_module(topic.name), "__all__", ()):
            assert name in pt.__all__
            assert not callable(getattr(pt, name)) or getattr(pt, name).__doc__


ERRORS = [
    ("pt.asarray('12')", TypeError, "not str"),
    ("pt.asarray(['1', '2'], pt.float32)", TypeError, "not str"),
    ("pt.asarray([1, 2j])", TypeError, "not complex"),
    ("pt.asarray([1, None])", TypeError, "not NoneType"),
    ("pt.asarray({1: 2})", TypeError, "from dict"),
    ("pt.asarray(np.ones(2, complex))", TypeError, "complex128.*float32"),
    ("pt.asarray(np.array([1], object))", TypeError, "object"),
    ("pt.asarray([[1, 2], [3]])", ValueError, "ragged"),
    ("pt.asarray([1, [2]])", ValueError, "ragged"),
    ("pt.asarray([x, x[0]])", ValueError, "ragged"),
    ("pt.asarray(endless)", ValueError, "nested"),
    ("pt.asarray([x, endless])", ValueError, "nested"),
    ("pt.asarray([300], pt.uint8)", OverflowError, "uint8"),
    ("pt.asarray([2**63])", OverflowError, "int64"),
    ("pt.asarray(-1, pt.uint8)", OverflowError, "uint8"),
    ("pt.asarray([1], requires_grad=True)", pt.Error, "int64"),
    ("pt.zeros(2, 3)", TypeError, r"tuple"),
    ("pt.zeros((2, -1))", ValueError, "-1"),
    ("pt.arange(0, 1, 0)", ValueError, "arange.*steps of 0"),
    ("pt.arange(1e30)", ValueError, "too many"),
    ("pt.arange(300, dtype=pt.int8)", OverflowError, "arange.*int8"),
    ("pt.linspace(0, 1, -1)", ValueError, "linspace.*-1"),
    ("pt.eye(-1)", ValueError, "eye"),
    ("pt.tril(x[0])", ValueError, r"tril.*\(3,\)"),
    ("pt.meshgrid(x, indexing='z')", ValueError, "'xy' or 'ij'"),
    ("pt.finfo(pt.int8)", TypeError, "use iinfo"),
    ("pt.isdtype(pt.int8, 'whole')", ValueError, "'integral'"),
    ("pt.stack([x, x.T])", ValueError, r"stack.*\(2, 3\), \(3, 2\)"),
    ("pt.stack([])", ValueError, "stack"),
    ("pt.squeeze(x, 0)", ValueError, r"squeeze.*\(2, 3\)"),
    ("pt.flip(x, 2)", IndexError, "flip: axis 2"),
    ("pt.flip(x, (0, -2))", ValueError, "twice"),
    ("pt.expand_dims(x, 3)", IndexError, "expand_dims: axis 3"),
    ("pt.moveaxis(x, (0, 1), 0)", ValueError, "equally many"),
    ("pt.split(x, 2, 1)", ValueError, r"split.*\(2, 3\).*2 equal"),
    ("pt.roll(x, (1, 2, 3), (0, 1))", ValueError, "roll"),
    ("pt.tile(x, -1)", ValueError, "tile.*negative"),
    ("pt.repeat(x, [1, -1], 0)", ValueError, "repeat.*negative"),
    ("pt.repeat(x, [1, 1], 1)", ValueError, r"repeat.*\(2,\).*3"),
    ("pt.repeat(x, 1.5)", TypeError, "integers"),
    ("pt.pad(x, -1)", ValueError, "pad.*negative"),
    ("pt.pad(x, (1, 2, 3))", ValueError, "pair for each axis"),
    ("pt.pad(x, 1, 'mirror')", ValueError, "reflect"),
    ("pt.pad(x, 1, 'edge', constant_values=2)", ValueError, "constant_values"),
    ("pt.cumulative_sum(x)", ValueError, "name an axis"),
    ("pt.var(x, 2)", IndexError, "var: axis 2"),
    ("pt.diff(x, -1)", ValueError, "diff"),
    ("pt.softmax(x, 0, dim=1)", TypeError, "axis and dim"),
    ("pt.topk(x, 4)", ValueError, r"topk.*4.*\(2, 3\)"),
    ("pt.nonzero(x[0, 0])", ValueError, "0-d"),
    ("pt.where(x > 0, x)", TypeError, "both x1 and x2"),
    ("pt.searchsorted(x[0], x, side='up')", ValueError, "'left' or 'right'"),
    ("pt.tensordot(x, x, 1)", ValueError, r"tensordot.*\(2, 3\)"),
    ("pt.vecdot(x, x[:, :1])", ValueError, r"vecdot.*\(2, 1\)"),
    ("pt.einsum(x, x)", TypeError, "equation"),
    ("pt.linalg.matrix_norm(x, ord=3)", ValueError, "'nuc'.*not 3"),
    ("pt.linalg.diagonal(x[0])", ValueError, r"diagonal.*\(3,\)"),
    ("pt.linalg.norm(x[None], 1)", ValueError, "order 1"),
    ("pt.rand(2, dtype=pt.int8)", TypeError, "randint"),
    ("pt.randint(3, 3, (1,))", ValueError, "low < high"),
    ("pt.randint(0, 3)", TypeError, "needs a shape"),
    ("pt.randint(300, (1,), dtype=pt.uint8)", OverflowError, "uint8"),
    ("pt.randperm(1000, dtype=pt.bfloat16)", OverflowError, "bfloat16"),
    ("pt.multinomial(x, 4)", ValueError, "replacement=False"),
    ("bool(x)", ValueError, r"any\(\) or all\(\)"),
    ("float(x)", TypeError, r"\(2, 3\)"),
    ("range(x[0, 0])", TypeError, "float32"),
    ("list(x[0, 0])", TypeError, "0-d"),
    ("x.sum(dims=0)", TypeError, "sum.*'dims'"),
    ("x.view(pt.int32)", TypeError, "astype"),
    ("x.split([1, 2])", ValueError, r"split.*\(2, 3\)"),
    ("x.gather(1, pt.zeros((3, 1), pt.int64))", ValueError, r"gather.*\(3, 1\)"),
    ("x.gather(1, pt.full((1, 1), -1)).item()", IndexError, "-1"),
    ("x.long().clamp_(0.5)", TypeError, "float32.*int64"),
    ("x.long().div_(2)", TypeError, "int64"),
    ("x[0].clone().masked_fill_(x > 0, 0)", ValueError, r"masked_fill_.*\(2, 3\)"),
    ("x.masked_fill(x, 0)", TypeError, "bool"),
    ("x.fill_(x)", ValueError, "copy_"),
    ("pt.split(x[:0], 2**62)", ValueError, "too many"),
    ("x[:0].chunk(2**62)", ValueError, "too many"),
    ("pt.broadcast_to(x[0, 0], 2**40).split(1)", ValueError, "too many"),
    ("pt.unstack(pt.broadcast_to(x[0, 0], 2**40))", ValueError, "too many"),
    ("x.sum(keepdims='yes')", TypeError, "True or False"),
    ("x.requires_grad_('yes')", TypeError, "True or False"),
    ("pt.asarray([0, -1], pt.uint64)", OverflowError, "-1 is out of bounds"),
    ("pt.asarray([[1.0], [128.5]], pt.int8)", OverflowError, "128 is out of bounds"),
    ("pt.stack(3)", TypeError, "list of arrays"),
    ("pt.nn.functional.layer_norm(x, 3)", TypeError, "normalized_shape"),
    ("pt.nn.functional.layer_norm(x, (3,), eps='small')", TypeError, "real number"),
    ("pt.checkpoint(x)", TypeError, "function"),
    ("x.to('cuda')", pt.Error, "cuda"),
    ("x.__array_namespace__(api_version='1999')", ValueError, "2025.12"),
]


@pytest.mark.parametrize(("call", "kind", "message"), ERRORS, ids=[call for call, *_ in ERRORS])
def test_errors(call, kind, message):
    endless = []
    endless.append(endless)
    with pytest.raises(kind, match=message) as caught:
        eval(call, {"pt": pt, "np": np, "x": pt.ones((2, 3)), "endless": endless})
    assert isinstance(caught.value, pt.Error)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("kind", ["distinct", "ties", "sparse", "infinite", "integers", "bool"])
@pytest.mark.parametrize(("shape", "axis", "k"), [((20_011,), 0, 50), ((3, 70_000), 1, 2), ((4, 1333, 5), 1, 5)])
def test_topk_of_a_long_axis_is_the_start_of_a_stable_sort(shape, axis, k, kind, largest):
    rng = np.random.default_rng(0)
    x = {
        "distinct": lambda: rng.normal(size=shape),
        "ties": lambda: rng.choice([-1.0, -0.0, 0.0, 1.0], shape, p=[0.001, 0.499, 0.499, 0.001]),
        "sparse": lambda: np.where(rng.random(shape) < 0.002, np.nan, rng.normal(size=shape)),
        "infinite": lambda: rng.choice([np.nan, np.inf, 1.0], shape, p=[0.99, 0.009, 0.001]),
        "integers": lambda: np.arange(np.prod(shape)).reshape(shape) // 3,
        "bool": lambda: rng.random(shape) < 0.002,
    }[kind]()
    ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
    expected = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    values, indices = pt.topk(x, k, axis, largest)
    np.testing.assert_array_equal(indices.numpy(), expected, strict=True)
    np.testing.assert_array_equal(values.numpy(), np.take_along_axis(x, expected, axis), strict=True)


def test_a_second_tensor_is_not_taken_for_the_axis_of_max():
    with pytest.raises(pt.errors.DTypeError, match="maximum"):
        pt.max(pt.ones((2, 3)), pt.asarray(0))


def test_from_dlpack_refuses_what_is_no_array():
    with pytest.raises(AttributeError, match="asarray") as caught:
        pt.from_dlpack([1, 2])
    assert isinstance(caught.value, pt.Error)
