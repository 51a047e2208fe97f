//! Recording a compiled call as one step of the eager tape.

use std::sync::Arc;

use pelton_ir::{Result, bail};

use super::Boundary;
use crate::autograd::{self, Pull};
use crate::{Handle, Tensor, mode};

/// A function that computes the results of a call again, eagerly and from the same handles.
pub type Rerun = Box<dyn Fn() -> Result<Vec<Tensor>> + Send + Sync>;

/// The gradient of each differentiable output. An output that has no gradient gets zeros.
pub type Seeds<'a> = &'a mut dyn Iterator<Item = Result<Tensor>>;

impl Boundary {
    /// Puts the differentiable outputs of a call on the tape. `values` are what the handles held before the call, and
    /// `run_backward` gives a gradient for each of them that requires one.
    pub fn record(
        &self,
        handles: &[Handle],
        values: Vec<Tensor>,
        outputs: &mut [Tensor],
        rerun: Option<Rerun>,
        run_backward: impl Fn(Seeds<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) {
        let (positions, autocast) = (self.differentiable.clone(), mode::autocast());
        let mut tracked: Vec<_> = positions.iter().map(|&at| outputs[at].clone()).collect();
        let types: Vec<_> = tracked.iter().map(|output| output.ty().clone()).collect();
        let inputs: Vec<_> = values.iter().filter(|value| value.requires_grad()).cloned().collect();
        let readings: Vec<_> = handles.iter().map(|handle| Arc::downgrade(handle.target())).zip(values).collect();
        let rerun = rerun.filter(|_| positions.iter().all(|&at| at < self.fallbacks.len()));

        autograd::record_custom(&inputs.iter().collect::<Vec<_>>(), &mut tracked, move |pull: &Pull<'_>| {
            if !mode::is_grad_enabled() && !pull.looks_inside() {
                let given = pull.grads.iter().cloned().chain(std::iter::repeat(None)).zip(&types);
                let mut seeds = given.map(|(seed, ty)| seed.map_or_else(|| Tensor::full(ty.clone(), 0), Ok));
                let mut grads = run_backward(&mut seeds)?;
                grads.resize(pull.needs.len(), None);
                return Ok(grads);
            }
            // The compiled backward pass is one opaque step. A second derivative, or the gradient of one result by
            // another, therefore needs the tape of an eager run.
            let Some(rerun) = &rerun else {
                bail!(
                    Unsupported,
                    "a compiled function that leaves differentiable state or rebinds an attribute has no second \
                     derivative, and no gradient of one result by another; call the function without jit"
                );
            };
            let differentiable = || {
                let results = rerun()?;
                Ok(positions.iter().filter_map(|&at| results.get(at).cloned()).collect())
            };
            autograd::recompute(&differentiable, readings.clone(), autocast, &types, pull)
        });
        for ((&at, &is_interior), output) in self.differentiable.iter().zip(&self.interior).zip(tracked) {
            if is_interior {
                output.mark_interior();
            }
            outputs[at] = output;
        }
    }
}
