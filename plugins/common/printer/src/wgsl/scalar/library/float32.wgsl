// The basic arithmetic of float32. A device may be a few units off in a quotient or a root, so that 6 / 3 need not be
// 2. Here its answer is only an estimate, which the exact residual corrects.

const s_INFINITY = 0x7f800000u;

const s_ONE = 0x3f800000u;

fn s_leading_zeros_u32(bits: u32) -> u32 {
    return countLeadingZeros(bits);
}

// `x` itself, since the limit only changes one NaN into another. But a compiler cannot regroup a sum across it, as it
// otherwise does even with explicit calls of `fma`.
fn s_settled(x: f32) -> f32 {
    return bitcast<f32>(min(bitcast<u32>(x), 0xfffffffeu));
}

// `x 2^100`, for an `x` below 2^-100. A device may take a subnormal number for zero, so this reads its bits.
fn s_magnified(x: f32) -> f32 {
    let size = s_size_f32(x);
    return s_copysign_f32(select(bitcast<f32>(size + (100u << 23u)), f32(size) * 0x1p-49f, size < (1u << 23u)), x);
}

// Beside a number from 2^-100 up, a subnormal one is too small to count.
fn s_add_f32(a: f32, b: f32) -> f32 {
    if max(s_size_f32(a), s_size_f32(b)) - 1u < (27u << 23u) - 1u {
        let sum = s_magnified(a) + s_magnified(b);
        let size = s_size_f32(sum);
        return s_copysign_f32(bitcast<f32>(select(size - (100u << 23u), u32(abs(sum) * 0x1p49f), size < (101u << 23u))), sum);
    }
    return s_settled(a + b);
}

fn s_subtract_f32(a: f32, b: f32) -> f32 {
    // A compiler would take `x - x` to be 0, also where `x` is infinite.
    return s_add_f32(a, s_settled(s_negative_f32(b)));
}

// Where a factor or the product is subnormal, it multiplies the significands.
fn s_multiply_f32(a: f32, b: f32) -> f32 {
    let least = min(s_size_f32(a), s_size_f32(b));
    let most = max(s_size_f32(a), s_size_f32(b));
    if (least != 0u) & ((least < (1u << 23u)) | (least + most < (130u << 23u))) {
        let left = s_parts_f32(a);
        let right = s_parts_f32(b);
        let product = u64(left.significand) * u64(right.significand);
        let size = s_packed_f32(u32(product >> 18u) | u32((product & 0x3ffff) != 0), left.exponent + right.exponent + 18);
        return s_from_bits_f32(select(size, most, most >= s_INFINITY) | (s_sign_bit_f32(a) ^ s_sign_bit_f32(b)));
    }
    return a * b;
}

// The quotient of two significands, with a sticky bit. The products wrap, but their small differences are right.
fn s_quotient_f32(a: u32, b: u32) -> s_Parts_f32 {
    let dividend = i32(a) << 26u;
    let divisor = i32(b);
    let reciprocal = 1.0 / f32(divisor);
    let estimate = i32(f32(i32(a)) * 0x1p26f * reciprocal);
    let nearest = estimate + i32(round(f32(dividend - estimate * divisor) * reciprocal));
    return s_Parts_f32(u32(2 * nearest + sign(dividend - nearest * divisor)), -27);
}

// The root of a significand or of its double, with a sticky bit.
fn s_root_f32(significand: u32) -> s_Parts_f32 {
    let square = i32(significand) << 26u;
    let estimate = i32(sqrt(f32(i32(significand))) * 0x1p13f);
    let nearest = estimate + i32(round(f32(square - estimate * estimate) / f32(max(2 * estimate, 1))));
    return s_Parts_f32(u32(2 * nearest + sign(square - nearest * nearest)), -14);
}

// `2^n`, for `n` from -126 to 127.
fn s_two_to(n: i32) -> f32 {
    return bitcast<f32>((n + 127) << 23u);
}

// It works on the significands, whose squares neither overflow nor vanish.
fn s_hypot(a: f32, b: f32) -> f32 {
    let longer = max(s_size_f32(a), s_size_f32(b));
    let shorter = min(s_size_f32(a), s_size_f32(b));
    let major = s_parts_f32(s_from_bits_f32(longer));
    let minor = s_parts_f32(s_from_bits_f32(shorter));
    let x = f32(major.significand);
    let y = f32(minor.significand) * s_two_to(max(minor.exponent - major.exponent, -60));
    let size = s_packed_f32(u32(s_sqrt_f32(x * x + y * y) * 64.0), major.exponent - 6);
    return s_from_bits_f32(select(select(size, longer, longer >= s_INFINITY), s_INFINITY, shorter == s_INFINITY));
}
