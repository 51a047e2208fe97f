//! Reductions and scans. Long ones go level by level, each level folding chunks of the one before.

use pelton_ir::{Axes, CompareOp, DType, Extreme, Reduction, Result};

use super::Planner;
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, RUN, Reduce, Scan, THREADS, Total, identity_of};
use crate::view::checked_count;
use crate::{Layout, View};

/// So many neighbouring threads should read neighbouring elements.
const COALESCED: usize = 32;

impl Planner {
    /// Folds along some axes of the map's grid, into targets that have the other axes.
    pub(super) fn reduce(&mut self, map: Map, folded: &[usize], totals: Vec<Total>) -> Result<()> {
        let kept: Vec<_> = (0..map.dims.len()).filter(|axis| !folded.contains(axis)).collect();
        let count = |axes: &[usize]| checked_count(&axes.iter().map(|&axis| map.dims[axis]).collect::<Vec<_>>());
        if map.dims.contains(&0) {
            totals.iter().for_each(|total| self.fill(&total.target, identity_of(total.reduction, total.target.dtype)));
            return Ok(());
        }
        let (results, len) = (count(&kept)?, count(folded)?);
        let lanes_are_adjacent = map.dims.iter().rposition(|&len| len > 1).is_none_or(|axis| folded.contains(&axis));
        let most_lanes = THREADS / if lanes_are_adjacent { 1 } else { results.min(COALESCED).next_power_of_two() };
        let lanes = len.div_ceil(RUN).next_power_of_two().min(most_lanes);
        let chunks = len.div_ceil(lanes * RUN);

        let (mut now, mut later) = (Vec::new(), Vec::new());
        for Total { reduction, value, target } in totals {
            let partial = self.parts_of(&target, chunks, value.dtype)?;
            later.push((partial.clone(), reduction, target));
            now.push(Total { reduction, value, target: partial });
        }
        let folded = folded.to_vec();
        self.launch(Kernel::Reduce(Reduce { map, kept, folded, lanes, lanes_are_adjacent, totals: now }));
        later.iter().try_for_each(|(parts, reduction, target)| self.join_parts(parts, *reduction, target))
    }

    /// Room for the target's value in several parts, along a new first axis. A single part is the target itself.
    pub(super) fn parts_of(&mut self, target: &View, parts: usize, dtype: DType) -> Result<View> {
        if parts == 1 { Ok(target.unsqueezed()) } else { self.allocate(dtype, &[&[parts], target.dims()].concat()) }
    }

    pub(super) fn join_parts(&mut self, parts: &View, reduction: Reduction, target: &View) -> Result<()> {
        if parts.dims()[0] == 1 {
            return Ok(());
        }
        self.reduce_into(target, parts.dims(), &[0], reduction, &Expr::load(parts))
    }

    pub(super) fn reduce_into(
        &mut self,
        target: &View,
        grid: &[usize],
        folded: &[usize],
        reduction: Reduction,
        value: &Expr,
    ) -> Result<()> {
        let total = Total { reduction, value: value.cast(value.dtype.widened()), target: target.clone() };
        self.reduce(Map { dims: grid.to_vec(), stores: Vec::new() }, folded, vec![total])
    }

    /// A new tensor, in which the folded axes have length 1.
    pub(super) fn reduction(&mut self, grid: &[usize], axes: Axes, reduction: Reduction, value: &Expr) -> Result<View> {
        let dims: Vec<_> = (0..grid.len()).map(|axis| if axes.contains(axis) { 1 } else { grid[axis] }).collect();
        let result = self.allocate(value.dtype, &dims)?;
        let target = result.select((0..grid.len()).filter(|&axis| !axes.contains(axis)));
        self.reduce_into(&target, grid, &axes.iter().collect::<Vec<_>>(), reduction, value)?;
        Ok(result)
    }

    pub(super) fn arg_reduce(&mut self, x: &View, extreme: Extreme, axis: usize) -> Result<View> {
        let reduction = if extreme == Extreme::Max { Reduction::Max } else { Reduction::Min };
        let (element, axes) = (Expr::load(x), Axes::one(axis));
        let extremes = self.reduction(x.dims(), axes, reduction, &element)?;
        let wins = element.is(CompareOp::Eq, Expr::load(&extremes)) | element.is_nan();
        let index = Expr::position(Layout::index_along(x.dims(), axis)).cast(DType::I64);
        let last = Expr::number(x.dims()[axis] as i64 - 1, DType::I64);
        self.reduction(x.dims(), axes, Reduction::Min, &last.unless(&wins, index))
    }

    pub(super) fn scan(&mut self, x: &View, reduction: Reduction, axis: usize) -> Result<View> {
        let result = self.allocate(x.dtype, x.dims())?;
        if x.is_empty() {
            return Ok(result);
        }
        let (source, last) = (x.with_axis_last(axis).widened(), x.layout.rank() - 1);
        let runs = x.dims()[axis].div_ceil(RUN);
        let mut carries = None;
        if runs > 1 {
            let target = self.allocate(source.dtype, &[&[runs], &source.dims()[..last]].concat())?;
            self.launch(Kernel::Reduce(Reduce {
                map: Map { dims: source.dims().to_vec(), stores: Vec::new() },
                kept: (0..last).collect(),
                folded: vec![last],
                lanes: 1,
                lanes_are_adjacent: false,
                totals: vec![Total { reduction, value: Expr::load(&source), target: target.clone() }],
            }));
            carries = Some(self.scan(&target, reduction, 0)?);
        }
        self.launch(Kernel::Scan(Scan { reduction, source, carries, target: result.with_axis_last(axis) }));
        Ok(result)
    }
}
