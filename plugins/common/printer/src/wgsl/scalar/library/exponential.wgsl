// The exponential function of float32, and those made from it. The polynomials are those of the CPU's kernels, or
// Taylor series.

// Whether `|x|` is below a positive limit, which that of NaN is not.
fn s_is_within(x: f32, limit: f32) -> bool {
    return s_size_f32(x) < bitcast<u32>(limit);
}

// `x` brought within a positive limit. NaN becomes the limit.
fn s_limited(x: f32, limit: f32) -> f32 {
    return s_from_bits_f32(min(s_size_f32(x), bitcast<u32>(limit)) | s_sign_bit_f32(x));
}

// The value of an odd function at `x`, from its value at `|x|`.
fn s_odd(x: f32, value: f32) -> f32 {
    // Those here are as good as `x` near zero, where a device might flush it.
    return select(s_copysign_f32(value, x), x, s_is_within(x, 0x1p-30f) | s_is_nan_f32(x));
}

// `e^x 2^scale` for a small scale. NaN is taken as infinite.
fn s_scaled_exp(x: f32, scale: i32) -> f32 {
    let bounded = s_limited(x, 110.0);
    let n = round(bounded * 1.442695);
    // ln 2 comes in two parts. The first is short, so that its product is exact.
    let r = s_settled(s_settled(bounded - n * 0.69317627) + n * 2.9088971e-5);
    let curve = 0.49999994 + r * (0.16666521 + r * (0.041668274 + r * (0.00836868 + r * 0.0013820099)));
    let power = i32(n) + scale;
    // Half of the power goes straight into the exponent, and the product with the rest overflows or fades as it should.
    return bitcast<f32>(bitcast<i32>(1.0 + r * (1.0 + r * curve)) + ((power >> 1u) << 23u))
        * s_two_to(power - (power >> 1u));
}

fn s_exp(x: f32) -> f32 {
    if s_rank_f32(x) < s_rank_f32(-87.3) {
        // The result is subnormal, and its bits count units of 2^-149.
        return s_nan_if_f32(s_is_nan_f32(x), bitcast<f32>(u32(round(s_scaled_exp(x, 49) * 0x1p100f))));
    }
    return s_nan_if_f32(s_is_nan_f32(x), s_scaled_exp(x, 0));
}

fn s_expm1(x: f32) -> f32 {
    let tail = 1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x * (1.0 / 40320)));
    let series = x + x * x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * tail)));
    return select(select(s_exp(x) - 1.0, series, s_is_within(x, 0.5)), x, s_is_within(x, 0x1p-30f));
}

// `(e^|x| + weight e^-|x|) / 2`. Halving comes first, because `e^|x|` overflows before the result does.
fn s_hyperbolic(x: f32, weight: f32) -> f32 {
    let rising = s_scaled_exp(s_abs_f32(x), -1);
    return rising + 0.25 * weight / s_limited(rising, 0x1p100f);
}

fn s_sinh(x: f32) -> f32 {
    let z = x * x;
    let series = x + x * z * (1.0 / 6 + z * (1.0 / 120 + z * (1.0 / 5040 + z * (1.0 / 362880))));
    return s_odd(x, select(s_hyperbolic(x, -1.0), series, s_is_within(x, 1.0)));
}

fn s_cosh(x: f32) -> f32 {
    return s_nan_if_f32(s_is_nan_f32(x), s_hyperbolic(x, 1.0));
}

fn s_tanh(x: f32) -> f32 {
    let a = abs(s_limited(x, 10.0));
    let z = a * a;
    let near = a + a * z * (-0.3333328 + z * (0.1333141 + z * (-0.05373714 + z * (0.020630825 - z * 0.005695813))));
    return s_odd(x, select(1.0 - 2.0 / (s_scaled_exp(a + a, 0) + 1.0), near, a < 0.625));
}

fn s_erf(x: f32) -> f32 {
    let a = abs(s_limited(x, 4.0));
    let z = a * a;
    let near_tail = -0.026853347 + z * (0.005187162 + z * (-0.0007997853 + z * 7.806903e-5));
    let near = a + a * (0.12837917 + z * (-0.37612626 + z * (0.11283579 + z * near_tail)));
    let t = s_settled(a - 1.0);
    let far_tail = -0.041279294 + t * (0.0094845295 + t * (-0.0015061275 + t * 9.6969874e-5));
    let log_complement = -1.8496056 + t * (-2.638963 + t * (-0.8431687 + t * far_tail));
    let size = select(1.0 - s_scaled_exp(log_complement, 0), near, a < 1.0);
    return s_nan_if_f32(s_is_nan_f32(x), select(s_copysign_f32(size, x), s_multiply_f32(x, 1.1283792), s_is_within(x, 0x1p-30f)));
}
