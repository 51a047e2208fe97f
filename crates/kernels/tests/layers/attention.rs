use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use pelton_gemm::formats::Pair;
use pelton_kernels::attention::{Attention, Dropout, Gradients, Heads, Mask, Sizes};
use pelton_kernels::random::{Sample, Stream};

use crate::{assert_close, dot, log_softmax, noise, outputs, wide};

const DROPOUT: Dropout = Dropout { stream: Stream { key: 5, offset: 8 }, kept: 0.75 };

fn sizes([batch, heads, queries, keys, key_width, value_width]: [usize; 6]) -> Sizes {
    Sizes { batch, heads, queries, keys, key_width, value_width }
}

/// The strides of memory in the order `(batch, position, head, width)`, where rows take `pitch` elements.
fn interleaved(heads: usize, positions: usize, pitch: usize) -> [usize; 4] {
    [positions * heads * pitch, pitch, heads * pitch, 1]
}

/// The result, the log-sum-exp, and the gradients of query, key and value.
fn exact(attention: &Attention, grad: Heads) -> [Vec<f64>; 5] {
    let Sizes { batch, heads, queries, keys, key_width, value_width } = attention.sizes;
    let lens = [queries * value_width, queries, queries * key_width, keys * key_width, keys * value_width];
    let mut outputs = lens.map(|len| vec![0.0; batch * heads * len]);
    let [result, saved, query_grad, key_grad, value_grad] = &mut outputs;
    let scale = f64::from(attention.scale);
    let mut factors = vec![1.0; batch * heads * queries * keys];
    if let Some(Dropout { stream, kept }) = attention.dropout {
        f32::uniform(stream, &mut factors);
        factors.iter_mut().for_each(|factor| *factor = if *factor < kept { 1.0 / kept } else { 0.0 });
    }
    for (item, head) in (0..batch * heads).map(|index| (index / heads, index % heads)) {
        let offset = |strides: [usize; 4], row: usize, col: usize| -> usize {
            [item, head, row, col].iter().zip(strides).map(|(at, stride)| at * stride).sum()
        };
        let rows = |of: Heads, count: usize, width: usize| -> Vec<Vec<f64>> {
            let at = |row, col| of.data[offset(of.strides, row, col)];
            (0..count).map(|row| wide(&(0..width).map(|col| at(row, col)).collect::<Vec<_>>())).collect()
        };
        let add = |to: &mut [f64], positions: usize, position: usize, factor: f64, row: &[f64]| {
            let to = &mut to[((item * positions + position) * heads + head) * row.len()..];
            to.iter_mut().zip(row).for_each(|(to, term)| *to += factor * term);
        };
        let (query, key) = (rows(attention.query, queries, key_width), rows(attention.key, keys, key_width));
        let (value, grad) = (rows(attention.value, keys, value_width), rows(grad, queries, value_width));
        for i in 0..queries {
            let seen = if attention.causal { keys.min(i + 1) } else { keys };
            // Each score, and its derivative by the product.
            let score = |j: usize| {
                attention.masks.iter().fold((scale * dot(&query[i], &key[j]), scale), |(score, slope), mask| match mask
                {
                    Mask::Band(_) => unreachable!("the tests of the composites check bands"),
                    Mask::Added(addends) => (score + f64::from(addends.data[offset(addends.strides, i, j)]), slope),
                    Mask::Selecting { visible, .. } if visible.data[offset(visible.strides, i, j)] != 0 => {
                        (score, slope)
                    }
                    Mask::Selecting { fill, .. } => (f64::from(*fill), 0.0),
                })
            };
            let (scores, slopes): (Vec<_>, Vec<_>) = (0..seen).map(score).unzip();
            let factors = wide(&factors[((item * heads + head) * queries + i) * keys..][..keys]);
            let saved = &mut saved[(item * heads + head) * queries + i];
            if scores.iter().all(|&score| score == f64::NEG_INFINITY) {
                *saved = f64::NEG_INFINITY;
                continue;
            }
            let (logs, log_sum_exp) = log_softmax(&scores);
            *saved = log_sum_exp;
            let weights: Vec<_> = logs.iter().map(|log| log.exp()).collect();
            let weight_grads: Vec<_> =
                value.iter().zip(&factors).map(|(value, by)| by * dot(&grad[i], value)).collect();
            let expected = dot(&weights, &weight_grads);
            for j in 0..seen {
                let product_grad = slopes[j] * weights[j] * (weight_grads[j] - expected);
                add(result, queries, i, factors[j] * weights[j], &value[j]);
                add(query_grad, queries, i, product_grad, &key[j]);
                add(key_grad, keys, j, product_grad, &query[i]);
                add(value_grad, keys, j, factors[j] * weights[j], &grad[i]);
            }
        }
    }
    outputs
}

/// The queries are a view with gaps, the keys are shared among heads, and the values are dense by head.
fn check(sizes: Sizes, causal: bool, masks: &[Mask], dropout: Option<Dropout>) {
    let Sizes { batch, heads, queries, keys, key_width, value_width } = sizes;
    let len = batch * heads * queries.max(keys) * (key_width.max(value_width) + 3);
    let data = [1, 2, 3, 4].map(|seed| noise(seed, len));
    let result_strides = interleaved(heads, queries, value_width);
    let attention = Attention {
        sizes,
        query: Heads { data: &data[0], strides: interleaved(heads, queries, key_width + 3) },
        key: Heads { data: &data[1], strides: [keys * key_width, 0, key_width, 1] },
        value: Heads { data: &data[2], strides: [heads * keys * value_width, keys * value_width, value_width, 1] },
        masks,
        dropout,
        scale: 4.0 / (key_width.max(1) as f32).sqrt(),
        causal,
    };
    let grad = Heads { data: &data[3], strides: result_strides };
    let exact = exact(&attention, grad);
    let [result_len, saved_len, grad_lens @ ..] = exact.each_ref().map(Vec::len);
    let [result, saved] = outputs([result_len, saved_len], |[result, saved]| attention.forward(result, saved).unwrap());
    let grads = outputs(grad_lens, |[query, key, value]| {
        let result = Heads { data: &result, strides: result_strides };
        attention.backward(grad, result, &saved, Gradients { query, key, value }).unwrap();
    });
    for (output, (got, exact)) in [result, saved].iter().chain(&grads).zip(&exact).enumerate() {
        assert_close(got, exact, 5e-6, (sizes, causal, output));
    }
}

#[test]
fn matches_around_the_edges_of_strips_blocks_and_tiles() {
    let shapes = [
        [3, 4, 64, 64, 32, 32],
        [2, 3, 1, 1, 1, 1],
        [2, 2, 1, 300, 64, 64],
        [1, 2, 4, 70, 16, 5],
        [2, 2, 5, 17, 3, 20],
        [1, 2, 33, 31, 17, 15],
        [1, 2, 129, 200, 72, 8],
        [1, 1, 300, 65, 8, 130],
        [1, 1, 257, 257, 8, 8],
        [1, 2, 530, 530, 4, 100],
    ];
    for shape in shapes {
        check(sizes(shape), false, &[], None);
        check(sizes(shape), true, &[], None);
        check(sizes(shape), shape[2] % 2 == 0, &[], Some(DROPOUT));
    }
}

/// The same in pairs of bfloat16, which only some processors' products take, but every instruction set can run.
fn check_pairs(sizes: Sizes, causal: bool, dropout: Option<Dropout>) {
    let Sizes { batch, heads, queries, keys, key_width, value_width } = sizes;
    let shapes = [(1, queries, key_width), (2, keys, key_width), (3, keys, value_width), (4, queries, value_width)];
    let strides = shapes.map(|(_, rows, width)| interleaved(heads, rows, width));
    let narrow: [Vec<Pair>; 4] = shapes.map(|(seed, rows, width)| {
        let numbers: Vec<_> = noise(seed, batch * heads * rows * width).into_iter().map(bf16::from_f32).collect();
        numbers.chunks(2).map(|pair| pelton_gemm::formats::Group([pair[0], pair[1]])).collect()
    });
    let widened = |pairs: &[Pair]| cast_slice::<_, bf16>(pairs).iter().map(|x| x.to_f32()).collect::<Vec<_>>();
    let data = narrow.each_ref().map(|pairs| widened(pairs));
    let (masks, scale) = (&[], 4.0 / (key_width as f32).sqrt());
    let [query, key, value, grad] = std::array::from_fn(|at| Heads { data: &data[at], strides: strides[at] });
    let exact = exact(&Attention { sizes, query, key, value, masks, dropout, scale, causal }, grad);

    let halved = |at: usize| Heads { data: &narrow[at], strides: strides[at].map(|stride| stride.div_ceil(2)) };
    let [query, key, value, grad] = std::array::from_fn(halved);
    let attention = Attention { sizes, query, key, value, masks, dropout, scale, causal };
    let [result, saved] = outputs([exact[0].len() / 2, exact[1].len()], |[result, saved]| {
        attention.forward(cast_slice_mut(result), saved).unwrap();
    });
    let grads = outputs([2, 3, 4].map(|at| exact[at].len() / 2), |grads| {
        let ([query, key, value], result) = (grads.map(cast_slice_mut), Heads { data: cast_slice(&result), ..grad });
        attention.backward(grad, result, &saved, Gradients { query, key, value }).unwrap();
    });
    assert_close(&saved, &exact[1], 1e-4, (sizes, causal));
    for (got, at) in [&result].into_iter().chain(&grads).zip([0, 2, 3, 4]) {
        // The weights and the sums are each rounded to eight bits. The gradients of queries and keys are the scale
        // times a difference from the rounded result, so their error has that factor even where they cancel to zero.
        let factor = if matches!(at, 2 | 3) { f64::from(scale).max(1.0) } else { 1.0 };
        assert_close(&widened(cast_slice(got)), &exact[at], 2.0 / 256.0 * factor, (sizes, causal, at));
    }
}

#[test]
fn pairs_match_around_the_edges_of_strips_blocks_and_tiles() {
    let shapes = [
        [3, 4, 64, 64, 32, 32],
        [2, 3, 1, 1, 2, 2],
        [2, 2, 1, 301, 64, 64],
        [2, 2, 5, 17, 6, 20],
        [1, 2, 129, 200, 72, 8],
        [1, 1, 301, 65, 8, 130],
        [1, 8, 531, 531, 4, 6],
        [1, 1, 21, 2101, 8, 8],
    ];
    for shape in shapes {
        check_pairs(sizes(shape), false, None);
        check_pairs(sizes(shape), true, None);
        check_pairs(sizes(shape), shape[2] % 2 == 0, Some(DROPOUT));
    }
}

#[test]
fn any_size_may_be_zero() {
    for axis in 0..6 {
        let mut shape = [2, 2, 7, 9, 3, 5];
        shape[axis] = 0;
        check(sizes(shape), axis % 2 == 0, &[], (axis > 2).then_some(DROPOUT));
    }
}

#[test]
fn masks_broadcast_and_may_hide_whole_rows_or_tiles() {
    let (queries, keys) = (37, 150);
    let mut data = noise(5, 4 * queries * keys);
    data.iter_mut().filter(|term| **term < -0.5).for_each(|term| *term = f32::NEG_INFINITY);
    data[keys..2 * keys + 100].fill(f32::NEG_INFINITY);
    let flags: Vec<_> = data.iter().map(|term| u8::from(term.is_finite())).collect();
    let area = queries * keys;
    for strides in [[2 * area, area, keys, 1], [0, 0, keys, 1], [keys, 0, 0, 1], [0, area, 1, queries], [0, 0, 1, 0]] {
        for causal in [false, true] {
            check(sizes([2, 2, queries, keys, 100, 6]), causal, &[Mask::Added(Heads { data: &data, strides })], None);
        }
        let selecting = |fill| Mask::Selecting { visible: Heads { data: &flags, strides }, fill };
        let bias = Mask::Added(Heads { data: &data[3 * keys..], strides: [0, 0, 0, 1] });
        for masks in [&[selecting(f32::NEG_INFINITY)][..], &[bias, selecting(-1e9)], &[selecting(-1.0), bias]] {
            check(sizes([2, 2, queries, keys, 100, 6]), false, masks, Some(DROPOUT));
        }
    }
}

#[test]
fn a_row_under_the_lowest_finite_mask_has_even_weights() {
    let data = [0.0, f32::MIN, 0.0, f32::NEG_INFINITY, 0.0];
    check(sizes([1, 2, 5, 9, 4, 4]), false, &[Mask::Added(Heads { data: &data, strides: [0, 0, 1, 0] })], None);
}
