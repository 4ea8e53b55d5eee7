"""The loop for least squares. LSQR and LSMR are two ways to read one bidiagonalisation.

The recurrences are those of Paige and Saunders (1982), and of Fong and Saunders (2011).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import meshes
from ..vectors import Linear, dot, epsilon, length, matmul, over
from .bases import components
from .restarts import Run


class Estimates(NamedTuple):
    """Of the matrix: two norms, its condition number, and the diagonal of ``inv(A.H @ A)``."""

    largest: jax.Array
    frobenius: jax.Array
    condition: jax.Array
    variances: jax.Array


class Task(NamedTuple):
    a: Linear
    adjoint: Linear
    b: jax.Array
    target: jax.Array  # for the norm of the residual r
    tolerance: jax.Array  # for that of A.H @ r, beside those of A and r
    most_condition: jax.Array
    most_steps: jax.Array


class _Second(NamedTuple):
    """LSMR's second factorisation, and the third by which it estimates its residual."""

    rho: jax.Array
    pivot: jax.Array
    cosine: jax.Array
    sine: jax.Array
    zeta: jax.Array
    slope: jax.Array
    least_pivot: jax.Array
    most_pivot: jax.Array
    last_pivot: jax.Array
    coupling: jax.Array
    tau: jax.Array
    rotated: jax.Array


class _State(NamedTuple):
    x: jax.Array
    u: jax.Array
    v: jax.Array
    h: jax.Array
    direction: jax.Array
    recent: jax.Array  # the last few of v
    alpha: jax.Array
    diagonal: jax.Array
    phi: jax.Array
    second: _Second
    inverse_squares: jax.Array
    estimates: Estimates
    residual: jax.Array
    slope: jax.Array
    steps: jax.Array


def _rotation(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    size = jnp.hypot(a, b)
    return over(a, size), over(b, size), size


def _lsmr_numbers(
    old: _Second, rho: jax.Array, theta: jax.Array, known: jax.Array, is_first: jax.Array
) -> tuple[_Second, jax.Array, jax.Array, jax.Array]:
    """The next numbers, two weights for the update, and the residual beyond LSQR's."""
    above, diagonal = old.sine * rho, old.cosine * rho
    cosine, sine, pivot = _rotation(diagonal, theta)
    zeta = cosine * old.slope
    turn_cosine, turn_sine, turned = _rotation(old.last_pivot, above)
    coupling, last_pivot = turn_sine * pivot, turn_cosine * pivot
    rotated = turn_cosine * known - turn_sine * old.rotated
    tau = over(old.zeta - old.coupling * old.tau, turned)
    excess = rotated - over(zeta - coupling * tau, last_pivot)
    least, most = (
        jnp.where(is_first, pivot, extreme(seen, pivot))
        for extreme, seen in ((jnp.minimum, old.least_pivot), (jnp.maximum, old.most_pivot))
    )
    new = _Second(
        rho,
        pivot,
        cosine,
        sine,
        zeta,
        -sine * old.slope,
        least,
        most,
        last_pivot,
        coupling,
        tau,
        rotated,
    )
    return new, over(above * rho, old.rho * old.pivot), over(zeta, rho * pivot), excess


def run(task: Task, is_lsmr: bool, window: int, wants_variances: bool) -> Run:
    """From zero. Each new ``v`` is made orthogonal to the last ``window``, which is sturdier."""
    eps = epsilon(task.b.dtype)

    def has_converged(now: _State) -> jax.Array:
        allowed = jnp.maximum(task.tolerance * now.estimates.frobenius, eps * now.estimates.largest)
        return (now.residual <= task.target) | (now.slope <= allowed * now.residual)

    def gives_up(now: _State) -> jax.Array:
        return ~has_converged(now) & (now.estimates.condition > task.most_condition)

    def goes_on(now: _State) -> jax.Array:
        is_sound = jnp.isfinite(now.slope) & ~gives_up(now)
        return ~has_converged(now) & (now.steps < task.most_steps) & is_sound

    def step(now: _State) -> _State:
        u = task.a(now.v) - now.alpha * now.u
        u = over(u, beta := length(u))
        v, recent = task.adjoint(u) - beta * now.v, now.recent
        if window:
            recent = recent.at[now.steps % window].set(now.v)
            for _ in range(2):
                v -= matmul(components(recent, v), recent)
        v = over(v, alpha := length(v))
        cosine, sine, rho = _rotation(now.diagonal, beta)
        theta, known, phi = sine * alpha, cosine * now.phi, -sine * now.phi
        largest, frobenius, _, variances = now.estimates
        column = jnp.hypot(now.alpha, beta)
        frobenius, second, inverse_squares = (
            jnp.hypot(frobenius, column),
            now.second,
            now.inverse_squares,
        )
        if is_lsmr:
            second, fading, distance, excess = _lsmr_numbers(
                second, rho, theta, known, now.steps == 0
            )
            direction = now.h - fading * now.direction
            x, residual, slope = (
                now.x + distance * direction,
                jnp.hypot(phi, excess),
                abs(second.slope),
            )
            condition = over(second.most_pivot, second.least_pivot)
        else:
            direction, scaled = now.direction, over(now.h, rho)
            x, residual, slope = now.x + known * scaled, abs(phi), abs(alpha * cosine * phi)
            inverse_squares += dot(scaled, scaled).real
            variances += abs(scaled) ** 2 if wants_variances else 0
            condition = frobenius * jnp.sqrt(inverse_squares)
        return _State(
            *(x, u, v, v - over(theta, rho) * now.h, direction, recent, alpha, cosine * alpha, phi),
            *(second, inverse_squares),
            Estimates(jnp.maximum(largest, column), frobenius, condition, variances),
            *(residual, slope, now.steps + 1),
        )

    u = over(task.b, beta := length(task.b))
    v = task.adjoint(u)
    v = over(v, alpha := length(v))
    zeros, zero, one = jnp.zeros_like(v), jnp.zeros_like(alpha), jnp.ones_like(alpha)
    second = _Second(one, one, one, zero, zero, alpha * beta, one, one, one, zero, zero, zero)
    start = _State(
        *(zeros, u, v, v, zeros, jnp.zeros((window, len(v)), v.dtype), alpha, alpha, beta),
        *(second, zero, Estimates(zero, zero, zero, zeros.real)),
        *(beta, alpha * beta, jnp.zeros((), int)),
    )
    end = meshes.while_loop(goes_on, step, start)
    return Run(end.x, end.steps, has_converged(end), end.estimates, gives_up(end))
