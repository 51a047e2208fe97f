//! The `com.microsoft` domain: what ONNX Runtime's optimizers, quantizers and model builder write.

mod attention;
mod blocks;
mod fused;
mod grouped;
mod integer;
mod normalization;
mod requantized;
mod sparse;

use super::prelude::*;

pub const TABLES: &[&[Operator]] = &[
    attention::OPERATORS,
    blocks::OPERATORS,
    fused::OPERATORS,
    grouped::OPERATORS,
    integer::OPERATORS,
    normalization::OPERATORS,
    requantized::OPERATORS,
    sparse::OPERATORS,
];

/// An operator of the default domain, with this node's attributes, as a function of its inputs.
fn standard(
    name: &str,
    a: &Attributes<'_>,
) -> impl Fn(&Call<'_>, Vec<Option<Value>>) -> Result<Tensor> + Send + Sync + use<> {
    let lowering = super::find("", name).expect("it is in the tables").read(a);
    move |c, inputs| lowering(&Call::new(inputs, c.context))?[0].tensor()
}

/// Unlike Gather, it takes no position from the end.
fn rows_at(table: &Tensor, positions: &Tensor) -> Result<Tensor> {
    let [count, _] = table.sizes("a table")?;
    table.take(&positions.check_indices(count, false)?, 0)
}

/// Adds an input that may be left out, and has an element for each position along the last axis.
fn plus_bias(x: Tensor, c: &Call<'_>, input: usize) -> Result<Tensor> {
    let Some(bias) = c.optional(input)? else { return Ok(x) };
    x.add(bias.reshape([&x.shape()[x.axis(-1)?]])?.astype(x.dtype())?)
}
