"""Whether a CSC matrix can be factorised with its pivots on the diagonal, and making it so."""

import numpy
from numpy.typing import NDArray

from .interface import CSC

_LEAST_PIVOT = 1e-3  # beside its neighbours, for a symmetric ordering to be worth a try
_HARMLESS_ROWS = 500  # however much they fill in
_SEARCH_STEPS = 16
_JITTER = 1000  # in units of the dtype's precision


def suits_symmetric_order(matrix: CSC, is_definite: bool) -> bool:
    """Whether pivots are likely to do on the diagonal, which they do not for a saddle point."""
    sizes, diagonal, lengths = abs(matrix), abs(matrix.diagonal()), numpy.diff(matrix.indptr)
    if not diagonal.all():
        return False
    if is_definite:
        return True
    # A definite matrix passes this, however it is scaled.
    scales = numpy.sqrt(diagonal)
    bounds = scales[sizes.indices] * scales.repeat(lengths)
    if (_LEAST_PIVOT * sizes.data > bounds).any():
        return False
    if _has_symmetric_pattern(matrix):
        return True
    present = sizes > 0
    return bool((present != present.T).nnz <= present.nnz // 10)  # boundary rows may differ


def _has_symmetric_pattern(matrix: CSC) -> bool:
    rows = matrix.tocsr()
    is_alike = numpy.array_equal(rows.indptr, matrix.indptr) and numpy.array_equal(
        rows.indices, matrix.indices
    )
    return is_alike and bool(matrix.data.all())


def _dot(a: NDArray, b: NDArray) -> float:
    return float((a.conj() * b).real.sum())  # BLAS would wake its threads


def _is_plainly_indefinite(matrix: CSC) -> bool:
    """Whether a few steps of CG meet negative curvature, once the diagonal is scaled to one."""
    diagonal = matrix.diagonal()
    if (abs(matrix).sum(1) <= 2.001 * abs(diagonal)).all():
        return False
    right = abs(diagonal) ** -0.5
    left, adjoint = 1 / (diagonal * right), matrix.conj().T
    direction = residual = numpy.random.default_rng(0).normal(size=len(right)).astype(right.dtype)
    for _ in range(_SEARCH_STEPS):
        image = left * (matrix @ (right * direction)) + right * (
            adjoint @ (left.conj() * direction)
        )
        curvature, before = _dot(direction, image), _dot(residual, residual)
        if not curvature > 0:
            return bool(curvature < 0)
        residual = residual - before / curvature * image
        direction = residual + _dot(residual, residual) / before * direction
    return False


def without_exact_zeros(matrix: CSC) -> CSC:
    """The matrix, or a near one if its pivots may cancel exactly. Refinement makes up for that.

    SuperLU leaves the diagonal at such a pivot. An indefinite stencil has thousands of them, and
    then takes 200 times as long.
    """
    size = matrix.shape[0]
    if size <= _HARMLESS_ROWS or not _is_plainly_indefinite(matrix):
        return matrix
    noise = numpy.random.default_rng(0).uniform(-_JITTER, _JITTER, size)
    near = matrix.copy()
    near.setdiag(matrix.diagonal() * (1 + noise * numpy.finfo(matrix.dtype).eps))
    return near
