//! Launches attention and its gradient, in float32 or in pairs of bfloat16.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use pelton_gemm::formats::Pair;
use pelton_ir::{AttentionOptions, Composite, DType, Mask, Op, Outputs, Result, TensorType};
use pelton_kernels::attention::{
    self as kernel, Attention, Cached, DecoderAttention, Dropout, Element, Gradients, Heads, Sizes,
};
use smallvec::{SmallVec, smallvec};

use super::random::stream;
use super::{cast, pairs};
use crate::layout::dims_of;
use crate::view::{Operand, Output, View, out_of_memory};

/// Runs attention or its gradient on the bfloat16 dot product, if the operation is one of those and that gains.
pub(super) fn in_pairs(op: &Op, inputs: &[Operand<'_>], results: &[&TensorType]) -> Option<Result<Outputs<View>>> {
    let suits = |operands: &[Operand<'_>]| {
        let can_pair = |x: &Operand<'_>| x.dtype == DType::BF16 && x.len() > 0 && x.dims[3].is_multiple_of(2);
        Pair::is_faster() && operands.iter().all(can_pair)
    };
    pelton_ir::lookup!(*op, {
        Op::Composite(Composite::Attention { scale, causal }) if suits(&inputs[..3]) && is_plain(inputs) => {
            forward_in::<Pair>(scale, causal, inputs, results)
        }
        Op::Composite(Composite::AttentionGrad { scale, causal }) if suits(&inputs[..4]) => {
            backward_in::<Pair>(scale, causal, inputs, results)
        }
    })
}

/// Whether each head has keys of its own, and there is no band.
pub(super) fn is_plain(inputs: &[Operand<'_>]) -> bool {
    inputs[0].dims[1] == inputs[1].dims[1] && inputs.iter().all(|input| input.dtype != DType::I64)
}

/// Whether there are queries and keys, and no state for dropout.
pub(super) fn suits_decoder(inputs: &[Operand<'_>]) -> bool {
    inputs[..3].iter().all(|input| input.len() > 0) && inputs.iter().all(|input| input.dtype != DType::U64)
}

/// Runs attention in half precision without widening its keys and values first, if these look like a decoder's cache.
pub(super) fn on_half_cache(op: &Op, inputs: &[Operand<'_>], results: &[&TensorType]) -> Option<Result<Outputs<View>>> {
    let (factors, causal) = pelton_ir::lookup!(*op, {
        Op::Composite(Composite::Attention { scale, causal }) if !is_plain(inputs) || inputs[0].dims[2] == 1 => {
            ([scale, 0.0], causal)
        }
        Op::Composite(Composite::CappedAttention { scale, causal, softcap }) => ([scale, softcap], causal),
    })?;
    suits_decoder(inputs).then(|| {
        let widened = |(at, x): (usize, &Operand<'_>)| {
            cast::converted(x, if matches!(at, 1 | 2) { x.dtype } else { x.dtype.widened() })
        };
        let inputs = inputs.iter().enumerate().map(widened).collect::<Result<SmallVec<[_; 6]>>>()?;
        let inputs: SmallVec<[_; 6]> = inputs.iter().map(Operand::lent).collect();
        let wide = TensorType::new(DType::F32, results[0].shape.clone());
        let run = if results[0].dtype == DType::F16 { of_decoder::<f16> } else { of_decoder::<bf16> };
        let mut outputs = run(factors, causal, &inputs, &[&wide, results[1]])?;
        outputs[0] = cast::converted(&outputs[0], results[0].dtype)?;
        Ok(outputs)
    })
}

pub(super) fn of_decoder<Keys: Cached>(
    [scale, softcap]: [f64; 2],
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[..3], &inputs[3..])?;
    let (masks, sharers) = (operands.masks(), inputs[0].dims[1] / inputs[1].dims[1]);
    let (mut result, mut log_sum_exp) = (by_position(results[0])?, Output::of(results[1])?);
    let attention = operands.kernel(heads::<Keys>, &masks, scale, causal);
    let kernel = DecoderAttention { attention, sharers, softcap: softcap as f32 };
    kernel.forward(result.data_mut(), log_sum_exp.data_mut()).map_err(out_of_memory)?;
    Ok(smallvec![result.finish(), log_sum_exp.finish()])
}

pub(super) fn forward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    forward_in::<f32>(scale, causal, inputs, results)
}

pub(super) fn backward(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    backward_in::<f32>(scale, causal, inputs, results)
}

fn forward_in<T: Element>(
    scale: f64,
    causal: bool,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let operands = Operands::new(&inputs[..3], &inputs[3..])?;
    let masks = operands.masks();
    let (mut result, mut log_sum_exp) = (by_position(results[0])?, Output::of(results[1])?);
    let kernel = operands.kernel(elements::<T>, &masks, scale, causal);
    kernel.forward(elements_mut(&mut result), log_sum_exp.data_mut()).map_err(out_of_memory)?;
    Ok(smallvec![result.finish(), log_sum_exp.finish()])
}

fn backward_in<T: Element>(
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
    let [query, key, value] = outputs.each_mut().map(elements_mut);
    let (kernel, out) = (operands.kernel(elements::<T>, &masks, scale, causal), Gradients { query, key, value });
    kernel.backward(elements(&grad), elements(&result), log_sum_exp.data(), out).map_err(out_of_memory)?;
    Ok(outputs.into_iter().map(Output::finish).collect())
}

struct Operands {
    query: View,
    key: View,
    value: View,
    /// Each has the shape of the scores.
    masks: SmallVec<[Mask<View>; 2]>,
    band: Option<[View; 2]>,
    dropout: Option<Dropout>,
}

impl Operands {
    fn new(inputs: &[Operand<'_>], options: &[Operand<'_>]) -> Result<Self> {
        let (query, key, value) =
            (with_dense_rows(&inputs[0])?, with_dense_rows(&inputs[1])?, with_dense_rows(&inputs[2])?);
        let scores = [query.dims[0], query.dims[1], query.dims[2], key.dims[2]];
        let spread = |mask: &View| mask.viewed(mask.broadcast_to(&scores));
        let options = AttentionOptions::parse(options, |option| option.dtype);
        let masks = options.masks.iter().map(|mask| {
            Ok(match *mask {
                Mask::Added(addend) => Mask::Added(spread(&cast::converted(addend, DType::F32)?)),
                Mask::Selecting { visible, fill } => {
                    Mask::Selecting { visible: spread(visible), fill: View::clone(fill) }
                }
            })
        });
        let dropout = options.dropout.map(|given| Dropout { stream: stream(given.state), kept: given.kept.data()[0] });
        let band = options
            .band
            .map(|bounds| bounds.map(|bound| bound.viewed(bound.broadcast_to(&[scores[0], scores[1], scores[2], 1]))));
        Ok(Self { query, key, value, masks: masks.collect::<Result<_>>()?, band, dropout })
    }

    fn masks(&self) -> SmallVec<[kernel::Mask<'_>; 2]> {
        let masks = self.masks.iter().map(|mask| match mask {
            Mask::Added(addend) => kernel::Mask::Added(heads(addend)),
            Mask::Selecting { visible, fill } => {
                kernel::Mask::Selecting { visible: heads(visible), fill: fill.data()[0] }
            }
        });
        masks.chain(self.band.as_ref().map(|bounds| kernel::Mask::Band(bounds.each_ref().map(heads)))).collect()
    }

    fn kernel<'a, T: Element, Keys>(
        &'a self,
        keys: fn(&View) -> Heads<'_, Keys>,
        masks: &'a [kernel::Mask<'a>],
        scale: f64,
        causal: bool,
    ) -> Attention<'a, T, Keys> {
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
            query: elements(&self.query),
            key: keys(&self.key),
            value: keys(&self.value),
            masks,
            dropout: self.dropout,
            scale: scale as f32,
            causal,
        }
    }
}

pub(super) fn with_dense_rows(operand: &View) -> Result<View> {
    match operand.dtype {
        DType::BF16 if !pairs::lie_in_place(operand, 3) => Ok(operand.copied_in(0..4)?.finish()),
        _ if operand.strides[3] == 1 => Ok(operand.clone()),
        _ => operand.row_major(),
    }
}

/// An operand that [`with_dense_rows`] has given, as the kernel's elements.
fn elements<T: Element>(view: &View) -> Heads<'_, T> {
    if T::NUMBERS == 1 {
        return heads(view);
    }
    let strides = pairs::halved(view, 3).strides;
    Heads { data: cast_slice(view.data::<bf16>()), strides: std::array::from_fn(|axis| strides[axis]) }
}

fn elements_mut<T: Element>(output: &mut Output) -> &mut [T] {
    if T::NUMBERS == 1 { output.data_mut() } else { cast_slice_mut(output.data_mut::<bf16>()) }
}

fn heads<T: Pod>(view: &View) -> Heads<'_, T> {
    // An empty view has no memory for its strides to reach into.
    let strides = if view.len() == 0 { [0, 0, 0, 1] } else { std::array::from_fn(|axis| view.strides[axis]) };
    Heads { data: view.data(), strides }
}

/// In the kernel's order, where swapping the middle axes and merging the heads costs nothing.
fn by_position(ty: &TensorType) -> Result<Output> {
    Output::dense(ty.dtype, dims_of(&ty.shape), [0, 2, 1, 3].into_iter())
}
