//! A value of the graph that is being written, and arithmetic on it.
//!
//! ONNX defines most operators for all numbers, but runtimes have kernels for few. So arithmetic is written for the
//! wide integers and for floats other than bfloat16, with casts around it.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Sub};

use pelton_ir::{DType, Scalar, Shape, Size, TensorType};

use super::builder::{Attribute, Builder, Facts};
use crate::value::Element;

#[derive(Clone, Copy)]
pub(super) struct Wire<'a> {
    pub builder: &'a Builder,
    pub id: usize,
}

/// A wire, or a number that takes the dtype of the wire beside it.
pub(super) trait Operand<'a> {
    fn beside(self, other: Wire<'a>) -> Wire<'a>;
}

impl<'a> Operand<'a> for Wire<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl<'a> Operand<'a> for $number {
            fn beside(self, other: Wire<'a>) -> Wire<'a> {
                other.builder.number(self, other.dtype())
            }
        }
    )+};
}

numbers!(i64, f64, Size, Scalar);

/// The dtype in which runtimes compute. uint64 wraps into it, which suits all but order and division.
pub(super) fn computable(dtype: DType) -> DType {
    use DType::*;
    match dtype {
        Bool | I8 | I16 | U8 | U16 => I32,
        U32 | U64 => I64,
        BF16 => F32,
        I32 | I64 | F16 | F32 | F64 => dtype,
    }
}

impl<'a> Wire<'a> {
    pub fn facts(self) -> Facts {
        self.builder.0.borrow().values[self.id].clone()
    }

    pub fn name(self) -> String {
        self.facts().name
    }

    pub fn ty(self) -> TensorType {
        self.facts().ty
    }

    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    pub fn rank(self) -> usize {
        self.ty().rank()
    }

    /// The same value, whose shape is known to equal this one.
    pub fn known_as(self, shape: Shape) -> Self {
        self.builder.add(Facts { ty: TensorType::new(self.dtype(), shape), ..self.facts() })
    }

    /// A node whose first input this is, and whose result has its dtype.
    pub fn apply(self, op: &str, others: &[Self], attributes: Vec<Attribute>, shape: Shape) -> Self {
        self.builder.node(op, &[&[self], others].concat(), attributes, TensorType::new(self.dtype(), shape))
    }

    pub fn then(self, op: &str) -> Self {
        self.apply(op, &[], Vec::new(), self.shape())
    }

    pub fn cast(self, dtype: DType) -> Self {
        match self.facts().fill {
            _ if self.dtype() == dtype => self,
            Some(number @ (Scalar::Bool(_) | Scalar::Int(0 | 1)))
                if self.rank() == 0 && self.dtype() != DType::Bool =>
            {
                self.builder.number(number, dtype)
            }
            _ => {
                let attributes = vec![Attribute::int("to", Element::Plain(dtype).code().into())];
                self.builder.node("Cast", &[self], attributes, TensorType::new(dtype, self.shape()))
            }
        }
    }

    pub fn computable(self) -> Self {
        self.cast(computable(self.dtype()))
    }

    /// As float32, if it is a half-precision float.
    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// Computable, and in the same order. [`Wire::unordered`] undoes it.
    pub fn ordered(self) -> Self {
        if self.dtype() == DType::U64 { self.computable() ^ i64::MIN } else { self.computable() }
    }

    pub fn unordered(self, dtype: DType) -> Self {
        if dtype == DType::U64 { self ^ i64::MIN } else { self }.cast(dtype)
    }

    /// An operator that broadcasts, on the operands as they are.
    pub fn pair(self, op: &str, other: impl Operand<'a>) -> Self {
        let other = other.beside(self);
        self.apply(op, &[other], Vec::new(), broadcast(&[self, other]))
    }

    pub fn arithmetic(self, op: &str, other: impl Operand<'a>) -> Self {
        self.computable().pair(op, other.beside(self).computable()).cast(self.dtype())
    }

    /// `op` is Max or Min.
    pub fn extreme(self, op: &str, other: impl Operand<'a>) -> Self {
        self.ordered().pair(op, other.beside(self).ordered()).unordered(self.dtype())
    }

    pub fn compare(self, op: &str, other: impl Operand<'a>) -> Self {
        let operands = [self.ordered(), other.beside(self).ordered()];
        self.builder.node(op, &operands, Vec::new(), TensorType::new(DType::Bool, broadcast(&operands)))
    }

    pub fn eq(self, other: impl Operand<'a>) -> Self {
        self.compare("Equal", other)
    }

    pub fn lt(self, other: impl Operand<'a>) -> Self {
        self.compare("Less", other)
    }

    pub fn ge(self, other: impl Operand<'a>) -> Self {
        self.compare("GreaterOrEqual", other)
    }

    /// `other` where the condition holds, and this elsewhere.
    pub fn unless(self, condition: Self, other: impl Operand<'a>) -> Self {
        let operands = [condition, other.beside(self).computable(), self.computable()];
        let ty = TensorType::new(computable(self.dtype()), broadcast(&operands));
        self.builder.node("Where", &operands, Vec::new(), ty).cast(self.dtype())
    }

    pub fn number(self, value: impl Operand<'a>) -> Self {
        value.beside(self)
    }
}

pub(super) fn broadcast(wires: &[Wire<'_>]) -> Shape {
    wires.iter().fold(Shape::default(), |shape, wire| shape.broadcast(&wire.shape()).unwrap_or(shape))
}

macro_rules! operators {
    ($($trait:ident $method:ident |$a:ident, $b:ident| $body:expr;)+) => {$(
        impl<'a, T: Operand<'a>> $trait<T> for Wire<'a> {
            type Output = Self;

            fn $method(self, $b: T) -> Self {
                let $a = self;
                $body
            }
        }
    )+};
}

fn bitwise<'a>(name: &str, a: Wire<'a>, b: impl Operand<'a>) -> Wire<'a> {
    if a.dtype() == DType::Bool { a.pair(name, b) } else { a.pair(&format!("Bitwise{name}"), b) }
}

operators! {
    Add add |a, b| a.arithmetic("Add", b);
    Sub sub |a, b| a.arithmetic("Sub", b);
    Mul mul |a, b| a.arithmetic("Mul", b);
    Div div |a, b| a.arithmetic("Div", b);
    BitAnd bitand |a, b| bitwise("And", a, b);
    BitOr bitor |a, b| bitwise("Or", a, b);
    BitXor bitxor |a, b| bitwise("Xor", a, b);
}

impl Neg for Wire<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.computable().then("Neg").cast(self.dtype())
    }
}

impl Not for Wire<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.then(if self.dtype() == DType::Bool { "Not" } else { "BitwiseNot" })
    }
}
