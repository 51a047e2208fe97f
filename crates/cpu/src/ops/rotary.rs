//! Launches rotary position embedding.

use pelton_ir::Result;
use pelton_kernels::rotary::rotate;
use pelton_runtime::pool;

use super::attention::with_dense_rows;
use crate::view::{Operand, Output, View};

const ELEMENTS_PER_TASK: usize = 1 << 14;

/// The heads of a position lie side by side in the result, as they do in the product that comes before. `x` is not empty.
pub(super) fn run(inputs: &[Operand<'_>], is_interleaved: bool) -> Result<View> {
    let (x, cos, sin) = (with_dense_rows(&inputs[0])?, inputs[1].row_major()?, inputs[2].row_major()?);
    let ([batch, heads, len, width], pairs) = ([0, 1, 2, 3].map(|axis| x.dims[axis]), cos.dims[2]);
    let (angles, tables) = (cos.broadcast_to(&[batch, len, pairs]).strides, [cos.data(), sin.data()]);
    let (mut out, data) = (Output::dense(x.dtype, x.dims.clone(), [0, 2, 1, 3].into_iter())?, x.data());
    pool::for_each_chunk(out.data_mut(), ELEMENTS_PER_TASK.next_multiple_of(heads * width), |at, chunk| {
        for (out, position) in chunk.chunks_exact_mut(heads * width).zip(at / (heads * width)..) {
            let start = |strides: [usize; 2]| position / len * strides[0] + position % len * strides[1];
            let own =
                tables.map(|table| if pairs == 0 { table } else { &table[start([angles[0], angles[1]])..][..pairs] });
            let first = start([x.strides[0], x.strides[2]]);
            for (head, out) in out.chunks_exact_mut(width).enumerate() {
                rotate(&data[first + head * x.strides[1]..][..width], own, is_interleaved, out);
            }
        }
    });
    Ok(out.finish())
}
