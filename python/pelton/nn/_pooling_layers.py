"""The pooling functions as layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pelton._core import Tensor
from pelton.nn._arguments import Sizes, per_axis
from pelton.nn._module import Module
from pelton.nn._pooling import (
    OutputSize,
    _adaptive_avg_pool,
    _adaptive_max_pool,
    _avg_pool,
    _fractional_max_pool,
    _lp_pool,
    _max_pool,
    _max_unpool,
)

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "FractionalMaxPool2d", "FractionalMaxPool3d",
    "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d",
]  # fmt: skip


class _Pool(Module):
    _axes: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def forward(self, input: Tensor) -> Any:
        windows = self.kernel_size, self.stride, self.padding, self.dilation
        return _max_pool(self._axes, input, *windows, self.ceil_mode, self.return_indices)

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "stride", "padding", "dilation", "ceil_mode")


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        windows = self.kernel_size, self.stride, self.padding
        return _avg_pool(self._axes, input, *windows, self.ceil_mode, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "stride", "padding")


class _AdaptivePool(Module):
    _axes: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def extra_repr(self) -> str:
        return self._settings("output_size")


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        return _adaptive_max_pool(self._axes, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, input: Tensor) -> Tensor:
        return _adaptive_avg_pool(self._axes, input, self.output_size)


class _LPPool(Module):
    _axes: ClassVar[int]

    def __init__(
        self, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size, self.stride, self.ceil_mode = norm_type, kernel_size, stride, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return _lp_pool(self._axes, input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)

    def extra_repr(self) -> str:
        return self._settings("norm_type", "kernel_size", "stride", "ceil_mode")


class _MaxUnpool(Module):
    _axes: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__()
        name = type(self).__name__
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._axes)
        self.stride = self.kernel_size if stride is None else per_axis(name, "stride", stride, self._axes)
        self.padding = per_axis(name, "padding", padding, self._axes)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return _max_unpool(self._axes, input, indices, self.kernel_size, self.stride, self.padding, output_size)

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "stride", "padding")


class _FractionalMaxPool(Module):
    _axes: ClassVar[int]
    _random_samples: Tensor | None

    def __init__(
        self,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.output_size, self.output_ratio = kernel_size, output_size, output_ratio
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Any:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return _fractional_max_pool(self._axes, input, *sizes, self.return_indices, self._random_samples)


class MaxPool1d(_MaxPool):
    """`functional.max_pool1d` as a layer."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """`functional.max_pool2d` as a layer."""

    _axes = 2


class MaxPool3d(_MaxPool):
    """`functional.max_pool3d` as a layer."""

    _axes = 3


class AvgPool1d(_AvgPool):
    """`functional.avg_pool1d` as a layer."""

    _axes = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        kernel_size, padding = (
            per_axis("AvgPool1d", "kernel_size", kernel_size, 1),
            per_axis("AvgPool1d", "padding", padding, 1),
        )
        stride = None if stride is None else per_axis("AvgPool1d", "stride", stride, 1)
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """`functional.avg_pool2d` as a layer."""

    _axes = 2


class AvgPool3d(_AvgPool):
    """`functional.avg_pool3d` as a layer."""

    _axes = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`functional.adaptive_max_pool1d` as a layer."""

    _axes = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`functional.adaptive_max_pool2d` as a layer."""

    _axes = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`functional.adaptive_max_pool3d` as a layer."""

    _axes = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool1d` as a layer."""

    _axes = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool2d` as a layer."""

    _axes = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`functional.adaptive_avg_pool3d` as a layer."""

    _axes = 3


class LPPool1d(_LPPool):
    """`functional.lp_pool1d` as a layer."""

    _axes = 1


class LPPool2d(_LPPool):
    """`functional.lp_pool2d` as a layer."""

    _axes = 2


class LPPool3d(_LPPool):
    """`functional.lp_pool3d` as a layer."""

    _axes = 3


class MaxUnpool1d(_MaxUnpool):
    """`functional.max_unpool1d` as a layer."""

    _axes = 1


class MaxUnpool2d(_MaxUnpool):
    """`functional.max_unpool2d` as a layer."""

    _axes = 2


class MaxUnpool3d(_MaxUnpool):
    """`functional.max_unpool3d` as a layer."""

    _axes = 3


class FractionalMaxPool2d(_FractionalMaxPool):
    """`functional.fractional_max_pool2d` as a layer."""

    _axes = 2


class FractionalMaxPool3d(_FractionalMaxPool):
    """`functional.fractional_max_pool3d` as a layer."""

    _axes = 3
