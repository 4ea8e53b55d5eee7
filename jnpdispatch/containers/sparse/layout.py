"""The order in which a pattern's values are stored.

A large matrix stores its well-filled diagonals as such, and its other entries in chunks of rows.
The parts lie end to end in the leaf::

    a b . c            diagonals                  chunks of 1, then of 2, ...
    . d . .     ->     [a d 0 h] [b 0 g]          [c] [e f]
    e f . g             offset 0  offset 1
    . . . h            (each 0 is padding)

Invariant: the order is a function of the pattern alone, and is released. Checkpoints and exported
programs hold leaves in it, and ``tests/test_released.py`` pins it. Padding is never read.
"""

from typing import Any

import numpy

from .coordinates import Coords, Indices, Shape, index_dtype, ranges

# The storage order is part of the contract of exported programs: a change to these figures must
# change LAYOUT_VERSION too.
LAYOUT_VERSION = 1
TUNED_FROM = 4096  # entries; for fewer, compiling the tuned kernels costs more than it saves
_CHUNK = 12  # XLA no longer fuses the gathers of a wider one
_MOST_DIAGONALS = 128
_LEAST_FILL = 0.4


class RowMajor:
    """Entries as they come."""

    def __init__(self, rows: Indices, columns: Indices, shape: Shape) -> None:
        self.rows, self.columns, self.shape = rows, columns, shape
        self.size = len(rows)
        self.groups = [(1, self.size)]  # seen as chunks


class Diagonals:
    """Diagonals end to end, each from its first entry to its last, so that nothing is gathered.

    Holes are padding. A bit per row and diagonal masks them, and the ends of the neighbours.
    """

    def __init__(self, offsets: Indices, which: Indices, rows: Indices, shape: Shape) -> None:
        self.shape, self.offsets = shape, offsets
        present = numpy.zeros((len(offsets), shape[0]), bool)
        present[which, rows] = True
        self.bits = numpy.zeros((-(-len(offsets) // 8), shape[0]), numpy.uint8)
        for d, mask in enumerate(present.view(numpy.uint8)):
            self.bits[d // 8] |= mask << d % 8
        self.firsts = present.argmax(1)
        self.lengths = shape[0] - present[:, ::-1].argmax(1) - self.firsts
        self.origins = numpy.cumsum(self.lengths) - self.lengths - self.firsts  # row 0's slot
        self.size = int(self.lengths.sum())

    def bits_by_column(self) -> Indices:
        bits = numpy.zeros((len(self.bits), self.shape[1]), numpy.uint8)
        for d, (offset, first, length) in enumerate(
            zip(self.offsets, self.firsts, self.lengths, strict=True)
        ):
            by_row = self.bits[d // 8, first : first + length] & numpy.uint8(1 << d % 8)
            bits[d // 8, first + offset : first + offset + length] |= by_row
        return bits


class Chunks:
    """Rows cut into short chunks, which are grouped by length.

    A kernel's loop over a chunk then has a fixed length, and a very long row is merely many chunks.
    """

    def __init__(self, rows: Indices, columns: Indices, shape: Shape) -> None:
        self.shape, self.size = shape, len(rows)
        row_starts = numpy.flatnonzero(numpy.append(True, rows[1:] != rows[:-1]))
        row_lengths = numpy.diff(row_starts, append=len(rows))
        owners, ranks = ranges(numpy.zeros_like(row_starts), -(-row_lengths // _CHUNK))
        lengths = numpy.minimum(row_lengths[owners] - ranks * _CHUNK, _CHUNK).astype(numpy.uint8)
        order = numpy.argsort(lengths, kind="stable")
        starts = (row_starts[owners] + ranks * _CHUNK)[order]
        self.groups = [(w, n) for w, n in enumerate(numpy.bincount(lengths).tolist()) if n]
        self.rows = rows[starts]
        by_group = numpy.split(starts, numpy.cumsum([n for _, n in self.groups[:-1]], dtype=int))
        self.entry_of_slot = numpy.concatenate(
            [
                (s[:, None] + numpy.arange(w)).ravel()
                for (w, _), s in zip(self.groups, by_group, strict=True)
            ]
        )
        self.columns = columns[self.entry_of_slot]


Part = RowMajor | Diagonals | Chunks


class Layout:
    """Where each entry of a pattern is stored. It depends on the pattern alone."""

    def __init__(self, coords: Coords, shape: Shape, nnz: int) -> None:
        self.size = nnz
        self.parts: list[Part] = []
        self.slots: Indices | None = None  # by entry; None for row-major order
        if len(shape) == 2 and nnz >= TUNED_FROM and max(shape) <= 64 * nnz:
            self._tune(coords[0], coords[1], shape)
        elif len(shape) == 2:
            self.parts = [RowMajor(coords[0], coords[1], shape)]

    def _tune(self, rows: Indices, columns: Indices, shape: Shape) -> None:
        shifted = numpy.subtract(columns, rows, dtype=numpy.int64)
        shifted += shape[0]
        counts = numpy.bincount(shifted)
        chosen = numpy.flatnonzero(counts >= _LEAST_FILL * max(shape))
        slots = numpy.empty(len(rows), index_dtype(3 * len(rows)))
        rest: Any = slice(None)
        self.size = 0
        if len(chosen) <= _MOST_DIAGONALS and 2 * counts[chosen].sum() >= len(rows):
            number = numpy.full(len(counts), -1, numpy.int16)
            number[chosen] = numpy.arange(len(chosen))
            which = number[shifted]
            rest = numpy.flatnonzero(which < 0)
            on: Any = which >= 0 if len(rest) else slice(None)
            diagonals = Diagonals(chosen - shape[0], which[on], rows[on], shape)
            slots[on] = diagonals.origins[which[on]] + rows[on]
            self._add(diagonals)
        entries = numpy.arange(len(rows), dtype=slots.dtype)[rest]
        if 0 < len(entries) < TUNED_FROM:
            slots[entries] = self.size + numpy.arange(len(entries))
            self._add(RowMajor(rows[rest], columns[rest], shape))
        elif len(entries):
            chunks = Chunks(rows[rest], columns[rest], shape)
            moved = entries[chunks.entry_of_slot] if self.parts else chunks.entry_of_slot
            slots[moved] = numpy.arange(self.size, self.size + len(entries), dtype=slots.dtype)
            del chunks.entry_of_slot
            self._add(chunks)
        self.slots = slots

    def _add(self, part: Part) -> None:
        self.parts.append(part)
        self.size += part.size
