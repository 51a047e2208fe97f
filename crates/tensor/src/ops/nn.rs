//! The composites that a trace recognizes in a formula and must then apply: activations, softmax and the norms.

use pelton_ir::{Activation, BinaryOp, Composite, Norm, Result, Size, TensorType, ensure};

use crate::Tensor;
use crate::dispatch::{apply, apply_one};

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

    /// Normalizes the last `axes` axes, whose shape the weight and the bias have.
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
        let parameters = self.norm_parameters(&composite, &shape[first..], weight, bias)?;
        let rows = self.merge_axes(first..self.rank())?;
        apply_one(&composite.into(), &[&rows].into_iter().chain(&parameters).collect::<Vec<_>>())?
            .reshape(shape.clone())
    }

    /// Normalizes by the batch's own statistics, and gives the result, the mean and the biased variance.
    pub fn batch_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<[Self; 3]> {
        let (shape, composite) = (self.shape(), Composite::Norm { norm: Norm::Batch, eps });
        ensure!(self.rank() >= 2, Value, "batch_norm: the input {shape} needs a batch axis and a channel axis");
        let parameters = self.norm_parameters(&composite, &shape[1..2], weight, bias)?;
        let results = apply(&composite.into(), &[self].into_iter().chain(&parameters).collect::<Vec<_>>())?;
        Ok(std::array::from_fn(|at| results[at].clone()))
    }

    /// The weight and perhaps the bias, flat and in the dtype in which this tensor is normalized.
    fn norm_parameters(
        &self,
        composite: &Composite,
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
}
