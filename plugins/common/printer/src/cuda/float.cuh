// Operations on floats that CUDA lacks, or has with other results at the edges. `$T` is f32 or f64, and `$f` the suffix
// of its functions.

inline $T s_add($T a, $T b) { return a + b; }

inline $T s_subtract($T a, $T b) { return a - b; }

inline $T s_multiply($T a, $T b) { return a * b; }

inline $T s_divide($T a, $T b) { return a / b; }

inline $T s_negative($T x) { return -x; }

inline $T s_abs($T x) { return fabs$f(x); }

inline $T s_sign($T x) { return x > 0 ? $T(1) : x < 0 ? $T(-1) : fabs$f(x); }

inline $T s_maximum($T a, $T b) { return a > b || a != a ? a : b; }

inline $T s_minimum($T a, $T b) { return a < b || a != a ? a : b; }

// CUDA's own may round the largest number up to infinity, even if the other is too small to count.
inline $T s_hypot($T a, $T b) {
  $T large = fmax$f(fabs$f(a), fabs$f(b));
  return a == a && b == b && fmin$f(fabs$f(a), fabs$f(b)) < large * $T(0x1p-27) ? large : hypot$f(a, b);
}

// Whether rounding the quotient down differs from truncating it.
inline bool s_wraps($T truncated_remainder, $T b) {
  return truncated_remainder != 0 && (truncated_remainder < 0) != (b < 0);
}

inline $T s_remainder($T a, $T b) {
  $T rest = fmod$f(a, b);
  return copysign$f(s_wraps(rest, b) ? rest + b : rest, b);
}

// The division is exact but for rounding, so the nearest whole number is the quotient.
inline $T s_floor_divide($T a, $T b) {
  $T rest = fmod$f(a, b);
  return b == 0 ? a / b : copysign$f(rint$f((a - rest) / b - $T(s_wraps(rest, b))), a / b);
}

inline $T s_relu($T x) { return x <= 0 ? $T(0) : x; }

inline $T s_relu_grad($T grad, $T y) { return y <= 0 ? $T(0) : grad; }

// It is formed from `e^-|x|`, which cannot overflow.
inline auto s_logistic($T x) {
  $T small = exp$f(-fabs$f(x)), greater = 1 / (1 + small), lesser = small * greater;
  return s_Gate<$T>{x < 0 ? lesser : greater, lesser * greater};
}

inline $T s_sigmoid($T x) { return s_logistic(x).value; }

inline $T s_sigmoid_grad($T grad, $T y) { return grad * (1 - y) * y; }

inline $T s_tanh_grad($T grad, $T y) { return grad * ((1 - y) * (1 + y)); }

inline $T s_silu($T x) { return x * s_logistic(x).value; }

inline $T s_silu_grad($T grad, $T x) { return grad * s_logistic(x).gated_slope(x); }

// The normal distribution's Φ(x), and its density.
inline auto s_gaussian($T x) {
  return s_Gate<$T>{erfc$f(x * $T(-0.7071067811865476)) / 2, $T(0.3989422804014327) * exp$f(x * x / -2)};
}

inline $T s_gelu($T x) { return x * s_gaussian(x).value; }

inline $T s_gelu_grad($T grad, $T x) { return grad * s_gaussian(x).gated_slope(x); }

// The approximation of Φ by tanh, which is a logistic function since 1 + tanh(u) = 2 sigmoid(2u).
inline auto s_nearly_gaussian($T x) {
  const $T linear = 1.5957691216057308, cubic = 0.07135481627260025, u = fmin$f(fmax$f(x, -100), 100);
  auto gate = s_logistic(u * (linear + cubic * u * u));
  return s_Gate<$T>{gate.value, gate.slope * (linear + 3 * cubic * u * u)};
}

inline $T s_gelu_tanh($T x) { return x * s_nearly_gaussian(x).value; }

inline $T s_gelu_tanh_grad($T grad, $T x) { return grad * s_nearly_gaussian(x).gated_slope(x); }
