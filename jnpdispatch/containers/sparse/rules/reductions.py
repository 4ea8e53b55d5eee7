"""Reductions: reduce each group's entries, then account for its unstored zeros."""

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, is_sparse
from ..assembly import is_host_zero
from ..kernels import host, segments
from ..kernels.moves import cast, is_nonzero, take
from ..pattern import Pattern
from ..plan.groups import Groups
from .operands import from_values, gather, sample, values
from .planned import composite, planned, rule

_OPTIONS = (
    "axis",
    "keepdims",
    "dtype",
    "initial",
    "where",
    "ddof",
    "correction",
    "mean",
    "promote_integers",
)
_disguised = contextvars.ContextVar[list[str] | None]("disguised", default=None)


class Grouped:
    """An operand's values in the order of its groups, and the call's mask at those."""

    def __init__(self, x: SparseArray, groups: Groups, mask: Any) -> None:
        self.groups, self.mask, self.shape = groups, mask, x.shape
        self.values = values(x) if groups.order is None else gather(x, groups.order)
        self.selected = (
            None if mask is None else sample(mask, groups.entries.coords, len(self.values))
        )

    def reduce(self, name: str, values: Any, identity: Any) -> Any:
        """One of jnp's reductions, of each group's selected values."""
        if self.selected is not None:
            values = _where(self.selected, values, identity)
        return segments.reduce_runs(name, values, self.groups.sizes, identity)

    def total(self, values: Any) -> Any:
        return self.reduce("sum", values, 0)

    def spread(self, per_group: Any) -> Any:
        return take(per_group, self.groups.ids)

    def counts(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """How many selected elements each group has, and how many of those are unstored."""
        xp, groups, shape = host.xp(), self.groups, self.shape
        if self.mask is None:
            length = float(groups.length)
            return xp.full(len(groups.sizes), length, dtype), xp.asarray(
                length - groups.sizes, dtype
            )
        exact = jnp.int32 if groups.length < 2**31 else jnp.float32
        lengths = (1,) * (len(shape) - np.ndim(self.mask)) + np.shape(self.mask)
        mask = self.mask if is_sparse(self.mask) else host.read(self.mask)
        repeats = math.prod(shape[axis] for axis in groups.axes if lengths[axis] == 1)
        total = mask.reshape(lengths).sum(groups.axes, exact)
        total = host.read(np.to_dense(total) if is_sparse(total) else total)
        total = total * numpy.asarray(repeats, exact)
        total = xp.broadcast_to(total, groups.sizes.shape)
        stored = self.total(xp.ones(len(self.values), exact))
        return total.astype(dtype), (total - stored).astype(dtype)

    def with_zero(self, name: str, values: Any, identity: Any, initial: Any = None) -> Any:
        """A reduction for which one zero does as well as many."""
        xp, stored = host.xp(), self.reduce(name, values, identity)
        zero = _where(self.has_zero(), xp.zeros((), stored.dtype), identity)
        return segments.reduce_rows(name, xp.stack([stored, zero], 1), initial)

    def has_zero(self) -> Any:
        return self.counts(jnp.float32)[1] > 0


def _where(condition: Any, values: Any, fill: Any) -> Any:
    xp = host.xp()
    return xp.where(condition, values, xp.asarray(fill, values.dtype))


def _identity(name: str, dtype: DTypeLike) -> Any:
    is_max = "max" in name
    if dtype == bool:
        return not is_max
    if jnp.issubdtype(dtype, jnp.integer):
        return numpy.asarray(jnp.iinfo(dtype).min if is_max else jnp.iinfo(dtype).max, dtype)
    return math.nan if name.startswith("nan") else -math.inf if is_max else math.inf


def _without_nan(call: Call, values: Any, fill: int) -> Any:
    return _where(~host.xp().isnan(values), values, fill) if call.name.startswith("nan") else values


def _sum(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    values = (
        is_nonzero(x.values) if call.name == "count_nonzero" else _without_nan(call, x.values, 0)
    )
    total, initial = x.total(cast(values, accumulator(dtype))), call.options.initial
    return total if initial is None else total + cast(host.read(initial), total.dtype)


def _product(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    xp, values = host.xp(), cast(_without_nan(call, x.values, 1), accumulator(dtype))
    # Multiplying by the zero first keeps an overflow from turning it into NaN.
    values = xp.where(x.spread(x.has_zero()), values * xp.zeros((), values.dtype), values)
    return x.with_zero("prod", values, 1, call.options.initial)


def _extreme(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    return x.with_zero(call.name, x.values, _identity(call.name, dtype), call.options.initial)


def _truth(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    return x.with_zero(call.name, is_nonzero(x.values), call.name == "all")


def _position(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    xp, groups, beyond = host.xp(), x.groups, jnp.iinfo(dtype).max
    if groups.length > beyond:
        raise call.error(
            f"a position among {groups.length} elements does not fit in {dtype}. Pass an axis, or "
            "enable jax_enable_x64.",
            OverflowError,
        )
    name, values = call.name.replace("arg", ""), x.values
    with jax.debug_nans(False):  # here NaN only marks a group with no number
        best = x.with_zero(name, values, _identity(name, values.dtype))
        wins = values == x.spread(best)
    if not name.startswith("nan"):
        wins |= xp.isnan(values)
    positions = _where(wins, groups.entries.keys(groups.axes).astype(dtype), beyond)
    zero = _where(x.has_zero() & (best == 0), groups.first_zero().astype(dtype), beyond)
    first = xp.minimum(x.reduce("min", positions, beyond), zero)
    return _where(first != beyond, first, -1)


def _moments(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    xp, is_mean = host.xp(), call.name.endswith("mean")
    keeps_complex = not is_mean and jnp.issubdtype(x.values.dtype, jnp.complexfloating)
    wide = x.values.dtype if keeps_complex else accumulator(dtype)
    real = jnp.finfo(wide).dtype
    values = cast(x.values, wide)
    skipped = xp.isnan(values) & call.name.startswith("nan")
    values = _where(~skipped, values, 0)
    count, unstored = x.counts(real)
    if call.name.startswith("nan"):
        count = count - x.total(skipped.astype(real))
    if call.options.mean is None:
        mean = x.total(values) / count.astype(wide)
    else:
        mean = cast(xp.broadcast_to(host.read(call.options.mean).ravel(), count.shape), wide)
    if is_mean:
        return mean

    def square(z: Any) -> Any:
        return xp.real(z * xp.conj(z))

    squares = x.total(square(_where(~skipped, values - x.spread(mean), 0)))
    squares += unstored * square(_where(unstored > 0, mean, 0))
    variance = squares / host.each(functools.partial(extend.degrees_of_freedom, call), count)
    return xp.sqrt(variance) if call.name.endswith("std") else variance


_REDUCERS: dict[str, Callable[[Call, Grouped, Any], Any]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), _sum),
    **dict.fromkeys(("prod", "nanprod"), _product),
    **dict.fromkeys(("max", "min", "nanmax", "nanmin"), _extreme),
    **dict.fromkeys(("any", "all"), _truth),
    **dict.fromkeys(("argmax", "argmin", "nanargmax", "nanargmin"), _position),
    **dict.fromkeys(("mean", "nanmean", "var", "nanvar", "std", "nanstd"), _moments),
}


def _zero_for_empty_groups(call: Call, length: int) -> bool:
    """Whether a group of nothing but unstored zeros gives zero, as a sparse result needs."""
    if call.options.initial is not None and not is_host_zero(call.options.initial):
        return False
    if _REDUCERS[call.name] is _sum:
        return True
    ddof = call.options.correction or call.options.ddof or 0
    plain = call.options.where is None and call.options.mean is None
    return plain and isinstance(ddof, int | float) and length > max(ddof, 0)


def _plan(call: Call) -> Any:
    x, reducer = call.operands[0], _REDUCERS[call.name]
    if not is_sparse(x) or not call.uses_only(*_OPTIONS):
        return NotImplemented
    result = call.abstract()
    axes = tuple(sorted(call.options.all_axes(x.ndim)))
    if reducer is _moments and not jnp.issubdtype(result.dtype, jnp.inexact):
        return NotImplemented
    if (mean := call.options.mean) is not None:
        lengths = (1,) * (x.ndim - np.ndim(mean)) + np.shape(mean)
        if is_sparse(mean) or any(lengths[axis] != 1 for axis in axes):
            return NotImplemented
    if x.ndim - len(axes) <= 1:
        call.check_dense(result.shape, result.dtype)
    elif not _zero_for_empty_groups(call, math.prod(x.shape[axis] for axis in axes)):
        return NotImplemented
    return Groups(x._pattern, x._batch, axes, result.shape)


def reduce(call: Call, groups: Groups) -> Any:
    result, x = call.abstract(), Grouped(call.operands[0], groups, call.options.where)
    per_group = cast(_REDUCERS[call.name](call, x, result.dtype), result.dtype)
    if groups.pattern is not None:
        return from_values(groups.pattern, per_group)
    if (disguised := _disguised.get()) is None or not result.shape:
        return per_group.reshape(result.shape)
    disguised.append(call.name)
    return from_values(Pattern.of_keys(numpy.arange(len(per_group)), result.shape), per_group)


def through_reductions(call: Call) -> Any:
    """Norms and the like. On the host, their steps see a dense vector as a sparse one with no gaps.

    Otherwise those steps would be plain ``jnp``, which compiles for each length.
    """
    order = call.options.ord
    if not host.is_running() or (isinstance(order, int | float) and -math.inf < order < 0):
        return extend.derived(call)  # a negative order has steps that do not keep zeros
    disguised: list[str] = []
    token = _disguised.set(disguised)
    try:
        result = extend.derived(call)
    finally:
        _disguised.reset(token)
    return np.to_dense(result) if disguised and is_sparse(result) else result


rule(*_REDUCERS, note="counts unstored zeros; dense if at most one axis is left.")(
    planned(_plan, reduce)
)
extend.derive(SparseArray, "sum", wrap=lambda _: composite(through_reductions))
