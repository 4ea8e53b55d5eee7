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
_MOST_FOR_WEIGHTS = 20_000  # rows. A weighted matching may take quadratic time.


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


def rows_for_a_diagonal(pattern: CSR) -> NDArray | None:
    """An order of rows that puts an entry on each place of the diagonal, if there is one."""
    partners = scipy.sparse.csgraph.maximum_bipartite_matching(pattern, "row")
    if (partners < 0).any():
        return None
    if pattern.shape[0] > _MOST_FOR_WEIGHTS:
        return numpy.asarray(partners)
    # Entries that are on the diagonal already are the likeliest to be large, so they cost less.
    costs = 2.0 * pattern - scipy.sparse.diags_array(pattern.diagonal().astype(float))
    return inverted(scipy.sparse.csgraph.min_weight_full_bipartite_matching(costs)[1])


def with_constraints_deferred(order: NDArray, graph: CSR, has_diagonal: NDArray) -> NDArray:
    """In a saddle point, an unknown has no pivot until one of its neighbours has been eliminated."""
    constraints, others = numpy.flatnonzero(~has_diagonal), order[has_diagonal[order]]
    if not (len(constraints) and len(others)):
        return order
    ties = graph[constraints][:, others].sorted_indices()  # so that the earliest is tried first
    partners = scipy.sparse.csgraph.maximum_bipartite_matching(ties, "column")
    places = 2 * inverted(order).astype("int64")
    waiting, awaited = constraints[partners >= 0], others[partners[partners >= 0]]
    places[waiting] = numpy.maximum(places[waiting], places[awaited] + 1)
    return numpy.argsort(places, kind="stable")
