//! Gathers and scatters.

use pelton_ir::{Combine, DType, Op, Result};

use super::{Planner, resized};
use crate::View;
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, Scatter, Store};
use crate::view::{checked_count, count};

/// Along the axis, in one launch. If all have the same index, one thread applies them all.
const MOST_UPDATES: usize = 1 << 13;

impl Planner<'_> {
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
        if len == 1 {
            // No two updates meet, as when a decoder writes one token into its cache.
            let position = Expr::position(target.narrow(axis, 0, 1).layout)
                + index.cast(DType::U32) * Expr::index(target.layout.strides[axis]);
            let update = self.load(updates);
            let value = if combine == Combine::Add { Expr::element(&target, &position) + update } else { update };
            self.map(Map::new(&grid, vec![Store { target, position, value }]));
            return Ok(x.clone());
        }
        let sorted = self.once(indices, format!("sorted along {axis} within {}", target.dims()[axis]), |planner| {
            let indices = planner.compute(indices.dims(), &index.cast(DType::U32))?;
            planner.sort(&indices, axis, false).map(|sorted| vec![sorted.values, sorted.places])
        })?;
        for start in (0..len).step_by(MOST_UPDATES) {
            let part = |view: &View| {
                view.broadcast(&grid).narrow(axis, start, MOST_UPDATES.min(len - start)).with_axis_last(axis)
            };
            self.launch(Kernel::Scatter(Scatter {
                combine,
                indices: part(&sorted[0]),
                places: part(&sorted[1]),
                updates: updates.broadcast(&grid).with_axis_last(axis),
                target: target.with_axis_last(axis),
            }));
        }
        Ok(x.clone())
    }

    fn with_one_indexed_axis(&mut self, x: &View, indices: &View, axis: usize) -> Result<View> {
        let (dims, indexed) = (x.dims(), Op::indexed_axes(axis, x.layout.rank(), indices.layout.rank()));
        self.reshape(x, &[&dims[..axis], &[count(&dims[indexed.clone()])], &dims[indexed.end..]].concat())
    }
}
