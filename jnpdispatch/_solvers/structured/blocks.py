"""Seeing a map as a square grid of blocks, and solving with one that is block-triangular."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.block.matrix.array import MOST_BLOCK_ROWS
from jnpdispatch.containers.linear.parts import STATIC, Part, Stack, Zero

Blocks = tuple[tuple[Part, ...], ...]


def blocks_of(part: Part) -> Blocks | None:
    """The blocks of a stack of stacks, if its rows and its columns are cut alike."""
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


def diagonal(blocks: Blocks) -> list[Part]:
    return [row[i] for i, row in enumerate(blocks)]


def with_diagonal(blocks: Blocks, new: Sequence[Part]) -> Blocks:
    return tuple((*row[:i], new[i], *row[i + 1 :]) for i, row in enumerate(blocks))


def solving_order(is_present: Sequence[Sequence[bool]]) -> tuple[int, ...] | None:
    """If the block rows can be solved one at a time, an order for that."""
    if len(is_present) > MOST_BLOCK_ROWS:
        return None
    order: list[int] = []
    while left := [i for i in range(len(is_present)) if i not in order]:
        ready = [i for i in left if not any(is_present[i][j] for j in left if j != i)]
        if not ready:
            return None
        order += ready
    return tuple(order)


class Substitution(Part, kind="substitution"):
    """The inverse of a block-triangular matrix. Its diagonal blocks are replaced by inverses."""

    blocks: Blocks
    order: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # in which the rows can be solved

    def times(self, x: jax.Array) -> jax.Array:
        pieces = lax.split(x, [row[0].shape[0] for row in self.blocks])
        solved: dict[int, jax.Array] = {}
        for i in self.order:
            row = self.blocks[i]
            known = (row[j].times(y) for j, y in solved.items() if not isinstance(row[j], Zero))
            solved[i] = row[i].times(functools.reduce(operator.sub, known, pieces[i]))
        return jnp.concatenate([solved[i] for i in sorted(solved)])

    def transposed(self) -> Part:
        columns = zip(*self.blocks, strict=True)
        blocks = tuple(tuple(block.transposed() for block in column) for column in columns)
        return self.flipped(blocks=blocks, order=self.order[::-1])

    def children(self) -> Sequence[Part]:
        return [block for row in self.blocks for block in row]
