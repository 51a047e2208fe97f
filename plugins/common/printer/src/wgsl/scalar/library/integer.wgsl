// Integer operations that WGSL lacks, or defines differently at the edges. `$T` is i32, u32, i64 or u64.

fn s_abs_$T(x: $T) -> $T {
    return select(x, 0 - x, x < 0);
}

fn s_sign_$T(x: $T) -> $T {
    return select(select($T(0), $T(1), x > 0), ~$T(0), x < 0);
}

fn s_floor_divide_$T(a: $T, b: $T) -> $T {
    let truncated = a / b;
    return select(truncated, truncated - 1, (truncated * b != a) & ((a ^ b) < 0));
}

// Vulkan leaves `%` undefined for negative operands.
fn s_remainder_$T(a: $T, b: $T) -> $T {
    return a - s_floor_divide_$T(a, b) * b;
}

fn s_pow_$T(base: $T, exponent: $T) -> $T {
    var result = $T(1);
    var square = base;
    for (var bits = exponent; bits > 0; bits >>= 1u) {
        result *= select($T(1), square, (bits & 1) != 0);
        square *= square;
    }
    return result;
}

fn s_shifts_all_out_$T(count: $T) -> bool {
    return (count & ($WIDTH - 1)) != count;
}

fn s_bitwise_left_shift_$T(x: $T, count: $T) -> $T {
    return select(x << u32(count & ($WIDTH - 1)), $T(0), s_shifts_all_out_$T(count));
}

fn s_bitwise_right_shift_$T(x: $T, count: $T) -> $T {
    return select(x >> u32(count & ($WIDTH - 1)), (x >> ($WIDTH - 1)) >> 1u, s_shifts_all_out_$T(count));
}
