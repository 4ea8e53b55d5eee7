"""Solving by loops until the result is as accurate as a dense solve's.

Each round solves for the true residual of the last, which mends the drift of a loop's own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .. import judge, scaling
from ..batches import batch_max
from ..scaling import ScaledSystem
from ..vectors import Linear, epsilon, magnitude, norm, probe_like, same, squares, sums
from . import krylov
from .restarts import Run
from .square import Loop

_MOST_ROUNDS = 8
# Counted in rounds that converged. The second only removes drift, so it needs few digits. If the
# residual is still too large after the third, the fourth solves for the noise, for comparison.
_SHORT_ROUND, _TRIAL_ROUND = 1, 3


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Loops:
    """The loops to use, of which at least one is given. Each run may take ``most_steps``."""

    hermitian: Loop | None  # comes first, if the matrix seems Hermitian
    general: Loop | None
    most_steps: int


class Attempt(NamedTuple):
    x: jax.Array
    is_solved: jax.Array


class _State(NamedTuple):
    x: jax.Array
    wanted: jax.Array  # what the next round solves for
    rounds: jax.Array
    converged: jax.Array  # how many of the rounds
    has_first_choice: jax.Array  # the Hermitian loop, or the guess, has not failed yet
    last_change: jax.Array
    of_noise: jax.Array  # the norm of the trial round's solution
    is_solved: jax.Array
    has_failed: jax.Array


def _run(
    loop: Loop, most_steps: int, system: ScaledSystem, now: _State, guess: Linear | None
) -> Run:
    """One round, on the system with its rows balanced. Otherwise large rows would hide the rest."""
    size, eps = len(system.b), epsilon(system.b.dtype)
    # A loop leaves its residual in the worst direction, whereas rounding spreads it over all.
    tolerance = jnp.where(
        now.converged == _SHORT_ROUND, min(1e-3, size**-0.5), eps * min(0.5, 4 * size**-0.5)
    )
    weights = system.balancing()
    scale = magnitude(weights * now.wanted)
    b = now.wanted / scale
    target = tolerance * jnp.sqrt(sums(squares(weights * b))[0])
    if loop.name in ("cg", "minres"):
        roots = jnp.sqrt(weights)  # on both sides, so that the matrix stays Hermitian
        task = krylov.Task(
            a=lambda x: roots * system.a(roots * x),
            m=same,
            b=roots * b,
            target=target / roots.max(),
            most_steps=jnp.int32(most_steps),
            attempt=now.rounds,
            most_residual=jnp.sqrt(sums(squares(roots * b))[0] / eps),
        )
        found = loop.run(task)
        return found._replace(x=scale * roots * found.x)

    def m(x: jax.Array) -> jax.Array:
        if guess is None:
            return x
        return lax.cond(  # type: ignore[no-any-return]
            batch_max(now.has_first_choice), lambda: guess(x * (system.gain / weights)), lambda: x
        )

    task = krylov.Task(
        a=lambda x: weights * system.a(m(x)),
        m=same,
        b=weights * b,
        target=target,
        most_steps=jnp.int32(most_steps),
        attempt=now.rounds,
    )
    found = loop.run(task)
    return found._replace(x=scale * m(found.x))


def _first_choice(loops: Loops, system: ScaledSystem, now: _State, guess: Linear | None) -> Run:
    def by(loop: Loop) -> Run:
        found = _run(loop, loops.most_steps, system, now, guess)
        return found._replace(steps=jnp.int32(0))  # the loops count in different types

    hermitian, general = loops.hermitian, loops.general
    if hermitian is None or general is None:
        only = hermitian or general
        assert only is not None
        return by(only)
    return lax.cond(  # type: ignore[no-any-return]
        batch_max(~now.has_first_choice), lambda: by(general), lambda: by(hermitian)
    )


def solve(
    a: Linear,
    b: jax.Array,
    loops: Loops,
    guess: Linear | None = None,
    row_sizes: jax.Array | None = None,
    rtol: ArrayLike | None = None,
) -> Attempt:
    """Solve ``a(x) = b`` for one vector.

    Args:
      a: multiplies by the matrix.
      b: the right-hand side.
      loops: the methods.
      guess: an approximate inverse for the general loop, which goes on without it if that fails.
      row_sizes: those of the matrix, if they are known. The Hermitian loop then gets no turn.
      rtol: a residual that is this small beside ``b`` is enough, however the rows are scaled.
    """
    has_first_choice = jnp.array(guess is not None)
    if row_sizes is None:
        row_sizes, seems_hermitian = scaling.survey(a, b)
        if loops.hermitian is not None and loops.general is not None:
            has_first_choice = seems_hermitian
    system = ScaledSystem.of(a, b, row_sizes)

    def one_round(now: _State) -> _State:
        found = _first_choice(loops, system, now, guess)
        of_change, of_x = map(jnp.sqrt, sums(squares(found.x), squares(now.x + found.x)))
        has_converged = found.has_converged & jnp.isfinite(of_change)
        is_trial = now.converged == _TRIAL_ROUND
        is_resumed = found.can_resume & jnp.isfinite(of_change)
        change = jnp.where((has_converged | is_resumed) & ~is_trial, found.x, 0)
        x = now.x + change
        errors = judge.errors_of(system.a, system.b, x, now.rounds)
        of_noise = jnp.where(is_trial, of_change, now.of_noise)
        last_change = jnp.where(is_trial, now.last_change, of_change)
        is_solved = ~is_trial & judge.is_accurate(errors, system.b, x, change, system.row_sizes)
        is_solved |= (now.converged >= _TRIAL_ROUND) & judge.has_the_error_of_noise(
            last_change, of_noise, of_x
        )
        is_solved &= has_converged
        if rtol is not None:
            is_solved |= norm(errors.residual) <= rtol * norm(system.b)
        converged = now.converged + has_converged
        noise = errors.noise * jnp.sign(probe_like(x, _MOST_ROUNDS))
        goes_on = has_converged | is_resumed
        return _State(
            x=x,
            wanted=jnp.where(converged == _TRIAL_ROUND, noise, errors.residual),
            rounds=now.rounds + 1,
            converged=converged,
            has_first_choice=now.has_first_choice & goes_on,
            last_change=last_change,
            of_noise=of_noise,
            is_solved=is_solved,
            has_failed=~(now.has_first_choice | goes_on) | (converged > _TRIAL_ROUND + 1),
        )

    def goes_on(now: _State) -> jax.Array:
        return ~now.is_solved & ~now.has_failed & (now.rounds < _MOST_ROUNDS)

    none, zero, no = jnp.int32(0), jnp.zeros_like(system.unit), jnp.array(False)
    start = _State(jnp.zeros_like(b), system.b, none, none, has_first_choice, zero, zero, no, no)
    end = lax.while_loop(goes_on, one_round, start)
    return Attempt(end.x * system.unit, end.is_solved)
