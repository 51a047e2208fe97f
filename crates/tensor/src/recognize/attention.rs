//! `softmax(query @ key.T * scale + mask) @ value`, with any number of masks that are added or selected.

use std::ops::RangeInclusive;

use pelton_ir::BinaryOp::{Add, And};
use pelton_ir::CompareOp::{Eq, Ne};
use pelton_ir::{Combine, Composite, DType, Op, REACH, Result, Shape, Size, TensorType, Term, UnaryOp, Window};

use super::Match;
use super::term::TracedTerm;
use crate::ops::{Attention, Mask};
use crate::{Tensor, mode};

const HIDDEN: f64 = f64::NEG_INFINITY;
/// A select is taken for a mask if it fills with this or less.
const MILDEST_FILL: f64 = -1e9;
/// The composite scales the product and not its factors. A scale beyond these could be what keeps the product in range.
const MOVABLE_SCALES: RangeInclusive<f64> = 1.0 / 256.0..=256.0;
/// Under autocast the composite rounds less often than the written steps. Scores that do not fill a vector gain too
/// little for that, and so keep the bits of eager code.
const FEWEST_AUTOCAST_KEYS: i64 = 16;

pub(super) fn find(root: TracedTerm<'_>) -> Option<Match> {
    let [weights, value] = root.operands(Op::MatMul)?;
    let guarded = under_nan_guard(same_rows(weights));
    let [scores] = same_rows(guarded.unwrap_or(weights)).operands(Composite::Softmax { log: false })?;
    let Scores { query, transposed_key, formula } = Scores::of(scores, REACH)?;
    // The guard keeps a NaN score from the gradient of the values, which the composite does not. If the scores have a
    // gradient, that is NaN in both forms, but otherwise the composite would spoil a step that was sound.
    if guarded.is_some() && value.needs_gradient() && !scores.needs_gradient() {
        return None;
    }
    // Scores that were kept from autocast must not be rounded after all.
    let has_few_keys = weights.shape().last()?.constant().is_some_and(|keys| keys < FEWEST_AUTOCAST_KEYS);
    if query.ty().dtype != value.ty().dtype || (root.ty().dtype.is_half() && has_few_keys) {
        return None;
    }
    let is_regrouped = *weights.shape() != formula.masked;
    if matrix(weights.shape()) != matrix(&formula.masked)
        || (is_regrouped && batch(weights.shape()) != batch(root.shape()))
    {
        return None;
    }
    let (zeroes_nan, shape) = (guarded.is_some(), root.shape().clone());
    Some(Match::new(&[query, transposed_key, value], move |leaves| {
        let value = if is_regrouped { regrouped(&leaves[2], &shape, &formula.masked)? } else { leaves[2].clone() };
        formula.attend(&leaves[0], &leaves[1].transposed()?, &value, zeroes_nan)?.reshape(shape)
    }))
}

pub(super) fn is_autocast() -> bool {
    mode::autocast() == Some(DType::BF16)
}

/// Looks through the reshapes that keep the last axis and, under autocast, through its casts.
fn same_rows(term: TracedTerm<'_>) -> TracedTerm<'_> {
    let is_real = |dtype| matches!(dtype, DType::F32 | DType::BF16);
    let uncast = |term: &TracedTerm<'_>| matches!(term.source(), Some((Op::Cast(_), from)) if is_real(from.ty().dtype));
    let mut term = term.same_rows();
    for _ in 0..if is_autocast() { REACH } else { 0 } {
        let Some((_, from)) = term.source().filter(|_| uncast(&term)) else { break };
        term = from.same_rows();
    }
    term
}

/// `x` for `where(isnan(x), 0, x)`.
fn under_nan_guard(term: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    let [condition, zero, x] = term.operands(Op::Select)?;
    let compared: [_; 2] = condition.detached_or_not().operands(Op::Compare(Ne))?;
    (zero.number() == Some(0.0) && compared.iter().all(|side| side.is(x))).then_some(x)
}

struct Scores<'a> {
    query: TracedTerm<'a>,
    transposed_key: TracedTerm<'a>,
    formula: Formula,
}

struct Formula {
    scale: f64,
    /// In the order in which they were applied.
    masks: Vec<WrittenMask>,
    /// The shape of the product, which may be regrouped, as from `(batch * heads, ...)` to `(batch, heads, ...)`.
    product: Shape,
    /// The shape that met the first mask.
    unmasked: Shape,
    /// What the masks broadcast that to.
    masked: Shape,
}

impl<'a> Scores<'a> {
    fn of(term: TracedTerm<'a>, reach: usize) -> Option<Self> {
        let term = same_rows(term);
        if let Some(factors) = term.operands(Op::MatMul) {
            let [(query, first), (transposed_key, second)] = factors.map(unscaled);
            let [product, unmasked, masked] = std::array::from_fn(|_| term.shape().clone());
            let formula = Formula { scale: first, masks: Vec::new(), product, unmasked, masked };
            return Self { query, transposed_key, formula }.times(second);
        }
        let before = |inner: TracedTerm<'a>| Self::of(inner, reach.checked_sub(1)?);
        // An operation in place, such as `masked_fill_`, ends with an assignment.
        let assignment = Op::SliceUpdate { window: Window::whole(term.shape()), combine: Combine::Replace };
        if let Some([_, assigned]) = term.operands(assignment) {
            return before(assigned).filter(|_| assigned.shape() == term.shape());
        }
        if let Some((inner, factor)) = term.scaled() {
            return before(inner)?.times(factor);
        }
        let masked = |inner: TracedTerm<'a>, mask| before(inner)?.with_mask(mask, inner.shape(), term.shape());
        match term.operands(Op::Select) {
            Some([condition, a, b]) => match WrittenMask::selecting(condition, a, true) {
                Some(mask) => masked(b, mask),
                None => masked(a, WrittenMask::selecting(condition, b, false)?),
            },
            None => term.either_order(Add, |inner, addend| masked(inner, WrittenMask::adding(addend)?)),
        }
    }

    fn times(mut self, factor: f64) -> Option<Self> {
        self.formula.scale *= factor;
        let masks_ignore_it = self.formula.masks.iter().all(WrittenMask::ignores_scaling);
        (factor > 0.0 && (self.formula.scale as f32).is_normal() && masks_ignore_it).then_some(self)
    }

    fn with_mask(mut self, mask: WrittenMask, before: &Shape, after: &Shape) -> Option<Self> {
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

/// A step between the product and the softmax. Nothing can be computed while a pattern is sought, not even a negation.
enum WrittenMask {
    Added(Tensor),
    Selecting { condition: Tensor, fill: f64, fills_where_true: bool },
}

impl WrittenMask {
    /// The composite has no kernel for the gradient of a mask.
    fn adding(addend: TracedTerm<'_>) -> Option<Self> {
        (!addend.needs_gradient()).then(|| Self::Added(addend.leaf()))
    }

    fn selecting(condition: TracedTerm<'_>, fill: TracedTerm<'_>, fills_where_true: bool) -> Option<Self> {
        let fill = fill.number().filter(|&fill| fill <= MILDEST_FILL)?;
        Some(Self::Selecting { condition: condition.leaf(), fill, fills_where_true })
    }

    fn ignores_scaling(&self) -> bool {
        matches!(*self, Self::Selecting { fill, .. } if fill == HIDDEN)
    }

    fn mask(&self) -> Result<Mask> {
        Ok(match *self {
            Self::Added(ref addend) => Mask::Added(addend.clone()),
            Self::Selecting { ref condition, fill, fills_where_true } => {
                let visible = if fills_where_true { condition.unary(UnaryOp::Not)? } else { condition.clone() };
                Mask::Selecting { visible, fill }
            }
        })
    }
}

/// A factor of the product, without the number that it was multiplied by.
fn unscaled(factor: TracedTerm<'_>) -> (TracedTerm<'_>, f64) {
    let is_movable =
        |(inner, by): &(TracedTerm<'_>, f64)| MOVABLE_SCALES.contains(by) && inner.shape() == factor.shape();
    factor.scaled().filter(is_movable).unwrap_or((factor, 1.0))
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
        let masks = self.masks.iter().map(WrittenMask::mask).collect::<Result<_>>()?;
        let attention = Attention { masks, scale: Some(self.scale), ..Attention::default() };
        let [result, log_sum_exp] = attention.with_log_sum_exp([&query, &key, &value])?;
        let log_sum_exp = log_sum_exp.reshape(result.shape().with(result.rank() - 1, Size::ONE))?;
        if zeroes_nan {
            return result.unless(&log_sum_exp.compare(Ne, &log_sum_exp)?, 0.0);
        }
        let has_keys = Tensor::full(TensorType::scalar(DType::Bool), keys.clone())?;
        let blind = log_sum_exp.compare(Eq, HIDDEN)?.binary(And, has_keys)?;
        // A product, so that the NaN reaches the gradient of the values too.
        result.mul(blind.select(f64::NAN.into(), 1.0.into())?.astype(result.dtype())?)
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
