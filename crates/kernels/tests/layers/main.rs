//! The threaded `f32` kernels against naive loops in `f64`.

mod attention;
#[path = "../guarded/mod.rs"]
mod guarded;
mod norm;
mod optimizer;
mod softmax;

use std::sync::Mutex;

use pelton_runtime::pool;

/// Around the edges of each vector, and of a chain of vectors.
const WIDTHS: [usize; 14] = [1, 3, 4, 7, 8, 10, 15, 16, 17, 65, 128, 255, 257, 1030];

/// Reproducible numbers from -1 to 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// Has a kernel fill outputs of the given lengths, and checks that the thread count does not change a bit of them.
fn outputs<const N: usize>(lens: [usize; N], kernel: impl Fn([&mut [f32]; N])) -> [Vec<f32>; N] {
    static THREAD_COUNT: Mutex<()> = Mutex::new(());
    let _ours = pelton_runtime::sync::lock(&THREAD_COUNT);
    let [alone, together] = [(1, f32::NAN), (3, 7.0)].map(|(threads, garbage)| {
        pool::set_threads(threads);
        let mut outputs = lens.map(|len| vec![garbage; len]);
        kernel(outputs.each_mut().map(Vec::as_mut_slice));
        outputs
    });
    let same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits();
    assert!(alone.iter().flatten().zip(together.iter().flatten()).all(same), "the bits depend on the thread count");
    alone
}

/// The tolerance is a share of the largest exact value, or of one if that is more.
#[track_caller]
fn assert_close(got: &[f32], exact: &[f64], tolerance: f64, what: impl std::fmt::Debug) {
    assert_eq!(got.len(), exact.len(), "{what:?}");
    let largest = exact.iter().filter(|value| value.is_finite()).fold(1.0, |most, value| value.abs().max(most));
    for (at, (got, &exact)) in wide(got).into_iter().zip(exact).enumerate() {
        let agrees = got == exact || (got - exact).abs() <= tolerance * largest || got.is_nan() && exact.is_nan();
        assert!(agrees, "{what:?}: element {at} is {got}, not {exact}");
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The log-softmax of a row, and its log-sum-exp.
fn log_softmax(x: &[f64]) -> (Vec<f64>, f64) {
    let top = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_total = x.iter().map(|x| (x - top).exp()).sum::<f64>().ln();
    (x.iter().map(|x| x - top - log_total).collect(), top + log_total)
}
