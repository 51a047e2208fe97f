//! The passes around matrix products: linear layers, unrolled loops, layouts and fusion.

use pelton_compiler::{
    LoopRules, choose_layouts, form_linear_layers, fuse_epilogues, fuse_loops, merge_accumulations, merge_projections,
    simplify,
};
use pelton_ir::{Composite, Graph, Op, Span, UnaryOp, Window};

use crate::{ADD, after, graph, reshape, shape, transpose};

const EXP: Op = Op::Unary(UnaryOp::Exp);

#[test]
fn a_linear_layer_takes_in_a_bias_and_a_reshape_unless_others_read_its_parts() {
    let layer = |bias: &[usize], result: &[usize], also_returned: Option<usize>| {
        let graph = graph(&[&[6, 5], &[5, 4], bias], |s, x| {
            let product = s.op(Op::MatMul, &x[..2]);
            let sum = s.op(ADD, &[x[2], product]);
            [s.op(reshape(result), &[sum])].into_iter().chain(also_returned.map(|at| [product, sum][at])).collect()
        });
        after(form_linear_layers, &graph)
    };
    assert_eq!(layer(&[4], &[2, 3, 4], None), "permute_dims reshape linear");
    assert_eq!(layer(&[4], &[24], None), "permute_dims linear reshape");
    assert_eq!(layer(&[4], &[2, 3, 4], Some(1)), "permute_dims linear reshape");
    assert_eq!(layer(&[4], &[2, 3, 4], Some(0)), "matmul add reshape");
    assert_eq!(layer(&[6, 4], &[2, 3, 4], None), "matmul add reshape");
}

#[test]
fn three_or_more_thin_products_in_a_sum_become_one() {
    let products = |count: usize, rows: usize| {
        let graph = graph(&vec![&[rows, 8][..]; count], |s, x| {
            let square = |&x| {
                let turned = s.op(transpose(), &[x]);
                s.op(Op::MatMul, &[turned, x])
            };
            let squares: Vec<_> = x.iter().map(square).collect();
            squares.into_iter().reduce(|sum, next| s.op(ADD, &[sum, next])).into_iter().collect()
        });
        after(merge_accumulations, &graph).matches("matmul").count()
    };
    assert_eq!([products(2, 2), products(3, 2), products(5, 2), products(3, 100)], [2, 1, 1, 3]);
}

#[test]
fn products_of_one_weight_with_parts_of_one_tensor_become_one() {
    let products = |weights: [usize; 3]| {
        let graph = graph(&[&[3, 5], &[5, 4], &[5, 4]], |s, x| {
            let step = |(row, weight): (usize, usize)| {
                let part = s.op(Op::Slice(Window::along(&shape(&[3, 5]), 0, Span::new(row, 1usize))), &x[..1]);
                s.op(Op::MatMul, &[part, x[weight]])
            };
            weights.into_iter().enumerate().map(step).collect()
        });
        after(merge_projections, &graph).matches("matmul").count()
    };
    assert_eq!([products([1, 1, 1]), products([1, 2, 1])], [1, 3]);
}

/// Several linear layers that read an input of rank 3.
fn heads(count: usize) -> Graph {
    graph(&[&[2, 3, 5], &[4, 5]], |s, x| (0..count).map(|_| s.op(Composite::Linear, x)).collect())
}

#[test]
fn a_layout_is_changed_only_for_several_readers_and_only_if_it_is_unknown() {
    assert_eq!(after(choose_layouts, &heads(1)), "linear");
    assert_eq!(after(choose_layouts, &heads(2)), "relayout linear linear");
    let behind_a_layer = graph(&[&[2, 3, 5], &[5, 5]], |s, x| {
        let hidden = s.op(Composite::Linear, x);
        let hidden = s.op(EXP, &[hidden]);
        (0..2).map(|_| s.op(Composite::Linear, &[hidden, x[1]])).collect()
    });
    assert_eq!(after(choose_layouts, &behind_a_layer), "linear exp linear linear");
}

#[test]
fn a_change_of_layout_survives_a_clean_up_and_is_not_repeated() {
    let arranged = choose_layouts(&heads(2)).unwrap();
    assert_eq!([after(simplify, &arranged), after(choose_layouts, &arranged)], ["relayout linear linear"; 2]);
}

#[test]
fn a_chain_becomes_one_loop_and_then_the_epilogue_of_its_product() {
    let rules = |most_nodes| LoopRules {
        is_elementwise: |op, _| op.is_elementwise(),
        can_reduce: |_, _| true,
        most_streams: 8,
        most_nodes,
    };
    let graph = graph(&[&[4, 4]], |s, x| {
        let product = s.op(Op::MatMul, &[x[0], x[0]]);
        vec![s.chain(product, [EXP, EXP, EXP])]
    });
    assert_eq!(after(|graph| fuse_loops(graph, rules(2)), &graph), "matmul fused exp");
    assert_eq!(after(|graph| fuse_loops(graph, rules(8)), &graph), "matmul fused");
    assert_eq!(after(|graph| fuse_epilogues(&fuse_loops(graph, rules(8))?), &graph), "fused");
}
