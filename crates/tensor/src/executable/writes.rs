//! The state that a compiled call changes.

use std::sync::Arc;

use pelton_device::Array;
use pelton_ir::{Result, ensure};
use pelton_runtime::sync::uninterrupted;

use super::{Executable, GradChange};
use crate::tensor::Data;
use crate::{Handle, Tensor, watch};

/// An output that is the new value, or the new gradient, of a port.
#[derive(Clone, Copy)]
pub(super) enum Write {
    Value(usize),
    Grad(usize),
}

/// Where such an output goes.
pub(super) enum Destination<'a> {
    /// A tensor that holds its own elements.
    Own(&'a Handle),
    /// A view, which takes an operation on its base to write.
    View(&'a Handle),
    /// A new gradient for this port.
    NewGrad(usize),
}

impl Executable {
    /// A floating-point tensor that a call changes, or whose gradient it does. It tells one model's steps from another's.
    pub(super) fn first_weight<'a>(&self, handles: &'a [Handle]) -> Option<&'a Handle> {
        let mut ports = self.writes.iter().map(|&(Write::Value(port) | Write::Grad(port), _)| port);
        ports.find(|&port| self.interface.ports[port].ty.dtype.is_float()).map(|port| &handles[port])
    }

    /// Refuses tensors that cannot be changed, and a `.grad` that the trace took for two.
    pub(super) fn check_writes(&self, handles: &[Handle]) -> Result<()> {
        let mut grads = Vec::new();
        for (port, handle) in self.interface.ports.iter().zip(handles) {
            if port.is_written {
                handle.off_tape().check_writable()?;
            }
            let is_changed = port.grad_change != GradChange::None;
            grads.extend((is_changed || port.has_grad.is_some()).then(|| (handle.id(), is_changed)));
        }
        grads.sort_unstable();
        ensure!(
            !grads.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[1].1),
            Value,
            "a tensor whose .grad the compiled function changes reaches it twice, such as both as an argument and \
             through a module; pass it one way only"
        );
        Ok(())
    }

    /// Also makes the views of that tensor let go of its memory, which the program can then reuse.
    pub(super) fn destination<'a>(
        &self,
        write: Write,
        handles: &'a [Handle],
        grads: &'a [Option<Handle>],
    ) -> Destination<'a> {
        let handle = match write {
            Write::Value(port) => &handles[port],
            Write::Grad(port) => match (self.interface.ports[port].grad_change, &grads[port]) {
                (GradChange::Updated, Some(grad)) => grad,
                _ => return Destination::NewGrad(port),
            },
        };
        if handle.target().link_if_shared().is_some() {
            return Destination::View(handle);
        }
        handle.target().outdate_views();
        Destination::Own(handle)
    }

    /// Points the state at the pending outputs. It runs under a lock, so it gives back what must be done afterwards: the
    /// old gradients to drop, and the views to write.
    pub(super) fn install(
        &self,
        handles: &[Handle],
        destinations: &[Destination<'_>],
        outputs: &[Option<Arc<Array>>],
    ) -> (Vec<Handle>, Vec<(Handle, Tensor)>) {
        let (mut replaced, mut views) = (Vec::new(), Vec::new());
        let mut set_grad =
            |at: usize, grad| replaced.extend(std::mem::replace(&mut handles[at].target().contents().grad, grad));
        for (destination, output) in destinations.iter().zip(outputs[self.fallbacks.len()..].iter().flatten()) {
            let data = Data::Array(output.clone());
            match *destination {
                Destination::Own(handle) => match handle.target() {
                    slot if watch::is_replayed(slot) => slot.replace(Tensor { data, ..slot.read(u64::MAX) }),
                    slot => slot.contents().value.data = data,
                },
                Destination::View(handle) => views.push((handle.clone(), data.into())),
                Destination::NewGrad(port) => set_grad(port, Some(Handle::new(data.into()))),
            }
        }
        let ports = self.interface.ports.iter().enumerate();
        ports.filter(|(_, port)| port.grad_change == GradChange::Cleared).for_each(|(at, _)| set_grad(at, None));
        (replaced, views)
    }
}

/// Ctrl-C cannot come between them, since a compiled step is whole or not at all.
pub(super) fn store_all(values: Vec<(Handle, Tensor)>) -> Result<()> {
    uninterrupted(|| values.into_iter().try_for_each(|(handle, value)| handle.store(value)))
}
