"""The product of two sparse matrices in plain JAX, in memory that follows operands and result."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from ..coordinates import Indices, linearize, locate, ranges
from ..pattern import Pattern
from ..plan.products import scalar_products
from . import forms, sums
from .moves import add_at, as_index, take

_LISTED_PER_ENTRY = 2  # scalar products, up to which their three slots are simply listed
_BLOCK = 2**16  # scalar products


def pair(patterns: Sequence[Pattern], output: int, first: jax.Array, second: jax.Array) -> Any:
    a, b, _ = patterns
    is_long = (b.has_long_rows, a.has_long_columns, a.has_long_rows)[output]
    return sums.in_double(is_long, functools.partial(_pair, patterns, output), first, second)


def _pair(patterns: Sequence[Pattern], output: int, first: jax.Array, second: jax.Array) -> Any:
    a, b, c = patterns
    starts, counts = scalar_products(a, b)
    result = jnp.zeros_like(first, shape=(patterns[output].layout.size,))

    def add(result: jax.Array, slots: Sequence[Any], is_real: Any = True) -> Any:
        left, right = (slots[role] for role in forms.inputs(output))
        terms = jnp.where(is_real, take(first, left) * take(second, right), 0)
        return add_at(result, [slots[output]], terms)

    if counts.sum() <= _LISTED_PER_ENTRY * (a.nnz + b.nnz + c.nnz):
        i, j = ranges(starts, counts)
        k = locate(linearize([a.coords[0][i], b.trailing[0][j]], c.shape, len(i)), c.keys)
        return add(result, [a.slots[i], b.slots[j], c.slots[k]])

    # Blocks of A's entries. Each scalar product of a block searches for its three entries.
    before, limit = numpy.cumsum(counts) - counts, max(3 * p.nnz for p in patterns)
    block_of = before // _BLOCK
    bounds = numpy.append(numpy.flatnonzero(numpy.diff(block_of, prepend=-1)), a.nnz)
    before -= before[bounds[:-1]].repeat(numpy.diff(bounds))  # now counted within the block
    totals = (before + counts)[bounds[1:] - 1]

    def table(values: Indices) -> Any:
        return jnp.asarray(as_index(values, max(limit, *c.shape, int(totals.max()))))

    ends, shifts, rows = table(before + counts), table(starts - before), table(a.coords[0])
    b_columns, c_columns, c_pointers = map(table, (b.trailing[0], c.trailing[0], c.pointers))
    slots = [table(pattern.slots) for pattern in patterns]

    def step(result: jax.Array, block: Any) -> tuple[jax.Array, None]:
        low, high, total = block
        number = jnp.arange(totals.max(), dtype=ends.dtype)
        is_real, number = number < total, jnp.minimum(number, total - 1)
        i = _first_at_least(ends, number + 1, low, high - 1, numpy.diff(bounds).max())
        j, row = take(shifts, i) + number, take(rows, i)
        within = take(c_pointers, row), take(c_pointers, row + 1) - 1
        k = _first_at_least(c_columns, take(b_columns, j), *within, numpy.diff(c.pointers).max())
        return add(result, list(map(take, slots, (i, j, k))), is_real), None

    blocks = [table(x[totals > 0]) for x in (bounds[:-1], bounds[1:], totals)]
    return lax.scan(step, result, blocks)[0]


def _first_at_least(
    ordered: jax.Array, wanted: jax.Array, low: Any, high: Any, longest: int
) -> Any:
    """Bisect between two places, of which ``high`` is known to have a large enough element."""

    def halve(_: object, bounds: Any) -> Any:
        low, high = bounds
        middle = low + (high - low) // 2
        is_below = take(ordered, middle) < wanted
        return jnp.where(is_below, middle + 1, low), jnp.where(is_below, high, middle)

    start = tuple(jnp.broadcast_to(x, wanted.shape) for x in (low, high))
    return lax.fori_loop(0, int(longest).bit_length(), halve, start)[0]
