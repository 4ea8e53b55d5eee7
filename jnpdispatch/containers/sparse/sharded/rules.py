"""The functions that leave a sharded matrix on its devices. Any other gathers it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ...linear import LinearMap, aslinear
from ...linear.structured import diag
from ..array import SparseArray, staying_concrete
from .matrix import ShardedMatrix, gathered

rule = functools.partial(extend.rule, ShardedMatrix)


def _as_sparse(x: object) -> SparseArray | None:
    """Another type's matrix, if it lists its entries."""
    if isinstance(x, ShardedMatrix) or not extend.is_container(x) or np.ndim(x) != 2:
        return None
    with staying_concrete(x):
        is_listed = isinstance(x, SparseArray) or extend.to_coo(x) is not NotImplemented
        return extend.convert(x, SparseArray) if is_listed else None


def _diagonal_of(x: SparseArray | None) -> jax.Array | None:
    """That of a square matrix with no other entries."""
    if x is None or x._batch or x.shape[0] != x.shape[1] or (x.coords[0] != x.coords[1]).any():
        return None
    return x.values if x.nnz == x.shape[0] else np.to_dense(np.diagonal(x))


def _times(matrix: ShardedMatrix, x: jax.Array, transposed: bool) -> jax.Array:
    if transposed != matrix._static.transposed:
        return matrix._split.transposed_times(matrix._stored, x)
    return matrix._split.times(matrix._stored, x)


def _spread(matrix: ShardedMatrix, x: jax.Array, axis: int) -> jax.Array:
    """For each stored value, the element of ``x`` at its place along an axis."""
    is_by_column = bool(axis) != matrix._static.transposed
    return matrix._split.at_columns(x) if is_by_column else matrix._split.at_rows(x)


@rule("matmul", "dot", note="times a dense vector or matrix, or a diagonal one, on its devices.")
def product(call: Call) -> jax.Array | ShardedMatrix:
    a, b = call.operands
    matrix, x, is_right = (a, b, False) if isinstance(a, ShardedMatrix) else (b, a, True)
    diagonal = _diagonal_of(_as_sparse(x))
    is_dense = not extend.is_container(x) and np.ndim(x) in (1, 2)
    if not (is_dense or diagonal is not None) or not call.uses_only():
        return NotImplemented  # type: ignore[no-any-return]
    if np.shape(a)[-1] != np.shape(b)[0]:
        raise call.error(f"the shapes {np.shape(a)} and {np.shape(b)} do not multiply.", TypeError)
    if diagonal is not None:
        return matrix._with_stored(matrix._stored * _spread(matrix, diagonal, int(not is_right)))  # type: ignore[no-any-return]
    if x.ndim == 1:
        return _times(matrix, x[:, None], is_right)[:, 0]
    return _times(matrix, x.T, True).T if is_right else _times(matrix, x, False)


def _with_shared_indices(matrices: Sequence[ShardedMatrix]) -> ShardedMatrix:
    """A gradient has no indices, and ``jax.tree.map(np.zeros_like, A)`` has zeros for them."""
    first, *others = [x for x in matrices if x._has_indices] or matrices[:1]
    leaves = first._leaves
    for other in others:
        pairs = zip(leaves[1:], other._leaves[1:], strict=True)
        leaves = leaves[0], *(x if x is y else x | y for x, y in pairs)
    return ShardedMatrix(leaves, first._static)


def _as_stored(call: Call, matrix: ShardedMatrix, x: object) -> object | None:
    """An operand's value at each stored place, if the function keeps the rest zero with it."""
    if isinstance(x, ShardedMatrix):
        return x._stored
    if (other := _as_sparse(x)) is not None and other.shape == matrix.shape:
        if matrix._static.plan.has_diagonal and (diagonal := _diagonal_of(other)) is not None:
            return matrix._split.of_diagonal(diagonal)
        is_alike = other.nnz == matrix.nnz and other._pattern.equals(gathered(matrix)._pattern)
        return matrix.with_values(other.values)._stored if is_alike else None
    if extend.is_container(x) or call.name not in ("multiply", "divide"):
        return None
    (rows, columns), shape = matrix.shape, np.shape(x)
    if shape in ((), (1,), (1, 1)):
        return jnp.reshape(x, ()) if shape else x  # type: ignore[arg-type]
    axis = {(rows, 1): 0, (columns,): 1, (1, columns): 1}.get(shape)
    return None if axis is None else _spread(matrix, jnp.ravel(x), axis)  # type: ignore[arg-type]


@rule(
    extend.ZERO_PRESERVING_UNARY,
    "astype",
    "multiply",
    "divide",
    "add",
    "subtract",
    note="on its devices: with one of its pattern or a diagonal, or scaling rows or columns.",
)
def elementwise(call: Call) -> ShardedMatrix | LinearMap:
    matrices = [x for x in call.operands if isinstance(x, ShardedMatrix)]
    if call.name == "divide" and extend.is_container(call.operands[1]):
        return NotImplemented  # type: ignore[no-any-return]
    if len({x._static for x in matrices}) > 1:
        return NotImplemented  # type: ignore[no-any-return]
    matrix = _with_shared_indices(matrices)
    values = [_as_stored(call, matrix, x) for x in call.operands]
    if all(x is not None for x in values):
        return matrix._with_stored(call.apply(values))
    diagonals = [_diagonal_of(_as_sparse(x)) for x in call.operands]
    if call.name not in ("add", "subtract") or all(x is None for x in diagonals):
        return NotImplemented  # type: ignore[no-any-return]
    # The pattern has no place for the diagonal, and another pattern would need another plan.
    return call.apply([aslinear(matrix) if x is None else diag(x) for x in diagonals])  # type: ignore[no-any-return]


@rule("transpose", note="moves nothing.")
def transpose(call: Call) -> ShardedMatrix:
    (x,), axes = call.operands, call.options.axes
    if axes is not None and tuple(axes) not in ((1, 0), (-1, -2)):
        return NotImplemented  # type: ignore[no-any-return]
    return ShardedMatrix(x._leaves, x._static._replace(transposed=not x._static.transposed))


@rule("diagonal", note="of a square matrix, is split as its rows are.")
def diagonal(call: Call) -> jax.Array:
    (x,), offset = call.operands, call.options.offset
    call.abstract()
    is_main = isinstance(offset, int) and offset == 0 and x.shape[0] == x.shape[1]
    return x._split.diagonal(x._stored) if is_main else NotImplemented  # type: ignore[no-any-return]


@rule("sum", "mean", note="is a product with ones.")
def total(call: Call) -> jax.Array:
    if not (call.uses_only("axis", "keepdims") and (axes := call.options.all_axes(2))):
        return NotImplemented  # type: ignore[no-any-return]
    (x,), result = call.operands, call.abstract()
    summed = max(axes)
    ones = jnp.ones((x.shape[summed], 1), extend.accumulator(result.dtype))
    sums = _times(x, ones, transposed=not summed)[:, 0]
    sums = sums.sum() if len(axes) == 2 else sums
    if call.name == "mean":
        sums = sums / float(numpy.prod([x.shape[axis] for axis in axes]))
    return (jnp.expand_dims(sums, axes) if call.options.keepdims else sums).astype(result.dtype)


@rule(extend.ANY, via=SparseArray, note="is gathered into a SparseArray.")
def gather(call: Call) -> object:
    return NotImplemented if call.has_default else call.map(gathered)


extend.derive(ShardedMatrix, "transpose", "diagonal")
