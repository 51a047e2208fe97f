//! The transcendental and activation functions against `f64`.

mod guarded;

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use pelton_kernels::{activation, math};

type Unary = unsafe fn(*const f32, *mut f32, usize);
type Binary = unsafe fn(*const f32, *const f32, *mut f32, usize);

#[derive(Clone, Copy)]
enum Kernel {
    Value(Unary),
    Gradient(Binary),
}

impl Kernel {
    /// A gradient is given `grad` everywhere.
    fn run(self, x: &[f32], grad: f32) -> Vec<f32> {
        let mut out = x.to_vec();
        let run = out.as_mut_ptr();
        // SAFETY: each run has `x.len()` numbers, and the output is the very same run as an input.
        unsafe {
            match self {
                Self::Value(kernel) => kernel(run, run, x.len()),
                Self::Gradient(kernel) => kernel(vec![grad; x.len()].as_ptr(), run, run, x.len()),
            }
        }
        out
    }
}

struct Case {
    name: &'static str,
    kernel: Kernel,
    exact: fn(f64) -> f64,
    ulps: f64,
    /// For arguments below this, the bound is `absolute` instead.
    relative_from: f32,
    absolute: f64,
}

impl Case {
    fn absolute_below(self, relative_from: f32, absolute: f64) -> Self {
        Self { relative_from, absolute, ..self }
    }
}

macro_rules! case {
    ($kind:ident($kernel:path), $exact:expr, $ulps:expr) => {
        Case {
            name: stringify!($kernel),
            kernel: Kernel::$kind($kernel),
            exact: $exact,
            ulps: $ulps,
            relative_from: f32::NEG_INFINITY,
            absolute: 0.0,
        }
    };
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * libm::erfc(-x * FRAC_1_SQRT_2)
}

fn gelu_tanh_angle(x: f64) -> f64 {
    (2.0 / PI).sqrt() * (x + 0.044715 * x * x * x)
}

fn gelu_tanh_slope(x: f64) -> f64 {
    let tanh = gelu_tanh_angle(x).tanh();
    0.5 * (1.0 + tanh) + 0.5 * x * (1.0 - tanh * tanh) * (2.0 / PI).sqrt() * (1.0 + 3.0 * 0.044715 * x * x)
}

fn cases() -> Vec<Case> {
    let gelu_slope = |x: f64| normal_cdf(x) + x * (-0.5 * x * x).exp() / (2.0 * PI).sqrt();
    let silu_slope = |x| sigmoid(x) * (1.0 + x * sigmoid(-x));
    vec![
        case!(Value(math::exp), f64::exp, 1.5),
        case!(Value(math::expm1), f64::exp_m1, 2.0),
        case!(Value(math::log), f64::ln, 1.5),
        case!(Value(math::log1p), f64::ln_1p, 1.5),
        case!(Value(math::tanh), f64::tanh, 1.5),
        case!(Value(math::erf), libm::erf, 1.5),
        case!(Value(math::sin), f64::sin, 3.0),
        case!(Value(math::cos), f64::cos, 3.0),
        case!(Value(activation::relu), |x| if x < 0.0 { 0.0 } else { x }, 0.0),
        case!(Value(activation::sigmoid), sigmoid, 3.5),
        case!(Value(activation::silu), |x| x * sigmoid(x), 4.5).absolute_below(-87.0, 2e-43),
        case!(Value(activation::gelu), |x| x * normal_cdf(x), 9.0).absolute_below(-1.0, 1e-7),
        case!(Value(activation::gelu_tanh), |x| 0.5 * x * (1.0 + gelu_tanh_angle(x).tanh()), 5.0)
            .absolute_below(-1.0, 1e-7),
        case!(Gradient(activation::relu_grad), |y| if y <= 0.0 { 0.0 } else { 1.0 }, 0.0),
        case!(Gradient(activation::sigmoid_grad), |y| y * (1.0 - y), 1.5),
        case!(Gradient(activation::tanh_grad), |y| 1.0 - y * y, 2.0),
        case!(Gradient(activation::silu_grad), silu_slope, 0.0).absolute_below(f32::INFINITY, 3e-7),
        case!(Gradient(activation::gelu_grad), gelu_slope, 0.0).absolute_below(f32::INFINITY, 3e-7),
        case!(Gradient(activation::gelu_tanh_grad), gelu_tanh_slope, 0.0).absolute_below(f32::INFINITY, 3e-7),
    ]
}

fn ulp(exact: f64) -> f64 {
    let binade = f64::from_bits(exact.abs().to_bits() >> 52 << 52);
    binade.max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON)
}

/// Checks each function at the arguments, and prints its worst errors.
fn check_bounds(arguments: &[f32]) {
    let mut broken = Vec::new();
    for case in cases() {
        let (mut relative, mut absolute) = ((0.0, 0.0), (0.0, 0.0));
        for (&x, got) in arguments.iter().zip(case.kernel.run(arguments, 1.0)) {
            let exact = (case.exact)(x.into());
            if got.is_nan() || exact.is_nan() {
                assert_eq!(got.is_nan(), exact.is_nan(), "{}({x:e}) is {got:e}", case.name);
            } else if got.is_finite() || got != exact as f32 {
                let (worst, unit) =
                    if x < case.relative_from { (&mut absolute, 1.0) } else { (&mut relative, ulp(exact)) };
                let error = (f64::from(got) - exact).abs() / unit;
                if error > worst.0 || error.is_nan() {
                    *worst = (error, x);
                }
            }
        }
        let ((ulps, at), (distance, far_at)) = (relative, absolute);
        let report = format!("{}: {ulps:.2} ULPs at {at:e}; absolute {distance:.2e} at {far_at:e}", case.name);
        println!("{report}");
        if !(ulps <= case.ulps && distance <= case.absolute) {
            broken.push(report);
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// Every `stride`th float, and thirty times as many from 1/8 to 128, where the errors peak.
fn sweep(stride: usize) -> Vec<f32> {
    let moderate = (0.125f32.to_bits()..128f32.to_bits()).step_by(stride / 30).flat_map(|bits| [bits, bits | 1 << 31]);
    (0..=u32::MAX).step_by(stride).chain(moderate).map(f32::from_bits).collect()
}

#[test]
fn errors_stay_within_the_stated_bounds() {
    check_bounds(&sweep(60_031));
}

#[test]
#[ignore = "a measurement: run it with --ignored --nocapture"]
fn dense_sweep() {
    check_bounds(&sweep(937));
}

#[test]
fn edges_stay_within_the_stated_bounds() {
    let thresholds =
        [0.0, f32::MIN_POSITIVE, 0.625, 1.0, 4.0, 10.0, 87.0, 88.722_84, 103.972_08, 8192.0, 131_072.0, f32::MAX];
    // The floats nearest to multiples of π/2 are the hardest for sine and cosine.
    let turns = (1..90_000).map(|n| (f64::from(n) * PI / 2.0) as f32);
    let near = thresholds.into_iter().flat_map(|x| [x.next_down(), x, x.next_up()]);
    check_bounds(&near.flat_map(|x| [x, -x]).chain(turns).chain([f32::NAN]).collect::<Vec<_>>());
}

#[test]
fn zeros_keep_their_sign() {
    for case in cases().into_iter().filter(|case| matches!(case.kernel, Kernel::Value(_))) {
        for zero in [0.0f32, -0.0] {
            let exact = (case.exact)(zero.into()) as f32;
            assert_eq!(case.kernel.run(&[zero], 1.0)[0].to_bits(), exact.to_bits(), "{}({zero})", case.name);
        }
    }
}

#[test]
fn a_result_depends_on_neither_position_nor_neighbours() {
    let x: Vec<f32> = (0..37).map(|i| if i == 20 { 3e9 } else { 0.37 * i as f32 - 5.0 }).collect();
    for case in cases() {
        let alone: Vec<u32> = x.iter().map(|&x| case.kernel.run(&[x], 1.0)[0].to_bits()).collect();
        for start in 0..=x.len() {
            let together: Vec<u32> = case.kernel.run(&x[start..], 1.0).into_iter().map(f32::to_bits).collect();
            assert_eq!(together, alone[start..], "{}", case.name);
        }
    }
}

#[test]
fn gradients_scale_with_the_incoming_gradient() {
    let x = [-2.5, -0.3, 0.4, 3.0];
    for case in cases().into_iter().filter(|case| matches!(case.kernel, Kernel::Gradient(_))) {
        let scaled: Vec<f32> = case.kernel.run(&x, 1.0).iter().map(|slope| slope * -4.0).collect();
        assert_eq!(case.kernel.run(&x, -4.0), scaled, "{}", case.name);
    }
}
