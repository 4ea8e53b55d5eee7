"""The libraries that factorise a matrix on the host, behind SuperLU's ``solve(b, trans)``."""

import importlib
import types
import weakref
from typing import Any

import numpy

from ..coordinates import Indices

# An indefinite matrix fills in badly if pivots often leave the diagonal: 0.1 was 14 times slower.
_LEAST_PIVOT = 1e-3
PACKAGES = {"superlu": "scipy", "pardiso": "pypardiso", "cholmod": "cvxopt"}


def optional(package: str, extra: str, who: str) -> types.ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{who} needs {package}: pip install 'jnpdispatch[{extra}]'") from error


def superlu(matrix: Any, **options: Any) -> Any:
    """SciPy's ``splu``, or None for a singular matrix."""
    import scipy.sparse.csgraph
    import scipy.sparse.linalg

    # SuperLU can crash on a matrix that is singular by its pattern.
    if not matrix.diagonal().all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        if scipy.sparse.csgraph.structural_rank(matrix) < matrix.shape[0]:
            return None
    try:
        return scipy.sparse.linalg.splu(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def suits_symmetric_order(matrix: Any, is_definite: bool) -> bool:
    """Whether pivots can stay on the diagonal. For a saddle point they cannot, and it is slow."""
    sizes, diagonal = abs(matrix), abs(matrix.diagonal())
    if not diagonal.all():
        return False
    if is_definite:
        return True
    # A definite matrix passes this, however it is scaled.
    scales = numpy.sqrt(diagonal)
    bounds = scales[sizes.indices] * scales.repeat(numpy.diff(sizes.indptr))
    if (_LEAST_PIVOT * sizes.data > bounds).any():
        return False
    present = sizes > 0
    return bool((present != present.T).nnz <= present.nnz // 10)  # boundary rows may differ


class Symmetric:
    """SuperLU with one ordering for rows and columns, which is found if it is not given."""

    def __init__(self, matrix: Any, order: Indices | None, is_definite: bool) -> None:
        self.given = order
        self.lu = superlu(
            matrix if order is None else matrix[order][:, order],
            permc_spec="MMD_AT_PLUS_A" if order is None else "NATURAL",
            diag_pivot_thresh=0 if is_definite else _LEAST_PIVOT,
            panel_size=12,
            options={"SymmetricMode": True},
        )
        if self.lu is None:
            raise ArithmeticError
        places = slice(None) if order is None else numpy.argsort(order)
        self.perm_r, self.perm_c = self.lu.perm_r[places], self.lu.perm_c[places]
        self.nnz = self.lu.nnz

    L = property(lambda self: self.lu.L)
    U = property(lambda self: self.lu.U)

    def solve(self, b: Indices, trans: str) -> Any:
        if self.given is None:
            return self.lu.solve(b, trans)
        x = numpy.empty_like(b)
        x[self.given] = self.lu.solve(b[self.given], trans)
        return x


class Pardiso:
    """MKL's solver, for real matrices. It works in double precision."""

    def __init__(self, matrix: Any, is_definite: bool) -> None:
        import pypardiso
        import scipy.sparse

        matrix = matrix.astype(float)
        self.is_symmetric = abs(matrix - matrix.T).max() <= 1e-14 * abs(matrix).max()
        self.matrix = matrix.tocsr()
        if self.is_symmetric:  # it takes the upper triangle, with all of the diagonal stored
            upper, steps = scipy.sparse.triu(matrix), numpy.arange(matrix.shape[0])
            coords = [numpy.concatenate([axis, steps]) for axis in upper.coords]
            values = numpy.concatenate([upper.data, 0 * steps])
            self.matrix = scipy.sparse.csr_array((values, coords), matrix.shape)
        self.solver = pypardiso.PyPardisoSolver(
            (2 if is_definite else -2) if self.is_symmetric else 11
        )
        weakref.finalize(self, self.solver.free_memory, everything=True).atexit = False  # type: ignore[misc]
        try:
            self.solver.factorize(self.matrix)
        except (pypardiso.pardiso_wrapper.PyPardisoError, ValueError) as error:
            raise ArithmeticError from error
        if self.solver.get_iparm(14):  # it has replaced pivots, which hides a singular matrix
            b = numpy.random.default_rng(0).uniform(-1, 1, (matrix.shape[0], 1))
            if not abs(matrix @ self.solve(b, "N") - b).max() < 1e-6:
                raise ArithmeticError

    def solve(self, b: Indices, trans: str) -> Any:
        matrix = self.matrix if trans == "N" or self.is_symmetric else self.matrix.T
        return self.solver.solve(matrix, b.astype(float)).astype(b.dtype)


class Cholmod:
    """CVXOPT's CHOLMOD, for positive definite matrices. It works in double precision."""

    def __init__(self, matrix: Any) -> None:
        import cvxopt.cholmod
        import scipy.sparse

        self.dtype = numpy.promote_types(matrix.dtype, float)
        lower = scipy.sparse.tril(matrix)
        entries = lower.data.astype(self.dtype), *(c.astype(int) for c in lower.coords)
        converted = cvxopt.spmatrix(*map(cvxopt.matrix, entries), matrix.shape)
        self.factor = cvxopt.cholmod.symbolic(converted)
        cvxopt.cholmod.numeric(converted, self.factor)  # ArithmeticError unless it is definite

    def solve(self, b: Indices, trans: str) -> Any:
        import cvxopt.cholmod

        x = cvxopt.matrix((b if trans == "N" else b.conj()).astype(self.dtype))
        cvxopt.cholmod.solve(self.factor, x)
        return numpy.array(x if trans == "N" else numpy.conj(x), b.dtype)
