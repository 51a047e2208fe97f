// Operations on integers. `$T` is i32, u32, i64 or u64, and `$U` has its width and no sign, so that it may wrap.

inline $T s_add($T a, $T b) { return $U(a) + $U(b); }

inline $T s_subtract($T a, $T b) { return $U(a) - $U(b); }

inline $T s_multiply($T a, $T b) { return $U(a) * $U(b); }

inline $T s_negative($T x) { return 0 - $U(x); }

inline $T s_abs($T x) { return x > 0 ? $U(x) : $T(-1) > 0 ? $U(x) : 0 - $U(x); }

inline $T s_sign($T x) { return x > 0 ? 1 : x == 0 ? 0 : $T(-1); }

inline $T s_maximum($T a, $T b) { return a > b ? a : b; }

inline $T s_minimum($T a, $T b) { return a < b ? a : b; }

// C++ leaves a quotient by 0 undefined, and the one by -1 that overflows.
inline $T s_floor_divide($T a, $T b) {
  const bool is_signed = $T(-1) < $T(1);
  if (b == 0 || (is_signed && b == $T(-1))) return 0 - $U(a);
  $T truncated = a / b;
  return truncated - (truncated * b != a && is_signed && $U(a ^ b) >> ($WIDTH - 1));
}

inline $T s_remainder($T a, $T b) { return $U(a) - $U(s_floor_divide(a, b)) * $U(b); }

inline $T s_pow($T base, $T exponent) {
  $U result = 1, square = base;
  for ($T bits = exponent; bits > 0; bits >>= 1, square *= square) result *= bits & 1 ? square : 1;
  return result;
}

inline $T s_bitwise_left_shift($T x, $T count) { return $U(count) < $WIDTH ? $U(x) << count : 0; }

inline $T s_bitwise_right_shift($T x, $T count) { return $U(count) < $WIDTH ? x >> count : x >> ($WIDTH - 1) >> 1; }
