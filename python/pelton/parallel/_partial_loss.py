"""Losses of a part of a batch that remember their sums and divisors, from which the whole batch's loss follows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pelton import _core
from pelton._array.creation import as_tensor
from pelton._core import Device, Tensor
from pelton.nn import _losses


class Term(NamedTuple):
    """One call of one of Pelton's losses: `factor * total / divisor`."""

    factor: float
    total: Tensor
    # None for a sum.
    divisor: Tensor | int | None
    input_shape: tuple[int, ...]
    class_weights: Tensor | None
    # Its number among the losses that the module computed.
    call: int


class PartialLoss(Tensor):
    """A sum of terms. Any other arithmetic on it gives a plain tensor, and a change in place drops its terms."""

    terms: list[Term] | None

    def __add__(self, other: Any) -> Tensor:
        return _with_terms(super().__add__(other), self.terms, terms_of(other))

    def __sub__(self, other: Any) -> Tensor:
        return _with_terms(super().__sub__(other), self.terms, _times(terms_of(other), -1))

    def __mul__(self, other: Any) -> Tensor:
        return _with_terms(super().__mul__(other), _times(self.terms, other))

    def __truediv__(self, other: Any) -> Tensor:
        factor = 1 / other if type(other) in (int, float) and other else None
        return _with_terms(super().__truediv__(other), _times(self.terms, factor))

    __radd__, __rmul__ = __add__, __mul__

    def detach(self) -> Tensor:
        detached = None if self.terms is None else [term._replace(total=term.total.detach()) for term in self.terms]
        return _with_terms(super().detach(), detached)


def _in_place(name: str) -> Callable[..., Any]:
    """The method of that name, which keeps the terms right."""
    twin = vars(PartialLoss).get(name.replace("__i", "__", 1))

    def method(self: PartialLoss, /, *args: Any, **kwargs: Any) -> Any:
        self.terms = None if twin is None else getattr(twin(self, *args), "terms", None)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


_OPERATORS = (
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ifloordiv__",
    "__imod__",
    "__ipow__",
    "__setitem__",
)
for _name in (*_OPERATORS, *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_"))):
    setattr(PartialLoss, _name, _in_place(_name))


def terms_of(value: Any) -> list[Term] | None:
    """None where they are unknown. A zero, with which `sum` starts, has none."""
    if isinstance(value, PartialLoss):
        return value.terms
    return [] if type(value) in (int, float) and value == 0 else None


def _times(terms: list[Term] | None, factor: Any) -> list[Term] | None:
    if terms is None or type(factor) not in (int, float):
        return None
    return [term._replace(factor=term.factor * factor) for term in terms]


def _with_terms(value: Tensor, *lists: list[Term] | None) -> Tensor:
    if value is NotImplemented or any(terms is None for terms in lists):
        return value
    # The constructor leaves the tape, and the copy goes back onto it.
    loss = Tensor.copy_(PartialLoss(value), value)
    loss.terms = [term for terms in lists for term in terms or ()]
    return loss


def with_partial_losses(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, int]:
    """Calls a function, in which Pelton's losses give a `PartialLoss`. Returns its result, and how many they gave."""
    calls = itertools.count()

    def annotated(
        loss: Tensor, total: Tensor, divisor: Tensor | int | None, shape: tuple[int, ...], classes: Tensor | None
    ) -> Tensor:
        return _with_terms(loss, [Term(1.0, total, divisor, shape, classes, next(calls))])

    token = _losses.annotate.set(annotated)
    try:
        return function(*args, **kwargs), next(calls)
    finally:
        _losses.annotate.reset(token)


def are_alike(first: list[Term], second: list[Term]) -> bool:
    """Whether they agree in what must not depend on the rows, if the parts' terms are to add up to the whole's."""

    def form(term: Term) -> tuple[float, bool, tuple[int, ...]]:
        return term.factor, term.divisor is None, term.input_shape[1:]

    return len(first) == len(second) and all(
        form(a) == form(b) and _are_equal(a.class_weights, b.class_weights) for a, b in zip(first, second, strict=True)
    )


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    """A trace has no values to compare."""
    if a is b or a is None or b is None or _core.is_tracing():
        return a is b
    return bool(as_tensor(a).tolist() == as_tensor(b).tolist())


def is_plain_mean(term: Term, rows: int) -> bool:
    """Whether it is evidently a mean over a part's rows.

    A factor could be made from the number of rows, and a sum could be over weights rather than rows. An input that is
    square, with or without its diagonal, could compare each row with the others.
    """
    shape = term.input_shape
    if term.factor != 1 or term.divisor is None or not shape:
        return False
    if shape[0] == rows:
        return shape[1:2] != (rows,)
    return len(shape) > 1 and shape[0] % rows == 0 and shape[1] not in (shape[0], shape[0] - 1)


def whole_loss(parts: Sequence[list[Term]], like: Tensor, device: Device) -> Tensor:
    """The loss of the batch, from each part's terms."""

    def added(values: list[Any]) -> Any:
        return sum(value.to_device(device) if isinstance(value, Tensor) else value for value in values)

    losses = []
    for terms in zip(*parts, strict=True):
        total = added([term.total for term in terms])
        mean = total if terms[0].divisor is None else total / added([term.divisor for term in terms])
        losses.append(mean * terms[0].factor)
    return _core.astype(added(losses), like.dtype)
