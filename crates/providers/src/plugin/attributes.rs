//! Each node's name and attributes in the ABI. Plugins rely on them: a node that changes needs a new name.

use std::ffi::CString;

use pelton_abi::PELTON_UNKNOWN;
use pelton_ir::{
    Activation, Combine, Composite, Compressed, Convolution, DType, Distribution, Graph, Literal, Node, NodeKind, Norm,
    Op, Reduction, Result, Scalar, Size, Sliding, Window, bail,
};

pub(super) enum Setting {
    Integers(Vec<i64>),
    Real(f64),
    Text(CString),
    Data(Literal),
}

type Settings = Vec<(&'static str, Setting)>;

pub(super) fn number(size: &Size) -> i64 {
    size.constant().unwrap_or(PELTON_UNKNOWN)
}

fn one(name: &'static str, value: impl TryInto<i64>) -> (&'static str, Setting) {
    (name, Setting::Integers(vec![value.try_into().unwrap_or(i64::MAX)]))
}

fn each(name: &'static str, values: impl IntoIterator<Item = usize>) -> (&'static str, Setting) {
    (name, Setting::Integers(values.into_iter().map(|value| value as i64).collect()))
}

fn text(name: &'static str, text: &str) -> (&'static str, Setting) {
    (name, Setting::Text(CString::new(text.replace('\0', " ")).unwrap_or_default()))
}

pub(super) fn describe(graph: &Graph, node: &Node) -> Result<(&'static str, Settings)> {
    let kind = &node.kind;
    let op = match kind {
        NodeKind::Op(op) => op,
        NodeKind::Callback { function, .. } => return Ok((kind.name(), vec![one("function", *function)])),
        _ => bail!(Unsupported, "a plugin cannot be given {}", kind.name()),
    };
    let settings = match op {
        Op::Full { value, ty } => vec![match *value {
            Scalar::Size(_) if ty.dtype.is_float() => ("value", Setting::Real(f64::NAN)),
            Scalar::Size(_) => one("value", PELTON_UNKNOWN),
            Scalar::Bool(value) if ty.dtype.is_float() => ("value", Setting::Real(value.into())),
            Scalar::Int(value) if ty.dtype.is_float() => ("value", Setting::Real(value as f64)),
            Scalar::Float(value) if ty.dtype.is_float() => ("value", Setting::Real(value)),
            Scalar::Bool(value) => one("value", value),
            Scalar::Int(value) if ty.dtype.is_integer() => one("value", value as i64),
            Scalar::Float(value) if ty.dtype.is_integer() => one("value", value as i128 as i64),
            Scalar::Int(value) => one("value", value != 0),
            Scalar::Float(value) => one("value", value != 0.0),
        }],
        Op::Constant(literal) => vec![("value", Setting::Data(literal.clone()))],
        Op::Random { distribution, .. } => match *distribution {
            Distribution::Uniform => vec![text("distribution", "uniform")],
            Distribution::Normal => vec![text("distribution", "normal")],
            Distribution::Bernoulli { probability, value } => vec![
                text("distribution", "bernoulli"),
                ("probability", Setting::Real(probability)),
                ("value", Setting::Real(value)),
            ],
            Distribution::Integer { low, high } => {
                vec![text("distribution", "integer"), one("low", low), one("high", high)]
            }
        },
        Op::Require(message) => vec![text("message", message)],
        Op::Permute(order) => vec![each("order", order.iter().copied())],
        Op::Slice(window) => spans(window),
        Op::SliceUpdate { window, combine } => spans(window).into_iter().chain([adds(*combine)]).collect(),
        Op::Concat { axis } | Op::ArgReduce { axis, .. } | Op::Gather { axis } => vec![one("axis", *axis)],
        Op::Reduce { axes, keep_dims, .. } => vec![each("axes", axes.iter()), one("keep_dims", *keep_dims)],
        Op::Scan { reduction, axis } => {
            let reduction = match reduction {
                Reduction::Sum => "sum",
                Reduction::Prod => "prod",
                Reduction::Max => "max",
                Reduction::Min => "min",
            };
            vec![text("reduction", reduction), one("axis", *axis)]
        }
        Op::ArgSort { axis, descending } => vec![one("axis", *axis), one("descending", *descending)],
        Op::SearchSorted { after_equals } => vec![one("after_equals", *after_equals)],
        Op::CheckIndex { len, from_end_if_negative } => {
            vec![one("len", number(len)), one("from_end_if_negative", *from_end_if_negative)]
        }
        Op::Scatter { axis, combine } => vec![one("axis", *axis), adds(*combine)],
        Op::Conv(conv) | Op::ConvTranspose { conv, .. } | Op::ConvWeightGrad { conv, .. } => {
            let Convolution { axes, groups } = conv;
            sliding(axes, one("groups", *groups))
        }
        Op::MaxPool(pooling) => sliding(&pooling.axes, each("kernel", pooling.kernel.iter().copied())),
        Op::Composite(composite) => {
            let dtypes = node.inputs.iter().map(|&input| Ok(graph.type_of(input).tensor()?.dtype));
            return Ok(of_composite(*composite, &dtypes.collect::<Result<Vec<_>>>()?));
        }
        Op::Iota { .. } | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Copy => vec![],
        Op::After | Op::Reshape(_) | Op::Broadcast(_) | Op::Nonzero { .. } | Op::MatMul | Op::IntegerMatMul => vec![],
        Op::Fused(_) => bail!(Unsupported, "a plugin cannot be given a fused operation"),
    };
    Ok((op.name(), settings))
}

/// Variants get names of their own, so that a plugin which overlooks an attribute cannot mistake one for another.
fn of_composite(composite: Composite, operands: &[DType]) -> (&'static str, Settings) {
    let is_beyond_one_mask = |from: usize| operands.len() > from && operands[from..] != operands[..1];
    let real = |name, value| (name, Setting::Real(value));
    let name = match composite {
        Composite::Activation(Activation::GeluTanh) => "gelu_tanh",
        Composite::ActivationGrad(Activation::Relu) => "relu_grad",
        Composite::ActivationGrad(Activation::Sigmoid) => "sigmoid_grad",
        Composite::ActivationGrad(Activation::Silu) => "silu_grad",
        Composite::ActivationGrad(Activation::Gelu) => "gelu_grad",
        Composite::ActivationGrad(Activation::GeluTanh) => "gelu_tanh_grad",
        Composite::SoftmaxGrad { log: true } => "log_softmax_grad",
        Composite::NormGrad { norm: Norm::Layer, .. } => "layer_norm_grad",
        Composite::NormGrad { norm: Norm::Rms, .. } => "rms_norm_grad",
        Composite::NormGrad { norm: Norm::Batch, .. } => "batch_norm_grad",
        Composite::Attention { .. } if is_beyond_one_mask(3) => "general_attention",
        Composite::AttentionGrad { .. } if is_beyond_one_mask(6) => "general_attention_grad",
        _ => composite.name(),
    };
    let settings = match composite {
        Composite::Activation(_) | Composite::ActivationGrad(_) | Composite::TanhGrad | Composite::Linear => vec![],
        Composite::Softmax { .. } | Composite::SoftmaxGrad { .. } => vec![],
        Composite::Norm { eps, .. } | Composite::NormGrad { eps, .. } => vec![real("eps", eps)],
        Composite::CrossEntropy { ignore_index } | Composite::CrossEntropyGrad { ignore_index } => {
            vec![one("ignore_index", ignore_index)]
        }
        Composite::Attention { scale, causal } | Composite::AttentionGrad { scale, causal } => {
            vec![real("scale", scale), one("causal", causal)]
        }
        Composite::Adam { decoupled_decay } => vec![one("decoupled_decay", decoupled_decay)],
        Composite::Sgd { nesterov } => vec![one("nesterov", nesterov)],
        Composite::SparseProduct { compressed } | Composite::SampledProduct { compressed } => {
            let is = |axis| compressed == axis;
            vec![one("compressed_rows", is(Compressed::Rows)), one("compressed_columns", is(Compressed::Columns))]
        }
    };
    (name, settings)
}

fn adds(combine: Combine) -> (&'static str, Setting) {
    one("adds", combine == Combine::Add)
}

fn spans(window: &Window) -> Settings {
    vec![
        ("starts", Setting::Integers(window.iter().map(|span| number(&span.start)).collect())),
        ("steps", Setting::Integers(window.iter().map(|span| span.step).collect())),
        ("lens", Setting::Integers(window.iter().map(|span| number(&span.len)).collect())),
    ]
}

fn sliding(axes: &[Sliding], other: (&'static str, Setting)) -> Settings {
    vec![
        each("strides", axes.iter().map(|axis| axis.stride)),
        each("dilations", axes.iter().map(|axis| axis.dilation)),
        each("pads_before", axes.iter().map(|axis| axis.pad_before)),
        each("pads_after", axes.iter().map(|axis| axis.pad_after)),
        other,
    ]
}
