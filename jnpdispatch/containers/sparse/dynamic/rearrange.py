"""Rearrangements that leave a batch of matrices one: of the batch axes, or within each matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..coordinates import MOST, Shape, diagonal_length
from . import assembly
from . import slots as kernels
from .array import DynamicArray, as_dynamic, is_dynamic
from .pytree import rule
from .slots import Parts, Slots, kernel


def over_batch(f: Callable[[Any], Any], x: DynamicArray) -> DynamicArray:
    """Apply a function of the batch axes to each leaf. A shared pattern stays shared."""
    slots, values = x._unsorted()

    def move(leaf: Any) -> Any:
        return f(jnp.broadcast_to(leaf, x._batch + leaf.shape[-2:]))

    return DynamicArray._new(jax.tree.map(move, slots) if slots.batch else slots, move(values))


def flipped(x: DynamicArray) -> DynamicArray:
    slots, values = x._parts
    return DynamicArray._new(slots.T, values)


@rule("transpose", note="stays sparse if the last two axes stay last.")
def transpose(call: Call) -> Any:
    (x,), given, ndim = call.operands, call.options.axes, call.abstract().ndim
    *batch, row, column = (axis % ndim for axis in (range(ndim)[::-1] if given is None else given))
    if min(row, column) < len(batch):
        return NotImplemented
    if batch != sorted(batch):
        x = over_batch(lambda leaf: leaf.transpose(*batch, ndim - 2, ndim - 1), x)
    return flipped(x) if row > column else x


@rule("reshape", "broadcast_to", note="stays sparse if only batch axes change.")
def rebatch(call: Call) -> Any:
    x, shape = call.operands[0], call.abstract().shape
    if not call.uses_only("copy") or shape[-2:] != x.shape[-2:]:
        return NotImplemented
    if shape == x.shape:
        return x
    change = jnp.reshape if call.name == "reshape" else jnp.broadcast_to
    return over_batch(lambda leaf: change(leaf, shape[:-2] + leaf.shape[-2:]), x)  # type: ignore[operator]


@kernel("k", "is_lower")
def _triangle(slots: Slots, values: Any, k: int, is_lower: bool) -> Parts:
    above = slots.columns - slots.rows
    return kernels.filtered(slots, values, above <= k if is_lower else above >= k)


@rule("tril", "triu", note="stays sparse.")
def triangle(call: Call) -> Any:
    call.abstract()
    k = min(max(int(call.options.k), -MOST), MOST)
    return DynamicArray._new(*_triangle(*call.operands[0]._unsorted(), k, call.name == "tril"))


@kernel("offset")
def _diagonal(slots: Slots, values: Any, offset: int) -> Any:
    (rows, columns), length = slots.coords, diagonal_length(slots.shape, offset)
    is_on = columns - rows == (offset if length else 0)
    targets = jnp.where(is_on, jnp.minimum(rows, columns), -1)
    return kernels.collect(values, targets, length)[..., 0, :]


@rule("diagonal", "diag", note="dense, from the entries alone.")
def diagonal(call: Call) -> Any:
    x, offset = call.operands[0], call.get("k", call.options.offset)
    call.abstract()
    axes = [call.get(name, i) % x.ndim - x.ndim for i, name in enumerate(("axis1", "axis2"))]
    if sorted(axes) != [-2, -1]:
        return NotImplemented
    return _diagonal(*x._unsorted(), int(offset) if axes[0] == -2 else -int(offset))


@kernel("axis", "shape")
def _joined(parts: Sequence[Parts], axis: int, shape: Shape) -> Parts:
    coords, start = [], 0
    for slots, _ in parts:
        shifts = (start, 0) if axis == -2 else (0, start)
        coords.append(
            (jnp.where(slots.mask, slots.rows + shifts[0], -1), slots.columns + shifts[1])
        )
        start += slots.shape[axis]
    values = kernels.joined([values for _, values in parts])
    together = [kernels.joined(indices) for indices in zip(*coords, strict=True)]
    return kernels.assemble(values, together, shape, values.shape[-1])


def _stored(x: Any, who: str) -> DynamicArray:
    if extend.is_container(x):
        return as_dynamic(x, who)
    capacity = assembly.checked_capacity(math.prod(x.shape[-2:]), who)
    return DynamicArray._new(*assembly.from_dense(jnp.asarray(x), jnp.asarray(True), capacity))


@rule("concatenate", note="stays sparse; every element of a dense operand is stored.")
def concatenate(call: Call) -> Any:
    if (
        is_dynamic(call.options.arrays)
        or call.options.axis is None
        or not call.uses_only("axis", "dtype")
    ):
        return NotImplemented
    result = call.abstract()
    assembly.check_matrix(result.shape, str(call))
    axis = call.options.one_axis(result.ndim)
    parts = [np.astype(_stored(x, str(call)), result.dtype) for x in call.operands]
    if axis < result.ndim - 2:
        capacity = max(x.capacity for x in parts)
        parts = [x.with_capacity(capacity) for x in parts]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)
    unsorted = [x._unsorted() for x in parts]
    return DynamicArray._new(*_joined(unsorted, axis - result.ndim, result.shape[-2:]))


extend.derive(DynamicArray, "transpose", "diagonal")
rule(
    *("expand_dims", "squeeze", "atleast_1d", "atleast_2d", "stack", "hstack", "vstack", "block"),
    note="goes through ``reshape`` and ``concatenate``.",
)(extend.derived)
