//! Activation functions and their gradients over runs of `f32`, on the calling thread.
//!
//! Errors are stated as in [`crate::math`], those of gradients for `grad = 1`. At infinities the results are those of
//! the defining formulas, as in PyTorch: `silu(-inf)` is `-inf * 0`, which is NaN.

use crate::math::over_runs;

over_runs! {
    /// `max(x, 0)`; NaN stays NaN.
    fn relu(x) = lanes::relu;
    /// `1 / (1 + e^-x)`, within 3.5 ULPs.
    fn sigmoid(x) = lanes::sigmoid;
    /// `x sigmoid(x)`, within 4.5 ULPs from -87 up, and within 2e-43 below.
    fn silu(x) = lanes::silu;
    /// `x Φ(x)`, within 9 ULPs from -1 up, and within 1e-7 below.
    fn gelu(x) = lanes::gelu;
    /// GELU's approximation by tanh, within 5 ULPs from -1 up, and within 1e-7 below.
    fn gelu_tanh(x) = lanes::gelu_tanh;

    /// Zero where `y <= 0`, and `grad` elsewhere.
    fn relu_grad(grad, y) = lanes::relu_grad;
    /// `grad y (1 - y)`, within 1.5 ULPs.
    fn sigmoid_grad(grad, y) = lanes::sigmoid_grad;
    /// `grad (1 - y²)`, within 2 ULPs.
    fn tanh_grad(grad, y) = lanes::tanh_grad;
    /// `grad` times the derivative of [`silu`], within 3e-7.
    fn silu_grad(grad, x) = lanes::silu_grad;
    /// `grad` times the derivative of [`gelu`], within 3e-7.
    fn gelu_grad(grad, x) = lanes::gelu_grad;
    /// `grad` times the derivative of [`gelu_tanh`], within 3e-7.
    fn gelu_tanh_grad(grad, x) = lanes::gelu_tanh_grad;
}

mod lanes {
    use crate::math::lanes::{EXP_NORMAL, EXP_UNDERFLOW, exp_above, polynomial};
    use pelton_simd::Vector;

    /// `1 / √(2π)`
    const BELL_HEIGHT: f32 = 0.398_942_3;
    /// `gelu_tanh(x) = x sigmoid(x (LINEAR + CUBIC x²))`, since `1 + tanh(u) = 2 sigmoid(2u)`.
    const LINEAR: f32 = 1.595_769_2;
    const CUBIC: f32 = 0.071_354_814;

    #[inline(always)]
    pub fn relu<V: Vector>(x: V) -> V {
        V::zero().max(x)
    }

    #[inline(always)]
    pub fn relu_grad<V: Vector>(grad: V, y: V) -> V {
        V::select(y.le(V::zero()), V::zero(), grad)
    }

    /// The sigmoid and its derivative. They are formed from `e^-|x|`, which cannot overflow.
    #[inline(always)]
    fn logistic<V: Vector>(x: V, floor: f32) -> (V, V) {
        let (one, small) = (V::splat(1.0), exp_above(x | V::splat(-0.0), floor));
        let reciprocal = one / (one + small);
        let lesser = small * reciprocal;
        (V::select(x.lt(V::zero()), lesser, reciprocal), lesser * reciprocal)
    }

    #[inline(always)]
    pub fn sigmoid<V: Vector>(x: V) -> V {
        logistic(x, EXP_UNDERFLOW).0
    }

    #[inline(always)]
    pub fn sigmoid_grad<V: Vector>(grad: V, y: V) -> V {
        grad * (V::splat(1.0) - y) * y
    }

    #[inline(always)]
    pub fn tanh_grad<V: Vector>(grad: V, y: V) -> V {
        grad * ((V::splat(1.0) - y) * (V::splat(1.0) + y))
    }

    #[inline(always)]
    pub fn silu<V: Vector>(x: V) -> V {
        x * sigmoid(x)
    }

    #[inline(always)]
    pub fn silu_grad<V: Vector>(grad: V, x: V) -> V {
        let (gate, slope) = logistic(x, EXP_NORMAL);
        grad * x.mul_add(slope, gate)
    }

    /// The normal distribution's `Φ(x)`, and `e^(-x²/2)`.
    #[inline(always)]
    fn normal<V: Vector>(x: V) -> (V, V) {
        let one = V::splat(1.0);
        // The floor leaves room for the factor below, so that the tail is never subnormal.
        let bell = exp_above(x * V::splat(-0.5) * x, EXP_NORMAL + 4.0);
        let t = one / x.abs().mul_add(V::splat(0.25), one);
        // Φ(-|x|) / (t bell), for |x| up to 14.5
        #[rustfmt::skip]
        let ratio = polynomial(t, [
            0.099_792_84, 0.098_593_17, 0.103_218_65, 0.034_938_5, 0.197_141_81, -0.199_224_65, 0.290_479_15,
            -0.150_115_3, 0.025_175_793,
        ]);
        let tail = ratio * t * bell;
        (V::select(x.lt(V::zero()), tail, one - tail), bell)
    }

    #[inline(always)]
    pub fn gelu<V: Vector>(x: V) -> V {
        x * normal(x).0
    }

    #[inline(always)]
    pub fn gelu_grad<V: Vector>(grad: V, x: V) -> V {
        let (gate, bell) = normal(x);
        grad * (x * V::splat(BELL_HEIGHT)).mul_add(bell, gate)
    }

    #[inline(always)]
    pub fn gelu_tanh<V: Vector>(x: V) -> V {
        x * logistic(x * polynomial(x * x, [LINEAR, CUBIC]), EXP_NORMAL).0
    }

    #[inline(always)]
    pub fn gelu_tanh_grad<V: Vector>(grad: V, x: V) -> V {
        // The slope is zero long before this bound, which keeps it from meeting an infinite square.
        let square = (x * x).min(V::splat(1e4));
        let (gate, slope) = logistic(x * polynomial(square, [LINEAR, CUBIC]), EXP_NORMAL);
        grad * (x * slope).mul_add(polynomial(square, [LINEAR, 3.0 * CUBIC]), gate)
    }
}
