"""Solving a square system by one loop, to a tolerance on the norm of its residual."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike
from numpy.typing import NDArray

from .. import judge, meshes
from ..vectors import (
    MOST_STEPS,
    Linear,
    epsilon,
    is_finite,
    magnitude,
    nan_unless,
    norm,
    normalised,
    same,
)
from . import krylov
from .gmres import Cycles, gmres
from .restarts import Progress, Run, scaled_back, until_solved

_WITHOUT_BASIS = {
    "cg": krylov.cg,
    "minres": krylov.minres,
    "bicg": krylov.bicg,
    "bicgstab": krylov.bicgstab,
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Loop:
    """A Krylov method, with its settings.

    ``callback`` gets each iterate on the host, or with ``shows_residual`` GMRES's residuals.
    """

    name: str
    cycles: Cycles = Cycles()  # noqa: RUF009  (it cannot change)
    callback: Callable[[NDArray[numpy.inexact]], object] | None = None
    shows_residual: bool = False
    is_split: bool = False  # over devices, so that each sum is an all-reduce

    def run(self, task: krylov.Task) -> Run:
        if self.name == "cg" and self.is_split and task.m is not same:
            return krylov.cg_with_two_sums(task)
        if self.name == "gmres":
            return gmres(task, self.cycles)
        return _WITHOUT_BASIS[self.name](task)

    def show(self, value: jax.Array) -> None:
        def on_host(x: jax.Array) -> None:
            assert self.callback is not None
            self.callback(numpy.array(x)[()])

        jax.debug.callback(on_host, value)


class Products(NamedTuple):
    """Those of a matrix and a preconditioner, and for BiCG those of their adjoints."""

    a: Linear
    m: Linear = same
    adjoints: tuple[Linear, Linear] = same, same


class Tolerances(NamedTuple):
    """As SciPy's. With no ``maxiter``, it is ten steps for each unknown."""

    rtol: ArrayLike
    atol: ArrayLike = 0.0
    maxiter: ArrayLike | None = None


class Solution(NamedTuple):
    x: jax.Array
    info: jax.Array  # zero, or else how many steps failed to solve it


def default_steps(size: int) -> int:
    return min(10 * size + 10, MOST_STEPS)


def iterate(
    loop: Loop,
    products: Products,
    b: jax.Array,
    x0: jax.Array | None,
    tolerances: Tolerances,
    then: Loop | None = None,
) -> Solution:
    """Solve the system, scaled so that no square is out of range.

    Args:
      loop: the method.
      products: those of the system.
      b: a flat right-hand side.
      x0: where to start, or None for zero.
      tolerances: when to stop.
      then: GMRES, to go on if ``loop`` fails, with as many products as ``maxiter`` has left.
    """
    if not len(b):
        return Solution(b, jnp.int32(0))
    a, gain = normalised(products.a, b)
    size = magnitude(b)
    b, ratio = b / size, size / gain
    of_b = norm(b)
    target = jnp.maximum(tolerances.rtol * of_b, tolerances.atol / size).astype(of_b.dtype)
    aim = jnp.maximum(target, epsilon(b.dtype) / 2 * of_b)

    def run(loop: Loop, most: jax.Array, now: Progress, scale: jax.Array) -> Run:
        task = krylov.Task(
            a=a,
            m=products.m,
            b=now.residual / scale,
            target=aim / scale,
            most_steps=most - now.steps,
            attempt=jnp.asarray(now.runs),
            adjoints=(lambda x: products.adjoints[0](x) * (1 / gain), products.adjoints[1]),
        )
        if loop.callback and loop.shows_residual:
            task = task._replace(show_residual=lambda left: loop.show(left * scale / of_b))
        elif loop.callback:
            task = task._replace(show_x=lambda change: loop.show((now.x + scale * change) * ratio))
        return loop.run(task)

    def accepts(now: Progress, claim: judge.Claim) -> jax.Array:
        residual = norm(now.residual)
        return meshes.cond(  # type: ignore[no-any-return]
            residual <= target,
            lambda: jnp.array(True),  # the usual case needs no further product
            lambda: judge.solves(a, b, now.x, residual, target, claim),
        )

    def by(loop: Loop, start: Progress, most: jax.Array) -> Progress:
        return until_solved(functools.partial(run, loop, most), a, b, accepts, start, most)

    if x0 is None:
        x, residual = jnp.zeros_like(b), b
    else:
        x = jnp.where(of_b == 0, 0, x0 / ratio)
        residual = b - a(x)
    is_limited = tolerances.maxiter is not None
    most = jnp.asarray(tolerances.maxiter if is_limited else default_steps(len(b)))
    now = by(loop, Progress(x, residual, (norm(residual) <= target) & jnp.isfinite(of_b)), most)
    steps = jnp.maximum(now.steps, 1)
    if then is not None:
        if is_limited:  # a step of the BiCG family takes two products
            most = (most - steps) // then.cycles.restart * 2
        is_kept = now.is_solved | (most <= 0) | (norm(now.residual) < of_b)
        x, residual = jnp.where(is_kept, now.x, 0), jnp.where(is_kept, now.residual, b)
        now = by(then, Progress(x, residual, now.is_solved), most)
    x, is_solved = scaled_back(now, ratio)
    x = nan_unless(is_solved | is_finite(now.residual), x)
    return Solution(x, jnp.where(is_solved, 0, steps).astype("int32"))
