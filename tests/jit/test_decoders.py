"""What the passes do for a decoder that is written out: it copies no cache, and computes no unwanted logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pelton as pt
from onnx_models import normal


def appended(cache, new, held):
    present = pt.concat([cache[:, :, :held], new], axis=2)
    cache[:, :, : held + new.shape[2]].copy_(present)
    return present


def test_a_concatenation_that_is_stored_back_is_written_in_place():
    def step(query, new, cache, held):
        keys = appended(cache, new, held)
        batch, groups, length, width = keys.shape
        keys = keys[:, :, None].expand(batch, groups, 3, length, width).reshape(batch, 3 * groups, length, width)
        return (query @ keys.mT / 4).softmax(-1) @ keys

    expected = normal(1, 2, 2000, 16)
    cache, compiled = pt.asarray(expected).clone(), pt.jit(step, dynamic={"held": "held"})
    for held in range(1500, 1505):
        query, new = normal(1, 6, 1, 16, seed=held), normal(1, 2, 1, 16, seed=held)
        pt.sync()
        pt.reset_peak_memory()
        before, found = pt.memory_stats()["live_bytes"], compiled(query, new, cache, held).numpy()
        assert pt.memory_stats()["peak_bytes"] - before < expected.nbytes / 2
        expected[:, :, held : held + 1] = new
        keys = expected[:, :, : held + 1].repeat(3, axis=1).astype(float)
        weights = np.exp(query @ keys.swapaxes(2, 3) / 4)
        assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ keys, atol=1e-5)
    assert_array_equal(cache.numpy(), expected)
    assert compiled.traces == 1


def test_a_buffer_that_is_read_after_the_concatenation_still_has_its_old_elements():
    def step(cache, new):
        present = pt.concat([cache[:3], new])
        old = cache * 1 + present.sum()
        cache[:5] = present
        return old, present

    cache, new = normal(8, 2), normal(2, 2)
    old, present = pt.jit(step)(own := pt.asarray(cache).clone(), new)
    assert_allclose(old.numpy(), cache + cache[:3].sum() + new.sum(), rtol=1e-5)
    assert_array_equal(own.numpy(), np.concatenate([cache[:3], new, cache[5:]]))
    own.zero_()
    assert_array_equal(present.numpy(), np.concatenate([cache[:3], new]))


@pytest.mark.parametrize("bits", [None, 4])
def test_only_the_rows_that_are_kept_are_multiplied(bits):
    head, x = pt.nn.Linear(32, 500), pt.asarray(normal(2, 40, 32))
    if bits:
        pt.quantize(head, bits)
    with pt.no_grad():
        last = pt.jit(lambda x: head(x)[:, -1])
        assert_allclose(last(x).numpy(), head(x).numpy()[:, -1], atol=1e-5)
        assert "(2, 40, 500)" not in last.compile(x).text()


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_a_cache_in_half_precision_is_read_as_it_is(dtype, key_heads):
    shapes = (1, 6, 1, 24), (1, key_heads, 9000, 24), (1, key_heads, 9000, 24)
    operands = [pt.asarray(normal(*shape, seed=seed)).astype(dtype) for seed, shape in enumerate(shapes)]
    query, keys, values = (x.numpy().astype(float).repeat(6 // x.shape[1], axis=1) for x in operands)
    attend = pt.jit(
        lambda *operands: pt.nn.functional.scaled_dot_product_attention(*operands, scale=1, enable_gqa=True)
    )
    pt.reset_peak_memory()
    before, found = pt.memory_stats()["live_bytes"], attend(*operands).numpy()
    assert pt.memory_stats()["peak_bytes"] - before < operands[1].nbytes / 2
    weights = np.exp(query @ keys.swapaxes(2, 3))
    assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ values, atol=2 * pt.finfo(dtype).eps)
