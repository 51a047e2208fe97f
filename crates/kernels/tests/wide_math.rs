//! The functions that are worked out in `f64`, against the C library's.

use pelton_kernels::math::wide;

fn arguments() -> Vec<f32> {
    let edges = [0.0, 1e-45, 1e-39, 0.5, 1.0 - f32::EPSILON, 1.0, 2.0, 3.0, 8_388_609.0, 7e8, f32::MAX, f32::INFINITY];
    let anywhere = (0..150).map(|at| f32::from_bits(at * 14_260_001));
    let moderate = (1..250).map(|at| at as f32 * 0.0371);
    edges.into_iter().chain(anywhere).chain(moderate).chain([f32::NAN]).flat_map(|x| [x, -x]).collect()
}

fn check(kernel: fn(&[f32], &[f32], &mut [f32]), exact: fn(f64, f64) -> f64) {
    let all = arguments();
    let mut out = vec![0.0; all.len()];
    for &a in &all {
        kernel(&vec![a; all.len()], &all, &mut out);
        for (&b, &found) in all.iter().zip(&out) {
            let expected = exact(a.into(), b.into());
            let rounded = expected as f32;
            let ulp = f64::from(rounded.abs().next_up() - rounded.abs());
            let is_close = rounded.is_finite() && rounded != 0.0 && (f64::from(found) - expected).abs() <= 0.51 * ulp;
            let is_same = found.to_bits() == rounded.to_bits() || (found.is_nan() && rounded.is_nan());
            assert!(is_same || is_close, "{found}, not {expected}, at {a} and {b}");
        }
    }
}

#[test]
fn pow() {
    check(wide::pow, f64::powf);
}

#[test]
fn atan2() {
    check(wide::atan2, f64::atan2);
}

#[test]
fn exp() {
    let x: Vec<f64> =
        (-80_000..80_000).map(|at| f64::from(at) / 103.7).chain(arguments().into_iter().map(f64::from)).collect();
    let mut out = vec![0.0; x.len()];
    wide::exp(&x, &mut out);
    for (x, found) in x.into_iter().zip(out) {
        let is_close = found.to_bits().abs_diff(x.exp().to_bits()) <= u64::from(x.exp().is_finite() && x != 0.0);
        assert!(if x.is_nan() { found.is_nan() } else { is_close }, "{found}, not {}, at {x}", x.exp());
    }
}
