"""Gathers and scatters by indices that the host has already checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .coordinates import Coords, Indices, index_dtype

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_FOLDED_BELOW = 256


def constant(array: Indices) -> Any:
    """Host data, behind a barrier that stops XLA spending seconds folding it."""
    return array if array.size < _FOLDED_BELOW else lax.optimization_barrier(array)


def as_index(indices: Any, length: int) -> Any:
    if not isinstance(indices, numpy.ndarray):
        return indices
    if length >= 2**31 and not jax.config.read("jax_enable_x64"):
        raise OverflowError(f"Indexing {length} elements on a device needs jax_enable_x64.")
    return constant(indices.astype(index_dtype(length), copy=False))


def take(x: Any, indices: Any, axis: int = 0) -> jax.Array:
    axis %= x.ndim
    if not x.shape[axis] or not indices.size:
        return jnp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    index = (slice(None),) * axis + (as_index(indices, x.shape[axis]),)
    return jnp.asarray(x).at[index].get(**_UNCHECKED)


def take_or(x: Any, indices: Indices, fill: Any = 0, axis: int = 0) -> jax.Array:
    """As ``take``, with ``fill`` where an index is negative."""
    if indices.min(initial=0) >= 0:
        return take(x, indices, axis)
    padding = [(0, int(i == axis % x.ndim), 0) for i in range(x.ndim)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), padding)
    return take(padded, numpy.where(indices < 0, x.shape[axis], indices), axis)


def pick(x: Any, coords: Coords) -> jax.Array:
    """``x[coords]``, over the leading axes of ``x``."""
    if not x.size or not len(coords[0]):
        return jnp.zeros((len(coords[0]), *x.shape[len(coords) :]), x.dtype)
    return jnp.asarray(x).at[tuple(map(as_index, coords, x.shape))].get(**_UNCHECKED)


def add_at(target: jax.Array, coords: Coords, values: jax.Array, **hints: Any) -> jax.Array:
    """``target.at[coords].add(values)``. For booleans, adding is "or"."""
    if not values.size:
        return target
    if not len(coords):
        return target + values.sum(0, dtype=target.dtype)
    at = target.at[tuple(map(as_index, coords, target.shape))]
    return (at.max if target.dtype == bool else at.add)(values, **_UNCHECKED, **hints)
