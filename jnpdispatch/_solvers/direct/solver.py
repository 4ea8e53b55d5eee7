"""``Solver`` and ``factorize``: a sparse matrix with its factors, as a value."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.containers.linear import LinearMap, conversion, parts
from jnpdispatch.containers.linear.parts import Held, Matrix, Part, Stored
from jnpdispatch.containers.linear.spaces import Vector
from jnpdispatch.containers.sparse.array import SparseArray, is_traced, staying_concrete
from jnpdispatch.containers.sparse.assembly import as_values
from jnpdispatch.containers.sparse.construct import asarray
from jnpdispatch.containers.sparse.dynamic.array import (
    either,
    has_traced_indices,
    is_any_sparse,
    is_dynamic,
)
from jnpdispatch.containers.sparse.interop.foreign import BCOO, BCSR, SCIPY
from jnpdispatch.extend import namespace as np

from ..inverses import Inverse
from . import keeping, packages, sparse, sparse_determinant
from .factors import Settings
from .keeping import Keeper
from .sparse import Sparse

_TRANSPOSES = {"N": "N", "T": "T", "H": "H", "C": "H", 0: "N", 1: "T", 2: "H"}


class Solver(conversion.Convertible):
    """A factorised sparse matrix. ``solver(b)`` and ``solver.solve(b)`` solve for ``b``.

    It is a pytree whose only leaves are the matrix's, so it can be passed through ``jit`` and
    ``lax.cond``, pickled, and differentiated in the matrix's values. Make one with
    :func:`factorize`.
    """

    __module__ = "jnpdispatch.sparse"

    def __init__(self, matrix: Matrix, method: Settings | None = None) -> None:
        if callable(method):  # a pickle of version 0.5 may pass one
            warnings.warn(
                "A Solver no longer calls a function of yours, and solves directly. To use your "
                "own, write np.LinearMap(lambda b: f(A, b), A.shape[0]).",
                stacklevel=2,
            )
        self._restore(method if isinstance(method, Settings) else None, [matrix])

    def _restore(self, settings: Settings | None, children: Sequence[Matrix]) -> None:
        (self._matrix,), self._settings, self._keeper = children, settings or Settings(), Keeper()

    @functools.cached_property
    def _solve_traced(self) -> Callable[..., jax.Array]:
        """A program of this solver's own, so that solvers in one loop each keep their factors."""
        solve = functools.partial(sparse.in_program, settings=self._settings, keeper=self._keeper)
        return jax.jit(solve, static_argnames="transposed")

    def _factorised(self) -> Solver:
        matrix, dtype = self._matrix, self._matrix.dtype
        if is_traced(matrix) and not sparse.is_staging():
            matrix = jax.lax.stop_gradient(matrix)  # under grad alone, that leaves the values
        if is_dynamic(matrix) and matrix.ndim == 2 and not is_traced(matrix):
            with jax.core.eval_context():
                matrix = asarray(matrix)
            self._keeper.pattern = matrix._pattern
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)
        if (values := sparse.host_values(matrix, dtype)) is not None:
            keeping.find(matrix._pattern, values, self._settings, self._keeper)
        return self

    def solve(self, b: Vector, trans: str | int = "N") -> jax.Array:
        """Solve for a vector, or for each column of a matrix.

        Args:
          b: the right-hand side.
          trans: ``"T"`` to solve with the transpose, and ``"H"`` with the conjugate transpose.

        Returns:
          A dense array. For a ``BlockArray``, ``np.reshape(x, b.shape)`` gives blocks back.
        """
        if trans not in _TRANSPOSES:
            raise ValueError(f"Solver.solve: trans must be 'N', 'T' or 'H', not {trans!r}.")
        matrix, b, trans = self._matrix, as_values(b, "Solver.solve"), _TRANSPOSES[trans]
        if trans == "H" and jnp.issubdtype(matrix.dtype, jnp.complexfloating):
            return self.solve(b.conj(), "T").conj()
        rows = b.shape[-2:-1] if b.ndim > 1 else b.shape
        if rows != matrix.shape[-1:]:
            raise ValueError(
                f"Solver.solve: {matrix!r} takes a vector or columns of length "
                f"{matrix.shape[-1]}, not the shape {b.shape}."
            )
        if is_traced(matrix) and sparse.is_staging():
            return self._solve_traced(matrix, b, transposed=trans != "N")
        return sparse.solve(matrix, b, self._settings, self._keeper, trans != "N")

    __call__ = solve

    def slogdet(self) -> tuple[jax.Array, jax.Array]:
        """The determinant's sign and the logarithm of its size, as ``np.linalg.slogdet``."""
        return sparse_determinant.slogdet(self._matrix, self._settings)

    def refactor(self, values: Matrix) -> Solver:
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
        return Solver(changed, self._settings)._factorised()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._matrix, self._settings)

    def __setstate__(self, state: dict[str, Matrix]) -> None:
        """For the pickles of 0.1.0, which had no ``__reduce__``."""
        self._restore(None, [state["_matrix"]])

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r})"


def factorize(matrix: Matrix, assume_a: str | None = None, *, method: str = "auto") -> Solver:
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

    Returns:
      A :class:`Solver`.

    Examples:
      >>> solver = np.sparse.factorize(np.sparse.diags([2.0, 1.0], [0, 1], (2, 2)))
      >>> print(solver(np.array([4.0, 4.0])))
      [1. 2.]
    """
    who = "np.sparse.factorize"
    if assume_a not in (None, "gen", "sym", "her", "pos"):
        raise ValueError(f"{who}: assume_a must be 'gen', 'sym' or 'pos', not {assume_a!r}.")
    if method not in (methods := ["auto", *packages.PACKAGES]):
        raise ValueError(f"{who}: method must be one of {methods}, not {method!r}.")
    if method != "auto":
        packages.package_of(method)
    settings = Settings(method, "pos" if assume_a == "pos" else None)
    return _solver(either(with_entries(matrix, who)), settings, who)


def with_entries(matrix: Matrix, who: str) -> Matrix:
    """A sparse matrix if it can list its entries, and else a dense one, as the policy allows."""
    if conversion.is_operator(matrix):
        matrix = conversion.as_map(matrix, who)
    if hasattr(matrix, "grid_shape"):
        matrix = np.block(matrix)
    return matrix if is_any_sparse(matrix) else extend.convert(matrix, SparseArray, who)


def solver_for(matrix: Matrix, settings: Settings, who: str) -> Solver:
    """A solver that holds a ``SparseArray``, unless the indices are traced."""
    matrix = either(matrix) if has_traced_indices(matrix) else asarray(matrix)
    return _solver(matrix, settings, who)


def _solver(matrix: Sparse, settings: Settings, who: str) -> Solver:
    if not sparse.is_matrix(matrix) or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{who} takes a square matrix, not the shape {matrix.shape}.")
    return Solver(matrix, settings)._factorised()


class Factorised(parts.Applied, Inverse, kind="factorised"):
    """An inverse by a ``Solver``. Its factors are on the host, and are not stored."""

    def undone(self) -> Part:
        return Stored(self.shape, self.matrix._matrix, self.is_transposed)

    def held(self) -> Sequence[Held]:
        return self.undone().held()

    def fields(self) -> dict[str, object]:
        return self.undone().fields()

    @classmethod
    def of_fields(cls, fields: Mapping[str, object]) -> Self:
        return super().of_fields({**fields, "matrix": factorize(fields["matrix"])})


@conversion.converts(Solver)
def _as_map(solver: Solver, _: jax.typing.DTypeLike) -> LinearMap:
    matrix = conversion.as_map(solver._matrix, "np.lazy.aslinear")  # which refuses a batch
    return conversion.flat(parts.Applied(matrix.shape, solver), matrix.dtype)


@conversion.converts(BCOO, BCSR, *SCIPY, SparseArray)
def _sparse_as_map(matrix: Matrix, _: jax.typing.DTypeLike) -> LinearMap:
    with staying_concrete(matrix):
        return conversion.stored(either(matrix))


extend.pytree(Solver, flatten=lambda x: ((x._matrix,), x._settings), restore=Solver._restore)
