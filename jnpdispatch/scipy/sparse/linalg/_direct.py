"""The direct solvers. On JAX values they are spellings of ``np.sparse.factorize``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
import scipy.sparse.linalg
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._errors import warn_at_caller
from jnpdispatch._solvers.direct import superlu
from jnpdispatch._solvers.direct.components import by_components
from jnpdispatch._solvers.direct.factors import Settings
from jnpdispatch._solvers.direct.keeping import Keeper
from jnpdispatch._solvers.direct.solver import Solver, solver_for, with_entries
from jnpdispatch._solvers.direct.sparse_rules import solve_once
from jnpdispatch._solvers.direct.superlu import Options
from jnpdispatch.containers.linear import LinearMap, conversion
from jnpdispatch.containers.linear.spaces import Space, Vector, has_blocks
from jnpdispatch.containers.linear.stored import stored_matrix
from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.array import SparseArray, staying_concrete
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import (
    DynamicArray,
    either,
    has_traced_indices,
    is_any_sparse,
)
from jnpdispatch.extend import namespace as np

from .._base import from_scipy, involves_jax, spell, to_scipy
from .._convert import Kind, SciPyMatrix, as_sparse, kind_of, pruned
from .._mirror import FORWARDED, Namesake, falls_through, mirrors
from . import _operands
from ._hooks import dense
from ._operands import Operand
from ._operator import LinearOperator

_SOURCE = scipy.sparse.linalg
_RUNS = (
    "It runs under ``jit`` and ``vmap``, where a singular matrix gives NaN, and has derivatives."
)
_SUBSTITUTION = Settings(options=(("permc_spec", "NATURAL"), ("diag_pivot_thresh", 0.0)))


Product = Callable[[NDArray], NDArray]


def _is_ours(values: Sequence[object]) -> bool:
    """SciPy's take no operator, and we take one whose parts have entries."""
    return involves_jax(values) or any(map(conversion.is_operator, values))


def sparse_operand(
    x: object, who: str, *others: object, is_square: bool = True
) -> SparseArray | DynamicArray:
    """A matrix of either sparse type, with floating-point values that can hold the others'."""
    a = Operand(x, who, is_square)
    matrix, dtype = a.given, _operands.working_dtype(a, *others)
    if isinstance(matrix, LinearOperator):
        matrix = a.as_map(dtype)
    if isinstance(matrix, LinearMap) and (stored := stored_matrix(matrix)) is not None:
        matrix = stored
    if isinstance(matrix, LinearMap) and extend.to_coo(matrix) is NotImplemented:
        raise TypeError(
            f"{who} needs a matrix's entries, and this {type(x).__name__} only has products. Use "
            "np.linalg.solve, or an iterative routine, such as gmres, svds or expm_multiply."
        )
    if has_traced_indices(matrix):
        return either(matrix).astype(dtype)
    with staying_concrete(matrix):
        return as_sparse(matrix if is_any_sparse(matrix) else with_entries(matrix, who), dtype)


def sparse_result(
    apply: Callable[[jax.Array], jax.Array], a: object, b: object, who: str
) -> SparseArray:
    """``apply(b)``, where ``apply`` multiplies dense columns by a function of ``a``."""
    if has_traced_indices(a) or has_traced_indices(b):
        raise extend.DispatchError(
            f"{who}: a sparse result needs concrete indices, and a DynamicArray's are traced. Use "
            "spsolve or expm_multiply with a dense right-hand side."
        )
    with staying_concrete(a, b):
        return pruned(by_components(apply, as_sparse(a), as_sparse(b)))


def _sides(a: Operand, b: Vector) -> Values:
    """A vector in any shape as a flat one, or columns."""
    outputs = a.spaces()[0]
    is_shaped = has_blocks(b) or (not outputs.is_flat and outputs.holds(b, a.who))
    return _operands.flat_vector(b, outputs, a.who, "b") if is_shaped else dense(b)


def _is_singular(keeper: Keeper) -> bool:
    """A concrete matrix that the kernel cannot take has been factorised on the host."""
    found = keeper.factors
    return found is not None and found.is_singular and found.size > 0


def _factorised(
    matrix: SparseArray | DynamicArray, who: str, settings: Settings | None = None
) -> Solver:
    with staying_concrete(matrix):
        return solver_for(matrix, settings or Settings(), who)


def _check_rows(who: str, matrix: SparseArray | DynamicArray | SuperLU, b: Values) -> None:
    if b.ndim not in (1, 2) or b.shape[0] != matrix.shape[0]:
        raise ValueError(f"{who}: dimension mismatch between A, {matrix.shape}, and b, {b.shape}.")


def _result_kind(x: object) -> Kind:
    kind = kind_of(x) if is_any_sparse(x) else Kind("csc")
    return kind if kind.format in ("csr", "csc") else Kind("csc")


def _spsolve(who: str, given: object, b: Vector) -> Vector:
    a, is_sparse = Operand(given, who), is_any_sparse(b) and b.shape[1:] not in ((), (1,))
    sides = b if is_sparse else _sides(a, b)
    matrix = sparse_operand(given, who, sides)
    _check_rows(who, matrix, sides)
    if is_sparse:
        solver = _factorised(matrix, who)
        if _is_singular(solver._keeper):
            raise RuntimeError(f"{who}: Factor is exactly singular, or its values are not finite.")
        return spell(sparse_result(solver.solve, matrix, sides, who), _result_kind(given))
    with staying_concrete(matrix):
        matrix = matrix if has_traced_indices(matrix) else construct.asarray(matrix)
    x, keeper = solve_once(matrix, matrix, sides.ravel() if sides.shape[1:] == (1,) else sides)
    if _is_singular(keeper):
        warn_at_caller(_SOURCE.MatrixRankWarning("Matrix is exactly singular"))
    return _operands.shaped_solution(x, a, b)


@falls_through(_SOURCE, f"{_RUNS} For JAX values it chooses the ordering.", is_ours=_is_ours)
def spsolve(
    A: object, b: Vector, permc_spec: str | None = None, use_umfpack: bool = True
) -> object:
    return _spsolve("sparse.linalg.spsolve", A, b)


@falls_through(
    _SOURCE,
    f"{_RUNS} Of traced values, it stores all of each connected component's block.",
    is_ours=lambda values: involves_jax(values) or not is_any_sparse(values[0]),
)
def inv(A: object) -> object:
    if isinstance(A, numpy.ndarray):
        return from_scipy(_SOURCE.inv(scipy.sparse.csc_array(A)))
    shape = Operand(A, who := "sparse.linalg.inv").shape
    with jax.core.eval_context():
        identity = construct.eye(shape[0], dtype=bool)
    found = _spsolve(who, A, identity)
    return found if shape[0] != 1 else spell(as_sparse(found.reshape(1, 1)), _result_kind(A))


@mirrors(_SOURCE, f"{_RUNS} It reads only one triangle.")
def spsolve_triangular(
    A: object,
    b: Vector,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    who, unit = "sparse.linalg.spsolve_triangular", int(unit_diagonal)
    if not _is_ours([A, b]):  # SciPy's gives a wrong result if the other triangle has entries
        if not _SOURCE.is_sptriangular(scipy.sparse.csr_array(A))[not lower]:
            A = (scipy.sparse.tril if lower else scipy.sparse.triu)(A, format="csr")
        return _SOURCE.spsolve_triangular(A, b, lower, overwrite_A, overwrite_b, unit_diagonal)
    sides = _sides(a := Operand(A, who), b)
    matrix = sparse_operand(A, who, sides)
    _check_rows(who, matrix, sides)
    with staying_concrete(matrix):
        matrix = np.tril(matrix, -unit) if lower else np.triu(matrix, unit)
        matrix = matrix + construct.eye(len(matrix), dtype=matrix.dtype) if unit else matrix
    solver = _factorised(matrix, who, _SUBSTITUTION)
    if _is_singular(solver._keeper):
        raise numpy.linalg.LinAlgError(f"{who}: A is singular: zero entry on diagonal.")
    return _operands.shaped_solution(solver.solve(sides), a, b)


def _factor(name: str) -> property:
    return property(
        lambda self: from_scipy(getattr(self._scipys, name)), doc=f"SciPy's ``{name}``."
    )


def _in_parts(product: Product, x: NDArray, dtype: numpy.dtype[Any]) -> NDArray:
    """A real operator's product, for a vector that may be complex."""
    if numpy.iscomplexobj(x) and dtype.kind != "c":
        return _in_parts(product, x.real, dtype) + 1j * _in_parts(product, x.imag, dtype)
    return numpy.asarray(product(x.astype(dtype)))


class _IncompleteLU:
    """SciPy's own factors, which take JAX's arrays too."""

    def __init__(self, lu: scipy.sparse.linalg.SuperLU, dtype: numpy.dtype[Any]) -> None:
        self._scipys, self._dtype = lu, dtype

    L, U, perm_r, perm_c, nnz, shape = map(_factor, ("L", "U", "perm_r", "perm_c", "nnz", "shape"))

    def solve(self, rhs: Vector, trans: str = "N") -> Vector:
        """Solve with the matrix, or with its transpose for ``"T"`` and its adjoint for ``"H"``."""
        if not involves_jax([rhs]) or trans not in ("N", "T", "H"):
            return self._scipys.solve(rhs, trans)

        def solve(trans: str) -> Product:
            exact = functools.partial(self._scipys.solve, trans=trans)
            return lambda b: _in_parts(exact, numpy.asarray(b), self._dtype)

        inverse = LinearOperator(self.shape, solve("N"), solve("H"), dtype=self._dtype)
        return (inverse if trans == "N" else getattr(inverse, trans)) @ rhs


@mirrors(_SOURCE, "It is a pytree. The factors and permutations need concrete values.")
class SuperLU(metaclass=Namesake):
    _scipy = _SOURCE.SuperLU, _IncompleteLU
    _options: Options
    _on_host: SciPyMatrix | None = None  # a copy of the matrix, if its values are NumPy's

    def __init__(self, solver: Solver, options: Options = ()) -> None:
        self._restore(options, [solver])

    def _restore(self, options: Options, children: Sequence[Solver]) -> None:
        (self._solver,), self._options = children, options

    @functools.cached_property
    def _solver(self) -> Solver:
        with jax.core.eval_context():
            matrix = sparse_operand(self._on_host, who := "sparse.linalg.splu")
            return _factorised(matrix, who, Settings(options=self._options))

    @functools.cached_property
    def _scipys(self) -> scipy.sparse.linalg.SuperLU:
        """The factors in SciPy's own ordering, which may be slower than the one that solves."""
        matrix = to_scipy(self._solver._matrix, "SuperLU's L, U, perm_r, perm_c or nnz").tocsc()
        if (lu := superlu.splu(matrix, **superlu.keywords(self._options))) is None:
            raise RuntimeError("Factor is exactly singular")
        return lu

    L, U, perm_r, perm_c, nnz = map(_factor, ("L", "U", "perm_r", "perm_c", "nnz"))
    shape = property(
        lambda self: (self._solver._matrix if self._on_host is None else self._scipys).shape
    )

    def solve(self, rhs: Vector, trans: str = "N") -> Vector:
        """Solve with the matrix, or with its transpose for ``"T"`` and its adjoint for ``"H"``."""
        if self._on_host is not None and not involves_jax([rhs]):
            return self._scipys.solve(rhs, trans)
        sides = dense(rhs)
        _check_rows("SuperLU.solve", self, sides)
        x = self._solver.solve(sides, trans)
        return Space.of(rhs).shaped(x) if has_blocks(rhs) else x

    def __reduce__(self) -> tuple[object, ...]:
        if self._on_host is None:
            return SuperLU, (self._solver, self._options)
        return _by_scipy, (self._on_host, self._options)


extend.pytree(SuperLU, flatten=lambda x: ((x._solver,), x._options), restore=SuperLU._restore)


def _by_scipy(matrix: object, options: Options) -> SuperLU:
    new = object.__new__(SuperLU)
    new._scipys, new._options = _SOURCE.splu(matrix, **superlu.keywords(options)), options
    new._on_host = scipy.sparse.csc_array(matrix, copy=True)
    return new


@mirrors(_SOURCE, f"{_RUNS} Without options, symmetric JAX values get a symmetric ordering.")
def splu(*args: object, **kwargs: object) -> SuperLU:
    who, given = "sparse.linalg.splu", _operands.given("splu", args, kwargs)
    matrix = given.pop("A")
    options = tuple((key, tuple(x.items()) if key == "options" else x) for key, x in given.items())
    if not _is_ours([matrix]):
        return _by_scipy(matrix, options)
    solver = _factorised(sparse_operand(matrix, who), who, Settings(options=options))
    if _is_singular(solver._keeper):
        raise RuntimeError(f"{who}: Factor is exactly singular, or its values are not finite.")
    return SuperLU(solver, options)


@mirrors(_SOURCE, f"{_RUNS} The function is a pytree.")
def factorized(A: object) -> Callable[[Vector], Vector]:
    return jax.tree_util.Partial(SuperLU.solve, splu(A))


@mirrors(_SOURCE, f"{FORWARDED} Its ``solve`` works under ``jit``, with a derivative in ``rhs``.")
def spilu(A: object, *args: object, **kwargs: object) -> _IncompleteLU:
    if _is_ours([A]):
        matrix = to_scipy(sparse_operand(A, who := "sparse.linalg.spilu"), who).tocsc()
        A = matrix.astype(numpy.promote_types(matrix.dtype, float))
    lu = _SOURCE.spilu(A, *args, **kwargs)
    return _IncompleteLU(lu, lu.solve(numpy.zeros(lu.shape[0], "float32")).dtype)
