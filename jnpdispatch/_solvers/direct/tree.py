"""From an order of elimination to a tree of dense fronts.

An unknown's parent is the first later one that its elimination touches. In a postorder of that
tree, each subtree is a run of unknowns that ends with its root.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy
import scipy
from numpy.typing import NDArray

from .orderings import CSR, inverted

# What merging two fronts saves and costs, in nanoseconds.
_OF_A_FRONT, _OF_AN_UPDATE = 150, 0.4  # the second is for each element of its square
_OF_A_ZERO, _OF_A_PRODUCT = 2.0, 0.03


class Elimination(NamedTuple):
    """The unknowns in postorder. A root's parent is their number."""

    order: NDArray
    parents: NDArray
    counts: NDArray  # the entries in each column of the factor, with the diagonal

    @property
    def work(self) -> float:
        """About the operations of Cholesky's method."""
        return float(numpy.square(self.counts, dtype=float).sum())


class Tree(NamedTuple):
    """Fronts in postorder. Each eliminates a run of ``order``, and a root's parent is -1."""

    order: NDArray
    firsts: NDArray  # where each run starts, and then the number of unknowns
    parents: NDArray
    borders: NDArray  # how many later unknowns each touches


def _lower_edges(graph: CSR, order: NDArray) -> tuple[NDArray, NDArray]:
    """The edges as rows and columns below the diagonal of the ordered graph, in row-major order."""
    places = inverted(order)
    rows, columns = places.repeat(numpy.diff(graph.indptr)), places[graph.indices]
    is_lower = rows > columns
    keys = rows[is_lower].astype("int64") << 32 | columns[is_lower]
    keys.sort()
    return keys >> 32, keys & (2**32 - 1)


def _spanning(rows: NDArray, columns: NDArray, size: int) -> tuple[NDArray, NDArray]:
    """A spanning forest in which an edge weighs as its row has the same tree, and few edges."""
    pointers = rows.searchsorted(numpy.arange(size + 1)).astype("int32")
    weighted = scipy.sparse.csr_array((rows + 1.0, columns.astype("int32"), pointers), (size, size))
    forest = scipy.sparse.csgraph.minimum_spanning_tree(weighted, overwrite=True).tocoo()
    return forest.row, forest.col


def _totals_to_the_root(values: NDArray, parents: NDArray) -> NDArray:
    """The sum over each node and its ancestors. Each pass doubles the way that is covered."""
    totals, above = numpy.append(values, 0), numpy.append(parents, len(parents))
    while above.min() < len(parents):
        totals, above = totals + totals[above], above[above]
    return totals[:-1]


def _postorder(graph: CSR, order: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """An order with the same fill, each unknown's parent in it, and the size of its subtree."""
    size = len(order)
    rows, columns = _lower_edges(graph, order)
    if len(rows) > 3 * size:
        rows, columns = _spanning(rows, columns, size)
    # Liu's algorithm. A subtree's offset is how many unknowns its earlier siblings have.
    parents, offsets, sizes, tops = [size] * size, [0] * size, [1] * size, list(range(size))
    for row, node in zip(rows.tolist(), columns.tolist(), strict=True):
        while (top := tops[node]) != node:
            tops[node], node = row, top
        if node != row:
            parents[node] = tops[node] = row
            offsets[node] = sizes[row] - 1
            sizes[row] += sizes[node]
    above, within, subtrees = (numpy.array(x, "int64") for x in (parents, offsets, sizes))
    is_root = above == size
    within[is_root] = subtrees[is_root].cumsum() - subtrees[is_root]
    places = _totals_to_the_root(within, above) + subtrees - 1
    by_place = inverted(places)
    return order[by_place], numpy.append(places, size)[above[by_place]], subtrees[by_place]


def _common_ancestors(parents: NDArray, lows: NDArray, highs: NDArray) -> NDArray:
    """In postorder, that of two unknowns is the greatest of ``parents[low:high]``."""
    levels = numpy.frexp(highs - lows)[1] - 1
    greatest = numpy.empty((levels.max(initial=0) + 1, len(parents)), "int32")
    greatest[0] = parents
    for level in range(1, len(greatest)):  # of the 2**level parents that start at each place
        step, last = 2 ** (level - 1), greatest[level - 1]
        numpy.maximum(last[:-step], last[step:], out=greatest[level, :-step])
    starts, table = levels * numpy.int64(len(parents)), greatest.ravel()
    return numpy.maximum(table[starts + lows], table[starts + highs - (1 << levels)])  # type: ignore[no-any-return]


def eliminated(graph: CSR, order: NDArray) -> Elimination:
    """The tree of an order, and the factor's counts, by the method of Gilbert, Ng and Peyton.

    Row ``i`` of the factor is the paths from its entries up to ``i``. Each path is marked where it
    starts, and where it joins the last or ends. A column's count is the sum of its subtree's marks.
    """
    order, parents, subtrees = _postorder(graph, order)
    size, (rows, columns) = len(order), _lower_edges(graph, order)
    has_next = rows[1:] == rows[:-1]
    joins = _common_ancestors(parents, columns[:-1][has_next], columns[1:][has_next])
    starts = numpy.concatenate([columns, numpy.flatnonzero(subtrees == 1)])
    marks = numpy.bincount(starts, minlength=size + 1)
    marks -= numpy.bincount(numpy.concatenate([joins, parents]), minlength=size + 1)
    totals, ends = numpy.append(0, marks.cumsum()), numpy.arange(1, size + 1)
    return Elimination(order, parents, totals[ends] - totals[ends - subtrees])


def _merged(pivots: list[int], borders: list[int], parents: list[int]) -> list[bool]:
    """Whether each front is better as a part of its parent, which then stores some zeros."""
    is_merged = [False] * len(pivots)
    for child, parent in enumerate(parents):
        if parent < 0:
            continue
        own, border, theirs = pivots[child], borders[child], pivots[parent]
        rows = theirs + borders[parent]
        cost = own * (theirs + (rows - border) * (_OF_A_ZERO + _OF_A_PRODUCT * rows))
        if cost <= _OF_A_FRONT + _OF_AN_UPDATE * border * border:
            pivots[parent], is_merged[child] = own + theirs, True
    return is_merged


def fronts_of(elimination: Elimination) -> Tree:
    """Columns of one shape are a front, and fronts are merged where that saves time."""
    order, parents, counts = elimination
    size = len(order)
    continues = (parents[:-1] == numpy.arange(1, size)) & (counts[:-1] == counts[1:] + 1)
    lasts = numpy.flatnonzero(numpy.append(~continues, True))
    pivots, borders = numpy.diff(lasts, prepend=-1), counts[lasts] - 1
    owners = numpy.arange(len(lasts)).repeat(pivots)
    above = numpy.append(owners, -1)[parents[lasts]]

    is_merged = numpy.array(_merged(pivots.tolist(), borders.tolist(), above.tolist()))
    tops = numpy.where(is_merged, above, numpy.arange(len(lasts)))
    while is_merged[tops].any():
        tops = tops[tops]
    numbers = (numpy.cumsum(~is_merged) - 1)[tops]
    fronts = numbers[owners]
    return Tree(
        order[numpy.argsort(fronts, kind="stable")],
        numpy.append(0, numpy.bincount(fronts).cumsum()),
        numpy.append(numbers, -1)[above[~is_merged]],
        borders[~is_merged],
    )


def chain(order: NDArray, borders: NDArray, width: int) -> Tree:
    """Fronts of one width in the given order. ``borders`` is a bound for each unknown's."""
    size = len(borders)
    firsts = numpy.append(numpy.arange(0, size, width), size)
    parents = numpy.append(numpy.arange(1, len(firsts) - 1), -1)
    return Tree(order, firsts, parents, borders[firsts[1:] - 1])
