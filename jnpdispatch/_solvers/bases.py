"""Orthonormal bases, for GMRES and for the eigenvalue loops. The vectors are a matrix's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .vectors import Linear, dot, matmul

_LEAST_KEPT = 0.7  # of a vector's length in a pass, for the result to be orthogonal to rounding
_MOST_PASSES = 4


class Remainder(NamedTuple):
    """``w = coefficients @ basis + vector``. It is new unless ``w`` lay in the basis's span."""

    vector: jax.Array
    coefficients: jax.Array
    size: jax.Array
    is_new: jax.Array


def same(x: jax.Array) -> jax.Array:
    return x


def components(basis: jax.Array, weighed: jax.Array) -> jax.Array:
    return matmul(basis, weighed.conj()).conj()


def orthogonalised(
    basis: jax.Array,
    count: jax.Array | int,
    w: jax.Array,
    weigh: Linear = same,
    deflate: Linear = same,
) -> Remainder:
    """By classical Gram-Schmidt, repeated for as long as a pass cancels much of the vector.

    Only the first ``count`` rows of the basis are in use. ``weigh`` is the matrix of the inner
    product, and ``deflate`` removes further directions.
    """

    def size_of(w: jax.Array) -> jax.Array:
        return jnp.sqrt(abs(dot(w, weigh(w))))

    def one_pass(state: tuple[Remainder, int]) -> tuple[Remainder, int]:
        old, passes = state
        found = jnp.where(jnp.arange(len(basis)) < count, components(basis, weigh(old.vector)), 0)
        size = size_of(w := deflate(old.vector - matmul(found, basis)))
        return Remainder(
            w, old.coefficients + found, size, size > _LEAST_KEPT * old.size
        ), passes + 1

    start = Remainder(w, jnp.zeros(len(basis), w.dtype), size_of(w), jnp.array(False))
    return lax.while_loop(lambda s: ~s[0].is_new & (s[1] < _MOST_PASSES), one_pass, (start, 0))[0]
