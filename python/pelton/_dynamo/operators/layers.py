"""Products, and the composites that have kernels in both directions: softmax, the norms, attention, cross-entropy."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pelton as pt
from pelton import Tensor, _core
from pelton._array.dtypes import widened
from pelton._dynamo import attention, composites
from pelton._dynamo.operators.elementwise import scaled
from pelton._dynamo.operators.table import aten, lowers, with_an_axis, with_defaults
from pelton.nn._arguments import along_channels

lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)(_core.matmul)


@lowers(aten.addmm.default, aten.baddbmm.default, promotion="result")
def _add_product(addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product: Tensor = scaled(a @ b, alpha)
    return product if beta == 0 else product + scaled(addend, beta)


def _softmax(log: bool, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _core.ops.softmax(widened(x) if half_to_float else x, dim, log)


def _softmax_backward(log: bool, grad: Tensor, y: Tensor, dim: int, _input_dtype: Any) -> Tensor:
    rows = [with_an_axis(each).swapaxes(dim, -1) for each in (grad, y)]
    return _core.primitive("softmax_grad", rows, log=log)[0].swapaxes(dim, -1).reshape(y.shape)


lowers(aten._softmax)(partial(_softmax, False))
lowers(aten._log_softmax)(partial(_softmax, True))
lowers(aten._softmax_backward_data, promotion="result")(partial(_softmax_backward, False))
lowers(aten._log_softmax_backward_data, promotion="result")(partial(_softmax_backward, True))


@lowers(aten._safe_softmax, promotion="result")
def _safe_softmax(x: Tensor, dim: int, dtype: Any) -> Tensor:
    """A row that is masked entirely gives zeros."""
    return pt.where(pt.max(x, dim, keepdims=True) == -math.inf, 0, _core.ops.softmax(x, dim, False))


def _flat_parameters(x: Tensor, count: int, weight: Tensor | None, bias: Tensor | None = None) -> list[Tensor]:
    """The weight and the bias as the norms' kernels take them: flat, and in the dtype of the statistics."""
    dtype = widened(x).dtype
    given = [pt.ones(count, dtype) if weight is None else weight, bias]
    return [_core.astype(each, dtype).reshape(count) for each in given if each is not None]


@lowers(aten.native_layer_norm)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    rows = x.flatten(-len(shape))
    parameters = _flat_parameters(x, rows.shape[-1], weight, bias)
    y, *statistics = _core.primitive("norm", [rows, *parameters], norm="layer", eps=eps)
    return [y.reshape(x.shape), *(each.reshape(rows.shape[:-1] + (1,) * len(shape)) for each in statistics)]


def _rows_gradients(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, scale: Tensor) -> Sequence[Tensor]:
    """The gradients of a layer norm's input, weight and bias."""
    if x.dtype is pt.float32:
        return _core.primitive("norm_grad", [grad, x, weight, mean, scale], norm="layer", eps=0.0)
    # Without a kernel the composite would find the statistics anew, from an epsilon that ATen does not pass on.
    unit, pulled, leading = (x - mean) * scale, grad * weight, tuple(range(x.ndim - 1))
    drift = pt.mean(pulled, -1, keepdims=True) + unit * pt.mean(pulled * unit, -1, keepdims=True)
    return (pulled - drift) * scale, pt.sum(grad * unit, leading), pt.sum(grad, leading)


@lowers(aten.native_layer_norm_backward, promotion="result")
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Tensor | None, *_rest: Any
) -> list[Tensor]:
    grad, rows, mean, scale = (each.flatten(-len(shape)) for each in (grad, x, mean, scale))
    (weight,) = _flat_parameters(x, rows.shape[-1], weight)
    of_x, of_weight, of_bias = _rows_gradients(grad, rows, weight, mean, scale)
    return [of_x.reshape(x.shape), of_weight.reshape(shape), of_bias.reshape(shape)]


@lowers(aten.native_group_norm)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> list[Tensor]:
    rows = widened(x).reshape(batch, groups, channels // groups * area)
    y, *statistics = _layer_norm(rows, rows.shape[-1:], None, None, eps)
    y = _core.ops.scale_channels(y.reshape(x.shape), weight, bias)
    return [y, *(each.reshape(batch, groups) for each in statistics)]


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Sequence[Tensor]:
    y, mean, variance = _core.ops.batch_norm.several(x, weight, bias, eps)
    return y, mean, pt.rsqrt(variance + eps)


@lowers(aten._native_batch_norm_legit_no_training)
def _batch_norm_by_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Sequence[Tensor]:
    return _core.ops.batch_norm_by(x, mean, variance, weight, bias, eps), pt.zeros(0), pt.zeros(0)


@lowers(aten._native_batch_norm_legit_functional)
def _tracking_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Tensor]:
    running = (running_mean, running_variance)
    if not training:
        return *_batch_norm_by_running_statistics(x, weight, bias, *running, momentum, eps), *running
    y, mean, variance = _core.ops.batch_norm.several(x, weight, bias, eps)
    count = x.shape[0] * math.prod(x.shape[2:])
    updated = _core.ops.running_statistics.several(mean, variance, *running, count, momentum)
    return y, mean, pt.rsqrt(variance + eps), *updated


@lowers(aten.native_batch_norm_backward, promotion="result")
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    _wanted: Sequence[bool],
) -> Sequence[Tensor]:
    (weight,) = _flat_parameters(x, x.shape[1], weight)
    if training:
        return _core.primitive("norm_grad", [grad, x, weight, mean, 1 / (scale * scale) - eps], norm="batch", eps=eps)
    scale, others = pt.rsqrt(running_variance + eps), (0, *range(2, x.ndim))
    of_weight = pt.sum(grad * (x - along_channels(running_mean, x)), others) * scale
    return grad * along_channels(weight * scale, x), of_weight, pt.sum(grad, others)


def _flash_attention(*arguments: Any) -> list[Tensor]:
    """Either direction of PyTorch's own attention operator. Both end in the same four options, and have no seed."""
    *operands, dropout, is_causal, mask, scale = arguments
    return attention.lowered(*operands, mask, None, dropout, is_causal, scale)


for _direction in ("", "_backward"):
    _operator = getattr(aten, f"_scaled_dot_product_flash_attention_for_cpu{_direction}")
    lowers(_operator)(with_defaults(_flash_attention, _operator))
lowers(attention.ATTENTION, attention.ATTENTION_BACKWARD)(attention.lowered)


@lowers(composites.CROSS_ENTROPY)
def _cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int) -> list[Tensor]:
    return _core.primitive("cross_entropy", [logits, targets], ignore_index=ignore_index)


@lowers(composites.CROSS_ENTROPY_BACKWARD)
def _cross_entropy_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, log_sum_exp: Tensor, ignore_index: int
) -> Tensor:
    return _core.primitive("cross_entropy_grad", [grad, logits, targets, log_sum_exp], ignore_index=ignore_index)[0]
