//! Convolution and pooling, on tensors of `(batch, channels, space...)`.

use pelton_ir::{BinaryOp, Convolution, Op, Pooling, Result, Shape, Size, Sliding, TensorType, ensure};

use super::product::apply_to_factors;
use crate::dispatch::{apply, apply_one};
use crate::{Tensor, trace};

impl Tensor {
    pub fn conv(&self, weight: &Self, bias: Option<&Self>, conv: Convolution) -> Result<Self> {
        apply_to_factors(&Op::Conv(conv), [self, weight])?.plus_channel_bias(bias)
    }

    /// The weight is `(in, out / groups, kernel...)`. `output_padding` lengthens each spatial axis at its end.
    pub fn conv_transpose(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        conv: Convolution,
        output_padding: &[usize],
    ) -> Result<Self> {
        let (rank, shape, filters) = (conv.axes.len() + 2, self.shape(), weight.shape());
        ensure!(
            [self.rank(), weight.rank(), output_padding.len() + 2] == [rank; 3],
            Value,
            "conv_transpose: the input {shape} and the weight {filters} must both have {rank} dimensions"
        );
        let (mut input, mut space) = (self.clone(), Shape::default());
        for (axis, (sliding, &extra)) in (2..).zip(conv.axes.iter().zip(output_padding)) {
            let Sliding { stride, dilation, pad_before, pad_after } = *sliding;
            ensure!(
                stride > 0 && extra < stride.max(dilation),
                Value,
                "conv_transpose: output_padding {extra} must be less than the stride {stride} or the dilation {dilation}"
            );
            let spread = (&shape[axis] - 1) * Size::from(stride) + sliding.reach(&filters[axis]);
            let len = spread + Size::from(extra) - Size::from(pad_before) - Size::from(pad_after);
            ensure!(
                !len.surely_less(&Size::ONE),
                Value,
                "conv_transpose: the padding leaves nothing of the input {shape}"
            );
            space.push(len);
            // An output this much longer would convolve to more positions than the input has.
            input = input.pad_axis(axis, Size::ZERO, extra / stride, 0.into())?;
        }
        apply_to_factors(&Op::ConvTranspose { conv, space }, [&input, weight])?.plus_channel_bias(bias)
    }

    fn plus_channel_bias(self, bias: Option<&Self>) -> Result<Self> {
        let Some(bias) = bias else { return Ok(self) };
        let (channels, given) = (&self.shape()[1..2], bias.shape());
        ensure!(given.may_equal(channels), Value, "conv: the bias {given} does not suit {} channels", channels[0]);
        let aligned: Shape = channels.iter().chain(std::iter::repeat_n(&Size::ONE, self.rank() - 2)).collect();
        let bias = bias.astype(self.dtype())?.reshape(aligned)?;
        self.absorb(&Op::Binary(BinaryOp::Add), &[&bias])
    }

    /// The maxima, and their row-major positions in each channel.
    pub fn max_pool(&self, pooling: &Pooling, ceil_mode: bool) -> Result<[Self; 2]> {
        let results = apply(&Op::MaxPool(self.covering(pooling, ceil_mode)?), &[self])?;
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
        let (mut counted, mut uncounted) = (Shape::from([Size::ONE, Size::ONE]), covering);
        for (len, (given, axis)) in self.shape()[2..].iter().zip(pooling.axes.iter().zip(&mut uncounted.axes)) {
            let (before, after) = if count_padding { (given.pad_before, given.pad_after) } else { (0, 0) };
            counted.push(len + Size::from(before + after));
            (axis.pad_before, axis.pad_after) = (axis.pad_before - before, axis.pad_after - after);
        }
        sums.div(self.full_beside(TensorType::new(sums.dtype(), counted), 1)?.window_sums(&uncounted)?)?
            .astype(x.dtype())
    }

    fn window_sums(&self, pooling: &Pooling) -> Result<Self> {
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
