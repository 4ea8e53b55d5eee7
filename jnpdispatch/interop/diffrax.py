"""Implicit time steps in diffrax that stay sparse, in their derivatives too.

diffrax differentiates each stage with a dense Jacobian, whatever linear solver it was given. So
here its own step runs without derivatives, and each stage then gets one from its equation.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import diffrax
import equinox
import jax
import jax.numpy as jnp
import lineax
from jax import lax

from ..containers.linear.parts import Matrix
from ..containers.linear.spaces import Vector
from .lineax import Direct

__all__ = ["Sparse"]


def _combination(start: Vector, weights: Any, stages: list[Vector]) -> Vector:
    def of_leaves(y: jax.Array, *ks: jax.Array) -> jax.Array:
        return sum(map(operator.mul, map(float, weights), ks), y)  # type: ignore[no-any-return]

    return jax.tree.map(of_leaves, start, *stages)


def _with_derivative_of(value: Vector, twin: Vector) -> Vector:
    return jax.tree.map(lambda x, y: x + (y - lax.stop_gradient(y)), value, twin)


@equinox.filter_custom_jvp
def _root(residual: Callable[[Vector], Vector], known: Vector, solver: Direct) -> Vector:
    """A root that is known, with its implicit derivative.

    From JAX 0.12, ``lax.custom_root`` hides its Jacobian in one primitive, which looks dense.
    """
    return known


@_root.def_jvp
def _root_jvp(
    primals: tuple[Any, Vector, Direct], tangents: tuple[Any, ...]
) -> tuple[Vector, Vector]:
    (residual, _, solver), k = primals, _root(*primals)
    _, moved = equinox.filter_jvp(lambda f: f(k), (residual,), tangents[:1])
    moved = jax.tree.map(lambda x, t: jnp.zeros_like(x) if t is None else -t, k, moved)
    jacobian = lineax.JacobianLinearOperator(lambda k, f: f(k), k, residual)
    return k, lineax.linear_solve(jacobian, moved, solver).value


class Sparse(diffrax.AbstractAdaptiveSolver, diffrax.AbstractWrappedSolver):  # type: ignore[misc]
    """An implicit Runge-Kutta solver whose steps and derivatives use sparse factorisations.

    Args:
      solver: one of diffrax's with a single tableau, such as ``diffrax.Kvaerno5()``.
      method: as for :func:`jnpdispatch.sparse.factorize`.
      pattern: that of the vector field's Jacobian, as for ``interop.lineax.Direct``.

    Examples:
      >>> import diffrax
      >>> from jnpdispatch.interop.diffrax import Sparse
      >>> decay, solver = diffrax.ODETerm(lambda t, y, _: -y), Sparse(diffrax.Kvaerno3())
      >>> start, steps = np.ones(2), diffrax.PIDController(rtol=1e-4, atol=1e-4)
      >>> found = diffrax.diffeqsolve(decay, solver, 0, 1, 0.1, start, stepsize_controller=steps)
      >>> print(found.ys.round(2))
      [[0.37 0.37]]
    """

    solver: Any

    def __init__(self, solver: Any, method: str = "auto", *, pattern: Matrix | None = None) -> None:
        if not isinstance(solver, diffrax.AbstractDIRK):
            raise TypeError(
                "interop.diffrax.Sparse takes an implicit Runge-Kutta solver, such as Kvaerno5, "
                f"and not a {type(solver).__name__}. For another, pass linear_solver="
                "interop.lineax.Direct() to its root finder."
            )
        direct = Direct(method, pattern=pattern)
        self.solver = equinox.tree_at(lambda s: s.root_finder.linear_solver, solver, direct)

    term_structure = property(lambda self: self.solver.term_structure)
    interpolation_cls = property(lambda self: self.solver.interpolation_cls)
    root_finder = property(lambda self: self.solver.root_finder)
    scan_kind = property(lambda self: self.solver.scan_kind)  # some adjoints set it

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def init(self, terms: Any, t0: jax.Array, t1: jax.Array, y0: Vector, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args)

    def func(self, terms: Any, t0: jax.Array, y0: Vector, args: Any) -> Vector:
        return self.solver.func(terms, t0, y0, args)

    def step(
        self,
        terms: Any,
        t0: jax.Array,
        t1: jax.Array,
        y0: Vector,
        args: Any,
        solver_state: Any,
        made_jump: jax.Array,
    ) -> tuple[Vector, Vector, dict[str, Vector], Any, Any]:
        plain = equinox.filter_closure_convert(
            lambda: self.solver.step(terms, t0, t1, y0, args, solver_state, made_jump)
        )
        arrays, rest = equinox.partition(plain, equinox.is_inexact_array)
        y1, error, found, state, result = equinox.combine(lax.stop_gradient(arrays), rest)()
        tableau, control, stages = self.solver.tableau, terms.contr(t0, t1), list[Vector]()
        rows: Iterable[tuple[Any, float, float]] = zip(
            [[], *tableau.a_lower], tableau.a_diagonal, [tableau.c1, *tableau.c], strict=True
        )
        for i, (weights, own, share) in enumerate(rows):
            known = _combination(y0, weights, stages)
            # As in diffrax. Rounding could carry t0 + (t1 - t0) over a jump that t1 stops short of.
            time = t1 if share == 1 else t0 + float(share) * (t1 - t0)
            # A step that failed is rejected, but a NaN in it would still reach the gradient.
            value = jax.tree.map(
                lambda k, i=i: jnp.where(diffrax.is_okay(result), k[i], 0), found["k"]
            )

            def residual(
                k: Vector, known: Vector = known, time: jax.Array = time, own: float = own
            ) -> Vector:
                wanted = terms.vf_prod(time, _combination(known, [own], [k]), args, control)
                return jax.tree.map(jnp.subtract, wanted, k)

            if own:
                closed = equinox.filter_closure_convert(residual, value)
                stages.append(_root(closed, value, self.root_finder.linear_solver))
            else:
                stages.append(_with_derivative_of(value, residual(value)))
        y1 = _with_derivative_of(y1, _combination(y0, tableau.b_sol, stages))
        ks = jax.tree.map(lambda *ks: jnp.stack(ks), *stages)
        return y1, error, {"y0": y0, "y1": y1, "k": ks}, state, result


def __dir__() -> list[str]:
    return __all__
