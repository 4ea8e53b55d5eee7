"""Restarted GMRES, for any square matrix. Like the loops of ``krylov.py``, it trusts itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import meshes
from ..vectors import epsilon, length, matmul, over
from . import bases
from .bases import Remainder, row, with_row
from .krylov import Task, balanced
from .restarts import Run

_WIDE = 48  # rows of a basis, from which it pays on a CPU to read only those in use
# A second pass of Gram-Schmidt doubles the time of a step. At first it is made only if the first
# kept less than this share of a vector, and always once a cycle has shown that it was missed.
_LEAST_KEPT_AT_FIRST = 0.03


class Cycles(NamedTuple):
    """How GMRES is restarted."""

    restart: int = 20  # the steps of a cycle
    kept: int = 0  # earlier corrections, along which each cycle searches too, as LGMRES does
    counts_steps: bool = False  # whether the task's limit is on steps, and not on cycles


class _Cycle(NamedTuple):
    """Arnoldi's process, with its matrix ``H`` kept as ``rotation @ H = triangle``."""

    basis: jax.Array
    triangle: jax.Array
    rotation: jax.Array
    used: jax.Array  # how many columns H has
    remaining: jax.Array  # the least residual, over that at the start of the cycle
    is_over: jax.Array


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    size: jax.Array  # of the residual
    basis: jax.Array  # only its memory is used again
    earlier: jax.Array
    least_kept: jax.Array
    is_stuck: jax.Array
    steps: jax.Array


def _extended(cycle: _Cycle, found: Remainder) -> _Cycle:
    """With one more column of ``H``. A plane rotation removes its element below the diagonal."""
    j = cycle.used
    below = jnp.where(found.is_new, found.size, 0)
    column = matmul(cycle.rotation, found.coefficients)
    diagonal = row(column, j)
    pivot = jnp.sqrt(abs(diagonal) ** 2 + below**2)
    # Otherwise the product lay in the span of the earlier ones, and the matrix is singular.
    is_useful = pivot > 4 * epsilon(pivot.dtype) * abs(column).max()
    pivot = jnp.where(is_useful, pivot, 1)
    cosine, sine = jnp.where(is_useful, diagonal / pivot, 1), is_useful * below / pivot
    places = jnp.arange(len(column))
    upper, lower = row(cycle.rotation, j), places == j + 1
    turned = jnp.stack([cosine.conj() * upper + sine * lower, cosine * lower - sine * upper])
    return _Cycle(
        with_row(cycle.basis, j + 1, over(found.vector, below)),
        with_row(cycle.triangle, j, jnp.where(places == j, pivot, column)),
        lax.dynamic_update_slice_in_dim(cycle.rotation, turned, j, 0, allow_negative_indices=False),
        j + is_useful,
        jnp.where(is_useful, cycle.remaining * sine, cycle.remaining),
        ~(is_useful & found.is_new),
    )


def _best_weights(cycle: _Cycle) -> tuple[jax.Array, jax.Array]:
    """For a first residual of norm one: the weight of each search, and of each row in the rest."""
    sides = cycle.rotation[:, 0]
    is_used = jnp.arange(len(sides)) < cycle.used
    # The triangle is stored by columns.
    weights = lax.linalg.triangular_solve(cycle.triangle, (is_used * sides)[None], lower=True)[0]
    return weights, row(sides, cycle.used) * row(cycle.rotation, cycle.used).conj()


def gmres(task: Task, cycles: Cycles) -> Run:
    """Preconditioned from the right, so that its residual is that of the task."""
    (m, _), dtype, size = balanced(task), task.b.dtype, len(task.b)
    restart = min(cycles.restart, size)
    kept = 0 if cycles.restart >= size else cycles.kept
    rows = restart + kept + 1
    is_wide = rows >= _WIDE and jax.default_backend() == "cpu"

    def arnoldi(now: _State) -> _Cycle:
        most: jax.Array | int = restart + kept
        if cycles.counts_steps:
            most = jnp.minimum(most, task.most_steps - now.steps)

        def goes_on(cycle: _Cycle) -> jax.Array:
            return (cycle.used < most) & ~cycle.is_over & (now.size * cycle.remaining > task.target)

        def step(cycle: _Cycle) -> _Cycle:
            search = m(row(cycle.basis, cycle.used))
            if kept:
                earlier = row(now.earlier, cycle.used - restart)
                search = jnp.where(cycle.used < restart, search, earlier)
            operands = cycle.basis, cycle.used + 1, task.a(search)
            if is_wide:
                found = bases.orthogonalised_in_turn(*operands)
            else:
                found = bases.orthogonalised(*operands, least_kept=now.least_kept)
            cycle = _extended(cycle, found)
            if task.show_residual is not None:
                task.show_residual(now.size * cycle.remaining)
            return cycle

        basis, eye = with_row(now.basis, 0, now.residual / now.size), jnp.eye(rows, dtype=dtype)
        start = _Cycle(basis, eye, eye, jnp.int32(0), jnp.ones_like(now.size), jnp.array(False))
        return meshes.while_loop(goes_on, step, start)

    def one_cycle(now: _State) -> _State:
        end = arnoldi(now)
        weights, in_residual = (now.size * x for x in _best_weights(end))
        change = m(matmul(weights * (jnp.arange(rows) < restart), end.basis))
        earlier = now.earlier
        if kept:
            change += matmul(lax.dynamic_slice_in_dim(weights, restart, kept), earlier)
            earlier = jnp.concatenate([over(change, length(change))[None], earlier[:-1]])
        residual = matmul(in_residual, end.basis)
        new_size = length(residual)
        x = jnp.where(new_size <= now.size, now.x + change, now.x)
        if task.show_x is not None:
            task.show_x(x)
        # In an orthogonal basis the residual has the norm that the rotations gave.
        was_careless = (now.least_kept < bases.LEAST_KEPT) & (
            new_size > 1.01 * now.size * end.remaining
        )
        has_gained = new_size < now.size * (1 - epsilon(dtype) ** 0.5)
        return _State(
            x=x,
            residual=jnp.where(new_size <= now.size, residual, now.residual),
            size=jnp.minimum(new_size, now.size),
            basis=end.basis,
            earlier=earlier,
            least_kept=jnp.where(was_careless, bases.LEAST_KEPT, now.least_kept),
            is_stuck=~has_gained & ~was_careless,
            steps=now.steps + (jnp.maximum(end.used, 1) if cycles.counts_steps else 1),
        )

    def goes_on(now: _State) -> jax.Array:
        return (now.size > task.target) & ~now.is_stuck & (now.steps < task.most_steps)

    zeros, first_size = jnp.zeros_like(task.b), length(task.b)
    start = _State(
        x=zeros,
        residual=task.b,
        size=first_size,
        basis=zeros * jnp.ones((rows, 1), dtype),
        earlier=zeros * jnp.ones((kept, 1), dtype),
        least_kept=jnp.full_like(first_size, _LEAST_KEPT_AT_FIRST),
        is_stuck=jnp.array(False),
        steps=jnp.int32(0),
    )
    end = meshes.while_loop(goes_on, one_cycle, start)
    return Run(end.x, end.steps, end.size <= task.target)
