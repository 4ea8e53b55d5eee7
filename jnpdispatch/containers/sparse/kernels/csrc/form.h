// A product as a trilinear form. It has three roles, and any two of them give the third.
//
// Invariant: a form checks its indices when it is made and keeps its own copy of them, or else
// checks each as it reads it. Contract checks the buffers' shapes against the form. So no kernel
// can leave its buffers.
#pragma once

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#include "parallel.h"
#include "sums.h"

namespace jnpdispatch {

inline void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// An array that the caller lends.
template <typename T>
struct Span {
  T* data;
  int64_t size;
  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& operator[](int64_t i) const { return data[i]; }
};

template <typename Indices>
void RequireBelow(const Indices& indices, int64_t length) {
  Require(0 <= length && length <= INT32_MAX, "an axis is too long");
  uint32_t outside = 0;
  for (int32_t index : indices) outside |= uint32_t(index) >= uint32_t(length);
  Require(!outside, "an index is out of range");
}

// A large buffer is often freshly mapped, and its page faults then cost more than the product.
inline void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 1 << 21;
  const uintptr_t begin = (uintptr_t(data) + kPage - 1) & -kPage;
  const uintptr_t end = (uintptr_t(data) + bytes) & -kPage;
  if (begin < end) madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

template <typename T>
std::vector<T> Copy(Span<const T> given) {
  std::vector<T> copy;
  copy.reserve(given.size);
  PreferHugePages(copy.data(), given.size * sizeof(T));
  copy.assign(given.begin(), given.end());
  return copy;
}

// One item of a batch. Of the three roles' buffers, only that of `output` is written.
struct Operands {
  Type type;
  int output;
  std::array<void*, 3> data;
  int64_t columns, item;
};

// What a program can refer to by name.
struct Named {
  virtual ~Named() = default;
};

class Form : public Named {
 public:
  virtual int64_t Length(int role) const = 0;
  virtual bool HasColumns(int role) const = 0;
  virtual int64_t Work() const = 0;
  virtual void Run(const Operands& operands, const Pool& pool) const = 0;
};

// A buffer of the shape (batch, length, columns). An input's batch may be 1, to share it.
struct Buffer {
  void* data;
  int64_t batch, length, columns;
};

inline void Contract(const Form& form, Type type, int64_t output, Buffer first, Buffer second,
                     Buffer result, const Pool& pool) {
  Require(0 <= output && output < 3, "there is no such role");
  std::array<Buffer, 3> buffers;
  buffers[output] = result, buffers[output == 0] = first, buffers[output == 2 ? 1 : 2] = second;
  const int64_t columns = buffers[2].columns;
  for (int role = 0; role < 3; ++role) {
    const Buffer& buffer = buffers[role];
    Require((buffer.batch == result.batch || buffer.batch == 1) &&
                buffer.length == form.Length(role) &&
                buffer.columns == (form.HasColumns(role) ? columns : 1),
            "an operand's shape does not fit the pattern");
  }
  int64_t bytes = 0;
  WithType(type, [&](auto zero) { bytes = sizeof(zero); });
  PreferHugePages(result.data, result.batch * result.length * result.columns * bytes);
  const int64_t work = form.Work() * columns * result.batch;
  pool.RunBatch(result.batch, work, [&](int64_t item, const Pool& threads) {
    Operands operands{type, int(output), {}, columns, item};
    for (int role = 0; role < 3; ++role) {
      const Buffer& b = buffers[role];
      operands.data[role] =
          (char*)b.data + (b.batch == 1 ? 0 : item) * b.length * b.columns * bytes;
    }
    form.Run(operands, threads);
  });
}

// Cuts the rows into blocks of about equal work, given the work before each row.
template <typename F>
std::vector<int64_t> CutRows(int64_t height, F work_before) {
  constexpr int64_t kWorkPerBlock = 1 << 15;
  std::vector<int64_t> bounds{0};
  while (bounds.back() < height) {
    const int64_t wanted = work_before(bounds.back()) + kWorkPerBlock;
    int64_t low = bounds.back() + 1, high = height;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      work_before(middle) < wanted ? low = middle + 1 : high = middle;
    }
    bounds.push_back(low);
  }
  return bounds;
}

}  // namespace jnpdispatch
