"""From a user's entries to slots and values: on the host if the indices are concrete."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from .. import assembly
from ..assembly import IndexRangeError
from ..coordinates import MOST, Coords, Shape, delinearize, group, linearize
from ..kernels import checks, host, moves
from ..kernels.moves import as_int32
from . import slots as kernels
from .slots import Parts, Slots, kernel

_LEAST_BUCKET = 16


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))


def checked_capacity(capacity: Any, who: str) -> int:
    if is_traced(capacity) or not hasattr(capacity, "__index__"):
        raise TypeError(f"{who}: the capacity must be a static integer, not {capacity!r}.")
    if not 0 <= capacity <= MOST:
        raise ValueError(f"{who}: the capacity must be from 0 to 2**31 - 1, not {capacity}.")
    return operator.index(capacity)


def check_matrix(shape: Shape, who: str) -> None:
    if len(shape) < 2 or max(shape[-2:]) > MOST:
        raise ValueError(
            f"{who}: a DynamicArray is a matrix, or a batch of them, with axes shorter than 2**31. "
            f"For the shape {shape}, use a SparseArray."
        )


def bucket(nnz: int) -> int:
    return min(max(1 << max(nnz - 1, 0).bit_length(), _LEAST_BUCKET), MOST)


def _placed(indices: numpy.ndarray) -> jax.Array:
    is_eager = host.is_running() and host.placement([]) is not None
    return host.as_result(indices) if is_eager else jnp.asarray(moves.constant(indices))


def from_host(values: Any, coords: Coords, shape: Shape, capacity: Any, who: str) -> Parts:
    """Entries at concrete positions in range, which compiles nothing for concrete values.

    Axes of the shape before the last two, and of the values before the last, are batch axes.
    ``capacity`` may be a function of the number of entries.
    """
    check_matrix(shape, who)
    by_entry, firsts, keys = group(linearize(coords, shape, values.shape[-1]))
    items, *positions = delinearize(keys, (math.prod(shape[:-2]), *shape[-2:]))
    counts = numpy.bincount(items, minlength=math.prod(shape[:-2]))
    nnz = int(counts.max(initial=0))
    capacity = capacity(nnz) if callable(capacity) else checked_capacity(capacity, who)
    if nnz > capacity:
        raise kernels.too_small(who, capacity).error(nnz)
    where = numpy.arange(len(keys)) + (capacity * items - (numpy.cumsum(counts) - counts)[items])
    leaf = (*shape[:-2], 1, capacity)
    listing = [numpy.full(leaf, length, numpy.int32) for length in shape[-2:]]
    for indices, found in zip(listing, positions, strict=True):
        indices.reshape(-1)[where] = found
    listing.append(counts.astype(numpy.int32).reshape(*shape[:-2], 1, 1))
    targets = numpy.empty_like(by_entry)
    targets[by_entry] = where.repeat(numpy.diff(firsts, append=len(by_entry)))
    with host.running(assembly.placement([values])):
        xp, batch = host.xp(), values.shape[:-1]
        terms = xp.moveaxis(moves.cast(host.read(values), accumulator(values.dtype)), -1, 0)
        total = moves.add_at(xp.zeros((math.prod(leaf), *batch), terms.dtype), [targets], terms)
        total = moves.cast(xp.moveaxis(total, 0, -1).reshape(batch + leaf), values.dtype)
        rows, columns, count = map(_placed, listing)
        return Slots(rows, columns, count, shape[-2:]), host.as_result(total)


def _range_problems(who: str, axis: int, shape: Shape) -> list[checks.Problem]:
    place = f"out of range for axis {axis} of the shape {shape}. Mask padding out with where=."
    return [
        checks.Problem(IndexRangeError, f"{who}: the index {{}} is {cause}{place}")
        for cause in ("negative, and so ", "")
    ]


@kernel("shape", "capacity")
def _from_traced(values: Any, coords: Any, where: Any, shape: Shape, capacity: int) -> Any:
    rows, columns = map(as_int32, coords)
    findings = [
        checks.finding(where & is_bad, indices)
        for indices, length in zip((rows, columns), shape, strict=True)
        for is_bad in (indices < 0, indices >= length)
    ]
    # A bad entry is kept, so that an export has somewhere to put its NaN.
    rows, columns = jnp.clip(rows, 0, shape[0] - 1), jnp.clip(columns, 0, shape[1] - 1)
    coords = jnp.where(where, rows, -1)[None], columns[None]
    slots, values = kernels.assemble_given(values[..., None, :], coords, shape, capacity)
    return slots, values, [*findings, kernels.excess(slots)]


def _read_indices(x: Any, who: str) -> Any:
    return np.to_dense(x) if is_traced(x) else assembly.concrete(x, who)


def from_coo(values: Any, coords: Sequence[Any], shape: Any, where: Any, capacity: Any) -> Parts:
    who = "np.sparse.DynamicArray.from_coo"
    shape, values = extend.checked_shape(shape, who), assembly.as_values(values, who)
    check_matrix(shape, who)
    if len(shape) > 2:
        raise ValueError(f"{who} makes one matrix, not {shape}. For a batch, use jax.vmap.")
    axes = [_read_indices(c, who) for c in assembly.index_arrays(coords, who)]
    assembly.check_index_types(axes, shape, who)
    axes = [c if c.size else numpy.zeros(c.shape, numpy.int32) for c in axes]
    where = _read_indices(True if where is None else where, who)
    if where.size and where.dtype != bool:
        raise TypeError(f"{who}: where must be boolean, not {where.dtype}.")
    is_concrete = not is_traced(axes, where)
    placement = assembly.placement([values]) if is_concrete else None
    with host.running(placement):
        given = [*axes, where.astype(bool)]
        values, (*axes, where) = assembly.flattened(host.read(values), given, who)
    capacity = checked_capacity(values.shape[-1] if capacity is None else capacity, who)
    problems = [_range_problems(who, axis, shape) for axis in range(2)]
    if not is_concrete:
        axes = [c if is_traced(c) else as_int32(c) for c in axes]
        slots, values, findings = _from_traced(values, axes, where, shape, capacity)
        named = *problems[0], *problems[1], kernels.too_small(who, capacity)
        return kernels.checked(slots, values, dict(zip(named, findings, strict=True)))
    axes = [c[where] for c in axes]
    for indices, length, (negative, beyond) in zip(axes, shape, problems, strict=True):
        if indices.size and not 0 <= indices.min() <= indices.max() < length:
            is_negative = indices.min() < 0
            raise negative.error(indices.min()) if is_negative else beyond.error(indices.max())
    values = values[..., where]
    if placement and placement.device:  # the values were read, and were committed
        values = jax.device_put(values, placement.device)
    return from_host(values, axes, shape, capacity, who)


@kernel("capacity")
def from_dense(dense: Any, is_entry: Any, capacity: int) -> Parts:
    shape = dense.shape[-2:]
    rows, columns = (c.reshape(1, -1) for c in jnp.indices(shape, jnp.int32))
    values, is_entry = (
        x.reshape(*x.shape[:-2], 1, math.prod(shape))
        for x in (dense, jnp.broadcast_to(is_entry, jnp.broadcast_shapes(is_entry.shape, shape)))
    )
    coords = jnp.where(is_entry, rows, -1), columns
    return kernels.assemble_given(values, coords, shape, capacity, is_ordered=True)


@kernel("capacity")
def from_bcoo(x: Any, capacity: int) -> Parts:
    """Of a canonical ``BCOO`` whose last two axes are its sparse ones."""
    coords = [as_int32(x.indices[..., None, :, axis]) for axis in range(2)]
    return kernels.assemble_given(x.data[..., None, :], coords, x.shape[-2:], capacity)
