# mypy: disable-error-code="misc"
"""The methods that concern the tape."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from pelton import autograd
from pelton._array.arguments import Operand
from pelton._array.creation import as_operand
from pelton._core import Tensor
from pelton._utils.lacking import MissingNameError, missing


class _RecordedStep:
    def __repr__(self) -> str:
        return "<recorded step>"

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingNameError(missing(f"grad_fn.{name}"))


_RECORDED = _RecordedStep()


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    """Drops each gradient, or zeroes it in place, so that one that is a view of a flat buffer stays in that."""
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif (grad := tensor.grad) is not None:
            grad.detach_().zero_()


class GradientMethods:
    def backward(
        self: Tensor,
        gradient: Operand | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Adds the gradient of this tensor to the `grad` of every leaf that it depends on, or only of `inputs`."""
        seed = None if gradient is None else as_operand(gradient, self.dtype)
        autograd.backward(self, seed, retain_graph, create_graph, inputs=inputs)

    @property
    def grad_fn(self: Tensor) -> object | None:
        """None for a leaf, and otherwise an opaque object: the tape cannot be walked from Python."""
        return None if self.is_leaf else _RECORDED
