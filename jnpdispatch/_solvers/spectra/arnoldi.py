"""Growing and restarting a Krylov basis, for the eigenvalue loops."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear.probing import probe

from .. import meshes
from ..iterative.bases import orthogonalised
from ..vectors import Linear, dot, matmul, over, same


class Operator(NamedTuple):
    """Whose eigenvalues are sought, its inner product's matrix, and what removes known vectors."""

    times: Linear
    weigh: Linear = same
    deflate: Linear = same
    is_hermitian: bool = True


class Basis(NamedTuple):
    """``times(vectors[j]) = projected[:, j] @ vectors``, for each of the first ``used`` rows.

    If it is Hermitian, only the lower triangle of ``projected`` is filled. A row is dead, and
    zero, if no direction was left for it.
    """

    vectors: jax.Array
    projected: jax.Array
    is_alive: jax.Array
    used: jax.Array


def _fresh(operator: Operator, vectors: jax.Array, count: jax.Array, seed: jax.Array) -> jax.Array:
    sample = probe(vectors.shape[1], vectors.dtype, seed)
    found = orthogonalised(vectors, count, sample, operator.weigh, operator.deflate)
    return jnp.where(found.is_new, over(found.vector, found.size), 0)


def started(operator: Operator, start: jax.Array, width: int) -> Basis:
    vectors = jnp.zeros((width + 1, len(start)), start.dtype)
    found = orthogonalised(vectors[:1], 0, start, operator.weigh, operator.deflate)
    first = jnp.where(found.is_new, over(found.vector, found.size), 0)
    projected = jnp.zeros(
        (width + 1, width), start.real.dtype if operator.is_hermitian else start.dtype
    )
    is_alive = jnp.zeros(width + 1, bool).at[0].set(found.is_new)
    return Basis(vectors.at[0].set(first), projected, is_alive, jnp.zeros((), int))


def filled(operator: Operator, basis: Basis, seed: jax.Array) -> Basis:
    """Where the basis spans an invariant space, it goes on in a new direction."""
    width = basis.projected.shape[1]

    def step(basis: Basis) -> Basis:
        vectors, projected, is_alive, j = basis
        w = operator.times(v := vectors[j])
        if operator.is_hermitian:  # with Lanczos's two terms gone, one pass is nearly always enough
            alpha = dot(operator.weigh(v), w).real
            w = w - alpha * v - projected[j, j - 1] * vectors[j - 1]
        found = orthogonalised(vectors, j + 1, w, operator.weigh, operator.deflate)
        if operator.is_hermitian:
            projected = projected.at[j, j].set(alpha + found.coefficients[j].real)
        else:
            projected = projected.at[:, j].set(found.coefficients)
        is_new = found.is_new | ~jnp.isfinite(found.size)  # so that a NaN shows

        def another() -> tuple[jax.Array, jax.Array]:
            v = _fresh(operator, vectors, j + 1, seed * (width + 1) + j)
            return v, (v != 0).any()

        v, has_next = meshes.cond(
            is_new, lambda: (found.vector * (1 / found.size), is_new), another
        )
        projected = projected.at[j + 1, j].set(jnp.where(is_new, found.size, 0))
        return Basis(vectors.at[j + 1].set(v), projected, is_alive.at[j + 1].set(has_next), j + 1)

    return meshes.while_loop(lambda basis: basis.used < width, step, basis)


def restarted(basis: Basis, kept: jax.Array, projected: jax.Array, is_alive: jax.Array) -> Basis:
    """With the combinations in the columns of ``kept``, on which the operator is ``projected``."""
    count, width = kept.shape[1], len(kept)
    # The later rows are left as they are, since no step reads them before it has set them.
    combinations = jnp.pad(kept.T, ((0, 1), (0, 1))).at[-1, -1].set(1)
    vectors = matmul(combinations.astype(basis.vectors.dtype), basis.vectors)
    couplings = basis.projected[-1, -1] * kept[-1]
    return Basis(
        lax.dynamic_update_slice(basis.vectors, vectors, (0, 0)),
        jnp.pad(jnp.vstack([projected, couplings]), (0, width - count)),
        jnp.pad(jnp.append(is_alive, basis.is_alive[-1]), (0, width - count)),
        jnp.asarray(count, basis.used.dtype),
    )


def widths(size: int, wanted: int, ncv: int | None) -> tuple[int, int]:
    """How many vectors a basis has, and how many of them a restart keeps."""
    width = max(min(size, ncv or max(2 * wanted + 1, 32)), wanted + 1)
    return width, wanted + (width - wanted) * 2 // 5


def decoupled(basis: Basis, projected: jax.Array) -> jax.Array:
    """With each dead row's value far from the others, so that no eigenvector mixes the two."""
    far = 2 * abs(projected).sum() + 1
    return projected + jnp.diag(jnp.where(basis.is_alive[:-1], 0, far)).astype(projected.dtype)


def are_alive(basis: Basis, combinations: jax.Array) -> jax.Array:
    return matmul(basis.is_alive[:-1].astype(combinations.real.dtype), abs(combinations) ** 2) > 0.5
