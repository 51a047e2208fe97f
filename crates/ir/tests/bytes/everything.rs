//! The graph that `version-1.bin` holds: every operation, kind of node and attribute that version 1 began with.
//! It must stay as it is. What is added later gets a graph and a file of its own.

use std::sync::Arc;

use pelton_ir::DType::{Bool, F32, F64, I64, U64};
use pelton_ir::*;

pub fn symbol(name: &str) -> Size {
    Symbol::new(name).into()
}

#[derive(Default)]
pub struct Draft(pub GraphBuilder);

impl Draft {
    pub fn input<const N: usize>(&mut self, dtype: DType, shape: [usize; N]) -> ValueId {
        self.0.input(TensorType::new(dtype, shape))
    }

    pub fn node(&mut self, kind: NodeKind, inputs: &[ValueId]) -> Outputs<ValueId> {
        self.0.push(kind, inputs).unwrap()
    }

    pub fn op(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> ValueId {
        self.node(NodeKind::Op(op.into()), inputs)[0]
    }
}

pub fn everything() -> Graph {
    let mut draft = Draft::default();
    let parts = [elementwise, creation, movement, reductions, convolutions, composites, control];
    let outputs = parts.map(|part| part(&mut draft));
    draft.0.finish(&outputs)
}

fn elementwise(g: &mut Draft) -> ValueId {
    use {BinaryOp::*, CompareOp::*, DType::*, UnaryOp::*};
    let (x, whole, flags) = (g.input(F32, [3]), g.input(I64, [3]), g.input(Bool, [3]));
    let exact = [Neg, Abs, Sign, Floor, Ceil, Round, Trunc];
    let powers = [Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10, Erf];
    let angles = [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh];
    for op in [&exact[..], &powers, &angles].concat() {
        g.op(Op::Unary(op), &[x]);
    }
    for op in [Add, Sub, Mul, Div, FloorDiv, Rem, Pow, Max, Min, Atan2, Hypot, CopySign, NextAfter] {
        g.op(Op::Binary(op), &[x, x]);
    }
    for op in [And, Or, Xor, Shl, Shr].map(Op::Binary).into_iter().chain([Eq, Ne, Lt, Le, Gt, Ge].map(Op::Compare)) {
        g.op(op, &[whole, whole]);
    }
    for dtype in [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64] {
        g.op(Op::Cast(dtype), &[x]);
    }
    g.op(Op::Unary(Not), &[flags]);
    g.op(Op::Copy, &[x]);
    g.op(Op::After, &[x, whole]);
    g.op(Op::Require("0 ≤ x".into()), &[x, flags]);
    g.op(Op::Select, &[flags, x, x])
}

fn creation(g: &mut Draft) -> ValueId {
    let (a, b) = (symbol("a"), symbol("b"));
    let size = a.floor_div(&b) * -3 + a.minimum(&b) * a.maximum(&b) + a.broadcast(&b).unwrap() + 7;
    for value in [true.into(), Scalar::Int(i128::MIN), Scalar::Int(u64::MAX.into()), (-0.1).into(), size.into()] {
        g.op(Op::Full { value, ty: TensorType::new(F64, [&a]) }, &[]);
    }
    for (dtype, bytes) in [(Bool, vec![1, 0]), (DType::U16, [1u16, 515].map(u16::to_ne_bytes).concat())] {
        g.op(Op::Constant(Literal::new(TensorType::new(dtype, [2usize]), bytes).unwrap()), &[]);
    }
    let state = g.input(U64, [2]);
    for (distribution, dtype) in [
        (Distribution::Uniform, F32),
        (Distribution::Normal, F32),
        (Distribution::Bernoulli { probability: 0.25, value: 4.0 }, F32),
        (Distribution::Integer { low: i64::MIN, high: 9 }, I64),
    ] {
        g.op(Op::Random { distribution, ty: TensorType::scalar(dtype) }, &[state]);
    }
    g.op(Op::Iota { len: b }, &[])
}

fn movement(g: &mut Draft) -> ValueId {
    let (x, one, indices) = (g.input(F32, [2, 6]), g.input(F32, []), g.input(I64, [2, 1]));
    let window = Window::from(vec![Span::new(symbol("start"), Size::ONE), Span { step: -2, ..Span::new(5i64, 3i64) }]);
    g.op(Op::Reshape([3usize, 4].into()), &[x]);
    g.op(Op::Permute([1, 0].into_iter().collect()), &[x]);
    g.op(Op::Broadcast([5usize, 2, 6].into()), &[x]);
    g.op(Op::Slice(window.clone()), &[x]);
    g.op(Op::SliceUpdate { window, combine: Combine::Replace }, &[x, one]);
    g.op(Op::CheckIndex { len: symbol("classes"), from_end_if_negative: true }, &[indices]);
    g.op(Op::Gather { axis: 1 }, &[x, indices]);
    g.op(Op::Scatter { axis: 1, combine: Combine::Add }, &[x, indices, one]);
    g.op(Op::Concat { axis: 1 }, &[x, x, x])
}

fn reductions(g: &mut Draft) -> ValueId {
    let (x, sorted) = (g.input(F32, [2, 3, 3]), g.input(F32, [4]));
    for reduction in [Reduction::Sum, Reduction::Prod, Reduction::Max] {
        g.op(Op::Reduce { reduction, axes: [0, 2].into_iter().collect(), keep_dims: true }, &[x]);
    }
    g.op(Op::Scan { reduction: Reduction::Min, axis: 2 }, &[x]);
    g.op(Op::ArgReduce { extreme: Extreme::Max, axis: 0 }, &[x]);
    g.op(Op::ArgReduce { extreme: Extreme::Min, axis: 1 }, &[x]);
    g.op(Op::ArgSort { axis: 2, descending: false }, &[x]);
    g.op(Op::SearchSorted { after_equals: true }, &[sorted, x]);
    g.op(Op::MatMul, &[x, x])
}

fn convolutions(g: &mut Draft) -> ValueId {
    let (x, weight) = (g.input(F32, [1, 4, 20]), g.input(F32, [6, 2, 3]));
    let axes = || [Sliding { stride: 2, dilation: 3, pad_before: 0, pad_after: 1 }].into_iter().collect();
    let conv = Convolution { axes: axes(), groups: 2 };
    let y = g.op(Op::Conv(conv.clone()), &[x, weight]);
    g.op(Op::ConvTranspose { conv: conv.clone(), space: [20usize].into() }, &[y, weight]);
    g.op(Op::ConvWeightGrad { conv, kernel: [3usize].into() }, &[x, y]);
    g.op(Op::MaxPool(Pooling { axes: axes(), kernel: [4].into_iter().collect() }), &[x])
}

fn composites(g: &mut Draft) -> ValueId {
    let (x, row, targets, step) = (g.input(F32, [3, 3]), g.input(F32, [3]), g.input(I64, [3]), g.input(F32, []));
    for activation in [Activation::Relu, Activation::Sigmoid, Activation::Silu, Activation::Gelu] {
        g.op(Composite::Activation(activation), &[x]);
    }
    g.op(Composite::ActivationGrad(Activation::GeluTanh), &[x, x]);
    g.op(Composite::TanhGrad, &[x, x]);
    g.op(Composite::Linear, &[x, x, row]);
    g.op(Composite::Softmax { log: true }, &[x]);
    g.op(Composite::SoftmaxGrad { log: false }, &[x, x]);
    g.op(Composite::Norm { norm: Norm::Layer, eps: 1e-5 }, &[x, row, row]);
    g.op(Composite::Norm { norm: Norm::Rms, eps: 1e-6 }, &[x, row]);
    g.op(Composite::NormGrad { norm: Norm::Batch, eps: 1e-3 }, &[x, x, row, row, row]);
    g.op(Composite::CrossEntropy { ignore_index: -100 }, &[x, targets]);
    g.op(Composite::CrossEntropyGrad { ignore_index: 1 }, &[row, x, targets, row]);
    let (heads, totals) = (g.input(F32, [1, 2, 3, 4]), g.input(F32, [1, 2, 3]));
    g.op(Composite::Attention { scale: 0.5, causal: true }, &[heads, heads, heads, x]);
    g.op(Composite::AttentionGrad { scale: 0.5, causal: false }, &[heads, heads, heads, heads, heads, totals]);
    let (adam, sgd) = (g.input(F64, [5]), g.input(F64, [4]));
    g.op(Composite::Adam { decoupled_decay: true }, &[x, x, x, step, x, adam]);
    g.op(Composite::Sgd { nesterov: false }, &[x, x, x, sgd])
}

/// A region that applies one operation to its one input.
pub fn region(op: Op) -> Arc<Graph> {
    let mut draft = Draft::default();
    let input = draft.input(Bool, []);
    let output = draft.op(op, &[input]);
    Arc::new(draft.0.finish(&[output]))
}

fn control(g: &mut Draft) -> ValueId {
    let (flag, number, item) = (g.input(Bool, []), g.input(I64, []), TensorType::scalar(Bool));
    let (same, opposite) = (region(Op::Copy), region(Op::Unary(UnaryOp::Not)));
    g.node(NodeKind::Cond { if_true: same.clone(), if_false: opposite.clone() }, &[flag, flag]);
    g.node(NodeKind::Loop { condition: same, body: opposite }, &[flag]);
    g.node(NodeKind::Callback { function: 300, results: vec![item.clone()] }, &[number]);
    g.node(NodeKind::List(ListOp::Empty(item.clone())), &[]);
    let list = g.0.input(Type::List(item));
    g.node(NodeKind::List(ListOp::Push), &[list, flag]);
    g.node(NodeKind::List(ListOp::Get), &[list, number]);
    let len = g.node(NodeKind::List(ListOp::Len), &[list]);
    g.node(NodeKind::Measure(Symbol::new("#1")), &len);
    let mask = g.node(NodeKind::List(ListOp::Stack(symbol("#1"))), &[list]);
    g.op(Op::Nonzero { count: symbol("#1") }, &mask)
}
