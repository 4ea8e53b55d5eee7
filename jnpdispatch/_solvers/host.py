"""SciPy's own routines, for NumPy values, under the same judge as our loops.

They work in double precision. Several have absolute thresholds, so a problem of an extreme scale
is first multiplied by a power of two.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from numpy.typing import NDArray
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, aslinearoperator

from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import is_dynamic
from jnpdispatch.containers.sparse.layout import TUNED_FROM
from jnpdispatch.containers.sparse.linalg import factors
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

from . import judge, pencils
from .least_squares import IS_LEAST, UNFINISHED
from .pencils import Limits, Request
from .vectors import epsilon, magnitude, norm

Operand: TypeAlias = Any  # a NumPy array, or a matrix or an operator of SciPy's
Array: TypeAlias = Any  # NumPy's, which the judge's annotations do not name
Options = dict[str, Any]

_EPS = epsilon(float)
_MOST_RUNS = 6
_MOST_DIAGONALS = 9  # reading each one takes a pass over the matrix
_ORDINARY = 2.0**16  # and its inverse bound the scales that are left alone
_TAKES_RNG = "rng" in inspect.signature(scipy.sparse.linalg.eigsh).parameters
_CONVERGED, _STATIONARY = (1, 2, 4, 5), (2, 5)  # values of istop


class SingularShift(RuntimeError):
    pass


def parcel(matrix: Matrix) -> tuple[Callable[..., Operand], list[jax.Array]]:
    """Arrays for the host, and the function that makes SciPy's or NumPy's matrix of them."""
    shape, dtype = matrix.shape, numpy.promote_types(matrix.dtype, float)
    if isinstance(matrix, SparseArray):
        pattern = matrix._pattern
        return lambda values: as_scipy(pattern, values).astype(dtype), [matrix.values]
    if not is_dynamic(matrix):
        return lambda values: values.astype(dtype), [matrix]

    def listed(values: NDArray, rows: NDArray, columns: NDArray) -> Operand:
        used = rows < shape[0]
        return scipy.sparse.csr_array((values[used], (rows[used], columns[used])), shape, dtype)

    return listed, [matrix.values, *matrix.coords]


def _for_products(matrix: Operand) -> Operand:
    """A square CSR matrix as DIA if it is a stencil, since that halves the time of a product."""
    is_large = scipy.sparse.issparse(matrix) and matrix.nnz >= TUNED_FROM
    if not (is_large and matrix.format == "csr" and matrix.shape[0] == matrix.shape[-1]):
        return matrix
    size, pointers = matrix.shape[0], matrix.indptr
    offsets, others = (
        matrix.indices[pointers[row] : pointers[row + 1]].astype(int) - row
        for row in (int(numpy.diff(pointers).argmax()), size // 3)
    )
    is_filled = len(offsets) <= _MOST_DIAGONALS and 0.7 * size * len(offsets) <= matrix.nnz
    if not (is_filled and set(others) <= set(offsets) and matrix.has_canonical_format):
        return matrix
    diagonals = numpy.zeros((len(offsets), size), matrix.dtype)
    for diagonal, k in zip(diagonals, offsets, strict=True):
        diagonal[max(k, 0) : size + min(k, 0)] = matrix.diagonal(k)
    is_whole = numpy.count_nonzero(diagonals != 0) == numpy.count_nonzero(matrix.data != 0)
    return scipy.sparse.dia_array((diagonals, offsets), matrix.shape) if is_whole else matrix


def _scale_of(x: Array) -> float:
    scale = float(magnitude(x))
    return 1.0 if 1 / _ORDINARY < scale < _ORDINARY else scale


def _normalised(a: Operand) -> tuple[Operand, float]:
    gain = _scale_of(a @ probe(a.shape[-1], float, xp=numpy))
    return a if gain == 1 else a * (1 / gain), gain


def _adjoint(a: Operand) -> Callable[[Array], Array]:
    return a.H.__matmul__ if isinstance(a, LinearOperator) else lambda y: (a.T @ y.conj()).conj()  # type: ignore[no-any-return]


def _claim(x: Array, before: Array | None) -> judge.Claim:
    """Double precision leaves the size of the residual to decide."""
    return judge.Claim(numpy.True_, norm(x if before is None else x - before))  # type: ignore[arg-type]


def solve(
    name: str, operands: dict[str, Operand], b: Array, x0: Array | None, options: Options
) -> tuple[Array, int]:
    """``x`` and ``info`` of a square system. ``operands`` has ``A`` and any preconditioners."""
    helpers = {
        key: aslinearoperator(_normalised(x)[0]) for key, x in operands.items() if key != "A"
    }
    (a, gain), size = _normalised(operands["A"]), _scale_of(b)
    a = a if name in ("bicg", "qmr") else _for_products(a)
    b, ratio, shift = b / size, size / gain, options.get("shift", 0) / gain
    rtol, atol = options["rtol"], options.get("atol", 0)
    atol = atol if size == 1 else atol / size  # SciPy checks it
    callback, most, steps = options.get("callback"), options.get("maxiter"), 0

    def count(value: Array) -> None:
        nonlocal steps
        steps += 1
        if callback is not None:
            callback(value * ratio if numpy.ndim(value) else value)

    def product(x: Array) -> Array:
        return a @ x - shift * x

    given = (
        options | {"callback": count} | ({"shift": shift} if name == "minres" else {"atol": atol})
    )
    if name == "gmres" and callback is None:
        given["callback_type"] = "x"
    x: Array = None if x0 is None else x0 / ratio
    for run in range(_MOST_RUNS):
        given |= {"rtol": max(rtol, _EPS / 2)} | ({} if most is None else {"maxiter": most - steps})
        before, (x, info) = x, getattr(scipy.sparse.linalg, name)(a, b, x, **helpers, **given)
        if info > 0 and most is not None:
            return x * ratio, most if run else info
        residual, target = norm(b - product(x)), max(options["rtol"] * norm(b), atol)
        if residual <= target or judge.solves(product, b, x, residual, target, _claim(x, before)):
            return x * ratio, 0
        if info > 0 or not numpy.isfinite(residual) or (most is not None and steps >= most):
            break
        if name == "minres":  # its tolerance is beside the norms of A and x
            rtol *= target / residual / 4
    return x * ratio, int(info) or max(steps, 1)


def least_squares(
    name: str, a: Operand, b: Array, x0: Array | None, options: Options
) -> tuple[Array, ...]:
    """What ``lsqr`` or ``lsmr`` returns."""
    (a, gain), size = _normalised(a), _scale_of(b)
    b, ratio, damp = b / size, size / gain, options["damp"] / gain
    x0 = None if x0 is None else x0 / ratio
    x: Array = x0
    whole: Array = numpy.append(b, numpy.zeros(a.shape[1]) if x0 is None else damp * x0)
    target = max(options["atol"], options["btol"]) * norm(whole)

    def product(x: Array) -> Array:
        return numpy.append(a @ x, damp * x)

    given = options | {"damp": damp}
    for _ in range(_MOST_RUNS):
        before, (x, istop, *rest) = x, getattr(scipy.sparse.linalg, name)(a, b, x0=x0, **given)
        r, of_a, claim = whole - product(x), rest[3], _claim(x, before)
        if istop not in _CONVERGED or judge.solves(product, whole, x, norm(r), target, claim):
            break
        slope = norm(_adjoint(a)(r[: len(b)]) + damp * r[len(b) :])
        if judge.is_stationary(slope, norm(r), of_a, options["atol"], x, claim):
            istop = istop if istop in _STATIONARY else IS_LEAST
            break
        # Its test of the residual is beside the norms of A and x.
        istop, share = UNFINISHED, min(norm(whole) / (of_a * norm(x)), 1) / 2
        given |= {"atol": given["atol"] * share, "btol": given["btol"] / 2}
    units = {
        "lsqr": (1, size, size, gain, 1, size * gain, ratio, gain**-2),
        "lsmr": (1, size, size * gain, gain, 1, ratio),
    }
    return x * ratio, istop, *(y * unit for y, unit in zip(rest, units[name], strict=True))


def _shifted_inverse(a: Operand, m: Operand | None, sigma: complex) -> LinearOperator | None:
    """That of ``A - sigma M`` if both are sparse, by our own ordering."""
    m = scipy.sparse.eye_array(a.shape[0]) if m is None else m
    if not (scipy.sparse.issparse(a) and scipy.sparse.issparse(m) and a.shape == m.shape):
        return None
    shifted = (a - sigma * m).tocsr()
    shifted.sum_duplicates()
    pattern = Pattern.of_rows(shifted.indptr, shifted.indices, shifted.shape)
    found = factors.Factors(pattern, shifted.data, factors.Method())
    if found.lu is None:
        raise singular_shift()
    return LinearOperator(a.shape, lambda b: found.solve(b.astype(found.dtype)), dtype=found.dtype)


def singular_shift() -> SingularShift:
    return SingularShift("Factor is exactly singular: sigma is an eigenvalue. Move it a little.")


def no_convergence(who: str) -> ArpackNoConvergence:
    message = (
        f"{who} found no accurate result. Raise maxiter, ncv or tol, or pass sigma. Check too that "
        "the matrix is finite, and Hermitian if it must be."
    )
    return ArpackNoConvergence(message, numpy.zeros(0), numpy.zeros((0, 0)))


def eigenpairs(
    name: str,
    request: Request,
    operands: dict[str, Operand],
    sigma: complex | None,
    start: Array,
    limits: Limits,
) -> tuple[Array, Array]:
    """By ``eigsh`` or ``eigs``. The operands are ``A``, ``M``, ``Minv`` and ``OPinv``."""
    a, gain = _normalised(operands["A"])
    m, mass = _normalised(operands["M"]) if "M" in operands else (None, 1.0)
    sigma = None if sigma is None else sigma * (mass / gain)
    inverses = {
        key: operands[key] * by for key, by in (("Minv", mass), ("OPinv", gain)) if key in operands
    }
    tolerance = pencils.tolerance(limits.tol, bool(inverses))
    is_plain = not numpy.iscomplexobj(sigma or 0) or a.dtype.kind == "c"
    if sigma is None:
        a = _for_products(a)
    elif is_plain and not inverses and request.k < a.shape[0] - 1:
        inverses = {"OPinv": _shifted_inverse(a, m, sigma)}
    options: Options = {"mode": request.mode} if name == "eigsh" else {"OPpart": request.OPpart}
    options |= {"rng": 0} if _TAKES_RNG else {}
    w, v = getattr(scipy.sparse.linalg, name)(
        *(a, request.k, m, sigma, request.which, start.astype(a.dtype), request.ncv),
        *(int(limits.maxiter), float(limits.tol)),  # type: ignore[arg-type]
        **inverses,
        **options,
    )
    if name == "eigsh" and numpy.iscomplexobj(v):  # its vectors of one value are not orthogonal
        w, turn = scipy.linalg.eigh(v.conj().T @ (a @ v), v.conj().T @ (v if m is None else m @ v))
        v = v @ turn
    if not judge.are_eigenpairs(a.__matmul__, lambda x: x if m is None else m @ x, w, v, tolerance):
        raise no_convergence(request.who)
    order = pencils.order(request, sigma is not None, w)
    weight = 1 if name == "eigs" else gain if request.mode == "buckling" else mass
    v = v * (pencils.signs(v) if request.fixes_signs else 1) / weight**0.5
    return w[order] * (gain / mass), v[:, order]


def triplets(
    request: Request, a: Operand, options: Options, rounding: float
) -> tuple[Array, Array, Array]:
    """``u``, ``s`` and ``v`` by ``svds``. ARPACK takes over from a solver that stops early.

    ``rounding`` is the relative error that the entries of ``a`` already have.
    """
    a, gain = _normalised(a)
    for changes in {}, {"solver": "arpack", "maxiter": None, "v0": None}:
        u, s, vh = scipy.sparse.linalg.svds(a, **{"rng": 0} | options | changes)
        v, tol = vh.conj().T, max(options.get("tol", 0), rounding)
        if judge.are_triplets(_adjoint(a), u, s, v, tol) & judge.are_triplets(
            a.__matmul__, v, s, u, tol
        ):
            factors = pencils.signs(u) if request.fixes_signs else 1
            return u * factors, s * gain, v * factors
        if options.get("solver", "arpack") == "arpack" or request.k == min(a.shape):
            break
    raise no_convergence(request.who)


def exponential(a: Operand, b: Array, interval: Options, trace: complex | None) -> Array:
    """SciPy's ``expm_multiply``, which is right only for an interval that goes forward from 0."""

    def run(time: float, b: Array, **steps: object) -> Array:
        known = None if trace is None else time * trace
        return scipy.sparse.linalg.expm_multiply(
            a if time == 1 else time * a, b, **steps, traceA=known
        )

    if not interval:
        return run(1, b)
    start, span = interval["start"], interval["stop"] - interval["start"]
    b = run(start, b) if start else b
    return run(-1 if span < 0 else 1, b, **interval | {"start": 0, "stop": abs(span)})
