"""Iterative solves of square systems, and their implicit derivative."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.linear.parts import lacks_adjoint

from . import derivatives, judge, krylov
from .bases import same
from .restarts import Progress, Run, scaled_back, until_solved
from .vectors import Linear, epsilon, is_finite, magnitude, nan_unless, norm, normalised

Pair = tuple[jax.Array, jax.Array]

_LOOSEST = 1e-5  # tolerance of a derivative
_STURDY_ELEMENTS, _STURDY_RESTARTS = 2**22, (30, 200)  # in the basis of the last resort


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Method:
    """A loop of ``krylov.py``, with its settings.

    ``callback`` gets each iterate on the host, or with ``shows_residual`` GMRES's residuals.
    """

    loop: str
    restart: int = 20
    kept: int = 0
    callback: Callable[[NDArray[numpy.inexact]], object] | None = None
    shows_residual: bool = False

    def run(self, task: krylov.Task) -> Run:
        if self.loop == "gmres":
            return krylov.gmres(task, self.restart, self.kept)
        return getattr(krylov, self.loop)(task)  # type: ignore[no-any-return]

    def show(self, is_residual: bool, value: jax.Array) -> None:
        def on_host(x: jax.Array) -> None:
            assert self.callback is not None
            self.callback(numpy.array(x)[()])

        if self.callback and is_residual == self.shows_residual:
            jax.debug.callback(on_host, value)


class Products(NamedTuple):
    """Those of a matrix and a preconditioner, and for BiCG those of their adjoints."""

    a: Linear
    m: Linear = same
    adjoints: tuple[Linear, Linear] = same, same


class System(NamedTuple):
    a: LinearMap
    m: LinearMap | None = None

    def products(self) -> Products:
        a, m = self
        if m is None:
            return Products(a._times, same, (a.H._times, same))
        return Products(a._times, m._times, (a.H._times, m.H._times))

    def transposed(self, method: Method) -> "System":
        """Without an adjoint, a preconditioner serves as it is, and so does a Hermitian matrix."""
        a, m = self
        is_assumed = method.loop in ("cg", "minres") and lacks_adjoint(a)
        return System(
            a._conjugated() if is_assumed else a.T, m if m is None or lacks_adjoint(m) else m.T
        )


class Limits(NamedTuple):
    """As SciPy's. With no ``maxiter``, it is ten steps for each unknown."""

    rtol: ArrayLike
    atol: ArrayLike = 0.0
    maxiter: ArrayLike | None = None


class Solution(NamedTuple):
    x: jax.Array
    info: jax.Array  # zero, or else how many steps failed to solve it


def default_steps(size: int) -> int:
    return min(10 * size + 10, 2**30)


def iterate(
    method: Method,
    rescue: Method | None,
    products: Products,
    b: jax.Array,
    x0: jax.Array | None,
    limits: Limits,
) -> Solution:
    """Solve the system, scaled so that no square is out of range.

    If the method fails, ``rescue`` goes on, with as many products as ``maxiter`` has left.
    """
    if not len(b):
        return Solution(b, jnp.int32(0))
    a, gain = normalised(products.a, b)
    b = b / (size := magnitude(b))
    ratio, of_b = size / gain, norm(b)
    target = jnp.maximum(limits.rtol * of_b, limits.atol / size).astype(of_b.dtype)
    aim = jnp.maximum(target, epsilon(b.dtype) / 2 * of_b)

    def run(method: Method, most: jax.Array, now: Progress, scale: jax.Array) -> Run:
        def show_x(change: jax.Array) -> None:
            method.show(False, (now.x + scale * change) * ratio)

        task = krylov.Task(
            a=a,
            m=products.m,
            b=now.residual / scale,
            target=aim / scale,
            most_steps=most - now.steps,
            attempt=jnp.asarray(now.runs),
            adjoints=(lambda x: products.adjoints[0](x) * (1 / gain), products.adjoints[1]),
            show_x=show_x if method.callback else None,
            show_residual=lambda residual: method.show(True, residual * scale / of_b),
        )
        return method.run(task)

    def accepts(now: Progress, claim: judge.Claim) -> jax.Array:
        residual = norm(now.residual)
        return lax.cond(  # type: ignore[no-any-return]
            residual <= target,
            lambda: jnp.array(True),  # the usual case needs no further product
            lambda: judge.solves(a, b, now.x, residual, target, claim),
        )

    def by(method: Method, start: Progress, most: jax.Array) -> Progress:
        return until_solved(functools.partial(run, method, most), a, b, accepts, start, most)

    x = jnp.zeros_like(b) if x0 is None else jnp.where(of_b == 0, 0, x0 / ratio)
    residual = b if x0 is None else b - a(x)
    most = jnp.asarray(default_steps(len(b)) if limits.maxiter is None else limits.maxiter)
    now = by(method, Progress(x, residual, (norm(residual) <= target) & jnp.isfinite(of_b)), most)
    steps = jnp.maximum(now.steps, 1)
    if rescue is not None:
        most = most if limits.maxiter is None else (most - steps) * 2 // rescue.restart
        is_kept = now.is_solved | (most <= 0) | (norm(now.residual) < of_b)
        x, residual = jnp.where(is_kept, now.x, 0), jnp.where(is_kept, now.residual, b)
        now = by(rescue, Progress(x, residual, now.is_solved), most)
    x, is_solved = scaled_back(now, ratio)
    x = nan_unless(is_solved | is_finite(now.residual), x)
    return Solution(x, jnp.where(is_solved, 0, steps).astype("int32"))


def _as_asked(
    method: Method, system: System, b: jax.Array, x0: jax.Array | None, limits: Limits
) -> Solution:
    """The BiCG family can diverge whatever its start, and GMRES with short cycles cannot."""
    rescue = dataclasses.replace(method, loop="gmres", restart=10, kept=2)
    return iterate(
        method, rescue if method.loop.startswith("bicg") else None, system.products(), b, x0, limits
    )


def solved_or_nan(method: Method, products: Products, b: jax.Array, rtol: ArrayLike) -> jax.Array:
    """Where the method fails, GMRES with long cycles takes over."""
    restart = int(numpy.clip(_STURDY_ELEMENTS // max(len(b), 1), *_STURDY_RESTARTS))
    x, info = iterate(method, Method("gmres", restart, 3), products, b, None, Limits(rtol))
    return nan_unless(info == 0, x)


def _solved_or_nan(method: Method, system: System, b: jax.Array, rtol: ArrayLike) -> jax.Array:
    return solved_or_nan(method, system.products(), b, rtol)


def exact(method: Method, system: System, b: jax.Array, rtol: ArrayLike) -> jax.Array:
    """The solution or NaN, as a linear function of ``b`` with derivatives of every order."""
    return lax.custom_linear_solve(  # type: ignore[no-any-return]
        derivatives.transposable(system.a._times),
        b,
        lambda _, b: compiled(_solved_or_nan, method, system, b, rtol),
        lambda _, b: compiled(_solved_or_nan, method, system.transposed(method), b, rtol),
    )


def _derivative_tolerance(b: jax.Array, limits: Limits) -> jax.Array:
    """A derivative is linear, so its tolerance must be relative."""
    return jnp.clip(lax.stop_gradient(limits.rtol), epsilon(b.dtype) ** 0.75, _LOOSEST)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve(
    method: Method,
    is_traced: bool,
    system: System,
    b: jax.Array,
    x0: jax.Array | None,
    limits: Limits,
) -> Solution:
    if method.callback or not is_traced:
        return _as_asked(method, system, b, x0, limits)

    # As a linear solve it can be transposed, which lax.custom_root does with its tangent_solve.
    # The code rides along as one more unknown, since vmap would batch anything in has_aux.
    def product(pair: Pair) -> Pair:
        return derivatives.transposable(system.a._times)(pair[0]), pair[1]

    def forward(_: object, pair: Pair) -> Pair:
        x, info = _as_asked(method, system, pair[0], x0, limits)
        return x, info.astype(b.dtype)

    def backward(_: object, pair: Pair) -> Pair:
        rtol, zero = _derivative_tolerance(pair[0], limits), jnp.zeros_like(pair[1])
        return compiled(_solved_or_nan, method, system.transposed(method), pair[0], rtol), zero

    x, code = lax.custom_linear_solve(product, (b, b.sum()), forward, backward)
    return Solution(x, code.real.astype("int32"))


def _derivative(
    method: Method,
    is_traced: bool,
    primals: tuple[System, jax.Array, jax.Array | None, Limits],
    tangents: tuple[System, jax.Array, jax.Array | None, Limits],
) -> tuple[Solution, Solution]:
    """That of the exact solution: ``A @ dx = db - dA @ x``."""
    (system, b, _, limits), (d_system, db, *_) = primals, tangents
    solution, method = (
        _solve(method, is_traced, *primals),
        dataclasses.replace(method, callback=None),
    )
    rtol = _derivative_tolerance(b, limits)
    moved = db if derivatives.moves(db) else jnp.zeros_like(b)
    if derivatives.moves(d_system.a):
        x, info = solution
        if limits.maxiter is not None:  # a solve that was cut short on purpose is finished here
            x, info = _solve(method, False, system, b, x, limits._replace(maxiter=None))
        x = nan_unless(info == 0, x)
        moved -= derivatives.change(lambda a: a._times(x), system.a, d_system.a)
    return solution, Solution(
        exact(method, system, moved, rtol), derivatives.none_for(solution.info)
    )


_solve.defjvp(_derivative, symbolic_zeros=True)


def _solve_traced(
    method: Method, system: System, b: jax.Array, x0: jax.Array | None, limits: Limits
) -> Solution:
    return _solve(method, True, system, b, x0, limits)


def _solve_concrete(
    method: Method, system: System, b: jax.Array, x0: jax.Array | None, limits: Limits
) -> Solution:
    return _solve(method, False, system, b, x0, limits)


def solve(
    method: Method, system: System, b: jax.Array, x0: jax.Array | None, limits: Limits
) -> Solution:
    """``b`` and ``x0`` are flat, and have a dtype that can hold the result."""
    run = _solve_traced if isinstance(b, jax.core.Tracer) else _solve_concrete
    if method.callback:  # the cache of programs must not keep it alive
        return run(method, system, b, x0, limits)
    return compiled(run, method, system, b, x0, limits)
