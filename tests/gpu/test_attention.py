"""Attention in tiles, against the CPU's in float64."""

import numpy as np
import pytest

import pelton as pt
import pelton.nn.functional as F
from gpus import GPU, counting, floats


def with_gradients(device, dtype, operands, mask=None, **options):
    pt.manual_seed(0)
    leaves = [pt.asarray(array, device=device).astype(dtype).requires_grad_() for array in operands]
    if mask is not None:
        mask = pt.asarray(mask, None if mask.dtype == bool else dtype, device=device)
    y = F.scaled_dot_product_attention(*leaves, mask, **options)
    grads = pt.autograd.grad(y, leaves, pt.asarray(floats(*y.shape), device=device).astype(dtype))
    return [x.detach().astype(pt.float32).numpy() for x in (y, *grads)]


def check(operands, mask=None, dtype=pt.float32, exact=pt.float64, tolerance=2e-5, **options):
    expected = with_gradients("cpu", exact, operands, mask, **options)
    for found, wanted in zip(with_gradients(GPU, dtype, operands, mask, **options), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * max(1, np.abs(wanted).max()))


def operands(queries, keys, width=8, heads=2, key_heads=2, value_width=None):
    return (
        floats(2, heads, queries, width),
        floats(2, key_heads, keys, width) / 2,
        floats(2, key_heads, keys, value_width or width)[::-1],
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 1, 1), (33, 31, 8), (1, 300, 40), (70, 70, 33), (130, 129, 80)]
)
def test_the_edges_of_tiles(queries, keys, width, causal):
    check(operands(queries, keys, width), is_causal=causal)


def test_grouped_heads_and_wider_values():
    check(operands(19, 45, heads=6, value_width=70), enable_gqa=True, is_causal=True)


def test_masks_with_a_query_that_sees_nothing():
    visible = floats(2, 1, 40, 50) > 0
    visible[0, 0, 3] = False
    check(operands(40, 50), visible)
    check(operands(40, 50), np.where(visible, floats(40, 50), -np.inf))


def test_dropout_draws_the_numbers_of_the_cpu():
    check(operands(40, 50), exact=pt.float32, dropout_p=0.3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(pt.float16, 4e-3), (pt.bfloat16, 3e-2)], ids=["float16", "bfloat16"])
def test_half_precision(dtype, tolerance):
    check(operands(40, 50), dtype=dtype, tolerance=tolerance)


def test_the_matrix_of_scores_is_never_stored():
    with counting() as changes:
        with_gradients(GPU, pt.float32, operands(300, 300, 4, 1, 1))
    assert changes["written_bytes"] < 300 * 300 * 4
