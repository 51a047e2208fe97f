//! The operators that are losses.

use pelton_ops::loss::{Weighted, cross_entropy, nll_loss, reduce_loss};

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", 2..=3, |a| likelihood(a, nll_loss)),
    op("SoftmaxCrossEntropyLoss", 2..=3, |a| likelihood(a, of_logits)).giving(2),
];

type Loss = fn(&Tensor, &Tensor, Option<&Tensor>, Option<i64>) -> Result<Weighted>;

fn of_logits(logits: &Tensor, labels: &Tensor, weight: Option<&Tensor>, ignored: Option<i64>) -> Result<Weighted> {
    cross_entropy(logits, labels, weight, ignored.unwrap_or(i64::MIN), None)
}

fn likelihood(a: &Attributes<'_>, loss: Loss) -> Lowering {
    let (ignored, gives_logs) = (a.int("ignore_index"), a.output_count() > 1);
    let reduction = a.choice("reduction", &["mean", "sum", "none"].map(|name| (name, name)));
    several(move |c| {
        let scores = c.tensor(0)?;
        scores.check_rank_from(2, "the scores")?;
        let labels = c.tensor(1)?.reshape(scores.shape().reduced(Axes::one(1), false))?;
        let (losses, weights) = loss(&scores, &labels, c.optional(2)?.as_ref(), ignored)?;
        let logs = gives_logs.then(|| scores.softmax(1, true));
        [reduce_loss(&losses, reduction, weights.as_ref())].into_iter().chain(logs).collect()
    })
}
