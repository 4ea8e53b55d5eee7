"""Reductions: number each slot's group in the program, for ``reducers.py``."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call

from .. import reducers
from ..coordinates import Shape
from ..kernels import listings, segments, xla_listed
from ..kernels.products import total_by
from ..kernels.xla_listed import add_at, get, places
from . import products
from . import slots as kernels
from .array import DynamicArray, is_dynamic
from .elementwise import values_on
from .pytree import rule
from .slots import Slots, kernel


class Numbered(reducers.Grouped):
    """Every slot of the batch, with its group's number. An unused one's is out of range."""

    def __init__(self, slots: Slots, values: Any, axes: tuple[int, ...]) -> None:
        values = kernels.used(slots, values)
        self.slots, self.leaf, self.values = slots, values.shape, values.ravel()
        self.shape, self.axes = values.shape[:-2] + slots.shape, axes
        self.united: Slots | None = None  # the result's pattern, if it is sparse
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        if max(axes, default=-1) < len(self.shape) - 2:
            flat = [self.flat(indices)[None] for indices in slots.coords]
            self.united, ids = kernels.order(flat, slots.shape, values.size)
            self.count, self.ids = values.size, ids[0]
        else:
            self.count = math.prod(self.shape[axis] for axis in kept)
            self.ids = jnp.where(self.flat(slots.mask), self.keys(kept, jnp.int32), self.count)
        self.sizes = self.combine("sum", jnp.ones_like(self.ids), 0)

    def flat(self, by_slot: Any) -> Any:
        return jnp.broadcast_to(by_slot, self.leaf).ravel()

    def keys(self, axes: Any, dtype: DTypeLike) -> Any:
        """Each slot's row-major position over some axes."""
        keys, rank = jnp.zeros(self.leaf, dtype), len(self.shape) - 2
        for axis in axes:
            is_batch = axis < rank
            at = (
                lax.broadcasted_iota(dtype, self.leaf, axis)
                if is_batch
                else self.slots.listing[axis - rank]
            )
            keys = keys * self.shape[axis] + jnp.broadcast_to(at, self.leaf).astype(dtype)
        return keys.ravel()

    def combine(self, name: str, values: Any, identity: Any) -> Any:
        identity, rank = jnp.asarray(identity, values.dtype), len(self.shape) - 2
        if {rank, rank + 1} <= set(self.axes):  # a dense reduction is quicker, and more accurate
            values = jnp.where(self.ids < self.count, values, identity).reshape(self.leaf)
            values = jnp.moveaxis(values, self.axes, range(-len(self.axes), 0))
            values = values.reshape(self.count, math.prod(values.shape[-len(self.axes) :]))
            return segments.reduce_rows(
                name, jnp.pad(values, [(0, 0), (0, 1)], constant_values=identity)
            )
        start = jnp.full_like(values, identity, shape=self.count)
        if not (start.size and values.size):
            return start
        if name.startswith("nan") and jnp.issubdtype(values.dtype, jnp.inexact):
            is_number, worst = ~jnp.isnan(values), -math.inf if "max" in name else math.inf
            best = self.combine(name[3:], jnp.where(is_number, values, worst), worst)
            return jnp.where(self.combine("any", is_number, False), best, identity)
        if name == "sum":
            return self._sums(values)
        if name == "prod":
            return self._products(values, start)
        at = start.at[self.ids]
        return (at.max if name.endswith(("max", "any")) else at.min)(values, mode="drop")

    def _sums(self, values: Any) -> Any:
        if (lines := self._lines(values)) is None:
            return total_by(values, self.ids, self.count)
        one = jnp.ones((1, 1), values.dtype)
        return products.multiply(lines, values.reshape(self.leaf), one).ravel()

    def _lines(self, values: Any) -> Slots | None:
        """If the groups are rows or columns, a matrix of one column whose products are quicker."""
        rank, is_real = len(self.shape) - 2, jnp.issubdtype(values.dtype, jnp.floating)
        if not is_real or self.axes not in ((rank,), (rank + 1,)):
            return None
        slots = self.slots.T if self.axes == (rank,) else self.slots
        return Slots(slots.rows, jnp.zeros_like(slots.rows), slots.count, (slots.shape[0], 1))

    def _products(self, values: Any, start: Any) -> Any:
        """As a scan, since a scatter that multiplies has no derivative."""

        def step(left: Any, right: Any) -> Any:
            (left_ids, before), (ids, own) = left, right
            return ids, own * jnp.where(left_ids == ids, before, jnp.ones_like(before))

        order = jnp.argsort(self.ids)
        ids, running = lax.associative_scan(step, (self.ids[order], values[order]))
        is_last = ids != jnp.pad(ids[1:], (0, 1), constant_values=-1)
        return start.at[jnp.where(is_last, ids, self.count)].set(running, mode="drop")

    def spread(self, per_group: Any) -> Any:
        if (lines := self._lines(per_group)) is None:
            return get(per_group, self.ids)
        column = per_group.reshape(*self.shape[:-2], *lines.shape)
        return products.sampled(lines, column, jnp.ones((1, 1), per_group.dtype)).ravel()

    def positions(self, dtype: DTypeLike) -> tuple[Any, Any]:
        # A group of n entries lacks one of its first n + 1 positions. Each gets n flags in one row.
        positions, sizes, total = self.keys(self.axes, dtype), self.sizes, len(self.ids)
        starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        at = jnp.where(
            positions < self.spread(sizes), self.spread(starts) + positions.astype(jnp.int32), -1
        )
        is_stored = add_at(jnp.zeros_like(at, bool), at, jnp.ones_like(at, bool))
        owners, _, _ = xla_listed.ranges(starts, sizes, total, listings.owners)
        gaps, ranks = jnp.where(is_stored, self.count, owners), places(total) - get(starts, owners)
        first = sizes.at[gaps].min(ranks, mode="drop") if total and self.count else sizes
        return positions, first.astype(dtype)


def _reduce(call: Call) -> Any:
    x = call.operands[0]
    if not is_dynamic(x) or (axes := reducers.reduced_axes(call)) is None:
        return NotImplemented
    result, batch = call.abstract(), tuple(range(x.ndim - 2))
    if max(axes, default=-1) >= len(batch):
        call.check_dense(result.shape, result.dtype)
    elif axes != batch or not _stays_sparse(call, x.shape[:-2]):
        return NotImplemented
    groups = Numbered(*x._unsorted(), axes)
    if (mask := call.options.where) is not None:
        groups.mask, groups.selected = mask, groups.flat(values_on(groups.slots, mask, str(call)))
    per_group = reducers.per_group(call, groups, result.dtype)
    if groups.united is None:
        return per_group.reshape(result.shape)
    values = kernels.used(groups.united, per_group[None])
    return DynamicArray._new(groups.united, values.reshape(result.shape[:-2] + values.shape))


def _stays_sparse(call: Call, batch: Shape) -> bool:
    return call.options.where is None and reducers.zero_for_empty_groups(call, math.prod(batch))


rule(*reducers.NAMES, note="counts unstored zeros; sparse only over the whole batch.")(
    extend.compiled(_reduce)
)
extend.derive(DynamicArray, "sum", wrap=lambda _: reducers.derived)


@kernel("axes")
def softmax(slots: Slots, values: Any, axes: tuple[int, ...]) -> jax.Array:
    groups = Numbered(slots, values, axes)
    found: jax.Array = kernels.used(slots, reducers.softmax(groups).reshape(groups.leaf))
    return found
