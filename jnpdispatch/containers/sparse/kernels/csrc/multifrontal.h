// The walks over the fronts: factorising, solving, and finding the inverse on the pattern.
//
// With its rows and columns scaled and ordered, and its rows swapped inside each front, a matrix is
// L @ R.T. Each front has a panel of L and one of R, of its size by its pivots. For Cholesky's
// factors R is the conjugate of L, and so for real values it is the same panel.
#pragma once

#include <memory>

#include "dense.h"
#include "fronts.h"

namespace jnpdispatch::direct {

template <typename T>
std::unique_ptr<T[]> Uninitialised(int64_t count) {
  std::unique_ptr<T[]> made(new T[count]);
  PreferHugePages(made.get(), count * sizeof(T));
  return made;
}

// Calls visit(front, pool) for each front, children first or parents first.
template <typename F>
void Walk(const Fronts& plan, bool is_upward, const Pool& pool, F visit) {
  const int64_t stages = plan.stages.size() - 1;
  for (int64_t step = 0; step < stages; ++step) {
    const int64_t stage = is_upward ? step : stages - 1 - step;
    const int64_t first = plan.stages[stage], count = plan.stages[stage + 1] - first;
    const auto run = [&](int64_t job, const Pool& threads) {
      const Span<const int32_t> fronts = plan.Job(first + job);
      for (int64_t i = 0; i < fronts.size; ++i) {
        visit(fronts[is_upward ? i : fronts.size - 1 - i], threads);
      }
    };
    // The heaviest jobs come first. One that would keep the others waiting gets every thread.
    const int64_t* works = &plan.job_work[first];
    int64_t left = std::accumulate(works, works + count, int64_t(0)), shared = 0;
    while (shared < count && stage && 4 * works[shared] * pool.ThreadsFor(left) > 5 * left) {
      run(shared, pool), left -= works[shared++];
    }
    pool.Run(count - shared, left / 4, [&](int64_t job, int64_t) { run(shared + job, Pool()); });
  }
}

// A view of the array that holds a matrix's factors. Its contents may be anything: the user can
// change a leaf, and that must never lead outside a buffer.
template <typename T>
class Factors {
 public:
  // Arithmetic on the array changes its first number to one that is none of these.
  static constexpr double kCholesky = 1.618033988749895, kLu = 2.718281828459045;

  // In doubles.
  static int64_t PanelsAt(const Fronts& plan) { return 8 + (plan.size * 5 / 2 + 8) / 8 * 8; }
  static int64_t Length(const Fronts& plan) {
    return PanelsAt(plan) + 2 * plan.panels * int64_t(sizeof(T) / sizeof(double));
  }

  Factors(const Fronts& plan, double* data)
      : plan(plan),
        kind(data[0]),
        row_scales(data + 8),
        column_scales(row_scales + plan.size),
        swaps_((int32_t*)(column_scales + plan.size)),
        panels_((T*)(data + PanelsAt(plan))) {}

  static std::vector<double> UsedPart(const Fronts& plan, Span<const double> given) {
    Require(given.size == Length(plan), "the factors do not fit the plan");
    given.size =
        std::max(Factors(plan, const_cast<double*>(given.data)).UsedLength(), PanelsAt(plan));
    return Copy(given);
  }

  bool exist() const { return kind == kCholesky || kind == kLu; }
  bool HasOnePanel() const { return kind == kCholesky && !kIsComplex<T>; }
  int64_t UsedLength() const {
    return !exist() ? 0 : Length(plan) - (HasOnePanel() ? plan.panels : 0);
  }
  Block<T> L(const Front& front) const {
    return {panels_ + front.panel_at, front.size(), front.pivots, front.size()};
  }
  Block<T> R(const Front& front) const {
    Block<T> panel = L(front);
    panel.data += HasOnePanel() ? 0 : plan.panels;
    return panel;
  }
  int32_t* Swaps(const Front& front) const { return swaps_ + front.first; }

  // Swaps the columns of x as LU swapped the front's rows, or undoes that.
  void SwapColumns(const Front& front, Block<T> x, bool undoes) const {
    for (int64_t step = 0; kind == kLu && step < front.pivots; ++step) {
      const int64_t j = undoes ? front.pivots - 1 - step : step, other = Swaps(front)[j];
      if (other > j && other < front.pivots) {
        std::swap_ranges(x.Column(j), x.Column(j) + x.rows, x.Column(other));
      }
    }
  }

  const Fronts& plan;
  double& kind;
  double *const row_scales, *const column_scales;

 private:
  int32_t* swaps_;
  T* panels_;
};

// Factorises one matrix, whose values are in row-major order.
template <typename T>
class Factoriser {
 public:
  Factoriser(const Factors<T>& factors, const T* values, const Pool& pool)
      : plan_(factors.plan), factors_(factors), values_(values), pool_(pool) {}

  // For a definite matrix of either sign, which is Hermitian to this relative tolerance.
  bool ByCholesky(double asymmetry) {
    const int32_t first = plan_.places[0].lower;
    const double sign = first >= 0 && RealPart(values_[first]) < 0 ? -1 : 1;
    if (!MayBeDefinite(sign, asymmetry)) return false;
    std::fill_n(factors_.row_scales, plan_.size, sign);
    std::fill_n(factors_.column_scales, plan_.size, 1.0);
    if (sign < 0) Scale();
    return Eliminate<true>();
  }

  bool ByLu() { return Balance() && Eliminate<false>(); }

  // A pivot was so small that the matrix may be singular, or it was replaced.
  bool is_doubtful() const { return is_doubtful_; }

 private:
  static constexpr double kLeastPivot = 1e-8, kLeastShareOfDiagonal = 1e-10;

  bool MayBeDefinite(double sign, double asymmetry) {
    double diagonal = 0;
    bool is_diagonal = true;
    for (const Place& place : plan_.places) {
      const T lower = place.lower < 0 ? T{} : values_[place.lower];
      T upper = place.upper < 0 ? T{} : values_[place.upper];
      if (place.row == place.column) upper = lower, diagonal = sign * RealPart(lower);
      is_diagonal &= place.row == place.column || Size(lower) == 0;
      const double allowed = asymmetry * (diagonal + Size(lower));
      if (!(diagonal > 0 && Size(lower - Conjugate(upper)) <= allowed)) return false;
    }
    is_diagonal_ = is_diagonal;
    return true;
  }

  template <typename F>
  void ForEntries(F f) const {
    const CompressedRows& rows = plan_.Rows(false);
    for (int64_t i = 0; i < plan_.size; ++i) {
      for (int64_t e = rows.pointers[i]; e < rows.pointers[i + 1]; ++e) f(i, rows.columns[e], e);
    }
  }

  // Ruiz's scaling, by powers of two. False if a row or a column is zero or not finite.
  bool Balance() {
    const int64_t n = plan_.size;
    double* scales = factors_.row_scales;  // and then those of the columns
    std::fill_n(scales, 2 * n, 1.0);
    std::vector<double> largest(2 * n);
    bool is_balanced = false;
    for (int pass = 0; pass < 8 && !is_balanced; ++pass) {
      std::fill(largest.begin(), largest.end(), 0.0);
      ForEntries([&](int64_t i, int64_t j, int64_t e) {
        const double size = scales[i] * Size(values_[e]) * scales[n + j];
        largest[i] = std::max(largest[i], size), largest[n + j] = std::max(largest[n + j], size);
      });
      is_balanced = true;
      for (int64_t i = 0; i < 2 * n; ++i) {
        if (!std::isnormal(largest[i])) return false;
        int64_t bits;
        std::memcpy(&bits, &largest[i], sizeof(bits));
        const int64_t exponent = (bits >> 52) - 1023;
        is_balanced &= std::abs(exponent) <= 3;
        bits = (1023 - exponent / 2) << 52;
        std::memcpy(&largest[i], &bits, sizeof(bits));
        scales[i] *= largest[i];
      }
    }
    Scale();
    return true;
  }

  void Scale() {
    scaled_ = Uninitialised<T>(plan_.entries());
    ForEntries([&](int64_t i, int64_t j, int64_t e) {
      scaled_[e] = factors_.column_scales[j] * (factors_.row_scales[i] * values_[e]);
    });
  }

  template <bool kIsCholesky>
  bool Eliminate() {
    factors_.kind = kIsCholesky ? Factors<T>::kCholesky : Factors<T>::kLu;
    is_doubtful_ = has_failed_ = false;
    updates_.clear(), updates_.resize(plan_.fronts.size());
    Walk(plan_, true, pool_, [&](int32_t k, const Pool& pool) {
      if (!has_failed_.load(std::memory_order_relaxed)) EliminateFront<kIsCholesky>(k, pool);
    });
    if (has_failed_) factors_.kind = 0;
    return !has_failed_;
  }

  template <bool kIsCholesky>
  void EliminateFront(int32_t k, const Pool& pool) {
    const Front& front = plan_.fronts[k];
    const int64_t s = front.pivots, f = front.size(), u = front.border;
    const Block<T> l = factors_.L(front), r = factors_.R(front);
    InPieces(s, 32 * s * f, pool, [&](int64_t begin, int64_t end) {
      std::fill(l.Column(begin), l.Column(end), T{});
      if (r.data != l.data) std::fill(r.Column(begin), r.Column(end), T{});
    });
    const T* values = scaled_ ? scaled_.get() : values_;
    for (int64_t at = front.places_at; at < front.places_end; ++at) {
      const auto [i, j, lower, upper] = plan_.places[at];
      if (lower >= 0) l(i, j) = values[lower];
      if (!kIsCholesky && upper >= 0) (i < s ? l(j, i) : r(i, j)) = values[upper];
    }
    if (kIsCholesky && is_diagonal_) {   // diffrax factorises the identity in each of its steps
      for (int64_t j = 0; j < s; ++j) {  // as a scale it needs no root, which would round
        factors_.row_scales[plan_.row_order[front.first + j]] /= RealPart(l(j, j));
        l(j, j) = r(j, j) = T{1.0};
      }
      return;
    }
    for (int32_t c = front.child; c >= 0; c = plan_.fronts[c].sibling) {
      AddUpdate<kIsCholesky>(c, false, l, r, pool);
    }

    if (kIsCholesky ? !FactoriseDefinite(front, l, r, pool)
                    : !FactoriseGeneral(front, l, r, pool)) {
      has_failed_ = true;
      return;
    }

    updates_[k] = Uninitialised<T>(u * u);
    const Block<T> update{updates_[k].get(), u, u, u};
    if (kIsCholesky) LowerProduct(update, kOverwrite, l.Rows(s, f), r.Rows(s, f), pool);
    if (!kIsCholesky) Product<T>(update, kOverwrite, {l.Rows(s, f)}, {r.Rows(s, f)}, pool);
    for (int32_t c = front.child; c >= 0; c = plan_.fronts[c].sibling) {
      AddUpdate<kIsCholesky>(c, true, update, update, pool);
      updates_[c].reset();
    }
  }

  // Adds a child's update to its parent: the part on its panels, or else that on its own update.
  // That part comes later, so that the parent's product can overwrite.
  template <bool kIsCholesky>
  void AddUpdate(int32_t c, bool is_on_border, Block<T> l, Block<T> r, const Pool& pool) const {
    const Front& child = plan_.fronts[c];
    const int64_t m = child.border, s = plan_.fronts[child.parent].pivots;
    const int32_t* to = plan_.in_parent.data() + child.border_at;
    int64_t inner = 0;  // how many of its rows are the parent's pivots
    while (inner < m && to[inner] < s) ++inner;
    const Block<T> from{updates_[c].get(), m, m, m};
    const int64_t first = is_on_border ? inner : 0, count = is_on_border ? m - inner : inner;
    const int64_t shift = is_on_border ? s : 0;
    InPieces(count, 32 * count * m, pool, [&](int64_t begin, int64_t end) {
      for (int64_t j = first + begin; j < first + end; ++j) {
        T* __restrict column = l.Column(to[j] - shift);
        const T* __restrict added = from.Column(j);
        for (int64_t i = kIsCholesky ? j : first; i < m; ++i) column[to[i] - shift] += added[i];
      }
      for (int64_t j = inner; !kIsCholesky && !is_on_border && j < m; ++j) {
        for (int64_t i = begin; i < end; ++i) r(to[j], to[i]) += from(i, j);
      }
    });
  }

  bool FactoriseDefinite(const Front& front, Block<T> l, Block<T> r, const Pool& pool) {
    const int64_t s = front.pivots, f = front.size();
    if (!Cholesky(l.Rows(0, s), r.Rows(0, s), pool)) return false;
    Divide<true>(l.Rows(s, f), r.Rows(0, s), pool);
    CopyConjugate(l.Rows(s, f), r.Rows(s, f));
    for (int64_t at = front.places_at; at < front.places_end; ++at) {
      const auto [i, j, lower, upper] = plan_.places[at];
      if (i != j) continue;
      const double share = 1 / (Size(l(j, j)) * Size(l(j, j)) * Size(values_[lower]));
      if (share < kLeastShareOfDiagonal) is_doubtful_ = true;
    }
    return true;
  }

  // No pivot can come from the border. So one that is far too small is replaced, and refinement
  // makes up for that.
  bool FactoriseGeneral(const Front& front, Block<T> l, Block<T> r, const Pool& pool) {
    const int64_t s = front.pivots, f = front.size();
    Lu(l.Rows(0, s), factors_.Swaps(front), pool);
    for (int64_t j = 0; j < s; ++j) {
      T pivot = l(j, j);
      if (!std::isfinite(Size(pivot))) return false;
      if (Size(pivot) <= kLeastPivot) {
        is_doubtful_ = true;
        double below = 0;
        for (int64_t i = s; i < f; ++i) below = std::max(below, Size(l(i, j)));
        if (Size(pivot) <= kLeastPivot * below) pivot = T{kLeastPivot};
      }
      l(j, j) = T{1.0}, r(j, j) = Reciprocal(pivot);
      for (int64_t i = 0; i < j; ++i) r(j, i) = l(i, j);
    }
    factors_.SwapColumns(front, r.Rows(s, f), false);
    Divide<true>(l.Rows(s, f), r.Rows(0, s), pool);
    Divide<true>(r.Rows(s, f), l.Rows(0, s), pool);
    return true;
  }

  const Fronts& plan_;
  const Factors<T>& factors_;
  const T* const values_;
  const Pool& pool_;
  bool is_diagonal_ = false;
  std::unique_ptr<T[]> scaled_;
  std::vector<std::unique_ptr<T[]>> updates_;
  std::atomic<bool> is_doubtful_{false}, has_failed_{false};
};

// One substitution through the factors. x has a column for each unknown in the plan's order, then
// one for each exit, and a row for each right-hand side.
template <bool kIsForward, typename T>
void Sweep(const Factors<T>& factors, bool is_transposed, Block<T> x, const Pool& pool) {
  const Fronts& plan = factors.plan;
  const bool uses_l = kIsForward != is_transposed;
  const auto through = [&](int64_t job, auto width, const Pool& threads) {
    const auto work = Uninitialised<T>(plan.largest * width);
    const Span<const int32_t> fronts = plan.Job(job);
    for (int64_t step = 0; step < fronts.size; ++step) {
      const Front& front = plan.fronts[fronts[kIsForward ? step : fronts.size - 1 - step]];
      const int64_t s = front.pivots, f = front.size();
      const int32_t* targets = plan.targets.data() + front.border_at;
      const Block<T> t = uses_l ? factors.L(front) : factors.R(front);
      const Block<T> y{work.get(), width, f, width};
      T* own = x.data + front.first * width;
      for (int64_t i = 0; i < s * width; ++i) y.data[i] = own[i];
      for (int64_t i = 0; i < f - s; ++i) {
        for (int64_t c = 0; c < width; ++c) {
          y(c, s + i) = kIsForward ? T{} : x.data[targets[i] * width + c];
        }
      }
      if (kIsForward && uses_l) factors.SwapColumns(front, y, false);
      if constexpr (!std::is_integral_v<decltype(width)>) {
        kIsForward ? Substitute(t, y.data) : SubstituteBack(t, y.data);
      } else {
        const Block<T> top = y.Columns(0, s), rest = y.Columns(s, f);
        if (!kIsForward) Product<T>(top, kSubtract, {rest}, {t.Rows(s, f), true}, threads);
        DivideHere<kIsForward>(top, t.Rows(0, s));
        if (kIsForward) Product<T>(rest, kSubtract, {top}, {t.Rows(s, f)}, threads);
      }
      if (!kIsForward && uses_l) factors.SwapColumns(front, y, true);
      for (int64_t i = 0; i < s * width; ++i) own[i] = y.data[i];
      for (int64_t i = 0; kIsForward && i < f - s; ++i) {
        for (int64_t c = 0; c < width; ++c) x.data[targets[i] * width + c] += y(c, s + i);
      }
    }
  };
  const auto run = [&](int64_t job, const Pool& threads) {
    if (x.rows > 1) return through(job, x.rows, threads);
    Vectorized([&] { through(job, std::integral_constant<int64_t, 1>(), threads); });
  };

  const int64_t subtrees = plan.stages[1], jobs = plan.jobs.size() - 1;
  for (int64_t job = jobs; !kIsForward && job-- > subtrees;) run(job, pool);
  for (size_t i = 0; i < plan.exits.size(); ++i) {
    for (int64_t c = 0; c < x.rows; ++c)
      x(c, plan.size + i) = kIsForward ? T{} : x(c, plan.exits[i]);
  }
  pool.Run(subtrees, plan.panels * x.rows, [&](int64_t job, int64_t) { run(job, Pool()); });
  if (!kIsForward) return;
  for (size_t i = 0; i < plan.exits.size(); ++i) {
    for (int64_t c = 0; c < x.rows; ++c) x(c, plan.exits[i]) += x(c, plan.size + i);
  }
  for (int64_t job = subtrees; job < jobs; ++job) run(job, pool);
}

// inv(A).T at each entry, by Takahashi's equations. They give the inverse Z on a front's pivots
// from that on its border, which lies in its parent.
template <typename T>
void InverseOnPattern(const Factors<T>& factors, T* weights, const Pool& pool) {
  const Fronts& plan = factors.plan;
  std::vector<std::shared_ptr<T[]>> of_parent(plan.fronts.size());
  Walk(plan, false, pool, [&](int32_t k, const Pool& threads) {
    const Front& front = plan.fronts[k];
    const int64_t s = front.pivots, u = front.border, f = front.size();
    const std::shared_ptr<T[]> own = Uninitialised<T>(f * (f + s));
    const Block<T> z{own.get(), f, f, f}, corner = z.Square(s, f), left = z.Columns(0, s);
    const Block<T> across{own.get() + f * f, u, s, f};  // the transpose of Z's top right
    if (u) {
      const int64_t above = plan.fronts[front.parent].size();
      const int32_t* to = plan.in_parent.data() + front.border_at;
      InPieces(u, 32 * u * u, threads, [&](int64_t begin, int64_t end) {
        for (int64_t j = begin; j < end; ++j) {
          const T* column = of_parent[k].get() + to[j] * above;
          for (int64_t i = 0; i < u; ++i) corner(i, j) = column[to[i]];
        }
      });
    }
    of_parent[k].reset();

    const Block<T> l = factors.L(front), r = factors.R(front);
    const Block<T> top = left.Rows(0, s), below = left.Rows(s, f);
    Product<T>(below, kOverwrite, {corner}, {l.Rows(s, f), true}, threads);
    Divide<false>(below, l.Rows(0, s), threads);
    if (factors.kind == Factors<T>::kCholesky) {
      for (int64_t j = 0; j < s; ++j) {
        for (int64_t i = 0; i < u; ++i) across(i, j) = Conjugate(below(i, j));
      }
    } else {
      Product<T>(across, kOverwrite, {corner, true}, {r.Rows(s, f), true}, threads);
      Divide<false>(across, r.Rows(0, s), threads);
    }
    for (int64_t j = 0; j < s; ++j) std::fill_n(top.Column(j), s, T{}), top(j, j) = T{1.0};
    InPieces(s, s * s * s, threads, [&](int64_t begin, int64_t end) {  // inv(R).T is upper
      DivideHere<true>(top.Rows(begin, end).Columns(begin, s), r.Square(begin, s));
    });
    Product<T>(top, kSubtract, {across, true}, {l.Rows(s, f), true}, threads);
    Divide<false>(top, l.Rows(0, s), threads);
    factors.SwapColumns(front, left, true);

    for (int64_t at = front.places_at; at < front.places_end; ++at) {
      const auto [i, j, lower, upper] = plan.places[at];
      if (lower >= 0) weights[lower] = i < s ? z(j, i) : across(i - s, j);
      if (upper >= 0) weights[upper] = z(i, j);
    }
    if (front.child < 0) return;
    for (int64_t i = 0; i < u; ++i) {
      for (int64_t j = 0; j < s; ++j) z(j, s + i) = across(i, j);
    }
    for (int32_t c = front.child; c >= 0; c = plan.fronts[c].sibling) of_parent[c] = own;
  });
  const CompressedRows& rows = plan.Rows(false);
  for (int64_t i = 0; i < plan.size; ++i) {
    for (int64_t e = rows.pointers[i]; e < rows.pointers[i + 1]; ++e) {
      weights[e] = factors.row_scales[i] * (factors.column_scales[rows.columns[e]] * weights[e]);
    }
  }
}

}  // namespace jnpdispatch::direct
