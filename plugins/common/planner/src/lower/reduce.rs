//! Reductions and scans. Long ones go level by level, each level folding chunks of the one before.

use pelton_ir::{Axes, CompareOp, DType, Extreme, Reduction, Result};

use super::Planner;
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, RUN, Reduce, Scan, Store, THREADS, Total, identity_of};
use crate::view::checked_count;
use crate::{View, count};

/// So many neighbouring threads should read neighbouring elements.
const COALESCED: usize = 16;
/// With fewer points than this the GPU has threads to spare, and each folds only so many.
const SMALL: (usize, usize) = (1 << 20, 4);
/// A thread folds up to so many, if that saves a level.
const LONGEST_RUN: usize = 2 * RUN;

impl Planner<'_> {
    /// Folds along some axes of the map's grid. The results have the other axes.
    pub(super) fn reduce(&mut self, map: Map, folded: &[usize], totals: Vec<Total>, results: Vec<Store>) -> Result<()> {
        let kept: Vec<_> = (0..map.dims.len()).filter(|axis| !folded.contains(axis)).collect();
        let dims = |axes: &[usize]| axes.iter().map(|&axis| map.dims[axis]).collect::<Vec<_>>();
        let results = Map::new(&dims(&kept), results);
        if map.dims.contains(&0) {
            let identity = |(reduction, value): &Total| Expr::number(identity_of(*reduction, value.dtype), value.dtype);
            self.map(results.given(&totals.iter().map(identity).collect::<Vec<_>>()));
            return Ok(());
        }
        let (result_count, len) = (checked_count(&results.dims)?, checked_count(&dims(folded))?);
        let lanes_are_adjacent = innermost_axis(&map.dims, &totals).is_none_or(|axis| folded.contains(&axis));
        let most_lanes = THREADS / if lanes_are_adjacent { 1 } else { result_count.min(COALESCED).next_power_of_two() };
        let run = if count(&map.dims) < SMALL.0 { SMALL.1 } else { RUN };
        let lanes = len.div_ceil(run).next_power_of_two().min(most_lanes);
        let chunks = if len <= lanes * LONGEST_RUN { 1 } else { len.div_ceil(lanes * RUN) };
        let (run, folded) = (len.div_ceil(chunks * lanes), folded.to_vec());
        let kinds: Vec<_> = totals.iter().map(|(reduction, value)| (*reduction, value.dtype)).collect();
        self.in_parts(chunks, &kinds, results, |results| {
            Kernel::Reduce(Reduce { map, kept, folded, lanes, run, lanes_are_adjacent, totals, results })
        })
    }

    /// Launches a kernel that makes each of these totals in several parts, and then joins those for the results. The
    /// kernel gets results with the parts as a new first axis.
    pub(super) fn in_parts(
        &mut self,
        parts: usize,
        totals: &[(Reduction, DType)],
        results: Map,
        kernel: impl FnOnce(Map) -> Kernel,
    ) -> Result<()> {
        let dims = [&[parts], &results.dims[..]].concat();
        if parts == 1 {
            self.launch(kernel(Map { dims, ..results }));
            return Ok(());
        }
        let partials = totals.iter().map(|&(_, dtype)| self.allocate(dtype, &dims)).collect::<Result<Vec<_>>>()?;
        let stores = partials.iter().enumerate().map(|(number, it)| Store::new(it, &Expr::total(number, it.dtype)));
        self.launch(kernel(Map::new(&dims, stores.collect())));
        let totals = totals.iter().zip(&partials).map(|(&(reduction, _), partial)| (reduction, Expr::load(partial)));
        self.reduce(Map::new(&dims, Vec::new()), &[0], totals.collect(), results.stores)
    }

    pub(super) fn reduce_into(
        &mut self,
        target: &View,
        grid: &[usize],
        folded: &[usize],
        reduction: Reduction,
        value: &Expr,
    ) -> Result<()> {
        let result = Store::new(target, &Expr::total(0, value.dtype.widened()));
        self.reduce(Map::new(grid, Vec::new()), folded, vec![(reduction, value.widened())], vec![result])
    }

    /// A new tensor, in which the folded axes have length 1.
    pub(crate) fn reduction(&mut self, grid: &[usize], axes: Axes, reduction: Reduction, value: &Expr) -> Result<View> {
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
        let index = Expr::index_along(x.dims(), axis).cast(DType::I64);
        let last = Expr::number(x.dims()[axis] as i64 - 1, DType::I64);
        self.reduction(x.dims(), axes, Reduction::Min, &last.unless(&wins, index))
    }

    pub(super) fn scan(&mut self, x: &View, reduction: Reduction, axis: usize) -> Result<View> {
        let result = self.allocate(x.dtype, x.dims())?;
        if x.is_empty() {
            return Ok(result);
        }
        let (source, last) = (x.with_axis_last(axis), x.layout.rank() - 1);
        let runs = x.dims()[axis].div_ceil(RUN);
        let mut carries = None;
        if runs > 1 {
            let target = self.allocate(x.dtype.widened(), &[&[runs], &source.dims()[..last]].concat())?;
            self.launch(Kernel::Reduce(Reduce {
                map: Map::new(source.dims(), Vec::new()),
                kept: (0..last).collect(),
                folded: vec![last],
                lanes: 1,
                run: RUN,
                lanes_are_adjacent: false,
                totals: vec![(reduction, Expr::load(&source).widened())],
                results: Map::new(target.dims(), vec![Store::new(&target, &Expr::total(0, target.dtype))]),
            }));
            carries = Some(self.scan(&target, reduction, 0)?);
        }
        self.launch(Kernel::Scan(Scan { reduction, source, carries, target: result.with_axis_last(axis) }));
        Ok(result)
    }
}

/// The axis along which the largest of the operands lies densest in memory.
fn innermost_axis(grid: &[usize], totals: &[Total]) -> Option<usize> {
    let largest = totals.iter().flat_map(|(_, value)| value.layouts(grid)).max_by_key(|it| it.extent().len())?;
    let moving = (0..grid.len()).filter(|&axis| grid[axis] > 1 && largest.strides[axis] != 0);
    moving.min_by_key(|&axis| largest.strides[axis].unsigned_abs())
}
