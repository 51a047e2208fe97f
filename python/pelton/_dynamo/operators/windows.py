"""Convolution and pooling, with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pelton as pt
from pelton import Tensor, _core
from pelton._dynamo.operators.table import aten, linear_gradient, lowers
from pelton.nn import functional
from pelton.nn._arguments import per_axis


@lowers(aten.convolution)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    stride, padding, dilation, output_padding = (
        per_axis("convolution", "an argument", each, weight.ndim - 2)
        for each in (stride, padding, dilation, output_padding)
    )
    slidings = stride, dilation, padding, padding
    return _core.ops.conv(x, weight, bias, slidings, groups, output_padding if transposed else None)


@lowers(aten.convolution_backward)
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _bias_shape, *geometry, _wanted = rest
    return (
        linear_gradient(lambda x: _convolution(x, weight, None, *geometry), x.shape, grad),
        linear_gradient(lambda weight: _convolution(x, weight, None, *geometry), weight.shape, grad),
        pt.sum(grad, (0, *range(2, grad.ndim))),
    )


def _pool(kind: str, axes: int, x: Tensor, *window: Any, **options: bool) -> Any:
    """ATen's pooling operators take the arguments of Pelton's functions, in the same order."""
    return getattr(functional, f"{kind}_pool{axes}d")(x, *window, **options)


def _max_pool_backward(axes: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    def flat(each: Tensor) -> Tensor:
        return each.flatten(-axes)

    # Zeros without a layout of their own let the result take that of the indices.
    zeros = _core.broadcast_to(pt.zeros((), grad.dtype), x.shape)
    return _core.put_along_axis(flat(zeros), flat(rest[-1]), flat(grad), -1, True).reshape(x.shape)


def _average_pool_backward(axes: int, grad: Tensor, x: Tensor, *window: Any) -> Tensor:
    return linear_gradient(lambda x: _pool("avg", axes, x, *window), x.shape, grad)


def _adaptive_average_pool_backward(axes: int, grad: Tensor, x: Tensor) -> Tensor:
    return linear_gradient(lambda x: _pool("adaptive_avg", axes, x, grad.shape[-axes:]), x.shape, grad)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": partial(_pool, "max", return_indices=True),
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": partial(_pool, "adaptive_max", return_indices=True),
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": partial(_pool, "avg"),
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d": partial(_pool, "adaptive_avg"),
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
}
for _name, _function in _POOLS.items():
    for _axes in (2, 3):
        lowers(getattr(aten, _name.format(_axes)))(partial(_function, _axes))
