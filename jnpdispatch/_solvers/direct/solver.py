"""``Solver`` and ``factorize``: a sparse matrix with its factors, as a value."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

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
from . import packages, sampling, sparse, sparse_determinant
from .factors import Settings
from .keeping import Keeper
from .on_host import Sparse
from .sparse import Factored

_TRANSPOSES = {"N": "N", "T": "T", "H": "H", "C": "H", 0: "N", 1: "T", 2: "H"}


class Solver(conversion.Convertible):
    """A factorised sparse matrix. ``solver(b)`` and ``solver.solve(b)`` solve for ``b``.

    It is a pytree, so it can be passed through ``jit`` and ``lax.cond``, pickled, and
    differentiated in the matrix's values. Its leaves are the matrix's, and one more for the
    multifrontal factors. Make one with :func:`factorize`.

    Examples:
      >>> solver = np.sparse.factorize(np.sparse.diags([2.0, 1.0], [0, 1], (2, 2)))
      >>> print(solver.solve(np.array([4.0, 4.0]), trans="T"))
      [2. 1.]
    """

    __module__ = "jnpdispatch.sparse"

    def __init__(self, matrix: Matrix, method: Settings | None = None) -> None:
        if callable(method):  # a pickle of version 0.5 may pass one
            warnings.warn(
                "A Solver no longer calls a function of yours, and solves directly. To use your "
                "own, write np.LinearMap(lambda b: f(A, b), A.shape[0]).",
                stacklevel=2,
            )
        self._factorise(method if isinstance(method, Settings) else Settings(), matrix)

    def _restore(self, settings: Settings | None, children: Sequence[Matrix]) -> None:
        self._given = Factored(*children)
        self._settings, self._keeper = settings or Settings(), Keeper()

    def _factorise(self, settings: Settings, matrix: Matrix) -> None:
        self._restore(settings, [matrix])
        if is_traced(matrix) and not sparse.is_staging():
            matrix = jax.lax.stop_gradient(matrix)  # under grad alone, that leaves the values
        if is_dynamic(matrix) and matrix.ndim == 2 and not is_traced(matrix):
            with jax.core.eval_context():
                sparse.keep_on_host(asarray(matrix), settings, self._keeper)
        else:
            factors = sparse.factorised(matrix, settings, self._keeper).factors
            self._given = self._given._replace(factors=factors)

    @property
    def _matrix(self) -> Matrix:
        return self._given.matrix

    def _keep_on_host(self) -> None:
        """After a program has returned it. That keeps only the latest of the host's factors."""
        if self._given.factors is None:
            self._factorise(self._settings, self._matrix)

    @functools.cached_property
    def _solve_traced(self) -> Callable[..., jax.Array]:
        """This solver's own program, so that solvers in one loop each keep the host's factors."""
        solve = functools.partial(sparse.in_program, settings=self._settings, keeper=self._keeper)
        return jax.jit(solve, static_argnames="transposed")

    def solve(self, b: Vector, trans: str | int = "N") -> jax.Array:
        """Solve for a vector, or for each column of a matrix.

        Args:
          b: the right-hand side.
          trans: ``"T"`` to solve with the transpose, and ``"H"`` with the conjugate transpose.

        Returns:
          A dense array. For a ``BlockArray``, ``np.reshape(x, b.shape)`` gives blocks back.

        Raises:
          ValueError: if ``b`` has another length, or ``trans`` is none of those.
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
            return self._solve_traced(self._given, b, transposed=trans != "N")
        return sparse.solve(self._given, b, self._settings, self._keeper, trans != "N")

    __call__ = solve

    def slogdet(self) -> tuple[jax.Array, jax.Array]:
        """The determinant's sign and the logarithm of its size, as ``np.linalg.slogdet``."""
        return sparse_determinant.slogdet(self._given, self._settings)

    def sample(self, key: jax.Array, shape: int | Sequence[int] = ()) -> jax.Array:
        """Draw from the normal distribution with mean zero whose precision matrix this is.

        Args:
          key: a key of ``jax.random``.
          shape: how many draws, as the result's leading axes.

        Returns:
          An array of shape ``(*shape, n)``, whose rows have the matrix's inverse as their
          covariance. It is NaN unless the matrix is positive definite, and has no derivative.

        Examples:
          >>> solver = np.sparse.factorize(np.sparse.diags([[4.0, 100.0]], [0]))
          >>> print(solver.sample(jax.random.key(0), (9999,)).std(0).round(1))
          [0.5 0.1]
        """
        return sampling.sample(
            self._given, self._settings, key, extend.checked_shape(shape, "Solver.sample")
        )

    def refactor(self, values: Matrix) -> Solver:
        """A solver for the same pattern with other values, which reuses the pattern's plan.

        Args:
          values: in the row-major order of ``A.values``, or a matrix with this pattern.

        Returns:
          A new ``Solver``.

        Raises:
          ValueError: if the values do not fit the pattern.

        Examples:
          >>> solver = np.sparse.factorize(np.sparse.eye(2))
          >>> print(solver.refactor(np.array([2.0, 4.0])).solve(np.ones(2)))
          [0.5  0.25]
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
        return Solver(changed, self._settings)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._matrix, self._settings)

    def __setstate__(self, state: dict[str, Matrix]) -> None:
        """For the pickles of 0.1.0, which had no ``__reduce__``."""
        self._factorise(Settings(), state["_matrix"])

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r})"


def factorize(matrix: Matrix, assume_a: str | None = None, *, method: str = "auto") -> Solver:
    """Factorise a square sparse matrix once, to solve for many right-hand sides.

    The values may be traced. A singular matrix gives NaN.

    Args:
      matrix: of either sparse type, or anything that converts to one.
      assume_a: ``"pos"`` for positive definite, ``"sym"`` for symmetric, or ``"gen"``. Symmetry is
        noticed without it, and a wrong assumption costs only time.
      method: ``"multifrontal"`` is our own, for a ``SparseArray`` on the CPU. The others run on the
        host: ``"superlu"``, and with the extras of their names ``"pardiso"`` for real matrices and
        ``"cholmod"`` for positive definite ones. SuperLU takes whatever a method cannot.
        ``"auto"`` prefers our own, and for a large matrix those two before SuperLU.

    Raises:
      MemoryError: if the factors could not fit in this machine's memory.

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
    if method not in (methods := ["auto", "multifrontal", *packages.PACKAGES]):
        raise ValueError(f"{who}: method must be one of {methods}, not {method!r}.")
    if method in packages.PACKAGES:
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
    return Solver(matrix, settings)


class Factorised(parts.Applied, Inverse, kind="factorised"):
    """An inverse by a ``Solver``. Files hold only its matrix."""

    def undone(self) -> Part:
        return Stored(self.shape, self.matrix._matrix, self.is_transposed)

    def held(self) -> Sequence[Held]:
        return self.undone().held()

    def elements(self, rows: NDArray, columns: NDArray) -> jax.Array | None:
        if is_dynamic(self.matrix._matrix):
            return None
        places = (columns, rows) if self.is_transposed else (rows, columns)
        return sparse_determinant.inverse_at(self.matrix._given, self.matrix._settings, *places)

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


extend.pytree(
    Solver,
    flatten=lambda solver: (solver._given, solver._settings),
    restore=Solver._restore,
    migration=extend.Migration(  # up to version 0.5 the matrix was its only child
        lambda _: True,
        lambda settings, children: (settings, children[:1]),
        lambda settings, children: Solver(children[0], settings)._given,
    ),
)
