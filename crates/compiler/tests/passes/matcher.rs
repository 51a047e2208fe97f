//! The pattern matcher, on the values of graphs.

use pelton_ir::BinaryOp::{Add, Div, Mul};
use pelton_ir::CompareOp::Gt;
use pelton_ir::{Composite, DType, Graph, GraphTerm, Norm, Op, REACH, Term, UnaryOp, destructure};

use crate::{ADD, MUL, graph, reshape};

fn root(graph: &Graph) -> GraphTerm<'_> {
    graph.term(graph.outputs()[0])
}

#[test]
fn a_pattern_checks_operations_numbers_and_repeated_values() {
    fn slope(term: GraphTerm<'_>) -> Option<f64> {
        destructure!(term => Select[Compare(Gt)[x, 0.0], {x}, Binary(Mul)[{x}, slope]]);
        slope.number()
    }
    let found = |threshold, scaling: Op, scaled_input: usize| {
        let graph = graph(&[&[3], &[3]], |s, x| {
            let (threshold, slope) = (s.number(threshold), s.number(0.25));
            let (is_above, scaled) =
                (s.op(Op::Compare(Gt), &[x[0], threshold]), s.op(scaling, &[x[scaled_input], slope]));
            vec![s.op(Op::Select, &[is_above, x[0], scaled])]
        });
        slope(root(&graph))
    };
    assert_eq!(
        [found(0.0, MUL, 0), found(1.0, MUL, 0), found(0.0, ADD, 0), found(0.0, MUL, 1)],
        [Some(0.25), None, None, None]
    );
}

#[test]
fn a_pattern_binds_attributes_and_counts_operands() {
    fn pair(term: GraphTerm<'_>) -> Option<(usize, usize)> {
        destructure!(term => Concat { axis }[_, second @ Unary(UnaryOp::Neg)[_]]);
        Some((*axis, second.value.index()))
    }
    let found = |count: usize| {
        pair(root(&graph(&[&[2, 2]], |s, x| {
            let negative = s.op(Op::Unary(UnaryOp::Neg), x);
            vec![s.op(Op::Concat { axis: 1 }, &[x[0], negative, negative][..count])]
        })))
    };
    assert_eq!([1, 2, 3].map(found), [None, Some((1, 1)), None]);
}

#[test]
fn inputs_and_later_results_have_no_origin() {
    let graph = graph(&[&[2, 4], &[4]], |s, x| vec![s.op(Composite::Norm { norm: Norm::Layer, eps: 1e-5 }, x)]);
    let values = [graph.inputs()[0], graph.outputs()[0], graph.nodes()[0].outputs[1]];
    assert_eq!(values.map(|value| graph.term(value).op().is_some()), [false, true, false]);
}

#[test]
fn commutative_operations_match_in_either_order() {
    for (op, is_swapped, factor) in [
        (Mul, false, Some(4.0)),
        (Mul, true, Some(4.0)),
        (Div, false, Some(0.25)),
        (Div, true, None),
        (Add, false, None),
    ] {
        let graph = graph(&[&[3]], |s, x| {
            let four = s.number(4.0);
            vec![s.op(Op::Binary(op), &if is_swapped { [four, x[0]] } else { [x[0], four] })]
        });
        assert_eq!(root(&graph).scaled().map(|(_, factor)| factor), factor);
    }
}

#[test]
fn a_number_is_followed_through_a_few_operations() {
    let number = |ops: Vec<Op>| {
        root(&graph(&[], |s, _| {
            let two = s.number(2.0);
            vec![s.chain(two, ops)]
        }))
        .number()
    };
    assert_eq!(number(vec![Op::Unary(UnaryOp::Sqrt), reshape(&[1, 1])]), Some(std::f32::consts::SQRT_2.into()));
    assert_eq!(number(vec![Op::Cast(DType::F16), Op::Cast(DType::F32)]), None);
    assert_eq!(number(vec![Op::Broadcast([2usize].into())]), None);
    assert_eq!([REACH, REACH + 1].map(|count| number(vec![reshape(&[1]); count])), [Some(2.0), None]);
}
