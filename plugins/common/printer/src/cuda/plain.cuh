// A function that rises from 0 to 1, and its derivative.
template <class T> struct s_Gate {
  T value, slope;
  // The derivative of `x` times the function.
  T gated_slope(T x) const { return value + x * slope; }
};

// Truncates, and saturates at the ends of the integer's range. NaN gives 0.
template <class I, class F> inline I s_to_integer(F x, I lowest, I highest) {
  return x != x ? I(0) : x <= F(lowest) ? lowest : x >= F(highest) ? highest : I(x);
}

// Half precision, each held as the float32 of the same value.
inline f32 s_nearest_float16(f32 x) { return from_float16(to_float16(x)); }

inline f32 s_nearest_bfloat16(f32 x) {
  u32 bits = bitcast<u32>(x);
  return bitcast<f32>(x != x ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
}

// The float32 whose last bit is set if it is not exact. Rounding that to half precision is the same as rounding once.
inline f32 s_rounded_to_odd(f64 x) {
  f32 nearest = f32(x);
  if (f64(nearest) == x || x != x) return nearest;
  return bitcast<f32>((bitcast<u32>(nearest) - (fabs(f64(nearest)) > fabs(x))) | 1);
}

// The bits of the half-precision number after `a` in the direction of `b`, from its own.
inline u32 s_stepped(u32 bits, f32 a, f32 b) {
  return a == 0 ? (b < 0 ? 0x8001u : 1u) : (b > a) == (a > 0) ? bits + 1 : bits - 1;
}

inline f32 s_nextafter_float16(f32 a, f32 b) {
  return a != a || b != b ? a + b : a == b ? b : from_float16(s_stepped(to_float16(a), a, b));
}

inline f32 s_nextafter_bfloat16(f32 a, f32 b) {
  return a != a || b != b ? a + b : a == b ? b : bitcast<f32>(s_stepped(bitcast<u32>(a) >> 16, a, b) << 16);
}

// Four words of Philox4x32-10. Each random element is made from the words at its own position, as on the CPU.
inline vec4<u32> s_block(u64 key, u64 offset, u32 number) {
  vec4<u32> block(number, 0, u32(offset), u32(offset >> 32));
  u32 low = u32(key), high = u32(key >> 32);
  for (int done = 0; done < 10; done++, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    u64 first = u64(block[0]) * 0xd2511f53u, second = u64(block[2]) * 0xcd9e8d57u;
    block = {u32(second >> 32) ^ block[1] ^ low, u32(second), u32(first >> 32) ^ block[3] ^ high, u32(first)};
  }
  return block;
}

inline u64 s_word_pair(u64 key, u64 offset, u32 number) {
  let block = s_block(key, offset, number / 2);
  return number % 2 ? u64(block[3]) << 32 | block[2] : u64(block[1]) << 32 | block[0];
}

inline u32 s_word(u64 key, u64 offset, u32 number) { return s_word_pair(key, offset, number / 2) >> (number % 2 * 32); }

inline f32 s_unit(u32 word) { return f32(word >> 8) / 16777216.0f; }

// Cutting it down to the digits of its dtype, instead of rounding, keeps it below 1.
inline f32 s_uniform(u64 key, u64 offset, u32 position, u32 digits) {
  return bitcast<f32>(bitcast<u32>(s_unit(s_word(key, offset, position))) & ~0u << (24 - digits));
}

inline f64 s_uniform_f64(u64 key, u64 offset, u32 position) {
  return f64(s_word_pair(key, offset, position) >> 11) / 9007199254740992.0;
}

// By the Box-Muller transform: two neighbours are the cosine and the sine of one point.
inline f32 s_normal(u64 key, u64 offset, u32 position) {
  u64 words = s_word_pair(key, offset, position / 2);
  f32 radius = sqrtf(-2 * logf((f32(u32(words)) + 0.5f) / 4294967296.0f)), angle = s_unit(words >> 32) * 6.2831855f;
  return radius * (position % 2 ? sinf(angle) : cosf(angle));
}

inline f64 s_normal_f64(u64 key, u64 offset, u32 position) {
  f64 radius = sqrt(-2 * log(1 - s_uniform_f64(key, offset, position & ~1u)));
  f64 angle = 6.283185307179586 * s_uniform_f64(key, offset, position | 1);
  return radius * (position % 2 ? sin(angle) : cos(angle));
}

// One of `count` integers from `low` up, by scaling a fraction of 128 bits.
inline i64 s_random_integer(u64 key, u64 offset, u32 position, u64 low, u64 count) {
  let block = s_block(key, offset, position);
  u64 leading = u64(block[1]) << 32 | block[0], trailing = u64(block[3]) << 32 | block[2];
  return low + __umul64hi(leading, count) + (__umul64hi(trailing, count) > ~(leading * count));
}
