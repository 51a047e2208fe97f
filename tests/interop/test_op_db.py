"""`pelton.torch` and the tensor's methods on the float32 samples of PyTorch's `op_db`. With -s it prints a report."""

from itertools import product

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import pelton.torch
from interop.op_samples import DIFFER, Tally, float32_samples, is_random, resolved, verdict

# Their values are not specified.
UNSPECIFIED = {"empty", "empty_like", "new_empty", "resize_", "resize_as_"}
ENTRIES = [op for op in op_db if not op.name.startswith(("nn.functional.", "_")) or op.name.startswith("__")]


def in_place(method):
    return lambda x, *args, **kwargs: method(x.clone(), *args, **kwargs)


def in_float64(function):
    """A second reference, for the few samples on which PyTorch's float32 is itself too far off."""

    def converted(tree, old, new):
        return tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype is old else x, tree)

    def wide(*args, **kwargs):
        args, kwargs = converted((args, kwargs), torch.float32, torch.float64)
        return converted(function(*args, **kwargs), torch.float64, torch.float32)

    return wide


def forms(op, form):
    """Ours and theirs, or None if PyTorch has no such form."""
    if form == "function":
        return resolved(pelton.torch, op), resolved(torch, op)
    name = op.name + "_" * (form == "in place")
    if not callable(getattr(torch.Tensor, name, None)) or op.name.endswith("_"):
        return None
    pair = (lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs),) * 2
    return tuple(map(in_place, pair)) if form == "in place" else pair


def test_the_samples_agree():
    tally = Tally()
    for op in ENTRIES:
        try:
            pairs = [pair for form in ("function", "method", "in place") if (pair := forms(op, form))]
        except AttributeError:
            tally.lacking.add(op.name)
            continue
        has_values = not is_random(op) and op.name not in UNSPECIFIED
        for (args, kwargs), (ours, theirs) in product(float32_samples(op), pairs):
            outcome = verdict(ours, theirs, args, kwargs, has_values)
            if outcome and outcome[0] == DIFFER:
                outcome = verdict(ours, in_float64(theirs), args, kwargs, has_values) or outcome
            tally.add(op.name, outcome)
    tally.check()
