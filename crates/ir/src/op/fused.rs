//! Several operations that a provider runs as one.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Op;
use crate::encoding::{Decode, Encode, Reader, unknown};
use crate::{Outputs, Result, Scalar, TensorType, ensure};

/// One operation of a [`Fused`]. It has one result.
#[derive(Debug, Clone, PartialEq)]
pub struct FusedStep {
    pub op: Op,
    /// Values are numbered from 0: first the operands, then the result of each step.
    pub inputs: SmallVec<[usize; 3]>,
}

/// An operation that means the same as running its steps in order. They name no symbol, so it needs no binding.
#[derive(Debug, Clone, PartialEq)]
pub struct Fused {
    operands: usize,
    steps: Vec<FusedStep>,
    results: Vec<usize>,
}

impl Fused {
    pub fn new(operands: usize, steps: Vec<FusedStep>, results: Vec<usize>) -> Result<Self> {
        for (at, FusedStep { op, inputs }) in steps.iter().enumerate() {
            ensure!(Self::admits(op), Value, "{} cannot be a step of a fused operation", op.name());
            let is_defined = |&input: &usize| input < operands.saturating_add(at);
            ensure!(inputs.iter().all(is_defined), Value, "fused step {at} reads a later value");
        }
        let is_step = |&value: &usize| value.checked_sub(operands).is_some_and(|at| at < steps.len());
        ensure!(!results.is_empty() && results.iter().all(is_step), Value, "fused results must come from steps");
        Ok(Self { operands, steps, results })
    }

    /// Whether the operation can be a step, which must name no symbol.
    pub fn admits(op: &Op) -> bool {
        if let Op::Full { value, ty } = op {
            return ty.rank() == 0 && !matches!(value, Scalar::Size(_));
        }
        let is_product = matches!(op, Op::MatMul | Op::IntegerMatMul | Op::Conv(_) | Op::ConvTranspose { .. });
        let is_other = matches!(op, Op::Reduce { .. } | Op::Concat { .. } | Op::Permute(_) | Op::Composite(_));
        (op.is_elementwise() || is_product || is_other) && op.symbolic_size().is_none()
    }

    pub fn steps(&self) -> &[FusedStep] {
        &self.steps
    }

    /// The numbers of the values that it gives.
    pub fn results(&self) -> &[usize] {
        &self.results
    }

    /// The type of every value, by its number.
    pub fn value_types(&self, operands: &[&TensorType]) -> Result<Vec<TensorType>> {
        ensure!(operands.len() == self.operands, Value, "takes {} operands, not {}", self.operands, operands.len());
        let mut types = Vec::with_capacity(self.operands + self.steps.len());
        types.extend(operands.iter().map(|&ty| ty.clone()));
        for FusedStep { op, inputs } in &self.steps {
            let results = op.infer(&inputs.iter().map(|&input| &types[input]).collect::<SmallVec<[_; 3]>>())?;
            ensure!(results.len() == 1, Value, "{} has several results, so it cannot be fused", op.name());
            ensure!(!op.can_fail_on_values(results[0].dtype), Value, "{} can fail, so it cannot be fused", op.name());
            types.extend(results);
        }
        Ok(types)
    }

    pub(super) fn infer(&self, operands: &[&TensorType]) -> Result<Outputs<TensorType>> {
        let types = self.value_types(operands)?;
        Ok(self.results.iter().map(|&result| types[result].clone()).collect())
    }

    pub(super) fn multiply_adds(&self, operands: &[&TensorType]) -> usize {
        let Ok(types) = self.value_types(operands) else { return 0 };
        let work = |(step, result): (&FusedStep, _)| {
            let inputs: SmallVec<[_; 3]> = step.inputs.iter().map(|&input| &types[input]).collect();
            step.op.multiply_adds(&inputs, result)
        };
        self.steps.iter().zip(&types[self.operands..]).map(work).fold(0, usize::saturating_add)
    }

    /// Writes a line for each step. Operands are called `a0`, `a1` and so on, and the steps' results `t0`, `t1`.
    pub(crate) fn write_steps(&self, f: &mut fmt::Formatter<'_>, indent: &str) -> fmt::Result {
        let name = |&value: &usize| match value.checked_sub(self.operands) {
            Some(step) => format!("t{step}"),
            None => format!("a{value}"),
        };
        let names = |values: &[usize]| values.iter().map(name).collect::<Vec<_>>().join(", ");
        for (at, FusedStep { op, inputs }) in self.steps.iter().enumerate() {
            write!(f, "{indent}t{at} = {}({})", op.name(), names(inputs))?;
            if let Op::Cast(dtype) | Op::Full { ty: TensorType { dtype, .. }, .. } = op {
                write!(f, " {dtype}")?;
            }
            crate::graph::write_attributes(f, op)?;
            writeln!(f)?;
        }
        writeln!(f, "{indent}return {}", names(&self.results))
    }
}

/// Fused operations are free to change from release to release, so no file holds one.
impl Encode for Fused {
    fn write(&self, _: &mut Vec<u8>) {
        panic!("only a graph that no pass has changed has bytes")
    }
}

impl Decode for Arc<Fused> {
    fn read(_: &mut Reader<'_>) -> Result<Self> {
        Err(unknown("operation", "fused"))
    }
}
