"""Indexing, arithmetic and reductions of a ``BlockMatrix``. Other functions assemble it."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..array import BlockArray
from ..rules.mapping import Rule
from ..structure import combined, positions, updated_block
from .array import BlockMatrix, assemble, zeros_among
from .vectors import as_blocks, by_name, check_sizes, common_names, is_one_vector, like_operand


def rule(*targets: object, **options: Any) -> Callable[[Rule], Rule]:
    """Register a rule. Its zeros and slice bounds are not data that the user has to move."""

    def register(handler: Rule) -> Rule:
        @functools.wraps(handler)
        def run(call: Call) -> Any:
            if any(isinstance(x, numpy.ndarray) for x in call.operands):
                return handler(call)
            with jax.transfer_guard_host_to_device("allow"):
                return handler(call)

        return extend.rule(BlockMatrix, *targets, **options)(run)

    return register


def add_up(terms: Iterable[Any]) -> Any:
    """A sum in which None is zero."""
    present = [term for term in terms if term is not None]
    return functools.reduce(functools.partial(combined, np.add), present) if present else None


def _zero_block(matrix: BlockMatrix, i: int, j: int) -> Any:
    """Zeros of the most compact type in the grid."""
    shape = (*matrix.shape[:-2], matrix.row_sizes[i], matrix.column_sizes[j])
    return zeros_among(matrix._present(), matrix.dtype, shape)


def _chosen(call: Call) -> tuple[BlockMatrix, Any, Any]:
    matrix, index = call.options.array, call.options.index
    index = index if isinstance(index, tuple) else (index,)
    if not isinstance(matrix, BlockMatrix) or len(index) > 2 or not call.uses_only():
        raise call.error(
            "a BlockMatrix takes two indices, in blocks. For elements, use np.block(M)."
        )
    index += (slice(None),) * (2 - len(index))
    rows, columns = (
        positions(i, n, "BlockMatrix") for i, n in zip(index, matrix.grid_shape, strict=True)
    )
    return matrix, rows, columns


def _several(chosen: int | range) -> Any:
    return [chosen] if isinstance(chosen, int) else chosen


def _subgrid(matrix: BlockMatrix, rows: Any, columns: Any) -> BlockMatrix:
    heights, widths, (of_rows, of_columns) = matrix.row_sizes, matrix.column_sizes, matrix._names
    return matrix._from_grid(
        [[matrix.blocks[i][j] for j in columns] for i in rows],
        tuple(heights[i] for i in rows),
        tuple(widths[j] for j in columns),
        (
            of_rows and tuple(of_rows[i] for i in rows),
            of_columns and tuple(of_columns[j] for j in columns),
        ),
    )


@rule(extend.getitem, note="indexed in blocks.")
def get_blocks(call: Call) -> Any:
    matrix, rows, columns = _chosen(call)
    if isinstance(rows, int) and isinstance(columns, int):
        return matrix.blocks[rows][columns]
    return _subgrid(matrix, _several(rows), _several(columns))


@rule(extend.update_at, note="updates whole blocks.")
def update_blocks(call: Call) -> Any:
    (matrix, rows, columns), method, values = (
        _chosen(call),
        call.options.method,
        call.options.values,
    )
    single = isinstance(rows, int) and isinstance(columns, int)
    rows, columns = _several(rows), _several(columns)
    region = _subgrid(matrix, rows, columns)
    values = np.asarray(values) if isinstance(values, list) else values
    if values is None or method == "apply" or not np.ndim(values) or single:
        news: Any = [[values] * len(columns)] * len(rows)
    else:
        news = _partitioned_like(call, values, region).blocks
    grid = [list(row) for row in matrix.blocks]
    for (a, i), (b, j) in itertools.product(enumerate(rows), enumerate(columns)):
        old, new = grid[i][j], news[a][b]
        if method == "set" and new is None:
            grid[i][j] = None
            continue
        shape = (*matrix.shape[:-2], region.row_sizes[a], region.column_sizes[b])
        if method == "set" and not np.ndim(new):
            new = jnp.full(shape, new, matrix.dtype)
        old = _zero_block(matrix, i, j) if old is None and method != "set" else old
        grid[i][j] = updated_block(old, method, 0 if new is None else new)
        if np.shape(grid[i][j]) != shape:
            raise call.error(
                f"the block in row {i}, column {j} must have shape {shape}, not "
                f"{np.shape(grid[i][j])}.",
                ValueError,
            )
    return matrix._from_grid(grid, matrix.row_sizes, matrix.column_sizes, matrix._names)


def _partitioned_like(call: Call, x: Any, like: BlockMatrix) -> BlockMatrix:
    if isinstance(x, BlockMatrix):
        check_sizes(call, like.row_sizes, x.row_sizes, "row")
        check_sizes(call, like.column_sizes, x.column_sizes, "column")
        return x
    shape = (*np.shape(x)[:-2], *like.shape[-2:])
    return BlockMatrix.partition(np.broadcast_to(x, shape), (like.row_sizes, like.column_sizes))


def _is_zero(call: Call, blocks: list[Any]) -> bool:
    """Whether the result is a zero block, judging by zero blocks and Python scalars alone."""
    zeros = [block is None for block in blocks]
    if (extend.ZERO_ABSORBING in call.traits and any(zeros)) or (
        call.name == "divide" and zeros[0]
    ):
        return True
    if not all(block is None or isinstance(block, int | float | complex) for block in blocks):
        return False
    with extend.probing():
        probe = [
            jnp.zeros((), x.dtype) if b is None else b
            for b, x in zip(blocks, call.operands, strict=True)
        ]
        return not call.apply(probe)


@rule(
    extend.ELEMENTWISE,
    "zeros_like",
    note="block by block; zero blocks stay ``None`` where they can.",
)
def elementwise(call: Call) -> Any:
    if any(isinstance(x, BlockArray) for x in call.operands):
        raise call.error("a BlockArray has no rows and columns. Use np.ravel on it first.")
    like = next(x for x in call.operands if isinstance(x, BlockMatrix))
    if call.options.shape is not None:
        return call.map(lambda m: next(iter(m._present()), jnp.zeros((), m.dtype)).astype(m.dtype))
    result = call.abstract()
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape != like.shape:
        return NotImplemented
    named = zip(*(x._names for x in call.operands if isinstance(x, BlockMatrix)), strict=True)
    rows, columns = (common_names(call, *names) for names in named)
    grids = [_partitioned_like(call, x, like) if np.ndim(x) else None for x in call.operands]

    def cell(i: int, j: int) -> Any:
        blocks = [
            x if g is None else g.blocks[i][j] for x, g in zip(call.operands, grids, strict=True)
        ]
        if _is_zero(call, blocks):
            return None
        if call.name in ("add", "subtract") and blocks[1] is None and np.ndim(blocks[0]):
            value = blocks[0]
        elif call.name in ("add", "subtract") and blocks[0] is None and np.ndim(blocks[1]):
            value = blocks[1] if call.name == "add" else np.negative(blocks[1])
        else:
            pairs = zip(blocks, grids, strict=True)
            given = [_zero_block(g, i, j) if b is None and g is not None else b for b, g in pairs]
            value = call.apply(extend.compatible(call.func, given))
        return value if np.result_type(value) == result.dtype else np.astype(value, result.dtype)

    height, width = like.grid_shape
    grid = [[cell(i, j) for j in range(width)] for i in range(height)]
    return like._from_grid(grid, like.row_sizes, like.column_sizes, (rows, columns))


@rule("transpose", note="the grid and each block are transposed.")
def transpose(call: Call) -> Any:
    (matrix,), axes = call.operands, call.options.axes
    ndim = call.abstract().ndim
    order = [axis % ndim for axis in (range(ndim)[::-1] if axes is None else axes)]
    if order != [*range(ndim - 2), ndim - 1, ndim - 2]:
        return matrix if order == sorted(order) else NotImplemented

    grid = zip(*matrix.map(np.matrix_transpose).blocks, strict=True)
    return matrix._from_grid(grid, matrix.column_sizes, matrix.row_sizes, matrix._names[::-1])


@rule("block", note="assembled into one matrix, which is sparse if any block is.")
def assemble_grid(call: Call) -> Any:
    return call.map(assemble)


@rule(
    extend.ANY,
    via=extend.Dense,
    note="is assembled first, into a sparse matrix if any block is sparse.",
)
def on_assembled(call: Call) -> Any:
    """With only dense blocks, ``materialize`` does the same under the densify limit."""
    blocks = [b for x in call.operands if isinstance(x, BlockMatrix) for b in x._present()]
    if call.has_default or not any(map(extend.is_container, blocks)):
        return NotImplemented
    return call.map(assemble)


_COMBINE: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "any": np.any,
    "all": np.all,
    "prod": np.prod,
    "count_nonzero": np.sum,
}


@rule(*_COMBINE, "mean", note="combines the blocks' results.")
def reduce(call: Call) -> Any:
    matrix, axis = call.operands[0], call.options.axis
    if not call.uses_only("axis", "keepdims") or matrix.ndim != 2 or not matrix.size:
        return NotImplemented
    result = call.abstract()
    if call.name == "mean" and (wrapper := extend.find_wrapper(matrix)) is not None:
        raise call.error(
            f"only {type(wrapper).__name__} knows which of its elements count. Join the blocks "
            "first, with np.block(M)."
        )
    if call.name == "mean":
        total = np.sum(matrix.astype(jnp.promote_types(result.dtype, "float32")), axis)
        return np.reshape(total / float(matrix.size // result.size), result.shape).astype(
            result.dtype
        )
    axes = set(call.options.all_axes(2))
    if not axes:
        return NotImplemented
    dtype = matrix.dtype
    lines = matrix.T if axes == {0} else matrix  # each row of this gives part of the result
    within = 1 if len(axes) == 1 else None
    parts = []
    for row, height in zip(lines.blocks, lines.row_sizes, strict=True):
        blocks = [
            jnp.zeros((height, 1), dtype) if block is None else np.astype(block, dtype)
            for block, width in zip(row, lines.column_sizes, strict=True)
            if width and height
        ]
        if blocks:
            parts.append(
                _COMBINE[call.name](np.stack([call.func(b, axis=within) for b in blocks]), axis=0)
            )
    whole = np.concatenate(parts) if within else _COMBINE[call.name](np.stack(parts))
    return np.reshape(whole, result.shape).astype(result.dtype)


@rule("matmul", "dot", note="multiplies blocks, and skips zero blocks.")
def product(call: Call) -> Any:
    a, b = call.operands
    ranks = [1 if isinstance(x, BlockArray) else np.ndim(x) for x in (a, b)]
    if min(ranks) == 0 or (call.name == "dot" and max(ranks) > 2):
        return NotImplemented
    options = {k: v for k, v in call.kwargs.items() if k not in call.operand_names}

    def times(left: Any, right: Any) -> Any:
        if left is None or right is None:
            return None
        return combined(np.matmul, left, right, **options)

    if isinstance(a, BlockMatrix) and isinstance(b, BlockMatrix):
        check_sizes(call, a.column_sizes, b.row_sizes, "column")
        common_names(call, a._names[1], b._names[0])
        columns = list(zip(*b.blocks, strict=True))
        grid = [[add_up(map(times, row, column)) for column in columns] for row in a.blocks]
        return a._from_grid(grid, a.row_sizes, b.column_sizes, (a._names[0], b._names[1]))
    if not isinstance(a, BlockArray) and not isinstance(b, BlockArray):
        call.abstract()
    if not isinstance(a, BlockMatrix):
        unnamed = b._from_grid(b.blocks, b.row_sizes, b.column_sizes)
        return by_name(call, b._names, a, lambda a: _from_the_left(a, unnamed, options))
    if ranks[1] == 1 and ranks[0] > 2 and not isinstance(b, BlockArray):
        return np.matmul(a, b[:, None], **options)[..., 0]
    dtype = call.options.preferred_element_type or np.result_type(a, b)

    def multiply(b: Any) -> Any:
        pieces = as_blocks(call, b, a.column_sizes, "column")
        results = [add_up(map(times, row, pieces)) for row in a.blocks]
        for i, height in enumerate(a.row_sizes):
            if results[i] is None:
                empty = jnp.zeros((*a.shape[:-2], height, 0), dtype)
                rows = np.shape(pieces[0])
                results[i] = empty @ jnp.zeros((*rows[:-2], 0, *rows[1:][-1:]), dtype)
        return like_operand([np.astype(result, dtype) for result in results], b, a.column_sizes)

    return by_name(call, a._names[::-1], b, multiply)


def _from_the_left(a: Any, b: BlockMatrix, options: dict[str, Any]) -> Any:
    if isinstance(a, BlockArray) and is_one_vector(a, b.row_sizes) and not _is_rows(a):
        return np.matmul(b.mT, a, **options)
    if not isinstance(a, BlockArray) and np.ndim(a) == 1:
        return np.matmul(b.mT, a, **options)
    return _swap(np.matmul(b.mT, _swap(a), **options))


def _is_rows(x: BlockArray) -> bool:
    """Whether it is one row vector, which on the left is a matrix."""
    return all(np.shape(block)[-2:] == (1, np.size(block)) for block in x.blocks)


def _swap(x: Any) -> Any:
    if isinstance(x, BlockArray):
        return x.map(_swap)
    return np.matrix_transpose(x) if np.ndim(x) > 1 else x


extend.derive(BlockMatrix, "transpose", "sum")
rule("linalg.matrix_power", "linalg.multi_dot", note="multiplies blocks.")(extend.derived)
