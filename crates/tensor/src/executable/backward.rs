//! A compiled call as one step of the eager tape.

use std::sync::Arc;

use pelton_device::{DeviceHandle, Host, Run, Token};
use pelton_ir::{Bindings, Result, Symbol, TensorType};

use super::compiled::{Compiled, Target};
use crate::Tensor;

pub(crate) struct Backward {
    /// The outputs that carry a gradient.
    pub outputs: Vec<usize>,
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
    pub(super) fn run(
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
        let run = Run {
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
