"""Stand-ins for the names that PyTorch's pickles refer to. A tensor there is a strided window on a storage of bytes."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pelton import _core
from pelton._core import DTYPES, DType, Tensor
from pelton._io.locations import device_or_name
from pelton._io.pickles import Allowance, Deferred
from pelton.errors import InvalidValueError

_MOST_AXES = 32
_STORAGE_DTYPES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64",
}  # fmt: skip


def _are_counts(*numbers: Any) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 63 for number in numbers)


class Storage(Deferred):
    """The bytes that one or more tensors lie in. Whoever reads the file sets `read`."""

    read: Callable[[], bytes]

    def __init__(self, dtype: DType, count: int, place: Callable[[Tensor], Tensor], copies: Allowance) -> None:
        if not isinstance(dtype, DType) or not _are_counts(count):
            raise InvalidValueError("it is corrupt: a storage has an impossible dtype or size")
        self.dtype, self.size, self.is_big_endian = dtype, count * dtype.itemsize, False
        self._place, self._copies = place, copies
        self._whole: Tensor | None = None

    def make(self) -> Any:
        raise InvalidValueError("it holds a torch.Storage, which Pelton lacks; in PyTorch, save a tensor instead")

    def window(self, dtype: DType, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """A view of the storage's elements, so that tensors which shared them in PyTorch share them here."""
        if 0 in shape:
            return self._place(_core.full(shape, 0, dtype))
        count = self.size // dtype.itemsize
        if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= count:
            raise InvalidValueError(
                f"it is corrupt: a tensor of shape {shape}, strides {strides} and offset {offset} "
                f"reaches beyond the {count:,} elements of its storage"
            )
        # The other axes repeat one element. These are in the order in which they lie in memory.
        axes = sorted((at for at, size in enumerate(shape) if size > 1 and strides[at]), key=lambda at: -strides[at])
        steps = [(shape[axis], strides[axis]) for axis in axes]
        is_dense = all(stride == math.prod(size for size, _ in steps[at + 1 :]) for at, (_, stride) in enumerate(steps))
        is_all = is_dense and math.prod(size for size, _ in steps) == count
        kept = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        is_in_order = axes == sorted(axes)
        if self._whole is None:
            # Most tensors are all of their storage, and are then no views.
            self._whole = self._place(self._tensor(dtype, kept if is_all and is_in_order else (count,)))
            if self._whole.shape == shape and is_all:
                return self._whole
        if self._whole.dtype is not dtype:
            raise InvalidValueError(f"it is corrupt: a storage holds both {self._whole.dtype.name} and {dtype.name}")
        flat = self._whole.reshape(count)
        if (x := _sliced(flat, offset, steps)) is None:
            x = _core.take(flat, self._positions(offset, steps), 0)
        x = _core.permute_dims(x, [axes.index(axis) for axis in sorted(axes)]).reshape(kept)
        return x if kept == shape else _core.broadcast_to(x, shape)

    def _tensor(self, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        bits = np.frombuffer(self.read(), f"{'>' if self.is_big_endian else '<'}u{dtype.itemsize}")
        return _core.from_numpy(bits.astype(f"u{dtype.itemsize}", copy=False).reshape(shape), dtype, False)

    def _positions(self, offset: int, steps: list[tuple[int, int]]) -> NDArray[np.int64]:
        self._copies.spend(math.prod(size for size, _ in steps))
        ranges = np.ix_(*(np.arange(size) * stride for size, stride in steps))
        return sum(ranges, np.array(offset))


def _sliced(x: Tensor, offset: int, steps: list[tuple[int, int]]) -> Tensor | None:
    """Splits the last axis into rows, once for each size and stride. None if rows overlap or do not fit."""
    if not steps:
        return x[offset]
    *outer, (last_size, last_stride) = steps
    for size, stride in outer:
        start = min(offset, x.shape[-1] - size * stride)
        if start < 0:
            return None
        x, offset = x[..., start : start + size * stride].reshape(*x.shape[:-1], size, stride), offset - start
    x = x[..., offset : offset + last_size * last_stride : last_stride]
    return x if x.shape[-1] == last_size else None


@dataclass
class _Tensor(Deferred):
    storage: Storage
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool = False
    is_negated: bool = False
    is_parameter: bool = False

    def __post_init__(self) -> None:
        has_types = isinstance(self.storage, Storage) and isinstance(self.dtype, DType)
        has_axes = (
            type(self.shape) is type(self.strides) is tuple and len(self.shape) == len(self.strides) <= _MOST_AXES
        )
        if not (has_types and has_axes and _are_counts(self.offset, *self.shape, *self.strides)):
            raise InvalidValueError(f"it is corrupt: a tensor of shape {brief(self.shape)} has an impossible layout")

    def make(self) -> Tensor:
        x = self.storage.window(self.dtype, self.offset, self.shape, self.strides)
        x = -x if self.is_negated else x.detach()
        if self.is_parameter:
            # `nn` is built on this package, and is not imported for a file that has no parameter.
            parameter: Tensor = sys.modules["pelton"].nn.Parameter(x, bool(self.requires_grad))
            return parameter
        return Tensor(x, True) if self.requires_grad else x


def _with_dtype(
    storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> _Tensor:
    return _Tensor(storage, dtype, offset, shape, strides, requires_grad, bool(flags and flags.get("neg")))


def _tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
) -> _Tensor:
    return _with_dtype(storage, offset, shape, strides, requires_grad, hooks, storage.dtype, flags)


def _parameter(data: _Tensor, requires_grad: bool, _hooks: Any, _attributes: Any = None) -> _Tensor:
    return replace(data, requires_grad=requires_grad, is_parameter=True)


def _with_attributes(rebuild: Any, _class: Any, arguments: Any, _attributes: Any) -> Any:
    if rebuild not in (_tensor, _with_dtype):
        raise InvalidValueError("it is corrupt: a tensor is made of something else")
    return rebuild(*arguments)


def _device(kind: str, index: int | None = None) -> Any:
    return device_or_name(kind + ("" if index is None else f":{index:d}"))


NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _with_dtype,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch.Tensor": _tensor,
    "torch.Size": lambda sizes: tuple(sizes),
    "torch.device": _device,
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{
        f"{home}.{kind}Storage": DTYPES[name]
        for home in ("torch", "torch.cuda")
        for kind, name in _STORAGE_DTYPES.items()
    },
}
