//! The layers of networks that have composites behind them.

use pelton_ir::{Activation, BinaryOp, Composite, DType, Distribution, Norm, Result, Shape, Size, TensorType, ensure};

use super::product::factors;
use crate::dispatch::{apply, apply_one};
use crate::{Tensor, mode, random, trace};

impl Tensor {
    pub fn activation(&self, activation: Activation) -> Result<Self> {
        if activation == Activation::Relu && self.dtype().is_integer() {
            return self.binary(BinaryOp::Max, 0);
        }
        self.as_float()?.then(&Composite::Activation(activation).into())
    }

    pub fn softmax(&self, axis: i64, log: bool) -> Result<Self> {
        let rows = self.as_float()?.with_rank(1)?.swap_axes(axis, -1)?;
        rows.then(&Composite::Softmax { log }.into())?.swap_axes(axis, -1)?.reshape(self.shape().clone())
    }

    /// Zeroes each element with the given probability, and scales the rest to keep the mean.
    pub fn dropout(&self, probability: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&probability), Value, "dropout: p must be between 0 and 1, not {probability}");
        let kept = 1.0 - probability;
        let scale = if kept > 0.0 { 1.0 / kept } else { 0.0 };
        let mask = |value| {
            random::draw(Distribution::Bernoulli { probability: kept, value }, self.ty().clone(), self.device())
        };
        // A half-precision mask would round the scale, and so shift the mean.
        if self.dtype().is_half() { self.mul(mask(1.0)?)?.mul(scale) } else { self.mul(mask(scale)?) }
    }

    /// Over the last `axes` axes, whose shape the weight and the bias have.
    pub fn layer_norm(
        &self,
        norm: Norm,
        axes: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let (shape, composite) = (self.shape(), Composite::Norm { norm, eps });
        ensure!(axes <= self.rank(), Value, "{}: the input {shape} has fewer than {axes} axes", composite.name());
        let first = self.rank() - axes;
        let parameters = self.norm_parameters(composite, &shape[first..], weight, bias)?;
        let rows = self.merge_axes(first..self.rank())?;
        apply_one(&composite.into(), &[&rows].into_iter().chain(&parameters).collect::<Vec<_>>())?
            .reshape(shape.clone())
    }

    /// With the batch's own statistics. Gives the result, the mean and the biased variance.
    pub fn batch_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<[Self; 3]> {
        let (shape, composite) = (self.shape(), Composite::Norm { norm: Norm::Batch, eps });
        ensure!(self.rank() >= 2, Value, "batch_norm: the input {shape} needs a batch axis and a channel axis");
        let parameters = self.norm_parameters(composite, &shape[1..2], weight, bias)?;
        let results = apply(&composite.into(), &[self].into_iter().chain(&parameters).collect::<Vec<_>>())?;
        Ok(std::array::from_fn(|at| results[at].clone()))
    }

    /// The weight and perhaps the bias, flat and in the dtype in which this tensor is normalized.
    fn norm_parameters(
        &self,
        composite: Composite,
        features: &[Size],
        weight: Option<&Self>,
        bias: Option<&Self>,
    ) -> Result<Vec<Self>> {
        let (name, dtype) = (composite.name(), self.dtype().widened());
        ensure!(dtype.is_float(), DType, "{name}: needs a floating-point input, not {dtype}; convert with astype");
        let weight = weight.cloned().map_or_else(|| Self::full(TensorType::new(dtype, features), 1), Ok)?;
        let flat = |parameter: &Self| {
            let (given, input) = (parameter.shape(), self.shape());
            ensure!(
                given.may_equal(features),
                Value,
                "{name}: the weight or bias {given} does not suit the input {input}"
            );
            parameter.astype(dtype)?.merge_axes(0..parameter.rank())
        };
        [&weight].into_iter().chain(bias).map(flat).collect()
    }

    /// The loss of each row of logits `(rows, classes)`.
    pub fn cross_entropy(&self, targets: &Self, ignore_index: i64) -> Result<Self> {
        let logits = self.astype(if mode::autocast().is_some() { self.dtype().widened() } else { self.dtype() })?;
        let targets = targets.as_indices().map_err(|error| error.within("cross_entropy"))?;
        apply_one(&Composite::CrossEntropy { ignore_index }.into(), &[&logits, &targets])
    }
}

/// Scaled dot-product attention on `(..., length, width)`. A bool mask is true where a query may look.
pub fn attention(operands: [&Tensor; 3], mask: Option<&Tensor>, scale: Option<f64>, causal: bool) -> Result<Tensor> {
    attention_with_log_sum_exp(operands, mask, scale, causal).map(|[result, _]| result)
}

/// Also gives the log-sum-exp of each query's scores, in a shape of its own.
pub(crate) fn attention_with_log_sum_exp(
    operands: [&Tensor; 3],
    mask: Option<&Tensor>,
    scale: Option<f64>,
    causal: bool,
) -> Result<[Tensor; 2]> {
    let [query, key, value] = operands.map(Tensor::shape);
    ensure!(
        operands.iter().all(|operand| operand.rank() >= 2),
        Value,
        "attention: query {query}, key {key} and value {value} must each be (..., length, width)"
    );
    let leading = |shape: &Shape| Shape::from(&shape[..shape.len().saturating_sub(2)]);
    let batch = [key, value].into_iter().try_fold(leading(query), |batch, shape| batch.broadcast(&leading(shape)));
    let batch = batch.map_err(|error| error.within("attention: the leading axes of query, key and value"))?;
    let matrices = |x: &Tensor| batch.iter().chain(&x.shape()[x.rank() - 2..]).collect::<Shape>();
    let four_axes = |x: Tensor| if x.rank() > 4 { x.merge_axes(0..x.rank() - 3) } else { x.with_rank(4) };

    let mut inputs = Vec::new();
    for operand in factors(operands)? {
        inputs.push(four_axes(operand.broadcast_to(matrices(&operand))?)?);
    }
    if let Some(mask) = mask {
        let mask = additive(mask, &inputs[0])?.with_rank(2)?;
        mask.shape().check_broadcasts_to(&matrices(&mask)).map_err(|error| error.within("attention: the mask"))?;
        inputs.push(four_axes(if batch.len() > 2 { mask.broadcast_to(matrices(&mask))? } else { mask })?);
    }
    let scale = scale
        .map_or_else(|| trace::specialize(&query[query.len() - 1]).map(|width| (width.max(1) as f64).powf(-0.5)), Ok)?;
    let results = apply(&Composite::Attention { scale, causal }.into(), &inputs.iter().collect::<Vec<_>>())?;
    Ok([results[0].reshape(matrices(&results[0]))?, results[1].clone()])
}

fn additive(mask: &Tensor, query: &Tensor) -> Result<Tensor> {
    if mask.dtype() == DType::Bool {
        return mask.select(query.number(0)?.into(), f64::NEG_INFINITY.into());
    }
    ensure!(mask.dtype().is_float(), DType, "attention: the mask must be bool or a float, not {}", mask.dtype());
    mask.astype(query.dtype())
}
