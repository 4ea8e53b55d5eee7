"""Rearrangements: move the coordinates on the host, and gather the values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray, entries, from_entries, planned
from .assembly import concrete
from .coordinates import Indices, Shape, join, ranges
from .elementwise import is_host_zero, is_sparse, rule
from .entries import Entries
from .layout import TUNED_FROM

Move = Callable[[Call, Entries, Shape], Entries | None]


def _as_rule(move: Move, options: tuple[str, ...]) -> Callable[[Call], Any]:
    @functools.wraps(move)
    def run(call: Call) -> Any:
        if not is_sparse(call.operands[0]) or not call.uses_only(*options):
            return NotImplemented
        for operand, role in zip(call.operands, call.roles, strict=True):
            if role is extend.INDEX:
                concrete(
                    np.to_dense(operand) if is_sparse(operand) else operand,
                    str(call),
                    "the indices",
                )
        moved = move(call, entries(call.operands[0]), call.abstract().shape)
        return NotImplemented if moved is None else from_entries(moved)

    return planned(run)


def moves(*names: str, options: tuple[str, ...] = ()) -> Callable[[Move], Move]:
    """Register a function from the operand's entries and the result's shape to its entries."""

    def register(move: Move) -> Move:
        rule(*names, note="stays sparse.")(_as_rule(move, options))
        return move

    return register


def _permute(call: Call, x: Entries, shape: Shape) -> Entries:
    return x.transpose(range(len(shape))[::-1] if call.options.axes is None else call.options.axes)


_planned_permute = _as_rule(_permute, ("axes",))


@rule("transpose", note="stays sparse.")
def transpose(call: Call) -> Any:
    (x,), axes = call.operands, call.options.axes
    if x.ndim == 2 and (axes is None or tuple(axes) in ((1, 0), (-1, -2))):
        if x.nnz >= TUNED_FROM and not x._batch:
            return x._flipped()
    elif (
        axes is not None
        and len(axes) == x.ndim > 1
        and axes[0] == 0
        and x._batch
        and 0 not in [a % x.ndim for a in axes[1:]]
    ):
        return jax.vmap(lambda item: np.transpose(item, [a - 1 if a > 0 else a for a in axes[1:]]))(
            x
        )
    return _planned_permute(call)


@moves("reshape", options=("order", "copy"))
def reshape(call: Call, x: Entries, shape: Shape) -> Entries:
    if call.options.order == "C":
        return x.reshape(shape)
    backwards = x.transpose(range(len(x.shape))[::-1]).reshape(shape[::-1])
    return backwards.transpose(range(len(shape))[::-1])


@moves("broadcast_to")
def broadcast(call: Call, x: Entries, shape: Shape) -> Entries:
    return x.broadcast_to(shape)


def _flat_or_axis(call: Call, x: Entries) -> tuple[Entries, int]:
    if call.options.axis is None:
        return x.reshape((math.prod(x.shape),)), 0
    return x, call.options.one_axis(len(x.shape))


def along(x: Entries, axis: int, origins: Indices) -> Entries:
    """``take``: element ``i`` of the axis comes from element ``origins[i]``."""
    chosen, places = join(x.coords[axis], origins)
    return x.select(chosen).moved(axis, places, len(origins))


@moves("roll", options=("axis",))
def roll(call: Call, x: Entries, shape: Shape) -> Entries:
    axes = call.options.axis
    if axes is None:
        x, axes = x.reshape((math.prod(shape),)), 0
    for shift, axis in zip(
        *numpy.broadcast_arrays(numpy.ravel(call.options.shift), axes), strict=True
    ):
        length = max(x.shape[axis], 1)
        x = x.moved(axis, (x.coords[axis] + int(shift) % length) % length, x.shape[axis])
    return x.reshape(shape)


@moves("pad", options=("mode", "constant_values"))
def pad(call: Call, x: Entries, shape: Shape) -> Entries | None:
    mode, widths = call.options.mode, call.options.pad_width
    is_zero = mode in ("constant", "empty") and all(
        map(is_host_zero, jax.tree.leaves(call.options.constant_values))
    )
    if isinstance(widths, dict) or not (
        is_zero or mode in ("edge", "reflect", "symmetric", "wrap")
    ):
        return None
    for axis, pair in enumerate(numpy.broadcast_to(widths, (len(shape), 2))):
        if is_zero:
            x = x.moved(axis, x.coords[axis] + pair[0], shape[axis])
        else:
            x = along(x, axis, numpy.pad(numpy.arange(x.shape[axis]), pair, mode))  # type: ignore[call-overload]
    return x


@moves("tile")
def tile(call: Call, x: Entries, shape: Shape) -> Entries:
    x = x.with_rank(len(shape))
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        chosen, copies = ranges(numpy.zeros(x.nnz, int), numpy.full(x.nnz, new // max(old, 1)))
        x = x.select(chosen)
        x = x.moved(axis, x.coords[axis] + copies * old, new)
    return x


@moves("repeat", options=("axis",))
def repeat(call: Call, x: Entries, shape: Shape) -> Entries:
    (x, axis), repeats = _flat_or_axis(call, x), numpy.ravel(call.options.repeats)
    at = x.coords[axis]
    if len(repeats) == 1:
        chosen, places = ranges(at * repeats, numpy.broadcast_to(repeats, at.shape))
    else:
        chosen, places = ranges((numpy.cumsum(repeats) - repeats)[at], repeats[at])
    return x.select(chosen).moved(axis, places, shape[axis])


@moves("take", options=("axis", "mode", "unique_indices", "indices_are_sorted", "fill_value"))
def take(call: Call, x: Entries, shape: Shape) -> Entries | None:
    (x, axis), mode = _flat_or_axis(call, x), call.options.mode
    if is_sparse(call.options.indices):
        return None
    indices, length = numpy.ravel(call.options.indices).astype(numpy.int64), x.shape[axis]
    if mode == "wrap":
        indices = indices % max(length, 1)
    elif mode == "clip":
        indices = indices.clip(0, length - 1)
    else:
        indices = numpy.where(indices < 0, indices + length, indices)
        if ((indices < 0) | (indices >= length)).any() and not is_host_zero(
            call.options.fill_value
        ):
            return None  # those are filled with NaN
    return along(x, axis, indices).reshape(shape)


@moves("delete", options=("axis", "assume_unique_indices"))
def delete(call: Call, x: Entries, shape: Shape) -> Entries | None:
    x, axis = _flat_or_axis(call, x)
    if is_sparse(call.options.obj):
        return None
    call.check_dense(x.shape[axis : axis + 1], numpy.int32)
    return along(x, axis, numpy.delete(numpy.arange(x.shape[axis]), call.options.obj))


@moves("tril", "triu", options=("k",))
def triangle(call: Call, x: Entries, shape: Shape) -> Entries:
    above = x.coords[-1] - x.coords[-2] - concrete(call.options.k, str(call), "k")
    return x.select(above <= 0 if call.name == "tril" else above >= 0)


@moves("diag", "diagflat", "diagonal", options=("k", "offset", "axis1", "axis2"))
def diagonal(call: Call, x: Entries, shape: Shape) -> Entries:
    offset = call.get("k", call.options.offset)
    if call.name == "diagflat" or len(x.shape) == 1:
        at = x.keys()
        return x._replace(shape=shape, coords=[at + max(-offset, 0), at + max(offset, 0)])
    first, second = (call.get(name, i) % len(x.shape) for i, name in enumerate(("axis1", "axis2")))
    x = x.select(x.coords[second] - x.coords[first] == offset)
    others = [c for axis, c in enumerate(x.coords) if axis not in (first, second)]
    return x._replace(
        shape=shape, coords=[*others, numpy.minimum(x.coords[first], x.coords[second])]
    )


@rule("concatenate", note="stays sparse; every element of a dense operand is stored.")
@planned
def concatenate(call: Call) -> Any:
    if is_sparse(call.options.arrays) or not call.uses_only("axis", "dtype"):
        return NotImplemented
    result, parts, start = call.abstract(), [], 0
    for operand in call.operands:
        x, axis = _flat_or_axis(call, entries(operand))
        parts.append(x.moved(axis, x.coords[axis] + start, result.shape[axis]))
        start += x.shape[axis]
    return from_entries(Entries.concatenate(parts, result.shape, result.dtype))


@rule("nonzero", "argwhere", "flatnonzero", note="looks only at the entries.")
def nonzero(call: Call) -> Any:
    (x,) = call.operands
    if not x.ndim or not call.uses_only("size", "fill_value"):
        return NotImplemented
    found, size, fill = entries(x), call.options.size, call.options.fill_value
    found = found.reshape((x.size,)) if call.name == "flatnonzero" else found
    dtype = jnp.result_type(int)
    if max(found.shape) - 1 > jnp.iinfo(dtype).max:
        raise call.error(f"the indices do not fit in {dtype}. Use x.prune().coords.", OverflowError)
    chosen = jnp.flatnonzero(found.values, size=size, fill_value=found.nnz)
    fills = fill if isinstance(fill, tuple) else (fill,) * len(found.shape)
    coords = tuple(
        jnp.append(c.astype(dtype), jnp.asarray(0 if f is None else f, dtype))[chosen]
        for c, f in zip(found.coords, fills, strict=True)
    )
    if call.name == "nonzero":
        return coords
    return jnp.stack(coords, 1) if call.name == "argwhere" else coords[0]


extend.derive(SparseArray, "transpose")
extend.derive(
    SparseArray,
    "reshape",
    "broadcast_to",
    "concatenate",
    "diagonal",
    "subtract",
    "getitem",
    wrap=planned,
)
