"""SciPy's routines on its own arguments, with success judged by ``_solvers/host.py``.

Nothing is checked here, so bad input gets SciPy's own error. The work is in double precision, and
results have the dtype that SciPy would give.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy
import scipy.sparse
import scipy.sparse.linalg
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch._solvers import host
from jnpdispatch._solvers.pencils import Limits, Request
from jnpdispatch.containers.linear.probing import probe

from .._base import from_scipy, to_scipy
from ._operator import LinearOperator, MatrixLinearOperator

Arguments: TypeAlias = dict[str, Any]  # by SciPy's names, without those that are None
Product: TypeAlias = Callable[[NDArray], NDArray]
PRECONDITIONERS, PENCIL = ("M", "M1", "M2"), ("M", "Minv", "OPinv")


def in_parts(product: Product, x: NDArray, dtype: DTypeLike) -> NDArray:
    """A real operator's product, for a vector that may be complex."""
    if numpy.iscomplexobj(x) and numpy.dtype(dtype).kind != "c":
        return numpy.asarray(
            in_parts(product, x.real, dtype) + 1j * in_parts(product, x.imag, dtype)
        )
    return numpy.asarray(product(x.astype(dtype)))


def _matrix(x: object) -> host.Operand:
    x = to_scipy(x.A if isinstance(x, MatrixLinearOperator) else x, "sparse.linalg")
    if isinstance(x, numpy.ndarray) and x.ndim <= 2:
        return numpy.atleast_2d(numpy.asarray(x))
    return x if scipy.sparse.issparse(x) else scipy.sparse.linalg.aslinearoperator(x)


def _dtype(*operands: object) -> numpy.dtype[Any]:
    dtypes = (numpy.dtype(getattr(x, "dtype", None)) for x in operands)
    return numpy.result_type(*(x if x.char in "fdFD" else float for x in dtypes))


def _widened(x: object, dtype: numpy.dtype[Any]) -> host.Operand:
    matrix, wide = _matrix(x), numpy.promote_types(dtype, float)
    if isinstance(matrix, numpy.ndarray) or scipy.sparse.issparse(matrix):
        make = numpy.asarray if isinstance(matrix, numpy.ndarray) else scipy.sparse.csr_array
        return make(matrix, dtype=numpy.promote_types(wide, _dtype(matrix)))
    if len(matrix.shape) != 2:
        return matrix
    # Without x64, functions that are written for NumPy still have double precision.
    own = dtype if jax.config.read("jax_enable_x64") else wide
    own = own if _dtype(matrix).kind == "c" else numpy.finfo(own).dtype

    def times(product: Product, x: NDArray) -> NDArray:
        y = in_parts(product, numpy.asarray(x).ravel(), own)
        return y.astype(numpy.result_type(wide, y))

    return scipy.sparse.linalg.LinearOperator(
        matrix.shape,
        lambda x: times(matrix.matvec, x),
        lambda x: times(matrix.rmatvec, x),
        dtype=wide,
    )


def _operands(given: Arguments, names: tuple[str, ...], dtype: numpy.dtype[Any]) -> Arguments:
    return {name: _widened(given.pop(name), dtype) for name in ("A", *names) if name in given}


def _vector(x: object, dtype: DTypeLike) -> NDArray:
    vector = numpy.asarray(x, numpy.promote_types(dtype, float))
    return vector[:, 0] if vector.shape[1:] == (1,) else vector


def _as_real(
    name: str, operands: Arguments, b: NDArray, x0: NDArray | None, given: Arguments
) -> tuple[NDArray, int]:
    """Before SciPy 1.18, ``minres`` is wrong for complex values. Their pairs are a real system."""

    def pairs(x: NDArray) -> NDArray:
        return numpy.ascontiguousarray(x, complex).view(float)

    def on_pairs(a: host.Operand) -> scipy.sparse.linalg.LinearOperator:
        shape = 2 * a.shape[0], 2 * a.shape[1]
        return scipy.sparse.linalg.LinearOperator(
            shape, lambda x: pairs(a @ x.flatten().view(complex)), dtype=float
        )

    if callback := given.get("callback"):
        given["callback"] = lambda x: callback(x.view(complex))
    operands = {key: on_pairs(a) for key, a in operands.items()}
    x, info = host.solve(name, operands, pairs(b), None if x0 is None else pairs(x0), given)
    return x.view(complex), info


def solve(name: str, given: Arguments) -> tuple[NDArray, int]:
    b, x0 = numpy.asarray(given.pop("b")), given.pop("x0", None)
    dtype = _dtype(_matrix(given["A"]), b)
    operands, b = _operands(given, PRECONDITIONERS, dtype), _vector(b, dtype)
    if isinstance(x0, str):
        x0 = operands["M"] @ b if "M" in operands else b
    run = _as_real if name == "minres" and dtype.kind == "c" else host.solve
    x, info = run(name, operands, b, None if x0 is None else _vector(x0, dtype), given)
    return x.astype(dtype, copy=False), info


def least_squares(name: str, given: Arguments) -> tuple[object, ...]:
    b, x0 = numpy.asarray(given.pop("b")), given.pop("x0", None)
    dtype = _dtype(_matrix(given["A"]), b, *[] if x0 is None else [numpy.asarray(x0)])
    a, x0 = _widened(given.pop("A"), dtype), None if x0 is None else _vector(x0, dtype)
    return host.least_squares(name, a, numpy.atleast_1d(_vector(b, dtype).squeeze()), x0, given)


def start_of(given: Arguments, size: int) -> NDArray:
    if "rng" in given:
        return numpy.random.default_rng(given["rng"]).uniform(-1, 1, size)
    return probe(size, float, xp=numpy)  # type: ignore[return-value]


def limits_of(given: Arguments, size: int) -> Limits:
    return Limits(given.get("tol", 0.0), given.get("maxiter", min(10 * size, 2**30)))


def request_of(who: str, given: Arguments) -> Request:
    return Request(
        *(who, given.get("k", 6), given.get("which", "LM"), given.get("ncv")),
        given.get("mode", "normal") if "sigma" in given else "normal",
        bool(given.get("return_eigenvectors", given.get("return_singular_vectors", True))),
        fixes_signs="v0" not in given and "rng" not in given,
        OPpart=given.get("OPpart"),
    )


def eigenpairs(name: str, request: Request, given: Arguments) -> NDArray | tuple[NDArray, NDArray]:
    if request.k >= _matrix(given["A"]).shape[0] - (name == "eigs"):  # a dense routine answers
        options = {key: to_scipy(x, name) for key, x in given.items() if key != "rng"}
        return getattr(scipy.sparse.linalg, name)(**options)
    dtype = _dtype(*(_matrix(given[key]) for key in ("A", "M") if key in given))
    operands = _operands(given, PENCIL, dtype)
    size = operands["A"].shape[0]
    start = _vector(given["v0"], dtype) if "v0" in given else start_of(given, size)
    w, v = host.eigenpairs(
        name, request, operands, given.get("sigma"), start, limits_of(given, size)
    )
    dtype = numpy.promote_types(dtype, "F") if name == "eigs" else dtype
    w = w.astype(dtype if name == "eigs" else numpy.finfo(dtype).dtype)
    return (w, v.astype(dtype)) if request.return_eigenvectors else w


def triplets(request: Request, given: Arguments) -> tuple[NDArray, NDArray, NDArray]:
    dtype = _dtype(_matrix(given["A"]))
    if given.get("return_singular_vectors", True) in (True, False, "u", "vh"):
        given.pop("return_singular_vectors", None)  # the judge needs both
    u, s, v = host.triplets(
        request, _widened(given.pop("A"), dtype), given, float(numpy.finfo(dtype).eps)
    )
    return u.astype(dtype), s.astype(numpy.finfo(dtype).dtype), v.astype(dtype)


def exponential(a: object, b: object, interval: Arguments, trace: complex | None) -> NDArray:
    if isinstance(a, LinearOperator) and not isinstance(a, MatrixLinearOperator):
        # The trace only speeds it up, and SciPy's estimate of an operator's is random.
        a, trace = _widened(a, _dtype(a, b)), trace or 0
    a, b = (to_scipy(x.A if isinstance(x, MatrixLinearOperator) else x, "") for x in (a, b))
    a, b = (numpy.asarray(x) if isinstance(x, list | tuple) else x for x in (a, b))
    return from_scipy(host.exponential(a, b, interval, trace))
