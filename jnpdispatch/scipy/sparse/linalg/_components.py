"""The product of a function of a sparse matrix with another, without leaving their blocks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy
import scipy.sparse
import scipy.sparse.csgraph

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import SparseArray, from_coo
from jnpdispatch.containers.sparse.dynamic.array import has_traced_indices

from .._convert import as_sparse, is_traced, pruned, staying_concrete


def by_components(apply: Callable[[Any], Any], a: Any, b: Any, who: str) -> SparseArray:
    """``apply(b)`` as a sparse array, where ``apply`` is ``f(a) @`` for dense columns.

    ``f(a)`` couples only rows that ``a`` connects, so separate components can share a column.
    """
    if has_traced_indices(a) or has_traced_indices(b):
        raise extend.DispatchError(
            f"{who}: a sparse result needs concrete indices, and a DynamicArray's are traced. Use "
            "spsolve or expm_multiply with a dense right-hand side."
        )
    a, b = as_sparse(a), as_sparse(b)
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
    with staying_concrete(a, b):
        shape = len(b), int(slots.max(initial=0)) + 1
        found = apply(from_coo(b.values, (rows, slots[pair_of]), shape).toarray())
        found = jnp.asarray(found) if is_traced(found) else numpy.asarray(found)
        return pruned(from_coo(found[result.row, result.data - 1], result.coords, b.shape))  # type: ignore[no-any-return]
