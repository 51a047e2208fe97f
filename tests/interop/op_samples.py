"""Runs PyTorch's own samples, from torch.testing._internal, under PyTorch and under Pelton."""

import types
import warnings
from collections import Counter, defaultdict

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import pelton as pt
import pelton.torch

AGREE, RAISE, DIFFER = "agree", "raise", "differ"
# PyTorch's own tolerances for float32 assume the same order of additions.
RTOL, ATOL = 2e-4, 2e-5


def converted(value):
    """Pelton's counterpart of an argument. A tensor becomes a leaf that requires a gradient if the original does."""
    if isinstance(value, torch.Tensor):
        return pt.asarray(value.detach().contiguous(), requires_grad=value.requires_grad)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return getattr(pt.torch, str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, dict):
        return {key: converted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(converted, value))
    return value


def flattened(result):
    return [leaf for item in result for leaf in flattened(item)] if isinstance(result, list | tuple) else [result]


def difference(ours, theirs, has_values=True):
    """In words, or None. Without `has_values`, as for random results, only shapes and dtypes count."""
    ours, theirs = flattened(ours), flattened(theirs)
    if len(ours) != len(theirs):
        return f"{len(ours)} results, not {len(theirs)}"
    for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(other, torch.Tensor):
            if isinstance(own, pt.Tensor) or not (own == converted(other) or (own != own and other != other)):
                return f"result {position} is {own!r}, not {other!r}"
            continue
        wanted = str(other.dtype).removeprefix("torch."), tuple(other.shape)
        if not isinstance(own, pt.Tensor) or (own.dtype.name, own.shape) != wanted:
            return f"result {position} is {own!r:.80}, not {wanted}"
        found, expected = own.numpy().astype(float), other.detach().double().numpy()
        scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        rtol, atol = (RTOL, ATOL * scale) if other.is_floating_point() else (0, 0)
        if has_values and (is_off := ~np.isclose(found, expected, rtol, atol, equal_nan=True)).any():
            return f"result {position} has {found[is_off][:4]}, not {expected[is_off][:4]}"
    return None


def gradients(library, result, leaves):
    """Of a fixed random mix of the results that have a gradient. What they do not depend on gets zeros."""
    outputs = [x for x in flattened(result) if isinstance(x, library.Tensor) and x.requires_grad]
    if not (outputs and leaves):
        return [library.zeros_like(leaf) for leaf in leaves]
    weights = [np.asarray(np.random.default_rng(0).uniform(0.5, 1.5, tuple(x.shape))) for x in outputs]
    seeds = [library.asarray(weight).to(x.dtype) for weight, x in zip(weights, outputs, strict=True)]
    found = library.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)
    return [grad.to_dense() if library is torch else grad for grad in found]


def verdict(ours, theirs, args, kwargs, has_values=True, weights=((), ())):
    """(AGREE, RAISE or DIFFER, why), or None if PyTorch refuses the call. `weights` are ours and theirs."""

    def run(library, function, arguments, own):
        leaves = [x for x in tree_leaves(arguments) if isinstance(x, library.Tensor) and x.requires_grad]
        result = function(*arguments[0], **arguments[1])
        return result, lambda: gradients(library, result, [*leaves, *own])

    def fresh(x):
        return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x

    with warnings.catch_warnings(action="ignore"):
        try:
            expected, backward = run(torch, theirs, tree_map(fresh, (tuple(args), kwargs)), weights[1])
        except Exception:
            return None
        try:
            expected_gradients = backward()
        except RuntimeError:
            expected_gradients = None
        try:
            found, backward = run(pt, ours, converted((args, kwargs)), weights[0])
            if why := difference(found, expected, has_values):
                return DIFFER, why
            if expected_gradients and (why := difference(backward(), expected_gradients, has_values)):
                return DIFFER, f"the gradient's {why}"
        except Exception as error:
            return RAISE, f"{type(error).__name__}: {error}"
    return AGREE, ""


def resolved(library, op):
    """What an entry of `op_db` calls, in a library that stands for `torch`. An AttributeError says what it lacks."""
    *path, name = op.name.split(".")
    owner = library
    for part in path:
        owner = getattr(owner, part)
    function = getattr(owner, name) if path or hasattr(torch, name) else getattr(library.Tensor, name)
    if not isinstance(op.op, types.FunctionType) or not op.op.__module__.startswith("torch.testing"):
        return function
    # The entry has a wrapper of its own, which then sees this library as `torch`.
    names = op.op.__globals__ | {"torch": library, "wrapper_set_seed": lambda call, *a, **k: call(*a, **k)}
    return types.FunctionType(op.op.__code__, names, None, op.op.__defaults__, op.op.__closure__)


def is_random(op):
    return "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())


def float32_samples(op):
    """The arguments and keywords of each sample."""
    if torch.float32 in op.supported_dtypes("cpu"):
        for sample in op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd):
            yield (sample.input, *sample.args), sample.kwargs


class Tally:
    def __init__(self):
        self.counts, self.problems, self.lacking = Counter(), defaultdict(list), set()

    def add(self, name, outcome):
        if outcome is not None:
            self.counts[outcome[0]] += 1
            if outcome[0] != AGREE:
                self.problems[name, outcome[0]].append(outcome[1])

    def __str__(self):
        lines = [f"{name}: {len(whys)} {kind}: {whys[0][:200]}" for (name, kind), whys in self.problems.items()]
        return "\n".join([*lines, f"lacking {len(self.lacking)}: {' '.join(sorted(self.lacking))}", str(self.counts)])

    def check(self):
        """Run pytest with -s for the report."""
        print(self)
        assert not self.counts[DIFFER], str(self)
        assert self.counts[AGREE] >= 0.98 * self.counts.total() > 0, str(self)
