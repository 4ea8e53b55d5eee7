"""Kernels in plain JAX for one matrix whose indices are traced.

A listing is its rows, its columns, and how many of those are used, as an array of length one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..coordinates import MOST, Shape
from . import sums

Listing = Sequence[Any]


def places(length: int) -> jax.Array:
    return lax.iota(jnp.int32, length)


def get(values: Any, at: Any) -> Any:
    """``values[at]``, and zero where that is out of range."""
    if not len(values):
        return jnp.zeros_like(values, shape=at.shape)
    return values.at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def add_at(target: Any, at: Any, values: Any) -> Any:
    """``target.at[at].add(values)``, without those out of range. For booleans, adding is "or"."""
    if not (target.size and values.size):
        return target
    update = target.at[at].max if target.dtype == bool else target.at[at].add
    return update(values, mode="drop", wrap_negative_indices=False)


def used_rows(listing: Listing, fill: int) -> Any:
    rows, _, count = listing
    return jnp.where(places(len(rows)) < count, rows, fill)


def order(listing: Listing, shape: Shape, capacity: int, is_ordered: bool = False) -> list[Any]:
    """The distinct positions in row-major order, as a listing, and each entry's slot in that."""
    (height, width), rows, columns = shape, used_rows(listing, -1), listing[1]
    is_entry = is_first = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    numbers = places(len(rows))
    if not is_ordered:
        keys = jnp.where(is_entry, rows, height), columns
        rows, columns, numbers = lax.sort((*keys, numbers), num_keys=2, is_stable=False)
        is_new = (rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))
        is_entry = rows < height
        is_first = is_entry & (is_new | (places(len(rows)) == 0))
    slots = jnp.where(is_entry, jnp.cumsum(is_first, dtype=jnp.int32) - 1, capacity)

    def placed(indices: Any, fill: int) -> Any:
        blank = jnp.full_like(indices, fill, shape=capacity)
        return blank.at[slots].set(indices, mode="drop") if capacity else blank

    targets = slots if is_ordered else add_at(jnp.zeros_like(slots), numbers, slots)
    count = is_first.sum(dtype=jnp.int32, keepdims=True)
    return [placed(rows, height), placed(columns, width), count, targets]


def row_ranges(listing: Listing, wanted: Any) -> tuple[Any, Any]:
    """Where the entries of some rows start in a sorted listing, and how many they are."""
    rows = used_rows(listing, MOST)
    starts, ends = (jnp.searchsorted(rows, wanted, side) for side in ("left", "right"))
    return starts.astype(jnp.int32), (ends - starts).astype(jnp.int32)


def owners(ends: Any, size: int) -> Any:
    """For each of ``size`` places, how many ranges have ended there or before."""
    steps = add_at(jnp.zeros_like(ends, shape=size), ends, jnp.ones_like(ends))
    return jnp.cumsum(steps, dtype=jnp.int32)


def ranges(
    starts: Any, lengths: Any, size: int, find_owners: Callable[[Any, int], Any] = owners
) -> tuple[Any, Any, Any]:
    """The first ``size`` items of many ranges, end to end.

    Returns each item's range, the items, and how many were taken from each range.
    """
    if not (size and len(lengths)):
        nothing = jnp.zeros_like(starts, shape=size)
        return nothing, nothing, jnp.zeros_like(lengths)
    # The running sum can wrap around only after it has passed the size.
    ends = jnp.minimum(jnp.cumsum(lengths.astype(jnp.uint32), dtype=jnp.uint32), size)
    ends = lax.cummax(ends.astype(jnp.int32))
    taken = ends - jnp.pad(ends[:-1], (1, 0))
    found = find_owners(ends, size)
    return found, get(starts - (ends - taken), found) + places(size), taken


def _over_products(a: Listing, b: Listing, capacity: int, step: Callable, carry: Any) -> Any:
    """Fold over the scalar products of ``A @ B``, whose number has no static bound, in rounds.

    ``step`` gets the carry, the entries of A and of B that meet, and a listing of where.
    """
    size = max(len(a[0]), len(b[0]), capacity)

    def advance(state: Any) -> Any:
        starts, lengths, carry = state
        left, right, taken = ranges(starts, lengths, size)
        where = get(a[0], left), get(b[1], right), taken.sum(dtype=jnp.int32, keepdims=True)
        return starts + taken, lengths - taken, step(carry, left, right, where)

    start = *row_ranges(b, used_rows((a[1], *a[1:]), -1)), carry
    return lax.while_loop(lambda state: jnp.any(state[1] > 0), advance, start)[2]


def _merged(first: Listing, second: Listing, shape: Shape) -> list[Any]:
    rows = jnp.concatenate([used_rows(first, -1), used_rows(second, -1)])
    both = rows, jnp.concatenate([first[1], second[1]]), len(rows)
    return order(both, shape, len(first[0]))


def product_pattern(a: Listing, b: Listing, shape: Shape, capacity: int) -> list[Any]:
    """If it does not fit, the count is too large, but need not be the whole."""

    def merge(found: Listing, _: Any, __: Any, where: Listing) -> list[Any]:
        rows, columns, count, _ = _merged(found, where, shape[::2])
        return [rows, columns, jnp.maximum(count, found[2])]

    empty = [jnp.zeros_like(a[0], shape=length) for length in (capacity, capacity, 1)]
    found: list[Any] = _over_products(a, b, capacity, merge, empty)
    return found


def pair(listings: Sequence[Listing], shape: Shape, output: int, first: Any, second: Any) -> Any:
    a, b, c = listings

    def add_up(first: Any, second: Any) -> Any:
        def add(total: Any, left: Any, right: Any, where: Listing) -> Any:
            at = [left, right, _merged(c, where, shape[::2])[3][len(c[0]) :]]
            target = used_rows((at.pop(output), *where[1:]), -1)
            return add_at(total, target, get(first, at[0]) * get(second, at[1]))

        zeros = jnp.zeros_like(first, shape=len(listings[output][0]))
        return _over_products(a, b, len(c[0]), add, zeros)

    terms = min(shape[(2, 0, 1)[output]], len(first), len(second))
    return sums.in_double(sums.can_drift(first.dtype, terms), add_up, first, second)
