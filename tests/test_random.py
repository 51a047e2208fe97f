"""Each test is seeded, and its bound is one that a sound generator misses less than once in a million seeds."""

import math

import numpy as np
import pytest

import pelton as pt
from conformance.harness import FLOATS

COUNT = 40_000


@pytest.fixture(autouse=True)
def seed():
    pt.manual_seed(0)


def assert_frequencies(outcomes, probabilities):
    expected = outcomes.size * np.asarray(probabilities)
    counts = np.bincount(np.ravel(outcomes), minlength=len(expected))
    assert np.all(np.abs(counts - expected) <= 6 * np.sqrt(expected)), f"{counts} is far from {expected}"


def draws():
    tensors = pt.rand(3), pt.randn(3), pt.randint(1 << 40, (3,)), pt.randperm(30), pt.multinomial(pt.ones(99), 9)
    return [x.tolist() for x in tensors]


def test_a_seed_or_a_state_brings_the_same_numbers_again():
    first, state, second = draws(), pt.get_rng_state(), draws()
    assert all(a != b for a, b in zip(first, second, strict=True))
    pt.set_rng_state(state)
    assert draws() == second
    pt.manual_seed(0)
    assert draws() == first
    pt.manual_seed(-1)
    assert draws() != first


def test_shapes_are_given_as_in_pytorch():
    tensors = (
        pt.rand(2, 3),
        pt.randn((2, 3)),
        pt.randint(5, (2, 3)),
        pt.randint(1, 5, [2, 3]),
        pt.randint(5, size=(2, 3)),
    )
    assert {x.shape for x in tensors} == {(2, 3)}
    assert (pt.rand().shape, pt.randn(0).shape, pt.randperm(0).shape) == ((), (0,), (0,))
    assert pt.randn_like(pt.ones(2, pt.float16)).dtype is pt.float16


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rand_is_even_and_below_one(dtype):
    assert_frequencies((pt.rand(COUNT, dtype=dtype) * 16).long().numpy(), [1 / 16] * 16)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_randn_is_normal(dtype):
    edges = [-3, -2, -1, 0, 1, 2, 3]
    below = [0, *((1 + math.erf(edge / math.sqrt(2))) / 2 for edge in edges), 1]
    assert_frequencies(np.digitize(pt.randn(COUNT, dtype=dtype).numpy(), edges), np.diff(below))


def test_randint_is_even():
    assert_frequencies(pt.randint(-3, 4, (COUNT,), dtype=pt.int8).numpy() + 3, [1 / 7] * 7)
    assert_frequencies(pt.randint(-3 << 61, 3 << 61, (COUNT,)).numpy() // (1 << 61) + 3, [1 / 6] * 6)


def test_randperm_mixes():
    order = pt.randperm(COUNT).numpy()
    assert np.array_equal(np.sort(order), np.arange(COUNT))
    assert_frequencies(order * 4 // COUNT * 4 + np.arange(COUNT) * 4 // COUNT, [1 / 16] * 16)


def test_filling_in_place():
    x = pt.empty(COUNT)
    assert_frequencies((x.uniform_(2, 6).long() - 2).numpy(), [1 / 4] * 4)
    assert_frequencies((x.normal_(5, 3) > 8).long().numpy(), [0.8413, 0.1587])
    assert_frequencies(x.bernoulli_(0.1).long().numpy(), [0.9, 0.1])


def test_dropout_drops_its_share():
    assert_frequencies((pt.nn.functional.dropout(pt.ones(COUNT), 0.25) == 0).long().numpy(), [0.75, 0.25])


def test_multinomial_with_replacement_follows_each_rows_weights():
    weights = np.array([[0, 1, 0, 3, 0], [2e-30, 2e-30, 0, 0, 4e-30]])
    for drawn, row in zip(pt.multinomial(weights, COUNT, replacement=True).numpy(), weights, strict=True):
        assert_frequencies(drawn, row / row.sum())


def test_multinomial_without_replacement_draws_from_what_is_left():
    p = np.array([0.5, 0, 0.3, 0.2])
    first, second = pt.multinomial(pt.broadcast_to(p, (COUNT, 4)), 2).numpy().T
    assert_frequencies(first * 4 + second, (np.outer(p / (1 - p), p) * (1 - np.eye(4))).ravel())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("row", [[0, 0, 0], [1, 1, -0.5], [1, 1, math.nan], [1, 1, math.inf]], ids=str)
def test_multinomial_refuses_unsound_weights(row, count):
    with pytest.raises(ValueError, match="multinomial: weights"):
        pt.multinomial([[1, 1, 1], row], count).numpy()


def test_multinomial_refuses_to_draw_a_class_without_weight():
    with pytest.raises(ValueError, match="multinomial: weights"):
        pt.multinomial([1, 0, 0], 2).numpy()
