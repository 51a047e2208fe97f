"""NaN, infinities, signed zeros and the ends of the integer ranges, as NumPy treats them."""

import itertools
import math

import numpy as np
import pytest

import pelton as pt
from conformance import references
from conformance.harness import FLOATS, INTEGERS, TOLERANCE, assert_close, quietly, rounded

nan, inf = math.nan, math.inf
UNARY = [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "expm1", "floor",
    "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "logical_not", "negative", "positive", "reciprocal",
    "round", "sign", "signbit", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
ARITHMETIC = ["add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
# The standard leaves the sign of these functions' zeros open.
UNSIGNED_ZEROS = {"maximum", "minimum", "sign"}

floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
integers = pytest.mark.parametrize("dtype", INTEGERS, ids=lambda dtype: dtype.name)


def special_floats(dtype):
    limits = pt.finfo(dtype)
    sizes = [0, limits.smallest_normal * limits.eps, limits.smallest_normal, 0.5, 1, 2.5, 3, 100, limits.max, inf]
    return np.array([*sizes, *(-float(size) for size in sizes), nan])


def special_integers(dtype):
    limits = pt.iinfo(dtype)
    near = [limits.min, limits.min + 1, -2, -1, 0, 1, 2, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
    return np.array([value for value in near if value >= limits.min], dtype.name)


def check(run, name, dtype, *arrays):
    with quietly():
        expected = getattr(np, name)(*arrays)
        if expected.dtype.kind == "f":
            overflows = np.abs(rounded(expected, dtype)) > pt.finfo(dtype).max
            expected = np.where(overflows, expected * inf, expected)
    actual = run(getattr(pt, name), *(pt.asarray(array, dtype) for array in arrays))
    assert_close(actual, expected, TOLERANCE.get(dtype))
    if expected.dtype.kind == "f" and name not in UNSIGNED_ZEROS:
        zeros = expected == 0
        assert np.array_equal(np.signbit(actual.numpy()[zeros]), np.signbit(expected[zeros]))


@floats
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_float(run, name, dtype):
    check(run, name, dtype, special_floats(dtype))


@floats
@pytest.mark.parametrize(
    "name", [*COMPARISONS, *ARITHMETIC, "divide", "pow", "atan2", "hypot", "copysign", "logaddexp"]
)
def test_functions_of_two_floats(run, name, dtype):
    check(run, name, dtype, *np.meshgrid(special_floats(dtype), special_floats(dtype)))


@pytest.mark.parametrize("dtype", [pt.float16, pt.float32, pt.float64], ids=lambda dtype: dtype.name)
def test_nextafter(run, dtype):
    a, b = np.meshgrid(*[special_floats(dtype).astype(dtype.name)] * 2)
    with quietly():
        np.testing.assert_array_equal(run(pt.nextafter, pt.asarray(a), pt.asarray(b)).numpy(), np.nextafter(a, b))


@integers
@pytest.mark.parametrize(
    "name", ["abs", "negative", "sign", "square", "bitwise_invert", "signbit", "isinf", "isfinite"]
)
def test_functions_of_one_integer(run, name, dtype):
    check(run, name, dtype, special_integers(dtype))


@integers
@pytest.mark.parametrize("name", COMPARISONS + ARITHMETIC + BITWISE)
def test_functions_of_two_integers(run, name, dtype):
    values = special_integers(dtype)
    check(run, name, dtype, *np.meshgrid(values, values[values != 0] if name in ARITHMETIC[3:5] else values))


@floats
@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "cumsum", "sort"]
)
def test_a_special_value_anywhere_in_a_reduction(run, name, dtype):
    """Row `i` has the value at place `i`: in each lane of a vector, and in the remainder after the last one."""
    for value, axis in itertools.product((nan, inf, -inf), (0, 1)):
        array = np.where(np.eye(37, dtype=bool), value, 1.0)
        with quietly():
            expected = getattr(np, name)(array, axis=axis)
        actual = run(lambda x, axis=axis: getattr(pt, name)(x, axis=axis), pt.asarray(array, dtype))
        assert_close(actual, expected, 0)


@floats
def test_nan_is_the_largest_and_zeros_are_equal_in_an_order(run, dtype):
    array = np.array([nan, 1, 0.0, -inf, nan, -0.0, inf, 0.0, -nan, 1])
    x = pt.asarray(array, dtype)
    assert run(pt.argsort, x).tolist() == np.argsort(array, stable=True).tolist()
    assert run(lambda x: pt.argsort(x, descending=True), x).tolist() == references.descending_order(array).tolist()
    assert run(lambda x: pt.searchsorted(pt.sort(x), x), x).tolist() == np.searchsorted(np.sort(array), array).tolist()
    assert run(pt.isin, x, x).tolist() == np.isin(array, array).tolist()
    assert run(pt.unique_counts, x).counts.tolist() == [1, 3, 2, 1, 1, 1, 1]


def test_clip_passes_nan_on(run):
    x, low, high = np.meshgrid(*[np.array([nan, -inf, -1, 1, inf])] * 3)
    for requires_grad in (False, True):
        operands = (pt.asarray(each, requires_grad=requires_grad) for each in (x, low, high))
        assert_close(run(pt.clip, *operands).detach(), np.clip(x, low, high), 0)


def test_isclose(run):
    a, b = np.meshgrid(*[special_floats(pt.float64)] * 2)
    for equal_nan in (False, True):
        with quietly():
            expected = np.isclose(a, b, equal_nan=equal_nan)
        assert_close(
            run(lambda a, b, e=equal_nan: pt.isclose(a, b, equal_nan=e), pt.asarray(a), pt.asarray(b)), expected, 0
        )


def test_exponentials_do_not_overflow_on_the_way(run):
    x = pt.asarray([[1000.0, 1000.0], [-1000.0, -1000.0], [-inf, 0.0], [-inf, -inf], [inf, 0.0], [nan, 0.0]])
    expected = np.array([1000 + math.log(2), math.log(2) - 1000, 0, -inf, inf, nan])
    assert_close(run(lambda x: pt.logsumexp(x, 1), x), expected, TOLERANCE[pt.float32])
    assert run(pt.softmax, x[:3]).tolist() == [[0.5, 0.5], [0.5, 0.5], [0, 1]]
    assert run(pt.sigmoid, pt.asarray([-inf, -1000, 1000, inf])).tolist() == [0, 0, 1, 1]


@integers
def test_floats_saturate_when_they_become_integers(run, dtype):
    limits = pt.iinfo(dtype)
    converted = run(lambda x: x.astype(dtype), pt.asarray([-inf, -1e30, -0.9, nan, 1.9, 1e30, inf]))
    assert converted.tolist() == [limits.min, limits.min, 0, 0, 1, limits.max, limits.max]


@pytest.mark.parametrize(("dtype", "bits"), [(pt.float16, 10), (pt.bfloat16, 7)], ids=str)
def test_a_float64_beside_a_tie_is_rounded_once(run, dtype, bits):
    step = 2.0**-bits
    values = [1 + step / 2 + 2.0**-40, 1 + step / 2, 1 + 3 * step / 2 - 2.0**-40, 1 + 3 * step / 2]
    expected = [1 + step, 1, 1 + step, 1 + 2 * step]
    assert run(lambda x: x.astype(dtype), pt.asarray(values, pt.float64)).tolist() == expected
    assert [run(lambda value=value: pt.full((), -value, dtype=dtype)).item() for value in values] == [
        -x for x in expected
    ]
