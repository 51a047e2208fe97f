//! Looking at a traced tensor as the formula that made it.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Axes, BinaryOp, DType, Op, Reduction, Scalar, Shape, Size, UnaryOp, ValueId};
use smallvec::SmallVec;

use crate::Tensor;
use crate::autograd::Edge;
use crate::tensor::Data;

/// How many operations a search for a constant or a sub-formula looks through, which bounds its cost.
pub(super) const REACH: usize = 6;

struct Origin {
    op: Op,
    operands: SmallVec<[Tensor; 2]>,
    /// Keeps its address from being used again.
    _result: Data,
    /// Only a number: to hold the node would make the result look as if it were shared.
    node: Option<u64>,
}

/// By the address of the result. As no tensor points to its origin, a long chain is dropped without recursion.
#[derive(Default)]
pub(crate) struct Origins(HashMap<Address, Origin>);

#[derive(PartialEq, Eq, Hash)]
enum Address {
    Array(usize),
    /// The same on every device that the value is moved to.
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

    pub(super) fn term<'a>(&'a self, tensor: &'a Tensor) -> Term<'a> {
        Term { origins: self, tensor, is_tracked: tensor.requires_grad() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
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

impl<'a> Term<'a> {
    /// The tensor as an operand of the replacement.
    pub fn leaf(self) -> Tensor {
        if self.is_tracked { self.tensor.clone() } else { self.tensor.detach() }
    }

    pub fn shape(self) -> &'a Shape {
        self.tensor.shape()
    }

    pub fn needs_gradient(self) -> bool {
        self.is_tracked && self.tensor.requires_grad()
    }

    /// For a part of a formula whose gradient is zero, so that it makes no difference if it was detached.
    pub fn detached_or_not(self) -> Self {
        Self { is_tracked: self.needs_gradient(), ..self }
    }

    pub fn is(self, other: Self) -> bool {
        let place = |term: Self| term.tensor.edge.as_ref().map(|edge| (edge.order(), edge.output));
        address(self.tensor) == address(other.tensor)
            && (!self.is_tracked || !other.is_tracked || place(self) == place(other))
    }

    pub fn origin(self) -> Option<(&'a Op, SmallVec<[Self; 3]>)> {
        let Origin { op, operands, node, .. } = self.origins.0.get(&address(self.tensor))?;
        let follows_the_tape = || match (&self.tensor.edge, node) {
            (Some(edge), Some(node)) => edge.passes_on_to(*node),
            (Some(_), None) => false,
            (None, _) => !operands.iter().any(Tensor::requires_grad),
        };
        (!self.is_tracked || follows_the_tape())
            .then(|| (op, operands.iter().map(|tensor| Self { tensor, ..self }).collect()))
    }

    pub fn operands<const N: usize>(self, of: impl Into<Op>) -> Option<[Self; N]> {
        let (_, operands) = self.origin().filter(|(op, _)| **op == of.into())?;
        operands.as_slice().try_into().ok()
    }

    pub fn unary(self, op: UnaryOp) -> Option<Self> {
        self.operands(Op::Unary(op)).map(|[x]| x)
    }

    pub fn binary(self, op: BinaryOp) -> Option<[Self; 2]> {
        self.operands(Op::Binary(op))
    }

    /// Tries the operands of a commutative operation in both orders.
    pub fn either_order<T>(self, op: BinaryOp, find: impl Fn(Self, Self) -> Option<T>) -> Option<T> {
        let [a, b] = self.binary(op)?;
        find(a, b).or_else(|| find(b, a))
    }

    /// The value of a constant with one element.
    pub fn number(self) -> Option<f64> {
        self.number_within(REACH)
    }

    fn number_within(self, reach: usize) -> Option<f64> {
        let dtype = self.tensor.dtype();
        if self.shape().iter().any(|size| *size != Size::ONE) || dtype.is_half() || self.needs_gradient() {
            return None;
        }
        if let Data::Array(_) = self.tensor.data {
            return self.tensor.item().ok();
        }
        let (op, operands) = self.origin()?;
        let operand = |at: usize| operands[at].number_within(reach.checked_sub(1)?);
        let exact = match op {
            Op::Full { value: Scalar::Float(value), .. } if dtype.is_float() => *value,
            Op::Full { value: Scalar::Int(value), .. } if dtype != DType::Bool => *value as f64,
            Op::Cast(_) | Op::Reshape(_) if dtype.is_float() => operand(0)?,
            Op::Unary(UnaryOp::Sqrt) => operand(0)?.sqrt(),
            Op::Binary(BinaryOp::Div) => operand(0)? / operand(1)?,
            _ => return None,
        };
        Some(if dtype == DType::F32 { f64::from(exact as f32) } else { exact })
    }

    /// `(x, factor)` for `x * factor` or `x / (1 / factor)`, with a number.
    pub fn scaled(self) -> Option<(Self, f64)> {
        let quotient = || self.binary(BinaryOp::Div).and_then(|[x, by]| Some((x, 1.0 / by.number()?)));
        self.either_order(BinaryOp::Mul, |x, by| Some((x, by.number()?))).or_else(quotient)
    }

    /// `x` for `x ** exponent`.
    pub fn base(self, exponent: f64) -> Option<Self> {
        self.binary(BinaryOp::Pow).filter(|[_, found]| found.number() == Some(exponent)).map(|[x, _]| x)
    }

    /// Looks through reshapes, as of a reduction whose axis was dropped and put back.
    pub fn unreshaped(self) -> Self {
        self.reshapes().last().unwrap_or(self)
    }

    /// Looks through the reshapes that keep the last axis.
    pub fn same_rows(self) -> Self {
        self.reshapes().take_while(|term| term.shape().last() == self.shape().last()).last().unwrap_or(self)
    }

    /// Itself, and what it was reshaped from.
    fn reshapes(self) -> impl Iterator<Item = Self> {
        let before = |term: &Self| term.origin().filter(|(op, _)| matches!(op, Op::Reshape(_))).map(|(_, x)| x[0]);
        std::iter::successors(Some(self), before).take(REACH)
    }

    /// Whether it has the shape of one number for each row of `x`.
    pub fn is_column_of(self, x: Self) -> bool {
        x.last_axis().is_some_and(|last| *self.shape() == x.shape().with(last, Size::ONE))
    }

    pub fn last_axis(self) -> Option<usize> {
        self.shape().len().checked_sub(1)
    }

    /// `x` for a reduction of its last axis, in whatever shape.
    pub fn reduced_rows(self, wanted: Reduction) -> Option<Self> {
        let (Op::Reduce { reduction, axes, .. }, operands) = self.unreshaped().origin()? else { return None };
        (*reduction == wanted && *axes == Axes::one(operands[0].last_axis()?)).then_some(operands[0])
    }
}
