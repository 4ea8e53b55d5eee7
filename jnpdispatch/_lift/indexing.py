"""Slices, gathers and scatters, as the indices that containers have rules for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .. import extend
from .._dispatch import policy
from .._dispatch.table import kind_of
from ..containers.block import BlockMatrix
from ..containers.sparse import SparseArray
from ..extend import namespace as np
from .elementwise import small
from .pending import force, is_constant, is_uniform, known, shape_of
from .sampling import has_sparse, zeros_as_sparse
from .step import Step

Axes = Sequence[int]

UPDATES = {
    "scatter": "set",
    "scatter-add": "add",
    "scatter-sub": "subtract",
    "scatter-mul": "multiply",
    "scatter-min": "min",
    "scatter-max": "max",
}


def along(axis: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, item)


def by_elements(x: Any) -> Any:
    """A ``BlockMatrix`` is indexed in blocks."""
    if not isinstance(x, BlockMatrix):
        return x
    tell = policy.witness.get()
    if tell is not None and not any(map(extend.is_container, x._present())):
        tell(x)  # its zero blocks are about to be stored
    return np.block(x)


def read(x: Any, index: tuple[Any, ...]) -> Any:
    return extend.getitem(by_elements(x), index)


def _span(start: int, size: int, length: int) -> slice:
    return slice(None) if size == length else slice(int(start), int(start + size))


def static_slice(
    step: Step, x: Any, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None
) -> Any:
    bounds = zip(start_indices, limit_indices, strides or [1] * len(start_indices), strict=True)
    return read(
        x,
        tuple(
            slice(None) if (a, b, c) == (0, length, 1) else slice(int(a), int(b), int(c))
            for (a, b, c), length in zip(bounds, shape_of(x), strict=True)
        ),
    )


def _signed(indices: Any, dtype: type) -> Any:
    """An unsigned index that does not fit stays too large, where a cast would make it negative."""
    signed = indices.astype(dtype)
    if not jnp.issubdtype(indices.dtype, jnp.unsignedinteger):
        return signed
    return signed.__array_namespace__().where(signed < 0, jnp.iinfo(signed.dtype).max, signed)


def _window(start: Any, size: int, length: int) -> Any:
    """XLA moves a window that would stick out back inside."""
    if is_constant(start) or size == length:
        return _span(
            min(max(int(small(start)), 0), length - size) if size < length else 0, size, length
        )
    start = jnp.clip(_signed(np.to_dense(force(start)), int), 0, length - size)
    return start if size == 1 else jax.ds(start, size)


def dynamic_slice(step: Step, x: Any, *starts: Any, slice_sizes: Axes) -> Any:
    if not extend.is_container(x):
        return NotImplemented
    return _shaped(step, read(x, tuple(map(_window, starts, slice_sizes, shape_of(x)))))


def _shaped(step: Step, x: Any) -> Any:
    """With the result's axes of length one."""
    return x if shape_of(x) == step.avals[0].shape else np.reshape(x, step.avals[0].shape)


def _target(x: Any, values: Any) -> Any:
    """What to update, or None. A view's ``.at`` would write through to its other elements."""
    x = by_elements(zeros_as_sparse(x) if has_sparse([values]) else x)
    kind = kind_of(type(x))
    return x if kind and kind.layer in ("storage", "wrapper") else None


def _values(x: Any) -> Any:
    return small(x) if is_uniform(x) else by_elements(force(x))


def update_slice(step: Step, x: Any, values: Any, *starts: Any) -> Any:
    if (x := _target(x, values)) is None or not all(map(is_constant, starts)):
        return NotImplemented
    index = tuple(map(_window, starts, shape_of(values), shape_of(x)))
    return extend.update_at(x, index, "set", _values(values))


class _Selection(NamedTuple):
    """A gather as an index.

    Attributes:
      places: for each axis of ``x[items]``, its place in the gather's result, or -1 for none.
      inside: whether each window was in bounds before it was moved there.
    """

    items: tuple[Any, ...]
    places: list[int]
    inside: Any


def _selection(
    shape: Axes, starts: Any, sizes: Axes, numbers: lax.GatherDimensionNumbers
) -> _Selection | None:
    if numbers.operand_batching_dims or extend.is_container(starts):
        return None
    is_known, rank = is_constant(starts), len(shape_of(starts)) - 1
    if is_known:
        starts = numpy.broadcast_to(_signed(known(starts), numpy.int64), shape_of(starts))
    else:
        starts = _signed(jnp.asarray(force(starts)), int)
    index: list[Any] = [_span(0, size, length) for size, length in zip(sizes, shape, strict=True)]
    inside = numpy.ones(starts.shape[:-1], bool)
    for column, axis in enumerate(numbers.start_index_map):
        given, size, length = starts[..., column], sizes[axis], shape[axis]
        moved = given.clip(0, length - size)
        inside = inside & (moved == given)
        if size == 1:
            index[axis] = moved
        elif size < length and is_known and moved.min() == moved.max():
            index[axis] = _span(moved.min(), size, length)
        elif size < length:
            return None
    listed = [axis for axis, item in enumerate(index) if not isinstance(item, slice)]
    if rank and not listed:
        return None
    kept = [axis for axis in range(len(shape)) if axis not in numbers.collapsed_slice_dims]
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    places = [offsets.get(axis, -1) for axis in range(len(shape)) if axis not in listed]
    # NumPy puts the axes of adjacent index arrays where those are, and of any others first.
    first = listed[0] if listed and listed[-1] - listed[0] < len(listed) else 0
    places[first:first] = [i for i in range(rank + len(kept)) if i not in numbers.offset_dims]
    return _Selection(tuple(index), places, inside)


def _permuted(x: Any, order: Any) -> Any:
    order = order.tolist()
    return x if order == sorted(order) else np.transpose(x, order)


def gather(
    step: Step,
    x: Any,
    starts: Any,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> Any:
    found = _selection(shape_of(x), starts, slice_sizes, dimension_numbers)
    if found is None or not extend.is_container(x):
        return NotImplemented
    x, is_known = by_elements(x), is_constant(starts)
    if not is_known and isinstance(x, SparseArray) and found.inside.ndim:
        return NotImplemented  # the result's pattern would be traced
    result = _shaped(step, _permuted(read(x, found.items), numpy.argsort(found.places)))
    if mode.name in ("CLIP", "PROMISE_IN_BOUNDS") or (is_known and found.inside.all()):
        return result
    if mode.name != "FILL_OR_DROP":
        return NotImplemented
    inside = jnp.expand_dims(found.inside, dimension_numbers.offset_dims)
    return np.where(inside, result, small(numpy.asarray(fill_value, step.avals[0].dtype)))


def scatter(
    step: Step,
    x: Any,
    starts: Any,
    values: Any,
    *,
    dimension_numbers: Any,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
) -> Any:
    is_apply = step.name == "scatter" and update_jaxpr is not None
    if (x := _target(x, values)) is None or not is_constant(starts) or is_apply:
        return NotImplemented
    windows, inserted, *rest = dimension_numbers
    shape, given = shape_of(x), shape_of(values)
    lengths = (given[axis] for axis in windows)
    sizes = [1 if axis in inserted else next(lengths, 1) for axis in range(len(shape))]
    found = _selection(shape, starts, sizes, lax.GatherDimensionNumbers(windows, inserted, *rest))
    if found is None or not found.inside.all():
        return NotImplemented
    if shape_of(values := _values(values)):
        lengths_in_order = [1 if place < 0 else given[place] for place in found.places]
        values = np.reshape(values, [lengths_in_order[i] for i in numpy.argsort(found.places)])
        values = _permuted(values, numpy.argsort(numpy.argsort(found.places)))
    return extend.update_at(x, found.items, UPDATES[step.name], values)
