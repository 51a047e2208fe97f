//! How a graph's inputs and outputs relate to handles, the check that a call's handles suit the graph, and
//! the stored form of that description.

use std::fmt;

use pelton_ir::encoding::{Decode, Encode, Reader};
use pelton_ir::{Bindings, ErrorKind, Result, TensorType, encode_enums, encode_structs};

use crate::autograd::Edge;
use crate::trace::{Guard, Relation};
use crate::{Handle, Tensor};

/// The graph's outputs are the results, then each port's new value and new gradient, then the residuals.
#[derive(Debug, Clone, PartialEq)]
pub struct Interface {
    /// There is one port for each handle of a call, whether that is an argument or state.
    pub ports: Vec<Port>,
    /// For each input of the graph, where its value comes from.
    pub sources: Vec<Source>,
    /// For each result, the port whose old value stands in for it if a call fails.
    pub fallbacks: Vec<Option<usize>>,
    /// The facts about symbolic sizes that the trace relied on.
    pub guards: Vec<Guard>,
}

/// What the trace saw of one handle, and what the function does to it.
#[derive(Debug, Clone, PartialEq)]
pub struct Port {
    pub ty: TensorType,
    pub tracking: Tracking,
    /// Whether the tensor had a gradient. This is `None` if the function did not look.
    pub has_grad: Option<bool>,
    pub is_written: bool,
    pub grad_change: GradChange,
}

/// The value or the gradient of the port with this number.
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

/// What a call does to the `.grad` of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GradChange {
    None,
    Cleared,
    /// The gradient is changed in place, so that existing handles to it see the change.
    Updated,
    Replaced,
}

impl Source {
    pub fn port(self) -> usize {
        let (Self::Value(port) | Self::Grad(port)) = self;
        port
    }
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
    /// The port that is at fault. This is `None` if the sizes of several ports break a guard together.
    pub position: Option<usize>,
    pub kind: ErrorKind,
    /// The rest of a sentence that begins with the name of that port's tensor.
    pub reason: String,
}

impl Mismatch {
    pub(super) fn at(position: usize, kind: ErrorKind, reason: impl fmt::Display) -> Self {
        Self { position: Some(position), kind, reason: reason.to_string() }
    }
}

impl Interface {
    /// Adds the sizes of `values` to `bindings`, and checks types, gradients and guards. It does not look at the tape.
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

// An interface is stored in the files of executables, so these names and the order of the fields never change.
encode_structs! {
    Interface { ports, sources, fallbacks, guards }
    Guard { size, relation }
}

encode_enums! {
    Source "source of an input" {
        "value" Value(port),
        "grad" Grad(port),
    }
    GradChange "change of a gradient" {
        "none" None,
        "cleared" Cleared,
        "updated" Updated,
        "replaced" Replaced,
    }
    Relation "relation" {
        "zero" Zero,
        "not zero" NotZero,
        "not negative" NotNegative,
    }
}

impl Encode for Port {
    fn write(&self, out: &mut Vec<u8>) {
        self.ty.write(out);
        self.has_grad.write(out);
        self.is_written.write(out);
        self.grad_change.write(out);
    }
}

impl Decode for Port {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (ty, has_grad, is_written, grad_change) = (reader.read()?, reader.read()?, reader.read()?, reader.read()?);
        Ok(Self { ty, tracking: Tracking::Off, has_grad, is_written, grad_change })
    }
}
