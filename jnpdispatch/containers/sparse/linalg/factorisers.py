"""The libraries that factorise a matrix on the host, behind SuperLU's ``solve(b, trans)``."""

import copy
import functools
import importlib
import importlib.util
import types
import weakref
from typing import Any

import numpy

from ..coordinates import Indices
from . import pivots, threads

PACKAGES = {"superlu": "scipy", "pardiso": "pypardiso", "cholmod": "cvxopt"}
# A sixth quicker for a five-point stencil, whose factors have few dense blocks, but slower in 3-D.
_NARROW_PANELS = {"panel_size": 2, "relax": 2}


def optional(package: str, extra: str, who: str) -> types.ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{who} needs {package}: pip install 'jnpdispatch[{extra}]'") from error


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


def may_be_definite(matrix: Any) -> bool:
    """Whether it is Hermitian, with a positive diagonal. CHOLMOD soon finds out the rest."""
    if not (matrix.diagonal().real > 0).all():
        return False
    return bool(abs(matrix - matrix.conj().T).max() <= 1e-14 * abs(matrix).max())


class SuperLU:
    """SciPy's ``splu``, which any thread may drop."""

    def __init__(self, matrix: Any, **options: Any) -> None:
        import scipy.sparse.linalg

        self._made = threads.make_for(self, lambda: scipy.sparse.linalg.splu(matrix, **options))
        (lu,) = self._made
        self.shape, self.nnz = lu.shape, lu.nnz
        self.perm_r, self.perm_c = lu.perm_r.copy(), lu.perm_c.copy()  # views would hold it

    L = property(lambda self: self._made[0].L)
    U = property(lambda self: self._made[0].U)

    def solve(self, b: Indices, trans: str = "N") -> Any:
        return self._made[0].solve(b, trans)


def superlu(matrix: Any, **options: Any) -> Any:
    """SciPy's ``splu``, or None for a singular matrix."""
    import scipy.sparse.csgraph

    # SuperLU can crash on a matrix that is singular by its pattern.
    if not matrix.diagonal().all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        if scipy.sparse.csgraph.structural_rank(matrix) < matrix.shape[0]:
            return None
    try:
        return SuperLU(matrix, **options)
    except RuntimeError as error:
        # SciPy raises a plain RuntimeError for SuperLU's other failures too. Only the text tells.
        if "singular" not in str(error):
            raise
        return None


def _reordered(matrix: Any, order: Indices) -> Any:
    """``matrix[order][:, order]`` in CSC. Renaming its rows is quicker than picking them."""
    columns, places = matrix[:, order], numpy.empty(len(order), matrix.indices.dtype)
    places[order] = numpy.arange(len(order))
    return type(matrix)((columns.data, places[columns.indices], columns.indptr), matrix.shape)


class Symmetric:
    """SuperLU with one ordering for rows and columns, which is found if it is not given.

    Pivots stay on the diagonal however small they are, so the caller must check the results. With
    any threshold, a badly scaled or indefinite matrix can fill in almost completely.
    """

    def __init__(self, matrix: Any, order: Indices | None, is_definite: bool) -> None:
        self.given = order
        matrix = matrix if is_definite else pivots.without_exact_zeros(matrix)
        self.lu = superlu(
            matrix if order is None else _reordered(matrix, order),
            permc_spec="MMD_AT_PLUS_A" if order is None else "NATURAL",
            diag_pivot_thresh=0,
            **_NARROW_PANELS if matrix.nnz <= 6 * matrix.shape[0] else {"panel_size": 12},
            options={"SymmetricMode": True},
        )
        if self.lu is None:
            raise ArithmeticError
        places = slice(None) if order is None else numpy.argsort(order)
        self.perm_r, self.perm_c = self.lu.perm_r[places], self.lu.perm_c[places]
        self.order, self.nnz = numpy.argsort(self.perm_c), self.lu.nnz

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

    def __init__(self, matrix: Any, order: Indices | None, is_definite: bool) -> None:
        import scipy.sparse

        pypardiso = package_of("pardiso")
        matrix = matrix.astype(float)
        self.is_symmetric = abs(matrix - matrix.T).max() <= 1e-14 * abs(matrix).max()
        self.matrix = matrix.tocsr()
        if self.is_symmetric:  # it takes the upper triangle, with all of the diagonal stored
            upper, steps = scipy.sparse.triu(matrix), numpy.arange(matrix.shape[0])
            coords = [numpy.concatenate([axis, steps]) for axis in upper.coords]
            values = numpy.concatenate([upper.data, 0 * steps])
            self.matrix = scipy.sparse.csr_array((values, coords), matrix.shape)
        self.solver = solver = copy.copy(pypardiso.ps)  # a new one searches the disk for MKL
        solver.pt, solver.iparm = numpy.zeros_like(solver.pt), numpy.zeros_like(solver.iparm)
        solver.set_matrix_type((2 if is_definite else -2) if self.is_symmetric else 11)
        self.order = None
        if self.is_symmetric:  # MKL's defaults, except that 5 takes or returns the ordering
            for number, value in {1: 1, 2: 2, 5: 1 + (order is None), 10: 8, 21: 1}.items():
                solver.set_iparm(number, value)
            self.order = solver.perm = numpy.array(steps if order is None else order, "int32")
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

    order = None  # CVXOPT does not show it

    def __init__(self, matrix: Any) -> None:
        package_of("cholmod")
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
