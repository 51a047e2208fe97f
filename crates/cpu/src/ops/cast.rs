use half::{bf16, f16};
use num_traits::{AsPrimitive, Zero};
use pelton_ir::{DType, Result, rounded_to_odd};
use pelton_kernels::float16;

use super::type_of;
use crate::kernel::Kernel;
use crate::map::Map;
use crate::view::{Operand, View};

pub(super) fn kernel(from: DType, to: DType) -> Kernel {
    match (from, to) {
        (_, DType::Bool) => with_any!(from, T => Kernel::unary(|x: T| u8::from(!x.is_zero()))),
        (DType::F16, DType::F32) => Kernel::slices(float16::widen),
        (DType::F32, DType::F16) => Kernel::slices(float16::narrow),
        (DType::BF16, DType::F32) => Kernel::unary(|bits: u16| u32::from(bits) << 16),
        (DType::F32, DType::BF16) => Kernel::unary(bf16::from_f32),
        (DType::F64, DType::F16) => Kernel::unary(|x| f16::from_f32(rounded_to_odd(x))),
        (DType::F64, DType::BF16) => Kernel::unary(|x| bf16::from_f32(rounded_to_odd(x))),
        (DType::F32, DType::U8) => Kernel::unary(|x| saturated(x, u8::MIN, u8::MAX) as u8),
        (DType::F32, DType::I8) => Kernel::unary(|x| saturated(x, i8::MIN, i8::MAX) as i8),
        _ => with_any!(from, A => with_any!(to, O => Kernel::unary(<A as AsPrimitive<O>>::as_))),
    }
}

pub(super) fn quantizer(dtype: DType) -> Kernel {
    match dtype {
        DType::U8 => {
            Kernel::scaled(|x: f32, by, zero| saturated((x / by).round_ties_even() + zero, u8::MIN, u8::MAX) as u8)
        }
        _ => Kernel::scaled(|x: f32, by, zero| saturated((x / by).round_ties_even() + zero, i8::MIN, i8::MAX) as i8),
    }
}

pub(super) fn dequantizer(dtype: DType) -> Kernel {
    match dtype {
        DType::U8 => Kernel::scaled(|byte: u8, scale, zero| (f32::from(byte) - zero) * scale),
        _ => Kernel::scaled(|byte: i8, scale, zero| (f32::from(byte) - zero) * scale),
    }
}

/// What `as` gives, but in a form that the compiler vectorizes.
#[inline(always)]
fn saturated<T: Into<f32>>(x: f32, least: T, most: T) -> i32 {
    let within = if x.is_nan() { 0.0 } else { x.clamp(least.into(), most.into()) };
    // SAFETY: it is finite, and within the range of a type that float32 holds exactly.
    unsafe { within.to_int_unchecked() }
}

/// The view in another dtype. What it repeats is converted once, and stays repeated.
pub(super) fn converted(view: &View, dtype: DType) -> Result<View> {
    if view.dtype == dtype {
        return Ok(view.clone());
    }
    let distinct = view.distinct();
    let map = Map { inputs: &[Operand::lent(&distinct)], result: &type_of(&distinct, dtype) };
    let result = map.apply(kernel(view.dtype, dtype))?;
    Ok(result.viewed(result.broadcast_to(&view.dims)))
}
