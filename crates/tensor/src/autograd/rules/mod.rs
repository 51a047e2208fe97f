//! The derivative of each primitive, written in tensor operations so that it has derivatives itself.
//!
//! At a kink the result is PyTorch's. Only an operation's first result carries a gradient.

mod composite;
mod elementwise;
mod primitive;

use std::sync::Arc;

use pelton_ir::{Composite, Op, Result, TensorType, lookup};
use smallvec::SmallVec;

use super::node::{Cotangent, Cotangents, Edge, Node, Pull, Rule};
use crate::Tensor;
use crate::dispatch::apply_one;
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
    /// All inputs but the first, as in a product with a fixed matrix.
    AllButFirst,
}

/// How often a rule rounds. In half precision, a rule that rounds repeatedly is evaluated in float32.
#[derive(Clone, Copy)]
enum Rounding {
    Once,
    Repeatedly,
    /// A product rounds again where a gradient is summed to undo broadcasting.
    AsProduct,
    /// A quotient does too, and also in the gradient of the divisor.
    AsQuotient,
}

/// Without a rule, a composite is differentiated through its decomposition.
pub(crate) fn has_rule(composite: &Composite, inputs: &[&Tensor]) -> bool {
    // The rules give no gradients for attention's masks, for rotary tables, nor for a quantized matrix's scales.
    let fixed = lookup!(composite, {
        Composite::Attention { .. } => &inputs[inputs.len().min(3)..],
        Composite::Rotary { .. } => inputs.get(1..).unwrap_or_default(),
        Composite::QuantizedLinear { scheme, .. } => inputs.get(1..=scheme.parts()).unwrap_or_default(),
    });
    composite::reads(composite).is_some() && !fixed.unwrap_or_default().iter().any(|input| input.requires_grad())
}

pub(crate) fn record(op: &Op, inputs: &[&Tensor], outputs: &mut [Tensor]) -> Result<()> {
    if !outputs[0].dtype().is_float() {
        return Ok(());
    }
    let (reads, _) = primitive::needs(op);
    let mut step =
        RecordedOp { op: op.clone(), inputs: SmallVec::new(), results: SmallVec::new(), keeps_memory: false };
    for (position, input) in inputs.iter().enumerate() {
        let is_read = match reads {
            Reads::Nothing | Reads::Results => false,
            Reads::Inputs | Reads::InputsAndStatistics | Reads::Everything => true,
            Reads::OtherFactor => position < 2 && inputs[1 - position].requires_grad(),
            Reads::Divisor => position == 1 || inputs[1].requires_grad(),
            Reads::AllButFirst => position > 0,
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
struct RecordedOp {
    op: Op,
    inputs: SmallVec<[(TensorType, Option<Data>); 3]>,
    results: SmallVec<[Option<Data>; 1]>,
    /// Whether it keeps more than plain numbers, such as the count of a mean.
    keeps_memory: bool,
}

impl RecordedOp {
    /// Whether its rule rounds more than once, to give the gradients of the inputs that `needs` marks.
    fn has_partial_results(&self, needs: &[bool]) -> bool {
        let shape = |input: usize| &self.inputs[input].0.shape;
        let is_summed = |input: usize| needs[input] && shape(1 - input).check_broadcasts_to(shape(input)).is_err();
        match primitive::needs(&self.op).1 {
            Rounding::Once => false,
            Rounding::Repeatedly => true,
            Rounding::AsProduct => is_summed(0) || is_summed(1),
            Rounding::AsQuotient => is_summed(0) || needs[1],
        }
    }
}

impl Rule for RecordedOp {
    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents> {
        let grad = pull.grads[0].as_ref().expect("a node is visited for a gradient, and only its first result has one");
        let (dtype, mut step) = (grad.dtype(), Backward { step: self, pull, grad, widened: None });
        let widened = (dtype.is_half() && self.has_partial_results(pull.needs)).then(|| step.widen()).transpose()?;
        if let Some(widened) = &widened {
            (step.grad, step.widened) = (&widened.grad, Some(widened));
        }
        let mut grads = primitive::pull(&self.op, &step)?;
        for (grad, (ty, _)) in grads.iter_mut().zip(&self.inputs) {
            let Some(Cotangent::Dense(grad)) = grad else { continue };
            if widened.is_some() {
                *grad = grad.astype(dtype)?;
            }
            // In a trace, a rule may give a size as another input has it: equal, but not provably so.
            if *grad.shape() != ty.shape {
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
    step: &'a RecordedOp,
    pull: &'a Pull<'a>,
    grad: &'a Tensor,
    widened: Option<&'a Widened>,
}

/// What the rule of a half-precision step reads, in float32.
struct Widened {
    grad: Tensor,
    inputs: Vec<Option<Tensor>>,
    result: Option<Tensor>,
}

impl Backward<'_> {
    fn widen(&self) -> Result<Widened> {
        let widened = |x: Tensor| x.astype(x.dtype().widened());
        let inputs = self.step.inputs.iter().enumerate();
        let inputs = inputs.map(|(at, (_, data))| data.is_some().then(|| widened(self.input(at))).transpose());
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        // The saved result may have overflowed where the gradient does not, so it is computed again if it can be.
        let result = match inputs.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() {
            _ if self.step.results.is_empty() => None,
            Some(inputs) => Some(apply_one(&self.step.op, &inputs)?),
            None => Some(widened(self.result())?),
        };
        Ok(Widened { grad: widened(self.grad.clone())?, inputs, result })
    }

    fn ty(&self, input: usize) -> &TensorType {
        &self.step.inputs[input].0
    }

    fn input(&self, input: usize) -> Tensor {
        if let Some(widened) = self.widened.and_then(|widened| widened.inputs[input].clone()) {
            return widened;
        }
        let data = self.step.inputs[input].1.clone().expect("a rule reads only what its `Reads` names");
        Tensor { data, edge: self.pull.node.inputs[input].clone() }
    }

    fn inputs(&self) -> Vec<Tensor> {
        (0..self.step.inputs.len()).map(|input| self.input(input)).collect()
    }

    fn result(&self) -> Tensor {
        let widened = self.widened.and_then(|widened| widened.result.clone());
        widened.unwrap_or_else(|| self.pull.result(0, &self.side_result(0)))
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
