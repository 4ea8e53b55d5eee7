"""The derivative of the eigenvectors of a Hermitian pencil, of which only a few are known."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear.probing import probe

from ..derivatives import implicitly, transposable, unless
from ..iterative import square
from ..iterative.gmres import Cycles
from ..vectors import Linear, dot, epsilon, is_finite, matmul, nan_unless, norm

_CYCLES = Cycles(60, kept=3)  # long ones, since the shifted matrix is indefinite


def _deflated_solve(
    a: Linear, m: Linear, inverse: Linear | None, w: jax.Array, v: jax.Array, g: jax.Array
) -> jax.Array:
    """``(A - w M) z = g`` by columns, without the part along each one's own vector.

    Along the other known vectors that is a division, and only the rest needs a loop. A column is
    NaN if its eigenvalue is not simple, unless its ``g`` is zero.
    """
    mv, eps, sample = m(v), epsilon(v.dtype), probe(len(v), v.dtype)
    dual = (v / dot(v, mv).real).conj().T
    mass = norm(m(sample)) / norm(sample)
    gain = norm(a(sample)) / norm(sample) / mass
    gain = jnp.where(gain > 0, gain, 1)

    def known(z: jax.Array) -> jax.Array:
        return matmul(v, matmul(dual, m(z)))

    def without_images(g: jax.Array) -> jax.Array:
        return g - matmul(mv, matmul(dual, g))

    def precondition(g: jax.Array) -> jax.Array:
        assert inverse is not None
        z = inverse(without_images(g))
        return z - known(z) + matmul(v, matmul(dual, g)) / gain

    def column(given: tuple[jax.Array, jax.Array]) -> jax.Array:
        i, g = given

        def shifted(z: jax.Array) -> jax.Array:
            """The last term keeps it from being singular."""
            rest = z - (along := known(z))
            return without_images(a(rest) - w[i] * m(rest)) + gain * m(along)

        sturdy, b = square.Loop("gmres", _CYCLES), without_images(g)
        tolerances = square.Tolerances(eps**0.75)
        if inverse is None:
            minres, products = square.Loop("minres"), square.Products(shifted)
            z, info = square.iterate(minres, products, b, None, tolerances, then=sturdy)
        else:
            products = square.Products(shifted, precondition)
            z, info = square.iterate(sturdy, products, b, None, tolerances)
        z = nan_unless(info == 0, z)
        gaps = (w - w[i]).at[i].set(jnp.inf)
        least_gap = jnp.maximum(eps ** (2 / 3) * abs(w[i]), 32 * eps * gain)
        is_simple = (abs(gaps) >= least_gap).all() & (least_gap * mass * norm(z) < norm(g))
        z += matmul(v, matmul(dual, g) / gaps) - known(z)
        return jnp.where((g == 0).all(), 0, jnp.where(is_simple, z, jnp.nan))

    return lax.map(column, (jnp.arange(len(w)), g.T)).T  # type: ignore[no-any-return]


def tangents(
    who: str,
    products: tuple[Linear, Linear],
    prepare: Callable[[], Linear] | None,
    w: jax.Array,
    v: jax.Array,
    change: jax.Array,
) -> jax.Array:
    """The solution ``z`` of ``(A - w M) z = -change`` that is M-orthogonal to ``v``, by columns.

    ``change`` has no part along ``v``. ``prepare`` gives a solve for a shift near the values.
    """
    (a, m), sample = products, probe(len(v), v.dtype)
    mv = m(v)
    masses = dot(v, mv).real
    gain = lax.stop_gradient(norm(a(sample)) / norm(m(sample)))
    gain = jnp.where(gain > 0, gain, 1)

    def regular(z: jax.Array) -> jax.Array:
        return a(z) - w * m(z) + gain * mv * (dot(mv, z) / masses)

    def solve(g: jax.Array) -> jax.Array:
        z = _deflated_solve(a, m, prepare() if prepare else None, w, v, g)
        return z + v * (dot(v, g) / (gain * masses))

    def solve_transposed(g: jax.Array) -> jax.Array:
        z = solve(g.conj()).conj()
        message = (
            f"{who}: a vector has no derivative, since its value is repeated or too close to "
            "another. Use only the values, or the vectors of simple ones."
        )
        return unless(jnp.isnan(z).any() & is_finite(g + v), z, message)

    return implicitly(transposable(regular), -change, solve, solve_transposed)
