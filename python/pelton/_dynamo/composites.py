"""Keeps whole what PyTorch would take apart before differentiating it, and what Pelton has kernels for.

This works on Dynamo's graph, whose nodes are still the functions that the model called.
"""

import math
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node, subgraph_rewriter
from torch.nn import functional

LIBRARY = torch.library.Library("pelton", "DEF")
LIBRARY.define("cross_entropy(Tensor logits, Tensor targets, int ignore_index) -> (Tensor, Tensor)")
LIBRARY.define(
    "cross_entropy_backward(Tensor grad, Tensor logits, Tensor targets, Tensor log_sum_exp, int ignore_index) -> Tensor"
)
# The loss of each row of (rows, classes), and its log-sum-exp.
CROSS_ENTROPY = torch.ops.pelton.cross_entropy.default
CROSS_ENTROPY_BACKWARD = torch.ops.pelton.cross_entropy_backward.default


def _losses(logits: torch.Tensor, targets: torch.Tensor, ignore_index: int) -> tuple[torch.Tensor, torch.Tensor]:
    losses = functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="none")
    return losses, logits.logsumexp(1)


def _gradient(
    grad: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor, log_sum_exp: torch.Tensor, ignore_index: int
) -> torch.Tensor:
    is_target = targets[:, None] == torch.arange(logits.shape[1])
    errors = (logits - log_sum_exp[:, None]).exp() - is_target.to(logits.dtype)
    return (errors * grad[:, None]).masked_fill(targets[:, None] == ignore_index, 0).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    logits, targets, ctx.ignore_index = inputs
    ctx.save_for_backward(logits, targets, output[1])


def _pull(ctx: Any, grad: torch.Tensor, _of_log_sum_exp: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return CROSS_ENTROPY_BACKWARD(grad, *ctx.saved_tensors, ctx.ignore_index), None, None


LIBRARY.impl("cross_entropy", _losses, "CPU")
LIBRARY.impl("cross_entropy_backward", _gradient, "CPU")
torch.library.register_fake(CROSS_ENTROPY, lambda logits, *_: (logits.sum(1), logits.sum(1)), lib=LIBRARY)
torch.library.register_fake(CROSS_ENTROPY_BACKWARD, lambda _, logits, *__: logits.new_empty(logits.shape), lib=LIBRARY)
torch.library.register_autograd(CROSS_ENTROPY, _pull, setup_context=_save, lib=LIBRARY)


def _cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """`functional.cross_entropy`, through the operator where that suffices."""
    logits = input.float() if torch.is_autocast_enabled("cpu") and input.itemsize < 4 else input
    is_plain = weight is None and size_average is None and reduce is None and not label_smoothing
    if not (is_plain and logits.ndim == 2 and logits.dtype == torch.float32 and target.dtype == torch.int64):
        return functional.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    losses, _ = CROSS_ENTROPY(logits, target, ignore_index)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def _adaptive_average_pool(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    """PyTorch's own global pool of channels-last images ends in an `as_strided` that only renames strides."""
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size]
    if all(type(size) is int and size == 1 for size in sizes):
        return input.mean((-2, -1), keepdim=True)
    return functional.adaptive_avg_pool2d(input, output_size)


_REPLACEMENTS = {functional.cross_entropy: _cross_entropy, functional.adaptive_avg_pool2d: _adaptive_average_pool}


def _written_out_gelu(x: torch.Tensor) -> torch.Tensor:
    """As GPT-2 wrote it, and the models that descend from it still do."""
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def _gelu(x: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x, approximate="tanh")


def _holds_floats_on_cpu(node: Any) -> bool:
    """Subclasses and the wrappers of `torch.func` know nothing of Pelton's operators."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    is_plain = type(value) is FakeTensor and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    return is_plain and value is not None and bool(value.is_cpu and value.is_floating_point())


def keep_composites(module: GraphModule) -> None:
    for function, replacement in _REPLACEMENTS.items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            if _holds_floats_on_cpu(node):
                node.target = replacement
    subgraph_rewriter.replace_pattern_with_filters(
        module, _written_out_gelu, _gelu, [lambda match, *_: _holds_floats_on_cpu(match.placeholder_nodes[0])]
    )
    module.recompile()
