"""SciPy's names for the iterative solvers of square systems. ``_solvers/named.py`` runs them."""

import inspect
import textwrap
import types

import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike

from jnpdispatch._solvers import named
from jnpdispatch._solvers.iterative.gmres import Cycles
from jnpdispatch._solvers.iterative.square import Loop, Tolerances
from jnpdispatch.containers.linear import aslinear
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.view.constants import eye

from .._mirror import Function, label, mirrors
from . import _in_scipy, _operands
from ._in_scipy import Arguments
from ._operands import Operand
from ._operator import LinearOperator

# The loop of _solvers/iterative that serves each name.
LOOPS = {
    "cg": "cg",
    "minres": "minres",
    "bicg": "bicg",
    "qmr": "bicg",
    "bicgstab": "bicgstab",
    "cgs": "bicgstab",
    "tfqmr": "bicgstab",
    "gmres": "gmres",
    "lgmres": "gmres",
    "gcrotmk": "gmres",
}
_PRECONDITIONERS = "M", "M1", "M2"
_FOR_NUMPY = "callback", "show", "check", "CU", "outer_v"  # they print, or are changed in place
_NOTE = """On JAX values it is {loop}, as a loop in the program, and under a transform ``info`` is
an array. ``info`` is zero only if the true residual is small. Derivatives in ``A`` and ``b`` are
those of the exact solution, by a second solve, and are NaN if that fails."""
_DESCRIPTIONS = {
    "cg": "the method of conjugate gradients",
    "minres": "MINRES",
    "bicg": "BiCG, with GMRES if that breaks down",
    "bicgstab": "BiCGStab, with GMRES if that breaks down",
    "gmres": "restarted GMRES",
    "lgmres": "LGMRES, which is restarted GMRES that also searches along earlier corrections",
}
_DESCRIPTIONS["gcrotmk"] = _DESCRIPTIONS["lgmres"]


def _loop(name: str, given: Arguments) -> Loop:
    shown, callback = given.get("callback_type", "legacy"), given.get("callback")
    if shown not in ("x", "pr_norm", "legacy"):
        raise ValueError(f"gmres: callback_type must be 'x', 'pr_norm' or 'legacy', not {shown!r}.")
    if name == "lgmres":
        cycles = Cycles(int(given.get("inner_m", 30)), int(given.get("outer_k", 3)))
    elif name == "gcrotmk":
        restart = int(given.get("m", 20))
        cycles = Cycles(restart, int(given.get("k", restart)))
    else:  # with a callback of the legacy type, SciPy's maxiter counts steps and not cycles
        counts_steps = name == "gmres" and shown == "legacy" and bool(callback)
        cycles = Cycles(
            int(given.get("restart", 20)), counts_steps=counts_steps and "maxiter" in given
        )
    return Loop(LOOPS[name], cycles, callback, shows_residual=name == "gmres" and shown != "x")


def _system(
    a: Operand, others: dict[str, Operand], shift: ArrayLike | None, dtype: jnp.dtype
) -> named.System:
    matrix, m = a.as_flat_map(dtype), None
    if shift is not None:
        matrix -= shift * aslinear(eye(a.shape[0], dtype=dtype))
    for x in others.values():  # qmr's two are the factors of one
        m = x.as_flat_map(dtype) if m is None else x.as_flat_map(dtype) @ m
    return named.System(matrix, m)


def _check_tolerances(who: str, rtol: float, atol: float, b: Values, dtype: jnp.dtype) -> None:
    if is_traced(rtol, atol):
        return
    if atol < 0:
        raise ValueError(f"{who}: atol must not be negative, but is {atol}.")
    if not atol:
        _operands.check_tolerance(who, rtol, dtype)
    elif not is_traced(b) and (size := numpy.linalg.norm(numpy.asarray(b, complex))):
        _operands.check_tolerance(who, max(rtol, atol / size), dtype)


def solver(source: types.ModuleType, name: str) -> Function:
    who, parameters = label(source, name), inspect.signature(getattr(source, name)).parameters
    defaults = {n: parameters[n].default for n in ("rtol", "atol") if n in parameters}

    loop = _DESCRIPTIONS.get(name, _DESCRIPTIONS[LOOPS[name]])

    @mirrors(source, textwrap.fill(_NOTE.format(loop=loop), 100), name)
    def solve(*args: object, **kwargs: object) -> tuple[object, object]:
        given = defaults | _operands.given(name, args, kwargs)
        if "M" in parameters and "M" not in given and hasattr(matrix := given["A"], "psolve"):
            given["M"] = LinearOperator(
                matrix.shape, matrix.psolve, getattr(matrix, "rpsolve", None)
            )
        if isinstance(start := given.get("x0"), str) and start != "Mb":
            raise ValueError(f"{who}: x0 must be a vector or 'Mb', not {start!r}.")
        if _operands.are_numpys(given.values()):
            return _in_scipy.solve(name, given)
        a, sides, start = Operand(given.pop("A"), who), given.pop("b"), given.pop("x0", None)
        others, (outputs, inputs) = _operands.helpers(given, _PRECONDITIONERS, a), a.spaces()
        b = _operands.flat_vector(sides, outputs, who, "b")
        dtype = _operands.working_dtype(a, b)
        is_given = not (start is None or isinstance(start, str))
        x0 = _operands.flat_vector(start, inputs, who, "x0") if is_given else start and b
        is_from_m = isinstance(start, str) and "M" in others
        rtol, atol = given["rtol"], given.get("atol", 0.0)
        _check_tolerances(who, rtol, atol, b, dtype)
        numbers = [x for key, x in given.items() if key not in _FOR_NUMPY]
        is_for_numpy = any(given.get(key, False) is not False for key in _FOR_NUMPY)
        if _operands.runs_in_scipy(a, others, (b, x0, numbers), dtype, is_for_numpy):
            given |= {"A": a, "b": b, "x0": start if is_from_m else x0} | others
            found, info = _in_scipy.solve(name, _operands.on_host(given, dtype))
            return _operands.shaped_solution(_operands.as_results(found, dtype), a, sides), info
        system = _system(a, others, given.get("shift"), dtype)
        dtype = jnp.result_type(*(x.dtype for x in system if x is not None))
        b, x0 = jnp.asarray(b, dtype), None if x0 is None else jnp.asarray(x0, dtype)
        x0 = system.m @ b if is_from_m and system.m is not None else x0
        tolerances = Tolerances(rtol, atol, _operands.most_steps(given.get("maxiter")))
        x, code = named.solve(_loop(name, given), system, b, x0, tolerances)
        return _operands.shaped_solution(x, a, sides), code if is_traced(code) else int(code)

    return solve
