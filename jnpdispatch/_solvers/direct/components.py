"""The product of a function of a sparse matrix with another, without leaving their blocks."""

from collections.abc import Callable

import jax
import numpy
import scipy.sparse
import scipy.sparse.csgraph

from jnpdispatch.containers.sparse.array import SparseArray, from_coo


def by_components(
    apply: Callable[[jax.Array], jax.Array], a: SparseArray, b: SparseArray
) -> SparseArray:
    """``apply(b)`` as a sparse array, where ``apply`` is ``f(a) @`` for dense columns.

    ``f(a)`` couples only rows that ``a`` connects, so separate components can share a column.
    """
    graph = scipy.sparse.coo_array((numpy.ones(a.nnz), a._pattern.coords), a.shape)
    count, component = scipy.sparse.csgraph.connected_components(graph, directed=False)
    rows, columns = (x.astype("int64") for x in b._pattern.coords)
    pairs, pair_of = numpy.unique(
        component[rows].astype("int64") * b.shape[1] + columns, return_inverse=True
    )
    owners, pair_columns = numpy.divmod(pairs, max(b.shape[1], 1))
    starts = numpy.searchsorted(owners, numpy.arange(count + 1))
    slots = numpy.arange(len(pairs)) - starts[owners]
    touched = scipy.sparse.csr_array((slots + 1, pair_columns, starts), (count, b.shape[1]))
    result = touched[component].tocoo()
    shape = len(b), int(slots.max(initial=0)) + 1
    found = apply(from_coo(b.values, (rows, slots[pair_of]), shape).toarray())
    known = found if isinstance(found, jax.core.Tracer) else numpy.asarray(found)
    return from_coo(known[result.row, result.data - 1], result.coords, b.shape)
