//! Running the compiled backward pass of a call.

use std::sync::Arc;

use pelton_device::{DeviceHandle, Host, ProgramLaunch};
use pelton_ir::{Bindings, Result, Symbol};
use pelton_tensor::Tensor;
use pelton_tensor::boundary::Seeds;
use pelton_tensor::collective::Communicator;
use pelton_tensor::trace::TracedBackward;

use crate::compiled::{Compiled, Target};

/// A [`TracedBackward`] whose graph can be compiled and run.
pub(crate) struct BackwardPass {
    pub compiled: Compiled,
    measured: Vec<Symbol>,
    pub gives: Vec<bool>,
}

/// What a forward call keeps for its backward pass.
pub(crate) struct SavedCall {
    pub device: DeviceHandle,
    /// The device of each port that requires a gradient, which is where that gradient must go.
    pub homes: Vec<DeviceHandle>,
    pub bindings: Bindings,
    pub host: Arc<dyn Host + Send>,
    pub communicator: Option<Arc<dyn Communicator>>,
    pub residuals: Vec<Tensor>,
}

impl BackwardPass {
    pub fn new(TracedBackward { graph, measured, gives }: TracedBackward) -> Arc<Self> {
        Arc::new(Self { compiled: Compiled::new(graph), measured, gives })
    }

    /// Starts the pass, and gives the gradient, if there is one, of each port that requires a gradient.
    pub fn run(&self, call: &SavedCall, seeds: Seeds<'_>) -> Result<Vec<Option<Tensor>>> {
        let SavedCall { device, homes, communicator, residuals, .. } = call;
        communicator.iter().try_for_each(|communicator| communicator.admit(Some(device.stream())))?;
        let mut bindings = call.bindings.clone();
        for (symbol, count) in self.measured.iter().zip(residuals) {
            bindings.insert(symbol.clone(), count.item()?);
        }
        let operands = residuals.iter().cloned().map(Ok).chain(seeds).map(|operand| Ok(operand?.array()?.clone()));
        let operands: Vec<_> = operands.collect::<Result<_>>()?;
        let target = Target {
            main: device.clone(),
            inputs: operands.iter().map(|operand| operand.device().clone()).collect(),
            outputs: homes.iter().zip(&self.gives).filter(|(_, gives)| **gives).map(|(home, _)| home.clone()).collect(),
        };
        let bound = self.compiled.bind_to_run(&target, &bindings)?;
        let (places, results) = (&target.outputs[..], &bound.results[..]);
        let (program, host, fallbacks) = (bound.program.clone(), call.host.clone(), vec![None; results.len()]);
        let run = ProgramLaunch { device, program, host, operands, results, places, fallbacks };
        let (grads, token) = run.start(device.stream().ticket()?, |_| {})?;
        communicator.iter().for_each(|communicator| communicator.launched(device.stream(), &token));
        let mut grads = grads.into_iter().map(Tensor::from);
        Ok(self.gives.iter().map(|&gives| if gives { grads.next() } else { None }).collect())
    }
}
