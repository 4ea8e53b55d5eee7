"""Generalised conjugate residuals: one small loop that serves a matrix of which nothing is known.

Each step takes a direction, makes its image orthogonal to some earlier images, and moves along it
as far as lessens the residual most. Which earlier ones is decided while the loop runs:

- For a Hermitian matrix the last one or two are enough, and the iterates are those of MINRES.
- Otherwise it is all those of a cycle, as in restarted GMRES. As in LGMRES, a cycle also searches
  along the whole change that the last one made.

Like the loops of ``krylov.py``, it trusts itself.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import meshes
from ..vectors import dots, epsilon, over, squares
from .bases import row, with_row
from .krylov import Task
from .restarts import Run

# Cycles grow, so that an easy problem does not pay for a hard one's depth.
_FIRST_CYCLE, _STEPS_TO_GROW = 12, 32
# After a step that removed less than this share of the residual's square, the residual is too like
# the last one. The next direction is then the last image.
_LEAST_GAIN = 0.05
_PROGRESS = 0.9  # of the residual's square. The loop gives up if that takes too many steps.


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    directions: jax.Array  # a ring of rows
    images: jax.Array  # theirs, each of norm one
    x_before: jax.Array | None  # this cycle
    square: jax.Array  # of the residual's norm
    gain: jax.Array  # the share of that square that the last step removed
    goal: jax.Array  # the square that would be progress
    deadline: jax.Array  # the step by which that is due
    steps: jax.Array
    oldest: jax.Array  # the first step whose image the next must be orthogonal to


def gcr(task: Task, depth: int, is_hermitian: jax.Array | bool = False) -> Run:
    """Solve the task, keeping ``depth`` directions and as many images."""
    eps, has_cycles = epsilon(task.b.dtype), depth >= _FIRST_CYCLE
    patience = int(500 + 20 * len(task.b) ** 0.5)

    def place_of(step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(depth))

    def next_direction(now: _State) -> tuple[jax.Array, jax.Array | None]:
        if now.x_before is None:
            return task.m(now.residual), None
        age = now.steps - now.oldest
        is_fresh = (now.gain > _LEAST_GAIN) | ((age <= 1) & ~jnp.asarray(is_hermitian))
        last_image = row(now.images, place_of(now.steps - 1))
        direction = task.m(jnp.where(is_fresh, now.residual, last_image))
        is_restart = (age == 0) & (now.steps > 0)
        direction = jnp.where(is_restart, now.x - now.x_before, direction)
        return direction, jnp.where(is_restart, now.x, now.x_before)

    def next_oldest(now: _State, gain: jax.Array) -> jax.Array:
        steps = now.steps + 1
        if not has_cycles:
            return jnp.maximum(steps - depth, 0)
        length = jnp.minimum(_FIRST_CYCLE + steps // _STEPS_TO_GROW, depth)
        of_cycle = jnp.where(steps - now.oldest < length, now.oldest, steps)
        of_recurrence = jnp.where(gain > _LEAST_GAIN, now.steps, jnp.maximum(now.steps - 1, 0))
        return jnp.where(is_hermitian, of_recurrence, of_cycle)

    def step(now: _State) -> _State:
        def without(step: jax.Array, pair: list[jax.Array]) -> list[jax.Array]:
            earlier = row(now.directions, place_of(step)), row(now.images, place_of(step))
            (share,) = dots((earlier[1], pair[1]))
            return [new - share * old for new, old in zip(pair, earlier, strict=True)]

        direction, x_before = next_direction(now)
        pair = [direction, task.a(direction)]
        direction, image = meshes.fori_loop(now.oldest, now.steps, without, pair)
        of_image, along, square = dots(
            (image, image), (image, now.residual), (now.residual, now.residual)
        )
        scale, square = over(1.0, jnp.sqrt(of_image.real)), square.real
        distance, gain = along * scale**2, over(squares(along * scale), square)
        has_progressed = square < now.goal
        return _State(
            x=now.x + distance * direction,
            residual=now.residual - distance * image,
            directions=with_row(now.directions, place_of(now.steps), scale * direction),
            images=with_row(now.images, place_of(now.steps), scale * image),
            x_before=x_before,
            square=square * jnp.maximum(1 - gain, 8 * eps),  # rounding hides any greater gain
            gain=gain,
            goal=jnp.where(has_progressed, _PROGRESS * square, now.goal),
            deadline=jnp.where(has_progressed, now.steps + patience, now.deadline),
            steps=now.steps + 1,
            oldest=next_oldest(now, gain),
        )

    def goes_on(now: _State) -> jax.Array:
        has_hope = now.steps < jnp.minimum(now.deadline, task.most_steps)
        return (now.square > task.target**2) & has_hope

    zeros, square = jnp.zeros_like(task.b), dots((task.b, task.b))[0].real
    ring = zeros * jnp.ones((depth, 1), zeros.dtype)
    start = _State(
        x=zeros,
        residual=task.b,
        directions=ring,
        images=ring,
        x_before=zeros if has_cycles else None,
        square=square,
        gain=jnp.ones_like(square),
        goal=square,
        deadline=jnp.int32(patience),
        steps=jnp.int32(0),
        oldest=jnp.int32(0),
    )
    end = meshes.while_loop(goes_on, step, start)
    return Run(end.x, end.steps, end.square <= task.target**2)
