"""The functions that only change the index map, for views and lazy constants alike."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from numpy.lib.array_utils import normalize_axis_tuple

from jnpdispatch import extend
from jnpdispatch.extend import Call

from .index_map import IndexMap
from .lazy import LazyArray
from .mapped import Mapped, axis_indices
from .view import ArrayView

Remap = Callable[[Call, IndexMap], IndexMap | None]


def _for_both(*names: Any, note: str) -> Callable[[Callable[[Call], Any]], Any]:
    return lambda handler: [
        extend.rule(cls, *names, note=note)(handler) for cls in (ArrayView, LazyArray)
    ]


def _remaps(name: str, *options: str) -> Callable[[Remap], Any]:
    def register(remap: Remap) -> Any:
        @_for_both(name, note="changes the index map, and computes nothing.")
        @functools.wraps(remap)
        def handler(call: Call) -> Any:
            x = call.operands[0]._unbatched()
            index_map = remap(call, x._map) if x is not None and call.uses_only(*options) else None
            return NotImplemented if index_map is None else x._with_map(index_map)

    return register


@_remaps("transpose", "axes")
def transpose(call: Call, index_map: IndexMap) -> IndexMap:
    ndim, axes = len(index_map.shape), call.options.axes
    axes = range(ndim)[::-1] if axes is None else normalize_axis_tuple(axes, ndim, "axes")
    if len(axes) != ndim:
        raise call.error(f"the axes {axes} are not a permutation of {ndim} axes.", ValueError)
    return index_map.transpose(axes)


@_remaps("reshape", "order", "copy")
def reshape(call: Call, index_map: IndexMap) -> IndexMap | None:
    shape = call.abstract().shape
    if call.options.order == "C":
        result = index_map.reshape(shape)
    else:
        result = index_map.transpose(range(len(index_map.shape))[::-1]).reshape(shape[::-1])
        result = None if result is None else result.transpose(range(len(shape))[::-1])
    if result is None and call.options.copy is False:
        raise call.error(f"this view cannot take the shape {shape} without a copy.", ValueError)
    return None if call.options.copy else result


@_remaps("broadcast_to")
def broadcast(call: Call, index_map: IndexMap) -> IndexMap:
    return index_map.broadcast_to(call.abstract().shape)


@_remaps("diagonal", "offset", "axis1", "axis2")
def diagonal(call: Call, index_map: IndexMap) -> IndexMap:
    call.abstract()
    first, second = normalize_axis_tuple(
        (call.options.axis1, call.options.axis2), len(index_map.shape)
    )
    return index_map.diagonal(int(call.options.offset), first, second)


@_for_both("diag", note="a matrix's diagonal computes nothing.")
def diag(call: Call) -> Any:
    (x,) = call.operands
    return x.diagonal(call.options.k) if x.ndim == 2 else NotImplemented


def is_basic(items: list[Any]) -> bool:
    """Whether an expanded index has no index arrays."""
    return not any(isinstance(item, bool) or getattr(item, "ndim", 0) for item in items)


def _basic(x: Mapped, items: list[Any]) -> Any:
    static, shifts = list(items), None
    axes = [i for i, item in enumerate(items) if item is not None and item is not ...]
    for axis, i in enumerate(axes):
        item, length = items[i], x.shape[axis]
        if isinstance(item, extend.DynamicSlice):
            start, span = item.start, (item.size - 1) * item.stride + 1 if item.size else 0
            static[i] = slice(0, span, item.stride)
            if span > length:
                raise IndexError(
                    f"jax.ds of size {item.size} is too long for axis {axis} of length {length}."
                )
        elif isinstance(item, jax.core.Tracer):
            start, span, static[i] = item, 1, 0
        else:
            continue
        if isinstance(start, jax.core.Tracer):
            start = start.astype(int)
            start = jnp.clip(jnp.where(start < 0, start + length, start), 0, length - span)
            moves = [start * stride for stride in x._map.strides[axis]]
            shifts = moves if shifts is None else list(map(jnp.add, shifts, moves))
        else:
            start = min(max(int(start) + length * (int(start) < 0), 0), length - span)
            static[i] = slice(start, start + span, item.stride)
    index_map = x._map.subscript(static)
    return x._with_map(index_map) if shifts is None else x._shifted(index_map, shifts)


def expanded(call: Call, shape: tuple[int, ...]) -> list[Any]:
    """The index, where a concrete JAX integer is clamped just as a traced one is."""
    index = call.options.index
    given = index if isinstance(index, tuple) else (index,)
    items = extend.expand_index(index, shape)
    if any(isinstance(item, jax.Array) and not item.ndim for item in given):
        axes = [
            i
            for i, item in enumerate(items)
            if item is not None and item is not ... and not isinstance(item, bool)
        ]
        for i, length in zip(axes, shape, strict=True):
            if isinstance(items[i], int):
                items[i] = min(max(items[i], -length), length - 1)
    return items


def indices_of(shape: tuple[int, ...], items: list[Any], **options: Any) -> list[Any]:
    """For each axis, its index at each element of ``x[items]``, in arrays that broadcast.

    Each is found by indexing that axis alone, so nothing of the size of ``x`` is made.
    """
    axes = [
        i
        for i, item in enumerate(items)
        if item is not None and item is not ... and not isinstance(item, bool)
    ]

    def neutral(item: Any) -> Any:
        if isinstance(item, slice | extend.DynamicSlice):
            return slice(None)
        return numpy.zeros((1,) * numpy.ndim(item), int) if numpy.ndim(item) else 0

    return [
        counter.at[
            tuple(
                neutral(item) if i in axes and i != mine else item for i, item in enumerate(items)
            )
        ].get(**options)
        for mine, counter in zip(axes, axis_indices(shape), strict=True)
    ]


@_for_both(
    extend.getitem, note="basic indices compute nothing; index arrays read only what they select."
)
def get(call: Call) -> Any:
    x = call.options.array
    if not isinstance(x, Mapped) or not call.uses_only("indices_are_sorted", "unique_indices"):
        return NotImplemented
    items, unbatched = expanded(call, x.shape), x._unbatched()
    if unbatched is None:
        is_item = type(items[0]) is int and len(x._leaves) == 1
        return (
            jax.tree.map(lambda leaf: leaf[items[0]], x)[tuple(items[1:])]
            if is_item
            else NotImplemented
        )
    if is_basic(items):
        return _basic(unbatched, items)
    if not x.ndim:
        return NotImplemented
    indices = indices_of(x.shape, items)
    call.check_dense(jnp.broadcast_shapes(*(index.shape for index in indices)), x.dtype)
    return unbatched._at(indices)


for _cls in (ArrayView, LazyArray):
    extend.derive(_cls, "transpose", "reshape", "broadcast_to", "diagonal", "getitem")
