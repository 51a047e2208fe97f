//! The canonical form of a symbolic size: sorted terms, each a coefficient times sorted atoms.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Bindings, Formula, Representation, Size, Symbol};

/// Terms and atoms in one expression, nested ones included. It bounds the time and the recursion of all that is here.
const LONGEST: usize = 256;

thread_local!(static OUTGROWN: Cell<u64> = const { Cell::new(0) });

/// How many expressions on this thread have been too long to keep.
///
/// Questions about such a size have no answer. So a trace during which this count rises is made again with fixed sizes.
pub fn outgrown_sizes() -> u64 {
    OUTGROWN.get()
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Atom {
    Symbol(Symbol),
    /// What a polynomial cannot express stays opaque.
    Call(Function, Size, Size),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Function {
    FloorDiv,
    Min,
    Max,
    Broadcast,
}

type Term = (Vec<Atom>, i64);

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Polynomial {
    terms: Vec<Term>,
    length: usize,
}

pub(super) fn terms_of(size: &Size) -> Option<Vec<Term>> {
    match &size.0 {
        Representation::Constant(value) => Some(vec![(Vec::new(), *value)]),
        Representation::Symbolic(polynomial) => Some(polynomial.terms.clone()),
        Representation::Invalid => None,
    }
}

fn length_of(size: &Size) -> usize {
    if let Representation::Symbolic(polynomial) = &size.0 { polynomial.length } else { 1 }
}

fn canonical(terms: impl IntoIterator<Item = Term>) -> Option<Size> {
    let mut merged = BTreeMap::new();
    for (mut atoms, coefficient) in terms {
        atoms.sort();
        let sum: &mut i64 = merged.entry(atoms).or_default();
        *sum = sum.checked_add(coefficient)?;
    }
    let terms: Vec<Term> = merged.into_iter().filter(|(_, coefficient)| *coefficient != 0).collect();
    let length = terms.iter().map(|(atoms, _)| 1 + atoms.iter().map(Atom::length).sum::<usize>()).sum();
    match terms.as_slice() {
        [] => Some(Size::ZERO),
        [(atoms, value)] if atoms.is_empty() => Some((*value).into()),
        _ if length > LONGEST => {
            OUTGROWN.set(OUTGROWN.get() + 1);
            None
        }
        _ => Some(Size(Representation::Symbolic(Arc::new(Polynomial { terms, length })))),
    }
}

fn or_invalid(compute: impl FnOnce() -> Option<Size>) -> Size {
    compute().unwrap_or(Size::INVALID)
}

pub(super) fn add(a: &Size, b: &Size) -> Size {
    or_invalid(|| canonical(terms_of(a)?.into_iter().chain(terms_of(b)?)))
}

pub(super) fn multiply(a: &Size, b: &Size) -> Size {
    or_invalid(|| {
        let (left, right) = (terms_of(a)?, terms_of(b)?);
        let pairs = left.iter().flat_map(|x| right.iter().map(move |y| (x, y)));
        let products = pairs.map(|(x, y)| Some(([x.0.as_slice(), &y.0].concat(), x.1.checked_mul(y.1)?)));
        canonical(products.collect::<Option<Vec<_>>>()?)
    })
}

/// Takes out the terms that the divisor divides, which is exact wherever the division is defined.
pub(super) fn floor_div(dividend: &Size, divisor: &Size) -> Size {
    or_invalid(|| {
        let (mut quotient, mut rest) = (Vec::new(), Vec::new());
        let divisor_terms = terms_of(divisor)?;
        if let Some(exact) = (divisor_terms.len() > 1).then(|| exact_quotient(dividend, divisor)).flatten() {
            return Some(exact);
        }
        for term in terms_of(dividend)? {
            match divisor_terms.as_slice() {
                [only] => divide_term(&term, only).map_or_else(|| rest.push(term), |exact| quotient.push(exact)),
                _ => rest.push(term),
            }
        }
        let rest = canonical(rest)?;
        let remainder = match (rest.constant(), divisor.constant()) {
            (Some(0), _) => Size::ZERO,
            (Some(_), Some(_)) => rest.floor_div(divisor),
            _ => one_division(&rest, divisor)
                .unwrap_or_else(|| Atom::Call(Function::FloorDiv, rest, divisor.clone()).into()),
        };
        Some(canonical(quotient)? + remainder)
    })
}

/// Long division, if it leaves nothing. An image's `(h + 1) * (w + 1)` positions are such a divisor.
fn exact_quotient(dividend: &Size, divisor: &Size) -> Option<Size> {
    let leading = |size: &Size| terms_of(size)?.into_iter().max_by_key(|(atoms, _)| (atoms.len(), atoms.clone()));
    let (first, mut rest, mut quotient) = (leading(divisor)?, dividend.clone(), Size::ZERO);
    while rest != Size::ZERO {
        let term = canonical([divide_term(&leading(&rest)?, &first)?])?;
        (rest, quotient) = (rest - &term * divisor, Some(quotient + term).filter(Size::is_valid)?);
    }
    Some(quotient)
}

/// `(a // b + c) // d` is `(a + b * c) // (b * d)` for a positive `d`, so strided layers keep their sizes short.
fn one_division(dividend: &Size, divisor: &Size) -> Option<Size> {
    let offset = terms_of(dividend)?.iter().find(|(atoms, _)| atoms.is_empty()).map_or(0, |term| term.1);
    let quotient = dividend - offset;
    let Atom::Call(Function::FloorDiv, a, b) = as_atom(&quotient)? else { return None };
    let is_positive = |size: &Size| size.constant().is_some_and(|value| value > 0);
    (is_positive(b) && is_positive(divisor)).then(|| (a + b * offset).floor_div(&(b * divisor))).filter(Size::is_valid)
}

fn divide_term((atoms, coefficient): &Term, divisor: &Term) -> Option<Term> {
    let mut atoms = atoms.clone();
    for factor in &divisor.0 {
        atoms.remove(atoms.iter().position(|atom| atom == factor)?);
    }
    (coefficient.checked_rem(divisor.1)? == 0).then(|| (atoms, coefficient / divisor.1))
}

/// Whether `a` surely stays as it is when it is broadcast with `b`. The slice `[:1]` of an `n` is `min(1, n)` long.
pub(super) fn absorbs(a: &Size, b: &Size) -> bool {
    match (as_atom(a), as_atom(b)) {
        _ if a == b => true,
        (_, Some(Atom::Call(Function::Broadcast, x, y))) => absorbs(a, x) && absorbs(a, y),
        (Some(Atom::Call(Function::Broadcast, x, y)), _) => absorbs(x, b) || absorbs(y, b),
        (_, Some(Atom::Call(Function::Min, one, whole))) => *one == Size::ONE && whole == a,
        _ => false,
    }
}

pub(super) fn as_atom(size: &Size) -> Option<&Atom> {
    let Representation::Symbolic(polynomial) = &size.0 else { return None };
    let [(atoms, 1)] = polynomial.terms.as_slice() else { return None };
    if let [atom] = atoms.as_slice() { Some(atom) } else { None }
}

impl Function {
    pub(super) const ALL: [Self; 4] = [Self::FloorDiv, Self::Min, Self::Max, Self::Broadcast];

    /// Files hold these names.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::FloorDiv => "floor_div",
            Self::Min => "min",
            Self::Max => "max",
            Self::Broadcast => "broadcast",
        }
    }

    pub(super) fn apply(self, a: &Size, b: &Size) -> Size {
        match self {
            Self::FloorDiv => a.floor_div(b),
            Self::Min => a.minimum(b),
            Self::Max => a.maximum(b),
            Self::Broadcast => or_invalid(|| a.broadcast(b)),
        }
    }

    pub(super) fn of_unordered(self, a: &Size, b: &Size) -> Size {
        if !(a.is_valid() && b.is_valid()) {
            return Size::INVALID;
        }
        Atom::Call(self, a.min(b).clone(), a.max(b).clone()).into()
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Self {
        or_invalid(|| canonical([(vec![atom], 1)]))
    }
}

impl Atom {
    fn length(&self) -> usize {
        match self {
            Self::Symbol(_) => 1,
            Self::Call(_, a, b) => 1 + length_of(a) + length_of(b),
        }
    }

    fn is_never_negative(&self) -> bool {
        let check = |size: &Size| size.lower_bound().is_some_and(|bound| bound >= 0);
        match self {
            Self::Symbol(_) => true,
            Self::Call(Function::Max, a, b) => check(a) || check(b),
            Self::Call(_, a, b) => check(a) && check(b),
        }
    }

    fn bind(&self, bindings: &Bindings) -> Size {
        match self {
            Self::Symbol(symbol) => bindings.get(symbol).map_or_else(|| self.clone().into(), |&value| value.into()),
            Self::Call(function, a, b) => function.apply(&a.bind(bindings), &b.bind(bindings)),
        }
    }
}

impl Polynomial {
    pub(super) fn formula(&self) -> Option<Formula> {
        let ((atoms, coefficient), other_terms) = self.terms.split_last()?;
        let (last, other_atoms) = atoms.split_last()?;
        Some(match last.clone() {
            _ if !other_terms.is_empty() => {
                Formula::Sum(canonical([(atoms.clone(), *coefficient)])?, canonical(other_terms.to_vec())?)
            }
            last if !other_atoms.is_empty() || *coefficient != 1 => {
                Formula::Product(last.into(), canonical([(other_atoms.to_vec(), *coefficient)])?)
            }
            Atom::Symbol(symbol) => Formula::Symbol(symbol),
            Atom::Call(Function::FloorDiv, a, b) => Formula::FloorDiv(a, b),
            Atom::Call(Function::Min, a, b) => Formula::Min(a, b),
            Atom::Call(Function::Max, a, b) => Formula::Max(a, b),
            Atom::Call(Function::Broadcast, a, b) => Formula::Broadcast(a, b),
        })
    }

    pub(super) fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        for atom in self.terms.iter().flat_map(|(atoms, _)| atoms) {
            match atom {
                Atom::Symbol(symbol) => visit(symbol),
                Atom::Call(_, a, b) => [a, b].into_iter().for_each(|size| size.for_each_symbol(visit)),
            }
        }
    }

    /// The constant term, if no other term can be negative.
    pub(super) fn lower_bound(&self) -> Option<i64> {
        self.terms.iter().try_fold(0, |bound, (atoms, coefficient)| match atoms.as_slice() {
            [] => Some(*coefficient),
            _ => (*coefficient > 0 && atoms.iter().all(Atom::is_never_negative)).then_some(bound),
        })
    }

    pub(super) fn bind(&self, bindings: &Bindings) -> Size {
        self.terms.iter().fold(Size::ZERO, |sum, (atoms, coefficient)| {
            sum + atoms.iter().fold(Size::from(*coefficient), |product, atom| product * atom.bind(bindings))
        })
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{symbol}"),
            Self::Call(function, a, b) => write!(f, "{}({a}, {b})", function.name()),
        }
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (atoms, coefficient)) in self.terms.iter().rev().enumerate() {
            let sign = match (position, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            };
            let magnitude = coefficient.unsigned_abs();
            let number = (magnitude != 1 || atoms.is_empty()).then(|| magnitude.to_string());
            let factors: Vec<_> = number.into_iter().chain(atoms.iter().map(Atom::to_string)).collect();
            write!(f, "{sign}{}", factors.join("*"))?;
        }
        Ok(())
    }
}
