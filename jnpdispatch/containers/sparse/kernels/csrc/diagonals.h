// The diagonals of a layout. Each kernel does a range of the rows or of the columns.
#pragma once

#include "form.h"

namespace jnpdispatch {

class Diagonals {
 public:
  // `table` has an offset, a first row and a length for each diagonal. `bits` has a byte for each
  // row and each eight diagonals, which tells entries from holes.
  Diagonals(int64_t height, int64_t width, Span<const int64_t> table, Span<const uint8_t> bits)
      : height_(height), bits_(bits.begin(), bits.end()) {
    Require(table.size % 3 == 0 && bits.size == (table.size / 3 + 7) / 8 * height,
            "the diagonals do not fit their mask");
    for (int64_t d = 0; d < table.size / 3; ++d) {
      const int64_t offset = table[3 * d], first = table[3 * d + 1], length = table[3 * d + 2];
      Require(0 <= first && first <= height && 0 <= length && length <= height - first &&
                  -first <= offset && offset <= width - first - length,
              "a diagonal is out of range");
      const uint8_t *mask = bits_.data() + d / 8 * height, bit = 1 << d % 8;
      uint8_t everywhere = bit;
      for (int64_t row = first; row < first + length; ++row) everywhere &= mask[row];
      all_.push_back({offset, first, first + length, size_ - first, d / 8, bit, everywhere != 0});
      size_ += length;
    }
  }

  int64_t count() const { return all_.size(); }
  int64_t size() const { return size_; }

  // Sets out[begin:end] to that part of A @ in or of A.T @ in, or adds that to it.
  template <typename T>
  void Multiply(bool transposed, bool adds, const T* data, const T* in, T* out, int64_t k,
                int64_t begin, int64_t end) const {
    if (!adds && (k == 1 || all_.empty())) std::fill(out + begin * k, out + end * k, T{});
    if (all_.empty()) return;
    std::vector<Piece<T>> pieces;
    for (const Diagonal& d : all_) {
      const int64_t shift = transposed ? d.offset : 0;
      const int64_t low = std::max(d.first + shift, begin), high = std::min(d.last + shift, end);
      if (low >= high) continue;
      const int64_t row = low - shift;
      pieces.push_back({data + d.origin + row, in + (transposed ? row : row + d.offset) * k,
                        Mask(d) + row, low, high - low, d.bit, d.is_full});
    }
    if (k == 1) {
      Vectorized([&] {
        for (const Piece<T>& piece : pieces) AddProducts(piece, out + piece.start);
      });
    } else {
      Vectorized([&] { MultiplyColumns(pieces, adds, out, k, begin, end); });
    }
  }

  // Sets the slots of these rows to the products of rows of y and x, and their holes to zero.
  template <typename T>
  void Sample(T* data, const T* x, const T* y, int64_t k, int64_t begin, int64_t end) const {
    if (all_.empty()) return;
    Vectorized([=] {
      const int64_t step = k == 1 ? end - begin : 64;  // rows of y that stay in the cache
      for (int64_t start = begin; start < end; start += step) {
        for (const Diagonal d : all_) {
          const int64_t low = std::max(d.first, start),
                        high = std::min({d.last, start + step, end});
          const uint8_t* mask = Mask(d);
          if (k == 1) {
            for (int64_t r = low; r < high; ++r) {
              data[d.origin + r] = Masked(y[r] * x[r + d.offset], mask[r] & d.bit);
            }
            continue;
          }
          for (int64_t r = low; r < high; ++r) {
            data[d.origin + r] = mask[r] & d.bit ? Dot(y + r * k, x + (r + d.offset) * k, k) : T{};
          }
        }
      }
    });
  }

 private:
  struct Diagonal {
    int64_t offset, first, last;
    int64_t origin;  // the slot that row 0 would have
    int64_t plane;
    uint8_t bit;
    bool is_full;
  };

  // The part of a diagonal that adds to `length` rows of the result, from `start` on.
  template <typename T>
  struct Piece {
    const T *data, *in;
    const uint8_t* mask;
    int64_t start, length;
    uint8_t bit;
    bool is_full;
  };

  const uint8_t* Mask(const Diagonal& d) const { return bits_.data() + d.plane * height_; }

  template <typename T>
  static void AddProducts(const Piece<T> p, T* __restrict out) {
    if (p.is_full) {
      for (int64_t i = 0; i < p.length; ++i) out[i] += p.data[i] * p.in[i];
      return;
    }
    for (int64_t i = 0; i < p.length; ++i) {
      out[i] += Masked(p.data[i] * p.in[i], p.mask[i] & p.bit);
    }
  }

  template <typename T>
  static void MultiplyColumns(const std::vector<Piece<T>>& pieces, bool adds, T* out, int64_t k,
                              int64_t begin, int64_t end) {
    const Piece<T>*first = pieces.data(), *last = first + pieces.size();
    int64_t low = begin, high = end;  // the rows that every piece reaches
    for (const Piece<T>& p : pieces) {
      low = std::max(low, p.start), high = std::min(high, p.start + p.length);
    }
    // Several rows at once share the work of stepping through the diagonals.
    auto rows = [&](int64_t row, auto count, auto is_inside) {
      ForTiles<T>(k, [&](auto zero, int64_t column) {
        decltype(zero) sums[decltype(count)::value] = {};
        for (const Piece<T>* p = first; p < last; ++p) {
          const int64_t i = row - p->start;
          if (!is_inside && uint64_t(i) >= uint64_t(p->length)) continue;
          const T *data = p->data + i, *in = p->in + i * k + column;
          for (int r = 0; r < count; ++r) {
            if (p->mask[i + r] & p->bit) sums[r].AddScaled(data[r], in + r * k);
          }
        }
        for (int r = 0; r < count; ++r) {
          T* to = out + (row + r) * k + column;
          adds ? sums[r].AddTo(to) : sums[r].Store(to);
        }
      });
    };
    constexpr int kRows = sizeof(T) == 4 ? 4 : 2;
    for (int64_t row = begin; row < end;) {
      if (low <= row && row + kRows <= high) {
        rows(row, std::integral_constant<int, kRows>{}, std::true_type{}), row += kRows;
      } else {
        rows(row++, std::integral_constant<int, 1>{}, std::false_type{});
      }
    }
  }

  int64_t height_, size_ = 0;
  std::vector<uint8_t> bits_;
  std::vector<Diagonal> all_;
};

}  // namespace jnpdispatch
