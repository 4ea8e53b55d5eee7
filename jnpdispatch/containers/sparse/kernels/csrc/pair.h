// The product of two sparse matrices, one row at a time, in a dense row of scratch space.
#pragma once

#include <utility>

#include "form.h"

namespace jnpdispatch {

// A pattern in compressed rows, checked.
struct Rows {
  Rows(int64_t width, Span<const int64_t> given_pointers, Span<const int32_t> given_columns)
      : width(width), pointers(Copy(given_pointers)), columns(Copy(given_columns)) {
    Require(!pointers.empty() && pointers.front() == 0 && pointers.back() == nnz() &&
                std::is_sorted(pointers.begin(), pointers.end()),
            "the row pointers do not fit the entries");
    RequireBelow(columns, width);
  }
  int64_t height() const { return pointers.size() - 1; }
  int64_t nnz() const { return columns.size(); }

  bool HasLongColumn() const {
    if (height() <= kLongestSum) return false;
    std::vector<uint16_t> counts(width);
    return std::any_of(columns.begin(), columns.end(),
                       [&](int32_t column) { return ++counts[column] > kLongestSum; });
  }

  int64_t width;
  std::vector<int64_t> pointers;
  std::vector<int32_t> columns;
};

// The patterns of A and B, and blocks of A's rows that have about equally many scalar products.
struct Factors {
  Factors(Rows left, Rows right) : a(std::move(left)), b(std::move(right)) {
    Require(a.width == b.height(), "the shapes do not multiply");
    std::vector<int64_t> before(a.height() + 1);
    for (int64_t row = 0; row < a.height(); ++row) {
      for (int64_t e = a.pointers[row]; e < a.pointers[row + 1]; ++e) {
        work += 1 + b.pointers[a.columns[e] + 1] - b.pointers[a.columns[e]];
      }
      before[row + 1] = ++work;
      has_long_row |= a.pointers[row + 1] - a.pointers[row] > kLongestSum;
    }
    bounds = CutRows(a.height(), [&](int64_t row) { return before[row]; });
  }
  int64_t blocks() const { return bounds.size() - 1; }

  // Calls f(row, scratch) for every row. Each thread has `length` elements of scratch, first zero.
  template <typename T, typename F>
  void ForRows(const Pool& pool, int64_t length, F f) const {
    std::vector<std::vector<T>> scratch(pool.ThreadsFor(work));
    pool.Run(blocks(), work, [&](int64_t block, int64_t worker) {
      scratch[worker].resize(length);
      for (int64_t row = bounds[block]; row < bounds[block + 1]; ++row)
        f(row, scratch[worker].data());
    });
  }

  // Calls f(entry of A, the first entry of B that it meets, the end of those), for one row.
  // B's rows are met at random, so those to come are prefetched, with their `values`.
  template <typename T, typename F>
  void ForEntries(int64_t row, const T* values, F f) const {
    const int32_t* inner = a.columns.data();
    const int64_t *starts = b.pointers.data(), last = a.nnz() - 1;
    for (int64_t e = a.pointers[row], end = a.pointers[row + 1]; e < end; ++e) {
      __builtin_prefetch(starts + inner[std::min(e + 8, last)]);
      const int64_t next = starts[inner[std::min(e + 4, last)]];
      __builtin_prefetch(b.columns.data() + next);
      __builtin_prefetch(values + next);
      f(e, starts[inner[e]], starts[inner[e] + 1]);
    }
  }

  void CountRows(Span<int64_t> lengths, const Pool& pool) const {
    Require(lengths.size == a.height(), "there is not a length for each row");
    const int32_t* columns = b.columns.data();
    ForRows<int32_t>(pool, b.width, [&](int64_t row, int32_t* last_seen) {
      int64_t length = 0;
      ForEntries(row, columns, [&](int64_t, int64_t f, int64_t end) {
        for (; f < end; ++f) {
          length += last_seen[columns[f]] != row + 1;
          last_seen[columns[f]] = row + 1;
        }
      });
      lengths[row] = length;
    });
  }

  // A bit for each column, and one for each word of those, gives the columns in order with no sort.
  void ListColumns(Span<const int64_t> pointers, Span<int32_t> found, const Pool& pool) const {
    Require(pointers.size == a.height() + 1 && pointers[0] == 0 &&
                pointers[a.height()] == found.size &&
                std::is_sorted(pointers.begin(), pointers.end()),
            "the row pointers do not fit the entries");
    const int64_t words = b.width / 64 + 1, pages = words / 64 + 1;
    const int32_t* columns = b.columns.data();
    ForRows<uint64_t>(pool, words + 2 * pages + 1, [&](int64_t row, uint64_t* bits) {
      uint64_t *summary = bits + words, *touched = summary + pages, *last = touched;
      ForEntries(row, columns, [&](int64_t, int64_t f, int64_t end) {
        for (; f < end; ++f) {
          const uint32_t column = columns[f], word = column / 64, page = word / 64;
          *last = page, last += !summary[page];
          bits[word] |= uint64_t{1} << column % 64;
          summary[page] |= uint64_t{1} << word % 64;
        }
      });
      std::sort(touched, last);
      int64_t at = pointers[row];
      const int64_t stop = pointers[row + 1];
      for (; touched < last; ++touched) {
        for (uint64_t page = std::exchange(summary[*touched], 0); page; page &= page - 1) {
          const int64_t word = *touched * 64 + __builtin_ctzll(page);
          for (uint64_t set = std::exchange(bits[word], 0); set && at < stop; set &= set - 1) {
            found[at++] = word * 64 + __builtin_ctzll(set);
          }
        }
      }
    });
  }

  Rows a, b;
  int64_t work = 0;
  bool has_long_row = false;  // of A
  std::vector<int64_t> bounds;
};

// Where a matrix's entries lie in its buffer.
struct Storage {
  // With no slots, they are in row-major order.
  Storage(int64_t nnz, int64_t size, Span<const int32_t> given) : size(size), slots(Copy(given)) {
    Require(slots.empty() ? size == nnz : int64_t(slots.size()) == nnz, "an entry has no slot");
    RequireBelow(slots, size);
  }
  int64_t operator[](int64_t entry) const { return slots.empty() ? entry : slots[entry]; }

  int64_t size;
  std::vector<int32_t> slots;
};

// The form sum(C * (A @ B)). Its roles are A, B and C.
class Pair final : public Form {
 public:
  Pair(Factors factors, Rows product, std::array<Storage, 3> storage)
      : factors_(std::move(factors)), c_(std::move(product)), storage_(std::move(storage)) {
    Require(c_.height() == factors_.a.height() && c_.width == factors_.b.width,
            "the product has another shape");
  }

  int64_t Length(int role) const override { return storage_[role].size; }
  bool HasColumns(int) const override { return false; }
  int64_t Work() const override { return factors_.work; }

  void Run(const Operands& o, const Pool& pool) const override {
    WithType(o.type, [&](auto zero) {
      using T = decltype(zero);
      T *a = (T*)o.data[0], *b = (T*)o.data[1], *c = (T*)o.data[2];
      const Storage& result = storage_[o.output];
      if (!result.slots.empty() && result.size > int64_t(result.slots.size())) {
        std::fill_n((T*)o.data[o.output], Length(o.output), zero);  // for the padding
      }
      if (o.output == 1) {
        return factors_.a.HasLongColumn() ? IntoB<T, Wide<T>>(a, b, c, pool)
                                          : IntoB<T, T>(a, b, c, pool);
      }
      std::vector<T> by_rows;  // B is read many times
      by_rows.reserve(storage_[1].slots.size());
      PreferHugePages(by_rows.data(), by_rows.capacity() * sizeof(T));
      for (int32_t slot : storage_[1].slots) by_rows.push_back(b[slot]);
      if (!by_rows.empty()) b = by_rows.data();
      o.output == 2 ? IntoC<T>(a, b, c, pool) : IntoA<T>(a, b, c, pool);
    });
  }

 private:
  template <typename T>
  void Spread(const T* c, int64_t row, T* dense) const {
    for (int64_t g = c_.pointers[row]; g < c_.pointers[row + 1]; ++g) {
      dense[c_.columns[g]] = c[storage_[2][g]];
    }
  }

  template <typename T>
  void IntoC(const T* a, const T* b, T* c, const Pool& pool) const {
    const int32_t* columns = factors_.b.columns.data();
    auto add_row = [&](int64_t row, auto* dense) {
      using Sum = std::decay_t<decltype(*dense)>;
      factors_.ForEntries(row, b, [&](int64_t e, int64_t f, int64_t end) {
        for (const T factor = a[storage_[0][e]]; f < end; ++f) {
          dense[columns[f]] += As<Sum>(factor * b[f]);
        }
      });
      for (int64_t g = c_.pointers[row]; g < c_.pointers[row + 1]; ++g) {
        c[storage_[2][g]] = As<T>(std::exchange(dense[c_.columns[g]], Sum{}));
      }
    };
    if (factors_.has_long_row) return factors_.ForRows<Wide<T>>(pool, c_.width, add_row);
    factors_.ForRows<T>(pool, c_.width, add_row);
  }

  template <typename T>
  void IntoA(T* a, const T* b, const T* c, const Pool& pool) const {
    const int32_t* columns = factors_.b.columns.data();
    factors_.ForRows<T>(pool, c_.width, [&](int64_t row, T* dense) {
      Spread(c, row, dense);
      factors_.ForEntries(row, b, [&](int64_t e, int64_t f, int64_t end) {
        auto add_up = [&](auto sum) {
          for (; f < end; ++f) sum += As<decltype(sum)>(b[f] * dense[columns[f]]);
          return As<T>(sum);
        };
        a[storage_[0][e]] = end - f > kLongestSum ? add_up(Wide<T>{}) : add_up(T{});
      });
    });
  }

  // Any row can add to any entry of B. So shares of the rows add up apart, and then in order.
  template <typename T, typename Sum>
  void IntoB(const T* a, T* b, const T* c, const Pool& pool) const {
    const int64_t nnz = factors_.b.nnz(), blocks = factors_.blocks();
    const int64_t count = std::min(pool.ThreadsFor(Work()), 1 + Work() / (2 * nnz + 1));
    const int32_t* columns = factors_.b.columns.data();
    std::vector<std::vector<Sum>> shares(count);
    pool.Run(count, Work(), [&](int64_t s, int64_t) {
      shares[s].resize(nnz);
      std::vector<T> dense(c_.width);
      Sum* sums = shares[s].data();
      const int64_t stop = factors_.bounds[blocks * (s + 1) / count];
      for (int64_t row = factors_.bounds[blocks * s / count]; row < stop; ++row) {
        Spread(c, row, dense.data());
        factors_.ForEntries(row, sums, [&](int64_t e, int64_t f, int64_t end) {
          for (const T factor = a[storage_[0][e]]; f < end; ++f)
            sums[f] += As<Sum>(factor * dense[columns[f]]);
        });
      }
    });
    for (int64_t f = 0; f < nnz; ++f) {
      Sum sum{};
      for (const std::vector<Sum>& share : shares) sum += share[f];
      b[storage_[1][f]] = As<T>(sum);
    }
  }

  Factors factors_;
  Rows c_;
  std::array<Storage, 3> storage_;
};

}  // namespace jnpdispatch
