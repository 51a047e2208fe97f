//! Softmax and the norms over the last axis, each in one launch. The formula is read off the decomposition.

use pelton_ir::{Composite, NodeKind, Norm, Op, Result, TensorType, error, lookup};

use super::{Planner, dims_of, type_of};
use crate::View;
use crate::expr::{Expr, Term};
use crate::kernel::{Kernel, Map, RUN, Rows, Store, THREADS};

/// Longer rows are better shared among workgroups, as the decomposition's reductions do.
const LONGEST: usize = 2 * RUN * THREADS;
/// A thread should have a few elements, to be worth its part in the trees.
const ELEMENTS_PER_LANE: usize = 4;

pub(super) fn suits(composite: Composite, first_operand: &TensorType) -> bool {
    let len = first_operand.shape.last().and_then(|len| len.known().ok());
    let is_softmax = matches!(composite, Composite::Softmax { .. } | Composite::SoftmaxGrad { .. });
    (is_softmax || matches!(composite, Composite::Norm { norm: Norm::Layer | Norm::Rms, .. }))
        && len.is_some_and(|len| (1..=LONGEST).contains(&len))
}

impl Planner {
    pub(super) fn along_rows(&mut self, composite: Composite, operands: &[View]) -> Result<Vec<View>> {
        let types: Vec<_> = operands.iter().map(type_of).collect();
        let formula = composite.decompose(&types.iter().collect::<Vec<_>>())?;
        let (mut values, mut totals) = (vec![None; formula.value_count()], Vec::new());
        for (input, operand) in formula.inputs().iter().zip(operands) {
            values[input.index()] = Some(Expr::load(operand));
        }
        for node in formula.nodes() {
            let inputs: Vec<_> = node.inputs.iter().flat_map(|input| &values[input.index()]).collect();
            let value = lookup!(&node.kind, {
                NodeKind::Op(Op::Full { value, ty }) => Expr::number(value.clone(), ty.dtype),
                NodeKind::Op(op) if op.is_elementwise() => Expr::apply(op, &inputs),
                // These only line a value up with the rows, as broadcasting does anyway.
                NodeKind::Op(Op::Reshape(_) | Op::Broadcast(_)) => inputs[0].clone(),
                NodeKind::Op(Op::Reduce { reduction, .. }) => {
                    totals.push((*reduction, inputs[0].clone()));
                    Expr::new(Term::RowTotal(totals.len() - 1), &[], inputs[0].dtype)
                }
            });
            let value = value.ok_or_else(|| error!(Unsupported, "{} does not work along rows", composite.name()))?;
            values[node.outputs[0].index()] = Some(value);
        }

        let dims = operands[0].dims().to_vec();
        let (mut results, mut stores, mut row_stores) = (Vec::new(), Vec::new(), Vec::new());
        for &output in formula.outputs() {
            let value = values[output.index()].as_ref().expect("values precede their uses");
            let target = self.allocate(value.dtype, &dims_of(&formula.type_of(output).tensor()?.shape)?)?;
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
