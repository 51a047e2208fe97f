//! Fused loops that are large enough for many tiles and tasks.

use std::sync::Arc;

use pelton_ir::{
    Axes, BinaryOp, Bindings, DType, Fused, FusedStep, Graph, GraphBuilder, Op, Reduction, TensorType, UnaryOp,
};
use pelton_runtime::pool;

use crate::{Dice, apply, assert_unchanged, cpu, elements, execute, tensor};

/// Two reductions of a product, whose first factor lies in memory with its axes in `order`.
fn reductions(dims: [usize; 3], order: [usize; 3], reduction: Reduction, axes: Axes) -> Graph {
    let mut builder = GraphBuilder::default();
    let stored = builder.input(TensorType::new(DType::F32, order.map(|axis| dims[axis])));
    let scale = builder.input(TensorType::new(DType::F32, [dims[1], 1]));
    let back = (0..3).map(|axis| order.iter().position(|&at| at == axis).unwrap()).collect();
    let x = apply(&mut builder, Op::Permute(back), &[stored]);
    let product = apply(&mut builder, Op::Binary(BinaryOp::Mul), &[x, scale]);
    let one = apply(&mut builder, Op::Full { value: 1.0.into(), ty: TensorType::scalar(DType::F32) }, &[]);
    let shifted = apply(&mut builder, Op::Binary(BinaryOp::Add), &[product, one]);
    let size = apply(&mut builder, Op::Unary(UnaryOp::Abs), &[shifted]);
    let [first, second] = [(shifted, true), (size, false)]
        .map(|(x, keep_dims)| apply(&mut builder, Op::Reduce { reduction, axes, keep_dims }, &[x]));
    builder.finish(&[first, second, size])
}

#[test]
fn reductions_along_any_axes_in_any_memory_order() {
    let mut dice = Dice(1);
    for dims in [[70, 33, 20], [3, 40, 1100], [2100, 5, 3]] {
        for order in [[0, 1, 2], [0, 2, 1], [2, 1, 0]] {
            for set in 1..8 {
                let axes = (0..3).filter(|axis| set >> axis & 1 == 1).collect();
                let graph = reductions(
                    dims,
                    order,
                    dice.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Max, Reduction::Min]),
                    axes,
                );
                // Sums of these numbers are exact in float64, in any order.
                let text = assert_unchanged(graph, &[Bindings::new()], || dice.number(false));
                assert_eq!(text.matches("fused").count(), 1, "{text}");
            }
        }
    }
}

#[test]
fn a_long_sum_is_accurate_and_the_same_on_any_thread_count() {
    let graph = Arc::new(reductions([1500, 1, 1000], [0, 1, 2], Reduction::Sum, Axes::all(3)));
    let mut dice = Dice(2);
    let input = |&id| tensor(graph.type_of(id).tensor().unwrap(), || 0.1 + dice.below(1000) as f64 / 999.0);
    let inputs: Vec<_> = graph.inputs().iter().map(input).collect();
    let program = cpu().compile(graph).unwrap().bind(&Bindings::new()).unwrap();
    let [one, three] = [1, 3].map(|threads| {
        pool::set_threads(threads);
        let outputs =
            program.run(&mut inputs.iter().map(|input| input.buffer.clone()).collect::<Vec<_>>(), &()).unwrap();
        (elements(&outputs[1])[0], elements(&outputs[2]).iter().sum::<f64>())
    });
    assert_eq!(one, three);
    assert!((one.0 / one.1 - 1.0).abs() < 1e-7, "{one:?}");
}

#[test]
fn steps_of_different_shapes_keep_their_meaning() {
    let step = |op, inputs: &[usize]| FusedStep { op, inputs: inputs.into() };
    let steps = vec![step(Op::Unary(UnaryOp::Neg), &[0]), step(Op::Binary(BinaryOp::Add), &[2, 1])];
    let op = Op::Fused(Arc::new(Fused::new(2, steps, vec![2, 3]).unwrap()));
    let mut count = 0.0;
    let [column, row] = [[2usize, 1], [1, 3]].map(|dims| {
        tensor(&TensorType::new(DType::F32, dims), || {
            count += 1.0;
            count
        })
    });
    let results: Vec<_> = execute(&op, &[&column, &row]).iter().map(elements).collect();
    assert_eq!(results, [vec![-1.0, -2.0], vec![2.0, 3.0, 4.0, 1.0, 2.0, 3.0]]);
}
