//! Operations that deserve kernels of their own. Each has a decomposition into primitives, which is its meaning.
//!
//! A `...Grad` takes the gradient of the first result, and gives those of the float operands. The statistics that it
//! gets only spare a kernel some work: its decomposition recomputes them, so that it can be differentiated again.

use smallvec::smallvec;

use super::attention;
use super::infer::{has_dtype, product_dtype, same_float};
use super::sparse::{self, Compressed};
use crate::{DType, Outputs, Result, Shape, Size, TensorType, bail, ensure};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Relu,
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
}

impl Activation {
    /// Whether the derivative is written in terms of the result, which then frees the input.
    pub fn derives_from_output(self) -> bool {
        matches!(self, Self::Relu | Self::Sigmoid)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Norm {
    /// Over the last axis. The statistics are the mean and `1 / sqrt(variance + eps)`, with that axis of size 1.
    Layer,
    /// As `Layer`, taking the mean as zero.
    Rms,
    /// Over all axes but 1. The statistics are the mean and the biased variance, of shape `(channels,)`.
    Batch,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Composite {
    /// `(x)`
    Activation(Activation),
    /// `(grad, y or x)`: see [`Activation::derives_from_output`].
    ActivationGrad(Activation),
    /// `(grad, y)`
    TanhGrad,
    /// `(x: (..., in), weight: (out, in), [bias: (out,)])`
    Linear,
    /// `(x)`, over the last axis.
    Softmax { log: bool },
    /// `(grad, y)`
    SoftmaxGrad { log: bool },
    /// `(x, weight, [bias])` gives `y` and two widened statistics. With a half-precision `x`, weights may be float32.
    Norm { norm: Norm, eps: f64 },
    /// `(grad, x, weight, statistic, statistic)` gives the gradients of `x`, the weight and the bias.
    NormGrad { norm: Norm, eps: f64 },
    /// `(logits: (rows, classes), targets: int64 (rows,))` gives each row's loss and widened log-sum-exp.
    /// An ignored row has loss 0; any other target outside `0..classes` fails.
    CrossEntropy { ignore_index: i64 },
    /// `(grad: (rows,), logits, targets, log_sum_exp)`
    CrossEntropyGrad { ignore_index: i64 },
    /// `(query, key, value, options...)` gives the result and the widened log-sum-exp `(batch, heads, queries)`. The
    /// first three are `(batch, heads, length, width)`, and the rest are [`AttentionOptions`](crate::AttentionOptions).
    /// If causal, query `i` sees keys `0..=i`. A query that sees nothing gives zeros and a log-sum-exp of minus infinity.
    Attention { scale: f64, causal: bool },
    /// `(grad, query, key, value, result, log_sum_exp, options...)` gives the gradients of query, key and value.
    AttentionGrad { scale: f64, causal: bool },
    /// `(weight, mean, square, [max_square], step: float32 (), grad, settings)` gives all but the last two, updated.
    /// The settings are float64 `(lr, beta1, beta2, eps, weight_decay)`; `step` counts the updates made so far.
    Adam { decoupled_decay: bool },
    /// `(weight, [velocity], grad, settings)` gives all but the last two, updated.
    /// The settings are float64 `(lr, momentum, dampening, weight_decay)`.
    Sgd { nesterov: bool },
    /// `(addend: (R, h, N), blocks: (n, h, w), dense: (C, w, N), rows, columns)`: the addend, with `blocks[k] @
    /// dense[columns[k]]` added at `rows[k]` for each `k`. An index out of range fails.
    SparseProduct { compressed: Compressed },
    /// `(left: (R, h, N), right: (C, w, N), rows, columns)` gives `left[rows[k]] @ right[columns[k]].T` for each `k`.
    SampledProduct { compressed: Compressed },
}

impl Composite {
    pub fn name(self) -> &'static str {
        match self {
            Self::Activation(Activation::Relu) => "relu",
            Self::Activation(Activation::Sigmoid) => "sigmoid",
            Self::Activation(Activation::Silu) => "silu",
            Self::Activation(Activation::Gelu | Activation::GeluTanh) => "gelu",
            Self::ActivationGrad(_) => "activation_grad",
            Self::TanhGrad => "tanh_grad",
            Self::Linear => "linear",
            Self::Softmax { log: false } => "softmax",
            Self::Softmax { log: true } => "log_softmax",
            Self::SoftmaxGrad { .. } => "softmax_grad",
            Self::Norm { norm: Norm::Layer, .. } => "layer_norm",
            Self::Norm { norm: Norm::Rms, .. } => "rms_norm",
            Self::Norm { norm: Norm::Batch, .. } => "batch_norm",
            Self::NormGrad { .. } => "norm_grad",
            Self::CrossEntropy { .. } => "cross_entropy",
            Self::CrossEntropyGrad { .. } => "cross_entropy_grad",
            Self::Attention { .. } => "attention",
            Self::AttentionGrad { .. } => "attention_grad",
            Self::Adam { .. } => "adam",
            Self::Sgd { .. } => "sgd",
            Self::SparseProduct { .. } => "sparse_product",
            Self::SampledProduct { .. } => "sampled_product",
        }
    }

    pub(super) fn infer(self, inputs: &[&TensorType]) -> Result<Outputs<TensorType>> {
        let copies = |types: &[&TensorType]| types.iter().map(|&ty| ty.clone()).collect();
        Ok(match (self, inputs) {
            (Self::Activation(_), [_]) | (Self::ActivationGrad(_) | Self::TanhGrad, [_, _]) => {
                smallvec![alike(inputs)?]
            }
            (Self::Softmax { .. }, [x]) | (Self::SoftmaxGrad { .. }, [x, _]) if x.rank() > 0 => {
                smallvec![alike(inputs)?]
            }
            (Self::Linear, [x, weight, bias @ ..]) if bias.len() <= 1 => {
                smallvec![TensorType::new(product_dtype(inputs, same_float)?, linear(&x.shape, &weight.shape, bias)?)]
            }
            (Self::Norm { norm, .. }, [x, parameters @ ..]) if (1..=2).contains(&parameters.len()) => {
                let statistic = norm_statistic(norm, x, parameters)?;
                smallvec![(*x).clone(), statistic.clone(), statistic]
            }
            (Self::NormGrad { norm, .. }, [grad, x, weight, first, second]) => {
                alike(&[grad, x])?;
                alike(&[&norm_statistic(norm, x, &[weight])?, first, second])?;
                copies(&[x, weight, weight])
            }
            (Self::CrossEntropy { .. }, [logits, targets]) => cross_entropy(logits, targets)?,
            (Self::CrossEntropyGrad { .. }, [grad, logits, targets, log_sum_exp]) => {
                match_results(&cross_entropy(logits, targets)?, [grad, log_sum_exp])?;
                copies(&[logits])
            }
            (Self::Attention { .. }, [query, key, value, options @ ..]) => {
                attention::infer([query, key, value], options)?
            }
            (Self::AttentionGrad { .. }, [grad, query, key, value, result, log_sum_exp, options @ ..]) => {
                alike(&[grad, result])?;
                match_results(&attention::infer([query, key, value], options)?, [result, log_sum_exp])?;
                copies(&[query, key, value])
            }
            (Self::Adam { .. }, [state @ .., step, grad, settings]) if (3..=4).contains(&state.len()) => {
                ensure!(**step == TensorType::scalar(DType::F32), Value, "the step must be one float32, not {step}");
                check_update(state, grad, settings, 5)?;
                copies(&inputs[..=state.len()])
            }
            (Self::Sgd { .. }, [state @ .., grad, settings]) if (1..=2).contains(&state.len()) => {
                check_update(state, grad, settings, 4)?;
                copies(state)
            }
            (Self::SparseProduct { compressed }, [addend, blocks, dense, rows, columns]) => {
                let expected = sparse::blocks_between(addend, dense, [rows, columns], compressed)?;
                let fits = blocks.dtype == expected.dtype && blocks.shape.may_equal(&expected.shape);
                ensure!(fits, Value, "the stored values must be {expected}, not {blocks}");
                copies(&[addend])
            }
            (Self::SampledProduct { compressed }, [left, right, rows, columns]) => {
                smallvec![sparse::blocks_between(left, right, [rows, columns], compressed)?]
            }
            _ => bail!(Value, "cannot take the operands {inputs:?}"),
        })
    }
}

/// The one float type that all of `inputs` have.
fn alike(inputs: &[&TensorType]) -> Result<TensorType> {
    same_float(inputs)?;
    match inputs.iter().find(|input| !input.shape.may_equal(&inputs[0].shape)) {
        Some(other) => bail!(Value, "shapes {} and {} must be equal", inputs[0].shape, other.shape),
        None => Ok(inputs[0].clone()),
    }
}

fn match_results(expected: &[TensorType], given: [&TensorType; 2]) -> Result<()> {
    expected.iter().zip(given).try_for_each(|(expected, given)| alike(&[expected, given]).map(drop))
}

fn linear(x: &Shape, weight: &Shape, bias: &[&TensorType]) -> Result<Shape> {
    let ([.., features], [outputs, inputs]) = (x.as_slice(), weight.as_slice()) else {
        bail!(Value, "needs an input (..., in) and a weight (out, in), not {x} and {weight}");
    };
    ensure!(
        features.may_equal(inputs),
        Value,
        "the weight {weight} needs {inputs} features on the last axis, but the input {x} has {features}"
    );
    for bias in bias {
        ensure!(bias.shape.may_equal(&weight[..1]), Value, "the bias {} does not suit the weight {weight}", bias.shape);
    }
    Ok(x.with(x.len() - 1, outputs.clone()))
}

fn norm_statistic(norm: Norm, x: &TensorType, parameters: &[&TensorType]) -> Result<TensorType> {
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

fn cross_entropy(logits: &TensorType, targets: &TensorType) -> Result<Outputs<TensorType>> {
    has_dtype("the targets", targets, DType::I64)?;
    ensure!(
        logits.rank() == 2 && targets.shape.may_equal(&logits.shape[..1]),
        Value,
        "logits (rows, classes) need targets (rows,), but the shapes are {} and {}",
        logits.shape,
        targets.shape
    );
    let dtype = same_float(&[logits])?;
    Ok([dtype, dtype.widened()].into_iter().map(|dtype| TensorType::new(dtype, &logits.shape[..1])).collect())
}

fn check_update(state: &[&TensorType], grad: &TensorType, settings: &TensorType, count: usize) -> Result<()> {
    state.iter().try_for_each(|part| alike(&[part, grad]).map(drop))?;
    ensure!(*settings == TensorType::new(DType::F64, [count]), Value, "needs {count} float64 settings, not {settings}");
    Ok(())
}
