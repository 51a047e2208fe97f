//! The tensors of a trace as terms of the pattern matcher. A term follows the tape as well as the values.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{DType, Op, Size, TensorType, Term, ValueId, lookup};
use smallvec::SmallVec;

use crate::Tensor;
use crate::autograd::Edge;
use crate::tensor::Data;

/// How a traced tensor was computed.
struct Origin {
    op: Op,
    operands: SmallVec<[Tensor; 2]>,
    /// The result is held so that its address is not used again.
    _result: Data,
    /// The number of the result's node on the tape. Holding the node would make the result look as if it were shared.
    node: Option<u64>,
}

/// The origin of each tensor, by its address. No tensor points to its origin, so a long chain is dropped without
/// recursion.
#[derive(Default)]
pub(crate) struct Origins(HashMap<Address, Origin>);

#[derive(PartialEq, Eq, Hash)]
enum Address {
    Array(usize),
    /// A traced value keeps this key on every device that it is moved to.
    Traced((u64, ValueId)),
}

fn address(tensor: &Tensor) -> Address {
    match &tensor.data {
        Data::Array(array) => Address::Array(Arc::as_ptr(array).addr()),
        Data::Traced(traced) => Address::Traced(traced.key()),
    }
}

impl Origins {
    pub(super) fn note(&mut self, op: &Op, operands: &[&Tensor], result: &Tensor) {
        let operands = operands.iter().copied().cloned().collect();
        let node = result.edge.as_ref().map(Edge::order);
        self.0.insert(address(result), Origin { op: op.clone(), operands, _result: result.data.clone(), node });
    }

    pub(super) fn term<'a>(&'a self, tensor: &'a Tensor) -> TracedTerm<'a> {
        TracedTerm { origins: self, tensor, is_tracked: tensor.requires_grad() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct TracedTerm<'a> {
    origins: &'a Origins,
    tensor: &'a Tensor,
    /// Whether gradients matter here. If so, a formula ends where the tape parts from the values: at a `detach`, at
    /// `no_grad`, or at a custom function.
    is_tracked: bool,
}

/// Whether a constant is `expected`, but for float32's rounding.
pub(super) fn is_close(found: f64, expected: f64) -> bool {
    (found - expected).abs() <= 2.0 * f64::from(f32::EPSILON) * expected.abs()
}

impl TracedTerm<'_> {
    /// The tensor as an operand of the replacement.
    pub fn leaf(self) -> Tensor {
        if self.is_tracked { self.tensor.clone() } else { self.tensor.detach() }
    }

    pub fn needs_gradient(self) -> bool {
        self.is_tracked && self.tensor.requires_grad()
    }

    /// Looks through a `detach`. This is for a part of a formula whose gradient is zero anyway.
    pub fn detached_or_not(self) -> Self {
        Self { is_tracked: self.needs_gradient(), ..self }
    }
}

impl<'a> Term<'a> for TracedTerm<'a> {
    fn is(self, other: Self) -> bool {
        let place = |term: Self| term.tensor.edge.as_ref().map(|edge| (edge.order(), edge.output));
        address(self.tensor) == address(other.tensor)
            && (!self.is_tracked || !other.is_tracked || place(self) == place(other))
    }

    fn origin(self) -> Option<(&'a Op, SmallVec<[Self; 3]>)> {
        let Origin { op, operands, node, .. } = self.origins.0.get(&address(self.tensor))?;
        let follows_the_tape = || match (&self.tensor.edge, node) {
            (Some(edge), Some(node)) => edge.passes_on_to(*node),
            (Some(_), None) => false,
            (None, _) => !operands.iter().any(Tensor::requires_grad),
        };
        (!self.is_tracked || follows_the_tape())
            .then(|| (op, operands.iter().map(|tensor| Self { tensor, ..self }).collect()))
    }

    fn ty(self) -> &'a TensorType {
        self.tensor.ty()
    }

    /// Under autocast, attention's scale and the fill of its mask may be bfloat16.
    fn number(self) -> Option<f64> {
        if self.ty().dtype != DType::BF16 || self.shape().element_count() != Size::ONE {
            return pelton_ir::number_of(self);
        }
        self.item(|| lookup!(self.op()?, { Op::Full { value, .. } => value.whole_and_real().ok()?.1, }))
    }

    /// A tensor that needs a gradient is no constant. An array is one, however it was computed.
    fn item(self, computed: impl FnOnce() -> Option<f64>) -> Option<f64> {
        match self.tensor.data {
            _ if self.needs_gradient() => None,
            Data::Array(_) => self.tensor.item().ok(),
            Data::Traced(_) => computed(),
        }
    }
}
