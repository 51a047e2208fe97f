//! `softmax(query @ key.T * scale + mask) @ value`, with any number of masks that are added or selected.

use pelton_ir::BinaryOp::{Add, And};
use pelton_ir::CompareOp::{Eq, Ne};
use pelton_ir::{Combine, Composite, DType, Op, Result, Shape, Size, TensorType, Window};

use super::Match;
use super::mask::{HIDDEN, Mask, Masks};
use super::term::{REACH, Term};
use crate::Tensor;
use crate::ops::attention_with_log_sum_exp;

pub(super) fn find(root: Term<'_>) -> Option<Match> {
    let [weights, value] = root.operands(Op::MatMul)?;
    let guarded = under_nan_guard(weights.same_rows());
    let [scores] = guarded.unwrap_or(weights).same_rows().operands(Composite::Softmax { log: false })?;
    let Scores { query, transposed_key, formula } = Scores::of(scores, REACH)?;
    let is_regrouped = *weights.shape() != formula.masked;
    if matrix(weights.shape()) != matrix(&formula.masked)
        || (is_regrouped && batch(weights.shape()) != batch(root.shape()))
        || !formula.masks.can_be_added(query.needs_gradient() || transposed_key.needs_gradient())
    {
        return None;
    }
    let (zeroes_nan, shape) = (guarded.is_some(), root.shape().clone());
    Some(Match::new(&[query, transposed_key, value], move |leaves| {
        let value = if is_regrouped { regrouped(&leaves[2], &shape, &formula.masked)? } else { leaves[2].clone() };
        formula.attend(&leaves[0], &leaves[1].transposed()?, &value, zeroes_nan)?.reshape(shape)
    }))
}

/// `x` for `where(isnan(x), 0, x)`.
fn under_nan_guard(term: Term<'_>) -> Option<Term<'_>> {
    let [condition, zero, x] = term.operands(Op::Select)?;
    let compared: [_; 2] = condition.detached_or_not().operands(Op::Compare(Ne))?;
    (zero.number() == Some(0.0) && compared.iter().all(|side| side.is(x))).then_some(x)
}

struct Scores<'a> {
    query: Term<'a>,
    transposed_key: Term<'a>,
    formula: Formula,
}

struct Formula {
    scale: f64,
    masks: Masks,
    /// The shape of the product, which may be regrouped, as from `(batch * heads, ...)` to `(batch, heads, ...)`.
    product: Shape,
    /// The shape that met the first mask.
    unmasked: Shape,
    /// What the masks broadcast that to.
    masked: Shape,
}

impl<'a> Scores<'a> {
    fn of(term: Term<'a>, reach: usize) -> Option<Self> {
        let term = term.same_rows();
        if let Some(factors) = term.operands(Op::MatMul) {
            let [(query, first), (transposed_key, second)] = factors.map(unscaled);
            let [product, unmasked, masked] = std::array::from_fn(|_| term.shape().clone());
            let formula = Formula { scale: first, masks: Masks::default(), product, unmasked, masked };
            return Self { query, transposed_key, formula }.times(second);
        }
        let before = |inner: Term<'a>| Self::of(inner, reach.checked_sub(1)?);
        // An operation in place, such as `masked_fill_`, ends with an assignment.
        let assignment = Op::SliceUpdate { window: Window::whole(term.shape()), combine: Combine::Replace };
        if let Some([_, assigned]) = term.operands(assignment) {
            return before(assigned).filter(|_| assigned.shape() == term.shape());
        }
        if let Some((inner, factor)) = term.scaled() {
            return before(inner)?.times(factor);
        }
        let masked = |inner: Term<'a>, mask| before(inner)?.with_mask(mask, inner.shape(), term.shape());
        match term.operands(Op::Select) {
            Some([condition, a, b]) => match Mask::selecting(condition, a, true) {
                Some(mask) => masked(b, mask),
                None => masked(a, Mask::selecting(condition, b, false)?),
            },
            None => term.either_order(Add, |inner, addend| masked(inner, Mask::adding(addend)?)),
        }
    }

    fn times(mut self, factor: f64) -> Option<Self> {
        self.formula.scale *= factor;
        (factor > 0.0 && (self.formula.scale as f32).is_normal() && self.formula.masks.ignore_scaling()).then_some(self)
    }

    fn with_mask(mut self, mask: Mask, before: &Shape, after: &Shape) -> Option<Self> {
        let formula = &mut self.formula;
        if formula.masks.is_empty() && matrix(before) == matrix(&formula.product) {
            formula.unmasked = before.clone();
        } else if *before != formula.masked {
            return None;
        }
        formula.masked = after.clone();
        formula.masks.push(mask);
        Some(self)
    }
}

/// A factor of the product, without the number that it was multiplied by.
fn unscaled(factor: Term<'_>) -> (Term<'_>, f64) {
    factor.scaled().filter(|(inner, by)| *by > 0.0 && inner.shape() == factor.shape()).unwrap_or((factor, 1.0))
}

impl Formula {
    /// A query that sees no key gives zeros in the composite, but NaN when it is written out without a guard.
    fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor, zeroes_nan: bool) -> Result<Tensor> {
        let [queries, keys] = [2, 1].map(|from_end| &self.masked[self.masked.len() - from_end]);
        let spread = |x: &Tensor, rows: &Size| {
            let x =
                if self.unmasked == self.product { x.clone() } else { regrouped(x, &self.product, &self.unmasked)? };
            x.broadcast_to(batch(&self.masked).iter().chain([rows, &x.shape()[x.rank() - 1]]).collect())
        };
        let (query, key) = (spread(query, queries)?, spread(key, keys)?);
        let value = value.reshape(value.shape().with(value.rank() - 2, keys.clone()))?;
        let mask = self.masks.sum()?;
        let query = self.masks.blank_filled_rows(query, mask.as_ref())?;
        let [result, log_sum_exp] =
            attention_with_log_sum_exp([&query, &key, &value], mask.as_ref(), Some(self.scale), false)?;
        let log_sum_exp = log_sum_exp.reshape(result.shape().with(result.rank() - 1, Size::ONE))?;
        if zeroes_nan {
            return result.unless(&log_sum_exp.compare(Ne, &log_sum_exp)?, 0.0);
        }
        let has_keys = Tensor::full(TensorType::scalar(DType::Bool), keys.clone())?;
        let blind = log_sum_exp.compare(Eq, HIDDEN)?.binary(And, has_keys)?;
        // A product, so that the NaN reaches the gradient of the values too.
        result.mul(blind.select(f64::NAN.into(), 1.0.into())?)
    }
}

fn batch(shape: &Shape) -> &[Size] {
    &shape[..shape.len().saturating_sub(2)]
}

fn matrix(shape: &Shape) -> &[Size] {
    &shape[batch(shape).len()..]
}

/// The matrices of `x`, which broadcast to the batch of `from`, in the batch of `to`.
fn regrouped(x: &Tensor, from: &Shape, to: &Shape) -> Result<Tensor> {
    let within = |shape| batch(shape).iter().chain(matrix(x.shape())).collect::<Shape>();
    x.broadcast_to(within(from))?.reshape(within(to))
}
