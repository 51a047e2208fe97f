"""Tensors between the two libraries, through DLPack."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from pelton import Tensor, _core
from pelton._dynamo.values import dense_strides


def borrow(tensor: torch.Tensor) -> Tensor:
    """Shares the memory, which Pelton only reads. It is for one computation, whose results the caller must wait for.

    Nobody writes the memory meanwhile, so it is frozen. Otherwise a program that draws random numbers would copy it.
    """
    return _core.from_dlpack(to_dlpack(tensor if _is_aligned(tensor) else tensor.clone()), frozen=True)


def _is_aligned(tensor: torch.Tensor) -> bool:
    return bool(tensor.data_ptr() % tensor.itemsize == 0)


def align(value: Any) -> None:
    """Moves a parameter that the kernels cannot read in place, once, unless another tensor shares its storage.

    transformers maps weights from their files, and some published files have them at odd offsets. Any other
    tensor may be a window on memory that its owner goes on writing, so it stays.
    """
    if type(value) is not torch.nn.Parameter:
        return
    if not (value.is_cpu and torch._C._has_storage(value)) or _is_aligned(value):
        return
    storage = value.untyped_storage()
    # The tensor holds it, and so does its Python object.
    if torch._C._storage_Use_Count(storage._cdata) == 2:
        with torch.inference_mode(value.is_inference()):
            value.data = value.new_empty(0).set_(storage.clone(), value.storage_offset(), value.shape, value.stride())


def hand_over(x: Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    """A tensor that PyTorch may write. With an `order` of the axes it is dense in that, at need by a copy."""
    tensor = torch.from_dlpack(x)
    if order is None or tensor.stride() == (strides := dense_strides(x.shape, order)):
        return tensor
    if not tensor.permute(order).is_contiguous():
        tensor = torch.from_dlpack(_core.copy(_core.permute_dims(x, order)))
    return tensor.as_strided_(x.shape, strides)


def arranged(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or else a copy, dense in that order of its axes."""
    return tensor if tensor.permute(order).is_contiguous() else hand_over(borrow(tensor), order)
