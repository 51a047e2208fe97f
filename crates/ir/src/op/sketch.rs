//! Builds the graph of a decomposition from a formula in ordinary arithmetic.
//!
//! A [`Sketch`] is a graph under construction, and an [`Expr`] is one of its values. The sketch keeps the first error
//! for the end, so that a formula needs no `?`.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::{
    Axes, BinaryOp, CompareOp, DType, Error, Graph, GraphBuilder, NodeKind, Op, Reduction, Result, Scalar, Shape, Size,
    Span, TensorType, Type, UnaryOp, ValueId, Window,
};

#[derive(Default)]
pub(super) struct Sketch {
    builder: RefCell<GraphBuilder>,
    error: RefCell<Option<Error>>,
}

#[derive(Clone, Copy)]
pub(super) struct Expr<'a> {
    sketch: &'a Sketch,
    value: ValueId,
}

impl Sketch {
    pub fn input(&self, ty: &TensorType) -> Expr<'_> {
        Expr { sketch: self, value: self.builder.borrow_mut().input(ty.clone()) }
    }

    pub fn finish(&self, outputs: &[Expr<'_>]) -> Result<Graph> {
        let outputs: Vec<_> = outputs.iter().map(|output| output.value).collect();
        self.error.take().map_or_else(|| Ok(self.builder.take().finish(&outputs)), Err)
    }
}

impl<'a> Expr<'a> {
    /// Adds a node to the same sketch, and gives its first result.
    pub fn beside(self, op: impl Into<Op>, inputs: &[Self]) -> Self {
        let inputs: Vec<_> = inputs.iter().map(|input| input.value).collect();
        match self.sketch.builder.borrow_mut().push(NodeKind::Op(op.into()), &inputs) {
            Ok(outputs) => Self { value: outputs[0], ..self },
            Err(error) => {
                self.sketch.error.borrow_mut().get_or_insert(error);
                self
            }
        }
    }

    pub fn then(self, op: impl Into<Op>) -> Self {
        self.beside(op, &[self])
    }

    pub fn ty(self) -> TensorType {
        let (Type::Tensor(ty) | Type::List(ty)) = self.sketch.builder.borrow().type_of(self.value).clone();
        ty
    }

    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    pub fn last_axis(self) -> Axes {
        Axes::one(self.ty().rank() - 1)
    }

    /// A number of this expression's dtype.
    pub fn number(self, value: impl Into<Scalar>) -> Self {
        self.beside(Op::Full { value: value.into(), ty: TensorType::scalar(self.ty().dtype) }, &[])
    }

    pub fn iota(self, len: &Size) -> Self {
        self.beside(Op::Iota { len: len.clone() }, &[])
    }

    pub fn cast(self, dtype: DType) -> Self {
        if self.ty().dtype == dtype { self } else { self.then(Op::Cast(dtype)) }
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.then(Op::Unary(op))
    }

    pub fn exp(self) -> Self {
        self.unary(UnaryOp::Exp)
    }

    pub fn sqrt(self) -> Self {
        self.unary(UnaryOp::Sqrt)
    }

    pub fn binary(self, op: BinaryOp, other: Self) -> Self {
        self.beside(Op::Binary(op), &[self, other])
    }

    pub fn compare(self, op: CompareOp, other: Self) -> Self {
        self.beside(Op::Compare(op), &[self, other])
    }

    pub fn is(self, op: CompareOp, value: impl Into<Scalar>) -> Self {
        self.compare(op, self.number(value))
    }

    pub fn select(self, if_true: Self, if_false: Self) -> Self {
        self.beside(Op::Select, &[self, if_true, if_false])
    }

    /// Gives this expression, but `value` where the condition holds.
    pub fn unless(self, condition: Self, value: impl Into<Scalar>) -> Self {
        condition.select(self.number(value), self)
    }

    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.then(Op::Reshape(shape.into()))
    }

    pub fn unsqueeze_last(self) -> Self {
        self.reshape(self.shape().iter().chain([&Size::ONE]).collect::<Shape>())
    }

    /// Swaps the last two axes.
    pub fn transposed(self) -> Self {
        let rank = self.ty().rank();
        self.then(Op::Permute((0..rank - 2).chain([rank - 1, rank - 2]).collect()))
    }

    pub fn matmul(self, other: Self) -> Self {
        self.beside(Op::MatMul, &[self, other])
    }

    /// Splits a 1-d expression into its numbers.
    pub fn unpack<const N: usize>(self) -> [Self; N] {
        let window = |at: usize| Window::along(&self.shape(), 0, Span::new(at, Size::ONE));
        std::array::from_fn(|at| self.then(Op::Slice(window(at))).reshape(Shape::default()))
    }

    /// Like the other reductions here, it keeps the reduced axes.
    pub fn sum(self, axes: Axes) -> Self {
        self.then(Op::Reduce { reduction: Reduction::Sum, axes, keep_dims: true })
    }

    pub fn mean(self, axes: Axes) -> Self {
        let shape = self.shape();
        self.sum(axes) / self.number(axes.iter().fold(Size::ONE, |count, axis| count * &shape[axis]))
    }

    /// Gives minus infinity along an empty axis.
    pub fn max(self, axes: Axes) -> Self {
        let shape = self.shape();
        match axes.iter().any(|axis| shape[axis] == Size::ZERO) {
            true => self.sum(axes) + f64::NEG_INFINITY,
            false => self.then(Op::Reduce { reduction: Reduction::Max, axes, keep_dims: true }),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident,)+) => {$(
        impl $trait for Expr<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(BinaryOp::$trait, other)
            }
        }

        impl $trait<f64> for Expr<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.binary(BinaryOp::$trait, self.number(other))
            }
        }

        impl<'a> $trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                other.number(self).binary(BinaryOp::$trait, other)
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div,);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}
