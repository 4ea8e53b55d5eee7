"""The plan of a multifrontal factorisation: everything that follows from the pattern alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import scipy
from numpy.typing import NDArray

from . import orderings, tree
from .orderings import CSR
from .tree import Elimination, Tree

_DENSE = 24  # rows, up to which a matrix is one front
_NARROW = 16  # a band's width, up to which no ordering could gain
_WIDTHS = 8, 64  # of a band's fronts
_NEARLY_SYMMETRIC = 0.8  # the share of entries off the diagonal that have one opposite
_MOST_FILL, _HARMLESS_FILL = 100, 10**7  # in a pattern that is not: for each entry, and in all

# In seconds, on a core or two. Nested dissection saves about this share of a large factorisation.
_OF_AN_OPERATION, _METIS_FOR_A_ROW, _METIS_FOR_AN_EDGE = 1.5e-11, 3e-6, 1e-7
_SAVED_BY_METIS = 0.5

_SUBTREES, _LEAST_JOB = 32, 2**17  # how many jobs the lower fronts make, and the operations of one


class Schedule(NamedTuple):
    """A job is a run of ``sequence``, which one thread goes through. A stage is a run of jobs.

    The jobs of a stage do not depend on each other. Those of the first are whole subtrees.
    """

    sequence: NDArray
    jobs: NDArray
    stages: NDArray


class Plan(NamedTuple):
    """The matrix ``A[row_order][:, tree.order]`` is factorised front by front."""

    row_order: NDArray
    tree: Tree
    schedule: Schedule


def _bounds(labels: NDArray) -> NDArray:
    """Where each run of equal labels starts, and then their number."""
    return numpy.flatnonzero(numpy.diff(labels, prepend=-1, append=-1))


def _scheduled(fronts: Tree) -> Schedule:
    count, pivots = len(fronts.parents), numpy.diff(fronts.firsts)
    sizes = pivots + fronts.borders.astype(float)
    works = (pivots * sizes + 64) * sizes
    most = max(works.sum() / _SUBTREES, _LEAST_JOB)
    if works.sum() <= 2 * most or (fronts.parents[:-1] == numpy.arange(1, count)).all():
        return Schedule(numpy.arange(count), numpy.array([0, count]), numpy.array([0, 1]))

    parents, totals = fronts.parents.tolist(), [*works.tolist(), 0.0]
    for front, parent in enumerate(parents):
        totals[parent] += totals[front]
    is_upper = numpy.array(totals[:-1]) > most
    # A lower front belongs to the next root of a subtree. Small subtrees share a job.
    is_root = ~is_upper & numpy.append(is_upper, True)[fronts.parents]
    before = numpy.cumsum(works * ~is_upper)[is_root] - numpy.array(totals[:-1])[is_root]
    job_of_root = numpy.append(before // most, 0).astype("int64")
    jobs = job_of_root[numpy.cumsum(is_root) - is_root]

    # An upper front continues the job of its only upper child, and else waits for all of them.
    stages = [0] * (int(job_of_root.max()) + 1)
    below: dict[int, list[int]] = {}
    for front in numpy.flatnonzero(is_upper).tolist():
        awaited = below.pop(front, [])
        if len(awaited) != 1:
            stages.append(1 + max((stages[job] for job in awaited), default=0))
        jobs[front] = job = awaited[0] if len(awaited) == 1 else len(stages) - 1
        below.setdefault(parents[front], []).append(job)

    stage_of = numpy.array(stages)[jobs]
    sequence = numpy.lexsort((jobs, -numpy.bincount(jobs, works)[jobs], stage_of))
    job_bounds = _bounds(jobs[sequence])
    return Schedule(sequence, job_bounds, _bounds(stage_of[sequence[job_bounds[:-1]]]))


def _band(coords: Sequence[NDArray], order: NDArray) -> Tree | None:
    """Fronts in an order, if few unknowns are ever between their first entry and their turn.

    ``coords`` are the entries' places in that order, and include the whole diagonal.
    """
    size, (rows, columns) = len(order), coords
    widest = max(_NARROW, len(rows) / size)
    if abs(rows - columns).mean() > widest:
        return None
    earliest = numpy.arange(size, dtype=rows.dtype)
    numpy.minimum.at(earliest, numpy.maximum(rows, columns), numpy.minimum(rows, columns))
    borders = numpy.cumsum(numpy.bincount(earliest, minlength=size) - 1)
    if numpy.mean(borders**2.0) > widest**2:
        return None
    return tree.chain(order, borders, int(numpy.clip(borders.mean() / 2, *_WIDTHS)))


def _memory() -> float:
    """The machine's, in bytes, where the system tells it."""
    if not hasattr(os, "sysconf"):
        return numpy.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_memory(size: int, needed: float) -> None:
    """Refuse the factors of a matrix with ``size`` rows if they need more bytes than there are."""
    if needed > _memory():
        raise MemoryError(
            f"A sparse factorisation of the shape {(size, size)} needs at least "
            f"{needed / 1e9:,.1f} GB, and this machine has {_memory() / 1e9:,.1f} GB. Use an "
            "iterative solver, such as cg or gmres with np.sparse.preconditioner."
        )


class Planner:
    """Finds the orders of one square pattern, each only once."""

    def __init__(self, pointers: NDArray, columns: NDArray) -> None:
        size = len(pointers) - 1
        entries = (
            numpy.ones(len(columns), "int8"),
            columns.astype("int32"),
            pointers.astype("int32"),
        )
        self.pattern = scipy.sparse.csr_array(entries, (size, size))
        self._has_diagonal = self.pattern.diagonal() > 0

    @functools.cached_property
    def _given_graph(self) -> CSR:
        return orderings.graph_of(self.pattern)

    @functools.cached_property
    def _is_nearly_symmetric(self) -> bool:
        off_diagonal = self.pattern.nnz - self._has_diagonal.sum()
        return bool(self._given_graph.nnz <= (2 - _NEARLY_SYMMETRIC) * off_diagonal)

    @functools.cached_property
    def _rows(self) -> NDArray | None:
        """The row that belongs to each unknown, or None if the pattern is singular."""
        if self._has_diagonal.all() or self._is_nearly_symmetric:
            return numpy.arange(self.pattern.shape[0])
        partners = orderings.matching(self.pattern)
        return None if (partners < 0).any() else orderings.inverted(partners)

    def _by(self, ordering: orderings.Ordering) -> Elimination:
        is_as_given = self._has_diagonal.all() or self._is_nearly_symmetric
        graph = self._given_graph if is_as_given else orderings.graph_of(self.pattern[self._rows])
        order = orderings.with_hubs_last(ordering, graph)
        if is_as_given:
            order = orderings.with_constraints_deferred(order, graph, self._has_diagonal)
        return tree.eliminated(graph, order)

    @functools.cached_property
    def _by_minimum_degree(self) -> Elimination:
        return self._by(orderings.minimum_degree)

    @functools.cached_property
    def _in_order(self) -> Tree | None:
        """A chain of fronts, if the matrix is tiny or can be a narrow band."""
        size = self.pattern.shape[0]
        if size <= _DENSE:
            return tree.chain(numpy.arange(size), numpy.zeros(size, int), size)
        if not self._has_diagonal.all():
            return None
        if as_given := _band(self.pattern.tocoo().coords, numpy.arange(size)):
            return as_given
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(self._given_graph, symmetric_mode=True)
        places = orderings.inverted(order)
        return _band([places[axis] for axis in self.pattern.tocoo().coords], order)

    @functools.cached_property
    def work(self) -> float:
        """About the operations of a factorisation. Those of a band are too few to count."""
        if self._in_order is not None:
            return 0.0
        return numpy.inf if self._rows is None else self._by_minimum_degree.work

    def repays_metis(self, factorisations: int) -> bool:
        """Whether nested dissection is likely to save more than it takes, in so many uses."""
        if self._in_order is not None or self._rows is None or not orderings.has_metis():
            return False
        taken = _METIS_FOR_A_ROW * self.pattern.shape[0] + _METIS_FOR_AN_EDGE * self.pattern.nnz
        saved = _SAVED_BY_METIS * _OF_AN_OPERATION * self.work
        return bool(factorisations * saved > taken)

    def plan(self, by_metis: bool) -> Plan | None:
        """The plan, or None for a pattern that SuperLU suits better.

        Raises:
          MemoryError: if the factors could not fit in this machine's memory.
        """
        if self._in_order is not None:
            return self._finished(self._in_order.order, self._in_order, may_be_definite=True)
        if self._rows is None:
            return None
        best = self._by_minimum_degree
        if by_metis:
            best = min(best, self._by(orderings.dissection), key=lambda found: found.work)
        # A pattern far from symmetric, such as a triangle, may fill in only by being made so.
        most = max(_MOST_FILL * self.pattern.nnz, _HARMLESS_FILL)
        if best.counts.sum() > most and not self._is_nearly_symmetric:
            return None
        fronts = tree.fronts_of(best)
        may_be_definite = bool(self._has_diagonal.all()) and self._is_nearly_symmetric
        return self._finished(self._rows[fronts.order], fronts, may_be_definite)

    def _finished(self, row_order: NDArray, fronts: Tree, may_be_definite: bool) -> Plan:
        pivots, borders = numpy.diff(fronts.firsts), fronts.borders.astype(float)
        elements = (pivots * (pivots + borders)).sum() * (1 if may_be_definite else 2)
        check_memory(len(row_order), 8 * (elements + borders.max() ** 2))
        return Plan(row_order, fronts, _scheduled(fronts))
