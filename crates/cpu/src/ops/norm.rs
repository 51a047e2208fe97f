use pelton_ir::{DType, Norm, Outputs, Result, TensorType};
use pelton_kernels::norm::{BatchNorm, Gradients, LayerNorm};

use crate::layout::{Dims, dims_of};
use crate::view::{Operand, Output, View, out_of_memory};

/// The memory order in which a kernel gets its operands and writes its results: that of `x` where possible.
struct Order(Dims);

impl Order {
    fn of(x: &View, norm: Norm) -> Self {
        Self(if norm == Norm::Batch { x.memory_order() } else { x.order_by_rows() })
    }

    /// Tensors with one number for each feature have fewer axes than `x`.
    fn axes(&self, rank: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        self.0.iter().copied().filter(move |&axis| axis < rank)
    }

    fn arrange(&self, operand: &View) -> Result<View> {
        operand.dense_in(self.axes(operand.rank()))
    }

    fn allocate(&self, ty: &TensorType) -> Result<Output> {
        Output::dense(DType::F32, dims_of(&ty.shape), self.axes(ty.rank()))
    }

    /// How many consecutive elements share a channel.
    fn plane(&self, x: &View) -> usize {
        self.0.iter().rev().take_while(|&&axis| axis != 1).map(|&axis| x.dims[axis]).product()
    }
}

pub(super) fn forward(norm: Norm, eps: f64, inputs: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
    let order = Order::of(&inputs[0], norm);
    let (x, weight) = (order.arrange(&inputs[0])?, inputs[1].row_major()?);
    let bias = inputs.get(2).map(|bias| bias.row_major()).transpose()?;
    let (plane, x, weight, bias, eps) =
        (order.plane(&x), x.data(), weight.data(), bias.as_ref().map(View::data), eps as f32);
    let mut outputs = [order.allocate(results[0])?, order.allocate(results[1])?, order.allocate(results[2])?];
    let [y, mean, spread] = outputs.each_mut().map(Output::data_mut);
    match norm {
        Norm::Batch => BatchNorm { x, plane, weight, eps }.forward(bias, y, mean, spread).map_err(out_of_memory)?,
        Norm::Layer | Norm::Rms => {
            LayerNorm { x, weight, centered: norm == Norm::Layer }.forward(bias, eps, y, mean, spread)
        }
    }
    Ok(outputs.into_iter().map(Output::finish).collect())
}

pub(super) fn backward(norm: Norm, eps: f64, inputs: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
    let order = Order::of(&inputs[1], norm);
    let arranged = |position: usize| order.arrange(&inputs[position]);
    let operands = [arranged(1)?, arranged(2)?, arranged(3)?, arranged(4)?];
    let [x, weight, mean, spread] = operands.each_ref().map(View::data);
    let (grad, x_grad) = inputs[0].old_and_new(&order.0)?;
    let (grad, mut outputs) =
        (grad.map(View::data), [x_grad, order.allocate(results[1])?, order.allocate(results[2])?]);
    let [x_grad, weight_grad, bias_grad] = outputs.each_mut().map(Output::data_mut);
    let out = Gradients { x: x_grad, weight: weight_grad, bias: bias_grad };
    match norm {
        Norm::Batch => {
            BatchNorm { x, plane: order.plane(&inputs[1]), weight, eps: eps as f32 }.backward(grad, mean, spread, out)
        }
        Norm::Layer | Norm::Rms => {
            LayerNorm { x, weight, centered: norm == Norm::Layer }.backward(grad, mean, spread, out)
        }
    }
    .map_err(out_of_memory)?;
    Ok(outputs.into_iter().map(Output::finish).collect())
}
