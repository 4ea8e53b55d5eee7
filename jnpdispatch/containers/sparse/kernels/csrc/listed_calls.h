// The handlers whose indices are operands. A listing is three buffers: rows, columns and count.
#pragma once

#include "calls.h"
#include "listed.h"
#include "listed_pair.h"
#include "ordering.h"

namespace jnpdispatch {

// The lengths of a matrix's two axes, or of the three of a product.
using Shape = ffi::Span<const int64_t>;

inline auto BindListed() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Shape>(
      "shape");
}

inline ffi::AnyBuffer At(const ffi::RemainingArgs& buffers, size_t i) {
  Require(i < buffers.size(), "an operand is missing");
  return *buffers.get<ffi::AnyBuffer>(i);
}

inline ffi::AnyBuffer At(const ffi::RemainingRets& buffers, size_t i) {
  Require(i < buffers.size(), "a result is missing");
  return **buffers.get<ffi::AnyBuffer>(i);
}

inline Indices ReadIndices(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  Require(shape.size() == 2 && buffer.element_type() == ffi::S32, "indices must be int32 matrices");
  return {(int32_t*)buffer.untyped_data(), shape[0], shape[1]};
}

template <typename Buffers>
Listings ReadListings(const Buffers& buffers, size_t first, int64_t batch, int64_t height,
                      int64_t width) {
  auto read = [&](size_t i) { return ReadIndices(At(buffers, first + i)); };
  return Listings(read(0), read(1), read(2), batch, height, width);
}

// Takes two operands of values, and then one listing or three.
inline ffi::Error RunListed(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                            Shape shape, int64_t output) {
  return AsError(Try([&] {
    Require(shape.size() == 2 || shape.size() == 3, "there is no such form");
    const Type type = TypeOf(At(args, 0));
    const Buffer result = Read(At(rets, 0), type);
    auto listings = [&](size_t i, size_t down, size_t across) {
      return ReadListings(args, 2 + 3 * i, result.batch, shape[down], shape[across]);
    };
    auto run = [&](const Form& form) {
      Contract(form, type, output, Read(At(args, 0), type), Read(At(args, 1), type), result,
               XlaThreads(pool));
    };
    shape.size() == 2 ? run(Listed(listings(0, 0, 1)))
                      : run(ListedPair({listings(0, 0, 1), listings(1, 1, 2), listings(2, 0, 2)}));
  }));
}

// From a listing to a listing and the entries' targets.
inline ffi::Error RunOrdering(ffi::ThreadPool pool, ffi::RemainingArgs args,
                              ffi::RemainingRets rets, Shape shape) {
  return AsError(Try([&] {
    Require(shape.size() == 2, "a matrix has two axes");
    const Indices targets = ReadIndices(At(rets, 3));
    const Listings given = ReadListings(args, 0, targets.batch, shape[0], shape[1]);
    const Listings found = ReadListings(rets, 0, targets.batch, shape[0], shape[1]);
    Require(targets.length == given.capacity(), "there is not a target for each entry");
    const int64_t size = targets.batch * targets.length;
    PreferHugePages(targets.data, size * sizeof(int32_t));
    XlaThreads(pool).RunBatch(targets.batch, 8 * size, [&](int64_t item, const Pool& threads) {
      std::fill_n(targets[item], targets.length, found.capacity());
      const Ordering ordering(given[item], targets[item], found.rows[item], found.columns[item],
                              found.capacity());
      found.Close(item, ordering.Run(threads));
    });
  }));
}

// From two listings to one.
inline ffi::Error RunProductPattern(ffi::ThreadPool pool, ffi::RemainingArgs args,
                                    ffi::RemainingRets rets, Shape shape) {
  return AsError(Try([&] {
    Require(shape.size() == 3, "a product has three axes");
    const int64_t batch = ReadIndices(At(rets, 0)).batch;
    const Listings a = ReadListings(args, 0, batch, shape[0], shape[1]);
    const Listings b = ReadListings(args, 3, batch, shape[1], shape[2]);
    const Listings product = ReadListings(rets, 0, batch, shape[0], shape[2]);
    XlaThreads(pool).RunBatch(
        batch, batch * product.capacity(),
        [&](int64_t i, const Pool& threads) { ListProduct(a[i], b[i], product, i, threads); });
  }));
}

// From where ranges end, as a CSR matrix's pointers say, to how many have ended at each place.
inline ffi::Error RunOwners(ffi::ThreadPool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                            Shape) {
  return AsError(Try([&] {
    const Indices ends = ReadIndices(At(args, 0)), owners = ReadIndices(At(rets, 0));
    Require(ends.batch == owners.batch, "the indices have another batch");
    PreferHugePages(owners.data, owners.batch * owners.length * sizeof(int32_t));
    for (int64_t item = 0; item < owners.batch; ++item) {
      int32_t* found = owners[item];
      std::fill_n(found, owners.length, 0);
      for (int32_t end : Span<int32_t>{ends[item], ends.length}) {
        if (IsBelow(end, owners.length)) ++found[end];
      }
      std::partial_sum(found, found + owners.length, found);
    }
  }));
}

// Stops the program, with `finding` in the message, unless that is the least int32.
inline ffi::Error RunCheck(ffi::BufferR0<ffi::S32> finding, ffi::ResultBufferR0<ffi::PRED> passed,
                           std::string_view before, std::string_view after) {
  const int32_t number = *finding.typed_data();
  *passed->typed_data() = true;
  if (number == INT32_MIN) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string(before) + std::to_string(number) +
                                     std::string(after));
}

}  // namespace jnpdispatch
