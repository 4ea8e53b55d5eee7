"""Checking a Jacobian against further derivatives, in which an entry that it lacks shows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.kernels import checks, moves

Linear = Callable[[jax.Array], jax.Array]
LinearInLoop = Callable[[jax.Array, jax.Array], jax.Array]  # it takes the step's number first

_NOISE_SAMPLES = 32  # rounding errors are often exactly zero, so a few would not show them


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """``lax.while_loop``, which an eager call compiles only if it has a step to take."""
    first = goes_on(state)
    is_needed = isinstance(first, jax.core.Tracer) or first
    return lax.while_loop(goes_on, step, state) if is_needed else state


def probes(like: jax.Array) -> jax.Array:
    """Two vectors, in one of which any two elements differ by at least ``1 / sqrt(len(like))``.

    A missing entry is added to another of its colour, and shows by that difference.
    """
    rng, side = numpy.random.default_rng(0), 2 * (math.isqrt(len(like)) // 2 + 1)
    cells = numpy.stack(divmod(rng.permutation(len(like)), side))
    found = (2 * cells + 0.5 + rng.random(cells.shape, "float32")) / side - 1
    return jnp.asarray(moves.constant(found.astype(like.dtype)))


def wrong_row(
    matrix: SparseArray, linear: LinearInLoop, given: jax.Array, wanted: jax.Array, colours: int
) -> jax.Array:
    """A finding of a row that does not take the probes to what the linear function does.

    Each row may be off by its own rounding, which is first judged from its entries. But terms may
    cancel in the function, as they do in an FFT, and leave errors far above that. So if a row
    fails, the errors are measured: they are what keeps the function from being additive.
    """
    width, dtype = matrix.shape[1], given.dtype
    misfit = jnp.maximum(*(abs(matrix @ given[i] - wanted[i]) for i in range(2)))
    eps = max(float(jnp.finfo(x).eps) for x in (dtype, wanted.dtype))
    roundings = 4 * (math.sqrt(colours) + 1)

    def is_wrong(noise: jax.Array) -> jax.Array:
        return misfit > roundings * noise

    def measure(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, noise = state
        a, b = (
            jax.random.uniform(jax.random.key(count), (2, width), dtype, -1, 1) / 0.7
        )  # with all bits
        of_a, of_b, of_sum = jax.vmap(linear, (None, 0))(count, jnp.stack([a, b, a + b]))
        return count + 1, jnp.maximum(noise, abs(of_a + of_b - of_sum).astype(noise.dtype))

    start = jnp.int32(0), (eps * (abs(matrix) @ jnp.ones(width, dtype))).astype(misfit.dtype)
    _, noise = while_loop(lambda s: (s[0] < _NOISE_SAMPLES) & is_wrong(s[1]).any(), measure, start)
    return checks.finding(is_wrong(noise), jnp.arange(len(misfit), dtype=jnp.int32))
