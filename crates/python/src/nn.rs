//! The operations behind `pelton.nn` and `pelton.optim`.

use pelton_ir::Composite;
use pelton_tensor::ops::{Parameter, ParameterGroup};
use pelton_tensor::{Tensor, ops};
use pyo3::prelude::*;

use crate::arguments::TensorArg;
use crate::error::{Result, raise};
use crate::tensor::{PyTensor, wrap};

crate::forward! {
    mark_state(x: &PyTensor) => x.0.mark_state();
    shows_state(x: &PyTensor) -> bool => x.0.shows_state();
    after(x: TensorArg, others: Vec<TensorArg>) -> PyTensor =>
        wrap(x.after(&others.iter().map(|other| &other.0).collect::<Vec<&Tensor>>()))?;
}

/// The fields of a [`Parameter`].
type ParameterArg<'py> = (Bound<'py, PyTensor>, Option<Bound<'py, PyTensor>>, Vec<Bound<'py, PyTensor>>, TensorArg);

fn parameter<'a>((weight, master, state, grad): &'a ParameterArg<'_>) -> Parameter<'a> {
    let handle = |tensor: &'a Bound<'_, PyTensor>| &tensor.get().0;
    let (weight, master, state) = (handle(weight), master.as_ref().map(handle), state.iter().map(handle).collect());
    Parameter { weight, master, state, grad: grad.0.clone() }
}

#[pyfunction]
pub fn optimizer_step(groups: Vec<(String, TensorArg, Vec<ParameterArg<'_>>)>) -> Result<()> {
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
