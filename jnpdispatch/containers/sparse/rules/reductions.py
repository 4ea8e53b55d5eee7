"""Reductions: sort the entries into groups on the host, for ``reducers.py``."""

import contextvars
import math
from typing import Any

import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import reducers
from ..array import SparseArray, is_sparse
from ..coordinates import Indices
from ..kernels import host, segments, sums
from ..kernels.moves import take
from ..pattern import Pattern
from ..plan.groups import Groups
from ..plan.matrices import as_scipy, suits_scipy
from .operands import from_values, gather, sample, values
from .planned import composite, planned, rule

_disguised = contextvars.ContextVar[list[str] | None]("disguised", default=None)


class Sorted(reducers.Grouped):
    """An operand's values in the order of its groups."""

    def __init__(self, x: SparseArray, groups: Groups, mask: Any = None) -> None:
        self.groups, self.shape, self.axes, self.sizes = groups, x.shape, groups.axes, groups.sizes
        self.values = values(x) if groups.order is None else gather(x, groups.order)
        if mask is not None:
            self.mask, self.selected = mask, sample(mask, groups.entries.coords, len(self.values))

    def combine(self, name: str, values: Any, identity: Any) -> Any:
        return segments.reduce_runs(name, values, self.sizes, identity)

    def spread(self, per_group: Any) -> Any:
        return take(per_group, self.groups.ids)

    def positions(self, dtype: DTypeLike) -> tuple[Any, Any]:
        groups = self.groups
        return groups.entries.keys(self.axes).astype(dtype), groups.first_zero().astype(dtype)


def _plan(call: Call) -> Any:
    x = call.operands[0]
    if not is_sparse(x) or (axes := reducers.reduced_axes(call)) is None:
        return NotImplemented
    result = call.abstract()
    if x.ndim - len(axes) <= 1:
        call.check_dense(result.shape, result.dtype)
    elif not reducers.zero_for_empty_groups(call, math.prod(x.shape[axis] for axis in axes)):
        return NotImplemented
    is_plain = host.is_running() and call.name == "sum" and call.uses_only("axis", "keepdims")
    is_matrix = not x._batch and suits_scipy(x._pattern) and result.dtype.char in "fdFD"
    if is_plain and is_matrix and axes == (0,):
        return None  # sums of columns need no sorting
    return Groups(x._pattern, x._batch, axes, result.shape)


def _column_sums(x: SparseArray) -> Indices:
    def add_up(terms: Indices) -> Any:
        return as_scipy(x._pattern, terms, transposed=True) @ numpy.ones(len(x), terms.dtype)

    totals: Indices = sums.in_double(x._pattern.has_long_columns, add_up, values(x))
    return totals


def reduce(call: Call, groups: Groups | None) -> Any:
    result, x = call.abstract(), call.operands[0]
    if groups is None:
        per_group = _column_sums(x)
    else:
        per_group = reducers.per_group(call, Sorted(x, groups, call.options.where), result.dtype)
    if groups and groups.pattern is not None:
        return from_values(groups.pattern, per_group)
    if (disguised := _disguised.get()) is None or not result.shape:
        return per_group.reshape(result.shape)
    disguised.append(call.name)
    return from_values(Pattern.of_keys(numpy.arange(len(per_group)), result.shape), per_group)


def through_reductions(call: Call) -> Any:
    """Norms and the like. On the host, their steps see a dense vector as a sparse one with no gaps.

    Otherwise those steps would be plain ``jnp``, which compiles for each length.
    """
    if not host.is_running() or reducers.has_negative_order(call):
        return reducers.derived(call)  # a negative order has steps that do not keep zeros
    disguised: list[str] = []
    token = _disguised.set(disguised)
    try:
        result = extend.derived(call)
    finally:
        _disguised.reset(token)
    return np.to_dense(result) if disguised and is_sparse(result) else result


rule(*reducers.NAMES, note="counts unstored zeros; dense if at most one axis is left.")(
    planned(_plan, reduce)
)
extend.derive(SparseArray, "sum", wrap=lambda _: composite(through_reductions))
