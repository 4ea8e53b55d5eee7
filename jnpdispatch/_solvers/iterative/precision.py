"""Solving by loops until the result is as accurate as a dense solve's.

Each round solves for the true residual of the last, which mends the drift of a loop's own.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import judge, meshes, scaling
from ..batches import batch_max
from ..scaling import ScaledSystem
from ..vectors import Linear, epsilon, length, norm, probe_like, same, squares, sums
from . import krylov
from .gcr import gcr
from .restarts import Run

_MOST_ROUNDS = 8
# Counted in rounds that converged. If the residual is still too large after three, the fourth
# solves for the noise, for comparison.
_TRIAL_ROUND = 3
_LOOSEST = 1e-3  # tolerance of a round


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Loops:
    """The loops to use.

    Args:
      most_steps: of each run.
      depth: that of the general loop, GCR. With zero there is none.
      hermitian: ``"cg"`` or ``"minres"``, to come first if the matrix seems Hermitian.
    """

    most_steps: int
    depth: int = 0
    hermitian: str | None = None


class Attempt(NamedTuple):
    x: jax.Array
    is_solved: jax.Array


class _State(NamedTuple):
    x: jax.Array
    wanted: jax.Array  # what the next round solves for
    noise: jax.Array  # the norm of that of x, with the rows balanced
    rounds: jax.Array
    converged: jax.Array  # how many of the rounds
    has_first_choice: jax.Array  # the guess, or the matrix's symmetry, has not failed yet
    last_change: jax.Array
    of_noise: jax.Array  # the norm of the trial round's solution
    is_solved: jax.Array
    has_failed: jax.Array


def _balanced_run(
    loop: Callable[[krylov.Task], Run],
    task: krylov.Task,
    weights: jax.Array,
    is_hermitian: jax.Array | bool,
) -> Run:
    """Run a loop on the system with its rows balanced. Otherwise large rows would hide the rest."""
    left, right = weights, jnp.ones((), weights.dtype)
    if is_hermitian is not False:
        roots = jnp.sqrt(weights)  # on both sides, so that the matrix stays Hermitian
        left, right = jnp.where(is_hermitian, roots, left), jnp.where(is_hermitian, roots, right)
    balanced = task._replace(
        a=lambda x: left * task.a(right * x),
        m=same if task.m is same else lambda x: task.m(x / left),
        b=left * task.b,
        target=task.target / right.max(),
        most_residual=task.most_residual / right.min(),
    )
    found = loop(balanced)
    return found._replace(x=right * found.x, steps=jnp.int32(0))  # loops count in different types


def _run(
    loops: Loops, system: ScaledSystem, now: _State, guess: Linear | None, for_cg: Linear
) -> Run:
    """The loop of one round."""
    eps, weights = epsilon(system.b.dtype), system.balancing()
    of_wanted = jnp.sqrt(sums(squares(weights * now.wanted))[0])
    # A loop leaves its residual in the worst direction, whereas rounding spreads it over all.
    target = 0.7 * jnp.maximum(now.noise, eps * of_wanted) / len(weights) ** 0.5
    task = krylov.Task(
        a=system.a,
        m=same,
        b=now.wanted,
        target=jnp.minimum(target, _LOOSEST * of_wanted),
        most_steps=jnp.int32(loops.most_steps),
        attempt=now.rounds,
        most_residual=of_wanted / eps**0.5,
    )

    def by_hermitian_loop() -> Run:
        loop = krylov.cg if loops.hermitian == "cg" else krylov.minres
        if for_cg is same:
            return _balanced_run(loop, task, weights, True)
        # The preconditioner evens out the rows, so only the residual's measure needs the weights.
        found = loop(task._replace(m=for_cg, measure=lambda r: length(weights * r)))
        return found._replace(steps=jnp.int32(0))

    def by_general_loop() -> Run:
        is_hermitian = now.has_first_choice if guess is None and not loops.hermitian else False
        given = task
        if guess is not None:
            is_guessed = batch_max(now.has_first_choice)
            given = task._replace(m=lambda x: meshes.cond(is_guessed, guess, same, x * system.gain))
        return _balanced_run(
            lambda x: gcr(x, loops.depth, is_hermitian), given, weights, is_hermitian
        )

    if not loops.hermitian:
        return by_general_loop()
    if not loops.depth:
        return by_hermitian_loop()
    return meshes.cond(batch_max(~now.has_first_choice), by_general_loop, by_hermitian_loop)  # type: ignore[no-any-return]


def solve(
    a: Linear,
    b: jax.Array,
    loops: Loops,
    guess: Linear | None = None,
    row_sizes: jax.Array | None = None,
    rtol: ArrayLike | None = None,
    precondition: Callable[[ScaledSystem], Linear] = lambda _: same,
) -> Attempt:
    """Solve ``a(x) = b`` for one vector.

    Args:
      a: multiplies by the matrix.
      b: the right-hand side.
      loops: the methods.
      guess: an approximate inverse for the general loop, which goes on without it if that fails.
      row_sizes: those of the matrix, if they are known. It is then not tested for symmetry.
      rtol: a residual that is this small beside ``b`` is enough, however the rows are scaled.
      precondition: gives a positive definite preconditioner, for CG.
    """
    has_first_choice = jnp.array(guess is not None)
    if row_sizes is None:
        row_sizes, seems_hermitian = scaling.survey(a, b)
        if loops.depth and guess is None:
            has_first_choice = seems_hermitian
    scaled = ScaledSystem.of(a, b, row_sizes)
    for_cg = precondition(scaled)

    def one_round(now: _State) -> _State:
        system = scaled.at_step(now.rounds)
        found = _run(loops, system, now, guess, for_cg)
        of_change, of_x = map(jnp.sqrt, sums(squares(found.x), squares(now.x + found.x)))
        has_converged = found.has_converged & jnp.isfinite(of_change)
        is_trial = now.converged == _TRIAL_ROUND
        change = jnp.where(has_converged & ~is_trial, found.x, 0)
        x = now.x + change
        errors = judge.errors_of(system.a, system.b, x, now.rounds)
        of_noise = jnp.where(is_trial, of_change, now.of_noise)
        last_change = jnp.where(is_trial, now.last_change, of_change)
        verdict = judge.of_solve(errors, system.b, x, change, system.row_sizes, is_by_loop=True)
        is_as_good = judge.has_the_error_of_noise(last_change, of_noise, of_x) & verdict.is_regular
        is_solved = has_converged & (
            (verdict.is_accurate & ~is_trial) | (is_as_good & (now.converged >= _TRIAL_ROUND))
        )
        if rtol is not None:
            is_solved |= norm(errors.residual) <= rtol * norm(system.b)
        converged = now.converged + has_converged
        noise = errors.noise * jnp.sign(probe_like(x, _MOST_ROUNDS))
        return _State(
            x=x,
            wanted=jnp.where(converged == _TRIAL_ROUND, noise, errors.residual),
            noise=jnp.sqrt(sums(squares(system.balancing() * errors.noise))[0]),
            rounds=now.rounds + 1,
            converged=converged,
            has_first_choice=now.has_first_choice & has_converged,
            last_change=last_change,
            of_noise=of_noise,
            is_solved=is_solved,
            has_failed=~(now.has_first_choice | has_converged) | (converged > _TRIAL_ROUND + 1),
        )

    def goes_on(now: _State) -> jax.Array:
        return ~now.is_solved & ~now.has_failed & (now.rounds < _MOST_ROUNDS)

    none, zero, no = jnp.int32(0), jnp.zeros_like(scaled.unit), jnp.array(False)
    start = _State(
        x=jnp.zeros_like(b),
        wanted=scaled.b,
        noise=zero,
        rounds=none,
        converged=none,
        has_first_choice=has_first_choice,
        last_change=zero,
        of_noise=zero,
        is_solved=no,
        has_failed=no,
    )
    end = meshes.while_loop(goes_on, one_round, start)
    return Attempt(end.x * scaled.unit, end.is_solved)
