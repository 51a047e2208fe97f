// Activation functions and their gradients. At infinities the results are those of the defining formulas, as on the
// CPU: silu(-inf) is -inf * 0, which is NaN.

fn s_is_off(x: f32) -> bool {
    return (bitcast<i32>(x) <= 0) & !s_is_nan_f32(x);
}

fn s_relu(x: f32) -> f32 {
    return select(x, 0.0, s_is_off(x));
}

fn s_relu_grad(grad: f32, y: f32) -> f32 {
    return select(grad, 0.0, s_is_off(y));
}

// A function that rises from 0 to 1, and its derivative.
struct s_Gate {
    value: f32,
    slope: f32,
}

// It is formed from `e^-|x|`, which cannot overflow. NaN is taken as infinite.
fn s_logistic(x: f32) -> s_Gate {
    let small = s_scaled_exp(s_negative_f32(s_abs_f32(x)), 0);
    let greater = 1.0 / (1.0 + small);
    let lesser = small * greater;
    return s_Gate(select(greater, lesser, x < 0.0), lesser * greater);
}

fn s_sigmoid(x: f32) -> f32 {
    return s_nan_if_f32(s_is_nan_f32(x), s_logistic(x).value);
}

fn s_sigmoid_grad(grad: f32, y: f32) -> f32 {
    return grad * s_settled(1.0 - y) * y;
}

fn s_tanh_grad(grad: f32, y: f32) -> f32 {
    return grad * (s_settled(1.0 - y) * s_settled(1.0 + y));
}

// The derivative of `x` times a gate.
fn s_gated_slope(x: f32, gate: s_Gate) -> f32 {
    return gate.value + x * gate.slope;
}

fn s_silu(x: f32) -> f32 {
    return x * s_logistic(x).value;
}

fn s_silu_grad(grad: f32, x: f32) -> f32 {
    return grad * s_gated_slope(x, s_logistic(x));
}

// The normal distribution's Φ(x), and its density.
fn s_gaussian(x: f32) -> s_Gate {
    let a = abs(s_limited(x, 15.0));
    let bell = s_scaled_exp(-0.5 * a * a, 0);
    let t = 1.0 / (1.0 + 0.25 * a);
    // Φ(-|x|) / (t bell)
    let high = 0.19714181 + t * (-0.19922465 + t * (0.29047915 + t * (-0.1501153 + t * 0.025175793)));
    let ratio = 0.09979284 + t * (0.09859317 + t * (0.10321865 + t * (0.0349385 + t * high)));
    let tail = ratio * t * bell;
    return s_Gate(select(1.0 - tail, tail, x < 0.0), 0.3989423 * bell);
}

fn s_gelu(x: f32) -> f32 {
    return x * s_gaussian(x).value;
}

fn s_gelu_grad(grad: f32, x: f32) -> f32 {
    return grad * s_gated_slope(x, s_gaussian(x));
}

// The approximation of Φ by tanh, which is a logistic function since 1 + tanh(u) = 2 sigmoid(2u).
fn s_nearly_gaussian(x: f32) -> s_Gate {
    const LINEAR = 1.5957692;
    const CUBIC = 0.071354814;
    let u = s_limited(x, 100.0);
    let gate = s_logistic(u * (LINEAR + CUBIC * u * u));
    return s_Gate(gate.value, gate.slope * (LINEAR + 3.0 * CUBIC * u * u));
}

fn s_gelu_tanh(x: f32) -> f32 {
    return x * s_nearly_gaussian(x).value;
}

fn s_gelu_tanh_grad(grad: f32, x: f32) -> f32 {
    return grad * s_gated_slope(x, s_nearly_gaussian(x));
}
