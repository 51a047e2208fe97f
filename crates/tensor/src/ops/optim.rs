//! An optimizer's step over all of its weights, which happens whole or not at all.

use pelton_ir::{CompareOp, Composite, Op, Result, TensorType, ensure};
use pelton_runtime::sync::uninterrupted;
use smallvec::SmallVec;

use crate::placement::device_of;
use crate::{Handle, Tensor, observe, side_thread, trace};

/// Weights that share an optimizer, which is [`Composite::Adam`] or [`Composite::Sgd`], and its settings.
pub struct ParameterGroup<'a> {
    pub optimizer: Composite,
    pub settings: Tensor,
    pub parameters: Vec<Parameter<'a>>,
}

pub struct Parameter<'a> {
    pub weight: &'a Handle,
    /// A float32 copy of a half-precision weight. It collects the updates that are too small to change the weight.
    pub master: Option<&'a Handle>,
    /// The optimizer's operands between the weight and the gradient: the moments, and Adam's count of steps.
    pub state: SmallVec<[&'a Handle; 4]>,
    pub grad: Tensor,
}

/// Updates every weight and its state, in place and off the tape.
///
/// Nothing changes if the call returns an error, or if any gradient turns out to have failed.
pub fn optimizer_step(groups: &[ParameterGroup<'_>]) -> Result<()> {
    let parameters = || groups.iter().flat_map(|group| &group.parameters);
    for group in groups {
        group.parameters.iter().try_for_each(|parameter| parameter.check(group))?;
    }
    let Some(first) = parameters().next() else { return Ok(()) };
    if !trace::is_active() {
        pelton_device::raise_unseen_at_step(first.weight.id())?;
    }
    // A step that has begun cannot be interrupted, so it waits for room in the queue before it begins.
    first.grad.device().stream().ticket()?;
    // An observer, such as `detect_anomaly`, may refuse any operation's result.
    let saved: Vec<_> = match observe::is_on() {
        true => parameters().flat_map(Parameter::handles).map(|handle| (handle, handle.get())).collect(),
        false => Vec::new(),
    };
    let grads: Vec<_> = parameters().map(|parameter| &parameter.grad).collect();
    let grads_succeeded = groups[0].settings.after(&grads)?;
    uninterrupted(|| groups.iter().try_for_each(|group| group.update(&grads_succeeded)))
        .inspect_err(|_| saved.into_iter().for_each(|(handle, value)| drop(handle.store(value))))
}

impl ParameterGroup<'_> {
    fn update(&self, condition: &Tensor) -> Result<()> {
        for on_one_device in self.parameters.chunk_by(|a, b| a.grad.device() == b.grad.device()) {
            let settings = self.settings.to_device(on_one_device[0].grad.device())?.after(&[condition])?;
            on_one_device.iter().try_for_each(|parameter| parameter.update(self.optimizer.clone(), &settings))?;
        }
        Ok(())
    }
}

impl Parameter<'_> {
    fn handles(&self) -> impl Iterator<Item = &Handle> {
        [self.weight].into_iter().chain(self.master).chain(self.state.iter().copied())
    }

    /// The handles that the optimizer's kernel updates.
    fn operands(&self) -> impl Iterator<Item = &Handle> {
        [self.master.unwrap_or(self.weight)].into_iter().chain(self.state.iter().copied())
    }

    /// Raises what [`Parameter::update`] would.
    fn check(&self, group: &ParameterGroup<'_>) -> Result<()> {
        let (name, weight) = (group.optimizer.name(), self.weight.get());
        let (given, needed) = (self.grad.ty(), weight.ty());
        ensure!(given.dtype == needed.dtype, DType, "{name}: a weight of {needed} has a gradient of {given}");
        self.handles().try_for_each(|handle| handle.off_tape().check_writable())?;
        let operands: SmallVec<[_; 5]> = self.operands().map(Handle::get).collect();
        // A side thread brings operands to its own device.
        let grad = side_thread::device().is_none().then_some(&self.grad);
        device_of(|| name, &operands.iter().chain([&weight]).chain(grad).collect::<SmallVec<[_; 7]>>())?;
        let grad = TensorType::new(operands[0].dtype(), self.grad.shape().clone());
        let types: SmallVec<[_; 7]> = operands.iter().map(Tensor::ty).chain([&grad, group.settings.ty()]).collect();
        Op::from(group.optimizer.clone()).infer(&types).map(drop)
    }

    fn update(&self, optimizer: Composite, settings: &Tensor) -> Result<()> {
        let operands: SmallVec<[_; 5]> = self.operands().map(Handle::off_tape).collect();
        let operands: SmallVec<[_; 5]> = operands.iter().collect();
        let apply = |grad| Handle::update_all(&operands, true, &optimizer.into(), &[grad, settings], |_| {});
        let (Some(_), master) = (self.master, operands[0]) else { return apply(&self.grad) };
        let weight = self.weight.off_tape();
        master.assign(&reconciled(&master.get(), &weight.get())?)?;
        apply(&self.grad.detach().astype(master.peek(Tensor::dtype))?)?;
        weight.assign(&master.get())
    }
}

/// The master copy where it still rounds to the weight, and the weight where something else has changed that.
fn reconciled(master: &Tensor, weight: &Tensor) -> Result<Tensor> {
    master.unless(&master.astype(weight.dtype())?.compare(CompareOp::Ne, weight)?, weight)
}
