// Keeping long sums accurate. In single precision, an addition to a large total loses much of its
// term, so a total that takes more than kLongestSum terms is kept in double precision.
#pragma once

#include <vector>

#include "numbers.h"

namespace jnpdispatch {

constexpr int64_t kLongestSum = 2048;
constexpr int64_t kPiece = 1000;  // terms that are added between two looks at the totals

template <typename Real>
double Widen(Real x) {
  return x;
}
template <typename Real>
Complex<double> Widen(Complex<Real> x) {
  return {x.re, x.im};
}
template <typename T>
using Wide = decltype(Widen(T{}));

template <typename T, typename From>
T As(From x) {
  if constexpr (std::is_floating_point_v<T>) {
    return x;
  } else {
    return {decltype(T::re)(x.re), decltype(T::re)(x.im)};
  }
}

// For a kernel that adds terms to the rows of a result in any order, and cannot afford to count.
//
// After each piece of terms it shows the row that one of them went to. A row that is shown twice is
// a busy one, and from then on its total is moved here whenever it is shown. So the busier a row,
// the more often it is emptied: on average after kPiece of its own terms.
template <typename T>
class Carries {
 public:
  // The row `origin` of the result, which has k columns, is at `sums`.
  Carries(T* sums, int64_t origin, int64_t k, int64_t terms) : sums_(sums), origin_(origin), k_(k) {
    if (std::is_same_v<T, Wide<T>> || terms <= kLongestSum) return;  // Show then does nothing
    size_t size = 8;
    while (int64_t(size) < 2 * (terms / kPiece + 1)) size *= 2;
    seen_.assign(size, {});
  }

  // Which of a piece's terms to show. It is irregular, since a pattern may be periodic.
  int64_t Choose(int64_t count) {
    return ((state_ = state_ * 1664525u + 1013904223u) >> 8) % count;
  }

  void Show(int64_t row) {
    if (seen_.empty()) return;
    size_t at = row * 0x9E3779B97F4A7C15u >> 32;
    while (seen_[at &= seen_.size() - 1].row != row) {
      if (seen_[at].row < 0) {
        if (2 * ++rows_seen_ <= seen_.size()) seen_[at].row = row;  // the table never fills
        return;
      }
      ++at;
    }
    if (seen_[at].number < 0) {
      seen_[at].number = busy_.size();
      busy_.push_back(row);
      totals_.resize(busy_.size() * k_);
    }
    T* sums = sums_ + (row - origin_) * k_;
    Wide<T>* totals = totals_.data() + seen_[at].number * k_;
    for (int64_t j = 0; j < k_; ++j) totals[j] += Widen(sums[j]), sums[j] = T{};
  }

  void GiveBack() {
    for (size_t i = 0; i < busy_.size(); ++i) {
      T* sums = sums_ + (busy_[i] - origin_) * k_;
      for (int64_t j = 0; j < k_; ++j) sums[j] = As<T>(totals_[i * k_ + j] + Widen(sums[j]));
    }
  }

 private:
  struct Seen {
    int32_t row = -1, number = -1;
  };

  T* sums_;
  int64_t origin_, k_;
  uint32_t state_ = 0;
  size_t rows_seen_ = 0;
  std::vector<Seen> seen_;
  std::vector<int64_t> busy_;
  std::vector<Wide<T>> totals_;
};

template <typename T>
T Dot(const T* y, const T* x, int64_t k) {
  auto part = [=](int64_t begin, int64_t count) {
    T sum{};
    ForTiles<T>(count, [&](auto lanes, int64_t column) {
      lanes.AddProducts(y + begin + column, x + begin + column);
      sum += lanes.Sum();
    });
    return sum;
  };
  if (k <= kLongestSum) return part(0, k);
  Wide<T> total{};
  for (int64_t at = 0; at < k; at += kLongestSum) {
    total += Widen(part(at, k - at < kLongestSum ? k - at : kLongestSum));
  }
  return As<T>(total);
}

}  // namespace jnpdispatch
