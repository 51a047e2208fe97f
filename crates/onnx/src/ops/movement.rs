//! Cutting, joining, padding and rearranging.

use pelton_ops::padding::{self, PadMode};
use pelton_ops::{positions, repetition, resize};
use pelton_tensor::ops::Index;
use pelton_tensor::trace::Relation;

use super::moving::{FIRST, FIRST_AND_THIRD, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("CenterCropPad", 2..=2, |a| moving(FIRST, center_crop_pad(a))),
    op("Concat", 1..=ANY, |a| {
        let axis = a.required("axis", Attributes::int);
        moving(|_| true, one(move |c| join(c.tensors()?, axis)))
    }),
    op("DepthToSpace", 1..=1, |a| moving(FIRST, blocks(a, resize::depth_to_space))),
    op("Pad", 1..=4, |a| moving(FIRST_AND_THIRD, pad(a))),
    op("ReverseSequence", 2..=2, |a| moving(FIRST, reverse_sequence(a))),
    op("Slice", 1..=5, |a| moving(FIRST, slice(a))),
    op("SpaceToDepth", 1..=1, |a| moving(FIRST, blocks(a, resize::space_to_depth))),
    op("Split", 1..=2, |a| moving(FIRST, split(a))).giving(ANY),
    op("Tile", 2..=2, |_| moving(FIRST, one(tile))),
    op("Trilu", 1..=2, |a| moving(FIRST, triangle(a))),
];

/// Exporters begin a cache with an empty tensor whose other sizes are anything.
fn join(mut parts: Vec<Tensor>, axis: i64) -> Result<Tensor> {
    let is_empty = |part: &Tensor| {
        part.axis(axis).map_or(part.shape()[..] == [Size::ZERO], |axis| part.shape()[axis] == Size::ZERO)
    };
    if !parts.iter().all(is_empty) {
        parts.retain(|part| !is_empty(part));
    }
    concat(&parts, axis)
}

/// Checks the given axes and counts them from the front. By default they are the first `count` axes.
pub fn axes_or_leading(x: &Tensor, axes: Option<Vec<i64>>, count: usize) -> Result<Vec<usize>> {
    let axes = axes.unwrap_or_else(|| (0..count as i64).collect());
    ensure!(axes.len() == count, Value, "it has {} axes for {count} sizes", axes.len());
    x.axes(&axes)?;
    axes.into_iter().map(|axis| x.axis(axis)).collect()
}

pub fn slice(a: &Attributes<'_>) -> Lowering {
    let fixed = (a.opset < 10 && a.input_count() == 1)
        .then(|| ["starts", "ends"].map(|name| a.required(name, Attributes::ints)));
    let fixed_axes = a.ints("axes");
    one(move |c| {
        let x = c.tensor(0)?;
        let [starts, ends] = [0, 1].map(|side| match &fixed {
            Some(fixed) => Tensor::from_slice(&fixed[side], [fixed[side].len()]).map(Value::Tensor),
            None => c.value(1 + side).cloned(),
        });
        let (starts, ends) = (starts?, ends?);
        let count = trace::specialize(&starts.shape()?.element_count())? as usize;
        ensure!(count <= x.rank(), Value, "{count} starts are too many for shape {}", x.shape());
        let axes = axes_or_leading(&x, c.ints_or(3, &fixed_axes)?, count)?;
        let steps = c.maybe(4, Call::ints)?.unwrap_or_else(|| vec![1; count]);
        ensure!(
            steps.len() == count && ends.shape()?.element_count() == count.into(),
            Value,
            "its starts, ends and steps differ in length"
        );
        (0..count)
            .try_fold(x, |x, at| sliced(&x, axes[at], [Bound::at(&starts, at)?, Bound::at(&ends, at)?], steps[at]))
    })
}

/// The start or the end of a slice. A negative one counts from the end of the axis.
enum Bound {
    /// The bound is a size, and the trace knows whether it is negative.
    Known(Size),
    /// The bound depends on data.
    Computed(Tensor),
}

impl Bound {
    fn at(bounds: &Value, at: usize) -> Result<Self> {
        Ok(match bounds.known_sizes()? {
            Some(known) if trace::decide(&known[at], Relation::NotNegative).is_some() => Self::Known(known[at].clone()),
            _ => Self::Computed(bounds.tensor()?.flat()?.at(0, at)?.astype(DType::I64)?),
        })
    }

    /// Counts the bound from the front. The result is still negative if the bound lies before the first element.
    fn position(&self, len: &Size) -> Result<Tensor> {
        let given = match self {
            Self::Known(size) => integer(size)?,
            Self::Computed(given) => given.clone(),
        };
        given.unless(&given.lt(0)?, given.add(len.clone())?)
    }
}

fn sliced(x: &Tensor, axis: usize, [start, end]: [Bound; 2], step: i64) -> Result<Tensor> {
    let len = &x.shape()[axis];
    let along = |x: &Tensor, start, stop, step| x.index_axis(axis, Index::Range { start, stop, step });
    // Exporters write "to the end" as a huge number, which would make symbolic sizes obscure.
    let unless_far =
        |size: Size, sign: i64| size.constant().is_none_or(|at| at.saturating_mul(sign) < 1 << 60).then_some(size);
    if step >= 0 {
        let size = |bound: Bound| match bound {
            Bound::Known(size) => Ok(size),
            computed => computed.position(len)?.maximum(0)?.to_size(),
        };
        return along(x, unless_far(size(start)?, -1), unless_far(size(end)?, 1), step);
    }
    // Backwards from before the first element, ONNX starts at the first, where NumPy gives nothing. And ONNX Runtime
    // takes the largest integers for "to the end" in this direction too, which converters rely on.
    const LARGEST: [i64; 2] = [i32::MAX as i64, i64::MAX];
    if let (Bound::Known(start), Bound::Known(end)) = (&start, &end) {
        let is_negative = trace::decide(start, Relation::NotNegative) == Some(false);
        let start = unless_far(if is_negative { start.maximum(&-len) } else { start.clone() }, 1);
        let is_largest = end.constant().is_some_and(|end| LARGEST.contains(&end));
        return along(x, start, unless_far(end.clone(), -1).filter(|_| !is_largest), step);
    }
    // A size that is measured cannot be the -1 at which such a slice ends, so its elements are first taken forwards.
    let end = end.position(len)?;
    let end = end.unless(&end.eq(LARGEST[0])?.or(end.eq(LARGEST[1])?)?, -1)?;
    let after = |position: Tensor, least: i64| position.clamp(least, len - 1)?.add(1)?.to_size().map(Some);
    along(&along(x, after(end, -1)?, after(start.position(len)?, 0)?, 1)?, None, None, step)
}

fn split(a: &Attributes<'_>) -> Lowering {
    let (axis, fixed, count) = (a.int_or("axis", 0), a.ints("split"), a.output_count().max(1));
    a.require(a.count("num_outputs").is_none_or(|declared| declared == count), "num_outputs differs from the outputs");
    several(move |c| {
        let x = c.tensor(0)?;
        let given = c.maybe(1, Call::sizes)?.or_else(|| Some(fixed.as_ref()?.iter().map(|&len| len.into()).collect()));
        let (axis, given) = (x.axis(axis)?, given.filter(|lens| !lens.is_empty()));
        let lens =
            given.unwrap_or_else(|| equal_parts(&x.shape()[axis], &x.shape()[axis].ceil_div(count as i64), count));
        ensure!(lens.len() == count, Value, "it has {} sizes for {count} outputs", lens.len());
        cut(&x, axis, &lens)
    })
}

/// The lengths of `count` parts of `each` elements. The last parts are shorter if `len` runs out.
pub fn equal_parts(len: &Size, each: &Size, count: usize) -> Vec<Size> {
    let is_even = each * count as i64 == *len;
    (0..count as i64)
        .map(|at| if is_even { each.clone() } else { (len - each * at).maximum(&Size::ZERO).minimum(each) })
        .collect()
}

pub fn cut(x: &Tensor, axis: usize, lens: &[Size]) -> Result<Vec<Tensor>> {
    let (total, whole) = (lens.iter().fold(Size::ZERO, |total, len| total + len), &x.shape()[axis]);
    ensure!(total.may_equal(whole), Value, "the sizes {lens:?} do not add up to axis {axis} of shape {}", x.shape());
    let (x, mut start) = (x.reshape(x.shape().with(axis, total))?, Size::ZERO);
    let part = |len: &Size| {
        let next = &start + len;
        x.part(axis, std::mem::replace(&mut start, next), len)
    };
    lens.iter().map(part).collect()
}

fn pad(a: &Attributes<'_>) -> Lowering {
    let fixed = (a.opset < 11).then(|| (a.required("pads", Attributes::ints), a.float_or("value", 0.0)));
    use PadMode::*;
    let mode = a.choice("mode", &[("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)]);
    one(move |c| {
        let x = c.tensor(0)?;
        let pads =
            fixed.as_ref().map_or_else(|| c.sizes(1), |(pads, _)| Ok(pads.iter().map(|&pad| pad.into()).collect()))?;
        let axes = c.maybe(3, Call::ints)?;
        let count = axes.as_ref().map_or(x.rank(), Vec::len);
        ensure!(pads.len() == 2 * count, Value, "{} pads do not suit {count} axes", pads.len());
        let mut widths = vec![(Size::ZERO, Size::ZERO); x.rank()];
        for (at, axis) in axes_or_leading(&x, axes, count)?.into_iter().enumerate() {
            widths[axis] = (pads[at].clone(), pads[count + at].clone());
        }
        if mode != Constant {
            return padding::crop_then_pad(&x, &widths, mode);
        }
        let filler = c.unless_empty(2);
        let value = match (filler, filler.and_then(Value::known_number)) {
            (None, _) => fixed.as_ref().map_or(0.into(), |(_, value)| (*value).into()),
            (_, Some(number)) => number.into(),
            (Some(filler), None) => filler.tensor()?.into(),
        };
        padding::pad(&x, &widths, mode, value)
    })
}

fn center_crop_pad(a: &Attributes<'_>) -> Lowering {
    let axes = a.ints("axes");
    one(move |c| {
        let (mut x, lens) = (c.tensor(0)?, c.sizes(1)?);
        for (axis, len) in axes_or_leading(&x, axes.clone(), lens.len())?.into_iter().zip(lens) {
            let (own, two) = (x.shape()[axis].clone(), Size::from(2usize));
            let kept = own.minimum(&len);
            let before = (&len - &kept).floor_div(&two);
            let cropped = x.part(axis, (own - &kept).floor_div(&two), &kept)?;
            x = cropped.pad_axis(axis, &before, len - kept - &before, 0.into())?;
        }
        Ok(x)
    })
}

fn tile(c: &Call<'_>) -> Result<Tensor> {
    let (x, repeats) = (c.tensor(0)?, c.sizes(1)?);
    ensure!(repeats.len() == x.rank(), Value, "{} repeats do not suit shape {}", repeats.len(), x.shape());
    repetition::tile(&x, &repeats)
}

fn triangle(a: &Attributes<'_>) -> Lowering {
    let is_upper = a.flag_or("upper", true);
    one(move |c| {
        let (x, offset) = (c.tensor(0)?, c.optional(1)?.map_or_else(|| integer(0usize), |k| k.scalar())?);
        positions::triangle(&x, &offset, is_upper)
    })
}

fn blocks(a: &Attributes<'_>, rearrange: fn(&Tensor, &Size, bool) -> Result<Tensor>) -> Lowering {
    let block = a.required("blocksize", Attributes::count).max(1).into();
    let is_dcr = a.choice("mode", &[("DCR", true), ("CRD", false)]);
    one(move |c| rearrange(&c.tensor(0)?, &block, is_dcr))
}

fn reverse_sequence(a: &Attributes<'_>) -> Lowering {
    let (batch, time) = (a.int_or("batch_axis", 1), a.int_or("time_axis", 0));
    one(move |c| {
        let x = c.tensor(0)?;
        x.axes(&[batch, time])?;
        let (batch, time) = (x.axis(batch)?, x.axis(time)?);
        let lens = c.tensor(1)?.check_indices(&x.shape()[time] + 1, false)?.along_axis(batch, x.rank())?;
        let steps = arange(&x.shape()[time])?.along_axis(time, x.rank())?;
        x.take_along_axis(&steps.lt(&lens)?.choose(lens.sub(&steps)?.sub(1)?, &steps)?, time)
    })
}
