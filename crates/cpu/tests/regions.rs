//! Graphs with conditions, loops and lists, compiled and run.

mod graphs;

use std::sync::Arc;

use pelton_ir::{BinaryOp, CompareOp, DType, Graph, GraphBuilder, ListOp, NodeKind, Op, Result, TensorType, Type};

use self::graphs::*;

/// Takes a start and a position. Gives the length of the Collatz sequence before it reaches 1, and its item there.
fn collatz() -> Arc<Graph> {
    let (plain, state) = ([number().into()], [number().into(), Type::List(number())]);
    let if_true = graph(&plain, |b, n| vec![with_constant(b, Op::Binary(BinaryOp::FloorDiv), n[0], 2)]);
    let if_false = graph(&plain, |b, n| {
        let tripled = with_constant(b, Op::Binary(BinaryOp::Mul), n[0], 3);
        vec![with_constant(b, Op::Binary(BinaryOp::Add), tripled, 1)]
    });
    let condition = graph(&state, |b, state| vec![with_constant(b, Op::Compare(CompareOp::Gt), state[0], 1)]);
    let body = graph(&state, |b, state| {
        let parity = with_constant(b, Op::Binary(BinaryOp::Rem), state[0], 2);
        let is_even = with_constant(b, Op::Compare(CompareOp::Eq), parity, 0);
        let next = node(b, NodeKind::Cond { if_true, if_false }, &[is_even, state[0]]);
        vec![next, node(b, NodeKind::List(ListOp::Push), &[state[1], state[0]])]
    });
    graph(&[number().into(), number().into()], |b, inputs| {
        let empty = node(b, NodeKind::List(ListOp::Empty(number())), &[]);
        let seen = b.push(NodeKind::Loop { condition, body }, &[inputs[0], empty]).unwrap()[1];
        vec![node(b, NodeKind::List(ListOp::Len), &[seen]), node(b, NodeKind::List(ListOp::Get), &[seen, inputs[1]])]
    })
}

fn run(graph: Arc<Graph>, inputs: [i64; 2]) -> Result<Vec<i64>> {
    let mut inputs = inputs.map(|n| cpu().upload(&number(), &n.to_ne_bytes()).unwrap());
    Ok(bind(graph).run(&mut inputs, &())?.iter().flat_map(download).collect())
}

#[test]
fn a_loop_with_a_condition_collects_a_list() {
    assert_eq!(run(collatz(), [6, 4]).unwrap(), [8, 16]);
    assert_eq!(run(collatz(), [27, 77]).unwrap(), [111, 9232]);
    assert_eq!(run(collatz(), [1, 0]).unwrap_err().to_string(), "list_get: a list of 0 has no item 0");
}

#[test]
fn branches_must_agree() {
    let plain = [number().into()];
    let if_true = graph(&plain, |_, n| n.to_vec());
    let if_false = graph(&plain, |b, n| vec![node(b, NodeKind::Op(Op::Cast(DType::F32)), n)]);
    let mut builder = GraphBuilder::default();
    let inputs = [builder.input(TensorType::scalar(DType::Bool)), builder.input(number())];
    let error = builder.push(NodeKind::Cond { if_true, if_false }, &inputs).unwrap_err();
    assert_eq!(error.to_string(), "cond: the second branch's results must be (int64()), not (float32())");
}

#[test]
fn regions_are_printed_inside_their_node() {
    let text = collatz().to_string();
    let expected = "  %3: int64(), %4: list of int64() = loop(%0, %2)
    condition(%0: int64(), %1: list of int64())
      %2: int64() = full() Int(1)
      %3: bool() = greater(%0, %2)
      return %3
";
    assert!(text.contains(expected), "{text}");
}
