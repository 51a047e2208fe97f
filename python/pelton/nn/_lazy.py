"""Layers that learn the width of their input from the first one they get, and then become the ordinary layers."""

import functools
import inspect
import operator
from typing import Any, ClassVar

from pelton._core import Device, DType, Tensor
from pelton._tracing import session
from pelton.errors import ExecutionError, InvalidValueError
from pelton.nn._convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from pelton.nn._linear import Linear
from pelton.nn._module import Module
from pelton.nn._normalization_layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from pelton.nn._parameter import UninitializedBuffer, UninitializedParameter, is_lazy

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d", "LazyConv3d",
    "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d", "LazyInstanceNorm1d", "LazyInstanceNorm2d",
    "LazyInstanceNorm3d", "LazyLinear",
]  # fmt: skip


class LazyModuleMixin(Module):
    """Calls `initialize_parameters` with the first call's arguments, and then turns into `cls_to_become`, if set."""

    cls_to_become: ClassVar[type[Module] | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy_hooks = (
            self.register_forward_pre_hook(_initialize, with_kwargs=True),
            self.register_load_state_dict_pre_hook(_take_shapes),
        )

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """A subclass defines it, to `materialize` and fill the uninitialized tensors."""

    def has_uninitialized_params(self) -> bool:
        """Whether a parameter or a buffer of this very module still has no shape."""
        return any(map(is_lazy, [*self.parameters(False), *self.buffers(False)]))


def _initialize(module: LazyModuleMixin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    def create() -> None:
        module.initialize_parameters(*args, **kwargs)
        if module.has_uninitialized_params():
            raise ExecutionError(f"{type(module).__name__}.initialize_parameters has left a tensor uninitialized")
        for hook in vars(module).pop("_lazy_hooks"):
            hook.remove()
        if module.cls_to_become is not None:
            module.__class__ = module.cls_to_become  # type: ignore[assignment]

    session.create_state(module, create)


def _take_shapes(module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if is_lazy(tensor) and not is_lazy(value := state.get(prefix + name, tensor)):
            tensor.materialize(value.shape)  # type: ignore[attr-defined]


class _LazyLayer(LazyModuleMixin):
    """It takes the arguments of `cls_to_become`, less the first: the width, which is 0 until it is known."""

    cls_to_become: ClassVar[Any]
    # The axis of the input that has the width.
    _axis: ClassVar[int]

    __signature__: ClassVar[inspect.Signature | None]

    def __init_subclass__(cls) -> None:
        is_direct = _LazyLayer in cls.__bases__ and "__init__" not in vars(cls)
        cls.__signature__ = inspect.signature(functools.partial(cls.cls_to_become, 0)) if is_direct else None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        self._arguments = args, kwargs
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            if tensor.ndim:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))

    def reset_parameters(self) -> None:
        """As the ordinary layer's, once the width is known."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        """Takes the tensors that are still missing from an ordinary layer that suits `input`."""
        if input.ndim < (-self._axis if self._axis < 0 else self._axis + 1):
            raise InvalidValueError(f"{type(self).__name__}: an input of shape {input.shape} has too few axes")
        width, (args, kwargs) = operator.index(input.shape[self._axis]), self._arguments
        for name, value in self.cls_to_become(width, *args, **kwargs).state_dict().items():
            if isinstance(tensor := getattr(self, name, None), UninitializedParameter | UninitializedBuffer):
                tensor.materialize(value.shape)
                tensor.data.copy_(value.to(tensor.device))
        setattr(self, next(iter(inspect.signature(self.cls_to_become).parameters)), width)
        del self._arguments


class _LazyInstanceNorm(_LazyLayer):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        # As in PyTorch, the defaults are those of batch norm.
        super().__init__(eps, momentum, affine, track_running_stats, device, dtype, bias=bias)


class LazyLinear(_LazyLayer, Linear):
    """`Linear` without the argument `in_features`, which its first input gives."""

    cls_to_become, _axis = Linear, -1


class LazyConv1d(_LazyLayer, Conv1d):
    """`Conv1d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = Conv1d, -2


class LazyConv2d(_LazyLayer, Conv2d):
    """`Conv2d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = Conv2d, -3


class LazyConv3d(_LazyLayer, Conv3d):
    """`Conv3d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = Conv3d, -4


class LazyConvTranspose1d(_LazyLayer, ConvTranspose1d):
    """`ConvTranspose1d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = ConvTranspose1d, -2


class LazyConvTranspose2d(_LazyLayer, ConvTranspose2d):
    """`ConvTranspose2d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = ConvTranspose2d, -3


class LazyConvTranspose3d(_LazyLayer, ConvTranspose3d):
    """`ConvTranspose3d` without the argument `in_channels`, which its first input gives."""

    cls_to_become, _axis = ConvTranspose3d, -4


class LazyBatchNorm1d(_LazyLayer, BatchNorm1d):
    """`BatchNorm1d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = BatchNorm1d, 1


class LazyBatchNorm2d(_LazyLayer, BatchNorm2d):
    """`BatchNorm2d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = BatchNorm2d, 1


class LazyBatchNorm3d(_LazyLayer, BatchNorm3d):
    """`BatchNorm3d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = BatchNorm3d, 1


class LazyInstanceNorm1d(_LazyInstanceNorm, InstanceNorm1d):
    """`InstanceNorm1d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = InstanceNorm1d, -2


class LazyInstanceNorm2d(_LazyInstanceNorm, InstanceNorm2d):
    """`InstanceNorm2d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = InstanceNorm2d, -3


class LazyInstanceNorm3d(_LazyInstanceNorm, InstanceNorm3d):
    """`InstanceNorm3d` without the argument `num_features`, which its first input gives."""

    cls_to_become, _axis = InstanceNorm3d, -4
