"""Random tensors. Each function takes a `generator`."""

import math
from collections.abc import Callable
from typing import Any

from pelton import _core
from pelton._array import random, variates
from pelton._array.arguments import Ints
from pelton._array.creation import as_operand, empty
from pelton._array.dtypes import float32, float64, result_type
from pelton._array.generators import Generator
from pelton._array.manipulation import broadcast_shapes
from pelton._aten.creation import sized
from pelton._aten.table import TABLE, aten
from pelton._core import Tensor
from pelton.errors import InvalidValueError

TABLE.update(
    rand=sized(random.rand),
    randn=sized(random.randn),
    rand_like=random.rand_like,
    randn_like=random.randn_like,
    randint=random.randint,
    randperm=random.randperm,
    poisson=variates.poisson,
    binomial=variates.binomial,
)


@aten
def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """`randint` with the shape, dtype and device of a tensor."""
    options |= {name: options.get(name) or getattr(input, name) for name in ("dtype", "device")}
    return random.randint(low, high, input.shape, **options)


@aten
def normal(mean: Any = 0.0, std: Any = 1.0, size: Ints | None = None, **options: Any) -> Tensor:
    """Draws from normal distributions, in the shape that their parameters broadcast to. No gradient flows back."""
    if not (tensors := [x for x in (mean, std) if isinstance(x, Tensor)]):
        requires_grad = options.pop("requires_grad", False)
        generator = options.pop("generator", None)
        return empty(size or (), **options).normal_(mean, std, generator=generator).requires_grad_(requires_grad)
    shape, dtype = broadcast_shapes(*(x.shape for x in tensors)), result_type(*tensors)
    mean, std = (as_operand(x, dtype).detach() for x in (mean, std))
    noise = random.randn(shape, dtype=dtype, device=tensors[0].device, **options)
    return _core.require(mean + std * noise, std >= 0, "normal: the standard deviation must not be negative")


@aten
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones with the probabilities in `input`, or with `p`, and zeros."""
    return input.detach().clone().bernoulli_(input.detach() if p is None else p, generator=generator)


def _filling(inverse: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The method that fills a tensor by an inverse distribution function, which gets numbers in (0, 1)."""

    def fill(input: Tensor, *args: float, generator: Generator | None = None, **kwargs: float) -> Tensor:
        dtype = float64 if input.dtype is float64 else float32
        shares = random.rand_like(input, dtype=dtype, generator=generator).clamp(
            min=2.0**-54 if dtype is float64 else 2.0**-25
        )
        return input.copy_(inverse(shares, *args, **kwargs))

    fill.__doc__ = f"Fills with numbers drawn from {inverse.__doc__}."
    return fill


def _exponential(shares: Tensor, lambd: float = 1.0) -> Tensor:
    """the exponential distribution of the rate `lambd`"""
    if not lambd > 0:
        raise InvalidValueError(f"exponential_: the rate {lambd} must be positive")
    return (-shares).log1p() / -lambd


def _geometric(shares: Tensor, p: float) -> Tensor:
    """the counts of trials up to a first success, whose probability is `p`"""
    if not 0 < p < 1:
        raise InvalidValueError(f"geometric_: the probability {p} must be between 0 and 1")
    return _exponential(shares, -math.log1p(-p)).ceil()


def _cauchy(shares: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    """the Cauchy distribution with `median` and the scale `sigma`"""
    return ((shares - 0.5) * math.pi).tan() * sigma + median


TABLE.update(exponential_=_filling(_exponential), geometric_=_filling(_geometric), cauchy_=_filling(_cauchy))


@aten
def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fills with numbers whose logarithms are drawn from a normal distribution."""
    return input.normal_(mean, std, generator=generator).exp_()


@aten
def random_(input: Tensor, low: int = 0, to: int | None = None, *, generator: Generator | None = None) -> Tensor:
    """Fills with integers drawn evenly below `to`. Without bounds, from 0 for as far as the dtype is exact."""
    if to is None:
        low, to = 0, low or min(random.exact_integers(input.dtype)[1] + 1, (1 << 63) - 1)
    return input.copy_(randint_like(input, low, to, generator=generator))
