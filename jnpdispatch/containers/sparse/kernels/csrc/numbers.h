// The element types, rows of them in registers, and the choice of vector instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jnpdispatch {

// std::complex multiplies through a slow call that recovers infinities. XLA does not recover them.
template <typename Real>
struct Complex {
  Real re, im;
  friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  Complex& operator+=(Complex other) { return *this = *this + other; }
};

enum class Type { kFloat32, kFloat64, kComplex64, kComplex128 };

template <typename F>
void WithType(Type type, F f) {
  switch (type) {
    case Type::kFloat32: return f(float{});
    case Type::kFloat64: return f(double{});
    case Type::kComplex64: return f(Complex<float>{});
    case Type::kComplex128: return f(Complex<double>{});
  }
}

// N consecutive elements, which the compiler keeps in vector registers.
template <typename T, int N, bool kIsVector = std::is_floating_point_v<T> && (N > 1)>
struct Lanes {
  T at[N];
  void Load(const T* from) { std::memcpy(at, from, sizeof(at)); }
  void Store(T* to) const { std::memcpy(to, at, sizeof(at)); }
  void AddScaled(T scale, const T* x) {
    if constexpr (std::is_same_v<T, Complex<double>> && N % 2 == 0) {
      // Compilers do not find this: two numbers at a time, and once with their parts swapped.
      typedef double Two __attribute__((vector_size(32)));
      const Two turned = {-scale.im, scale.im, -scale.im, scale.im};
      for (int i = 0; i < N; i += 2) {
        Two sum, given;
        std::memcpy(&sum, at + i, sizeof(sum)), std::memcpy(&given, x + i, sizeof(given));
        sum += scale.re * given + turned * Two{given[1], given[0], given[3], given[2]};
        std::memcpy(at + i, &sum, sizeof(sum));
      }
    } else {
      for (int i = 0; i < N; ++i) at[i] += scale * x[i];
    }
  }
  void AddTo(T* to) const {
    for (int i = 0; i < N; ++i) to[i] += at[i];
  }
  void AddScaledTo(T scale, T* to) const {
    for (int i = 0; i < N; ++i) to[i] += scale * at[i];
  }
  void AddProducts(const T* y, const T* x) {
    for (int i = 0; i < N; ++i) at[i] += y[i] * x[i];
  }
  T Sum() const {
    T sum = at[0];
    for (int i = 1; i < N; ++i) sum += at[i];
    return sum;
  }
};

template <typename T, int N>
struct Lanes<T, N, true> {
  static constexpr int kEach = N * sizeof(T) < 32 ? N : 32 / sizeof(T), kCount = N / kEach;
  typedef T Vector __attribute__((vector_size(kEach * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(kEach * sizeof(T)), aligned(1), may_alias));
  Vector at[kCount];

  void Load(const T* from) {
    for (int i = 0; i < kCount; ++i) at[i] = ((const Unaligned*)from)[i];
  }
  void Store(T* to) const {
    for (int i = 0; i < kCount; ++i) ((Unaligned*)to)[i] = at[i];
  }
  void AddScaled(T scale, const T* x) {
    for (int i = 0; i < kCount; ++i) at[i] += scale * ((const Unaligned*)x)[i];
  }
  void AddTo(T* to) const {
    for (int i = 0; i < kCount; ++i) ((Unaligned*)to)[i] += at[i];
  }
  void AddScaledTo(T scale, T* to) const {
    for (int i = 0; i < kCount; ++i) ((Unaligned*)to)[i] += scale * at[i];
  }
  void AddProducts(const T* y, const T* x) {
    for (int i = 0; i < kCount; ++i) at[i] += ((const Unaligned*)y)[i] * ((const Unaligned*)x)[i];
  }
  T Sum() const {
    Vector sum = at[0];
    for (int i = 1; i < kCount; ++i) sum += at[i];
    Lanes<T, kEach / 2> halves[2];
    std::memcpy(halves, &sum, sizeof(sum));
    halves[0].at[0] += halves[1].at[0];
    return halves[0].Sum();
  }
};

// Covers k columns by calls of f(lanes, first column), with the widest zeroed Lanes that fit.
template <typename T, typename F>
void ForTiles(int64_t k, F f) {
  constexpr int kWidest = std::is_floating_point_v<T> ? 16 : 4;
  int64_t column = 0;
  for (; column + kWidest <= k; column += kWidest) f(Lanes<T, kWidest>{}, column);
  if (column == k) return;
  if constexpr (kWidest == 16) {
    if (k & 8) f(Lanes<T, 8>{}, column), column += 8;
    if (k & 4) f(Lanes<T, 4>{}, column), column += 4;
  }
  if (k & 2) f(Lanes<T, 2>{}, column), column += 2;
  if (k & 1) f(Lanes<T, 1>{}, column);
}

// The same, with tiles that fill half of AVX2's registers. It suits a loop of unknown length.
template <typename T, typename F>
void ForWideTiles(int64_t k, F f) {
  int64_t column = 0;
  if constexpr (std::is_floating_point_v<T>) {
    constexpr int kWidest = 256 / sizeof(T);
    for (; column + kWidest <= k; column += kWidest) f(Lanes<T, kWidest>{}, column);
  }
  ForTiles<T>(k - column, [&](auto lanes, int64_t at) { f(lanes, column + at); });
}

// The value or zero, even for a NaN. Unlike a branch, this is sure to be vectorised.
template <typename Real>
Real Masked(Real value, bool keep) {
  std::conditional_t<sizeof(Real) == 4, int32_t, int64_t> bits;
  std::memcpy(&bits, &value, sizeof(bits));
  bits &= -decltype(bits)(keep);
  std::memcpy(&value, &bits, sizeof(bits));
  return value;
}

template <typename Real>
Complex<Real> Masked(Complex<Real> value, bool keep) {
  return {Masked(value.re, keep), Masked(value.im, keep)};
}

// MinGW's GCC does not align the stack for AVX.
#if defined(__x86_64__) && !defined(_WIN32)
inline bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

template <typename F>
__attribute__((target("avx2,fma"), flatten, noinline)) void WithAvx2(F f) {
  f();
}
#else
inline bool HasAvx2() { return false; }

template <typename F>
void WithAvx2(F f) {
  f();
}
#endif

template <typename F>
__attribute__((flatten, noinline)) void WithBaseline(F f) {
  f();
}

// Runs f, which is compiled once for each instruction set, in the best that this CPU has.
template <typename F>
void Vectorized(F f) {
  HasAvx2() ? WithAvx2(f) : WithBaseline(f);
}

}  // namespace jnpdispatch
