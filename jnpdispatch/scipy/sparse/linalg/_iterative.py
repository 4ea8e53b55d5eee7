"""The iterative solvers of square systems, and their implicit derivative."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import scipy.sparse.linalg
from jax import lax

from .._convert import is_traced, staying_concrete
from .._mirror import arguments, label, mirrors
from . import _host, _loops, _maps
from ._derivatives import unless
from ._hooks import dense
from ._maps import Map
from ._operator import LinearOperator, check_names, like_vector

_PRECONDITIONERS = "M", "M1", "M2"
_NEED_ADJOINTS = "bicg", "qmr"
_KEPT_FOR_DERIVATIVES = "restart", "inner_m", "outer_k", "m", "k"
_NOTE = """It runs under ``jit`` and ``vmap``, where ``info`` is an array. Derivatives in ``A`` and
``b`` are those of the exact solution, by a second solve, and are NaN if that does not converge."""


class _Plan(NamedTuple):
    name: str
    options: dict[str, Any]

    @property
    def has_loop(self) -> bool:
        return self.name in _loops.LOOPS and "callback" not in self.options


def vector(x: Any, length: int, who: str, name: str) -> Any:
    flat = dense(x)
    if flat.shape not in ((length,), (length, 1)):
        raise ValueError(
            f"{who}: {name} has the shape {flat.shape}, and A needs ({length},). For several "
            "vectors, use jax.vmap."
        )
    with staying_concrete(flat):
        return flat.ravel()


def _run(plan: _Plan, maps: dict[str, Map], arrays: dict[str, Any]) -> Any:
    if plan.has_loop and is_traced(maps, arrays):
        options = {key: x for key, x in plan.options.items() if key != "callback_type"}
        return _loops.solve(plan.name, options, maps, arrays)

    def routine(operators: dict[str, Any], arrays: dict[str, Any]) -> Any:
        if plan.name not in _NEED_ADJOINTS:
            operators["A"] = _host.for_products(operators["A"])
        return getattr(scipy.sparse.linalg, plan.name)(**operators, **arrays, **plan.options)

    like = _host.shaped(maps["A"].dtype, len(arrays["b"])), _host.shaped("int32")
    return _host.run(routine, like, maps, arrays)


_solve = jax.custom_jvp(_run, nondiff_argnums=(0,))


def _times(a: Map, shift: Any, x: Any) -> Any:
    return a(x) if shift is None else a(x) - shift * x


def _tolerances(arrays: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """A derivative is linear, so its tolerance must be relative."""
    size, rtol = jnp.linalg.norm(arrays["b"]), arrays["rtol"]
    absolute = jnp.minimum(arrays.get("atol", 0.0) / jnp.where(size > 0, size, 1), 1e-5)
    relative = jnp.maximum(jnp.maximum(rtol, absolute), jnp.finfo(dtype).eps ** 0.75)
    return {"rtol": relative} | ({"atol": 0.0} if "atol" in arrays else {})


@_solve.defjvp
def _derivative(plan: _Plan, primals: Any, tangents: Any) -> Any:
    (maps, arrays), (d_maps, d_arrays) = primals, tangents
    x, info = _solve(plan, maps, arrays)
    a, shift = maps["A"], arrays.get("shift")
    moved = d_maps["A"], d_arrays.get("shift")
    _, d_product = jax.jvp(lambda a, shift: _times(a, shift, x), (a, shift), moved)
    again = _Plan(plan.name, {k: v for k, v in plan.options.items() if k in _KEPT_FOR_DERIVATIVES})
    numbers = _tolerances(arrays, x.dtype) | ({} if shift is None else {"shift": shift})

    is_symmetric = plan.name in ("cg", "minres") and x.dtype.kind != "c"

    def solve(is_transposed: bool, _: Any, b: Any) -> Any:
        flipped = {n: m.T if is_transposed and m.has_adjoint else m for n, m in maps.items()}
        if is_transposed and not (a.has_adjoint or is_symmetric):
            return unless(b != 0, b, f"A gradient through {plan.name}: {_maps.NO_ADJOINT}")
        y, info = _solve(again, flipped, numbers | {"b": b})
        return jnp.where(info == 0, y, jnp.nan)

    solvers = (functools.partial(solve, is_transposed) for is_transposed in (False, True))
    change = d_arrays["b"].astype(x.dtype) - d_product
    dx = lax.custom_linear_solve(functools.partial(_times, a, shift), change, *solvers)
    return (x, info), (dx, jnp.zeros_like(info, jax.dtypes.float0))


def solver(source: types.ModuleType, name: str) -> Callable[..., Any]:
    who, parameters = label(source, name), inspect.signature(getattr(source, name)).parameters
    defaults = {n: parameters[n].default for n in ("rtol", "atol") if n in parameters}

    @mirrors(source, _NOTE, name)
    def solve(*args: Any, **kwargs: Any) -> Any:
        given = arguments(source, name, args, kwargs)
        given = defaults | {key: x for key, x in given.items() if x is not None}
        matrix, b = given.pop("A"), given.pop("b")
        check_names(who, matrix, b, given.get("x0"))
        a = _maps.operand(matrix, who)
        if "M" in parameters and "M" not in given and hasattr(matrix, "psolve"):
            given["M"] = LinearOperator(a.shape, matrix.psolve, getattr(matrix, "rpsolve", None))
        others = _maps.helpers({n: given.pop(n, None) for n in _PRECONDITIONERS}, a.shape, who)
        arrays: dict[str, Any] = {n: given.pop(n) for n in ("rtol", "atol", "shift") if n in given}
        arrays["b"] = vector(b, a.shape[0], who, "b")
        dtype = _maps.working_dtype(a, arrays["b"])
        if not is_traced(arrays["b"]) and not jnp.issubdtype(arrays["b"].dtype, jnp.inexact):
            arrays["b"] = arrays["b"].astype(dtype)
        if isinstance(x0 := given.pop("x0", None), str):
            if x0 != "Mb":
                raise ValueError(f"{who}: x0 must be a vector or 'Mb', not {x0!r}.")
            x0 = others["M"] @ arrays["b"] if "M" in others else arrays["b"]
        if x0 is not None:
            arrays["x0"] = vector(x0, a.shape[0], who, "x0")
        _check_tolerances(who, arrays, dtype)
        maps = {n: _maps.as_map(x, dtype) for n, x in {"A": a, **others}.items()}
        if is_traced(maps, arrays):
            arrays |= {n: jnp.asarray(arrays[n], dtype) for n in ("b", "x0") if n in arrays}
            x, info = _solve(_Plan(name, given), maps, arrays)
            return like_vector(x, b), info
        x, info = _run(_Plan(name, given), maps, arrays)
        return like_vector(x, b), int(info)

    return solve


def _check_tolerances(who: str, arrays: dict[str, Any], dtype: Any) -> None:
    rtol, atol, b = arrays["rtol"], arrays.get("atol", 0), arrays["b"]
    if is_traced(rtol, atol):
        return
    if atol < 0:
        raise ValueError(f"{who}: atol must not be negative, but is {atol}.")
    if not atol:
        _host.check_tolerance(who, rtol, dtype)
    elif not is_traced(b) and (size := _host.norm(b)):
        _host.check_tolerance(who, max(rtol, atol / size), dtype)
