"""Showing cheaply that an operator has no eigenvalue beyond a bound.

Lanczos's recurrence gives the orthonormal polynomials ``p`` of its start vector. The share of that
vector which lies beyond a point ``t`` is at most ``1 / sum(p(t) ** 2)``, by the inequality of
Chebyshev, Markov and Stieltjes. A random vector has about ``1 / n`` along each eigenvector, so a
far smaller share means that there is none. It takes no basis and no reorthogonalisation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import meshes
from ..vectors import dot, over
from .arnoldi import Operator

_LEAST_SHARE = 1e-8  # of the usual one. A random start has less once in 12,000 times.


class _State(NamedTuple):
    vectors: tuple[jax.Array, jax.Array]  # the last two
    beta: jax.Array
    polynomials: tuple[jax.Array, jax.Array]  # the last two, at each bound
    sums: jax.Array
    has_crossed: jax.Array
    steps: jax.Array | int = 0


def has_none_beyond(
    operator: Operator,
    start: jax.Array,
    bounds: jax.Array,
    sides: tuple[int, ...],
    most_steps: jax.Array,
) -> jax.Array:
    """Whether it shows none above each bound whose side is 1, nor below each whose side is -1."""
    enough, signs = len(start) / _LEAST_SHARE, jnp.asarray(sides, bounds.dtype)

    def size_of(w: jax.Array) -> jax.Array:
        return jnp.sqrt(abs(dot(w, operator.weigh(w))))

    def step(now: _State) -> _State:
        (before, v), (older, old) = now.vectors, now.polynomials
        w = operator.times(v) - now.beta * before
        alpha = dot(operator.weigh(v), w).real
        beta = size_of(w := operator.deflate(w - alpha * v))
        new = (signs * (bounds - alpha) * old - now.beta * older) / beta
        is_open = now.sums < enough
        return _State(
            (v, over(w, beta)),
            beta,
            (old, new),
            jnp.where(is_open, now.sums + new**2, now.sums),
            now.has_crossed | (is_open & ~(new > 0)).any(),  # a Ritz value lies beyond the bound
            now.steps + 1,
        )

    def goes_on(now: _State) -> jax.Array:
        return (now.sums < enough).any() & ~now.has_crossed & (now.steps < most_steps)

    v, ones = operator.deflate(start), jnp.ones_like(bounds)
    vectors, zero = (jnp.zeros_like(v), over(v, size_of(v))), jnp.zeros((), bounds.dtype)
    end = meshes.while_loop(
        goes_on, step, _State(vectors, zero, (0 * ones, ones), ones, jnp.array(False))
    )
    return (end.sums >= enough).all() & ~end.has_crossed
