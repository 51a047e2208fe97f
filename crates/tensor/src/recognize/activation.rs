//! GELU and SiLU. Each is a polynomial in `x` and a gate, whose argument is a polynomial in `x`. Expanding the
//! polynomials covers every order of the factors and every place for the constants.

use std::collections::BTreeMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use pelton_ir::BinaryOp::{Add, Div, Mul, Pow};
use pelton_ir::{Activation, Composite, Op, REACH, Term, UnaryOp, lookup};

use super::Match;
use super::term::{TracedTerm, is_close};

/// The powers of `x` and of the gate.
type Powers = [usize; 2];

/// In the order of the powers.
type Expected = &'static [(Powers, f64)];

const TANH_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU: Expected = &[([1, 0], 0.5), ([1, 1], 0.5)];

/// The activation that has this gate, the gate's argument, and the whole.
fn formula(gate: &Op) -> Option<(Activation, Expected, Expected)> {
    lookup!(gate, {
        Op::Unary(UnaryOp::Erf) => (Activation::Gelu, &[([1, 0], FRAC_1_SQRT_2)], GELU),
        Op::Unary(UnaryOp::Tanh) => {
            (Activation::GeluTanh, &[([1, 0], TANH_SCALE), ([3, 0], TANH_SCALE * 0.044715)], GELU)
        }
        Op::Composite(Composite::Activation(Activation::Sigmoid)) => {
            (Activation::Silu, &[([1, 0], 1.0)], &[([1, 1], 1.0)])
        }
    })
}

pub(super) fn find(root: TracedTerm<'_>) -> Option<Match> {
    const GATE_DEPTH: usize = 4;
    search(root, GATE_DEPTH, &|gate| {
        let (op, operands) = gate.origin()?;
        let (activation, argument, whole) = formula(op)?;
        search(operands[0], REACH, &|x| {
            let is_found = expands_to(operands[0], &[x], argument) && expands_to(root, &[x, gate], whole);
            is_found.then(|| Match::composite(Composite::Activation(activation), x))
        })
    })
}

/// Tries `term`, and then the parts of its arithmetic.
fn search<'a>(term: TracedTerm<'a>, reach: usize, find: &dyn Fn(TracedTerm<'a>) -> Option<Match>) -> Option<Match> {
    find(term).or_else(|| {
        let (Op::Binary(Add | Mul | Div | Pow), operands) = term.origin()? else { return None };
        operands.into_iter().find_map(|operand| search(operand, reach.checked_sub(1)?, find))
    })
}

fn expands_to(term: TracedTerm<'_>, variables: &[TracedTerm<'_>], expected: Expected) -> bool {
    expand(term, variables, REACH).is_some_and(|found| {
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| *a.0 == b.0 && is_close(*a.1, b.1))
    })
}

/// Only positive constants are taken, so that nothing cancels here that would not cancel in floats.
fn expand(term: TracedTerm<'_>, variables: &[TracedTerm<'_>], reach: usize) -> Option<BTreeMap<Powers, f64>> {
    if let Some(position) = variables.iter().position(|variable| variable.is(term)) {
        return Some([([0, 1].map(|at| usize::from(at == position)), 1.0)].into());
    }
    if let Some(number) = term.number() {
        return (number > 0.0).then(|| [([0, 0], number)].into());
    }
    let (op, operands) = term.origin()?;
    let operand = |at: usize| expand(operands[at], variables, reach.checked_sub(1)?);
    lookup!(op, {
        Op::Binary(Add) => Some(sum(operand(0)?.into_iter().chain(operand(1)?))),
        Op::Binary(Mul) => Some(product(&operand(0)?, &operand(1)?)),
        Op::Binary(Div) => {
            let divisor = operands[1].number().filter(|&divisor| divisor > 0.0)?;
            Some(product(&operand(0)?, &[([0, 0], 1.0 / divisor)].into()))
        }
        Op::Binary(Pow) if term.base(3.0).is_some() => operand(0).map(|base| product(&product(&base, &base), &base)),
    })?
    .filter(|polynomial| polynomial.keys().all(|&[x, gate]| x <= 3 && gate <= 1))
}

fn sum(terms: impl Iterator<Item = (Powers, f64)>) -> BTreeMap<Powers, f64> {
    let mut sum = BTreeMap::new();
    terms.for_each(|(powers, coefficient)| *sum.entry(powers).or_default() += coefficient);
    sum
}

fn product(a: &BTreeMap<Powers, f64>, b: &BTreeMap<Powers, f64>) -> BTreeMap<Powers, f64> {
    sum(a.iter().flat_map(|(p, x)| b.iter().map(move |(q, y)| ([p[0] + q[0], p[1] + q[1]], x * y))))
}
