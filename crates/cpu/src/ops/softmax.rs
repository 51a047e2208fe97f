use pelton_ir::{DType, Result};
use pelton_kernels::softmax;

use crate::view::{Output, View};

pub(super) fn forward(x: &View, log: bool) -> Result<View> {
    let order = x.order_by_rows();
    let mut y = Output::dense(DType::F32, x.dims.clone(), order.iter().copied())?;
    softmax::forward(x.dense_in(order.iter().copied())?.data(), width(x), log, y.data_mut());
    Ok(y.finish())
}

pub(super) fn backward(grad: &View, y: &View, log: bool) -> Result<View> {
    let order = y.order_by_rows();
    let (grad, y) = (grad.dense_in(order.iter().copied())?, y.dense_in(order.iter().copied())?);
    let mut x_grad = Output::dense(DType::F32, y.dims.clone(), order.into_iter())?;
    softmax::backward(grad.data(), y.data(), width(&y), log, x_grad.data_mut());
    Ok(x_grad.finish())
}

fn width(x: &View) -> usize {
    x.dims[x.rank() - 1]
}
