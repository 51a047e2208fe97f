//! Turns elementwise steps into a loop for the tile interpreter.

use pelton_ir::{Composite, DType, FusedStep, Op};
use pelton_kernels::fused::{Formula, Loop};
use smallvec::SmallVec;

use crate::kernel::Kernel;
use crate::ops::{cast, creation, elementwise, handles_half};

/// Whether an operation whose last operand has this dtype can be a step of a loop.
pub(super) fn is_elementwise(op: &Op, dtype: DType) -> bool {
    !op.can_fail_on_values(dtype) && elementwise::kernel(op, working_dtype(op, dtype)).is_some()
}

fn working_dtype(op: &Op, dtype: DType) -> DType {
    if dtype.is_half() && !handles_half(op) { dtype.widened() } else { dtype }
}

/// A value of the formula.
#[derive(Clone, Copy)]
struct Value {
    number: usize,
    dtype: DType,
}

pub(super) struct Lowering {
    formula: Formula,
    /// For each value of the fused operation, itself and, once a step has needed that, itself in float32.
    values: SmallVec<[(Value, Option<Value>); 24]>,
}

impl Lowering {
    pub fn new(operands: impl Iterator<Item = DType> + Clone) -> Self {
        let values = operands.clone().enumerate().map(|(number, dtype)| (Value { number, dtype }, None)).collect();
        Self { formula: Formula::new(operands.map(DType::bytes)), values }
    }

    /// Makes a value stand for itself in another dtype.
    pub fn convert(&mut self, value: usize, dtype: DType) {
        self.values[value] = (self.converted(self.values[value].0, dtype), None);
    }

    pub fn dtype(&self, value: usize) -> DType {
        self.values[value].0.dtype
    }

    /// Half precision is widened and rounded again at each step, just as when the step runs alone.
    pub fn push(&mut self, FusedStep { op, inputs }: &FusedStep) -> Option<()> {
        let value = if let Op::Full { value, ty } = op {
            let element = creation::element(value, ty.dtype).ok()?;
            Value { number: self.formula.constant(element, ty.dtype.bytes()), dtype: ty.dtype }
        } else {
            let dtype = self.dtype(*inputs.last()?);
            let working = working_dtype(op, dtype);
            let kernel = elementwise::kernel(op, working)?;
            let operand = |&input: &usize| if working == dtype { self.values[input].0 } else { self.widened(input) };
            let inputs: SmallVec<[_; 3]> = inputs.iter().map(operand).collect();
            if let Op::Cast(to)
            | Op::Composite(Composite::QuantizeBytes { dtype: to } | Composite::Requantize { dtype: to }) = *op
            {
                self.apply(kernel, &inputs, to)
            } else if matches!(op, Op::Compare(_)) {
                self.apply(kernel, &inputs, DType::Bool)
            } else {
                let result = self.apply(kernel, &inputs, working);
                self.converted(result, dtype)
            }
        };
        self.values.push((value, None));
        Some(())
    }

    pub fn finish(self, results: &[usize]) -> Option<Loop> {
        let results: SmallVec<[_; 8]> = results.iter().map(|&result| self.values[result].0.number).collect();
        self.formula.finish(&results)
    }

    fn apply(&mut self, kernel: Kernel, inputs: &[Value], dtype: DType) -> Value {
        let mut inputs: SmallVec<[_; 3]> = inputs.iter().map(|input| input.number).collect();
        if kernel.is_mirrored {
            inputs.reverse();
        }
        Value { number: self.formula.step(kernel.run, kernel.widths, &inputs), dtype }
    }

    fn converted(&mut self, value: Value, dtype: DType) -> Value {
        if value.dtype == dtype { value } else { self.apply(cast::kernel(value.dtype, dtype), &[value], dtype) }
    }

    fn widened(&mut self, value: usize) -> Value {
        let (narrow, known) = self.values[value];
        let wide = known.unwrap_or_else(|| self.converted(narrow, DType::F32));
        *self.values[value].1.insert(wide)
    }
}
