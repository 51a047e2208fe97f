//! Resizing, one axis after the other.

use super::moving::{FIRST, moving};
use super::prelude::*;
use super::sampling::cubic;
use super::straight_through::carrying;

pub const OPERATORS: &[Operator] = &[op("Resize", 1..=4, resize), op("Upsample", 1..=2, resize)];

/// Of the pixels that antialiasing averages along an axis.
const MOST_TAPS: i64 = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    Symmetric,
    PyTorch,
    Corners,
    Asymmetric,
    ShiftedAsymmetric,
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// Before opset 11: up where the axis shrinks, and otherwise down.
    ByScale,
}

#[derive(Clone, Copy)]
struct Resize {
    mode: Mode,
    mapping: Mapping,
    rounding: Rounding,
    cubic_a: f64,
    antialiases: bool,
    excludes_outside: bool,
    filler: f64,
}

/// What becomes of one axis.
struct Stretch {
    axis: usize,
    len: Size,
    /// The new length over the old one, where it is not just their quotient.
    scale: Option<Tensor>,
    region: Option<[Tensor; 2]>,
}

fn resize(a: &Attributes<'_>) -> Lowering {
    use {Mapping::*, Rounding::*};
    let mappings = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", Symmetric),
        ("pytorch_half_pixel", PyTorch),
        ("align_corners", Corners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", ShiftedAsymmetric),
        ("tf_crop_and_resize", Crop),
    ];
    let roundings = [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Floor), ("ceil", Ceil)];
    let is_old = a.opset < 11;
    let resize = Resize {
        mode: a.choice(
            "mode",
            &[("nearest", Mode::Nearest), ("linear", Mode::Linear), ("bilinear", Mode::Linear), ("cubic", Mode::Cubic)],
        ),
        mapping: if is_old { Asymmetric } else { a.choice("coordinate_transformation_mode", &mappings) },
        rounding: if is_old { ByScale } else { a.choice("nearest_mode", &roundings) },
        cubic_a: a.float_or("cubic_coeff_a", -0.75),
        antialiases: a.flag("antialias"),
        excludes_outside: a.flag("exclude_outside"),
        filler: a.float_or("extrapolation_value", 0.0),
    };
    let policies =
        [("stretch", None), ("not_larger", Some(f64::min as fn(f64, f64) -> f64)), ("not_smaller", Some(f64::max))];
    let (policy, axes, fixed) = (a.choice("keep_aspect_ratio_policy", &policies), a.ints("axes"), a.floats("scales"));
    let stretches = move |c: &Call<'_>, x: &Tensor| -> Result<Vec<Stretch>> {
        let axes = axes.clone().unwrap_or_else(|| (0..x.rank() as i64).collect());
        x.axes(&axes)?;
        let axes = axes.into_iter().map(|axis| x.axis(axis)).collect::<Result<Vec<_>>>()?;
        let given =
            |input| c.get(input).filter(|value| value.shape().is_ok_and(|shape| shape.element_count() != Size::ZERO));
        let scales = fixed
            .as_ref()
            .map(|scales| Tensor::from_slice(scales, [scales.len()]))
            .or_else(|| given(if is_old { 1 } else { 2 }).map(Value::tensor));
        let targets = match (given(3), scales) {
            (Some(lens), _) => fit(x, &axes, lens.sizes()?, policy)?,
            (None, Some(scales)) => {
                let scales = scales?.detach().reshape([axes.len()])?;
                axes.iter()
                    .enumerate()
                    .map(|(at, &axis)| by_scale(&x.shape()[axis], scales.at(0, at)?))
                    .collect::<Result<_>>()?
            }
            (None, None) => bail!(Value, "it has neither scales nor sizes"),
        };
        let region = (resize.mapping == Crop)
            .then(|| c.tensor(1)?.detach().astype(DType::F64)?.reshape([2, axes.len()]))
            .transpose()?;
        let stretch = |(at, (&axis, (len, scale))): (usize, (&usize, Target))| {
            let region = region.as_ref().map(|region| {
                Ok::<_, pelton_ir::Error>([region.at(0, 0usize)?.at(0, at)?, region.at(0, 1usize)?.at(0, at)?])
            });
            Ok(Stretch { axis, len, scale, region: region.transpose()? })
        };
        axes.iter().zip(targets).enumerate().map(stretch).collect()
    };
    let moves_only = resize.mode == Mode::Nearest && resize.mapping != Crop;
    let lowering = one(move |c| {
        let x = c.tensor(0)?;
        let mut stretches = stretches(c, &x)?;
        // Axes that grow go after the others, so that no step gives more than the input or the result holds. Otherwise
        // the last axis goes first, while it has the fewest rows to gather in.
        stretches.reverse();
        stretches.sort_by_key(|Stretch { axis, len, .. }| (x.shape()[*axis].surely_at_most(len), *len != Size::ONE));
        if resize.mode == Mode::Nearest {
            return stretches.iter().try_fold(x, |x, stretch| resize.along(x, stretch));
        }
        let wide = if x.dtype().is_float() { x.clone() } else { x.astype(DType::F64)? };
        let y = stretches.iter().try_fold(wide, |x, stretch| resize.along(x, stretch))?;
        if x.dtype().is_float() { y } else { y.round()? }.astype(x.dtype())
    });
    if moves_only { moving(FIRST, lowering) } else { carrying(FIRST, lowering) }
}

type Target = (Size, Option<Tensor>);

fn fit(x: &Tensor, axes: &[usize], lens: Vec<Size>, policy: Option<fn(f64, f64) -> f64>) -> Result<Vec<Target>> {
    ensure!(lens.len() == axes.len(), Value, "{} sizes do not suit {} axes", lens.len(), axes.len());
    let Some(pick) = policy else { return Ok(lens.into_iter().map(|len| (len, None)).collect()) };
    let number = |size: &Size| trace::specialize(size).map(|len| len as f64);
    let pairs = axes
        .iter()
        .zip(&lens)
        .map(|(&axis, len)| Ok((number(&x.shape()[axis])?, number(len)?)))
        .collect::<Result<Vec<_>>>()?;
    let scale = pairs.iter().map(|(old, new)| new / old).reduce(pick).unwrap_or(1.0);
    let factor = Tensor::full(TensorType::scalar(DType::F64), scale)?;
    Ok(pairs.iter().map(|(old, _)| ((((scale * old) + 0.5) as i64).into(), Some(factor.clone()))).collect())
}

fn by_scale(len: &Size, scale: Tensor) -> Result<Target> {
    const FINEST: f64 = 1024.0;
    let known = (!scale.is_traced()).then(|| scale.item::<f64>()).transpose()?;
    ensure!(known.is_none_or(|scale| scale > 0.0 && scale.is_finite()), Value, "a scale must be positive");
    Ok(match known {
        Some(whole) if whole.fract() == 0.0 => (len * whole as i64, None),
        Some(simple) if (simple * FINEST).fract() == 0.0 => {
            ((len * (simple * FINEST) as i64).floor_div(&(FINEST as i64).into()), Some(scale))
        }
        // In float32, ten times 0.7 is 7, as the model's author expects.
        _ => (scale.astype(DType::F32)?.mul(len.clone())?.astype(DType::I64)?.to_size()?, Some(scale)),
    })
}

impl Resize {
    fn along(&self, x: Tensor, stretch: &Stretch) -> Result<Tensor> {
        let (axis, len, old, rank) = (stretch.axis, &stretch.len, x.shape()[stretch.axis].clone(), x.rank());
        if stretch.scale.is_none() && stretch.region.is_none() {
            let times = len.floor_div(&old);
            let repeats = self.mode == Mode::Nearest
                && self.repeats_pixels()
                && times.constant().is_some()
                && &times * &old == *len;
            if repeats || (*len == old && self.mapping != Mapping::ShiftedAsymmetric) {
                return if *len == old { Ok(x) } else { x.repeat_each(axis, times) };
            }
        }
        let number = |size: &Size| Tensor::full(TensorType::scalar(DType::F64), size.clone());
        let (over, under) = match &stretch.scale {
            Some(scale) => (scale.astype(DType::F64)?, number(&Size::ONE)?),
            None => (number(len)?, number(&old)?),
        };
        let at = self.sources(stretch, &old, &over, &under)?;
        let take = |places: &Tensor| x.take(&places.clamp(0, &old - 1)?.astype(DType::I64)?, axis);
        let y = if self.mode == Mode::Nearest {
            take(&match self.rounding {
                Rounding::HalfDown => at.sub(0.5)?.ceil()?,
                Rounding::HalfUp => at.add(0.5)?.floor()?,
                Rounding::Floor => at.floor()?,
                Rounding::Ceil => at.ceil()?,
                Rounding::ByScale => over.lt(&under)?.choose(at.ceil()?, at.floor()?)?,
            })?
        } else {
            let shrinkage = if self.antialiases { shrinkage(stretch, &old)? } else { 1.0 };
            let reach = (if self.mode == Mode::Cubic { 2.0 } else { 1.0 } / shrinkage).ceil() as i64;
            ensure!(
                reach <= MOST_TAPS / 2,
                Unsupported,
                "antialiasing over more than {MOST_TAPS} pixels is not supported"
            );
            let places = at.floor()?.add(arange(2 * reach)?.sub(reach - 1)?.unsqueeze(1)?)?;
            let distances = places.sub(&at)?.mul(shrinkage)?;
            let mut weights = if self.mode == Mode::Cubic {
                cubic(&distances, self.cubic_a)?
            } else {
                distances.abs()?.subtracted_from(1)?.maximum(0)?
            };
            if self.excludes_outside {
                weights = weights.unless(&places.lt(0)?.or(places.ge(old.clone())?)?, 0)?;
            }
            if self.excludes_outside || self.antialiases {
                let totals = weights.fold(Reduction::Sum, 0)?;
                weights = weights.div(totals.unless(&totals.eq(0)?, 1)?)?;
            }
            let term = |tap: i64| {
                take(&places.at(0, tap)?)?.mul(weights.at(0, tap)?.astype(x.dtype())?.along_axis(axis, rank)?)
            };
            (1..2 * reach).try_fold(term(0)?, |sum, tap| sum.add(term(tap)?))?
        };
        if self.mapping != Mapping::Crop {
            return Ok(y);
        }
        y.unless(&at.lt(0)?.or(at.gt(&old - 1)?)?.along_axis(axis, rank)?, y.number(self.filler)?)
    }

    /// Whether a whole scale makes each pixel a block of that many.
    fn repeats_pixels(&self) -> bool {
        use {Mapping::*, Rounding::*};
        matches!(
            (self.mapping, self.rounding),
            (Asymmetric, Floor | ByScale) | (HalfPixel | Symmetric | PyTorch, HalfDown | HalfUp)
        )
    }

    /// Where each new pixel lies among the old ones. The scale is `over / under`: dividing last keeps ties exact.
    fn sources(&self, stretch: &Stretch, old: &Size, over: &Tensor, under: &Tensor) -> Result<Tensor> {
        let (len, steps) = (&stretch.len, (&stretch.len - 1).maximum(&Size::ONE));
        let new = arange(len)?.astype(DType::F64)?;
        // A scale such as 1.3 is a little off in float32, which must not decide a tie between two nearest pixels.
        let precision = if self.mode == Mode::Nearest && stretch.scale.is_some() { DType::F32 } else { DType::F64 };
        let unscaled = |at: &Tensor| at.mul(under)?.div(over)?.astype(precision);
        let is_single = integer(len)?.eq(1)?;
        let centered = || unscaled(&new.add(0.5)?)?.sub(0.5);
        match (self.mapping, &stretch.region) {
            (_, Some([start, end])) => {
                let share = new
                    .mul(end.sub(start)?)?
                    .mul(old - 1)?
                    .div(steps)?
                    .unless(&is_single, end.sub(start)?.mul(old - 1)?.div(2)?)?;
                share.add(start.mul(old - 1)?)
            }
            (Mapping::PyTorch, _) => centered()?.unless(&is_single, 0),
            (Mapping::Symmetric, _) => {
                centered()?.add(unscaled(&integer(len)?.astype(DType::F64)?)?.subtracted_from(old.clone())?.div(2)?)
            }
            (Mapping::Corners, _) => new.mul(old - 1)?.div(steps),
            (Mapping::Asymmetric, _) => unscaled(&new),
            (Mapping::ShiftedAsymmetric, _) => unscaled(&new.add(0.5)?),
            (Mapping::HalfPixel | Mapping::Crop, _) => centered(),
        }
    }
}

/// The scale, or 1 where the axis grows.
fn shrinkage(stretch: &Stretch, old: &Size) -> Result<f64> {
    let scale = match &stretch.scale {
        Some(scale) if scale.is_traced() => bail!(Unsupported, "cannot be compiled, since its scales depend on data"),
        Some(scale) => scale.item()?,
        None => trace::specialize(&stretch.len)?.max(1) as f64 / trace::specialize(old)? as f64,
    };
    Ok(f64::min(scale, 1.0))
}
