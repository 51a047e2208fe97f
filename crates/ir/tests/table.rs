//! What follows from the table of operations: the nodes that plugins see, and operations made from their names.

#[path = "bytes/everything.rs"]
mod everything;

use std::collections::{BTreeMap, BTreeSet};

use pelton_ir::DType::{Bool, F32, I8, I64};
use pelton_ir::*;

use self::everything::{Draft, everything, symbol};

type Nodes = BTreeMap<String, BTreeSet<String>>;

/// The operations and kinds of them that `everything` lacks.
fn the_rest() -> Graph {
    let mut g = Draft::default();
    let (x, row, indices, bytes) = (g.input(F32, [3, 3]), g.input(F32, [3]), g.input(I64, [3]), g.input(I8, [3, 3]));
    g.op(Op::IntegerMatMul, &[bytes, bytes]);
    g.op(Op::Reduce { reduction: Reduction::Min, axes: Axes::one(0), keep_dims: false }, &[x]);
    for &activation in Activation::ALL {
        g.op(Composite::Activation(activation), &[x]);
        g.op(Composite::ActivationGrad(activation), &[x, x]);
    }
    g.op(Composite::Softmax { log: false }, &[x]);
    g.op(Composite::SoftmaxGrad { log: true }, &[x, x]);
    g.op(Composite::Norm { norm: Norm::Batch, eps: 0.1 }, &[x, row]);
    let column = g.input(F32, [3, 1]);
    for norm in [Norm::Layer, Norm::Rms] {
        g.op(Composite::NormGrad { norm, eps: 0.1 }, &[x, x, row, column, column]);
    }
    let (heads, totals) = (g.input(F32, [1, 2, 3, 4]), g.input(F32, [1, 2, 3]));
    let (visible, fill, scale, causal) = (g.input(Bool, [3, 3]), g.input(F32, []), 0.5, false);
    g.op(Composite::Attention { scale, causal }, &[heads, heads, heads, visible, fill]);
    g.op(Composite::AttentionGrad { scale, causal }, &[heads, heads, heads, heads, heads, totals, x, x]);
    let (place, angles) = (g.input(I64, []), g.input(F32, [1, 3, 2]));
    g.op(Composite::Attention { scale, causal }, &[heads, heads, heads, place, place]);
    g.op(Composite::AttentionGrad { scale, causal }, &[heads, heads, heads, heads, heads, totals, place, place]);
    g.op(Composite::CappedAttention { scale, causal, softcap: 2.0 }, &[heads, heads, heads]);
    g.op(Composite::Rotary { interleaved: true }, &[heads, angles, angles]);
    let (cube, compressed) = (g.input(F32, [3, 3, 3]), Compressed::Neither);
    g.op(Composite::SparseProduct { compressed }, &[cube, cube, cube, indices, indices]);
    g.op(Composite::SampledProduct { compressed }, &[cube, cube, indices, indices]);
    let (codes, scheme) =
        (g.input(DType::U8, [3, 1, 8]), Scheme { bits: 4, block: 16, inputs: 3, decoding: Decoding::Centered });
    g.op(Composite::Dequantize { scheme }, &[codes, column]);
    g.op(Composite::QuantizedLinear { scheme, transposed: false, rounds: true }, &[x, codes, column, row]);
    let sliding = Sliding { stride: 1, dilation: 1, pad_before: 1, pad_after: 1 };
    let conv = Convolution { axes: [sliding][..].into(), groups: 1 };
    g.op(Composite::BiasedConv(conv.clone()), &[cube, cube, row]);
    g.op(Composite::BiasedConvTranspose { conv: conv.clone(), space: [3usize].into() }, &[cube, cube, row]);
    let (bytes, zero, sums) = (g.input(DType::I8, [3, 3, 3]), g.input(DType::I8, []), g.input(DType::I32, [3]));
    g.op(Composite::IntegerConv(conv), &[bytes, bytes, zero, sums]);
    g.0.finish(&[])
}

/// The attributes that the guide for plugin authors lists for each operation.
fn guide() -> Nodes {
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(str::to_owned).collect::<BTreeSet<_>>();
    let reference = include_str!("../../../docs/plugins.md").split_once("\n## Nodes\n").unwrap().1;
    let (mut nodes, mut above) = (Nodes::new(), BTreeSet::new());
    for row in reference.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        if cells[3] != "the same" {
            above = quoted(cells[3]);
        }
        nodes.extend(quoted(cells[1]).into_iter().map(|name| (name, above.clone())));
    }
    nodes
}

#[test]
fn the_guide_has_every_name_and_attribute_that_plugins_see() {
    let mut seen = Nodes::from([("host_callback".into(), ["function".into()].into())]);
    let elementwise = UnaryOp::STORED_NAMES.iter().chain(BinaryOp::STORED_NAMES).chain(CompareOp::STORED_NAMES);
    seen.extend(elementwise.map(|&name| (name.into(), BTreeSet::new())));
    let mut without_example: BTreeSet<_> = Op::STORED_NAMES.iter().chain(Composite::STORED_NAMES).copied().collect();
    for graph in [everything(), the_rest()] {
        for node in graph.nodes() {
            let NodeKind::Op(op) = &node.kind else { continue };
            let operands: Vec<_> = node.inputs.iter().map(|&input| graph.type_of(input).tensor().unwrap()).collect();
            let attributes = op.attributes().into_iter().map(|(name, _)| name.to_owned());
            seen.entry(op.plugin_name(&operands).into()).or_default().extend(attributes);
            without_example.remove(op.stored_name());
            if let Op::Composite(composite) = op {
                without_example.remove(composite.stored_name());
            }
        }
    }
    let of_the_cpu_alone = ["dequantize_bytes", "fused", "look_up", "quantize_bytes", "relayout", "requantize"];
    assert_eq!(without_example, of_the_cpu_alone.into(), "add an example of each new operation to `the_rest`");
    assert_eq!(seen, guide());
}

fn made(name: &str, attributes: &[(&str, Attribute)]) -> Result<Op> {
    Op::from_attributes(name, attributes.iter().map(|(key, value)| (key.to_string(), value.clone())).collect())
}

fn integers(values: &[i64]) -> Attribute {
    Attribute::Integers(values.to_vec())
}

#[test]
fn an_operation_is_made_from_its_name_and_attributes() {
    assert_eq!(made("matmul", &[]).unwrap(), Op::MatMul);
    let norm = made("norm_grad", &[("eps", integers(&[2])), ("norm", Attribute::text("rms"))]);
    assert_eq!(norm.unwrap(), Composite::NormGrad { norm: Norm::Rms, eps: 2.0 }.into());
    let sum = [("reduction", Attribute::text("sum")), ("axes", integers(&[0, 2])), ("keep_dims", integers(&[1]))];
    let axes = [0, 2].into_iter().collect();
    assert_eq!(made("reduce", &sum).unwrap(), Op::Reduce { reduction: Reduction::Sum, axes, keep_dims: true });
}

#[test]
fn a_wrong_name_or_attribute_is_refused() {
    let sum = || ("reduction", Attribute::text("sum"));
    for (name, attributes, cause) in [
        ("cozy", vec![], "there is no operation \"cozy\""),
        ("concat", vec![], "concat: needs the attribute axis"),
        ("copy", vec![("axis", integers(&[0]))], "copy: has no attribute axis"),
        ("concat", vec![("axis", integers(&[-1]))], "the attribute axis cannot be"),
        ("concat", vec![("axis", Attribute::Real(1.0))], "the attribute axis cannot be"),
        ("softmax", vec![("log", integers(&[2]))], "the attribute log cannot be"),
        ("unary", vec![("op", Attribute::text("add"))], "the attribute op cannot be"),
        ("reduce", vec![sum(), ("axes", integers(&[64]))], "the attribute axes cannot be"),
    ] {
        let message = made(name, &attributes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn binding_reaches_every_size_among_the_attributes() {
    let conv = Convolution { axes: Default::default(), groups: 1 };
    let with_size = |n: Size| {
        let (shape, window) = (Shape::from([&n]), Window::from(vec![Span::new(&n, &n)]));
        let ty = TensorType::new(F32, shape.clone());
        [
            Op::Full { value: n.clone().into(), ty: ty.clone() },
            Op::Iota { len: n.clone() },
            Op::Random { distribution: Distribution::Normal, ty },
            Op::Reshape(shape.clone()),
            Op::Broadcast(shape.clone()),
            Op::Slice(window.clone()),
            Op::SliceUpdate { window, combine: Combine::Add },
            Op::Nonzero { count: n.clone() },
            Op::CheckIndex { len: n, from_end_if_negative: true },
            Op::ConvTranspose { conv: conv.clone(), space: shape.clone() },
            Op::ConvWeightGrad { conv: conv.clone(), kernel: shape },
        ]
    };
    let bindings: Bindings = [(Symbol::new("n"), 5)].into_iter().collect();
    for (symbolic, bound) in with_size(symbol("n")).into_iter().zip(with_size(5i64.into())) {
        assert_eq!((symbolic.symbolic_size(), bound.symbolic_size()), (Some(symbol("n")), None));
        assert_eq!(symbolic.bind(&bindings), bound);
    }
}
