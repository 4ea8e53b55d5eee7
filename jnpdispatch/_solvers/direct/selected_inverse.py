"""Some elements of a matrix's inverse, from its LU factors, in about the time of factorising.

With ``Z`` the inverse of ``L @ U``, a block of columns ``J``, and ``S`` the later indices that it
touches, Takahashi's equations give ``Z[S, J]``, ``Z[J, S]`` and ``Z[J, J]`` from ``Z[S, S]``.

Invariant: a block's ``S`` lies within ``J`` and ``S`` of its parent, the block of ``S[0]``.
"""

import collections

import numpy

from jnpdispatch.containers.sparse.coordinates import Indices

from .interface import CSC

_WIDTH = 48  # of a block


def _panel(factor: CSC, start: int, stop: int, front: Indices) -> Indices:
    """Some columns of a CSC matrix, dense, on the rows ``front``."""
    panel = numpy.zeros((len(front), stop - start), factor.dtype)
    span = slice(factor.indptr[start], factor.indptr[stop])
    columns = numpy.arange(stop - start).repeat(numpy.diff(factor.indptr[start : stop + 1]))
    panel[front.searchsorted(factor.indices[span]), columns] = factor.data[span]
    return panel


def selected_inverse(L: CSC, U: CSC, rows: Indices, columns: Indices) -> Indices:
    """``inv(L @ U)[rows, columns]``."""
    triangles = L.tocsc(), U.T.tocsc()
    size, owners = L.shape[0], numpy.minimum(rows, columns) // _WIDTH
    spans = [(start, min(start + _WIDTH, size)) for start in range(0, size, _WIDTH)]
    order = numpy.argsort(owners)
    wanted = numpy.split(order, owners[order].searchsorted(range(1, len(spans))))

    fronts: list[Indices] = []
    inherited = collections.defaultdict[int, list[Indices]](list)
    children = collections.Counter[int]()
    for block, (start, stop) in enumerate(spans):
        touched = [t.indices[t.indptr[start] : t.indptr[stop]] for t in triangles]
        touched += [rows[wanted[block]], columns[wanted[block]], *inherited.pop(block, ())]
        fronts.append(numpy.unique(numpy.concatenate([numpy.arange(start, stop), *touched])))
        if len(later := fronts[-1][stop - start :]):
            inherited[later[0] // _WIDTH].append(later)
            children[later[0] // _WIDTH] += 1

    found, inverses = numpy.empty(len(rows), triangles[0].dtype), dict[int, Indices]()
    for block, (start, stop) in reversed(list(enumerate(spans))):
        front, width = fronts[block], stop - start
        lower, upper = (_panel(t, start, stop, front) for t in triangles)
        lower_inverse, upper_inverse = (numpy.linalg.inv(t[:width]) for t in (lower, upper))
        Z = numpy.empty((len(front),) * 2, found.dtype)
        Z[:width, :width] = upper_inverse.T @ lower_inverse
        if len(front) > width:
            parent = front[width] // _WIDTH
            places = fronts[parent].searchsorted(front[width:])
            Z[width:, width:] = rest = inverses[parent][numpy.ix_(places, places)]
            children[parent] -= 1
            if not children[parent]:
                del inverses[parent]
            across = (upper[width:] @ upper_inverse).T
            Z[width:, :width] = -rest @ (lower[width:] @ lower_inverse)
            Z[:width, width:] = -across @ rest
            Z[:width, :width] -= across @ Z[width:, :width]
        here = wanted[block]
        found[here] = Z[front.searchsorted(rows[here]), front.searchsorted(columns[here])]
        if children[block]:
            inverses[block] = Z
    return found
