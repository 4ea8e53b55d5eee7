"""The factors of a sparse matrix on the host: choosing a factoriser, and checking what it gives."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import NamedTuple

import numpy
import scipy
from numpy.typing import NDArray

from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

from .. import judge
from . import packages, superlu
from .interface import CSC, Analysis, Factorisation, HostSlogdet
from .orderings import matching

# By the name of their method. Partial pivoting takes over from each.
_QUICK_FACTORISERS: dict[str, type[Analysis]] = {
    "superlu": superlu.Symmetric,
    "pardiso": packages.Pardiso,
    "cholmod": packages.Cholmod,
}
_LEAST_FOR_A_PACKAGE = 100_000  # entries. Below that, another saves less than its import takes.
_MOST_REFINEMENTS = 2
_EPS = float(numpy.finfo(float).eps)
_NUDGE = 2.0**-44


class Settings(NamedTuple):
    """How to factorise. Pickles of solvers hold one."""

    name: str = "auto"
    assume_a: str | None = None
    options: superlu.Options = ()  # for splu, and then there is no other attempt

    @property
    def is_for_kernel(self) -> bool:
        """Whether the multifrontal kernel comes before the candidates."""
        return self.name in ("auto", "multifrontal") and not self.options

    def candidates(self, entries: int, rows: int, dtype: numpy.dtype) -> list[str]:
        """The host's factorisers for a matrix of this size, in order. The last is SuperLU."""
        names = ["cholmod"] if dtype.kind == "c" else ["pardiso", "cholmod"]
        if self.name != "auto":
            return [self.name, "superlu"] if self.name in names else ["superlu"]
        # A tridiagonal matrix hardly fills in, and a five-point stencil little.
        least = _LEAST_FOR_A_PACKAGE * (1 if entries > 6 * rows else 5)
        if entries < least or entries <= 3 * rows or self.options:
            return ["superlu"]
        return [*itertools.islice(filter(packages.is_installed, names), 1), "superlu"]


class _Equations:
    """A matrix or its transpose, with what the judge needs of it."""

    def __init__(self, matrix: CSC, is_transposed: bool) -> None:
        sizes = type(matrix)((abs(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
        self.matrix, self.sizes = (matrix.T, sizes.T) if is_transposed else (matrix, sizes)
        self.row_sizes = self.sizes @ numpy.ones((matrix.shape[0], 1))
        self.is_transposed = is_transposed


class _Outcome(NamedTuple):
    x: NDArray
    refinements: int
    is_accurate: bool
    is_stable: bool
    has_digits: bool


def _has_digits(found: Factorisation, equations: _Equations, b: NDArray) -> bool:
    """For one column."""
    sides = b[:, None] * judge.MULTIPLES
    x = found.solve(sides, equations.is_transposed)
    corrections = found.solve(sides - equations.matrix @ x, equations.is_transposed)
    return bool(judge.has_digits(corrections, x))


def _refined(found: Factorisation, equations: _Equations, b: NDArray, precision: float) -> _Outcome:
    """Solve for finite columns, and refine while that is needed. Those with no digit are NaN."""
    x = found.solve(b, equations.is_transposed)
    for refinements in itertools.count():
        residual, terms = b - equations.matrix @ x, equations.sizes @ abs(x)
        verdict = judge.of_sparse_solve(residual, terms, b, equations.row_sizes, precision)
        is_enough = verdict.is_accurate or (verdict.is_stable and refinements > 0)
        if is_enough or refinements == _MOST_REFINEMENTS:
            break
        x += found.solve(residual, equations.is_transposed)
    suspects = numpy.flatnonzero(verdict.may_be_singular)
    lost = [i for i in suspects if not _has_digits(found, equations, b[:, i])]
    x[:, lost] = numpy.nan
    return _Outcome(x, refinements, verdict.is_accurate, verdict.is_stable, not lost)


class Factors:
    """The factors of one matrix, in double precision whatever its values have, as those are exact.

    A quick factoriser is tried on one right-hand side before it is kept, and each of its solutions
    is judged. Where it fails, partial pivoting takes over. So a wrong assumption costs only time.

    Args:
      pattern: that of the matrix.
      values: its entries, in row-major order.
      settings: how to factorise.
      analyses: those of this pattern, by the factoriser's name. Any new ones are added.
    """

    def __init__(
        self,
        pattern: Pattern,
        values: NDArray,
        settings: Settings,
        analyses: dict[str, Analysis] | None = None,
    ) -> None:
        self.dtype, self.size = values.dtype, pattern.shape[0]
        self.is_finite = bool(numpy.isfinite(values).all())
        self._settings, self._analyses = settings, {} if analyses is None else analyses
        self._lock, self._equations = threading.Lock(), dict[bool, _Equations]()
        # A result in single precision does not repay a refinement for its last few bits.
        self._precision = _EPS if numpy.finfo(self.dtype).bits == 64 else 32 * _EPS
        self._quick: Factorisation | None = None
        self._is_exact = False  # whether the quick factors needed no refinement on trial
        self._matrix = None
        if not (len(values) and self.is_finite):  # SuperLU can crash on these
            return
        wide = numpy.promote_types(self.dtype, float)
        self._matrix = as_scipy(pattern, values).tocsc().astype(wide, copy=False)
        names = [] if settings.options else settings.candidates(len(values), self.size, self.dtype)
        for name in names:
            self._quick, self._is_exact = self._on_trial(name)
            if self._quick is not None:
                return
        _ = self._pivoted

    def _with(self, is_transposed: bool) -> _Equations:
        if is_transposed not in self._equations:
            self._equations[is_transposed] = _Equations(self._matrix, is_transposed)
        return self._equations[is_transposed]

    def _on_trial(self, name: str) -> tuple[Factorisation | None, bool]:
        """A quick factorisation if it passes, and whether it did so with no refinement."""
        if name not in self._analyses:
            self._analyses[name] = _QUICK_FACTORISERS[name](self._matrix)
        with numpy.errstate(all="ignore"):
            found = self._analyses[name].factorise(self._matrix, self._settings.assume_a == "pos")
            if found is None:
                return None, False
            equations = self._with(is_transposed=False)
            b = equations.row_sizes * numpy.random.default_rng(0).uniform(1, 2, (self.size, 1))
            outcome = _refined(found, equations, b.astype(equations.matrix.dtype), 8 * _EPS)
        if not (outcome.is_accurate and outcome.has_digits):
            return None, False
        return found, outcome.refinements == 0

    @functools.cached_property
    def _pivoted(self) -> Factorisation | None:
        if self._matrix is None:
            return None
        return superlu.Pivoting(self._matrix, self._settings.options).factorise(self._matrix, False)

    @property
    def is_singular(self) -> bool:
        """Whether it is exactly singular, or has values that are not finite."""
        return self._quick is None and self._pivoted is None

    def solve(self, b: NDArray, is_transposed: bool = False) -> NDArray:
        """Solve for the columns of ``b``, which has the values' dtype. A failure is NaN."""
        is_finite = numpy.isfinite(b).all(0)
        if self.is_singular or not (b.size and is_finite.any()):
            return numpy.full(b.shape, numpy.nan, b.dtype)
        if not is_finite.all():
            x = self.solve(numpy.where(is_finite, b, 0), is_transposed)
            return numpy.where(is_finite, x, numpy.nan)
        wide = b.astype(numpy.promote_types(b.dtype, float), copy=False)
        with self._lock, numpy.errstate(all="ignore"):
            return self._solve(wide, self._with(is_transposed)).astype(b.dtype, copy=False)

    def _solve(self, b: NDArray, equations: _Equations) -> NDArray:
        if self._quick is not None:
            outcome = _refined(self._quick, equations, b, self._precision)
            if outcome.is_stable and outcome.has_digits:
                return outcome.x
        if self._pivoted is None:
            return numpy.full_like(b, numpy.nan)
        return _refined(self._pivoted, equations, b, self._precision).x

    @functools.cached_property
    def _by_superlu(self) -> Factorisation | None:
        """Factors that tell their determinant and inverse, for which no refinement can make up."""
        assert self._matrix is not None
        is_superlu = self._settings.candidates(self._matrix.nnz, self.size, self.dtype)[1:] == []
        found, is_exact = (None, False) if is_superlu else self._on_trial("superlu")
        return found if is_exact else self._pivoted

    def slogdet(self) -> HostSlogdet:
        if not self.is_singular:
            if self._quick and self._is_exact and (found := self._quick.slogdet()):
                return found
            if self._by_superlu and (found := self._by_superlu.slogdet()):
                return found
        return (0, -numpy.inf) if self.is_finite else (numpy.nan, numpy.nan)

    def inverse_at(self, rows: NDArray, columns: NDArray) -> NDArray:
        """``inv(A)[rows, columns]``, in double precision. It is NaN for a singular matrix."""
        found = None
        if self._quick and self._is_exact:
            found = self._quick.inverse_at(rows, columns)
        if found is None and not self.is_singular and self._by_superlu:
            found = self._by_superlu.inverse_at(rows, columns)
        return numpy.full(len(rows), numpy.nan) if found is None else found


def near_singular(values: NDArray, rows: NDArray, columns: NDArray, size: int) -> Factors:
    """The factors of a matrix that differs from a singular one by little more than rounding."""
    values = values * numpy.random.default_rng(0).uniform(1 - _NUDGE, 1 + _NUDGE, len(values))
    matrix = scipy.sparse.csr_array((values, (rows, columns)), (size, size))
    matrix.eliminate_zeros()
    # If it is singular by its pattern, the rows and columns that are left over get an entry.
    partners = matching(matrix)
    spare = numpy.flatnonzero(partners < 0), numpy.setdiff1d(numpy.arange(size), partners)
    added = numpy.full(len(spare[0]), _NUDGE * (abs(values).max(initial=0) or 1))
    matrix = matrix + scipy.sparse.csr_array((added, spare), matrix.shape)
    matrix.sum_duplicates()
    pattern = Pattern.of_rows(matrix.indptr, matrix.indices, matrix.shape)
    return Factors(pattern, matrix.data, Settings("superlu", None, (("diag_pivot_thresh", 1.0),)))
