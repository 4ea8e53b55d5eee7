// Dense blocks of a front. Each routine halves its block until it is tiny, so that nearly all the
// arithmetic is in calls of BLAS's gemm. Large calls are cut into tiles for the pool's threads.
//
// Invariant: a triangular factor is lower, and its diagonal holds the reciprocals.
#pragma once

#include <cmath>
#include <mutex>

#include "form.h"

namespace jnpdispatch::direct {

using Complex128 = Complex<double>;
template <typename T>
constexpr bool kIsComplex = std::is_same_v<T, Complex128>;

inline Complex128 operator-(Complex128 a) { return {-a.re, -a.im}; }
inline Complex128 operator-(Complex128 a, Complex128 b) { return a + -b; }
inline Complex128 operator*(double a, Complex128 b) { return {a * b.re, a * b.im}; }
inline double Conjugate(double a) { return a; }
inline Complex128 Conjugate(Complex128 a) { return {a.re, -a.im}; }
inline double RealPart(double a) { return a; }
inline double RealPart(Complex128 a) { return a.re; }
inline double Modulus(double a) { return std::abs(a); }
inline double Modulus(Complex128 a) { return std::hypot(a.re, a.im); }
inline double Size(double a) { return std::abs(a); }  // about the modulus, and quicker
inline double Size(Complex128 a) { return std::abs(a.re) + std::abs(a.im); }
inline double Reciprocal(double a) { return 1 / a; }
inline Complex128 Reciprocal(Complex128 a) {
  const double scale = 1 / Size(a);
  a = scale * a;
  return scale / (a.re * a.re + a.im * a.im) * Conjugate(a);
}

// SciPy's BLAS. Its integers are only read, so on a little-endian machine 64 bits serve for 32.
struct Blas {
  using Gemm = void(const char*, const char*, const int64_t*, const int64_t*, const int64_t*,
                    const void*, const void*, const int64_t*, const void*, const int64_t*,
                    const void*, void*, const int64_t*);
  Gemm *dgemm, *zgemm;
  int (*get_threads)();  // these two may be null
  void (*set_threads)(int);
};
inline Blas blas;

// While one of these lives, BLAS starts no threads. They would fight with the pool's.
class SerialBlas {
 public:
  SerialBlas() {
    const std::lock_guard guard(lock_);
    if (blas.set_threads && !users_++) before_ = blas.get_threads(), blas.set_threads(1);
  }
  ~SerialBlas() {
    const std::lock_guard guard(lock_);
    if (blas.set_threads && !--users_) blas.set_threads(before_);
  }

 private:
  static inline std::mutex lock_;
  static inline int users_, before_;
};

// A view of a matrix that is stored by columns.
template <typename T>
struct Block {
  T* data;
  int64_t rows, columns, stride;

  T& operator()(int64_t i, int64_t j) const { return data[i + j * stride]; }
  T* Column(int64_t j) const { return data + j * stride; }
  Block Rows(int64_t begin, int64_t end) const {
    return {data + begin, end - begin, columns, stride};
  }
  Block Columns(int64_t begin, int64_t end) const {
    return {Column(begin), rows, end - begin, stride};
  }
  Block Square(int64_t begin, int64_t end) const { return Rows(begin, end).Columns(begin, end); }
};

constexpr int64_t kTiny = 8;                // columns that are done without BLAS
constexpr int64_t kWorthSharing = 1 << 21;  // multiply-adds in BLAS

inline int64_t Half(int64_t n) { return (n / 2 + kTiny - 1) / kTiny * kTiny; }

// Calls f(begin, end) for pieces of a range. They depend on the work alone, and not on the pool,
// so every machine rounds alike.
template <typename F>
void InPieces(int64_t length, int64_t work, const Pool& pool, F f) {
  if (work < kWorthSharing) return f(0, length);
  const int64_t piece = std::clamp<int64_t>(length / 64 * 16, 48, 384);
  pool.Run((length + piece - 1) / piece, work,
           [&](int64_t i, int64_t) { f(i * piece, std::min(length, (i + 1) * piece)); });
}

// An operand of a product.
template <typename T>
struct Factor {
  Block<T> block;
  bool is_transposed = false;

  int64_t Inner() const { return is_transposed ? block.rows : block.columns; }
  Factor Rows(int64_t begin, int64_t end) const {
    return {is_transposed ? block.Columns(begin, end) : block.Rows(begin, end), is_transposed};
  }
};

enum Target { kOverwrite, kSubtract };

// c -= a @ b.T, or with kOverwrite, c = -a @ b.T.
template <typename T>
void Gemm(Block<T> c, Target target, Factor<T> a, Factor<T> b) {
  const int64_t inner = a.Inner();
  const T alpha{-1.0}, beta{target == kSubtract ? 1.0 : 0.0};
  (kIsComplex<T> ? blas.zgemm : blas.dgemm)(
      a.is_transposed ? "T" : "N", b.is_transposed ? "N" : "T", &c.rows, &c.columns, &inner, &alpha,
      a.block.data, &a.block.stride, b.block.data, &b.block.stride, &beta, c.data, &c.stride);
}

// The same on the pool's threads.
template <typename T>
void Product(Block<T> c, Target target, Factor<T> a, Factor<T> b, const Pool& pool) {
  const int64_t inner = a.Inner();
  if (!c.rows || !c.columns || (!inner && target == kSubtract)) return;
  const bool by_rows = c.rows > c.columns;
  InPieces(std::max(c.rows, c.columns), c.rows * c.columns * inner, pool,
           [&](int64_t begin, int64_t end) {
             by_rows ? Gemm(c.Rows(begin, end), target, a.Rows(begin, end), b)
                     : Gemm(c.Columns(begin, end), target, a, b.Rows(begin, end));
           });
}

// The same for the lower triangle of a square. Some elements above the diagonal are spoilt.
template <typename T>
void LowerProduct(Block<T> c, Target target, Block<T> a, Block<T> b, const Pool& pool) {
  const int64_t n = c.rows;
  const auto columns = [&](int64_t begin, int64_t end, auto& again) -> void {
    if (end - begin <= 4 * kTiny) {
      return Gemm<T>(c.Square(begin, end), target, {a.Rows(begin, end)}, {b.Rows(begin, end)});
    }
    const int64_t middle = begin + Half(end - begin);
    again(begin, middle, again), again(middle, end, again);
    Gemm<T>(c.Rows(middle, end).Columns(begin, middle), target, {a.Rows(middle, end)},
            {b.Rows(begin, middle)});
  };
  InPieces(n, n * n * a.columns / 2, pool, [&](int64_t begin, int64_t end) {
    if (begin < end) columns(begin, end, columns);
    if (end == n) return;
    Gemm<T>(c.Rows(end, n).Columns(begin, end), target, {a.Rows(end, n)}, {b.Rows(begin, end)});
  });
}

// x = x @ inv(t).T, which goes forward through the columns, or else x = x @ inv(t).
template <bool kIsForward, typename T>
void DivideHere(Block<T> x, Block<T> t) {
  const int64_t n = t.rows;
  if (n > 2 * kTiny) {
    const int64_t half = Half(n);
    const Block<T> left = x.Columns(0, half), right = x.Columns(half, n);
    const Block<T> corner = t.Rows(half, n).Columns(0, half);
    if (kIsForward) DivideHere<true>(left, t.Square(0, half));
    if (kIsForward) Gemm<T>(right, kSubtract, {left}, {corner});
    DivideHere<kIsForward>(right, t.Square(half, n));
    if (!kIsForward) Gemm<T>(left, kSubtract, {right}, {corner, true});
    if (!kIsForward) DivideHere<false>(left, t.Square(0, half));
    return;
  }
  Vectorized([=] {
    ForWideTiles<T>(x.rows, [=](auto zeros, int64_t i) {
      for (int64_t step = 0; step < n; ++step) {
        const int64_t j = kIsForward ? step : n - 1 - step;
        auto sum = zeros, quotient = zeros;
        sum.Load(&x(i, j));
        for (int64_t earlier = 0; earlier < step; ++earlier) {
          const int64_t k = kIsForward ? earlier : n - 1 - earlier;
          sum.AddScaled(-(kIsForward ? t(j, k) : t(k, j)), &x(i, k));
        }
        sum.Store(&x(i, j));
        quotient.AddScaled(t(j, j), &x(i, j));
        quotient.Store(&x(i, j));
      }
    });
  });
}

template <bool kIsForward, typename T>
void Divide(Block<T> x, Block<T> t, const Pool& pool) {
  InPieces(x.rows, x.rows * t.rows * t.rows, pool, [&](int64_t begin, int64_t end) {
    if (begin < end) DivideHere<kIsForward>(x.Rows(begin, end), t);
  });
}

// Real numbers are their own conjugates, and then the two blocks are one.
template <typename T>
void CopyConjugate(Block<T> from, Block<T> to) {
  for (int64_t j = 0; kIsComplex<T> && j < from.columns; ++j) {
    for (int64_t i = 0; i < from.rows; ++i) to(i, j) = Conjugate(from(i, j));
  }
}

// a = l @ r.T, with l in place of a's lower triangle and r its conjugate. False unless definite.
template <typename T>
bool Cholesky(Block<T> a, Block<T> r, const Pool& pool) {
  const int64_t n = a.rows;
  if (n > kTiny) {
    const int64_t half = Half(n);
    if (!Cholesky(a.Square(0, half), r.Square(0, half), pool)) return false;
    const Block<T> below = a.Rows(half, n).Columns(0, half);
    const Block<T> conjugate = r.Rows(half, n).Columns(0, half);
    Divide<true>(below, r.Square(0, half), pool);
    CopyConjugate(below, conjugate);
    LowerProduct(a.Square(half, n), kSubtract, below, conjugate, pool);
    return Cholesky(a.Square(half, n), r.Square(half, n), pool);
  }
  for (int64_t j = 0; j < n; ++j) {
    const double pivot = RealPart(a(j, j));
    if (!(pivot > 0)) return false;
    const double scale = 1 / std::sqrt(pivot);
    a(j, j) = T{scale};
    for (int64_t i = j + 1; i < n; ++i) a(i, j) = scale * a(i, j);
    for (int64_t k = j + 1; k < n; ++k) {
      for (int64_t i = k; i < n; ++i) a(i, k) = a(i, k) - a(i, j) * Conjugate(a(k, j));
    }
  }
  CopyConjugate(a, r);
  return true;
}

// Row j changes places with row swaps[j], in turn.
template <typename T>
void SwapRows(Block<T> a, const int32_t* swaps, int64_t count) {
  for (int64_t k = 0; k < a.columns; ++k) {
    for (int64_t j = 0; j < count; ++j) std::swap(a(j, k), a(swaps[j], k));
  }
}

// x = inv(l) @ x, where l has ones on its diagonal whatever is stored there.
template <typename T>
void DivideFromLeft(Block<T> l, Block<T> x) {
  const int64_t n = l.rows;
  if (n > kTiny) {
    const int64_t half = Half(n);
    DivideFromLeft(l.Square(0, half), x.Rows(0, half));
    Gemm<T>(x.Rows(half, n), kSubtract, {l.Rows(half, n).Columns(0, half)},
            {x.Rows(0, half), true});
    return DivideFromLeft(l.Square(half, n), x.Rows(half, n));
  }
  for (int64_t k = 0; k < x.columns; ++k) {
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = j + 1; i < n; ++i) x(i, k) = x(i, k) - l(i, j) * x(j, k);
    }
  }
}

// LU with partial pivoting of a tall block, laid out as by LAPACK. A zero pivot is left as it is.
template <typename T>
void Lu(Block<T> a, int32_t* swaps, const Pool& pool) {
  const int64_t m = a.rows, n = a.columns;
  if (n > kTiny) {
    const int64_t half = Half(n);
    const Block<T> left = a.Columns(0, half), right = a.Columns(half, n);
    Lu(left, swaps, pool);
    InPieces(n - half, (n - half) * m * half, pool, [&](int64_t begin, int64_t end) {
      const Block<T> piece = right.Columns(begin, end);
      SwapRows(piece, swaps, half);
      DivideFromLeft(left.Rows(0, half), piece.Rows(0, half));
      Gemm<T>(piece.Rows(half, m), kSubtract, {left.Rows(half, m)}, {piece.Rows(0, half), true});
    });
    Lu(right.Rows(half, m), swaps + half, pool);
    SwapRows(left.Rows(half, m), swaps + half, n - half);
    for (int64_t j = half; j < n; ++j) swaps[j] += half;
    return;
  }
  Vectorized([=] {
    for (int64_t j = 0; j < n; ++j) {
      int64_t best = j;
      double largest = Size(a(j, j));
      for (int64_t i = j + 1; i < m; ++i) {
        if (Size(a(i, j)) > largest) largest = Size(a(best = i, j));
      }
      swaps[j] = best;
      for (int64_t k = 0; best != j && k < n; ++k) std::swap(a(j, k), a(best, k));
      if (!(largest > 0)) continue;
      const T scale = Reciprocal(a(j, j));
      T* __restrict multipliers = a.Column(j);
      for (int64_t i = j + 1; i < m; ++i) multipliers[i] = scale * multipliers[i];
      for (int64_t k = j + 1; k < n; ++k) {
        T* __restrict column = a.Column(k);
        const T weight = -column[j];
        for (int64_t i = j + 1; i < m; ++i) column[i] += weight * multipliers[i];
      }
    }
  });
}

// Calls f with a width from 1 to kTiny as a constant. Loops over it then unroll, which saves more
// mispredicted branches than a small front has arithmetic.
template <int kWidth = kTiny, typename F>
void WithWidth(int64_t width, F f) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return WithWidth<kWidth - 1>(width, f);
  }
  f(std::integral_constant<int, kWidth>());
}

// y = inv([t, [0, I]]) @ y, for one vector and a panel t whose top square is triangular.
template <typename T>
void Substitute(Block<T> t, T* y) {
  for (int64_t at = 0; at < t.columns; at += kTiny) {
    WithWidth(t.columns - at, [=](auto width) {
      const Block<T> strip = t.Rows(at, t.rows).Columns(at, at + width);
      T* rest = y + at;
      T solved[kTiny];
      for (int j = 0; j < width; ++j) {
        T sum = rest[j];
        for (int k = 0; k < j; ++k) sum = sum - strip(j, k) * solved[k];
        rest[j] = solved[j] = strip(j, j) * sum;
      }
      ForTiles<T>(strip.rows - width, [&](auto sum, int64_t i) {
        for (int j = 0; j < width; ++j) sum.AddScaled(solved[j], &strip(width + i, j));
        sum.AddScaledTo(T{-1.0}, rest + width + i);
      });
    });
  }
}

// The same with the transpose.
template <typename T>
void SubstituteBack(Block<T> t, T* y) {
  constexpr int kLanes = 32 / sizeof(T);
  for (int64_t end = t.columns; end > 0; end -= kTiny) {
    WithWidth(end, [=](auto width) {
      const Block<T> strip = t.Rows(end - width, t.rows).Columns(end - width, end);
      T* rest = y + end - width;
      Lanes<T, kLanes> lanes[kTiny] = {};
      int64_t i = strip.rows;  // from the end, since the first rows have only just been stored
      for (; i - kLanes >= width; i -= kLanes) {
        for (int j = 0; j < width; ++j) {
          lanes[j].AddProducts(&strip(i - kLanes, j), rest + i - kLanes);
        }
      }
      T sums[kTiny];
      for (int j = 0; j < width; ++j) sums[j] = rest[j] - lanes[j].Sum();
      while (i-- > width) {
        for (int j = 0; j < width; ++j) sums[j] = sums[j] - strip(i, j) * rest[i];
      }
      for (int j = width; j-- > 0;) {
        rest[j] = sums[j] = strip(j, j) * sums[j];
        for (int k = 0; k < j; ++k) sums[k] = sums[k] - strip(j, k) * sums[j];
      }
    });
  }
}

}  // namespace jnpdispatch::direct
