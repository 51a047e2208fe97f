"""The base of all transforms, and those that are made of others."""

import math
from collections.abc import Sequence
from typing import Any, Self

from pelton._array.creation import zeros, zeros_like
from pelton._core import Tensor
from pelton.distributions import constraints
from pelton.distributions.constraints import Constraint
from pelton.distributions.distribution import Shape, forwarded
from pelton.distributions.utils import _sum_rightmost
from pelton.errors import InvalidValueError, UnsupportedError


def widened_by(constraint: Constraint, count: int) -> Constraint:
    """The constraint on events that have `count` more axes."""
    return constraints.independent(constraint, count) if count > 0 else constraint


class Transform:
    """A function with an inverse, `inv`, and a Jacobian determinant.

    With `cache_size=1` it remembers its last argument and result, so that inverting that result is exact.
    A subclass defines `domain`, `codomain`, `_call`, `_inverse` and `log_abs_det_jacobian`.
    """

    bijective = False
    domain: Constraint
    codomain: Constraint

    _cache_size = 0
    _cached: tuple[Tensor, Tensor] | None = None

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise InvalidValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size

    @property
    def event_dim(self) -> int:
        """How many of the last axes it takes as one value."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise InvalidValueError(f"{self} changes the rank of events; use domain.event_dim or codomain.event_dim")
        return self.domain.event_dim

    @property
    def inv(self) -> "Transform":
        """The inverse, which shares the cache."""
        return _InverseTransform(self)

    @property
    def sign(self) -> Tensor | int:
        """1 where it rises, and -1 where it falls."""
        raise UnsupportedError(f"{type(self).__name__} has no sign")

    def with_cache(self, cache_size: int = 1) -> Self:
        """The same transform with another size of cache."""
        if cache_size == self._cache_size:
            return self
        new = object.__new__(type(self))
        vars(new).update(vars(self), _cached=None)
        Transform.__init__(new, cache_size)
        return new

    def __call__(self, x: Tensor) -> Tensor:
        if self._cached and self._cached[0] is x:
            return self._cached[1]
        return self._remember(x, self._call(x))[1]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log(abs(det(dy / dx)))`, where `y` is the result for `x`."""
        raise UnsupportedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the result for an argument of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The same for the inverse."""
        return shape

    def __eq__(self, other: object) -> bool:
        """Pelton's own are equal if their parameters are. Comparing two tensors waits for them."""
        if type(other) is not type(self) or not type(self).__module__.startswith(f"{__package__}."):
            return self is other
        return all(_is_same(mine, vars(other)[name]) for name, mine in vars(self).items() if name[0] != "_")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _call(self, x: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} does not define _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no inverse")

    def _inv_call(self, y: Tensor) -> Tensor:
        if self._cached and self._cached[1] is y:
            return self._cached[0]
        return self._remember(self._inverse(y), y)[0]

    def _remember(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self._cache_size:
            self._cached = x, y
        return x, y


def _is_same(a: Any, b: Any) -> bool:
    equal = a is b or (a.event_dim == b.event_dim if isinstance(a, Constraint) else a == b)
    return bool(equal.all() if isinstance(equal, Tensor) else equal)


class _InverseTransform(Transform):
    bijective = forwarded("original", "bijective")
    sign = forwarded("original", "sign")
    domain = forwarded("original", "codomain")
    codomain = forwarded("original", "domain")

    def __init__(self, original: Transform) -> None:
        self.original = original

    @property
    def inv(self) -> Transform:
        return self.original

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)(self.original.with_cache(cache_size))

    def __call__(self, x: Tensor) -> Tensor:
        return self.original._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.original.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.original.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.original.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{self.original}.inv"


class ComposeTransform(Transform):
    """Applies the parts in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__()
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]

    @property
    def bijective(self) -> bool:  # type: ignore[override]
        return all(part.bijective for part in self.parts)

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        """The values that it takes."""
        rank = 0
        for part in reversed(self.parts):
            rank = part.domain.event_dim + max(rank - part.codomain.event_dim, 0)
        first = self.parts[0].domain if self.parts else constraints.real
        return widened_by(first, rank - first.event_dim)

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        """The values that it gives."""
        return self.inv.domain

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)([part.with_cache(cache_size) for part in self.parts])

    def __call__(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        points = [x]
        for part in self.parts[:-1]:
            points.append(part(points[-1]))
        return self._log_volume([*points, y], self.domain.event_dim) if self.parts else zeros_like(x)

    def _log_volume(self, points: Sequence[Tensor], event_dim: int) -> Tensor:
        """The sum of the parts' `log_abs_det_jacobian`, each between two points. `event_dim` is the first point's."""
        terms = []
        for part, x, y in zip(self.parts, points, points[1:], strict=False):
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, y), event_dim - part.domain.event_dim))
            event_dim += part.codomain.event_dim - part.domain.event_dim
        return sum(terms[1:], terms[0])

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


class IndependentTransform(ComposeTransform):
    """Takes more of the last axes for one value, so that `log_abs_det_jacobian` sums over them."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        """The values that it takes."""
        return widened_by(self.base_transform.domain, self.reinterpreted_batch_ndims)

    @property
    def inv(self) -> Transform:
        return IndependentTransform(self.base_transform.inv, self.reinterpreted_batch_ndims)

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)(self.base_transform.with_cache(cache_size), self.reinterpreted_batch_ndims)


class ReshapeTransform(Transform):
    """Gives the last axes, which have `in_shape`, the shape `out_shape`."""

    bijective = True

    def __init__(self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise InvalidValueError(f"ReshapeTransform: {in_shape} and {out_shape} differ in their number of elements")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = tuple(in_shape), tuple(out_shape)

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        """The values that it takes."""
        return widened_by(constraints.real, len(self.in_shape))

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        """The values that it gives."""
        return widened_by(constraints.real, len(self.out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return zeros(_before(x.shape, self.in_shape), x.dtype, device=x.device)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*_before(shape, self.in_shape), *self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*_before(shape, self.out_shape), *self.in_shape)


def _before(shape: Shape, end: Shape) -> Shape:
    cut = len(shape) - len(end)
    if cut < 0 or shape[cut:] != end:
        raise InvalidValueError(f"ReshapeTransform: the shape {shape} does not end in {end}")
    return shape[:cut]
