"""The Cholesky factor of a ``BlockMatrix``, its triangular solves, and its vectors in a solve."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from jnpdispatch.containers.block.array import BlockArray
from jnpdispatch.containers.block.matrix.array import BlockMatrix, assemble
from jnpdispatch.containers.block.matrix.rules import add_up, rule
from jnpdispatch.containers.block.matrix.vectors import (
    as_blocks,
    by_name,
    check_sizes,
    joined,
    like_operand,
)
from jnpdispatch.containers.block.structure import combined
from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.linear.spaces import Vector
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

Block = Matrix | None  # None stands for zeros


def _adjoint(block: Block) -> Block:
    return None if block is None else np.conj(np.matrix_transpose(block))


def _minus_products(start: Block, lefts: Iterable[Block], rights: Iterable[Block]) -> Block:
    """``start - sum(left @ right)``"""
    pairs = zip(lefts, rights, strict=True)
    total = add_up(combined(np.matmul, a, b) for a, b in pairs if a is not None and b is not None)
    return add_up([start, None if total is None else np.negative(total)])


def _dense_diagonal(matrix: BlockMatrix, block: Block, i: int) -> Matrix:
    size = matrix.row_sizes[i]
    return jnp.zeros((*matrix.shape[:-2], size, size), matrix.dtype) if block is None else block


@rule("linalg.cholesky", note="blocked; the other triangle and unfilled blocks are ``None``.")
def cholesky(call: Call) -> Block:
    (matrix,) = call.operands
    if not call.uses_only("upper", "symmetrize_input"):
        return NotImplemented
    matrix = matrix.astype(call.abstract().dtype)
    check_sizes(call, matrix.row_sizes, matrix.column_sizes, "row and column")
    if call.options.symmetrize_input:
        matrix = (matrix + _adjoint(matrix)) / 2
    elif call.options.upper:
        return NotImplemented
    count = len(matrix.row_sizes)
    factor: list[list[Block]] = [[None] * count for _ in range(count)]
    for j in range(count):
        known = [_adjoint(block) for block in factor[j][:j]]
        for i in range(j, count):
            rest = _minus_products(matrix.blocks[i][j], factor[i][:j], known)
            if i == j:
                rest = _dense_diagonal(matrix, rest, j)
                factor[j][j] = np.linalg.cholesky(rest, symmetrize_input=False)
            elif rest is not None:
                solved = np.linalg.solve_triangular(factor[j][j], _adjoint(rest), lower=True)
                factor[i][j] = _adjoint(solved)
    lower = matrix._from_grid(factor, matrix.row_sizes, matrix.column_sizes, matrix._names)
    return _adjoint(lower) if call.options.upper else lower


@rule("linalg.solve_triangular", note="by block substitution, skipping zero blocks.")
def solve_triangular(call: Call) -> Vector:
    (matrix, b), lower, trans = call.operands, call.options.lower, call.options.trans
    if not isinstance(b, BlockArray):
        call.abstract()
    if not isinstance(matrix, BlockMatrix):
        return NotImplemented
    if not isinstance(b, BlockArray) and np.ndim(b) == matrix.ndim - 1 > 1:  # a batch of vectors
        return call.apply([matrix, b[..., None]])[..., 0]
    check_sizes(call, matrix.row_sizes, matrix.column_sizes, "row and column")
    if trans not in (0, "N"):
        matrix, lower = matrix.mT if trans in (1, "T") else _adjoint(matrix), not lower
    b = assemble(b) if isinstance(b, BlockMatrix) else b

    def substitute(b: Vector) -> Vector:
        pieces = as_blocks(call, b, matrix.row_sizes, "row")
        solved: list[Block] = [None] * len(pieces)
        rows = range(len(pieces))
        for i in rows if lower else reversed(rows):
            rest = _minus_products(pieces[i], matrix.blocks[i], solved)
            diagonal = _dense_diagonal(matrix, matrix.blocks[i][i], i)
            solved[i] = np.linalg.solve_triangular(
                diagonal, rest, lower=lower, unit_diagonal=call.options.unit_diagonal
            )
        return like_operand(solved, b, matrix.row_sizes)

    return by_name(call, matrix._names, b, substitute)


def in_blocks(
    call: Call, matrix: BlockMatrix, b: BlockArray, solve: Callable[[Vector], Vector]
) -> BlockArray:
    """``solve`` takes the blocks of ``b`` joined. Its result gets their shapes and names."""

    def in_order(b: BlockArray) -> BlockArray:
        x = solve(joined(as_blocks(call, b, matrix.row_sizes, "row")))
        pieces = as_blocks(call, x, matrix.column_sizes, "column")
        found: BlockArray = like_operand(pieces, b, matrix.row_sizes)
        return found

    result: BlockArray = by_name(call, matrix._names, b, in_order)
    return result


@rule("linalg.lstsq", note="is assembled, and a ``BlockArray`` is one vector.")
def lstsq(call: Call) -> tuple[Vector, ...]:
    matrix, b = call.operands
    if not (isinstance(matrix, BlockMatrix) and isinstance(b, BlockArray)):
        return NotImplemented  # type: ignore[no-any-return]
    others: list[jax.Array] = []

    def fit(flat: Vector) -> Vector:
        x, *others[:] = call.apply([assemble(matrix), flat])
        return x

    return in_blocks(call, matrix, b, fit), *others
