//! Convolution, on tensors of `(batch, channels, space...)`.

use pelton_ir::{BinaryOp, Composite, Convolution, Op, Result, Shape, Size, Sliding, ensure};

use super::product::factors;
use crate::dispatch::{apply_one, is_recorded};
use crate::{Tensor, autograd};

/// A convolution or its transpose, plus a bias for each channel.
fn with_bias(op: &Op, biased: Composite, operands: [&Tensor; 2], bias: Option<&Tensor>) -> Result<Tensor> {
    const ADD: &Op = &Op::Binary(BinaryOp::Add);
    let factors = factors(operands)?;
    let (input, weight, dtype) = (&factors[0], &factors[1], factors[0].dtype());
    let Some(bias) = bias else { return apply_one(op, &[input, weight]) };
    if !dtype.is_half() {
        let sums = apply_one(op, &[input, weight])?;
        let bias = bias.astype(dtype)?.along_channels_of(&sums)?;
        return sums.absorb(ADD, &[&bias]);
    }
    // The bias is added before the sums are rounded. The tape gets the two steps in half precision, so that it keeps
    // no float32 copy of the input.
    let bias = bias.astype(dtype)?;
    let mut result = apply_one(&biased.into(), &[&input.detach(), &weight.detach(), &bias.detach()])?;
    let bias = bias.along_channels_of(&result)?;
    let mut recorded = |op, operands: &[&Tensor]| -> Result<Tensor> {
        if is_recorded(operands) {
            autograd::record(op, operands, std::slice::from_mut(&mut result))?;
        }
        Ok(result.clone())
    };
    let convolved = recorded(op, &[input, weight])?;
    recorded(ADD, &[&convolved, &bias])
}

impl Tensor {
    pub fn conv(&self, weight: &Self, bias: Option<&Self>, conv: Convolution) -> Result<Self> {
        with_bias(&Op::Conv(conv.clone()), Composite::BiasedConv(conv), [self, weight], bias)
    }

    /// The int32 sums of `self - zero`, which are bytes, with an int8 weight, plus an int32 bias.
    pub fn integer_conv(&self, weight: &Self, zero: &Self, bias: &Self, conv: Convolution) -> Result<Self> {
        apply_one(&Composite::IntegerConv(conv).into(), &[self, weight, zero, bias])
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
        let biased = Composite::BiasedConvTranspose { conv: conv.clone(), space: space.clone() };
        with_bias(&Op::ConvTranspose { conv, space }, biased, [&input, weight], bias)
    }

    /// This bias, shaped to broadcast along the channels of a convolution's result.
    fn along_channels_of(&self, result: &Self) -> Result<Self> {
        let (channels, given) = (&result.shape()[1..2], self.shape());
        ensure!(given.may_equal(channels), Value, "conv: the bias {given} does not suit {} channels", channels[0]);
        self.reshape(channels.iter().chain(std::iter::repeat_n(&Size::ONE, result.rank() - 2)).collect::<Shape>())
    }
}
