"""Plans for products of two sparse arrays."""

from collections.abc import Sequence

import numpy

from ..coordinates import Indices, delinearize
from ..pattern import Pattern
from .entries import Arrangement, Entries

Axes = Sequence[int]


class AsMatrices:
    """A contraction of any two arrays as a product of matrices, with no empty row or column.

    The batch axes become part of the rows, the columns and the summed axis alike, which makes the
    matrices block diagonal. Each operand's axes are given as (batch, its own, summed).
    """

    def __init__(
        self, a: Entries, b: Entries, a_axes: Sequence[Axes], b_axes: Sequence[Axes]
    ) -> None:
        (rows, left), (columns, right) = (
            ([*batch, *own], x.keys([*batch, *summed]))
            for x, (batch, own, summed) in ((a, a_axes), (b, b_axes))
        )
        self._rows, row_numbers = _numbered(a, rows)
        self._columns, column_numbers = _numbered(b, columns)
        self._batch_rank = len(a_axes[0])
        inner, numbers = numpy.unique(numpy.concatenate([left, right]), return_inverse=True)
        height, width = self._rows.nnz, self._columns.nnz
        self.left = Entries(
            (height, len(inner)), [row_numbers, numbers[: a.nnz]], a.source
        ).arrange()
        self.right = Entries(
            (len(inner), width), [numbers[a.nnz :], column_numbers], b.source
        ).arrange()

    def unfold(self, product: Pattern, order: Axes) -> Arrangement:
        """The matrix product, with the axes (batch, a's own, b's own) put in this order."""
        row_numbers, column_numbers = product.coords
        rows, columns = self._rows.select(row_numbers), self._columns.select(column_numbers)
        coords = [*rows.coords, *columns.coords[self._batch_rank :]]
        shape = rows.shape + columns.shape[self._batch_rank :]
        return Entries.of(coords, shape, product.nnz).transpose(order).arrange()


def _numbered(x: Entries, axes: Axes) -> tuple[Entries, Indices]:
    """The distinct positions along some axes, and the number of each entry's."""
    distinct, numbers = numpy.unique(x.keys(axes), return_inverse=True)
    shape = tuple(x.shape[axis] for axis in axes)
    return Entries.of(delinearize(distinct, shape), shape, len(distinct)), numbers


def scalar_products(a: Pattern, b: Pattern) -> tuple[Indices, Indices]:
    """For each entry of ``a``, the first of ``b`` that it meets in ``a @ b``, and how many."""
    pointers, inner = b.pointers.astype(numpy.int64), a.trailing[0]
    return pointers[inner], pointers[inner + 1] - pointers[inner]
