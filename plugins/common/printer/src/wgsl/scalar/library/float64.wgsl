// Float64 in software, since Metal has none. A number is the u64 of its bits, and every result is correctly rounded.

const s_INFINITY_F64 = 0x7ff0000000000000lu;

fn s_leading_zeros_u64(bits: u64) -> u32 {
    let high = u32(bits >> 32u);
    return select(countLeadingZeros(high), 32u + countLeadingZeros(u32(bits)), high == 0u);
}

// The upper half of a product of 128 bits.
fn s_high_product(a: u64, b: u64) -> u64 {
    const LOW = 0xfffffffflu;
    let first = (a >> 32u) * (b & LOW) + (((a & LOW) * (b & LOW)) >> 32u);
    let second = (a & LOW) * (b >> 32u) + (first & LOW);
    return (a >> 32u) * (b >> 32u) + (first >> 32u) + (second >> 32u);
}

fn s_add_f64(a: u64, b: u64) -> u64 {
    let a_leads = s_size_f64(a) >= s_size_f64(b);
    let larger = select(b, a, a_leads);
    let major = s_parts_f64(larger);
    let minor = s_parts_f64(select(a, b, a_leads));
    let aligned = s_sticky_shift_u64(minor.significand << 9u, u32(major.exponent - minor.exponent));
    let opposed = s_sign_bit_f64(a ^ b) != 0;
    let total = (major.significand << 9u) + select(aligned, 0 - aligned, opposed);
    let sum = s_packed_f64(total, major.exponent - 9) | s_sign_bit_f64(select(larger, a & b, total == 0));
    return select(s_nan_if_f64(a == s_negative_f64(b), larger), sum, s_is_finite_f64(larger));
}

fn s_subtract_f64(a: u64, b: u64) -> u64 {
    return s_add_f64(a, s_negative_f64(b));
}

fn s_multiply_f64(a: u64, b: u64) -> u64 {
    let left = s_parts_f64(a);
    let right = s_parts_f64(b);
    let high = s_high_product(left.significand << 11u, right.significand << 11u);
    let is_exact = ((left.significand * right.significand) << 22u) == 0;
    let finite = s_packed_f64(select(high | 1, high, is_exact), left.exponent + right.exponent + 42);
    let larger = max(s_size_f64(a), s_size_f64(b));
    let has_zero = min(s_size_f64(a), s_size_f64(b)) == 0;
    return select(s_nan_if_f64(has_zero, larger), finite, larger < s_INFINITY_F64) | s_sign_bit_f64(a ^ b);
}

// The quotient of two significands, with a sticky bit. Each step of the long division gives 11 bits.
fn s_quotient_f64(a: u64, b: u64) -> s_Parts_f64 {
    var quotient = 0lu;
    var rest = a;
    for (var step = 0; step < 5; step++) {
        let digit = (rest << 11u) / b;
        rest = (rest << 11u) - digit * b;
        quotient = (quotient << 11u) + digit;
    }
    return s_Parts_f64(2 * quotient + min(rest, 1), -56);
}

// The root of a significand or of its double, with a sticky bit. Each step takes two bits, and gives one.
fn s_root_f64(significand: u64) -> s_Parts_f64 {
    var unread = significand << 10u;
    var root = 0lu;
    var rest = 0lu;
    for (var step = 0; step < 55; step++) {
        rest = (rest << 2u) | (unread >> 62u);
        unread <<= 2u;
        let growth = 4 * root + 1;
        let fits = growth <= rest;
        rest = select(rest, rest - growth, fits);
        root = select(2 * root, 2 * root + 1, fits);
    }
    return s_Parts_f64(2 * root + min(rest, 1), -29);
}

fn s_unsigned_to_f64(n: u64) -> u64 {
    return s_packed_f64(n, 0);
}

fn s_signed_to_f64(n: i64) -> u64 {
    return s_packed_f64(bitcast<u64>(s_abs_i64(n)), 0) | s_sign_bit_f64(bitcast<u64>(n));
}

fn s_widened(x: f32) -> u64 {
    let parts = s_parts_f32(x);
    let size = select(s_INFINITY_F64, s_packed_f64(u64(parts.significand), parts.exponent), s_is_finite_f32(x));
    return s_nan_if_f64(s_is_nan_f32(x), size) | (u64(s_sign_bit_f32(x)) << 32u);
}

// The float32 nearest to the first `digits` bits of the significand, of which the last is sticky.
fn s_narrowed(x: u64, digits: u32) -> f32 {
    let parts = s_parts_f64(x);
    let dropped = 53u - digits;
    let size = s_packed_f32(u32(s_sticky_shift_u64(parts.significand, dropped)), parts.exponent + i32(dropped));
    return s_copysign_f32(s_nan_if_f32(s_is_nan_f64(x), s_from_bits_f32(size)), s_from_bits_f32(u32(x >> 32u)));
}
