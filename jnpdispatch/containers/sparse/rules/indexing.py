"""``A[index]``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, is_sparse
from ..assembly import concrete
from ..kernels import host, leaves
from ..kernels.moves import as_index, take
from ..plan.entries import Arrangement, Entries
from ..plan.selection import Selection
from .operands import arranged, entries, from_values, scattered, values
from .planned import planned, rule

HINTS = ("indices_are_sorted", "unique_indices")


def host_index(call: Call) -> Call:
    """The call with sparse masks replaced by their positions, which compiling would trace."""
    index = call.options.index
    items = index if isinstance(index, tuple) else (index,)
    if not any(map(is_sparse, items)):
        return call
    for item in filter(is_sparse, items):
        concrete(item.values, str(call), "a mask (use np.where)")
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


def _plan(call: Call) -> Arrangement | Entries | None:
    """The result's entries. None where the index is traced, or only picks from the batch."""
    x, items = call.options.array, read_items(call)
    if items is None:
        return NotImplemented  # type: ignore[no-any-return]
    if any(isinstance(item, jax.core.Tracer) for item in items) or _is_batch_only(x, items):
        return None
    selection = Selection(items, x.shape, clamp=True)
    if part := selection.as_submatrix(x._pattern):
        return part
    found = selection.read(selection.candidates(x._pattern, x._batch))
    return found.arrange() if found.shape else found


def _read(call: Call, plan: Arrangement | Entries | None) -> Any:
    x = call.options.array
    if plan is not None:
        return arranged(x, plan) if isinstance(plan, Arrangement) else scattered(x, plan)
    items = extend.expand_index(call.options.index, x.shape)
    return _from_batch(x, items[0]) if _is_batch_only(x, items) else _at_traced(call, x, items)


def _is_batch_only(x: SparseArray, items: list[Any]) -> bool:
    return (
        bool(x._batch)
        and isinstance(items[0], int | slice | numpy.ndarray)
        and all(
            item is ... or (isinstance(item, slice) and item == slice(None)) for item in items[1:]
        )
    )


def _from_batch(x: SparseArray, item: Any) -> SparseArray:
    if not host.is_running():
        return SparseArray._new(x._pattern, x._leaf[item])
    selection = Selection([item], x.shape[:1], clamp=True)
    chosen = numpy.arange(len(x))[item] if isinstance(item, slice) else selection.arrays[0]
    return from_values(x._pattern, take(leaves.unpack(*x._upright()), chosen))


def _at_traced(call: Call, x: SparseArray, items: list[Any]) -> Any:
    """Every entry is read as if it were at index 0, and those that are not hit add zero."""
    found, hits = entries(x), []
    axes = [i for i, item in enumerate(items) if item is not None and item is not ...]
    for axis, i in enumerate(axes):
        if isinstance(items[i], jax.core.Tracer):
            length = x.shape[axis]
            at = items[i].astype(int)
            at = jnp.clip(jnp.where(at < 0, at + length, at), 0, length - 1)
            hits.append(as_index(found.coords[axis], length) == at)
            found, items[i] = found.moved(axis, numpy.zeros(found.nnz, numpy.int64), length), 0
    found = Selection(items, x.shape, clamp=True).read(found)
    call.check_dense(found.shape, x.dtype)
    return scattered(jnp.where(jnp.stack(hits).all(0), values(x), jnp.zeros((), x.dtype)), found)


_get = planned(_plan, _read)


@rule(extend.getitem, note="sparse for concrete indices; dense for a traced integer.")
def get(call: Call) -> Any:
    return _get(host_index(call))
