"""Gathers, scatters and casts, by indices that a plan has already checked."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from ..coordinates import (
    LONGEST_SUM,
    MOST,
    Coords,
    Indices,
    Shape,
    group,
    index_dtype,
    linearize,
    repeats_often,
)
from . import host, sums
from .binding import is_explicitly_sharded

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


def as_int32(indices: Any) -> Any:
    """An index that does not fit stays out of range."""
    xp, limits = indices.__array_namespace__(), numpy.iinfo(indices.dtype)
    ends = (indices.dtype.type(end) for end in (max(limits.min, -MOST), min(limits.max, MOST)))
    return xp.clip(indices, *ends).astype(numpy.int32)


def wrapped(indices: Any, length: int) -> Any:
    """As ``int32``, with a negative index counted from the end. It may still be out of range."""
    indices = as_int32(indices)
    return indices + (indices < 0).astype(indices.dtype) * length


def _kind(dtype: DTypeLike) -> int:
    return jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)


def cast(x: Any, dtype: DTypeLike) -> Any:
    """``x.astype(dtype)``, which is never weakly typed."""
    if not host.is_running():
        return jnp.asarray(x).astype(dtype)
    if x.dtype == dtype:
        return x
    # NumPy differs where a float does not fit an integer, and warns of a lost imaginary part.
    if _kind(dtype) < _kind(x.dtype):
        return host.each(lambda block: jnp.astype(block, dtype), x)
    return x.astype(dtype)


def mapped(f: Callable[..., Any], *arrays: Any, results: int = 1) -> Any:
    """A function of matrices, over any leading axes, which broadcast. It is for programs."""
    given, found = (
        ",".join(f"({name}{i},{name}{i}_)" for i in range(count))
        for name, count in (("given", len(arrays)), ("found", results))
    )
    with jax.numpy_rank_promotion("allow"):
        return jnp.vectorize(f, signature=f"{given}->{found}")(*arrays)


def take(x: Any, indices: Any, axis: int = 0) -> Any:
    axis %= x.ndim
    if not x.shape[axis] or not indices.size:
        return host.xp().zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if host.is_running():
        return x.take(indices, axis)
    is_whole = indices.shape == (x.shape[axis],) and isinstance(indices, numpy.ndarray)
    if is_whole and (indices == numpy.arange(len(indices))).all():  # so a split vector stays split
        return jnp.asarray(x)
    index = (slice(None),) * axis + (as_index(indices, x.shape[axis]),)
    return jnp.asarray(x).at[index].get(**_UNCHECKED)


def _are_known(coords: Coords) -> bool:
    return all(isinstance(indices, numpy.ndarray) for indices in coords)


def take_or(x: Any, indices: Indices, fill: Any = 0, axis: int = 0) -> Any:
    """As ``take``, with ``fill`` where an index is -1."""
    if indices.min(initial=0) >= 0:
        return take(x, indices, axis)
    axis %= x.ndim
    if host.is_running():
        # NumPy branches on the sign of each index, which is slow where the signs are mixed.
        first = numpy.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
        return numpy.concatenate([first, x], axis).take(numpy.add(indices, 1, dtype=int), axis)
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, int(i == axis), 0) for i in range(x.ndim)])
    return take(padded, numpy.where(indices < 0, x.shape[axis], indices), axis)


def pick(x: Any, coords: Coords) -> Any:
    """``x[coords]``, over the leading axes of ``x``."""
    if not x.size or not len(coords[0]):
        return host.xp().zeros((len(coords[0]), *x.shape[len(coords) :]), x.dtype)
    if host.is_running():
        return x[tuple(coords)]
    if sums.can_drift(x.dtype, len(coords[0])) and _are_known(coords) and repeats_often(*coords):
        # The derivative adds up all the reads of an element, so they go through pieces.
        order, starts_piece, is_long = _pieces(coords, x.shape)
        if is_long.any():
            piece_of = numpy.empty_like(order)
            piece_of[order] = starts_piece.cumsum() - 1
            return take(pick(x, [c[order[starts_piece]] for c in coords]), piece_of)
    return jnp.asarray(x).at[tuple(map(as_index, coords, x.shape))].get(**_UNCHECKED)


def _pieces(coords: Coords, shape: Shape) -> tuple[Indices, Indices, Indices]:
    """The order that sorts positions. In it, which start a piece, and which repeat often."""
    order, firsts, _ = group(linearize(coords, shape[: len(coords)], len(coords[0])))
    counts = numpy.diff(firsts, append=len(order))
    starts_piece = (numpy.arange(len(order)) - firsts.repeat(counts)) % LONGEST_SUM == 0
    return order, starts_piece, (counts > LONGEST_SUM).repeat(counts)


def sample(dense: Any, coords: Coords, count: int, batch_rank: int = 0) -> Any:
    """The elements at positions of a shape that ``dense`` broadcasts to, after any batch axes."""
    xp, dense = host.xp(), host.read(dense)
    batch, shape = dense.shape[:batch_rank], dense.shape[batch_rank:]
    mine = [c for c, n in zip(coords[len(coords) - len(shape) :], shape, strict=True) if n != 1]
    dense = dense.squeeze(tuple(batch_rank + axis for axis, n in enumerate(shape) if n == 1))
    if not mine:
        return xp.broadcast_to(dense[..., None], (*batch, count))
    last = range(-len(mine), 0)
    return xp.moveaxis(pick(xp.moveaxis(dense, last, range(len(mine))), mine), 0, -1)


def add_at(target: Any, coords: Coords, values: Any, **hints: Any) -> Any:
    """``target.at[coords].add(values)``, for a fresh target. For booleans, adding is "or".

    If the positions are traced, the caller must see to long sums.
    """
    if not values.size:
        return target
    is_long = sums.can_drift(target.dtype, len(values))
    if not len(coords):  # XLA adds pairwise, but NumPy does so only along the last axis
        is_long &= host.is_running()
        return target + sums.in_double(is_long, lambda x: x.sum(0, dtype=x.dtype), values)
    is_long = is_long and _are_known(coords) and repeats_often(*coords)
    if host.is_running():
        return sums.in_double(is_long, functools.partial(_add_on_host, coords), target, values)
    if is_long:
        return _add_in_pieces(target, coords, values)
    return _scatter(target, coords, values, **hints)


def _add_on_host(coords: Coords, target: Indices, values: Indices) -> Indices:
    numpy.add.at(target, tuple(coords), values)
    return target


def _scatter(target: Any, coords: Coords, values: Any, **hints: Any) -> Any:
    at = target.at[tuple(map(as_index, coords, target.shape))]
    if is_explicitly_sharded([values]):  # JAX does not work out the result's sharding
        given = jax.typeof(values).sharding
        hints["out_sharding"] = given.update(spec=jax.P(*[None] * len(coords), *given.spec[1:]))
    return (at.max if target.dtype == bool else at.add)(values, **_UNCHECKED, **hints)


def _add_in_pieces(target: Any, coords: Coords, values: Any) -> Any:
    """Long sums go through pieces of their terms. Doubling all the terms' precision is slower."""
    order, starts_piece, is_long = _pieces(coords, target.shape)
    if not is_long.any():
        return _scatter(target, coords, values)
    short, long = numpy.sort(order[~is_long]), order[is_long]
    starts_piece = starts_piece[is_long]
    pieces = jnp.zeros_like(values, shape=(starts_piece.sum(), *values.shape[1:]))
    pieces = _scatter(pieces, [starts_piece.cumsum() - 1], take(values, long))
    if len(short):
        target = _scatter(target, [c[short] for c in coords], take(values, short))
    return add_at(target, [c[long[starts_piece]] for c in coords], pieces)


def is_nonzero(values: Any) -> Any:
    """As JAX judges it, which takes subnormal numbers for zero."""
    return host.each(jnp.not_equal, values, 0) if _kind(values.dtype) else values != 0


def nonzero_places(values: Any, size: int | None) -> Any:
    """``flatnonzero``, padded to ``size`` with the place after the last."""
    if not host.is_running() or not (size is None or (isinstance(size, int) and size >= 0)):
        return host.read(jnp.flatnonzero(values, size=size, fill_value=len(values)))
    places = numpy.flatnonzero(is_nonzero(values))[:size]
    return numpy.append(places, numpy.full((size or len(places)) - len(places), len(values)))


_UPDATES = {
    "add": numpy.add,
    "subtract": numpy.subtract,
    "multiply": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
}


def update(values: Any, at: Indices, method: str, updates: Any, promoted: DTypeLike) -> Any:
    """``values.at[at].method(updates)``. ``promoted`` is the dtype of the two together."""
    if not len(at):
        return values
    is_sum = method in ("add", "subtract") and promoted == values.dtype
    if is_sum and sums.can_drift(values.dtype, len(at)) and repeats_often(at):
        terms = host.xp().broadcast_to(cast(updates, promoted), (len(at), *values.shape[1:]))
        return add_at(values.copy(), [at], terms if method == "add" else -terms)
    # JAX has its own errors and warnings for an update that does not fit the dtype.
    fits = promoted == values.dtype and (method, values.dtype) != ("subtract", bool)
    if not (host.is_running() and fits):
        is_unique = len(numpy.unique(at)) == len(at)  # multiplying has a derivative only then
        return host.read(
            getattr(jnp.asarray(values).at[at], method)(updates, unique_indices=is_unique)
        )
    if method in ("divide", "power"):
        factors = update(numpy.ones_like(values), at, "multiply", updates, promoted)
        return host.each(getattr(jnp, method), values, factors)
    values, updates = values.copy(), cast(updates, promoted)
    if method == "set":
        values[at] = updates
    else:
        _UPDATES[method].at(values, at, updates)
    return values
