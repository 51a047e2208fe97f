//! The one path of every operation: check it, run it or trace it, and record it on the tape.

use std::sync::Arc;

use pelton_device::{Array, DeviceHandle, Launch};
use pelton_ir::{Few, Graph, NodeKind, Op, Outputs, Result, TensorType, bail, few, map_outputs};
use pelton_runtime::profile::{self, Category, Details};
use smallvec::SmallVec;

use crate::placement::{device_of, program_for};
use crate::{Tensor, autograd, mode, observe, recognize, side_thread, trace};

/// Applies a primitive to operands that suit it exactly.
pub(crate) fn apply(op: &Op, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    let device = match device_for(op, inputs) {
        Ok(device) => device,
        Err(mixed) => return apply(op, &side_thread::brought(inputs, mixed)?.iter().collect::<Vec<_>>()),
    };
    let (is_recorded, _span) = (is_recorded(inputs), span(op));
    if is_recorded
        && let Op::Composite(composite) = op
        && !autograd::has_rule(composite, inputs)
    {
        return replay(&composite.decompose(&types_of(inputs))?, inputs);
    }
    let mut outputs = evaluate(device, op, inputs)?;
    if is_recorded {
        autograd::record(op, inputs, &mut outputs)?;
    }
    if trace::is_active() {
        recognize::observe(op, inputs, &mut outputs[0]);
    }
    Ok(outputs)
}

/// The first result of [`apply`].
#[inline]
pub(crate) fn apply_one(op: &Op, inputs: &[&Tensor]) -> Result<Tensor> {
    let Some(device) = plain_device(op, inputs).filter(|_| !profile::is_on()) else {
        return Ok(apply(op, inputs)?.swap_remove(0));
    };
    match run_short(device, op, inputs)? {
        Some(array) => Ok(array.into()),
        None => Ok(prepare(device, op, inputs)?.start()?.swap_remove(0).into()),
    }
}

/// The device of an operation that needs nothing but running.
#[inline]
fn plain_device<'a>(op: &Op, inputs: &[&'a Tensor]) -> Option<&'a DeviceHandle> {
    if is_recorded(inputs) || trace::is_active() || observe::is_on() { None } else { device_for(op, inputs).ok() }
}

/// A trace is timed as a whole.
#[inline]
pub(crate) fn span(op: &Op) -> Option<profile::Timer> {
    (profile::is_on() && !trace::is_active())
        .then(|| profile::span(Category::Dispatch, || Details::named(op.name())))?
}

/// What only waits for its later operands does not mind where they are.
#[inline]
fn device_for<'a>(op: &Op, inputs: &[&'a Tensor]) -> Result<&'a DeviceHandle> {
    device_of(|| op.name(), if matches!(op, Op::After) { &inputs[..inputs.len().min(1)] } else { inputs })
}

#[inline]
pub(crate) fn is_recorded(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && mode::is_grad_enabled()
}

#[inline]
fn evaluate(device: &DeviceHandle, op: &Op, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    if trace::is_active() && !trace::folds(op, inputs) {
        return trace::push(NodeKind::Op(op.clone()), inputs, device);
    }
    if observe::is_on() {
        let outcome =
            prepare(device, op, inputs).and_then(Launch::start).map(|results| map_outputs(results, Tensor::from));
        return observe::operation(op, inputs, &outcome).and(outcome);
    }
    Ok(match run_short(device, op, inputs)? {
        Some(array) => Outputs::from_buf([array.into()]),
        None => map_outputs(prepare(device, op, inputs)?.start()?, Tensor::from),
    })
}

fn run_short(device: &DeviceHandle, op: &Op, inputs: &[&Tensor]) -> Result<Option<Arc<Array>>> {
    inputs.iter().try_for_each(|input| input.array().map(drop))?;
    few!(let arrays = inputs, |input| input.array().expect("none is traced"));
    pelton_device::run_short(device, op, arrays)
}

#[inline]
pub(crate) fn prepare<'a>(device: &'a DeviceHandle, op: &'a Op, inputs: &[&Tensor]) -> Result<Launch<'a>> {
    if device.is_host() || matches!(op, Op::After) {
        launch(device, op, inputs)
    } else {
        prepare_elsewhere(device, op, inputs)
    }
}

#[inline(never)]
fn prepare_elsewhere<'a>(device: &'a DeviceHandle, op: &'a Op, inputs: &[&Tensor]) -> Result<Launch<'a>> {
    let program = program_for(device, op, inputs)?;
    let inputs = inputs.iter().map(|input| input.detach().settled_on(device)).collect::<Result<Vec<_>>>()?;
    Ok(launch(device, op, &inputs.iter().collect::<Vec<_>>())?.through(program))
}

#[inline]
fn launch<'a>(device: &'a DeviceHandle, op: &'a Op, inputs: &[&Tensor]) -> Result<Launch<'a>> {
    Launch::new(device, op, &inputs.iter().map(|input| input.array()).collect::<Result<Few<_>>>()?)
}

#[inline]
fn types_of<'a>(inputs: &[&'a Tensor]) -> SmallVec<[&'a TensorType; 4]> {
    inputs.iter().map(|input| input.ty()).collect()
}

/// Applies a graph's nodes one by one, so that each is recorded.
pub(crate) fn replay(graph: &Graph, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    graph.interpret(inputs.iter().copied().cloned(), |node, operands| {
        let NodeKind::Op(op) = &node.kind else { bail!(Unsupported, "{} cannot be replayed", node.kind.name()) };
        apply(op, &operands.iter().collect::<Few<_>>())
    })
}

impl Tensor {
    /// All results of an operation, with no promotion and no autocast.
    pub fn primitive(op: &Op, operands: &[&Self]) -> Result<Outputs<Self>> {
        apply(op, operands)
    }

    /// All results of a composite, with no promotion and no autocast.
    pub fn composite(composite: pelton_ir::Composite, operands: &[&Self]) -> Result<Outputs<Self>> {
        apply(&composite.into(), operands)
    }

    /// The result of an operation without operands.
    pub fn made_on(device: &DeviceHandle, op: &Op) -> Result<Self> {
        let _span = span(op);
        let mut made = evaluate(device, op, &[])?.swap_remove(0);
        if trace::is_active() {
            recognize::observe(op, &[], &mut made);
        }
        Ok(made)
    }

    #[inline]
    pub(crate) fn then(&self, op: &Op) -> Result<Self> {
        apply_one(op, &[self])
    }

    /// Applies `op` to this tensor and `others`. Giving it up lets the result have its memory.
    pub(crate) fn absorb(self, op: &Op, others: &[&Self]) -> Result<Self> {
        let inputs: SmallVec<[_; 4]> = [&self].into_iter().chain(others.iter().copied()).collect();
        let Some(device) = plain_device(op, &inputs).cloned() else { return apply_one(op, &inputs) };
        let (_span, launch) = (span(op), prepare(&device, op, &inputs)?);
        drop(inputs);
        drop(self);
        Ok(launch.start()?.swap_remove(0).into())
    }
}
