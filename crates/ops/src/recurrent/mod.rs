//! Recurrent layers. This file builds those of `pelton.nn` from a [`Cell`], which ONNX's operators use as well.

mod cell;
mod sequence;

use std::sync::Arc;

use pelton_ir::Activation;
use pelton_tensor::control::Scan;

pub use self::cell::{Cell, Function, Kind, Projection};
use crate::prelude::*;

pub const OPERATIONS: &[Operation] = &[
    operation!(recurrent_cell(layer, mode, x, state, weights)),
    operation!(recurrent_layers(layer, mode, inputs, state, weights, has_batch_first, dropout)),
];

/// A cell's `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh` and `weight_hr`.
type Weights = Vec<Option<Tensor>>;

/// One step on `x`, which is `([batch,] features)`. An empty `state` stands for zeros, and `layer` is for messages.
pub fn recurrent_cell(
    layer: &str,
    mode: &str,
    x: &Tensor,
    state: Vec<Tensor>,
    weights: Weights,
) -> Result<Vec<Tensor>> {
    let (cell, half) = cell_for(mode, &weights, x)?;
    check_input(layer, &cell, x, 2, "[batch,]")?;
    let state = first_state(layer, &cell, state, &x.shape()[..x.rank() - 1])?;
    let rows = state.iter().map(|part| part.with_rank(2)).collect::<Result<Vec<_>>>()?;
    let next = cell.next(&rows, &cell.input.apply(&x.with_rank(2)?)?)?;
    next.iter().map(|part| part.merge_axes(0..3 - x.rank())?.astype(half.unwrap_or(part.dtype()))).collect()
}

/// Layers with dropout between them. `weights` has a list for each layer, with a cell for each direction.
/// `inputs` has the sequences, and then their lengths if they are padded.
/// Gives the last layer's output at every step, and then the last states of all cells.
pub fn recurrent_layers(
    layer: &str,
    mode: &str,
    inputs: &[Tensor],
    state: Vec<Tensor>,
    weights: Vec<Vec<Weights>>,
    has_batch_first: bool,
    dropout: Option<Operand<'_>>,
) -> Result<Vec<Tensor>> {
    let [x, lens @ ..] = inputs else { bail!(Value, "{layer}: needs an input") };
    let cells = weights.iter().flatten().map(|weights| cell_for(mode, weights, x)).collect::<Result<Vec<_>>>()?;
    let Some((first, half)) = cells.first() else { bail!(Value, "{layer}: needs at least one layer") };
    check_input(layer, first, x, 3, if has_batch_first { "[batch,] length," } else { "length, [batch,]" })?;
    let is_batched = x.rank() == 3;
    let swapped = |x: &Tensor| if is_batched && has_batch_first { x.swap_axes(0, 1) } else { Ok(x.clone()) };
    let with_batch = |x: &Tensor| if is_batched { Ok(x.clone()) } else { x.unsqueeze(1) };
    let mut y = with_batch(&swapped(x)?)?;
    let has_steps = trace::decide(&y.shape()[0], trace::Relation::Zero) != Some(true);
    ensure!(has_steps, Value, "{layer}: the input of shape {} has no steps", x.shape());
    let state = first_state(layer, first, state, &[cells.len().into(), y.shape()[1].clone()][..x.rank() - 1])?;

    let mut ends = vec![Vec::new(); state.len()];
    for (number, directions) in weights.iter().enumerate() {
        if let Some(probability) = dropout.clone().filter(|_| number > 0) {
            y = crate::dropout::dropout(&y, probability)?;
        }
        let mut outputs = Vec::new();
        for direction in 0..directions.len() {
            let at = ends[0].len();
            let start = state.iter().map(|part| with_batch(part)?.at(0, at)).collect::<Result<_>>()?;
            // Each step of a fixed length is written out, so that the compiler can merge the steps' products.
            let scan = Scan { most_unrolled: i64::MAX, is_reversed: direction > 0 };
            let mut results = cells[at].0.run(&y, start, lens.first(), scan)?;
            outputs.push(results.remove(0));
            ends.iter_mut().zip(results).for_each(|(parts, part)| parts.push(part));
        }
        y = if let [only] = &outputs[..] { only.clone() } else { concat(&outputs, 2)? };
    }
    let results = [swapped(&y)].into_iter().chain(ends.iter().map(|parts| stack(parts, 0)));
    let finished = |y: Tensor| y.merge_axes(1..5 - x.rank())?.astype(half.unwrap_or(y.dtype()));
    results.map(|y| finished(y?)).collect()
}

/// The cell computes in float32 even if its weights have half precision, so that no error builds up over the steps.
/// The dtype that comes with it is that to which the results must then be rounded.
fn cell_for(mode: &str, weights: &Weights, x: &Tensor) -> Result<(Cell, Option<DType>)> {
    let [Some(input), Some(hidden), input_bias, hidden_bias, narrowing] = &weights[..] else {
        bail!(Value, "{mode}: a cell needs both weight_ih and weight_hh");
    };
    let activation = |activation| Arc::new(move |x: &Tensor| x.activation(activation)) as Function;
    let (sigmoid, tanh) = (activation(Activation::Sigmoid), Arc::new(Tensor::tanh) as Function);
    let (kind, functions) = match mode {
        "RNN_TANH" => (Kind::Plain, vec![tanh]),
        "RNN_RELU" => (Kind::Plain, vec![activation(Activation::Relu)]),
        "GRU" => (Kind::Gru { resets_product: true }, vec![sigmoid, tanh]),
        "LSTM" => (Kind::Lstm { couples_gates: false }, vec![sigmoid, tanh.clone(), tanh]),
        _ => bail!(Value, "there is no recurrent mode {mode:?}"),
    };
    let width = hidden.sizes::<2>("weight_hh")?[0].floor_div(&kind.counts().0.into());
    let widened = |weight: &Option<Tensor>| weight.as_ref().map(Tensor::widened).transpose();
    let projection = |name, weight: &Tensor, bias| -> Result<_> {
        check_shape(mode, name, weight, &[&[&width * kind.counts().0, weight.sizes::<2>(name)?[1].clone()]])?;
        let product = |own: &Projection, x: &Tensor| x.linear(&own.weight, own.bias.as_ref());
        Ok(Projection { weight: weight.widened()?, bias: widened(bias)?, quantization: Vec::new(), product })
    };
    let half = Some(hidden.dtype()).filter(|&own| own.is_half() && (own == x.dtype() || !x.dtype().is_float()));
    let (input, hidden) = (projection("weight_ih", input, input_bias)?, projection("weight_hh", hidden, hidden_bias)?);
    let narrowing = widened(narrowing)?;
    Ok((Cell { kind, width, order: [0, 1, 2, 3], functions, input, hidden, peepholes: None, narrowing }, half))
}

fn check_input(layer: &str, cell: &Cell, x: &Tensor, batched_rank: usize, layout: &str) -> Result<()> {
    let (features, shape) = (&cell.input.weight.shape()[1..], x.shape());
    let fits =
        (batched_rank - 1..=batched_rank).contains(&x.rank()) && trace::are_equal(&shape[x.rank() - 1..], features);
    ensure!(fits, Value, "{layer}: the input must be ({layout} {}), but has shape {shape}", features[0]);
    Ok(())
}

/// The given state, once its shapes are checked, or zeros.
fn first_state(layer: &str, cell: &Cell, given: Vec<Tensor>, leading: &[Size]) -> Result<Vec<Tensor>> {
    let weight = &cell.hidden.weight;
    let parts = [("the hidden state", &weight.shape()[1]), ("the cell state", &cell.width)];
    let part = |at: usize| {
        let shape: Shape = leading.iter().chain([parts[at].1]).collect();
        match given.get(at) {
            Some(part) => check_shape(layer, parts[at].0, part, &[&shape]).map(|()| part.clone()),
            None => weight.full_beside(TensorType::new(weight.dtype(), shape), 0),
        }
    };
    (0..cell.kind.counts().1).map(part).collect()
}
