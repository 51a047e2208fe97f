// Float16 and bfloat16, each held as the float32 of the same value.

// The bits of 2^-14. Below it, float16 is spaced by 2^-24.
const s_LEAST_NORMAL_FLOAT16 = 0x38800000u;

// The bits of 65504.
const s_GREATEST_FLOAT16 = 0x477fe000u;

// The bits with the lowest `dropped` of them rounded away, to nearest even.
fn s_shortened(bits: u32, dropped: u32) -> u32 {
    let mask = (1u << dropped) - 1u;
    return (bits + (mask >> 1u) + ((bits >> dropped) & 1u)) & ~mask;
}

fn s_nearest_bfloat16(x: f32) -> f32 {
    return s_nan_if_f32(s_is_nan_f32(x), s_from_bits_f32(s_shortened(bitcast<u32>(x), 16u)));
}

fn s_nearest_float16(x: f32) -> f32 {
    let normal = s_shortened(s_size_f32(x), 13u);
    let subnormal = bitcast<u32>(round(abs(x) * 0x1p24f) * 0x1p-24f);
    let finite = select(normal, subnormal, s_size_f32(x) < s_LEAST_NORMAL_FLOAT16);
    let size = select(finite, s_INFINITY, normal > s_GREATEST_FLOAT16);
    return s_nan_if_f32(s_is_nan_f32(x), s_from_bits_f32(size | s_sign_bit_f32(x)));
}

// From the 16 bits that are in memory.
fn s_from_float16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let wide = select((size << 13u) + (112u << 23u), (size << 13u) | s_INFINITY, size >= 0x7c00u);
    return s_from_bits_f32(select(wide, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u) | ((bits >> 15u) << 31u));
}

fn s_to_float16(x: f32) -> u32 {
    let size = s_size_f32(x);
    let narrow = select((size >> 13u) - (112u << 10u), select(0x7c00u, 0x7e00u, size > s_INFINITY), size >= s_INFINITY);
    return select(narrow, u32(abs(x) * 0x1p24f), size < s_LEAST_NORMAL_FLOAT16) | (s_sign_bit_f32(x) >> 16u);
}

fn s_nextafter_bfloat16(a: f32, b: f32) -> f32 {
    return s_stepped_f32(a, b, 1u << 16u);
}

fn s_nextafter_float16(a: f32, b: f32) -> f32 {
    let next = s_stepped_f32(a, b, 1u << 13u);
    let grows = s_size_f32(next) > s_size_f32(a);
    let subnormal = abs(a) + select(-0x1p-24f, 0x1p-24f, grows);
    let normal = select(s_from_bits_f32(min(s_size_f32(next), s_GREATEST_FLOAT16)), next, grows);
    let moved = s_copysign_f32(select(normal, subnormal, s_size_f32(a) <= s_LEAST_NORMAL_FLOAT16), next);
    return select(s_nearest_float16(moved), next, s_is_nan_f32(next) | (s_rank_f32(a) == s_rank_f32(b)));
}
