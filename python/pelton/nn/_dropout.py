"""Dropout, of elements or of whole channels."""

from pelton._core import Tensor, ops
from pelton.nn._activations import deliver
from pelton.nn._arguments import check_probability, with_batch
from pelton.nn._module import Module


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p` and scales the others by `1 / (1 - p)`."""
    check_probability("dropout", "p", p)
    return deliver(input, ops.dropout(input, p), inplace) if training and p else input


def _drop_channels(operation: str, axes: int, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(operation, "p", p)
    # Like PyTorch's, dropout2d takes three axes to be (batch, channels, length).
    if axes == 2 and x.ndim == 3:
        axes = 1
    with_batch(operation, x, axes)
    return deliver(x, ops.channel_dropout(x, p, axes), inplace) if training and p else x


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, length)."""
    return _drop_channels("dropout1d", 1, input, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (batch, channels, height, width)."""
    return _drop_channels("dropout2d", 2, input, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, depth, height, width)."""
    return _drop_channels("dropout3d", 3, input, p, training, inplace)


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(type(self).__name__, "p", p)
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        return self._settings("p", "inplace")


class Dropout(_Dropout):
    """`functional.dropout` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`functional.dropout1d` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`functional.dropout2d` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """`functional.dropout3d` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)
