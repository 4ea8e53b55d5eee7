"""The ``BlockMatrix`` type."""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from ...linear import LinearMap, conversion, parts
from ...linear.spaces import Space
from .. import labels
from ..array import BlockArray
from ..structure import HoldsBlocks, abbreviate, as_block, check_nesting, in_order, summarize
from . import marker
from .jacobian import as_grid

Sizes = tuple[int, ...]
Names = tuple[str, ...] | None
Axes = tuple[Names, Names]  # of the block rows and the block columns

UNNAMED: Axes = None, None
_MARKED = ("marked",)  # ends the static data of a matrix that has a marker
MOST_BLOCK_ROWS = 32  # to solve one by one, since each has its own code to be compiled


def spans(sizes: Sizes) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _cut(length: int, size: Any, what: str) -> Sizes:
    """Block sizes from one size, of which the last block may fall short, or from all of them."""
    if isinstance(size, Iterable):
        sizes = tuple(map(operator.index, size))
        if sum(sizes) != length or min(sizes, default=-1) < 0:
            raise ValueError(
                f"BlockMatrix.partition: the {what} sizes {sizes} do not add up to {length}."
            )
        return sizes
    if operator.index(size) < 1:
        raise ValueError(f"BlockMatrix.partition: the block size must be positive, not {size}.")
    return tuple(min(size, length - start) for start in range(0, length, size)) or (0,)


def zeros_among(blocks: Sequence[Any], dtype: Any, shape: tuple[int, ...]) -> Any:
    """A zero block, of the type of the first container among these."""
    like = next(filter(extend.is_container, blocks), 0)
    with jax.transfer_guard("allow"):  # the zero is ours, not data that the user has to move
        return np.zeros_like(like, dtype, shape)


def assemble(matrix: BlockMatrix) -> Any:
    """One matrix, which is sparse if any block is."""
    if not (present := extend.compatible(np.block, matrix._present())):
        return zeros_among([], matrix.dtype, matrix.shape)
    rest = iter(present)
    grid = [[None if block is None else next(rest) for block in row] for row in matrix.blocks]
    # np.block needs a block in every row and column, to know their sizes.
    heights, widths, batch = matrix.row_sizes, matrix.column_sizes, matrix.shape[:-2]
    for i, j in itertools.product(range(len(heights)), range(len(widths))):
        if all(b is None for b in grid[i]) or all(row[j] is None for row in grid):
            grid[i][j] = zeros_among(present, matrix.dtype, (*batch, heights[i], widths[j]))
    return np.block(grid)


def _to_dense(matrix: BlockMatrix) -> Any:
    return assemble(matrix.map(np.to_dense))


def _to_coo(matrix: BlockMatrix) -> Any:
    held = filter(extend.is_container, matrix._present())
    has_entries = [extend.to_coo(block) is not NotImplemented for block in held]
    return extend.to_coo(assemble(matrix)) if has_entries and all(has_entries) else NotImplemented


def _as_matrix_block(value: Any) -> Any:
    """A map with shapes of its own would give shaped results, where blocks need flat ones."""
    if not (isinstance(value, LinearMap) or conversion.is_operator(value)):
        return as_block(value)
    found = conversion.as_map(value, "BlockMatrix")
    return conversion.flat(found._part, found.dtype)


@extend.container(
    layer="collection",
    materialize=assemble,
    to_dense=_to_dense,
    to_coo=_to_coo,
    outranks=[BlockArray],
)
class BlockMatrix(extend.Operators, HoldsBlocks):
    """A matrix held as a grid of blocks.

    Args:
      blocks: rows of matrices of any container type. ``None`` is a zero block. Leading axes,
        which must be the same in every block, are batch axes. An operator, a ``Solver`` or a
        preconditioner becomes a :class:`LinearMap`.

    Examples:
      >>> M = np.BlockMatrix([[np.eye(2), np.ones((2, 1))], [np.ones((1, 2)), None]])
      >>> M.shape, M.grid_shape
      ((3, 3), (2, 2))
      >>> print(M @ np.ones(3))
      [2. 2. 2.]
    """

    __module__ = "jnpdispatch"
    __slots__ = ("_marker", "_names", "_rows", "_sizes")
    _marker: Sequence[Any] | None  # one leaf or none, once it has been flattened
    _names: Axes
    _rows: tuple[tuple[Any, ...], ...]
    _sizes: tuple[Sizes, Sizes]

    def __init__(self, blocks: Iterable[Iterable[Any]]) -> None:
        rows = (in_order(row, "BlockMatrix") for row in in_order(blocks, "BlockMatrix"))
        self._rows = tuple(tuple(map(_as_matrix_block, row)) for row in rows)
        self._marker = None
        present = self._present()
        if any(isinstance(block, BlockArray) for block in present):
            raise TypeError(
                "A BlockMatrix's blocks must be matrices, and a BlockArray is a vector."
            )
        check_nesting(present, "BlockMatrix")
        shapes = [[None if b is None else _shape(b) for b in row] for row in self._grid]
        self._sizes, self._names = extend.grid_sizes(shapes, "BlockMatrix"), UNNAMED
        if len(batches := {_shape(block)[:-2] for block in present}) > 1:
            raise ValueError(f"BlockMatrix: the blocks' batch axes differ: {sorted(batches)}.")

    @classmethod
    def _from_grid(
        cls, grid: Iterable[Iterable[Any]], heights: Sizes, widths: Sizes, names: Axes = UNNAMED
    ) -> Self:
        new = object.__new__(cls)
        new._names, new._marker = names, None
        new._rows, new._sizes = tuple(map(tuple, grid)), (tuple(heights), tuple(widths))
        return new

    @property
    def _grid(self) -> tuple[tuple[Any, ...], ...]:
        """The blocks, unless the marker shows that their axes have moved."""
        if self._marker:
            marker.check(self._marker[0], self._sizes[0])
        return self._rows

    def _present(self) -> list[Any]:
        return [block for row in self._grid for block in row if block is not None]

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = () if self._names == UNNAMED else self._names  # as stored exports have it
        blocks, extra = [block for row in self._rows for block in row], self._marker
        if extra is None:
            extra = marker.made_for(self._present(), self._sizes[0])
        if not any(isinstance(x, jax.core.Tracer) for x in extra):
            self._marker = extra
        return [*blocks, *extra], (*self._sizes, *names, *[_MARKED] * len(extra))

    def _restore(self, static: tuple[Any, ...], children: Sequence[Any]) -> None:
        self._marker = None
        if _is_marked(static):
            self._marker = children[-1:]
            static, children = _without_marker(static, children)
        width = len(static[1])
        self._rows = tuple(tuple(children[i : i + width]) for i in range(0, len(children), width))
        self._sizes, self._names = static[:2], static[2:] or UNNAMED

    @classmethod
    def partition(cls, matrix: Any, block_size: Any) -> Self:
        """Cut a matrix of any type, or another ``BlockMatrix``, into blocks.

        Args:
          matrix: the matrix. Leading axes are batch axes.
          block_size: one size, or a pair for rows and columns. Each of the pair may list every
            block's size. With a single size the last block may be smaller.

        Returns:
          A ``BlockMatrix`` with the same elements.

        Raises:
          ValueError: if it is no matrix, or the sizes do not add up.

        Examples:
          >>> np.BlockMatrix.partition(np.eye(5), 2).row_sizes
          (2, 2, 1)
        """
        matrix = np.asarray(matrix)
        shape = np.shape(matrix)
        if len(shape) < 2 or isinstance(matrix, BlockArray):
            raise ValueError(f"BlockMatrix.partition takes a matrix, not the shape {shape}.")
        pair = tuple(block_size) if isinstance(block_size, Iterable) else (block_size,) * 2
        if len(pair) != 2:
            raise ValueError(f"BlockMatrix.partition takes one block size or two, not {pair}.")
        heights, widths = _cut(shape[-2], pair[0], "row"), _cut(shape[-1], pair[1], "column")
        piece = (
            matrix._region if isinstance(matrix, BlockMatrix) else lambda r, c: matrix[..., r, c]
        )
        grid = [[piece(r, c) for c in spans(widths)] for r in spans(heights)]
        return cls._from_grid(grid, heights, widths)

    @classmethod
    def from_jacobian(cls, jacobian: Any, like: Any) -> Self:
        """The matrix of what ``jax.jacfwd``, ``jax.jacrev`` or ``jax.hessian`` returns.

        Args:
          jacobian: their nested result. Each block of the function's value gives a block row.
          like: the argument that was differentiated in: a ``BlockArray``, or any pytree of arrays.
            Each of its blocks gives a block column, with the elements in row-major order.

        Returns:
          A ``BlockMatrix``. It keeps any names of the blocks, and pairs a vector's blocks by name.

        Examples:
          >>> x = np.blockarray([np.ones(2), np.ones(3)])
          >>> np.BlockMatrix.from_jacobian(jax.jacfwd(np.sin)(x), x).column_sizes
          (2, 3)
        """
        grid, sizes, names = as_grid(jacobian, like)
        matrix = cls(grid)
        if sizes != tuple(map(list, matrix._sizes)):
            matrix = cls.partition(matrix, sizes)
        return cls._from_grid(matrix._grid, *matrix._sizes, names)

    def _region(self, rows: slice, columns: slice) -> Any:
        """The elements in a range as one block, or None if they are all in zero blocks."""

        def overlaps(wanted: slice, sizes: Sizes) -> dict[int, slice]:
            cuts = {
                i: slice(max(wanted.start, s.start) - s.start, min(wanted.stop, s.stop) - s.start)
                for i, s in enumerate(spans(sizes))
            }
            return {i: cut for i, cut in cuts.items() if cut.stop > cut.start}

        across, down = overlaps(rows, self.row_sizes), overlaps(columns, self.column_sizes)
        grid = [
            [
                None if self._grid[i][j] is None else self._grid[i][j][..., r, c]
                for j, c in down.items()
            ]
            for i, r in across.items()
        ]
        pieces = [block for row in grid for block in row]
        if all(piece is None for piece in pieces):
            return None
        heights, widths = (
            tuple(s.stop - s.start for s in cuts.values()) for cuts in (across, down)
        )
        return pieces[0] if len(pieces) == 1 else assemble(self._from_grid(grid, heights, widths))

    @property
    def blocks(self) -> tuple[tuple[Any, ...], ...]:
        """The grid, row by row, with ``None`` for zero blocks."""
        return self._grid

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of block rows and block columns."""
        return len(self._grid), len(self._grid[0])

    @property
    def row_sizes(self) -> Sizes:
        """The height of each block row."""
        self._check_blocks()
        return self._sizes[0]

    @property
    def column_sizes(self) -> Sizes:
        """The width of each block column."""
        self._check_blocks()
        return self._sizes[1]

    def _check_blocks(self) -> list[tuple[int, ...]]:
        """Each block's batch axes. A block may be nested, so its shape is read only once."""
        batches = []
        for row, height in zip(self._grid, self._sizes[0], strict=True):
            for block, width in zip(row, self._sizes[1], strict=True):
                if block is None:
                    continue
                if (shape := _shape(block))[-2:] != (height, width):
                    raise ValueError(
                        f"A transform has turned a {height} by {width} block of this BlockMatrix "
                        f"into the shape {shape}. Only leading batch axes can be mapped: "
                        "otherwise use np.to_dense(M)."
                    )
                batches.append(shape[:-2])
        return batches

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole matrix, in elements."""
        return (*jnp.broadcast_shapes(*self._check_blocks()), *map(sum, self._sizes))

    @property
    def dtype(self) -> Any:
        """The dtype of the whole matrix."""
        blocks = [x.dtype if isinstance(x, BlockMatrix) else x for x in self._present()]
        return np.result_type(*blocks or [float])

    def map(self, f: Callable[[Any], Any]) -> Self:
        """Apply a function to each block that is not ``None``.

        Args:
          f: takes a block, and keeps its shape.

        Returns:
          A ``BlockMatrix`` of the results.
        """
        grid = [[None if block is None else f(block) for block in row] for row in self._grid]
        return self._from_grid(grid, *self._sizes, self._names)

    def __len__(self) -> int:
        return len(self._grid)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> Any:
        return self._from_grid, (self._grid, *self._sizes, self._names)

    def __repr__(self) -> str:
        rows = abbreviate(self._rows, lambda row: f"[{abbreviate(row, summarize)}]")
        return f"{type(self).__name__}([{rows}])"

    __str__ = extend.show_values


def _is_marked(static: tuple[Any, ...]) -> bool:
    return len(static) % 2 == 1  # sizes and names come in pairs


def _without_marker(
    static: tuple[Any, ...], children: Sequence[Any]
) -> tuple[tuple[Any, ...], Sequence[Any]]:
    return static[:-1], children[:-1]


def _names_of_children(static: tuple[Any, ...]) -> list[str] | None:
    count = len(static[0]) * len(static[1])
    return [*map(str, range(count)), marker.NAME] if _is_marked(static) else None


def _shape(block: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] | None = getattr(block, "shape", None)
    return np.shape(block) if shape is None else shape


class _Blocks(parts.Stored, kind="blocks"):
    """A ``BlockMatrix`` in a map."""

    def opened(self) -> parts.Part | None:
        matrix = self.matrix
        if max(matrix.grid_shape) > MOST_BLOCK_ROWS:
            return None
        blocks = [
            [
                parts.Zero((m, n)) if x is None else conversion.as_map(x, "BlockMatrix")._part
                for x, n in zip(row, matrix.column_sizes, strict=True)
            ]
            for row, m in zip(matrix.blocks, matrix.row_sizes, strict=True)
        ]
        return parts.in_rows(blocks).transposed() if self.is_transposed else parts.in_rows(blocks)


@conversion.converts(BlockMatrix)
def _as_map(matrix: BlockMatrix, dtype: jax.typing.DTypeLike) -> LinearMap:
    """Its vectors have a block for each block row or column, with any names."""

    def space(sizes: Sizes, names: Names) -> Space:
        if len(sizes) == 1 and names is None:
            return Space.of_shape(sizes)
        blocks = [jax.ShapeDtypeStruct((n,), bool) for n in sizes]
        return Space.of(BlockArray._unflatten(names, blocks))

    outputs, inputs = map(space, matrix._sizes, matrix._names)
    return conversion.stored(matrix, dtype, _Blocks)._with(outputs=outputs, inputs=inputs)


def _from_state(state: dict[str, Any]) -> BlockMatrix:
    heights, widths = (
        tuple(map(operator.index, state[key])) for key in ("row_sizes", "column_sizes")
    )
    if min(heights) < 0 or min(widths) < 0:
        raise ValueError("a block size is negative")
    rows, columns = (x and labels.checked_names(x) for x in state.get("names", UNNAMED))
    for names, sizes in (rows, heights), (columns, widths):
        if names is not None and not len(set(names)) == len(names) == len(sizes):
            raise ValueError("it has not one name for each block row or column")
    grid = [map(as_block, row) for row in state["blocks"]]
    matrix = BlockMatrix._from_grid(grid, heights, widths, (rows, columns))
    matrix._check_blocks()
    return matrix


extend.pytree(
    BlockMatrix,
    flatten=BlockMatrix._flatten,
    restore=BlockMatrix._restore,
    key=jax.tree_util.SequenceKey,
    names=_names_of_children,
    meaning=lambda static: json.dumps(static).encode(),
    from_bytes=lambda data: tuple(x and tuple(x) for x in json.loads(data)),
    # Up to version 0.5 there was no marker. Without one, it is made when it is next needed.
    migration=extend.Migration(_is_marked, _without_marker, lambda _, children: children),
)
extend.serializable(
    BlockMatrix,
    "BlockMatrix",
    to_state=lambda m: {
        "blocks": m.blocks,
        "row_sizes": m.row_sizes,
        "column_sizes": m.column_sizes,
        **({} if m._names == UNNAMED else {"names": m._names}),
    },
    from_state=_from_state,
    errors=(LookupError, TypeError, ValueError, OverflowError),
)
