"""The main diagonal of a map, in memory that follows its operands and not its entries."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.extend import accumulator, values_of
from jnpdispatch.extend import namespace as np

from . import entries, parts, stencils
from .convolution import Convolving
from .differences import Difference
from .fourier import COSINE, FOURIER
from .map import LinearMap, compiled
from .parts import Part
from .spectra import symbol_of

_MOST_GROWTH = 8  # of a thin product's two dense halves, over the arrays that it holds
_MOST_STENCIL_PROBES = 4096
_PROBED_AT_ONCE = 2**20  # elements


def diagonal(a: LinearMap) -> jax.Array | None:
    """The main diagonal, or None if only the dense matrix would give it."""
    parts.check_unbatched(a._part)
    return _of(a._simplified(), jnp.dtype(accumulator(a.dtype)))


def _of(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """The diagonal of a part that has been simplified, computed in this dtype."""
    length = min(part.shape)
    match part:
        case parts.Zero():
            return jnp.zeros(length, dtype)
        case parts.Identity():
            return jnp.ones(length, dtype)
        case parts.Pointwise():
            return part.diagonal(dtype)
        case parts.Stored():
            return values_of(np.diagonal(part.matrix), "np.diagonal").astype(dtype)
        case Convolving() if part.inputs == part.outputs and length:
            return jnp.repeat(part.central_weights(dtype), math.prod(part.inputs))
        case parts.Scaled():
            inner = _of(part.part, dtype)
            return None if inner is None else part.factor * inner
        case parts.Conjugated():
            inner = _of(part.part, dtype)
            return None if inner is None else inner.conj()
        case parts.RealPart():
            inner = _of(part.part, parts.complex_for(dtype))
            return None if inner is None else inner.real.astype(dtype)
        case parts.Sum():
            known = _of_each(part.parts, dtype)
            return None if known is None else functools.reduce(jnp.add, known)
        case parts.Kron() if all(map(parts.is_square, part.parts)):
            known = _of_each(part.parts, dtype)
            return None if known is None else functools.reduce(jnp.kron, known)
        case parts.Stack() if blocks := _diagonal_blocks(part):
            known = _of_each(blocks, dtype)
            return None if known is None else jnp.concatenate(known)
    ways = (
        _by_elements,
        _by_scaling,
        _by_squares,
        _by_symbol,
        _by_thin_halves,
        _by_stencil,
        _by_columns,
        _by_entries,
    )
    for way in ways:
        if (found := way(part, dtype)) is not None:
            return found
    return None


def _by_elements(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    steps = numpy.arange(min(part.shape))
    found = part.elements(steps, steps)
    return None if found is None else found.astype(dtype)


def _of_each(pieces: Sequence[Part], dtype: jnp.dtype) -> list[jax.Array] | None:
    known = [found for piece in pieces if (found := _of(piece, dtype)) is not None]
    return known if len(known) == len(pieces) else None


def _diagonal_blocks(stack: parts.Stack) -> list[Part] | None:
    """The blocks that hold the diagonal, if a grid has square ones there."""
    blocks, start = [], 0
    for i, line in enumerate(stack.parts):
        if not (isinstance(line, parts.Stack) and line.axis != stack.axis and i < len(line.parts)):
            return None
        own_start = sum(block.shape[line.axis] for block in line.parts[:i])
        if own_start != start or not parts.is_square(line.parts[i]):
            return None
        blocks.append(line.parts[i])
        start += line.shape[stack.axis]
    return blocks


def _by_scaling(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """diagonal(diag(d) @ A) = d * diagonal(A), and the same with d on the right."""
    if not isinstance(part, parts.Product):
        return None
    if isinstance(part.parts[0], parts.Pointwise):
        weights, others = part.parts[0].diagonal(dtype), part.parts[1:]
    elif isinstance(part.parts[-1], parts.Pointwise):
        weights, others = part.parts[-1].diagonal(dtype), part.parts[:-1]
    else:
        return None
    inner = _of(others[0] if len(others) == 1 else parts.product(*others), dtype)
    return None if inner is None else weights[: len(inner)] * inner


def _by_squares(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """diagonal(A.T @ diag(w) @ B) = (A * B).T @ w, for two kernels with the same places."""
    if not isinstance(part, parts.Product):
        return None
    left, *middle, right = (x.as_convolution() if type(x) is Difference else x for x in part.parts)
    if not (isinstance(left, Convolving) and isinstance(right, Convolving) and all(right.shape)):
        return None
    overlaps = right.wraps and numpy.greater(right.kernel_shape, right.inputs).any()
    is_paired = parts.are_alike(left, right.transposed())
    weights = [x.diagonal(dtype) for x in middle if isinstance(x, parts.Pointwise)]
    if overlaps or not is_paired or len(weights) < len(middle):
        return None
    squared = dataclasses.replace(left, kernel=left.kernel.astype(dtype) * right.kernel)
    return squared.times(functools.reduce(jnp.multiply, weights, jnp.ones(right.shape[0], dtype)))


def _by_symbol(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """What the FFT makes diagonal has one value along the diagonal of each of its grids."""
    found = symbol_of(part, dtype) if parts.is_square(part) else None
    if found is None or COSINE in found[1].kinds:
        return None
    symbol, basis = found
    symbol = jnp.moveaxis(jnp.diagonal(symbol), -1, 0)
    columns = basis.ifft(jnp.broadcast_to(symbol, (len(symbol), *basis.frequencies)))
    corner = tuple(slice(1 if kind == FOURIER else None) for kind in basis.kinds)
    return jnp.broadcast_to(columns[:, *corner], columns.shape).ravel()


def _by_thin_halves(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """Cut a product where it is narrowest, if both halves are then small enough to be dense."""
    if not isinstance(part, parts.Product) or parts.lacks_adjoint(part):
        return None
    widths = [part.shape[0], *(factor.shape[1] for factor in part.parts)]

    def elements_needed(cut: int) -> int:
        return widths[cut] * max(*widths[:cut], *widths[cut + 1 :])

    cut = min(range(1, len(part.parts)), key=elements_needed)
    held = sum(math.prod(x.shape) for x in part.within() if parts.is_stored_densely(x))
    if not held or elements_needed(cut) > _MOST_GROWTH * held:
        return None
    left, right = parts.product(*part.parts[:cut]), parts.product(*part.parts[cut:])
    length = min(part.shape)
    return (left.dense(dtype)[:length] * right.dense(dtype).T[:length]).sum(1)


def _by_stencil(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    colouring = stencils.colouring(part)
    if colouring is None or colouring.colours > _MOST_STENCIL_PROBES:
        return None
    return _probed(part, colouring, dtype)


def _by_columns(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    """A product for each column, where a thin product inside would list too many entries."""
    factors = (
        x for inner in part.within() if isinstance(inner, parts.Product) for x in inner.parts
    )
    if not any(map(parts.is_stored_densely, factors)):
        return None
    if part.shape[0] < part.shape[1] and not parts.lacks_adjoint(part):
        part = part.transposed()
    return _probed(part, stencils.all_different(part.shape[1]), dtype)


def _probed(part: Part, colouring: stencils.Colouring, dtype: jnp.dtype) -> jax.Array:
    """Multiply by one vector for each colour. No row meets two columns of its own colour."""
    at_once = max(1, min(_PROBED_AT_ONCE // max(*part.shape, 1), colouring.colours))
    rounds = -(-colouring.colours // at_once)
    chosen = numpy.arange(rounds * at_once, dtype="int32").reshape(rounds, at_once)
    return compiled(_probing, part, colouring.by_axis, chosen, numpy.zeros((), dtype))


def _probing(
    part: Part, by_axis: list[list[jax.Array]], chosen: jax.Array, zero: jax.Array
) -> jax.Array:
    colours, length = stencils.flat_colours(by_axis), min(part.shape)

    @jax.checkpoint  # else a gradient would keep the vectors of every round
    def found_in(numbers: jax.Array) -> jax.Array:
        probes = colours[:, None] == numbers
        products = part.times(probes.astype(zero.dtype))
        return jnp.where(probes[:length], products[:length], zero).sum(1)

    def add(total: jax.Array, numbers: jax.Array) -> tuple[jax.Array, None]:
        return total + found_in(numbers), None

    return lax.scan(add, jnp.full(length, zero), chosen)[0]


def _by_entries(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    length = min(part.shape)
    if not isinstance(part, parts.Product):
        found = part.entries(dtype)
        return None if found is None else found.diagonal(length)
    left, right = parts.product(*part.parts[:-1]).entries(dtype), part.parts[-1].entries(dtype)
    if left is None or right is None:
        return None
    return entries.diagonal_of_product(left, right, length)
