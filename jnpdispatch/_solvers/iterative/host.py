"""SciPy's linear solvers on NumPy values, with a check on their claims of success.

A routine gets the caller's own arguments. Only if it claims a success that the true residual
belies is it called again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import scipy
from numpy.typing import NDArray

from .. import judge
from ..vectors import epsilon, norm
from .least_squares import FITS, IS_LEAST, UNFINISHED

Arguments = dict[str, Any]  # by SciPy's names
Vector = Any  # NumPy's, which the judge's annotations do not name

_MOST_RUNS = 6
_CONVERGED, _STATIONARY = (1, 2, 4, 5), (2, 5)  # values of istop


def _claim(x: Vector, before: Vector | None) -> judge.Claim:
    return judge.Claim(numpy.True_, norm(x if before is None else x - before))  # type: ignore[arg-type]


def _product(matrix: object) -> Callable[[Vector], Vector]:
    operator = scipy.sparse.linalg.aslinearoperator(matrix)
    return lambda x: numpy.asarray(operator.matvec(x)).ravel()


def solve(name: str, arguments: Arguments) -> tuple[NDArray, int]:
    """``x`` and ``info`` by the routine of this name. ``arguments`` must have its ``rtol``."""
    routine = getattr(scipy.sparse.linalg, name)
    x, info = routine(**arguments)
    if info:
        return x, info
    a, shift = _product(arguments["A"]), arguments.get("shift", 0)
    b: Vector = numpy.asarray(arguments["b"], x.dtype).ravel()
    rtol, before = arguments["rtol"], None
    target = max(rtol * norm(b), arguments.get("atol") or 0)

    def product(x: Vector) -> Vector:
        return a(x) - shift * x if shift else a(x)

    for run in range(1, _MOST_RUNS + 1):
        residual = norm(b - product(x))
        if residual <= target or judge.solves(product, b, x, residual, target, _claim(x, before)):
            return x, 0
        if info or run == _MOST_RUNS or not numpy.isfinite(residual):
            break
        if name == "minres":  # its tolerance is beside the norms of A and x
            rtol = max(rtol * float(target / residual) / 4, epsilon(x.dtype) / 2)
        before = x
        x, info = routine(**arguments | {"x0": before.copy(), "rtol": rtol})
    return x, int(info) or run


def complex_minres(arguments: Arguments) -> tuple[NDArray, int]:
    """Before SciPy 1.18, ``minres`` is wrong for complex values. Their pairs are a real system."""
    dtype = numpy.result_type(arguments["A"].dtype, numpy.asarray(arguments["b"]), "complex64")
    real = numpy.finfo(dtype).dtype

    def pairs(x: NDArray) -> NDArray:
        return numpy.ascontiguousarray(x, dtype).ravel().view(real)

    def on_pairs(matrix: scipy.sparse.linalg.LinearOperator) -> scipy.sparse.linalg.LinearOperator:
        a, shape = _product(matrix), tuple(2 * n for n in matrix.shape)
        return scipy.sparse.linalg.LinearOperator(
            shape, lambda x: pairs(a(x.astype(real).ravel().view(dtype))), dtype=real
        )

    def with_pairs(callback: Callable[[NDArray], object]) -> Callable[[NDArray], object]:
        return lambda x: callback(x.astype(real).view(dtype))

    converters: dict[str, Callable[..., object]] = {
        "A": on_pairs,
        "M": on_pairs,
        "b": pairs,
        "x0": lambda x: x if isinstance(x, str) else pairs(x),
        "callback": with_pairs,
    }
    converted = {key: f(arguments[key]) for key, f in converters.items() if key in arguments}
    x, info = solve("minres", arguments | converted)
    return x.astype(real).view(dtype), info


def least_squares(name: str, arguments: Arguments) -> tuple[object, ...]:
    """What ``lsqr`` or ``lsmr`` returns. ``arguments`` must have ``damp`` and the tolerances."""
    routine = getattr(scipy.sparse.linalg, name)
    x, istop, *rest = found = routine(**arguments)
    if istop not in _CONVERGED:
        return tuple(found)
    operator, damp = scipy.sparse.linalg.aslinearoperator(arguments["A"]), arguments["damp"]
    start = numpy.zeros_like(x) if arguments.get("x0") is None else numpy.ravel(arguments["x0"])
    b: Vector = numpy.append(arguments["b"], damp * start)  # damping makes the system taller
    rows, before = operator.shape[0], None
    atol, btol = arguments["atol"], arguments["btol"]
    target = max(atol, btol) * norm(b)
    # A matrix in single precision gives no better products than that, whatever x has.
    precision = numpy.result_type(operator.dtype, numpy.asarray(arguments["b"]), "float32")

    def product(x: Vector) -> Vector:
        return numpy.append(operator.matvec(x), damp * x)

    for run in range(1, _MOST_RUNS + 1):
        r, of_a, claim = b - product(x), rest[3], _claim(x, before)
        rounded = x.astype(
            numpy.promote_types(precision, "F") if x.dtype.kind == "c" else precision
        )
        if istop not in _CONVERGED:
            break
        is_solved = judge.solves(product, b, rounded, norm(r), target, claim)
        if is_solved and istop not in _STATIONARY:
            break
        slope = norm(operator.rmatvec(r[:rows].astype(x.dtype)) + damp * r[rows:])
        if judge.is_stationary(slope, norm(r), of_a, arguments["atol"], rounded, claim):
            istop = istop if istop in _STATIONARY else IS_LEAST
            break
        if is_solved:
            istop = FITS
            break
        if run == _MOST_RUNS:
            istop = UNFINISHED
            break
        # Its test of the residual is beside the norms of A and x. With damping, x0 is no start.
        atol, btol, before = atol * min(float(norm(b) / (of_a * norm(x))), 1) / 2, btol / 2, x
        x, istop, *rest = routine(**arguments | {"atol": atol, "btol": btol})
    return x, istop, *rest
