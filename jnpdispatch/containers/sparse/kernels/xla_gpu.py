"""A matrix's products in plain JAX, spelt for a GPU.

XLA fuses a gather with the sum that follows it there, so whole groups of chunks go at once, and no
columns are tiled. Diagonals and the transposed product with a vector keep the spellings of
``xla.py``.
"""

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from ..coordinates import Indices
from ..layout import Chunks, Diagonals, Part, RowMajor
from . import xla
from .forms import X, Y
from .moves import as_index, take, take_or

_MOST_SCATTERED = 2  # terms for a row, since their sum is the same in either order


def _crowded_totals(sums: jax.Array, rows: Indices, terms: Indices) -> tuple[Indices, jax.Array]:
    """The rows of these terms, and their totals. Rows of about one length share a table."""
    terms = terms[numpy.argsort(rows[terms], kind="stable")]
    crowded, starts, lengths = numpy.unique(rows[terms], return_index=True, return_counts=True)
    levels = numpy.searchsorted(4 ** numpy.arange(31), lengths)
    totals = []
    for level in numpy.unique(levels):
        firsts, own = starts[levels == level, None], lengths[levels == level, None]
        steps = numpy.arange(own.max())
        table = numpy.where(steps < own, terms.take(firsts + steps, mode="clip"), -1)
        totals.append(take_or(sums, table).sum(1, dtype=sums.dtype))
    return crowded[numpy.argsort(levels, kind="stable")], jnp.concatenate(totals)


def _by_row(sums: jax.Array, rows: Indices, height: int) -> jax.Array:
    """The total of each row's terms, which is the same in every run.

    A GPU's scatter adds in any order, and queues at a long row. So such rows are gathered first.
    """
    _, own, counts = numpy.unique(rows, return_inverse=True, return_counts=True)
    is_crowded = counts[own] > _MOST_SCATTERED
    total = jnp.zeros_like(sums, shape=(height, *sums.shape[1:]))
    if not is_crowded.all():
        at = as_index(numpy.where(is_crowded, height, rows), height + 1)
        total = total.at[at].add(sums, mode="drop", wrap_negative_indices=False)
    if is_crowded.any():
        crowded, totals = _crowded_totals(sums, rows, numpy.flatnonzero(is_crowded))
        total = total.at[as_index(crowded, height)].set(
            totals, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
        )
    return total


def _forward(part: Chunks | RowMajor, data: jax.Array, x: jax.Array) -> jax.Array:
    sizes = [width * count for width, count in part.groups]
    columns = lax.split(jnp.asarray(as_index(part.columns, part.shape[1])), sizes)
    sums = []
    for (width, count), values, at in zip(
        part.groups, lax.split(data, sizes), columns, strict=True
    ):
        factors = values.reshape(count, width, *[1] * (x.ndim - 1))
        sums.append((factors * take(x, at.reshape(count, width))).sum(1, dtype=x.dtype))
    return _by_row(jnp.concatenate(sums), part.rows, part.shape[0])


def _sampled(part: Chunks | RowMajor, x: jax.Array, y: jax.Array) -> jax.Array:
    widths, counts = numpy.array(part.groups).T
    terms: jax.Array = take(y, part.rows.repeat(widths.repeat(counts))) * take(x, part.columns)
    return terms.sum(1, dtype=terms.dtype) if terms.ndim == 2 else terms


def of_part(part: Part, output: int, first: jax.Array, second: jax.Array) -> jax.Array:
    if isinstance(part, Diagonals) or output == X:
        return xla.of_part(part, output, first, second)
    return (_forward if output == Y else _sampled)(part, first, second)
