use num_traits::AsPrimitive;
use pelton_ir::{DType, Result, Scalar, TensorType, rounded_to_odd};
use pelton_runtime::pool;

use crate::view::{Output, View};

/// Elements in one pool task.
const GRAIN: usize = 1 << 15;

pub(super) fn full(value: &Scalar, ty: &TensorType) -> Result<View> {
    let mut output = Output::of(ty)?;
    let element = element(value, ty.dtype)?;
    with_bits!(ty.dtype, T => {
        let element: T = bytemuck::pod_read_unaligned(&element[..size_of::<T>()]);
        pool::for_each_chunk(output.data_mut(), GRAIN, |_, chunk| chunk.fill(element));
    });
    Ok(output.finish())
}

/// The bytes of one element, followed by zeros.
pub(super) fn element(value: &Scalar, dtype: DType) -> Result<[u8; 8]> {
    // The shape rule has checked that an integer fits, so going through the widest dtype of its kind is exact.
    let (whole, real) = value.whole_and_real()?;
    let whole = if dtype == DType::Bool { u64::from(real != 0.0) } else { whole as u64 };
    let real = if dtype.is_half() { rounded_to_odd(real).into() } else { real };
    let mut bytes = [0; 8];
    with_any!(dtype, T => {
        let element: T = match dtype {
            DType::F64 => real.as_(),
            _ if dtype.is_float() => (real as f32).as_(),
            _ => whole.as_(),
        };
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&element));
    });
    Ok(bytes)
}

pub(crate) fn from_bytes(ty: &TensorType, bytes: &[u8]) -> Result<View> {
    let mut output = Output::of(ty)?;
    with_bits!(ty.dtype, T => bytemuck::cast_slice_mut::<T, u8>(output.data_mut()).copy_from_slice(bytes));
    Ok(output.finish())
}

pub(super) fn iota(ty: &TensorType) -> Result<View> {
    let mut output = Output::of(ty)?;
    pool::for_each_chunk(output.data_mut::<i64>(), GRAIN, |first, chunk| {
        chunk.iter_mut().zip(first as i64..).for_each(|(element, position)| *element = position);
    });
    Ok(output.finish())
}
