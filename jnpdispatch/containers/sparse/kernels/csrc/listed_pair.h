// The product of two listings in row-major order. They are compressed, and so checked, for pair.h.
#pragma once

#include <numeric>

#include "listing.h"
#include "pair.h"

namespace jnpdispatch {

inline Rows Compress(const Listing& a) {
  const Span<const int32_t> rows{a.rows, a.count};
  RequireBelow(rows, a.height);
  Require(std::is_sorted(rows.begin(), rows.end()), "the rows are out of order");
  std::vector<int64_t> pointers(a.height + 1);
  for (int32_t row : rows) ++pointers[row + 1];
  std::partial_sum(pointers.begin(), pointers.end(), pointers.begin());
  return Rows(a.width, {pointers.data(), a.height + 1}, {a.columns, a.count});
}

// Lists the positions of A @ B as an item of `product`.
inline void ListProduct(const Listing& a, const Listing& b, const Listings& product, int64_t item,
                        const Pool& pool) {
  const Factors factors(Compress(a), Compress(b));
  std::vector<int64_t> pointers(a.height + 1);
  factors.CountRows({pointers.data() + 1, a.height}, pool);
  std::partial_sum(pointers.begin(), pointers.end(), pointers.begin());
  const int64_t count = pointers.back();
  product.Close(item, count);
  if (count > product.capacity()) return;
  factors.ListColumns({pointers.data(), a.height + 1}, {product.columns[item], count}, pool);
  for (int64_t row = 0; row < a.height; ++row) {
    std::fill(product.rows[item] + pointers[row], product.rows[item] + pointers[row + 1], row);
  }
}

// The form sum(C * (A @ B)). Its roles are A, B and C.
class ListedPair final : public Form {
 public:
  explicit ListedPair(std::array<Listings, 3> listings) : listings_(listings) {}

  int64_t Length(int role) const override { return listings_[role].capacity(); }
  bool HasColumns(int) const override { return false; }
  int64_t Work() const override { return Length(0) + Length(1) + Length(2); }

  void Run(const Operands& o, const Pool& pool) const override {
    const Listing a = listings_[0][o.item], b = listings_[1][o.item], c = listings_[2][o.item];
    auto in_order = [](const Listing& listing) {
      return Storage(listing.count, listing.count, {nullptr, 0});
    };
    const Pair pair(Factors(Compress(a), Compress(b)), Compress(c),
                    {in_order(a), in_order(b), in_order(c)});
    pair.Run(o, pool);
    WithType(o.type, [&](auto zero) {
      auto* result = (decltype(zero)*)o.data[o.output];
      std::fill(result + pair.Length(o.output), result + Length(o.output), zero);
    });
  }

 private:
  std::array<Listings, 3> listings_;
};

}  // namespace jnpdispatch
