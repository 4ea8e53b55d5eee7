// The steps of a direct solver, on XLA's buffers. Whatever the dtype, they work in double
// precision.
//
// The matrix is the truth. No step reports success before it has checked the factors against it.
#pragma once

#include "multifrontal.h"

namespace jnpdispatch::direct {

// _solvers/judge.py says what these mean, and chooses them.
struct Standards {
  double tolerance, tolerance_in_single, floor, most_growth, most_growth_on_trial, most_refinements;
};

// A plan, for values that lie in a certain order.
struct Planned : Named {
  Planned(std::shared_ptr<const Fronts> plan, Span<const int32_t> slots, int64_t length,
          Standards standards)
      : plan(std::move(plan)), slots(Copy(slots)), length(length), standards(standards) {
    Require(this->plan->entries() == (slots.size ? slots.size : length), "the slots do not fit");
    RequireBelow(this->slots, length);
  }
  const std::shared_ptr<const Fronts> plan;
  const std::vector<int32_t> slots;  // of the entries, unless they are in row-major order
  const int64_t length;
  const Standards standards;
  std::vector<double> factors;  // for a program that was given none, if it closed over them
};

enum class Step { kFactorise, kSolve, kSolveTransposed, kSlogdet, kInverse, kSample };

inline double Widened(double x) { return x; }
template <typename Real>
Complex128 Widened(Complex<Real> x) {
  return {x.re, x.im};
}
template <typename Given, typename T>
Given Narrowed(T x) {
  if constexpr (kIsComplex<T>) {
    return {decltype(Given::re)(x.re), decltype(Given::re)(x.im)};
  } else {
    return Given(x);
  }
}

// Freshly mapped pages are zero already, so the unused half of the factors need take no memory.
inline void Clear(double* begin, double* end) {
#if defined(__linux__) && defined(MADV_DONTNEED)
  constexpr uintptr_t kPage = 1 << 21;
  double* first = (double*)((uintptr_t(begin) + kPage - 1) & -kPage);
  double* last = (double*)(uintptr_t(end) & -kPage);
  if (first < last && !madvise(first, (last - first) * sizeof(double), MADV_DONTNEED)) {
    std::fill(last, end, 0.0);
    end = first;
  }
#endif
  std::fill(begin, end, 0.0);
}

// One matrix with its factors. A block of vectors has a row for each, and a column for each
// unknown.
template <typename T>
class System {
 public:
  static constexpr int64_t kMostSides = 32;  // in a block

  template <typename Given>
  System(const Planned& planned, const Given* given, double* factors, bool is_transposed,
         const Pool& pool)
      : plan_(*planned.plan),
        standards_(planned.standards),
        rows_(plan_.Rows(is_transposed)),
        factors_(plan_, factors),
        is_transposed_(is_transposed),
        gathered_(Uninitialised<T>(plan_.entries())),
        values_(gathered_.get()) {
    const int32_t* entries = is_transposed ? rows_.entries.data() : nullptr;
    const int32_t* slots = planned.slots.empty() ? nullptr : planned.slots.data();
    InRanges(plan_.entries(), plan_.entries(), pool, [&](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e) {
        const int64_t entry = entries ? entries[e] : e;
        gathered_[e] = Widened(given[slots ? slots[entry] : entry]);
      }
    });
  }

  bool Factorise(double* data, const Pool& pool) const {
    std::fill_n(data, Factors<T>::PanelsAt(plan_), 0.0);
    Factoriser<T> factoriser(factors_, values_, pool);
    const bool is_done = factoriser.ByCholesky(4 * kEpsilon) || factoriser.ByLu();
    if (is_done && factoriser.is_doubtful() && !PassesTrial(false, pool)) factors_.kind = 0;
    Clear(data + factors_.UsedLength(), data + Factors<T>::Length(plan_));
    return factors_.exist();
  }

  // Solves and refines. A side that is not finite counts as solved, by NaN.
  bool Solve(Block<T> b, Block<T> x, double tolerance, int64_t most_refinements, double most_growth,
             const Pool& pool) const {
    if (!factors_.exist()) return false;
    const int64_t count = b.rows * b.columns;
    const auto memory = Uninitialised<T>(count);
    const Block<T> residual{memory.get(), b.rows, b.columns, b.rows};
    std::fill_n(x.data, count, T{});
    double last = INFINITY;
    for (int64_t step = 0;; ++step) {
      AddSolution(step ? residual : b, x, pool);
      const double floor = step ? standards_.floor : 0;
      const auto [error, growth] =
          b.rows == 1 ? Measure(b, x, residual, floor, std::integral_constant<int64_t, 1>(), pool)
                      : Measure(b, x, residual, floor, b.rows, pool);
      if (error <= tolerance) return growth <= most_growth;
      if (!(error < last / 2) || step == most_refinements) return false;
      last = error;
    }
  }

  // Whether a right-hand side in no special direction is solved, if `is_exact` with no refinement.
  bool PassesTrial(bool is_exact, const Pool& pool) const {
    const int64_t n = plan_.size;
    std::vector<T> b(n), x(n);
    for (int64_t i = 0; i < n; ++i) {
      double size = 0;
      for (int64_t e = rows_.pointers[i]; e < rows_.pointers[i + 1]; ++e) size += Size(values_[e]);
      if (!std::isfinite(size)) return false;
      b[i] = T{size * (1 + uint32_t(i) * uint32_t(i) * 2654435761u * 0x1p-32)};
    }
    return Solve({b.data(), 1, n, 1}, {x.data(), 1, n, 1},
                 standards_.tolerance * (is_exact ? 8 : 1),
                 is_exact ? 0 : standards_.most_refinements, standards_.most_growth_on_trial, pool);
  }

  // The sign, and the logarithm of the modulus.
  std::pair<T, double> Slogdet() const {
    T sign{double(plan_.parity)};
    double product = 1;
    int64_t exponent = 0;
    const auto divide = [&](double size) {
      int own;
      product = std::frexp(product / size, &own), exponent += own;
    };
    for (const Front& front : plan_.fronts) {
      for (int64_t j = 0; j < front.pivots; ++j) {
        const T reciprocal = factors_.L(front)(j, j) * factors_.R(front)(j, j);
        const double size = Modulus(reciprocal), scale = factors_.row_scales[front.first + j];
        const bool is_swapped = factors_.kind == Factors<T>::kLu && factors_.Swaps(front)[j] != j;
        const double turn = is_swapped != (scale < 0) ? -1 : 1;
        sign = sign * (turn / size * Conjugate(reciprocal));
        divide(size), divide(std::abs(scale) * factors_.column_scales[front.first + j]);
      }
    }
    const T unit = kIsComplex<T> ? 1 / Modulus(sign) * sign : T{RealPart(sign) < 0 ? -1.0 : 1.0};
    return {unit, std::log(product) + exponent * std::log(2.0)};
  }

  // x = inv(R).T @ z, whose covariance is inv(A). Factors that are not Cholesky's are made anew,
  // since a matrix that was assembled in single precision is Hermitian only to that.
  template <typename F>
  bool WithDefiniteFactors(double asymmetry, const Pool& pool, F f) const {
    if (plan_.row_order != plan_.column_order) return false;
    if (factors_.kind == Factors<T>::kCholesky && PassesTrial(true, pool)) {
      return factors_.row_scales[0] > 0 && (f(factors_), true);
    }
    const auto memory = Uninitialised<double>(Factors<T>::Length(plan_));
    const Factors<T> anew(plan_, memory.get());
    Factoriser<T> factoriser(anew, values_, pool);
    const bool is_definite = factoriser.ByCholesky(asymmetry) && anew.row_scales[0] > 0;
    return is_definite && (!factoriser.is_doubtful() || PassesTrial(false, pool)) &&
           (f(anew), true);
  }

  void Draw(const Factors<T>& factors, Block<T> z, Block<T> x, const Pool& pool) const {
    const auto memory = Uninitialised<T>((plan_.size + plan_.exits.size()) * z.rows);
    std::copy_n(z.data, z.rows * z.columns, memory.get());
    const Block<T> w{memory.get(), z.rows, z.columns, z.rows};
    Sweep<false>(factors, false, w, pool);
    for (int64_t i = 0; i < plan_.size; ++i) {
      const int64_t j = plan_.column_order[i];
      const double root = std::sqrt(factors.row_scales[j]);  // one, unless the matrix is diagonal
      for (int64_t c = 0; c < z.rows; ++c) x(c, j) = root * w(c, i);
    }
  }

  const Factors<T>& factors() const { return factors_; }

 private:
  static constexpr double kEpsilon = 0x1p-52;
  static constexpr double kUnderflow =
      1e-200;  // a solution may decay to nothing, far from a source

  template <typename F>
  static void InRanges(int64_t length, int64_t work, const Pool& pool, F f) {
    const int64_t count = pool.ThreadsFor(work);
    if (count == 1) return f(0, length);
    pool.Run(count, work,
             [&](int64_t i, int64_t) { f(length * i / count, length * (i + 1) / count); });
  }

  void AddSolution(Block<T> b, Block<T> x, const Pool& pool) const {
    const int64_t width = b.rows;
    const auto memory = Uninitialised<T>((plan_.size + plan_.exits.size()) * width);
    const Block<T> w{memory.get(), width, plan_.size, width};
    const int32_t *from = plan_.row_order.data(), *to = plan_.column_order.data();
    const double *before = factors_.row_scales, *after = factors_.column_scales;
    if (is_transposed_) std::swap(from, to), std::swap(before, after);
    InRanges(plan_.size, plan_.size * width, pool, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t c = 0; c < width; ++c) w(c, i) = before[from[i]] * b(c, from[i]);
      }
    });
    Sweep<true>(factors_, is_transposed_, w, pool);
    Sweep<false>(factors_, is_transposed_, w, pool);
    InRanges(plan_.size, plan_.size * width, pool, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t c = 0; c < width; ++c) x(c, to[i]) += after[to[i]] * w(c, i);
      }
    });
  }

  // Finds the residual. Returns its greatest share of a row's terms, and the growth from b to x.
  template <typename Width>
  std::pair<double, double> Measure(Block<T> b, Block<T> x, Block<T> residual, double floor,
                                    Width width, const Pool& pool) const {
    double largest[kMostSides] = {}, sides[kMostSides] = {}, terms[kMostSides] = {}, error = 0;
    bool is_finite = true;
    for (int64_t i = 0; i < plan_.size; ++i) {
      for (int64_t c = 0; c < width; ++c) {
        const double size = Size(x.data[i * width + c]);
        if (size > largest[c]) largest[c] = size;
      }
    }
    std::mutex lock;
    InRanges(plan_.size, plan_.entries() * width, pool, [&](int64_t begin, int64_t end) {
      double own_sides[kMostSides] = {}, own_terms[kMostSides] = {}, own_error = 0, total = 0;
      Vectorized([&] {
        for (int64_t i = begin; i < end; ++i) {
          T sums[kMostSides];
          double sizes[kMostSides], row_size = 0;
          for (int64_t c = 0; c < width; ++c) sums[c] = T{}, sizes[c] = 0;
          for (int64_t e = rows_.pointers[i]; e < rows_.pointers[i + 1]; ++e) {
            const T value = values_[e], *operands = x.data + rows_.columns[e] * width;
            row_size += Size(value);
            for (int64_t c = 0; c < width; ++c) {
              sums[c] += value * operands[c], sizes[c] += Size(value) * Size(operands[c]);
            }
          }
          const double weight = 1 / row_size;
          for (int64_t c = 0; c < width; ++c) {
            const T side = b.data[i * width + c];
            const double left = Size(residual.data[i * width + c] = side - sums[c]);
            const double allowed =
                sizes[c] + Size(side) + std::max(floor, kUnderflow) * row_size * largest[c];
            if (left > own_error * allowed) own_error = left / allowed;
            total += 0 * (left + allowed);  // NaN unless all are finite
            own_sides[c] = std::max(own_sides[c], weight * Size(side));
            own_terms[c] = std::max(own_terms[c], weight * sizes[c]);
          }
        }
      });
      const std::lock_guard guard(lock);
      error = std::max(error, own_error), is_finite &= total == 0;
      for (int64_t c = 0; c < width; ++c) {
        sides[c] = std::max(sides[c], own_sides[c]), terms[c] = std::max(terms[c], own_terms[c]);
      }
    });
    double growth = 0;
    for (int64_t c = 0; c < width; ++c) {
      if (terms[c] > growth * sides[c]) growth = terms[c] / sides[c];
    }
    return {is_finite ? error : INFINITY, growth};
  }

  const Fronts& plan_;
  const Standards& standards_;
  const CompressedRows& rows_;
  const Factors<T> factors_;
  const bool is_transposed_;
  const std::unique_ptr<T[]> gathered_;
  const T* const values_;
};

// Calls f(b, x, pool) on blocks of the columns of `sides`, widened, and stores each x in `results`.
// A column that is not finite is taken as zeros, and its result is NaN.
template <typename T, typename Given, typename F>
bool ByBlocks(const Given* sides, Given* results, int64_t n, int64_t columns, int64_t work,
              const Pool& pool, F f) {
  const int64_t count = (columns + System<T>::kMostSides - 1) / System<T>::kMostSides;
  std::atomic<bool> has_passed{true};
  pool.RunBatch(count, work * columns, [&](int64_t block, const Pool& threads) {
    const int64_t first = columns * block / count, width = columns * (block + 1) / count - first;
    const auto memory = Uninitialised<T>(2 * n * width);
    const Block<T> b{memory.get(), width, n, width}, x{memory.get() + n * width, width, n, width};
    double marks[System<T>::kMostSides] = {};  // zero, or NaN
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t c = 0; c < width; ++c) {
        b(c, i) = Widened(sides[i * columns + first + c]);
        if (!std::isfinite(Size(b(c, i)))) marks[c] = NAN;
      }
    }
    for (int64_t c = 0; c < width; ++c) {
      for (int64_t i = 0; marks[c] != 0 && i < n; ++i) b(c, i) = T{};
    }
    if (!f(b, x, threads)) {
      has_passed = false;
      return;
    }
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t c = 0; c < width; ++c) {
        results[i * columns + first + c] = Narrowed<Given>(x(c, i) + T{marks[c]});
      }
    }
  });
  return has_passed;
}

// One step for one matrix. Returns whether `result` is right.
template <typename Given>
bool RunStep(const Planned& planned, Step step, const Given* values, double* factors,
             const Given* sides, Given* result, int64_t columns, const Pool& pool) {
  using T = decltype(Widened(Given{}));
  constexpr bool kIsSingle = sizeof(Given) < sizeof(T);
  const Fronts& plan = *planned.plan;
  const Standards& standards = planned.standards;
  const System<T> system(planned, values, factors, step == Step::kSolveTransposed, pool);
  const auto by_blocks = [&](auto f) {
    return ByBlocks<T>(sides, result, plan.size, columns, plan.panels, pool, f);
  };
  switch (step) {
    case Step::kFactorise: return system.Factorise(factors, pool);
    case Step::kSolve:
    case Step::kSolveTransposed:
      return by_blocks([&](Block<T> b, Block<T> x, const Pool& threads) {
        return system.Solve(b, x, kIsSingle ? standards.tolerance_in_single : standards.tolerance,
                            standards.most_refinements, standards.most_growth, threads);
      });
    case Step::kSlogdet: {
      if (!system.PassesTrial(true, pool)) return false;
      const auto [sign, logarithm] = system.Slogdet();
      result[0] = Narrowed<Given>(sign), result[1] = Narrowed<Given>(T{logarithm});
      return std::isfinite(logarithm);
    }
    case Step::kInverse: {
      if (!system.PassesTrial(true, pool)) return false;
      const auto weights = Uninitialised<T>(plan.entries());
      InverseOnPattern(system.factors(), weights.get(), pool);
      std::transform(weights.get(), weights.get() + plan.entries(), result, Narrowed<Given, T>);
      return true;
    }
    case Step::kSample:
      return system.WithDefiniteFactors(
          kIsSingle ? 0x1p-17 : 0x1p-46, pool, [&](const auto& found) {
            by_blocks([&](Block<T> z, Block<T> x, const Pool& threads) {
              return system.Draw(found, z, x, threads), true;
            });
          });
  }
  throw std::invalid_argument("there is no such step");
}

// One step for a batch. The factors, which are the result of kFactorise, are counted in doubles.
// A result that has not passed is zeros.
inline void RunDirect(const Planned& planned, Type type, Step step, Buffer values, Buffer factors,
                      Buffer sides, Buffer result, bool* passed, const Pool& pool) {
  const Fronts& plan = *planned.plan;
  const SerialBlas serial;
  WithType(type, [&](auto zero) {
    using Given = decltype(zero);
    using T = decltype(Widened(zero));
    const int64_t doubles = Factors<T>::Length(plan), batch = result.batch;
    const bool takes_sides =
        step == Step::kSample || step == Step::kSolve || step == Step::kSolveTransposed;
    const int64_t columns = takes_sides ? sides.columns : 1;
    const auto require = [&](Buffer given, int64_t length, int64_t columns) {
      Require((given.batch == batch || given.batch == 1) && given.length == length &&
                  given.columns == columns,
              "an operand's shape does not fit the plan");
    };
    if (step == Step::kFactorise) factors = result;
    if (!factors.length && !planned.factors.empty()) {
      factors = {const_cast<double*>(planned.factors.data()), 1, doubles, 1};
    }
    require(values, planned.length, 1);
    require(factors, doubles, 1);
    if (takes_sides) require(sides, plan.size, columns), require(result, plan.size, columns);
    if (step == Step::kSlogdet) require(result, 2, 1);
    if (step == Step::kInverse) require(result, plan.entries(), 1);
    if (step == Step::kFactorise) PreferHugePages(result.data, batch * doubles * sizeof(double));

    const int64_t work = 8 * plan.panels * columns * batch;
    pool.RunBatch(batch, work, [&](int64_t item, const Pool& threads) {
      const auto at = [&](Buffer b) {
        return (Given*)b.data + (b.batch == 1 ? 0 : item) * b.length * b.columns;
      };
      double* own = (double*)factors.data + (factors.batch == 1 ? 0 : item) * doubles;
      Given* out = step == Step::kFactorise ? nullptr : at(result);
      passed[item] =
          RunStep<Given>(planned, step, at(values), own, at(sides), out, columns, threads);
      if (out && !passed[item]) std::fill_n(out, result.length * columns, zero);
    });
  });
}

}  // namespace jnpdispatch::direct
