"""The direct solvers, as spellings of ``np.sparse.factorize``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
import scipy.sparse.linalg

from jnpdispatch import extend
from jnpdispatch._errors import warn_at_caller
from jnpdispatch._solvers.components import by_components
from jnpdispatch.containers.linear import LinearMap
from jnpdispatch.containers.linear.spaces import Space, has_blocks
from jnpdispatch.containers.linear.stored import stored_matrix
from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.array import staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import either, has_traced_indices, is_any_sparse
from jnpdispatch.containers.sparse.linalg import factorisers
from jnpdispatch.containers.sparse.linalg.factors import Method
from jnpdispatch.containers.sparse.linalg.solve import Solver, solver_for, with_entries
from jnpdispatch.extend import namespace as np

from .._convert import Kind, as_sparse, from_scipy, kind_of, pruned, spell, to_scipy
from .._mirror import FORWARDED, arguments, mirrors
from . import _operands
from ._hooks import dense
from ._operands import Operand
from ._operator import LinearOperator

_SOURCE = scipy.sparse.linalg
_RUNS = (
    "It runs under ``jit`` and ``vmap``, where a singular matrix gives NaN, and has derivatives."
)
_SUBSTITUTION = Method(options=(("permc_spec", "NATURAL"), ("diag_pivot_thresh", 0.0)))


def sparse_operand(x: Any, who: str, *others: Any, is_square: bool = True) -> Any:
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


def sparse_result(apply: Callable[[jax.Array], jax.Array], a: Any, b: Any, who: str) -> Any:
    """``apply(b)``, where ``apply`` multiplies dense columns by a function of ``a``."""
    if has_traced_indices(a) or has_traced_indices(b):
        raise extend.DispatchError(
            f"{who}: a sparse result needs concrete indices, and a DynamicArray's are traced. Use "
            "spsolve or expm_multiply with a dense right-hand side."
        )
    with staying_concrete(a, b):
        return pruned(by_components(apply, as_sparse(a), as_sparse(b)))


def _sides(a: Operand, b: Any) -> Any:
    """A vector in any shape as a flat one, or columns."""
    outputs = a.spaces()[0]
    is_shaped = has_blocks(b) or (not outputs.is_flat and outputs.holds(b, a.who))
    return _operands.flat_vector(b, outputs, a.who, "b") if is_shaped else dense(b)


def _is_singular(solver: Solver) -> bool:
    found = solver._keeper.factors
    return found is not None and found.lu is None and solver._matrix.shape[0] > 0


def _factorised(matrix: Any, who: str, method: Method | None = None) -> Solver:
    with staying_concrete(matrix):
        return solver_for(matrix, method or Method(), who)


def _check_rows(who: str, matrix: Any, b: Any) -> None:
    if b.ndim not in (1, 2) or b.shape[0] != matrix.shape[0]:
        raise ValueError(f"{who}: dimension mismatch between A, {matrix.shape}, and b, {b.shape}.")


def _result_kind(x: Any) -> Kind:
    kind = kind_of(x) if is_any_sparse(x) else Kind("csc")
    return kind if kind.format in ("csr", "csc") else Kind("csc")


def _spsolve(who: str, given: Any, b: Any) -> Any:
    a, is_sparse = Operand(given, who), is_any_sparse(b) and b.shape[1:] not in ((), (1,))
    sides = b if is_sparse else _sides(a, b)
    matrix = sparse_operand(given, who, sides)
    _check_rows(who, matrix, sides)
    solver = _factorised(matrix, who)
    if _is_singular(solver):
        if is_sparse:
            raise RuntimeError(f"{who}: Factor is exactly singular, or its values are not finite.")
        warn_at_caller(_SOURCE.MatrixRankWarning("Matrix is exactly singular"))
    if is_sparse:
        return spell(sparse_result(solver.solve, matrix, sides, who), _result_kind(given))
    x = solver.solve(sides.ravel() if sides.shape[1:] == (1,) else sides)
    return _operands.shaped_solution(x, a, b)


@mirrors(_SOURCE, f"{_RUNS} It chooses the ordering itself, and takes any format.")
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    return _spsolve("sparse.linalg.spsolve", A, b)


@mirrors(_SOURCE, f"{_RUNS} Of traced values, it stores all of each connected component's block.")
def inv(A: Any) -> Any:
    shape = Operand(A, who := "sparse.linalg.inv").shape
    with jax.core.eval_context():
        identity = construct.eye(shape[0], dtype=bool)
    found = _spsolve(who, A, identity)
    return found if shape[0] != 1 else spell(as_sparse(found.reshape(1, 1)), _result_kind(A))


@mirrors(_SOURCE, f"{_RUNS} It reads only one triangle, and overwrites nothing.")
def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    who, unit = "sparse.linalg.spsolve_triangular", int(unit_diagonal)
    sides = _sides(a := Operand(A, who), b)
    matrix = sparse_operand(A, who, sides)
    _check_rows(who, matrix, sides)
    with staying_concrete(matrix):
        matrix = np.tril(matrix, -unit) if lower else np.triu(matrix, unit)
        matrix = matrix + construct.eye(len(matrix), dtype=matrix.dtype) if unit else matrix
    solver = _factorised(matrix, who, _SUBSTITUTION)
    if _is_singular(solver):
        raise numpy.linalg.LinAlgError(f"{who}: A is singular: zero entry on diagonal.")
    return _operands.shaped_solution(solver.solve(sides), a, b)


def _factor(name: str) -> Any:
    return property(
        lambda self: from_scipy(getattr(self._scipys, name)), doc=f"SciPy's ``{name}``."
    )


@mirrors(_SOURCE, "It is a pytree. The factors and permutations need concrete values.")
class SuperLU:
    def __init__(self, solver: Solver, options: tuple[Any, ...] = ()) -> None:
        self._restore(options, [solver])

    def _restore(self, options: Any, children: Sequence[Any]) -> None:
        (self._solver,), self._options = children, options

    @functools.cached_property
    def _scipys(self) -> Any:
        """The factors in SciPy's own ordering, which may be slower than the one that solves."""
        matrix = to_scipy(self._solver._matrix, "SuperLU's L, U, perm_r, perm_c or nnz").tocsc()
        options = {key: dict(x) if key == "options" else x for key, x in self._options}
        if (lu := factorisers.superlu(matrix, **options)) is None:
            raise RuntimeError("Factor is exactly singular")
        return lu

    L, U, perm_r, perm_c, nnz = map(_factor, ("L", "U", "perm_r", "perm_c", "nnz"))
    shape = property(lambda self: self._solver._matrix.shape)

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        """Solve with the matrix, or with its transpose for ``"T"`` and its adjoint for ``"H"``."""
        sides = dense(rhs)
        _check_rows("SuperLU.solve", self, sides)
        x = self._solver.solve(sides, trans)
        return Space.of(rhs).shaped(x) if has_blocks(rhs) else x

    def __reduce__(self) -> Any:
        return SuperLU, (self._solver, self._options)


extend.pytree(SuperLU, flatten=lambda x: ((x._solver,), x._options), restore=SuperLU._restore)


@mirrors(_SOURCE, f"{_RUNS} Without options, a symmetric matrix gets a symmetric ordering.")
def splu(*args: Any, **kwargs: Any) -> SuperLU:
    who, given = "sparse.linalg.splu", arguments(_SOURCE, "splu", args, kwargs)
    matrix = sparse_operand(given.pop("A"), who)
    options = tuple(
        (key, tuple(x.items()) if key == "options" else x)
        for key, x in given.items()
        if x is not None
    )
    solver = _factorised(matrix, who, Method(options=options))
    if _is_singular(solver):
        raise RuntimeError(f"{who}: Factor is exactly singular, or its values are not finite.")
    return SuperLU(solver, options)


@mirrors(_SOURCE, f"{_RUNS} The function is a pytree.")
def factorized(A: Any) -> Callable[[Any], Any]:
    return jax.tree_util.Partial(SuperLU.solve, splu(A))


class _IncompleteLU:
    """SciPy's own factors, which take JAX's arrays too."""

    def __init__(self, lu: Any, dtype: Any) -> None:
        self._scipys, self._dtype, self.shape = lu, dtype, lu.shape

    L, U, perm_r, perm_c, nnz = map(_factor, ("L", "U", "perm_r", "perm_c", "nnz"))

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        """Solve with the matrix, or with its transpose for ``"T"`` and its adjoint for ``"H"``."""

        def solve(trans: str) -> Callable[[Any], Any]:
            exact = functools.partial(self._scipys.solve, trans=trans)
            return lambda b: _operands.in_parts(exact, numpy.asarray(b), self._dtype)

        inverse = LinearOperator(self.shape, solve("N"), solve("H"), dtype=self._dtype)
        if trans not in ("N", "T", "H"):
            raise ValueError(f"SuperLU.solve: trans must be 'N', 'T' or 'H', not {trans!r}.")
        return (inverse if trans == "N" else getattr(inverse, trans)) @ rhs


@mirrors(_SOURCE, f"{FORWARDED} Its ``solve`` works under ``jit``, with a derivative in ``rhs``.")
def spilu(A: Any, *args: Any, **kwargs: Any) -> Any:
    matrix = to_scipy(sparse_operand(A, who := "sparse.linalg.spilu"), who).tocsc()
    matrix = matrix.astype(numpy.promote_types(matrix.dtype, float))
    return _IncompleteLU(_SOURCE.spilu(matrix, *args, **kwargs), matrix.dtype)
