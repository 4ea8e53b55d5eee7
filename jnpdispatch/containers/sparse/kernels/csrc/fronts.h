// A plan of _solvers/direct/plan.py, checked, and with the rows of each front listed.
//
// A front has `pivots` unknowns that it eliminates, which are consecutive in the plan's order, and
// a `border` of later ones that they touch. What it leaves on its border goes to its parent.
#pragma once

#include <mutex>
#include <numeric>

#include "form.h"

namespace jnpdispatch::direct {

// As ctypes passes a Plan, with its pattern in compressed rows.
struct GivenPlan {
  Span<const int32_t> pointers, columns;
  Span<const int32_t> row_order, column_order, firsts, parents, sequence, jobs, stages;
  int64_t parity;
};

struct CompressedRows {
  std::vector<int32_t> pointers, columns;
  std::vector<int32_t>
      entries;  // their numbers in the pattern, unless these are the pattern's rows
};

// A place on or below a front's diagonal, with the matrix's entries there and opposite, or -1.
struct Place {
  int32_t row, column, lower, upper;
};

struct Front {
  int32_t first, pivots, border;
  int32_t parent, child = -1, sibling = -1;
  int64_t border_at, places_at, places_end, panel_at;

  int64_t size() const { return pivots + border; }
  int64_t work() const { return (pivots * size() + 64) * size() / 2; }
};

class Fronts {
 public:
  explicit Fronts(const GivenPlan& given)
      : size(given.row_order.size),
        parity(given.parity),
        row_order(Copy(given.row_order)),
        column_order(Copy(given.column_order)),
        sequence(Copy(given.sequence)),
        jobs(Copy(given.jobs)),
        stages(Copy(given.stages)),
        rows_{Copy(given.pointers), Copy(given.columns), {}} {
    RequireBounds(rows_.pointers, size, rows_.columns.size());
    RequireBelow(rows_.columns, size);
    RequireBounds(given.firsts, given.parents.size, size);
    RequireBounds(jobs, jobs.size() - 1, given.parents.size);
    RequireBounds(stages, stages.size() - 1, jobs.size() - 1);
    Require(stages.size() > 1, "a plan has no stage");
    Link(given);
    ListRows();
    Redirect();
  }

  const CompressedRows& Rows(bool is_transposed) const {
    if (!is_transposed) return rows_;
    std::call_once(has_columns_, [&] {
      columns_ = Grouped([](int32_t i, int32_t j) { return std::pair(j, i); });
    });
    return columns_;
  }

  int64_t entries() const { return rows_.columns.size(); }
  Span<const int32_t> Job(int64_t job) const {
    return {&sequence[jobs[job]], jobs[job + 1] - jobs[job]};
  }

  const int64_t size, parity;
  const std::vector<int32_t> row_order, column_order;
  // A job is a run of `sequence`, and a stage is a run of jobs that do not depend on each other.
  const std::vector<int32_t> sequence, jobs, stages;
  std::vector<Front> fronts;
  std::vector<Place> places;
  std::vector<int32_t> in_parent;  // for each row of a border
  // Where a solve keeps each row of a border. For the jobs of the first stage to run at once, each
  // has its own copy of its later rows, after the others. `exits` says whose copies they are.
  std::vector<int32_t> targets, exits;
  std::vector<int64_t> job_work;
  int64_t panels = 0, largest = 0;  // elements of all panels, and rows of a front

 private:
  template <typename Bounds>
  static void RequireBounds(const Bounds& bounds, int64_t count, int64_t last) {
    Require(count >= 0 && bounds.end() - bounds.begin() == count + 1 && bounds[0] == 0 &&
                bounds[count] == last && std::is_sorted(bounds.begin(), bounds.end()),
            "a plan's bounds are wrong");
  }

  static std::vector<int32_t> Inverted(const std::vector<int32_t>& order, int64_t size) {
    RequireBelow(order, size);
    std::vector<int32_t> places(size, -1);
    for (size_t i = 0; i < order.size(); ++i) places[order[i]] = i;
    Require(int64_t(order.size()) == size && !std::count(places.begin(), places.end(), -1),
            "a plan's order is no permutation");
    return places;
  }

  // The entries in groups. key(row, column) gives an entry's group, and what to note of it.
  template <typename Key>
  CompressedRows Grouped(Key key) const {
    CompressedRows found{std::vector<int32_t>(size + 2), rows_.columns, rows_.columns};
    const auto for_entries = [&](auto f) {
      for (int32_t i = 0; i < size; ++i) {
        for (int32_t e = rows_.pointers[i]; e < rows_.pointers[i + 1]; ++e) {
          f(key(i, rows_.columns[e]), e);
        }
      }
    };
    for_entries([&](auto keyed, int32_t) { ++found.pointers[keyed.first + 2]; });
    std::partial_sum(found.pointers.begin(), found.pointers.end(), found.pointers.begin());
    for_entries([&](auto keyed, int32_t entry) {
      const int32_t at = found.pointers[keyed.first + 1]++;
      found.columns[at] = keyed.second, found.entries[at] = entry;
    });
    return found;
  }

  void Link(const GivenPlan& given) {
    const int64_t count = given.parents.size;
    const std::vector<int32_t> turn = Inverted(sequence, count);
    std::vector<int32_t> job_of(count), stage_end(count);
    for (size_t stage = 0; stage + 1 < stages.size(); ++stage) {
      for (int64_t job = stages[stage]; job < stages[stage + 1]; ++job) {
        for (int32_t k : Job(job)) job_of[k] = job, stage_end[k] = stages[stage + 1];
      }
    }
    fronts.resize(count);
    for (int32_t k = 0; k < count; ++k) {
      Front& front = fronts[k];
      front.first = given.firsts[k], front.pivots = given.firsts[k + 1] - front.first;
      Require(front.pivots > 0, "a front is empty");
      const int32_t parent = front.parent = given.parents[k];
      if (parent < 0) continue;
      Require(k < parent && parent < count && turn[k] < turn[parent] &&
                  (job_of[parent] == job_of[k] || job_of[parent] >= stage_end[k]),
              "a front comes after its parent");
      front.sibling = std::exchange(fronts[parent].child, k);
    }
  }

  void ListRows() {
    const auto row_place = Inverted(row_order, size), column_place = Inverted(column_order, size);
    // By the earlier of an entry's two unknowns. Above the diagonal, the other is noted as ~j.
    const CompressedRows own = Grouped([&](int32_t i, int32_t j) {
      i = row_place[i], j = column_place[j];
      return i >= j ? std::pair(j, i) : std::pair(i, ~j);
    });
    std::vector<int32_t> seen_by(size, -1), local(size), last_place(size, -1);
    places.reserve(entries() + size);
    for (int32_t k = 0; k < int64_t(fronts.size()); ++k) {
      Front& front = fronts[k];
      const int32_t end = front.first + front.pivots;
      const auto add = [&](int32_t row) {
        Require(row >= front.first, "a border lies outside its front's ancestors");
        if (row >= end && std::exchange(seen_by[row], k) != k) targets.push_back(row);
      };
      const auto for_children_rows = [&](auto f) {
        for (int32_t c = front.child; c >= 0; c = fronts[c].sibling) {
          for (int64_t i = 0; i < fronts[c].border; ++i) f(fronts[c].border_at + i);
        }
      };
      front.border_at = targets.size();
      for_children_rows([&](int64_t at) { add(targets[at]); });
      for (int32_t e = own.pointers[front.first]; e < own.pointers[end]; ++e) {
        add(std::max(own.columns[e], ~own.columns[e]));
      }
      std::sort(targets.begin() + front.border_at, targets.end());
      front.border = targets.size() - front.border_at;
      Require(front.parent >= 0 || !front.border, "a root has a border");

      std::iota(local.data() + front.first, local.data() + end, 0);
      for (int32_t i = 0; i < front.border; ++i) {
        local[targets[front.border_at + i]] = front.pivots + i;
      }
      in_parent.resize(targets.size());
      for_children_rows([&](int64_t at) { in_parent[at] = local[targets[at]]; });
      front.places_at = places.size();
      for (int32_t j = front.first; j < end; ++j) {
        const int32_t diagonal = last_place[j] = places.size();  // it leads its column
        places.push_back({local[j], local[j], -1, -1});
        for (int32_t e = own.pointers[j]; e < own.pointers[j + 1]; ++e) {
          const int32_t noted = own.columns[e], i = std::max(noted, ~noted);
          if (last_place[i] < diagonal) {
            last_place[i] = places.size();
            places.push_back({local[i], local[j], -1, -1});
          }
          Place& place = places[last_place[i]];
          (noted < 0 ? place.upper : place.lower) = own.entries[e];
        }
      }
      front.places_end = places.size();
      front.panel_at = std::exchange(panels, panels + front.pivots * front.size());
      largest = std::max(largest, front.size());
    }
  }

  void Redirect() {
    std::vector<int32_t> owner(size, -1), copy(size, -1);
    job_work.resize(jobs.size() - 1);
    for (int32_t job = 0; job < int64_t(job_work.size()); ++job) {
      for (int32_t k : Job(job)) {
        job_work[job] += fronts[k].work();
        std::fill_n(&owner[fronts[k].first], fronts[k].pivots, job);
      }
      if (job >= stages[1]) continue;
      const int32_t first_copy = size + exits.size();
      for (int32_t k : Job(job)) {
        for (int32_t& row : Span<int32_t>{targets.data() + fronts[k].border_at, fronts[k].border}) {
          if (owner[row] == job) continue;
          if (copy[row] < first_copy) copy[row] = size + exits.size(), exits.push_back(row);
          row = copy[row];
        }
      }
    }
  }

  const CompressedRows rows_;
  mutable CompressedRows columns_;
  mutable std::once_flag has_columns_;
};

}  // namespace jnpdispatch::direct
