"""Reductions: which entries go to which element of the result."""

import functools
import math

import numpy

from ..coordinates import Indices, Shape, group
from .entries import Arrangement, Entries


class Groups:
    """An array's entries, sorted by the element of the result that they go to.

    A dense result has a group for every element. A sparse one has only those with entries.
    """

    def __init__(self, entries: Entries, axes: tuple[int, ...], result_shape: Shape) -> None:
        shape, self._unsorted = entries.shape, entries
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self.axes, self.length = axes, math.prod(shape[axis] for axis in axes)
        keys = entries.keys(kept)
        self.order, firsts = group(keys)
        self.arrangement: Arrangement | None = None  # of a sparse result
        if len(kept) <= 1:
            self.sizes = numpy.zeros(math.prod(shape[axis] for axis in kept), numpy.int64)
            self.sizes[keys[self.order[firsts]]] = numpy.diff(firsts, append=len(keys))
        else:
            self.sizes = numpy.diff(firsts, append=len(keys))
            where = entries.select(self.order[firsts]).transpose(kept)
            where = Entries.of(where.coords, where.shape, where.nnz)
            self.arrangement = where.reshape(result_shape).arrange()

    @functools.cached_property
    def entries(self) -> Entries:
        return self._unsorted.select(self.order)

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
