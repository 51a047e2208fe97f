//! Batch norm, and the gradients of all norms. Unlike their decompositions, these store nothing of the input's size but
//! their results, and the gradients use the statistics of the forward pass.

use pelton_ir::Reduction::Sum;
use pelton_ir::{Norm, Result, UnaryOp};

use super::Planner;
use crate::expr::Expr;
use crate::kernel::{Map, Store};
use crate::{View, count};

impl Planner<'_> {
    pub(super) fn batch_norm(&mut self, x: &View, weight: &View, bias: Option<&View>, eps: f64) -> Result<Vec<View>> {
        let (dims, element) = (x.dims(), Expr::load(x).widened());
        let of_channel = |view: &View| Expr::load(&view.spread(dims, &[1])).widened();
        let mut mean_of = |value: Expr| {
            let (means, (others, len)) = (self.allocate(value.dtype, &dims[1..2])?, all_but(dims, 1));
            let result = Store::new(&means, &(Expr::total(0, value.dtype) / len));
            self.reduce(Map::new(dims, Vec::new()), &others, vec![(Sum, value)], vec![result]).map(|()| means)
        };
        let mean = mean_of(element.clone())?;
        let centered = element - of_channel(&mean);
        let variance = mean_of(&centered * &centered)?;
        let scaled = centered * inverse_deviation(&of_channel(&variance), eps) * of_channel(weight);
        let y = bias.into_iter().fold(scaled, |y, bias| y + of_channel(bias));
        Ok(vec![self.compute(dims, &y.cast(x.dtype))?, mean, variance])
    }

    pub(super) fn norm_grad(
        &mut self,
        norm: Norm,
        eps: f64,
        [grad, x, weight]: [&View; 3],
        statistics: [&View; 2],
    ) -> Result<Vec<View>> {
        let (dims, wide) = (x.dims(), x.dtype.widened());
        let features = if norm == Norm::Batch { 1 } else { dims.len() - 1 };
        let of_feature = |view: &View| Expr::load(&view.spread(dims, &[features])).widened();
        let [mean, scale] = match norm {
            Norm::Batch => [of_feature(statistics[0]), inverse_deviation(&of_feature(statistics[1]), eps)],
            Norm::Layer | Norm::Rms => statistics.map(Expr::load),
        };
        let (grad, unit) = (Expr::load(grad).widened(), (Expr::load(x).widened() - mean) * &scale);
        let (others, len) = all_but(dims, features);
        let of_x = self.allocate(x.dtype, dims)?;
        // The sums that are the gradients of the weight and the bias, and the same before they are rounded.
        let dtypes = [weight.dtype, weight.dtype, wide, wide];
        let sums = dtypes.into_iter().map(|dtype| self.allocate(dtype, weight.dims())).collect::<Result<Vec<_>>>()?;
        let needed = if norm == Norm::Batch { &sums[..] } else { &sums[..2] };
        let results = needed.iter().enumerate().map(|(at, sum)| Store::new(sum, &Expr::total(at % 2, wide)));
        let totals = vec![(Sum, &grad * &unit), (Sum, grad.clone())];
        self.reduce(Map::new(dims, Vec::new()), &others, totals, results.collect())?;

        if norm == Norm::Batch {
            let [along_unit, level] = [2, 3].map(|at| of_feature(&sums[at]) / len);
            self.write(&of_x, &(scale * of_feature(weight) * (grad - level - unit * along_unit)));
        } else {
            let (weighted, mean) = (grad * of_feature(weight), |at| Expr::total(at, wide) / dims[features] as f64);
            let mut totals = vec![(Sum, &weighted * &unit)];
            totals.extend((norm == Norm::Layer).then(|| (Sum, weighted.clone())));
            let centered = if norm == Norm::Layer { weighted - mean(1) } else { weighted };
            let store = Store::new(&of_x, &(scale * (centered - unit * mean(0))));
            self.along_rows(Map::new(dims, vec![store]), totals, Vec::new())?;
        }
        Ok(vec![of_x, sums[0].clone(), sums[1].clone()])
    }
}

/// The other axes, and how many elements they have.
fn all_but(dims: &[usize], axis: usize) -> (Vec<usize>, f64) {
    ((0..dims.len()).filter(|&other| other != axis).collect(), (count(&dims[..axis]) * count(&dims[axis + 1..])) as f64)
}

fn inverse_deviation(variance: &Expr, eps: f64) -> Expr {
    Expr::number(1.0, variance.dtype) / (variance + eps).unary(UnaryOp::Sqrt)
}
