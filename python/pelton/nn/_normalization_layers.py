"""The layers that hold the weights and running statistics of the normalizations."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from pelton import _core
from pelton._array.creation import zeros
from pelton._array.dtypes import float32, int64
from pelton._core import Device, DType, Tensor
from pelton.errors import InvalidValueError
from pelton.nn import init
from pelton.nn._arguments import batched_like, with_batch
from pelton.nn._module import Module
from pelton.nn._normalization import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm, rms_norm
from pelton.nn._parameter import Parameter, new_parameter

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d",
    "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class _Norm(Module):
    weight: Parameter | None
    bias: Parameter | None

    def _add_parameters(
        self, shape: tuple[int, ...], weight: bool, bias: bool, device: Device | str | None, dtype: DType | None
    ) -> None:
        self.register_parameter("weight", new_parameter(shape, device, dtype) if weight else None)
        self.register_parameter("bias", new_parameter(shape, device, dtype) if weight and bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weight to one and the bias to zero."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


class LayerNorm(_Norm):
    """`functional.layer_norm` with a learned weight and bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps, self.elementwise_affine = _as_shape(normalized_shape), eps, elementwise_affine
        self._add_parameters(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._settings('eps', 'elementwise_affine')}, bias={self.bias is not None}"


class RMSNorm(_Norm):
    """`functional.rms_norm` with a learned weight."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps, self.elementwise_affine = _as_shape(normalized_shape), eps, elementwise_affine
        self._add_parameters(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._settings('eps', 'elementwise_affine')}"


class GroupNorm(_Norm):
    """`functional.group_norm` with a learned weight and bias."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_groups <= 0 or num_channels % num_groups:
            raise InvalidValueError(f"GroupNorm: num_groups={num_groups} must divide num_channels={num_channels}")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._add_parameters((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, {self._settings('eps', 'affine')}, bias={self.bias is not None}"
        )


class LocalResponseNorm(Module):
    """`functional.local_response_norm` as a layer."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, {self._settings('alpha', 'beta', 'k')}"


class _TrackingNorm(_Norm):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, shape, its_dtype in [
            ("running_mean", (num_features,), dtype),
            ("running_var", (num_features,), dtype),
            ("num_batches_tracked", (), int64),
        ]:
            self.register_buffer(name, zeros(shape, dtype=its_dtype, device=device) if track_running_stats else None)
        self._add_parameters((num_features,), affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        """Forgets the batches seen so far."""
        for buffer, value in [(self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)]:
            if buffer is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        """Sets the weight to one and the bias to zero, and forgets the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, {self._settings('eps', 'momentum', 'affine')}, bias={self.bias is not None}, "
            + self._settings("track_running_stats")
        )


class _BatchNorm(_TrackingNorm):
    _ranks: ClassVar[tuple[int, ...]] = ()
    # What it computes in training.
    _normalize: Callable[..., Tensor] = staticmethod(batch_norm)

    def _check_input_dim(self, input: Tensor) -> None:
        if self._ranks and input.ndim not in self._ranks:
            raise InvalidValueError(
                f"{type(self).__name__}: the input must have {' or '.join(map(str, self._ranks))} axes, "
                f"(batch, channels, ...), but has shape {input.shape}"
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, seen = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training:
            return batch_norm(input, mean, variance, self.weight, self.bias, mean is None, eps=self.eps)
        if not self.track_running_stats or mean is None or seen is None:
            return self._normalize(input, None, None, self.weight, self.bias, True, eps=self.eps)
        count = seen + 1
        momentum = (
            1 / _core.astype(count, _core.promote(mean.dtype, float32)) if self.momentum is None else self.momentum
        )
        y = self._normalize(input, mean, variance, self.weight, self.bias, True, momentum, self.eps)
        seen.copy_(_core.after(count, [y]))
        return y


class BatchNorm1d(_BatchNorm):
    """Batch norm of (batch, channels[, length]). With `momentum=None`, all batches so far weigh the same."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch norm of (batch, channels, height, width). See `BatchNorm1d`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch norm of (batch, channels, depth, height, width). See `BatchNorm1d`."""

    _ranks = (5,)


class _InstanceNorm(_TrackingNorm):
    _axes: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        x = with_batch(type(self).__name__, input, self._axes)
        own = self.training or not self.track_running_stats
        y = instance_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, own, self.momentum or 0.0, self.eps
        )
        return batched_like(y, input)


class InstanceNorm1d(_InstanceNorm):
    """Instance norm of ([batch,] channels, length)."""

    _axes = 1


class InstanceNorm2d(_InstanceNorm):
    """Instance norm of ([batch,] channels, height, width)."""

    _axes = 2


class InstanceNorm3d(_InstanceNorm):
    """Instance norm of ([batch,] channels, depth, height, width)."""

    _axes = 3
