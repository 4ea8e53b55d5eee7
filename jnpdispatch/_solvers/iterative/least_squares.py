"""Iterative least squares, with the derivative of the pseudoinverse."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import ArrayLike

from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.sparse.sharded import devices_of

from .. import derivatives, judge
from ..meshes import staying_split
from ..vectors import Linear, epsilon, is_finite, magnitude, nan_unless, norm, normalised, same
from . import bidiagonal
from .bidiagonal import Estimates
from .restarts import Progress, Run, scaled_back, until_solved
from .square import default_steps

_LOOSEST = 1e-6  # tolerance of a derivative
_STURDY_ELEMENTS, _STURDY_WINDOWS = 2**22, (10, 200)
# SciPy's values of istop.
AT_START, FITS, IS_LEAST, ILL_CONDITIONED, UNFINISHED = 0, 1, 2, 3, 7


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variant:
    who: str
    is_lsmr: bool = True
    wants_variances: bool = False
    window: int = 0


class Problem(NamedTuple):
    """Minimise ``|A @ x - b|² + |damp * (x - x0)|²``, which is one taller system."""

    a: LinearMap
    b: jax.Array
    x0: jax.Array
    damp: jax.Array | None

    @property
    def runs(self) -> int:
        """Vectors are joined in this many runs, so that nothing moves between devices."""
        return math.gcd(devices_of(self.a), *self.a.shape)

    def joined(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.hstack(
            [x.reshape(self.runs, len(x) // self.runs) for x in (first, second)]
        ).ravel()

    def parted(self, x: jax.Array, length: int) -> list[jax.Array]:
        """The inverse of ``joined``, whose first vector had this length."""
        by_run = x.reshape(self.runs, len(x) // self.runs)
        return [piece.ravel() for piece in jnp.split(by_run, [length // self.runs], 1)]

    def times(self, x: jax.Array) -> jax.Array:
        y = self.a._times(x)
        return y if self.damp is None else self.joined(y, self.damp * x)

    def undamped(self, y: jax.Array) -> jax.Array:
        return self.parted(y, len(self.b))[0]

    def adjoint_times(self, y: jax.Array) -> jax.Array:
        if self.damp is None:
            return self.a.H._times(y)
        upper, lower = self.parted(y, len(self.b))
        return self.a.H._times(upper) + self.damp * lower

    def target(self) -> jax.Array:
        return self.b if self.damp is None else self.joined(self.b, self.damp * self.x0)


class StoppingRule(NamedTuple):
    rtol: ArrayLike  # of the residual r, beside b
    slope: ArrayLike  # of A.H @ r, beside A and r
    condition: ArrayLike
    maxiter: ArrayLike


class Solution(NamedTuple):
    """With true norms, and the loop's estimates."""

    x: jax.Array
    istop: jax.Array
    steps: jax.Array
    residual: jax.Array
    undamped_residual: jax.Array
    slope: jax.Array
    size: jax.Array
    estimates: Estimates


def _iterate(
    variants: list[Variant],
    products: tuple[Linear, Linear],
    b: jax.Array,
    x0: jax.Array,
    rule: StoppingRule,
    undamped: Linear = same,
) -> Solution:
    """Try each variant in turn, on the problem scaled so that no square is out of range."""
    a, gain = normalised(products[0], x0)
    b = b / (size := magnitude(b))
    ratio = size / gain
    of_b = jnp.where((b == 0).all(), norm(a(x0 / ratio)), norm(b))
    rtol, tolerance, most_condition = (jnp.asarray(x, of_b.dtype) for x in rule[:3])
    aim = jnp.maximum(rtol, epsilon(b.dtype) / 2) * of_b

    def adjoint(y: jax.Array) -> jax.Array:
        return products[1](y) * (1 / gain)

    def run(variant: Variant, now: Progress, scale: jax.Array) -> Run:
        left = jnp.asarray(rule.maxiter - now.steps)
        task = bidiagonal.Task(
            a, adjoint, now.residual / scale, aim / scale, tolerance, most_condition, left
        )
        found = bidiagonal.run(task, variant.is_lsmr, variant.window, variant.wants_variances)
        # A further run is short, and sees less of the matrix.
        return found._replace(notes=jax.tree.map(jnp.maximum, now.notes, found.notes))

    def fits(now: Progress, claim: judge.Claim) -> jax.Array:
        return judge.solves(a, b, now.x, norm(now.residual), rtol * of_b, claim)

    def accepts(now: Progress, claim: judge.Claim) -> jax.Array:
        slope, residual = norm(adjoint(now.residual)), norm(now.residual)
        frobenius = Estimates(*now.notes).frobenius
        return fits(now, claim) | judge.is_stationary(
            slope, residual, frobenius, tolerance, now.x, claim
        )

    x, zero = x0 / ratio, jnp.zeros_like(of_b)
    residual, blank = b - a(x), Estimates(zero, zero, zero, jnp.zeros_like(x0.real))
    is_done = (norm(residual) <= rtol * of_b) | (norm(adjoint(residual)) == 0)
    now = start = Progress(x, residual, is_done & jnp.isfinite(of_b), blank)
    for variant in variants:
        if variant is not variants[0]:  # what a failed run added may lie in the null space
            now = jax.tree.map(
                functools.partial(jnp.where, now.is_solved),
                now._replace(least=zero),
                start._replace(least=zero),
            )
        now = until_solved(
            functools.partial(run, variant), a, b, accepts, now, jnp.asarray(rule.maxiter)
        )
    (x, is_solved), found = scaled_back(now, ratio), Estimates(*now.notes)
    reasons = [
        ~is_solved & (found.condition > most_condition),
        ~is_solved,
        now.steps == 0,
        fits(now, judge.Claim(is_solved, norm(now.x))),
    ]
    return Solution(
        nan_unless(is_finite(now.residual), x),
        jnp.select(reasons, [ILL_CONDITIONED, UNFINISHED, AT_START, FITS], IS_LEAST).astype(
            "int32"
        ),
        jnp.asarray(now.steps, "int32"),
        size * norm(now.residual),
        size * norm(undamped(now.residual)),
        size * norm(adjoint(now.residual)) * gain,
        norm(x),
        Estimates(
            gain * found.largest,
            gain * found.frobenius,
            found.condition,
            found.variances / gain / gain,
        ),
    )


def _pseudoinverse(is_adjoint: bool, problem: Problem, b: jax.Array, rtol: jax.Array) -> jax.Array:
    """``pinv(A) @ b`` or ``pinv(A.H) @ b``, or NaN. Only rounding may end it short of a fit."""
    products: tuple[Linear, Linear]
    products, x0 = (problem.times, problem.adjoint_times), jnp.zeros_like(problem.x0)
    if is_adjoint:
        products, x0 = (problem.adjoint_times, problem.times), jnp.zeros_like(problem.target())
    window = min(int(numpy.clip(_STURDY_ELEMENTS // max(len(x0), 1), *_STURDY_WINDOWS)), len(x0))
    variants = [Variant("", is_lsmr=False), Variant("", is_lsmr=False, window=window)]
    rule = StoppingRule(rtol, 0.0, jnp.inf, default_steps(min(len(b), len(x0))) + 100)
    found = _iterate(variants, products, b, x0, rule)
    return nan_unless(found.istop < ILL_CONDITIONED, found.x)


_SIDES = {side: functools.partial(_pseudoinverse, side) for side in (False, True)}


def _exact(problem: Problem, rtol: jax.Array, is_adjoint: bool, b: jax.Array) -> jax.Array:
    """``_pseudoinverse`` as a linear function of ``b``. JAX's must be square, so it is padded."""
    taken, given = len(problem.target()), len(problem.x0)
    if is_adjoint:
        taken, given = given, taken

    def padded(x: jax.Array) -> jax.Array:
        return problem.joined(x, jnp.zeros(max(taken, given) - len(x), x.dtype))

    def cut(x: jax.Array, length: int) -> jax.Array:
        return problem.parted(x, length)[0]

    def forward(b: jax.Array) -> jax.Array:
        return padded(compiled(_SIDES[is_adjoint], problem, cut(b, taken), rtol))

    def backward(b: jax.Array) -> jax.Array:
        return padded(compiled(_SIDES[not is_adjoint], problem, cut(b, given).conj(), rtol).conj())

    return cut(derivatives.implicitly(same, padded(b), forward, backward), given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(variant: Variant, problem: Problem, rule: StoppingRule) -> Solution:
    products = problem.times, problem.adjoint_times
    return _iterate([variant], products, problem.target(), problem.x0, rule, problem.undamped)


def _derivative(
    variant: Variant, primals: tuple[Problem, StoppingRule], tangents: tuple[Problem, StoppingRule]
) -> tuple[Solution, Solution]:
    """The derivative of the exact solution, for as long as the rank stays the same."""
    (problem, rule), (moving, _), solution = primals, tangents, _solve(variant, *primals)
    a, damp = derivatives.first_order((problem.a, problem.damp), variant.who)
    fixed = lax.stop_gradient(problem)._replace(a=a, damp=damp)
    rtol = jnp.clip(lax.stop_gradient(rule.rtol), epsilon(problem.b.dtype) ** 0.75, _LOOSEST)
    inverse = functools.partial(_exact, fixed, rtol)

    def change_of_adjoint(y: jax.Array) -> jax.Array:
        return derivatives.change(lambda p: p.adjoint_times(y), problem, moving)

    # The part of x in the null space is that of x0, and moves with both.
    x, free = solution.x, derivatives.change(lambda p: p.x0, problem, moving)
    turn = jnp.zeros_like(problem.target())
    if matrix_moves := derivatives.moves((moving.a, moving.damp)):
        x = problem.x0 + inverse(False, problem.target() - fixed.times(problem.x0))
        free += change_of_adjoint(inverse(True, x - problem.x0))
        turn = inverse(True, change_of_adjoint(problem.target() - fixed.times(x)))
    moved = derivatives.change(lambda p: p.target() - p.times(x), problem, moving)
    if matrix_moves or derivatives.moves(moving.x0):
        dx = inverse(False, moved + turn - derivatives.transposable(fixed.times)(free)) + free
    else:
        dx = inverse(False, moved)
    message = f"{variant.who}: only x has a derivative. Compute the norms that you need from x."
    others = jax.tree.map(lambda y: derivatives.lacking(y, dx, message), solution[1:])
    return solution, Solution(dx, *others)


_solve.defjvp(_derivative, symbolic_zeros=True)


def solve(variant: Variant, problem: Problem, rule: StoppingRule) -> Solution:
    return staying_split(problem.a.shape, _solve, variant, problem, rule)
