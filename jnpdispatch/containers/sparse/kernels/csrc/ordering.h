// Putting a listing's positions in row-major order, each once, and saying where each entry goes.
#pragma once

#include <numeric>

#include "listing.h"

namespace jnpdispatch {

class Ordering {
 public:
  // `targets` gets each entry's slot in the result. One that is no entry keeps the value it has.
  Ordering(Listing given, int32_t* targets, int32_t* rows, int32_t* columns, int64_t capacity)
      : given_(given),
        targets_(targets),
        rows_(rows),
        columns_(columns),
        capacity_(capacity),
        column_bits_(BitLength(given.width)) {}

  // Returns the number of positions, of which only the first `capacity` are written.
  int64_t Run(const Pool& pool) const {
    int64_t count = 0;
    uint64_t last = 0;
    const bool is_sorted = ForEntries([&](Keyed entry) {
      if (entry.key < last) return false;
      count += !count || entry.key != last;
      Write(entry, count - 1), last = entry.key;
      return true;
    });
    return is_sorted ? count : SortAndWrite(pool);
  }

 private:
  struct __attribute__((packed)) Keyed {
    uint64_t key;
    int32_t number;
  };

  static constexpr int kMostBits = 10;  // of a pass, so that its buckets' ends stay in the cache
  static constexpr int64_t kFewestToDeal = 16;

  static int BitLength(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

  // Stops when f returns false.
  template <typename F>
  bool ForEntries(F f) const {
    const Listing a = given_;
    for (int32_t e = 0; e < a.count; ++e) {
      const int64_t row = a.rows[e], column = a.columns[e];
      const bool is_entry = IsBelow(row, a.height) && IsBelow(column, a.width);
      if (is_entry && !f(Keyed{uint64_t(row) << column_bits_ | column, e})) return false;
    }
    return true;
  }

  void Write(Keyed entry, int64_t slot) const {
    targets_[entry.number] = slot;
    if (slot >= capacity_) return;
    rows_[slot] = entry.key >> column_bits_;
    columns_[slot] = entry.key & ((uint64_t{1} << column_bits_) - 1);
  }

  // Deals the entries into buckets by their leading bits, and then sorts each in the cache.
  int64_t SortAndWrite(const Pool& pool) const {
    const int bits = std::clamp(BitLength(given_.count) - kMostBits, 0, kMostBits);
    const int shift = std::max(BitLength(given_.height) + column_bits_ - bits, 0);
    const int64_t buckets = 1 << bits, work = 8 * given_.count;
    std::vector<int64_t> starts(buckets + 1), firsts(buckets + 1);
    ForEntries([&](Keyed entry) { return ++starts[(entry.key >> shift) + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const std::unique_ptr<Keyed[]> entries(new Keyed[starts.back()]);
    PreferHugePages(entries.get(), starts.back() * sizeof(Keyed));
    std::vector<int64_t> ends = starts;
    ForEntries([&](Keyed entry) { return entries[ends[entry.key >> shift]++] = entry, true; });

    auto is_first = [&](int64_t bucket, int64_t i) {
      return i == starts[bucket] || entries[i].key != entries[i - 1].key;
    };
    std::vector<std::vector<Keyed>> scratch(pool.ThreadsFor(work));
    pool.Run(buckets, work, [&](int64_t b, int64_t worker) {
      Sort(entries.get() + starts[b], ends[b] - starts[b], scratch[worker]);
      int64_t distinct = 0;
      for (int64_t i = starts[b]; i < ends[b]; ++i) distinct += is_first(b, i);
      firsts[b + 1] = distinct;
    });
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    pool.Run(buckets, work, [&](int64_t b, int64_t) {
      for (int64_t i = starts[b], slot = firsts[b] - 1; i < ends[b]; ++i) {
        Write(entries[i], slot += is_first(b, i));
      }
    });
    return firsts.back();
  }

  static void Sort(Keyed* entries, int64_t count, std::vector<Keyed>& scratch) {
    if (count >= kFewestToDeal) Deal(entries, count, scratch);
    for (int64_t i = 1; i < count; ++i) {
      const Keyed entry = entries[i];
      int64_t at = i;
      for (; at && entries[at - 1].key > entry.key; --at) entries[at] = entries[at - 1];
      entries[at] = entry;
    }
  }

  // Leaves every entry fewer than kFewestToDeal places from where it belongs.
  static void Deal(Keyed* entries, int64_t count, std::vector<Keyed>& scratch) {
    uint64_t low = UINT64_MAX, high = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t key = entries[i].key;
      low = std::min(low, key), high = std::max(high, key);
    }
    if (low == high) return;
    const int shift = std::max(BitLength(high - low) - std::min(BitLength(count), kMostBits), 0);
    const int64_t buckets = ((high - low) >> shift) + 1;
    int32_t ends[(1 << kMostBits) + 1];
    std::fill_n(ends, buckets + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++ends[((entries[i].key - low) >> shift) + 1];
    std::partial_sum(ends, ends + buckets, ends);
    scratch.assign(entries, entries + count);
    for (const Keyed& entry : scratch) entries[ends[(entry.key - low) >> shift]++] = entry;
    for (int64_t b = 0, start = 0; b < buckets; start = ends[b++]) {
      if (ends[b] - start >= kFewestToDeal) Deal(entries + start, ends[b] - start, scratch);
    }
  }

  Listing given_;
  int32_t *targets_, *rows_, *columns_;
  int64_t capacity_;
  int column_bits_;
};

}  // namespace jnpdispatch
