//! The types in which a decoder's cache may hold its keys and values.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pelton_gemm::Matrix;

use super::head::padded;
use crate::float16;

pub trait Cached: Pod + Sync {
    /// Some rows in float32. A narrower type is widened into the room, in padded rows.
    fn widened<'a>(rows: Matrix<'a, Self>, room: &'a mut [f32]) -> Matrix<'a, f32>;
}

impl Cached for f32 {
    fn widened<'a>(rows: Matrix<'a, f32>, _: &'a mut [f32]) -> Matrix<'a, f32> {
        rows
    }
}

impl Cached for f16 {
    fn widened<'a>(rows: Matrix<'a, f16>, room: &'a mut [f32]) -> Matrix<'a, f32> {
        by_rows(rows, room, float16::widen)
    }
}

impl Cached for bf16 {
    fn widened<'a>(rows: Matrix<'a, bf16>, room: &'a mut [f32]) -> Matrix<'a, f32> {
        by_rows(rows, room, <[bf16]>::convert_to_f32_slice)
    }
}

fn by_rows<'a, T>(from: Matrix<T>, room: &'a mut [f32], widen: impl Fn(&[T], &mut [f32])) -> Matrix<'a, f32> {
    let Matrix { data, rows, cols, row_stride, .. } = from;
    (0..rows).for_each(|row| widen(&data[row * row_stride..][..cols], &mut room[row * padded(cols)..][..cols]));
    Matrix::row_major(room, rows, cols, padded(cols))
}
