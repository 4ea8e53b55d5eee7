"""Blocked Cholesky factorisation and solves."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ...linear.conversion import as_map
from ...linear.stored import has_own
from ..array import BlockArray
from ..structure import combined
from .array import MOST_BLOCK_ROWS, BlockMatrix, assemble
from .rules import add_up, rule
from .vectors import as_blocks, by_name, check_sizes, joined, like_operand


def _adjoint(block: Any) -> Any:
    return None if block is None else np.conj(np.matrix_transpose(block))


def _minus_products(start: Any, lefts: Any, rights: Any) -> Any:
    pairs = zip(lefts, rights, strict=True)
    total = add_up(combined(np.matmul, a, b) for a, b in pairs if a is not None and b is not None)
    return add_up([start, None if total is None else np.negative(total)])


def _dense_diagonal(matrix: BlockMatrix, block: Any, i: int) -> Any:
    size = matrix.row_sizes[i]
    return jnp.zeros((*matrix.shape[:-2], size, size), matrix.dtype) if block is None else block


@rule("linalg.cholesky", note="blocked; the other triangle and unfilled blocks are ``None``.")
def cholesky(call: Call) -> Any:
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
    factor: list[list[Any]] = [[None] * count for _ in range(count)]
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


def _check_right_side(call: Call) -> bool:
    """Whether the call has the matrix first, and a right-hand side that can be cut by rows."""
    matrix, b = call.operands
    if not isinstance(b, BlockArray):
        call.abstract()
    return isinstance(matrix, BlockMatrix)


@rule("linalg.solve_triangular", note="by block substitution, skipping zero blocks.")
def solve_triangular(call: Call) -> Any:
    (matrix, b), lower, trans = call.operands, call.options.lower, call.options.trans
    if not _check_right_side(call):
        return NotImplemented
    if not isinstance(b, BlockArray) and np.ndim(b) == matrix.ndim - 1 > 1:  # a batch of vectors
        return call.apply([matrix, b[..., None]])[..., 0]
    check_sizes(call, matrix.row_sizes, matrix.column_sizes, "row and column")
    if trans not in (0, "N"):
        matrix, lower = matrix.mT if trans in (1, "T") else _adjoint(matrix), not lower
    b = assemble(b) if isinstance(b, BlockMatrix) else b

    def substitute(b: Any) -> Any:
        pieces = as_blocks(call, b, matrix.row_sizes, "row")
        solved: list[Any] = [None] * len(pieces)
        for i in range(len(pieces))[:: 1 if lower else -1]:
            rest = _minus_products(pieces[i], matrix.blocks[i], solved)
            diagonal = _dense_diagonal(matrix, matrix.blocks[i][i], i)
            solved[i] = np.linalg.solve_triangular(
                diagonal, rest, lower=lower, unit_diagonal=call.options.unit_diagonal
            )
        return like_operand(solved, b, matrix.row_sizes)

    return by_name(call, matrix._names, b, substitute)


def solving_order(is_present: Sequence[Sequence[bool]]) -> tuple[int, ...] | None:
    """If the block rows can be solved one at a time, an order for that."""
    order: list[int] = []
    rows = range(len(is_present))
    while len(order) < len(rows) <= MOST_BLOCK_ROWS:
        left = [i for i in rows if i not in order]
        if not (ready := [i for i in left if not any(is_present[i][j] for j in left if j != i)]):
            break
        order += ready
    return tuple(order) if len(order) == len(rows) else None


def _order(matrix: Any) -> tuple[int, ...] | None:
    if not isinstance(matrix, BlockMatrix) or matrix.ndim != 2 or len(matrix.row_sizes) < 2:
        return None
    is_present = [[block is not None for block in row] for row in matrix.blocks]
    is_regular = all(row[i] for i, row in enumerate(is_present) if i < len(row))
    is_square = matrix.row_sizes == matrix.column_sizes and all(matrix.row_sizes)
    return solving_order(is_present) if is_square and is_regular else None


def _diagonal_block(matrix: BlockMatrix, i: int, function: str) -> Any:
    """One that only lists its entries, as ``np.lazy.eye`` does, gets the routes of a map."""
    block = matrix.blocks[i][i]
    is_own = not extend.is_container(block) or has_own(block, function)
    return block if is_own or extend.to_coo(block) is NotImplemented else as_map(block, function)


def _explain(call: Call) -> str | None:
    return "block by block" if _order(call.operands[0]) else None


_NOTE = "block by block if it is block-triangular. Else it is assembled, as sparse if any block is."


@rule("linalg.solve", note=_NOTE, explain=_explain)
def solve(call: Call) -> Any:
    matrix, b = call.operands
    if not _check_right_side(call):
        return call.map(assemble)
    order = _order(matrix)
    if not isinstance(b, BlockArray) and (not order or extend.is_container(b) or np.ndim(b) > 2):
        return call.map(assemble)

    def solve_in_blocks(b: Any) -> Any:
        pieces = as_blocks(call, b, matrix.row_sizes, "row")
        if not order or np.ndim(pieces[0]) > 2:
            x = np.linalg.solve(assemble(matrix), joined(pieces))
            return like_operand(
                as_blocks(call, x, matrix.column_sizes, "column"), b, matrix.row_sizes
            )
        solved: list[Any] = [None] * len(pieces)
        for i in order:
            rest = _minus_products(pieces[i], matrix.blocks[i], solved)
            rest = np.astype(rest, np.result_type(matrix, b, 1.0))
            solved[i] = np.linalg.solve(_diagonal_block(matrix, i, "linalg.solve"), rest)
        return like_operand(solved, b, matrix.row_sizes)

    return by_name(call, matrix._names, b, solve_in_blocks)


@rule("linalg.lstsq", note="is assembled, and a ``BlockArray`` is one vector.")
def lstsq(call: Call) -> Any:
    matrix, b = call.operands
    if not (isinstance(matrix, BlockMatrix) and isinstance(b, BlockArray)):
        return NotImplemented
    others: list[Any] = []

    def fit(b: BlockArray) -> Any:
        flat = joined(as_blocks(call, b, matrix.row_sizes, "row"))
        x, *others[:] = call.apply([assemble(matrix), flat])
        return like_operand(as_blocks(call, x, matrix.column_sizes, "column"), b, matrix.row_sizes)

    return by_name(call, matrix._names, b, fit), *others


@rule("linalg.slogdet", note=_NOTE, explain=_explain)
def slogdet(call: Call) -> Any:
    (matrix,), result = call.operands, call.abstract()
    if not (order := _order(matrix)):
        return call.map(assemble)
    matrix = matrix.astype(result.sign.dtype)
    found = [call.apply([_diagonal_block(matrix, i, "linalg.slogdet")]) for i in order]
    signs, logs = map(jnp.stack, zip(*found, strict=True))
    return type(result)(signs.prod(), logs.sum())
