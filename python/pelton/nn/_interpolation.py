"""Resizes (batch, channels, space...), one spatial axis at a time."""

import math
from collections.abc import Sequence

from pelton import _core
from pelton._core import DType, Tensor, where
from pelton._tracing.numbers import is_open, surely_equal
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._arguments import FLOAT32, INT64, Sizes, check_choice, in_dtype_of, per_axis, widened
from pelton.nn._module import Module
from pelton.nn._pooling import _adaptive_avg_pool

# The modes that weigh their neighbours, with the number of spatial axes that each is for.
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the spatial axes to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear". With `align_corners`
    the centres of the corner pixels stay in place, instead of their outer edges. `antialias` widens the filter when
    shrinking. With `recompute_scale_factor`, positions follow the rounded output size instead of `scale_factor`.
    """
    _check_mode(input, mode, align_corners, antialias)
    sizes, steps = _geometry(input, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return _adaptive_avg_pool(len(sizes), input, sizes)
    y = widened(input) if mode in _SMOOTH_MODES else input
    axes = list(enumerate(zip(sizes, steps, strict=True), 2))
    # The axes that shrink go first, so that no partial result is larger than both the input and the output.
    for axis, (count, step) in sorted(axes, key=lambda each: is_open(each[1][1]) or each[1][1] <= 1):
        if mode in _SMOOTH_MODES:
            y = _blend(y, axis, count, step, mode == "bicubic", bool(align_corners), antialias)
        else:
            y = _nearest(y, axis, count, step, mode == "nearest-exact")
    return _core.copy(input) if y is input else in_dtype_of(y, input)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    check_choice("interpolate", "mode", mode, ("nearest", "nearest-exact", "area", *_SMOOTH_MODES))
    axes = x.ndim - 2
    if not 1 <= axes <= 3 or _SMOOTH_MODES.get(mode, axes) != axes:
        raise InvalidValueError(
            f"interpolate: mode {mode!r} takes a batch, channels and {_SMOOTH_MODES.get(mode, '1 to 3')} spatial axes, "
            f"not shape {x.shape}"
        )
    if align_corners is not None and mode not in _SMOOTH_MODES:
        raise InvalidValueError(f"interpolate: align_corners has no meaning in mode {mode!r}; leave it out")
    if antialias and mode not in _SMOOTH_MODES:
        raise InvalidValueError(f"interpolate: antialias needs a mode such as 'bilinear', not {mode!r}")
    if not mode.startswith("nearest") and not x.dtype.is_floating_point:
        raise DTypeError(f"interpolate: mode {mode!r} needs floats, not {x.dtype.name}; use input.float()")


def _geometry(
    x: Tensor, size: Sizes | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[tuple[int, ...], list[float]]:
    """The output's size along each axis, and how far its pixels lie apart in the input."""
    space = x.shape[2:]
    factors = None
    if size is not None and scale_factor is None and not recompute:
        sizes = per_axis("interpolate", "size", size, len(space))
    elif size is None and scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * len(space)
        if len(factors) != len(space) or not all(map(math.isfinite, factors)):
            raise InvalidValueError(f"interpolate: the scale_factor {scale_factor} does not suit shape {x.shape}")
        sizes = tuple(_scaled(old, factor) for old, factor in zip(space, factors, strict=True))
    else:
        raise InvalidValueError("interpolate: give either size, or scale_factor with or without recompute_scale_factor")
    if any(size <= 0 for size in (*sizes, *space)):
        raise InvalidValueError(f"interpolate: spatial sizes must be positive, but {space} would become {sizes}")
    if factors is None or recompute:
        return sizes, [old / new for old, new in zip(space, sizes, strict=True)]
    return sizes, [1 / factor for factor in factors]


def _scaled(size: int, factor: float) -> int:
    """Where the product is exact, as by 2 or 0.75, integers give it too, and keep a size open."""
    numerator, denominator = float(factor).as_integer_ratio()
    return size * numerator // denominator if max(numerator, denominator) <= 1 << 16 else math.floor(size * factor)


def _ramp(count: int, dtype: DType) -> Tensor:
    return _core.astype(_core.arange(count), dtype)


def _nearest(x: Tensor, axis: int, count: int, step: float, exact: bool) -> Tensor:
    size = x.shape[axis]
    copies = 0 if is_open(step) else round(1 / step)
    if copies and step == 1 / copies and surely_equal(count, size * copies):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        repeated = _core.broadcast_to(x.reshape(*before, size, 1, *after), (*before, size, copies, *after))
        return _core.snapshot(repeated.reshape(*before, count, *after))  # No view, so that it can be changed.
    # PyTorch rounds the positions to float32, which decides the pixel at a boundary.
    positions = (_ramp(count, FLOAT32) + (0.5 if exact else 0.0)) * step
    return _core.take(x, _core.astype(positions, INT64).clamp(max=size - 1), axis)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel, whose slope at distance 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance < 1, near, where(distance < 2, far, 0))


def _blend(x: Tensor, axis: int, count: int, step: float, cubic: bool, align_corners: bool, antialias: bool) -> Tensor:
    size = x.shape[axis]
    # An open step is 1 where the sizes are equal, and blending then changes nothing, so it needs no guard.
    is_same = surely_equal(count, size) if is_open(step) else count == size
    if is_same and (step == 1 or not (cubic or antialias)):
        return x
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0.0
    pixels = _ramp(count, x.dtype)[:, None]
    centres = pixels * step if align_corners and not antialias else (pixels + 0.5) * step - 0.5
    stretch = max(step, 1.0) if antialias else 1.0
    reach = math.ceil(stretch * (2 if cubic else 1))
    positions = centres.floor() + (_ramp(2 * reach, x.dtype) - (reach - 1))
    distance = abs(positions - centres) / stretch
    weights = _cubic(distance, -0.5 if antialias else -0.75) if cubic else (1 - distance).clamp(min=0)
    if antialias:  # Here pixels beyond the edge are left out. Otherwise the edge repeats.
        weights = where((positions >= 0) & (positions < size), weights, 0)
        weights = weights / _core.reduce("sum", weights, 1, True)
    neighbours = _core.take(x, _core.astype(positions, INT64).clamp(0, size - 1), axis)
    return _core.reduce(
        "sum", neighbours * weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis)), axis + 1, False
    )


class Upsample(Module):
    """`functional.interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if scale_factor is not None:
            scale_factor = (
                tuple(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else float(scale_factor)
            )
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        return f"{self._settings('size' if self.scale_factor is None else 'scale_factor')}, mode={self.mode!r}"
