//! What each pass removes, and what it must leave.

use std::sync::Arc;

use pelton_ir::DType::{F32, I64, U64};
use pelton_ir::{
    BinaryOp, Bindings, Combine, CompareOp, DType, Distribution, Graph, GraphBuilder, NodeKind, Op, Size, Span, Symbol,
    TensorType, UnaryOp, ValueId, Window,
};

use crate::{Dice, apply, assert_unchanged, cpu, elements, tensor};

fn graph(inputs: &[&TensorType], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Vec<ValueId>) -> Graph {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = inputs.iter().map(|&ty| builder.input(ty.clone())).collect();
    let outputs = body(&mut builder, &inputs);
    builder.finish(&outputs)
}

fn vector(dtype: DType, len: impl Into<Size>) -> TensorType {
    TensorType::new(dtype, [len])
}

fn with_number(builder: &mut GraphBuilder, op: Op, x: ValueId, value: f64) -> ValueId {
    let ty = TensorType::scalar(builder.type_of(x).tensor().unwrap().dtype);
    let number = apply(builder, Op::Full { value: value.into(), ty }, &[]);
    apply(builder, op, &[x, number])
}

fn with_n(n: i64) -> Bindings {
    [(Symbol::new("n"), n)].into()
}

/// The optimized text of a graph that has been found unchanged at several values of `n`.
fn checked(graph: Graph) -> String {
    let mut dice = Dice(3);
    assert_unchanged(graph, &[0, 1, 700].map(with_n), || dice.number(true))
}

fn text(graph: Graph) -> String {
    cpu().compile(Arc::new(graph)).unwrap().text()
}

#[test]
fn small_constants_are_folded() {
    let sines = |len: usize| {
        graph(&[], |b, _| {
            let positions = apply(b, Op::Iota { len: len.into() }, &[]);
            let angles = apply(b, Op::Cast(F32), &[positions]);
            vec![apply(b, Op::Unary(UnaryOp::Sin), &[angles])]
        })
    };
    let small = checked(sines(100));
    assert!(small.contains("constant") && !small.contains("sin"), "{small}");
    assert!(text(sines(1 << 24)).contains("sin"));
}

#[test]
fn a_constant_that_fails_does_so_when_it_runs() {
    let graph = graph(&[], |b, _| {
        let positions = apply(b, Op::Iota { len: 3usize.into() }, &[]);
        vec![with_number(b, Op::Binary(BinaryOp::FloorDiv), positions, 0.0)]
    });
    let program = cpu().compile(Arc::new(graph)).unwrap().bind(&Bindings::new()).unwrap();
    assert!(program.run(&mut [], &()).err().unwrap().to_string().contains("integer division by zero"));
}

#[test]
fn equal_nodes_are_merged_but_not_random_ones_or_effects() {
    let text = text(graph(&[&vector(F32, 4usize)], |b, x| {
        let state = apply(b, Op::Full { value: 7.into(), ty: vector(U64, 2usize) }, &[]);
        let mut outputs = Vec::new();
        for _ in 0..2 {
            outputs.push(apply(b, Op::Unary(UnaryOp::Exp), x));
            outputs.push(apply(
                b,
                Op::Random { distribution: Distribution::Normal, ty: vector(F32, 4usize) },
                &[state],
            ));
            b.push(NodeKind::Callback { function: 0, results: Vec::new() }, x).unwrap();
            apply(b, Op::Unary(UnaryOp::Cos), x);
        }
        outputs
    }));
    assert_eq!(["exp", "random", "callback", "cos"].map(|name| text.matches(name).count()), [1, 2, 2, 0], "{text}");
}

#[test]
fn only_exact_identities_are_dropped() {
    use BinaryOp::{Add, Mul, Sub};
    let ty = vector(F32, Symbol::new("n"));
    for (op, number, stays) in
        [(Mul, 1.0, false), (Add, -0.0, false), (Sub, 0.0, false), (Add, 0.0, true), (Mul, 0.0, true)]
    {
        let text = checked(graph(&[&ty], |b, x| {
            let same = with_number(b, Op::Binary(op), x[0], number);
            vec![apply(b, Op::Unary(UnaryOp::Neg), &[same])]
        }));
        assert_eq!(text.contains(op.name()), stays, "{text}");
    }
}

#[test]
fn the_gradients_of_parts_are_written_side_by_side() {
    let n = Size::from(Symbol::new("n"));
    let whole = TensorType::new(F32, [n.clone(), 12usize.into()]);
    let text = checked(graph(&[&TensorType::new(F32, [n, 4usize.into()])], |b, x| {
        let zeros = apply(b, Op::Full { value: 0.into(), ty: whole.clone() }, &[]);
        let parts = [(8usize, UnaryOp::Neg), (0, UnaryOp::Tanh), (4, UnaryOp::Abs)];
        vec![parts.into_iter().fold(zeros, |sum, (start, op)| {
            let part = apply(b, Op::Unary(op), x);
            let window = Window::along(&whole.shape, 1, Span::new(start, 4usize));
            apply(b, Op::SliceUpdate { window, combine: Combine::Add }, &[sum, part])
        })]
    }));
    assert_eq!(["fused", "concat", "assign"].map(|name| text.matches(name).count()), [1, 1, 0], "{text}");
}

#[test]
fn regions_are_optimized_with_the_sizes_of_their_parent() {
    let (count, values) = (TensorType::scalar(I64), vector(F32, Symbol::new("n")));
    let state = [&count, &values];
    let condition = graph(&state, |b, state| vec![with_number(b, Op::Compare(CompareOp::Gt), state[0], 0.0)]);
    let body = graph(&state, |b, state| {
        let twice = [0, 1].map(|_| with_number(b, Op::Binary(BinaryOp::Sub), state[1], 1.0));
        vec![with_number(b, Op::Binary(BinaryOp::Sub), state[0], 1.0), apply(b, Op::Binary(BinaryOp::Add), &twice)]
    });
    let repeat = NodeKind::Loop { condition: condition.into(), body: body.into() };
    let program = cpu().compile(graph(&state, |b, state| vec![b.push(repeat, state).unwrap()[1]]).into()).unwrap();
    let text = program.text();
    assert_eq!(["fused", "subtract"].map(|name| text.matches(name).count()), [1, 2], "{text}");
    for n in [1, 5000] {
        let mut inputs = state.map(|ty| tensor(&ty.bind(&with_n(n)), || 3.0).buffer);
        let outputs = program.bind(&with_n(n)).unwrap().run(&mut inputs, &()).unwrap();
        assert_eq!(elements(&outputs[0]), vec![10.0; n as usize]);
    }
}
