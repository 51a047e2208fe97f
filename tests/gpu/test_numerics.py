"""The GPU's arithmetic on single elements, over far more values than the conformance suite tries."""

import itertools
import math

import numpy as np
import pytest

import pelton as pt
import pelton.nn.functional as F
from conformance import references
from conformance.harness import ALL, FLOATS, INTEGERS, SUMMED, TOLERANCE, assert_close, quietly, rounded
from gpus import GPU

HALVES = (pt.float16, pt.bfloat16)
TRANSCENDENTAL = [
    "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh",
    "tanh", "asinh", "acosh", "atanh", "erf",
]  # fmt: skip
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
ACTIVATIONS = {
    "relu": (F.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (pt.sigmoid, references.sigmoid),
    "tanh": (pt.tanh, np.tanh),
    "silu": (F.silu, lambda x: x * references.sigmoid(x)),
    "gelu": (F.gelu, references.gelu),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), references.gelu_tanh),
}


def each(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: dtype.name)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with quietly():
        yield


def nearest(values, dtype):
    """The nearest values of a float dtype, as float64, also where they are subnormal or overflow."""
    if dtype is not pt.bfloat16:
        return rounded(values, dtype)
    limits = pt.finfo(dtype)
    least = limits.smallest_normal * limits.eps
    result = np.where(np.abs(values) < limits.smallest_normal, np.rint(values / least) * least, rounded(values, dtype))
    return np.where(np.abs(result) > limits.max, result * math.inf, result)


def edges(dtype):
    if dtype is pt.bool:
        return np.array([False, True])
    if not dtype.is_floating_point:
        limits = pt.iinfo(dtype)
        near = [limits.min, limits.min + 1, -2, -1, 0, 1, 2, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
        return np.array([value for value in near if value >= limits.min], dtype.name)
    limits = pt.finfo(dtype)
    tiny = [0, limits.smallest_normal * limits.eps, limits.smallest_normal]
    sizes = np.array([*tiny, 0.5, 1, 1.5, 2, 2.5, 3, 2.0**31, 2.0**32, 2.0**63, 2.0**64, limits.max, math.inf])
    return nearest(np.concatenate([sizes, -sizes, [math.nan]]), dtype)


def spread(dtype, seed, count=4000):
    """Values of every size. Among floats, those that are near 1, whole, or of everyday size have a share too."""
    rng = np.random.default_rng(seed)
    if dtype is pt.bool:
        return rng.random(count) < 0.5
    if not dtype.is_floating_point:
        limits = pt.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, count, dtype.name, endpoint=True)
        return values >> rng.integers(0, limits.bits, count, dtype.name)
    limits = pt.finfo(dtype)
    powers = math.log2(limits.smallest_normal * limits.eps), math.log2(limits.max)
    sizes = [
        2 ** rng.uniform(*powers, count),
        2 ** rng.uniform(-30, 30, count),
        1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-24, 0, count),
        rng.integers(0, 40, count) / 2,
        rng.uniform(0, 4, count),
        rng.uniform(0, 110, count),
    ]
    return nearest(np.ravel(rng.choice([-1, 1], (len(sizes), count)) * sizes), dtype)


def singles(dtype):
    return np.concatenate([edges(dtype), spread(dtype, 0)])


def pairs(dtype):
    """Each edge with each other, and then numbers of like and of unlike kinds."""
    (a_edges, b_edges), a, b = np.meshgrid(edges(dtype), edges(dtype)), spread(dtype, 0), spread(dtype, 1)
    shuffled = np.random.default_rng(2).permutation(b)
    return np.concatenate([a_edges.ravel(), a, a]), np.concatenate([b_edges.ravel(), b, shuffled])


def on_gpu(function, dtype, *arrays):
    return function(*(pt.asarray(array, dtype).to(GPU) for array in arrays)).to("cpu")


def assert_identical(actual, expected):
    """Also in the signs of zeros."""
    values = actual.numpy()
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[expected == 0]), np.signbit(expected[expected == 0]))


def check_exact(name, dtype, *arrays):
    expected = getattr(np, name)(*arrays)
    expected = nearest(expected, dtype) if expected.dtype.kind == "f" else expected
    assert_identical(on_gpu(getattr(pt, name), dtype, *arrays), expected)


def check_close(name, dtype, *arrays):
    exact = (references.erf if name == "erf" else getattr(np, name))(*arrays)
    expected = np.where(np.isinf(nearest(exact, dtype)), exact * math.inf, exact)
    assert_close(on_gpu(getattr(pt, name), dtype, *arrays), expected, TOLERANCE[dtype])


@each([pt.float16, pt.float32])
@pytest.mark.parametrize("name", TRANSCENDENTAL)
def test_transcendental_functions(name, dtype):
    check_close(name, dtype, singles(dtype))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_beside_a_multiple_of_a_right_angle(name):
    # No float32 is nearer to a multiple than the last.
    angles = [*(np.arange(1, 50_000) * math.pi / 2), 16367173 * 2.0**72]
    check_close(name, pt.float32, nearest(angles, pt.float32))


@each([pt.bfloat16, pt.float32])
@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "floor_divide", "remainder"])
def test_functions_of_two_floats(name, dtype):
    check_close(name, dtype, *pairs(dtype))


def test_powers_keep_their_digits_up_to_the_ends_of_the_range():
    bases = np.abs(spread(pt.float32, 0))
    exponents = np.random.default_rng(1).uniform(-150, 128, bases.size) / np.log2(bases)
    check_close("pow", pt.float32, bases, nearest(exponents, pt.float32))


def test_whole_powers_and_their_logarithms_are_exact():
    bases, exponents = np.meshgrid(np.arange(-40.0, 41), np.arange(25.0))
    fits = np.abs(bases**exponents) <= 2**24
    check_exact("pow", pt.float32, bases[fits], exponents[fits])
    check_exact("log2", pt.float32, 2.0 ** np.arange(-149, 128))
    check_exact("log10", pt.float32, 10.0 ** np.arange(11))


@each(FLOATS)
def test_basic_arithmetic_is_correctly_rounded(dtype):
    for name in ["negative", "abs", "floor", "ceil", "round", "trunc", "sqrt"]:
        check_exact(name, dtype, singles(dtype))
    for name in ["add", "subtract", "multiply", "divide", "copysign"]:
        check_exact(name, dtype, *pairs(dtype))


def test_float64_sums_that_cancel_and_remainders_are_exact():
    a = spread(pt.float64, 0)
    check_exact("subtract", pt.float64, a, a * (1 + 2.0 ** -np.random.default_rng(1).integers(0, 56, a.size)))
    check_exact("remainder", pt.float64, *pairs(pt.float64))
    check_close("floor_divide", pt.float64, *pairs(pt.float64))


@each([pt.float32, pt.float64])
def test_floats_are_ordered(dtype):
    a, b = pairs(dtype)
    for name in [*COMPARISONS, "maximum", "minimum"]:
        np.testing.assert_array_equal(on_gpu(getattr(pt, name), dtype, a, b).numpy(), getattr(np, name)(a, b))


@each(FLOATS)
def test_nextafter(dtype):
    a, b = pairs(dtype)
    expected = pt.nextafter(pt.asarray(a, dtype), pt.asarray(b, dtype))
    assert_identical(on_gpu(pt.nextafter, dtype, a, b), expected.numpy())


@each(INTEGERS)
def test_integer_arithmetic(dtype):
    a, b = pairs(dtype)
    for name in ["abs", "negative", "sign", "bitwise_invert"]:
        check_exact(name, dtype, a)
    for name in ["add", "multiply", "less", "bitwise_left_shift", "bitwise_right_shift"]:
        check_exact(name, dtype, a, b)
    for name in ["floor_divide", "remainder"]:
        check_exact(name, dtype, a[b != 0], b[b != 0])
    check_exact("pow", dtype, a[b >= 0], b[b >= 0])


def converted(values, dtype):
    if dtype.is_floating_point:
        # An integer goes straight to float32, and from there to half precision.
        is_direct = values.dtype.kind == "f" or dtype is pt.float64
        return nearest((values if is_direct else values.astype(np.float32)).astype(np.float64), dtype)
    if values.dtype.kind != "f" or dtype is pt.bool:
        return values.astype(dtype.name)
    limits = pt.iinfo(dtype)
    within = (0 if math.isnan(value) else int(min(max(value, limits.min), limits.max)) for value in values.tolist())
    return np.fromiter(within, dtype.name)


@each(ALL)
def test_casts(dtype):
    values = singles(dtype)
    x = pt.asarray(values, dtype).to(GPU)
    for target in ALL:
        assert_identical(x.astype(target).to("cpu"), converted(values, target))


@each(HALVES)
def test_half_precision_rounds_once_at_every_tie(dtype):
    bits = np.arange(1 << 15, dtype=np.uint32)
    values = bits.astype(np.uint16).view(np.float16) if dtype is pt.float16 else (bits << 16).view(np.float32)
    values = values[np.isfinite(values)].astype(np.float64)
    ties = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
    for source in (pt.float32, pt.float64):
        sides = [np.nextafter(ties.astype(source.name), toward) for toward in (-math.inf, math.inf)]
        tried = np.concatenate([ties, *sides])
        assert_identical(on_gpu(lambda x: x.astype(dtype), source, tried), nearest(tried, dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_gradients(name):
    (function, reference), step = ACTIVATIONS[name], 1e-5
    x = nearest(np.linspace(-20, 20, 20_000), pt.float32)
    assert np.all(np.abs(on_gpu(function, pt.float32, x).numpy() - reference(x)) <= 1e-6 * np.maximum(x, 1))
    slopes = (reference(x + step) - reference(x - step)) / (2 * step)
    gradient = pt.grad(lambda x: function(x).sum())
    assert_close(on_gpu(gradient, pt.float32, x), slopes, TOLERANCE[pt.float32], SUMMED)
    for each_function in (function, gradient):
        expected = each_function(pt.asarray(edges(pt.float32), pt.float32)).numpy()
        np.testing.assert_allclose(on_gpu(each_function, pt.float32, edges(pt.float32)).numpy(), expected, 1e-6, 1e-6)


def test_fused_sums_are_not_regrouped():
    def absorbed(a, b):
        return pt.stack([(a + b) - b, (a - b) + b, a - a])

    a, b = (values.astype(np.float32) for values in pairs(pt.float32))
    assert_identical(on_gpu(pt.jit(absorbed), pt.float32, a, b), np.stack([(a + b) - b, (a - b) + b, a - a]))


def test_a_widened_integer_keeps_its_sign_in_a_fused_kernel():
    values = singles(pt.int32)
    assert_identical(on_gpu(pt.jit(lambda x: abs(x.astype(pt.int64))), pt.int32, values), abs(values.astype(np.int64)))


def drawn_on_both(draw):
    """The second draw after a seed whose halves both count."""
    for device in (GPU, "cpu"):
        pt.manual_seed(0x1234_5678_9ABC_DEF0)
        draw(device)
        yield draw(device).to("cpu")


@each(FLOATS)
def test_uniform_numbers_and_dropout_are_those_of_the_cpu(dtype):
    actual, expected = drawn_on_both(lambda device: pt.rand(101, 99, dtype=dtype, device=device))
    assert_identical(actual, expected.numpy())
    for p in (1e-12, 0.3, 1):
        actual, expected = drawn_on_both(lambda device, p=p: F.dropout(pt.ones(9999, dtype=dtype, device=device), p))
        assert_identical(actual, expected.numpy())


@each([*HALVES, pt.float32])
def test_normal_numbers_are_those_of_the_cpu(dtype):
    actual, expected = drawn_on_both(lambda device: pt.randn(99_999, dtype=dtype, device=device))
    assert_close(actual, expected.numpy(), TOLERANCE[dtype])


def test_random_integers_are_those_of_the_cpu():
    for low, high in itertools.combinations([-(1 << 63), -5, 7, 1 << 40, (1 << 63) - 1], 2):
        actual, expected = drawn_on_both(lambda device, ends=(low, high): pt.randint(*ends, (9999,), device=device))
        assert_identical(actual, expected.numpy())
