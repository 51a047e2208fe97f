//! Routes each primitive to its launch code.
//!
//! Operands have passed the shape rule and may have any layout. Nothing is written over an operand until nothing can
//! fail any more.

mod attention;
mod cast;
mod conv;
pub(crate) mod creation;
mod cross_entropy;
mod elementwise;
mod filters;
pub(crate) mod fused;
pub(crate) mod index;
mod matmul;
mod max_pool;
mod movement;
mod norm;
mod optimizer;
mod pairs;
pub(crate) mod product;
pub(crate) mod quantized;
mod random;
mod reduce;
mod rotary;
mod softmax;
mod sort;
mod sparse;

use pelton_ir::{BinaryOp, Composite, DType, Op, Outputs, Result, Shape, TensorType, bail, map_outputs};
use smallvec::SmallVec;

use crate::layout::dims_of;
use crate::map::Map;
use crate::program;
use crate::view::{Operand, View};

pub(crate) fn run(op: &Op, inputs: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
    run_into(op, inputs, results, |view| view)
}

/// Gives what `keep` makes of each result.
#[inline]
pub(crate) fn run_into<T>(
    op: &Op,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
    keep: impl Fn(View) -> T,
) -> Result<Outputs<T>> {
    let keep_all = |views: Result<Outputs<View>>| Ok(map_outputs(views?, &keep));
    if inputs.iter().any(|input| input.dtype.is_half()) && !handles_half(op) {
        return keep_all(widened(op, inputs, results));
    }
    let result = results[0];
    let map = Map { inputs, result };
    let view = match op {
        Op::Full { value, .. } => creation::full(value, result),
        Op::Constant(literal) => creation::from_bytes(result, literal.bytes()),
        Op::Iota { .. } => creation::iota(result),
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => elementwise::run(op, map),
        Op::Copy => Ok(inputs[0].copied_in(0..result.rank())?.finish()),
        Op::After => Ok(View::clone(&inputs[0])),
        Op::Require(message) => match inputs[1].row_major()?.data::<u8>().contains(&0) {
            true => bail!(Value, "{message}"),
            false => Ok(View::clone(&inputs[0])),
        },
        Op::Reshape(shape) => inputs[0].reshape(&dims_of(shape)),
        Op::Relayout(layout) => movement::relayout(&inputs[0], *layout),
        Op::Permute(order) => Ok(inputs[0].viewed(inputs[0].permuted(order.iter().copied()))),
        Op::Broadcast(shape) => Ok(inputs[0].viewed(inputs[0].broadcast_to(&dims_of(shape)))),
        Op::Slice(window) => movement::slice(&inputs[0], window),
        Op::SliceUpdate { window, combine } => movement::slice_update(inputs[0], &inputs[1], window, *combine),
        Op::Concat { axis } => movement::concat(inputs, *axis, result),
        Op::Composite(composite) => return keep_all(run_composite(op, composite, inputs, results)),
        Op::Fused(fused) => return keep_all(fused::FusedPlan::new(fused, inputs).run(fused, inputs, results)),

        Op::Random { distribution, .. } => random::random(*distribution, &inputs[0], result),

        Op::Reduce { reduction, axes, .. } => reduce::reduce(&inputs[0], *reduction, *axes, result),
        Op::ArgReduce { extreme, axis } => reduce::arg_reduce(&inputs[0], *extreme, *axis, result),
        Op::Scan { reduction, axis } => reduce::scan(&inputs[0], *reduction, *axis),
        Op::ArgSort { axis, descending } => sort::arg_sort(&inputs[0], *axis, *descending),
        Op::SearchSorted { after_equals } => sort::search_sorted(&inputs[0], inputs[1], *after_equals, result),
        Op::Nonzero { .. } => sort::nonzero(&inputs[0], result),
        Op::CheckIndex { len, from_end_if_negative } => index::check_index(map, len.known()?, *from_end_if_negative),
        Op::Gather { axis } => index::gather(&inputs[0], &inputs[1], *axis, result),
        Op::Scatter { axis, combine } => index::scatter(inputs[0], &inputs[1], &inputs[2], *axis, *combine),
        Op::MaxPool(pooling) => return keep_all(max_pool::max_pool(&inputs[0], pooling, result)),

        Op::MatMul | Op::IntegerMatMul | Op::Conv(_) | Op::ConvTranspose { .. } => {
            product::sums(op, inputs, result, None)
        }
        Op::ConvWeightGrad { conv, .. } => conv::weight_grad(conv, &inputs[0], &inputs[1], result),
    };
    view.map(|view| Outputs::from_buf([keep(view)]))
}

/// Composites have kernels for float32, and the sparse ones for float64 too. All else runs as its decomposition.
fn run_composite(
    op: &Op,
    composite: &Composite,
    inputs: &[Operand<'_>],
    results: &[&TensorType],
) -> Result<Outputs<View>> {
    let map = Map { inputs, result: results[0] };
    let one = |view: Result<View>| Ok(Outputs::from_buf([view?]));
    let is_sparse_work = || results[0].dtype.is_float() && inputs.iter().all(|input| input.len() > 0);
    match *composite {
        Composite::SparseProduct { compressed } if is_sparse_work() => one(sparse::product(compressed, inputs)),
        Composite::SampledProduct { compressed } if is_sparse_work() => {
            one(sparse::sampled(compressed, inputs, results[0]))
        }
        Composite::QuantizeBytes { .. } | Composite::Requantize { .. } | Composite::DequantizeBytes { .. } => {
            one(elementwise::run(op, map))
        }
        Composite::IntegerConv(_) | Composite::BiasedConv(_) | Composite::BiasedConvTranspose { .. }
            if results[0].dtype != DType::F64 =>
        {
            one(product::sums(op, inputs, results[0], None))
        }
        Composite::LookUp => one(index::look_up(&inputs[0], &inputs[1])),
        _ if results[0].dtype != DType::F32 => decomposed(composite, inputs),
        Composite::Activation(_) | Composite::ActivationGrad(_) | Composite::TanhGrad => one(elementwise::run(op, map)),
        Composite::Linear | Composite::QuantizedLinear { .. } => one(product::sums(op, inputs, results[0], None)),
        Composite::Softmax { log } => one(softmax::forward(&inputs[0], log)),
        Composite::SoftmaxGrad { log } => one(softmax::backward(&inputs[0], &inputs[1], log)),
        Composite::Norm { .. } | Composite::NormGrad { .. } if inputs[0].len() == 0 => decomposed(composite, inputs),
        Composite::Norm { norm, eps } => norm::forward(norm, eps, inputs, results),
        Composite::NormGrad { norm, eps } => norm::backward(norm, eps, inputs, results),
        Composite::CrossEntropy { ignore_index } => cross_entropy::forward(ignore_index, inputs),
        Composite::CrossEntropyGrad { ignore_index } => one(cross_entropy::backward(ignore_index, inputs)),
        Composite::Attention { scale, causal } if attention::is_plain(inputs) => {
            attention::forward(scale, causal, inputs, results)
        }
        Composite::Attention { scale, causal } if attention::suits_decoder(inputs) => {
            attention::of_decoder::<f32>([scale, 0.0], causal, inputs, results)
        }
        Composite::CappedAttention { scale, causal, softcap } if attention::suits_decoder(inputs) => {
            attention::of_decoder::<f32>([scale, softcap], causal, inputs, results)
        }
        Composite::Rotary { interleaved } if inputs[0].len() > 0 => one(rotary::run(inputs, interleaved)),
        Composite::Attention { .. } | Composite::CappedAttention { .. } | Composite::Rotary { .. } => {
            decomposed(composite, inputs)
        }
        Composite::AttentionGrad { scale, causal } => attention::backward(scale, causal, inputs, results),
        Composite::Adam { decoupled_decay } => optimizer::adam(decoupled_decay, inputs),
        Composite::Sgd { nesterov } => optimizer::sgd(nesterov, inputs),
        Composite::SparseProduct { .. } | Composite::SampledProduct { .. } => decomposed(composite, inputs),
        Composite::Dequantize { .. } | Composite::IntegerConv(_) => decomposed(composite, inputs),
        Composite::BiasedConv(_) | Composite::BiasedConvTranspose { .. } => decomposed(composite, inputs),
    }
}

fn decomposed(composite: &Composite, inputs: &[Operand<'_>]) -> Result<Outputs<View>> {
    let types: Vec<_> = inputs.iter().map(|input| type_of(input, input.dtype)).collect();
    let graph = composite.decompose(&types.iter().collect::<Vec<_>>())?;
    program::evaluate(&graph, inputs.iter().map(|input| &**input))
}

/// Whether the operation moves elements without computing on them, or depends on their exact format.
fn handles_half(op: &Op) -> bool {
    op.only_moves_elements() || matches!(op, Op::Select | Op::Cast(_) | Op::Fused(_) | Op::Binary(BinaryOp::NextAfter))
}

/// Half-precision arithmetic is done in float32, and rounded once.
fn widened(op: &Op, inputs: &[Operand<'_>], results: &[&TensorType]) -> Result<Outputs<View>> {
    if let Some(outputs) = fused::widened_by_tiles(op, inputs, results[0]) {
        return outputs;
    }
    if op.as_convolution().is_some() {
        return fused::rounded_product(op, inputs, results[0]);
    }
    if let Op::ConvWeightGrad { conv, .. } = op {
        let sums =
            conv::weight_grad(conv, &inputs[0], &inputs[1], &TensorType::new(DType::F32, results[0].shape.clone()))?;
        return Ok(Outputs::from_buf([cast::converted(&sums, results[0].dtype)?]));
    }
    if let Some(outputs) =
        attention::in_pairs(op, inputs, results).or_else(|| attention::on_half_cache(op, inputs, results))
    {
        return outputs;
    }
    if pelton_compiler::is_product(op) {
        let sums = product::sums(op, inputs, &TensorType::new(DType::F32, results[0].shape.clone()), None)?;
        return Ok(Outputs::from_buf([cast::converted(&sums, results[0].dtype)?]));
    }
    let inputs = inputs.iter().map(|input| cast::converted(input, input.dtype.widened()));
    let inputs = inputs.collect::<Result<SmallVec<[_; 4]>>>()?;
    let wide: Outputs<_> = results.iter().map(|ty| TensorType::new(ty.dtype.widened(), ty.shape.clone())).collect();
    let outputs = run(op, &inputs.iter().map(Operand::lent).collect::<Vec<_>>(), &wide.iter().collect::<Outputs<_>>())?;
    outputs.iter().zip(results).map(|(output, ty)| cast::converted(output, ty.dtype)).collect()
}

pub(crate) fn type_of(view: &View, dtype: DType) -> TensorType {
    TensorType::new(dtype, view.dims.iter().copied().collect::<Shape>())
}
