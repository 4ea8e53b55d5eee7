"""``A.at[index]``: the pattern grows by the entries that an update can make nonzero."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import vanishing
from ..array import is_sparse
from ..assembly import concrete, is_host_zero
from ..coordinates import Indices, locate
from ..kernels import host, moves
from ..pattern import Pattern
from ..plan.entries import Entries
from ..plan.selection import Selection
from ..plan.supports import union
from .indexing import host_index, read_items
from .operands import entries, from_values, gather, sample, values
from .planned import on_host, planned, rule


class _Update(NamedTuple):
    shape: tuple[int, ...]  # of what the index selects
    pattern: Pattern
    kept: Indices | None  # each entry's old one, or -1. None if the pattern stays as it is
    at: Indices  # the entries that are written
    given: Entries  # and where in the update their values are


def _plan(call: Call, is_zero: bool) -> _Update:
    x, method, items = call.options.array, call.options.method, read_items(call)
    if items is None or method == "apply":
        return NotImplemented  # type: ignore[no-any-return]
    for item in items:
        if isinstance(item, jax.core.Tracer):
            concrete(item, str(call), "an index that is written to")
    selection = Selection(items, x.shape, clamp=False)
    given = extend.checked_update(call, selection.shape)
    reached = selection.read(selection.candidates(x._pattern, x._batch))
    if method == "divide" and vanishing.may_have_gaps(given):
        return NotImplemented  # type: ignore[no-any-return]
    if method in ("multiply", "divide"):
        return _Update(selection.shape, x._pattern, None, reached.source, reached)
    skips_zeros = method in ("set", "add", "subtract")
    if is_sparse(given) and not skips_zeros:
        return NotImplemented  # type: ignore[no-any-return]
    if is_zero and skips_zeros:
        written = Entries.of([numpy.zeros(0, int)] * x.ndim, x.shape, 0)
    else:
        if not is_sparse(given):
            call.check_dense(selection.shape, x.dtype)
        written = selection.write(entries(given).broadcast_to(selection.shape))
    mine = entries(x)
    pattern = union([mine, written], x.shape)
    if method == "set":
        mine.source[reached.source] = -1
    kept = mine.find(pattern.coords, pattern.nnz)
    return _Update(selection.shape, pattern, kept, locate(written.keys(), pattern.keys), written)


def _update(call: Call, plan: _Update) -> Any:
    x, method, given = (
        call.options.array,
        call.options.method,
        extend.checked_update(call, plan.shape),
    )
    promoted = np.result_type(x, given)
    if plan.kept is None:
        factors = sample(given, plan.given.coords, plan.given.nnz)
        scaled = moves.update(values(x), plan.at, method, factors, promoted)
        return from_values(plan.pattern, scaled.reshape(*x._batch, x.nnz))
    new = gather(given, plan.given.source)
    return from_values(
        plan.pattern, moves.update(gather(x, plan.kept), plan.at, method, new, promoted)
    )


_PLANNED = {
    is_zero: planned(functools.partial(_plan, is_zero=is_zero), _update, trace_scalars=not is_zero)
    for is_zero in (False, True)
}


@rule(extend.update_at, note="stays sparse, and gains the entries that are written.")
def update(call: Call) -> Any:
    return _PLANNED[is_host_zero(call.options.values)](host_index(call))


def _repeated(values: Any, count: int) -> Any:
    if not np.ndim(values):
        return values
    values = np.to_dense(values)
    if values.weak_type or not (where := host.placement([values])):
        return jnp.resize(values, (count,))
    return on_host(where, lambda: numpy.resize(values, count))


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
