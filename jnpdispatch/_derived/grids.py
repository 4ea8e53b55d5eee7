"""``np.block``, including grids in which ``None`` stands for a zero block."""

from typing import Any

import jax

from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.register import claim
from .._namespace.mirrored import np


def grid_sizes(grid: Any, who: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Find the heights of a grid's rows and the widths of its columns.

    Args:
      grid: rows of shapes, with None for a zero block.
      who: your function's name, which starts an error's message.

    Returns:
      The heights and the widths, as two tuples.

    Raises:
      ValueError: if the blocks do not line up. It names the row or column.

    Examples:
      >>> extend.grid_sizes([[(2, 3), None], [None, (1, 4)]], "f")
      ((2, 1), (3, 4))
    """
    if not grid or not grid[0]:
        raise ValueError(f"{who}: a grid needs at least one block.")
    for i, row in enumerate(grid):
        if len(row) != len(grid[0]):
            raise ValueError(f"{who}: row {i} has {len(row)} blocks, but row 0 has {len(grid[0])}.")
        for j, shape in enumerate(row):
            if shape is not None and len(shape) < 2:
                raise ValueError(
                    f"{who}: the block in row {i}, column {j} has shape {shape}, and must be a "
                    "matrix."
                )

    def sizes(lines: Any, axis: int, line: str, measure: str) -> tuple[int, ...]:
        found = []
        for i, shapes in enumerate(lines):
            lengths = list(dict.fromkeys(shape[axis] for shape in shapes if shape is not None))
            if not lengths:
                raise ValueError(
                    f"{who}: {line} {i} is all None, so its {measure} is unknown. "
                    "Put a block of zeros in it."
                )
            if len(lengths) > 1:
                raise ValueError(f"{who}: the blocks in {line} {i} differ in {measure}: {lengths}.")
            found += lengths
        return tuple(found)

    columns = zip(*grid, strict=True)
    return sizes(grid, -2, "row", "height"), sizes(columns, -1, "column", "width")


def _has_none(grid: object) -> bool:
    return isinstance(grid, list) and any(
        isinstance(row, list) and any(block is None for block in row) for row in grid
    )


def _innermost_first(block: Any) -> int:
    kind = table.kind_of(type(block))
    return table.LAYERS.index(kind.layer) if kind else len(table.LAYERS)


@claim("block", parameter="arrays", when=_has_none)
def fill_zero_blocks(call: Call) -> Any:
    grid = call.options.arrays
    if not all(isinstance(row, list) for row in grid):
        return NotImplemented
    shapes = [[None if block is None else np.shape(block) for block in row] for row in grid]
    heights, widths = grid_sizes(shapes, "np.block")
    like = min(call.operands, key=_innermost_first)  # so that zeros are sparse if any block is
    batch = np.shape(like)[:-2]
    with jax.transfer_guard("allow"):  # these zeros are not data that the user has to move
        filled = [
            [
                np.zeros_like(like, shape=(*batch, height, width)) if block is None else block
                for block, width in zip(row, widths, strict=True)
            ]
            for row, height in zip(grid, heights, strict=True)
        ]
    return np.block(filled)


def assemble(call: Call) -> Any:
    ndim = call.abstract().ndim

    def join(item: Any) -> tuple[Any, int]:
        if not isinstance(item, list):
            return np.reshape(item, (1,) * (ndim - np.ndim(item)) + np.shape(item)), 0
        parts, depths = zip(*map(join, item), strict=True)
        return np.concatenate(parts, axis=-1 - depths[0]), depths[0] + 1

    return join(call.options.arrays)[0]
