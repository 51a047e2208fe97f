//! bfloat16 factors as [`Pair`]s, for the processors whose bfloat16 dot product is faster than float32 arithmetic.

use pelton_gemm::FEW_ROWS;
use pelton_gemm::formats::Pair;
use pelton_ir::{DType, Result};

use super::type_of;
use crate::kernel::Kernel;
use crate::layout::Layout;
use crate::map::Map;
use crate::view::{Operand, View};

/// Whether a product of `rows` rows of the dtype `left`, and of the right factor `b`, is computed in pairs.
pub(super) fn suit(left: DType, rows: usize, b: &View) -> bool {
    let axis = b.rank() - 2;
    let can_pair = (left, b.dtype) == (DType::BF16, DType::BF16) && b.dims[axis].is_multiple_of(2) && b.len() > 0;
    // A few rows, or a few terms, do not repay a copy of `b`. They read it in place, and widen it.
    let repays_copy = || b.is_replaced_by_packing() || (rows > FEW_ROWS && b.dims[axis] > 4);
    can_pair && rows > 0 && Pair::is_faster() && (lie_in_place(b, axis) || repays_copy())
}

/// Whether each two neighbours along the axis lie in memory as one aligned pair.
pub(super) fn lie_in_place(view: &View, axis: usize) -> bool {
    let others = view.axes().enumerate().filter(|&(other, (len, _))| other != axis && len > 1);
    let is_even = others.map(|(_, (_, stride))| stride).all(|stride| stride.is_multiple_of(2));
    view.strides[axis] == 1 && is_even && view.start().cast::<Pair>().is_aligned()
}

/// The layout, counted in pairs, of a view for which [`lie_in_place`] holds.
pub(super) fn halved(layout: &Layout, axis: usize) -> Layout {
    let strides = layout.strides.iter().map(|stride| stride / 2).collect();
    let mut halved = Layout { dims: layout.dims.clone(), strides, offset: 0 };
    (halved.dims[axis], halved.strides[axis]) = (layout.dims[axis] / 2, 1);
    halved
}

/// A factor in which each two neighbours along the summed axis are one element.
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
        let mut even = Layout::clone(view);
        (even.dims[axis], even.strides[axis]) = (view.dims[axis] / 2, view.strides[axis] * 2);
        let odd = Layout { offset: even.offset + view.strides[axis], ..even.clone() };
        let dims = even.dims.clone();
        let halves = [even, odd].map(|layout| view.viewed(layout).distinct());
        // The copy's dtype only gives its elements their width. It is read through `data` alone.
        let map = Map { inputs: &halves.each_ref().map(Operand::lent), result: &type_of(&halves[0], DType::U32) };
        let memory = map.apply(Kernel::binary(|first: u16, second: u16| bytemuck::cast::<_, u32>([first, second])))?;
        Ok(Self { layout: memory.broadcast_to(&dims), memory })
    }

    pub fn data(&self) -> &[Pair] {
        if self.memory.dtype == DType::BF16 {
            bytemuck::cast_slice(self.memory.data::<u16>())
        } else {
            self.memory.data()
        }
    }
}
