//! Maps that depend on totals along the last axis, such as softmax and the norms, each in one launch.

use pelton_ir::{Axes, Composite, NodeKind, Op, Result, error, lookup};

use super::{Planner, decomposition, resized};
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, RUN, Rows, Store, THREADS, Total, giving};
use crate::{View, count};

/// Longer rows are better shared among workgroups, unless there are so many that each has its own work.
const LONGEST: usize = 2 * RUN * THREADS;
const LONGEST_OF_MANY: (usize, usize) = (32 * RUN * THREADS, 256);
/// A thread should have a few elements, to be worth its part in the trees.
const ELEMENTS_PER_LANE: usize = 4;

impl Planner<'_> {
    /// The layouts of the row stores have the last axis too, with length 1.
    pub(super) fn along_rows(&mut self, map: Map, totals: Vec<Total>, row_stores: Vec<Store>) -> Result<()> {
        let last = map.dims.len() - 1;
        let (rows, len) = (count(&map.dims[..last]), map.dims[last]);
        if rows > 0 && len > 0 && len <= if rows < LONGEST_OF_MANY.1 { LONGEST } else { LONGEST_OF_MANY.0 } {
            let lanes = len.div_ceil(ELEMENTS_PER_LANE).next_power_of_two().min(THREADS);
            self.launch(Kernel::Rows(Rows { map, totals, row_stores, lanes }));
            return Ok(());
        }
        let mut known = Vec::new();
        for (reduction, value) in &totals {
            let value = giving(&known).of(value);
            known.push(Expr::load(&self.reduction(&map.dims, Axes::one(last), *reduction, &value)?));
        }
        self.map(Map::new(&resized(&map.dims, last, 1), row_stores).given(&known));
        self.map(map.given(&known));
        Ok(())
    }

    /// Reads the formula off the composite's decomposition.
    pub(super) fn as_rows(&mut self, composite: &Composite, operands: &[View]) -> Result<Vec<View>> {
        let (formula, mut totals) = (decomposition(composite, operands)?, Vec::new());
        let values = formula.interpret(operands.iter().map(Expr::load), |node, inputs| {
            let value = lookup!(&node.kind, {
                NodeKind::Op(Op::Full { value, ty }) => Expr::number(value.clone(), ty.dtype),
                NodeKind::Op(op) if op.is_elementwise() => Expr::apply(op, &Vec::from_iter(inputs)),
                // These only line a value up with the rows, as broadcasting does anyway.
                NodeKind::Op(Op::Reshape(_) | Op::Broadcast(_)) => inputs[0].clone(),
                NodeKind::Op(Op::Reduce { reduction, .. }) => {
                    totals.push((*reduction, inputs[0].clone()));
                    Expr::total(totals.len() - 1, inputs[0].dtype)
                }
            });
            let value = value.ok_or_else(|| error!(Unsupported, "{} does not work along rows", composite.name()))?;
            Ok([value].into())
        })?;

        let dims = operands[0].dims();
        let (mut results, mut stores, mut row_stores) = (Vec::new(), Vec::new(), Vec::new());
        for (&output, value) in formula.outputs().iter().zip(&values) {
            let target = self.allocate_as(formula.type_of(output).tensor()?)?;
            if target.dims() == dims { &mut stores } else { &mut row_stores }.push(Store::new(&target, value));
            results.push(target);
        }
        self.along_rows(Map::new(dims, stores), totals, row_stores).map(|()| results)
    }
}
