"""What tracing knows of a node's value: dtypes, sizes that may be symbolic, and the order of the axes in memory."""

from typing import Any

import torch
from torch.fx import Node

from pelton import DType, _core

DTYPES: dict[Any, DType] = {getattr(torch, name): dtype for name, dtype in _core.DTYPES.items()}
# Stands for a size that depends on data. Like every dynamic size it is neither 0 nor 1.
_UNKNOWN_SIZE = 8


def value_of(node: Node) -> Any:
    """A tensor without elements, a number, or a sequence of those."""
    return node.meta.get("val")


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def example(number: Any) -> Any:
    """Its value in the call that was traced. Asking this way adds no guard."""
    if not is_symbolic(number):
        return number
    if (hint := number.node.hint) is not None:
        return hint
    expression = number.node.expr
    guess = expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE))
    return number.node.pytype(guess)


def name_of(size: Any) -> str | None:
    """Equal for dynamic sizes that PyTorch knows to be equal, and None for a fixed one."""
    return str(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost."""
    ranks = [(example(stride), example(size)) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
    return tuple(sorted(range(tensor.ndim), key=ranks.__getitem__, reverse=True))


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def example_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(example, tensor.shape))


def is_dense(tensor: Any) -> bool:
    """Whether it is a strided tensor whose elements lie without gaps or overlaps, in any order of its axes."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    shape = example_shape(tensor)
    dense = dense_strides(shape, memory_order(tensor))
    return all(
        size == 1 or example(own) == other for size, own, other in zip(shape, tensor.stride(), dense, strict=True)
    )
