//! The approximations, one vector at a time. Each polynomial is a minimax fit on the interval that its comment names,
//! with its coefficients in rising order.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use pelton_simd::{MOST_LANES, ROUNDER, Vector};

/// ln 2 in two parts. The first is short, so that its product with any exponent is exact.
const LN_2: [f32; 2] = [0.693_176_27, -2.908_897_1e-5];
/// π/2 in parts of 11 bits, and the rest.
const HALF_PI: [f32; 5] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_283e-12, 6.123_234e-17];

/// Below this, `e^x` rounds to zero.
pub const EXP_UNDERFLOW: f32 = -104.0;
/// From this up, `e^x` is a normal number.
pub const EXP_NORMAL: f32 = -87.0;
const EXP_OVERFLOW: f32 = 89.0;

#[inline(always)]
pub fn polynomial<V: Vector, const TERMS: usize>(x: V, coefficients: [f32; TERMS]) -> V {
    let mut sum = V::splat(coefficients[TERMS - 1]);
    for power in (0..TERMS - 1).rev() {
        sum = sum.mul_add(x, V::splat(coefficients[power]));
    }
    sum
}

/// Splits `x` into `n ln 2 + r`, with a whole `n` and `|r| <= 0.347`. The last result is `2^n`, if that is normal.
#[inline(always)]
fn split_by_ln_2<V: Vector>(x: V) -> (V, V, V) {
    let bias = V::splat(ROUNDER + 127.0);
    let biased = x.mul_add(V::splat(LOG2_E), bias);
    let n = biased - bias;
    (n, n.mul_add(V::splat(-LN_2[1]), n.mul_add(V::splat(-LN_2[0]), x)), biased.shift_left(23))
}

/// `|r|` up to 0.347
const EXP_NEAR_ZERO: [f32; 7] = [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_274, 0.008_368_68, 0.001_382_009_9];

/// `e^x` for `x` from `EXP_NORMAL` to its negative, or NaN.
#[inline(always)]
fn moderate_exp<V: Vector>(x: V) -> V {
    let (_, r, scale) = split_by_ln_2(x);
    polynomial(r, EXP_NEAR_ZERO) * scale
}

/// `e^x`, and zero below `floor`. Those lanes are set aside rather than left to underflow, which costs Intel processors
/// over a hundred cycles. `x` is at most `EXP_OVERFLOW` and, with a floor from `EXP_NORMAL` up, at most its negative.
#[inline(always)]
pub fn exp_above<V: Vector>(x: V, floor: f32) -> V {
    let low = x.lt(V::splat(floor));
    if floor >= EXP_NORMAL {
        return V::select(low, V::zero(), moderate_exp(V::splat(floor).max(x)));
    }
    let (n, r, _) = split_by_ln_2(V::select(low, V::zero(), x));
    V::select(low, V::zero(), polynomial(r, EXP_NEAR_ZERO).times_two_to(n))
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    exp_above(V::splat(EXP_OVERFLOW).min(x), EXP_UNDERFLOW)
}

#[inline(always)]
pub fn expm1<V: Vector>(x: V) -> V {
    let (n, r, _) = split_by_ln_2(V::splat(-20.0).max(V::splat(EXP_OVERFLOW).min(x)));
    let curve = polynomial(r, [0.5, 0.166_666_66, 0.041_666_493, 0.008_333_544, 0.001_393_233_4, 0.000_197_633_62]);
    let small = (r * r).mul_add(curve, r);
    // Half of the result is formed first, because 2^n may overflow where the result does not.
    let half_scale = V::splat(0.5).times_two_to(n);
    let half = small.mul_add(half_scale, half_scale - V::splat(0.5));
    V::select(x.abs().lt(V::splat(f32::EPSILON / 8.0)), x, half + half)
}

/// `log(x) + correction`, where the correction is far smaller than one.
#[inline(always)]
fn log_plus<V: Vector>(x: V, correction: V) -> V {
    const ROOT_HALF: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    const TWO_TO_23: f32 = (1 << 23) as f32;

    // x = 2^n (1 + f), with 1 + f from √½ to √2.
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let normal = V::select(subnormal, x * V::splat(TWO_TO_23), x);
    let shifted = normal.add_bits(V::from_bits(1f32.to_bits() - ROOT_HALF));
    let bias = V::select(subnormal, V::splat(TWO_TO_23 + 150.0), V::splat(TWO_TO_23 + 127.0));
    let n = (shifted.shift_right(23) | V::splat(TWO_TO_23)) - bias;
    let f = (shifted & V::from_bits((1 << 23) - 1)).add_bits(V::from_bits(ROOT_HALF)) - V::splat(1.0);

    #[rustfmt::skip]
    let curve = polynomial(f, [
        -0.499_999_88, 0.333_333_25, -0.250_016, 0.200_019_99, -0.166_087_57, 0.141_812_65, -0.132_448_39,
        0.129_081_73, -0.076_219_074,
    ]);
    let small = (f * f).mul_add(curve, n.mul_add(V::splat(LN_2[1]), correction));
    let result = n.mul_add(V::splat(LN_2[0]), f + small);

    let result = V::select(x.lt(V::splat(f32::INFINITY)), result, x);
    let result = V::select(x.lt(V::zero()), V::splat(f32::NAN), result);
    V::select(x.eq(V::zero()), V::splat(f32::NEG_INFINITY), result)
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    log_plus(x, V::zero())
}

#[inline(always)]
pub fn log1p<V: Vector>(x: V) -> V {
    let sum = x + V::splat(1.0);
    let lost = x - (sum - V::splat(1.0));
    V::select(x.eq(V::zero()), x, log_plus(sum, lost / sum))
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let (one, a) = (V::splat(1.0), V::splat(10.0).min(x.abs()));
    let square = a * a;
    // a below 0.625
    let curve = polynomial(square, [-0.333_332_8, 0.133_314_1, -0.053_737_14, 0.020_630_825, -0.005_695_813]);
    let near = (square * curve).mul_add(a, a);
    let far = one - V::splat(2.0) / (moderate_exp(a + a) + one);
    V::select(a.lt(V::splat(0.625)), near, far) | x.sign_bit()
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    let (one, a) = (V::splat(1.0), V::splat(4.0).min(x.abs()));
    // a below 1
    #[rustfmt::skip]
    let near = polynomial(a * a, [
        0.128_379_17, -0.376_126_26, 0.112_835_79, -0.026_853_347, 0.005_187_162, -0.000_799_785_3, 7.806_903e-5,
    ]);
    // log(1 - erf a), for a from 1 to 4
    #[rustfmt::skip]
    let far = polynomial(a - one, [
        -1.849_605_6, -2.638_963, -0.843_168_7, -0.041_279_294, 0.009_484_529_5, -0.001_506_127_5, 9.696_987_4e-5,
    ]);
    V::select(a.lt(one), near.mul_add(a, a), one - moderate_exp(far)) | x.sign_bit()
}

/// `sin(a + quarter_turns * π/2)`, for `a` from zero to the limit in `with_huge`.
#[inline(always)]
fn turned_sine<V: Vector>(a: V, quarter_turns: f32) -> V {
    let rounded = a.mul_add(V::splat(FRAC_2_PI), V::splat(ROUNDER));
    let n = rounded - V::splat(ROUNDER);
    let mut r = a;
    for part in HALF_PI {
        r = n.mul_add(V::splat(-part), r);
    }
    // |r| up to 0.79
    let square = r * r;
    let sine =
        (r * square).mul_add(polynomial(square, [-0.166_666_67, 0.008_333_379, -1.985_303_7e-4, 2.831_889_6e-6]), r);
    let cosine = polynomial(square, [1.0, -0.5, 0.041_666_646, -0.001_388_730_1, 2.443_066_1e-5]);

    let quadrant = rounded + V::splat(quarter_turns);
    let even = quadrant.shift_left(31).shift_right(1).eq(V::zero());
    V::select(even, sine, cosine) ^ quadrant.shift_left(30).sign_bit()
}

/// `result`, except that lanes of `x` too large for the parts of π/2 take `exact`.
#[inline(always)]
fn with_huge<V: Vector>(x: V, result: V, exact: fn(f64) -> f64) -> V {
    let moderate = x.abs().lt(V::splat(if V::FUSED { 131_072.0 } else { 8192.0 }));
    if V::all(moderate) {
        return result;
    }
    let mut lanes = [0.0; 4 * MOST_LANES];
    x.store(&mut lanes);
    one_by_one(&mut lanes[..V::LANES], exact);
    V::select(moderate, result, V::load(&lanes))
}

#[cold]
#[inline(never)]
fn one_by_one(lanes: &mut [f32], exact: fn(f64) -> f64) {
    lanes.iter_mut().for_each(|lane| *lane = exact(f64::from(*lane)) as f32);
}

#[inline(always)]
pub fn sin<V: Vector>(x: V) -> V {
    with_huge(x, turned_sine(x.abs(), 0.0) ^ x.sign_bit(), f64::sin)
}

#[inline(always)]
pub fn cos<V: Vector>(x: V) -> V {
    with_huge(x, turned_sine(x.abs(), 1.0), f64::cos)
}
