"""ARPACK on the host, for the eigenvalues of a matrix whose entries are JAX's and are stored."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy
import scipy
from numpy.typing import NDArray

from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import is_dynamic
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

from .. import judge
from ..direct.factors import Factors, Settings
from . import pencils
from .pencils import Limits, Request

HostMatrix: TypeAlias = "NDArray | scipy.sparse.csr_array"


def parcel(matrix: Matrix) -> tuple[Callable[..., HostMatrix], list[jax.Array]]:
    """A function that makes SciPy's or NumPy's matrix on the host, and the arrays that it takes."""
    shape = matrix.shape
    if isinstance(matrix, SparseArray):
        pattern = matrix._pattern
        return lambda values: as_scipy(pattern, values), [matrix.values]
    if not is_dynamic(matrix):
        return numpy.asarray, [matrix]

    def listed(values: NDArray, rows: NDArray, columns: NDArray) -> HostMatrix:
        used = rows < shape[0]
        return scipy.sparse.csr_array((values[used], (rows[used], columns[used])), shape)

    return listed, [matrix.values, *matrix.coords]


def _normalised(matrix: HostMatrix) -> tuple[HostMatrix, float]:
    """The matrix in double precision over its size, and that size. ARPACK has absolute limits."""
    size = float(abs(matrix).max())
    size = 2.0 ** numpy.frexp(size)[1] if numpy.isfinite(size) else numpy.nan
    return matrix.astype(numpy.promote_types(matrix.dtype, float)) / size, size


def _shifted_inverse(shifted: HostMatrix) -> scipy.sparse.linalg.LinearOperator | None:
    """By our own ordering, which is quicker than SciPy's. It is None for a singular matrix."""
    shifted = scipy.sparse.csr_array(shifted)
    shifted.sum_duplicates()
    pattern = Pattern.of_rows(shifted.indptr, shifted.indices, shifted.shape)
    factors = Factors(pattern, shifted.data, Settings())

    def solve(b: NDArray) -> NDArray:
        return factors.solve(b.astype(factors.dtype).reshape(-1, 1))

    if not numpy.isfinite(solve(numpy.cos(numpy.arange(factors.size) ** 2.0))).all():
        return None
    return scipy.sparse.linalg.LinearOperator(shifted.shape, solve, dtype=factors.dtype)


def eigenpairs(
    request: Request,
    a: HostMatrix,
    m: HostMatrix | None,
    sigma: complex | None,
    start: NDArray,
    limits: Limits,
) -> tuple[NDArray, NDArray] | None:
    """The values and vectors by ``eigs``, or None if it finds none that the judge accepts."""
    (a, gain), (m, mass) = _normalised(a), (None, 1.0) if m is None else _normalised(m)
    if not numpy.isfinite(gain * mass):
        return None
    options: dict[str, object] = {"OPpart": request.OPpart}
    if "rng" in inspect.signature(scipy.sparse.linalg.eigs).parameters:  # from SciPy 1.17
        options["rng"] = 0
    if sigma is not None:
        sigma *= mass / gain
        are_sparse = all(x is None or scipy.sparse.issparse(x) for x in (a, m))
        has_one_kind = a.dtype.kind == "c" or not numpy.iscomplexobj(sigma)
        if are_sparse and has_one_kind and request.k < a.shape[0] - 1:
            unit = scipy.sparse.eye_array(a.shape[0]) if m is None else m
            inverse = _shifted_inverse(a - sigma * unit)
            if inverse is None:  # sigma is an eigenvalue
                sigma -= 1e-12
                inverse = _shifted_inverse(a - sigma * unit)
            options["OPinv"] = inverse
    try:
        w, v = scipy.sparse.linalg.eigs(
            a,
            request.k,
            m,
            sigma,
            request.which,
            start.astype(a.dtype),
            request.ncv,
            int(limits.maxiter),  # type: ignore[arg-type]
            float(limits.tol),  # type: ignore[arg-type]
            **options,
        )
    except RuntimeError:  # ARPACK's errors are of this type, and so is that of a singular shift
        return None
    if not judge.are_eigenpairs(a.dot, lambda x: x if m is None else m @ x, w, v, limits.tol):
        return None
    order = pencils.order(request, sigma is not None, w)
    v = v * pencils.signs(v) if request.fixes_signs else v
    return w[order] * (gain / mass), v[:, order]
