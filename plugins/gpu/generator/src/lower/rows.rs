//! Softmax and the norms over the last axis, each in one launch. The formula is read off the decomposition.

use pelton_ir::{Composite, NodeKind, Norm, Op, Result, TensorType, error, lookup};

use super::{Planner, type_of};
use crate::View;
use crate::expr::{Expr, Term};
use crate::kernel::{Kernel, Map, RUN, Rows, Store, THREADS};

/// Longer rows are better shared among workgroups, as the decomposition's reductions do.
const LONGEST: usize = 2 * RUN * THREADS;
/// A thread should have a few elements, to be worth its part in the trees.
const ELEMENTS_PER_LANE: usize = 4;

pub(super) fn suits(composite: &Composite, first_operand: &TensorType) -> bool {
    let len = first_operand.shape.last().and_then(|len| len.known().ok());
    let is_softmax = matches!(composite, Composite::Softmax { .. } | Composite::SoftmaxGrad { .. });
    (is_softmax || matches!(composite, Composite::Norm { norm: Norm::Layer | Norm::Rms, .. }))
        && len.is_some_and(|len| (1..=LONGEST).contains(&len))
}

impl Planner {
    pub(super) fn along_rows(&mut self, composite: &Composite, operands: &[View]) -> Result<Vec<View>> {
        let types: Vec<_> = operands.iter().map(type_of).collect();
        let formula = composite.decompose(&types.iter().collect::<Vec<_>>())?;
        let mut totals = Vec::new();
        let values = formula.interpret(operands.iter().map(Expr::load), |node, inputs| {
            let value = lookup!(&node.kind, {
                NodeKind::Op(Op::Full { value, ty }) => Expr::number(value.clone(), ty.dtype),
                NodeKind::Op(op) if op.is_elementwise() => Expr::apply(op, &Vec::from_iter(inputs)),
                // These only line a value up with the rows, as broadcasting does anyway.
                NodeKind::Op(Op::Reshape(_) | Op::Broadcast(_)) => inputs[0].clone(),
                NodeKind::Op(Op::Reduce { reduction, .. }) => {
                    totals.push((*reduction, inputs[0].clone()));
                    Expr::new(Term::RowTotal(totals.len() - 1), &[], inputs[0].dtype)
                }
            });
            let value = value.ok_or_else(|| error!(Unsupported, "{} does not work along rows", composite.name()))?;
            Ok([value].into())
        })?;

        let dims = operands[0].dims().to_vec();
        let (mut results, mut stores, mut row_stores) = (Vec::new(), Vec::new(), Vec::new());
        for (&output, value) in formula.outputs().iter().zip(&values) {
            let target = self.allocate_as(formula.type_of(output).tensor()?)?;
            if target.dims() == dims { &mut stores } else { &mut row_stores }.push(Store::new(&target, value));
            results.push(target);
        }
        if !operands[0].is_empty() {
            let lanes = dims[dims.len() - 1].div_ceil(ELEMENTS_PER_LANE).next_power_of_two().min(THREADS);
            self.launch(Kernel::Rows(Rows { map: Map { dims, stores }, totals, row_stores, lanes }));
        }
        Ok(results)
    }
}
