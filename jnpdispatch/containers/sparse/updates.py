"""``A.at[index]``: the pattern grows by the entries that an update can make nonzero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray, entries, planned
from .assembly import concrete
from .construct import sample_dense, zeros
from .coordinates import locate
from .elementwise import is_host_zero, is_sparse, rule, union
from .entries import Entries
from .indexing import Selection, host_index, read_items


def _update(call: Call, is_zero: bool = False) -> Any:
    x, method, items = call.options.array, call.options.method, read_items(call)
    if items is None or method == "apply":
        return NotImplemented
    for item in items:
        if isinstance(item, jax.core.Tracer):
            concrete(item, str(call), "an index that is written to")
    selection = Selection(items, x.shape, clamp=False)
    given = extend.checked_update(call, selection.shape)
    given = given if is_sparse(given) else jnp.asarray(given)
    mine = entries(x)
    # The stored entries that the index reaches. Their source is their number among the entries.
    reached = selection.read(mine._replace(source=numpy.arange(mine.nnz)))
    values = mine.values
    if method in ("multiply", "divide"):
        at = reached.coords, reached.nnz
        factors = entries(given).sample(*at) if is_sparse(given) else sample_dense(given, *at)
        scaled = _scatter(values, reached.source, method, factors).reshape(*x._batch, x.nnz)
        return x._new(x._pattern, x._pattern.pack(scaled))
    skips_zeros = method in ("set", "add", "subtract")
    if is_sparse(given) and not skips_zeros:
        return NotImplemented
    if is_zero and skips_zeros:
        given = zeros(selection.shape, x.dtype)
    elif not is_sparse(given):
        call.check_dense(selection.shape, x.dtype)
    written = selection.write(entries(given).broadcast_to(selection.shape))
    if method == "set":
        values = _scatter(values, numpy.unique(reached.source), "set", jnp.zeros((), x.dtype))
    pattern = union([mine, written], x.shape)
    values = Entries.of(values, mine.coords, mine.shape).sample(pattern.coords, pattern.nnz)
    values = _scatter(values, locate(written.keys(), pattern.keys), method, written.values)
    return SparseArray._new(pattern, pattern.pack(values))


def _scatter(values: Any, at: Any, method: str, updates: Any) -> Any:
    if not len(at):
        return values
    is_unique = len(numpy.unique(at)) == len(at)  # multiplying has a derivative only then
    return getattr(values.at[at], method)(updates, unique_indices=is_unique)


def _update_with_zero(call: Call) -> Any:
    return _update(call, is_zero=True)


_PLANNED = {False: planned(_update, trace_scalars=True), True: planned(_update_with_zero)}


@rule(extend.update_at, note="stays sparse, and gains the entries that are written.")
def update(call: Call) -> Any:
    return _PLANNED[is_host_zero(call.options.values)](host_index(call))


def _repeated(values: Any, count: int) -> Any:
    return jnp.resize(np.to_dense(values), (count,)) if np.ndim(values) else values


def _is_known(call: Call) -> bool:
    """Whether the target is sparse, and the places that are written are on the host."""
    pairs = zip(call.operands, call.roles, strict=True)
    indices = [x for x, role in pairs if role is extend.INDEX]
    return is_sparse(call.operands[0]) and not any(
        extend.is_container(x) or isinstance(x, jax.core.Tracer) for x in indices
    )


@rule("fill_diagonal", "put", "put_along_axis", note="stays sparse, for concrete indices.")
def write(call: Call) -> Any:
    if not _is_known(call) or not call.uses_only("inplace", "axis", "mode"):
        return NotImplemented
    call.abstract()
    x, *indices, values = call.operands
    if call.name == "fill_diagonal":
        count = min(x.shape)
        return x.at[(numpy.arange(count),) * x.ndim].set(_repeated(values, count))
    at, mode = numpy.asarray(indices[0]), call.options.mode
    if not (x.size and at.size and np.size(values)):
        return x
    if call.name == "put":
        at = at.ravel().astype(numpy.int64)
        at = at % x.size if mode == "wrap" else at.clip(0, x.size - 1) if mode == "clip" else at
        # jnp.put moves an index that is out of range to the nearest end.
        at = at.clip(-x.size, x.size - 1)
        return x.ravel().at[at].set(_repeated(values, len(at))).reshape(x.shape)
    if mode is not None:
        return NotImplemented
    if call.options.axis is None:
        return x.ravel().at[at].set(values).reshape(x.shape)
    axis = call.options.one_axis(x.ndim)
    grid = list(numpy.indices([1 if i == axis else n for i, n in enumerate(x.shape)], sparse=True))
    grid[axis] = at
    return x.at[tuple(grid)].set(values)
