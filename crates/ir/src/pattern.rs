//! The pattern matcher. It looks at a value as a *term*: the formula that computed the value.
//!
//! [`Term`] has an implementation for the values of a graph, and another for the tensors of a running trace. A pattern
//! is a function that takes a term apart, with [`destructure!`](crate::destructure) and the methods of `Term`, and that
//! gives `None` if the term has another form.

use smallvec::SmallVec;

use crate::{Axes, BinaryOp, DType, Graph, Node, NodeKind, Op, Reduction, Scalar, Shape, Size, TensorType, Type};
use crate::{UnaryOp, ValueId};

/// How many operations a search for a constant or for a part of a formula looks through. This bounds its cost.
pub const REACH: usize = 6;

/// `destructure!(term => pattern)` binds the names in the pattern, or else returns `None` from the function.
///
/// | pattern | matches |
/// |---|---|
/// | `Select[a, b, c]` | this variant of [`Op`], with a pattern for each of its operands |
/// | `Binary(Add)[a, b]`, `Gather { axis }[a, b]` | the same, with a Rust pattern for the attributes |
/// | `x`, `_` | any term, which the first form names |
/// | `x @ pattern` | what the pattern matches, which it also names |
/// | `{x}` | the same value as the term `x` |
/// | `2.0` | a constant with one element, of this value |
///
/// ```
/// # use pelton_ir::{BinaryOp::Mul, CompareOp::Gt, Term, destructure};
/// fn leaky_relu<'a, T: Term<'a>>(term: T) -> Option<(T, f64)> {
///     destructure!(term => Select[Compare(Gt)[x, 0.0], {x}, Binary(Mul)[{x}, slope]]);
///     Some((x, slope.number()?))
/// }
/// ```
#[macro_export]
macro_rules! destructure {
    ($term:expr => _) => { let _ = $term; };
    ($term:expr => $name:ident) => { let $name = $term; };
    ($term:expr => $number:literal) => { $crate::Term::number($term).filter(|&found| found == $number)?; };
    ($term:expr => { $same:expr }) => { $crate::Term::is($term, $same).then_some(())?; };
    ($term:expr => $name:ident @ $($pattern:tt)+) => {
        let $name = $term;
        $crate::destructure!($name => $($pattern)+);
    };
    ($term:expr => $variant:ident $(($($tuple:tt)*))? $({$($fields:tt)*})? [
        $($head:tt $(@ $inner:ident)? $(($($its_tuple:tt)*))? $({$($its_fields:tt)*})? $([$($its_operands:tt)*])?),+
    ]) => {
        let ($crate::Op::$variant $(($($tuple)*))? $({$($fields)*})?, operands) = $crate::Term::origin($term)? else {
            return None;
        };
        let mut operands = operands.into_iter();
        $($crate::destructure!(
            operands.next()? => $head $(@ $inner)? $(($($its_tuple)*))? $({$($its_fields)*})? $([$($its_operands)*])?
        );)+
        operands.next().is_none().then_some(())?;
    };
}

/// A value, seen as the formula that computed it.
pub trait Term<'a>: Copy {
    /// The operation whose first result this is, and its operands. An input has none.
    fn origin(self) -> Option<(&'a Op, SmallVec<[Self; 3]>)>;

    fn ty(self) -> &'a TensorType;

    /// Whether both terms are the same value.
    fn is(self, other: Self) -> bool;

    /// The value of a term with one element. `computed` works it out from the operations that made the term.
    fn item(self, computed: impl FnOnce() -> Option<f64>) -> Option<f64> {
        computed()
    }

    fn shape(self) -> &'a Shape {
        &self.ty().shape
    }

    fn op(self) -> Option<&'a Op> {
        Some(self.origin()?.0)
    }

    /// The operands, if the term comes from exactly this operation.
    fn operands<const N: usize>(self, of: impl Into<Op>) -> Option<[Self; N]> {
        let (_, operands) = self.origin().filter(|(op, _)| **op == of.into())?;
        operands.as_slice().try_into().ok()
    }

    /// The origin, if that has one operand.
    fn source(self) -> Option<(&'a Op, Self)> {
        self.origin().and_then(|(op, operands)| (operands.len() == 1).then(|| (op, operands[0])))
    }

    fn unary(self, op: UnaryOp) -> Option<Self> {
        self.operands(Op::Unary(op)).map(|[x]| x)
    }

    fn binary(self, op: BinaryOp) -> Option<[Self; 2]> {
        self.operands(Op::Binary(op))
    }

    /// Tries the operands of a commutative operation in both orders.
    fn either_order<T>(self, op: BinaryOp, find: impl Fn(Self, Self) -> Option<T>) -> Option<T> {
        let [a, b] = self.binary(op)?;
        find(a, b).or_else(|| find(b, a))
    }

    /// The value of a constant with one element, unless it is in half precision.
    fn number(self) -> Option<f64> {
        number_of(self)
    }

    /// Gives `(x, factor)` for `x * factor` or `x / (1 / factor)`, where the factor is a number.
    fn scaled(self) -> Option<(Self, f64)> {
        let quotient = || self.binary(BinaryOp::Div).and_then(|[x, by]| Some((x, 1.0 / by.number()?)));
        self.either_order(BinaryOp::Mul, |x, by| Some((x, by.number()?))).or_else(quotient)
    }

    /// Gives `x` for `x ** exponent`.
    fn base(self, exponent: f64) -> Option<Self> {
        self.binary(BinaryOp::Pow).filter(|[_, found]| found.number() == Some(exponent)).map(|[x, _]| x)
    }

    /// Looks through reshapes, such as the one that puts back the axis that a reduction dropped.
    fn unreshaped(self) -> Self {
        reshapes(self).last().unwrap_or(self)
    }

    /// Looks through the reshapes that keep the last axis.
    fn same_rows(self) -> Self {
        reshapes(self).take_while(|term| term.shape().last() == self.shape().last()).last().unwrap_or(self)
    }

    /// Whether the term has the shape of one number for each row of `x`.
    fn is_column_of(self, x: Self) -> bool {
        x.last_axis().is_some_and(|last| *self.shape() == x.shape().with(last, Size::ONE))
    }

    fn last_axis(self) -> Option<usize> {
        self.shape().len().checked_sub(1)
    }

    /// Gives `x` for a reduction of the last axis of `x`, in whatever shape.
    fn reduced_rows(self, wanted: Reduction) -> Option<Self> {
        destructure!(self.unreshaped() => Reduce { reduction, axes, .. }[x]);
        (*reduction == wanted && *axes == Axes::one(x.last_axis()?)).then_some(x)
    }
}

/// The term itself, what it was reshaped from, and so on.
fn reshapes<'a, T: Term<'a>>(term: T) -> impl Iterator<Item = T> {
    let before = |term: &T| term.source().filter(|(op, _)| matches!(op, Op::Reshape(_))).map(|(_, x)| x);
    std::iter::successors(Some(term), before).take(REACH)
}

/// What [`Term::number`] gives by default.
pub fn number_of<'a>(term: impl Term<'a>) -> Option<f64> {
    number_within(term, REACH)
}

fn number_within<'a>(term: impl Term<'a>, reach: usize) -> Option<f64> {
    let dtype = term.ty().dtype;
    if term.shape().iter().any(|size| *size != Size::ONE) || dtype.is_half() {
        return None;
    }
    term.item(|| {
        let (op, operands) = term.origin()?;
        let operand = |at: usize| number_within(operands[at], reach.checked_sub(1)?);
        let exact = crate::lookup!(op, {
            Op::Full { value: Scalar::Float(value), .. } if dtype.is_float() => *value,
            Op::Full { value: Scalar::Int(value), .. } if dtype != DType::Bool => *value as f64,
            Op::Cast(_) | Op::Reshape(_) if dtype.is_float() => operand(0)?,
            Op::Unary(UnaryOp::Sqrt) => operand(0)?.sqrt(),
            Op::Binary(BinaryOp::Div) => operand(0)? / operand(1)?,
        })?;
        Some(if dtype == DType::F32 { f64::from(exact as f32) } else { exact })
    })
}

/// A value of a graph as a term.
#[derive(Clone, Copy)]
pub struct GraphTerm<'a> {
    graph: &'a Graph,
    pub value: ValueId,
}

impl Graph {
    pub fn term(&self, value: ValueId) -> GraphTerm<'_> {
        GraphTerm { graph: self, value }
    }
}

impl<'a> GraphTerm<'a> {
    /// The node that makes the value. An input has none.
    pub fn node(self) -> Option<&'a Node> {
        self.graph.producer(self.value).map(|position| &self.graph.nodes()[position])
    }
}

impl<'a> Term<'a> for GraphTerm<'a> {
    fn origin(self) -> Option<(&'a Op, SmallVec<[Self; 3]>)> {
        let Node { kind: NodeKind::Op(op), inputs, outputs, .. } = self.node()? else { return None };
        (outputs[0] == self.value).then(|| (op, inputs.iter().map(|&value| Self { value, ..self }).collect()))
    }

    /// For a list, this is the type of its items.
    fn ty(self) -> &'a TensorType {
        let (Type::Tensor(ty) | Type::List(ty)) = self.graph.type_of(self.value);
        ty
    }

    fn is(self, other: Self) -> bool {
        self.value == other.value
    }
}
