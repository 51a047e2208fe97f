//! DequantizeLinear. Integers of up to 8 bits are handed on as they are, so that a product can read them.

use std::sync::Arc;

use pelton_ir::{Decoding, Scheme};
use pelton_ops::quantization::QuantizedMatrix;

use super::prelude::*;
use super::quantized::Granularity;
use crate::value::{Dequantized, ScaledBytes};

/// A row that has one scale is one block, which is padded to a multiple of this.
const BLOCK_STEP: usize = 32;

pub fn dequantize_linear(a: &Attributes<'_>) -> Lowering {
    let (granularity, wanted) = (Granularity::read(a), a.dtype("output_dtype"));
    one(move |c| {
        let (integers, scale) = (c.value(0)?.clone(), c.value(1)?.numbers()?);
        let zero = c.get(2).map(Value::numbers).transpose()?;
        let ty = TensorType::new(wanted.unwrap_or(scale.dtype()), integers.shape()?.clone());
        granularity.check("scale", &scale, &ty.shape)?;
        zero.iter().try_for_each(|zero| granularity.check("zero point", zero, &ty.shape))?;
        let linear = Linear { integers, scale, zero, granularity, ty };
        let waits = linear.code_range().is_some() && !linear.integers.is_rounded() && linear.ty.dtype.is_float();
        Ok(if waits { Value::Dequantized(Arc::new(linear)) } else { linear.tensor()?.into() })
    })
}

/// The numbers that bytes with one scale stand for.
pub fn later(ScaledBytes { integers, scale, zero }: ScaledBytes) -> Value {
    let (ty, granularity) = (TensorType::new(DType::F32, integers.shape().clone()), Granularity { axis: 0, block: 0 });
    Value::Dequantized(Arc::new(Linear { integers: integers.into(), scale, zero, granularity, ty }))
}

struct Linear {
    integers: Value,
    scale: Tensor,
    zero: Option<Tensor>,
    granularity: Granularity,
    ty: TensorType,
}

impl Linear {
    /// The bits of the integers, and the lowest of them, unless they are wider than a byte or are floats.
    fn code_range(&self) -> Option<(usize, i64)> {
        match self.integers.element().ok()? {
            Element::Plain(dtype @ (DType::U8 | DType::I8)) => Some((8, *dtype.integer_range().start() as i64)),
            Element::Narrow(narrow) => Some((narrow.bits(), *narrow.integer_range()?.start())),
            _ => None,
        }
    }

    /// The axis along which the scales or the zero points vary, if they do.
    fn axis(&self) -> Result<Option<usize>> {
        let varies = self.zero.iter().chain([&self.scale]).any(|x| x.shape().element_count() != Size::ONE);
        varies.then(|| axis_among(self.granularity.axis, self.ty.rank())).transpose()
    }
}

impl Dequantized for Linear {
    fn ty(&self) -> &TensorType {
        &self.ty
    }

    fn tensor(&self) -> Result<Tensor> {
        let (x, spread) = (self.integers.levels()?, |parameter, x| self.granularity.spread(parameter, x));
        let centered = self.zero.as_ref().map_or(Ok(x.clone()), |zero| x.sub(spread(zero, &x)?))?;
        centered.mul(spread(&self.scale, &x)?)?.astype(self.ty.dtype)
    }

    fn matrix(&self, axis: usize) -> Result<Option<QuantizedMatrix>> {
        let (Some((bits, lowest)), Ok(inputs @ 1..)) = (self.code_range(), self.ty.shape[axis].known()) else {
            return Ok(None);
        };
        let (block, is_blocked) = match (self.axis()?, self.granularity.block) {
            (Some(own), block @ 1..) if own == axis && block % 16 == 0 && block as usize <= inputs => {
                (block as usize, true)
            }
            (None, _) => (inputs.next_multiple_of(BLOCK_STEP), false),
            (Some(own), ..=0) if own != axis => (inputs.next_multiple_of(BLOCK_STEP), false),
            _ => return Ok(None),
        };
        let integers = self.integers.numbers()?;
        if integers.is_traced() || self.scale.dtype() != self.ty.dtype {
            return Ok(None);
        }
        let shape = Shape::from([self.ty.shape[1 - axis].clone(), inputs.div_ceil(block).into()]);
        let by_block = |parameter: &Tensor| match is_blocked && parameter.shape().element_count() != Size::ONE {
            true => parameter.reshape(self.ty.shape.with(axis, shape[1].clone()))?.move_axis(axis, 1),
            false => parameter.flat()?.unsqueeze(1)?.broadcast_to(shape.clone()),
        };
        // Bytes wrap, so this gives each integer's distance from the lowest one.
        let codes = |integers: Tensor| integers.astype(DType::U8)?.add(-lowest);
        let zero_points = match &self.zero {
            Some(zero) => Some(codes(by_block(zero)?)?),
            None => (lowest == 0).then(|| zeros(DType::U8, shape.clone())).transpose()?,
        };
        let decoding = if zero_points.is_some() { Decoding::ZeroPoints } else { Decoding::Centered };
        let (scheme, codes) = (Scheme { bits, block, inputs, decoding }, codes(integers.move_axis(axis, 1)?)?);
        QuantizedMatrix::from_codes(scheme, &codes, by_block(&self.scale)?, zero_points).map(Some)
    }

    fn bytes(&self, axis: Option<usize>) -> Result<Option<ScaledBytes>> {
        let suits = self.axis()?.is_none_or(|own| Some(own) == axis && self.granularity.block <= 0);
        let (Value::Tensor(integers), true) = (&self.integers, suits && self.ty.dtype == DType::F32) else {
            return Ok(None);
        };
        let compact = |x: &Tensor| if x.shape().element_count() == Size::ONE { x.scalar() } else { x.flat() };
        let (scale, zero) = (compact(&self.scale)?.astype(DType::F32)?, self.zero.as_ref().map(compact).transpose()?);
        Ok(Some(ScaledBytes { integers: integers.clone(), scale, zero }))
    }
}
