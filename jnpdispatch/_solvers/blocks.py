"""Seeing a map as a square grid of blocks."""

from jnpdispatch.containers.linear.parts import Part, Stack

Blocks = tuple[tuple[Part, ...], ...]


def blocks_of(part: Part) -> Blocks | None:
    """Those of a stack of stacks, if its rows and its columns are cut alike."""
    if not isinstance(part, Stack):
        return None
    rows = (part.transposed() if part.axis else part).children()
    found = tuple(x.parts if isinstance(x, Stack) and x.axis else (x,) for x in rows)
    heights = [row[0].shape[0] for row in found]
    if any([block.shape[1] for block in row] != heights for row in found):
        return None
    if part.axis:
        return tuple(tuple(x.transposed() for x in column) for column in zip(*found, strict=True))
    return found


def with_diagonal(blocks: Blocks, diagonal: list[Part]) -> Blocks:
    return tuple((*row[:i], diagonal[i], *row[i + 1 :]) for i, row in enumerate(blocks))
