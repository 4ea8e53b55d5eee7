"""``A[index]`` and ``take``, with indices that may be traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..assembly import IndexRangeError, is_host_zero
from ..coordinates import MOST
from ..kernels import checks, listings, xla_listed
from ..kernels.moves import as_int32, mapped, wrapped
from . import assembly
from . import slots as kernels
from .array import DynamicArray, is_dynamic
from .pytree import rule
from .rearrange import flipped, over_batch
from .slots import Parts, Slots, kernel

_HINTS = ("indices_are_sorted", "unique_indices")
_WHOLE = slice(None)


def _read(index: Any) -> Any:
    return index if assembly.is_traced(index) else numpy.asarray(index)


def _clamped(index: Any, length: int) -> Any:
    return wrapped(_read(index), length).clip(0, length - 1)


@kernel("step", "length")
def _row_slice(slots: Slots, values: Any, start: Any, step: int, length: int) -> Parts:
    rows, rest = jnp.divmod(slots.rows - start, step)
    coords = jnp.where(slots.mask & (rest == 0), rows, -1), slots.columns
    is_ordered = step > 0 and not slots.is_transposed
    return kernels.assemble(values, coords, (length, slots.shape[1]), slots.capacity, is_ordered)


@kernel("capacity")
def _rows(slots: Slots, values: Any, wanted: Any, capacity: int) -> Parts:
    def one(*listing: Any) -> tuple[Any, ...]:
        starts, lengths = xla_listed.row_ranges([x[0] for x in listing], wanted)
        rows, sources, _ = xla_listed.ranges(starts, lengths, capacity, listings.owners)
        wraps = lengths.astype(jnp.float32).sum() > 0.99 * MOST
        count = jnp.where(wraps, MOST, lengths.sum(dtype=jnp.int32))
        return rows[None], sources[None], count[None, None]

    rows, sources, count = mapped(one, *slots.listing, results=3)
    found = Slots(rows, kernels.take(slots.columns, sources), count, (len(wanted), slots.shape[1]))
    return found, kernels.used(found, kernels.take(values, sources))


def _select_rows(call: Call, x: DynamicArray, wanted: Any) -> DynamicArray:
    """A row that is out of range is empty. One that repeats needs more slots."""
    height, width = x.shape[-2:]
    capacity = x.capacity * max(-(-len(wanted) // max(height, 1)), 1)
    if not assembly.is_traced(wanted):
        repeats = numpy.unique(wanted[wanted >= 0], return_counts=True)[1].max(initial=1)
        capacity = max(min(x.capacity * int(repeats), len(wanted) * width), x.capacity)
    parts = _rows(*x._sorted(), wanted, min(capacity, MOST))
    if assembly.is_traced(wanted) or capacity > MOST:
        remedy = "An index that repeats needs more. Call .with_capacity on the array first."
        parts = kernels.fitted(parts, str(call), remedy)
    return DynamicArray._new(*parts)


def _along_rows(call: Call, x: DynamicArray, item: Any) -> DynamicArray:
    """An integer leaves an axis of length one."""
    height = x.shape[-2]
    if not isinstance(item, slice):
        wanted = _clamped(item, height)
        if wanted.ndim:
            return _select_rows(call, x, wanted.ravel())
        return DynamicArray._new(*_row_slice(*x._unsorted(), wanted, 1, 1))
    chosen = range(height)[item]
    if chosen == range(height):
        return x
    start, step = numpy.int32(chosen.start if chosen else 0), chosen.step if len(chosen) > 1 else 1
    return DynamicArray._new(*_row_slice(*x._unsorted(), start, step, len(chosen)))


def _elements(x: DynamicArray, row: Any, column: Any) -> Any:
    row, column = jnp.broadcast_arrays(*map(_clamped, (row, column), x.shape[-2:]))
    found = kernels.look_up(*x._unsorted(), (row.reshape(1, -1), column.reshape(1, -1)))
    return found.reshape(x.shape[:-2] + row.shape)


def _within(call: Call, x: DynamicArray, row: Any, column: Any) -> Any:
    shapes = [(0,) if isinstance(item, slice) else np.shape(item) for item in (row, column)]
    ranks = list(map(len, shapes))
    if not any(isinstance(item, slice) for item in (row, column)):
        is_grid = shapes[0][1:] == (1,) and ranks[1] and shapes[1][:-1] in ((), (1,))  # as np.ix_
        if not is_grid:
            return _elements(x, row, column)
    elif max(ranks) > 1:
        return NotImplemented
    x = flipped(_along_rows(call, flipped(_along_rows(call, x, row)), column))
    if 0 not in ranks:
        return x
    call.check_dense(x.shape, x.dtype)
    return np.to_dense(x).squeeze(ranks.index(0) - 2)


def _is_basic(item: Any) -> bool:
    return item is None or isinstance(item, slice)


@rule(extend.getitem, note="sparse if a matrix is left. Indices may be traced.")
def get(call: Call) -> Any:
    x = call.options.array
    if not is_dynamic(x) or not call.uses_only(*_HINTS):
        return NotImplemented
    items = extend.expand_index(call.options.index, x.shape)
    if x.ndim == 2 or items[0] is ... or items[-1] is ...:
        items = [item for item in items if item is not ...]
    *leading, row, column = items
    is_rare = any(item is ... or isinstance(item, bool | extend.DynamicSlice) for item in items)
    if is_rare or row is None or column is None or not x.size:
        return NotImplemented
    if not (all(map(_is_basic, leading)) or (_is_basic(row) and _is_basic(column))):
        has_array = any(not _is_basic(item) and np.ndim(item) for item in items)
        are_integers = all(not (_is_basic(item) or np.ndim(item)) for item in leading)
        # Then the indices broadcast together, or their axis moves to the front.
        if has_array and (_is_basic(row) or not are_integers):
            return NotImplemented
    with jax.transfer_guard("allow"):  # concrete indices have been read on the host
        if not all(isinstance(item, slice) and item == _WHOLE for item in leading):
            x = over_batch(lambda leaf: leaf[tuple(leading)], x)
        return _within(call, x, row, column)


@rule("take", note="sparse for a vector of indices along an axis of the matrix.")
def take(call: Call) -> Any:
    x, index, mode = call.operands[0], call.options.indices, call.options.mode
    options = "axis", "mode", "fill_value", *_HINTS
    if not (is_dynamic(x) and x.size and call.uses_only(*options)) or call.options.axis is None:
        return NotImplemented
    call.abstract()
    axis = call.options.one_axis(x.ndim) - x.ndim
    if axis < -2 or np.ndim(index) != 1 or extend.is_container(index):
        return NotImplemented
    length, fill = x.shape[axis], call.options.fill_value
    index = _read(index)
    if mode in ("wrap", "clip"):
        index = as_int32(index) if index.dtype.itemsize < 4 else index  # so that the length fits
        wanted = as_int32(index % length if mode == "wrap" else index.clip(0, length - 1))
    else:
        wanted = wrapped(index, length)
    is_outside = (wanted < 0) | (wanted >= length)
    needs_check = mode not in ("wrap", "clip") and not is_host_zero(fill)
    if needs_check and not assembly.is_traced(wanted) and is_outside.any():
        return NotImplemented  # those are filled with NaN
    with jax.transfer_guard("allow"):
        result = _select_rows(call, flipped(x) if axis == -1 else x, wanted)
    if needs_check and assembly.is_traced(wanted):
        problem = checks.Problem(
            IndexRangeError,
            f"{call}: the index {{}} is out of range for an axis of length {length}, and a sparse "
            "array cannot be filled with NaN. Pass fill_value=0 or mode='clip'.",
        )
        found = checks.finding(is_outside, as_int32(index))
        result = DynamicArray._new(*kernels.checked(*result._parts, {problem: found}))
    return flipped(result) if axis == -1 else result


extend.derive(DynamicArray, "getitem")
