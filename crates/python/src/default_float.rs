//! The float dtype that arithmetic on integers and Python's numbers gives, which `set_default_dtype` changes.
//!
//! The core's own choice is float32. It is overruled only here, so that an ONNX file means the same in any program.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pelton_ir::{BinaryOp, DType, Kind, Result, UnaryOp};
use pelton_tensor::{Operand, Tensor, ops};
use pyo3::prelude::*;

use crate::arguments::DTypeArg;

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];
static CHOSEN: AtomicUsize = AtomicUsize::new(0);

crate::forward! {
    set_default_float(dtype: DTypeArg) => CHOSEN.store(FLOATS.iter().position(|&it| it == *dtype).unwrap_or(0), Relaxed);
}

/// Converts the first operand, if the two would otherwise become float32 without a float tensor among them.
#[inline]
pub fn leading<'a>(first: Operand<'a>, other: &Operand<'_>, needs_floats: bool) -> Result<Operand<'a>> {
    let is_float = |x: &Operand<'_>| matches!(x, Operand::Tensor(x) if x.dtype().is_float());
    let chosen = CHOSEN.load(Relaxed);
    if chosen == 0 || is_float(&first) || is_float(other) || !(needs_floats || first.common_dtype(other)?.is_float()) {
        return Ok(first);
    }
    first.into_dtype(FLOATS[chosen]).map(Operand::Tensor)
}

#[inline]
pub fn binary(op: BinaryOp, a: Operand<'_>, b: Operand<'_>) -> Result<Tensor> {
    ops::binary(op, leading(a, &b, !op.accepts(Kind::Integer))?, b)
}

pub fn unary(op: UnaryOp, x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_float() || op.accepts(Kind::Integer) {
        x.unary(op)
    } else {
        x.astype(FLOATS[CHOSEN.load(Relaxed)])?.unary(op)
    }
}
