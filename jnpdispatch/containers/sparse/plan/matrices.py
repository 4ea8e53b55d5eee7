"""Plans for matrices in compressed rows, where SciPy's loops beat sorting."""

from typing import Any

import numpy

from ..coordinates import Indices, index_dtype
from ..pattern import Pattern
from .entries import Arrangement, Entries

_WORTH_SCIPY = 2048  # entries


def is_compressible(pattern: Pattern) -> bool:
    """Whether this is a matrix for which arrays as long as its axes cost little beside it."""
    return len(pattern.shape) == 2 and max(pattern.shape) <= min(8 * pattern.nnz + 1024, 2**31 - 1)


def suits_scipy(pattern: Pattern) -> bool:
    return _WORTH_SCIPY <= pattern.nnz < 2**30 and is_compressible(pattern)


def as_scipy(pattern: Pattern, values: Indices, transposed: bool = False) -> Any:
    """A SciPy matrix that shares the arrays."""
    import scipy.sparse

    kind = scipy.sparse.csc_array if transposed else scipy.sparse.csr_array
    shape = pattern.shape[:: -1 if transposed else 1]
    return kind((values, pattern.trailing[0], pattern.pointers), shape=shape)


def transposition(pattern: Pattern) -> Arrangement:
    if not suits_scipy(pattern):
        return Entries.of_pattern(pattern).transpose((1, 0)).arrange()
    numbers = numpy.arange(pattern.nnz, dtype=index_dtype(pattern.nnz))
    moved = as_scipy(pattern, numbers, transposed=True).tocsr()
    return Arrangement(
        Pattern.of_rows(moved.indptr, moved.indices, pattern.shape[::-1]), moved.data
    )


def _rows_between(pattern: Pattern, start: int, stop: int) -> Arrangement:
    first, last = pattern.pointers[[start, stop]]
    pointers, columns = pattern.pointers[start : stop + 1] - first, pattern.trailing[0][first:last]
    shape = stop - start, pattern.shape[1]
    return Arrangement(Pattern.of_rows(pointers, columns.copy(), shape), numpy.arange(first, last))


def submatrix(pattern: Pattern, rows: Indices | range, columns: Indices | range) -> Arrangement:
    """The entries in these rows and columns, which must be in range."""
    height, width = pattern.shape
    if isinstance(rows, range) and rows.step == 1 and len(rows) < height:
        part, source, _ = _rows_between(pattern, rows.start, rows.start + len(rows))
    else:
        part, source = pattern, numpy.arange(pattern.nnz, dtype=index_dtype(pattern.nnz))
    if part is not pattern and _is_all(columns, width):
        return Arrangement(part, source)
    found = as_scipy(part, source)
    found = found if part is not pattern or _is_all(rows, height) else found[_as_index(rows)]
    if not _is_all(columns, width):
        found = found[:, _as_index(columns)]
        found.sort_indices()
    return Arrangement(Pattern.of_rows(found.indptr, found.indices, found.shape), found.data)


def _is_all(steps: Indices | range, length: int) -> bool:
    return isinstance(steps, range) and steps == range(length)


def _as_index(steps: Indices | range) -> Indices | slice:
    if not isinstance(steps, range):
        return steps
    return slice(steps.start, steps.stop if steps.stop >= 0 else None, steps.step)


def merge(a: Pattern, b: Pattern) -> tuple[Pattern, list[Indices]]:
    """The union of two patterns that suit SciPy, and each one's entry, or -1, at its positions."""
    # Each entry's number rides in its own half of an integer, so the sum holds both.
    halves = [numpy.zeros((pattern.nnz, 2), numpy.int32) for pattern in (a, b)]
    for side, numbers in enumerate(halves):
        numbers[:, side] = numpy.arange(1, len(numbers) + 1, dtype=numpy.int32)
    left, right = (
        as_scipy(p, n.view(numpy.int64)[:, 0]) for p, n in zip((a, b), halves, strict=True)
    )
    total = left + right
    sources = [total.data.view(numpy.int32)[side::2] - 1 for side in range(2)]
    return Pattern.of_rows(total.indptr, total.indices, a.shape), sources


def product(a: Pattern, b: Pattern) -> Pattern:
    """Every position that a product of two entries reaches."""
    left, right = (as_scipy(pattern, numpy.ones(pattern.nnz, bool)) for pattern in (a, b))
    reached = left @ right
    reached.sort_indices()
    return Pattern.of_rows(reached.indptr, reached.indices, (a.shape[0], b.shape[1]))
