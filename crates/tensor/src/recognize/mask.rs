//! The masks of an attention that was written out, as the one term that the composite adds to its scores.
//!
//! A select becomes a sum, which is the same as long as the scores that it hides are finite and of a sane size.

use pelton_ir::CompareOp::Eq;
use pelton_ir::{Axes, Op, Reduction, Result};

use super::term::Term;
use crate::Tensor;

pub(super) const HIDDEN: f64 = f64::NEG_INFINITY;
/// Beside any score, a fill from here down has no weight. A milder one, such as -1e4, can compete.
const WEIGHTLESS: f64 = -1e9;
/// Adding a score to a fill from here down leaves it as it is.
const ABSORBING: f64 = -1e20;

pub(super) enum Mask {
    Added(Tensor),
    Selected { condition: Tensor, fill: f64, fills_where_true: bool },
}

impl Mask {
    /// The composite has no kernel for the gradient of a mask.
    pub fn adding(addend: Term<'_>) -> Option<Self> {
        (!addend.needs_gradient()).then(|| Self::Added(addend.leaf()))
    }

    pub fn selecting(condition: Term<'_>, fill: Term<'_>, fills_where_true: bool) -> Option<Self> {
        let fill = fill.number().filter(|&fill| fill <= WEIGHTLESS)?;
        Some(Self::Selected { condition: condition.leaf(), fill, fills_where_true })
    }

    fn fill(&self) -> Option<f64> {
        if let Self::Selected { fill, .. } = self { Some(*fill) } else { None }
    }

    /// Does to an additive mask what was done to the scores.
    fn apply(&self, mask: Option<Tensor>) -> Result<Tensor> {
        match self {
            Self::Added(addend) => mask.map_or_else(|| Ok(addend.clone()), |mask| mask.add(addend)),
            Self::Selected { condition, fill, fills_where_true } => {
                let (kept, fill) = (mask.map_or(0.0.into(), Into::into), (*fill).into());
                if *fills_where_true { condition.select(fill, kept) } else { condition.select(kept, fill) }
            }
        }
    }
}

/// In the order in which they were applied.
#[derive(Default)]
pub(super) struct Masks(Vec<Mask>);

impl Masks {
    pub fn push(&mut self, mask: Mask) {
        self.0.push(mask);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ignore_scaling(&self) -> bool {
        self.0.iter().all(|mask| mask.fill() == Some(HIDDEN))
    }

    /// The fill, if all are selects of the same finite one. It then has weight only in a row that holds nothing else.
    fn only_finite_fill(&self) -> Option<f64> {
        let first = self.0.first()?.fill()?;
        (first != HIDDEN && self.0.iter().all(|mask| mask.fill() == Some(first))).then_some(first)
    }

    /// Among other masks a finite fill may have weight anywhere, and a sum would let a gradient through it.
    pub fn can_be_added(&self, scores_need_gradient: bool) -> bool {
        let mildest = if scores_need_gradient { HIDDEN } else { ABSORBING };
        self.only_finite_fill().is_some() || self.0.iter().filter_map(Mask::fill).all(|fill| fill <= mildest)
    }

    pub fn sum(&self) -> Result<Option<Tensor>> {
        self.0.iter().try_fold(None, |mask, next| next.apply(mask).map(Some))
    }

    /// Without a query, a row that the selects fill entirely has equal scores and no gradient, as it did.
    pub fn blank_filled_rows(&self, query: Tensor, sum: Option<&Tensor>) -> Result<Tensor> {
        let Some((fill, sum)) = self.only_finite_fill().zip(sum) else { return Ok(query) };
        let is_filled = sum.with_rank(1)?.compare(Eq, fill)?;
        let all = Op::Reduce { reduction: Reduction::Prod, axes: Axes::one(is_filled.rank() - 1), keep_dims: true };
        query.unless(&is_filled.then(&all)?, 0.0)
    }
}
