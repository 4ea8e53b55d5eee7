"""Mapping a view's base, and writing through a view."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import frame
from .mapped import axis_indices
from .reindexing import indices_of, is_basic
from .view import ArrayView

rule = functools.partial(extend.rule, ArrayView)


def _where_read(view: ArrayView) -> Any:
    """The base, cut off from gradients wherever the view does not read it.

    Otherwise ``log`` of a zero outside the view would put NaN in the gradient.
    """
    base = view.base
    if not isinstance(base, jax.core.Tracer) or not jnp.issubdtype(base.dtype, jnp.inexact):
        return base
    if len(view._leaves) > 1:
        return base
    shape, tracks = frame.find_tracks(view._map, base.shape)
    base = base.reshape(shape)
    for j, (start, runs) in enumerate(tracks):
        is_read = numpy.arange(shape[j]) == start
        for _, length, step in runs:
            covered = 1
            while covered < length:
                more = min(covered, length - covered)
                is_read[more * step :] |= is_read[: -more * step].copy()
                covered += more
        if not is_read.all():
            is_read = is_read.reshape([-1 if i == j else 1 for i in range(len(shape))])
            base = jax.lax.select(
                jnp.broadcast_to(is_read, shape), base, jax.lax.stop_gradient(base)
            )
    return base.reshape(view._source)


@rule(
    extend.ELEMENTWISE,
    note="with scalars, a view larger than its base stays a view; else it is read.",
)
def map_base(call: Call) -> Any:
    views = [x for x in call.operands if isinstance(x, ArrayView)]
    others = [x for x in call.operands if not isinstance(x, ArrayView)]
    view: Any = views[0]._unbatched()
    if (
        view is None
        or any(x is not views[0] for x in views)
        or any(extend.is_container(x) or np.ndim(x) for x in others)
    ):
        return NotImplemented
    if call.name == "astype":
        return view._with_base(call.map(lambda _: view.base))
    if view.size <= math.prod(view._source) or (call.name == "where" and len(call.operands) == 1):
        return NotImplemented
    view = view._static()
    return jax.tree.map(view._with_base, call.map(lambda _: _where_read(view)))


def _repeats_elements(view: ArrayView, items: list[Any]) -> bool:
    """Whether an index reaches an element of the base through two different ones of the view."""
    if not view.size:
        return False
    is_traced = [isinstance(getattr(i, "start", i), jax.core.Tracer) for i in items]
    if is_basic(items):
        view = view[
            tuple(
                (
                    slice(0, item.size * item.stride, item.stride)
                    if isinstance(item, extend.DynamicSlice)
                    else 0
                )
                if traced or isinstance(item, int)
                else item
                for item, traced in zip(items, is_traced, strict=True)
            )
        ]
    index_map = view._map
    if not index_map.size:
        return False
    moving = index_map.moving_axes()
    runs = [frame.Run(k, index_map.shape[k], abs(index_map.strides[k][0])) for k in moving]
    is_broadcast = math.prod(run.length for run in runs) < index_map.size
    if not is_broadcast and not frame.overlaps(sorted(runs, key=lambda run: -run.step)):
        return False
    if is_basic(items) and index_map.size > frame.extent(runs):
        return True
    if not is_basic(items) and any(is_traced):
        return True  # it cannot be ruled out
    with jax.ensure_compile_time_eval():
        indices = axis_indices(view.shape) if is_basic(items) else indices_of(view.shape, items)
    chosen = numpy.unique(numpy.reshape(numpy.broadcast_arrays(*indices), (view.ndim, -1)), axis=1)
    positions = numpy.array(view.element_strides) @ chosen
    return len(numpy.unique(positions)) < len(positions)


def _values(call: Call, shape: tuple[int, ...]) -> Any:
    values = extend.checked_update(call, shape)
    return np.to_dense(values) if extend.is_container(values) else values


@rule(extend.update_at, note="returns the same view of an updated base.")
def update(call: Call) -> Any:
    x, method, values = call.options.array, call.options.method, call.options.values
    if not isinstance(x, ArrayView):
        return NotImplemented
    view = x._unbatched()
    if (
        view is None
        or not call.uses_only("indices_are_sorted", "unique_indices", "mode")
        or call.options.mode not in (None, "drop", "clip", "promise_in_bounds")
    ):
        raise call.error(
            "this update cannot be written through the view. Use np.to_dense(x).at[...]."
        )
    items = extend.expand_index(call.options.index, view.shape)
    if method in ("set", "apply") and _repeats_elements(view, items):
        raise call.error(
            f"{method} through overlapping elements has no single answer. Use .add, which "
            "accumulates, or np.to_dense(x).at[...].",
            ValueError,
        )
    if (
        method == "add"
        and all(isinstance(item, slice) for item in items)
        and len(view._leaves) == 1
        and jnp.issubdtype(view.dtype, jnp.inexact)
    ):
        region = view[tuple(items)]
        values = jnp.zeros((), view.dtype) + _values(call, region.shape)
        if values.dtype == view.dtype:
            return view._with_base(_overlap_add(region, values))
    options = (
        {"mode": "clip"} if call.options.mode == "clip" else {"mode": "fill", "fill_value": -1}
    )
    indices = indices_of(view.shape, items, **options)
    positions = view._positions(indices)
    if not view.ndim:
        positions = positions[tuple(items)]
    size = math.prod(view._source)
    for index in indices:  # as in JAX, a write out of range is dropped
        positions = jnp.where(index < 0, size, positions)
    values = values if method == "apply" else _values(call, positions.shape)
    updated = getattr(jnp.ravel(view.base).at[positions], method)(values, mode="drop")
    return view._with_base(updated.reshape(view._source))


@jax.jit
def _overlap_add(region: ArrayView, values: Any) -> Any:
    """Adding through a view is the transpose of reading it."""
    spread = jax.linear_transpose(lambda base: frame.read(base, region._map), region.base)
    return region.base + spread(jnp.broadcast_to(values, region.shape))[0]


@rule(
    "lib.stride_tricks.as_strided", "lib.stride_tricks.sliding_window_view", note="keeps its base."
)
def restride(call: Call) -> Any:
    return call.original(*call.args, **call.kwargs)
