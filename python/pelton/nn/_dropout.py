"""Dropout, of elements or of whole channels."""

from pelton import _core
from pelton._core import Tensor
from pelton._tracing.numbers import is_host_number
from pelton.nn._activations import deliver
from pelton.nn._arguments import FLOAT32, check_probability, in_dtype_of, widened, with_batch
from pelton.nn._module import Module


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p` and scales the others by `1 / (1 - p)`."""
    check_probability("dropout", "p", p)
    return deliver(input, _dropped(input, p), inplace) if training and p else input


def _dropped(x: Tensor, p: float) -> Tensor:
    if not is_host_number(p) or not x.dtype.is_floating_point or p == 1:
        return _core.dropout(x, p)
    # The kernel takes a constant, while this `p` is an input of a trace. These draws use the same random bits.
    is_kept = _core.uniform(x.shape, FLOAT32, x.device) < 1 - p
    return x * _core.astype(is_kept, x.dtype) * (1 / (1 - p))


def _drop_channels(operation: str, axes: int, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(operation, "p", p)
    # Like PyTorch's, dropout2d takes three axes to be (batch, channels, length).
    if axes == 2 and x.ndim == 3:
        axes = 1
    with_batch(operation, x, axes)
    if not training or not p:
        return x
    ones = widened(_core.full(x.shape[:-axes] + (1,) * axes, 1, x.dtype, x.device))
    return deliver(x, in_dtype_of(x * _dropped(ones, p), x), inplace)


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
