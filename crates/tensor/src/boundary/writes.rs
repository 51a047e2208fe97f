//! Storing the outputs of a compiled call in the tensors and gradients that the function changes.

use std::sync::Arc;

use pelton_device::Array;
use pelton_ir::{Result, ensure};
use pelton_runtime::sync::uninterrupted;

use super::{Boundary, GradChange, Source};
use crate::tensor::Data;
use crate::{Handle, Tensor, watch};

/// Where a call stores the new value, or the new gradient, of a port.
pub enum Destination<'a> {
    /// A tensor that holds its own elements.
    Own(&'a Handle),
    /// A view, which takes an operation on its base to write.
    View(&'a Handle),
    /// A new gradient for this port.
    NewGrad(usize),
}

impl Boundary {
    /// Finds a floating-point tensor whose value or gradient the call changes. Its identity tells the training steps
    /// of one model from those of another.
    pub fn first_weight<'a>(&self, handles: &'a [Handle]) -> Option<&'a Handle> {
        let mut ports = self.writes.iter().map(|(write, _)| write.port());
        ports.find(|&port| self.interface.ports[port].ty.dtype.is_float()).map(|port| &handles[port])
    }

    /// Refuses tensors that cannot be changed, and a tensor that reaches the call through two ports if its `.grad`
    /// changes, since the trace took it for two tensors.
    pub fn check_writes(&self, handles: &[Handle]) -> Result<()> {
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

    /// Finds where each write goes. The views of those tensors let go of their memory, so that the program can reuse it.
    pub fn destinations<'a>(&self, handles: &'a [Handle], grads: &'a [Option<Handle>]) -> Vec<Destination<'a>> {
        self.aliases.reassigned.iter().for_each(|&port| handles[port].target().leave_family());
        self.writes.iter().map(|&(write, _)| self.destination(write, handles, grads)).collect()
    }

    fn destination<'a>(&self, write: Source, handles: &'a [Handle], grads: &'a [Option<Handle>]) -> Destination<'a> {
        let handle = match write {
            Source::Value(port) => &handles[port],
            Source::Grad(port) => match (self.interface.ports[port].grad_change, &grads[port]) {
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

    /// Points the changed handles at the outputs, which are still pending. The caller holds a lock, so this returns the
    /// work that must wait until the lock is released: the old gradients to drop, and the views to write.
    pub fn install(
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

/// Stores each value in its handle. Ctrl-C is held back meanwhile, since a compiled step happens whole or not at all.
pub fn store_all(values: Vec<(Handle, Tensor)>) -> Result<()> {
    uninterrupted(|| values.into_iter().try_for_each(|(handle, value)| handle.store(value)))
}
