"""The rules that factorise, and ``Solver``."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ...linear import LinearMap, conversion, parts
from ..array import SparseArray, is_sparse, is_traced, staying_concrete
from ..assembly import as_values
from ..construct import asarray, eye
from ..dynamic.array import DynamicArray, either, has_traced_indices, is_any_sparse, is_dynamic
from ..interop.foreign import BCOO, BCSR, SCIPY
from ..rules.planned import composite, rule
from . import determinant, direct, factorisers, factors
from .factors import Keeper, Method

_TRANSPOSES = {"N": "N", "T": "T", "H": "H", "C": "H", 0: "N", 1: "T", 2: "H"}


def _is_matrix(x: Any) -> bool:
    return is_dynamic(x) or (is_sparse(x) and len(x._pattern.shape) == 2)


def _solve_for(call: Call, matrix: direct.Sparse) -> Any:
    """Solve, and keep the factors while the call's matrix lives or, if traced, in the program."""
    owner, b = call.operands
    if extend.is_container(b) or matrix.ndim > 2:  # else the result is no larger than b
        result = call.abstract()
        call.check_dense(result.shape, result.dtype)
    x = direct.solve(matrix, as_values(b, str(call)), Method(), keeper := Keeper())
    if is_sparse(matrix) and keeper.factors:
        factors.keep_while(owner, matrix._pattern, keeper.factors)
    return x


def solve(call: Call) -> Any:
    return _solve_for(call, call.operands[0]) if _is_matrix(call.operands[0]) else NotImplemented


def slogdet(call: Call) -> Any:
    (matrix,) = call.operands
    if not (_is_matrix(matrix) and call.uses_only()):
        return NotImplemented
    result = call.abstract()
    if matrix.shape[-1] <= determinant.DENSE_UP_TO:
        call.check_dense(matrix.shape, matrix.dtype)
        return call.map(np.to_dense)
    return (determinant.slogdet if isinstance(result, tuple) else determinant.det)(matrix, Method())


def _explain(call: Call) -> str | None:
    matrix = call.operands[0]
    if not _is_matrix(matrix):
        return None
    entries = matrix.capacity if is_dynamic(matrix) else matrix.nnz
    name = Method().candidates(entries, matrix.shape[-1], np.result_type(*call.operands))[0]
    return {
        "superlu": "by SuperLU",
        "pardiso": "by Pardiso, or by SuperLU if its result is not accurate",
        "cholmod": "by CHOLMOD if it is positive definite, and else by SuperLU",
    }[name]


for _type in SparseArray, DynamicArray:
    _note = "by a factorisation on the host, with a dense result."
    extend.rule(_type, "linalg.solve", note=_note, explain=_explain)(solve)
    extend.rule(_type, "linalg.slogdet", "linalg.det", note="by SuperLU on the host.")(slogdet)


@composite
def _triangle(call: Call) -> Any:
    """The matrix that ``solve_triangular`` solves with."""
    call.abstract()
    matrix = call.operands[0]
    unit, trans = bool(call.options.unit_diagonal), call.options.trans
    matrix = np.tril(matrix, -unit) if call.options.lower else np.triu(matrix, int(unit))
    if unit:
        matrix = matrix + eye(len(matrix), dtype=matrix.dtype)
    if trans not in (0, "N"):
        matrix = matrix.T if trans in (1, "T") else matrix.conj().T
    return matrix


@rule("linalg.solve_triangular", note="by SuperLU on the host, with a dense result.")
def solve_triangular(call: Call) -> Any:
    matrix = call.operands[0]
    if not is_sparse(matrix) or matrix.ndim != 2:
        return NotImplemented
    return _solve_for(call, _triangle(call))


class Solver(conversion.Convertible):
    """A factorised sparse matrix. ``solver(b)`` and ``solver.solve(b)`` solve for ``b``.

    It is a pytree whose only leaves are the matrix's, so it can be passed through ``jit`` and
    ``lax.cond``, pickled, and differentiated in the matrix's values. Make one with
    :func:`factorize`.
    """

    __module__ = "jnpdispatch.sparse"

    def __init__(self, matrix: Any, method: Method | None = None) -> None:
        if callable(method):  # a pickle of version 0.5 may pass one
            warnings.warn(
                "A Solver no longer calls a function of yours, and solves directly. To use your "
                "own, write np.LinearMap(lambda b: f(A, b), A.shape[0]).",
                stacklevel=2,
            )
        self._restore(method if isinstance(method, Method) else None, [matrix])

    def _restore(self, method: Method | None, children: Sequence[Any]) -> None:
        (self._matrix,), self._chosen, self._keeper = children, method, Keeper()
        self._method = method or Method()

    @functools.cached_property
    def _solve_traced(self) -> Callable[..., Any]:
        """A program of this solver's own, so that solvers in one loop each keep their factors."""
        solve = functools.partial(direct.in_program, method=self._method, keeper=self._keeper)
        return jax.jit(solve, static_argnames="transposed")

    def _factorised(self) -> Solver:
        matrix, dtype = self._matrix, self._matrix.dtype
        if is_traced(matrix) and not direct.is_staging():
            matrix = jax.lax.stop_gradient(matrix)  # under grad alone, that leaves the values
        if is_dynamic(matrix) and matrix.ndim == 2 and not is_traced(matrix):
            with jax.core.eval_context():
                matrix = asarray(matrix)
            self._keeper.pattern = matrix._pattern
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)
        if (values := direct.host_values(matrix, dtype)) is not None:
            factors.find(matrix._pattern, values, self._method, self._keeper)
        return self

    def solve(self, b: Any, trans: str | int = "N") -> Any:
        """Solve for a vector, or for each column of a matrix.

        The result is dense. For a ``BlockArray``, ``np.reshape(x, b.shape)`` gives blocks back.

        Args:
          b: the right-hand side.
          trans: ``"T"`` to solve with the transpose, and ``"H"`` with the conjugate transpose.
        """
        if trans not in _TRANSPOSES:
            raise ValueError(f"Solver.solve: trans must be 'N', 'T' or 'H', not {trans!r}.")
        matrix, b, trans = self._matrix, as_values(b, "Solver.solve"), _TRANSPOSES[trans]
        if trans == "H" and jnp.issubdtype(matrix.dtype, jnp.complexfloating):
            return self.solve(b.conj(), "T").conj()
        if b.shape[-2:][:1] != matrix.shape[-1:]:
            raise ValueError(
                f"Solver.solve: {matrix!r} takes a vector or columns of length "
                f"{matrix.shape[-1]}, not the shape {b.shape}."
            )
        if is_traced(matrix) and direct.is_staging():
            return self._solve_traced(matrix, b, transposed=trans != "N")
        return direct.solve(matrix, b, self._method, self._keeper, trans != "N")

    __call__ = solve

    def slogdet(self) -> Any:
        """The determinant's sign and the logarithm of its size, as ``np.linalg.slogdet``."""
        return determinant.slogdet(self._matrix, self._method)

    def refactor(self, values: Any) -> Solver:
        """A solver for the same pattern with other values, which reuses a symmetric ordering.

        Args:
          values: in the row-major order of ``A.values``, or a matrix with this pattern.
        """
        matrix = self._matrix
        if not is_any_sparse(values):
            values = as_values(values, "Solver.refactor")
            count = matrix.capacity if is_dynamic(matrix) else matrix.nnz
            if values.shape[-1:] != (count,):
                raise ValueError(
                    f"Solver.refactor takes {count} values for {matrix!r}, or a sparse matrix with "
                    f"its pattern, not an array of the shape {values.shape}."
                )
            changed = matrix.with_values(values)
        elif is_dynamic(matrix) or has_traced_indices(values):
            changed = either(values)
            if changed.shape[-2:] != matrix.shape[-2:]:
                raise ValueError(
                    f"Solver.refactor: {changed!r} has another shape than {matrix!r}. Use "
                    "np.sparse.factorize."
                )
        else:
            changed = asarray(values)
            if not matrix._pattern.equals(changed._pattern):
                raise ValueError(
                    f"Solver.refactor: {changed!r} has another pattern than {matrix!r}. Use "
                    "np.sparse.factorize."
                )
        return Solver(changed, self._chosen)._factorised()

    def __reduce__(self) -> Any:
        return type(self), (self._matrix, self._chosen)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For the pickles of 0.1.0, which had no ``__reduce__``."""
        self._restore(None, [state["_matrix"]])

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r})"


def factorize(matrix: Any, assume_a: str | None = None, *, method: str = "auto") -> Solver:
    """Factorise a square sparse matrix once, to solve for many right-hand sides.

    With traced values, the first solve factorises, and later ones reuse the factors for as long
    as the values stay the same. A singular matrix gives NaN.

    Args:
      matrix: of either sparse type, or anything that converts to one.
      assume_a: ``"pos"`` for positive definite, ``"sym"`` for symmetric, or ``"gen"``. Symmetry is
        noticed without it, and a wrong assumption costs only time.
      method: ``"superlu"``, or one that needs the extra of its name: ``"pardiso"`` for real
        matrices, or ``"cholmod"`` for positive definite ones. SuperLU takes what they cannot.
        ``"auto"`` picks, for a large matrix, the first of those two that is installed and suits it.
    """
    who = "np.sparse.factorize"
    if assume_a not in (None, "gen", "sym", "her", "pos"):
        raise ValueError(f"{who}: assume_a must be 'gen', 'sym' or 'pos', not {assume_a!r}.")
    if method not in (methods := ["auto", *factorisers.PACKAGES]):
        raise ValueError(f"{who}: method must be one of {methods}, not {method!r}.")
    if method != "auto":
        factorisers.package_of(method)
    how = Method(method, "pos" if assume_a == "pos" else None)
    return _solver(either(with_entries(matrix, who)), how, who)


def with_entries(matrix: Any, who: str) -> Any:
    """Sparse if it can list its entries, and else dense, under the densify policy."""
    if conversion.is_operator(matrix):
        matrix = conversion.as_map(matrix, who)
    if hasattr(matrix, "grid_shape"):
        matrix = np.block(matrix)
    return matrix if is_any_sparse(matrix) else extend.convert(matrix, SparseArray, who)


def solver_for(matrix: Any, method: Method, who: str) -> Solver:
    """A solver that holds a ``SparseArray``, unless the indices are traced."""
    return _solver(either(matrix) if has_traced_indices(matrix) else asarray(matrix), method, who)


def _solver(matrix: direct.Sparse, method: Method, who: str) -> Solver:
    if not _is_matrix(matrix) or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{who} takes a square matrix, not the shape {matrix.shape}.")
    return Solver(matrix, None if method == Method() else method)._factorised()


@conversion.converts(Solver)
def _as_map(solver: Solver, _: jax.typing.DTypeLike) -> LinearMap:
    matrix = conversion.as_map(solver._matrix, "np.lazy.aslinear")  # which refuses a batch
    return conversion.flat(parts.Applied(matrix.shape, solver), matrix.dtype)


@conversion.converts(BCOO, BCSR, *SCIPY, SparseArray)
def _sparse_as_map(matrix: Any, _: jax.typing.DTypeLike) -> LinearMap:
    with staying_concrete(matrix):
        return conversion.stored(either(matrix))


extend.pytree(Solver, flatten=lambda x: ((x._matrix,), x._chosen), restore=Solver._restore)
