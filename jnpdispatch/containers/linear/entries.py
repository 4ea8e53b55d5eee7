"""The algebra of matrices as lists of entries, with concrete places and values that JAX sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from numpy.typing import NDArray

Indices = NDArray[numpy.int64]


class Entries(NamedTuple):
    """Those at one place add up."""

    values: jax.Array
    rows: Indices
    columns: Indices

    @property
    def T(self) -> Entries:
        return Entries(self.values, self.columns, self.rows)

    def moved(self, down: int, right: int) -> Entries:
        return Entries(self.values, self.rows + down, self.columns + right)

    def merged(self) -> Entries:
        """With one entry at each place, in row-major order."""
        width = int(self.columns.max(initial=0)) + 1
        places, which = numpy.unique(self.rows * width + self.columns, return_inverse=True)
        return Entries(jax.ops.segment_sum(self.values, which, len(places)), *divmod(places, width))

    def diagonal(self, length: int) -> jax.Array:
        kept = numpy.flatnonzero(self.rows == self.columns)
        return jax.ops.segment_sum(self.values[kept], self.rows[kept], length)


def on_diagonal(values: jax.Array) -> Entries:
    places = numpy.arange(len(values), dtype="int64")
    return Entries(values, places, places)


def joined(lists: Sequence[Entries]) -> Entries:
    values, rows, columns = zip(*lists, strict=True)
    return Entries(jnp.concatenate(values), numpy.concatenate(rows), numpy.concatenate(columns))


def product(left: Entries, right: Entries) -> Entries:
    """Each entry on the left meets those in one row on the right."""
    right = right.merged()
    starts, stops = (right.rows.searchsorted(left.columns, side) for side in ("left", "right"))  # type: ignore[call-overload]
    counts = stops - starts
    first = numpy.arange(len(counts)).repeat(counts)
    second = numpy.arange(len(first)) + (stops - counts.cumsum()).repeat(counts)
    values = left.values[first] * right.values[second]
    return Entries(values, left.rows[first], right.columns[second]).merged()


def diagonal_of_product(left: Entries, right: Entries, length: int) -> jax.Array:
    """Without the product's other entries, which may be far more than those of its factors."""
    left, right = left.merged(), right.T.merged()
    width = int(max(left.columns.max(initial=0), right.columns.max(initial=0))) + 1
    places = (x.rows * width + x.columns for x in (left, right))
    _, first, second = numpy.intersect1d(*places, assume_unique=True, return_indices=True)  # type: ignore[call-overload]
    return jax.ops.segment_sum(left.values[first] * right.values[second], left.rows[first], length)


def kron(left: Entries, right: Entries, right_shape: tuple[int, int]) -> Entries:
    rows = left.rows[:, None] * right_shape[0] + right.rows
    columns = left.columns[:, None] * right_shape[1] + right.columns
    return Entries(jnp.outer(left.values, right.values).ravel(), rows.ravel(), columns.ravel())
