"""Continuous stand-ins for discrete choices, whose draws have gradients. They harden as the temperature falls."""

import math

from pelton._array import reductions
from pelton._array.creation import as_operand
from pelton._array.elementwise import log
from pelton._core import Tensor, ops
from pelton.distributions import constraints
from pelton.distributions._classes import Classes
from pelton.distributions._transformed import TransformedDistribution
from pelton.distributions._trials import Odds
from pelton.distributions.distribution import Parameter, Shape, forwarded, uniform
from pelton.distributions.transforms import ExpTransform, SigmoidTransform, Transform
from pelton.distributions.utils import clamp_probs


class _Tempered(Odds):
    has_rsample = _samples_by_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = (
            temperature if isinstance(temperature, Tensor) else as_operand(temperature, self._param.dtype)
        )

    def _noise(self, shape: Shape) -> Tensor:
        return clamp_probs(uniform(shape, self._param))


class LogitRelaxedBernoulli(_Tempered):
    """The logit of a `RelaxedBernoulli` variable."""

    support = constraints.real

    def _draw(self, shape: Shape) -> Tensor:
        return (self.logits + ops.logit(self._noise(shape), None)) / self.temperature

    def _log_prob(self, value: Tensor) -> Tensor:
        noise = value * self.temperature - self.logits
        return log(self.temperature) + ops.log_sigmoid(noise) + ops.log_sigmoid(-noise)


class ExpRelaxedCategorical(_Tempered, Classes):
    """The logarithm of a `RelaxedOneHotCategorical` variable."""

    support = constraints.real_vector

    def _draw(self, shape: Shape) -> Tensor:
        return ops.softmax((self.logits - log(-log(self._noise(shape)))) / self.temperature, -1, True)

    def _log_prob(self, value: Tensor) -> Tensor:
        scores, count = ops.softmax(self.logits - value * self.temperature, -1, True), self._num_events
        return reductions.sum(scores, -1) + (count - 1) * log(self.temperature) + math.lgamma(count)


class _Relaxed(TransformedDistribution):
    temperature: Tensor = forwarded("base_dist", "temperature")
    probs: Tensor = forwarded("base_dist", "probs")
    logits: Tensor = forwarded("base_dist", "logits")

    _family: type[_Tempered]
    _link: type[Transform]

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(self._family(temperature, probs, logits, validate_args), self._link(), validate_args)


class RelaxedBernoulli(_Relaxed):
    """Numbers between 0 and 1, which are above one half with probability `probs`."""

    arg_constraints = Odds.arg_constraints
    _family, _link = LogitRelaxedBernoulli, SigmoidTransform


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel softmax: vectors of probabilities, whose largest element is drawn by `probs`."""

    arg_constraints = Classes.arg_constraints
    support = constraints.simplex
    _family, _link = ExpRelaxedCategorical, ExpTransform
