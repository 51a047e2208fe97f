//! The cells of recurrent layers. A cell turns one step of the input and the old state into the new state.

use std::sync::Arc;

use crate::prelude::*;

/// An activation function.
pub type Function = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// The state of an LSTM is its hidden state and its cell state. The other kinds have only a hidden state.
#[derive(Clone, Copy)]
pub enum Kind {
    Plain,
    /// With `resets_product` the reset gate scales the product of the weight and the state, and otherwise the state.
    Gru {
        resets_product: bool,
    },
    /// With `couples_gates` the forget gate is one minus the input gate.
    Lstm {
        couples_gates: bool,
    },
}

impl Kind {
    /// The numbers of gates and of tensors in the state.
    pub fn counts(self) -> (i64, usize) {
        match self {
            Self::Plain => (1, 1),
            Self::Gru { .. } => (3, 1),
            Self::Lstm { .. } => (4, 2),
        }
    }
}

/// The map `x @ weight.T + bias`, whose result has the inputs of all gates side by side.
#[derive(Clone)]
pub struct Projection {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// The scale and the zero point, if the weight is quantized.
    pub quantization: Vec<Tensor>,
    pub product: fn(&Self, &Tensor) -> Result<Tensor>,
}

impl Projection {
    pub(super) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        (self.product)(self, x)
    }

    /// The map that gives only some elements of the result.
    fn part(&self, start: Size, len: Size) -> Result<Self> {
        let rows = |x: &Tensor| x.part(0, &start, &len);
        Ok(Self { weight: rows(&self.weight)?, bias: self.bias.as_ref().map(rows).transpose()?, ..self.clone() })
    }
}

/// A cell with its weights, which serves one layer in one direction.
#[derive(Clone)]
pub struct Cell {
    pub kind: Kind,
    /// The number of elements of a gate.
    pub width: Size,
    /// The places in the weights of an LSTM's input, forget, cell and output gates, or of a GRU's reset gate, update
    /// gate and candidate.
    pub order: [i64; 4],
    /// The activations of the gates, of the candidate state and of an LSTM's output. A plain cell has only one.
    pub functions: Vec<Function>,
    pub input: Projection,
    pub hidden: Projection,
    /// The factors by which an LSTM's gates see its cell state.
    pub peepholes: Option<Tensor>,
    /// A matrix that maps the hidden state to fewer elements after each step.
    pub narrowing: Option<Tensor>,
}

impl Cell {
    /// The next state. `projected` is what [`Cell::input`] has made of the step's input.
    pub(super) fn next(&self, state: &[Tensor], projected: &Tensor) -> Result<Vec<Tensor>> {
        let (hidden, width) = (&state[0], &self.width);
        let gate = |x: &Tensor, number: usize| x.part(x.rank() - 1, width * self.order[number], width);
        let activate = |number: usize, x: Tensor| (self.functions[number])(&x);
        let mut next = match self.kind {
            Kind::Plain => vec![activate(0, projected.add(self.hidden.apply(hidden)?)?)?],
            Kind::Gru { resets_product } => {
                let rows = width * if resets_product { 3 } else { 2 };
                let recurred = self.hidden.part(Size::ZERO, rows)?.apply(hidden)?;
                let first_two = |x: &Tensor| x.part(1, Size::ZERO, width * 2);
                let gates = activate(0, first_two(projected)?.add(first_two(&recurred)?)?)?;
                let recalled = match resets_product {
                    true => gate(&gates, 0)?.mul(gate(&recurred, 2)?)?,
                    false => self.hidden.part(width * 2, width.clone())?.apply(&gate(&gates, 0)?.mul(hidden)?)?,
                };
                let candidate = activate(1, gate(projected, 2)?.add(recalled)?)?;
                vec![candidate.add(gate(&gates, 1)?.mul(hidden.sub(&candidate)?)?)?]
            }
            Kind::Lstm { couples_gates } => {
                let sums = projected.add(self.hidden.apply(hidden)?)?;
                let opening = |number, memory: &Tensor| match &self.peepholes {
                    Some(peepholes) => activate(0, gate(&sums, number)?.add(gate(peepholes, number)?.mul(memory)?)?),
                    None => activate(0, gate(&sums, number)?),
                };
                let input = opening(0, &state[1])?;
                let forget = if couples_gates { input.subtracted_from(1)? } else { opening(1, &state[1])? };
                let memory = forget.mul(&state[1])?.add(input.mul(activate(1, gate(&sums, 2)?)?)?)?;
                vec![opening(3, &memory)?.mul(activate(2, memory.clone())?)?, memory]
            }
        };
        if let Some(matrix) = &self.narrowing {
            next[0] = next[0].linear(matrix, None)?;
        }
        Ok(next)
    }

    /// The tensors that [`Cell::next`] reads, and that need a gradient.
    pub(super) fn trained_weights(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let Projection { weight, bias, quantization, .. } = &mut self.hidden;
        let optional = [bias, &mut self.peepholes, &mut self.narrowing].into_iter().flatten();
        [weight].into_iter().chain(quantization).chain(optional).filter(|weight| weight.requires_grad())
    }
}
