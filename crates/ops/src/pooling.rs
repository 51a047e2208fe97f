//! Pooling, on tensors of `(batch, channels, space...)`.
//!
//! A window is what the kernel covers at one position, and a tap is one element of the kernel. In ceil mode, a last
//! window counts even though it runs past the end.

use pelton_ir::{Combine, Convolution, Extreme, Op, Pooling, Sliding};

use crate::linear::Slidings;
use crate::prelude::*;
use crate::reduction::power_flat_at_zero;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(adaptive_avg_pool(x, sizes)),
    operation!(adaptive_max_pool(x, sizes)),
    operation!(avg_pool(x, kernel, slidings, ceil_mode, count_padding, divisor)),
    operation!(max_pool(x, kernel, slidings, ceil_mode)),
    operation!(max_unpool(x, places, shape)),
    operation!(power_pool(x, kernel, slidings, ceil_mode, order, divisor)),
];

/// Up to so many taps, a convolution is the fastest way to sum windows, and its filters are small.
const MOST_CONVOLVED_TAPS: usize = 4096;

/// The maxima, and their row-major positions in each channel.
pub fn max_pool(x: &Tensor, kernel: &[usize], slidings: Slidings, ceil_mode: bool) -> Result<[Tensor; 2]> {
    let mut covering = covering(x, kernel, &slidings, ceil_mode)?;
    for ((sliding, taps), len) in covering.axes.iter_mut().zip(&mut covering.kernel).zip(&x.shape()[2..]) {
        if let Some(len) = len.constant().map(|len| len as usize).filter(|&len| len < *taps) {
            drop_idle_taps(sliding, taps, len);
        }
    }
    let results = Tensor::primitive(&Op::MaxPool(covering), &[x])?;
    Ok(std::array::from_fn(|at| results[at].clone()))
}

/// Divides each window's sum by `divisor`, or else by the number of its elements, with or without the padding.
pub fn avg_pool(
    x: &Tensor,
    kernel: &[usize],
    slidings: Slidings,
    ceil_mode: bool,
    count_padding: bool,
    divisor: Option<i64>,
) -> Result<Tensor> {
    ensure!(divisor != Some(0), Value, "avg_pool: the divisor must not be zero");
    let (dtype, covering) = (x.dtype().promote(DType::F32)?, covering(x, kernel, &slidings, ceil_mode)?);
    let sums = window_sums(&x.astype(dtype)?, &covering)?;
    if let Some(divisor) = divisor {
        return sums.div(divisor)?.in_dtype_of(x);
    }
    // A window's count is a product of one for each axis, which differs only where windows hang over an end.
    let (mut whole, mut partial) = (1.0, None::<Tensor>);
    for (windows, given) in Windows::along_each_axis(&covering, x.shape())?.iter().zip(&slidings.0) {
        let (before, after) = if count_padding { (given.pad_before, given.pad_after) } else { (0, 0) };
        if (before, after) == (windows.sliding.pad_before, windows.sliding.pad_after) {
            whole *= windows.taps as f64;
            continue;
        }
        let [first, last] = windows.ends_within(-&Size::from(before), &windows.len + Size::from(after))?;
        let taps = last.sub(first)?.floor_div(windows.sliding.dilation as i64)?.add(1)?.maximum(1)?;
        let taps = taps.astype(dtype)?.along_axis(windows.axis, x.rank())?;
        partial = Some(partial.map_or(Ok(taps.clone()), |counts| counts.mul(taps))?);
    }
    partial.map_or_else(|| sums.div(whole), |counts| sums.div(counts.mul(whole)?))?.in_dtype_of(x)
}

fn window_sums(x: &Tensor, pooling: &Pooling) -> Result<Tensor> {
    let taps = pooling.kernel.iter().fold(1, |count: usize, &taps| count.saturating_mul(taps));
    if taps > MOST_CONVOLVED_TAPS {
        let axes = Windows::along_each_axis(pooling, x.shape())?;
        if !axes.iter().all(Windows::are_tiles) {
            return axes.iter().try_fold(x.clone(), |x, windows| windows.sums(&x));
        }
    }
    let channels = trace::specialize(&x.shape()[1])? as usize;
    let filters: Shape = [channels, channels.min(1)].into_iter().chain(pooling.kernel.iter().copied()).collect();
    let conv = Convolution { axes: pooling.axes.clone(), groups: channels.max(1) };
    let ones = Tensor::full(TensorType::new(x.dtype(), filters), 1)?;
    Ok(Tensor::primitive(&Op::Conv(conv), &[x, &ones])?.swap_remove(0))
}

/// The pooling with the padding that ceil mode adds. A last window must still start before the given padding.
fn covering(x: &Tensor, kernel: &[usize], slidings: &Slidings, ceil_mode: bool) -> Result<Pooling> {
    let (mut covering, shape) = (Pooling { axes: slidings.0.clone(), kernel: kernel.into() }, x.shape());
    ensure!(
        [slidings.0.len() + 2, kernel.len() + 2] == [x.rank(); 2],
        Value,
        "pool: a kernel {kernel:?} does not suit the input {shape}, which must be (batch, channels, space...)"
    );
    for (axis, &kernel) in covering.axes.iter_mut().zip(kernel).filter(|_| ceil_mode) {
        let past_first_tap = kernel.saturating_sub(1).saturating_mul(axis.dilation);
        let rounded_up = axis.pad_after.saturating_add(axis.stride.saturating_sub(1));
        axis.pad_after = rounded_up.min(past_first_tap).max(axis.pad_after);
    }
    Ok(covering)
}

/// Shortens a kernel by the taps at its ends that meet only padding in every window, and the padding with it.
/// A device that pads a copy of the input would otherwise make that as large as the kernel.
fn drop_idle_taps(sliding: &mut Sliding, taps: &mut usize, len: usize) {
    let Sliding { stride, dilation, pad_before, pad_after } = *sliding;
    let padded = len.saturating_add(pad_before).saturating_add(pad_after);
    let Some(room) = padded.checked_sub((*taps - 1).saturating_mul(dilation).saturating_add(1)) else { return };
    let idle = |padding: usize, travel: usize| padding.saturating_sub(travel).checked_div(dilation).unwrap_or(0);
    let leading = idle(pad_before, room - room.checked_rem(stride).unwrap_or(0)).min(*taps - 1);
    let trailing = idle(pad_after, room).min(*taps - 1 - leading);
    (sliding.pad_before, sliding.pad_after) = (pad_before - leading * dilation, pad_after - trailing * dilation);
    *taps -= leading + trailing;
}

/// The windows of a pooling along one axis of its input.
struct Windows {
    axis: usize,
    len: Size,
    count: Size,
    taps: usize,
    sliding: Sliding,
}

impl Windows {
    fn along_each_axis(pooling: &Pooling, shape: &Shape) -> Result<Vec<Self>> {
        let kernel: Shape = pooling.kernel.iter().copied().collect();
        let counts = Sliding::positions(&pooling.axes, &shape[2..], &kernel).map_err(|error| error.within("pool"))?;
        let along = |(at, count): (usize, &Size)| {
            let (axis, taps, sliding) = (2 + at, pooling.kernel[at], pooling.axes[at]);
            Self { axis, len: shape[axis].clone(), count: count.clone(), taps, sliding }
        };
        Ok(counts.iter().enumerate().map(along).collect())
    }

    /// Whether the windows neither overlap nor outgrow the input, so that a convolution does no more than read that.
    fn are_tiles(&self) -> bool {
        let is_padded = self.sliding.pad_before + self.sliding.pad_after > 0;
        self.taps <= self.sliding.stride && (!is_padded || Size::from(self.taps).surely_at_most(&self.len))
    }

    /// The positions of each window's first and last tap in `low..high`. If it has none, the last is before the first.
    fn ends_within(&self, low: Size, high: Size) -> Result<[Tensor; 2]> {
        let Sliding { stride, dilation, pad_before, .. } = self.sliding;
        let starts = Tensor::arange(self.count.clone())?.mul(stride as i64)?.sub(pad_before as i64)?;
        let ends = starts.add(self.sliding.reach(&self.taps.into()) - 1)?;
        let (first, last) = (starts.maximum(low)?, ends.minimum(high - 1)?);
        if dilation == 1 {
            return Ok([first, last]);
        }
        let gap = |from: &Tensor, to: &Tensor| to.sub(from)?.rem(dilation as i64);
        Ok([first.add(gap(&first, &starts)?)?, last.sub(gap(&ends, &last)?)?])
    }

    /// Sums each window, in time and memory that do not depend on its length (van Herk, Gil and Werman's method).
    ///
    /// The axis is cut into blocks as long as a window, so that each window is the end of one block and the start of
    /// the next. Both are running sums. Nothing is subtracted, so an element has no bearing on windows that lack it.
    fn sums(&self, x: &Tensor) -> Result<Tensor> {
        let Self { axis, ref len, .. } = *self;
        let step = Size::from(self.sliding.dilation).minimum(&len.maximum(&Size::ONE));
        let taps = Size::from(self.taps).minimum(&(len.floor_div(&self.sliding.dilation.into()) + 1));
        let block = &taps * &step;
        let blocks = len.floor_div(&block) + 1;
        let padded = x.pad_axis(axis, Size::ZERO, &blocks * &block - len, 0.into())?;
        let grid = padded.reshape(x.shape().spliced(axis..axis + 1, &[blocks, taps, step.clone()]))?;
        let from_start = grid.scan(Reduction::Sum, axis + 1)?;
        let to_end = grid.flip(axis + 1)?.scan(Reduction::Sum, axis + 1)?.flip(axis + 1)?;

        let [first, last] = self.ends_within(Size::ZERO, len.clone())?;
        let (has_taps, within) = (last.ge(&first)?, first.rem(block.clone())?);
        let crosses = first.floor_div(block.clone())?.ne(last.floor_div(block)?)?;
        let part = |running: Tensor, at: &Tensor, is_part: Tensor| {
            let is_part = is_part.and(&has_taps)?;
            let sums = running.merge_axes(axis..axis + 3)?.take(&is_part.choose(at, 0)?, axis)?;
            is_part.along_axis(axis, x.rank())?.choose(sums, 0)
        };
        let head = part(to_end, &first, within.ge(step.clone())?)?;
        head.add(part(from_start, &last, within.lt(step)?.or(crosses)?)?)
    }
}

/// The positions in each of `count` windows over an axis, which stop at the window's end, and which of them lie in it.
fn adaptive_windows(len: &Size, count: &Size) -> Result<[Tensor; 2]> {
    let (window, parts) = (arange(count)?.unsqueeze(1)?, count.maximum(&Size::ONE));
    let shortest = len.floor_div(&parts);
    let longest = &shortest + if &shortest * &parts == *len { 0 } else { 2 };
    let positions = window.mul(len.clone())?.floor_div(parts.clone())?.add(arange(longest)?)?;
    let last = window.add(1)?.mul(len.clone())?.sub(1)?.floor_div(parts)?;
    Ok([positions.minimum(&last)?, positions.le(last)?])
}

/// Checks the sizes, and gives the spatial axes from the last, but with those that grow at the end. So no step gives
/// much more than the input or the result holds.
fn adaptive_order(kind: &str, x: &Tensor, sizes: &[Size]) -> Result<Vec<usize>> {
    let (shape, count, wanted) = (x.shape(), sizes.len(), Shape::from(sizes));
    let fits = x.rank() == count + 2
        && (0..count).all(|at| !is_less(&shape[2 + at], &Size::ONE) && !is_less(&sizes[at], &Size::ZERO));
    ensure!(fits, Value, "adaptive_{kind}_pool{count}d: an input of shape {shape} cannot be pooled to {wanted}");
    let mut order: Vec<_> = (2..x.rank()).rev().collect();
    order.sort_by_key(|&axis| shape[axis].surely_less(&sizes[axis - 2]));
    Ok(order)
}

/// Averages windows that are chosen to give the spatial `sizes`.
pub fn adaptive_avg_pool(x: &Tensor, sizes: &[Size]) -> Result<Tensor> {
    let order = adaptive_order("avg", x, sizes)?;
    if sizes.iter().all(|len| *len == Size::ONE) {
        return x.mean(order.into_iter().collect(), true);
    }
    let tile = |(old, new): (&Size, &Size)| {
        let (old, new) = (old.constant()?, new.constant()?);
        (old.checked_rem(new)? == 0).then(|| (old / new) as usize)
    };
    if let Some(kernel) = x.shape()[2..].iter().zip(sizes).map(tile).collect::<Option<Vec<_>>>() {
        let axes = kernel.iter().map(|&stride| Sliding { stride, dilation: 1, pad_before: 0, pad_after: 0 });
        return avg_pool(x, &kernel, Slidings(axes.collect()), false, true, None);
    }
    let along = |y: Tensor, axis: usize| {
        let [positions, is_inside] = adaptive_windows(&y.shape()[axis], &sizes[axis - 2])?;
        let is_inside = is_inside.with_trailing_axes(y.rank() - 1 - axis)?;
        let sums = is_inside.choose(y.take(&positions, axis)?, 0)?.fold(Reduction::Sum, axis + 1)?;
        sums.div(is_inside.fold(Reduction::Sum, 1)?)
    };
    x.rounded_once(|x| order.into_iter().try_fold(x.clone(), along))
}

/// The maxima of windows that are chosen to give the spatial `sizes`, and their row-major positions in each channel.
pub fn adaptive_max_pool(x: &Tensor, sizes: &[Size]) -> Result<[Tensor; 2]> {
    let (order, space) = (adaptive_order("max", x, sizes)?, &x.shape()[2.min(x.rank())..]);
    let places = arange(Shape::product(space))?.reshape(space)?.broadcast_to(x.shape().clone())?;
    order.iter().try_fold([x.clone(), places], |[y, places], &axis| {
        let [positions, _] = adaptive_windows(&y.shape()[axis], &sizes[axis - 2])?;
        let (y, places, within) = (y.take(&positions, axis)?, places.take(&positions, axis)?, axis + 1);
        // A tie goes to the first element in row-major order, which comes by itself if the axes go from the last.
        let best = if order.iter().rev().is_sorted() {
            y.arg_reduce(Extreme::Max, within, true)?
        } else {
            let is_best = y.eq(y.detach().reduce(Reduction::Max, Axes::one(within), true)?)?.or(y.ne(&y)?)?;
            is_best.choose(&places, Shape::product(space))?.arg_reduce(Extreme::Min, within, true)?
        };
        let pick = |windows: Tensor| windows.take_along_axis(&best, within)?.at(within, Size::ZERO);
        Ok([pick(y)?, pick(places)?])
    })
}

/// The maximum of each channel.
pub fn global_max_pool(x: &Tensor) -> Result<Tensor> {
    let space = (2..x.rank()).collect();
    if !x.requires_grad() || x.rank() < 3 {
        return x.reduce(Reduction::Max, space, true);
    }
    // In a pooling the first maximum gets the whole gradient, as in PyTorch, whereas a reduction shares it out.
    let pixels = x.merge_axes(2..x.rank())?;
    pixels.take_along_axis(&pixels.arg_reduce(Extreme::Max, 2, true)?, 2)?.reshape(x.shape().reduced(space, true))
}

/// The norm of each window, of the given order.
pub fn lp_pool(x: &Tensor, kernel: &[usize], slidings: Slidings, ceil_mode: bool, order: f64) -> Result<Tensor> {
    power_pool(&x.abs()?, kernel, slidings, ceil_mode, order, Some(1))
}

/// The root of what [`avg_pool`] gives for the elements' powers.
pub fn power_pool(
    x: &Tensor,
    kernel: &[usize],
    slidings: Slidings,
    ceil_mode: bool,
    order: f64,
    divisor: Option<i64>,
) -> Result<Tensor> {
    power_flat_at_zero(&avg_pool(&x.pow(order)?, kernel, slidings, ceil_mode, true, divisor)?, 1.0 / order)
}

/// Undoes a max pooling: it puts each element at its row-major place among zeros of the given shape.
pub fn max_unpool(x: &Tensor, places: &Tensor, shape: &[Size]) -> Result<Tensor> {
    let places = places.reshape([x.shape().element_count()])?.check_indices(Shape::product(shape), false)?;
    let zeros = zeros(x.dtype(), [Shape::product(shape)])?;
    zeros.put_along_axis(&places, x.flat()?.into(), 0, Combine::Replace)?.reshape(shape)
}
