//! The operators that are losses.

use pelton_ops::loss::{nll_loss, reduce_loss};

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", 2..=3, |a| likelihood(a, |scores| Ok(scores.clone()))),
    op("SoftmaxCrossEntropyLoss", 2..=3, |a| likelihood(a, |scores| scores.softmax(1, true))).giving(2),
];

fn likelihood(a: &Attributes<'_>, log_probabilities: fn(&Tensor) -> Result<Tensor>) -> Lowering {
    let ignored = a.int("ignore_index");
    let reduction = a.choice("reduction", &["mean", "sum", "none"].map(|name| (name, name)));
    several(move |c| {
        let scores = c.tensor(0)?;
        scores.check_rank_from(2, "the scores")?;
        let logs = log_probabilities(&scores)?;
        let labels = c.tensor(1)?.reshape(scores.shape().reduced(Axes::one(1), false))?;
        let (losses, weights) = nll_loss(&logs, &labels, c.optional(2)?.as_ref(), ignored)?;
        Ok(vec![reduce_loss(&losses, reduction, weights.as_ref())?, logs])
    })
}
