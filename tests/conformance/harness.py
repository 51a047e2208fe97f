"""How a row of the table is checked."""

import math
import warnings
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pytest

import pelton as pt

BOOL = (pt.bool,)
SIGNED = (pt.int8, pt.int16, pt.int32, pt.int64)
INTEGERS = (*SIGNED, pt.uint8, pt.uint16, pt.uint32, pt.uint64)
FLOATS = (pt.float16, pt.bfloat16, pt.float32, pt.float64)
BITS, NUMBERS, ALL = BOOL + INTEGERS, INTEGERS + FLOATS, BOOL + INTEGERS + FLOATS

# By provider, the dtypes that it need not compute in.
UNSUPPORTED = {"gpu": (pt.float64,)}

# The relative error allowed in a value. For the 16-bit floats it is one unit in the last place.
TOLERANCE = {pt.float16: 2.0**-10, pt.bfloat16: 2.0**-7, pt.float32: 1e-6, pt.float64: 1e-14}
# A gradient is a formula of several steps, each of which rounds.
GRADIENT_SLACK = 4
# The step of the central differences of each order, and the relative error that they have themselves.
DIFFERENCES = {1: (1e-6, 1e-8), 2: (1e-4, 1e-5)}

# What an error is measured against: nothing, the element itself, or the largest element (where terms may cancel).
EXACT, POINTWISE, SUMMED = "exact", "pointwise", "summed"


def is_supported(dtype):
    return dtype not in UNSUPPORTED.get(pt.get_default_device().type, ())


@dataclass(frozen=True)
class Data:
    """An operand. Its shape is written like "3 n", where n is the size that the tests vary."""

    shape: str = "3 n"
    floats: tuple[float, float] = (-2, 2)
    integers: tuple[int, int | str] = (-20, 21)
    dtype: pt.DType | None = None

    def __call__(self, shape):
        return replace(self, shape=shape)

    def draw(self, rng, n, dtype):
        shape = tuple(n if size == "n" else int(size) for size in self.shape.split())
        if dtype is pt.bool:
            return rng.random(shape) < 0.6 if self.integers[0] <= 0 else np.ones(shape, bool)
        if not dtype.is_floating_point:
            low, high = max(self.integers[0], pt.iinfo(dtype).min), self.integers[1]
            return rng.integers(low, max(n, 1) if high == "n" else high, shape, dtype.name)
        # One value from each cell of a grid: no two are so close that a difference would step over their tie.
        (low, high), count = self.floats, math.prod(shape)
        cells = (rng.permutation(count) + rng.uniform(0.2, 0.8, count)) / max(count, 1)
        return rounded(low + (high - low) * cells.reshape(shape), dtype)


@dataclass(frozen=True)
class Case:
    """`function(xp, *operands)` is called with Pelton as `xp`, and for the expected result with NumPy.

    Where NumPy spells the operation in another way, `reference(*operands)` gives the expected result.
    """

    name: str
    function: Callable
    operands: tuple[Data, ...]
    reference: Callable | None = None
    dtypes: tuple[pt.DType, ...] = ALL
    accuracy: str = SUMMED
    # The dtype of float results, where it is not that of the operands.
    gives: pt.DType | None = None
    differentiable: bool = True
    sizes: range = range(1 << 20)

    def call(self, *tensors):
        return _as_list(self.function(pt, *tensors))

    def expect(self, *arrays):
        with quietly():
            results = self.reference(*arrays) if self.reference else self.function(np, *arrays)
        return [np.asarray(result) for result in _as_list(results)]


def _as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@contextmanager
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def rounded(values, dtype):
    """The nearest values that a float dtype has, as float64."""
    if dtype is not pt.bfloat16:
        return np.asarray(values).astype(dtype.name).astype(np.float64)
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * 256), exponent - 8))


def _transposed(array, dtype):
    return pt.asarray(array.T, dtype).T


def _sliced(array, dtype):
    """Every other element of a larger tensor, and backwards along the first axis."""
    window = tuple(slice(1, None, 2) if axis else slice(-2, None, -2) for axis in range(array.ndim))
    whole = np.ones([2 * size + 1 for size in array.shape], array.dtype)
    whole[window] = array
    return pt.asarray(whole, dtype)[window]


def _broadcast(array, dtype):
    return pt.broadcast_to(pt.asarray(array[:1] if array.ndim else array, dtype), array.shape)


LAYOUTS = {"contiguous": pt.asarray, "transposed": _transposed, "sliced": _sliced, "broadcast": _broadcast}


def assert_close(actual, expected, tolerance, accuracy=POINTWISE):
    """Also asserts the shape, and that NaN and the infinities are in the same places."""
    values = actual.numpy()
    assert values.shape == expected.shape
    if expected.dtype.kind != "f":
        assert values.dtype == expected.dtype
        assert np.array_equal(values, expected), f"{values} is not {expected}"
        return
    finite = np.isfinite(expected)
    scale = np.abs(expected[finite])
    if accuracy == SUMMED:
        scale = scale.max(initial=1.0)
    allowed = 0 if accuracy == EXACT else tolerance * np.maximum(scale, pt.finfo(actual).smallest_normal)
    assert np.array_equal(values[~finite], expected[~finite], equal_nan=True), f"{values} is not {expected}"
    errors = np.abs(values[finite] - expected[finite])
    assert np.all(errors <= allowed), f"off by up to {errors.max():.3g}: {values} is not {expected}"


class Trial:
    """One case, with operands of one dtype, size and layout."""

    def __init__(self, run, case, dtype, n, layout="contiguous"):
        self.run, self.case, self.dtype, self.layout = run, case, dtype, layout
        self.rng = np.random.default_rng([zlib.crc32(case.name.encode()), n])
        self.label = f"{case.name} in {dtype.name} with n = {n}, {layout}"
        self.arrays = [self._fitted(data.draw(self.rng, n, data.dtype or dtype)) for data in case.operands]
        self.variables = [place for place, data in enumerate(case.operands) if data.dtype is None]

    def _fitted(self, array):
        """Only equal rows can be laid out as a broadcast."""
        return np.broadcast_to(array[:1], array.shape) if self.layout == "broadcast" and array.ndim else array

    def tensors(self, dtype, layout):
        pairs = zip(self.arrays, self.case.operands, strict=True)
        return [LAYOUTS[layout](array, data.dtype or dtype) for array, data in pairs]

    def check(self, order=1):
        """Checks the value, and for floats the derivatives of the given order."""
        try:
            expected = self._check_value()
            if expected and self.dtype.is_floating_point and self.case.differentiable and self.variables:
                weights = [self._weights(result) for result in expected]
                if any(weight is not None for weight in weights):
                    (self._check_gradient if order == 1 else self._check_second_derivative)(weights)
        except Exception as error:
            error.add_note(self.label)
            raise

    def _check_value(self):
        tensors = self.tensors(self.dtype, self.layout)
        try:
            expected = self.case.expect(*self.arrays)
        except (ValueError, IndexError):
            assert any(array.size == 0 for array in self.arrays), "the reference may refuse only empty operands"
            with pytest.raises(pt.Error):
                self.run(self.case.call, *tensors)
            return None
        if not self.dtype.is_floating_point and any(result.dtype.kind == "f" for result in expected):
            expected = self.case.expect(*self._changed(lambda place: self.arrays[place].astype(np.float64)))
        float_dtype = self.case.gives or (self.dtype if self.dtype.is_floating_point else pt.float32)
        for actual, result in zip(self.run(self.case.call, *tensors), expected, strict=True):
            assert result.dtype.kind != "f" or actual.dtype is float_dtype
            assert_close(actual, result, TOLERANCE[float_dtype], self.case.accuracy)
        return expected

    def _changed(self, change):
        return [change(place) if place in self.variables else array for place, array in enumerate(self.arrays)]

    def _weights(self, result):
        """What a result is multiplied by in the loss. Every float dtype holds these exactly."""
        return self._fitted(self.rng.integers(-64, 65, result.shape) / 32) if result.dtype.kind == "f" else None

    def _direction(self, places):
        return [self.rng.uniform(-1, 1, array.shape) * (place in places) for place, array in enumerate(self.arrays)]

    def _gradients(self, weights, dtype, layout):
        def gradients(*tensors):
            def results(*operands):
                pairs = zip(self.case.call(*operands), weights, strict=True)
                return [result for result, weight in pairs if weight is not None]

            def of_variables(*variables):
                given = dict(zip(self.variables, variables, strict=True))
                return results(*(given.get(place, x) for place, x in enumerate(tensors)))

            outputs, pull_back = pt.vjp(of_variables, *(tensors[place] for place in self.variables))
            seeds = zip((weight for weight in weights if weight is not None), outputs, strict=True)
            return pull_back([LAYOUTS[layout](weight, output.dtype) for weight, output in seeds])

        return self.run(gradients, *self.tensors(dtype, layout))

    def _difference(self, weights, directions, power=1):
        """The derivative of `sum(weights * results ** power)` along each direction in turn, from the reference."""
        step, total = DIFFERENCES[len(directions)][0], 0.0
        for signs in np.ndindex(*[2] * len(directions)):
            moves = [[(-1) ** sign * step * part for part in way] for sign, way in zip(signs, directions, strict=True)]
            moved = self._changed(lambda place, moves=moves: self.arrays[place] + sum(move[place] for move in moves))
            pairs = zip(self.case.expect(*moved), weights, strict=True)
            terms = [(weight * result**power).ravel() for result, weight in pairs if weight is not None]
            total = total + (-1) ** sum(signs) * np.concatenate(terms)
        return total / (2 * step) ** len(directions)

    def _check_gradient(self, weights):
        """Against central differences. They cannot judge ties, which rounding to 16 bits and equal rows bring; there
        the gradient is held against the contiguous float64 one, which differences have checked at other points."""
        gradients, tolerance = self._gradients(weights, self.dtype, self.layout), GRADIENT_SLACK * TOLERANCE[self.dtype]
        for place, gradient in zip(self.variables, gradients, strict=True):
            assert (gradient.dtype, gradient.shape) == (self.dtype, self.arrays[place].shape)
        if self.dtype.itemsize == 2 or self.layout == "broadcast":
            with pt.default_device("cpu"):
                wide_gradients = self._gradients(weights, pt.float64, "contiguous")
            for gradient, wide in zip(gradients, wide_gradients, strict=True):
                assert_close(gradient, wide.numpy(), tolerance, SUMMED)
            return
        for place, gradient in zip(self.variables, gradients, strict=True):
            if gradient.size:
                direction = self._direction([place])
                terms = gradient.numpy() * direction[place]
                _assert_same_sum(terms, self._difference(weights, [direction]), tolerance + DIFFERENCES[1][1])

    def _check_second_derivative(self, weights):
        """Of a sum of squares, so that the backward pass is differentiated also where the operation is linear."""
        first, second = self._direction(self.variables), self._direction(self.variables)
        argnums = tuple(self.variables)

        def loss(*tensors):
            pairs = zip(self.case.call(*tensors), weights, strict=True)
            return sum(pt.sum(result * result * weight) for result, weight in pairs if weight is not None)

        def slope(*tensors):
            pairs = zip(argnums, pt.grad(loss, argnums)(*tensors), strict=True)
            return sum(pt.sum(gradient * first[place]) for place, gradient in pairs)

        curvatures = self.run(pt.grad(slope, argnums), *self.tensors(self.dtype, self.layout))
        terms = [(each.numpy() * second[place]).ravel() for place, each in zip(argnums, curvatures, strict=True)]
        _assert_same_sum(np.concatenate(terms), self._difference(weights, [first, second], 2), DIFFERENCES[2][1])


def _assert_same_sum(actual, expected, tolerance):
    """Along a random direction, the error of the sum is about the 2-norm of the errors of its terms."""
    scale = max(np.linalg.norm(actual), np.linalg.norm(expected), 1.0)
    error = abs(actual.sum() - expected.sum()) / scale
    assert error <= tolerance, f"the derivative is {actual.sum()}, not {expected.sum()}: off by {error:.3g}"
