//! The boundary of a traced function: how its graph reads and changes the caller's tensors.
//!
//! A graph knows only values, while a caller has handles, with gradients, views and places on the tape. Each handle that
//! the function uses, as an argument or as state, is a *port*. This module is the part of a compiled call that must look
//! inside handles. Compiling and running the graph is the job of the crate `pelton-jit`.

mod aliases;
mod interface;
mod tape;
mod writes;

use std::collections::HashMap;
use std::sync::Arc;

use pelton_device::DeviceHandle;
use pelton_ir::{Bindings, ErrorKind, Result, ensure};

pub(crate) use self::aliases::{Aliases, InputView, OutputView, Place};
pub use self::interface::{GradChange, Interface, Mismatch, Port, Source, Tracking};
pub use self::tape::{Rerun, Seeds};
pub use self::writes::{Destination, store_all};
use crate::autograd::Hook;
use crate::{Handle, Tensor, mode};

pub struct Boundary {
    pub interface: Interface,
    pub homes: Homes,
    /// The graph's outputs that follow the results, each with the graph input that holds the old value.
    pub writes: Vec<(Source, Option<usize>)>,
    /// For each result, the graph input that stands in for it if a call fails.
    pub fallbacks: Vec<Option<usize>>,
    /// The graph's outputs that carry a gradient. There are none if the function has no backward pass.
    pub differentiable: Arc<[usize]>,
    /// The ports that the function reached by itself, such as a module's parameters, and not through its arguments.
    pub(crate) captured: Vec<usize>,
    /// For each differentiable output, whether another output is computed from it.
    pub(crate) interior: Vec<bool>,
    pub(crate) aliases: Aliases,
    /// For each port, the gradient hooks that were traced.
    pub(crate) hooks: Vec<Vec<Hook>>,
}

/// The device that each port and each result was on in the trace.
pub struct Homes {
    pub ports: Vec<DeviceHandle>,
    pub results: Vec<DeviceHandle>,
}

/// What a call has read from its handles.
pub struct Inputs {
    pub values: Vec<Tensor>,
    /// The gradient of each port, if the function looked at it.
    pub grads: Vec<Option<Handle>>,
    /// The value of each symbolic size in this call.
    pub bindings: Bindings,
    /// Whether the call must be recorded on the tape.
    pub is_on_tape: bool,
}

impl Boundary {
    /// Makes a boundary that no view, hook or gradient crosses. A trace adds those afterwards.
    pub fn new(interface: Interface, homes: Homes) -> Self {
        let inputs: HashMap<_, _> = interface.sources.iter().copied().zip(0..).collect();
        let input_of = |source| inputs.get(&source).copied();
        let (mut writes, write) = (Vec::new(), |source| (source, input_of(source)));
        for (at, port) in interface.ports.iter().enumerate() {
            writes.extend(port.is_written.then(|| write(Source::Value(at))));
            writes.extend(port.grad_change.has_output().then(|| write(Source::Grad(at))));
        }
        let fallbacks = interface.fallbacks.iter().map(|port| input_of(Source::Value((*port)?))).collect();
        let (differentiable, captured, interior, aliases, hooks) = Default::default();
        Self { interface, homes, writes, fallbacks, differentiable, captured, interior, aliases, hooks }
    }

    /// Counts the results and the writes. The graph's later outputs are *residuals*: values for the backward pass.
    pub fn visible_outputs(&self) -> usize {
        self.fallbacks.len() + self.writes.len()
    }

    /// Whether a port is a weight that every call is expected to get unchanged: one that the function captured, and
    /// neither writes nor trains.
    pub fn is_fixed_weight(&self, at: usize) -> bool {
        let port = &self.interface.ports[at];
        let gets_gradient = port.tracking != Tracking::Off && !self.differentiable.is_empty();
        let changes = port.is_written || port.grad_change != GradChange::None || gets_gradient;
        !changes && self.captured.binary_search(&at).is_ok()
    }

    /// Whether a call changes a tensor or a gradient.
    pub fn changes_state(&self) -> bool {
        !self.writes.is_empty() || self.interface.ports.iter().any(|port| port.grad_change != GradChange::None)
    }

    /// Checks that the tensors are on the devices of the trace, since the function may have looked at those.
    fn check_devices(&self, values: &[Tensor]) -> Result<(), Mismatch> {
        let homes = &self.homes.ports;
        let Some(at) = homes.iter().zip(values).position(|(home, value)| home != value.device()) else { return Ok(()) };
        let reason = format!("is on {}, but was traced on {}", values[at].device(), homes[at]);
        Err(Mismatch::at(at, ErrorKind::Runtime, reason))
    }

    /// Copies the tensors that are in another library's memory, by port, if the call keeps its inputs after it returns.
    /// That library could otherwise change them.
    pub fn copies_of_shared(&self, handles: &[Handle]) -> Result<HashMap<usize, Tensor>> {
        let keeps_inputs =
            !self.differentiable.is_empty() || !self.writes.is_empty() || self.fallbacks.iter().any(Option::is_some);
        let is_shared = |handle: &Handle| handle.peek(|value| value.array().is_ok_and(|array| array.is_shared()));
        let shared = handles.iter().enumerate().filter(|(_, handle)| keeps_inputs && is_shared(handle));
        shared.map(|(position, handle)| Ok((position, handle.get().unshared()?))).collect()
    }

    /// Reads the handles of a call, with `copies` in place of some values, and checks them against the trace.
    /// Other devices, hooks or `requires_grad` are a mismatch only with `follows_tape`.
    pub fn inputs(
        &self,
        handles: &[Handle],
        copies: &HashMap<usize, Tensor>,
        integers: &Bindings,
        follows_tape: bool,
    ) -> Result<Result<Inputs, Mismatch>> {
        let (ports, handles) = (&self.interface.ports, &*self.with_bases(handles));
        ensure!(handles.len() == ports.len(), Value, "needs {} tensors, not {}", ports.len(), handles.len());
        let mut values: Vec<_> = handles.iter().map(Handle::get).collect();
        copies.iter().for_each(|(&position, copy)| values[position].data = copy.data.clone());
        let grad = |(port, handle): (&Port, &Handle)| port.has_grad.and_then(|_| handle.grad());
        let (grads, mut bindings): (Vec<_>, _) = (ports.iter().zip(handles).map(grad).collect(), integers.clone());
        let (fits, tape_fits) =
            (self.interface.check(&values, &grads, &mut bindings), self.check_tape(handles, &values));
        let is_on_tape = !self.differentiable.is_empty() && tape_fits.is_ok() && mode::is_grad_enabled();
        let fits = fits.and_then(|()| self.check_aliases(handles));
        let fits = if follows_tape { fits.and(tape_fits).and_then(|()| self.check_devices(&values)) } else { fits };
        Ok(fits.map(|()| Inputs { values, grads, bindings, is_on_tape }))
    }

    /// Checks that `requires_grad` and the hooks of these tensors are as they were traced.
    pub fn check_tape(&self, handles: &[Handle], values: &[Tensor]) -> Result<(), Mismatch> {
        for (position, (port, traced)) in self.interface.ports.iter().zip(&self.hooks).enumerate() {
            let reason = match (port.tracking, Tracking::of(&values[position])) {
                (Tracking::Off, Tracking::Leaf | Tracking::Result) => "has requires_grad, but was traced frozen",
                (Tracking::Leaf | Tracking::Result, Tracking::Off) => "is frozen, but was traced with requires_grad",
                (then, now) if then != now => "has changed between being a leaf and being a result on the tape",
                _ => {
                    let hooks = Tracking::leaf_of(&handles[position], &values[position]).map(|leaf| leaf.hooks());
                    let hooks = hooks.unwrap_or_default();
                    if hooks.len() == traced.len() && traced.iter().zip(&hooks).all(|(then, now)| then.calls(now)) {
                        continue;
                    }
                    "has other hooks than it was traced with"
                }
            };
            return Err(Mismatch::at(position, ErrorKind::Runtime, reason));
        }
        Ok(())
    }
}
