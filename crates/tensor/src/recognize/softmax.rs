//! Softmax and its logarithm, over the last axis. Without the maximum subtracted they overflow, and so differ.

use pelton_ir::BinaryOp::{Add, Div, Sub};
use pelton_ir::UnaryOp::{Exp, Log};
use pelton_ir::{Composite, Extreme, Op, Reduction};

use super::Match;
use super::term::Term;

pub(super) fn find(root: Term<'_>) -> Option<Match> {
    let (x, log) = softmax(root).map(|x| (x, false)).or_else(|| Some((log_softmax(root)?, true)))?;
    Some(Match::composite(Composite::Softmax { log }, x))
}

fn softmax(root: Term<'_>) -> Option<Term<'_>> {
    let [powers, total] = root.binary(Div)?;
    let shift = Shift::of(powers.unary(Exp)?)?;
    (total.is_column_of(shift.x) && Shift::of_total(total)?.is(&shift)).then_some(shift.x)
}

/// `(x - top) - log(total)` or `x - (top + log(total))`.
fn log_softmax<'a>(root: Term<'a>) -> Option<Term<'a>> {
    let [left, right] = root.binary(Sub)?;
    let completed = |shift: Shift<'a>, log_total: Term<'a>| {
        let inner = Shift::of_total(log_total.unreshaped().unary(Log)?)?;
        (log_total.is_column_of(shift.x) && inner.is(&shift)).then_some(shift.x)
    };
    let shifted_first = Shift::of(left).and_then(|shift| completed(shift, right));
    shifted_first.or_else(|| right.either_order(Add, |top, log_total| completed(Shift::new(left, top)?, log_total)))
}

/// `x - top`, where `top` has the maxima of the rows of `x`.
struct Shift<'a> {
    x: Term<'a>,
    top: Term<'a>,
}

impl<'a> Shift<'a> {
    fn new(x: Term<'a>, top: Term<'a>) -> Option<Self> {
        (top.is_column_of(x) && maximum(top.detached_or_not())?.is(x)).then_some(Self { x, top })
    }

    fn of(term: Term<'a>) -> Option<Self> {
        term.binary(Sub).and_then(|[x, top]| Self::new(x, top))
    }

    /// The shift in `sum(exp(shift))`.
    fn of_total(total: Term<'a>) -> Option<Self> {
        Self::of(total.reduced_rows(Reduction::Sum)?.unary(Exp)?)
    }

    /// The gradients of two uses of the maximum cancel only if they take the same way.
    fn is(&self, other: &Self) -> bool {
        let are_detached = !self.top.needs_gradient() && !other.top.needs_gradient();
        self.x.is(other.x) && (are_detached || self.top.is(other.top))
    }
}

/// `x` for the maxima of its rows, which PyTorch's `max(dim=)` finds by their positions.
fn maximum(top: Term<'_>) -> Option<Term<'_>> {
    top.reduced_rows(Reduction::Max).or_else(|| {
        let (Op::Gather { axis }, operands) = top.unreshaped().origin()? else { return None };
        let [x] = operands[1].detached_or_not().operands(Op::ArgReduce { extreme: Extreme::Max, axis: *axis })?;
        (x.is(operands[0]) && x.last_axis() == Some(*axis)).then_some(operands[0])
    })
}
