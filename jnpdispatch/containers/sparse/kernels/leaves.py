"""Between values in row-major order and the leaf.

A matrix's leaf has the shape ``(*batch, 1, slots)``. Other arrays have more such marker axes.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch.extend import accumulator, leaf_rank

from ..coordinates import Indices, Shape
from ..pattern import Pattern
from ..plan.entries import Arrangement
from . import host
from .moves import add_at, as_index, cast, constant, take, take_or


class Deferred:
    """Stands for an uncommitted leaf until JAX asks for it, so that the layout can wait too."""

    __slots__ = ("batch", "dtype", "held")

    def __init__(self, values: Indices) -> None:
        values.flags.writeable = False
        self.held: Any = values  # in row-major order; later, the leaf itself
        self.batch: Shape = values.shape[:-1]
        self.dtype = values.dtype

    def leaf(self, pattern: Pattern) -> Any:
        held = self.held
        if isinstance(held, numpy.ndarray):
            with jax.default_device(None):  # as when the values were made
                held = self.held = _placed(pattern, held, None)
        return held


def markers(pattern: Pattern) -> int:
    return leaf_rank(len(pattern.shape)) - 1


def _marked(pattern: Pattern, data: Any) -> Any:
    return data[..., *[None] * markers(pattern), :]


def _placed(pattern: Pattern, values: Indices, device: Any) -> Any:
    stored = _marked(pattern, pattern.by_slot(values, 0))
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.device_put(stored, device)


def pack(pattern: Pattern, values: Any) -> Any:
    """The leaf for values in row-major order, or on the host its stand-in."""
    if not host.is_running():
        if pattern.layout.slots is not None:
            values = take_or(values, pattern.by_slot(numpy.arange(pattern.nnz), -1), axis=-1)
        return cast(_marked(pattern, values), values.dtype)
    values, device = host.owned(values), host.committed_device()
    is_default = device is None and jax.config.jax_default_device is None  # type: ignore[attr-defined]
    return Deferred(values) if is_default else _placed(pattern, values, device)


def stored(pattern: Pattern, leaf: Any) -> tuple[Any, Indices | None]:
    """The values as they lie, after any batch axes, and the entries' slots unless in order."""
    if type(leaf) is Deferred:
        leaf = leaf.held if host.is_running() else leaf.leaf(pattern)
        if isinstance(leaf, numpy.ndarray):
            return leaf, None
    return host.read(leaf)[..., *[0] * markers(pattern), :], pattern.layout.slots


def unpack(pattern: Pattern, leaf: Any) -> Any:
    data, slots = stored(pattern, leaf)
    return data if slots is None else take(data, slots, -1)


def gather(pattern: Pattern, leaf: Any, source: Indices, kept: int = 0) -> Any:
    """The values of entries, numbered through all but ``kept`` batch axes. -1 gives zero."""
    data, slots = stored(pattern, leaf)
    count, size = math.prod(data.shape[kept:-1]), data.shape[-1]
    if slots is not None and count:
        slots = slots if count == 1 else (numpy.arange(count)[:, None] * size + slots).ravel()
        source = (
            slots[source]
            if source.min(initial=0) >= 0
            else numpy.where(source < 0, -1, slots[source])
        )
    return take_or(data.reshape(*data.shape[:kept], count * size), source, axis=-1)


def converted(pattern: Pattern, leaf: Any, dtype: Any) -> Any:
    if leaf.dtype == dtype:
        return leaf
    return (
        pack(pattern, cast(unpack(pattern, leaf), dtype))
        if host.is_running()
        else leaf.astype(dtype)
    )


def without_padding(pattern: Pattern, data: jax.Array) -> jax.Array:
    """Stored values with any padding set to zero."""
    if pattern.layout.size == pattern.nnz:
        return data
    is_entry = constant(pattern.by_slot(numpy.ones(pattern.nnz, bool), False))
    return jnp.where(jnp.broadcast_to(is_entry, data.shape), data, jnp.zeros((), data.dtype))


def arrange(plan: Arrangement, read: Any) -> Any:
    """The leaf of a plan's result. ``read(source)`` gives values, after any batch axes."""
    pattern, source, firsts = plan
    if firsts is None and not host.is_running():
        data = read(pattern.by_slot(source, -1))  # one gather, straight into storage order
        return cast(_marked(pattern, data), data.dtype)
    values = read(source)
    if firsts is None:
        return pack(pattern, values)
    terms = cast(values, accumulator(values.dtype))
    if host.is_running():
        return pack(pattern, cast(numpy.add.reduceat(terms, firsts, -1, terms.dtype), values.dtype))
    slots = pattern.slots.repeat(numpy.diff(firsts, append=len(source)))
    total = jnp.zeros((pattern.layout.size, *terms.shape[:-1]), terms.dtype)
    total = add_at(total, [slots], jnp.moveaxis(terms, -1, 0))
    return cast(_marked(pattern, jnp.moveaxis(total, 0, -1)), values.dtype)


def to_dense(pattern: Pattern, leaf: Any) -> Any:
    values = unpack(pattern, leaf)
    if not pattern.shape:
        return values.sum(-1, dtype=values.dtype)
    dense = host.xp().zeros(values.shape[:-1] + pattern.shape, values.dtype)
    if not values.size:
        return dense
    if host.is_running():
        dense[(..., *pattern.coords)] = values
        return dense
    index = (..., *map(as_index, pattern.coords, pattern.shape))
    return dense.at[index].set(values, unique_indices=True, mode="promise_in_bounds")
