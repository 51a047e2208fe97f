use half::{bf16, f16};
use num_traits::{AsPrimitive, Zero};
use pelton_ir::{DType, Result, rounded_to_odd};
use pelton_kernels::{bfloat16, float16};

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
        (DType::F32, DType::BF16) => Kernel::slices(bfloat16::narrow),
        (DType::F64, DType::F16) => Kernel::unary(|x| f16::from_f32(rounded_to_odd(x))),
        (DType::F64, DType::BF16) => Kernel::unary(|x| bf16::from_f32(rounded_to_odd(x))),
        (DType::F32, DType::U8) => Kernel::unary(u8::saturated),
        (DType::F32, DType::I8) => Kernel::unary(i8::saturated),
        _ => with_any!(from, A => with_any!(to, O => Kernel::unary(<A as AsPrimitive<O>>::as_))),
    }
}

/// A byte that stands for a level.
trait Level: Sized {
    /// What `as` gives, but in a form that the compiler vectorizes.
    fn saturated(x: f32) -> Self;

    #[inline(always)]
    fn nearest(scaled: f32, zero: f32) -> Self {
        Self::saturated(scaled.round_ties_even() + zero)
    }
}

macro_rules! levels {
    ($($byte:ty),+) => {$(
        impl Level for $byte {
            #[inline(always)]
            fn saturated(x: f32) -> Self {
                let within = if x.is_nan() { 0.0 } else { x.clamp(Self::MIN.into(), Self::MAX.into()) };
                // SAFETY: it is finite, and within the range of a byte.
                unsafe { within.to_int_unchecked::<i32>() as Self }
            }
        }
    )+};
}

levels!(u8, i8);

pub(super) fn quantizer(dtype: DType) -> Kernel {
    with_byte!(dtype, T => Kernel::scaled(|x: f32, scale, zero| T::nearest(x / scale, zero)))
}

pub(super) fn requantizer(dtype: DType) -> Kernel {
    with_byte!(dtype, T => Kernel::scaled(|sum: i32, factor, zero| T::nearest(sum as f32 * factor, zero)))
}

pub(super) fn dequantizer(dtype: DType) -> Kernel {
    match_dtype!(dtype, T => Kernel::scaled(|level: T, scale, zero| (level as f32 - zero) * scale); U8 => u8, I8 => i8, I32 => i32)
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
