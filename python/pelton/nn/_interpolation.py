"""Resizes (batch, channels, space...)."""

import math
from collections.abc import Sequence

from pelton._core import Tensor, ops
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._arguments import Sizes, check_choice, per_axis
from pelton.nn._module import Module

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
    sizes, factors, axes, recomputes = None, [], input.ndim - 2, bool(recompute_scale_factor)
    if size is not None and scale_factor is None and not recomputes:
        sizes = per_axis("interpolate", "size", size, axes)
    elif size is None and scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * axes
        if len(factors) != axes or not all(map(math.isfinite, factors)):
            raise InvalidValueError(f"interpolate: the scale_factor {scale_factor} does not suit shape {input.shape}")
    else:
        raise InvalidValueError("interpolate: give either size, or scale_factor with or without recompute_scale_factor")
    return ops.interpolate(input, sizes, factors, recomputes, mode, bool(align_corners), antialias)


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
