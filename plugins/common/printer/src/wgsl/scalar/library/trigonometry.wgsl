// The circular functions of float32, and their inverses.

const s_PI = 3.14159265f;

// The binary digits of 1 / 2π, of which the first word stands before the point.
const s_TURNS_PER_RADIAN = array<u32, 8>(
    0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau,
);

// Thirty-two of those digits.
fn s_turn_digits(skipped: u32) -> u64 {
    let pair = (u64(s_TURNS_PER_RADIAN[skipped / 32u]) << 32u) | u64(s_TURNS_PER_RADIAN[skipped / 32u + 1u]);
    return (pair << (skipped % 32u)) >> 32u;
}

// An angle as a number of right angles, and a rest of at most π/4 either way.
struct s_Angle {
    quadrant: u32,
    rest: f32,
}

// The angle `|x|`, by the method of Payne and Hanek: digits that would only count whole turns are skipped.
fn s_angle(x: f32) -> s_Angle {
    let significand = u64((s_size_f32(x) & 0x7fffffu) | 0x800000u);
    let skipped = max(s_size_f32(x) >> 23u, 118u) - 118u;
    // The part of a turn, in units of 2^-64
    let turn = ((significand * s_turn_digits(skipped)) << 32u) + significand * s_turn_digits(skipped + 32u)
        + ((significand * s_turn_digits(skipped + 64u)) >> 32u);
    let quadrant = u32((turn + (1lu << 61u)) >> 62u);
    let rest = f32(bitcast<i64>(turn << 2u)) * (s_PI * 0x1p-65f);
    let is_small = s_is_within(x, s_PI / 4.0);
    return s_Angle(select(quadrant, 0u, is_small), select(rest, s_abs_f32(x), is_small));
}

// The sine of an angle that is turned further by some right angles.
fn s_turned_sine(angle: s_Angle, right_angles: u32) -> f32 {
    let r = angle.rest;
    let z = r * r;
    let sine = r + r * z * (-0.16666667 + z * (0.008333379 + z * (-1.9853037e-4 + z * 2.8318896e-6)));
    let cosine = 1.0 + z * (-0.5 + z * (0.041666646 + z * (-0.0013887301 + z * 2.4430661e-5)));
    let quadrant = angle.quadrant + right_angles;
    return s_from_bits_f32(bitcast<u32>(select(sine, cosine, (quadrant & 1u) != 0u)) ^ ((quadrant & 2u) << 30u));
}

// The sine or tangent at `x`, from its value at `|x|`.
fn s_odd_periodic(x: f32, value: f32) -> f32 {
    let mirrored = s_from_bits_f32(bitcast<u32>(value) ^ s_sign_bit_f32(x));
    return s_nan_if_f32(!s_is_finite_f32(x), select(mirrored, x, s_is_within(x, 0x1p-30f)));
}

fn s_sin(x: f32) -> f32 {
    return s_odd_periodic(x, s_turned_sine(s_angle(x), 0u));
}

fn s_cos(x: f32) -> f32 {
    return s_nan_if_f32(!s_is_finite_f32(x), s_turned_sine(s_angle(x), 1u));
}

fn s_tan(x: f32) -> f32 {
    let angle = s_angle(x);
    return s_odd_periodic(x, s_turned_sine(angle, 0u) / s_turned_sine(angle, 1u));
}

// The angle from 0 to π of a point, given the ratio of its shorter coordinate to its longer.
fn s_direction(ratio: f32, is_steep: bool, is_leftward: bool) -> f32 {
    let z = ratio * ratio;
    let tail = -0.0865688 + z * (0.06250169 + z * (-0.03587154 + z * (0.013507771 - z * 0.0023869972)));
    let curve = -0.3333333 + z * (0.1999974 + z * (-0.14278568 + z * (0.110337645 + z * tail)));
    let from_axis = select(ratio + ratio * z * curve, ratio, s_is_within(ratio, 0x1p-30f));
    let axis = select(select(0.0, s_PI, is_leftward), s_PI / 2.0, is_steep);
    return select(axis + select(from_axis, -from_axis, is_steep != is_leftward), from_axis, !is_steep & !is_leftward);
}

// The angle of a point that is neither very near nor very far, and not below the axis.
fn s_plain_atan2(y: f32, x: f32) -> f32 {
    return s_direction(min(y, abs(x)) / max(y, abs(x)), y > abs(x), x < 0.0);
}

fn s_atan2(y: f32, x: f32) -> f32 {
    let shorter = min(s_size_f32(x), s_size_f32(y));
    let longer = max(s_size_f32(x), s_size_f32(y));
    let quotient = s_divide_f32(s_from_bits_f32(shorter), s_from_bits_f32(longer));
    let ratio = select(select(quotient, 1.0, shorter == longer), 0.0, shorter == 0u);
    let angle = s_direction(ratio, s_size_f32(y) > s_size_f32(x), s_sign_bit_f32(x) != 0u);
    return s_nan_if_f32(s_either_is_nan_f32(x, y), s_copysign_f32(angle, y));
}

fn s_atan(x: f32) -> f32 {
    return s_odd(x, s_plain_atan2(abs(s_limited(x, 0x1p100f)), 1.0));
}

// `√(1 - x²)`, in a form that keeps its digits near 1.
fn s_other_leg(x: f32) -> f32 {
    return sqrt(s_settled(1.0 - abs(x)) * (1.0 + abs(x)));
}

fn s_asin(x: f32) -> f32 {
    return s_nan_if_f32(s_size_f32(x) > s_ONE, s_odd(x, s_plain_atan2(abs(x), s_other_leg(x))));
}

fn s_acos(x: f32) -> f32 {
    return s_nan_if_f32(s_size_f32(x) > s_ONE, s_plain_atan2(s_other_leg(x), x));
}
