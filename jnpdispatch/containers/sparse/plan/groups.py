"""Reductions: which entries go to which element of the result."""

import functools
import math

import numpy

from ..coordinates import Indices, Shape, group
from ..pattern import Pattern
from .entries import Entries
from .matrices import suits_scipy, transposition


class Groups:
    """An array's entries, sorted by the element of the result that they go to.

    A dense result has a group for every element. A sparse one has only those with entries.
    """

    def __init__(
        self, pattern: Pattern, batch: Shape, axes: tuple[int, ...], result: Shape
    ) -> None:
        self._operand, shape = (pattern, batch), batch + pattern.shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self.axes = axes
        self.order: Indices | None = None  # if they are in order already
        self.pattern: Pattern | None = None  # of a sparse result
        if not kept:
            self.sizes = numpy.array([math.prod(batch) * pattern.nnz])
        elif kept == [0] and not batch:
            self.sizes = numpy.diff(pattern.pointers)
        elif kept == [1] and not batch and suits_scipy(pattern):
            transposed, self.order, _ = transposition(pattern)
            self.sizes = numpy.diff(transposed.pointers)
        else:
            self._sort(kept, result)

    def _sort(self, kept: list[int], result: Shape) -> None:
        where = Entries.of_pattern(*self._operand).transpose(kept)
        self.order, firsts, distinct = group(where.keys())
        sizes = numpy.diff(firsts, append=where.nnz)
        if len(kept) == 1:
            self.sizes = numpy.zeros(where.shape, numpy.int64)
            self.sizes[distinct] = sizes
        else:
            self.sizes, self.pattern = sizes, Pattern.of_keys(distinct, result)

    @functools.cached_property
    def entries(self) -> Entries:
        found = Entries.of_pattern(*self._operand)
        return found if self.order is None else found.select(self.order)

    @functools.cached_property
    def ids(self) -> Indices:
        """Each entry's group."""
        return numpy.arange(len(self.sizes)).repeat(self.sizes)

    def first_zero(self) -> Indices:
        """The position of each group's first unstored element."""
        ranks = numpy.arange(len(self.ids)) - (numpy.cumsum(self.sizes) - self.sizes)[self.ids]
        return numpy.bincount(
            self.ids[self.entries.keys(self.axes) == ranks], minlength=len(self.sizes)
        )
