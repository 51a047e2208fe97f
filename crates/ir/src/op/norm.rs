//! Layer, RMS and batch normalization: their shape rules and decompositions.

use smallvec::smallvec;

use super::checks::{alike, copies, same_float};
use super::sketch::Expr;
use super::{Norm, Op};
use crate::{Axes, Outputs, Result, Size, TensorType, ensure};

pub(super) fn types(
    norm: Norm,
    x: &TensorType,
    weight: &TensorType,
    bias: &[&TensorType],
) -> Result<Outputs<TensorType>> {
    let statistic = statistic_type(norm, x, &[weight, bias.first().unwrap_or(&weight)])?;
    Ok(smallvec![x.clone(), statistic.clone(), statistic])
}

pub(super) fn grad_types(
    norm: Norm,
    grad: &TensorType,
    x: &TensorType,
    weight: &TensorType,
    [first, second]: [&TensorType; 2],
) -> Result<Outputs<TensorType>> {
    alike(&[grad, x])?;
    alike(&[&statistic_type(norm, x, &[weight])?, first, second])?;
    Ok(copies(&[x, weight, weight]))
}

fn statistic_type(norm: Norm, x: &TensorType, parameters: &[&TensorType]) -> Result<TensorType> {
    let (dtype, weight) = (same_float(&[x])?.widened(), alike(parameters)?);
    ensure!(
        weight.dtype.widened() == dtype,
        DType,
        "got both {} and {}; convert one with astype",
        x.dtype,
        weight.dtype
    );
    let axis = if norm == Norm::Batch { 1 } else { x.rank().wrapping_sub(1) };
    ensure!(
        axis < x.rank() && weight.shape.may_equal(&x.shape[axis..=axis]),
        Value,
        "the weight {} does not suit the input {}",
        weight.shape,
        x.shape
    );
    Ok(TensorType::new(dtype, if norm == Norm::Batch { weight.shape } else { x.shape.with(axis, Size::ONE) }))
}

/// An input that has been brought to mean 0 and variance 1, with the statistics that did it.
pub(super) struct Normalized<'a> {
    norm: Norm,
    /// Elements along these axes share their statistics.
    reduced: Axes,
    /// Elements along these axes share a weight.
    shared: Axes,
    mean: Expr<'a>,
    variance: Expr<'a>,
    scale: Expr<'a>,
    unit: Expr<'a>,
}

impl<'a> Normalized<'a> {
    pub fn new(norm: Norm, eps: f64, x: Expr<'a>) -> Self {
        let rank = x.ty().rank();
        let features = if norm == Norm::Batch { 1 } else { rank - 1 };
        let shared: Axes = (0..rank).filter(|&axis| axis != features).collect();
        let reduced = if norm == Norm::Batch { shared } else { x.last_axis() };
        let mean = match norm {
            Norm::Rms => x.number(0.0).then(Op::Broadcast(x.shape().reduced(reduced, true))),
            Norm::Layer | Norm::Batch => x.mean(reduced),
        };
        let centered = x - mean;
        let variance = (centered * centered).mean(reduced);
        let scale = 1.0 / (variance + eps).sqrt();
        Self { norm, reduced, shared, mean, variance, scale, unit: centered * scale }
    }

    fn aligned(&self, parameter: Expr<'a>) -> Expr<'a> {
        parameter.reshape(self.unit.shape().reduced(self.shared, true))
    }

    pub fn forward(&self, weight: Expr<'a>, bias: &[Expr<'a>]) -> Vec<Expr<'a>> {
        let y = bias.iter().fold(self.unit * self.aligned(weight), |y, &bias| y + self.aligned(bias));
        match self.norm {
            Norm::Batch => vec![y, self.mean.reshape(weight.shape()), self.variance.reshape(weight.shape())],
            Norm::Layer | Norm::Rms => vec![y, self.mean, self.scale],
        }
    }

    pub fn backward(&self, grad: Expr<'a>, weight: Expr<'a>) -> Vec<Expr<'a>> {
        let weighted = grad * self.aligned(weight);
        let centered = if self.norm == Norm::Rms { weighted } else { weighted - weighted.mean(self.reduced) };
        let input = self.scale * (centered - self.unit * (weighted * self.unit).mean(self.reduced));
        let per_feature = |terms: Expr<'a>| terms.sum(self.shared).reshape(weight.shape());
        vec![input, per_feature(grad * self.unit), per_feature(grad)]
    }
}
