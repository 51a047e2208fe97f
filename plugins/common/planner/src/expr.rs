//! What a kernel computes at one point of its grid. Layouts in an expression broadcast to that grid.

use std::collections::{HashMap, HashSet};
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};
use std::rc::Rc;

use pelton_ir::{BinaryOp, CompareOp, DType, Distribution, Op, Scalar, UnaryOp, lookup};

use crate::{Layout, View};

#[derive(Clone)]
pub enum Term {
    /// `()`: a parameter of the launch, so that its value makes no new shader.
    Number(Scalar),
    /// `()`: the uint32 position that the layout gives this point.
    Position(Layout),
    /// `(position)`: an element of the storage, which must be among those of the view.
    Element(View),
    /// `(operands...)`: an elementwise operation.
    Apply(Op),
    /// `(key, offset, position)`
    Random(Distribution),
    /// `(start, len, value, after_equals)`: the uint32 place of the value among `len` ascending elements from the
    /// position `start`, which are spaced as the view's last axis. NaN is the largest.
    Place(View),
    /// `()`: the total with this number among those that the kernel has summed or folded for the point.
    Total(usize),
}

pub struct Node {
    pub term: Term,
    pub operands: Vec<Expr>,
    pub dtype: DType,
}

/// A clone is the same value, which a kernel computes once.
#[derive(Clone)]
pub struct Expr(Rc<Node>);

impl std::ops::Deref for Expr {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Expr {
    pub fn new(term: Term, operands: &[&Self], dtype: DType) -> Self {
        Self(Rc::new(Node { term, operands: operands.iter().copied().cloned().collect(), dtype }))
    }

    pub fn number(value: impl Into<Scalar>, dtype: DType) -> Self {
        Self::new(Term::Number(value.into()), &[], dtype)
    }

    /// A length, or a stride: positions wrap, so a negative one works too.
    pub fn index(value: i64) -> Self {
        Self::number(i64::from(value as u32), DType::U32)
    }

    pub fn position(layout: Layout) -> Self {
        Self::new(Term::Position(layout), &[], DType::U32)
    }

    /// The point's uint32 index along an axis of the grid.
    pub fn index_along(dims: &[usize], axis: usize) -> Self {
        Self::position(Layout::index_along(dims, axis))
    }

    pub fn total(number: usize, dtype: DType) -> Self {
        Self::new(Term::Total(number), &[], dtype)
    }

    pub fn element(source: &View, position: &Self) -> Self {
        Self::new(Term::Element(source.clone()), &[position], source.dtype)
    }

    pub fn load(source: &View) -> Self {
        Self::element(source, &Self::position(source.layout.clone()))
    }

    /// The element of `source` whose index along an axis is `index` rather than this point's.
    pub fn load_along(source: &View, axis: usize, index: &Self) -> Self {
        let start = Self::position(source.narrow(axis, 0, 1).layout);
        Self::element(source, &(start + index.cast(DType::U32) * Self::index(source.layout.strides[axis])))
    }

    pub fn apply(op: &Op, operands: &[&Self]) -> Self {
        let last = operands[operands.len() - 1].dtype;
        let dtype = lookup!(*op, {
            Op::Compare(_) => DType::Bool,
            Op::Cast(dtype) => dtype,
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Composite(_) => last,
        });
        let dtype = dtype.expect("`supports` admits no other elementwise operation");
        Self::new(Term::Apply(op.clone()), operands, dtype)
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if self.dtype == dtype { self.clone() } else { Self::apply(&Op::Cast(dtype), &[self]) }
    }

    /// Half precision as float32, in which it is computed.
    pub fn widened(&self) -> Self {
        self.cast(self.dtype.widened())
    }

    pub fn exp(&self) -> Self {
        self.unary(UnaryOp::Exp)
    }

    pub fn unary(&self, op: UnaryOp) -> Self {
        Self::apply(&Op::Unary(op), &[self])
    }

    pub fn binary(&self, op: BinaryOp, other: impl Operand) -> Self {
        Self::apply(&Op::Binary(op), &[self, &other.beside(self)])
    }

    pub fn is(&self, op: CompareOp, other: impl Operand) -> Self {
        Self::apply(&Op::Compare(op), &[self, &other.beside(self)])
    }

    pub fn is_nan(&self) -> Self {
        self.is(CompareOp::Ne, self)
    }

    /// This, but `other` where the condition holds.
    pub fn unless(&self, condition: &Self, other: impl Operand) -> Self {
        Self::apply(&Op::Select, &[condition, &other.beside(self), self])
    }

    /// Tells values apart.
    pub fn identity(&self) -> *const Node {
        Rc::as_ptr(&self.0)
    }

    /// All that the roots are made of, each once and after its operands.
    pub fn in_order<'a>(roots: impl IntoIterator<Item = &'a Self>) -> Vec<&'a Self> {
        fn visit<'a>(expr: &'a Expr, seen: &mut HashSet<*const Node>, order: &mut Vec<&'a Expr>) {
            if seen.insert(expr.identity()) {
                expr.operands.iter().for_each(|operand| visit(operand, seen, order));
                order.push(expr);
            }
        }
        let (mut seen, mut order) = (HashSet::new(), Vec::new());
        roots.into_iter().for_each(|root| visit(root, &mut seen, &mut order));
        order
    }

    /// The layouts of the positions that it is made of, on a grid.
    pub fn layouts(&self, grid: &[usize]) -> Vec<Layout> {
        let layout =
            |expr: &Self| if let Term::Position(layout) = &expr.term { Some(layout.broadcast(grid)) } else { None };
        Self::in_order([self]).into_iter().filter_map(layout).collect()
    }
}

/// Rebuilds expressions with other leaves. Values that they share stay shared.
pub struct Substitution<F> {
    leaf: F,
    done: HashMap<*const Node, (Expr, Expr)>,
}

impl<F: Fn(&Term) -> Option<Expr>> Substitution<F> {
    /// `leaf` gives what takes the place of a term, if anything does.
    pub fn new(leaf: F) -> Self {
        Self { leaf, done: HashMap::new() }
    }

    pub fn of(&mut self, expr: &Expr) -> Expr {
        if let Some((_, new)) = self.done.get(&expr.identity()) {
            return new.clone();
        }
        let new = (self.leaf)(&expr.term).unwrap_or_else(|| {
            let operands = expr.operands.iter().map(|operand| self.of(operand)).collect();
            Expr(Rc::new(Node { term: expr.term.clone(), operands, dtype: expr.dtype }))
        });
        // The old one is kept, so that no other can get its address.
        self.done.insert(expr.identity(), (expr.clone(), new.clone()));
        new
    }
}

/// An expression, or a number that takes the dtype of the expression beside it.
pub trait Operand {
    fn beside(self, other: &Expr) -> Expr;
}

impl Operand for Expr {
    fn beside(self, _: &Expr) -> Expr {
        self
    }
}

impl Operand for &Expr {
    fn beside(self, _: &Expr) -> Expr {
        self.clone()
    }
}

impl<T: Into<Scalar>> Operand for T {
    fn beside(self, other: &Expr) -> Expr {
        Expr::number(self, other.dtype)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident,)+) => {$(
        impl<T: Operand> $trait<T> for &Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.binary(BinaryOp::$op, other)
            }
        }

        impl<T: Operand> $trait<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.binary(BinaryOp::$op, other)
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor,);
