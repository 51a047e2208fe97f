//! Pooling, on tensors of `(batch, channels, space...)`.

use pelton_ir::BinaryOp::{And, FloorDiv, Max, Min, Or, Rem};
use pelton_ir::CompareOp::{Ge, Lt, Ne};
use pelton_ir::{Convolution, Op, Pooling, Reduction, Result, Shape, Size, Sliding, TensorType, ensure};

use crate::dispatch::{apply, apply_one};
use crate::{Tensor, trace};

/// Up to so many taps, a convolution is the fastest way to sum windows, and its filters are small.
const MOST_CONVOLVED_TAPS: usize = 4096;

impl Tensor {
    /// The maxima, and their row-major positions in each channel.
    pub fn max_pool(&self, pooling: &Pooling, ceil_mode: bool) -> Result<[Self; 2]> {
        let mut covering = self.covering(pooling, ceil_mode)?;
        for ((sliding, taps), len) in covering.axes.iter_mut().zip(&mut covering.kernel).zip(&self.shape()[2..]) {
            if let Some(len) = len.constant().map(|len| len as usize).filter(|&len| len < *taps) {
                drop_idle_taps(sliding, taps, len);
            }
        }
        let results = apply(&Op::MaxPool(covering), &[self])?;
        Ok(std::array::from_fn(|at| results[at].clone()))
    }

    /// Divides each window's sum by `divisor`, or else by the number of its elements, with or without the padding.
    pub fn avg_pool(
        &self,
        pooling: &Pooling,
        ceil_mode: bool,
        count_padding: bool,
        divisor: Option<i64>,
    ) -> Result<Self> {
        ensure!(divisor != Some(0), Value, "avg_pool: the divisor must not be zero");
        let (x, covering) = (self.as_float()?, self.covering(pooling, ceil_mode)?);
        let sums = x.astype(x.dtype().widened())?.window_sums(&covering)?;
        if let Some(divisor) = divisor {
            return sums.div(divisor)?.astype(x.dtype());
        }
        // A window's count is a product of one for each axis, which differs only where windows hang over an end.
        let (mut whole, mut partial) = (1.0, None::<Self>);
        for (windows, given) in Windows::along_each_axis(&covering, self.shape())?.iter().zip(&pooling.axes) {
            let (before, after) = if count_padding { (given.pad_before, given.pad_after) } else { (0, 0) };
            if (before, after) == (windows.sliding.pad_before, windows.sliding.pad_after) {
                whole *= windows.taps as f64;
                continue;
            }
            let [first, last] = windows.ends_within(-&Size::from(before), &windows.len + Size::from(after))?;
            let taps = last.sub(first)?.binary(FloorDiv, windows.sliding.dilation as i64)?.add(1)?.binary(Max, 1)?;
            let taps = windows.lined_up(&taps.astype(sums.dtype())?)?;
            partial = Some(partial.map_or(Ok(taps.clone()), |counts| counts.mul(taps))?);
        }
        partial.map_or_else(|| sums.div(whole), |counts| sums.div(counts.mul(whole)?))?.astype(x.dtype())
    }

    fn window_sums(&self, pooling: &Pooling) -> Result<Self> {
        let taps = pooling.kernel.iter().fold(1, |count: usize, &taps| count.saturating_mul(taps));
        if taps > MOST_CONVOLVED_TAPS {
            let axes = Windows::along_each_axis(pooling, self.shape())?;
            if !axes.iter().all(Windows::are_tiles) {
                return axes.iter().try_fold(self.clone(), |x, windows| windows.sums(&x));
            }
        }
        let channels = trace::specialize(&self.shape()[1])? as usize;
        let filters: Shape = [channels, channels.min(1)].into_iter().chain(pooling.kernel.iter().copied()).collect();
        let conv = Convolution { axes: pooling.axes.clone(), groups: channels.max(1) };
        let ones = Self::full(TensorType::new(self.dtype(), filters), 1)?;
        apply_one(&Op::Conv(conv), &[self, &ones])
    }

    /// In ceil mode a last window that starts before the trailing padding counts, though it runs past the end.
    fn covering(&self, pooling: &Pooling, ceil_mode: bool) -> Result<Pooling> {
        let (mut covering, shape) = (pooling.clone(), self.shape());
        ensure!(
            [pooling.axes.len() + 2, pooling.kernel.len() + 2] == [self.rank(); 2],
            Value,
            "pool: a kernel {:?} does not suit the input {shape}, which must be (batch, channels, space...)",
            pooling.kernel
        );
        for (axis, &kernel) in covering.axes.iter_mut().zip(&pooling.kernel).filter(|_| ceil_mode) {
            let past_first_tap = kernel.saturating_sub(1).saturating_mul(axis.dilation);
            let rounded_up = axis.pad_after.saturating_add(axis.stride.saturating_sub(1));
            axis.pad_after = rounded_up.min(past_first_tap).max(axis.pad_after);
        }
        Ok(covering)
    }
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
    rank: usize,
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
            Self { axis, rank: shape.len(), len: shape[axis].clone(), count: count.clone(), taps, sliding }
        };
        Ok(counts.iter().enumerate().map(along).collect())
    }

    /// Whether they neither overlap nor outgrow the input, so that a convolution does no more than read it.
    fn are_tiles(&self) -> bool {
        let is_padded = self.sliding.pad_before + self.sliding.pad_after > 0;
        self.taps <= self.sliding.stride && (!is_padded || Size::from(self.taps).surely_at_most(&self.len))
    }

    /// A vector with an element for each window, shaped to broadcast along the axis.
    fn lined_up(&self, x: &Tensor) -> Result<Tensor> {
        x.reshape(std::iter::repeat_n(Size::ONE, self.rank).collect::<Shape>().with(self.axis, self.count.clone()))
    }

    /// The positions of each window's first and last tap in `low..high`. If it has none, the last is before the first.
    fn ends_within(&self, low: Size, high: Size) -> Result<[Tensor; 2]> {
        let Sliding { stride, dilation, pad_before, .. } = self.sliding;
        let starts = Tensor::arange(self.count.clone())?.mul(stride as i64)?.sub(pad_before as i64)?;
        let ends = starts.add(self.sliding.reach(&self.taps.into()) - 1)?;
        let (first, last) = (starts.binary(Max, low)?, ends.binary(Min, high - 1)?);
        if dilation == 1 {
            return Ok([first, last]);
        }
        let gap = |from: &Tensor, to: &Tensor| to.sub(from)?.binary(Rem, dilation as i64);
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
        let (has_taps, within) = (last.compare(Ge, &first)?, first.binary(Rem, block.clone())?);
        let crosses = first.binary(FloorDiv, block.clone())?.compare(Ne, last.binary(FloorDiv, block)?)?;
        let part = |running: Tensor, at: &Tensor, is_part: Tensor| {
            let is_part = is_part.binary(And, &has_taps)?;
            let sums = running.merge_axes(axis..axis + 3)?.take(&is_part.select(at.into(), 0.into())?, axis)?;
            self.lined_up(&is_part)?.select(sums.into(), 0.into())
        };
        let head = part(to_end, &first, within.compare(Ge, step.clone())?)?;
        head.add(part(from_start, &last, within.compare(Lt, step)?.binary(Or, crosses)?)?)
    }
}
