"""Products and mixtures of other distributions."""

from collections.abc import Sequence
from typing import Any

from pelton import _core
from pelton._array import reductions
from pelton._array.manipulation import broadcast_shapes, expand_dims
from pelton._core import Tensor, ops
from pelton.distributions import constraints
from pelton.distributions._classes import Categorical
from pelton.distributions.distribution import Distribution, Shape, behind, forwarded
from pelton.distributions.utils import _sum_rightmost
from pelton.errors import InvalidValueError


class Independent(Distribution):
    """Takes the last batch axes of a distribution for part of the event, so that `log_prob` sums over them."""

    has_rsample = forwarded("base_dist", "has_rsample")
    mean = forwarded("base_dist", "mean")
    mode = forwarded("base_dist", "mode")
    variance = forwarded("base_dist", "variance")

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise InvalidValueError(f"Independent: cannot take {count} axes from a batch of shape {batch}")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        kept = len(batch) - count
        super().__init__(batch[:kept], (*batch[kept:], *base_distribution.event_shape), validate_args)

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return self.base_dist.has_enumerate_support and not self.reinterpreted_batch_ndims

    @property
    def support(self) -> constraints.Constraint | None:  # type: ignore[override]
        base, count = self.base_dist.support, self.reinterpreted_batch_ndims
        return constraints.independent(base, count) if base and count else base

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"

    def _expanded(self, batch_shape: Shape) -> dict[str, Any]:
        taken = self._event_shape[: self.reinterpreted_batch_ndims]
        return {"base_dist": self.base_dist.expand((*batch_shape, *taken))}


class _AllComponents(constraints.Constraint):
    """The values that each component of a mixture can give."""

    def __init__(self, base_constraint: constraints.Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        return reductions.all(self.base_constraint.check(expand_dims(value, -1 - self.event_dim)), -1)


class MixtureSameFamily(Distribution):
    """Draws from one of the components, which lie along the last batch axis of `component_distribution`."""

    _samples_by_rsample = False

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(component_distribution, Distribution):
            raise InvalidValueError("MixtureSameFamily: needs a Categorical, and a distribution of the components")
        weights, components = mixture_distribution.param_shape, component_distribution.batch_shape
        if weights[-1:] != components[-1:]:
            raise InvalidValueError(
                f"MixtureSameFamily: weights of shape {weights} do not suit a batch of {components}"
            )
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        self._axis = -1 - len(component_distribution.event_shape)
        super().__init__(broadcast_shapes(weights, components)[:-1], component_distribution.event_shape, validate_args)

    @property
    def support(self) -> constraints.Constraint | None:  # type: ignore[override]
        base = self.component_distribution.support
        return base and _AllComponents(base)

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._average(components.variance + (components.mean - expand_dims(self.mean, self._axis)) ** 2)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mixture_distribution}, {self.component_distribution})"

    def _draw(self, shape: Shape) -> Tensor:
        sample_shape = shape[: len(shape) - len(self._extended_shape())]
        mixture, components = self._expanded(self._batch_shape).values()
        chosen = mixture.sample(sample_shape)[(..., *[None] * -self._axis)]
        return _core.take_along_axis(components.sample(sample_shape), chosen, self._axis).reshape(shape)

    def _log_prob(self, value: Tensor) -> Tensor:
        mixture = self.mixture_distribution
        weights = ops.softmax(behind(mixture.logits, mixture._verdict), -1, True)
        return reductions.logsumexp(self.component_distribution.log_prob(expand_dims(value, self._axis)) + weights, -1)

    def _cdf(self, value: Tensor) -> Tensor:
        return self._average(self.component_distribution.cdf(expand_dims(value, self._axis)))

    def _average(self, x: Tensor) -> Tensor:
        return reductions.sum(self.mixture_distribution.probs[(..., *[None] * len(self._event_shape))] * x, self._axis)

    def _expanded(self, batch_shape: Shape) -> dict[str, Any]:
        mixture, components = self.mixture_distribution, self.component_distribution
        return {
            "mixture_distribution": with_batch(mixture, batch_shape),
            "component_distribution": with_batch(components, (*batch_shape, mixture.param_shape[-1])),
        }


def with_batch(distribution: Distribution, batch_shape: Shape) -> Distribution:
    """It calls `expand` only where it must, since a user's own distribution may have none."""
    return distribution if distribution.batch_shape == batch_shape else distribution.expand(batch_shape)
