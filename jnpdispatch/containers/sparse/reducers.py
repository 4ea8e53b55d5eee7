"""Reductions of both sparse types: reduce each group's entries, then account for its zeros."""

import abc
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from .assembly import is_host_zero
from .coordinates import Shape
from .kernels import host, segments
from .kernels.moves import cast, is_nonzero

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


class Grouped(abc.ABC):
    """An operand's entries, each in the group of the element of the result that it goes to."""

    shape: Shape  # the operand's
    axes: tuple[int, ...]  # those that are reduced
    values: Any  # by entry
    sizes: Any  # by group
    mask: Any = None  # the call's
    selected: Any = None  # the mask, by entry

    @abc.abstractmethod
    def combine(self, name: str, values: Any, identity: Any) -> Any:
        """One of jnp's reductions, of each group's values."""

    @abc.abstractmethod
    def spread(self, per_group: Any) -> Any: ...

    @abc.abstractmethod
    def positions(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """The position in its group of each entry, and of each group's first unstored element."""

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def reduce(self, name: str, values: Any, identity: Any) -> Any:
        if self.selected is not None:
            values = _where(self.selected, values, identity)
        return self.combine(name, values, identity)

    def total(self, values: Any) -> Any:
        return self.reduce("sum", values, 0)

    def counts(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """How many selected elements each group has, and how many of those are unstored."""
        xp, shape, length = host.xp(), self.shape, self.length
        if self.mask is None:
            unstored = (length if length < 2**31 else float(length)) - self.sizes
            return xp.full(len(self.sizes), float(length), dtype), xp.asarray(unstored, dtype)
        exact = jnp.int32 if length < 2**31 else jnp.float32
        lengths = (1,) * (len(shape) - np.ndim(self.mask)) + np.shape(self.mask)
        mask = self.mask if extend.is_container(self.mask) else host.read(self.mask)
        repeats = math.prod(shape[axis] for axis in self.axes if lengths[axis] == 1)
        total = mask.reshape(lengths).sum(self.axes, exact)
        total = host.read(np.to_dense(total) if extend.is_container(total) else total)
        kept = [n for axis, n in enumerate(shape) if axis not in self.axes]
        total = xp.broadcast_to(total * numpy.asarray(repeats, exact), kept).ravel()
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
    xp, beyond = host.xp(), jnp.iinfo(dtype).max
    if x.length > beyond:
        raise call.error(
            f"a position among {x.length} elements does not fit in {dtype}. Pass an axis, or "
            "enable jax_enable_x64.",
            OverflowError,
        )
    name, values = call.name.replace("arg", ""), x.values
    with jax.debug_nans(False):  # here NaN only marks a group with no number
        best = x.with_zero(name, values, _identity(name, values.dtype))
        wins = values == x.spread(best)
    if not name.startswith("nan"):
        wins |= xp.isnan(values)
    positions, first_zero = x.positions(dtype)
    zero = _where(x.has_zero() & (best == 0), first_zero, beyond)
    first = xp.minimum(x.reduce("min", _where(wins, positions, beyond), beyond), zero)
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


def zero_for_empty_groups(call: Call, length: int) -> bool:
    """Whether a group of nothing but unstored zeros gives zero, as a sparse result needs."""
    if call.options.initial is not None and not is_host_zero(call.options.initial):
        return False
    if _REDUCERS[call.name] is _sum:
        return True
    ddof = call.options.correction or call.options.ddof or 0
    plain = call.options.where is None and call.options.mean is None
    return plain and isinstance(ddof, int | float) and length > max(ddof, 0)


NAMES = tuple(_REDUCERS)


def reduced_axes(call: Call) -> tuple[int, ...] | None:
    """In order, or None for a call that is left to the dense form."""
    if not call.uses_only(*_OPTIONS):
        return None
    result, ndim = call.abstract(), call.operands[0].ndim
    axes = tuple(sorted(call.options.all_axes(ndim)))
    if _REDUCERS[call.name] is _moments and not jnp.issubdtype(result.dtype, jnp.inexact):
        return None
    if (mean := call.options.mean) is not None:
        lengths = (1,) * (ndim - np.ndim(mean)) + np.shape(mean)
        if extend.is_container(mean) or any(lengths[axis] != 1 for axis in axes):
            return None
    return axes


def per_group(call: Call, x: Grouped, dtype: DTypeLike) -> Any:
    return cast(_REDUCERS[call.name](call, x, dtype), dtype)


def softmax(x: Grouped) -> Any:
    """Of each group's entries alone."""
    dtype = x.values.dtype
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(dtype, 1.0)
    values = cast(x.values, accumulator(dtype))
    fixed = values if host.is_running() else jax.lax.stop_gradient(values)
    weights = host.each(jnp.exp, values - x.spread(x.reduce("max", fixed, -math.inf)))
    totals = x.spread(x.total(weights))
    return cast(weights / _where(totals != 0, totals, 1), dtype)  # an unused slot's total is zero


def has_negative_order(call: Call) -> bool:
    order = call.options.ord
    return isinstance(order, numbers.Real) and -math.inf < float(order) < 0


def derived(call: Call) -> Any:
    """``extend.derived``, but for a vector norm of negative order, where it would densify."""
    if not has_negative_order(call) or call.name == "linalg.matrix_norm":
        return extend.derived(call)
    (x,), order = call.operands, float(call.get("ord"))
    if call.name == "linalg.norm" and len(call.options.all_axes(x.ndim)) != 1:
        return extend.derived(call)
    size = np.abs(x.astype(jax.eval_shape(jnp.mean, jax.ShapeDtypeStruct((1,), x.dtype)).dtype))
    powers = size.map(lambda v: jnp.where(v == 0, 0, jnp.where(v == 0, 1, v) ** order))
    over: dict[str, Any] = {"axis": call.options.axis, "keepdims": call.options.keepdims}
    has_zero = np.min(size, initial=1, **over) == 0
    return np.where(has_zero, 0, np.power(np.sum(powers, **over), 1 / order))
