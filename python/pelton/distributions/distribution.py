"""The base of all distributions: shapes, validation, and the public methods, which call each family's formulas."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from pelton import _core
from pelton._array.arguments import integers
from pelton._array.dtypes import as_real, finfo
from pelton._array.elementwise import exp, maximum, sqrt
from pelton._array.manipulation import broadcast_shapes
from pelton._core import Tensor
from pelton._messages import type_name
from pelton._state.modes import no_grad
from pelton.distributions.constraints import Constraint, is_dependent
from pelton.distributions.utils import broadcast_all, lazy_property
from pelton.errors import InvalidValueError, UnsupportedError

Shape: TypeAlias = tuple[int, ...]
Parameter: TypeAlias = Tensor | float


def parameters(*values: Parameter) -> tuple[Tensor, ...]:
    """Floats of one shape."""
    return tuple(map(as_real, broadcast_all(*values)))


def uniform(shape: Shape, like: Tensor) -> Tensor:
    """Numbers strictly between 0 and 1, with the dtype and the device of `like`."""
    return maximum(_core.uniform(shape, like.dtype, like.device), finfo(like.dtype).tiny)


def behind(x: Tensor, verdict: Tensor | None) -> Tensor:
    """`x`, or the late error of a check that has failed. A verdict that can be read is all true."""
    return x if verdict is None else _core.require(x, verdict, "")


def forwarded(owner: str, name: str) -> Any:
    """An attribute that is the same attribute of an inner distribution, which also validates it."""
    attribute = _Forwarded(lambda self: getattr(getattr(self, owner), name))
    attribute.__doc__ = f"That of `{owner}`."
    return attribute


class _Forwarded(property):
    pass


class Distribution:
    """A batch of probability distributions. A sample has the shape `sample_shape + batch_shape + event_shape`.

    With `validate_args`, which is the default, a parameter or a value out of range gives a late `ValueError`.
    A subclass overrides the public methods that it has, and names its `arg_constraints` and its `support`.
    """

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Mapping[str, Constraint] = {}
    support: Constraint | None = None

    # Whether `sample` follows a subclass that overrides `rsample`.
    _samples_by_rsample = True
    _validate_args = __debug__
    # The outcome of checking the parameters. Those stay the caller's own tensors, which an optimizer may update.
    _verdict: Tensor | None = None

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = tuple(batch_shape), tuple(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            verdict = None
            for name, constraint in self.arg_constraints.items():
                is_given = name in vars(self) or not isinstance(getattr(type(self), name), lazy_property | _Forwarded)
                if is_given and not is_dependent(constraint):
                    verdict = self._judge(name, getattr(self, name), constraint, verdict)
            self._verdict = verdict

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Sets whether distributions check their parameters and values, unless they are told."""
        if value not in (True, False):
            raise InvalidValueError(f"set_default_validate_args: needs True or False, not {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Shape:
        """The axes along which the distributions are independent, and have parameters of their own."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one distribution."""
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return sqrt(self.variance)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws values, which have no gradient."""
        with no_grad():
            return self.rsample(sample_shape) if self._samples_by_rsample else self._drawn(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws values, whose gradients flow to the parameters."""
        if not self.has_rsample:
            raise self._lacks("rsample")
        return self._drawn(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, at each value."""
        return self._log_prob(self._validated(value))

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw that is at most `value`."""
        return self._cdf(self._validated(value))

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return behind(self._icdf(value), self._verdict)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return behind(self._entropy(), self._verdict)

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return exp(self.entropy())

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All possible values, along a new first axis. Without `expand`, the batch axes have size 1."""
        values = self._values()
        values = values.reshape(values.shape[0], *[1] * len(self._batch_shape), *self._event_shape)
        return _core.broadcast_to(values, self._extended_shape(values.shape[:1])) if expand else values

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        """The same distributions, broadcast to a larger batch without a copy of the parameters."""
        new, shape = self._get_checked_instance(Distribution, _instance), integers("expand", batch_shape)
        if broadcast_shapes(self._batch_shape, shape) != shape:
            raise InvalidValueError(f"expand: a batch of shape {self._batch_shape} cannot become {shape}")
        # Unlike `vars`, `getattr` tells a trace what it depends on.
        kept = {name: getattr(self, name) for name in vars(self)}
        vars(new).update({**kept, **self._expanded(shape), **vars(new), "_batch_shape": shape})
        return new

    def __repr__(self) -> str:
        held = self._held().items()
        shown = (f"{name}: {x.shape if isinstance(x, Tensor) and x.numel() != 1 else x}" for name, x in held)
        return f"{type(self).__name__}({', '.join(shown)})"

    # What each family defines. A shape is that of the whole sample, and a value has been validated.

    def _draw(self, shape: Shape) -> Tensor:
        raise self._lacks("sample")

    def _log_prob(self, value: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def _cdf(self, value: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def _icdf(self, value: Tensor) -> Tensor:
        raise self._lacks("icdf")

    def _entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def _values(self) -> Tensor:
        raise self._lacks("enumerate_support")

    def _expanded(self, batch_shape: Shape) -> dict[str, Any]:
        """The attributes that `expand` replaces."""
        rank = len(self._batch_shape)
        return {name: _core.broadcast_to(x, (*batch_shape, *x.shape[rank:])) for name, x in self._held().items()}

    # Programs that subclass PyTorch's distributions call the next three.

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Shape:
        return (*sample_shape, *self._batch_shape, *self._event_shape)

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        """An empty instance, unless a subclass may hold parameters that `cls` knows nothing of."""
        is_known = type(self).__init__ is cls.__init__ or type(self).__init__.__module__.startswith(f"{__package__}.")  # type: ignore[misc]
        if _instance is None and not is_known:
            raise UnsupportedError(f"{type(self).__name__} defines __init__, so it must define expand too")
        return object.__new__(type(self)) if _instance is None else _instance

    def _validate_sample(self, value: Tensor) -> Tensor | None:
        """Checks the shape at once. It gives the verdict on the parameters and the value."""
        name, event = type(self).__name__, self._event_shape
        if not isinstance(value, Tensor):
            raise InvalidValueError(f"{name}: the value must be a tensor, not {type_name(value)}")
        if event and value.shape[-len(event) :] != event:
            raise InvalidValueError(f"{name}: a value of shape {value.shape} does not end in the event's shape {event}")
        support = self.support
        return self._verdict if support is None else self._judge("a value", value, support, self._verdict)

    def _held(self) -> dict[str, Tensor]:
        """The parameters that were given, or have been worked out."""
        return {name: getattr(self, name) for name in self.arg_constraints if name in vars(self)}

    def _validated(self, value: Tensor) -> Tensor:
        return behind(value, self._validate_sample(value)) if self._validate_args else value

    def _judge(self, subject: str, value: Tensor, constraint: Constraint, verdict: Tensor | None) -> Tensor:
        """Adds a check to a verdict. Only the first that fails gives an error."""
        holds = behind(constraint.check(value), verdict)
        return _core.require(holds, holds, f"{type(self).__name__}: {subject} must satisfy the constraint {constraint}")

    def _drawn(self, sample_shape: Sequence[int]) -> Tensor:
        return behind(self._draw(self._extended_shape(sample_shape)), self._verdict)

    def _lacks(self, name: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} has no {name}")
