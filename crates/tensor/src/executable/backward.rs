//! A compiled call as one step of the eager tape.

use std::sync::Arc;

use pelton_device::{DeviceHandle, Host, ProgramLaunch, Token};
use pelton_ir::{Bindings, Result, Symbol, TensorType, bail};

use super::compiled::{Compiled, Target};
use super::{Call, Executable};
use crate::autograd::{self, Pull};
use crate::collective::Communicator;
use crate::{Tensor, mode};

pub(crate) struct Backward {
    /// The outputs that carry a gradient.
    pub outputs: Vec<usize>,
    /// For each of those, whether another is computed from it.
    pub interior: Vec<bool>,
    /// An error in tracing it matters only if somebody asks for the gradient.
    pub graph: Result<BackwardGraph>,
}

/// Takes the forward graph's last outputs and then a gradient for each differentiable one.
pub(crate) struct BackwardGraph {
    pub(super) compiled: Compiled,
    /// The symbols whose values are the first residuals.
    pub(super) measured: Vec<Symbol>,
    /// For each port that requires a gradient, whether the graph gives one.
    pub(super) gives: Vec<bool>,
}

impl BackwardGraph {
    pub fn new(compiled: Compiled, measured: Vec<Symbol>, gives: Vec<bool>) -> Self {
        Self { compiled, measured, gives }
    }

    /// A seed that is missing counts as zeros of its type. `homes` has the device of each port that requires a gradient.
    fn run(
        &self,
        device: &DeviceHandle,
        homes: &[DeviceHandle],
        mut bindings: Bindings,
        host: Arc<dyn Host + Send>,
        residuals: &[Tensor],
        seeds: impl Iterator<Item = (Option<Tensor>, TensorType)>,
    ) -> Result<(Vec<Option<Tensor>>, Token)> {
        for (symbol, count) in self.measured.iter().zip(residuals) {
            bindings.insert(symbol.clone(), count.item()?);
        }
        let seeds = seeds.map(|(seed, ty)| seed.map_or_else(|| Tensor::full(ty, 0), Ok));
        let operands = residuals.iter().cloned().map(Ok).chain(seeds).map(|operand| Ok(operand?.array()?.clone()));
        let operands: Vec<_> = operands.collect::<Result<_>>()?;
        let target = Target {
            main: device.clone(),
            inputs: operands.iter().map(|operand| operand.device().clone()).collect(),
            outputs: homes.iter().zip(&self.gives).filter(|(_, gives)| **gives).map(|(home, _)| home.clone()).collect(),
        };
        let bound = self.compiled.bind_to_run(&target, &bindings)?;
        let results = bound.results.as_slice();
        let run = ProgramLaunch {
            device,
            program: bound.program.clone(),
            host,
            operands,
            results,
            places: &target.outputs,
            fallbacks: vec![None; results.len()],
        };
        let (grads, token) = run.start(device.stream().ticket()?, |_| {})?;
        let mut grads = grads.into_iter().map(Tensor::from);
        Ok((self.gives.iter().map(|&gives| if gives { grads.next() } else { None }).collect(), token))
    }
}

impl Executable {
    /// Puts the differentiable outputs on the tape.
    pub(super) fn record(
        &self,
        backward: Arc<Backward>,
        call: Call<'_>,
        values: Vec<Tensor>,
        (main, bindings, communicator): (DeviceHandle, Bindings, Option<Arc<dyn Communicator>>),
        outputs: &mut [Tensor],
    ) {
        let results = self.fallbacks.len();
        let residuals = outputs[results + self.writes.len()..].to_vec();
        let mut tracked: Vec<_> = backward.outputs.iter().map(|&at| outputs[at].clone()).collect();
        let types: Vec<_> = tracked.iter().map(|output| output.ty().clone()).collect();
        let inputs: Vec<_> = values.iter().filter(|value| value.requires_grad()).cloned().collect();
        let homes: Vec<_> = inputs.iter().map(|input| input.device().clone()).collect();
        let readings: Vec<_> = call.handles.iter().map(|handle| Arc::downgrade(handle.target())).zip(values).collect();
        let rerun = call.rerun.filter(|_| backward.outputs.iter().all(|&at| at < results));
        let (step, autocast, host) = (backward.clone(), mode::autocast(), call.host);

        autograd::record_custom(&inputs.iter().collect::<Vec<_>>(), &mut tracked, move |pull: &Pull<'_>| {
            let seeds = pull.grads.iter().cloned().chain(std::iter::repeat(None));
            if !mode::is_grad_enabled() && !pull.looks_inside() {
                let graph = step.graph.as_ref().map_err(Clone::clone)?;
                let seeds = seeds.zip(types.iter().cloned());
                communicator.iter().try_for_each(|communicator| communicator.admit(Some(main.stream())))?;
                let (mut grads, token) = graph.run(&main, &homes, bindings.clone(), host.clone(), &residuals, seeds)?;
                communicator.iter().for_each(|communicator| communicator.launched(main.stream(), &token));
                grads.resize(pull.needs.len(), None);
                return Ok(grads);
            }
            // The compiled backward pass is one step, so these gradients need the tape of an eager run.
            let Some(rerun) = &rerun else {
                bail!(
                    Unsupported,
                    "a compiled function that leaves differentiable state or rebinds an attribute has no second \
                     derivative, and no gradient of one result by another; call the function without jit"
                );
            };
            let differentiable = || {
                let results = rerun()?;
                Ok(step.outputs.iter().filter_map(|&at| results.get(at).cloned()).collect())
            };
            autograd::recompute(&differentiable, readings.clone(), autocast, &types, pull)
        });
        for ((&at, &is_interior), output) in backward.outputs.iter().zip(&backward.interior).zip(tracked) {
            if is_interior {
                output.mark_interior();
            }
            outputs[at] = output;
        }
    }
}
