//! Resizing, one axis after the other. [`Resize`] has all the settings of ONNX, and [`interpolate`] those of PyTorch.

use crate::pooling::adaptive_avg_pool;
use crate::prelude::*;
use crate::sampling::cubic;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(depth_to_space(x, block, is_dcr)),
    operation!(interpolate(x, sizes, factors, recomputes, mode, aligns_corners, antialiases)),
    operation!(space_to_depth(x, block, is_dcr)),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Nearest,
    Linear,
    Cubic,
}

/// Where each new pixel lies among the old ones: ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, PartialEq)]
pub enum Mapping {
    HalfPixel,
    Symmetric,
    PyTorch,
    Corners,
    Asymmetric,
    ShiftedAsymmetric,
    Crop,
}

/// Which old pixel is taken to be the nearest.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// It rounds up where the axis shrinks, and otherwise down, as ONNX did before opset 11.
    ByScale,
}

#[derive(Clone, Copy)]
pub struct Resize {
    pub mode: Mode,
    pub mapping: Mapping,
    pub rounding: Rounding,
    /// The slope of the cubic filter at distance 1.
    pub cubic_a: f64,
    /// Whether the filter widens where an axis shrinks, so that each old pixel counts.
    pub antialiases: bool,
    /// Whether the filter leaves out the pixels beyond the edge. Otherwise the edge repeats.
    pub excludes_outside: bool,
    /// The value of the pixels that a crop takes from beyond the edge.
    pub filler: f64,
}

/// What becomes of one axis.
pub struct Stretch {
    pub axis: usize,
    pub len: Size,
    /// The scale as a numerator and a denominator, in the dtype in which positions are worked out. By default these
    /// are the new length and the old one, in float64.
    pub scale: Option<[Tensor; 2]>,
    /// The number of pixels that the filter reads on each side of a position.
    pub reach: Size,
    /// The start and the end of a crop, as shares of the axis.
    pub region: Option<[Tensor; 2]>,
}

impl Mode {
    /// The reach of the filter before antialiasing widens it.
    pub fn radius(self) -> i64 {
        if self == Self::Cubic { 2 } else { 1 }
    }
}

/// `floor(len * factor)` for a factor such as 2 or 0.75, for which integers give it and keep a size symbolic.
pub fn scaled_exactly(len: &Size, factor: f64) -> Option<Size> {
    let denominator = (0..=16).map(|bits| 1i64 << bits).find(|&it| (factor * it as f64).fract() == 0.0)?;
    Some((len * (factor * denominator as f64) as i64).floor_div(&denominator.into()))
}

impl Resize {
    pub fn apply(&self, x: &Tensor, mut stretches: Vec<Stretch>) -> Result<Tensor> {
        // Axes that grow go after the others, so that no step gives more than the input or the result holds. Otherwise
        // the last axis goes first, while it has the fewest rows to gather in.
        stretches.reverse();
        stretches.sort_by_key(|Stretch { axis, len, .. }| (x.shape()[*axis].surely_at_most(len), *len != Size::ONE));
        let resized = |x: &Tensor| stretches.iter().try_fold(x.clone(), |x, stretch| self.along(x, stretch));
        match self.mode {
            Mode::Nearest => resized(x),
            _ if x.dtype().is_float() => x.rounded_once(resized),
            _ => resized(&x.as_real()?)?.round()?.astype(x.dtype()),
        }
    }

    fn along(&self, x: Tensor, stretch: &Stretch) -> Result<Tensor> {
        let (axis, len, old, rank) = (stretch.axis, &stretch.len, x.shape()[stretch.axis].clone(), x.rank());
        if stretch.scale.is_none() && stretch.region.is_none() {
            let times = len.floor_div(&old);
            let repeats = self.repeats_pixels() && times.constant().is_some() && &times * &old == *len;
            if repeats || (*len == old && self.mapping != Mapping::ShiftedAsymmetric) {
                return if *len == old { Ok(x) } else { x.repeat_each(axis, times) };
            }
        }
        let number = |size: &Size| Tensor::full(TensorType::scalar(DType::F64), size.clone());
        let [over, under] =
            if let Some(scale) = &stretch.scale { scale.clone() } else { [number(len)?, number(&old)?] };
        let at = self.sources(stretch, &old, &over, &under)?;
        let take = |places: &Tensor| x.take(&places.astype(DType::I64)?.clamp(0, &old - 1)?, axis);
        let y = if self.mode == Mode::Nearest {
            take(&match self.rounding {
                Rounding::HalfDown => at.sub(0.5)?.ceil()?,
                Rounding::HalfUp => at.add(0.5)?.floor()?,
                Rounding::Floor => at.floor()?,
                Rounding::Ceil => at.ceil()?,
                Rounding::ByScale => over.lt(&under)?.choose(at.ceil()?, at.floor()?)?,
            })?
        } else {
            // A tap is one of the old pixels that make up a new one. The places and weights are (taps, new pixels).
            let taps = &stretch.reach * 2;
            let places = at.floor()?.add(arange(&taps)?.sub(&stretch.reach - 1)?.unsqueeze(1)?)?;
            let widening = if self.antialiases { under.div(&over)?.maximum(1)? } else { at.number(1)? };
            let weights = self.weights(&places, &places.sub(&at)?.div(widening)?, &old)?.astype(x.dtype())?;
            // A few taps are gathered one by one, which lets their sum fuse. Gathered together, they need only one
            // scatter in the backward pass.
            if let Some(taps @ ..=4) = taps.constant().filter(|_| !x.requires_grad()) {
                let term = |tap: i64| take(&places.at(0, tap)?)?.mul(weights.at(0, tap)?.along_axis(axis, rank)?);
                (1..taps).try_fold(term(0)?, |sum, tap| sum.add(term(tap)?))?
            } else {
                take(&places)?.mul(weights.with_trailing_axes(rank - 1 - axis)?)?.fold(Reduction::Sum, axis)?
            }
        };
        if self.mapping != Mapping::Crop {
            return Ok(y);
        }
        y.unless(&at.lt(0)?.or(at.gt(&old - 1)?)?.along_axis(axis, rank)?, y.number(self.filler)?)
    }

    fn weights(&self, places: &Tensor, distances: &Tensor, old: &Size) -> Result<Tensor> {
        let mut weights = match self.mode {
            Mode::Cubic => cubic(distances, self.cubic_a)?,
            _ => distances.abs()?.subtracted_from(1)?.maximum(0)?,
        };
        if self.excludes_outside {
            weights = weights.unless(&places.lt(0)?.or(places.ge(old.clone())?)?, 0)?;
        } else if !self.antialiases {
            return Ok(weights);
        }
        let totals = weights.fold(Reduction::Sum, 0)?;
        weights.div(totals.unless(&totals.eq(0)?, 1)?)
    }

    /// Whether a whole scale makes each pixel a block of that many.
    fn repeats_pixels(&self) -> bool {
        use {Mapping::*, Rounding::*};
        matches!(
            (self.mode, self.mapping, self.rounding),
            (Mode::Nearest, Asymmetric | ShiftedAsymmetric, Floor | ByScale)
                | (Mode::Nearest, HalfPixel | Symmetric | PyTorch, HalfDown | HalfUp)
        )
    }

    /// Where each new pixel lies among the old ones. The scale is `over / under`: dividing last keeps ties exact.
    fn sources(&self, stretch: &Stretch, old: &Size, over: &Tensor, under: &Tensor) -> Result<Tensor> {
        let (len, steps) = (&stretch.len, (&stretch.len - 1).maximum(&Size::ONE));
        let new = arange(len)?.astype(over.dtype())?;
        // A scale such as 1.3 is a little off in float32, which must not decide a tie between two nearest pixels.
        let precision = if self.mode == Mode::Nearest && stretch.scale.is_some() { DType::F32 } else { over.dtype() };
        let unscaled = |at: &Tensor| at.mul(under)?.div(over)?.astype(precision);
        let (is_single, centered) = (|| integer(len)?.eq(1), || unscaled(&new.add(0.5)?)?.sub(0.5));
        match (self.mapping, &stretch.region) {
            (_, Some([start, end])) => {
                let span = |at: &Tensor| at.mul(end.sub(start)?)?.mul(old - 1);
                span(&new)?.div(steps)?.unless(&is_single()?, span(&new.number(0.5)?)?)?.add(start.mul(old - 1)?)
            }
            (Mapping::PyTorch, _) => centered()?.unless(&is_single()?, 0),
            (Mapping::Symmetric, _) => {
                centered()?.add(unscaled(&new.number(len.clone())?)?.subtracted_from(old.clone())?.div(2)?)
            }
            (Mapping::Corners, _) => new.mul(old - 1)?.div(steps),
            (Mapping::Asymmetric, _) => unscaled(&new),
            (Mapping::ShiftedAsymmetric, _) => unscaled(&new.add(0.5)?),
            (Mapping::HalfPixel | Mapping::Crop, _) => centered(),
        }
    }
}

/// PyTorch's resizing of `(batch, channels, space...)`, to `sizes` or else by `factors`, in one of PyTorch's modes.
///
/// If it `recomputes`, positions follow the rounded sizes instead of the factors.
pub fn interpolate(
    x: &Tensor,
    sizes: Option<&[Size]>,
    factors: &[f64],
    recomputes: bool,
    mode: &str,
    aligns_corners: bool,
    antialiases: bool,
) -> Result<Tensor> {
    let space: Shape = x.shape().iter().skip(2).collect();
    let scaled = |(len, &factor): (&Size, &f64)| match scaled_exactly(len, factor) {
        Some(len) => Ok(len),
        None => trace::specialize(len).map(|len| ((len as f64 * factor).floor() as i64).into()),
    };
    let sizes: Shape = sizes.map_or_else(|| space.iter().zip(factors).map(scaled).collect(), |it| Ok(it.into()))?;
    let are_positive = !sizes.iter().chain(space.iter()).any(|len| is_less(len, &Size::ONE));
    ensure!(are_positive, Value, "interpolate: spatial sizes must be positive, but {space} would become {sizes}");
    // With antialiasing, PyTorch takes only the step between pixels from the corners.
    let smooth = if aligns_corners && !antialiases { Mapping::Corners } else { Mapping::HalfPixel };
    let (mode, mapping) = match mode {
        "area" => return adaptive_avg_pool(x, &sizes),
        "nearest" => (Mode::Nearest, Mapping::Asymmetric),
        "nearest-exact" => (Mode::Nearest, Mapping::ShiftedAsymmetric),
        "bicubic" => (Mode::Cubic, smooth),
        _ => (Mode::Linear, smooth),
    };
    // PyTorch finds the nearest pixel in float32, whose rounding decides it at a boundary.
    let one =
        Tensor::full(TensorType::scalar(if mode == Mode::Nearest { DType::F32 } else { x.dtype().widened() }), 1)?;
    let mut stretches = Vec::new();
    for (at, (old, len)) in space.iter().zip(sizes.iter()).enumerate() {
        let (factor, times) = (factors.get(at).filter(|_| !recomputes), len.floor_div(old));
        let is_whole = factor.map_or(times.constant().is_some() && &times * old == *len, |it| it.fract() == 0.0);
        let is_kept = len == old && (is_whole || (mode == Mode::Linear && !antialiases));
        let spans = match aligns_corners {
            true => [(old - 1) * (len - 1).minimum(&Size::ONE), (len - 1).maximum(&Size::ONE)],
            false => [old.clone(), len.clone()],
        };
        let (step, widened) = match factor.filter(|_| !aligns_corners) {
            Some(factor) => (one.number(1.0 / factor)?, ((mode.radius() as f64 / factor).ceil() as i64).into()),
            None => (
                one.mul(spans[0].clone())?.div(spans[1].clone())?,
                (&spans[0] * mode.radius() - 1).floor_div(&spans[1]) + 1,
            ),
        };
        let scale = (!(is_kept || (is_whole && mode == Mode::Nearest))).then(|| [one.clone(), step]);
        let reach = if antialiases { widened } else { Size::ONE }.maximum(&mode.radius().into());
        stretches.push(Stretch { axis: 2 + at, len: len.clone(), scale, reach, region: None });
    }
    let (cubic_a, excludes_outside) = (if antialiases { -0.5 } else { -0.75 }, antialiases);
    let resize =
        Resize { mode, mapping, rounding: Rounding::Floor, cubic_a, antialiases, excludes_outside, filler: 0.0 };
    let y = resize.apply(x, stretches)?;
    if y.is(x) { x.copy() } else { y.unshared() }
}

/// Enlarges an image by moving channels into square blocks of pixels, which is a pixel shuffle. With `is_dcr`, the
/// new channel counts faster among the old ones than the position in a block does.
pub fn depth_to_space(x: &Tensor, block: &Size, is_dcr: bool) -> Result<Tensor> {
    let [_, channels, _, _] = x.sizes("the input")?;
    let mut parts = [channels.floor_div(&(block * block)), block.clone(), block.clone()];
    parts.rotate_left(is_dcr.into());
    let order = if is_dcr { [0, 3, 4, 1, 5, 2] } else { [0, 1, 4, 2, 5, 3] };
    x.split_axis(1, &parts)?.permute(&order)?.merge_axes(4..6)?.merge_axes(2..4)
}

/// Undoes [`depth_to_space`].
pub fn space_to_depth(x: &Tensor, block: &Size, is_dcr: bool) -> Result<Tensor> {
    let [batch, channels, height, width] = x.sizes("the input")?;
    let x = x.reshape([&batch, &channels, &height.floor_div(block), block, &width.floor_div(block), block])?;
    x.permute(&if is_dcr { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] })?.merge_axes(1..4)
}
