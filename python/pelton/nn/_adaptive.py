"""A softmax over many classes that spends less on the rare ones (Grave and others, 2017)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pelton import _core
from pelton._array.searching import nonzero
from pelton._core import Device, DType, Tensor
from pelton.errors import InvalidValueError
from pelton.nn._activations import log_softmax
from pelton.nn._arguments import check_shape
from pelton.nn._containers import ModuleList, Sequential
from pelton.nn._linear import Linear
from pelton.nn._losses import cross_entropy
from pelton.nn._module import Module


class _Result(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes are numbered from the most frequent, and `cutoffs` cut them into a head and clusters.

    The head predicts its own classes and the clusters. Each cluster has `div_value` times fewer features than the last.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Device | str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, [*cutoffs, n_classes]
        if len(self.cutoffs) < 2 or any(low >= high for low, high in itertools.pairwise([0, *self.cutoffs])):
            raise InvalidValueError(f"{type(self).__name__}: cutoffs must rise between 0 and {n_classes}: {cutoffs}")
        self.div_value, self.head_bias, self.shortlist_size = div_value, head_bias, self.cutoffs[0]
        self.head = Linear(in_features, self.shortlist_size + len(cutoffs), head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            widths = in_features, int(in_features // div_value**depth), high - low
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in itertools.pairwise(widths))))

    def forward(self, input_: Tensor, target_: Tensor) -> _Result:
        """Gives `output`, the log-probability of each target, and `loss`, which is minus their mean."""
        check_shape(type(self).__name__, "the target", target_, input_.shape[:-1])
        target = _core.check_indices(target_, self.n_classes).reshape(target_.numel())
        x = input_.reshape(target.shape[0], self.in_features)
        head = self.head(x)
        head_target, losses = target, _core.full(target.shape, 0, head.dtype)
        for at, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            is_inside = (target >= low) & (target < high)
            (rows,) = nonzero(is_inside)
            own = cross_entropy(self.tail[at](x[rows]), target[rows] - low, reduction="none")
            losses = _core.put_along_axis(losses, rows, own, 0, True)
            head_target = _core.where(is_inside, self.shortlist_size + at, head_target)
        losses = losses + cross_entropy(head, head_target, reduction="none")
        return _Result(-losses.reshape(target_.shape), losses.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all classes."""
        head, first = log_softmax(self.head(input), -1), self.shortlist_size
        tails = [log_softmax(tail(input), -1) + head[..., first + at, None] for at, tail in enumerate(self.tail)]
        return _core.concat([head[..., :first], *tails], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class."""
        return _core.arg_reduce("max", self.log_prob(input), -1, False)
