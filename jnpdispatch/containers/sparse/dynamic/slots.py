"""A ``DynamicArray``'s pattern, and moving values between patterns.

Every array here has the shape of a leaf, ``(*batch, 1, length)``, and batches broadcast. So several
heads of values share one pattern. An unused slot may hold anything, in the indices too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch.extend import accumulator

from ..coordinates import MOST, Shape
from ..kernels import checks, listings, xla_listed
from ..kernels.moves import mapped
from ..kernels.products import read_at, total_by
from ..kernels.xla_listed import places

LARGER = "Pass a larger capacity."


def kernel(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function one program, which is specialised to the arguments of these names."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def broadcasting(*args: Any, **kwargs: Any) -> Any:
            with jax.numpy_rank_promotion("allow"):
                return function(*args, **kwargs)

        return jax.jit(broadcasting, static_argnames=static, inline=True)

    return decorate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Slots:
    """The first ``count`` slots hold distinct positions, in row-major order.

    If it is transposed, they are in column-major order. Most kernels take either, so a transpose
    is sorted only when its order is seen.
    """

    rows: Any
    columns: Any
    count: Any
    shape: Shape = dataclasses.field(metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def listing(self) -> tuple[Any, Any, Any]:
        return self.rows, self.columns, self.count

    @property
    def capacity(self) -> int:
        return int(self.rows.shape[-1])

    @property
    def batch(self) -> Shape:
        return tuple(self.rows.shape[:-2])

    @property
    def mask(self) -> jax.Array:
        used: jax.Array = jax.lax.broadcast_to_rank(places(self.capacity), self.count.ndim)
        return used < self.count  # type: ignore[no-any-return]

    @property
    def coords(self) -> tuple[jax.Array, ...]:
        """With the shape's lengths in the unused slots."""
        pairs = zip(self.listing, self.shape, strict=False)
        return tuple(jnp.where(self.mask, indices, length) for indices, length in pairs)

    @property
    def T(self) -> Slots:
        return Slots(self.columns, self.rows, self.count, self.shape[::-1], not self.is_transposed)

    def is_same(self, other: Slots) -> bool:
        """Whether the two are known to be one pattern, without looking at any index."""
        pairs = zip(self.listing, other.listing, strict=True)
        is_alike = (self.shape, self.is_transposed) == (other.shape, other.is_transposed)
        return is_alike and all(mine is theirs for mine, theirs in pairs)


Parts = tuple[Slots, Any]  # a pattern and its values


@kernel()
def used(slots: Slots, values: Any) -> jax.Array:
    """The values, with zeros in the unused slots. They are never weakly typed."""
    return jnp.where(slots.mask, values, jnp.zeros((), values.dtype))


def take(values: Any, at: Any) -> Any:
    """Zero where an index is out of range."""
    return mapped(lambda values, at: xla_listed.get(values[0], at), values, at)


def collect(values: Any, targets: Any, length: int, may_repeat: bool = False) -> Any:
    """Put values at their targets, and drop those that are out of range."""

    def one(values: Any, targets: Any) -> Any:
        terms = values[0].astype(accumulator(values.dtype))
        if may_repeat:
            total = total_by(terms, targets[0], length)
        else:
            total = xla_listed.add_at(jnp.zeros_like(terms, shape=length), targets[0], terms)
        return total[None].astype(values.dtype)

    return mapped(one, values, targets)


def order(
    coords: Sequence[Any], shape: Shape, capacity: int, is_ordered: bool = False
) -> tuple[Slots, Any]:
    """The distinct positions that are in range, and each entry's slot among them.

    Pass the result through ``fitted``, unless it is sure to fit.
    """
    rows, columns = jnp.broadcast_arrays(*coords)
    count = jnp.full((1, 1), rows.shape[-1], jnp.int32)
    find = functools.partial(listings.find, listings.Ordering(shape, capacity, is_ordered))
    rows, columns, count, targets = mapped(find, rows, columns, count, results=4)
    return Slots(rows, columns, count, shape), targets


def assemble(
    values: Any, coords: Sequence[Any], shape: Shape, capacity: int, is_ordered: bool = False
) -> Parts:
    slots, targets = order(coords, shape, capacity, is_ordered)
    return slots, collect(values, targets, capacity)


def assemble_given(
    values: Any, coords: Sequence[Any], shape: Shape, capacity: int, is_ordered: bool = False
) -> Parts:
    """The same for a user's entries, which may not fit. Unless ordered, they may repeat."""
    slots, targets = order(coords, shape, capacity, is_ordered)
    values = spoiled(values, has_failed([slots]))  # before some are lost, for their derivatives
    return slots, collect(values, targets, capacity, may_repeat=not is_ordered)


@kernel()
def upright(slots: Slots, values: Any) -> Parts:
    ordered = assemble(values, slots.coords, slots.shape, slots.capacity)
    return marked(*ordered, has_failed([slots]))


def select(slots: Slots, keep: Any, capacity: int) -> tuple[Slots, Any]:
    """Some of the entries, and where each goes."""
    if slots.is_transposed:
        selected, targets = select(slots.T, keep, capacity)
        return selected.T, targets
    rows = jnp.where(keep & slots.mask, slots.rows, -1)
    return order((rows, slots.columns), slots.shape, capacity, is_ordered=True)


def filtered(slots: Slots, values: Any, keep: Any) -> Parts:
    kept, targets = select(slots, keep, slots.capacity)
    return kept, collect(values, targets, slots.capacity)


def joined(arrays: Sequence[Any]) -> jax.Array:
    """End to end, in each item of the batch."""
    batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    return jnp.concatenate([jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in arrays], -1)


def unite(parts: Sequence[Sequence[Any]], shape: Shape) -> tuple[Slots, Sequence[Any]]:
    """The union of several lists of positions, and the slots in it of each list's."""
    lengths = [rows.shape[-1] for rows, _ in parts]
    slots, targets = order(list(map(joined, zip(*parts, strict=True))), shape, sum(lengths))
    return slots, jax.lax.split(targets, lengths, targets.ndim - 1)


@kernel()
def look_up(slots: Slots, values: Any, coords: Sequence[Any]) -> Any:
    """The elements at these positions, stored or not."""
    united, (own, wanted) = unite([slots.coords, coords], slots.shape)
    return take(collect(values, own, united.capacity), wanted)


@kernel()
def sample(slots: Slots, dense: Any) -> jax.Array:
    """The elements of an array that broadcasts to the matrix. Unused slots hold any of them."""

    def one(dense: Any, rows: Any, columns: Any) -> Any:
        if not dense.size:
            return jnp.zeros_like(dense, shape=rows.shape)
        at = tuple(c if n != 1 else 0 for c, n in zip((rows, columns), dense.shape, strict=True))
        if dense.size > 1 and 1 in dense.shape:  # an element may be read very often
            return read_at(dense.ravel(), (rows if dense.shape[1] == 1 else columns)[0])[None]
        found = dense.at[at].get(mode="clip", wrap_negative_indices=False)
        return jnp.broadcast_to(found, rows.shape)

    found: jax.Array = mapped(one, jnp.atleast_2d(dense), slots.rows, slots.columns)
    return found


@kernel()
def to_dense(slots: Slots, values: Any) -> Any:
    def one(values: Any, rows: Any, columns: Any) -> Any:
        return xla_listed.add_at(jnp.zeros_like(values, shape=slots.shape), (rows, columns), values)

    return mapped(one, values, *slots.coords)


@kernel("capacity")
def resized(slots: Slots, values: Any, capacity: int) -> Parts:
    def fit(x: Any, fill: int) -> Any:
        edges = [(0, 0, 0)] * (x.ndim - 1) + [(0, capacity - slots.capacity, 0)]
        return jax.lax.pad(x, jnp.asarray(fill, x.dtype), edges)

    rows, columns = map(fit, slots.listing, slots.shape)
    changed = dataclasses.replace(slots, rows=rows, columns=columns)
    return changed, fit(spoiled(values, has_failed([changed])), 0)


@kernel()
def has_failed(patterns: Sequence[Slots]) -> jax.Array:
    """Whether one of these failed a check in an exported program. Elsewhere it is constant."""
    excesses = [jnp.any(slots.count > slots.capacity) for slots in patterns]
    return checks.if_exported(jnp.any(jnp.stack(excesses)))


@kernel()
def spoiled(x: jax.Array, is_spoiled: jax.Array) -> jax.Array:
    """``x``, or NaN. It is a product, so that the derivatives are NaN too."""
    return x * jnp.where(is_spoiled, jnp.nan, 1.0) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def marked(slots: Slots, values: Any, is_spoiled: jax.Array) -> Parts:
    """An array that has failed has a count past its capacity. See ``failures.py``."""
    count = jnp.where(is_spoiled, min(slots.capacity + 1, MOST), slots.count)
    return dataclasses.replace(slots, count=count), spoiled(values, is_spoiled)


def checked(slots: Slots, values: Any, findings: dict[checks.Problem, Any]) -> Parts:
    """An array that no program can use without making these checks."""
    can_mark = jnp.issubdtype(values.dtype, jnp.inexact) and slots.capacity > 0
    for problem, found in findings.items():
        passed = checks.passes(found, problem, can_mark)
        if isinstance(passed, jax.core.Tracer):
            # Every use of the array reads the count. Only an export gets past a failed check.
            slots, values = marked(slots, values, ~passed)
    return slots, values


def too_small(who: str, capacity: int, remedy: str = LARGER) -> checks.Problem:
    return checks.Problem(
        ValueError,
        f"{who}: the capacity {capacity} is too small, since there are at least {{}} entries. "
        f"{remedy}",
    )


@kernel()
def excess(slots: Slots) -> jax.Array:
    return checks.finding(slots.count > slots.capacity, slots.count)


def fitted(parts: Parts, who: str, remedy: str = LARGER) -> Parts:
    slots, values = parts
    return checked(slots, values, {too_small(who, slots.capacity, remedy): excess(slots)})
