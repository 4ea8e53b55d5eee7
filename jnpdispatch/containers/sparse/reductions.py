"""Reductions: reduce each group's entries, then account for its unstored zeros."""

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

from .array import SparseArray, entries, from_entries, planned
from .construct import sample_dense
from .coordinates import Indices, group
from .device import take, take_or
from .elementwise import is_host_zero, is_sparse, rule
from .entries import Entries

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


class Groups:
    """An array's entries, sorted by the element of the result that they go to.

    A dense result has a group for every element. A sparse one has only those with entries.
    """

    def __init__(self, x: SparseArray, axes: tuple[int, ...], mask: Any) -> None:
        self.axes, self.mask = axes, mask
        self.kept = [axis for axis in range(x.ndim) if axis not in axes]
        self.is_dense = len(self.kept) <= 1
        self.length = math.prod(x.shape[axis] for axis in axes)
        unsorted = entries(x)
        keys = unsorted.keys(self.kept)
        order, self.firsts = group(keys)
        self.entries = unsorted.select(order)
        if self.is_dense:
            count = math.prod(x.shape[axis] for axis in self.kept)
            self.sizes = numpy.bincount(keys.astype(numpy.int64), minlength=count)
        else:
            self.sizes = numpy.diff(self.firsts, append=len(keys))
        self.starts = numpy.cumsum(self.sizes) - self.sizes
        self.ids = numpy.arange(len(self.sizes)).repeat(self.sizes)
        self.values = self.entries.values
        self.selected = None if mask is None else self._at_entries(mask)

    def _at_entries(self, x: Any) -> Any:
        where = self.entries.coords, self.entries.nnz
        return entries(x).sample(*where) if is_sparse(x) else sample_dense(x, *where)

    def reduce(self, reduction: Callable[..., Any], values: jax.Array, identity: Any) -> Any:
        """Apply one of jnp's reductions to each group's selected values.

        Groups of about one size are padded into a matrix. Unlike a scatter, that is as accurate
        and as differentiable as the dense reduction.
        """
        if self.selected is not None:
            values = jnp.where(self.selected, values, jnp.asarray(identity, values.dtype))
        levels = numpy.searchsorted(4 ** numpy.arange(31), self.sizes)
        results = [
            jnp.zeros(0, jax.eval_shape(reduction, jax.ShapeDtypeStruct((1,), values.dtype)).dtype)
        ]
        for level in numpy.unique(levels):
            sizes, starts = self.sizes[levels == level, None], self.starts[levels == level, None]
            steps = numpy.arange(max(sizes.max(), 1))
            results.append(
                reduction(
                    take_or(values, numpy.where(steps < sizes, starts + steps, -1), identity),
                    axis=1,
                )
            )
        return take(jnp.concatenate(results), numpy.argsort(numpy.argsort(levels, kind="stable")))

    def total(self, values: jax.Array) -> Any:
        return self.reduce(lambda v, axis=None: jnp.sum(v, axis, v.dtype), values, 0)

    def counts(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """How many selected elements each group has, and how many of those are unstored."""
        if self.mask is None:
            unstored = float(self.length) - self.sizes
            return jnp.full(len(self.sizes), float(self.length), dtype), jnp.asarray(
                unstored, dtype
            )
        shape, exact = self.entries.shape, jnp.int32 if self.length < 2**31 else jnp.float32
        mask = np.reshape(self.mask, (1,) * (len(shape) - np.ndim(self.mask)) + np.shape(self.mask))
        repeats = math.prod(shape[axis] for axis in self.axes if np.shape(mask)[axis] == 1)
        total = np.sum(mask, self.axes, exact) * numpy.asarray(repeats, exact)
        total = jnp.broadcast_to(total, self.sizes.shape)
        return total.astype(dtype), (total - self.total(jnp.ones(self.entries.nnz, exact))).astype(
            dtype
        )

    def with_zero(
        self, reduction: Callable[..., Any], values: jax.Array, identity: Any, **options: Any
    ) -> Any:
        """A reduction for which one zero does as well as many."""
        stored = self.reduce(reduction, values, identity)
        zero = jnp.where(
            self.has_zero(), jnp.zeros((), stored.dtype), jnp.asarray(identity, stored.dtype)
        )
        return reduction(jnp.stack([stored, zero]), axis=0, **options)

    def has_zero(self) -> Any:
        return self.counts(jnp.float32)[1] > 0

    def first_zero(self) -> Indices:
        """The position of each group's first unstored element."""
        ranks = numpy.arange(self.entries.nnz) - self.starts[self.ids]
        return numpy.bincount(
            self.ids[self.entries.keys(self.axes) == ranks], minlength=len(self.sizes)
        )

    def result(self, per_group: jax.Array, shape: tuple[int, ...]) -> Any:
        if self.is_dense:
            return per_group.reshape(shape)
        where = self.entries.select(self.firsts).transpose(self.kept)
        return from_entries(Entries.of(per_group, where.coords, where.shape).reshape(shape))


def _identity(name: str, dtype: DTypeLike) -> Any:
    is_max = "max" in name
    if dtype == bool:
        return not is_max
    if jnp.issubdtype(dtype, jnp.integer):
        return numpy.asarray(jnp.iinfo(dtype).min if is_max else jnp.iinfo(dtype).max, dtype)
    return math.nan if name.startswith("nan") else -math.inf if is_max else math.inf


def _without_nan(call: Call, values: jax.Array, fill: int) -> Any:
    return (
        jnp.where(jnp.isnan(values), jnp.asarray(fill, values.dtype), values)
        if call.name.startswith("nan")
        else values
    )


def _sum(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    values = (
        groups.values != 0 if call.name == "count_nonzero" else _without_nan(call, groups.values, 0)
    )
    total = groups.total(values.astype(accumulator(dtype)))
    return (
        total
        if call.options.initial is None
        else total + jnp.asarray(call.options.initial, total.dtype)
    )


def _product(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    values = _without_nan(call, groups.values, 1).astype(accumulator(dtype))
    # Multiplying by the zero first keeps an overflow from turning it into NaN.
    values = jnp.where(
        take(groups.has_zero(), groups.ids), values * jnp.zeros((), values.dtype), values
    )
    return groups.with_zero(
        lambda v, **how: jnp.prod(v, dtype=v.dtype, **how), values, 1, initial=call.options.initial
    )


def _extreme(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    identity = _identity(call.name, dtype)
    return groups.with_zero(call.original, groups.values, identity, initial=call.options.initial)


def _truth(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    return groups.with_zero(call.original, groups.values, call.name == "all")


def _position(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    beyond = jnp.iinfo(dtype).max
    if groups.length > beyond:
        raise call.error(
            f"a position among {groups.length} elements does not fit in {dtype}. Pass an axis, or "
            "enable jax_enable_x64.",
            OverflowError,
        )
    name, values = call.name.replace("arg", ""), groups.values
    with jax.debug_nans(False):  # here NaN only marks a group with no number
        best = groups.with_zero(getattr(jnp, name), values, _identity(name, values.dtype))
        wins = values == take(best, groups.ids)
    if not name.startswith("nan"):
        wins |= jnp.isnan(values)
    positions = jnp.where(wins, groups.entries.keys(groups.axes).astype(dtype), beyond)
    first = groups.reduce(jnp.min, positions, beyond)
    first = jnp.minimum(
        first, jnp.where(groups.has_zero() & (best == 0), groups.first_zero().astype(dtype), beyond)
    )
    return jnp.where(first == beyond, -1, first)


def _moments(call: Call, groups: Groups, dtype: DTypeLike) -> Any:
    is_mean = call.name.endswith("mean")
    keeps_complex = not is_mean and jnp.iscomplexobj(groups.values)
    wide = groups.values.dtype if keeps_complex else accumulator(dtype)
    real = jnp.finfo(wide).dtype
    values = groups.values.astype(wide)
    skipped = jnp.isnan(values) & call.name.startswith("nan")
    values = jnp.where(skipped, 0, values)
    count, unstored = groups.counts(real)
    if call.name.startswith("nan"):
        count = count - groups.total(skipped.astype(real))
    if call.options.mean is None:
        mean = groups.total(values) / count.astype(wide)
    else:
        mean = jnp.broadcast_to(jnp.ravel(call.options.mean), count.shape).astype(wide)
    if is_mean:
        return mean

    def square(z: Any) -> Any:
        return jnp.real(z * jnp.conj(z))

    squares = groups.total(square(jnp.where(skipped, 0, values - take(mean, groups.ids))))
    squares += unstored * square(jnp.where(unstored > 0, mean, 0))
    variance = squares / extend.degrees_of_freedom(call, count)
    return jnp.sqrt(variance) if call.name.endswith("std") else variance


_REDUCERS: dict[str, Callable[[Call, Groups, Any], Any]] = {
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


@rule(*_REDUCERS, note="counts unstored zeros; dense if at most one axis is left.")
@planned
def reduce(call: Call) -> Any:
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
    groups = Groups(x, axes, call.options.where)
    return groups.result(reducer(call, groups, result.dtype).astype(result.dtype), result.shape)


extend.derive(SparseArray, "sum", wrap=planned)
