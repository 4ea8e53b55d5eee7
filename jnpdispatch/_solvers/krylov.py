"""The loops for square systems. Each starts from zero, and trusts its own residual.

``square.py`` has scaled the matrix and the right-hand side, and ``restarts.py`` checks the result.
So at a breakdown a loop simply stops, before the step that would spoil ``x``.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .bases import orthogonalised, same
from .restarts import Run
from .vectors import Linear, dot, epsilon, length, magnitude, matmul, over, probe_like


class Task(NamedTuple):
    """Solve ``a(x) = b``, to a residual of norm ``target``. ``m`` is the preconditioner."""

    a: Linear
    m: Linear
    b: jax.Array
    target: jax.Array
    most_steps: jax.Array
    attempt: jax.Array  # how many runs came before
    adjoints: tuple[Linear, Linear]  # of a and m
    show_x: Callable[[jax.Array], None] | None  # after each step, or each cycle of GMRES
    show_residual: Callable[[jax.Array], None]  # after each step of GMRES


class _State(NamedTuple):
    x: jax.Array
    size: jax.Array  # of the residual
    own: tuple[jax.Array, ...]
    is_broken: jax.Array | bool = False
    steps: jax.Array | int = 0


def _iterate(
    task: Task, step: Callable[[_State], _State], *own: jax.Array, in_pairs: bool = False
) -> Run:
    """Two steps at a time put vectors that take turns back in their places, so XLA copies none."""

    def goes_on(state: _State) -> jax.Array:
        return (state.size > task.target) & ~state.is_broken & (state.steps < task.most_steps)

    def counted(state: _State) -> _State:
        new = step(state)._replace(steps=state.steps + 1)
        if task.show_x is not None:
            task.show_x(new.x)
        elif in_pairs:
            later = step(new)._replace(steps=new.steps + 1)
            kept = jax.tree.map(
                functools.partial(jnp.where, goes_on(new)),
                later._replace(own=()),
                new._replace(own=()),
            )
            return kept._replace(own=later.own)  # type: ignore[no-any-return]
        return new

    start = _State(jnp.zeros_like(task.b), length(task.b), own, jnp.array(False))
    end = lax.while_loop(goes_on, counted, start)
    return Run(end.x, jnp.asarray(end.steps), end.size <= task.target)


def _ratio(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step's length, or zero at a breakdown, and whether there was one."""
    is_broken = ~jnp.isfinite(a / b) | (a == 0)
    return jnp.where(is_broken, 0, a / b), is_broken


def _balanced(task: Task) -> tuple[Linear, Linear]:
    """The preconditioner and its adjoint, scaled as the matrix is."""
    if task.m is same:
        return same, same
    scale = 1 / magnitude(task.m(task.b))
    return lambda x: scale * task.m(x), lambda x: scale * task.adjoints[1](x)


def cg(task: Task) -> Run:
    """For a Hermitian matrix that is definite, with either sign.

    The directions are the textbook's over ``r @ z``, so the preconditioner's scale cancels.
    """

    def step(state: _State) -> _State:
        r, direction = state.own
        z = task.m(r)
        direction += z * (1 / (state.size**2 if task.m is same else dot(r, z)))
        image = task.a(direction)
        distance, is_broken = _ratio(jnp.ones((), r.dtype), dot(direction, image))
        r -= distance * image
        x = jnp.where(is_broken, state.x, state.x + distance * direction)
        return _State(x, length(r), (r, direction), is_broken)

    return _iterate(task, step, task.b, jnp.zeros_like(task.b))


def minres(task: Task) -> Run:
    """For any Hermitian matrix, after Paige and Saunders. The preconditioner must be positive."""
    (m, _), eps = _balanced(task), epsilon(task.b.dtype)

    def step(state: _State) -> _State:
        # Lanczos's vectors are q / beta, and the columns of x's basis are w.
        q_old, q, z, w_old, w, r, numbers = state.own
        beta_old, beta, cosine, sine, near, far, phi, gain = numbers
        v = (q if m is same else z) * (1 / beta)
        y = task.a(v) - beta / beta_old * q_old
        alpha = dot(v, y).real
        y -= alpha / beta * q
        z_new = m(y)
        beta_new = jnp.sqrt(dot(y, z_new).real)
        # The last two reflections act on the new column of the tridiagonal matrix.
        delta, diagonal = cosine * near + sine * alpha, sine * near - cosine * alpha
        near_new, far_new = -cosine * beta_new, sine * beta_new
        gamma = jnp.hypot(diagonal, beta_new)
        gain = jnp.maximum(gain, gamma)
        # Then A @ r has vanished though r has not: the system has no solution.
        is_broken = ~(jnp.hypot(diagonal, near_new) > eps * gain)
        cosine, sine = diagonal / gamma, beta_new / gamma
        w_new = (v - far * w_old - delta * w) * (1 / gamma)
        x = jnp.where(is_broken, state.x, state.x + cosine * phi * w_new)
        size = sine * phi
        if m is not same:  # phi is a norm that the preconditioner weighs
            z, r = z_new, sine**2 * r - cosine * phi / gamma * y
            size = length(r)
        numbers = jnp.stack([beta, beta_new, cosine, sine, near_new, far_new, sine * phi, gain])
        size = jnp.where(is_broken, state.size, size)
        return _State(x, size, (q, y, z, w, w_new, r, numbers), is_broken)

    b, zeros, z = task.b, jnp.zeros_like(task.b), m(task.b)
    beta = jnp.sqrt(dot(b, z).real)
    numbers = jnp.array([1, beta, -1, 0, 0, 0, beta, 0], beta.dtype)
    return _iterate(task, step, zeros, b, z, zeros, zeros, b, numbers, in_pairs=m is same)


def _shadow(task: Task) -> jax.Array:
    """The textbook's breaks down on some common matrices, so a further run takes another."""
    return jnp.where(task.attempt == 0, task.b, probe_like(task.b, task.attempt))


def _is_lost(task: Task, product: jax.Array, size: jax.Array) -> jax.Array:
    """Whether rounding has swamped the residual, or its product with the shadow."""
    eps = epsilon(size.dtype)
    has_grown: jax.Array = size * eps**0.5 > length(task.b)
    return has_grown | (abs(product) < (eps * size) ** 2)


def _unless_diverged(task: Task, run: Run) -> Run:
    """A run that broke down far from the solution is no start for the next."""
    is_broken = ~run.has_converged & (run.steps < task.most_steps)
    is_worse = is_broken & (length(task.b - task.a(run.x)) > 10 * length(task.b))
    return run._replace(x=jnp.where(is_worse, 0, run.x), gives_up=is_worse & (task.attempt > 0))


def bicg(task: Task) -> Run:
    """For any matrix with an adjoint."""
    m, m_adjoint = _balanced(task)

    def step(state: _State) -> _State:
        r, shadow, direction, shadow_direction, rho_old = state.own
        rho = dot(shadow, z := m(r))
        beta = rho / rho_old
        direction = z + beta * direction
        shadow_direction = m_adjoint(shadow) + beta.conj() * shadow_direction
        image = task.a(direction)
        alpha, is_broken = _ratio(rho, dot(shadow_direction, image))
        r_new = r - alpha * image
        shadow -= alpha.conj() * task.adjoints[0](shadow_direction)
        is_broken |= _is_lost(task, rho, size := length(r_new))
        x = jnp.where(is_broken, state.x, state.x + alpha * direction)
        own = r_new, shadow, direction, shadow_direction, rho
        return _State(x, jnp.where(is_broken, state.size, size), own, is_broken)

    zeros = jnp.zeros_like(task.b)
    own = task.b, _shadow(task), zeros, zeros, jnp.ones((), zeros.dtype)
    return _unless_diverged(task, _iterate(task, step, *own))


def bicgstab(task: Task) -> Run:
    """For any matrix, after van der Vorst."""
    (m, _), shadow, eps = _balanced(task), _shadow(task), epsilon(task.b.dtype)

    def step(state: _State) -> _State:
        r, rest, weight = state.own
        rho = dot(shadow, r)
        direction = r + rho * weight * rest
        image = task.a(y := m(direction))
        alpha, is_broken = _ratio(rho, dot(shadow, image))
        s = r - alpha * image
        t = task.a(z := m(s))
        along, of_s, of_t = dot(t, s), length(s), length(t)
        # The best omega is zero for a skew matrix, and the next step would divide by it.
        omega = over(jnp.where(abs(along) < eps**0.5 * of_s * of_t, of_s * of_t, along), of_t**2)
        r = s - omega * t
        is_broken |= _is_lost(task, rho, size := length(r))
        x = jnp.where(is_broken, state.x, state.x + alpha * y + omega * z)
        own = r, direction - omega * image, alpha / (omega * rho)
        return _State(x, jnp.where(is_broken, state.size, size), own, is_broken)

    own = task.b, jnp.zeros_like(task.b), jnp.zeros((), task.b.dtype)
    return _unless_diverged(task, _iterate(task, step, *own))


class _Cycle(NamedTuple):
    """The first ``used`` columns of ``rotation @ H`` are ``triangle``'s, for Arnoldi's ``H``."""

    basis: jax.Array
    triangle: jax.Array
    rotation: jax.Array
    used: jax.Array | int = 0
    is_over: jax.Array | bool = False


def _row(matrix: jax.Array, index: jax.Array | int) -> jax.Array:
    """Unlike indexing, it takes a matrix whose columns are sharded."""
    row: jax.Array = lax.dynamic_index_in_dim(matrix, index, keepdims=False)
    return row


def _one_more(cycle: _Cycle, image: jax.Array) -> _Cycle:
    j, found = cycle.used, orthogonalised(cycle.basis, cycle.used + 1, image)
    below = jnp.where(found.is_new, found.size, 0)
    column = matmul(cycle.rotation, found.coefficients)
    pivot = jnp.hypot(abs(column[j]), below)
    is_useful = pivot > 4 * epsilon(image.dtype) * length(image)
    cosine, sine = (
        jnp.where(is_useful, column[j] / pivot, 1),
        jnp.where(is_useful, below / pivot, 0),
    )
    upper, lower = cycle.rotation[j], cycle.rotation[j + 1]
    rotation = cycle.rotation.at[j].set(cosine.conj() * upper + sine * lower)
    return _Cycle(
        lax.dynamic_update_index_in_dim(cycle.basis, over(found.vector, below), j + 1, 0),
        cycle.triangle.at[:, j].set(column[:-1].at[j].set(jnp.where(is_useful, pivot, 1))),
        rotation.at[j + 1].set(cosine * lower - sine * upper),
        j + is_useful,
        ~(is_useful & found.is_new),
    )


def gmres(task: Task, restart: int, kept: int = 0) -> Run:
    """For any matrix, preconditioned from the right. A step is one cycle.

    Each cycle also searches along the last ``kept`` corrections, as LGMRES does. That keeps a
    restarted iteration from going back and forth.
    """
    (m, _), dtype, size = _balanced(task), task.b.dtype, len(task.b)
    restart, kept = (size, 0) if restart >= size else (restart, kept)
    width = restart + kept

    def step(state: _State) -> _State:
        r, earlier = state.own

        def remaining(cycle: _Cycle) -> jax.Array:
            return state.size * abs(cycle.rotation[cycle.used, 0])

        def goes_on(cycle: _Cycle) -> jax.Array:
            return (cycle.used < width) & ~cycle.is_over & (remaining(cycle) > task.target)

        def extend(cycle: _Cycle) -> _Cycle:
            z = m(_row(cycle.basis, cycle.used))
            if kept:
                z = jnp.where(cycle.used < restart, z, _row(earlier, cycle.used - restart))
            cycle = _one_more(cycle, task.a(z))
            task.show_residual(remaining(cycle))
            return cycle

        basis = jnp.pad((r / state.size)[None], ((0, width), (0, 0)))
        start = _Cycle(basis, jnp.eye(width, dtype=dtype), jnp.eye(width + 1, dtype=dtype))
        end = lax.while_loop(goes_on, extend, start._replace(is_over=jnp.array(False)))
        sides = jnp.where(jnp.arange(width) < end.used, state.size * end.rotation[:-1, 0], 0)
        y = jax.scipy.linalg.solve_triangular(end.triangle, sides)
        change = m(matmul(y[:restart], end.basis[:restart])) + matmul(y[restart:], earlier)
        r -= task.a(change)
        is_stuck = ~(length(r) < state.size * (1 - epsilon(dtype) ** 0.5))
        earlier = jnp.concatenate([over(change, length(change))[None], earlier])[:kept]
        x = jnp.where(length(r) <= state.size, state.x + change, state.x)
        return _State(x, length(r), (r, earlier), is_stuck)

    return _iterate(task, step, task.b, jnp.zeros_like(task.b) * jnp.ones((kept, 1), dtype))
