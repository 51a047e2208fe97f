"""Sets of values: those that a parameter may have, and those that a distribution gives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from pelton._array import reductions
from pelton._array.creation import full, tril
from pelton._array.elementwise import isclose
from pelton._core import Tensor
from pelton._utils.lacking import lacking
from pelton.distributions._triangular import cholesky, has_positive_diagonal
from pelton.errors import InvalidValueError, UnsupportedError

__all__ = [
    "Constraint", "boolean", "dependent", "dependent_property", "greater_than", "greater_than_eq", "half_open_interval",
    "independent", "integer_interval", "interval", "is_dependent", "less_than", "lower_cholesky", "lower_triangular",
    "multinomial", "nonnegative", "nonnegative_integer", "one_hot", "positive", "positive_definite", "positive_integer",
    "real", "real_vector", "simplex", "square", "symmetric", "unit_interval",
]  # fmt: skip

_Bound: TypeAlias = Tensor | float


class Constraint:
    """A set of values. Its last `event_dim` axes make up one value."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each value is in the set."""
        raise UnsupportedError(f"{type(self).__name__} does not define check")

    def __repr__(self) -> str:
        # A tensor is not shown, since that would wait for it, and a trace could not.
        shown = (f"{name}={'...' if isinstance(value, Tensor) else value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"


class _Named(Constraint):
    """A set without parameters."""

    def __init__(self, name: str, test: Callable[[Tensor], Tensor], event_dim: int = 0, is_discrete: bool = False):
        self._name, self._test, self.event_dim, self.is_discrete = name, test, event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


class independent(Constraint):
    """Values whose last `reinterpreted_batch_ndims` batch axes all lie in the base set."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise InvalidValueError(f"{self}: needs at least {self.event_dim} dimensions, not shape {value.shape}")
        return reductions.all(self.base_constraint.check(value), range(-self.reinterpreted_batch_ndims, 0))

    def __repr__(self) -> str:
        return f"independent({self.base_constraint}, {self.reinterpreted_batch_ndims})"


class greater_than(Constraint):
    """The numbers above a bound."""

    def __init__(self, lower_bound: _Bound) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class greater_than_eq(greater_than):
    """The numbers from a bound on."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class less_than(Constraint):
    """The numbers below a bound."""

    def __init__(self, upper_bound: _Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class _Bounded(Constraint):
    def __init__(self, lower_bound: _Bound, upper_bound: _Bound) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class interval(_Bounded):
    """The numbers between two bounds, with both."""


class half_open_interval(_Bounded):
    """The numbers between two bounds, without the upper one."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(_Bounded):
    """The whole numbers between two bounds, with both."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _if_whole(value, super().check(value))


class _integer_from(greater_than_eq):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _if_whole(value, super().check(value))


class multinomial(less_than):
    """Vectors of counts, whose sum is at most a bound."""

    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return reductions.all(value >= 0, -1) & (reductions.sum(value, -1) <= self.upper_bound)


class dependent_property(property, Constraint):
    """A property whose constraint depends on the instance. The options describe it on the class."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, *, is_discrete: bool = False, event_dim: int = 0):
        super().__init__(fn)
        self.is_discrete, self.event_dim = is_discrete, event_dim

    def __call__(self, fn: Callable[[Any], Any] | None = None, **options: Any) -> "dependent_property":
        options = {"is_discrete": self.is_discrete, "event_dim": self.event_dim, **options}
        return dependent_property(fn, **options)

    def check(self, value: Tensor) -> NoReturn:
        raise InvalidValueError("a dependent constraint cannot be checked")


def is_dependent(constraint: Constraint) -> bool:
    """Whether the set depends on other values, so that it cannot be checked."""
    return isinstance(constraint, dependent_property)


def _if_whole(value: Tensor, holds: Tensor) -> Tensor:
    return holds & (value % 1 == 0) if value.dtype.is_floating_point else holds


def _is_one_hot(value: Tensor) -> Tensor:
    return reductions.all(boolean.check(value), -1) & (reductions.sum(value, -1) == 1)


def _is_on_simplex(value: Tensor) -> Tensor:
    return reductions.all(value >= 0, -1) & (abs(reductions.sum(value, -1) - 1) < 1e-6)


def _is_square(value: Tensor) -> Tensor:
    return full(value.shape[:-2], bool(value.shape[-2] == value.shape[-1]), device=value.device)


def _is_symmetric(value: Tensor) -> Tensor:
    if value.shape[-2] != value.shape[-1]:
        return _is_square(value)
    return reductions.all(isclose(value, value.mT, atol=1e-6), (-2, -1))


def _is_positive_definite(value: Tensor) -> Tensor:
    if value.shape[-2] != value.shape[-1]:
        return _is_square(value)
    return _is_symmetric(value) & has_positive_diagonal(cholesky(value.detach()))


dependent = dependent_property()
real = _Named("real", lambda value: value == value)
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
boolean = _Named("boolean", lambda value: (value == 0) | (value == 1), is_discrete=True)
nonnegative_integer = _integer_from(0)
positive_integer = _integer_from(1)
one_hot = _Named("one_hot", _is_one_hot, 1, is_discrete=True)
simplex = _Named("simplex", _is_on_simplex, 1)
square = _Named("square", _is_square, 2)
symmetric = _Named("symmetric", _is_symmetric, 2)
positive_definite = _Named("positive_definite", _is_positive_definite, 2)
lower_triangular = _Named("lower_triangular", lambda value: reductions.all(tril(value) == value, (-2, -1)), 2)
lower_cholesky = _Named("lower_cholesky", lambda value: lower_triangular.check(value) & has_positive_diagonal(value), 2)

if not TYPE_CHECKING:
    __getattr__ = lacking("torch.distributions.constraints")
