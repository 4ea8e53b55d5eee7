"""SciPy's ``lsqr`` and ``lsmr``. ``_solvers/iterative/least_squares.py`` runs them."""

import inspect
import types

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch._solvers.iterative import least_squares
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values

from .._mirror import Function, label, mirrors
from . import _in_scipy, _operands
from ._in_scipy import Arguments
from ._operands import Operand

_NOTE = """On JAX values it is a loop in the program. ``istop`` is 1 only if the true residual is
small beside ``b``. ``x`` has derivatives in ``A``, ``b``, ``damp`` and ``x0``, as long as the rank
stays the same. The other results have none."""


def _in_loop(
    name: str, a: Operand, b: Values, x0: Values | None, given: Arguments, dtype: jnp.dtype
) -> tuple[jax.Array, ...]:
    matrix, damp, is_lsmr = a.as_map(dtype), given["damp"], name == "lsmr"
    dtype, real = matrix.dtype, jnp.finfo(matrix.dtype).dtype
    x0 = jnp.zeros(a.shape[1], dtype) if x0 is None else jnp.asarray(x0, dtype)
    damp = jnp.asarray(damp, real) if is_traced(damp) or damp else None
    most = _operands.most_steps(given.get("maxiter" if is_lsmr else "iter_lim"))
    limits = least_squares.StoppingRule(
        jnp.maximum(given["atol"], given["btol"]),
        given["atol"],
        jnp.where(given["conlim"] > 0, given["conlim"], jnp.inf),
        (min(a.shape) if is_lsmr else 2 * a.shape[1]) if most is None else most,
    )
    method = least_squares.Variant(a.who, is_lsmr, bool(given.get("calc_var")))
    problem = least_squares.Problem(matrix, jnp.asarray(b, dtype), x0, damp)
    x, istop, steps, residual, undamped, slope, size, found = least_squares.solve(
        method, problem, limits
    )
    if is_lsmr:
        return x, istop, steps, residual, slope, found.frobenius, found.condition, size
    estimates = found.frobenius, found.condition
    return x, istop, steps, undamped, residual, *estimates, slope, size, found.variances


def solver(source: types.ModuleType, name: str) -> Function:
    who, parameters = label(source, name), inspect.signature(getattr(source, name)).parameters
    defaults = {n: parameters[n].default for n in ("damp", "atol", "btol", "conlim", "x0")}

    @mirrors(source, _NOTE, name)
    def solve(*args: object, **kwargs: object) -> tuple[object, ...]:
        given = defaults | _operands.given(name, args, kwargs)
        if _operands.are_numpys(given.values()):
            return _in_scipy.least_squares(name, given)
        a, sides, start = Operand(given.pop("A"), who, False), given.pop("b"), given.pop("x0")
        outputs, inputs = a.spaces()
        b = _operands.flat_vector(sides, outputs, who, "b")
        x0 = None if start is None else _operands.flat_vector(start, inputs, who, "x0")
        dtype = _operands.working_dtype(a, b, x0)
        if not is_traced(given):
            _operands.check_tolerance(who, max(given["atol"], given["btol"]), dtype)
        if _operands.runs_in_scipy(a, {}, (b, x0, given), dtype, bool(given.get("show"))):
            given = _operands.on_host(given | {"A": a, "b": b, "x0": x0}, dtype)
            x, *others = _operands.as_results(_in_scipy.least_squares(name, given), dtype)
        else:
            x, *others = _in_loop(name, a, b, x0, given, dtype)
        others = [y if numpy.ndim(y) or is_traced(x) else numpy.asarray(y).item() for y in others]
        return _operands.shaped_solution(x, a, sides, start), *others

    return solve
