"""Which columns can share a forward derivative, and which rows a reverse one."""

import itertools
from typing import Any, Literal, NamedTuple

import numpy

from jnpdispatch.containers.sparse.coordinates import Indices, index_dtype
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan import memo
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

Mode = Literal["forward", "reverse", "mixed"]

_PERIODS_TRIED = 2
_SAMPLE = 256  # rows on which a period is tried first


class Colouring(NamedTuple):
    """A colour of -1 is in no derivative."""

    columns: Indices
    rows: Indices
    source: Indices  # each entry's place in the forward results, and then the reverse, end to end
    long_rows: Indices  # for each reverse colour and column, the row of its entry, or -1


def _separates(matrix: Any, period: int) -> bool:
    """Whether no row has two columns that are equal modulo the period."""
    seen = numpy.zeros((matrix.shape[0], period), bool)
    seen[numpy.arange(len(seen)).repeat(numpy.diff(matrix.indptr)), matrix.indices % period] = True
    return bool(seen.sum() == matrix.nnz)


def _greedy(matrix: Any) -> Indices:
    """Each column takes the first colour that none of its rows has. A row's colours are bits."""
    by_column = matrix.tocsc()
    rows, taken, colours = by_column.indices.tolist(), [0] * matrix.shape[0], []
    for start, stop in itertools.pairwise(by_column.indptr.tolist()):
        own, used = rows[start:stop], 0
        for row in own:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in own:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    return numpy.array(colours, numpy.int32)


def _colour_columns(matrix: Any) -> Indices:
    fewest, width = int(numpy.diff(matrix.indptr).max(initial=0)), matrix.shape[1]
    if not fewest:
        return numpy.full(width, -1, numpy.int32)
    # A stencil often repeats with about the least period, which beats the greedy order.
    sample = matrix[:: matrix.shape[0] // _SAMPLE + 1]
    for period in range(fewest, fewest + _PERIODS_TRIED):
        is_cheap = period * matrix.shape[0] <= 16 * matrix.nnz
        if period == width or (
            is_cheap and _separates(sample, period) and _separates(matrix, period)
        ):
            return numpy.arange(width, dtype=numpy.int32) % period
    return _greedy(matrix)


def _long_rows(matrix: Any) -> Indices:
    """The rows to leave to reverse mode, if that at least halves the least number of colours."""
    lengths = numpy.diff(matrix.indptr)
    longest = int(lengths.max(initial=0))
    best, least = lengths > longest, longest // 2 - 2
    for bound in (0, *(2**k for k in range(2, longest.bit_length() - 1))):
        is_long = lengths > bound
        across = numpy.bincount(matrix.indices[is_long.repeat(lengths)]).max(initial=0)
        if (cost := across + lengths[~is_long].max(initial=0)) < least:
            best, least = is_long, cost
    return best  # type: ignore[no-any-return]


def colour(pattern: Pattern, mode: Mode) -> Colouring:
    visits = memo.visits(pattern, (colour, mode))
    visits.plan = visits.plan or _colour(pattern, mode)
    found: Colouring = visits.plan
    return found


def _colour(pattern: Pattern, mode: Mode) -> Colouring:
    matrix, (height, width) = as_scipy(pattern, numpy.ones(pattern.nnz, bool)), pattern.shape
    is_long = _long_rows(matrix) if mode == "mixed" else numpy.full(height, mode == "reverse")
    row_colours = numpy.full(height, -1, numpy.int32)
    if is_long.any():
        row_colours[is_long], matrix = _colour_columns(matrix[is_long].T.tocsr()), matrix[~is_long]
    colours, (rows, columns) = _colour_columns(matrix), pattern.coords
    forward = (int(colours.max(initial=-1)) + 1) * height
    dtype = index_dtype(forward + (int(row_colours.max(initial=-1)) + 1) * width)
    source = colours.astype(dtype)[columns] * height + rows
    long_rows = numpy.full((0, width), -1, index_dtype(height))
    if is_long.any():
        reverse = forward + row_colours.astype(dtype)[rows] * width + columns
        source = numpy.where(is_long[rows], reverse, source)
        if mode == "mixed":
            long_rows = numpy.full((row_colours.max() + 1, width), -1, long_rows.dtype)
            long_rows.flat[reverse[is_long[rows]] - forward] = rows[is_long[rows]]
    return Colouring(colours, row_colours, source, long_rows)
