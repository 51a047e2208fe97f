use pelton_ir::{DType, Outputs, Result, TensorType};
use pelton_kernels::attention::{Attention, Gradients, Heads, Sizes};
use smallvec::smallvec;

use crate::layout::dims_of;
use crate::view::{Operand, Output, View, out_of_memory};

pub(super) fn forward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[..3], inputs.get(3))?;
    let (mut result, mut log_sum_exp) = (by_position(results[0])?, Output::of(results[1])?);
    operands.kernel(scale, causal).forward(result.data_mut(), log_sum_exp.data_mut()).map_err(out_of_memory)?;
    Ok(smallvec![result.finish(), log_sum_exp.finish()])
}

pub(super) fn backward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[1..4], inputs.get(6))?;
    let (grad, result, log_sum_exp) =
        (with_dense_rows(&inputs[0])?, with_dense_rows(&inputs[4])?, inputs[5].row_major()?);
    let mut outputs = [by_position(results[0])?, by_position(results[1])?, by_position(results[2])?];
    let [query, key, value] = outputs.each_mut().map(Output::data_mut);
    let (kernel, out) = (operands.kernel(scale, causal), Gradients { query, key, value });
    kernel.backward(heads(&grad), heads(&result), log_sum_exp.data(), out).map_err(out_of_memory)?;
    Ok(outputs.into_iter().map(Output::finish).collect())
}

struct Operands {
    query: View,
    key: View,
    value: View,
    mask: Option<View>,
}

impl Operands {
    fn new(inputs: &[Operand<'_>], mask: Option<&Operand<'_>>) -> Result<Self> {
        let (query, key, value) =
            (with_dense_rows(&inputs[0])?, with_dense_rows(&inputs[1])?, with_dense_rows(&inputs[2])?);
        let scores = [query.dims[0], query.dims[1], query.dims[2], key.dims[2]];
        Ok(Self { query, key, value, mask: mask.map(|mask| mask.viewed(mask.broadcast_to(&scores))) })
    }

    fn kernel(&self, scale: f64, causal: bool) -> Attention<'_> {
        let (query, value) = (&self.query.dims, &self.value.dims);
        Attention {
            sizes: Sizes {
                batch: query[0],
                heads: query[1],
                queries: query[2],
                keys: value[2],
                key_width: query[3],
                value_width: value[3],
            },
            query: heads(&self.query),
            key: heads(&self.key),
            value: heads(&self.value),
            mask: self.mask.as_ref().map(heads),
            scale: scale as f32,
            causal,
        }
    }
}

fn with_dense_rows(operand: &View) -> Result<View> {
    if operand.strides[3] == 1 { Ok(operand.clone()) } else { operand.row_major() }
}

fn heads(view: &View) -> Heads<'_> {
    // An empty view has no memory for its strides to reach into.
    let strides = if view.len() == 0 { [0, 0, 0, 1] } else { std::array::from_fn(|axis| view.strides[axis]) };
    Heads { data: view.data(), strides }
}

/// In the kernel's order, where swapping the middle axes and merging the heads costs nothing.
fn by_position(ty: &TensorType) -> Result<Output> {
    Output::dense(DType::F32, dims_of(&ty.shape), [0, 2, 1, 3].into_iter())
}
