"""Running a loop again on the true residual, until the judge accepts the result.

Each run starts from zero and finds a correction. That mends a breakdown, and also the drift
between a loop's own residual and the true one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import meshes
from ..judge import Claim
from ..vectors import Linear, is_finite, magnitude, norm

_MOST_STALLS = 4  # runs in a row that do not halve the residual


class Run(NamedTuple):
    """What a loop gives."""

    x: jax.Array
    steps: jax.Array
    has_converged: jax.Array
    notes: tuple[jax.Array, ...] = ()  # estimates that a caller reports
    gives_up: jax.Array | bool = False


class Progress(NamedTuple):
    x: jax.Array
    residual: jax.Array
    is_solved: jax.Array
    notes: tuple[jax.Array, ...] = ()
    steps: jax.Array | int = 0
    runs: jax.Array | int = 0
    stalls: jax.Array | int = 0
    least: jax.Array | float = jnp.inf  # of the residuals' norms


def until_solved(
    run: Callable[[Progress, jax.Array], Run],
    a: Linear,
    b: jax.Array,
    accepts: Callable[[Progress, Claim], jax.Array],
    start: Progress,
    most_steps: jax.Array | int,
) -> Progress:
    """``run(progress, scale)`` solves for the residual over that scale."""

    def goes_on(now: Progress) -> jax.Array:
        has_hope = (now.stalls < _MOST_STALLS) & is_finite(now.residual)
        return ~now.is_solved & (now.steps < most_steps) & has_hope

    def step(now: Progress) -> Progress:
        found = run(now, scale := magnitude(now.residual))
        is_sound = is_finite(found.x)
        change = jnp.where(is_sound, scale * found.x, 0)
        residual = b - a(x := now.x + change)
        size = norm(residual)
        stalls = jnp.where(size < now.least / 2, 0, now.stalls + 1)
        new = now._replace(
            x=x,
            residual=residual,
            notes=found.notes,
            steps=now.steps + jnp.maximum(found.steps, 1),
            runs=now.runs + 1,
            stalls=jnp.where(found.gives_up, _MOST_STALLS, stalls),
            least=jnp.minimum(size, now.least),
        )
        claim = Claim(found.has_converged & is_sound, norm(change))
        return new._replace(is_solved=accepts(new, claim))

    return meshes.while_loop(goes_on, step, start._replace(least=norm(start.residual)))


def scaled_back(progress: Progress, ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The solution in the user's units, and whether it is one: it may not fit the dtype."""
    x = progress.x * ratio
    is_lost = (progress.x != 0).any() & (abs(x).max(initial=0) < jnp.finfo(x.dtype).tiny * 2**10)
    return x, progress.is_solved & is_finite(x) & ~is_lost
