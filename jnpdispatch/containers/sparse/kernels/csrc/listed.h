// The form y·(A @ x), for a listing. Its roles are A, x and y.
//
// Entries may come in any order, and may repeat. Sorted ones are quicker.
#pragma once

#include "listing.h"

namespace jnpdispatch {

class Listed final : public Form {
 public:
  explicit Listed(Listings listings) : listings_(listings) {}

  int64_t Length(int role) const override {
    return role == 0 ? listings_.capacity() : role == 1 ? listings_.width : listings_.height;
  }
  bool HasColumns(int role) const override { return role != 0; }
  int64_t Work() const override { return listings_.capacity(); }

  void Run(const Operands& o, const Pool& pool) const override {
    WithType(o.type, [&](auto zero) {
      using T = decltype(zero);
      T *data = (T*)o.data[0], *x = (T*)o.data[1], *y = (T*)o.data[2];
      Listing a = listings_[o.item];
      if (o.output == 0) {
        std::fill(data + a.count, data + Length(0), zero);
        return Sample<T>(a, data, x, y, o.columns, pool);
      }
      if (o.output == 1) a = {a.columns, a.rows, a.count, a.width, a.height}, std::swap(x, y);
      if (!AddByRows<T>(a, data, x, y, o.columns, pool)) {
        AddInShares<T>(a, data, x, y, o.columns, pool);
      }
    });
  }

 private:
  static constexpr int64_t kAhead = 16;    // entries to prefetch
  static constexpr int64_t kLongRow = 14;  // from which its end is worth a mispredicted branch

  static int64_t BlockLength(int64_t k) { return kPiece * std::max<int64_t>(16 / (k / 2 + 1), 2); }

  // The address is a number, since it may be outside the array.
  template <typename T>
  static void Prefetch(const T* array, int64_t at, size_t bytes = 1) {
    const uintptr_t address = uintptr_t(array) + uintptr_t(at) * sizeof(T);
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch((void*)(address + i));
  }

  template <typename T>
  static void Sample(const Listing a, T* data, const T* x, const T* y, int64_t k,
                     const Pool& pool) {
    const int64_t step = BlockLength(k);
    pool.Run((a.count + step - 1) / step, a.count * k, [=](int64_t block, int64_t) {
      const int64_t begin = block * step, end = std::min(begin + step, a.count);
      auto add = [=](auto product) {
        for (int64_t e = begin; e < end; ++e) {
          const int64_t row = a.rows[e], column = a.columns[e];
          if (IsBelow(row, a.height) && IsBelow(column, a.width))
            data[e] += product(e, row, column);
        }
      };
      std::fill(data + begin, data + end, T{});
      if (k == 1)
        return add([=](int64_t, int64_t row, int64_t column) { return y[row] * x[column]; });
      Vectorized([=] {
        if (k > kLongestSum) {
          return add([=](int64_t, int64_t i, int64_t j) { return Dot(y + i * k, x + j * k, k); });
        }
        ForWideTiles<T>(k, [=](auto zeros, int64_t at) {
          add([=](int64_t e, int64_t row, int64_t column) {
            const int64_t next = std::min(e + kAhead, a.count - 1);
            Prefetch(x, a.columns[next] * k + at, sizeof(zeros));
            Prefetch(y, a.rows[next] * k + at, sizeof(zeros));
            auto lanes = zeros;
            lanes.AddProducts(y + row * k + at, x + column * k + at);
            return lanes.Sum();
          });
        });
      });
    });
  }

  // For a vector, a test of each index would cost as much as the product. So a piece is tested in
  // one vectorised pass.
  template <typename T>
  static bool AddPiece(const Listing a, int64_t low, int64_t high, const T* data, const T* x,
                       T* y) {
    const int32_t *rows = a.rows, *columns = a.columns;
    const int64_t count = a.count;
    uint32_t last_row = 0, last_column = 0, changes = 0;
    Vectorized([=, &last_row, &last_column, &changes] {
      uint32_t row = rows[0] - uint32_t(low), column = columns[0], found = 0;
      for (int64_t e = 1; e < count; ++e) {
        row = std::max(row, rows[e] - uint32_t(low));
        column = std::max(column, uint32_t(columns[e]));
        found += (rows[e] != rows[e - 1]) + (rows[e] < rows[e - 1] ? uint32_t(kPiece) : 0);
      }
      last_row = row, last_column = column, changes = found;
    });
    auto term = [=](int64_t e) { return data[e] * x[columns[e]]; };
    auto prefetch_next_piece = [=](int64_t e) {
      Prefetch(rows, e + kPiece), Prefetch(columns, e + kPiece), Prefetch(data, e + kPiece);
    };
    int64_t e = 0;
    if (last_row >= high - low || last_column >= a.width) {
      for (; e < count; ++e) {
        if (!IsBelow(rows[e], a.height) || !IsBelow(columns[e], a.width)) continue;
        if (!IsBelow(rows[e] - low, high - low)) return false;
        y[rows[e]] += term(e);
      }
    } else if (changes * kLongRow < count) {
      while (e < count) {
        const int32_t row = rows[e];
        T sum{};
        for (; e + 3 < count && rows[e + 3] == row; e += 4) {
          prefetch_next_piece(e);
          sum += (term(e) + term(e + 1)) + (term(e + 2) + term(e + 3));
        }
        for (; e < count && rows[e] == row; ++e) sum += term(e);
        y[row] += sum;
      }
    } else {  // no branch on where a row ends, and four places at once so that no sum waits
      const int64_t quarter = count / 4;
      for (; e < quarter; ++e) {
        prefetch_next_piece(4 * e);
        for (int64_t i = 0; i < 4; ++i) y[rows[e + i * quarter]] += term(e + i * quarter);
      }
      for (e *= 4; e < count; ++e) y[rows[e]] += term(e);
    }
    return true;
  }

  // The same for as many of k columns as `zeros` has. Each run of one row adds up in registers.
  template <typename Lanes, typename T>
  static bool AddTile(const Listing a, int64_t low, int64_t high, const T* data, const T* x, T* y,
                      int64_t k, const Lanes& zeros) {
    auto ahead = [=](int64_t e) { return std::min(e + kAhead, a.count - 1); };
    for (int64_t e = 0; e < a.count;) {
      const int64_t row = a.rows[e];
      Lanes sum = zeros;
      Prefetch(y, a.rows[ahead(e)] * k, sizeof(sum));
      do {
        Prefetch(x, a.columns[ahead(e)] * k, sizeof(sum));
        const int64_t column = a.columns[e];
        if (IsBelow(column, a.width)) sum.AddScaled(data[e], x + column * k);
      } while (++e < a.count && a.rows[e] == row);
      if (IsBelow(row - low, high - low)) {
        sum.AddTo(y + row * k);
      } else if (IsBelow(row, a.height)) {
        return false;
      }
    }
    return true;
  }

  // Sets the rows of y from `low` to `high` to what some entries give them. Returns false if one of
  // those is in another row.
  template <typename T>
  static bool Add(const Listing a, int64_t begin, int64_t end, int64_t low, int64_t high,
                  const T* data, const T* x, T* y, int64_t k) {
    std::fill(y + low * k, y + high * k, T{});
    Carries<T> carries(y, 0, k, end - begin);
    bool fits = true;
    for (int64_t e = begin; e < end && fits; e += kPiece) {
      const Listing piece{a.rows + e, a.columns + e, std::min(kPiece, end - e), a.height, a.width};
      if (k == 1) {
        fits = AddPiece(piece, low, high, data + e, x, y);
      } else {
        Vectorized([=, &fits] {
          ForWideTiles<T>(k, [&](auto zeros, int64_t at) {
            fits &= AddTile(piece, low, high, data + e, x + at, y + at, k, zeros);
          });
        });
      }
      const int64_t row = piece.rows[carries.Choose(piece.count)];
      if (IsBelow(row - low, high - low)) carries.Show(row);
    }
    carries.GiveBack();
    return fits;
  }

  // Each block of entries claims the rows up to the next block's first. That fails, and then
  // returns false, if the rows are not sorted.
  template <typename T>
  static bool AddByRows(const Listing a, const T* data, const T* x, T* y, int64_t k,
                        const Pool& pool) {
    std::vector<int64_t> begins{0}, lows{0};
    for (int64_t e = BlockLength(k); e < a.count; e += BlockLength(k)) {
      while (e < a.count && a.rows[e] == a.rows[e - 1]) ++e;
      if (e == a.count || !IsBelow(a.rows[e], a.height)) continue;
      if (a.rows[e] < lows.back()) return false;
      begins.push_back(e), lows.push_back(a.rows[e]);
    }
    begins.push_back(a.count), lows.push_back(a.height);
    std::atomic<bool> is_sorted{true};
    pool.Run(begins.size() - 1, (a.count + a.height) * k, [&](int64_t i, int64_t) {
      if (is_sorted && !Add(a, begins[i], begins[i + 1], lows[i], lows[i + 1], data, x, y, k)) {
        is_sorted = false;
      }
    });
    return is_sorted;
  }

  // Shares of the entries add up apart, and then in order. The first uses the result itself.
  template <typename T>
  static void AddInShares(const Listing a, const T* data, const T* x, T* y, int64_t k,
                          const Pool& pool) {
    const int64_t size = a.height * k;
    const int64_t count = std::min(pool.ThreadsFor(a.count * k), 1 + a.count / (2 * a.height + 1));
    const std::unique_ptr<T[]> others(new T[(count - 1) * size]);
    PreferHugePages(others.get(), (count - 1) * size * sizeof(T));
    pool.Run(count, a.count * k, [&](int64_t s, int64_t) {
      T* sums = s ? others.get() + (s - 1) * size : y;
      Add(a, a.count * s / count, a.count * (s + 1) / count, 0, a.height, data, x, sums, k);
    });
    constexpr int64_t kStep = 4096;
    pool.Run((size + kStep - 1) / kStep, (count - 1) * size, [&](int64_t i, int64_t) {
      for (int64_t s = 0; s + 1 < count; ++s) {
        const T* sums = others.get() + s * size;
        for (int64_t j = i * kStep; j < std::min((i + 1) * kStep, size); ++j) y[j] += sums[j];
      }
    });
  }

  Listings listings_;
};

}  // namespace jnpdispatch
