"""Entries in any order: the form in which nearly every plan is written.

Moving coordinates changes only ``coords`` and ``source``. A kernel gathers the values once, after.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ..coordinates import (
    Coords,
    Indices,
    Shape,
    delinearize,
    every_position,
    group,
    linearize,
    locate,
    ranges,
)
from ..pattern import Pattern


class Arrangement(NamedTuple):
    """The values are an operand's at ``source``, added up in runs that start at ``firsts``."""

    pattern: Pattern
    source: Indices
    firsts: Indices | None = None  # if each run has one value


class Entries(NamedTuple):
    """Entry ``k`` is at ``coords[:][k]``, and has value number ``source[k]`` of an operand."""

    shape: Shape
    coords: Coords
    source: Indices

    @classmethod
    def of(cls, coords: Coords, shape: Shape, nnz: int) -> Entries:
        return cls(shape, coords, numpy.arange(nnz))

    @classmethod
    def of_dense(cls, shape: Shape) -> Entries:
        """Every element: a pattern never depends on values that may be traced."""
        return cls.of(every_position(shape), shape, math.prod(shape))

    @classmethod
    def of_pattern(cls, pattern: Pattern, batch: Shape = ()) -> Entries:
        """In row-major order, with any batch axes folded in."""
        coords = [c.astype(numpy.int64) for c in folded_coords(pattern, batch)]
        return cls.of(coords, batch + pattern.shape, math.prod(batch) * pattern.nnz)

    @classmethod
    def of_chosen(cls, pattern: Pattern, chosen: Indices) -> Entries:
        source = numpy.flatnonzero(chosen)
        return cls(pattern.shape, [c[source].astype(numpy.int64) for c in pattern.coords], source)

    @classmethod
    def of_rows(cls, pattern: Pattern, rows: Indices) -> Entries:
        """Those at some indices of the first axis, without a look at the others."""
        starts = pattern.pointers[rows].astype(numpy.int64)
        owners, source = ranges(starts, pattern.pointers[rows + 1] - starts)
        trailing = [c[source].astype(numpy.int64) for c in pattern.trailing]
        return cls(pattern.shape, [rows[owners], *trailing], source)

    @classmethod
    def concatenate(cls, parts: Sequence[Entries], shape: Shape) -> Entries:
        """The entries of all the parts, for their values end to end."""
        axes = zip(*(part.coords for part in parts), strict=True)
        return cls.of([numpy.concatenate(axis) for axis in axes], shape, sum(p.nnz for p in parts))

    @property
    def nnz(self) -> int:
        return len(self.source)

    def keys(self, axes: Sequence[int] | None = None) -> Indices:
        axes = range(len(self.shape)) if axes is None else axes
        return linearize([self.coords[a] for a in axes], [self.shape[a] for a in axes], self.nnz)

    def select(self, chosen: Indices) -> Entries:
        chosen = numpy.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return self._replace(coords=[c[chosen] for c in self.coords], source=self.source[chosen])

    def moved(self, axis: int, coordinate: Indices, length: int) -> Entries:
        coords, shape = list(self.coords), list(self.shape)
        coords[axis], shape[axis] = coordinate, length
        return self._replace(coords=coords, shape=tuple(shape))

    def transpose(self, axes: Sequence[int]) -> Entries:
        """Keep these axes, in this order. Entries that then coincide add up when stored."""
        return self._replace(
            shape=tuple(self.shape[a] for a in axes), coords=[self.coords[a] for a in axes]
        )

    def reshape(self, shape: Shape) -> Entries:
        return self._replace(shape=shape, coords=delinearize(self.keys(), shape))

    def with_rank(self, ndim: int) -> Entries:
        missing = ndim - len(self.shape)
        zeros = [numpy.zeros(self.nnz, numpy.int64)] * missing
        return self._replace(shape=(1,) * missing + self.shape, coords=[*zeros, *self.coords])

    def broadcast_to(self, shape: Shape) -> Entries:
        entries = self.with_rank(len(shape))
        for axis, length in enumerate(shape):
            if entries.shape[axis] != length:
                copies = numpy.tile(numpy.arange(length if entries.nnz else 0), entries.nnz)
                entries = entries.select(numpy.arange(entries.nnz).repeat(length))
                entries = entries.moved(axis, copies, length)
        return entries

    def find(self, coords: Coords, count: int) -> Indices:
        """The sources, or -1, at positions of a shape that these sorted entries broadcast to."""
        mine = coords[len(coords) - len(self.shape) :]
        mine = [c if n != 1 else numpy.zeros_like(c) for c, n in zip(mine, self.shape, strict=True)]
        found = locate(linearize(mine, self.shape, count), self.keys())
        return numpy.append(self.source, -1)[found]

    def arrange(self) -> Arrangement:
        """Put the entries in row-major order, and merge those that coincide."""
        pattern, order, firsts = arrange(self.coords, self.shape, self.nnz)
        return Arrangement(pattern, self.source[order], firsts)


def arrange(coords: Coords, shape: Shape, count: int) -> Arrangement:
    keys = linearize(coords, shape, count)
    if (keys[1:] > keys[:-1]).all():
        return Arrangement(Pattern.of(coords, shape, count), numpy.arange(count))
    order, firsts, distinct = group(keys)
    return Arrangement(
        Pattern.of_keys(distinct, shape), order, firsts if len(firsts) < count else None
    )


def folded_coords(pattern: Pattern, batch: Shape) -> list[Indices]:
    """The coordinates of every entry, along the batch axes too."""
    if not batch:
        return list(pattern.coords)
    leading = [c.repeat(pattern.nnz) for c in every_position(batch)]
    return leading + [numpy.tile(c, math.prod(batch)) for c in pattern.coords]
