//! Recurrent layers.

use pelton_tensor::control;

use super::activation::Function;
use super::arithmetic::clipped;
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("GRU", 3..=6, |a| layer(a, Cell::Gru { resets_product: a.flag("linear_before_reset") })).giving(2),
    op("LSTM", 3..=8, |a| layer(a, Cell::Lstm { couples_gates: a.flag("input_forget") })).giving(3),
    op("RNN", 3..=6, |a| layer(a, Cell::Plain)).giving(2),
];

#[derive(Clone, Copy)]
pub enum Cell {
    Plain,
    Gru { resets_product: bool },
    Lstm { couples_gates: bool },
}

/// `x @ weight.T` for one direction, and a range of the weight's rows.
pub type Product<'a> = &'a dyn Fn(&Tensor, usize, [Size; 2]) -> Result<Tensor>;

pub struct Layer {
    cell: Cell,
    /// For each direction, whether it goes backwards.
    directions: &'static [bool],
    functions: Vec<Function>,
    clip: Option<f64>,
    width: Option<usize>,
    has_batch_first: bool,
}

fn layer(a: &Attributes<'_>, cell: Cell) -> Lowering {
    let layer = Layer::read(a, cell);
    several(move |c| {
        let (weights, recurrences) = (c.tensor(1)?, c.tensor(2)?);
        let [_, _, width] = recurrences.sizes("R")?;
        let times = |weights: &Tensor, x: &Tensor, direction, [start, len]: [Size; 2]| {
            let expected = [layer.directions.len().into(), &width * layer.gates(), weights.sizes::<3>("W")?[2].clone()];
            ensure!(
                trace::are_equal(weights.shape(), &expected),
                Value,
                "a weight has shape {}, not {}",
                weights.shape(),
                Shape::from(expected)
            );
            x.linear(&weights.at(0, direction)?.part(0, start, len)?, None)?.astype(x.dtype())
        };
        layer.run(
            c,
            &width,
            [&|x, at, rows| times(&weights, x, at, rows), &|x, at, rows| times(&recurrences, x, at, rows)],
        )
    })
}

impl Layer {
    pub fn read(a: &Attributes<'_>, cell: Cell) -> Self {
        let directions = a.choice::<&[bool]>(
            "direction",
            &[("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])],
        );
        let defaults: &[&str] = match cell {
            Cell::Plain => &["tanh"],
            Cell::Gru { .. } => &["sigmoid", "tanh"],
            Cell::Lstm { .. } => &["sigmoid", "tanh", "tanh"],
        };
        let names = a
            .texts("activations")
            .unwrap_or_else(|| defaults.repeat(directions.len()).into_iter().map(String::from).collect());
        a.require(names.len() >= defaults.len() * directions.len(), "it has too few activations");
        let [mut alphas, mut betas] =
            ["activation_alpha", "activation_beta"].map(|name| a.floats(name).unwrap_or_default().into_iter());
        let functions = names.iter().map(|name| Function::named(a, name, || alphas.next(), || betas.next())).collect();
        Self {
            cell,
            directions,
            functions,
            clip: a.float("clip"),
            width: a.count("hidden_size"),
            has_batch_first: a.flag("layout"),
        }
    }

    fn gates(&self) -> i64 {
        match self.cell {
            Cell::Plain => 1,
            Cell::Gru { .. } => 3,
            Cell::Lstm { .. } => 4,
        }
    }

    /// `products` are with the input's weight and the state's. The other inputs are where the standard layers have them.
    pub fn run(&self, c: &Call<'_>, width: &Size, products: [Product<'_>; 2]) -> Result<Vec<Tensor>> {
        ensure!(
            self.width.is_none_or(|given| trace::are_equal(std::slice::from_ref(width), &[given.into()])),
            Value,
            "hidden_size differs from the weights' {width}"
        );
        let time_first = |x: Tensor| if self.has_batch_first { x.swap_axes(0, 1) } else { Ok(x) };
        let (x, all) = (time_first(c.tensor(0)?)?, width * self.gates());
        let [steps, batch, _] = x.sizes("X")?;
        let is_within = c.optional(4)?.map(|lens| {
            arange(&steps)?
                .along_axis(0, 3)?
                .lt(lens.reshape([&batch])?.check_indices(&steps + 1, false)?.along_axis(1, 3)?)
        });
        let is_within = is_within.transpose()?;

        let mut by_direction = Vec::new();
        for (direction, &is_reversed) in self.directions.iter().enumerate() {
            let turned = |x: Tensor| if is_reversed { x.flip(0) } else { Ok(x) };
            let own = |input: usize, shape: &[Size]| {
                let given =
                    c.optional(input)?.map(|x| if shape.len() == 2 { time_first(x) } else { Ok(x) }).transpose()?;
                given.map(|x| x.at(0, direction)?.reshape(shape)).transpose()
            };
            let start = |input| {
                own(input, &[batch.clone(), width.clone()])?.map_or_else(|| zeros(x.dtype(), [&batch, width]), Ok)
            };
            let state = (5..if matches!(self.cell, Cell::Lstm { .. }) { 7 } else { 6 })
                .map(start)
                .collect::<Result<Vec<_>>>()?;
            let biases = own(3, &[&all * 2])?.map_or_else(|| zeros(x.dtype(), [&all * 2]), Ok)?;
            let step = RecurrentCell {
                layer: self,
                direction,
                width,
                product: products[1],
                bias: biases.part(0, &all, &all)?,
                peepholes: own(7, &[width * 3])?,
            };
            let projected =
                products[0](&x, direction, [Size::ZERO, all.clone()])?.add(biases.part(0, Size::ZERO, &all)?)?;
            let sequences = [projected].into_iter().chain(is_within.clone()).map(turned).collect::<Result<Vec<_>>>()?;
            let mut results = control::scan(&sequences, state, &|state, items| {
                let next = step.next(state, &items[0])?;
                let Some(is_within) = items.get(1) else { return Ok([&next[..], &next[..1]].concat()) };
                let held = next.iter().zip(state).map(|(next, old)| is_within.choose(next, old));
                held.chain([is_within.choose(&next[0], 0)]).collect()
            })?;
            results.rotate_right(1);
            results[0] = turned(results[0].clone())?;
            // A row of no steps ends in zeros, as in ONNX Runtime. The specification leaves it open.
            if let Some(lens) = c.optional(4)? {
                let is_idle = lens.along_axis(0, 2)?.eq(0)?;
                results[1..].iter_mut().try_for_each(|last| last.unless(&is_idle, 0).map(|zeroed| *last = zeroed))?;
            }
            by_direction.push(results);
        }
        let joined = |output: usize| {
            let parts: Vec<_> = by_direction.iter().map(|results| results[output].clone()).collect();
            match (output, self.has_batch_first) {
                (0, true) => stack(&parts, 1)?.move_axis(2, 0),
                (0, false) | (_, true) => stack(&parts, 1),
                (_, false) => stack(&parts, 0),
            }
        };
        (0..by_direction[0].len()).map(joined).collect()
    }
}

struct RecurrentCell<'a> {
    layer: &'a Layer,
    direction: usize,
    width: &'a Size,
    product: Product<'a>,
    bias: Tensor,
    peepholes: Option<Tensor>,
}

impl RecurrentCell<'_> {
    fn gate(&self, x: &Tensor, number: i64) -> Result<Tensor> {
        x.part(x.rank() - 1, self.width * number, self.width)
    }

    /// The product of `x` and some gates' recurrent weights, with their bias.
    fn recur(&self, x: &Tensor, first: i64, count: i64) -> Result<Tensor> {
        let (start, len) = (self.width * first, self.width * count);
        (self.product)(x, self.direction, [start.clone(), len.clone()])?.add(self.bias.part(0, start, len)?)
    }

    fn apply(&self, number: usize, of: usize, x: &Tensor) -> Result<Tensor> {
        self.layer.functions[self.direction * of + number].apply(x)
    }

    fn activate(&self, number: usize, of: usize, x: Tensor) -> Result<Tensor> {
        let Some(clip) = self.layer.clip else { return self.apply(number, of, &x) };
        self.apply(number, of, &clipped(&x, [Some(x.number(-clip)?), Some(x.number(clip)?)])?)
    }

    fn next(&self, state: &[Tensor], x: &Tensor) -> Result<Vec<Tensor>> {
        let hidden = &state[0];
        Ok(match self.layer.cell {
            Cell::Plain => vec![self.activate(0, 1, x.add(self.recur(hidden, 0, 1)?)?)?],
            Cell::Gru { resets_product } => {
                let recurred = self.recur(hidden, 0, if resets_product { 3 } else { 2 })?;
                let gate = |number| self.activate(0, 2, self.gate(x, number)?.add(self.gate(&recurred, number)?)?);
                let (update, reset) = (gate(0)?, gate(1)?);
                let recalled = if resets_product {
                    reset.mul(self.gate(&recurred, 2)?)?
                } else {
                    self.recur(&reset.mul(hidden)?, 2, 1)?
                };
                let candidate = self.activate(1, 2, self.gate(x, 2)?.add(recalled)?)?;
                vec![update.subtracted_from(1)?.mul(candidate)?.add(update.mul(hidden)?)?]
            }
            Cell::Lstm { couples_gates } => {
                let sums = x.add(self.recur(hidden, 0, 4)?)?;
                let gate = |number, memory: &Tensor| {
                    let sum = self.gate(&sums, number)?;
                    self.activate(
                        0,
                        3,
                        self.peepholes
                            .as_ref()
                            .map_or(Ok(sum.clone()), |peep| sum.add(self.gate(peep, number)?.mul(memory)?))?,
                    )
                };
                let input = gate(0, &state[1])?;
                let forget = if couples_gates { input.subtracted_from(1)? } else { gate(2, &state[1])? };
                let memory = forget.mul(&state[1])?.add(input.mul(self.activate(1, 3, self.gate(&sums, 3)?)?)?)?;
                vec![gate(1, &memory)?.mul(self.apply(2, 3, &memory)?)?, memory]
            }
        })
    }
}
