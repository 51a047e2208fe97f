//! The layers of networks that have composites behind them.

use pelton_ir::{Activation, BinaryOp, Composite, Distribution, Norm, Result, Size, TensorType, ensure};

use crate::dispatch::{apply, apply_one};
use crate::{Tensor, mode, random};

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
