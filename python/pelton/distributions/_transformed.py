"""The distribution of a function of a random variable."""

from collections.abc import Sequence
from typing import Any

from pelton._array.elementwise import exp, expm1
from pelton._core import Tensor
from pelton._state.modes import no_grad
from pelton.distributions import constraints
from pelton.distributions._combined import Independent, with_batch
from pelton.distributions._location_scale import Normal
from pelton.distributions._transform import ComposeTransform, Transform, widened_by
from pelton.distributions.distribution import Distribution, Parameter, Shape, behind, forwarded
from pelton.distributions.transforms import ExpTransform
from pelton.errors import InvalidValueError


class TransformedDistribution(Distribution):
    """Draws from `base_distribution`, and applies the transforms in turn."""

    has_rsample = forwarded("base_dist", "has_rsample")

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = transforms if isinstance(transforms, list) else [transforms]
        if not all(isinstance(transform, Transform) for transform in self.transforms):
            raise InvalidValueError(f"{type(self).__name__}: needs a Transform or a list of them, not {transforms!r}")
        whole, base_shape = self._whole, base_distribution._extended_shape()
        taken, given = whole.domain.event_dim, len(base_distribution.event_shape)
        if len(base_shape) < taken:
            raise InvalidValueError(f"{type(self).__name__}: the transforms take {taken} axes, not shape {base_shape}")
        shape = whole.forward_shape(base_shape)
        base = self._base_for(base_distribution, shape)
        self.base_dist = Independent(base, taken - given) if taken > given else base
        cut = len(shape) - whole.codomain.event_dim - max(given - taken, 0)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @property
    def support(self) -> constraints.Constraint | None:  # type: ignore[override]
        if not self.transforms:
            return self.base_dist.support
        codomain = self.transforms[-1].codomain
        return widened_by(codomain, len(self._event_shape) - codomain.event_dim)

    # A transform's cache knows a tensor by its identity, so no check may come between a transform and the caller.

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self._whole(behind(self.base_dist.sample(sample_shape), self._verdict))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._whole(behind(self.base_dist.rsample(sample_shape), self._verdict))

    def log_prob(self, value: Tensor) -> Tensor:
        verdict = self._validate_sample(value) if self._validate_args else None
        points = [value]
        for transform in reversed(self.transforms):
            points.insert(0, transform.inv(points[0]))
        base = self.base_dist.log_prob(behind(points[0], verdict))
        return base - self._whole._log_volume(points, len(self.base_dist.event_shape)) if self.transforms else base

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(behind(self._whole.inv(value), self._verdict)))

    def _icdf(self, value: Tensor) -> Tensor:
        return self._whole(self.base_dist.icdf(self._oriented(value)))

    @property
    def _whole(self) -> ComposeTransform:
        return ComposeTransform(self.transforms)

    def _oriented(self, probability: Tensor) -> Tensor:
        """Its complement where the transforms reverse the order."""
        sign = self._whole.sign
        return probability if isinstance(sign, int) and sign == 1 else (probability - 0.5) * sign + 0.5

    def _base_for(self, base: Distribution, shape: Shape) -> Distribution:
        base_shape = tuple(self._whole.inverse_shape(shape))
        return with_batch(base, base_shape[: len(base_shape) - len(base.event_shape)])

    def _expanded(self, batch_shape: Shape) -> dict[str, Any]:
        return {"base_dist": self._base_for(self.base_dist, (*batch_shape, *self._event_shape))}


class LogNormal(TransformedDistribution):
    """The exponential of a normal variable with mean `loc` and standard deviation `scale`."""

    arg_constraints = Normal.arg_constraints
    loc: Tensor = forwarded("base_dist", "loc")
    scale: Tensor = forwarded("base_dist", "scale")

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return exp(self.loc + self.scale**2 / 2)

    @property
    def mode(self) -> Tensor:
        return exp(self.loc - self.scale**2)

    @property
    def variance(self) -> Tensor:
        return expm1(self.scale**2) * self.mean**2

    def _entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc
