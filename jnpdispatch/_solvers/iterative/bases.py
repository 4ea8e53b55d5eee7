"""Orthonormal bases, for GMRES and for the eigenvalue loops. The vectors are a matrix's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import meshes
from ..vectors import Linear, dot, length, matmul, same

LEAST_KEPT = 0.7  # of a vector's length in a pass, for the result to be orthogonal to rounding
_MOST_PASSES = 4


class Remainder(NamedTuple):
    """``w = coefficients @ basis + vector``. It is new unless ``w`` lay in the basis's span."""

    vector: jax.Array
    coefficients: jax.Array
    size: jax.Array
    is_new: jax.Array


def components(basis: jax.Array, weighed: jax.Array) -> jax.Array:
    return matmul(basis, weighed.conj()).conj()


def orthogonalised(
    basis: jax.Array,
    count: jax.Array | int,
    w: jax.Array,
    weigh: Linear = same,
    deflate: Linear = same,
    least_kept: jax.Array | float = LEAST_KEPT,
) -> Remainder:
    """By classical Gram-Schmidt, repeated for as long as a pass cancels much of the vector.

    Only the first ``count`` rows of the basis are in use. ``weigh`` is the matrix of the inner
    product, and ``deflate`` removes further directions. A pass is the last if it keeps the share
    ``least_kept`` of the vector's length.
    """

    def size_of(w: jax.Array) -> jax.Array:
        return jnp.sqrt(abs(dot(w, weigh(w))))

    def one_pass(state: tuple[Remainder, int]) -> tuple[Remainder, int]:
        old, passes = state
        found = jnp.where(jnp.arange(len(basis)) < count, components(basis, weigh(old.vector)), 0)
        size = size_of(w := deflate(old.vector - matmul(found, basis)))
        return Remainder(
            w, old.coefficients + found, size, size > least_kept * old.size
        ), passes + 1

    start = Remainder(w, jnp.zeros(len(basis), w.dtype), size_of(w), jnp.array(False))
    return meshes.while_loop(lambda s: ~s[0].is_new & (s[1] < _MOST_PASSES), one_pass, (start, 0))[
        0
    ]


def orthogonalised_in_turn(basis: jax.Array, count: jax.Array, w: jax.Array) -> Remainder:
    """By modified Gram-Schmidt, which reads only the ``count`` rows that are in use."""

    def without_row(i: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, coefficients = now
        vector = row(basis, i)
        share = dot(vector, w)
        return w - share * vector, lax.dynamic_update_index_in_dim(coefficients, share, i, 0)

    w, coefficients = meshes.fori_loop(0, count, without_row, (w, jnp.zeros(len(basis), w.dtype)))
    size = length(w)
    return Remainder(w, coefficients, size, size > 0)


def row(matrix: jax.Array, index: jax.Array | int) -> jax.Array:
    """``matrix[index]``. Unlike indexing, it takes a matrix whose columns are sharded."""
    found: jax.Array = lax.dynamic_index_in_dim(
        matrix, index, keepdims=False, allow_negative_indices=False
    )
    return found


def with_row(matrix: jax.Array, index: jax.Array | int, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(
        matrix, new[None], index, 0, allow_negative_indices=False
    )
