"""Orders in which to eliminate the unknowns of a pattern, so that its factors stay sparse."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import TypeAlias

import numpy
import scipy
from numpy.typing import NDArray

# Of ones. A graph is symmetric, and has no diagonal.
CSR: TypeAlias = "scipy.sparse.csr_array"
Ordering = Callable[[CSR], NDArray]

_HUB = 10  # times the root of the size: the neighbours from which an unknown is left to the end


def graph_of(pattern: CSR) -> CSR:
    """Which unknowns share an entry, on either side of the diagonal."""
    graph = pattern + pattern.T.tocsr()
    rows = numpy.arange(graph.shape[0], dtype=graph.indices.dtype).repeat(numpy.diff(graph.indptr))
    graph.data = (graph.indices != rows).astype("int8")
    graph.eliminate_zeros()
    return graph


def minimum_degree(graph: CSR) -> NDArray:
    """SuperLU's ordering, from an incomplete factorisation that keeps nothing but the diagonal."""
    dominant = scipy.sparse.triu(graph, format="csr") + 1e9 * scipy.sparse.eye_array(graph.shape[0])
    found = scipy.sparse.linalg.spilu(
        dominant.T,
        drop_tol=1,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        panel_size=1,
        relax=1,
        options={"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"},
    )
    return inverted(found.perm_c)


@functools.cache
def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def dissection(graph: CSR) -> NDArray:
    """METIS's nested dissection. It takes longer, and saves most on a mesh in three dimensions."""
    import pymetis

    adjacency = pymetis.CSRAdjacency(graph.indptr.astype("int64"), graph.indices.astype("int64"))
    return numpy.asarray(pymetis.nested_dissection(adjacency)[0])


def inverted(order: NDArray) -> NDArray:
    """The place of each item in an order."""
    places = numpy.empty(len(order), "int32")
    places[order] = numpy.arange(len(order))
    return places


def with_hubs_last(ordering: Ordering, graph: CSR) -> NDArray:
    """An ordering's time is quadratic in the length of a row, so it does not see the longest."""
    is_hub = numpy.diff(graph.indptr) > _HUB * graph.shape[0] ** 0.5
    others = numpy.flatnonzero(~is_hub)
    rest = graph[others][:, others] if is_hub.any() else graph
    order = others[ordering(rest)] if rest.nnz else others
    return numpy.concatenate([order, numpy.flatnonzero(is_hub)])


def matching(pattern: CSR, keeps_diagonal: bool = True) -> NDArray:
    """For as many rows as possible, the column of one of its entries, all different. Else -1.

    It is a greatest flow from the rows to the columns. SciPy's ``maximum_bipartite_matching``
    does not finish on some patterns, such as a grid's with its rows shuffled.

    Args:
      pattern: its stored entries count, whatever their values.
      keeps_diagonal: whether to start from the diagonal, whose entries are likely to be large.
    """
    (height, width), (rows, columns) = pattern.shape, pattern.tocoo().coords
    is_kept = (rows == columns) & keeps_diagonal
    kept, source, sink = rows[is_kept], height + width, height + width + 1
    free_rows, free_columns = (numpy.delete(numpy.arange(n), kept) for n in (height, width))
    edges = [
        (rows[~is_kept], height + columns[~is_kept]),
        (height + kept, kept),  # a flow along one of these gives up a place on the diagonal
        (numpy.full(len(free_rows), source), free_rows),
        (height + free_columns, numpy.full(len(free_columns), sink)),
    ]
    ends = tuple(numpy.concatenate(side).astype("int32") for side in zip(*edges, strict=True))
    network = scipy.sparse.csr_array((numpy.ones(len(ends[0]), "int32"), ends), (sink + 1,) * 2)
    flow = scipy.sparse.csgraph.maximum_flow(network, source, sink).flow.tocoo()
    is_used = (flow.data > 0) & (flow.row < height)
    partners = numpy.full(height, -1)
    partners[kept] = kept
    partners[flow.row[is_used]] = flow.col[is_used] - height
    return partners


def with_constraints_deferred(order: NDArray, graph: CSR, has_diagonal: NDArray) -> NDArray:
    """An unknown with no diagonal, as in a saddle point, must wait for one of its neighbours."""
    constraints, others = numpy.flatnonzero(~has_diagonal), order[has_diagonal[order]]
    if not (len(constraints) and len(others)):
        return order
    partners = matching(graph[constraints][:, others], keeps_diagonal=False)  # earliest first
    places = 2 * inverted(order).astype("int64")
    waiting, awaited = constraints[partners >= 0], others[partners[partners >= 0]]
    places[waiting] = numpy.maximum(places[waiting], places[awaited] + 1)
    return numpy.argsort(places, kind="stable")
