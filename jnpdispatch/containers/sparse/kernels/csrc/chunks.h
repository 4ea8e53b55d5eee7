// Kernels for a run of chunks: pieces of rows that all have one width.
#pragma once

#include <algorithm>
#include <utility>

#include "sums.h"

namespace jnpdispatch {

constexpr int kWidestChunk = 12;
constexpr int kAhead = 24;  // entries to prefetch; `columns` can be read this far past its end

struct Chunks {
  const int32_t* rows;     // by chunk
  const int32_t* columns;  // by entry
  int64_t slot, count;     // the first slot, and the number of chunks
  int width;

  // Calls f with runs of these, each of up to `length` chunks.
  template <typename F>
  void ForPieces(int64_t length, F f) const {
    for (int64_t i = 0; i < count; i += length) {
      f(Chunks{rows + i, columns + i * width, slot + i * width, std::min(length, count - i),
               width});
    }
  }
};

// Calls f with the width as a constant, so that the loop over a chunk is unrolled.
template <int kWidth = kWidestChunk, typename F>
void WithWidth(int width, F f) {
  if constexpr (kWidth > 0) {
    width == kWidth ? f(std::integral_constant<int, kWidth>{}) : WithWidth<kWidth - 1>(width, f);
  }
}

template <typename Lanes, typename T>
void Prefetch(const Lanes&, const T* row) {
  __builtin_prefetch(row);
  if constexpr (sizeof(Lanes) > 64) __builtin_prefetch((const char*)row + 64);
}

// y += A @ x
template <typename T>
void Gather(const Chunks c, const T* data, const T* x, T* y, int64_t k) {
  data += c.slot;
  if (k == 1) {
    return WithWidth(c.width, [=](auto width) {
      for (int64_t i = 0, e = 0; i < c.count; ++i, e += width) {
        T sum = data[e] * x[c.columns[e]];
        for (int j = 1; j < width; ++j) sum += data[e + j] * x[c.columns[e + j]];
        y[c.rows[i]] += sum;
      }
    });
  }
  Vectorized([=] {
    for (int64_t i = 0, first = 0; i < c.count; ++i, first += c.width) {
      T* out = y + c.rows[i] * k;
      ForTiles<T>(k, [&](auto sum, int64_t column) {
        for (int64_t e = first; e < first + c.width; ++e) {
          Prefetch(sum, x + c.columns[e + kAhead] * k + column);
          sum.AddScaled(data[e], x + c.columns[e] * k + column);
        }
        sum.AddTo(out + column);
      });
    }
  });
}

// x += A.T @ y, where x starts at the row `origin`.
template <typename T>
void Scatter(const Chunks c, const T* data, T* x, int64_t origin, const T* y, int64_t k) {
  data += c.slot;
  if (k == 1) {
    return WithWidth(c.width, [=](auto width) {
      for (int64_t i = 0, e = 0; i < c.count; ++i, e += width) {
        const T factor = y[c.rows[i]];
        for (int j = 0; j < width; ++j) x[c.columns[e + j] - origin] += data[e + j] * factor;
      }
    });
  }
  Vectorized([=] {
    for (int64_t i = 0, first = 0; i < c.count; ++i, first += c.width) {
      ForTiles<T>(k, [&](auto factor, int64_t column) {
        factor.Load(y + c.rows[i] * k + column);
        for (int64_t e = first; e < first + c.width; ++e) {
          Prefetch(factor, x + (c.columns[e + kAhead] - origin) * k + column);
          factor.AddScaledTo(data[e], x + (c.columns[e] - origin) * k + column);
        }
      });
    }
  });
}

// Sets each slot to the product of a row of y and a row of x.
template <typename T>
void Sample(const Chunks c, T* data, const T* x, const T* y, int64_t k) {
  data += c.slot;
  if (k == 1) {
    return WithWidth(c.width, [=](auto width) {
      for (int64_t i = 0, e = 0; i < c.count; ++i, e += width) {
        const T factor = y[c.rows[i]];
        for (int j = 0; j < width; ++j) data[e + j] = factor * x[c.columns[e + j]];
      }
    });
  }
  Vectorized([=] {
    for (int64_t i = 0, first = 0; i < c.count; ++i, first += c.width) {
      for (int64_t e = first; e < first + c.width; ++e) {
        __builtin_prefetch(x + c.columns[e + kAhead] * k);
        data[e] = Dot(y + c.rows[i] * k, x + c.columns[e] * k, k);
      }
    }
  });
}

}  // namespace jnpdispatch
