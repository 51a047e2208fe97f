//! How a graph's inputs and outputs relate to handles, and the check that given handles suit it.

use std::fmt;

use pelton_ir::{Bindings, ErrorKind, TensorType};

use crate::autograd::Edge;
use crate::trace::Guard;
use crate::{Handle, Tensor};

/// The graph's outputs are the results, then each port's new value and new gradient, then what backward needs.
#[derive(Debug, Clone, PartialEq)]
pub struct Interface {
    /// One for each handle of a call, arguments and state alike.
    pub ports: Vec<Port>,
    /// One for each input of the graph.
    pub sources: Vec<Source>,
    /// For each result, the port whose old value stands in for it if a call fails.
    pub fallbacks: Vec<Option<usize>>,
    pub guards: Vec<Guard>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Port {
    pub ty: TensorType,
    pub tracking: Tracking,
    /// Whether it had a gradient, if the function looked.
    pub has_grad: Option<bool>,
    pub is_written: bool,
    pub grad_change: GradChange,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Value(usize),
    Grad(usize),
}

/// A tensor's place on the tape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    Off,
    Leaf,
    Result,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GradChange {
    None,
    Cleared,
    /// In place, so that handles to the gradient see it.
    Updated,
    Replaced,
}

impl Tracking {
    pub(crate) fn of(value: &Tensor) -> Self {
        value.edge.as_ref().map_or(Self::Off, |edge| if edge.is_leaf() { Self::Leaf } else { Self::Result })
    }

    /// The leaf whose hooks would see the handle's gradient, now or once it requires one again.
    pub(crate) fn leaf_of(handle: &Handle, value: &Tensor) -> Option<Edge> {
        match &value.edge {
            Some(edge) => edge.is_leaf().then(|| edge.clone()),
            None => handle.target().contents().leaf.clone().filter(|_| !handle.untracked),
        }
    }
}

impl GradChange {
    pub fn has_output(self) -> bool {
        matches!(self, Self::Updated | Self::Replaced)
    }
}

/// Why an executable does not suit a call.
#[derive(Debug, Clone)]
pub struct Mismatch {
    /// None if it is a matter of the sizes together.
    pub position: Option<usize>,
    pub kind: ErrorKind,
    /// Follows the name of what is at that position.
    pub reason: String,
}

impl Mismatch {
    pub(super) fn at(position: usize, kind: ErrorKind, reason: impl fmt::Display) -> Self {
        Self { position: Some(position), kind, reason: reason.to_string() }
    }
}

impl Interface {
    /// Adds the sizes of `values` to `bindings`, and checks all but the tape.
    pub(super) fn check(
        &self,
        values: &[Tensor],
        grads: &[Option<Handle>],
        bindings: &mut Bindings,
    ) -> Result<(), Mismatch> {
        for (position, ((port, value), grad)) in self.ports.iter().zip(values).zip(grads).enumerate() {
            if port.ty != *value.ty() {
                port.ty.bind_symbols_from(value.ty(), bindings);
                let (expected, given) = (port.ty.bind(bindings), value.ty());
                if expected.dtype != given.dtype {
                    let reason = format!("has dtype {}, but was traced with {}", given.dtype, expected.dtype);
                    return Err(Mismatch::at(position, ErrorKind::DType, reason));
                }
                if expected != *given {
                    let declared =
                        if expected == port.ty { String::new() } else { format!(", here {}", expected.shape) };
                    let reason = format!("has shape {}, but was traced with {}{declared}", given.shape, port.ty.shape);
                    return Err(Mismatch::at(position, ErrorKind::Value, reason));
                }
            }
            let reason = match (port.has_grad, grad) {
                (Some(true), None) => "has no .grad, but was traced with one",
                (Some(false), Some(_)) => "has a .grad, but was traced without one",
                (Some(true), Some(grad)) if grad.peek(|grad| grad.ty() != value.ty()) => "has a .grad of another type",
                _ => continue,
            };
            return Err(Mismatch::at(position, ErrorKind::Runtime, reason));
        }
        let Some(guard) = self.guards.iter().find(|guard| guard.answer(bindings) != Some(true)) else { return Ok(()) };
        let sizes: Vec<_> = bindings.iter().map(|(symbol, value)| format!("{symbol} = {value}")).collect();
        let reason = format!("the trace relies on {guard}, but now {}", sizes.join(", "));
        Err(Mismatch { position: None, kind: ErrorKind::Value, reason })
    }
}
