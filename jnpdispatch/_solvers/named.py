"""The iterative solvers that users call by SciPy's names, with their derivatives.

The solution meets the user's tolerance or is reported. A derivative has nowhere to report, so its
solve is rescued like that of ``np.linalg.solve``, and is NaN if that fails too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jnpdispatch import _varying
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.linear.parts import Part, lacks_adjoint
from jnpdispatch.containers.sparse.sharded import holds_sharded

from . import derivatives, meshes, rescue
from .iterative.gmres import Cycles
from .iterative.precision import Attempt
from .iterative.square import Loop, Products, Solution, Tolerances, iterate
from .vectors import epsilon, nan_unless, norm, probe_like, same

Pair = tuple[jax.Array, jax.Array]

_LOOSEST = 1e-5  # tolerance of a derivative
_MOST_ASYMMETRY = 0.05  # of a matrix whose preconditioner serves its transpose too


class _IfItServes(Part):
    """A preconditioner, or the identity if ``serves`` is false."""

    part: Part
    serves: jax.Array

    def times(self, x: jax.Array) -> jax.Array:
        return meshes.cond(self.serves, flat(self.part, x.dtype)._times, same, x)  # type: ignore[no-any-return]

    def transposed(self) -> Part:
        return self.flipped(part=self.part.transposed())

    def children(self) -> Sequence[Part]:
        return [self.part]


class System(NamedTuple):
    """A matrix, and a preconditioner or None."""

    a: LinearMap
    m: LinearMap | None = None

    def products(self) -> Products:
        a, m = self
        if m is None:
            return Products(a._times, same, (a.H._times, same))
        return Products(a._times, m._times, (a.H._times, m.H._times))

    def transposed(self, loop: Loop, like: jax.Array) -> "System":
        """The transposed system, for vectors like ``like``, also where an adjoint is lacking."""
        a, m = self
        is_hermitian = loop.name in ("cg", "minres")
        transpose = a._conjugated() if is_hermitian and lacks_adjoint(a) else a.T
        if m is None or not lacks_adjoint(m):
            return System(transpose, None if m is None else m.T)
        if is_hermitian:
            return System(transpose, m._conjugated())
        # For a matrix that is far from symmetric, the wrong preconditioner is worse than none.
        sample = m._times(probe_like(like))
        image = a._times(sample)
        serves = norm(transpose._times(sample) - image) <= _MOST_ASYMMETRY * norm(image)
        return System(transpose, flat(_IfItServes(m.shape, m._part, serves), m.dtype))


Arguments = tuple[System, jax.Array, jax.Array | None, Tolerances]


def _as_asked(
    loop: Loop, system: System, b: jax.Array, x0: jax.Array | None, tolerances: Tolerances
) -> Solution:
    then = None
    if loop.name.startswith("bicg"):  # they can diverge whatever their start, and GMRES cannot
        then = dataclasses.replace(loop, name="gmres", cycles=Cycles(10, kept=2))
    return iterate(loop, system.products(), b, x0, tolerances, then)


def _solved_or_nan(loop: Loop, system: System, b: jax.Array, rtol: ArrayLike) -> jax.Array:
    x, info = iterate(loop, system.products(), b, None, Tolerances(rtol))
    guess = None if system.m is None else system.m._part
    in_need = rescue.System(system.a._part, rescue.working_depth(len(b)), guess, rtol=rtol)
    return rescue.of_solve(in_need, b, Attempt(x, info == 0)) if len(b) else x


def _of_transpose(loop: Loop, system: System, b: jax.Array, rtol: ArrayLike) -> jax.Array:
    return compiled(_solved_or_nan, loop, system.transposed(loop, b), b, rtol)


def _derivative_tolerance(b: jax.Array, tolerances: Tolerances) -> jax.Array:
    """A derivative is linear, so its tolerance must be relative."""
    return jnp.clip(lax.stop_gradient(tolerances.rtol), epsilon(b.dtype) ** 0.75, _LOOSEST)


def _transposable(
    loop: Loop, system: System, b: jax.Array, x0: jax.Array | None, tolerances: Tolerances
) -> Solution:
    """The solution as a linear function of ``b``, which ``lax.custom_root`` will transpose.

    ``info`` rides along as one more unknown, since ``vmap`` would batch anything in ``has_aux``.
    """

    def product(pair: Pair) -> Pair:
        return derivatives.transposable(system.a._times)(pair[0]), pair[1]

    def forward(pair: Pair) -> Pair:
        x, info = _as_asked(loop, system, pair[0], x0, tolerances)
        return x, info.astype(b.dtype)

    def backward(pair: Pair) -> Pair:
        rtol = _derivative_tolerance(pair[0], tolerances)
        return _of_transpose(loop, system, pair[0], rtol), jnp.zeros_like(pair[1])

    x, info = derivatives.implicitly(product, (b, b.sum()), forward, backward)
    return Solution(x, info.real.astype("int32"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve(loop: Loop, is_traced: bool, arguments: Arguments) -> Solution:
    if is_traced and not loop.callback:
        return _transposable(loop, *arguments)
    return _as_asked(loop, *arguments)


def _derivative(
    loop: Loop, is_traced: bool, primals: tuple[Arguments], tangents: tuple[Arguments]
) -> tuple[Solution, Solution]:
    """The implicit derivative, by a solve that has no start, no ``atol`` and no ``maxiter``."""
    (system, b, _, tolerances), (d_system, db, *_) = primals[0], tangents[0]
    solution = _solve(loop, is_traced, *primals)
    cycles = loop.cycles._replace(counts_steps=False)
    loop = Loop(loop.name, cycles, is_split=loop.is_split)  # with no callback
    moved = db if derivatives.moves(db) else jnp.zeros_like(b)
    if derivatives.moves(d_system.a):
        x, info = solution
        if tolerances.maxiter is not None:  # a solve that was cut short on purpose is finished here
            x, info = _solve(loop, False, (system, b, x, tolerances._replace(maxiter=None)))
        x = nan_unless(info == 0, x)
        moved -= derivatives.change(lambda a: a._times(x), system.a, d_system.a)
    rtol = _derivative_tolerance(b, tolerances)
    dx = derivatives.implicitly(
        derivatives.transposable(system.a._times),
        moved,
        lambda b: compiled(_solved_or_nan, loop, system, b, rtol),
        lambda b: _of_transpose(loop, system, b, rtol),
    )
    return solution, Solution(dx, derivatives.none_for(solution.info))


_solve.defjvp(_derivative, symbolic_zeros=True)


def _solve_traced(loop: Loop, arguments: Arguments) -> Solution:
    return _solve(loop, True, arguments)


def _solve_concrete(loop: Loop, arguments: Arguments) -> Solution:
    return _solve(loop, False, arguments)


def solve(
    loop: Loop, system: System, b: jax.Array, x0: jax.Array | None, tolerances: Tolerances
) -> Solution:
    """Solve by ``loop``. ``b`` and ``x0`` are flat, and have a dtype that can hold the result."""
    run = _solve_traced if isinstance(b, jax.core.Tracer) else _solve_concrete
    b = _varying.like(b, system)
    loop = dataclasses.replace(loop, is_split=holds_sharded(system))
    if loop.callback:  # the cache of programs must not keep it alive
        return run(loop, (system, b, x0, tolerances))
    return meshes.staying_split(b.shape, run, loop, (system, b, x0, tolerances))
