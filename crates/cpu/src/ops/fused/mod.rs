//! Fused operations.

mod launch;
pub(crate) mod lower;
mod product;

use std::ops::Range;

use pelton_compiler::LoopRules;
use pelton_ir::{DType, Fused, FusedStep, Op, Outputs, Result, TensorType};
use pelton_kernels::fused::MOST_OPERANDS;
use smallvec::SmallVec;

use self::launch::Launch;
use self::product::Recipe;
use super::{cast, type_of};
use crate::map::SMALL;
use crate::view::{Operand, View};

pub(crate) const LOOP_RULES: LoopRules = LoopRules {
    is_elementwise: lower::is_elementwise,
    can_reduce: |reduction, dtype| launch::fold(reduction, dtype).is_some(),
    most_streams: MOST_OPERANDS,
    most_nodes: 32,
};

/// How a fused operation runs. A program keeps it, since working it out costs as much as a small loop.
pub(crate) enum FusedPlan {
    Product(Box<Recipe>),
    Loop(Box<Launch>),
    StepByStep,
}

impl FusedPlan {
    pub fn new(fused: &Fused, operands: &[Operand<'_>]) -> Self {
        let product = Recipe::new(fused, operands).map(Box::new).map(Self::Product);
        product.or_else(|| Launch::new(fused, operands).map(Box::new).map(Self::Loop)).unwrap_or(Self::StepByStep)
    }

    /// It was made for this operation and these dtypes, but perhaps for other sizes or strides.
    pub fn run(&self, fused: &Fused, operands: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
        match self {
            Self::Product(recipe) => recipe.run(fused, operands, results),
            Self::Loop(launch) if launch.suits(operands) => launch.run(fused, operands, results),
            _ => match Launch::new(fused, operands) {
                Some(launch) => launch.run(fused, operands, results),
                None => step_by_step(fused, operands),
            },
        }
    }
}

/// Runs a large elementwise operation or a reduction on half precision without widening all of it at once, if it can.
pub(super) fn widened_by_tiles(
    op: &Op,
    operands: &[Operand<'_>],
    result: &TensorType,
) -> Option<Result<Outputs<View>>> {
    let step = |op: &Op, inputs: Range<usize>| FusedStep { op: op.clone(), inputs: inputs.collect() };
    let (steps, dtype) = if operands.iter().all(|operand| operand.len() <= SMALL) {
        return None;
    } else if matches!(op, Op::Reduce { .. }) {
        (vec![step(&Op::Cast(DType::F32), 0..1), step(op, 1..2)], DType::F32)
    } else {
        op.is_elementwise().then(|| (vec![step(op, 0..operands.len())], result.dtype))?
    };
    let last = operands.len() + steps.len() - 1;
    let fused = Fused::new(operands.len(), steps, vec![last]).ok()?;
    let outputs =
        Launch::new(&fused, operands)?.run(&fused, operands, &[&TensorType::new(dtype, result.shape.clone())]);
    Some(outputs.and_then(|outputs| outputs.iter().map(|output| cast::converted(output, result.dtype)).collect()))
}

/// Runs a product in half precision, and rounds each block of its sums while that is in cache.
pub(super) fn rounded_product(op: &Op, factors: &[Operand<'_>], result: &TensorType) -> Result<Outputs<View>> {
    let step = FusedStep { op: op.clone(), inputs: (0..factors.len()).collect() };
    let fused = Fused::new(factors.len(), vec![step], vec![factors.len()])?;
    Recipe::new(&fused, factors).expect("any product has a recipe").run(&fused, factors, &[result])
}

/// What a fused operation means, and how it runs where there is no kernel for the whole of it.
pub(super) fn step_by_step(fused: &Fused, operands: &[Operand<'_>]) -> Result<Outputs<View>> {
    let types: Vec<_> = operands.iter().map(|operand| type_of(operand, operand.dtype)).collect();
    let types = fused.value_types(&types.iter().collect::<Vec<_>>())?;
    let mut values: Vec<_> = operands.iter().map(|operand| View::clone(operand)).collect();
    for FusedStep { op, inputs } in fused.steps() {
        let inputs: SmallVec<[_; 3]> = inputs.iter().map(|&input| Operand::lent(&values[input])).collect();
        let result = super::run(op, &inputs, &[&types[values.len()]])?;
        drop(inputs);
        values.extend(result);
    }
    Ok(fused.results().iter().map(|&result| values[result].clone()).collect())
}
