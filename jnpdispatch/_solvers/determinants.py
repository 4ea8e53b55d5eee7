"""Determinants as ``slogdet`` gives them, and those of the matrices that have a closed form."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.linear.fourier import FOURIER, Basis, Fourier


class Slogdet(NamedTuple):
    sign: jax.Array
    logabsdet: jax.Array


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.where(x == 0, 1, abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def of_values(values: jax.Array) -> Slogdet:
    """Of a diagonal matrix."""
    sign = _unit(lax.stop_gradient(_unit(values)).prod())
    if jnp.iscomplexobj(values):  # a sum of many angles is too coarse for the value
        angle = jnp.angle(values).sum()
        sign *= jnp.exp(1j * (angle - lax.stop_gradient(angle)))
    return Slogdet(sign, jnp.log(abs(values)).sum())


def product(powers: Iterable[tuple[Slogdet, int]]) -> Slogdet:
    sign, logabsdet = jnp.asarray(1.0), jnp.asarray(0.0)
    for found, power in powers:
        sign *= lax.integer_pow(found.sign.conj() if power < 0 else found.sign, abs(power))
        logabsdet += power * found.logabsdet
    return Slogdet(_unit(sign), logabsdet)


def of_fourier(part: Fourier, dtype: jnp.dtype) -> Slogdet:
    """The eigenvalues along an axis are 1, -1, -i and i times the root of its length."""
    size, turns = part.shape[0], 0
    for n in (part.grid[axis] for axis in part.axes):
        turns += (2 * ((n + 2) // 4) - (n + 1) // 4 + (n - 1) // 4) * (size // n)
    return Slogdet(
        jnp.asarray(1j ** (turns % 4), dtype), jnp.asarray(size / 2 * math.log(part.points))
    )


def of_symbol(symbol: jax.Array, basis: Basis) -> Slogdet:
    if len(symbol) == 1:
        signs, logs = symbol[0, 0], jnp.log(abs(symbol[0, 0]))
    else:
        signs, logs = jnp.linalg.slogdet(jnp.moveaxis(symbol, (0, 1), (-2, -1)))
    signs, logs = (jnp.broadcast_to(x, basis.frequencies) for x in (signs, logs))
    if basis.halved_axis is None:
        return Slogdet(of_values(signs).sign, logs.sum())
    # Conjugate pairs have a positive product, so the sign is that of the unpaired frequencies.
    for axis in basis.axes(FOURIER):
        is_unpaired = 2 * numpy.arange(basis.frequencies[axis]) % basis.grid[axis] == 0
        signs = signs.take(numpy.flatnonzero(is_unpaired), axis)
        if axis == basis.halved_axis:
            logs *= (2 - is_unpaired.astype(logs.dtype)).reshape(-1, *[1] * (-1 - axis))
    logabsdet = logs.sum()
    return Slogdet(jnp.where(logabsdet == -jnp.inf, 0, jnp.sign(signs.real).prod()), logabsdet)
