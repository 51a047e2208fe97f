//! The composites that have kernels of their own, forwards and backwards.

use pelton_ir::{Composite, Compressed, DType, Norm, Op};

use crate::operand::Operand;
use crate::{WIDTHS, check};

fn shapes() -> impl Iterator<Item = [usize; 2]> {
    WIDTHS.into_iter().flat_map(|width| [[1, width], [19, width]]).chain([[3, 1030], [67, 257]])
}

/// Stand-ins for what the forward pass gives.
fn results_of(composite: Composite, operands: &[Operand]) -> Vec<Operand> {
    let types = Op::from(composite).infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>()).unwrap();
    let dims = |sizes: &[pelton_ir::Size]| sizes.iter().map(|size| size.known().unwrap()).collect::<Vec<_>>();
    types.iter().map(|ty| Operand::new(ty.dtype, &dims(&ty.shape))).collect()
}

#[test]
fn softmax_and_cross_entropy() {
    for [rows, width] in shapes() {
        let (x, each_row) = (Operand::float(&[rows, width]), Operand::float(&[rows]));
        for log in [false, true] {
            check(Composite::Softmax { log }, std::slice::from_ref(&x));
            check(Composite::SoftmaxGrad { log }, &[x.clone(), x.clone()]);
        }
        let targets = Operand::indices(&[rows], width);
        check(Composite::CrossEntropy { ignore_index: 2 }, &[x.clone(), targets.clone()]);
        check(Composite::CrossEntropyGrad { ignore_index: 2 }, &[each_row.clone(), x, targets, each_row]);
    }
}

#[test]
fn sparse_products() {
    const COUNT: usize = 40;
    for (depth, [height, width]) in WIDTHS.into_iter().flat_map(|depth| [(depth, [1, 1]), (depth, [2, 3])]) {
        let (left, right) = (Operand::float(&[4, height, depth]), Operand::float(&[5, width, depth]));
        for compressed in [Compressed::Neither, Compressed::Rows, Compressed::Columns] {
            let indices = |axis, len: usize| match compressed == axis {
                true => Operand::of(DType::I64, &[len + 1], |line| (line * COUNT / len) as i64),
                false => Operand::indices(&[COUNT], len),
            };
            let rest = [right.clone(), indices(Compressed::Rows, 4), indices(Compressed::Columns, 5)];
            let blocks = Operand::float(&[COUNT, height, width]);
            check(Composite::SparseProduct { compressed }, &[&[left.clone(), blocks], &rest[..]].concat());
            check(Composite::SampledProduct { compressed }, &[std::slice::from_ref(&left), &rest].concat());
        }
    }
}

#[test]
fn norms() {
    let check_norm = |norm, dims: &[usize], features| {
        let (x, weight, eps) = (Operand::float(dims), Operand::float(&[features]), 1e-5);
        let operands = [x.clone(), weight.clone(), weight.clone()];
        (2..=3).for_each(|count| check(Composite::Norm { norm, eps }, &operands[..count]));
        let statistics = &results_of(Composite::Norm { norm, eps }, &operands)[1..];
        check(Composite::NormGrad { norm, eps }, &[&[x.clone(), x, weight], statistics].concat());
    };
    for [rows, width] in shapes() {
        [Norm::Layer, Norm::Rms, Norm::Batch].into_iter().for_each(|norm| check_norm(norm, &[rows, width], width));
        check_norm(Norm::Batch, &[2, rows, width], rows);
    }
    check_norm(Norm::Batch, &[1, 3, 4099], 3);
}

#[test]
fn attention() {
    let small = WIDTHS.into_iter().flat_map(|size| [[size, 5, 7, 9], [3, size, 8, 17], [6, 17, size, size]]);
    for [queries, keys, key_width, value_width] in small.chain([[49, 259, 5, 3], [261, 197, 9, 17], [1, 1025, 33, 7]]) {
        let heads = |rows, width| Operand::float(&[1, 2, rows, width]);
        let operands = [heads(queries, key_width), heads(keys, key_width), heads(keys, value_width)];
        let masks = [vec![], vec![Operand::float(&[queries, keys])], vec![Operand::float(&[keys])]];
        for (mask, causal) in masks.iter().zip([true, false, false]) {
            let forward = Composite::Attention { scale: 0.125, causal };
            let results = results_of(forward.clone(), &operands);
            check(forward, &[&operands[..], mask].concat());
            check(
                Composite::AttentionGrad { scale: 0.125, causal },
                &[&results[..1], &operands, &results, mask].concat(),
            );
        }
    }
}

#[test]
fn attention_of_a_decoder_and_its_rotation() {
    for [queries, keys, width] in [[1, 257, 16], [3, 128, 7], [2, 31, 32], [70, 140, 9]] {
        let [query, key] = [[1, 4, queries, width], [1, 2, keys, width]].map(|dims| Operand::float(&dims));
        let bounds = [1, keys as i64 + 1].map(|bound| Operand::of(DType::I64, &[queries, 1], |_| bound));
        check(
            Composite::Attention { scale: 0.125, causal: false },
            &[&[query.clone(), key.clone(), key], &bounds[..]].concat(),
        );
        let angles = Operand::float(&[1, queries, width / 2]);
        check(Composite::Rotary { interleaved: width % 2 == 0 }, &[query, angles.clone(), angles]);
    }
}

#[test]
fn optimizers() {
    for dims in shapes() {
        let x = Operand::float(&dims);
        let settings = |numbers: &[i64]| Operand::of(DType::F64, &[numbers.len()], |at| numbers[at]);
        for has_more_state in [false, true] {
            let state = |count| vec![x.clone(); count + usize::from(has_more_state)];
            let rest = vec![Operand::float(&[]), x.clone(), settings(&[1, 0, 0, 1, 1])];
            check(Composite::Adam { decoupled_decay: has_more_state }, &[state(3), rest].concat());
            check(Composite::Sgd { nesterov: has_more_state }, &[state(2), vec![settings(&[1, 1, 0, 1])]].concat());
        }
    }
}
