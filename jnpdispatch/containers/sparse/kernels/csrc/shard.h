// The form y·(A @ x), for one device's share of a ShardedMatrix. Its roles are A, x and y.
//
// Its indices are operands of the program, and so may hold anything. Each is checked as it is read,
// and an entry outside the shape is padding. The devices run side by side, so this uses one thread.
#pragma once

#include <cstring>

#include "chunks.h"
#include "form.h"

namespace jnpdispatch {

class Shard final : public Form {
 public:
  // Entry j of chunk i is at j * rows.size + i, in `columns` and in the values.
  Shard(int64_t height, int64_t width, Span<const int32_t> rows, Span<const int32_t> columns)
      : height_(height), width_(width), rows_(rows), columns_(columns) {
    Require(rows.size ? columns.size % rows.size == 0 : !columns.size, "the chunks are ragged");
  }

  int64_t Length(int role) const override {
    return role == 0 ? columns_.size : role == 1 ? width_ : height_;
  }
  bool HasColumns(int role) const override { return role != 0; }
  int64_t Work() const override { return columns_.size; }

  void Run(const Operands& o, const Pool&) const override {
    WithType(o.type, [&](auto zero) {
      using T = decltype(zero);
      T *data = (T*)o.data[0], *x = (T*)o.data[1], *y = (T*)o.data[2];
      const int64_t k = o.columns;
      std::fill_n((T*)o.data[o.output], Length(o.output) * (o.output ? k : 1), zero);
      const int64_t chunks = rows_.size, depth = chunks ? columns_.size / chunks : 0;
      if (!depth) return;
      const bool is_real_gather = k == 1 && o.output == 2 && std::is_floating_point_v<T> &&
                                  depth <= kWidestChunk && width_;
      const bool by_column = o.output == 1;
      const int64_t step = by_column ? kPiece / depth + 1 : kPiece;
      Carries<T> carries((T*)o.data[o.output], 0, k, o.output ? columns_.size : 0);
      for (int64_t begin = 0; begin < chunks; begin += step) {
        const int64_t end = std::min(begin + step, chunks);
        if (is_real_gather) {
          if constexpr (std::is_floating_point_v<T>) GatherVector(begin, end, data, x, y);
        } else if (k == 1) {
          Loop(o.output, begin, end, data, x, y, std::integral_constant<int64_t, 1>{});
        } else {
          Vectorized([&] { Loop(o.output, begin, end, data, x, y, k); });
        }
        const int64_t chunk = begin + carries.Choose(end - begin);
        const int64_t line =
            by_column ? columns_[chunk + chunks * carries.Choose(depth)] : rows_[chunk];
        if (uint64_t(line) < uint64_t(Length(o.output))) carries.Show(line);
      }
      carries.GiveBack();
    });
  }

 private:
  static constexpr int kLanes = 8;

  // y += A @ x for one chunk. Padding takes no branch, since a processor could not foresee it.
  template <typename T, typename Depth>
  void GatherChunk(int64_t i, Depth depth, const T* data, const T* x, T* y) const {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    T sum = 0;
    for (int64_t j = 0, e = i; j < depth; ++j, e += rows_.size) {
      const uint32_t column = columns_[e];
      const Bits is_entry = -Bits(column < width_);
      T term = data[e] * x[column & is_entry];
      Bits bits;
      std::memcpy(&bits, &term, sizeof(T));
      bits &= is_entry;
      std::memcpy(&term, &bits, sizeof(T));
      sum += term;
    }
    if (uint32_t(rows_[i]) < height_) y[rows_[i]] += sum;
  }

  // Whether these indices follow one another, and lie below `length`.
  static bool IsRun(const int32_t* at, int64_t length) {
    uint32_t differences = 0;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) differences |= uint32_t(at[lane]) - at[0] - lane;
    return !differences && at[0] >= 0 && at[0] <= length - kLanes;
  }

  // The same for kLanes chunks. On a grid they read runs of x, which need no gather.
  template <typename T, typename Depth>
  bool GatherRuns(int64_t i, Depth depth, const T* data, const T* x, T* y) const {
    if (int64_t(rows_[i + kLanes - 1]) - rows_[i] != kLanes - 1) return false;
    if (!IsRun(&rows_[i], height_)) return false;
    typedef T Values __attribute__((vector_size(kLanes * sizeof(T)), aligned(1), may_alias));
    Values sums{};
    for (int64_t j = 0, e = i; j < depth; ++j, e += rows_.size) {
      if (!IsRun(&columns_[e], width_)) return false;
      sums += *(const Values*)(data + e) * *(const Values*)(x + columns_[e]);
    }
    *(Values*)(y + rows_[i]) += sums;
    return true;
  }

  template <typename T>
  void GatherVector(int64_t begin, int64_t end, const T* data, const T* x, T* y) const {
    WithWidth(columns_.size / rows_.size, [&](auto depth) {
      Vectorized([=, form = *this] {
        for (int64_t i = begin; i < end;) {
          const bool are_runs = i + kLanes <= end && form.GatherRuns(i, depth, data, x, y);
          const int64_t next = std::min(i + kLanes, end);
          for (; !are_runs && i < next; ++i) form.GatherChunk(i, depth, data, x, y);
          i = next;
        }
      });
    });
  }

  template <typename T, typename Count>
  void Loop(int output, int64_t begin, int64_t end, T* data, T* x, T* y, Count k) const {
    const int64_t chunks = rows_.size, size = columns_.size, width = width_;
    const int32_t* columns = columns_.data;
    for (int64_t i = begin; i < end; ++i) {
      if (uint64_t(int64_t(rows_[i])) >= uint64_t(height_)) continue;
      T* row = y + rows_[i] * k;
      auto entries = [&](auto f) {
        for (int64_t e = i; e < size; e += chunks) {
          const int64_t column = columns[e];
          if (uint64_t(column) < uint64_t(width)) f(data[e], x + column * k);
        }
      };
      if (output == 0) {
        entries([&](T& value, T* other) { value = Dot(row, other, k); });
        continue;
      }
      ForTiles<T>(k, [&](auto lanes, int64_t at) {
        if (output == 1) {
          lanes.Load(row + at);
          entries([&](T& value, T* other) { lanes.AddScaledTo(value, other + at); });
        } else {
          entries([&](T& value, T* other) { lanes.AddScaled(value, other + at); });
          lanes.AddTo(row + at);
        }
      });
    }
  }

  int64_t height_, width_;
  Span<const int32_t> rows_, columns_;
};

}  // namespace jnpdispatch
