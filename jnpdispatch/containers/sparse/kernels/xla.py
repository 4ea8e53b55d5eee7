"""A matrix times dense operands in plain JAX, for any dtype and for export. It is tuned for a CPU.

A kernel takes one item of a batch. Its ``x`` and ``y`` are vectors, or have columns.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from ..coordinates import Indices, Shape
from ..layout import Chunks, Diagonals, Part, RowMajor
from ..pattern import Pattern
from ..plan.matrices import transposition
from . import binding, leaves, sums
from .forms import VALUES, X, Y
from .moves import add_at, as_index, constant, take, take_or

Kernel = Callable[[Part, int, jax.Array, jax.Array], jax.Array]  # takes the role of its result

_FEWEST_COLUMNS = 4
_UNROLLED_BYTES = 2  # of the mask, each for eight diagonals


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _column(vector: Any, like: jax.Array) -> Any:
    return vector[:, None] if like.ndim == 2 else vector


def _dot_rows(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(1, dtype=a.dtype) if a.ndim == 2 else a * b


def _zeros(length: int, like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, shape=(length, *like.shape[1:]))


def _rows_forward(part: RowMajor, data: jax.Array, x: jax.Array) -> Any:
    products = _column(data, x) * take(x, part.columns)
    return add_at(_zeros(part.shape[0], x), [part.rows], products, indices_are_sorted=True)


def _rows_backward(part: RowMajor, data: jax.Array, y: jax.Array) -> Any:
    return add_at(_zeros(part.shape[1], y), [part.columns], _column(data, y) * take(y, part.rows))


def _rows_outer(part: RowMajor, x: jax.Array, y: jax.Array) -> jax.Array:
    return _dot_rows(take(y, part.rows), take(x, part.columns))


def _windows(x: jax.Array, starts: Indices, length: int) -> tuple[jax.Array, Indices]:
    """``x`` with zeros around it, so that windows from these starts fit, and the starts in that."""
    before, after = max(-starts.min(), 0), max(starts.max() + length - len(x), 0)
    return jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1)), starts + before


def _window(x: jax.Array, start: Any, length: int) -> jax.Array:
    if isinstance(start, numpy.integer):
        return x[start : start + length]
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)


def _shifted_sum(
    data: jax.Array, x: jax.Array, bits: Indices, origins: Indices, shifts: Indices
) -> Any:
    length = bits.shape[1]
    (data, origins), (padded, shifts) = _windows(data, origins, length), _windows(x, shifts, length)
    padded = lax.optimization_barrier(padded)

    def eight(mask: Any, origins: Any, shifts: Any) -> jax.Array:
        terms = []
        for bit in range(len(origins)):
            present = mask & numpy.uint8(1 << bit) != 0
            # Both factors are masked, so that neither an inf nor its derivative leaks.
            values = jnp.where(present, _window(data, origins[bit], length), 0)
            shifted = jnp.where(_column(present, x), _window(padded, shifts[bit], length), 0)
            terms.append(_column(values, x) * shifted)
        return _total(terms)

    masks = constant(bits)
    if len(bits) <= _UNROLLED_BYTES:
        return _total(
            eight(masks[i], origins[8 * i :][:8], shifts[8 * i :][:8]) for i in range(len(bits))
        )
    starts = [
        as_index(numpy.resize(s, (len(bits), 8)), max(len(data), len(padded)))
        for s in (origins, shifts)
    ]
    return lax.scan(lambda y, step: (y + eight(*step), None), _zeros(length, x), (masks, *starts))[
        0
    ]


def _diagonals_forward(part: Diagonals, data: jax.Array, x: jax.Array) -> Any:
    return _shifted_sum(data, x, part.bits, part.origins, part.offsets)


def _diagonals_backward(part: Diagonals, data: jax.Array, y: jax.Array) -> Any:
    return _shifted_sum(data, y, part.bits_by_column(), part.origins - part.offsets, -part.offsets)


def _diagonals_outer(part: Diagonals, x: jax.Array, y: jax.Array) -> jax.Array:
    """Each step writes a window from a diagonal's first slot, and the next overwrites its end."""
    length, masks = int(part.lengths.max()), jnp.asarray(constant(part.bits))
    (x, x_starts), (y, _) = (
        _windows(x, part.firsts + part.offsets, length),
        _windows(y, part.firsts, length),
    )
    masks = jnp.pad(masks, [(0, 0), (0, len(y) - masks.shape[1])])

    def write(data: jax.Array, step: Any) -> tuple[jax.Array, None]:
        number, slot, row, column = step
        mask = lax.dynamic_slice(masks, (number // 8, row), (1, length))[0]
        present = _column(mask >> (number % 8).astype(mask.dtype) & 1 != 0, x)
        factors = (
            jnp.where(present, _window(v, at, length), 0) for v, at in ((y, row), (x, column))
        )
        return lax.dynamic_update_slice(data, _dot_rows(*factors), (slot,)), None

    steps = numpy.arange(len(part.firsts)), part.origins + part.firsts, part.firsts, x_starts
    limit = max(part.size + length, len(x), len(y))
    data = jnp.zeros_like(x, shape=(part.size + length,))
    return lax.scan(write, data, [as_index(step, limit) for step in steps])[0][: part.size]


def _chunks_forward(part: Chunks, data: jax.Array, x: jax.Array) -> Any:
    """Each group is a few whole-array gathers, which XLA fuses into one parallel loop."""
    columns, start, totals = as_index(part.columns, part.shape[1]), 0, []
    for width, count in part.groups:
        values, at = (
            a[start : start + width * count].reshape(count, width) for a in (data, columns)
        )
        totals.append(_total(_column(values[:, j], x) * take(x, at[:, j]) for j in range(width)))
        start += width * count
    # Without the barriers XLA pulls the gathers into the serial loop of the scatter.
    partial = lax.optimization_barrier(jnp.concatenate(lax.optimization_barrier(totals)))
    # One chunk of each row is gathered, in parallel. Only the others are scattered.
    chunk_of_row = numpy.full(part.shape[0], -1)
    chunk_of_row[part.rows] = numpy.arange(len(part.rows))
    others = numpy.flatnonzero(chunk_of_row[part.rows] != numpy.arange(len(part.rows)))
    return add_at(take_or(partial, chunk_of_row), [part.rows[others]], take(partial, others))


def _spread(part: Chunks, y: jax.Array) -> jax.Array:
    """The element of ``y`` in each slot's row."""
    by_group = lax.optimization_barrier(lax.split(take(y, part.rows), [n for _, n in part.groups]))
    return jnp.concatenate(
        [jnp.repeat(p, w, 0) for (w, _), p in zip(part.groups, by_group, strict=True)]
    )


def _chunks_backward(part: Chunks, data: jax.Array, y: jax.Array) -> jax.Array:
    # A scatter is serial on the CPU, but XLA runs independent ones side by side.
    products, middle = _column(data, y) * _spread(part, y), part.size // 2
    halves = zip(
        numpy.split(part.columns, [middle]),
        lax.split(products, [middle, part.size - middle]),
        strict=True,
    )
    return _total(
        lax.optimization_barrier([add_at(_zeros(part.shape[1], y), [c], p) for c, p in halves])
    )


def _chunks_outer(part: Chunks, x: jax.Array, y: jax.Array) -> jax.Array:
    return _dot_rows(_spread(part, y), take(x, part.columns))


_KERNELS: dict[type, tuple[Callable[..., Any], ...]] = {  # by the role of the result
    RowMajor: (_rows_outer, _rows_backward, _rows_forward),
    Diagonals: (_diagonals_outer, _diagonals_backward, _diagonals_forward),
    Chunks: (_chunks_outer, _chunks_backward, _chunks_forward),
}


def _has_many_columns(x: jax.Array) -> bool:
    return (
        x.ndim == 2 and not jax.export.is_symbolic_dim(x.shape[1]) and x.shape[1] >= _FEWEST_COLUMNS
    )


def of_part(part: Part, output: int, first: jax.Array, second: jax.Array) -> jax.Array:
    """Run a kernel on a few columns at a time, so that temporaries stay near the operands' size."""
    kernel: Callable[..., jax.Array] = functools.partial(_KERNELS[type(part)][output], part)
    if isinstance(part, Diagonals) or not _has_many_columns(second):
        return kernel(first, second)
    per_column = 2 * len(part.rows) if isinstance(part, Chunks) and output == Y else part.size
    columns = second.shape[1]
    tile = max(2 * (part.size + sum(part.shape) * columns) // max(per_column, 1), _FEWEST_COLUMNS)
    if columns <= tile:
        return kernel(first, second)
    count = -(-columns // tile)
    tile = -(-columns // count)

    def cut(x: jax.Array) -> Any:
        padded = jnp.pad(x, [(0, 0), (0, count * tile - columns)])
        return padded.reshape(len(x), count, tile).swapaxes(0, 1)

    if output == VALUES:
        start = jnp.zeros_like(second, shape=(part.size,))
        return lax.scan(lambda a, xy: (a + kernel(*xy), None), start, (cut(first), cut(second)))[0]
    tiles: jax.Array = lax.map(functools.partial(kernel, first), cut(second))
    return tiles.swapaxes(0, 1).reshape(-1, count * tile)[:, :columns]


def matrix(
    pattern: Pattern, output: int, first: jax.Array, second: jax.Array, kernel: Kernel
) -> Any:
    parts = pattern.layout.parts
    if output == VALUES:
        return jnp.concatenate([kernel(part, output, first, second) for part in parts])
    if output == X and _has_many_columns(second) and isinstance(parts[-1], Chunks):
        # Moving the values into the transpose's order beats scattering rows.
        plan = transposition(pattern)
        moved = leaves.arrange(plan, functools.partial(leaves.gather, pattern, first[None]))
        return matrix(plan.pattern, Y, moved[0], second, kernel)
    pieces = lax.split(first, [part.size for part in parts])
    return _total(
        kernel(part, output, piece, second) for part, piece in zip(parts, pieces, strict=True)
    )


def _segment_sum(terms: jax.Array, at: jax.Array, length: int, is_long: bool) -> Any:
    """JAX's, with explicitly sharded columns left as they are."""

    def add_up(terms: jax.Array, at: jax.Array) -> jax.Array:
        if not binding.is_explicitly_sharded([terms]):
            return jax.ops.segment_sum(terms, at, length)
        sharding = jax.typeof(terms).sharding
        total = jnp.zeros((length, *terms.shape[1:]), terms.dtype, out_sharding=sharding)
        return total.at[at].add(
            terms, mode="drop", wrap_negative_indices=False, out_sharding=sharding
        )

    # On an explicit mesh JAX differentiates this kernel, and cannot do so in double precision.
    accurate = jax.custom_jvp(lambda x, at: sums.in_double(True, lambda x: add_up(x, at), x))
    accurate.defjvps(lambda tangent, _, __, at: add_up(tangent, at), None)
    return (accurate if is_long else add_up)(terms, at)


def shard(
    lengths: Shape, output: int, first: Any, second: Any, rows: jax.Array, columns: jax.Array
) -> Any:
    """``columns`` is by position in a chunk, and chunk. An entry outside the shape is padding."""
    _, width, height = lengths
    real = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)

    def at(x: jax.Array, index: jax.Array, j: int) -> jax.Array:
        return jnp.where(_column(real[j], x), x[index], 0)

    steps = range(len(columns))
    if output == VALUES:
        return jnp.concatenate(
            [_dot_rows(at(first, columns[j], j), at(second, rows, j)) for j in steps]
        )
    targets, length = (rows, height) if output == Y else (columns.ravel(), width)

    def add_up(is_long: bool) -> Any:
        values = jnp.where(real, first.reshape(columns.shape), 0)
        indices = columns if output == Y else [rows] * len(columns)
        terms = [_column(values[j], second) * at(second, indices[j], j) for j in steps]
        joined = _total(terms) if output == Y else jnp.concatenate(terms)
        return _segment_sum(joined, targets, length, is_long)

    return sums.by_traced_places(targets, length, add_up, first.dtype)
