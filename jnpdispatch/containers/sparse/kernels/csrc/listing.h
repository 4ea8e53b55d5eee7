// Entries that a program's operands list, as those of a DynamicArray are.
//
// Operands may hold anything. So each index is checked where it is read, and an entry outside the
// shape is no entry.
#pragma once

#include "form.h"

namespace jnpdispatch {

inline bool IsBelow(int64_t index, int64_t length) { return uint64_t(index) < uint64_t(length); }

// Of the shape (batch, length). An input's batch may be 1, to share it.
struct Indices {
  int32_t* data;
  int64_t batch, length;
  int32_t* operator[](int64_t item) const { return data + (batch == 1 ? 0 : item) * length; }
};

// One matrix.
struct Listing {
  const int32_t *rows, *columns;
  int64_t count, height, width;
};

// A batch of them.
class Listings {
 public:
  Listings(Indices rows, Indices columns, Indices counts, int64_t batch, int64_t height,
           int64_t width)
      : rows(rows), columns(columns), counts(counts), height(height), width(width) {
    for (const Indices& indices : {rows, columns, counts}) {
      Require(indices.batch == 1 || indices.batch == batch, "the indices have another batch");
    }
    Require(rows.length == columns.length && counts.length == 1, "the indices are ragged");
    Require(IsBelow(height | width | rows.length, int64_t{1} << 31), "an axis is too long");
  }

  int64_t capacity() const { return rows.length; }
  Listing operator[](int64_t item) const {
    const int64_t count = std::clamp<int64_t>(*counts[item], 0, capacity());
    return {rows[item], columns[item], count, height, width};
  }

  // Ends an item of a result. One that does not fit keeps only its count, for a check to report.
  void Close(int64_t item, int64_t count) const {
    const int64_t used = count > capacity() ? 0 : count;
    std::fill(rows[item] + used, rows[item] + capacity(), height);
    std::fill(columns[item] + used, columns[item] + capacity(), width);
    *counts[item] = std::min<int64_t>(count, INT32_MAX);
  }

  const Indices rows, columns, counts;
  const int64_t height, width;
};

}  // namespace jnpdispatch
