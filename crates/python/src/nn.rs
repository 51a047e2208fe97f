//! The operations behind `pelton.nn` and `pelton.optim`.

use pelton_ir::{Activation, Composite, Convolution, Norm, Pooling, Sliding};
use pelton_tensor::ops::{Parameter, ParameterGroup};
use pelton_tensor::{Tensor, ops};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::arguments::{Count, Flag, Int, Real, TensorArg};
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add_functions!(module:
        linear, conv, conv_transpose, max_pool, avg_pool, activation, softmax, dropout,
        layer_norm, batch_norm, cross_entropy, mark_state, shows_state, after, optimizer_step,
    );
    Ok(())
}

#[pyfunction]
fn linear(x: TensorArg, weight: TensorArg, bias: Option<TensorArg>) -> Result<PyTensor> {
    wrap(x.linear(&weight, bias.as_deref()))
}

type Padding = Vec<(Count, Count)>;

fn slidings(stride: &[Count], padding: &Padding, dilation: &[Count]) -> Result<SmallVec<[Sliding; 2]>> {
    let lengths = [stride.len(), padding.len(), dilation.len()];
    if lengths != [stride.len(); 3] {
        raise!(Value, "stride, padding and dilation need one entry for each spatial axis, but have {lengths:?}");
    }
    let sliding = |((stride, (before, after)), dilation): ((&Count, &(Count, Count)), &Count)| Sliding {
        stride: **stride,
        dilation: **dilation,
        pad_before: **before,
        pad_after: **after,
    };
    Ok(stride.iter().zip(padding).zip(dilation).map(sliding).collect())
}

fn counts(counts: &[Count]) -> SmallVec<[usize; 2]> {
    counts.iter().map(|count| **count).collect()
}

#[pyfunction]
fn conv(
    x: TensorArg,
    weight: TensorArg,
    bias: Option<TensorArg>,
    stride: Vec<Count>,
    padding: Padding,
    dilation: Vec<Count>,
    groups: Count,
) -> Result<PyTensor> {
    wrap(x.conv(
        &weight,
        bias.as_deref(),
        Convolution { axes: slidings(&stride, &padding, &dilation)?, groups: *groups },
    ))
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "PyTorch's")]
fn conv_transpose(
    x: TensorArg,
    weight: TensorArg,
    bias: Option<TensorArg>,
    stride: Vec<Count>,
    padding: Padding,
    dilation: Vec<Count>,
    groups: Count,
    output_padding: Vec<Count>,
) -> Result<PyTensor> {
    let conv = Convolution { axes: slidings(&stride, &padding, &dilation)?, groups: *groups };
    wrap(x.conv_transpose(&weight, bias.as_deref(), conv, &counts(&output_padding)))
}

#[pyfunction]
fn max_pool(
    x: TensorArg,
    kernel: Vec<Count>,
    stride: Vec<Count>,
    padding: Padding,
    dilation: Vec<Count>,
    ceil_mode: Flag,
) -> Result<(PyTensor, PyTensor)> {
    let pooling = Pooling { axes: slidings(&stride, &padding, &dilation)?, kernel: counts(&kernel) };
    let [maxima, positions] = x.max_pool(&pooling, *ceil_mode)?.map(Ok).map(wrap);
    Ok((maxima?, positions?))
}

#[pyfunction]
fn avg_pool(
    x: TensorArg,
    kernel: Vec<Count>,
    stride: Vec<Count>,
    padding: Padding,
    ceil_mode: Flag,
    count_include_pad: Flag,
    divisor: Option<Int>,
) -> Result<PyTensor> {
    let dilation: Vec<_> = stride.iter().map(|_| Count(1)).collect();
    let pooling = Pooling { axes: slidings(&stride, &padding, &dilation)?, kernel: counts(&kernel) };
    wrap(x.avg_pool(&pooling, *ceil_mode, *count_include_pad, divisor.as_deref().copied()))
}

#[pyfunction]
fn activation(name: &str, x: TensorArg) -> Result<PyTensor> {
    wrap(x.activation(match name {
        "relu" => Activation::Relu,
        "sigmoid" => Activation::Sigmoid,
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_tanh" => Activation::GeluTanh,
        _ => raise!(Value, "there is no activation {name:?}"),
    }))
}

#[pyfunction]
fn softmax(x: TensorArg, axis: Int, log: bool) -> Result<PyTensor> {
    wrap(x.softmax(*axis, log))
}

#[pyfunction]
fn dropout(x: TensorArg, probability: Real) -> Result<PyTensor> {
    wrap(x.dropout(*probability))
}

#[pyfunction]
fn layer_norm(
    x: TensorArg,
    axes: Count,
    weight: Option<TensorArg>,
    bias: Option<TensorArg>,
    eps: Real,
    rms: bool,
) -> Result<PyTensor> {
    wrap(x.layer_norm(if rms { Norm::Rms } else { Norm::Layer }, *axes, weight.as_deref(), bias.as_deref(), *eps))
}

#[pyfunction]
fn batch_norm(
    x: TensorArg,
    weight: Option<TensorArg>,
    bias: Option<TensorArg>,
    eps: Real,
) -> Result<(PyTensor, PyTensor, PyTensor)> {
    let [y, mean, variance] = x.batch_norm(weight.as_deref(), bias.as_deref(), *eps)?.map(Ok).map(wrap);
    Ok((y?, mean?, variance?))
}

#[pyfunction]
fn cross_entropy(logits: TensorArg, targets: TensorArg, ignore_index: Int) -> Result<PyTensor> {
    wrap(logits.cross_entropy(&targets, *ignore_index))
}

#[pyfunction]
fn mark_state(x: &PyTensor) {
    x.0.mark_state();
}

#[pyfunction]
fn shows_state(x: &PyTensor) -> bool {
    x.0.shows_state()
}

#[pyfunction]
fn after(x: TensorArg, others: Vec<TensorArg>) -> Result<PyTensor> {
    wrap(x.after(&others.iter().map(|other| &other.0).collect::<Vec<&Tensor>>()))
}

/// The fields of a [`Parameter`].
type ParameterArg<'py> = (Bound<'py, PyTensor>, Option<Bound<'py, PyTensor>>, Vec<Bound<'py, PyTensor>>, TensorArg);

fn parameter<'a>((weight, master, state, grad): &'a ParameterArg<'_>) -> Parameter<'a> {
    let handle = |tensor: &'a Bound<'_, PyTensor>| &tensor.get().0;
    let (weight, master, state) = (handle(weight), master.as_ref().map(handle), state.iter().map(handle).collect());
    Parameter { weight, master, state, grad: grad.0.clone() }
}

#[pyfunction]
fn optimizer_step(groups: Vec<(String, TensorArg, Vec<ParameterArg<'_>>)>) -> Result<()> {
    let mut converted = Vec::new();
    for (name, settings, parameters) in &groups {
        let optimizer = match name.as_str() {
            "adam" | "adamw" => Composite::Adam { decoupled_decay: name == "adamw" },
            "sgd" | "nesterov" => Composite::Sgd { nesterov: name == "nesterov" },
            _ => raise!(Value, "there is no optimizer {name:?}"),
        };
        let parameters = parameters.iter().map(parameter).collect();
        converted.push(ParameterGroup { optimizer, settings: settings.0.clone(), parameters });
    }
    Ok(ops::optimizer_step(&converted)?)
}
