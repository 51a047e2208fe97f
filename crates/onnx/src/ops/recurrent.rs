//! The recurrent layers, whose formulas are in [`pelton_ops::recurrent`].

use std::sync::Arc;

use pelton_ops::recurrent::{Cell, Function, Kind, Projection};
use pelton_tensor::control::Scan;

use super::activation::named;
use super::arithmetic::clipped;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("GRU", 3..=6, |a| layer(a, Kind::Gru { resets_product: a.flag("linear_before_reset") })).giving(2),
    op("LSTM", 3..=8, |a| layer(a, Kind::Lstm { couples_gates: a.flag("input_forget") })).giving(3),
    op("RNN", 3..=6, |a| layer(a, Kind::Plain)).giving(2),
];

/// The attributes that all recurrent layers have.
pub struct Layer {
    kind: Kind,
    /// For each direction, whether it goes backwards, and its activations.
    directions: Vec<(bool, Vec<Function>)>,
    width: Option<usize>,
    has_batch_first: bool,
}

fn layer(a: &Attributes<'_>, kind: Kind) -> Lowering {
    let layer = Layer::read(a, kind);
    several(move |c| {
        let [_, _, width] = c.tensor(2)?.sizes("R")?;
        layer.run(c, &width, |input, direction| {
            let weights = c.tensor(input)?;
            let [_, _, features] = weights.sizes("W")?;
            let expected = Shape::from([layer.directions.len().into(), &width * kind.counts().0, features]);
            let shape = weights.shape();
            ensure!(trace::are_equal(shape, &expected), Value, "a weight has shape {shape}, not {expected}");
            let product = |own: &Projection, x: &Tensor| x.linear(&own.weight, own.bias.as_ref())?.astype(x.dtype());
            Ok(Projection { weight: weights.at(0, direction)?, bias: None, quantization: Vec::new(), product })
        })
    })
}

impl Layer {
    pub fn read(a: &Attributes<'_>, kind: Kind) -> Self {
        let directions = a.choice::<&[bool]>(
            "direction",
            &[("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])],
        );
        let defaults: &[&str] = match kind {
            Kind::Plain => &["tanh"],
            Kind::Gru { .. } => &["sigmoid", "tanh"],
            Kind::Lstm { .. } => &["sigmoid", "tanh", "tanh"],
        };
        let names = a
            .texts("activations")
            .unwrap_or_else(|| defaults.repeat(directions.len()).into_iter().map(String::from).collect());
        a.require(names.len() >= defaults.len() * directions.len(), "it has too few activations");
        let [mut alphas, mut betas] =
            ["activation_alpha", "activation_beta"].map(|name| a.floats(name).unwrap_or_default().into_iter());
        let clip = a.float("clip");
        let function = |(at, name): (usize, &String)| {
            let function = named(a, name, || alphas.next(), || betas.next());
            // The input of every activation is clipped, except for the cell state that an LSTM's third one takes.
            Arc::new(move |x: &Tensor| match clip.filter(|_| at % defaults.len() < 2) {
                Some(clip) => function(&clipped(x, [Some(x.number(-clip)?), Some(x.number(clip)?)])?),
                None => function(x),
            }) as Function
        };
        let functions: Vec<_> = names.iter().enumerate().map(function).collect();
        let directions = directions.iter().copied().zip(functions.chunks(defaults.len()).map(Vec::from)).collect();
        Self { kind, directions, width: a.count("hidden_size"), has_batch_first: a.flag("layout") }
    }

    /// `projection` reads the weight of an input, 1 or 2, for a direction. The other inputs are those of `LSTM`.
    pub fn run(
        &self,
        c: &Call<'_>,
        width: &Size,
        projection: impl Fn(usize, usize) -> Result<Projection>,
    ) -> Result<Vec<Tensor>> {
        let fits = self.width.is_none_or(|given| trace::are_equal(std::slice::from_ref(width), &[given.into()]));
        ensure!(fits, Value, "hidden_size differs from the weights' {width}");
        let time_first = |x: Tensor| if self.has_batch_first { x.swap_axes(0, 1) } else { Ok(x) };
        let (x, kind, (gates, parts)) = (time_first(c.tensor(0)?)?, self.kind, self.kind.counts());
        let [_, batch, _] = x.sizes("X")?;
        let mut outputs = vec![Vec::new(); 1 + parts];
        for (direction, (is_reversed, functions)) in self.directions.iter().cloned().enumerate() {
            let own = |all: Tensor, shape: Shape| all.at(0, direction)?.reshape(shape);
            let start = |input| match c.optional(input)? {
                Some(all) => own(time_first(all)?, [&batch, width].into()),
                None => zeros(x.dtype(), [&batch, width]),
            };
            let biased = |side: usize| -> Result<_> {
                let bias = c.optional(3)?.map(|all| own(all, [2usize.into(), width * gates].into())?.at(0, side));
                Ok(Projection { bias: bias.transpose()?, ..projection(1 + side, direction)? })
            };
            let (input, hidden) = (biased(0)?, biased(1)?);
            let peepholes = c.optional(7)?.map(|all| own(all, [width * 3].into())).transpose()?;
            // ONNX stores an LSTM's gates as input, output, forget and cell, and a GRU's update gate before its reset gate.
            let (order, width) = (if parts == 2 { [0, 2, 3, 1] } else { [1, 0, 2, 3] }, width.clone());
            let cell = Cell { kind, width, order, functions, input, hidden, peepholes, narrowing: None };
            let start = (5..5 + parts).map(start).collect::<Result<_>>()?;
            let results = cell.run(&x, start, c.optional(4)?.as_ref(), Scan { is_reversed, ..Scan::DEFAULT })?;
            outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
        }
        let joined = |(output, parts): (usize, &Vec<Tensor>)| match (output, self.has_batch_first) {
            (0, true) => stack(parts, 1)?.move_axis(2, 0),
            (0, false) | (_, true) => stack(parts, 1),
            (_, false) => stack(parts, 0),
        };
        outputs.iter().enumerate().map(joined).collect()
    }
}
