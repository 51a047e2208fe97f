// What can be read off the bits of a float, or done to them. No compiler's liberties with floats reach these.
// `$T` is f32 or f64, `$Float` holds one, and the constants are bit patterns of the type `$Bits`.

// The bits without the sign. They are ordered as the magnitudes are, with NaN above infinity.
fn s_size_$T(x: $Float) -> $Bits {
    return bitcast<$Bits>(x) & ~$SIGN;
}

fn s_sign_bit_$T(x: $Float) -> $Bits {
    return bitcast<$Bits>(x) & $SIGN;
}

// As a function it also makes NaN and infinity, which a constant expression may not.
fn s_from_bits_$T(bits: $Bits) -> $Float {
    return bitcast<$Float>(bits);
}

fn s_is_nan_$T(x: $Float) -> bool {
    return s_size_$T(x) > $INFINITY;
}

fn s_either_is_nan_$T(a: $Float, b: $Float) -> bool {
    return max(s_size_$T(a), s_size_$T(b)) > $INFINITY;
}

fn s_is_finite_$T(x: $Float) -> bool {
    return s_size_$T(x) < $INFINITY;
}

fn s_nan_if_$T(condition: bool, otherwise: $Float) -> $Float {
    return s_from_bits_$T(select(bitcast<$Bits>(otherwise), $NAN, condition));
}

// An integer that is ordered as the numbers are. Both zeros give 0.
fn s_rank_$T(x: $Float) -> $Signed {
    let size = bitcast<$Signed>(s_size_$T(x));
    return select(size, -size, s_sign_bit_$T(x) != 0);
}

fn s_maximum_$T(a: $Float, b: $Float) -> $Float {
    return s_nan_if_$T(s_either_is_nan_$T(a, b), select(b, a, s_rank_$T(a) > s_rank_$T(b)));
}

fn s_minimum_$T(a: $Float, b: $Float) -> $Float {
    return s_nan_if_$T(s_either_is_nan_$T(a, b), select(b, a, s_rank_$T(a) < s_rank_$T(b)));
}

fn s_negative_$T(x: $Float) -> $Float {
    return s_from_bits_$T(bitcast<$Bits>(x) ^ $SIGN);
}

fn s_abs_$T(x: $Float) -> $Float {
    return s_from_bits_$T(s_size_$T(x));
}

fn s_copysign_$T(size: $Float, model: $Float) -> $Float {
    return s_from_bits_$T(s_size_$T(size) | s_sign_bit_$T(model));
}

fn s_sign_$T(x: $Float) -> $Float {
    let size = s_size_$T(x);
    return s_from_bits_$T(select($ONE | s_sign_bit_$T(x), size, (size == 0) | s_is_nan_$T(x)));
}

// The number whose bits are `step` away from those of `a`, in the direction of `b`.
fn s_stepped_$T(a: $Float, b: $Float, step: $Bits) -> $Float {
    let bits = bitcast<$Bits>(a);
    let grows = (s_rank_$T(b) > s_rank_$T(a)) == (s_rank_$T(a) > 0);
    let next = select(select(bits - step, bits + step, grows), step | s_sign_bit_$T(b), s_size_$T(a) == 0);
    return s_nan_if_$T(s_either_is_nan_$T(a, b), select(s_from_bits_$T(next), b, s_rank_$T(a) == s_rank_$T(b)));
}

fn s_nextafter_$T(a: $Float, b: $Float) -> $Float {
    return s_stepped_$T(a, b, 1);
}

// The bits that stand after the binary point, in a number from 1 up.
fn s_fraction_mask_$T(x: $Float) -> $Bits {
    let count = clamp($BIAS + $FRACTION - i32(s_size_$T(x) >> $FRACTION), 0, $FRACTION);
    return ($Bits(1) << u32(count)) - 1;
}

// A whole number with the sign of `x`. Its size is 0 up to `last_zero`, and otherwise what adding `carry` to the bits
// leaves before the point.
fn s_whole_$T(x: $Float, carry: $Bits, last_zero: $Bits) -> $Float {
    let size = s_size_$T(x);
    let whole = (size + carry) & ~s_fraction_mask_$T(x);
    return s_from_bits_$T(select($Bits(0), select(whole, $ONE, size < $ONE), size > last_zero) | s_sign_bit_$T(x));
}

fn s_trunc_$T(x: $Float) -> $Float {
    return s_whole_$T(x, 0, $ONE - 1);
}

fn s_away_from_zero_$T(x: $Float) -> $Float {
    return s_whole_$T(x, s_fraction_mask_$T(x), 0);
}

fn s_floor_$T(x: $Float) -> $Float {
    return select(s_trunc_$T(x), s_away_from_zero_$T(x), s_sign_bit_$T(x) != 0);
}

fn s_ceil_$T(x: $Float) -> $Float {
    return select(s_away_from_zero_$T(x), s_trunc_$T(x), s_sign_bit_$T(x) != 0);
}

fn s_round_$T(x: $Float) -> $Float {
    let mask = s_fraction_mask_$T(x);
    let is_odd = (s_size_$T(x) & (mask + 1)) != 0;
    return s_whole_$T(x, select(mask, mask + 1, is_odd) >> 1u, $HALF);
}
