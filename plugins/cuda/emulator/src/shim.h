// What NVRTC has built in, for a C++ compiler of the host's. It includes no header, so that a kernel compiles quickly.
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

// kernel.rs has the same two structs.
struct Argument {
  char *start;
  unsigned long long bytes;
  bool is_written;
};
struct Launch {
  Argument *arguments;
  const unsigned *words;
  unsigned argument_count, word_count, block, thread;
  void (*barrier)();
  const char *fault;
};
static Launch *launch;
static struct { unsigned x; } blockIdx, threadIdx;

inline void __syncthreads() { launch->barrier(); }
inline unsigned checked(unsigned index, unsigned count) {
  return index < count ? index : (launch->fault = "an index is past the end of a local or shared array", 0);
}
template <class T> struct Global {
  T *start;
  unsigned long long count;
  T &operator[](unsigned index) const {
    static long long nowhere;
    return index < count ? start[index] : (launch->fault = "an access is out of bounds", *(T *)&nowhere);
  }
};

template <class T> inline T min(T a, T b) { return a < b ? a : b; }
template <class T> inline T max(T a, T b) { return a > b ? a : b; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#define ONE(name) extern "C" float name##f(float); extern "C" double name(double);
#define TWO(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(trunc) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(log2) ONE(log10)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
ONE(erf) ONE(erfc) TWO(pow) TWO(atan2) TWO(hypot) TWO(copysign) TWO(nextafter) TWO(fmod) TWO(fmin) TWO(fmax)
inline float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_float16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

template <class T> constexpr bool is_const = false;
template <class T> constexpr bool is_const<const T> = true;
template <class T> Global<T> unpacked(Global<T> *, unsigned &next) {
  Argument &argument = launch->arguments[next++];
  argument.is_written = !is_const<T>;
  if ((unsigned long long)argument.start % sizeof(T)) launch->fault = "a pointer is misaligned";
  return {(T *)argument.start, argument.bytes / sizeof(T)};
}
template <class Words> const Words &unpacked(Words *, unsigned &) { return *(const Words *)launch->words; }

// Braces unpack the arguments from left to right.
struct Invocation {
  template <class Kernel, class... Arguments> Invocation(Kernel kernel, const Arguments &...arguments) { kernel(arguments...); }
};
template <class... Types> void invoke(void (*kernel)(Types...), Launch *given) {
  launch = given, blockIdx.x = given->block, threadIdx.x = given->thread;
  unsigned next = 0;
  if (sizeof...(Types) != given->argument_count + 1 || (sizeof(Types) + ...) != 16 * given->argument_count + 4 * given->word_count) {
    given->fault = "the arguments do not suit the kernel";
  } else {
    Invocation{kernel, unpacked((Types *)0, next)...};
  }
}
