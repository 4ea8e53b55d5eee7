"""The exponential of a Kronecker sum. Its terms commute, so it is the product of theirs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Part

from .. import meshes
from ..batches import batch_max, when_needed
from ..inverses import stored
from ..vectors import dot, epsilon, matmul, nan_unless
from . import separable
from .separable import Separable

_MOST_SQUARINGS = 64
_TERMS = {32: 6, 64: 12}  # of Taylor's series, by bits, for a matrix with a norm of 1/4
_MOST_ERROR = 0.02  # relative, from the squarings


class _Factor(NamedTuple):
    """``basis @ matrix @ basis.H``. The matrix is diagonal if it is Hermitian."""

    basis: jax.Array
    matrix: jax.Array
    values: jax.Array
    is_hermitian: jax.Array


def _prepared(matrix: jax.Array) -> _Factor:
    """Squaring doubles each rounding error, unless the matrix is diagonal."""
    fixed, eps = lax.stop_gradient(matrix), epsilon(matrix.dtype)
    is_hermitian = separable.is_hermitian(fixed)
    vectors = jnp.linalg.eigh(fixed)[1]
    values = dot(vectors, matmul(fixed, vectors)).real
    # What is no more than rounding is zero, or a long time would make a steady state grow.
    noise = eps * dot(abs(vectors), matmul(abs(fixed), abs(vectors)))
    values = jnp.where(abs(values) <= noise / 4, 0, values)
    basis = jnp.where(is_hermitian, vectors, jnp.eye(len(matrix), dtype=matrix.dtype))
    change = matmul(basis.conj().T, matmul(matrix - fixed, basis))  # zero, but for its derivative
    general = when_needed(jnp.linalg.eigvals, ~is_hermitian, fixed)
    return _Factor(
        basis,
        jnp.where(is_hermitian, jnp.diag(values), fixed) + change,
        jnp.where(is_hermitian, values, general),
        is_hermitian,
    )


def _exponential_less_identity(matrix: jax.Array) -> jax.Array:
    """``expm(matrix) - I``, by scaling and squaring. With ``I``, small rates would be rounded."""
    size = abs(lax.stop_gradient(matrix)).sum(0).max()
    needed = jnp.nan_to_num(jnp.ceil(jnp.log2(4 * size)), nan=0).clip(0, _MOST_SQUARINGS)
    count = batch_max(needed.astype("int32"))
    small = matrix * jnp.ldexp(jnp.ones_like(size), -count)

    def add_term(rest: jax.Array, order: jax.Array) -> tuple[jax.Array, None]:
        return (small + matmul(small, rest)) / order, None

    def square(now: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        return meshes.cond(step < count, lambda: 2 * now + matmul(now, now), lambda: now), None

    terms = _TERMS[jnp.finfo(size.dtype).bits]
    series = lax.scan(add_term, small / terms, jnp.arange(terms - 1, 0, -1, size.dtype))[0]
    return lax.scan(square, series, jnp.arange(_MOST_SQUARINGS))[0]


def exponential(found: Separable) -> Callable[[jax.Array], Part]:
    """The function from a time ``t`` to ``expm(t * A)``. That is NaN if rounding would spoil it."""
    factors = {axis: _prepared(matrix) for axis, matrix in found.scaled_matrices().items()}

    def at(time: jax.Array) -> Part:
        growth, error, exponentials = time * found.shift, jnp.zeros_like(time), {}
        for axis, (basis, matrix, values, is_hermitian) in factors.items():
            # Each factor's growth is taken out, since it may overflow where their product does not.
            own = lax.stop_gradient(time * values.real).max()
            eye = jnp.eye(len(matrix), dtype=matrix.dtype)
            rest = eye + _exponential_less_identity(time * matrix - own * eye)
            exponentials[axis] = stored(matmul(matmul(basis, rest), basis.conj().T))
            growth += own
            size = abs(time * matrix).sum(0).max()
            error += jnp.where(is_hermitian, 0, epsilon(time.dtype) * size)
        has_died_out = growth.real + error < math.log(jnp.finfo(time.dtype).tiny)
        scale = nan_unless((error <= _MOST_ERROR) | has_died_out, jnp.exp(growth))
        whole = found.along_its_axes(dict(exponentials))
        return parts.Scaled(whole.shape, whole, scale)

    return at
