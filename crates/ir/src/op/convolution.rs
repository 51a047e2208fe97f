//! Convolutions and pooling, which slide a kernel over space: their geometry, shape rules and cost.

use smallvec::SmallVec;

use super::Op;
use super::attribute::{Attribute, Attributes, Field};
use super::checks::{has_dtype, per_element, same_float};
use super::sketch::Expr;
use crate::{DType, Outputs, Result, Shape, Size, TensorType, ensure};

/// In a convolution and in both of its adjoints, each element of the output `y` meets one whole filter.
#[inline]
pub(super) fn cost(y: &TensorType, weight: &TensorType) -> usize {
    per_element(y, &weight.shape[1..])
}

/// The type of a convolution's result, if the bias suits it.
pub(super) fn biased(y: TensorType, bias: &TensorType) -> Result<TensorType> {
    has_dtype("the bias", bias, y.dtype)?;
    ensure!(
        bias.shape.may_equal(&y.shape[1..2]),
        Value,
        "the bias {} does not suit {} channels",
        bias.shape,
        y.shape[1]
    );
    Ok(y)
}

pub(super) fn add_bias<'a>(y: Expr<'a>, bias: Expr<'a>) -> Expr<'a> {
    let ones = std::iter::repeat_n(&Size::ONE, y.ty().rank() - 2);
    y + bias.reshape(bias.shape().iter().chain(ones).collect::<Shape>())
}

/// How a kernel moves along one spatial axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sliding {
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

impl Sliding {
    /// This limit keeps all index arithmetic in kernels far from overflow.
    const LARGEST: usize = i32::MAX as usize;

    /// The distance from a kernel's first tap to just past its last.
    pub fn reach(&self, kernel: &Size) -> Size {
        (kernel - 1) * Size::from(self.dilation) + 1
    }

    /// The spatial shape of the result.
    pub fn positions(axes: &[Self], space: &[Size], kernel: &[Size]) -> Result<Shape> {
        ensure!(
            (1..=3).contains(&axes.len()) && space.len() == axes.len() && kernel.len() == axes.len(),
            Value,
            "needs 1 to 3 spatial axes, as many in the input {} as in the kernel {} and the strides ({})",
            Shape::from(space),
            Shape::from(kernel),
            axes.len()
        );
        let along = |(axis, (len, taps)): (&Self, (&Size, &Size))| {
            let Self { stride, dilation, pad_before, pad_after } = *axis;
            ensure!(
                stride.min(dilation) > 0 && stride.max(dilation).max(pad_before).max(pad_after) <= Self::LARGEST,
                Value,
                "stride {stride} and dilation {dilation} must be positive, and like the padding under 2^31"
            );
            let (padded, reach) = (len + Size::from(pad_before + pad_after), axis.reach(taps));
            ensure!(
                !taps.surely_less(&Size::ONE) && !padded.surely_less(&reach),
                Value,
                "the kernel {} spans {reach}, which does not fit the input {} padded to {padded}",
                Shape::from(kernel),
                Shape::from(space)
            );
            Ok((padded - reach).floor_div(&stride.into()) + 1)
        };
        axes.iter().zip(space.iter().zip(kernel)).map(along).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Convolution {
    pub axes: SmallVec<[Sliding; 2]>,
    pub groups: usize,
}

impl Convolution {
    pub(super) fn forward(&self, x: &TensorType, weight: &TensorType) -> Result<TensorType> {
        Ok(TensorType::new(same_float(&[x, weight])?, self.output(&x.shape, &weight.shape)?))
    }

    pub(super) fn of_integers(
        &self,
        x: &TensorType,
        weight: &TensorType,
        zero: &TensorType,
        bias: &TensorType,
    ) -> Result<TensorType> {
        ensure!(matches!(x.dtype, DType::U8 | DType::I8), DType, "needs uint8 or int8, not {}", x.dtype);
        has_dtype("the weight", weight, DType::I8)?;
        has_dtype("the zero point", zero, x.dtype)?;
        ensure!(zero.rank() == 0, Value, "the zero point must be a scalar, not of shape {}", zero.shape);
        biased(TensorType::new(DType::I32, self.output(&x.shape, &weight.shape)?), bias)
    }

    /// Float64 holds every sum of products of bytes. The rounding is for a provider whose method is not exact.
    pub(super) fn exact_sums<'a>(&self, x: Expr<'a>, weight: Expr<'a>, zero: Expr<'a>, bias: Expr<'a>) -> Expr<'a> {
        let [x, weight, zero] = [x, weight, zero].map(|bytes| bytes.cast(DType::F64));
        let sums = x.beside(Op::Conv(self.clone()), &[x - zero, weight]).unary(super::UnaryOp::Round);
        add_bias(sums.cast(DType::I64).cast(DType::I32), bias)
    }

    pub(super) fn transposed(&self, y: &TensorType, weight: &TensorType, space: &Shape) -> Result<TensorType> {
        let leading = [y.shape[0].clone(), &weight.shape[1] * Size::from(self.groups)];
        let x: Shape = leading.iter().chain(space.iter()).collect();
        self.check_gives(&x, &weight.shape, &y.shape)?;
        Ok(TensorType::new(same_float(&[y, weight])?, x))
    }

    pub(super) fn weight_grad(&self, x: &TensorType, y: &TensorType, kernel: &Shape) -> Result<TensorType> {
        let leading = [y.shape[1].clone(), x.shape[1].floor_div(&self.groups.into())];
        let weight: Shape = leading.iter().chain(kernel.iter()).collect();
        self.check_gives(&x.shape, &weight, &y.shape)?;
        Ok(TensorType::new(same_float(&[x, y])?, weight))
    }

    fn check_gives(&self, x: &Shape, weight: &Shape, y: &Shape) -> Result<()> {
        let expected = self.output(x, weight)?;
        ensure!(expected.may_equal(y), Value, "the weight {weight} needs an input of shape {expected}, not {y}");
        Ok(())
    }

    fn output(&self, x: &Shape, weight: &Shape) -> Result<Shape> {
        let (rank, groups) = (self.axes.len() + 2, Size::from(self.groups));
        ensure!(
            x.len() == rank && weight.len() == rank,
            Value,
            "the input {x} and the weight {weight} must both have {rank} dimensions"
        );
        ensure!(
            (1..=Sliding::LARGEST).contains(&self.groups)
                && (weight[0].floor_div(&groups) * &groups).may_equal(&weight[0]),
            Value,
            "the weight {weight} has {} filters, which do not divide into {groups} groups",
            weight[0]
        );
        let channels = &weight[1] * &groups;
        ensure!(
            channels.is_valid() && channels.may_equal(&x[1]),
            Value,
            "the weight {weight} in {groups} group(s) needs {channels} channels, but the input {x} has {}",
            x[1]
        );
        let space = Sliding::positions(&self.axes, &x[2..], &weight[2..])?;
        Ok([&x[0], &weight[0]].into_iter().chain(space.iter()).collect())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pooling {
    pub axes: SmallVec<[Sliding; 2]>,
    pub kernel: SmallVec<[usize; 2]>,
}

impl Pooling {
    pub(super) fn maxima(&self, input: &TensorType) -> Result<Outputs<TensorType>> {
        let x = &input.shape;
        ensure!(x.len() > 2, Value, "the input {x} needs a batch axis, a channel axis and spatial axes");
        let kernel = TensorType::new(DType::I64, self.kernel.iter().copied().collect::<Shape>());
        kernel.check().map_err(|error| error.within("the kernel"))?;
        let space = Sliding::positions(&self.axes, &x[2..], &kernel.shape)?;
        let shape: Shape = x[..2].iter().chain(space.iter()).collect();
        Ok([input.dtype, DType::I64].into_iter().map(|dtype| TensorType::new(dtype, shape.clone())).collect())
    }
}

impl Field for Convolution {
    fn describe(&self, _: &'static str, out: &mut Attributes) {
        describe_axes(&self.axes, out);
        self.groups.describe("groups", out);
    }
}

impl Field for Pooling {
    fn describe(&self, _: &'static str, out: &mut Attributes) {
        describe_axes(&self.axes, out);
        out.push(("kernel", Attribute::integers(self.kernel.iter().copied())));
    }
}

fn describe_axes(axes: &[Sliding], out: &mut Attributes) {
    let mut push = |name, part: fn(&Sliding) -> usize| out.push((name, Attribute::integers(axes.iter().map(part))));
    push("strides", |axis| axis.stride);
    push("dilations", |axis| axis.dilation);
    push("pads_before", |axis| axis.pad_before);
    push("pads_after", |axis| axis.pad_after);
}
