//! Sizes that may be symbolic: integer polynomials over named symbols, in one canonical form.

mod bytes;
mod polynomial;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

pub use self::polynomial::outgrown_sizes;
use self::polynomial::{Atom, Function, Polynomial};
use crate::{Result, bail, error};

/// A size that is not known yet. It is never negative.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Arc<str>);

impl Symbol {
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub type Bindings = BTreeMap<Symbol, i64>;

/// An integer expression. `==` compares canonical forms, so it means "provably equal".
///
/// Arithmetic never fails: like NaN, an overflow, a division by zero or an expression past the cap on its length
/// gives an invalid size, which spreads, and which no tensor type accepts.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Size(Representation);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Representation {
    Constant(i64),
    Symbolic(Arc<Polynomial>),
    Invalid,
}

/// The last step in working out a size.
pub enum Formula {
    Number(i64),
    Symbol(Symbol),
    Sum(Size, Size),
    Product(Size, Size),
    FloorDiv(Size, Size),
    Min(Size, Size),
    Max(Size, Size),
    Broadcast(Size, Size),
}

impl Size {
    pub const ZERO: Self = Self(Representation::Constant(0));
    pub const ONE: Self = Self(Representation::Constant(1));
    const INVALID: Self = Self(Representation::Invalid);

    #[inline]
    pub fn constant(&self) -> Option<i64> {
        match self.0 {
            Representation::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// The value, for the uses that cannot do without it.
    #[inline]
    pub fn known(&self) -> Result<usize> {
        match self.0 {
            Representation::Constant(value) => {
                usize::try_from(value).map_err(|_| error!(Value, "the size {value} is negative"))
            }
            Representation::Symbolic(_) => bail!(Unsupported, "the size {self} must be known here, but it is symbolic"),
            Representation::Invalid => bail!(Value, "a size is too large"),
        }
    }

    pub fn is_valid(&self) -> bool {
        self.0 != Representation::Invalid
    }

    /// The symbol, if the size is nothing more.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        if let Some(Atom::Symbol(symbol)) = polynomial::as_atom(self) { Some(symbol) } else { None }
    }

    /// None for an invalid size.
    pub fn formula(&self) -> Option<Formula> {
        match &self.0 {
            Representation::Constant(value) => Some(Formula::Number(*value)),
            Representation::Symbolic(polynomial) => polynomial.formula(),
            Representation::Invalid => None,
        }
    }

    /// Visits a symbol as often as it occurs.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        if let Representation::Symbolic(polynomial) = &self.0 {
            polynomial.for_each_symbol(visit);
        }
    }

    /// Whether it is less than `other` for every value of the symbols.
    #[inline]
    pub fn surely_less(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Representation::Constant(a), Representation::Constant(b)) => a < b,
            _ => (other - self).lower_bound().is_some_and(|gap| gap > 0),
        }
    }

    pub fn surely_at_most(&self, other: &Self) -> bool {
        self == other || (other - self).lower_bound().is_some_and(|gap| gap >= 0)
    }

    /// False only if the two differ for every value of the symbols. Shape rules refuse no more than that, and run
    /// again once the symbols are bound.
    #[inline]
    pub fn may_equal(&self, other: &Self) -> bool {
        self == other || !(self.surely_less(other) || other.surely_less(self))
    }

    /// Rounds toward negative infinity, as Python's `//` does.
    #[must_use]
    pub fn floor_div(&self, divisor: &Self) -> Self {
        match (&self.0, &divisor.0) {
            (Representation::Invalid, _) | (_, Representation::Invalid | Representation::Constant(0)) => Self::INVALID,
            (&Representation::Constant(a), &Representation::Constant(b)) => {
                Self::checked(a.checked_div(b).map(|quotient| quotient - i64::from(a % b != 0 && (a < 0) != (b < 0))))
            }
            _ => polynomial::floor_div(self, divisor),
        }
    }

    #[must_use]
    pub fn ceil_div(&self, divisor: i64) -> Self {
        (self - 1).floor_div(&divisor.into()) + 1
    }

    #[must_use]
    pub fn minimum(&self, other: &Self) -> Self {
        match self.sorted(other) {
            Some((smaller, _)) => smaller.clone(),
            None => Function::Min.of_unordered(self, other),
        }
    }

    #[must_use]
    pub fn maximum(&self, other: &Self) -> Self {
        match self.sorted(other) {
            Some((_, larger)) => larger.clone(),
            None => Function::Max.of_unordered(self, other),
        }
    }

    /// The size to which both broadcast, unless they surely do not.
    #[inline]
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        match (&self.0, &other.0) {
            _ if self == other => Some(self.clone()),
            (Representation::Constant(1), _) => Some(other.clone()),
            (_, Representation::Constant(1)) => Some(self.clone()),
            (Representation::Constant(_), Representation::Constant(_)) => None,
            (Representation::Constant(_), _) => Some(self.clone()),
            (_, Representation::Constant(_)) => Some(other.clone()),
            _ if polynomial::absorbs(self, other) => Some(self.clone()),
            _ if polynomial::absorbs(other, self) => Some(other.clone()),
            _ => Some(Function::Broadcast.of_unordered(self, other)),
        }
    }

    /// Replaces the symbols that have a binding by their values.
    #[must_use]
    pub fn bind(&self, bindings: &Bindings) -> Self {
        match &self.0 {
            Representation::Symbolic(polynomial) => polynomial.bind(bindings),
            _ => self.clone(),
        }
    }

    fn sorted<'a>(&'a self, other: &'a Self) -> Option<(&'a Self, &'a Self)> {
        match (&self.0, &other.0) {
            (Representation::Constant(a), Representation::Constant(b)) => {
                Some(if a <= b { (self, other) } else { (other, self) })
            }
            _ if self.surely_at_most(other) => Some((self, other)),
            _ => other.surely_at_most(self).then_some((other, self)),
        }
    }

    fn lower_bound(&self) -> Option<i64> {
        match &self.0 {
            Representation::Constant(value) => Some(*value),
            Representation::Symbolic(polynomial) => polynomial.lower_bound(),
            Representation::Invalid => None,
        }
    }

    #[inline]
    fn checked(value: Option<i64>) -> Self {
        value.map_or(Self::INVALID, Self::from)
    }
}

impl From<i64> for Size {
    #[inline]
    fn from(value: i64) -> Self {
        Self(Representation::Constant(value))
    }
}

impl From<usize> for Size {
    #[inline]
    fn from(value: usize) -> Self {
        Self::checked(value.try_into().ok())
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $checked:ident, $symbolic:expr) => {
        impl $trait<&Size> for &Size {
            type Output = Size;

            #[inline]
            fn $method(self, other: &Size) -> Size {
                match (&self.0, &other.0) {
                    (Representation::Constant(a), Representation::Constant(b)) => Size::checked(a.$checked(*b)),
                    _ => $symbolic(self, other),
                }
            }
        }

        operator!(@forward $trait, $method, Size, &Size, |other| other);
        operator!(@forward $trait, $method, Size, Size, |other| &other);
        operator!(@forward $trait, $method, &Size, Size, |other| &other);
        operator!(@forward $trait, $method, Size, i64, |other| &Size::from(other));
        operator!(@forward $trait, $method, &Size, i64, |other| &Size::from(other));
    };
    (@forward $trait:ident, $method:ident, $left:ty, $right:ty, |$other:ident| $borrowed:expr) => {
        impl $trait<$right> for $left {
            type Output = Size;

            #[inline]
            fn $method(self, $other: $right) -> Size {
                <&Size as $trait<&Size>>::$method(&self, $borrowed)
            }
        }
    };
}

operator!(Add, add, checked_add, polynomial::add);
operator!(Sub, sub, checked_sub, |a, b: &Size| polynomial::add(a, &-b));
operator!(Mul, mul, checked_mul, polynomial::multiply);

impl Neg for &Size {
    type Output = Size;

    fn neg(self) -> Size {
        self * -1
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Representation::Constant(value) => write!(f, "{value}"),
            Representation::Symbolic(polynomial) => write!(f, "{polynomial}"),
            Representation::Invalid => f.write_str("<too large>"),
        }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
