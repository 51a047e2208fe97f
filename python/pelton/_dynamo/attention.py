"""Keeps attention with dropout whole. On the CPU, PyTorch writes it out with all its scores in memory.

Layers such as `nn.MultiheadAttention` call it from code that Dynamo does not look into. So it is not replaced in
Dynamo's graph, but in PyTorch's dispatcher, while AOTAutograd traces.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey

import pelton as pt
from pelton._core import Tensor, ops
from pelton._dynamo.composites import LIBRARY
from pelton._dynamo.exchange import borrow, hand_over

_OPTIONS = "Tensor? mask, Tensor seed, float dropout, bool causal, float scale"
LIBRARY.define(f"attention(Tensor query, Tensor key, Tensor value, {_OPTIONS}) -> (Tensor, Tensor)")
LIBRARY.define(
    "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor result, Tensor log_sum_exp, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)
# The result and the log-sum-exp, for operands of (batch, heads, length, width).
ATTENTION = torch.ops.pelton.attention.default
ATTENTION_BACKWARD = torch.ops.pelton.attention_backward.default
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def lowered(*arguments: Any) -> list[Tensor]:
    """Either of the two operators, on Pelton's tensors. Both end in the five options."""
    return ops.attention_kernel.several(arguments[:-5], *arguments[-5:])


def _on_torch_tensors(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """Runs a call that stays in PyTorch, as one within `torch.cond` does."""
    with pt.no_grad(), pt.default_device("cpu"):
        results = lowered(*(borrow(x.detach()) if torch.is_tensor(x) else x for x in arguments))
        return tuple(hand_over(result, tuple(range(result.ndim))) for result in results)


def _empty_results(query: torch.Tensor, _key: Any, value: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    rows, wide = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*rows, value.shape[3])), query.new_empty(rows, dtype=wide)


def _empty_gradients(_grad: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(operand.new_empty(operand.shape) for operand in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    query, key, value, mask, seed, *ctx.settings = inputs
    ctx.save_for_backward(query, key, value, *output, mask, seed)


def _pull(ctx: Any, grad: torch.Tensor, _of_log_sum_exp: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


LIBRARY.impl("attention", _on_torch_tensors, "CPU")
LIBRARY.impl("attention_backward", _on_torch_tensors, "CPU")
torch.library.register_fake(ATTENTION, _empty_results, lib=LIBRARY)
torch.library.register_fake(ATTENTION_BACKWARD, _empty_gradients, lib=LIBRARY)
torch.library.register_autograd(ATTENTION, _pull, setup_context=_save, lib=LIBRARY)


def _suits_the_operator(operands: list[torch.Tensor], mask: torch.Tensor | None) -> bool:
    """A mask that trains has no kernel, and the wrappers of `torch.func` know nothing of Pelton's operators."""
    tensors = operands if mask is None else [*operands, mask]
    return (
        all(x.is_cpu and not x.is_nested and x.ndim <= 4 for x in tensors)
        and not torch._C._are_functorch_transforms_active()
        and not any(map(torch.utils._python_dispatch.is_traceable_wrapper_subclass, tensors))
        and not (mask is not None and mask.requires_grad)
    )


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention`, through the operator where it has dropout."""
    if not (dropout_p and _suits_the_operator([query, key, value], attn_mask)):
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return _SDPA._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    missing = (1,) * (2 - len(batch))
    operands = [x.expand(*missing, *batch, *x.shape[-2:]) for x in (query, key, value)]
    seed = torch.randint(2**62, (2,), device="cpu")
    scale = max(int(query.shape[-1]), 1) ** -0.5 if scale is None else scale
    result, _ = ATTENTION(*operands, attn_mask, seed, dropout_p, is_causal, scale)
    return result[(0,) * len(missing)] if missing else result


@contextmanager
def keeping_attention_whole() -> Iterator[None]:
    kernels = dict(_SDPA.py_kernels)
    _SDPA.py_kernels[DispatchKey.CompositeImplicitAutograd] = _attention
    _SDPA._dispatch_cache.clear()
    try:
        yield
    finally:
        _SDPA.py_kernels.clear()
        _SDPA.py_kernels.update(kernels)
        _SDPA._dispatch_cache.clear()
