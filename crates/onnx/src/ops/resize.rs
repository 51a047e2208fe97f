//! The operators that resize: their attributes, and the new length and the scale of each axis.

use pelton_ops::resize::{Mapping, Mode, Resize, Rounding, Stretch, scaled_exactly};

use super::movement::axes_or_leading;
use super::moving::{FIRST, moving};
use super::prelude::*;
use super::qdq::selecting;
use super::straight_through::carrying;

pub const OPERATORS: &[Operator] = &[op("Resize", 1..=4, resize), op("Upsample", 1..=2, resize)];

/// Antialiasing averages at most so many pixels along an axis.
const MOST_TAPS: i64 = 1 << 16;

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
        let axes = axes_or_leading(x, axes.clone(), axes.as_ref().map_or(x.rank(), Vec::len))?;
        let fixed = fixed.as_ref().map(|scales| Tensor::from_slice(scales, [scales.len()]));
        let scales = fixed.or_else(|| c.unless_empty(if is_old { 1 } else { 2 }).map(Value::tensor));
        let targets = match (c.unless_empty(3), scales) {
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
            let end = |region: &Tensor, side: usize| region.at(0, side)?.at(0, at);
            let region = region.as_ref().map(|region| -> Result<_> { Ok([end(region, 0)?, end(region, 1)?]) });
            let is_kept = scale.is_none() && len == x.shape()[axis];
            let widens = resize.antialiases && resize.mode != Mode::Nearest && !is_kept;
            let reach =
                if widens { reach(resize.mode, &x.shape()[axis], &len, scale.as_ref())? } else { resize.mode.radius() };
            let scale =
                scale.map(|scale| scale.astype(DType::F64).and_then(|over| Ok([over.clone(), over.number(1)?])));
            Ok(Stretch { axis, len, scale: scale.transpose()?, reach: reach.into(), region: region.transpose()? })
        };
        axes.iter().zip(targets).enumerate().map(stretch).collect()
    };
    let moves_only = resize.mode == Mode::Nearest && resize.mapping != Crop;
    let lowering = one(move |c| c.tensor(0).and_then(|x| resize.apply(&x, stretches(c, &x)?)));
    if moves_only { selecting(false, moving(FIRST, lowering)) } else { carrying(FIRST, lowering) }
}

/// The new length of an axis, and its scale where that is not just the quotient of the lengths.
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
    let known = (!scale.is_traced()).then(|| scale.item::<f64>()).transpose()?;
    ensure!(known.is_none_or(|scale| scale > 0.0 && scale.is_finite()), Value, "a scale must be positive");
    // A float32 scale with a long fraction is most likely a rounded decimal, which must not be taken as exact.
    Ok(match known.filter(|known| (known * 1024.0).fract() == 0.0).and_then(|known| scaled_exactly(len, known)) {
        Some(len) => (len, known.is_some_and(|known| known.fract() != 0.0).then_some(scale)),
        // In float32, ten times 0.7 is 7, as the model's author expects.
        None => (scale.astype(DType::F32)?.mul(len.clone())?.astype(DType::I64)?.to_size()?, Some(scale)),
    })
}

/// The number of pixels that an antialiasing filter reads on each side of a position.
fn reach(mode: Mode, old: &Size, new: &Size, scale: Option<&Tensor>) -> Result<i64> {
    let scale = match scale {
        Some(scale) if scale.is_traced() => bail!(Unsupported, "cannot be compiled, since its scales depend on data"),
        Some(scale) => scale.item()?,
        None => trace::specialize(new)?.max(1) as f64 / trace::specialize(old)? as f64,
    };
    let reach = (mode.radius() as f64 / f64::min(scale, 1.0)).ceil() as i64;
    ensure!(reach <= MOST_TAPS / 2, Unsupported, "antialiasing over more than {MOST_TAPS} pixels is not supported");
    Ok(reach)
}
