//! The derivative of each primitive, written in tensor operations so that it has derivatives itself.
//!
//! At a kink the result is PyTorch's. Only an operation's first result carries a gradient.

mod composite;
mod elementwise;
mod structural;

use std::sync::Arc;

use pelton_ir::{Composite, Op, Result, TensorType};
use smallvec::SmallVec;

use super::node::{Cotangent, Cotangents, Edge, Node, Pull, Rule};
use crate::Tensor;
use crate::tensor::Data;

/// What a rule reads. All else is free to go as soon as the forward pass is done with it.
#[derive(Clone, Copy, PartialEq)]
enum Reads {
    Nothing,
    Inputs,
    Results,
    Everything,
    /// All but the first result.
    InputsAndStatistics,
    /// A product's: each of the first two inputs, if the other one needs a gradient.
    OtherFactor,
    /// The divisor, and the dividend if the divisor needs a gradient.
    Divisor,
    Indices,
}

/// Without a rule, a composite is differentiated through its decomposition.
pub(crate) fn has_rule(composite: Composite, inputs: &[&Tensor]) -> bool {
    match composite {
        Composite::Attention { .. } => !inputs.get(3).is_some_and(|mask| mask.requires_grad()),
        _ => composite::reads(composite).is_some(),
    }
}

pub(crate) fn record(op: &Op, inputs: &[&Tensor], outputs: &mut [Tensor]) -> Result<()> {
    if !outputs[0].dtype().is_float() {
        return Ok(());
    }
    let reads = match op {
        Op::Unary(op) => elementwise::unary_reads(*op),
        Op::Binary(op) => elementwise::binary_reads(*op),
        Op::Composite(composite) => composite::reads(*composite).unwrap_or(Reads::Nothing),
        _ => structural::reads(op),
    };
    let mut step = Step { op: op.clone(), inputs: SmallVec::new(), results: SmallVec::new(), keeps_memory: false };
    for (position, input) in inputs.iter().enumerate() {
        let is_read = match reads {
            Reads::Nothing | Reads::Results => false,
            Reads::Inputs | Reads::InputsAndStatistics | Reads::Everything => true,
            Reads::OtherFactor => position < 2 && inputs[1 - position].requires_grad(),
            Reads::Divisor => position == 1 || inputs[1].requires_grad(),
            Reads::Indices => !input.dtype().is_float(),
        };
        step.keeps_memory |= is_read && (input.rank() > 0 || input.requires_grad());
        step.inputs.push((input.ty().clone(), if is_read { Some(input.unshared()?.data) } else { None }));
    }
    if matches!(reads, Reads::Results | Reads::InputsAndStatistics | Reads::Everything) {
        step.keeps_memory = true;
        step.results.extend(outputs.iter().map(|output| Some(output.data.clone())));
        step.results[0].take_if(|_| reads == Reads::InputsAndStatistics);
    }
    outputs[0].edge = Some(Edge { node: Node::with_rule(inputs, Arc::new(step)), output: 0 });
    Ok(())
}

/// A recorded primitive.
struct Step {
    op: Op,
    inputs: SmallVec<[(TensorType, Option<Data>); 3]>,
    results: SmallVec<[Option<Data>; 1]>,
    /// Whether it keeps more than plain numbers, such as the count of a mean.
    keeps_memory: bool,
}

impl Rule for Step {
    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents> {
        let grad = pull.grads[0].as_ref().expect("a node is visited for a gradient, and only its first result has one");
        let step = Backward { step: self, pull, grad };
        let mut grads = match &self.op {
            Op::Unary(op) => step.each(|_| elementwise::unary(*op, &step)),
            Op::Binary(op) => step.each(|input| elementwise::binary(*op, &step, input)?.sum_to(&step.ty(input).shape)),
            Op::Composite(composite) => composite::pull(*composite, &step),
            op => structural::pull(op, &step),
        }?;
        // In a trace, a rule may give a size as another input has it: equal, but not provably so.
        for (grad, (ty, _)) in grads.iter_mut().zip(&self.inputs) {
            if let Some(Cotangent::Dense(grad)) = grad
                && *grad.shape() != ty.shape
            {
                *grad = grad.reshape(ty.shape.clone())?;
            }
        }
        Ok(grads)
    }

    fn keeps_memory(&self) -> bool {
        self.keeps_memory
    }
}

/// A step as its rule sees it.
struct Backward<'a> {
    step: &'a Step,
    pull: &'a Pull<'a>,
    grad: &'a Tensor,
}

impl Backward<'_> {
    fn ty(&self, input: usize) -> &TensorType {
        &self.step.inputs[input].0
    }

    fn input(&self, input: usize) -> Tensor {
        let data = self.step.inputs[input].1.clone().expect("a rule reads only what its `Reads` names");
        Tensor { data, edge: self.pull.node.inputs[input].clone() }
    }

    fn inputs(&self) -> Vec<Tensor> {
        (0..self.step.inputs.len()).map(|input| self.input(input)).collect()
    }

    fn result(&self) -> Tensor {
        self.pull.result(0, &self.side_result(0))
    }

    /// One that carries no gradient, such as a statistic.
    fn side_result(&self, output: usize) -> Tensor {
        self.step.results[output].clone().expect("a rule reads only what its `Reads` names").into()
    }

    fn zeros(&self, input: usize) -> Result<Tensor> {
        self.grad.full_beside(self.ty(input).clone(), 0)
    }

    /// Calls `gradient` for each input that needs one.
    fn each(&self, gradient: impl Fn(usize) -> Result<Tensor>) -> Result<Cotangents> {
        let mut cotangents = Cotangents::new();
        for (input, &needed) in self.pull.needs.iter().enumerate() {
            cotangents.push(if needed { Some(Cotangent::Dense(gradient(input)?)) } else { None });
        }
        Ok(cotangents)
    }
}
