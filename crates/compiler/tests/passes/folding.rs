//! What the constant folder computes.

use std::cell::RefCell;

use pelton_compiler::{Folder, fold_constants};
use pelton_ir::{DType, Graph, Literal, Op, Outputs, Size, Symbol, TensorType, UnaryOp, ensure};

use crate::{ADD, after, graph, shape};

const SIN: Op = Op::Unary(UnaryOp::Sin);

/// The nodes that are left, and the operations that were evaluated. The evaluator makes up bytes, and refuses `cos`.
fn folded(graph: &Graph) -> [String; 2] {
    let evaluated = RefCell::new(Vec::new());
    let evaluate = |op: &Op, _: &[&Literal], types: &[&TensorType]| {
        evaluated.borrow_mut().push(op.name());
        ensure!(op.name() != "cos", Value, "refused");
        let bytes = (0..types[0].known_bytes()).map(|at| at as u8).collect();
        Ok(Outputs::from_buf([Literal::new(types[0].clone(), bytes)?]))
    };
    [after(|graph| fold_constants(graph, &evaluate), graph), evaluated.take().join(" ")]
}

fn range_then(len: impl Into<Size>, op: Op) -> Graph {
    graph(&[], |s, _| {
        let range = s.op(Op::Iota { len: len.into() }, &[]);
        vec![s.chain(range, [Op::Cast(DType::F32), op])]
    })
}

#[test]
fn a_chain_of_constants_becomes_one() {
    assert_eq!(folded(&range_then(4usize, SIN)), ["constant", "arange astype sin"]);
}

#[test]
fn symbols_large_results_failures_and_copies_stay() {
    assert_eq!(folded(&range_then(Symbol::new("n"), SIN)), ["arange astype sin", ""]);
    assert_eq!(folded(&range_then(1usize << 20, SIN)), ["arange astype sin", ""]);
    assert_eq!(folded(&range_then(4usize, Op::Unary(UnaryOp::Cos))), ["constant cos", "arange astype cos"]);
    assert_eq!(folded(&range_then(4usize, Op::Copy)), ["constant copy", "arange astype"]);
}

#[test]
fn a_fill_is_computed_once_and_only_for_a_reader_that_folds() {
    let beside_an_input = graph(&[&[3]], |s, x| {
        let one = s.number(1.0);
        vec![s.op(ADD, &[one, x[0]])]
    });
    assert_eq!(folded(&beside_an_input), ["full add", ""]);
    let read_twice = graph(&[], |s, _| {
        let one = s.number(1.0);
        let ones = s.op(Op::Broadcast(shape(&[3])), &[one]);
        vec![s.op(ADD, &[ones, ones]), ones]
    });
    assert_eq!(folded(&read_twice), ["full broadcast_to constant", "full broadcast_to add"]);
}

#[test]
fn arrays_may_be_large_but_may_not_grow_much_or_exceed_the_budget() {
    const LEN: usize = 1 << 20;
    let weight = TensorType::new(DType::F32, [LEN]);
    let repeated = |times| Op::Broadcast(shape(&[times, LEN]));
    let mut folder = Folder::new(10 * weight.known_bytes());
    let admitted = [repeated(9), repeated(8), SIN, SIN, SIN].map(|op| folder.admit(&op, &[&weight]).is_some());
    assert_eq!(admitted, [false, true, true, true, false]);
    assert!(Folder::default().admit(&SIN, &[&TensorType::new(DType::F32, [0usize])]).is_none());
}
