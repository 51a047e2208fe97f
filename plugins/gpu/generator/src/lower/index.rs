//! Gathers and scatters.

use pelton_ir::{Combine, DType, Op, Result};

use super::{Planner, resized};
use crate::View;
use crate::expr::Expr;
use crate::kernel::{Kernel, Scatter};
use crate::view::{checked_count, count};

/// Along the axis, in one launch. If all have the same index, one thread applies them all.
const MOST_UPDATES: usize = 1 << 13;

impl Planner {
    pub(super) fn gather(&mut self, x: &View, indices: &View, axis: usize, dims: &[usize]) -> Result<View> {
        let x = self.with_one_indexed_axis(x, indices, axis)?;
        let index = self.checked_indices(indices, x.dims()[axis], true)?;
        if x.is_empty() {
            // Either the result is empty too, or the check fails.
            return self.allocate(x.dtype, dims);
        }
        self.compute(dims, &Expr::load_along(&x, axis, &index))
    }

    /// A stable sort brings together the updates of each element, so the result needs no atomics and never varies.
    pub(super) fn scatter(
        &mut self,
        x: &View,
        indices: &View,
        updates: &View,
        axis: usize,
        combine: Combine,
    ) -> Result<View> {
        let target = self.with_one_indexed_axis(x, indices, axis)?;
        let index = self.checked_indices(indices, target.dims()[axis], true)?;
        if x.is_empty() || indices.is_empty() {
            return Ok(x.clone());
        }
        let len = indices.dims()[axis];
        let grid = resized(target.dims(), axis, len);
        checked_count(&resized(&grid, axis, len.min(MOST_UPDATES)))?;
        let indices = self.compute(indices.dims(), &index.cast(DType::U32))?;
        let sorted = self.sort(&indices, axis, false)?;
        for start in (0..len).step_by(MOST_UPDATES) {
            let part = |view: &View| {
                view.broadcast(&grid).narrow(axis, start, MOST_UPDATES.min(len - start)).with_axis_last(axis)
            };
            self.launch(Kernel::Scatter(Scatter {
                combine,
                indices: part(&sorted.values),
                places: part(&sorted.places),
                updates: updates.broadcast(&grid).with_axis_last(axis).widened(),
                target: target.with_axis_last(axis).widened(),
            }));
        }
        if combine == Combine::Add && x.dtype.is_half() {
            self.write(x, &Expr::load(&x.widened()));
        }
        Ok(x.clone())
    }

    fn with_one_indexed_axis(&mut self, x: &View, indices: &View, axis: usize) -> Result<View> {
        let (dims, indexed) = (x.dims(), Op::indexed_axes(axis, x.layout.rank(), indices.layout.rank()));
        self.reshape(x, &[&dims[..axis], &[count(&dims[indexed.clone()])], &dims[indexed.end..]].concat())
    }
}
