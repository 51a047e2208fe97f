use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_traits::{AsPrimitive, Zero};
use pelton_ir::{DType, Result};

use super::type_of;
use crate::kernel::Kernel;
use crate::map::Map;
use crate::view::{Operand, View};

pub(super) fn kernel(from: DType, to: DType) -> Kernel {
    match (from, to) {
        (_, DType::Bool) => with_any!(from, T => Kernel::unary(|x: T| u8::from(!x.is_zero()))),
        (DType::F16, DType::F32) => Kernel::slices(|x: &[f16], out| x.convert_to_f32_slice(out)),
        (DType::F32, DType::F16) => Kernel::slices(|x, out: &mut [f16]| out.convert_from_f32_slice(x)),
        (DType::BF16, DType::F32) => Kernel::unary(|bits: u16| u32::from(bits) << 16),
        (DType::F32, DType::BF16) => Kernel::unary(bf16::from_f32),
        _ => with_any!(from, A => with_any!(to, O => Kernel::unary(<A as AsPrimitive<O>>::as_))),
    }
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
