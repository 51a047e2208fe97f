"""Draws from the Poisson, binomial and gamma distributions, by rejection. Bad parameters give a late error."""

import math
from collections.abc import Callable

from pelton import _core
from pelton._array import reductions
from pelton._array.arguments import Operand
from pelton._array.creation import as_tensor
from pelton._array.dtypes import as_real, cast, finfo, widened
from pelton._array.elementwise import floor, log, log1p, maximum, minimum, promoted, sqrt
from pelton._array.generators import Generator, stream_of
from pelton._array.incomplete_gamma import gamma_quantile_slope
from pelton._array.manipulation import broadcast_arrays
from pelton._core import Tensor, ops
from pelton._tracing import session
from pelton._tracing.numbers import smaller

_CHEAP_ROUND = 512
# The width of a hat for the ratio of uniforms is `_SLOPE * sqrt(variance + 1/2) + _BASE` (Stadlober, 1990).
_SLOPE, _BASE = math.sqrt(8 / math.e), 3 - math.sqrt(12 / math.e)


def poisson(input: Operand, generator: Generator | None = None) -> Tensor:
    """A count for each rate in `input`, as a float. A rate must be finite and not negative."""
    given = as_real(as_tensor(input)).detach()
    rate, stream = widened(given), stream_of(generator)
    is_sound = (rate >= 0) & (rate < math.inf)

    def propose(rate: Tensor) -> tuple[Tensor, Tensor]:
        mode = floor(rate)
        step, bar = _ratio_of_uniforms(rate - mode, rate, stream)
        held = maximum(step, -mode)
        height = ops.xlogy(held, rate / (mode + 1)) - _excess(mode, held)
        return mode + held, (held != step) | (height < bar)

    drawn = cast(_accepted(propose, _core.where(is_sound, rate, 0.0)), given.dtype)
    return _core.require(drawn, is_sound, "poisson: a rate must be finite and not negative")


def binomial(count: Operand, prob: Operand, generator: Generator | None = None) -> Tensor:
    """How many of `count` trials succeed, each with probability `prob`, as a float. The two broadcast."""
    given = broadcast_arrays(*(as_real(x).detach() for x in promoted(count, prob)))
    (n, p), stream = map(widened, given), stream_of(generator)
    is_sound = (n >= 0) & (n % 1 == 0) & (p >= 0) & (p <= 1)

    def propose(n: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        mean, mode = n * p, minimum(floor((n + 1) * p), n)
        step, bar = _ratio_of_uniforms(mean - mode, mean * (1 - p), stream)
        held = minimum(maximum(step, -mode), n - mode)
        height = ops.xlogy(held, p / (1 - p) * (n - mode + 1) / (mode + 1))
        return mode + held, (held != step) | (height - _excess(mode, held) - _excess(n - mode, -held) < bar)

    rarer = _accepted(propose, _core.where(is_sound, n, 0.0), _core.where(is_sound, minimum(p, 1 - p), 0.0))
    drawn = cast(_core.where(p > 0.5, n - rarer, rarer), given[0].dtype)
    return _core.require(drawn, is_sound, "binomial: needs whole counts from 0, and probabilities from 0 to 1")


def standard_gamma(concentration: Operand, generator: Generator | None = None) -> Tensor:
    """A positive draw from the gamma distribution of rate 1 for each concentration. Gradients flow through it."""
    given = as_real(as_tensor(concentration))
    tracked, stream = _core.snapshot(widened(given)), stream_of(generator)
    is_sound = (tracked >= 0) & (tracked < math.inf)
    alpha = _core.where(is_sound, tracked.detach(), 1.0)

    def propose(d: Tensor) -> tuple[Tensor, Tensor]:
        """Marsaglia and Tsang's method (2000), for a concentration of `d + 1/3`."""
        z = _core.normal(d.shape, d.dtype, d.device, stream)
        s = z / (3 * sqrt(d))
        is_outside = s <= -1
        s = _core.where(is_outside, 0.0, s)
        height = 0.5 * z * z + d * (3 * log1p(s) - s * (3 + s * (3 + s)))
        return d * (1 + s) ** 3, is_outside | (height < log(_positive_uniform(d, stream)))

    # The method needs a concentration of 1 or more. A power of a uniform number takes 1 off it again.
    is_small = alpha < 1
    drawn = _accepted(propose, alpha + is_small - 1 / 3)
    shrunk = drawn * _positive_uniform(alpha, stream) ** (1 / maximum(alpha, 1e-30))
    drawn = maximum(_core.where(is_small, shrunk, drawn), finfo(given.dtype).tiny)
    drawn = _core.require(drawn, is_sound, "standard_gamma: a concentration must be finite and not negative")

    def backward(grads: list[Tensor | None], _: list[bool], kept: list[Tensor]) -> list[Tensor | None]:
        return [None if grad is None else grad * gamma_quantile_slope(tracked, kept[0]) for grad in grads]

    return cast(_core.record([tracked], [drawn], [0], backward)[0], given.dtype)


def _accepted(propose: Callable[..., tuple[Tensor, Tensor]], *parameters: Tensor) -> Tensor:
    """`propose(*parameters)` gives candidates, and which of them are refused. Only those are proposed again."""
    flat = [parameter.reshape(-1) for parameter in parameters]

    def attempt(rows: list[Tensor]) -> list[Tensor]:
        # A round costs much the same for a few candidates as for many, so a few elements get several each.
        count = rows[0].shape[0]
        tries = smaller(_CHEAP_ROUND // (count + 1) + 1, 16)
        candidates, are_refused = propose(*(_core.broadcast_to(row, (tries, count)) for row in rows))
        first = _core.arg_reduce("min", are_refused, 0, True)
        return [_core.take_along_axis(x, first, 0)[0] for x in (candidates, are_refused)]

    def retry(state: list[Tensor]) -> list[Tensor]:
        with session.region():
            places = ops.nonzero(state[1])
            fresh = attempt([_core.take(row, places, 0) for row in flat])
            return [_core.put_along_axis(old, places, new, 0, False) for old, new in zip(state, fresh, strict=True)]

    drawn, _ = _core.while_loop(lambda state: reductions.any(state[1]), retry, attempt(flat))
    return drawn.reshape(parameters[0].shape)


def _positive_uniform(like: Tensor, stream: Tensor | None) -> Tensor:
    return 1 - _core.uniform(like.shape, like.dtype, like.device, stream)


def _ratio_of_uniforms(mean: Tensor, variance: Tensor, stream: Tensor | None) -> tuple[Tensor, Tensor]:
    """A whole step from the mode, and the least log-probability at which it is accepted.

    The log-probability and `mean` are measured from those of the mode too.
    """
    u, v = _positive_uniform(mean, stream), _positive_uniform(mean, stream)
    width = _SLOPE * sqrt(variance + 0.5) + _BASE
    return floor(mean + 0.5 + width * (v - 0.5) / u), 2 * log(u)


def _excess(k: Tensor, step: Tensor) -> Tensor:
    """`log((k + step)! / k!) - step * log(k + 1)`. For a large `k`, a difference of `lgamma` would be all rounding."""
    start = k + 1
    end = k + step + 1
    return (end - 0.5) * log1p(maximum(step / start, 1e-7 - 1)) - step + _stirling_error(end) - _stirling_error(start)


def _stirling_error(z: Tensor) -> Tensor:
    """What Stirling's formula lacks of `lgamma(z)`, for a whole `z` from 1, by Stieltjes's continued fraction."""
    fraction = 1 / 12 / (z + 1 / 30 / (z + 53 / 210 / (z + 195 / 371 / (z + 22999 / 22737 / z))))
    return _core.where(z == 1, 1 - math.log(2 * math.pi) / 2, fraction)
