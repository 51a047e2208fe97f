// Powers and logarithms of float32 in fixed point. A power needs more digits of the logarithm than float32 has, and
// pairs of floats do not survive a compiler that regroups sums. The spare digits also make `3^2` and `log10(1000)`
// exact. "Qn" is a whole number that counts units of 2^-n.

// `a * b + c`, all in Q32.
fn s_fixed_step(a: u32, b: u32, c: u32) -> u32 {
    return u32((u64(a) * u64(b)) >> 32u) + c;
}

// `log2 |x|` in Q55, for a finite `x` other than zero.
fn s_fixed_log2(x: f32) -> i64 {
    const TWO_OVER_LN_2_Q55 = 0x171547652b82fe1lu;
    const ONE_Q24 = 1 << 24u;
    let centered = s_centered(x);
    let factor = i32(centered.factor * 0x1p24f);
    // ln(factor) = 2 atanh(s), with s = (factor - 1) / (factor + 1). This is its size, in Q64.
    let distance = u32(abs(factor - ONE_Q24));
    let spare = countLeadingZeros(distance | 1u);
    let s = ((u64(distance << spare) << 32u) / u64(u32(factor + ONE_Q24))) << (32u - spare);
    let short = u32(s >> 32u);
    let z = s_fixed_step(short, short, 0u);
    let curve = s_fixed_step(z, s_fixed_step(z, s_fixed_step(z, 0x1ddcf66du, 0x248b881cu), 0x33333d6cu), 0x55555553u);
    let size = bitcast<i64>(s_high_product(s + u64(short) * u64(s_fixed_step(z, curve, 0u)), TWO_OVER_LN_2_Q55));
    return (i64(centered.power) << 55u) + select(size, -size, factor < ONE_Q24);
}

// The bits of the float nearest to `2^t`, for `t` in Q32.
fn s_fixed_exp2(t: i64) -> u32 {
    let f = u32(bitcast<u64>(t));
    let tail = s_fixed_step(f, s_fixed_step(f, s_fixed_step(f, 0x15bd3u, 0x99317u), 0x57bf1au), 0x2763464u);
    // (2^f - 1) / f, which may reach 1, without its constant term
    let rise = s_fixed_step(f, s_fixed_step(f, s_fixed_step(f, tail, 0xe3589f8u), 0x3d7f7ba6u), 0u);
    let excess = (u64(f) * (u64(rise) + 0xb17217f9)) >> 34u;
    return s_packed_f32((1u << 30u) + u32(excess), i32(t >> 32u) - 30);
}

fn s_log2(x: f32) -> f32 {
    return s_log_with_edges(x, f32(s_fixed_log2(x)) * 0x1p-55f);
}

fn s_log10(x: f32) -> f32 {
    const LOG10_2_Q64 = 0x4d104d427de7fbcclu;
    let binary = s_fixed_log2(x);
    let size = f32(s_high_product(bitcast<u64>(s_abs_i64(binary)), LOG10_2_Q64)) * 0x1p-55f;
    return s_log_with_edges(x, select(size, -size, binary < 0));
}

// The bits of `|x|^y`, where neither is NaN.
fn s_power_size(x: f32, y: f32) -> u32 {
    let logarithm = bitcast<u64>(s_abs_i64(s_fixed_log2(x)));
    let exponent = s_parts_f32(y);
    let product = s_high_product(logarithm, u64(exponent.significand) << 40u);
    let shift = exponent.exponent + 1;
    let t = bitcast<i64>((product << u32(clamp(shift, 0, 63))) >> u32(clamp(-shift, 0, 63)));
    let grows = (s_size_f32(x) > s_ONE) == (s_sign_bit_f32(y) == 0u);
    // Whether `|t|` is below 256, which the range of float32 is well within
    let is_moderate = 64 - i32(s_leading_zeros_u64(product)) + shift <= 40;
    let is_ordinary = is_moderate & (s_size_f32(x) != 0u) & s_is_finite_f32(x);
    return select(select(0u, s_INFINITY, grows), s_fixed_exp2(select(-t, t, grows)), is_ordinary);
}

fn s_pow(x: f32, y: f32) -> f32 {
    let is_whole = s_size_f32(s_trunc_f32(y)) == s_size_f32(y);
    let is_odd = is_whole & s_is_within(y, 0x1p24f) & ((i32(s_limited(y, 0x1p24f)) & 1) != 0);
    let size = select(s_power_size(x, y), s_ONE, s_size_f32(x) == s_ONE);
    let is_undefined = s_either_is_nan_f32(x, y) | ((s_rank_f32(x) < 0) & s_is_finite_f32(x) & !is_whole);
    let result = s_nan_if_f32(is_undefined, s_from_bits_f32(size | select(0u, s_sign_bit_f32(x), is_odd)));
    return select(result, 1.0, (s_size_f32(y) == 0u) | (bitcast<u32>(x) == s_ONE));
}
