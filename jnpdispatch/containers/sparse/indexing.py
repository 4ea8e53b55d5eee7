"""Indexing: which entries an index reaches, and where in the result they go."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray, entries, from_entries, planned
from .assembly import concrete
from .coordinates import Coords, Indices, Shape, every_position, join, linearize
from .device import as_index
from .elementwise import is_sparse, rule
from .entries import Entries

HINTS = ("indices_are_sorted", "unique_indices")


class Selection:
    """A concrete index, as a relation between positions in an array and in the indexed result.

    As in JAX, an index out of range is clamped when reading, and reaches nothing when writing.
    """

    def __init__(self, items: list[Any], shape: Shape, clamp: bool) -> None:
        self.source_shape = shape
        is_advanced = [isinstance(item, int | numpy.ndarray) for item in items]
        try:
            block = numpy.broadcast_shapes(
                *(numpy.shape(i) for i, a in zip(items, is_advanced, strict=True) if a)
            )
        except ValueError as error:
            raise IndexError(f"The index arrays cannot be broadcast together: {error}") from None
        places = numpy.flatnonzero(is_advanced)
        together = len(places) and places[-1] - places[0] + 1 == len(places)
        before = sum(item is not ... for item in items[: places[0]]) if together else 0
        self.block_axes = range(before, before + len(block))
        self.arrays: dict[int, Indices] = {}  # by the array's axis; each has the block's rank
        self.slices: dict[
            int, tuple[int, range]
        ] = {}  # by the array's axis: the result's, and steps
        lengths, axis = [], 0
        for item, advanced in zip(items, is_advanced, strict=True):
            if item is None:
                lengths.append(1)
            elif advanced:
                self.arrays[axis] = self._normalized(item, shape[axis], len(block), clamp)
            elif item is not ...:
                steps = range(shape[axis])[item]
                self.slices[axis] = len(lengths) + len(block) * (len(lengths) >= before), steps
                lengths.append(len(steps))
            axis += item is not None and item is not ...
        self.shape = (*lengths[:before], *block, *lengths[before:])

    @staticmethod
    def _normalized(item: Any, length: int, ndim: int, clamp: bool) -> Indices:
        array = numpy.array(item, numpy.int64, ndmin=ndim)
        if clamp and array.size and not length:
            raise IndexError("Cannot index into an axis of length zero.")
        array = numpy.where(array < 0, array + length, array)
        return array.clip(0, length - 1) if clamp else array

    def read(self, x: Entries) -> Entries:
        """The entries that the index reaches, at their places in the result."""
        for axis, (_, steps) in self.slices.items():
            place, remainder = numpy.divmod(x.coords[axis] - steps.start, steps.step)
            x = x.moved(axis, place, len(steps)).select(
                (remainder == 0) & (place >= 0) & (place < len(steps))
            )
        known: dict[int, Indices] = {}
        # Arrays of one shape are matched together, so an outer index is never spelt out in full.
        for shape in sorted({array.shape for array in self.arrays.values()}, key=math.prod):
            axes = [axis for axis, array in self.arrays.items() if array.shape == shape]
            wanted = [self.arrays[axis].ravel() for axis in axes]
            lengths = [self.source_shape[axis] for axis in axes]
            valid = numpy.logical_and.reduce(
                [(w >= 0) & (w < n) for w, n in zip(wanted, lengths, strict=True)]
            )
            varying = {
                to: c
                for to, c, n in zip(self.block_axes, every_position(shape), shape, strict=True)
                if n != 1
            }
            common = [to for to in varying if to in known]
            lengths += [self.shape[to] for to in common]
            mine = linearize(
                [*(x.coords[a] for a in axes), *(known[to] for to in common)], lengths, x.nnz
            )
            theirs = linearize([*wanted, *(varying[to] for to in common)], lengths, len(valid))
            chosen, matches = join(mine, numpy.where(valid, theirs, -1))
            x = x.select(chosen)
            known = {to: c[chosen] for to, c in known.items()} | {
                to: c[matches] for to, c in varying.items()
            }
        known |= {to: x.coords[axis] for axis, (to, _) in self.slices.items()}
        zeros = numpy.zeros(x.nnz, numpy.int64)
        return x._replace(
            shape=self.shape, coords=[known.get(to, zeros) for to in range(len(self.shape))]
        )

    def write(self, x: Entries) -> Entries:
        """Entries of the result's shape, at the places in the array that they stand for."""
        coords: dict[int, Indices] = {
            axis: steps.start + steps.step * x.coords[to]
            for axis, (to, steps) in self.slices.items()
        }
        block = tuple(self.shape[to] for to in self.block_axes)
        for axis, array in self.arrays.items():
            at = numpy.broadcast_to(array, block)[tuple(x.coords[to] for to in self.block_axes)]
            coords[axis] = numpy.broadcast_to(at, (x.nnz,))
        valid = numpy.ones(x.nnz, bool)
        for axis, length in enumerate(self.source_shape):
            valid &= (coords[axis] >= 0) & (coords[axis] < length)
        moved: Coords = [coords[axis] for axis in sorted(coords)]
        return x._replace(shape=self.source_shape, coords=moved).select(valid)


def host_index(call: Call) -> Call:
    """The call with sparse masks replaced by their positions, which compiling would trace."""
    index = call.options.index
    items = index if isinstance(index, tuple) else (index,)
    if not any(map(is_sparse, items)):
        return call
    for item in filter(is_sparse, items):
        concrete(item._leaf, str(call), "a mask (use np.where)")
    return call.with_arguments(
        index=tuple(extend.expand_index(index, np.shape(call.options.array)))
    )


def read_items(call: Call) -> list[Any] | None:
    """The expanded index, or None for the rare forms that are left to JAX."""
    x, index = call.options.array, call.options.index
    if not is_sparse(x) or not call.uses_only(*HINTS, "values"):
        return None
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, jax.core.Tracer) and item.ndim:
            concrete(item, str(call), "an index array")
    items = extend.expand_index(index, x.shape)
    return None if any(isinstance(item, bool | extend.DynamicSlice) for item in items) else items


@planned
def _get(call: Call) -> Any:
    x, items = call.options.array, read_items(call)
    if items is None:
        return NotImplemented
    if x._batch and _is_batch_only(items):
        return SparseArray._new(x._pattern, x._leaf[items[0]])
    found, hits = entries(x), []
    axes = [i for i, item in enumerate(items) if item is not None and item is not ...]
    for axis, i in enumerate(axes):
        if isinstance(items[i], jax.core.Tracer):
            # Every entry is read as if it were at index 0, and those that are not hit add zero.
            length = x.shape[axis]
            at = items[i].astype(int)
            at = jnp.clip(jnp.where(at < 0, at + length, at), 0, length - 1)
            hits.append(as_index(found.coords[axis], length) == at)
            found, items[i] = found.moved(axis, numpy.zeros(found.nnz, numpy.int64), length), 0
    if hits:
        values = jnp.where(jnp.stack(hits).all(0), found.values, jnp.zeros((), x.dtype))
        found = Entries.of(values, found.coords, found.shape)
    found = Selection(items, x.shape, clamp=True).read(found)
    if hits or not found.shape:
        call.check_dense(found.shape, x.dtype)
        return found.to_dense()
    return from_entries(found)


def _is_batch_only(items: list[Any]) -> bool:
    first, *rest = items
    indexes_first = (
        first is not None and first is not ... and not isinstance(first, jax.core.Tracer)
    )
    return indexes_first and all(
        item is ... or (isinstance(item, slice) and item == slice(None)) for item in rest
    )


@rule(extend.getitem, note="sparse for concrete indices; dense for a traced integer.")
def get(call: Call) -> Any:
    return _get(host_index(call))
