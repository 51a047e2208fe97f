//! Elementwise operations, alone or fused.

use pelton_ir::{Axes, DType, Distribution, Fused, Op, Result, lookup};

use super::{Planner, dims_of, no_kernel, type_of};
use crate::expr::{Expr, Term};
use crate::kernel::{Map, Store, Total};
use crate::{Layout, View};

impl Planner {
    pub(super) fn elementwise(&mut self, op: &Op, operands: &[View], dims: &[usize]) -> Result<View> {
        if let (Op::Binary(binary), [_, right]) = (op, operands)
            && op.can_fail_on_values(right.dtype)
            && !dims.contains(&0)
        {
            self.check_right_operand(*binary, right)?;
        }
        let operands: Vec<_> = operands.iter().map(Expr::load).collect();
        self.compute(dims, &Expr::apply(op, &operands.iter().collect::<Vec<_>>()))
    }

    pub(super) fn random(&mut self, kind: Distribution, state: &View, dtype: DType, dims: &[usize]) -> Result<View> {
        let [key, offset] = [0, 1].map(|index| Expr::load(&state.item(index)));
        let position = Expr::position(Layout::row_major(dims));
        self.compute(dims, &Expr::new(Term::Random(kind), &[&key, &offset, &position], dtype))
    }

    /// Elementwise steps of one shape, and then reductions or concatenations of their results.
    pub(super) fn fused(&mut self, fused: &Fused, operands: &[View]) -> Result<Vec<View>> {
        let types: Vec<_> = operands.iter().map(type_of).collect();
        let types = fused.value_types(&types.iter().collect::<Vec<_>>())?;
        let mut values: Vec<_> = operands.iter().map(Expr::load).collect();
        let mut grid = Vec::new();
        for step in fused.steps() {
            let (ty, inputs) = (&types[values.len()], step.inputs.iter().map(|&input| &values[input]));
            let value = lookup!(&step.op, {
                Op::Full { value, .. } => Expr::number(value.clone(), ty.dtype),
                Op::Reduce { .. } | Op::Concat { .. } => {
                    grid = dims_of(&types[step.inputs[0]].shape)?;
                    // No step reads it.
                    values[step.inputs[0]].clone()
                }
                op if op.is_elementwise() => {
                    grid = dims_of(&ty.shape)?;
                    Expr::apply(op, &inputs.collect::<Vec<_>>())
                }
            });
            values.push(value.ok_or_else(|| no_kernel(&step.op))?);
        }

        let (mut results, mut stores, mut totals, mut folded) = (Vec::new(), Vec::new(), Vec::new(), Axes::default());
        for &result in fused.results() {
            let (step, value) = (&fused.steps()[result - operands.len()], &values[result]);
            let target = self.allocate_as(&types[result])?;
            if let Op::Reduce { reduction, axes, .. } = step.op {
                let kept = (0..grid.len()).filter(|&axis| !axes.contains(axis)).map(|axis| grid[axis]);
                let target = target.with(Layout::row_major(&kept.collect::<Vec<_>>()));
                totals.push(Total { reduction, value: value.cast(value.dtype.widened()), target });
                folded = axes;
            } else if let Op::Concat { axis } = step.op {
                stores.extend(step.inputs.iter().enumerate().map(|(place, &part)| {
                    Store::new(&target.narrow(axis, place * grid[axis], grid[axis]), &values[part])
                }));
            } else {
                stores.push(Store::new(&target, value));
            }
            results.push(target);
        }
        match totals.is_empty() {
            true => self.map(&grid, stores),
            false => self.reduce(Map { dims: grid, stores }, &folded.iter().collect::<Vec<_>>(), totals)?,
        }
        Ok(results)
    }
}
