use pelton_kernels::norm::{BatchNorm, Gradients, LayerNorm};

use crate::{WIDTHS, assert_close, noise, outputs, wide};

const EPS: f32 = 1e-5;

/// Any of the norms, in `f64`: element `i` has the statistics of `group(i)`, and the weight of `feature(i)`.
struct Exact {
    y: Vec<f64>,
    mean: Vec<f64>,
    variance: Vec<f64>,
    /// Of `x`, the weight and the bias.
    grads: [Vec<f64>; 3],
}

impl Exact {
    fn new(
        operands: [&[f32]; 4],
        centered: bool,
        group: impl Fn(usize) -> usize,
        feature: impl Fn(usize) -> usize,
    ) -> Self {
        let [x, weight, bias, grad] = operands.map(wide);
        let (len, groups) = (x.len(), group(x.len() - 1) + 1);
        let sums = |count: usize, key: &dyn Fn(usize) -> usize, term: &dyn Fn(usize) -> f64| {
            let mut sums = vec![0.0; count];
            (0..len).for_each(|i| sums[key(i)] += term(i));
            sums
        };
        let means = |term: &dyn Fn(usize) -> f64| sums(groups, &group, &|i| term(i) / (len / groups) as f64);
        let mean = means(&|i| if centered { x[i] } else { 0.0 });
        let variance = means(&|i| (x[i] - mean[group(i)]).powi(2));
        let deviation = |i| (variance[group(i)] + f64::from(EPS)).sqrt();
        let unit = |i: usize| (x[i] - mean[group(i)]) / deviation(i);
        let weighted = |i: usize| grad[i] * weight[feature(i)];
        let (level, slope) = (means(&|i| if centered { weighted(i) } else { 0.0 }), means(&|i| weighted(i) * unit(i)));
        let grads = [
            (0..len).map(|i| (weighted(i) - level[group(i)] - unit(i) * slope[group(i)]) / deviation(i)).collect(),
            sums(weight.len(), &feature, &|i| grad[i] * unit(i)),
            sums(weight.len(), &feature, &|i| grad[i]),
        ];
        let y = (0..len).map(|i| unit(i) * weight[feature(i)] + bias[feature(i)]).collect();
        Self { y, mean, variance, grads }
    }
}

fn layer_forward(norm: LayerNorm, bias: Option<&[f32]>) -> [Vec<f32>; 3] {
    let rows = norm.x.len() / norm.weight.len();
    outputs([norm.x.len(), rows, rows], |[y, mean, rstd]| norm.forward(bias, EPS, y, mean, rstd))
}

fn batch_forward(norm: BatchNorm, bias: Option<&[f32]>) -> [Vec<f32>; 3] {
    let channels = norm.weight.len();
    outputs([norm.x.len(), channels, channels], |[y, mean, variance]| norm.forward(bias, y, mean, variance).unwrap())
}

/// Runs a backward pass both into a new buffer and in place.
fn gradients(grad: &[f32], features: usize, backward: impl Fn(Option<&[f32]>, Gradients)) -> [Vec<f32>; 3] {
    let lens = [grad.len(), features, features];
    let moved = outputs(lens, |[x, weight, bias]| backward(Some(grad), Gradients { x, weight, bias }));
    let [mut x, mut weight, mut bias] = [grad.to_vec(), vec![0.0; features], vec![0.0; features]];
    backward(None, Gradients { x: &mut x, weight: &mut weight, bias: &mut bias });
    assert!([x, weight, bias] == moved);
    moved
}

#[test]
fn layer_and_rms_norm_match_at_every_width() {
    for (width, centered) in WIDTHS.into_iter().chain([500_000]).flat_map(|width| [(width, true), (width, false)]) {
        let len = 40_000usize.next_multiple_of(width);
        let (weight, grad) = (noise(2, width), noise(4, len));
        // Neighbours differ, since a row with next to no variance magnifies any rounding.
        let x: Vec<_> = noise(1, len).iter().enumerate().map(|(i, x)| x + (i % 2 * 3) as f32).collect();
        let bias = if centered { noise(3, width) } else { vec![0.0; width] };
        let exact = Exact::new([&x, &weight, &bias, &grad], centered, |i| i / width, |i| i % width);
        let exact_rstd: Vec<_> = exact.variance.iter().map(|variance| (variance + f64::from(EPS)).powf(-0.5)).collect();

        let norm = LayerNorm { x: &x, weight: &weight, centered };
        let [y, mean, rstd] = layer_forward(norm, centered.then_some(&bias));
        for (got, exact) in [(&y, &exact.y), (&mean, &exact.mean), (&rstd, &exact_rstd)] {
            assert_close(got, exact, 5e-7, (width, centered));
        }
        let grads = gradients(&grad, width, |grad, out| norm.backward(grad, &mean, &rstd, out).unwrap());
        // A row of one has a gradient that cancels, after a division by √eps.
        let tolerance = if width == 1 { 1e-4 } else { 3e-6 };
        grads.iter().zip(&exact.grads).for_each(|(got, exact)| assert_close(got, exact, tolerance, (width, centered)));
    }
}

#[test]
fn batch_norm_matches_in_every_layout() {
    let channels_last = WIDTHS.map(|channels| [50_001 / channels, channels, 1]);
    let others = [[5, 3, 1], [9, 16, 1], [700, 5, 9], [7, 3, 31], [7, 3, 32], [9, 40, 49], [1, 2, 30_001]];
    for shape @ [outer, channels, plane] in channels_last.into_iter().chain(others) {
        let (len, channel) = (outer * channels * plane, |i: usize| i / plane % channels);
        let [weight, bias, grad] = [noise(2, channels), noise(3, channels), noise(4, len)];
        let x: Vec<_> =
            noise(1, len).iter().enumerate().map(|(i, x)| x + bias[channel(i)] + i as f32 / len as f32).collect();
        let exact = Exact::new([&x, &weight, &bias, &grad], true, channel, channel);

        let norm = BatchNorm { x: &x, plane, weight: &weight, eps: EPS };
        let [y, mean, variance] = batch_forward(norm, Some(&bias));
        for (got, exact) in [(&y, &exact.y), (&mean, &exact.mean), (&variance, &exact.variance)] {
            assert_close(got, exact, 5e-7, shape);
        }
        let grads = gradients(&grad, channels, |grad, out| norm.backward(grad, &mean, &variance, out).unwrap());
        grads.iter().zip(&exact.grads).for_each(|(got, exact)| assert_close(got, exact, 3e-6, shape));
    }
}

/// Normalizes `x` as one group, by each traversal.
fn check_group(x: &[f32], exact: &[f64], tolerance: f64) {
    let [y, ..] = layer_forward(LayerNorm { x, weight: &vec![1.0; x.len()], centered: true }, None);
    assert_close(&y, exact, tolerance, "layer");
    for plane in [1, x.len()] {
        let [y, ..] = batch_forward(BatchNorm { x, plane, weight: &[1.0], eps: EPS }, None);
        assert_close(&y, exact, tolerance, plane);
    }
}

#[test]
fn a_large_mean_does_not_drown_the_variance() {
    check_group(&[40000.0, 40001.0, 40002.0, 40003.0], &[-1.3416, -0.4472, 0.4472, 1.3416], 5e-5);
    check_group(&[1234.567; 1000], &[0.0; 1000], 1e-6);
    let mut x: Vec<_> = noise(1, 300_000).iter().map(|x| x + 40000.0).collect();
    for first in [40000.0, 0.0] {
        x[0] = first;
        check_group(&x, &Exact::new([&x, &[1.0], &[0.0], &x], true, |_| 0, |_| 0).y, 1e-6);
    }
}

#[test]
fn gradients_do_not_suffer_from_the_rounding_of_a_large_mean() {
    let x: Vec<_> = noise(1, 100).iter().map(|x| x + 40000.0).collect();
    let (grad, ones): (Vec<_>, _) = (noise(2, 100).iter().map(|grad| grad + 1.0).collect(), [1.0; 100]);
    let check = |got: [Vec<f32>; 3], exact: Exact| {
        got.iter().zip(&exact.grads).for_each(|(got, exact)| assert_close(got, exact, 3e-6, got.len()));
    };
    let norm = LayerNorm { x: &x, weight: &ones, centered: true };
    let [_, mean, rstd] = layer_forward(norm, None);
    let got = gradients(&grad, 100, |grad, out| norm.backward(grad, &mean, &rstd, out).unwrap());
    check(got, Exact::new([&x, &ones, &ones, &grad], true, |_| 0, |i| i));
    for plane in [1, 100] {
        let norm = BatchNorm { x: &x, plane, weight: &[1.0], eps: EPS };
        let [_, mean, variance] = batch_forward(norm, None);
        let got = gradients(&grad, 1, |grad, out| norm.backward(grad, &mean, &variance, out).unwrap());
        check(got, Exact::new([&x, &[1.0], &[0.0], &grad], true, |_| 0, |_| 0));
    }
}

#[test]
fn nan_and_infinity_spoil_their_group() {
    for special in [f32::NAN, f32::INFINITY] {
        let mut x = noise(1, 100);
        x[70] = special;
        check_group(&x, &[f64::NAN; 100], 0.0);
    }
}
