// Makes C++ of the subset of WGSL in which the bodies are written. It needs no header.
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
#define let const auto
#define var auto
#define workgroupBarrier __syncthreads
// The emulator of the tests has its own of these.
#ifdef __CUDACC_RTC__
template <class T> using Global = T *__restrict__;
inline u32 checked(u32 index, u32) { return index; }
inline f32 from_float16(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
inline u16 to_float16(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif
template <class To, class From> inline To bitcast(From x) { union { From from; To to; } both = {x}; return both.to; }
template <class T> inline T select(T if_false, T if_true, bool condition) { return condition ? if_true : if_false; }
inline u32 countTrailingZeros(u32 x) { return __ffs(x) - 1; }
template <class T, u32 N> struct array {
  T items[N];
  T &operator[](u32 index) { return items[checked(index, N)]; }
};
template <class T> struct alignas(4 * sizeof(T)) vec4 {
  T items[4];
  vec4() = default;
  vec4(T x) : items{x, x, x, x} {}
  vec4(T x, T y, T z, T w) : items{x, y, z, w} {}
  T &operator[](u32 index) { return items[index]; }
  T operator[](u32 index) const { return items[index]; }
  vec4 operator+(const vec4 &b) const { return {items[0] + b[0], items[1] + b[1], items[2] + b[2], items[3] + b[3]}; }
  vec4 operator*(const vec4 &b) const { return {items[0] * b[0], items[1] * b[1], items[2] * b[2], items[3] * b[3]}; }
};
template <class T> inline vec4<T> fma(const vec4<T> &a, const vec4<T> &b, const vec4<T> &c) {
  return {fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1]), fma(a[2], b[2], c[2]), fma(a[3], b[3], c[3])};
}
