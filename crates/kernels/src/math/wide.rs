//! Functions that are worked out in `f64`, without branches, so that the compiler vectorizes their loops.
//!
//! They use no fused multiply-add, and so give the same bits on every instruction set.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2};

use pelton_simd::vectorized;

/// Adding this to a number below 2^51 in magnitude rounds it to a whole one, which lands in the sum's low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// `e^x`, within 1 ULP.
pub fn exp(x: &[f64], out: &mut [f64]) {
    vectorized(
        #[inline(always)]
        || out.iter_mut().zip(x).for_each(|(out, &x)| *out = exponential::<12>(x)),
    );
}

/// `x^y`, within 0.51 ULPs.
pub fn pow(x: &[f32], y: &[f32], out: &mut [f32]) {
    or_else(
        [x, y],
        out,
        f32::powf,
        #[inline(always)]
        |x, y| {
            let power = exponential::<9>(f64::from(y) * logarithm(x.abs().into())) as f32;
            let is_whole = |y: f32| y.trunc() == y;
            let signed = if is_whole(0.5 * y) { power } else { -power };
            let of_negative = if is_whole(y) { signed } else { f32::NAN };
            if x.is_sign_negative() { of_negative } else { power }
        },
    );
}

/// The angle of the point `(x, y)`, within 0.51 ULPs.
pub fn atan2(y: &[f32], x: &[f32], out: &mut [f32]) {
    or_else(
        [y, x],
        out,
        f32::atan2,
        #[inline(always)]
        |y, x| {
            let (rise, run) = (f64::from(y.abs()), f64::from(x.abs()));
            let (short, long) = if rise > run { (run, rise) } else { (rise, run) };
            let is_near_diagonal = short > (SQRT_2 - 1.0) * long;
            let [above, below] = if is_near_diagonal { [short - long, short + long] } else { [short, long] };
            let slope = above / below;
            let angle = slope * odd_series::<12>(-slope * slope) + if is_near_diagonal { FRAC_PI_4 } else { 0.0 };
            let angle = if rise > run { FRAC_PI_2 - angle } else { angle };
            (if x.is_sign_negative() { PI - angle } else { angle } as f32).copysign(y)
        },
    );
}

/// Gives what `quick` gives, and where that is NaN, what `exact` gives: C's answers at the edges.
#[inline(always)]
fn or_else([a, b]: [&[f32]; 2], out: &mut [f32], exact: fn(f32, f32) -> f32, quick: impl Fn(f32, f32) -> f32) {
    let has_gaps = vectorized(
        #[inline(always)]
        || {
            let mut has_gaps = false;
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                *out = quick(a, b);
                has_gaps |= out.is_nan();
            }
            has_gaps
        },
    );
    if has_gaps {
        let gaps = out.iter_mut().zip(a.iter().zip(b)).filter(|(out, _)| out.is_nan());
        gaps.for_each(|(out, (&a, &b))| *out = exact(a, b));
    }
}

/// By Taylor's series, with `TERMS` terms after the linear one.
#[inline(always)]
fn exponential<const TERMS: usize>(x: f64) -> f64 {
    /// Its low bits are zero, so that a multiple of it is exact.
    const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() >> 21 << 21);
    const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;
    let coefficients = const {
        let (mut coefficients, mut at) = ([0.5; TERMS], 1);
        while at < TERMS {
            coefficients[at] = coefficients[at - 1] / (at + 2) as f64;
            at += 1;
        }
        coefficients
    };
    let x = x.clamp(-750.0, 750.0);
    let power = x * LOG2_E + ROUNDER - ROUNDER;
    let (high, low) = (x - power * LN_2_HIGH, power * LN_2_LOW);
    let rest = high - low;
    let near_one = 1.0 + (high + (rest * rest * polynomial(rest, coefficients) - low));
    // Two factors reach subnormals and infinity.
    let two_to = |power: f64| f64::from_bits((power + (ROUNDER + 1023.0)).to_bits() << FRACTION_BITS);
    let half = 0.5 * power + ROUNDER - ROUNDER;
    near_one * two_to(half) * two_to(power - half)
}

/// Of a number that is neither negative nor subnormal, to about 47 bits.
#[inline(always)]
fn logarithm(x: f64) -> f64 {
    let biased = (x.to_bits() + (1f64.to_bits() - FRAC_1_SQRT_2.to_bits())) >> FRACTION_BITS;
    let near_one = f64::from_bits(x.to_bits().wrapping_sub(biased << FRACTION_BITS).wrapping_add(1f64.to_bits()));
    let power = f64::from_bits(ROUNDER.to_bits() | biased) - (ROUNDER + 1023.0);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let finite = power * LN_2 + 2.0 * ratio * odd_series::<9>(ratio * ratio);
    if x == 0.0 {
        f64::NEG_INFINITY
    } else if x < f64::INFINITY {
        finite
    } else {
        x
    }
}

/// `1 + x / 3 + x^2 / 5 + ...`
#[inline(always)]
fn odd_series<const TERMS: usize>(x: f64) -> f64 {
    let coefficients = const {
        let (mut coefficients, mut at) = ([1.0; TERMS], 1);
        while at < TERMS {
            coefficients[at] /= (2 * at + 1) as f64;
            at += 1;
        }
        coefficients
    };
    polynomial(x, coefficients)
}

#[inline(always)]
fn polynomial<const TERMS: usize>(x: f64, coefficients: [f64; TERMS]) -> f64 {
    let mut sum = coefficients[TERMS - 1];
    for at in (0..TERMS - 1).rev() {
        sum = sum * x + coefficients[at];
    }
    sum
}
