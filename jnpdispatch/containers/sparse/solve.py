"""Direct solves, by SciPy's SuperLU on the host."""

from __future__ import annotations

import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from .array import SparseArray, planned
from .construct import asarray, eye
from .coordinates import Indices
from .elementwise import is_sparse, rule
from .pattern import Pattern


class _Factorization:
    """The host side of a solve. It keeps the factors of the last values that it saw."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.lock = threading.Lock()
        self.values: Indices | None = None
        self.factors: Any = None

    def update(self, values: Indices) -> None:
        import scipy.sparse.csgraph
        import scipy.sparse.linalg

        if (
            self.values is not None
            and self.values.dtype == values.dtype
            and numpy.array_equal(self.values, values)
        ):
            return
        self.values, self.factors = values.copy(), None
        matrix = scipy.sparse.csc_array((values, self.pattern.coords), shape=self.pattern.shape)
        matrix.eliminate_zeros()
        # SuperLU can crash on non-finite values, and on a matrix that is singular by its pattern.
        if (
            numpy.isfinite(values).all()
            and scipy.sparse.csgraph.structural_rank(matrix) == matrix.shape[0]
        ):
            try:
                self.factors = scipy.sparse.linalg.splu(matrix)
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise

    def solve(self, transposed: bool, values: Any, b: Any) -> Indices:
        """Both have the same leading axes, of length one in ``values`` where it is shared."""
        values, b = numpy.asarray(values), numpy.asarray(b)
        b = numpy.broadcast_to(
            b, numpy.broadcast_shapes(values.shape[:-1], b.shape[:-2]) + b.shape[-2:]
        )
        x = numpy.full(b.shape, numpy.nan, b.dtype)
        for item in numpy.ndindex(values.shape[:-1]):
            shared = tuple(
                slice(None) if n == 1 else i for i, n in zip(item, values.shape, strict=False)
            )
            sides = numpy.moveaxis(b[shared], -2, 0)
            with self.lock:
                self.update(values[item])
                if self.factors is not None and sides.size:
                    solved = self.factors.solve(
                        sides.reshape(len(sides), -1), "T" if transposed else "N"
                    )
                    x[shared] = numpy.moveaxis(solved.reshape(sides.shape), 0, -2)
        return x


def _solve(matrix: SparseArray, factorization: _Factorization, b: Any) -> Any:
    """Solve for the columns of ``b``, with a matrix of the same dtype and no batch axes."""
    if not b.size:
        return b
    values = jax.lax.stop_gradient(matrix.values)

    def on_host(transposed: bool, _: Any, b: Any) -> Any:
        solve = functools.partial(factorization.solve, transposed)
        return jax.pure_callback(
            solve, jax.ShapeDtypeStruct(b.shape, b.dtype), values, b, vmap_method="expand_dims"
        )

    return jax.lax.custom_linear_solve(
        lambda x: matrix @ x, b, functools.partial(on_host, False), functools.partial(on_host, True)
    )


def _solve_like_jnp(matrix: SparseArray, factorization: _Factorization, b: Any) -> Any:
    dtype = jax.eval_shape(
        jnp.linalg.solve, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), b
    ).dtype
    matrix, is_vector = matrix.astype(accumulator(dtype)), b.ndim == 1
    b = (b[:, None] if is_vector else b).astype(matrix.dtype)
    batch = jnp.broadcast_shapes(matrix._batch, b.shape[:-2])

    def solve(leaf: Any, b: Any) -> Any:
        return _solve(SparseArray._new((matrix._pattern, leaf)), factorization, b)

    solve_all = jnp.vectorize(solve, signature="(o,s),(n,k)->(n,k)") if batch else solve
    x = solve_all(matrix._leaf, b).astype(dtype)
    return x[..., 0] if is_vector else x


@rule("linalg.solve", note="by SuperLU on the host, with a dense result.")
@planned
def solve(call: Call) -> Any:
    matrix, b = call.operands
    if not is_sparse(matrix):
        return NotImplemented
    result = call.abstract()
    call.check_dense(result.shape, result.dtype)
    if len(matrix._pattern.shape) != 2:
        return NotImplemented
    return _solve_like_jnp(matrix, _Factorization(matrix._pattern), np.to_dense(b))


@rule("linalg.solve_triangular", note="by SuperLU on the host, with a dense result.")
@planned
def solve_triangular(call: Call) -> Any:
    matrix, b = call.operands
    if not is_sparse(matrix) or matrix.ndim != 2:
        return NotImplemented
    call.abstract()
    unit, trans = bool(call.get("unit_diagonal")), call.get("trans")
    matrix = np.tril(matrix, -unit) if call.get("lower") else np.triu(matrix, int(unit))
    if unit:
        matrix = matrix + eye(len(matrix), dtype=matrix.dtype)
    if trans not in (0, "N"):
        matrix = matrix.T if trans in (1, "T") else matrix.conj().T
    return np.linalg.solve(matrix, b)


@jax.tree_util.register_pytree_node_class
class Solver:
    """A factorised sparse matrix. ``solver(b)`` and ``solver.solve(b)`` solve for ``b``.

    It is a pytree, so it can be passed through ``jit`` and differentiated in the matrix's values.
    """

    __module__ = "jnpdispatch.sparse"

    def __init__(self, matrix: SparseArray, program: Any) -> None:
        self._matrix, self._program = matrix, program

    def solve(self, b: Any) -> Any:
        """Solve for a vector, or for each column of a matrix."""
        return self._program(self._matrix, np.to_dense(b))

    __call__ = solve

    def tree_flatten(self) -> Any:
        return (self._matrix,), self._program

    @classmethod
    def tree_unflatten(cls, program: Any, children: Any) -> Solver:
        return cls(children[0], program)

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r})"


def factorize(matrix: Any) -> Solver:
    """Factorise a square sparse matrix once, to solve for many right-hand sides.

    With traced values, the first solve factorises, and later ones reuse the factors for as long
    as the values stay the same. A singular matrix gives NaN.
    """
    matrix = asarray(matrix)
    shape = matrix._pattern.shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(
            f"np.sparse.factorize takes a square matrix, not the shape {matrix.shape}."
        )
    factorization = _Factorization(matrix._pattern)
    if (
        not isinstance(values := matrix.values, jax.core.Tracer)
        and not matrix._batch
        and values.size
        and jnp.issubdtype(matrix.dtype, jnp.inexact)
    ):
        factorization.update(numpy.asarray(values, accumulator(matrix.dtype)))
    return Solver(matrix, jax.jit(lambda a, b: _solve_like_jnp(a, factorization, b)))
