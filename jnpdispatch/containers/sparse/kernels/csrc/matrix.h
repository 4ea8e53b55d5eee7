// The form y·(A @ x), for a matrix in the storage order of layout.py. Its roles are A, x and y.
#pragma once

#include "chunks.h"
#include "diagonals.h"

namespace jnpdispatch {

class Matrix final : public Form {
 public:
  // `groups` has a width and a number of chunks for each group. In a group, the rows ascend.
  Matrix(int64_t height, int64_t width, Span<const int64_t> diagonals, Span<const uint8_t> bits,
         Span<const int64_t> groups, Span<const int32_t> rows, Span<const int32_t> columns)
      : height_(height),
        width_(width),
        entries_(columns.size),
        diagonals_(height, width, diagonals, bits),
        rows_(rows.begin(), rows.end()),
        columns_(columns.size + kAhead) {
    std::copy(columns.begin(), columns.end(), columns_.begin());
    RequireBelow(rows_, height);
    RequireBelow(Span<int32_t>{columns_.data(), entries_}, width);
    CutIntoBlocks(ReadGroups(groups));
  }

  int64_t Length(int role) const override {
    return role == 0 ? diagonals_.size() + entries_ : role == 1 ? width_ : height_;
  }
  bool HasColumns(int role) const override { return role != 0; }
  int64_t Work() const override { return Length(0) + height_; }

  void Run(const Operands& o, const Pool& pool) const override {
    WithType(o.type, [&](auto zero) {
      using T = decltype(zero);
      T *data = (T*)o.data[0], *x = (T*)o.data[1], *y = (T*)o.data[2];
      const int64_t k = o.columns;
      if (o.output == 1) return Backward<T>(data, x, y, k, pool);
      pool.Run(blocks_.size(), Work() * k, [&](int64_t i, int64_t) {
        const Block& block = blocks_[i];
        if (o.output == 2) {
          diagonals_.Multiply<T>(false, false, data, x, y, k, block.begin, block.end);
          Forward<T>(block, data, x, y, k);
        } else {
          diagonals_.Sample<T>(data, x, y, k, block.begin, block.end);
          for (const Chunks& chunks : block.chunks) Sample<T>(chunks, data, x, y, k);
        }
      });
    });
  }

 private:
  struct Block {
    int64_t begin, end;  // rows
    int64_t low, high;   // the columns that its chunks reach
    std::vector<Chunks> chunks;
  };

  std::vector<Chunks> ReadGroups(Span<const int64_t> table) const {
    std::vector<Chunks> groups;
    int64_t chunk = 0, entry = 0;
    for (int64_t i = 0; i + 1 < table.size; i += 2) {
      const int64_t width = table[i], count = table[i + 1];
      Require(0 < width && width <= kWidestChunk && 0 <= count &&
                  count <= int64_t(rows_.size()) - chunk && width * count <= entries_ - entry,
              "a group of chunks is out of range");
      const int32_t* rows = rows_.data() + chunk;
      Require(std::is_sorted(rows, rows + count), "the rows of a group are out of order");
      groups.push_back(
          {rows, columns_.data() + entry, diagonals_.size() + entry, count, int(width)});
      chunk += count, entry += width * count;
    }
    Require(entry == entries_, "some entries are in no chunk");
    return groups;
  }

  void CutIntoBlocks(const std::vector<Chunks>& groups) {
    auto before = [](const Chunks& group, int64_t row) {
      return std::lower_bound(group.rows, group.rows + group.count, row) - group.rows;
    };
    const auto bounds = CutRows(height_, [&](int64_t row) {
      int64_t work = row * (1 + diagonals_.count());
      for (const Chunks& group : groups) work += group.width * before(group, row);
      return work;
    });
    for (size_t i = 1; i < bounds.size(); ++i) {
      Block block{bounds[i - 1], bounds[i], width_, 0, {}};
      for (const Chunks& g : groups) {
        const int64_t first = before(g, block.begin), count = before(g, block.end) - first;
        if (!count) continue;
        const int32_t* columns = g.columns + first * g.width;
        int32_t low = columns[0], high = low;
        for (int64_t e = 0; e < count * g.width; ++e) {
          low = std::min(low, columns[e]), high = std::max(high, columns[e]);
        }
        block.low = std::min<int64_t>(block.low, low);
        block.high = std::max<int64_t>(block.high, high + 1);
        block.chunks.push_back({g.rows + first, columns, g.slot + first * g.width, count, g.width});
      }
      blocks_.push_back(std::move(block));
    }
  }

  template <typename T>
  static void Forward(const Block& block, const T* data, const T* x, T* y, int64_t k) {
    for (const Chunks& chunks : block.chunks) {
      if (chunks.width < kWidestChunk) {  // a row has only one of these
        Gather(chunks, data, x, y, k);
        continue;
      }
      Carries<T> carries(y, 0, k, chunks.count);
      chunks.ForPieces(kPiece, [&](const Chunks& piece) {
        Gather(piece, data, x, y, k);
        carries.Show(piece.rows[carries.Choose(piece.count)]);
      });
      carries.GiveBack();
    }
  }

  // Rows scatter to any column. So each share of them adds up by itself, and the shares are then
  // added in a fixed order. The first share uses the result itself.
  template <typename T>
  void Backward(const T* data, T* x, const T* y, int64_t k, const Pool& pool) const {
    struct Share {
      int64_t low = 0, high = 0;
      std::unique_ptr<T[]> sums;
    };
    const int64_t worthwhile = std::min<int64_t>(1 + entries_ / (2 * width_ + 1), blocks_.size());
    const int64_t count = entries_ ? std::min(pool.ThreadsFor(entries_ * k), worthwhile) : 0;
    std::vector<Share> shares(count);
    pool.Run(count, entries_ * k, [&](int64_t s, int64_t) {
      const Block* first = blocks_.data() + blocks_.size() * s / count;
      const Block* last = blocks_.data() + blocks_.size() * (s + 1) / count;
      Share& share = shares[s];
      if (s) {
        share.low = width_;
        for (const Block* b = first; b < last; ++b) {
          share.low = std::min(share.low, b->low), share.high = std::max(share.high, b->high);
        }
        if (share.low >= share.high) return;
        const int64_t size = (share.high - share.low) * k;
        share.sums.reset(new T[size]);
        PreferHugePages(share.sums.get(), size * sizeof(T));
        std::fill_n(share.sums.get(), size, T{});
      } else {
        std::fill(x, x + width_ * k, T{});
      }
      T* sums = s ? share.sums.get() : x;
      Carries<T> carries(sums, share.low, k, height_ > kLongestSum ? entries_ : 0);
      for (const Block* b = first; b < last; ++b) {
        for (const Chunks& chunks : b->chunks) {
          chunks.ForPieces(kPiece / chunks.width, [&](const Chunks& piece) {
            Scatter(piece, data, sums, share.low, y, k);
            carries.Show(piece.columns[carries.Choose(piece.count * piece.width)]);
          });
        }
      }
      carries.GiveBack();
    });
    const int64_t step = std::max<int64_t>(256, 4096 / std::max<int64_t>(k, 1));
    const int64_t work = (diagonals_.size() + width_ * count) * k;
    pool.Run((width_ + step - 1) / step, work, [&](int64_t i, int64_t) {
      const int64_t begin = i * step, end = std::min(begin + step, width_);
      for (const Share& share : shares) {
        const int64_t stop = std::min(end, share.high) * k;
        for (int64_t j = std::max(begin, share.low) * k; j < stop; ++j) {
          x[j] += share.sums[j - share.low * k];
        }
      }
      diagonals_.Multiply(true, count > 0, data, y, x, k, begin, end);
    });
  }

  int64_t height_, width_, entries_;  // entries_ counts those in chunks
  Diagonals diagonals_;
  std::vector<int32_t> rows_, columns_;
  std::vector<Block> blocks_;
};

}  // namespace jnpdispatch
