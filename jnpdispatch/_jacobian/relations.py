"""Which elements depend on which: boolean CSR matrices, and the labels that make them.

A *relation* has a row for each element of an array, in row-major order, and a column for each
thing that it may depend on. *Labels* are an array of such column numbers, with -1 for none.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from jnpdispatch.containers.sparse.coordinates import Indices, Shape, index_dtype

MOST_ENTRIES = 2**27

Relation = Any  # scipy.sparse.csr_array


class TooLarge(Exception):
    """A relation would pass ``MOST_ENTRIES``."""


def check_size(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise TooLarge


def numbered(shape: Shape) -> Indices:
    size = math.prod(shape)
    return numpy.arange(size, dtype=index_dtype(size)).reshape(shape)


def grouped(shape: Shape, axes: Iterable[int]) -> Indices:
    """Labels that are the same along these axes."""
    kept = numpy.array(shape, int)
    kept[list(axes)] = 1
    return numpy.broadcast_to(numbered(tuple(kept.tolist())), shape)


def of_pairs(rows: Any, columns: Any, shape: Sequence[int]) -> Relation:
    """From labels that broadcast with each other."""
    import scipy.sparse

    check_size(math.prod(numpy.broadcast_shapes(numpy.shape(rows), numpy.shape(columns))))
    rows, columns = (x.ravel() for x in numpy.broadcast_arrays(rows, columns))
    if min(rows.min(initial=0), columns.min(initial=0)) < 0:
        kept = (rows >= 0) & (columns >= 0)
        rows, columns = rows[kept], columns[kept]
    return scipy.sparse.csr_array((numpy.ones(len(rows), bool), (rows, columns)), tuple(shape))


def identity(size: int) -> Relation:
    return of_pairs(numbered((size,)), numbered((size,)), (size, size))


def widened(relation: Relation, width: int) -> Relation:
    """With more columns, which are empty."""
    arrays = relation.data, relation.indices, relation.indptr
    return type(relation)(arrays, (relation.shape[0], width))


def interleaved(sizes: Sequence[int], steps: int) -> Indices:
    """The places of the elements of stacked arrays that lie end to end, step by step."""
    starts = itertools.accumulate(sizes, initial=0)
    parts = [numbered((steps, n // steps)) + at for n, at in zip(sizes, starts, strict=False)]
    return numpy.ravel(numpy.concatenate([numbered((steps, 0)), *parts], 1))


def compose(outer: Relation, inner: Relation) -> Relation:
    lengths = numpy.diff(inner.indptr).astype(numpy.int64)
    if outer.nnz * int(lengths.max(initial=0)) > MOST_ENTRIES:
        check_size(int(numpy.minimum(outer @ lengths, inner.shape[1]).sum()))
    return outer @ inner


def pick(relation: Relation, labels: Indices) -> Relation:
    """The rows that the labels name."""
    import scipy.sparse

    labels = labels.ravel()
    is_kept = labels >= 0
    kept = labels if is_kept.all() else labels[is_kept]
    check_size(int(numpy.diff(relation.indptr)[kept].sum()))
    found = relation[kept]
    if kept is labels:
        return found
    pointers = found.indptr[numpy.concatenate([[0], numpy.cumsum(is_kept)])]
    return scipy.sparse.csr_array(
        (found.data, found.indices, pointers), (len(labels), found.shape[1])
    )


def merge(relation: Relation, labels: Indices, count: int | None = None) -> Relation:
    """Row ``i`` of the result unites the rows whose label is ``i``."""
    count = int(labels.max(initial=0)) + 1 if count is None else count
    return compose(of_pairs(labels, numbered(labels.shape), (count, labels.size)), relation)


def union(relations: Iterable[Relation | None]) -> Relation | None:
    total = None
    for relation in relations:
        if relation is not None:
            total = relation if total is None or total is relation else total + relation
            check_size(total.nnz)
    return total


def stack(relations: Sequence[Relation | None], sizes: Sequence[int]) -> Relation | None:
    """One above the other. None stands for rows that depend on nothing."""
    import scipy.sparse

    present = [relation for relation in relations if relation is not None]
    if len(relations) == 1 or not present:
        return present[0] if present else None
    check_size(sum(relation.nnz for relation in present))
    width = present[0].shape[1]
    blocks = [
        scipy.sparse.csr_array((size, width), dtype=bool) if relation is None else relation
        for relation, size in zip(relations, sizes, strict=True)
    ]
    return scipy.sparse.vstack(blocks, format="csr")
