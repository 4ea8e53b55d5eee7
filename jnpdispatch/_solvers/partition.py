"""An order of the unknowns in which a sharded matrix has small halos."""

import operator

import numpy
import scipy
from numpy.typing import NDArray

from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.sparse.construct import asarray

from .direct import orderings
from .direct.orderings import CSR

_SMOOTHINGS = 4


def _halves(graph: CSR, first: int) -> NDArray:
    """An order whose ``first`` unknowns have few edges to the rest."""
    import pymetis

    share = first / graph.shape[0]
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype("int64"), graph.indices.astype("int64"))
    _, sides = pymetis.part_graph(2, adjacency, tpwgts=[share, 1 - share], recursive=True)
    # METIS balances only roughly. Once they are smoothed, the sides tell who lies nearest the cut.
    depths, degrees = numpy.asarray(sides, float), numpy.diff(graph.indptr)
    for _ in range(_SMOOTHINGS):
        depths = (depths + graph @ depths) / (1 + degrees)
    return numpy.lexsort((depths, sides))  # type: ignore[no-any-return]


def _by_bisection(graph: CSR, run: int) -> NDArray:
    """Within a run, a narrow band keeps a product's reads close together."""
    size = graph.shape[0]
    if not graph.nnz:
        return numpy.arange(size)
    if size <= run or not orderings.has_metis():
        return scipy.sparse.csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).astype(int)  # type: ignore[no-any-return]
    first = -(-size // run) // 2 * run
    pieces = map(numpy.sort, numpy.split(_halves(graph, first), [first]))
    return numpy.concatenate([x[_by_bisection(graph[x][:, x], run)] for x in pieces])


def partition(matrix: Matrix, parts: int) -> NDArray:
    """An order of the unknowns after which equal runs of rows read few elements from each other.

    It is by METIS, or where that is not installed by SciPy's ``reverse_cuthill_mckee``.

    Args:
      matrix: a square one that :func:`asarray` takes. Only its pattern counts.
      parts: the number of runs, which is that of the devices.

    Returns:
      A permutation ``order``, as a NumPy array. Shard ``matrix[order][:, order]``, and multiply it
      by ``x[order]``.

    Raises:
      ValueError: if the matrix is not square, or there are no parts.

    Examples:
      >>> pairs = np.sparse.diags([1.0, 1.0], [-2, 2], (4, 4))
      >>> print(np.ptp(np.sparse.partition(pairs, 2).reshape(2, 2), axis=1))
      [2 2]
    """
    who, matrix, parts = "np.sparse.partition", asarray(matrix), operator.index(parts)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or parts < 1:
        raise ValueError(
            f"{who} takes a square matrix and at least one part, not the shape {matrix.shape} and "
            f"{parts}."
        )
    entries = numpy.ones(matrix.nnz, "int8"), matrix.coords
    graph = orderings.graph_of(scipy.sparse.csr_array(entries, matrix.shape))
    return _by_bisection(graph, -(-matrix.shape[0] // parts))
