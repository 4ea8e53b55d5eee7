"""Determinants as ``slogdet`` gives them, and their algebra."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
import scipy
from jax import lax
from numpy.typing import NDArray


class Slogdet(NamedTuple):
    sign: jax.Array
    logabsdet: jax.Array

    def determinant(self) -> jax.Array:
        return self.sign * jnp.exp(self.logabsdet)


def unit(x: jax.Array) -> jax.Array:
    """The sign. Unlike ``jnp.sign``, that of a complex number has a derivative."""
    return x / jnp.where(x == 0, 1, abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def of_values(values: jax.Array) -> Slogdet:
    """The determinant of a diagonal matrix with these values."""
    sign = unit(lax.stop_gradient(unit(values)).prod())
    if jnp.iscomplexobj(values):  # a sum of many angles is too coarse for the value
        angle = jnp.angle(values).sum()
        sign *= jnp.exp(1j * (angle - lax.stop_gradient(angle)))
    return Slogdet(sign, jnp.log(abs(values)).sum())


def product(powers: Iterable[tuple[Slogdet, int]]) -> Slogdet:
    """The product of determinants, each to its power."""
    sign, logabsdet = jnp.asarray(1.0), jnp.asarray(0.0)
    for found, power in powers:
        sign *= lax.integer_pow(found.sign.conj() if power < 0 else found.sign, abs(power))
        logabsdet += power * found.logabsdet
    return Slogdet(unit(sign), logabsdet)


def moved(found: Slogdet, change: jax.Array) -> Slogdet:
    """The tangent of ``found``, given the change in the determinant's complex logarithm."""
    if jnp.iscomplexobj(found.sign):
        return Slogdet(1j * change.imag * found.sign, change.real)
    return Slogdet(jnp.zeros_like(found.sign), change.real)


def parity(permutation: NDArray) -> int:
    """The determinant of a permutation's matrix."""
    size = len(permutation)
    graph = scipy.sparse.csr_array((numpy.ones(size), permutation, numpy.arange(size + 1)))
    cycles = scipy.sparse.csgraph.connected_components(graph)[0]
    return -1 if (size - cycles) % 2 else 1
