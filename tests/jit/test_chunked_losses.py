"""A compiled cross-entropy over a vocabulary never holds the logits of all its rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pelton as pt
from onnx_models import normal
from pelton.nn import functional as F

BATCH, TOKENS, WIDTH, WORDS = 4, 521, 32, 32768
LOGITS_BYTES = 4 * BATCH * TOKENS * WORDS
TARGETS = np.where(
    normal(BATCH, TOKENS, seed=1) > 1, -100, np.random.default_rng(0).integers(WORDS, size=(BATCH, TOKENS))
)


def reference(x, weight, bias, targets):
    """The mean loss, and its gradients by the three."""
    total, dx, dweight, dbias, count = 0, np.zeros_like(x), 0, 0, (targets >= 0).sum()
    for item, labels in enumerate(targets):
        (rows,) = np.nonzero(labels >= 0)
        errors = np.exp(x[item, rows] @ weight.T + bias)
        errors /= errors.sum(1, keepdims=True)
        total -= np.log(errors[range(len(rows)), labels[rows]]).sum(dtype=float)
        errors[range(len(rows)), labels[rows]] -= 1
        dx[item, rows], dweight, dbias = errors @ weight, dweight + errors.T @ x[item, rows], dbias + errors.sum(0)
    return [part / count for part in (total, dx, dweight, dbias)]


def peak_of(function, *args):
    pt.sync()
    pt.reset_peak_memory()
    before, results = pt.memory_stats()["live_bytes"], [part.numpy() for part in function(*args)]
    return results, pt.memory_stats()["peak_bytes"] - before


@pytest.mark.parametrize("form", ["linear", "written out", "shifted"])
def test_the_loss_and_all_gradients(form):
    def loss(x, weight, bias, targets):
        logits = x @ weight.T + bias if form == "written out" else F.linear(x, weight, bias)
        if form == "shifted":
            logits, targets = logits[:, :-1].contiguous(), targets[:, :-1]
        return F.cross_entropy(logits.reshape(-1, WORDS), targets.reshape(-1))

    def step(*args):
        value, grads = pt.value_and_grad(loss, (0, 1, 2))(*args)
        return value, *grads

    args, targets = (normal(BATCH, TOKENS, WIDTH), normal(WORDS, WIDTH) / 8, normal(WORDS)), TARGETS.copy()
    found, peak = peak_of(pt.jit(step), *map(pt.asarray, (*args, targets)))
    assert peak < LOGITS_BYTES / 2
    if form == "shifted":
        targets[:, -1] = -100
    for own, expected in zip(found, reference(*args, targets), strict=True):
        assert_allclose(own, expected, rtol=1e-3, atol=1e-7)


def test_a_frozen_quantized_head_with_any_number_of_rows():
    head = pt.nn.Linear(WIDTH, WORDS)
    pt.quantize(head, 4)
    head.requires_grad_(False)
    with pt.no_grad():
        weight, bias = (head(pt.eye(WIDTH)) - head.bias).numpy().T, head.bias.numpy()
    both = pt.value_and_grad(lambda x, targets: F.cross_entropy(head(x).flatten(0, 1), targets.flatten()))
    step = pt.jit(
        lambda x, targets: both(x, targets), dynamic={name: {0: "batch", 1: "tokens"} for name in ("x", "targets")}
    )
    for batch, tokens in (2, 3), (3, 100), (BATCH, TOKENS):
        x, targets = normal(batch, tokens, WIDTH), TARGETS[:batch, :tokens]
        found, peak = peak_of(step, pt.asarray(x), pt.asarray(targets))
        assert peak < LOGITS_BYTES / 2
        for own, expected in zip(found, reference(x, weight, bias, targets), strict=False):
            assert_allclose(own, expected, rtol=1e-3, atol=1e-7)
    assert step.traces == 1


def test_a_gradient_that_needs_the_loss_is_still_right():
    x, weight, targets = normal(1, TOKENS, WIDTH), normal(WORDS, WIDTH) / 8, TARGETS[:1]
    squared = pt.grad(lambda x: F.cross_entropy(F.linear(x[0], pt.asarray(weight)), pt.asarray(targets[0])) ** 2)
    loss, dx, *_ = reference(x, weight, 0, targets)
    assert_allclose(pt.jit(squared)(pt.asarray(x)).numpy(), 2 * loss * dx, rtol=1e-3, atol=1e-6)
