//! Softmax and its logarithm, over the last axis. Without the maximum subtracted they overflow, and so differ.

use pelton_ir::BinaryOp::{Add, Div, Sub};
use pelton_ir::UnaryOp::{Exp, Log};
use pelton_ir::{Composite, Extreme, Op, Reduction, Term, destructure};

use super::Match;
use super::term::TracedTerm;

pub(super) fn find(root: TracedTerm<'_>) -> Option<Match> {
    let (x, log) = softmax(root).map(|x| (x, false)).or_else(|| Some((log_softmax(root)?, true)))?;
    Some(Match::composite(Composite::Softmax { log }, x))
}

fn softmax(root: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    destructure!(root => Binary(Div)[Unary(Exp)[shifted], total]);
    let shift = Shift::of(shifted)?;
    (total.is_column_of(shift.x) && Shift::of_total(total)?.is(&shift)).then_some(shift.x)
}

/// `(x - top) - log(total)` or `x - (top + log(total))`.
fn log_softmax<'a>(root: TracedTerm<'a>) -> Option<TracedTerm<'a>> {
    let [left, right] = root.binary(Sub)?;
    let completed = |shift: Shift<'a>, log_total: TracedTerm<'a>| {
        let inner = Shift::of_total(log_total.unreshaped().unary(Log)?)?;
        (log_total.is_column_of(shift.x) && inner.is(&shift)).then_some(shift.x)
    };
    let shifted_first = Shift::of(left).and_then(|shift| completed(shift, right));
    shifted_first.or_else(|| right.either_order(Add, |top, log_total| completed(Shift::new(left, top)?, log_total)))
}

/// `x - top`, where `top` has the maxima of the rows of `x`.
struct Shift<'a> {
    x: TracedTerm<'a>,
    top: TracedTerm<'a>,
}

impl<'a> Shift<'a> {
    fn new(x: TracedTerm<'a>, top: TracedTerm<'a>) -> Option<Self> {
        (top.is_column_of(x) && maximum(top.detached_or_not())?.is(x)).then_some(Self { x, top })
    }

    fn of(term: TracedTerm<'a>) -> Option<Self> {
        term.binary(Sub).and_then(|[x, top]| Self::new(x, top))
    }

    /// The shift in `sum(exp(shift))`.
    fn of_total(total: TracedTerm<'a>) -> Option<Self> {
        Self::of(total.reduced_rows(Reduction::Sum)?.unary(Exp)?)
    }

    /// The gradients of two uses of the maximum cancel only if they take the same way.
    fn is(&self, other: &Self) -> bool {
        let are_detached = !self.top.needs_gradient() && !other.top.needs_gradient();
        self.x.is(other.x) && (are_detached || self.top.is(other.top))
    }
}

/// `x` for the maxima of its rows, which PyTorch's `max(dim=)` finds by their positions.
fn maximum(top: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    top.reduced_rows(Reduction::Max).or_else(|| {
        destructure!(top.unreshaped() => Gather { axis }[rows, positions]);
        let [x] = positions.detached_or_not().operands(Op::ArgReduce { extreme: Extreme::Max, axis: *axis })?;
        (x.is(rows) && x.last_axis() == Some(*axis)).then_some(rows)
    })
}
