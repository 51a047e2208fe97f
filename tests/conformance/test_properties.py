"""Generated shapes, indices and equations, against NumPy. Values are small whole numbers, so results are exact."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps

import pelton as pt
from conformance.harness import ALL, LAYOUTS, is_supported

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
shapes = nps.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
filled_shapes = nps.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=4)
layouts = st.sampled_from(["contiguous", "transposed", "sliced"])


def numbered(shape, first=1.0):
    return (np.arange(math.prod(shape)) + first).reshape(shape)


def check_linear(run, function, layout, *arrays):
    """For `function(xp, *operands)` that is affine in each operand, so that a step of 1 gives an exact derivative."""
    expected = np.asarray(function(np, *arrays))
    # So small that float32 too holds their sums.
    weights, dtype = numbered(expected.shape) % 251 + 1, pt.float64 if is_supported(pt.float64) else pt.float32

    def value_and_gradients(*tensors):
        result, pull_back = pt.vjp(lambda *operands: function(pt, *operands), *tensors)
        return result, pull_back(pt.asarray(weights, dtype=dtype))

    result, gradients = run(value_and_gradients, *(LAYOUTS[layout](array, dtype) for array in arrays))
    np.testing.assert_array_equal(result.numpy(), expected.astype(dtype.name), strict=True)
    for place, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        direction = np.random.default_rng(place).integers(1, 1000, array.shape)
        moved = function(np, *arrays[:place], np.asarray(array + direction), *arrays[place + 1 :])
        assert gradient.shape == array.shape
        assert np.sum(gradient.numpy() * direction) == np.sum((moved - expected) * weights)


@seeded
@given(nps.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=4, max_dims=4), layouts)
def test_broadcasting(run, drawn, layout):
    assert pt.broadcast_shapes(*drawn.input_shapes) == drawn.result_shape
    check_linear(run, lambda xp, a, b, c: a * b - c, layout, *map(numbered, drawn.input_shapes))


@seeded
@given(shapes, shapes)
def test_shapes_that_do_not_broadcast_are_refused(run, first, second):
    try:
        expected = np.broadcast_shapes(first, second)
    except ValueError:
        with pytest.raises(ValueError, match="broadcast"):
            pt.broadcast_shapes(first, second)
        with pytest.raises(ValueError, match="broadcast"):
            run(pt.add, pt.ones(first), pt.ones(second))
    else:
        assert run(pt.add, pt.ones(first), pt.ones(second)).shape == expected


@seeded
@given(nps.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2), layouts)
def test_matmul(run, drawn, layout):
    check_linear(run, lambda xp, a, b: a @ b, layout, *map(numbered, drawn.input_shapes))


@st.composite
def reshapings(draw, shape):
    sizes, left = [], math.prod(shape)
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([size for size in range(1, 17) if left % size == 0])))
        left //= sizes[-1]
    return tuple(draw(st.permutations([*sizes, draw(st.sampled_from([left, -1]))])))


def views(shape):
    return st.one_of(
        reshapings(shape).map(lambda new: lambda xp, x: xp.reshape(x, new)),
        st.permutations(range(len(shape))).map(lambda order: lambda xp, x: xp.permute_dims(x, order)),
        nps.basic_indices(shape, allow_newaxis=True).map(lambda key: lambda xp, x: x[key]),
        st.just(lambda xp, x: xp.broadcast_to(x, (2, *x.shape))),
    )


@seeded
@given(st.data(), shapes, layouts)
def test_chains_of_views(run, data, shape, layout):
    steps = []

    def chain(xp, x):
        for step in steps:
            x = step(xp, x)
        return x

    for _ in range(data.draw(st.integers(1, 5))):
        steps.append(data.draw(views(chain(np, numbered(shape)).shape)))
    check_linear(run, chain, layout, numbered(shape))


@st.composite
def fancy_indices(draw, shape):
    """Arrays that broadcast together, among integers, slices and new axes."""
    common, key = draw(nps.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3)), []
    for size in shape[: draw(st.integers(1, len(shape)))]:
        places = st.integers(-size, size - 1)
        arrays = nps.arrays(np.int64, st.sampled_from([common, common[1:], (1,)]), elements=places)
        key += [None] * draw(st.booleans()) + [draw(st.one_of(arrays, arrays, places, st.slices(size)))]
    return tuple(key)


@st.composite
def mask_indices(draw, shape):
    """A mask over a run of axes, which may be empty, and perhaps an integer after it."""
    start = draw(st.integers(0, len(shape)))
    stop = draw(st.integers(start, len(shape)))
    mask = draw(nps.arrays(bool, shape[start:stop]))
    if stop == len(shape) and draw(st.booleans()):
        return ..., mask
    last = [..., -1] if stop < len(shape) and draw(st.booleans()) else []
    return *(draw(st.slices(size)) for size in shape[:start]), mask, *last


INDICES = {
    "basic": (shapes, lambda shape: nps.basic_indices(shape, allow_newaxis=True)),
    "fancy": (filled_shapes, fancy_indices),
    "mask": (filled_shapes, mask_indices),
}


def draw_index(data, kind):
    shape = data.draw(INDICES[kind][0])
    return shape, data.draw(INDICES[kind][1](shape))


def key_for(xp, key):
    if not isinstance(key, tuple):
        return key
    return tuple(xp.asarray(part) if isinstance(part, np.ndarray) else part for part in key)


@pytest.mark.parametrize("kind", INDICES)
@seeded
@given(st.data(), layouts)
def test_indexing(run, kind, data, layout):
    shape, key = draw_index(data, kind)
    check_linear(run, lambda xp, x: x[key_for(xp, key)], layout, numbered(shape))


@pytest.mark.parametrize("kind", INDICES)
@seeded
@given(st.data(), layouts)
def test_assignment(run, kind, data, layout):
    shape, key = draw_index(data, kind)
    places = numbered(shape)[key]
    target = places.shape
    kept = target[data.draw(st.integers(0, len(target))) :]
    value_shape = tuple(data.draw(st.sampled_from([size, 1])) for size in kept)

    def assign(xp, x, value):
        x = xp.asarray(x, copy=True)
        x[key_for(xp, key)] = value
        return x

    x, value = numbered(shape), numbered(value_shape, first=1000)
    if np.unique(places).size == places.size:
        check_linear(run, assign, layout, x, value)
    else:
        # The last value wins. As in PyTorch, those that it overwrites get its gradient too, which is no derivative.
        check_linear(run, lambda xp, x: assign(xp, x, value), layout, x)


@st.composite
def einsums(draw):
    sizes = {letter: draw(st.integers(0, 3)) for letter in "ijkL"}
    terms = draw(st.lists(st.text("ijkL", max_size=3), min_size=1, max_size=3))
    dots = draw(st.sampled_from(["", "..."]))
    batches = st.sampled_from([(), (2,), (3, 1)] if dots else [()])
    operands = [numbered((*draw(batches), *(sizes[letter] for letter in term))) for term in terms]
    letters = draw(st.permutations(sorted(set("".join(terms)))))
    output = draw(st.sampled_from(["", "->" + dots + "".join(letters[: draw(st.integers(0, 4))])]))
    return ",".join(dots + term for term in terms) + output, operands


@seeded
@given(einsums(), layouts)
def test_einsum(run, drawn, layout):
    equation, operands = drawn
    check_linear(run, lambda xp, *x: xp.einsum(equation, *x), layout, *operands)


@seeded
@given(st.data(), filled_shapes, st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]), layouts)
def test_pad(run, data, shape, mode, layout):
    widths = [data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9))) for _ in shape]
    check_linear(run, lambda xp, x: xp.pad(x, widths, mode), layout, numbered(shape))


@seeded
@given(st.data(), shapes, st.booleans(), layouts)
def test_sums_over_any_axes(run, data, shape, keepdims, layout):
    axes = data.draw(nps.valid_tuple_axes(len(shape)))
    check_linear(run, lambda xp, x: xp.sum(x, axis=axes, keepdims=keepdims), layout, numbered(shape))


def kind(dtype):
    return 2 if dtype.is_floating_point else int(dtype is not pt.bool)


def promoted(a, b):
    """NumPy's rule within a kind, and across kinds the later kind's dtype. None where there is no such dtype."""
    if kind(a) != kind(b) or a is b:
        return max(a, b, key=kind)
    common = getattr(pt, np.result_type(*("float32" if each is pt.bfloat16 else each.name for each in (a, b))).name)
    return common if kind(common) == kind(a) else None


def test_promotion_of_every_pair(run):
    for a, b in itertools.product(ALL, ALL):
        x, y = pt.ones(2, a), pt.ones((), b)
        if (expected := promoted(a, b)) is None:
            with pytest.raises(TypeError, match="astype"):
                run(pt.multiply, x, y)
            continue
        for function in (
            pt.multiply,
            pt.maximum,
            lambda x, y: pt.where(x == y, x, y),
            lambda x, y: pt.stack([x[0], y]),
        ):
            result = run(function, x, y)
            assert (result.dtype, result.tolist()) == (expected, [1, 1])
        assert pt.result_type(x, b) is expected
        assert pt.can_cast(a, b) == (kind(a) == kind(b) and expected is b)


@seeded
@given(st.sampled_from(ALL), st.one_of(st.booleans(), st.integers(0, 127), st.integers(-99, 99).map(float)))
def test_a_python_number_takes_the_dtype_beside_it(run, dtype, number):
    expected = max(dtype, pt.asarray(number).dtype, key=kind)
    result = run(lambda x: number * x, pt.ones(1, dtype))
    assert (result.dtype, result.tolist()) == (expected, [number])
    assert pt.result_type(number, dtype) is expected
