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
    const int64_t count = MergeAndWrite();
    return count < 0 ? SortAndWrite(pool) : count;
  }

 private:
  struct __attribute__((packed)) Keyed {
    uint64_t key;
    int32_t number;
  };

  static constexpr int kMostBits = 10;  // of a pass, so that its buckets' ends stay in the cache
  static constexpr int64_t kFewestToDeal = 16;

  static int BitLength(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

  // The first entry from `e` on, or at `end` one with a key beyond all others.
  Keyed Next(int64_t e, int64_t end) const {
    for (; e < end; ++e) {
      const int64_t row = given_.rows[e], column = given_.columns[e];
      if (IsBelow(row, given_.height) && IsBelow(column, given_.width)) {
        return {uint64_t(row) << column_bits_ | column, int32_t(e)};
      }
    }
    return {UINT64_MAX, int32_t(end)};
  }

  template <typename F>
  void ForEntries(F f) const {
    const int64_t end = given_.count;
    for (Keyed entry = Next(0, end); entry.number < end; entry = Next(entry.number + 1, end))
      f(entry);
  }

  void Write(Keyed entry, int64_t slot) const {
    targets_[entry.number] = slot;
    if (slot >= capacity_) return;
    rows_[slot] = entry.key >> column_bits_;
    columns_[slot] = entry.key & ((uint64_t{1} << column_bits_) - 1);
  }

  // For one sorted run, as a selection has, or two, as a sum has. Returns -1 if there are more.
  int64_t MergeAndWrite() const {
    const int64_t end = given_.count;
    Keyed right = Next(0, end);
    for (uint64_t last = 0; right.number < end && last <= right.key;) {
      last = right.key, right = Next(right.number + 1, end);
    }
    const int64_t middle = right.number;
    Keyed left = Next(0, middle);
    int64_t count = 0;
    for (uint64_t last = 0; left.number < middle || right.number < end;) {
      const bool is_left = left.key <= right.key;
      const Keyed entry = is_left ? left : right;
      if (entry.key < last) return -1;
      count += !count || entry.key != last;
      Write(entry, count - 1), last = entry.key;
      is_left ? left = Next(left.number + 1, middle) : right = Next(right.number + 1, end);
    }
    return count;
  }

  // Deals the entries into buckets by their leading bits, and then sorts each in the cache.
  int64_t SortAndWrite(const Pool& pool) const {
    const int bits = std::clamp(BitLength(given_.count) - kMostBits, 0, kMostBits);
    const int shift = std::max(BitLength(given_.height) + column_bits_ - bits, 0);
    const int64_t buckets = 1 << bits, work = 8 * given_.count;
    std::vector<int64_t> starts(buckets + 1), firsts(buckets + 1);
    ForEntries([&](Keyed entry) { ++starts[(entry.key >> shift) + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const std::unique_ptr<Keyed[]> entries(new Keyed[starts.back()]);
    PreferHugePages(entries.get(), starts.back() * sizeof(Keyed));
    std::vector<int64_t> ends = starts;
    ForEntries([&](Keyed entry) { entries[ends[entry.key >> shift]++] = entry; });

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
