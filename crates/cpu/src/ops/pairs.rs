//! bfloat16 factors as [`Pair`]s, for the processors whose bfloat16 dot product is faster than float32 arithmetic.

use half::bf16;
use pelton_gemm::formats::Pair;
use pelton_gemm::{FEW_ROWS, Matrix, PackedWeight, Term};
use pelton_ir::{DType, Result, Size, Span, Window};
use pelton_kernels::bfloat16;
use pelton_runtime::pool;
use pelton_simd::{dispatch, prefetch};

use super::type_of;
use crate::layout::{Dims, Layout};
use crate::map;
use crate::view::{Output, View, out_of_memory};

/// A panel takes a few cache lines from each row of a matrix, so it asks for them this many rows ahead.
const ROWS_AHEAD: usize = 16;
/// From so many rows on, several threads would each transpose the same blocks of the right factor.
const MANY_ROWS: usize = 128;
/// A factor with more numbers would leave the caches between its packing and its use.
const MOST_CACHED: usize = 1 << 21;
const PAIRS_PER_TASK: usize = 1 << 14;

/// Whether a product of `rows` rows of the dtype `left`, and of the right factor `b`, is computed in pairs.
pub(super) fn suit(left: DType, rows: usize, b: &View) -> bool {
    let axis = b.rank() - 2;
    let can_pair = left == DType::BF16 && b.len() > 0;
    // A few rows, or a few terms, do not repay a copy of `b`. They read it in place, and widen it.
    let repays_copy = || b.is_replaced_by_packing() || (rows > FEW_ROWS && b.dims[axis] > 4);
    // A float32 `b` must be copied in any case, to be rounded.
    can_pair && rows > 0 && Pair::is_faster() && (b.dtype == DType::F32 || lie_in_place(b, axis) || repays_copy())
}

/// Whether each two neighbours along the axis lie in memory as one aligned pair.
pub(super) fn lie_in_place(view: &View, axis: usize) -> bool {
    let others = view.axes().enumerate().filter(|&(other, (len, _))| other != axis && len > 1);
    let is_even = others.map(|(_, (_, stride))| stride).all(|stride| stride.is_multiple_of(2));
    view.strides[axis] == 1 && view.dims[axis].is_multiple_of(2) && is_even && view.start().cast::<Pair>().is_aligned()
}

/// The layout, counted in pairs, of a view for which [`lie_in_place`] holds.
pub(super) fn halved(layout: &Layout, axis: usize) -> Layout {
    let strides = layout.strides.iter().map(|stride| stride / 2).collect();
    let mut halved = Layout { dims: layout.dims.clone(), strides, offset: 0 };
    (halved.dims[axis], halved.strides[axis]) = (layout.dims[axis].div_ceil(2), 1);
    halved
}

/// Packs a bfloat16 matrix for one product, if that costs no more than the copies that the product would make of it.
pub(super) fn packed_for_now(rows: usize, b: &View, outline: Matrix<()>) -> Result<Option<PackedWeight>> {
    let (kernel, axis) = (Pair::kernel(), b.rank() - 2);
    if b.dtype != DType::BF16 || rows <= FEW_ROWS || outline.cols < kernel.panel_cols() {
        return Ok(None);
    }
    let (data, shape) = (b.data::<bf16>(), [outline.rows.div_ceil(2), outline.cols]);
    if lie_in_place(b, axis) && rows >= MANY_ROWS && b.len() <= MOST_CACHED {
        let pairs = Matrix {
            data: bytemuck::cast_slice(data),
            rows: shape[0],
            cols: shape[1],
            row_stride: 1,
            col_stride: outline.col_stride / 2,
        };
        return PackedWeight::of::<Pair>(kernel, pairs).map(Some).map_err(out_of_memory);
    }
    if outline.col_stride != 1 || lie_in_place(b, axis) {
        return Ok(None);
    }
    let packed = PackedWeight::from_panels::<Pair>(kernel, shape, |cols, panel| {
        dispatch!(|V| for (row, out) in (0..).step_by(2).zip(panel.chunks_exact_mut(kernel.padded(cols.len()))) {
            let first = &data[row * outline.row_stride + cols.start..];
            for at in [ROWS_AHEAD, ROWS_AHEAD + 1].map(|rows| rows * outline.row_stride) {
                (0..cols.len()).step_by(32).for_each(|col| prefetch::<1>(first.as_ptr().wrapping_add(at + col)));
            }
            let second = if row + 1 < outline.rows { Some(&first[outline.row_stride..]) } else { None };
            bfloat16::into_pairs::<V>(&first[..cols.len()], second, out);
        });
    });
    packed.map(Some).map_err(out_of_memory)
}

/// A factor in which each two neighbours along the summed axis are one element. An odd last number is paired with zero.
pub(super) struct Paired {
    pub layout: Layout,
    memory: View,
}

impl Paired {
    /// Copies the view only if its pairs do not lie in place. The other axes then keep their order in memory.
    pub fn new(view: &View, axis: usize) -> Result<Self> {
        if lie_in_place(view, axis) {
            return Ok(Self { layout: halved(view, axis), memory: view.clone() });
        }
        // What the view repeats is copied once, except along the summed axis.
        let mut source = Layout::clone(&view.distinct());
        source.dims[axis] = view.dims[axis];
        let (source, mut dims) = (view.viewed(source), view.dims.clone());
        dims[axis] = dims[axis].div_ceil(2);
        let across = if axis + 1 == view.rank() { axis - 1 } else { axis + 1 };
        let (memory, layout) = if source.strides[across] == 1 && source.dims[across] > 1 {
            let memory = interleaved(&source, axis, across)?;
            (memory.clone(), Layout::clone(&memory))
        } else {
            let memory = padded(&source, axis)?;
            (memory.clone(), halved(&memory, axis))
        };
        Ok(Self { layout: layout.broadcast_to(&dims), memory })
    }

    pub fn data(&self) -> &[Pair] {
        if self.memory.dtype == DType::BF16 {
            bytemuck::cast_slice(self.memory.data::<u16>())
        } else {
            self.memory.data()
        }
    }
}

/// The axes in their order, but with these last.
fn ending_in(last: &[usize], rank: usize) -> Dims {
    (0..rank).filter(|axis| !last.contains(axis)).chain(last.iter().copied()).collect()
}

/// A copy in which the axis is contiguous, and of even length.
fn padded(view: &View, axis: usize) -> Result<View> {
    let (len, mut dims) = (view.dims[axis], view.dims.clone());
    dims[axis] = len.next_multiple_of(2);
    let mut copy = Output::dense(DType::BF16, dims, ending_in(&[axis], view.rank()).into_iter())?;
    if !len.is_multiple_of(2) {
        copy.data_mut().chunks_exact_mut(len + 1).for_each(|line| line[len] = bf16::ZERO);
    }
    let window = Window::along(&type_of(view, view.dtype).shape, axis, Span::new(Size::ZERO, len));
    map::copy(view, &copy.place().within(&window));
    Ok(copy.finish())
}

/// Joins each two lines of the view, which are contiguous along the axis `across`, into one line of pairs.
fn interleaved(view: &View, axis: usize, across: usize) -> Result<View> {
    let (order, mut dims) = (ending_in(&[axis, across], view.rank()), view.dims.clone());
    dims[axis] = dims[axis].div_ceil(2);
    let (lines, len, step, data) = (dims[axis], dims[across], view.strides[axis], view.data::<bf16>());
    // The copy's dtype only gives its elements their width. It is read through `Paired::data` alone.
    let mut copy = Output::dense(DType::U32, dims, order.iter().copied())?;
    let start_of_matrix = |mut index: usize| {
        let offset = |&axis: &usize| {
            let along = index % view.dims[axis];
            index /= view.dims[axis];
            along * view.strides[axis]
        };
        order[..order.len() - 2].iter().rev().map(offset).sum::<usize>()
    };
    pool::for_each_chunk(copy.data_mut::<Pair>(), PAIRS_PER_TASK.next_multiple_of(len), |at, pairs| {
        dispatch!(|V| for (line, out) in (at / len..).zip(pairs.chunks_exact_mut(len)) {
            let row = 2 * (line % lines);
            let first = &data[start_of_matrix(line / lines) + row * step..];
            let second = if row + 1 < view.dims[axis] { Some(&first[step..]) } else { None };
            bfloat16::into_pairs::<V>(&first[..len], second, out);
        });
    });
    Ok(copy.finish())
}
