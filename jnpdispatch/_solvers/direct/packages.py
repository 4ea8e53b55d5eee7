"""The factorisers of optional packages: MKL's Pardiso, and CVXOPT's CHOLMOD."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import types
import weakref

import numpy
import scipy
from numpy.typing import NDArray

from .interface import CSC, Analysis, Factorisation, HostSlogdet, optional

PACKAGES = {"superlu": "scipy", "pardiso": "pypardiso", "cholmod": "cvxopt"}  # by method

# From MKL's manual: Pardiso's types of matrix, and the numbers of some of its parameters.
_DEFINITE, _SYMMETRIC, _GENERAL = 2, -2, 11
_DEFAULTS_IF_SYMMETRIC = {1: 1, 2: 2, 10: 8, 21: 1}
_ORDERING, _TAKES_ORDERING, _GIVES_ORDERING = 5, 1, 2
_REPLACED_PIVOTS = 14


def package_of(method: str) -> types.ModuleType:
    return optional(PACKAGES[method], method, f"np.sparse.factorize(method={method!r})")


@functools.cache
def _can_import(package: str) -> bool:
    try:
        importlib.import_module(package)
    except ImportError:  # as pypardiso's does where it finds no MKL
        return False
    return True


def is_installed(method: str) -> bool:
    package = PACKAGES[method]
    return importlib.util.find_spec(package) is not None and _can_import(package)


def _is_hermitian(matrix: CSC) -> bool:
    return bool(abs(matrix - matrix.conj().T).max() <= 1e-14 * abs(matrix).max())


def _upper_triangle(matrix: CSC) -> scipy.sparse.csr_array:
    """With all of the diagonal stored, as Pardiso needs."""
    upper, steps = scipy.sparse.triu(matrix), numpy.arange(matrix.shape[0])
    coords = [numpy.concatenate([axis, steps]) for axis in upper.coords]
    return scipy.sparse.csr_array((numpy.append(upper.data, 0 * steps), coords), matrix.shape)


class _PardisoFactors(Factorisation):
    """Not yet factorised when it is made."""

    def __init__(self, matrix: scipy.sparse.csr_array, matrix_type: int) -> None:
        self.matrix, self._is_symmetric = matrix, matrix_type != _GENERAL
        # A new one would search the disk for MKL.
        self.solver = solver = copy.copy(package_of("pardiso").ps)
        solver.pt, solver.iparm = numpy.zeros_like(solver.pt), numpy.zeros_like(solver.iparm)
        solver.set_matrix_type(matrix_type)
        weakref.finalize(self, solver.free_memory, everything=True).atexit = False  # type: ignore[misc]

    def solve(self, b: NDArray, is_transposed: bool) -> NDArray:
        matrix = self.matrix.T if is_transposed and not self._is_symmetric else self.matrix
        x: NDArray = self.solver.solve(matrix, b)
        return x


class Pardiso(Analysis):
    """For real matrices. It keeps the ordering of a symmetric one."""

    _order: NDArray | None = None

    def factorise(self, matrix: CSC, is_definite: bool) -> Factorisation | None:
        size, order = matrix.shape[0], self._order
        if _is_hermitian(matrix):
            found = _PardisoFactors(
                _upper_triangle(matrix), _DEFINITE if is_definite else _SYMMETRIC
            )
            ordering = {_ORDERING: _GIVES_ORDERING if order is None else _TAKES_ORDERING}
            for number, value in (_DEFAULTS_IF_SYMMETRIC | ordering).items():
                found.solver.set_iparm(number, value)
            order = numpy.array(range(size) if order is None else order, "int32")
            found.solver.perm = order
        else:
            found = _PardisoFactors(matrix.tocsr(), _GENERAL)
        failure = package_of("pardiso").pardiso_wrapper.PyPardisoError
        try:
            found.solver.factorize(found.matrix)
        except (failure, ValueError):
            return None
        self._order = order
        if found.solver.get_iparm(_REPLACED_PIVOTS):  # which hides a singular matrix
            b = numpy.random.default_rng(0).uniform(-1, 1, (size, 1))
            if not abs(matrix @ found.solve(b, False) - b).max() < 1e-6:
                return None
        return found


class _CholmodFactors(Factorisation):
    def __init__(self, factor: object) -> None:
        self._factor = factor

    def solve(self, b: NDArray, is_transposed: bool) -> NDArray:
        import cvxopt.cholmod

        x = cvxopt.matrix(b.conj() if is_transposed else b)
        cvxopt.cholmod.solve(self._factor, x)
        return numpy.conj(x) if is_transposed else numpy.array(x)  # type: ignore[no-any-return]

    def slogdet(self) -> HostSlogdet:
        import cvxopt.cholmod

        return 1, 2 * numpy.log(abs(numpy.array(cvxopt.cholmod.diag(self._factor)))).sum()


class Cholmod(Analysis):
    """For positive definite matrices. CVXOPT does not show its ordering, so none is kept."""

    def factorise(self, matrix: CSC, is_definite: bool) -> Factorisation | None:
        if not ((matrix.diagonal().real > 0).all() and _is_hermitian(matrix)):
            return None
        package_of("cholmod")
        import cvxopt.cholmod

        lower = scipy.sparse.tril(matrix)
        entries = lower.data, *(axis.astype(int) for axis in lower.coords)
        converted = cvxopt.spmatrix(*map(cvxopt.matrix, entries), matrix.shape)
        factor = cvxopt.cholmod.symbolic(converted)
        try:
            cvxopt.cholmod.numeric(converted, factor)
        except ArithmeticError:  # it is not definite
            return None
        return _CholmodFactors(factor)
