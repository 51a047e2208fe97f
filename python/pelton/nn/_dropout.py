"""Dropout, of elements or of whole channels."""

from pelton._array.dtypes import cast, widened
from pelton._core import Tensor, ops
from pelton.nn._activations import deliver
from pelton.nn._arguments import check_probability, with_batch
from pelton.nn._module import Module

_SELU_FLOOR = -1.7580993408473766


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p` and scales the others by `1 / (1 - p)`."""
    check_probability("dropout", "p", p)
    return deliver(input, ops.dropout(input, p), inplace) if training and p else input


def _drop_channels(operation: str, axes: int, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(operation, "p", p)
    return deliver(x, ops.channel_dropout(x, p, axes), inplace) if training and p else x


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, length)."""
    with_batch("dropout1d", input, 1)
    return _drop_channels("dropout1d", 1, input, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (batch, channels, ...)."""
    return _drop_channels("dropout2d", max(input.ndim - 2, 0), input, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, depth, height, width)."""
    return _drop_channels("dropout3d", 3 if input.ndim == 5 else max(input.ndim - 1, 0), input, p, training, inplace)


def _alpha_dropout(operation: str, axes: int, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(operation, "p", p)
    if not (training and p):
        return x
    # Seen from the floor of selu, a dropped element becomes zero.
    dropped = ops.channel_dropout(widened(x) - _SELU_FLOOR, p, axes) * (1 - p)
    deviation = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** 0.5 if p < 1 else 1
    return deliver(x, cast((dropped + (1 - p) * _SELU_FLOOR) / deviation, x.dtype), inplace)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """The dropout for `selu`: it sets elements to that function's floor, and keeps mean 0 and variance 1."""
    return _alpha_dropout("alpha_dropout", 0, input, p, training, inplace)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of (batch, channels, ...)."""
    return _alpha_dropout("feature_alpha_dropout", max(input.ndim - 2, 0), input, p, training, inplace)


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


class AlphaDropout(_Dropout):
    """`functional.alpha_dropout` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return alpha_dropout(input, self.p, self.training, self.inplace)


class FeatureAlphaDropout(_Dropout):
    """`functional.feature_alpha_dropout` as a layer, which does nothing after `eval()`."""

    def forward(self, input: Tensor) -> Tensor:
        return feature_alpha_dropout(input, self.p, self.training, self.inplace)
