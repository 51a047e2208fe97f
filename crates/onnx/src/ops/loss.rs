//! Losses.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", 2..=3, |a| likelihood(a, |scores| Ok(scores.clone()))),
    op("SoftmaxCrossEntropyLoss", 2..=3, |a| likelihood(a, |scores| scores.softmax(1, true))).giving(2),
];

#[derive(Clone, Copy)]
enum Total {
    Mean,
    Sum,
    None,
}

fn likelihood(a: &Attributes<'_>, log_probabilities: fn(&Tensor) -> Result<Tensor>) -> Lowering {
    let ignored = a.int("ignore_index");
    let total = a.choice("reduction", &[("mean", Total::Mean), ("sum", Total::Sum), ("none", Total::None)]);
    several(move |c| {
        let scores = c.tensor(0)?;
        scores.check_rank_from(2, "the scores")?;
        let logs = log_probabilities(&scores)?;
        let labels = c.tensor(1)?.reshape(scores.shape().reduced(Axes::one(1), false))?;
        let is_ignored =
            ignored.map_or_else(|| zeros(DType::Bool, labels.shape().clone()), |label| labels.eq(label))?;
        let labels = labels.unless(&is_ignored, 0)?.check_indices(scores.shape()[1].clone(), false)?;
        let weights = c.optional(2)?.map_or_else(|| logs.number(1), |weights| weights.take(&labels, 0))?;
        let losses = logs
            .take_along_axis(&labels.unsqueeze(1)?, 1)?
            .at(1, 0usize)?
            .neg()?
            .mul(&weights)?
            .unless(&is_ignored, 0)?;
        let loss = match total {
            Total::Mean => losses.sum_all()?.div(weights.unless(&is_ignored, 0)?.sum_all()?)?,
            Total::Sum => losses.sum_all()?,
            Total::None => losses,
        };
        Ok(vec![loss, logs])
    })
}
