//! The one path of every operation: check it, run it or trace it, and record it on the tape.

use std::sync::Arc;

use pelton_device::{Array, DeviceHandle, Launch};
use pelton_ir::{Few, Graph, NodeKind, Op, Outputs, Result, TensorType, bail, map_outputs};
use smallvec::SmallVec;

use crate::{Tensor, autograd, default_device, mode, recognize, trace};

/// Applies a primitive to operands that suit it exactly.
pub(crate) fn apply(op: &Op, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    let is_recorded = is_recorded(inputs);
    if is_recorded
        && let Op::Composite(composite) = op
        && !autograd::has_rule(*composite, inputs)
    {
        return replay(&composite.decompose(&types_of(inputs))?, inputs);
    }
    let mut outputs = evaluate(op, inputs)?;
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
    if is_recorded(inputs) || trace::is_active() {
        return Ok(apply(op, inputs)?.swap_remove(0));
    }
    let device = common_device(op, inputs)?;
    match run_short(device, op, inputs)? {
        Some(array) => Ok(array.into()),
        None => Ok(prepare(device, op, inputs)?.start()?.swap_remove(0).into()),
    }
}

#[inline]
pub(crate) fn is_recorded(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && mode::is_grad_enabled()
}

#[inline]
fn evaluate(op: &Op, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    let device = common_device(op, inputs)?;
    if trace::is_active() && !trace::folds(op, inputs) {
        return trace::push(NodeKind::Op(op.clone()), inputs, device);
    }
    Ok(match run_short(device, op, inputs)? {
        Some(array) => Outputs::from_buf([array.into()]),
        None => map_outputs(prepare(device, op, inputs)?.start()?, Tensor::from),
    })
}

fn run_short(device: &DeviceHandle, op: &Op, inputs: &[&Tensor]) -> Result<Option<Arc<Array>>> {
    let mut arrays = Few::new();
    for input in inputs {
        arrays.push(input.array()?);
    }
    pelton_device::run_short(device, op, &arrays)
}

#[inline]
pub(crate) fn prepare<'a>(device: &'a DeviceHandle, op: &'a Op, inputs: &[&Tensor]) -> Result<Launch<'a>> {
    Launch::new(device, op, &inputs.iter().map(|input| input.array()).collect::<Result<Few<_>>>()?)
}

#[inline]
pub(crate) fn common_device<'a>(op: &Op, inputs: &[&'a Tensor]) -> Result<&'a DeviceHandle> {
    let Some(device) = inputs.first().map(|input| input.device()) else { return default_device() };
    match inputs.iter().find(|input| input.device() != device) {
        Some(other) => bail!(Runtime, "{}: got tensors on both {device} and {}", op.name(), other.device()),
        None => Ok(device),
    }
}

#[inline]
fn types_of<'a>(inputs: &[&'a Tensor]) -> SmallVec<[&'a TensorType; 4]> {
    inputs.iter().map(|input| input.ty()).collect()
}

/// Applies a decomposition's nodes one by one, so that each is recorded.
fn replay(graph: &Graph, inputs: &[&Tensor]) -> Result<Outputs<Tensor>> {
    let mut values: Vec<Option<Tensor>> = vec![None; graph.value_count()];
    graph.inputs().iter().zip(inputs).for_each(|(value, &input)| values[value.index()] = Some(input.clone()));
    for node in graph.nodes() {
        let NodeKind::Op(op) = &node.kind else { bail!(Unsupported, "a decomposition holds {}", node.kind.name()) };
        let results = apply(op, &node.inputs.iter().flat_map(|value| &values[value.index()]).collect::<Vec<_>>())?;
        node.outputs.iter().zip(results).for_each(|(value, result)| values[value.index()] = Some(result));
    }
    Ok(graph.outputs().iter().filter_map(|value| values[value.index()].clone()).collect())
}

impl Tensor {
    #[inline]
    pub(crate) fn then(&self, op: &Op) -> Result<Self> {
        apply_one(op, &[self])
    }

    /// Applies `op` to this tensor and `others`. Giving it up lets the result have its memory.
    pub(crate) fn absorb(self, op: &Op, others: &[&Self]) -> Result<Self> {
        let inputs: SmallVec<[_; 4]> = [&self].into_iter().chain(others.iter().copied()).collect();
        if is_recorded(&inputs) || trace::is_active() {
            return apply_one(op, &inputs);
        }
        let device = common_device(op, &inputs)?.clone();
        let launch = prepare(&device, op, &inputs)?;
        drop(inputs);
        drop(self);
        Ok(launch.start()?.swap_remove(0).into())
    }
}
