"""Choices among classes, whose probabilities lie along the last axis."""

# ruff: noqa: RUF012 (the base class declares `arg_constraints` read-only)

import math
from collections.abc import Sequence

from pelton import _core
from pelton._array import reductions
from pelton._array.creation import arange, eye, full, zeros
from pelton._array.dtypes import cast, finfo, int64, widened
from pelton._array.elementwise import exp, log, maximum
from pelton._array.random import multinomial
from pelton._core import Tensor, ops
from pelton._tracing.numbers import surely_equal
from pelton.distributions import constraints
from pelton.distributions._trials import Binomial, Odds
from pelton.distributions.distribution import Distribution, Shape, behind, parameters, uniform
from pelton.errors import InvalidValueError, UnsupportedError


class Classes(Odds):
    """It normalizes the `probs` or the `logits` that it is given."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False
    _gives_vectors = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        (given,) = parameters(self._choose(probs, logits))
        shape = given.shape
        if not shape or surely_equal(shape[-1], 0):
            raise InvalidValueError(f"{type(self).__name__}: {self._given} needs an axis of classes, not shape {shape}")
        if probs is None:
            self.logits = ops.softmax(given, -1, True)
        else:
            self.probs = given / _core.reduce("sum", given, -1, True)
        self._num_events = shape[-1]
        Distribution.__init__(self, shape[:-1], shape[-1:] if self._gives_vectors else (), validate_args)

    def _draw_classes(self, shape: Shape) -> Tensor:
        """`shape` ends in the batch's."""
        probs = widened(behind(self.probs, self._verdict))
        count = math.prod(shape[: len(shape) - len(self._batch_shape)])
        if not surely_equal(count, 1) and count > 1:
            return multinomial(probs.reshape(-1, self._num_events), count, True).mT.reshape(shape)
        if not self._validate_args:
            problem = f"{type(self).__name__}: cannot draw by probabilities that are negative or NaN"
            probs = _core.require(probs, probs >= 0, problem)
        # Each class waits an exponential time at its own rate, and the first to finish is drawn.
        return _core.arg_reduce("min", probs / log(uniform((*shape, self._num_events), probs)), -1, False)

    def _log_prob_of_class(self, index: Tensor) -> Tensor:
        logits, index = self.logits, index[..., None]
        missing = index.ndim - logits.ndim
        if missing:
            logits, index = logits[(None,) * missing], index[(None,) * -missing]
        return _core.take_along_axis(logits, index, -1)[..., 0]

    def _entropy_of_class(self) -> Tensor:
        return -_core.reduce("sum", maximum(self.logits, finfo(self.logits.dtype).min) * self.probs, -1, False)


class Categorical(Classes):
    """The index of a class, as int64."""

    has_enumerate_support = True
    _gives_vectors = False

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return full(self._batch_shape, math.nan, self._param.dtype, device=self._param.device)

    @property
    def mode(self) -> Tensor:
        return _core.arg_reduce("max", self.probs, -1, False)

    @property
    def variance(self) -> Tensor:
        return self.mean

    _draw = Classes._draw_classes
    _entropy = Classes._entropy_of_class

    def _log_prob(self, value: Tensor) -> Tensor:
        index = cast(value, int64)
        return self._log_prob_of_class(index if self._validate_args else _core.check_indices(index, self._num_events))

    def _values(self) -> Tensor:
        return arange(self._num_events, device=self._param.device)


class OneHotCategorical(Classes):
    """A vector with a one for the class that is drawn, and zeros for the others."""

    has_enumerate_support = True
    support = constraints.one_hot

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(_core.arg_reduce("max", self.probs, -1, False))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    _entropy = Classes._entropy_of_class

    def _draw(self, shape: Shape) -> Tensor:
        return self._one_hot(self._draw_classes(shape[:-1]))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of_class(_core.arg_reduce("max", value, -1, False))

    def _values(self) -> Tensor:
        return eye(self._num_events, dtype=self._param.dtype, device=self._param.device)

    def _one_hot(self, index: Tensor) -> Tensor:
        return cast(ops.one_hot(index, self._num_events, -1), self._param.dtype)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """As `OneHotCategorical`, but `rsample` gives a draw the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Classes):
    """How often each class comes up in `total_count` draws. `log_prob` takes any total up to that."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise UnsupportedError("Multinomial: total_count must be one int for the whole batch")
        if total_count < 0:
            raise InvalidValueError(f"Multinomial: total_count must not be negative, but is {total_count}")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def _draw(self, shape: Shape) -> Tensor:
        drawn = self._draw_classes((self.total_count, *shape[:-1]))
        drawn = _core.permute_dims(drawn, (*range(1, drawn.ndim), 0))
        counts = _core.put_along_axis(zeros(shape, int64, device=drawn.device), drawn, 1, -1, True)
        return cast(counts, self._param.dtype)

    def _log_prob(self, value: Tensor) -> Tensor:
        counts = cast(value, _core.promote(value.dtype, self._param.dtype))
        logits = _core.where((counts == 0) & (self.logits == -math.inf), 0.0, self.logits)
        return ops.lgamma(reductions.sum(counts, -1) + 1) + reductions.sum(counts * logits - ops.lgamma(counts + 1), -1)

    def _entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each.enumerate_support(False)
        orders = reductions.sum(exp(each.log_prob(counts)) * ops.lgamma(counts + 1), (0, -1))
        return self.total_count * self._entropy_of_class() - math.lgamma(self.total_count + 1) + orders
