"""``lsqr`` and ``lsmr``, with the derivative of the pseudoinverse."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg

from .._convert import is_traced
from .._mirror import arguments, label, mirrors
from . import _host, _maps
from ._derivatives import as_linear, first_order, lacking
from ._iterative import vector
from ._maps import Map
from ._operator import check_names, like_vector

_NORMS = {"lsqr": 6, "lsmr": 5}  # how many it reports
_GAVE_UP = 3, 6, 7  # values of istop
_NOTE = """It runs under ``jit`` and ``vmap``. ``x`` has derivatives in ``A``, ``b``, ``damp`` and
``x0``, as long as the rank stays the same. The other results have none."""


def _run(name: str, options: dict[str, Any], a: Map, arrays: dict[str, Any]) -> Any:
    def routine(operators: dict[str, Any], arrays: dict[str, Any]) -> Any:
        return tuple(getattr(scipy.sparse.linalg, name)(**operators, **arrays, **options))

    real, count = _host.shaped(jnp.finfo(a.dtype).dtype), _host.shaped("int32")
    like = _host.shaped(a.dtype, a.shape[1]), count, count, *[real] * _NORMS[name]
    variances = [_host.shaped(real.dtype, a.shape[1])] * (name == "lsqr")
    return _host.run(routine, (*like, *variances), {"A": a}, arrays)


_solve = jax.custom_jvp(_run, nondiff_argnums=(0, 1))


def _stacked(a: Map, damp: Any, x: Any) -> Any:
    """The product with ``[A; damp I]``, whose plain least squares is the damped one of ``A``."""
    return jnp.concatenate([a(x), damp * x])


def _stacked_adjoint(a: Map, damp: Any, y: Any) -> Any:
    return a.adjoint(y[: a.shape[0]]) + damp * y[a.shape[0] :]


def _pseudoinverse(a: Map, damp: Any, tolerance: float, is_adjoint: bool, b: Any) -> Any:
    rows, columns = a.shape

    def routine(operators: dict[str, Any], arrays: Any) -> Any:
        plain, (b, damp) = scipy.sparse.linalg.aslinearoperator(operators["A"]), arrays
        stacked = scipy.sparse.linalg.LinearOperator(
            (rows + columns, columns),
            lambda x: numpy.concatenate([plain.matvec(x), damp * x]),
            lambda y: plain.rmatvec(y[:rows]) + damp * y[rows:],
            dtype=plain.dtype,
        )
        limits = {"atol": tolerance, "btol": tolerance, "conlim": 0, "maxiter": 10 * columns + 100}
        x, reason, *_ = scipy.sparse.linalg.lsmr(stacked.H if is_adjoint else stacked, b, **limits)
        return x * (numpy.nan if reason in _GAVE_UP else 1)

    length = rows + columns if is_adjoint else columns
    return _host.run(routine, _host.shaped(a.dtype, length), {"A": a}, (b, damp))


@_solve.defjvp
def _derivative(name: str, options: dict[str, Any], primals: Any, tangents: Any) -> Any:
    who, (a, arrays), (da, d_arrays) = f"sparse.linalg.{name}", primals, tangents
    x, *others = _solve(name, options, a, arrays)
    tolerance = max(min(options["atol"], options["btol"], 1e-6), jnp.finfo(a.host_dtype).eps)
    fixed: tuple[Map, Any] = first_order((a, arrays["damp"]), who)

    def inverse(is_adjoint: bool, b: Any) -> Any:
        solve = functools.partial(_pseudoinverse, *fixed, float(tolerance))
        return as_linear(
            functools.partial(solve, is_adjoint),
            lambda y: solve(not is_adjoint, y.conj()).conj(),
            b,
            sum(a.shape) if is_adjoint else a.shape[1],
        )

    def residual(a: Map, arrays: dict[str, Any]) -> Any:
        target = jnp.concatenate([arrays["b"], arrays["damp"] * arrays["x0"]])
        return target - _stacked(a, arrays["damp"], x)

    def change_of_adjoint(y: Any) -> Any:
        moving = (a, arrays["damp"]), (da, d_arrays["damp"])
        return jax.jvp(lambda a, damp: _stacked_adjoint(a, damp, y), *moving)[1]

    # The last term is how the part of x in the null space, which is that of x0, moves.
    r, dr = jax.jvp(residual, primals, tangents)
    free = d_arrays["x0"] + change_of_adjoint(inverse(True, x - arrays["x0"]))
    dx = inverse(False, dr + inverse(True, change_of_adjoint(r)) - _stacked(*fixed, free)) + free
    message = f"{who}: only x has a derivative. Compute the norms that you need from x."
    return (x, *others), (dx, *(lacking(y, dx, message) for y in others))


def solver(source: types.ModuleType, name: str) -> Callable[..., Any]:
    who, parameters = label(source, name), inspect.signature(getattr(source, name)).parameters
    defaults = {n: parameters[n].default for n in ("damp", "atol", "btol", "x0")}

    @mirrors(source, _NOTE, name)
    def solve(*args: Any, **kwargs: Any) -> Any:
        given = defaults | arguments(source, name, args, kwargs)
        check_names(who, given["A"], given["b"], axes=[0])
        check_names(who, given["A"], given["x0"], axes=[1])
        matrix, b, x0 = _maps.operand(given.pop("A"), who, False), given.pop("b"), given.pop("x0")
        arrays = {"b": vector(b, matrix.shape[0], who, "b")}
        if x0 is not None:
            arrays["x0"] = vector(x0, matrix.shape[1], who, "x0")
        dtype, damp = _maps.working_dtype(matrix, *arrays.values()), given.pop("damp")
        _host.check_tolerance(who, max(given["atol"], given["btol"]), dtype)
        a, like = _maps.as_map(matrix, dtype), b if x0 is None else x0
        if not is_traced(a, arrays, damp):
            x, *others = _run(name, given, a, arrays | {"damp": damp})
            return like_vector(x, like), *(y if y.ndim else y.item() for y in others)
        arrays = {"x0": jnp.zeros(a.shape[1], dtype)} | {
            n: jnp.asarray(x, dtype) for n, x in arrays.items()
        }
        x, *others = _solve(
            name, given, a, arrays | {"damp": jnp.asarray(damp, jnp.finfo(dtype).dtype)}
        )
        return like_vector(x, like), *others

    return solve
