// Correctly rounded arithmetic, done on whole significands. The placeholders are those of float_bits.wgsl.
//
// A significand with a sticky bit has its lowest bit set if anything was cut off below it, which keeps a number just
// beside a tie from being rounded as the tie.

// The magnitude `significand * 2^exponent`.
struct s_Parts_$T {
    significand: $Bits,
    exponent: i32,
}

// The significand's top bit is at the same place for all numbers but zero, subnormal or not.
fn s_parts_$T(x: $Float) -> s_Parts_$T {
    let size = s_size_$T(x);
    let field = max(size >> $FRACTION, 1);
    let significand = size - ((field - 1) << $FRACTION);
    let shift = s_leading_zeros_$Bits(significand) - ($WIDTH - 1 - $FRACTION);
    return s_Parts_$T(significand << shift, i32(field) - i32(shift) - ($BIAS + $FRACTION));
}

fn s_sticky_shift_$Bits(significand: $Bits, count: u32) -> $Bits {
    let limited = min(count, $WIDTH - 1);
    let kept = significand >> limited;
    return select(kept | 1, kept, (kept << limited) == significand);
}

// The bits of the float nearest to `significand * 2^exponent`.
fn s_packed_$T(significand: $Bits, exponent: i32) -> $Bits {
    let spare = s_leading_zeros_$Bits(significand | 1);
    let field = exponent - i32(spare) + ($WIDTH - 1 + $BIAS);
    let quarters = s_sticky_shift_$Bits(significand << spare, u32(max(1 - field, 0)) + ($WIDTH - 3 - $FRACTION));
    let nearest = (quarters + 1 + ((quarters >> 2u) & 1)) >> 2u;
    // The top bit of a normal number adds the 1 that the field lacks here.
    let size = ($Bits(u32(clamp(field - 1, 0, 2 * $BIAS))) << $FRACTION) + nearest;
    return select(min(size, $INFINITY), $Bits(0), significand == 0);
}

fn s_divide_$T(a: $Float, b: $Float) -> $Float {
    let a_size = s_size_$T(a);
    let b_size = s_size_$T(b);
    let dividend = s_parts_$T(a);
    let divisor = s_parts_$T(b);
    let quotient = s_quotient_$T(dividend.significand, max(divisor.significand, $Bits(1) << $FRACTION));
    var size = s_packed_$T(quotient.significand, quotient.exponent + dividend.exponent - divisor.exponent);
    let vanishes = (a_size == 0) | (b_size == $INFINITY);
    let explodes = (b_size == 0) | (a_size == $INFINITY);
    size = select(select(size, $INFINITY, explodes), $Bits(0), vanishes);
    let quotient_bits = size | (s_sign_bit_$T(a) ^ s_sign_bit_$T(b));
    return s_nan_if_$T(s_either_is_nan_$T(a, b) | (vanishes & explodes), s_from_bits_$T(quotient_bits));
}

fn s_sqrt_$T(x: $Float) -> $Float {
    let parts = s_parts_$T(x);
    let root = s_root_$T(parts.significand << u32(parts.exponent & 1));
    let result = s_from_bits_$T(s_packed_$T(root.significand, root.exponent + (parts.exponent >> 1u)));
    return s_nan_if_$T(s_rank_$T(x) < 0, select(x, result, (s_size_$T(x) != 0) & s_is_finite_$T(x)));
}

// The exact remainder with the sign of the dividend, by long division.
fn s_truncated_remainder_$T(a: $Float, b: $Float) -> $Float {
    let dividend = s_parts_$T(a);
    let divisor = s_parts_$T(b);
    let modulus = max(u64(divisor.significand), 1);
    var rest = u64(dividend.significand);
    var places = select(0, dividend.exponent - divisor.exponent, s_size_$T(b) != 0);
    loop {
        let step = clamp(places, 0, 63 - $FRACTION);
        rest = (rest << u32(step)) % modulus;
        places -= step;
        if places <= 0 { break; }
    }
    let reduced = s_from_bits_$T(s_packed_$T($Bits(rest), divisor.exponent) | s_sign_bit_$T(a));
    let is_undefined = !s_is_finite_$T(a) | s_is_nan_$T(b) | (s_size_$T(b) == 0);
    return s_nan_if_$T(is_undefined, select(reduced, a, s_size_$T(a) < s_size_$T(b)));
}

// Whether rounding the quotient down differs from truncating it.
fn s_wraps_$T(truncated_remainder: $Float, b: $Float) -> bool {
    return (s_size_$T(truncated_remainder) != 0) & (s_sign_bit_$T(truncated_remainder) != s_sign_bit_$T(b));
}

fn s_remainder_$T(a: $Float, b: $Float) -> $Float {
    let rest = s_truncated_remainder_$T(a, b);
    return s_copysign_$T(select(rest, s_add_$T(rest, b), s_wraps_$T(rest, b)), b);
}

fn s_floor_divide_$T(a: $Float, b: $Float) -> $Float {
    let rest = s_truncated_remainder_$T(a, b);
    let by_zero = s_size_$T(b) == 0;
    // The division is exact but for rounding, so the nearest whole number is the quotient.
    let truncated = s_divide_$T(select(s_subtract_$T(a, rest), a, by_zero), b);
    let floored = s_round_$T(select(truncated, s_subtract_$T(truncated, s_from_bits_$T($ONE)), s_wraps_$T(rest, b)));
    return s_from_bits_$T(s_size_$T(floored) | (s_sign_bit_$T(a) ^ s_sign_bit_$T(b)));
}

// The two's complement of the number truncated and limited to `-below..=above`. NaN gives 0.
fn s_to_integer_$T(x: $Float, below: u64, above: u64) -> u64 {
    let power = i32(s_size_$T(x) >> $FRACTION) - $BIAS;
    let top_aligned = (u64(s_size_$T(x)) << (63 - $FRACTION)) | (1lu << 63u);
    let whole = select(top_aligned >> u32(63 - clamp(power, 0, 63)), ~0lu, power > 63);
    let limited = select(min(whole, above), 0 - min(whole, below), s_sign_bit_$T(x) != 0);
    return select(limited, 0lu, (power < 0) | s_is_nan_$T(x));
}
