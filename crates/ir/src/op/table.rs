//! The table of operations: everything that Pelton knows about an operation, apart from its kernels and derivative.
//!
//! The enums, their stored form, their text, the attributes that plugins see and the entry for Python are all generated
//! from these rows (see `macros.rs`). A row reads:
//!
//! ```text
//! Variant "stored name" { attribute: Type }: Class, Fails, Effect,
//!     [operands] => the types of the results,
//! ```
//!
//! The columns are described at [`Class`](super::Class), [`Fails`] and [`Effect`](super::Effect). Operands that do not
//! fit the pattern are refused. These entries may follow, in this order:
//!
//! - `cost`: a rough count of multiply-adds, where that is far more than the elements read and written.
//! - `decomposition`: what a composite means, in simpler operations.
//! - `name`: what errors and graph text call the operation, if that is not its stored name.
//! - `plugin_name`: what plugins call it, if that is not its `name`. Kinds that compute different things get different
//!   names, so that a plugin which overlooks an attribute cannot mistake one for another.
//! - `attributes`: what plugins see, if that is not each attribute under its own name.
//!
//! Files hold the stored names and the attributes in their order, and plugins rely on the names that they see. So rows
//! may be added, but none of those may change.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Class::{Elementwise, General, Movement, View};
use super::Effect::{Allocates, Draws, Orders, Pure};
use super::Fails::{Never, OnIntegers, OnValues};
use super::attribute::{Choice, Field};
use super::checks::{ResultTypes, alike, has_axis, has_dtype};
use super::elementwise::{ANY, BITS, FLOATS, INTEGERS, NUMBERS};
use super::macros::{choices, operations, stored_enum};
use super::sketch::Expr;
use super::*;
use crate::{Axes, DType, Kind, Literal, Scalar, Shape, Size, TensorType};

operations! {
    /// A primitive operation. Its operands share a dtype unless its description says otherwise, because the callers
    /// have promoted them.
    #[derive(Debug, Clone, PartialEq)]
    Op "operation" {
        /// One value everywhere.
        Full "full" { value: Scalar, ty: TensorType }: Movement, Never, Pure,
            [] => value.check_fits(ty.dtype).map(|()| ty.clone())?,
            attributes: [value = creation::fill_value(value, ty.dtype)];
        /// Values that are part of a graph.
        Constant "constant" (value: Literal): Movement, Never, Pure,
            [] => value.ty().clone();
        /// The int64 numbers `0..len`.
        Iota "iota" { len: Size }: General, Never, Pure,
            [] => TensorType::new(DType::I64, [len]), name: "arange", attributes: [];
        /// A function of the state, which is the uint64 pair (key, offset), and of each element's row-major position.
        Random "random" { distribution: Distribution, ty: TensorType }: General, Never, Draws,
            [state] => creation::random(*distribution, ty, state)?, attributes: [distribution];

        Unary "unary" (op: UnaryOp): Elementwise, op.fails(), Pure,
            [x] => elementwise::unary(*op, x)?, name: op.name(), attributes: [];
        /// The operands broadcast.
        Binary "binary" (op: BinaryOp): Elementwise, op.fails(), Pure,
            [a, b] => elementwise::binary(*op, a, b)?, name: op.name(), attributes: [];
        /// The operands broadcast, and the result is bool.
        Compare "compare" (op: CompareOp): Elementwise, Never, Pure,
            [a, b] => elementwise::compare(a, b)?, name: op.name(), attributes: [];
        /// The condition is bool, and all three operands broadcast.
        Select "select": Elementwise, Never, Pure,
            [condition, if_true, if_false] => elementwise::select(condition, if_true, if_false)?, name: "where";
        /// Integers wrap, floats round to nearest, and a float becomes an integer by truncation, saturating.
        Cast "cast" (dtype: DType): Elementwise, Never, Pure,
            [x] => TensorType::new(*dtype, x.shape.clone()), name: "astype", attributes: [];

        /// The same values in row-major memory of their own.
        Copy "copy": Movement, Never, Allocates,
            [x] => x.clone();
        /// Gives `x`, unless one of the other operands has failed. In a graph it is a barrier: it is not computed
        /// before the others, and what follows from it is not merged with what follows from `x`.
        After "after": View, Never, Orders,
            [x, ..] => x.clone();
        /// Gives `x` if the bool condition holds everywhere, and otherwise fails with the message.
        Require "require" (message: Arc<str>): Movement, OnValues, Pure,
            [x, condition] => has_dtype("the condition", condition, DType::Bool).map(|()| x.clone())?;
        /// The elements in row-major order, in another shape.
        Reshape "reshape" (shape: Shape): View, Never, Pure,
            [x] => movement::reshape(x, shape)?, attributes: [];
        /// The same tensor, with its elements in this layout in memory. They are copied unless they lie so already.
        /// Only the CPU's passes make it, so plugins and stored programs do not have it.
        Relayout "relayout" (layout: Layout): View, Never, Pure,
            [x] => has_axis(x, 1).map(|()| x.clone())?;
        /// Axis `i` of the result is axis `order[i]` of `x`.
        Permute "permute" (order: SmallVec<[usize; 4]>): View, Never, Pure,
            [x] => movement::permute(x, order)?, name: "permute_dims";
        Broadcast "broadcast" (shape: Shape): View, Never, Pure,
            [x] => movement::broadcast(x, shape)?, name: "broadcast_to", attributes: [];
        Slice "slice" (window: Window): View, Never, Pure,
            [x] => movement::slice(x, window)?;
        /// Gives `x` with the update, which broadcasts, put into the window.
        SliceUpdate "slice_update" { window: Window, combine: Combine }: combine.class(), Never, Pure,
            [x, update] => movement::slice_update(x, update, window)?,
            name: "assign", attributes: [window, adds = *combine == Combine::Add];
        Concat "concat" { axis: usize }: Movement, Never, Pure,
            ref parts @ [_, ..] => movement::concat(*axis, parts)?;

        /// NaN wins every reduction. On bool, `Sum` and `Max` are "any", and `Prod` and `Min` are "all".
        Reduce "reduce" { reduction: Reduction, axes: Axes, keep_dims: bool }: General, Never, Pure,
            [x] => reduction::reduce(x, *reduction, *axes, *keep_dims)?,
            name: reduction.name(), attributes: [axes, keep_dims];
        /// The int64 position of the first extreme or NaN. The axis stays, with size 1.
        ArgReduce "arg_reduce" { extreme: Extreme, axis: usize }: General, Never, Pure,
            [x] => reduction::arg_reduce(x, *axis)?, name: extreme.operation(), attributes: [axis];
        /// The running reduction, each element included.
        Scan "scan" { reduction: Reduction, axis: usize }: General, Never, Pure,
            [x] => has_axis(x, *axis).map(|()| x.clone())?, name: "cumulate";
        /// The int64 positions that sort stably, also when descending. NaN is the largest.
        ArgSort "arg_sort" { axis: usize, descending: bool }: General, Never, Pure,
            [x] => has_axis(x, *axis).map(|()| TensorType::new(DType::I64, x.shape.clone()))?, name: "argsort";

        /// The int64 place of each value in a sorted 1-d tensor, before or after its equals.
        SearchSorted "search_sorted" { after_equals: bool }: General, Never, Pure,
            [sorted, values] => indexing::search_sorted(sorted, values)?, name: "searchsorted";
        /// The int64 row-major positions of the true elements, of which there must be `count`.
        Nonzero "nonzero" { count: Size }: General, OnValues, Pure,
            [mask] => has_dtype("the mask", mask, DType::Bool).map(|()| TensorType::new(DType::I64, [count]))?,
            attributes: [];
        /// The same int64 indices in `0..len`. It fails on one that is out of range.
        CheckIndex "check_index" { len: Size, from_end_if_negative: bool }: General, OnValues, Pure,
            [indices] => indexing::check_index(indices, len)?, name: "index";
        /// NumPy's `take_along_axis`, with int64 indices. The operands broadcast along the other axes. A negative index
        /// counts from the end, and one out of range fails. If the ranks differ, [`Op::indexed_axes`] count as one.
        Gather "gather" { axis: usize }: Movement, OnValues, Pure,
            [x, indices] => indexing::gather(x, indices, *axis)?, name: "take";
        /// Gives `x` with updates put where `Gather` would read, in order along the axis. Along the other axes the
        /// indices broadcast to `x`. The updates broadcast to what `Gather` would give.
        Scatter "scatter" { axis: usize, combine: Combine }: combine.class(), OnValues, Pure,
            [x, indices, updates] => indexing::scatter(x, indices, updates, *axis)?,
            attributes: [axis, adds = *combine == Combine::Add];

        /// Matrix products of the last two axes. The other axes broadcast.
        MatMul "matmul": General, Never, Pure,
            [a, b] => product::matmul(a, b)?, cost: |y| product::cost(a, y);
        /// As `MatMul`, but each factor is uint8 or int8, and the products are summed in int32, which wraps. Only the
        /// CPU's passes give it a bias, which is a vector with an int32 for each column.
        IntegerMatMul "integer_matmul": General, Never, Pure,
            [a, b, ref bias @ ..] if bias.len() <= 1 => product::integer_matmul(a, b, bias)?, cost: |y| product::cost(a, y);
        /// The cross-correlation of `x: (batch, in, space...)` with `weight: (out, in / groups, kernel...)`.
        Conv "conv" (conv: Convolution): General, Never, Pure,
            [x, weight] => conv.forward(x, weight)?, cost: |y| convolution::cost(y, weight);
        /// The adjoint of `Conv` in `x`, whose spatial sizes are `space`. `y` is `(batch, out, space...)`.
        ConvTranspose "conv_transpose" { conv: Convolution, space: Shape }: General, Never, Pure,
            [y, weight] if y.rank().min(weight.rank()) >= 2 => conv.transposed(y, weight, space)?,
            cost: |x| convolution::cost(y, weight), attributes: [conv];
        /// The adjoint of `Conv` in its weight, whose spatial sizes are `kernel`.
        ConvWeightGrad "conv_weight_grad" { conv: Convolution, kernel: Shape }: General, Never, Pure,
            [x, y] if x.rank().min(y.rank()) >= 2 => conv.weight_grad(x, y, kernel)?,
            cost: |weight| convolution::cost(y, weight), attributes: [conv];
        /// Gives the maxima of `x: (batch, channels, space...)` and their int64 row-major positions in `space`.
        /// The first maximum or the last NaN of a window wins. A window of padding alone gives the lowest value at 0.
        MaxPool "max_pool" (pooling: Pooling): General, Never, Pure,
            [x] => pooling.maxima(x)?;

        Composite "composite" (composite: Composite): composite.class(), composite.fails(), composite.effect(),
            ref operands => composite.result_types(operands)?, cost: |y| composite.multiply_adds(operands, y),
            name: composite.name(), plugin_name: composite.plugin_name(operands);
        /// Only a provider's passes make it, so it is never traced or stored, and no plugin is given one.
        Fused "fused" (fused: Arc<Fused>): General, Never, Pure,
            ref operands => fused.infer(operands)?, cost: |y| fused.multiply_adds(operands);
    }
}

operations! {
    /// An operation that deserves a kernel of its own. Its decomposition is its meaning, and runs wherever there is no
    /// such kernel.
    ///
    /// A `...Grad` takes the gradient of the first result, and gives those of the float operands. The statistics that
    /// it gets only spare a kernel some work: its decomposition recomputes them, so that it has a derivative too.
    #[derive(Debug, Clone, PartialEq)]
    Composite "composite" -> Vec<Expr<'a>> {
        Activation "activation" (activation: Activation): Elementwise, Never, Pure,
            [x] => alike(&[x])?,
            decomposition: vec![activation::forward(*activation, x)],
            name: activation.operation(), plugin_name: activation.name(), attributes: [];
        /// `saved` is the activation's result or its input: see [`Activation::derives_from_output`].
        ActivationGrad "activation_grad" (activation: Activation): Elementwise, Never, Pure,
            [grad, saved] => alike(&[grad, saved])?,
            decomposition: vec![activation::backward(*activation, grad, saved)],
            plugin_name: activation.gradient(), attributes: [];
        TanhGrad "tanh_grad": Elementwise, Never, Pure,
            [grad, y] => alike(&[grad, y])?,
            decomposition: vec![grad * (1.0 - y * y)];
        /// The shapes are `x: (..., in)`, `weight: (out, in)` and `bias: (out,)`.
        Linear "linear": General, Never, Pure,
            [x, weight, ref bias @ ..] if bias.len() <= 1 => product::linear(x, weight, bias)?,
            cost: |y| product::cost(x, y),
            decomposition: vec![product::decompose_linear(x, weight, bias)];
        /// `Conv` plus a bias for each channel. In half precision, the bias is added before the sums are rounded.
        BiasedConv "biased_conv" (conv: Convolution): General, Never, Pure,
            [x, weight, bias] => convolution::biased(conv.forward(x, weight)?, bias)?,
            cost: |y| convolution::cost(y, weight),
            decomposition: vec![convolution::add_bias(x.beside(Op::Conv(conv.clone()), &[x, weight]), bias)];
        /// The same for `ConvTranspose`.
        BiasedConvTranspose "biased_conv_transpose" { conv: Convolution, space: Shape }: General, Never, Pure,
            [y, weight, bias] if y.rank().min(weight.rank()) >= 2 =>
                convolution::biased(conv.transposed(y, weight, space)?, bias)?,
            cost: |x| convolution::cost(y, weight),
            decomposition: {
                let sums = y.beside(Op::ConvTranspose { conv: conv.clone(), space: space.clone() }, &[y, weight]);
                vec![convolution::add_bias(sums, bias)]
            },
            attributes: [conv];
        /// `Conv` of `x - zero` with an int8 weight, plus an int32 bias for each channel. `x` and the scalar `zero` are
        /// both uint8 or both int8. The sums are int32, and wrap.
        IntegerConv "integer_conv" (conv: Convolution): General, Never, Pure,
            [x, weight, zero, bias] => conv.of_integers(x, weight, zero, bias)?,
            cost: |y| convolution::cost(y, weight),
            decomposition: vec![conv.exact_sums(x, weight, zero, bias)];
        /// `round(x / scale) + zero`, saturated to uint8 or int8. The operands are float32, and broadcast. Only the
        /// CPU's passes make it.
        QuantizeBytes "quantize_bytes" { dtype: DType }: Elementwise, Never, Pure,
            [x, scale, zero] => quantization::byte_conversion([DType::F32, *dtype], x, scale, zero)?,
            decomposition: vec![((x / scale).unary(UnaryOp::Round) + zero).cast(*dtype)];
        /// `round(sums * factor) + zero` for int32 sums, and otherwise the same.
        Requantize "requantize" { dtype: DType }: Elementwise, Never, Pure,
            [sums, factor, zero] => quantization::byte_conversion([DType::I32, *dtype], sums, factor, zero)?,
            decomposition: vec![((sums.cast(DType::F32) * factor).unary(UnaryOp::Round) + zero).cast(*dtype)];
        /// The way back: `(bytes - zero) * scale`. It takes int32 sums too.
        DequantizeBytes "dequantize_bytes" { dtype: DType }: Elementwise, Never, Pure,
            [bytes, scale, zero] => quantization::byte_conversion([*dtype, DType::F32], bytes, scale, zero)?,
            decomposition: vec![(bytes.cast(DType::F32) - zero) * scale];
        /// `table[byte]` for each byte, which counts as unsigned. The table has 256 bytes. Only the CPU's passes make it.
        LookUp "look_up": General, Never, Pure,
            [bytes, table] => quantization::looked_up(bytes, table)?,
            decomposition: vec![quantization::look_up(bytes, table)];
        /// The numbers of a matrix whose operands the scheme describes.
        Dequantize "dequantize" { scheme: Scheme }: General, Never, Pure,
            ref parts => scheme.matrix_type(parts)?,
            decomposition: vec![scheme.dequantized(parts).cast(parts[1].ty().dtype)];
        /// `Linear` with a quantized matrix, or with its transpose. If it `rounds`, each block of `x` is first rounded to
        /// 8 bits, relative to its own largest magnitude.
        QuantizedLinear "quantized_linear" { scheme: Scheme, transposed: bool, rounds: bool }: General, Never, Pure,
            [x, ref operands @ ..] => scheme.product_type(x, operands, [*transposed, *rounds])?,
            cost: |y| product::cost(x, y),
            decomposition: vec![scheme.product(x, operands, [*transposed, *rounds])];

        /// It works along the last axis.
        Softmax "softmax" { log: bool }: General, Never, Pure,
            [x] if x.rank() > 0 => alike(&[x])?,
            decomposition: vec![softmax::forward(x, *log)],
            name: if *log { "log_softmax" } else { "softmax" }, attributes: [];
        SoftmaxGrad "softmax_grad" { log: bool }: General, Never, Pure,
            [grad, y] if grad.rank() > 0 => alike(&[grad, y])?,
            decomposition: vec![softmax::backward(grad, y, *log)],
            plugin_name: if *log { "log_softmax_grad" } else { "softmax_grad" }, attributes: [];
        /// Gives each row's loss and widened log-sum-exp, for `logits: (rows, classes)` and int64 `targets: (rows,)`.
        /// An ignored row has loss 0. Any other target outside `0..classes` fails.
        CrossEntropy "cross_entropy" { ignore_index: i64 }: General, OnValues, Pure,
            [logits, targets] => softmax::loss_types(logits, targets)?,
            decomposition: softmax::loss(logits, targets, *ignore_index);
        CrossEntropyGrad "cross_entropy_grad" { ignore_index: i64 }: General, Never, Pure,
            [grad, logits, targets, log_sum_exp] => softmax::loss_grad_type(grad, logits, targets, log_sum_exp)?,
            decomposition: vec![softmax::loss_grad(grad, logits, targets, *ignore_index)];

        /// Gives `y` and two widened statistics. With a half-precision `x`, the weight and the bias may be float32.
        Norm "norm" { norm: Norm, eps: f64 }: General, Never, Pure,
            [x, weight, ref bias @ ..] if bias.len() <= 1 => norm::types(*norm, x, weight, bias)?,
            decomposition: norm::Normalized::new(*norm, *eps, x).forward(weight, bias),
            name: norm.operation(), attributes: [eps];
        /// Gives the gradients of `x`, the weight and the bias. `first` and `second` are the statistics.
        NormGrad "norm_grad" { norm: Norm, eps: f64 }: General, Never, Pure,
            [grad, x, weight, first, second] => norm::grad_types(*norm, grad, x, weight, [first, second])?,
            decomposition: norm::Normalized::new(*norm, *eps, x).backward(grad, weight),
            plugin_name: norm.gradient(), attributes: [eps];

        /// Gives the result and the widened log-sum-exp `(batch, heads, queries)`. The first three operands are
        /// `(batch, heads, length, width)`, and the rest are [`AttentionOptions`]. Each head of the key and the value
        /// may serve a run of the query's heads. If causal, query `i` sees the keys `0..=i`. A query that sees nothing
        /// gives zeros and a log-sum-exp of minus infinity.
        Attention "attention" { scale: f64, causal: bool }: General, Never, Pure,
            [query, key, value, ref options @ ..] => attention::types([query, key, value], options)?,
            cost: |y| attention::cost(query, key, 2),
            decomposition: attention::Scores::new([query, key, value], options, *scale, *causal).forward(),
            plugin_name: attention::plugin_names(query, key, options)[0];
        /// The same, but each scaled score becomes `softcap * tanh(score / softcap)` before the masks meet it.
        CappedAttention "capped_attention" { scale: f64, causal: bool, softcap: f64 }: General, Never, Pure,
            [query, key, value, ref options @ ..] => attention::types([query, key, value], options)?,
            cost: |y| attention::cost(query, key, 2),
            decomposition: attention::Scores::capped([query, key, value], options, [*scale, *softcap], *causal).forward();
        /// Gives the gradients of the query, the key and the value.
        AttentionGrad "attention_grad" { scale: f64, causal: bool }: General, Never, Pure,
            [grad, query, key, value, y, log_sum_exp, ref options @ ..] =>
                attention::grad_types(grad, [query, key, value], [y, log_sum_exp], options)?,
            cost: |y| attention::cost(grad, key, 5),
            decomposition: attention::Scores::new([query, key, value], options, *scale, *causal).backward(grad),
            plugin_name: attention::plugin_names(query, key, options)[1];
        /// Turns the first `2 * pairs` features of `x: (batch, heads, length, width)` by the angles whose cosines and
        /// sines broadcast to `(batch, length, pairs)`. Interleaved pairs are neighbours, and others lie `pairs` apart.
        Rotary "rotary" { interleaved: bool }: General, Never, Pure,
            [x, cos, sin] => rotary::result_type(x, cos, sin)?,
            decomposition: vec![rotary::rotated(x, [cos, sin], *interleaved)];

        /// Gives the state `(weight, mean, square, [max_square])` and the step, updated. The step is one float32 that
        /// counts the updates made so far. The settings are float64 `(lr, beta1, beta2, eps, weight_decay)`.
        Adam "adam" { decoupled_decay: bool }: General, Never, Pure,
            [ref state @ .., step, grad, settings] if (3..=4).contains(&state.len()) =>
                optimizer::adam_types(state, step, grad, settings)?,
            decomposition: optimizer::adam(state, [step, grad, settings], *decoupled_decay);
        /// Gives the state `(weight, [velocity])`, updated. The settings are float64
        /// `(lr, momentum, dampening, weight_decay)`.
        Sgd "sgd" { nesterov: bool }: General, Never, Pure,
            [ref state @ .., grad, settings] if (1..=2).contains(&state.len()) =>
                optimizer::state_types(state, grad, settings, 4)?,
            decomposition: optimizer::sgd(state, grad, settings, *nesterov);

        /// Gives `addend: (R, h, N)` with `blocks[k] @ dense[columns[k]]` added at `rows[k]` for each `k`, where
        /// `blocks` is `(n, h, w)` and `dense` is `(C, w, N)`. An index out of range fails.
        SparseProduct "sparse_product" { compressed: Compressed }: General, OnValues, Pure,
            [addend, blocks, dense, rows, columns] =>
                sparse::product_type(addend, blocks, dense, [rows, columns], *compressed)?,
            cost: |y| sparse::cost(blocks, y),
            decomposition: vec![sparse::product(addend, blocks, dense, [rows, columns], *compressed)],
            attributes: [compressed_rows = compressed.has_rows(), compressed_columns = compressed.has_columns()];
        /// Gives `left[rows[k]] @ right[columns[k]].T` for each `k`, where `left` is `(R, h, N)` and `right` is
        /// `(C, w, N)`.
        SampledProduct "sampled_product" { compressed: Compressed }: General, OnValues, Pure,
            [left, right, rows, columns] => sparse::blocks_between(left, right, [rows, columns], *compressed)?,
            cost: |blocks| sparse::cost(blocks, left),
            decomposition: vec![sparse::sampled(left, right, [rows, columns], *compressed)],
            attributes: [compressed_rows = compressed.has_rows(), compressed_columns = compressed.has_columns()];
    }
}

choices! {
    /// A function of one element. It has the name and the meaning that the Array API gives it.
    UnaryOp "unary operation" (kinds: &'static [Kind], fails: Fails) {
        Neg "negative" (NUMBERS, Never),
        Abs "abs" (ANY, Never),
        Sign "sign" (NUMBERS, Never),
        Not "bitwise_invert" (BITS, Never),
        Floor "floor" (ANY, Never),
        Ceil "ceil" (ANY, Never),
        Round "round" (ANY, Never),
        Trunc "trunc" (ANY, Never),
        Sqrt "sqrt" (FLOATS, Never),
        Exp "exp" (FLOATS, Never),
        Expm1 "expm1" (FLOATS, Never),
        Log "log" (FLOATS, Never),
        Log1p "log1p" (FLOATS, Never),
        Log2 "log2" (FLOATS, Never),
        Log10 "log10" (FLOATS, Never),
        Sin "sin" (FLOATS, Never),
        Cos "cos" (FLOATS, Never),
        Tan "tan" (FLOATS, Never),
        Asin "asin" (FLOATS, Never),
        Acos "acos" (FLOATS, Never),
        Atan "atan" (FLOATS, Never),
        Sinh "sinh" (FLOATS, Never),
        Cosh "cosh" (FLOATS, Never),
        Tanh "tanh" (FLOATS, Never),
        Asinh "asinh" (FLOATS, Never),
        Acosh "acosh" (FLOATS, Never),
        Atanh "atanh" (FLOATS, Never),
        Erf "erf" (FLOATS, Never),
    }

    /// A function of two elements, as the Array API has it. Integer arithmetic wraps. Integer division by zero and a
    /// negative integer exponent fail.
    BinaryOp "binary operation" (kinds: &'static [Kind], fails: Fails) {
        Add "add" (ANY, Never),
        Sub "subtract" (NUMBERS, Never),
        Mul "multiply" (ANY, Never),
        Div "divide" (FLOATS, Never),
        FloorDiv "floor_divide" (NUMBERS, OnIntegers),
        Rem "remainder" (NUMBERS, OnIntegers),
        Pow "pow" (NUMBERS, OnIntegers),
        Max "maximum" (ANY, Never),
        Min "minimum" (ANY, Never),
        Atan2 "atan2" (FLOATS, Never),
        Hypot "hypot" (FLOATS, Never),
        CopySign "copysign" (FLOATS, Never),
        NextAfter "nextafter" (FLOATS, Never),
        And "bitwise_and" (BITS, Never),
        Or "bitwise_or" (BITS, Never),
        Xor "bitwise_xor" (BITS, Never),
        Shl "bitwise_left_shift" (INTEGERS, Never),
        Shr "bitwise_right_shift" (INTEGERS, Never),
    }

    CompareOp "comparison" () {
        Eq "equal" (), Ne "not_equal" (), Lt "less" (), Le "less_equal" (), Gt "greater" (), Ge "greater_equal" (),
    }

    /// A reduction that has an identity can reduce an empty axis.
    Reduction "reduction" (has_identity: bool) {
        Sum "sum" (true), Prod "prod" (true), Max "max" (false), Min "min" (false),
    }

    Extreme "extreme" (operation: &'static str) {
        Max "max" ("argmax"), Min "min" ("argmin"),
    }

    /// An arrangement of a tensor's elements in memory.
    Layout "layout" () {
        /// Without gaps and in the order `(batch, space..., channels)`, which is how convolutions read and write.
        ChannelsLast "channels_last" (),
        /// With all axes but the last evenly spaced as one, which is how a linear layer and its gradient read.
        Rows "rows" (),
    }

    /// What an update does to the element that it lands on.
    Combine "kind of update" (class: Class) {
        Replace "replace" (Movement), Add "add" (General),
    }

    /// If the derivative is written in terms of the output, the input need not be kept for the backward pass.
    Activation "activation" (operation: &'static str, gradient: &'static str, derives_from_output: bool) {
        Relu "relu" ("relu", "relu_grad", true),
        Sigmoid "sigmoid" ("sigmoid", "sigmoid_grad", true),
        Silu "silu" ("silu", "silu_grad", false),
        Gelu "gelu" ("gelu", "gelu_grad", false),
        GeluTanh "gelu_tanh" ("gelu", "gelu_tanh_grad", false),
    }

    Norm "norm" (operation: &'static str, gradient: &'static str) {
        /// Over the last axis. The statistics are the mean and `1 / sqrt(variance + eps)`, with that axis of size 1.
        Layer "layer" ("layer_norm", "layer_norm_grad"),
        /// As `Layer`, taking the mean as zero.
        Rms "rms" ("rms_norm", "rms_norm_grad"),
        /// Over all axes but 1. The statistics are the mean and the biased variance, of shape `(channels,)`.
        Batch "batch" ("batch_norm", "batch_norm_grad"),
    }

    /// How the codes of a [`Scheme`] become numbers, and which third operand that takes.
    Decoding "decoding" () {
        /// `(code - 2^(bits - 1)) * scale`, with no third operand.
        Centered "centered" (),
        /// `(code - zero point) * scale`. Each row's zero points are packed as codes are, into whole bytes.
        ZeroPoints "zero_points" (),
        /// `code * scale + offset`, with widened offsets in the shape of the scales.
        Offsets "offsets" (),
        /// `table[code] * scale`, with a widened table of `2^bits` numbers.
        Table "table" (),
    }

    /// Which of a sparse matrix's int64 `rows` and `columns` is compressed as in CSR. That operand holds no index for
    /// each block, but the number of blocks before each row or column, and then the number of all blocks.
    Compressed "compression" (has_rows: bool, has_columns: bool, transposed: Compressed) {
        Neither "neither" (false, false, Self::Neither),
        Rows "rows" (true, false, Self::Columns),
        Columns "columns" (false, true, Self::Rows),
    }
}

stored_enum! {
    #[derive(Debug, Clone, Copy, PartialEq)]
    Distribution "distribution" {
        /// Floats in `[0, 1)`.
        Uniform "uniform",
        /// Floats with mean 0 and variance 1.
        Normal "normal",
        /// Floats that are `value` with the given probability, and otherwise 0.
        Bernoulli "bernoulli" { probability: f64, value: f64 },
        /// int64 in `low..high`.
        Integer "integer" { low: i64, high: i64 },
    }
}

impl Choice for Distribution {}
