//! Each composite's float32 kernel against its decomposition in float64, with operands in every memory order.

use std::sync::Arc;

use pelton_device::{Device, Input, Value};
use pelton_ir::{Composite, DType, ErrorKind, Norm, Op, Result, Shape, TensorType};

fn cpu() -> Arc<dyn Device> {
    pelton_cpu::host().unwrap().device()
}

fn shape(dims: &[usize]) -> Shape {
    dims.iter().copied().collect()
}

fn upload<T: bytemuck::Pod>(dtype: DType, dims: &[usize], values: &[T]) -> Value {
    let ty = TensorType::new(dtype, shape(dims));
    Value { buffer: cpu().upload(&ty, bytemuck::cast_slice(values)).unwrap(), ty }
}

fn try_run(op: impl Into<Op>, operands: Vec<Value>) -> Result<Vec<Value>> {
    let op = op.into();
    let types = op.infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>())?;
    let mut buffers: Vec<_> = operands.into_iter().map(|operand| operand.buffer).collect();
    let results = cpu().execute(&op, &Input::offered(&mut buffers), &types.iter().collect::<Vec<_>>())?;
    Ok(types.into_iter().zip(results).map(|(ty, buffer)| Value { ty, buffer }).collect())
}

fn apply(op: Op, x: &Value) -> Value {
    try_run(op, vec![x.clone()]).unwrap().remove(0)
}

fn numbers(x: &Value) -> Vec<f64> {
    let mut values = vec![0.0; x.ty.known_elements()];
    cpu().download(&*apply(Op::Cast(DType::F64), x).buffer, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

/// Numbers from 0.5 to 2.5, with the axes in `order` in memory.
fn tensor(seed: usize, dims: &[usize], order: &[usize]) -> Value {
    let values: Vec<_> =
        (0..dims.iter().product()).map(|i: usize| 1.5 + ((i * i + 31 * seed) as f64).sin() as f32).collect();
    let stored = upload(DType::F32, &order.iter().map(|&axis| dims[axis]).collect::<Vec<_>>(), &values);
    apply(Op::Permute((0..dims.len()).filter_map(|axis| order.iter().position(|&at| at == axis)).collect()), &stored)
}

fn dense(seed: usize, dims: &[usize]) -> Value {
    tensor(seed, dims, &(0..dims.len()).collect::<Vec<_>>())
}

fn is_in_order(x: &Value, order: &[usize]) -> bool {
    apply(Op::Permute(order.into()), x).buffer.is_row_major()
}

fn orders(rank: usize) -> Vec<Vec<usize>> {
    let Some(last) = rank.checked_sub(1) else { return vec![vec![]] };
    let insertions = |order: Vec<usize>| (0..rank).map(move |at| [&order[..at], &[last], &order[at..]].concat());
    orders(last).into_iter().flat_map(insertions).collect()
}

/// Gives the float32 results. The operands are handed over, so that the kernel may reuse those that nobody else holds.
#[track_caller]
fn check(composite: Composite, operands: Vec<Value>) -> Vec<Value> {
    let is_step = |x: &Value| matches!(composite, Composite::Adam { .. }) && x.ty.rank() == 0;
    let widen =
        |x: &Value| if x.ty.dtype == DType::F32 && !is_step(x) { apply(Op::Cast(DType::F64), x) } else { x.clone() };
    let wide: Vec<_> = operands.iter().map(widen).collect();
    let graph = composite.decompose(&wide.iter().map(|x| &x.ty).collect::<Vec<_>>()).unwrap();
    let mut wide: Vec<_> = wide.into_iter().map(|value: Value| value.buffer).collect();
    let exact = cpu().compile(Arc::new(graph)).unwrap().bind(&Default::default()).unwrap().run(&mut wide, &()).unwrap();
    let results = try_run(composite.clone(), operands).unwrap();
    assert_eq!(results.len(), exact.len());
    for (output, (result, exact)) in results.iter().zip(&exact).enumerate() {
        for (got, exact) in numbers(result).into_iter().zip(numbers(exact)) {
            let agrees =
                got == exact || (got - exact).abs() <= 1e-5 * (1.0 + exact.abs()) || got.is_nan() && exact.is_nan();
            assert!(agrees, "{composite:?} gives {got} in result {output}, {}, and not {exact}", result.ty);
        }
    }
    results
}

#[test]
fn softmax() {
    for (dims, log) in [([3, 5, 17], false), ([3, 5, 17], true), ([2, 0, 4], false), ([4, 1, 1], true)] {
        for order in orders(3) {
            let y = check(Composite::Softmax { log }, vec![tensor(1, &dims, &order)]).remove(0);
            assert!(order[2] != 2 || is_in_order(&y, &order));
            check(Composite::SoftmaxGrad { log }, vec![dense(2, &dims), y]);
        }
    }
}

#[test]
fn norms() {
    for norm in [Norm::Layer, Norm::Rms, Norm::Batch] {
        for dims in [&[3, 5, 4, 9][..], &[7, 18], &[6, 1, 8], &[0, 3, 2]] {
            let features = [dims[if norm == Norm::Batch { 1 } else { dims.len() - 1 }]];
            for (case, order) in orders(dims.len()).into_iter().enumerate() {
                let (x, weight, eps) = (tensor(1, dims, &order), dense(2, &features), 1e-3);
                let bias = (case % 2 == 0).then(|| apply(Op::Broadcast(shape(&features)), &dense(3, &[])));
                let results =
                    check(Composite::Norm { norm, eps }, [x.clone(), weight.clone()].into_iter().chain(bias).collect());
                let saved = [&[x, weight], &results[1..]].concat();
                let backward =
                    |grad| check(Composite::NormGrad { norm, eps }, [grad].into_iter().chain(saved.clone()).collect());
                let (grads, held) = (backward(tensor(4, dims, &order)), dense(4, dims));
                backward(held.clone());
                assert_eq!(numbers(&held), numbers(&dense(4, dims)));
                if norm == Norm::Batch || order.ends_with(&[dims.len() - 1]) {
                    assert!(is_in_order(&results[0], &order) && is_in_order(&grads[0], &order));
                }
            }
        }
    }
}

#[test]
fn attention_of_a_decoder() {
    // The heads, the heads of keys, the queries, the keys and the two widths.
    let shapes =
        [[6, 2, 1, 300, 16, 16], [3, 3, 5, 130, 7, 9], [4, 1, 70, 290, 8, 24], [50, 1, 3, 9, 2, 3], [2, 1, 0, 4, 2, 2]];
    for (case, [heads, key_heads, queries, keys, key_width, value_width]) in
        shapes.into_iter().cycle().take(20).enumerate()
    {
        let order = &orders(4)[case];
        let dims = [[2, heads, queries, key_width], [2, key_heads, keys, key_width], [2, key_heads, keys, value_width]];
        let mut operands: Vec<_> = dims.iter().enumerate().map(|(seed, dims)| tensor(seed, dims, order)).collect();
        operands.extend((case % 3 == 0).then(|| dense(4, &[heads, queries, keys])));
        // The first item's window slides to the end of the keys. The second's starts before them, so some see nothing.
        let ends = [keys as i64 - queries as i64, -2]
            .into_iter()
            .flat_map(|start| (1..=queries as i64).map(move |at| start + at));
        let bound = |less: i64| {
            upload(DType::I64, &[2, 1, queries, 1], &ends.clone().map(|end| end - less).collect::<Vec<_>>())
        };
        operands.extend([bound(140), bound(0)].into_iter().filter(|_| case < 15));
        let (scale, causal) = (if case == 6 { -0.25 } else { 0.25 }, case % 4 == 3);
        check(Composite::CappedAttention { scale, causal, softcap: 3.0 }, operands.clone());
        let results = check(Composite::Attention { scale, causal }, operands.clone());
        if heads == key_heads {
            let grad = dense(5, &[2, heads, queries, value_width]);
            check(
                Composite::AttentionGrad { scale, causal },
                [&[grad], &operands[..3], &results, &operands[3..]].concat(),
            );
        }
    }
}

#[test]
fn rotary() {
    for (case, order) in orders(4).into_iter().enumerate() {
        let (dims, angles) = ([2, 3, 5, 22], [[2, 5, 11], [1, 5, 4], [2, 1, 9], [1, 1, 0], [2, 5, 1]][case % 5]);
        let operands = vec![tensor(1, &dims, &order), dense(2, &angles), tensor(3, &angles, &[2, 0, 1])];
        check(Composite::Rotary { interleaved: case % 2 == 0 }, operands);
    }
}

#[test]
fn cross_entropy() {
    for (targets, ignore_index) in [(&[3i64, -100, 0, 18][..], -100), (&[3, 0, 0, 1], 0), (&[], -100)] {
        for order in orders(2) {
            let rows = [targets.len()];
            let operands = [tensor(1, &[rows[0], 19], &order), upload(DType::I64, &rows, targets)];
            let results = check(Composite::CrossEntropy { ignore_index }, operands.to_vec());
            let grad = apply(Op::Broadcast(shape(&rows)), &dense(2, &[]));
            check(Composite::CrossEntropyGrad { ignore_index }, [&[grad], &operands[..], &results[1..]].concat());
        }
    }
}

#[test]
fn a_target_out_of_range_is_an_index_error() {
    let operands = vec![dense(1, &[2, 10]), upload(DType::I64, &[2], &[3i64, 10])];
    let error = try_run(Composite::CrossEntropy { ignore_index: -100 }, operands).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert!(error.to_string().starts_with("target 10 is out of range for 10 classes"), "{error}");
}

#[test]
fn attention() {
    let hiding = upload(DType::F32, &[5, 1], &[0.0, f32::NEG_INFINITY, 1.0, 0.0, 0.0]);
    let visible = upload(DType::Bool, &[7], &[1u8, 0, 1, 1, 0, 0, 1]);
    let (number, state) = (|value: f32| upload(DType::F32, &[], &[value]), upload(DType::U64, &[2], &[3u64, 4]));
    let masks = [
        vec![],
        vec![dense(5, &[2, 1, 1, 7])],
        vec![tensor(5, &[5, 7], &[1, 0])],
        vec![hiding.clone()],
        vec![dense(5, &[])],
        vec![visible.clone(), number(f32::NEG_INFINITY), state.clone(), number(0.5)],
        vec![hiding, visible, number(-2.0), dense(5, &[7])],
        vec![state, number(0.0)],
    ];
    for (case, order) in orders(4).into_iter().enumerate() {
        let (scale, causal, mask) = (0.6, case % 2 == 0, masks[case % masks.len()].as_slice());
        let [batch, key_width, value_width] =
            [(7, 2), (11, 4), (13, 6)].map(|(empty, len)| if case == empty { 0 } else { len });
        let key = apply(Op::Broadcast(shape(&[batch, 3, 7, key_width])), &tensor(2, &[batch, 1, 7, key_width], &order));
        let operands =
            [tensor(1, &[batch, 3, 5, key_width], &order), key, tensor(3, &[batch, 3, 7, value_width], &order)];
        let results = check(Composite::Attention { scale, causal }, [&operands, mask].concat());
        let grad = tensor(4, &[batch, 3, 5, value_width], &order);
        let grads =
            check(Composite::AttentionGrad { scale, causal }, [&[grad], &operands[..], &results, mask].concat());
        assert!(grads.iter().chain(&results[..1]).all(|result| is_in_order(result, &[0, 2, 1, 3])));
    }
}

#[test]
fn optimizers() {
    let adam = [upload(DType::F32, &[], &[4f32]), upload(DType::F64, &[5], &[0.1, 0.9, 0.99, 1e-3, 0.2])];
    let sgd = [upload(DType::F64, &[4], &[0.1, 0.9, 0.3, 0.2])];
    let cases = [
        (Composite::Adam { decoupled_decay: false }, 3, &adam[..]),
        (Composite::Adam { decoupled_decay: true }, 4, &adam),
        (Composite::Sgd { nesterov: false }, 1, &sgd),
        (Composite::Sgd { nesterov: false }, 2, &sgd),
        (Composite::Sgd { nesterov: true }, 2, &sgd),
    ];
    for (composite, count, others) in cases {
        let (settings, step) = others.split_last().unwrap();
        for (order, dims) in orders(3).into_iter().flat_map(|order| [(order.clone(), [3, 4, 5]), (order, [3, 0, 5])]) {
            let operands = || {
                let states =
                    (0..count).map(|at| if at % 2 == 0 { tensor(at, &dims, &order) } else { dense(at, &dims) });
                states.chain(step.to_vec()).chain([dense(9, &dims), settings.clone()]).collect::<Vec<_>>()
            };
            assert!(is_in_order(&check(composite.clone(), operands())[0], &order));
            let held = operands();
            check(composite.clone(), held.clone());
            assert!(held.iter().map(numbers).eq(operands().iter().map(numbers)), "a held state was overwritten");
        }
    }
}
