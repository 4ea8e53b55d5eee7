"""The loops for square systems that need no basis. Each starts from zero, and trusts itself.

The caller has scaled the matrix and the right-hand side, and has the result judged afterwards.
So at a breakdown a loop simply stops, before the step that would spoil ``x``.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import meshes
from ..vectors import Linear, dot, epsilon, length, magnitude, over, probe_like, same
from .restarts import Run


class Task(NamedTuple):
    """Solve ``a(x) = b``, to a residual of norm ``target``. ``m`` is the preconditioner."""

    a: Linear
    m: Linear
    b: jax.Array
    target: jax.Array
    most_steps: jax.Array
    attempt: jax.Array  # how many runs came before
    adjoints: tuple[Linear, Linear] = same, same  # of a and m
    show_x: Callable[[jax.Array], None] | None = None  # after each step, or each cycle of GMRES
    show_residual: Callable[[jax.Array], None] | None = None  # after each step of GMRES
    most_residual: jax.Array | float = jnp.inf  # past which the loop has diverged
    measure: Callable[[jax.Array], jax.Array] = length  # of a residual, for preconditioned CG


class _State(NamedTuple):
    x: jax.Array
    size: jax.Array  # of the residual
    own: tuple[jax.Array, ...]
    is_broken: jax.Array | bool = False
    steps: jax.Array | int = 0


def _iterate(
    task: Task, step: Callable[[_State], _State], *own: jax.Array, in_pairs: bool = False
) -> _State:
    """Two steps at a time put vectors that take turns back in their places, so XLA copies none."""

    def goes_on(state: _State) -> jax.Array:
        is_open = (state.size > task.target) & (state.size < task.most_residual)
        return is_open & ~state.is_broken & (state.steps < task.most_steps)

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

    start = _State(jnp.zeros_like(task.b), task.measure(task.b), own, jnp.array(False))
    return meshes.while_loop(goes_on, counted, start)


def _result(task: Task, end: _State) -> Run:
    return Run(end.x, jnp.asarray(end.steps), end.size <= task.target)


def _ratio(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step's length, or zero at a breakdown, and whether there was one."""
    is_broken = ~jnp.isfinite(a / b) | (a == 0)
    return jnp.where(is_broken, 0, a / b), is_broken


def balanced(task: Task) -> tuple[Linear, Linear]:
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
        return _State(x, task.measure(r), (r, direction), is_broken)

    return _result(task, _iterate(task, step, task.b, jnp.zeros_like(task.b)))


def cg_with_two_sums(task: Task) -> Run:
    """``cg`` with the preconditioner last, so that ``r @ z`` and ``r @ r`` share an all-reduce.

    It then appears twice in the program, which takes longer to compile.
    """

    def turned(r: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = task.m(r)
        along, square = dot(r[:, None], jnp.stack([z, r], 1))
        return direction + z * (1 / along), jnp.sqrt(square.real)

    def step(state: _State) -> _State:
        r, direction = state.own
        image = task.a(direction)
        distance, is_broken = _ratio(jnp.ones((), r.dtype), dot(direction, image))
        x = jnp.where(is_broken, state.x, state.x + distance * direction)
        direction, size = turned(r := r - distance * image, direction)
        return _State(x, size, (r, direction), is_broken)

    direction, _ = turned(task.b, jnp.zeros_like(task.b))
    return _result(task, _iterate(task, step, task.b, direction))


def minres(task: Task) -> Run:
    """For any Hermitian matrix, after Paige and Saunders. The preconditioner must be positive."""
    (m, _), eps = balanced(task), epsilon(task.b.dtype)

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
    end = _iterate(task, step, zeros, b, z, zeros, zeros, b, numbers, in_pairs=m is same)
    return _result(task, end)


def _shadow(task: Task) -> jax.Array:
    """The textbook's breaks down on some common matrices, so a further run takes another."""
    return jnp.where(task.attempt == 0, task.b, probe_like(task.b, task.attempt))


def _is_lost(first_size: jax.Array, product: jax.Array, size: jax.Array) -> jax.Array:
    """Whether rounding has swamped the residual, or its product with the shadow."""
    eps = epsilon(size.dtype)
    has_grown: jax.Array = size * eps**0.5 > first_size
    return has_grown | (abs(product) < (eps * size) ** 2)


def _unless_diverged(task: Task, first_size: jax.Array, end: _State) -> Run:
    """A run that broke down far from the solution is no start for the next."""
    run = _result(task, end)
    is_broken = ~run.has_converged & (run.steps < task.most_steps)
    is_worse = is_broken & (end.size > 10 * first_size)
    return run._replace(x=jnp.where(is_worse, 0, run.x), gives_up=is_worse & (task.attempt > 0))


def bicg(task: Task) -> Run:
    """For any matrix with an adjoint."""
    (m, m_adjoint), first_size = balanced(task), length(task.b)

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
        is_broken |= _is_lost(first_size, rho, size := length(r_new))
        x = jnp.where(is_broken, state.x, state.x + alpha * direction)
        own = r_new, shadow, direction, shadow_direction, rho
        return _State(x, jnp.where(is_broken, state.size, size), own, is_broken)

    zeros = jnp.zeros_like(task.b)
    own = task.b, _shadow(task), zeros, zeros, jnp.ones((), zeros.dtype)
    return _unless_diverged(task, first_size, _iterate(task, step, *own))


def bicgstab(task: Task) -> Run:
    """For any matrix, after van der Vorst."""
    (m, _), shadow = balanced(task), _shadow(task)
    first_size, eps = length(task.b), epsilon(task.b.dtype)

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
        is_broken |= _is_lost(first_size, rho, size := length(r))
        x = jnp.where(is_broken, state.x, state.x + alpha * y + omega * z)
        own = r, direction - omega * image, alpha / (omega * rho)
        return _State(x, jnp.where(is_broken, state.size, size), own, is_broken)

    own = task.b, jnp.zeros_like(task.b), jnp.zeros((), task.b.dtype)
    return _unless_diverged(task, first_size, _iterate(task, step, *own))
