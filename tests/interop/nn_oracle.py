"""Runs one layer or function in Pelton and in PyTorch, and compares values, gradients and state."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import pelton as pt
from interop.op_samples import AGREE, DIFFER, verdict

TOLERANCES = {"float64": 1e-9, "float32": 3e-5}
ROUNDING = "differ by rounding"
_rng = np.random.default_rng(0)
torch.set_num_threads(1)


def normal(*shape):
    return _rng.standard_normal(shape)


def unit(*shape):
    return _rng.uniform(0.05, 0.95, shape)


def labels(classes, *shape):
    return _rng.integers(0, classes, shape)


class Fixed:
    """An array of floats that gets no gradient."""

    def __init__(self, array):
        self.array = np.asarray(array, np.float64)


def convert(framework, dtype, tree, leaves):
    """Arrays become tensors. Those of floats ask for gradients, and are added to `leaves`."""
    if isinstance(tree, tuple):
        return tuple(convert(framework, dtype, child, leaves) for child in tree)
    if isinstance(tree, dict):
        return {key: convert(framework, dtype, child, leaves) for key, child in tree.items()}
    if isinstance(tree, Fixed):
        return framework.asarray(tree.array.astype(dtype))
    if not isinstance(tree, np.ndarray):
        return tree
    if tree.dtype.kind != "f":
        return framework.asarray(tree.copy())
    leaves.append(framework.asarray(tree.astype(dtype), requires_grad=True))
    return leaves[-1]


def flatten(tree):
    return [leaf for child in tree for leaf in flatten(child)] if isinstance(tree, tuple) else [tree]


def assert_same(actual, expected, dtype, what):
    if expected is None or actual is None:
        assert actual is expected, what
        return
    expected = expected.detach().numpy()
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(
        actual.numpy(), expected, tolerance, tolerance * min(scale, 100), err_msg=what, strict=True
    )


def run(framework, function, dtype, args, kwargs):
    leaves = []
    args, kwargs = convert(framework, dtype, (args, kwargs), leaves)
    outputs = flatten(function(*args, **kwargs))
    rng = np.random.default_rng(1)
    terms = [
        (y * framework.asarray(rng.standard_normal(tuple(y.shape)).astype(dtype))).sum()
        for y in outputs
        if y is not None and y.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return outputs, [leaf.grad for leaf in leaves]


def compare_calls(ours, theirs, dtype, args, kwargs):
    results = run(pt, ours, dtype, args, kwargs), run(torch, theirs, dtype, args, kwargs)
    for what, actual, expected in zip(("output", "gradient of input"), *results, strict=True):
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, dtype, f"{what} {place}")


def compare_modules(ours, theirs, dtype, args, kwargs):
    """Two calls in training, which add up gradients and statistics, and one in evaluation."""
    ours.to(getattr(pt, dtype))
    theirs.to(getattr(torch, dtype))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(2)
    for parameter in theirs.parameters():
        parameter.data.copy_(torch.asarray(rng.uniform(-0.6, 0.6, tuple(parameter.shape))))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    for training in (True, True, False):
        compare_calls(ours.train(training), theirs.train(training), dtype, args, kwargs)
    for (name, actual), (its_name, expected) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
        assert name == its_name
        assert_same(actual.grad, expected.grad, dtype, f"gradient of {name}")
    for name, expected in theirs.state_dict().items():
        assert_same(ours.state_dict()[name], expected, dtype, name)


def function(name, *args, **kwargs):
    """A case: `functional.name(*args, **kwargs)`."""

    def check(dtype):
        compare_calls(getattr(pt.nn.functional, name), getattr(torch.nn.functional, name), dtype, args, kwargs)

    return pytest.param(check, id=name)


def layer(name, *settings, **options):
    """A case once it is given the arguments of a call: `nn.name(*settings, **options)(*args, **kwargs)`."""

    def build(framework):
        return getattr(framework.nn, name)(*settings, **convert(framework, "float32", options, []))

    return model(build, name)


def model(build, name="model"):
    """Like `layer`, for the module that `build(framework)` gives."""

    def case(*args, **kwargs):
        def check(dtype):
            ours, theirs = build(pt), build(torch)
            assert repr(ours) == repr(theirs).replace("NonDynamicallyQuantizableLinear", "Linear")
            compare_modules(ours, theirs, dtype, args, kwargs)

        return pytest.param(check, id=name)

    return case


def cases(*checks, dtypes=tuple(TOLERANCES)):
    """A test that runs each case in each precision."""

    @pytest.mark.filterwarnings("ignore::UserWarning")
    @pytest.mark.parametrize("dtype", dtypes)
    @pytest.mark.parametrize("check", checks)
    def test(check, dtype):
        check(dtype)

    return test


def sample_verdict(ours, theirs, args, kwargs, has_values, weights=((), ())):
    """`verdict`, but a sample that differs in float32 and agrees in float64 counts as ROUNDING."""
    outcome = verdict(ours, theirs, args, kwargs, has_values, weights)
    if outcome and outcome[0] == DIFFER:
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
        if verdict(ours, theirs, *wide, has_values, weights) == (AGREE, ""):
            return ROUNDING, outcome[1]
    return outcome


def check_samples(tally, *ill_conditioned):
    """Only the named entries may differ by rounding."""
    tally.check()
    assert {name for name, kind in tally.problems if kind == ROUNDING} <= set(ill_conditioned), str(tally)
