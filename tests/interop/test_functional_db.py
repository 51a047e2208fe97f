"""The `nn.functional` entries of PyTorch's `op_db`: float32 values and gradients. Run with -s for the counts."""

import torch
from torch.testing._internal.common_methods_invocations import op_db

import pelton.torch
from interop.nn_oracle import check_samples, sample_verdict
from interop.op_samples import Tally, float32_samples, is_random, resolved
from pelton import nn


def draws(op, args, kwargs):
    """PyTorch marks whole entries as random, though many of their samples are not."""
    if "fractional" in op.name:
        return kwargs.get("_random_samples") is None
    if "dot_product" in op.name:
        return bool(kwargs.get("dropout_p"))
    if "multi_head" in op.name:
        return bool(args[10]) and kwargs.get("training", True)
    return is_random(op) and kwargs.get("training", True) and kwargs.get("p") != 0


def with_own_distance(loss):
    """The samples pass PyTorch's layer, with its defaults."""
    return lambda *args, distance_function, **kwargs: loss(*args, distance_function=nn.PairwiseDistance(), **kwargs)


def test_pytorchs_samples():
    tally = Tally()
    for op in op_db:
        if not op.name.startswith("nn.functional."):
            continue
        try:
            ours = resolved(pelton.torch, op)
        except AttributeError:
            tally.lacking.add(op.name)
            continue
        ours = with_own_distance(ours) if op.name.endswith("distance_loss") else ours
        torch.manual_seed(0)
        for args, kwargs in float32_samples(op):
            tally.add(op.name, sample_verdict(ours, op.op, args, kwargs, not draws(op, args, kwargs)))
    # Their gradients cancel: over a long recursion, in the norm of one element, and with logits in the hundreds.
    check_samples(tally, *(f"nn.functional.{name}" for name in ("ctc_loss", "layer_norm", "linear_cross_entropy")))
