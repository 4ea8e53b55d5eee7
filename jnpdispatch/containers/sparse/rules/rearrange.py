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

from ..array import SparseArray, is_sparse
from ..assembly import concrete, is_host_zero
from ..coordinates import Indices, Shape, diagonal_length, join, ranges
from ..kernels import host, leaves
from ..kernels.moves import cast, nonzero_places
from ..layout import TUNED_FROM
from ..plan.entries import Arrangement, Entries
from ..plan.matrices import transposition
from .operands import arranged, entries, values
from .planned import composite, on_host, placement, planned, rule

Move = Callable[[Call, Entries, Shape], Entries | None]


def _result_shape(call: Call) -> Shape:
    x, offset = call.operands[0], call.get("k", call.options.offset)
    is_diagonal = call.name in ("diag", "diagonal") and x.ndim == 2 and type(offset) is int
    if is_diagonal and call.uses_only("k", "offset"):  # JAX takes 10 ms to trace this one
        return (diagonal_length(x.shape, offset),)
    shape: Shape = call.abstract().shape
    return shape


def _as_rule(move: Move, options: tuple[str, ...]) -> Callable[[Call], Any]:
    def plan(call: Call) -> Any:
        if not is_sparse(call.operands[0]) or not call.uses_only(*options):
            return NotImplemented
        for operand, role in zip(call.operands, call.roles, strict=True):
            if role is extend.INDEX:
                concrete(
                    np.to_dense(operand) if is_sparse(operand) else operand,
                    str(call),
                    "the indices",
                )
        moved = move(call, entries(call.operands[0]), _result_shape(call))
        return NotImplemented if moved is None else moved.arrange()

    @functools.wraps(move)
    def kernel(call: Call, plan: Arrangement) -> SparseArray:
        return arranged(call.operands[0], plan)

    return planned(plan, kernel)


def moves(*names: str, options: tuple[str, ...] = ()) -> Callable[[Move], Move]:
    """Register a function from the operand's entries and the result's shape to its entries."""

    def register(move: Move) -> Move:
        rule(*names, note="stays sparse.")(_as_rule(move, options))
        return move

    return register


def _plan_permutation(call: Call) -> tuple[Arrangement, int]:
    """The plan for one item, and the number of leading batch axes, which stay as they are."""
    (x,), ndim = call.operands, len(call.abstract().shape)
    given = call.options.axes
    axes = [a % ndim for a in (range(ndim)[::-1] if given is None else given)]
    kept = next((i for i, a in enumerate(axes[: len(x._batch)]) if a != i), len(x._batch))
    kept = min(kept, max(ndim - 1, 0))
    axes, batch = [a - kept for a in axes[kept:]], x._batch[kept:]
    if axes == [1, 0] and not batch:
        return transposition(x._pattern), kept
    return Entries.of_pattern(x._pattern, batch).transpose(axes).arrange(), kept


def _permute(call: Call, plan: tuple[Arrangement, int]) -> SparseArray:
    (x,), (arrangement, kept) = call.operands, plan
    pattern, leaf = x._upright()
    read = functools.partial(leaves.gather, pattern, leaf, kept=kept)
    return SparseArray._new(arrangement.pattern, leaves.arrange(arrangement, read))


_planned_permute = planned(_plan_permutation, _permute)


@rule("transpose", note="stays sparse.")
def transpose(call: Call) -> Any:
    (x,), axes = call.operands, call.options.axes
    is_swap = axes is None or tuple(axes) in ((1, 0), (-1, -2))
    if is_swap and x.nnz >= TUNED_FROM and len(x._state.pattern.shape) == 2 and not x._batch:
        return x._flipped()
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


def _plan_joined(call: Call) -> Any:
    if is_sparse(call.options.arrays) or not call.uses_only("axis", "dtype"):
        return NotImplemented
    shape, parts, start = call.abstract().shape, [], 0
    for operand in call.operands:
        x, axis = _flat_or_axis(call, entries(operand))
        parts.append(x.moved(axis, x.coords[axis] + start, shape[axis]))
        start += x.shape[axis]
    return Entries.concatenate(parts, shape).arrange()


def concatenate(call: Call, plan: Arrangement) -> SparseArray:
    dtype = call.abstract().dtype
    return arranged(host.xp().concatenate([cast(values(x), dtype) for x in call.operands]), plan)


rule("concatenate", note="stays sparse; every element of a dense operand is stored.")(
    planned(_plan_joined, concatenate)
)


@rule("nonzero", "argwhere", "flatnonzero", note="looks only at the entries.")
def nonzero(call: Call) -> Any:
    (x,) = call.operands
    if not x.ndim or not call.uses_only("size", "fill_value"):
        return NotImplemented
    return on_host(placement(call), lambda: _nonzero(call, x))


def _nonzero(call: Call, x: SparseArray) -> Any:
    found, size, fill = entries(x), call.options.size, call.options.fill_value
    found = found.reshape((x.size,)) if call.name == "flatnonzero" else found
    dtype = jnp.result_type(int)
    if max(found.shape) - 1 > jnp.iinfo(dtype).max:
        raise call.error(f"the indices do not fit in {dtype}. Use x.prune().coords.", OverflowError)
    xp, chosen = host.xp(), nonzero_places(values(x), size)
    fills = fill if isinstance(fill, tuple) else (fill,) * len(found.shape)
    coords = tuple(
        xp.append(c.astype(dtype), cast(host.read(0 if f is None else f), dtype))[chosen]
        for c, f in zip(found.coords, fills, strict=True)
    )
    if call.name == "nonzero":
        return coords
    return xp.stack(coords, 1) if call.name == "argwhere" else coords[0]


extend.derive(SparseArray, "transpose")
extend.derive(
    SparseArray,
    "reshape",
    "broadcast_to",
    "concatenate",
    "diagonal",
    "subtract",
    "getitem",
    wrap=composite,
)
