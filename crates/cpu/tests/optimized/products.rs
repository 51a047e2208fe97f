//! The passes around products.

use pelton_ir::{
    Activation, Axes, BinaryOp, Bindings, CompareOp, Composite, Convolution, DType, Graph, GraphBuilder, Op, Reduction,
    Shape, Size, Sliding, Span, Symbol, TensorType, ValueId, Window,
};
use pelton_runtime::pool;
use smallvec::smallvec;

use crate::{Dice, apply, assert_unchanged};

const ADD: Op = Op::Binary(BinaryOp::Add);
const LINEAR: Op = Op::Composite(Composite::Linear);
const RELU: Op = Op::Composite(Composite::Activation(Activation::Relu));
const GELU: Op = Op::Composite(Composite::Activation(Activation::Gelu));
/// Among sizes, this stands for a symbol.
const N: usize = usize::MAX;

fn shape(dims: &[usize]) -> Shape {
    dims.iter().map(|&len| if len == N { Size::from(Symbol::new("n")) } else { len.into() }).collect()
}

fn of_floats(shapes: &[&[usize]], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Vec<ValueId>) -> Graph {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = shapes.iter().map(|dims| builder.input(TensorType::new(DType::F32, shape(dims)))).collect();
    let outputs = body(&mut builder, &inputs);
    builder.finish(&outputs)
}

/// Sums of products of these numbers are exact in any order. Gives the optimized graph's text.
fn check(graph: Graph) -> String {
    let lengths: &[i64] = if graph.free_symbols().is_empty() { &[0] } else { &[0, 1, 6, 70] };
    let bindings: Vec<Bindings> = lengths.iter().map(|&n| [(Symbol::new("n"), n)].into()).collect();
    let mut dice = Dice(7);
    let [_, text] = [1, 5].map(|threads| {
        pool::set_threads(threads);
        assert_unchanged(graph.clone(), &bindings, || dice.number(false))
    });
    text
}

fn counts<const LEN: usize>(text: &str, names: [&str; LEN]) -> [usize; LEN] {
    names.map(|name| text.matches(&format!(" {name}(")).count())
}

/// How many products are the first step of a fused operation.
fn joined(text: &str) -> usize {
    ["matmul", "linear", "conv"].iter().map(|name| text.matches(&format!("t0 = {name}")).count()).sum()
}

fn convolution(stride: usize, groups: usize) -> Convolution {
    Convolution { axes: smallvec![Sliding { stride, dilation: 1, pad_before: 1, pad_after: 1 }; 2], groups }
}

#[test]
fn a_linear_layer_takes_its_activation_and_residual() {
    for [m, k, n] in
        [[0, 5, 7], [3, 0, 4], [1, 300, 2000], [7, 600, 270], [130, 70, 200], [9, 2100, 300], [3000, 9, 1], [N, 40, 90]]
    {
        let addends: [&[usize]; 5] = [&[2, m, n], &[n], &[m, 1], &[m, n], &[]];
        for addend in addends {
            let layer = of_floats(&[&[2, m, k], &[n, k], &[n], addend], |b, v| {
                let sums = apply(b, LINEAR, &v[..3]);
                let added = apply(b, ADD, &[v[3], sums]);
                vec![apply(b, RELU, &[added])]
            });
            let text = check(layer);
            assert!(joined(&text) == 1 || m * k == 0, "{text}");
        }
    }
}

#[test]
fn an_integer_product_takes_its_dequantization() {
    for (left, right) in [(DType::U8, DType::I8), (DType::I8, DType::U8)] {
        let layer = of_floats(&[&[2, N, 52], &[52, 90], &[90]], |b, v| {
            let factors = [apply(b, Op::Cast(left), &v[..1]), apply(b, Op::Cast(right), &v[1..2])];
            let (sums, offsets) = (apply(b, Op::IntegerMatMul, &factors), apply(b, Op::Cast(DType::I32), &v[2..]));
            let centred = apply(b, Op::Binary(BinaryOp::Sub), &[sums, offsets]);
            let real = apply(b, Op::Cast(DType::F32), &[centred]);
            vec![apply(b, Op::Binary(BinaryOp::Mul), &[real, v[2]]), centred]
        });
        assert!(check(layer).contains("t0 = integer_matmul"));
    }
}

#[test]
fn a_reduction_does_not_keep_a_loop_from_its_product() {
    let layer = of_floats(&[&[80, 9], &[9, 70]], |b, v| {
        let sums = apply(b, Op::MatMul, v);
        let y = apply(b, RELU, &[sums]);
        vec![y, apply(b, Op::Reduce { reduction: Reduction::Max, axes: Axes::all(2), keep_dims: false }, &[y])]
    });
    assert_eq!(joined(&check(layer)), 1);
}

#[test]
fn sums_that_others_need_are_a_second_result() {
    let layer = of_floats(&[&[100, 40], &[40, 150], &[150, 100]], |b, v| {
        let sums = apply(b, Op::MatMul, &v[..2]);
        let activation = apply(b, GELU, &[sums]);
        let grad = apply(b, Op::MatMul, &[activation, v[2]]);
        let grad = apply(b, Op::MatMul, &[grad, activation]);
        vec![apply(b, Composite::ActivationGrad(Activation::Gelu), &[grad, sums]), sums]
    });
    assert_eq!(joined(&check(layer)), 2);
}

#[test]
fn an_epilogue_may_read_a_factor_or_a_transpose_and_give_any_dtype() {
    let square = of_floats(&[&[90, 90], &[90, 90]], |b, v| {
        let (sums, turned) = (apply(b, Op::MatMul, v), apply(b, Op::Permute(smallvec![1, 0]), &v[1..]));
        let squared = apply(b, Op::Binary(BinaryOp::Mul), &[sums, sums]);
        let added = apply(b, ADD, &[squared, v[0]]);
        let other = apply(b, Op::MatMul, &[v[1], v[0]]);
        vec![apply(b, ADD, &[added, turned]), apply(b, Op::Compare(CompareOp::Gt), &[other, turned])]
    });
    assert!(joined(&check(square)) >= 1);
}

#[test]
fn a_product_that_is_broadcast_further_stays_apart() {
    let outer = of_floats(&[&[80, 9], &[9, 70], &[3, 80, 70]], |b, v| {
        let sums = apply(b, Op::MatMul, &v[..2]);
        vec![apply(b, ADD, &[sums, v[2]])]
    });
    assert_eq!(joined(&check(outer)), 0);
}

#[test]
fn convolutions_take_a_scale_a_residual_and_an_activation() {
    for (stride, groups, channels) in [(1, 1, 20), (2, 1, 16), (2, 2, 24), (1, 40, 40), (3, 1, 80)] {
        let (conv, x) = (convolution(stride, groups), [if stride == 3 { N } else { 3 }, channels, 19, 21]);
        let block = of_floats(&[&x, &[channels, channels / groups, 3, 3], &[channels, 1, 1]], |b, v| {
            let sums = apply(b, Op::Conv(conv.clone()), &v[..2]);
            let scaled = apply(b, Op::Binary(BinaryOp::Mul), &[sums, v[2]]);
            let y = apply(b, RELU, &[scaled]);
            let back = apply(b, Op::ConvTranspose { conv, space: x[2..].iter().copied().collect() }, &[y, v[1]]);
            vec![apply(b, ADD, &[back, v[0]])]
        });
        assert_eq!(joined(&check(block)), 2);
    }
}

#[test]
fn the_gradients_of_a_weight_that_is_used_at_each_step_are_one_product() {
    let mut shapes: Vec<&[usize]> = vec![&[140, 130], &[140]];
    (0..5).for_each(|_| shapes.extend([&[N, 140][..], &[N, 130]]));
    let gradients = of_floats(&shapes, |b, v| {
        let (mut weight, mut bias) = (v[0], v[1]);
        for (step, pair) in v[2..].chunks(2).enumerate() {
            let (left, right) = (pair[step % 2], pair[1 - step % 2]);
            let left = apply(b, Op::Permute(smallvec![1, 0]), &[left]);
            let product = apply(b, Op::MatMul, &[left, right]);
            let term = if step % 2 == 0 { product } else { apply(b, Op::Permute(smallvec![1, 0]), &[product]) };
            let rows =
                apply(b, Op::Reduce { reduction: Reduction::Sum, axes: Axes::one(0), keep_dims: false }, &pair[..1]);
            (weight, bias) = (apply(b, ADD, &[weight, term]), apply(b, ADD, &[rows, bias]));
        }
        vec![weight, bias]
    });
    let text = check(gradients);
    assert_eq!(counts(&text, ["matmul", "sum", "concat"]), [1, 1, 2], "{text}");
}

#[test]
fn a_partial_sum_that_is_returned_keeps_its_value() {
    let sums = of_floats(&[&[20, 2], &[2, 20], &[2, 20], &[2, 20], &[2, 20]], |b, v| {
        let mut totals = vec![apply(b, Op::MatMul, &v[..2])];
        for &right in &v[2..] {
            let term = apply(b, Op::MatMul, &[v[0], right]);
            totals.push(apply(b, ADD, &[totals[totals.len() - 1], term]));
        }
        vec![totals[2], totals[3]]
    });
    assert_eq!(check(sums).matches(" matmul(").count(), 2);
}

#[test]
fn a_layout_changes_once_for_all_readers() {
    let conv = convolution(1, 1);
    let step = of_floats(&[&[N, 5, 6, 7], &[8, 5, 3, 3]], |b, v| {
        let y = apply(b, Op::Conv(conv.clone()), v);
        let y = apply(b, RELU, &[y]);
        let back =
            apply(b, Op::ConvTranspose { conv: conv.clone(), space: [6usize, 7].into_iter().collect() }, &[y, v[1]]);
        vec![back, apply(b, Op::ConvWeightGrad { conv, kernel: [3usize, 3].into_iter().collect() }, &[v[0], y]), v[0]]
    });
    assert_eq!(check(step).matches(" relayout(").count(), 1, "only the input needs a change");

    let heads = of_floats(&[&[N, 3, 5], &[6, 5], &[7, 5]], |b, v| {
        let x = apply(b, Op::Permute(smallvec![1, 0, 2]), &v[..1]);
        vec![apply(b, LINEAR, &[x, v[1]]), apply(b, LINEAR, &[x, v[2]])]
    });
    assert_eq!(check(heads).matches(" relayout(").count(), 1);
}

#[test]
fn a_layer_that_was_written_out_takes_its_epilogue_through_a_reshape() {
    let layers = of_floats(&[&[N, 3, 20], &[20, 90], &[90], &[90, 20], &[20]], |b, v| {
        let sums = apply(b, Op::MatMul, &v[..2]);
        let biased = apply(b, ADD, &[v[2], sums]);
        let hidden = apply(b, RELU, &[biased]);
        let rows = apply(b, Op::Reshape([Size::from(Symbol::new("n")) * 3, 90usize.into()].into()), &[hidden]);
        let sums = apply(b, Op::MatMul, &[rows, v[3]]);
        let biased = apply(b, ADD, &[sums, v[4]]);
        let y = apply(b, Op::Reshape(shape(&[N, 3, 20])), &[biased]);
        vec![apply(b, ADD, &[v[0], y])]
    });
    let text = check(layers);
    assert_eq!((joined(&text), counts(&text, ["linear", "add"])), (2, [2, 1]), "{text}");
}

#[test]
fn one_vector_product_may_be_the_bias_of_another() {
    check(of_floats(&[&[9], &[5, 9], &[5, 9]], |b, v| {
        let [first, second] = [1, 2].map(|weight| apply(b, LINEAR, &[v[0], v[weight]]));
        vec![apply(b, ADD, &[first, second])]
    }));
}

#[test]
fn the_inputs_of_a_recurrent_cell_are_projected_at_once() {
    let cell = of_floats(&[&[N, 5, 12], &[30, 12], &[30], &[N, 30]], |b, v| {
        let mut state = v[3];
        for step in [4usize, 2, 0, 1] {
            let part = apply(b, Op::Slice(Window::along(&shape(&[N, 5, 12]), 1, Span::new(step, 1usize))), &v[..1]);
            let x = apply(b, Op::Reshape(shape(&[N, 12])), &[part]);
            let projected = apply(b, LINEAR, &[x, v[1], v[2]]);
            let sum = apply(b, ADD, &[state, projected]);
            state = apply(b, RELU, &[sum]);
        }
        vec![state]
    });
    assert_eq!(counts(&check(cell), ["linear"]), [1]);
}
