//! Questions about symbolic sizes. The example's sizes answer them, and a guard keeps each answer true.

use pelton_ir::{Bindings, NodeKind, Result, Size, Symbol, ensure, error};
use pelton_runtime::site;

use super::{Session, check_active, is_active, push, with_session};
use crate::Tensor;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Zero,
    NotZero,
    NotNegative,
}

/// What a graph needs of its symbols.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Guard {
    pub size: Size,
    pub relation: Relation,
}

impl Guard {
    /// The answer, where it is the same for all values of the symbols.
    fn certainty(&self) -> Option<bool> {
        let is_zero =
            (self.size == Size::ZERO).then_some(true).or((!self.size.may_equal(&Size::ZERO)).then_some(false));
        match self.relation {
            Relation::Zero => is_zero,
            Relation::NotZero => is_zero.map(|is_zero| !is_zero),
            Relation::NotNegative if self.size.surely_less(&Size::ZERO) => Some(false),
            Relation::NotNegative => Size::ZERO.surely_at_most(&self.size).then_some(true),
        }
    }

    /// Tells whether the guard holds for these sizes. It gives `None` while some symbol is unbound.
    pub(crate) fn answer(&self, bindings: &Bindings) -> Option<bool> {
        Self { size: self.size.bind(bindings).constant()?.into(), ..*self }.certainty()
    }

    fn negated(&self) -> Self {
        match self.relation {
            Relation::Zero => Self { size: self.size.clone(), relation: Relation::NotZero },
            Relation::NotZero => Self { size: self.size.clone(), relation: Relation::Zero },
            Relation::NotNegative => Self { size: -&self.size - 1, relation: Relation::NotNegative },
        }
    }
}

impl std::fmt::Display for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sign = match self.relation {
            Relation::Zero => "==",
            Relation::NotZero => "!=",
            Relation::NotNegative => ">=",
        };
        write!(f, "{} {sign} 0", self.size)
    }
}

fn depends_on_data(size: &Size) -> pelton_ir::Error {
    let remedy = "use it only in tensor operations, or choose with pt.cond";
    error!(Runtime, "the size {size} depends on data, so Python cannot read it during a trace; {remedy}")
        .called_at(site::current())
}

/// Tells whether the relation holds, and adds a guard if only the example says so. `None` means that data decides.
pub fn decide(size: &Size, relation: Relation) -> Option<bool> {
    let question = Guard { size: size.clone(), relation };
    question.certainty().or_else(|| {
        is_active().then_some(())?;
        with_session(|session| {
            let answer = question.answer(&session.hints)?;
            let guard = if answer { question } else { question.negated() };
            if !session.guards.contains(&guard) {
                session.guards.push(guard);
            }
            Some(answer)
        })
    })
}

/// For a check that no shape rule will make again. Sizes that depend on data are taken to be equal.
pub fn are_equal(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b || decide(&(a - b), Relation::Zero) != Some(false))
}

/// Does the same as [`decide`] for a branch in the user's code, where a size that depends on data is an error.
pub fn holds(size: &Size, relation: Relation) -> Result<bool> {
    size.constant().map_or_else(|| check_active("a symbolic size"), |_| Ok(()))?;
    decide(size, relation).ok_or_else(|| depends_on_data(size))
}

/// The example's value. The graph is then good for that value only.
pub fn specialize(size: &Size) -> Result<i64> {
    if let Some(value) = size.constant() {
        return Ok(value);
    }
    ensure!(size.is_valid(), Value, "a size is too large");
    check_active("a symbolic size")?;
    let value = with_session(|session| size.bind(&session.hints)).constant().ok_or_else(|| depends_on_data(size))?;
    holds(&(size - value), Relation::Zero).map(|_| value)
}

/// Like `is_one`, it takes a size that depends on data to be ordinary. Shape rules check that when the program runs.
#[inline]
pub(crate) fn is_negative(size: &Size) -> bool {
    size.constant().map_or_else(|| decide(size, Relation::NotNegative) == Some(false), |value| value < 0)
}

pub(crate) fn is_one(size: &Size) -> bool {
    decide(&(size - 1), Relation::Zero) == Some(true)
}

/// The minimum. A symbolic `bound` is rarely past its limit, and a guard for that keeps later sizes simple.
#[inline]
pub(crate) fn smaller(bound: &Size, limit: &Size) -> Size {
    let is_within = || decide(&(limit - bound), Relation::NotNegative);
    match bound.constant().is_none().then(is_within).flatten() {
        Some(is_within) => if is_within { bound } else { limit }.clone(),
        None => bound.minimum(limit),
    }
}

/// A dynamic integer argument, with the example's value.
pub fn integer(name: &str, value: i64) -> Result<Size> {
    check_active("a symbolic size")?;
    with_session(|session| session.symbol(name, value))
}

impl Session {
    pub(super) fn symbol(&mut self, name: &str, value: i64) -> Result<Size> {
        ensure!(!name.is_empty() && !name.starts_with('#'), Value, "{name:?} cannot name a dynamic size");
        let hint = *self.hints.entry(Symbol::new(name)).or_insert(value);
        ensure!(hint == value, Value, "the dynamic size {name:?} is {hint} in one place and {value} in another");
        Ok(Symbol::new(name).into())
    }
}

impl Tensor {
    /// One int64 as a size. This waits for a value; without one it is a new symbol.
    pub fn to_size(&self) -> Result<Size> {
        if !self.is_traced() {
            return Ok(self.item::<i64>()?.into());
        }
        check_active("a traced count")?;
        let symbol = with_session(|session| {
            session.measured += 1;
            Symbol::new(&format!("#{}", session.measured))
        });
        push(NodeKind::Measure(symbol.clone()), &[self], self.device())?;
        Ok(symbol.into())
    }
}
