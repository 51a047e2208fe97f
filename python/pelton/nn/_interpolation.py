"""Resizes (batch, channels, space...), or reads it between its pixels."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from pelton._core import Tensor, ops
from pelton.errors import DTypeError, InvalidValueError
from pelton.nn._arguments import Sizes, check_choice, check_shape, per_axis
from pelton.nn._module import Module

_Factors: TypeAlias = float | Sequence[float] | None

# The modes that weigh their neighbours, with the number of spatial axes that each is for.
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: _Factors = None,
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


def upsample(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: _Factors = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The old name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Sizes | None = None, scale_factor: _Factors = None) -> Tensor:
    """`interpolate` in mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Sizes | None = None, scale_factor: _Factors = None) -> Tensor:
    """`interpolate` in mode "bilinear", with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", True)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Reads the input at the points of a grid of (batch, space..., coordinates), which are x, y and perhaps z.

    Coordinates from -1 to 1 span the input: from edge to edge, or with `align_corners` between the centres of its
    corner pixels. `mode` is "bilinear", "nearest" or "bicubic". `padding_mode` is "zeros", "border" or "reflection".
    """
    check_choice("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    axes = input.ndim - 2
    if axes not in (2, 3) or grid.ndim != input.ndim or (grid.shape[0], grid.shape[-1]) != (input.shape[0], axes):
        raise InvalidValueError(
            "grid_sample: needs (batch, channels, 2 or 3 spatial axes) and a grid of (batch, as many axes, their "
            f"number), not {input.shape} and {grid.shape}"
        )
    return ops.grid_sample_as_torch(input, grid, mode, padding_mode, bool(align_corners))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies an affine map to each image, to give a result of shape `size`."""
    if len(size) not in (4, 5) or not theta.dtype.is_floating_point:
        raise InvalidValueError(f"affine_grid: needs floats and 4 or 5 sizes, not {theta.dtype.name} and {tuple(size)}")
    check_shape("affine_grid", "theta", theta, (size[0], len(size) - 2, len(size) - 1))
    return ops.affine_grid(theta, size, bool(align_corners))


class Upsample(Module):
    """`functional.interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: _Factors = None,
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


class UpsamplingNearest2d(Upsample):
    """`functional.upsample_nearest` as a layer."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factors = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`functional.upsample_bilinear` as a layer."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factors = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)
