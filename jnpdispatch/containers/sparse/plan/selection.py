"""Indexing: which entries an index reaches, and where in the result they go."""

import math
from typing import Any

import numpy

from ..coordinates import Coords, Indices, Shape, every_position, join, linearize
from ..pattern import Pattern
from .entries import Arrangement, Entries
from .matrices import submatrix, suits_scipy

_MOST_SKIPPED = 64  # rows for each that is chosen, beyond which a pass over all entries costs more


class Selection:
    """A concrete index, as a relation between positions in an array and in the indexed result.

    As in JAX, an index out of range is clamped when reading, and reaches nothing when writing.
    """

    def __init__(self, items: list[Any], shape: Shape, clamp: bool) -> None:
        self.source_shape = shape
        is_advanced = [isinstance(item, int | numpy.ndarray) for item in items]
        try:
            block = numpy.broadcast_shapes(
                *(numpy.shape(i) for i, a in zip(items, is_advanced, strict=True) if a)
            )
        except ValueError as error:
            raise IndexError(f"The index arrays cannot be broadcast together: {error}") from None
        places = numpy.flatnonzero(is_advanced)
        together = len(places) and places[-1] - places[0] + 1 == len(places)
        before = sum(item is not ... for item in items[: places[0]]) if together else 0
        self.block_axes = range(before, before + len(block))
        self.arrays: dict[int, Indices] = {}  # by the array's axis; each has the block's rank
        self.slices: dict[
            int, tuple[int, range]
        ] = {}  # by the array's axis: the result's, and steps
        lengths, axis = [], 0
        for item, advanced in zip(items, is_advanced, strict=True):
            if item is None:
                lengths.append(1)
            elif advanced:
                self.arrays[axis] = self._normalized(item, shape[axis], len(block), clamp)
            elif item is not ...:
                steps = range(shape[axis])[item]
                self.slices[axis] = len(lengths) + len(block) * (len(lengths) >= before), steps
                lengths.append(len(steps))
            axis += item is not None and item is not ...
        self.shape = (*lengths[:before], *block, *lengths[before:])

    @staticmethod
    def _normalized(item: Any, length: int, ndim: int, clamp: bool) -> Indices:
        array = numpy.array(item, numpy.int64, ndmin=ndim)
        if clamp and array.size and not length:
            raise IndexError("Cannot index into an axis of length zero.")
        array = numpy.where(array < 0, array + length, array)
        return array.clip(0, length - 1) if clamp else array

    def as_submatrix(self, pattern: Pattern) -> Arrangement | None:
        """The result, if it is rows and columns of a matrix, and so many that SciPy is quicker."""
        if not (suits_scipy(pattern) and len(self.source_shape) == len(self.shape) == 2):
            return None
        chosen: list[Indices | range] = []
        for axis, length in enumerate(self.shape):
            if axis in self.slices:
                to, steps = self.slices[axis]
                is_own_axis = to == axis
            else:
                array = self.arrays[axis]
                is_along = array.ndim and array.size == length and axis in self.block_axes
                is_own_axis = bool(is_along) and array.shape[axis - self.block_axes.start] == length
            if not (is_own_axis and length):
                return None
            chosen.append(steps if axis in self.slices else array.ravel())
        is_few = self.shape[0] * _MOST_SKIPPED < pattern.shape[0]
        return None if is_few else submatrix(pattern, *chosen)

    def candidates(self, pattern: Pattern, batch: Shape) -> Entries:
        """Entries among which are all that the index reaches."""
        if batch or not pattern.has_pointers:
            return Entries.of_pattern(pattern, batch)
        if 0 in self.arrays:
            rows = numpy.unique(self.arrays[0])
            return Entries.of_rows(pattern, rows[(rows >= 0) & (rows < pattern.shape[0])])
        steps = self.slices[0][1]
        if len(steps) < pattern.shape[0]:
            return Entries.of_rows(pattern, numpy.arange(steps.start, steps.stop, steps.step))
        chosen = numpy.ones(pattern.nnz, bool)
        for axis, c in enumerate(pattern.trailing, 1):
            if axis in self.slices:
                steps = self.slices[axis][1]
                chosen &= (c >= min(steps.start, steps.stop)) & (c <= max(steps.start, steps.stop))
            elif pattern.shape[axis] <= pattern.nnz:
                is_wanted = numpy.zeros(pattern.shape[axis], bool)
                is_wanted.put(self.arrays[axis], True, mode="clip")
                chosen &= is_wanted[c]
        return Entries.of_chosen(pattern, chosen)

    def read(self, x: Entries) -> Entries:
        """The entries that the index reaches, at their places in the result."""
        for axis, (_, steps) in self.slices.items():
            if steps == range(x.shape[axis]):
                continue
            distance = x.coords[axis] - steps.start
            place = distance // steps.step
            x = x.moved(axis, place, len(steps)).select(
                (place * steps.step == distance) & (place >= 0) & (place < len(steps))
            )
        known: dict[int, Indices] = {}
        # Arrays of one shape are matched together, so an outer index is never spelt out in full.
        for shape in sorted({array.shape for array in self.arrays.values()}, key=math.prod):
            axes = [axis for axis, array in self.arrays.items() if array.shape == shape]
            wanted = [self.arrays[axis].ravel() for axis in axes]
            lengths = [self.source_shape[axis] for axis in axes]
            valid = numpy.logical_and.reduce(
                [(w >= 0) & (w < n) for w, n in zip(wanted, lengths, strict=True)]
            )
            varying = {
                to: c
                for to, c, n in zip(self.block_axes, every_position(shape), shape, strict=True)
                if n != 1
            }
            common = [to for to in varying if to in known]
            lengths += [self.shape[to] for to in common]
            mine = linearize(
                [*(x.coords[a] for a in axes), *(known[to] for to in common)], lengths, x.nnz
            )
            theirs = linearize([*wanted, *(varying[to] for to in common)], lengths, len(valid))
            chosen, matches = join(mine, numpy.where(valid, theirs, -1))
            x = x.select(chosen)
            known = {to: c[chosen] for to, c in known.items()} | {
                to: c[matches] for to, c in varying.items()
            }
        known |= {to: x.coords[axis] for axis, (to, _) in self.slices.items()}
        zeros = numpy.zeros(x.nnz, numpy.int64)
        return x._replace(
            shape=self.shape, coords=[known.get(to, zeros) for to in range(len(self.shape))]
        )

    def write(self, x: Entries) -> Entries:
        """Entries of the result's shape, at the places in the array that they stand for."""
        coords: dict[int, Indices] = {
            axis: steps.start + steps.step * x.coords[to]
            for axis, (to, steps) in self.slices.items()
        }
        block = tuple(self.shape[to] for to in self.block_axes)
        for axis, array in self.arrays.items():
            at = numpy.broadcast_to(array, block)[tuple(x.coords[to] for to in self.block_axes)]
            coords[axis] = numpy.broadcast_to(at, (x.nnz,))
        valid = numpy.ones(x.nnz, bool)
        for axis, length in enumerate(self.source_shape):
            valid &= (coords[axis] >= 0) & (coords[axis] < length)
        moved: Coords = [coords[axis] for axis in sorted(coords)]
        return x._replace(shape=self.source_shape, coords=moved).select(valid)
