// The natural logarithm of float32, and the functions made from it.

const s_LN_2 = 0.6931472f;

// A positive number as `factor * 2^power`, with the factor from √½ to √2.
struct s_Centered {
    factor: f32,
    power: i32,
}

fn s_centered(x: f32) -> s_Centered {
    const ROOT_HALF = 0x3f3504f3;
    // The bits of a subnormal number count units of 2^-149.
    let is_subnormal = s_size_f32(x) < (1u << 23u);
    let bits = select(i32(s_size_f32(x)), bitcast<i32>(f32(i32(s_size_f32(x)))), is_subnormal);
    let power = (bits - ROOT_HALF) >> 23u;
    return s_Centered(bitcast<f32>(bits - (power << 23u)), select(power, power - 149, is_subnormal));
}

// `ln((1 + f) 2^power)`, for `1 + f` from √½ to √2.
fn s_centered_log(f: f32, power: i32) -> f32 {
    let tail = -0.16608757 + f * (0.14181265 + f * (-0.13244839 + f * (0.12908173 - f * 0.076219074)));
    let curve = -0.49999988 + f * (0.33333325 + f * (-0.250016 + f * (0.20001999 + f * tail)));
    return f32(power) * s_LN_2 + (f + f * f * curve);
}

// The logarithm of `x` in any base, given what it is if `x` is positive and finite.
fn s_log_with_edges(x: f32, ordinary: f32) -> f32 {
    let result = select(select(x, ordinary, s_is_finite_f32(x)), s_negative_f32(s_infinity()), s_size_f32(x) == 0u);
    return s_nan_if_f32(s_rank_f32(x) < 0, result);
}

fn s_infinity() -> f32 {
    return s_from_bits_f32(s_INFINITY);
}

fn s_log(x: f32) -> f32 {
    let centered = s_centered(x);
    return s_log_with_edges(x, s_centered_log(s_settled(centered.factor - 1.0), centered.power));
}

fn s_log1p(x: f32) -> f32 {
    let centered = s_centered(1.0 + x);
    let f = select(centered.factor - 1.0, x, centered.power == 0);
    return select(s_log_with_edges(1.0 + x, s_centered_log(f, centered.power)), x, s_is_within(x, 0x1p-30f));
}

// From here up, asinh and acosh are both `ln(2x)`.
const s_FAR_OUT = 4096.0f;

fn s_asinh(x: f32) -> f32 {
    let a = s_abs_f32(x);
    let is_near = s_is_within(a, s_FAR_OUT);
    let excess = a + a * a / (1.0 + sqrt(1.0 + a * a));
    return s_odd(x, s_log1p(select(a - 1.0, excess, is_near)) + select(s_LN_2, 0.0, is_near));
}

fn s_acosh(x: f32) -> f32 {
    let is_near = s_is_within(x, s_FAR_OUT);
    let t = abs(x - 1.0);
    let result = s_log1p(select(t, t + sqrt(t * (x + 1.0)), is_near)) + select(s_LN_2, 0.0, is_near);
    return s_nan_if_f32(s_rank_f32(x) < i32(s_ONE), result);
}

fn s_atanh(x: f32) -> f32 {
    let a = s_abs_f32(x);
    let size = select(s_infinity(), 0.5 * s_log1p((a + a) / s_settled(1.0 - a)), s_is_within(a, 1.0));
    return s_nan_if_f32(s_size_f32(x) > s_ONE, s_odd(x, size));
}
