"""The order in which a pattern's values are stored, and the product kernels that rely on it.

A large matrix stores its well-filled diagonals as such, and its other entries in chunks of rows.
Each part has three kernels, for ``A @ x``, ``A.T @ y`` and the entries of ``outer(y, x)``. In all
of them ``x`` and ``y`` are vectors or have columns. The parts lie end to end in the leaf::

    a b . c            diagonals                  chunks of 1, then of 2, ...
    . d . .     ->     [a d 0 h] [b 0 g]          [c] [e f]
    e f . g             offset 0  offset 1
    . . . h            (each 0 is padding)

Invariant: the order is a function of the pattern alone, and is released. Checkpoints and exported
programs hold leaves in it, and ``tests/test_released.py`` pins it. Padding is never read.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .coordinates import Coords, Indices, Shape, index_dtype, ranges
from .device import add_at, as_index, constant, take, take_or

# The storage order is part of the contract of exported programs: a change to these figures must
# change LAYOUT_VERSION too.
LAYOUT_VERSION = 1
TUNED_FROM = 4096  # entries; for fewer, compiling the tuned kernels costs more than it saves
_CHUNK = 12  # XLA no longer fuses the gathers of a wider one
_MOST_DIAGONALS = 128
_LEAST_FILL = 0.4


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _column(vector: jax.Array, like: jax.Array) -> jax.Array:
    return vector[:, None] if like.ndim == 2 else vector


def _dot_rows(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(1) if a.ndim == 2 else a * b


def _zeros(length: int, like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, shape=(length, *like.shape[1:]))


def _window(x: jax.Array, start: int, length: int) -> jax.Array:
    """``x[start : start + length]``, with zeros outside ``x``."""
    before, after = max(-start, 0), max(start + length - len(x), 0)
    if before or after:
        x = jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))
    return x[start + before : start + before + length]


class Part(Protocol):
    shape: Shape
    size: int  # slots
    temporaries: int  # per column of x, in ``forward``
    gathers: bool  # whether ``backward`` transposes well by itself

    def forward(self, data: jax.Array, x: jax.Array) -> jax.Array: ...
    def backward(self, data: jax.Array, y: jax.Array) -> jax.Array: ...
    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array: ...


class RowMajor:
    """Entries as they come."""

    gathers = True

    def __init__(self, rows: Indices, columns: Indices, shape: Shape) -> None:
        self.rows, self.columns, self.shape = rows, columns, shape
        self.size = self.temporaries = len(rows)

    def forward(self, data: jax.Array, x: jax.Array) -> jax.Array:
        products = _column(data, x) * take(x, self.columns)
        return add_at(_zeros(self.shape[0], x), [self.rows], products, indices_are_sorted=True)

    def backward(self, data: jax.Array, y: jax.Array) -> jax.Array:
        return add_at(
            _zeros(self.shape[1], y), [self.columns], _column(data, y) * take(y, self.rows)
        )

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        return _dot_rows(take(y, self.rows), take(x, self.columns))


class Diagonals:
    """Diagonals end to end, each from its first entry to its last, so that nothing is gathered.

    Holes are padding. A bit per row and diagonal masks them, and the ends of the neighbours.
    """

    gathers = False
    temporaries = 0

    def __init__(self, offsets: Indices, which: Indices, rows: Indices, shape: Shape) -> None:
        self.shape, self.offsets = shape, offsets.tolist()
        present = numpy.zeros((len(offsets), shape[0]), bool)
        present[which, rows] = True
        self.bits = numpy.packbits(present, axis=0, bitorder="little")
        firsts = present.argmax(1)
        lengths = shape[0] - present[:, ::-1].argmax(1) - firsts
        origins = numpy.cumsum(lengths) - lengths - firsts  # the slot that row 0 would have
        self.firsts, self.lengths, self.origins = (
            firsts.tolist(),
            lengths.tolist(),
            origins.tolist(),
        )
        self.size = sum(self.lengths)

    def slots(self, which: Indices, rows: Indices) -> Indices:
        slots: Indices = numpy.array(self.origins)[which] + rows
        return slots

    def _column_bits(self) -> Indices:
        bits = numpy.zeros((len(self.bits), self.shape[1]), numpy.uint8)
        for d, (offset, first, length) in enumerate(
            zip(self.offsets, self.firsts, self.lengths, strict=True)
        ):
            by_row = self.bits[d // 8, first : first + length] & numpy.uint8(1 << d % 8)
            bits[d // 8, first + offset : first + offset + length] |= by_row
        return bits

    def _shifted_sum(
        self, data: jax.Array, x: jax.Array, bits: Indices, origins: list[int], shifts: list[int]
    ) -> jax.Array:
        length, masks = bits.shape[1], constant(bits)
        low = min(shifts)
        padded = lax.optimization_barrier(_window(x, low, max(shifts) - low + length))
        terms = []
        for d, (origin, shift) in enumerate(zip(origins, shifts, strict=True)):
            present = masks[d // 8] & numpy.uint8(1 << d % 8) != 0
            # Both factors are masked, so that neither an inf nor its derivative leaks.
            values = jnp.where(present, _window(data, origin, length), 0)
            shifted = jnp.where(_column(present, x), padded[shift - low : shift - low + length], 0)
            terms.append(_column(values, x) * shifted)
        return _total(terms)

    def forward(self, data: jax.Array, x: jax.Array) -> jax.Array:
        return self._shifted_sum(data, x, self.bits, self.origins, self.offsets)

    def backward(self, data: jax.Array, y: jax.Array) -> jax.Array:
        origins = list(map(operator.sub, self.origins, self.offsets))
        return self._shifted_sum(data, y, self._column_bits(), origins, [-k for k in self.offsets])

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        masks, pieces = constant(self.bits), []
        for d, (offset, first, length) in enumerate(
            zip(self.offsets, self.firsts, self.lengths, strict=True)
        ):
            present = _column(
                masks[d // 8, first : first + length] & numpy.uint8(1 << d % 8) != 0, x
            )
            factors = _window(y, first, length), _window(x, first + offset, length)
            pieces.append(_dot_rows(*(jnp.where(present, factor, 0) for factor in factors)))
        return jnp.concatenate(pieces)


class Chunks:
    """Rows cut into short chunks, which are grouped by length.

    Each group is then a few whole-array gathers that XLA fuses into one parallel loop, and a very
    long row is merely many chunks.
    """

    gathers = True

    def __init__(self, rows: Indices, columns: Indices, shape: Shape) -> None:
        self.shape, self.size = shape, len(rows)
        row_starts = numpy.flatnonzero(numpy.diff(rows, prepend=-1))
        row_lengths = numpy.diff(row_starts, append=len(rows))
        owners, ranks = ranges(numpy.zeros_like(row_starts), -(-row_lengths // _CHUNK))
        lengths = numpy.minimum(row_lengths[owners] - ranks * _CHUNK, _CHUNK).astype(numpy.uint8)
        order = numpy.argsort(lengths, kind="stable")
        starts = (row_starts[owners] + ranks * _CHUNK)[order]
        self.groups = [(w, n) for w, n in enumerate(numpy.bincount(lengths).tolist()) if n]
        self.rows = rows[starts]
        self.temporaries = 2 * len(starts)
        self.entry_of_slot = ranges(starts, lengths[order].astype(int))[1]
        self.columns = columns[self.entry_of_slot]

    def forward(self, data: jax.Array, x: jax.Array) -> jax.Array:
        columns, start, sums = as_index(self.columns, self.shape[1]), 0, []
        for width, count in self.groups:
            values, at = (
                a[start : start + width * count].reshape(count, width) for a in (data, columns)
            )
            sums.append(_total(_column(values[:, j], x) * take(x, at[:, j]) for j in range(width)))
            start += width * count
        # Without the barriers XLA pulls the gathers into the serial loop of the scatter.
        partial = lax.optimization_barrier(jnp.concatenate(lax.optimization_barrier(sums)))
        # One chunk of each row is gathered, in parallel. Only the others are scattered.
        chunk_of_row = numpy.full(self.shape[0], -1)
        chunk_of_row[self.rows] = numpy.arange(len(self.rows))
        others = numpy.flatnonzero(chunk_of_row[self.rows] != numpy.arange(len(self.rows)))
        return add_at(take_or(partial, chunk_of_row), [self.rows[others]], take(partial, others))

    def _spread(self, y: jax.Array) -> jax.Array:
        """The element of ``y`` in each slot's row."""
        by_group = lax.optimization_barrier(
            lax.split(take(y, self.rows), [n for _, n in self.groups])
        )
        return jnp.concatenate(
            [jnp.repeat(p, w, 0) for (w, _), p in zip(self.groups, by_group, strict=True)]
        )

    def backward(self, data: jax.Array, y: jax.Array) -> jax.Array:
        # A scatter is serial on the CPU, but XLA runs independent ones side by side.
        products, middle = _column(data, y) * self._spread(y), self.size // 2
        halves = zip(
            numpy.split(self.columns, [middle]),
            lax.split(products, [middle, self.size - middle]),
            strict=True,
        )
        return _total(
            lax.optimization_barrier([add_at(_zeros(self.shape[1], y), [c], p) for c, p in halves])
        )

    def outer(self, y: jax.Array, x: jax.Array) -> jax.Array:
        return _dot_rows(self._spread(y), take(x, self.columns))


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
        shifted = columns.astype(numpy.int64) - rows + shape[0]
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
            slots[on] = diagonals.slots(which[on], rows[on])
            self._add(diagonals)
        entries = numpy.arange(len(rows), dtype=slots.dtype)[rest]
        if 0 < len(entries) < TUNED_FROM:
            slots[entries] = self.size + numpy.arange(len(entries))
            self._add(RowMajor(rows[rest], columns[rest], shape))
        elif len(entries):
            chunks = Chunks(rows[rest], columns[rest], shape)
            slots[entries[chunks.entry_of_slot]] = self.size + numpy.arange(len(entries))
            del chunks.entry_of_slot
            self._add(chunks)
        self.slots = slots

    def _add(self, part: Part) -> None:
        self.parts.append(part)
        self.size += part.size
