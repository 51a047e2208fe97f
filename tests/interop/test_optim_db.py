"""PyTorch's own samples for its optimizers, `optim_db`: each configuration, and each input that must be refused."""

import re
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing._internal import common_optimizers as db

import pelton as pt
from pelton._utils.pytree import leaves, map_leaves

LACKING = ["SparseAdam"]
INFOS = [info for info in db.optim_db if info.name not in LACKING]
# Those of `torch.testing.assert_close` for float32.
TOLERANCES = {"rtol": 1.3e-6, "atol": 1e-5}
# L-BFGS divides by differences of nearly equal gradients, so in float32 these entries magnify any change in the order
# of a sum. They are compared in float64.
ILL_CONDITIONED = ("al", "d", "ro", "H_diag")
# These settings have a clear meaning, and Pelton's programs may use them.
HARMLESS = "dampening value|both floats or both Tensors|capturable=False and foreach=True"


def configurations(info):
    """The samples for a GPU add `capturable` and tensors as settings. The CPU computes the same without the former."""
    samples = db._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info, ["differentiable"])
    return samples + [sample for sample in info.optim_inputs_func("cuda") if sample.kwargs.get("capturable")]


def each(samples_of):
    samples = [(info.name, sample) for info in INFOS for sample in samples_of(info)]
    ids = [f"{name}-{getattr(sample, 'optimizer_error_input', sample).desc}" for name, sample in samples]
    return pytest.mark.parametrize(("name", "sample"), samples, ids=ids)


def to_pelton(tree):
    """A tensor that appears twice stays one tensor."""
    tensors = {}

    def convert(leaf):
        if isinstance(leaf, set):
            return set(map(convert, leaf))
        if isinstance(leaf, torch.Tensor) and leaf not in tensors:
            tensors[leaf] = pt.asarray(leaf.detach(), requires_grad=leaf.requires_grad)
        return tensors[leaf] if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(convert, tree)


def trajectory(library, name, settings, dtype):
    """The weights and the state after each step on a bowl, which is flat enough for L-BFGS without a line search."""
    rng, shapes = np.random.default_rng(0), [(5, 3), (2, 7)] + [(3, 4, 2), (6,), ()] * (name != "Muon")
    starts, centres, slopes = (
        [library.asarray(np.asarray(rng.uniform(least, 1, shape), dtype)) for shape in shapes]
        for least in (-1, -1, 0.2)
    )
    weights = [start.requires_grad_() for start in starts]
    optimizer, sign = getattr(library.optim, name)(weights, **settings), -1 if settings.get("maximize") else 1

    def closure():
        optimizer.zero_grad()
        loss = sign * sum((s * (w - c) ** 2).sum() for w, c, s in zip(weights, centres, slopes, strict=True))
        loss.backward()
        return loss.detach()

    # RAdam begins to adapt at its sixth step.
    for _ in range(7):
        optimizer.step(closure)
        yield weights, optimizer.state_dict()


def numbers(tree):
    parts = [np.ravel(leaf.tolist() if hasattr(leaf, "tolist") else leaf) for leaf in leaves(tree)]
    return np.concatenate([np.zeros(0), *parts])


@each(configurations)
def test_configurations(name, sample):
    compare(name, sample, np.float32, ILL_CONDITIONED if name == "LBFGS" else ())
    if name == "LBFGS":
        compare(name, sample, np.float64, ())


def compare(name, sample, dtype, left_out):
    on_the_cpu = {key: value for key, value in sample.kwargs.items() if key != "capturable"}
    runs = trajectory(pt, name, to_pelton(sample.kwargs), dtype), trajectory(torch, name, on_the_cpu, dtype)
    for (our_weights, ours), (their_weights, theirs) in zip(*runs, strict=True):
        assert ours["param_groups"][0].keys() == theirs["param_groups"][0].keys()
        assert ours["state"].keys() == theirs["state"].keys()
        pairs = {"weights": (our_weights, their_weights)}
        for number, state in theirs["state"].items():
            assert ours["state"][number].keys() == state.keys()
            pairs |= {f"{key} of {number}": (ours["state"][number][key], state[key]) for key in state.keys() - left_out}
        for label, pair in pairs.items():
            assert_allclose(*map(numbers, pair), **TOLERANCES, equal_nan=False, strict=True, err_msg=label)


@each(lambda info: info.optim_error_inputs_func("cpu", torch.float32))
def test_errors(name, sample):
    given = sample.optimizer_error_input
    if any(isinstance(leaf, torch.Tensor) and leaf.is_complex() for leaf in leaves(given.params)):
        with pytest.raises(pt.Error, match="complex"):
            to_pelton(given.params)
        return
    params = [pt.ones((1, 1), requires_grad=True)] if given.params is None else to_pelton(given.params)
    assert sample.error_on is db.OptimizerErrorEnum.CONSTRUCTION_ERROR
    refusal = pytest.raises(sample.error_type, match=f"^{name}: ")
    is_harmless = name in ("Adam", "AdamW", "SGD") and re.search(HARMLESS, sample.error_regex)
    with warnings.catch_warnings(action="error"), nullcontext() if is_harmless else refusal:
        getattr(pt.optim, name)(params, **to_pelton(given.kwargs))


def test_what_is_lacking_says_so():
    assert [info.name for info in db.optim_db if not hasattr(pt.optim, info.name)] == LACKING
    with pytest.raises(NotImplementedError, match=r"torch\.optim\.SparseAdam is a PyTorch feature that Pelton lacks"):
        _ = pt.optim.SparseAdam
    for info in INFOS:
        if "differentiable" in info.supported_impls:
            with pytest.raises(NotImplementedError, match="differentiable=True is a PyTorch feature that Pelton lacks"):
                getattr(pt.optim, info.name)([pt.ones(1)], differentiable=True)
