"""Direct solves: programs that call SuperLU on the host, and their derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, is_sparse
from ..construct import asarray, eye
from ..kernels.tiers import compiled
from ..pattern import Pattern
from ..rules.planned import composite, rule
from . import superlu


def _to_words(x: jax.Array) -> jax.Array:
    """Each element's bits, along a new last axis.

    A callback may run on a thread where x64 is off, and JAX would then narrow wider elements.
    """
    parts = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    return lax.bitcast_convert_type(parts, jnp.uint32).reshape(*x.shape, x.dtype.itemsize // 4)


def _from_words(words: jax.Array, dtype: numpy.dtype[Any]) -> jax.Array:
    real = jnp.finfo(dtype).dtype
    grouped = words.reshape(*words.shape[:-1], -1, 2) if real.itemsize == 8 else words
    parts = lax.bitcast_convert_type(grouped, real)
    return parts[..., 0] if real == dtype else lax.complex(parts[..., 0], parts[..., 1])


def _solve(matrix: SparseArray, keeper: superlu.Keeper | None, b: jax.Array) -> Any:
    """Solve for the columns of ``b``, with a matrix of the same dtype and no batch axes."""
    if not b.size:
        return b
    values, dtype, pattern = _to_words(lax.stop_gradient(matrix.values)), b.dtype, matrix._pattern

    def on_host(transposed: bool, *words: Any) -> Any:
        values, b = (numpy.ascontiguousarray(w).view(dtype)[..., 0] for w in words)
        return superlu.solve(pattern, values, b, transposed, keeper)[..., None].view(numpy.uint32)

    def call_host(transposed: bool, _: object, b: jax.Array) -> jax.Array:
        words, callback = _to_words(b), functools.partial(on_host, transposed)
        like = jax.ShapeDtypeStruct(words.shape, words.dtype)
        solved = jax.pure_callback(callback, like, values, words, vmap_method="expand_dims")
        return _from_words(solved, dtype)

    solvers = (functools.partial(call_host, transposed) for transposed in (False, True))
    return lax.custom_linear_solve(lambda x: matrix @ x, b, *solvers)


@functools.lru_cache(256)
def _solved_dtype(matrix: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct, x64: bool) -> Any:
    return jax.eval_shape(jnp.linalg.solve, matrix, b).dtype


def _result_dtype(matrix: SparseArray, b: Any) -> Any:
    """That of ``jnp.linalg.solve``, whose errors this raises too. Tracing it each time is slow."""
    like_b = jax.ShapeDtypeStruct(b.shape, b.dtype, weak_type=b.weak_type)
    x64 = jax.config.read("jax_enable_x64")
    return _solved_dtype(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), like_b, x64)


def _solve_like_jnp(matrix: SparseArray, b: Any, keeper: superlu.Keeper | None = None) -> Any:
    dtype = _result_dtype(matrix, b)
    matrix, is_vector = matrix.astype(accumulator(dtype)), b.ndim == 1
    b = (b[:, None] if is_vector else b).astype(matrix.dtype)
    batch = jnp.broadcast_shapes(matrix._batch, b.shape[:-2])

    def solve(leaf: Any, b: Any) -> Any:
        return _solve(SparseArray._new(matrix._pattern, leaf), keeper, b)

    solve_all = jnp.vectorize(solve, signature="(o,s),(n,k)->(n,k)") if batch else solve
    x = solve_all(matrix._leaf, b).astype(dtype)
    return x[..., 0] if is_vector else x


def _solve_leaf(pattern: Pattern, leaf: Any, b: Any) -> Any:
    return _solve_like_jnp(SparseArray._new(pattern, leaf), b)


def _factors(matrix: SparseArray, values: Any, dtype: Any) -> superlu.Factors | None:
    """The factors that a solve in this dtype will look for, unless there is a batch of them."""
    if matrix._batch or not matrix.nnz or not isinstance(values, jax.Array):
        return None
    return superlu.factors(matrix._pattern, numpy.asarray(values).astype(accumulator(dtype)))


def _solve_and_keep(pattern: Pattern, leaf: Any, b: Any) -> Any:
    return _solve_like_jnp(SparseArray._new(pattern, leaf), b, superlu.Keeper())


def _solve_for(call: Call, matrix: SparseArray) -> Any:
    """Solve, and keep the factors while the call's matrix lives or, if traced, in the program."""
    owner, b = call.operands
    if extend.is_container(b) or matrix._batch:  # else the result is no larger than b
        result = call.abstract()
        call.check_dense(result.shape, result.dtype)
    pattern, b = matrix._pattern, np.to_dense(b)
    if isinstance(values := matrix.values, jax.core.Tracer):
        return compiled(_solve_and_keep, pattern, matrix._leaf, b)
    superlu.keep_while(owner, pattern, _factors(matrix, values, _result_dtype(matrix, b)))
    return compiled(_solve_leaf, pattern, matrix._leaf, b)


@rule("linalg.solve", note="by SuperLU on the host, with a dense result.")
def solve(call: Call) -> Any:
    matrix = call.operands[0]
    if not is_sparse(matrix) or len(matrix._pattern.shape) != 2:
        return NotImplemented
    return _solve_for(call, matrix)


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


class Solver:
    """A factorised sparse matrix. ``solver(b)`` and ``solver.solve(b)`` solve for ``b``.

    It is a pytree whose only leaf is the matrix's, so it can be passed through ``jit`` and
    ``lax.cond``, pickled, and differentiated in the matrix's values. Make one with
    :func:`factorize`. ``program(matrix, b)``, if given, replaces the direct solve.
    """

    __module__ = "jnpdispatch.sparse"

    def __init__(self, matrix: SparseArray, program: Callable[..., Any] | None = None) -> None:
        self._restore(program, [matrix])

    def _restore(self, program: Callable[..., Any] | None, children: Sequence[Any]) -> None:
        (self._matrix,), self._program, self._keeper = children, program, superlu.Keeper()

    @functools.cached_property
    def _solve_traced(self) -> Callable[..., Any]:
        """A program of this solver's own, so that solvers in one loop each keep their factors."""
        return jax.jit(functools.partial(_solve_like_jnp, keeper=self._keeper))

    def solve(self, b: Any) -> Any:
        """Solve for a vector, or for each column of a matrix.

        The result is dense. For a ``BlockArray``, ``np.reshape(x, b.shape)`` gives blocks back.
        """
        matrix, b = self._matrix, np.to_dense(b)
        if self._program is not None:
            return self._program(matrix, b)
        if isinstance(values := matrix.values, jax.core.Tracer):
            return self._solve_traced(matrix, b)
        dtype = _result_dtype(matrix, b)
        if self._keeper.factors is None or self._keeper.factors.dtype != accumulator(dtype):
            self._keeper.factors = _factors(matrix, values, dtype)
        return compiled(_solve_leaf, matrix._pattern, matrix._leaf, b)

    __call__ = solve

    def tree_flatten(self) -> tuple[tuple[SparseArray], Callable[..., Any] | None]:
        return (self._matrix,), self._program

    @classmethod
    def tree_unflatten(cls, program: Any, children: Any) -> Solver:
        return cls(children[0], program)

    def __reduce__(self) -> Any:
        return type(self), (self._matrix, self._program)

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
    solver, values = Solver(matrix), matrix.values
    if not isinstance(values, jax.core.Tracer) and jnp.issubdtype(matrix.dtype, jnp.inexact):
        solver._keeper.factors = _factors(matrix, values, matrix.dtype)
    return solver


extend.pytree(Solver, flatten=Solver.tree_flatten, restore=Solver._restore)
