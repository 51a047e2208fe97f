//! Quantizing, and products of quantized integers.
//!
//! Gradients pass straight through a rounding, and are zero where it clips.

use pelton_ir::{Convolution, Sliding};
use pelton_tensor::mode::{self, Mode};

use super::dequantize::dequantize_linear;
use super::prelude::*;
use super::sliding::{Geometry, under_taps};
use crate::value::{Narrow, Rounding};

pub const OPERATORS: &[Operator] = &[
    op("ConvInteger", 2..=4, |a| {
        let conv = IntegerConv::read(a);
        one(move |c| conv.sums(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 1, 3)?))
    }),
    op("DequantizeLinear", 2..=3, dequantize_linear),
    op("DynamicQuantizeLinear", 1..=1, |_| values(|c| quantize_dynamically(&c.tensor(0)?).map(Vec::from))).giving(3),
    op("MatMulInteger", 2..=4, |_| one(|c| product(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 1, 3)?))),
    op("QLinearConv", 8..=9, linear_conv),
    op("QLinearMatMul", 8..=8, |_| one(linear_product)),
    op("QuantizeLinear", 2..=3, quantize_linear),
];

/// How scales and zero points apply to a tensor: to all of it, along an axis, or to blocks along an axis.
#[derive(Clone, Copy)]
pub struct Granularity {
    pub axis: i64,
    pub block: i64,
}

impl Granularity {
    pub fn read(a: &Attributes<'_>) -> Self {
        Self { axis: a.int_or("axis", 1), block: a.int_or("block_size", 0) }
    }

    /// Checks that a parameter has as many elements as [`Self::spread`] needs for a tensor of this shape.
    pub fn check(self, role: &str, parameter: &Tensor, shape: &Shape) -> Result<()> {
        let count = parameter.shape().element_count();
        if count == Size::ONE {
            return Ok(());
        }
        let axis = axis_among(self.axis, shape.len())?;
        let wanted = if self.block <= 0 {
            shape[axis..=axis].into()
        } else {
            shape.with(axis, shape[axis].ceil_div(self.block))
        };
        let given = parameter.shape();
        ensure!(
            count.may_equal(&wanted.element_count()),
            Value,
            "for shape {shape}, the {role} must have shape {wanted}, not {given}"
        );
        Ok(())
    }

    pub fn spread(self, parameter: &Tensor, x: &Tensor) -> Result<Tensor> {
        if parameter.shape().element_count() == Size::ONE {
            return parameter.scalar();
        }
        let axis = x.axis(self.axis)?;
        let len = &x.shape()[axis];
        if self.block <= 0 {
            return parameter.reshape([len])?.along_axis(axis, x.rank());
        }
        parameter
            .reshape(x.shape().with(axis, len.ceil_div(self.block)))?
            .take(&arange(len)?.floor_div(self.block)?, axis)
    }
}

/// Rounds numbers that are already scaled, shifts them and saturates. `store` turns those floats into the result.
pub fn to_levels(
    scaled: &Tensor,
    zero: Option<&Tensor>,
    range: [i64; 2],
    store: impl FnOnce(&Tensor) -> Result<Value>,
) -> Result<Value> {
    // Float32 does not hold every int32.
    let rounded = if range[1] > 1 << 24 { scaled.astype(DType::F64)? } else { scaled.widened()? }.detach().round()?;
    let shifted = zero.map_or(Ok(rounded.clone()), |zero| rounded.add(zero.detach().astype(rounded.dtype())?))?;
    let levels = shifted.clamp(range[0], range[1])?;
    let stored = store(&levels)?;
    if scaled.requires_grad() { stored.with_gradient_of(&scaled.unless(&levels.ne(shifted)?, 0)?) } else { Ok(stored) }
}

pub fn quantize(scaled: &Tensor, zero: Option<&Tensor>, dtype: DType) -> Result<Value> {
    ensure!(dtype.is_integer() && dtype.bytes() <= 4, DType, "cannot quantize to {dtype}");
    let range = dtype.integer_range();
    to_levels(scaled, zero, [*range.start() as i64, *range.end() as i64], |levels| Ok(levels.astype(dtype)?.into()))
}

fn quantize_to_codes(scaled: &Tensor, zero: Option<&Tensor>, narrow: Narrow, rounding: Rounding) -> Result<Value> {
    let encode = |numbers: &Tensor, rounding| Ok(Value::Codes(narrow.encode(numbers, rounding)?, narrow));
    if let Some(range) = narrow.integer_range() {
        return to_levels(scaled, zero, [*range.start(), *range.end()], |levels| encode(levels, rounding));
    }
    let numbers = zero.map_or(Ok(scaled.clone()), |zero| scaled.add(zero))?;
    let codes = encode(&numbers, rounding)?;
    if !numbers.requires_grad() {
        return Ok(codes);
    }
    let largest = encode(&numbers.number(f64::INFINITY)?, Rounding { saturates: true, ..rounding })?.numbers()?;
    codes.with_gradient_of(&numbers.unless(&numbers.abs()?.gt(largest)?, 0)?)
}

pub fn quantize_linear(a: &Attributes<'_>) -> Lowering {
    let (granularity, wanted, precision) = (Granularity::read(a), a.element("output_dtype"), a.dtype("precision"));
    let rounding = Rounding { saturates: a.flag_or("saturate", true), threshold: Rounding::UP };
    one(move |c| {
        let (x, scale) = (c.value(0)?, c.value(1)?.numbers()?);
        let x = if x.is_rounded() { x.levels()? } else { x.tensor()? };
        let dtype = precision.or(scale.dtype().is_float().then_some(scale.dtype())).unwrap_or(DType::F32);
        let scale = granularity.spread(&scale, &x)?;
        let mut scaled = x.astype(dtype)?.div(scale.astype(dtype)?)?;
        if dtype.is_half() && scaled.requires_grad() {
            // The gradient of a quotient by a small scale is as small, and would vanish in half precision.
            let wide = x.widened()?.div(scale.widened()?)?;
            scaled = Value::from(scaled.widened()?).with_gradient_of(&wide)?.tensor()?;
        }
        let zero = c.get(2).map(|zero| granularity.spread(&zero.numbers()?, &x)).transpose()?;
        match c.get(2).map(Value::element).transpose()?.or(wanted).unwrap_or(Element::Plain(DType::U8)) {
            Element::Narrow(narrow) => quantize_to_codes(&scaled, zero.as_ref(), narrow, rounding),
            element => quantize(&scaled, zero.as_ref(), element.dtype()?),
        }
    })
}

/// As uint8, with its scale and its zero point.
pub fn quantize_dynamically(x: &Tensor) -> Result<[Value; 3]> {
    let extreme = |reduction| match x.shape().contains(&Size::ZERO) {
        true => x.number(0),
        false => x.detach().reduce(reduction, Axes::all(x.rank()), false),
    };
    let (low, high) = (extreme(Reduction::Min)?.minimum(0)?, extreme(Reduction::Max)?.maximum(0)?);
    let scale = high.sub(&low)?.div(255)?.unless(&high.eq(&low)?, 1)?;
    let zero = quantize(&low.neg()?.div(&scale)?, None, DType::U8)?;
    // The range is that of the numbers themselves, so a step past its end comes from rounding, and is no clipping.
    let scaled = x.div(&scale)?;
    let integers = quantize(&scaled.detach(), Some(&zero.tensor()?), DType::U8)?;
    Ok([integers.with_gradient_of(&scaled)?, scale.into(), zero])
}

/// Integers of 8 bits.
pub struct Quantized {
    integers: Tensor,
    /// None if it is known to be zero.
    zero: Option<Tensor>,
    /// The integers as floats, if they carry a gradient.
    levels: Option<Tensor>,
}

impl Quantized {
    pub fn new(value: &Value, zero: Option<Tensor>) -> Result<Self> {
        let is_zero =
            |zero: &Tensor| zero.is_ready() && zero.to_vec::<i32>().is_ok_and(|all| all.iter().all(|&zero| zero == 0));
        let zero = zero.filter(|zero| !is_zero(zero)).map(|zero| zero.astype(DType::I32)).transpose()?;
        Ok(Self { integers: value.tensor()?, zero, levels: value.is_rounded().then(|| value.levels()).transpose()? })
    }

    pub fn read(c: &Call<'_>, integers: usize, zero: usize) -> Result<Self> {
        Self::new(c.value(integers)?, c.optional(zero)?)
    }

    pub fn transposed(self) -> Result<Self> {
        let levels = self.levels.map(|levels| levels.transposed()).transpose()?;
        Ok(Self { integers: self.integers.transposed()?, levels, ..self })
    }

    /// As floats less the zero point, which `line_up` shapes to broadcast.
    fn centered(&self, dtype: DType, line_up: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let numbers = self.levels.as_ref().unwrap_or(&self.integers).astype(dtype)?;
        self.zero.as_ref().map_or(Ok(numbers.clone()), |zero| numbers.sub(line_up(zero)?.astype(dtype)?))
    }
}

/// The exact sums of a product, with the gradient of `in_floats`, which is the same product of float32 factors.
fn with_gradient(sums: Tensor, factors: [&Quantized; 2], in_floats: impl FnOnce() -> Result<Tensor>) -> Result<Value> {
    if factors.iter().all(|factor| factor.levels.is_none()) {
        return Ok(sums.into());
    }
    // The gradients of integer sums are too small for float16.
    let _mode = Mode { grad: mode::is_grad_enabled(), autocast: None }.enter();
    Value::from(sums).with_gradient_of(&in_floats()?)
}

/// Int32 sums as float32, after an int32 bias, which `line_up` shapes to broadcast, has been added exactly.
pub fn biased_sums(sums: &Value, bias: Option<&Value>, line_up: impl Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let Some(bias) = bias else { return sums.levels() };
    let exact = sums.tensor()?.add(line_up(bias.tensor()?)?)?.astype(DType::F32)?;
    if !sums.is_rounded() && !bias.is_rounded() {
        return Ok(exact);
    }
    Value::from(exact).with_gradient_of(&sums.levels()?.add(line_up(bias.levels()?)?)?)?.tensor()
}

/// A left factor's parameter, which as a vector has an element for each row.
fn by_row(parameter: &Tensor) -> Result<Tensor> {
    if parameter.rank() == 1 { parameter.unsqueeze(1) } else { Ok(parameter.clone()) }
}

/// `(a - its zero) @ (b - its zero)` as int32.
pub fn product(a: &Quantized, b: &Quantized) -> Result<Value> {
    with_gradient(exact_product(a, b)?, [a, b], || {
        a.centered(DType::F32, by_row)?.matmul(&b.centered(DType::F32, |zero| Ok(zero.clone()))?)
    })
}

/// The zero points come in through the sums of rows and of columns.
fn exact_product(a: &Quantized, b: &Quantized) -> Result<Tensor> {
    let (left, right) =
        (a.integers.with_rank(2)?, if b.integers.rank() == 1 { b.integers.unsqueeze(1)? } else { b.integers.clone() });
    let (mut sums, depth) = (left.integer_matmul(&right)?, &left.shape()[left.rank() - 1]);
    if let Some(zero) = &a.zero {
        let columns = Tensor::full(TensorType::new(DType::U8, [&Size::ONE, depth]), 1)?.integer_matmul(&right)?;
        let columns = b.zero.as_ref().map_or(Ok(columns.clone()), |zero| columns.sub(zero.mul(depth.clone())?))?;
        sums = sums.sub(by_row(zero)?.mul(columns)?)?;
    }
    if let Some(zero) = &b.zero {
        let rows = left.astype(DType::I32)?.reduce(Reduction::Sum, Axes::one(left.rank() - 1), true)?;
        sums = sums.sub(rows.astype(DType::I32)?.mul(zero)?)?;
    }
    without_vector_axes(&sums, [a, b])
}

/// For what broadcasts to a product of matrices: drops the axis that the product lacks if a factor is a vector.
pub fn without_vector_axes(x: &Tensor, factors: [&Quantized; 2]) -> Result<Tensor> {
    let Some(rows) = x.rank().checked_sub(2) else { return Ok(x.clone()) };
    let vectors = (rows..).zip(factors).filter(|(_, factor)| factor.integers.rank() == 1);
    x.reshape(x.shape().reduced(vectors.map(|(axis, _)| axis).collect(), false))
}

/// Both scales broadcast to the result, since ONNX Runtime's optimizer may put either one first.
pub fn real_product([a, b]: [&Quantized; 2], [a_scale, b_scale]: [Tensor; 2]) -> Result<Tensor> {
    let sums = product(a, b)?.levels()?;
    sums.mul(without_vector_axes(&a_scale.mul(b_scale)?, [a, b])?)?.reshape(sums.shape().clone())
}

fn linear_product(c: &Call<'_>) -> Result<Value> {
    let (a, b, zero) = (&Quantized::read(c, 0, 2)?, &Quantized::read(c, 3, 5)?, c.tensor(7)?);
    let scale = |input| {
        c.tensor(input).and_then(|x| if x.shape().element_count() == Size::ONE { x.scalar() } else { Ok(x) })?.widened()
    };
    let factor = by_row(&scale(1)?)?.mul(scale(4)?)?.div(by_row(&scale(6)?)?)?;
    let zero = if zero.shape().element_count() == Size::ONE { zero.scalar()? } else { by_row(&zero)? };
    let scaled = product(a, b)?.levels()?.mul(without_vector_axes(&factor, [a, b])?)?;
    quantize(&scaled, Some(&without_vector_axes(&zero, [a, b])?), zero.dtype())
}

struct IntegerConv {
    geometry: Geometry,
    groups: usize,
}

impl IntegerConv {
    /// Float32 holds every sum of so many products of 9-bit numbers.
    const EXACT_IN_FLOAT: usize = (1 << 24) / (255 * 255);

    fn read(a: &Attributes<'_>) -> Self {
        Self { geometry: Geometry::read(a), groups: a.count("group").unwrap_or(1) }
    }

    fn sums(&self, x: &Quantized, weight: &Quantized) -> Result<Value> {
        let kernel = self.geometry.kernel_of(&weight.integers)?;
        let (_, axes) = self.geometry.fit(&x.integers, &kernel, None)?;
        let in_floats = |dtype| {
            let filters = weight.centered(dtype, |zero| zero.along_axis(0, kernel.len() + 2))?;
            let conv = Convolution { axes: axes.as_slice().into(), groups: self.groups };
            x.centered(dtype, Tensor::scalar)?.conv(&filters, None, conv)
        };
        let exactly = |dtype| {
            let _mode = Mode { grad: false, autocast: None }.enter();
            in_floats(dtype)?.round()?.astype(DType::I32)
        };
        let filters = weight.integers.shape();
        // A depthwise filter is too short for a matrix product to pay.
        let sums = if self.groups > 1 && Shape::product(&filters[1..]).surely_at_most(&Self::EXACT_IN_FLOAT.into()) {
            exactly(DType::F32)?
        } else if Self::has_small_patches(&kernel, &axes) {
            self.as_product(x, weight, &kernel, &axes)?
        } else {
            exactly(DType::F64)?
        };
        with_gradient(sums, [x, weight], || in_floats(DType::F32))
    }

    /// A matrix product is the fastest way, but it pads the input and copies each element for each window that has it.
    fn has_small_patches(kernel: &[usize], axes: &[Sliding]) -> bool {
        const MOST_COPIES: f64 = 256.0;
        const MOST_TAPS: f64 = 65536.0;
        const USUAL_PADDING: usize = 64;
        let taps: f64 = kernel.iter().map(|&taps| taps as f64).product();
        let strides: f64 = axes.iter().map(|axis| axis.stride as f64).product();
        let is_usual =
            |(axis, &taps): (&Sliding, &usize)| axis.pad_before.max(axis.pad_after) <= USUAL_PADDING.max(taps);
        taps <= MOST_TAPS.min(MOST_COPIES * strides) && axes.iter().zip(kernel).all(is_usual)
    }

    fn as_product(&self, x: &Quantized, weight: &Quantized, kernel: &[usize], axes: &[Sliding]) -> Result<Tensor> {
        let (filters, rank) = (&weight.integers, weight.integers.rank());
        let zero = x.zero.as_ref().map(Tensor::scalar).transpose()?;
        let (rows, positions) = self.patches(&x.integers, zero.as_ref(), kernel, axes)?;
        let by_group = [self.groups.into(), filters.shape()[0].floor_div(&self.groups.into())];
        let columns = filters.move_axis(1, rank - 1)?.merge_axes(1..rank)?.split_axis(0, &by_group)?.transposed()?;
        let column_zeros = weight
            .zero
            .as_ref()
            .map(|zero| zero.flat()?.broadcast_to(filters.shape()[..1].into())?.split_axis(0, &by_group)?.unsqueeze(1));
        let sums = exact_product(
            &Quantized { integers: rows, zero, levels: None },
            &Quantized { integers: columns, zero: column_zeros.transpose()?, levels: None },
        )?;
        sums.swap_axes(0, 1)?.merge_axes(1..3)?.split_axis(0, &positions)?.move_axis(rank - 1, 1)
    }

    /// As `(groups, positions, taps * channels)`, and the shape of the positions, with the batch in front.
    fn patches(
        &self,
        x: &Tensor,
        zero: Option<&Tensor>,
        kernel: &[usize],
        axes: &[Sliding],
    ) -> Result<(Tensor, Shape)> {
        // Padding must hold the zero point, which wrapping arithmetic puts there.
        let zero = zero
            .filter(|_| axes.iter().any(|axis| axis.pad_before + axis.pad_after > 0))
            .map(|zero| zero.astype(x.dtype()))
            .transpose()?;
        let (last, by_group) = (x.rank() - 1, [self.groups.into(), x.shape()[1].floor_div(&self.groups.into())]);
        // With the channels last, each tap is copied in whole runs.
        let x = x.move_axis(1, last)?;
        let taps = under_taps(&zero.as_ref().map_or(Ok(x.clone()), |zero| x.sub(zero))?, kernel, axes, 0.into())?;
        let taps = taps.iter().map(|tap| tap.split_axis(last, &by_group)).collect::<Result<Vec<_>>>()?;
        let patches = concat(&taps, -1)?;
        let rows = zero.map_or(Ok(patches.clone()), |zero| patches.add(zero))?.merge_axes(0..last)?.swap_axes(0, 1)?;
        Ok((rows, patches.shape()[..last].into()))
    }
}

fn linear_conv(a: &Attributes<'_>) -> Lowering {
    let conv = IntegerConv::read(a);
    one(move |c| {
        let (sums, zero) = (conv.sums(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 3, 5)?)?, c.tensor(7)?.scalar()?);
        let rank = sums.shape()?.len();
        let sums = biased_sums(&sums, c.get(8), |bias| bias.along_axis(1, rank))?;
        let factor = c.tensor(1)?.scalar()?.mul(c.tensor(4)?.along_axis(1, rank)?)?.div(c.tensor(6)?.scalar()?)?;
        quantize(&sums.mul(factor)?, Some(&zero), zero.dtype())
    })
}
