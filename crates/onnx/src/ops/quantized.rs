//! Quantizing, and products of quantized integers.
//!
//! Gradients pass straight through a rounding, and are zero where it clips.

use pelton_tensor::mode::{self, Mode};

use super::dequantize::dequantize_linear;
use super::prelude::*;
use super::qdq;
use crate::value::{Narrow, Rounding};

pub const OPERATORS: &[Operator] = &[
    op("DequantizeLinear", 2..=3, dequantize_linear),
    op("DynamicQuantizeLinear", 1..=1, |_| values(|c| quantize_dynamically(&c.tensor(0)?).map(Vec::from))).giving(3),
    op("MatMulInteger", 2..=4, |_| one(integer_product)),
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
        let dtype = precision.or(scale.dtype().is_float().then_some(scale.dtype())).unwrap_or(DType::F32);
        let element = c.get(2).map(Value::element).transpose()?.or(wanted).unwrap_or(Element::Plain(DType::U8));
        if let (Value::Dequantized(x), DType::F32, Element::Plain(to)) = (x, dtype, element)
            && let Some(integers) = qdq::requantized(&**x, &scale, c.optional(2)?, to)?
        {
            return Ok(integers);
        }
        let x = if x.is_rounded() { x.levels()? } else { x.tensor()? };
        granularity.check("scale", &scale, x.shape())?;
        if let Some(zero) = c.get(2) {
            granularity.check("zero point", &zero.numbers()?, x.shape())?;
        }
        let scale = granularity.spread(&scale, &x)?;
        let mut scaled = x.astype(dtype)?.div(scale.astype(dtype)?)?;
        if dtype.is_half() && scaled.requires_grad() {
            // The gradient of a quotient by a small scale is as small, and would vanish in half precision.
            let wide = x.widened()?.div(scale.widened()?)?;
            scaled = Value::from(scaled.widened()?).with_gradient_of(&wide)?.tensor()?;
        }
        let zero = c.get(2).map(|zero| granularity.spread(&zero.numbers()?, &x)).transpose()?;
        match element {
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
    // One straight after the other, the two reductions become one loop.
    let (least, greatest) = (extreme(Reduction::Min)?, extreme(Reduction::Max)?);
    let (low, high) = (least.minimum(0)?, greatest.maximum(0)?);
    let scale = high.sub(&low)?.div(255)?.unless(&high.eq(&low)?, 1)?;
    let zero = quantize(&low.neg()?.div(&scale)?, None, DType::U8)?;
    // The range is that of the numbers themselves, so a step past its end comes from rounding, and is no clipping.
    let scaled = x.div(&scale)?;
    let integers = quantize(&scaled.detach(), Some(&zero.tensor()?), DType::U8)?;
    Ok([integers.with_gradient_of(&scaled)?, scale.into(), zero])
}

/// Integers of 8 bits.
pub struct Quantized {
    pub integers: Tensor,
    /// As int32, or None if it is known to be zero.
    pub zero: Option<Tensor>,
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
    pub fn centered(&self, dtype: DType, line_up: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let numbers = self.levels.as_ref().unwrap_or(&self.integers).astype(dtype)?;
        self.zero.as_ref().map_or(Ok(numbers.clone()), |zero| numbers.sub(line_up(zero)?.astype(dtype)?))
    }
}

/// The exact sums of a product, with the gradient of `in_floats`, which is the same product of float32 factors.
pub fn with_gradient(
    sums: Tensor,
    factors: [&Quantized; 2],
    in_floats: impl FnOnce() -> Result<Tensor>,
) -> Result<Value> {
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
        sums = sums.add(by_row(zero)?.mul(columns.neg()?)?)?;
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

/// Checks that each of a factor's parameters has one number, or one for each row on the left or column on the right.
fn check_factor(c: &Call<'_>, factor: usize, parameters: &[(usize, &str)]) -> Result<()> {
    let (shape, is_left) = (c.value(factor)?.shape()?, factor == 0);
    let summed = shape.len().checked_sub(2).map(|rows| rows + usize::from(is_left));
    let most = summed.map_or_else(Shape::default, |axis| shape.with(axis, Size::ONE));
    for &(input, name) in parameters {
        let Some(given) = c.optional(input)?.filter(|x| x.shape().element_count() != Size::ONE) else { continue };
        let placed = if is_left { by_row(&given)? } else { given.clone() };
        let equal = |a: &Size, b: &Size| trace::are_equal(std::slice::from_ref(a), std::slice::from_ref(b));
        let mut sizes = placed.shape().iter().rev().zip(most.iter().rev());
        let fits = placed.rank() <= most.len() && sizes.all(|(own, most)| equal(own, &Size::ONE) || equal(own, most));
        ensure!(fits, Value, "{name} of shape {} does not suit its factor of shape {shape}", given.shape());
    }
    Ok(())
}

fn integer_product(c: &Call<'_>) -> Result<Value> {
    check_factor(c, 0, &[(2, "a_zero_point")])?;
    check_factor(c, 1, &[(3, "b_zero_point")])?;
    product(&Quantized::read(c, 0, 2)?, &Quantized::read(c, 1, 3)?)
}

fn linear_product(c: &Call<'_>) -> Result<Value> {
    check_factor(c, 0, &[(1, "a_scale"), (2, "a_zero_point"), (6, "y_scale"), (7, "y_zero_point")])?;
    check_factor(c, 3, &[(4, "b_scale"), (5, "b_zero_point")])?;
    let (a, b, zero) = (&Quantized::read(c, 0, 2)?, &Quantized::read(c, 3, 5)?, c.tensor(7)?);
    let scale = |input| {
        c.tensor(input).and_then(|x| if x.shape().element_count() == Size::ONE { x.scalar() } else { Ok(x) })?.widened()
    };
    let factor = by_row(&scale(1)?)?.mul(scale(4)?)?.div(by_row(&scale(6)?)?)?;
    let zero = if zero.shape().element_count() == Size::ONE { zero.scalar()? } else { by_row(&zero)? };
    let scaled = product(a, b)?.levels()?.mul(without_vector_axes(&factor, [a, b])?)?;
    quantize(&scaled, Some(&without_vector_axes(&zero, [a, b])?), zero.dtype())
}
