use bytemuck::Pod;
use pelton_ir::{AttentionOptions, DType, Mask, Outputs, Result, TensorType};
use pelton_kernels::attention::{self as kernel, Attention, Dropout, Gradients, Heads, Sizes};
use smallvec::{SmallVec, smallvec};

use super::random::stream;
use crate::layout::dims_of;
use crate::view::{Operand, Output, View, out_of_memory};

pub(super) fn forward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[..3], &inputs[3..])?;
    let masks = operands.masks();
    let (mut result, mut log_sum_exp) = (by_position(results[0])?, Output::of(results[1])?);
    operands.kernel(&masks, scale, causal).forward(result.data_mut(), log_sum_exp.data_mut()).map_err(out_of_memory)?;
    Ok(smallvec![result.finish(), log_sum_exp.finish()])
}

pub(super) fn backward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[1..4], &inputs[6..])?;
    let masks = operands.masks();
    let (grad, result, log_sum_exp) =
        (with_dense_rows(&inputs[0])?, with_dense_rows(&inputs[4])?, inputs[5].row_major()?);
    let mut outputs = [by_position(results[0])?, by_position(results[1])?, by_position(results[2])?];
    let [query, key, value] = outputs.each_mut().map(Output::data_mut);
    let (kernel, out) = (operands.kernel(&masks, scale, causal), Gradients { query, key, value });
    kernel.backward(heads(&grad), heads(&result), log_sum_exp.data(), out).map_err(out_of_memory)?;
    Ok(outputs.into_iter().map(Output::finish).collect())
}

struct Operands {
    query: View,
    key: View,
    value: View,
    /// Each has the shape of the scores.
    masks: SmallVec<[Mask<View>; 2]>,
    dropout: Option<Dropout>,
}

impl Operands {
    fn new(inputs: &[Operand<'_>], options: &[Operand<'_>]) -> Result<Self> {
        let (query, key, value) =
            (with_dense_rows(&inputs[0])?, with_dense_rows(&inputs[1])?, with_dense_rows(&inputs[2])?);
        let scores = [query.dims[0], query.dims[1], query.dims[2], key.dims[2]];
        let spread = |mask: &View| mask.viewed(mask.broadcast_to(&scores));
        let options = AttentionOptions::parse(options, |option| option.dtype);
        let masks = options.masks.iter().map(|mask| match *mask {
            Mask::Added(addend) => Mask::Added(spread(addend)),
            Mask::Selecting { visible, fill } => Mask::Selecting { visible: spread(visible), fill: View::clone(fill) },
        });
        let dropout = options.dropout.map(|given| Dropout { stream: stream(given.state), kept: given.kept.data()[0] });
        Ok(Self { query, key, value, masks: masks.collect(), dropout })
    }

    fn masks(&self) -> SmallVec<[kernel::Mask<'_>; 2]> {
        let masks = self.masks.iter().map(|mask| match mask {
            Mask::Added(addend) => kernel::Mask::Added(heads(addend)),
            Mask::Selecting { visible, fill } => {
                kernel::Mask::Selecting { visible: heads(visible), fill: fill.data()[0] }
            }
        });
        masks.collect()
    }

    fn kernel<'a>(&'a self, masks: &'a [kernel::Mask<'a>], scale: f64, causal: bool) -> Attention<'a> {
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
            masks,
            dropout: self.dropout,
            scale: scale as f32,
            causal,
        }
    }
}

fn with_dense_rows(operand: &View) -> Result<View> {
    if operand.strides[3] == 1 { Ok(operand.clone()) } else { operand.row_major() }
}

fn heads<T: Pod>(view: &View) -> Heads<'_, T> {
    // An empty view has no memory for its strides to reach into.
    let strides = if view.len() == 0 { [0, 0, 0, 1] } else { std::array::from_fn(|axis| view.strides[axis]) };
    Heads { data: view.data(), strides }
}

/// In the kernel's order, where swapping the middle axes and merging the heads costs nothing.
fn by_position(ty: &TensorType) -> Result<Output> {
    Output::dense(DType::F32, dims_of(&ty.shape), [0, 2, 1, 3].into_iter())
}
