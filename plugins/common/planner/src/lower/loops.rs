//! Elementwise operations, alone or fused.

use pelton_compiler::is_product;
use pelton_ir::{Axes, DType, Distribution, Fused, Op, Result, lookup};

use super::{Planner, dims_of, no_kernel, type_of};
use crate::expr::{Expr, Term};
use crate::kernel::{Map, Store};
use crate::{Layout, View};

impl Planner<'_> {
    pub(super) fn elementwise(&mut self, op: &Op, operands: &[View], dims: &[usize]) -> Result<View> {
        if let (Op::Binary(binary), [_, right]) = (op, operands)
            && op.can_fail_on_values(right.dtype)
            && !dims.contains(&0)
        {
            self.check_right_operand(*binary, right)?;
        }
        let operands: Vec<_> = operands.iter().map(|operand| self.load(operand)).collect();
        self.compute(dims, &Expr::apply(op, &operands.iter().collect::<Vec<_>>()))
    }

    /// Elementwise steps of one shape. They follow a product, or are followed by reductions or concatenations.
    pub(super) fn fused(&mut self, fused: &Fused, operands: &[View]) -> Result<Vec<View>> {
        let types: Vec<_> = operands.iter().map(type_of).collect();
        let types = fused.value_types(&types.iter().collect::<Vec<_>>())?;
        let mut values: Vec<_> = operands.iter().map(|operand| self.load(operand)).collect();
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
                op if is_product(op) => Expr::total(0, ty.dtype),
                op if op.is_elementwise() => {
                    grid = dims_of(&ty.shape)?;
                    Expr::apply(op, &inputs.collect::<Vec<_>>())
                }
            });
            values.push(value.ok_or_else(|| no_kernel(&step.op))?);
        }

        let (mut results, mut stores) = (Vec::new(), Vec::new());
        let (mut totals, mut of_totals, mut folded) = (Vec::new(), Vec::new(), Axes::default());
        for &result in fused.results() {
            let (step, value) = (&fused.steps()[result - operands.len()], &values[result]);
            let target = self.allocate_as(&types[result])?;
            if let Op::Reduce { reduction, axes, .. } = step.op {
                let kept = (0..grid.len()).filter(|&axis| !axes.contains(axis)).map(|axis| grid[axis]);
                let target = target.with(Layout::row_major(&kept.collect::<Vec<_>>()));
                of_totals.push(Store::new(&target, &Expr::total(totals.len(), value.dtype.widened())));
                totals.push((reduction, value.widened()));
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
        let (first, map) = (&fused.steps()[0], Map::new(&grid, stores));
        if is_product(&first.op) {
            self.product(&first.op, &operands[..first.inputs.len()], types[operands.len()].dtype, &map)?;
        } else if totals.is_empty() {
            self.map(map);
        } else {
            self.reduce(map, &folded.iter().collect::<Vec<_>>(), totals, of_totals)?;
        }
        Ok(results)
    }
}

/// The number that a state gives each position.
pub(super) fn random(distribution: Distribution, state: &View, dtype: DType, positions: Layout) -> Expr {
    let [key, offset] = [0, 1].map(|index| Expr::load(&state.item(index)));
    Expr::new(Term::Random(distribution), &[&key, &offset, &Expr::position(positions)], dtype)
}
