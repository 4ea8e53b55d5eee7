"""The algebra of symbols: what a map between stacks of grids does at each frequency."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .fourier import FREE, PLAIN, Basis


class Symbol(NamedTuple):
    """A small matrix at each frequency, with a row and a column for each channel.

    Args:
      values: they broadcast to ``(rows, columns, *frequencies)``. For a diagonal matrix, they
        broadcast to ``(channels, 1, *frequencies)``.
      channels: their number if the matrix is diagonal, and else None.
    """

    values: jax.Array
    channels: int | None = None

    @classmethod
    def of(cls, matrices: jax.Array) -> Symbol:
        return cls(matrices, 1 if matrices.shape[:2] == (1, 1) else None)

    def matrices(self) -> jax.Array:
        """With every row and column."""
        if self.channels in (None, 1):
            return self.values
        is_diagonal = jnp.eye(self.channels, dtype=bool)
        is_diagonal = is_diagonal.reshape(is_diagonal.shape + (1,) * (self.values.ndim - 2))
        return jnp.where(is_diagonal, self.values, 0)

    def plus(self, other: Symbol) -> Symbol:
        if self.channels and other.channels:
            return Symbol(self.values + other.values, self.channels)
        return Symbol.of(self.matrices() + other.matrices())

    def times(self, other: Symbol) -> Symbol:
        if self.channels:
            return Symbol(self.values * other.values, other.channels)
        if other.channels:
            return Symbol(self.values * other.values.swapaxes(0, 1))
        return Symbol.of((self.values[:, :, None] * other.values[None]).sum(1))


def stacked(axis: int, *symbols: Symbol) -> Symbol:
    blocks = [symbol.matrices() for symbol in symbols]
    common = jnp.broadcast_shapes(*(x.shape[2:] for x in blocks))
    blocks = [jnp.broadcast_to(x, x.shape[:2] + common) for x in blocks]
    return Symbol.of(jnp.concatenate(blocks, axis))


def _is_untransformed(kinds: tuple[str, ...]) -> bool:
    return set(kinds) <= {FREE, PLAIN}


def seen_on(grid: tuple[int, ...], need: Basis) -> tuple[str, ...] | None:
    """What a need asks of the axes of a grid with no more axes, or None if that cannot serve.

    Leading axes that are not transformed become channels. With no transform, any grid can be flat.
    """
    extra = len(need.grid) - len(grid)
    if need.grid[extra:] == grid and _is_untransformed(need.kinds[:extra]):
        return need.kinds[extra:]
    return (PLAIN,) if grid == (math.prod(need.grid),) and _is_untransformed(need.kinds) else None


def common_basis(needs: tuple[Basis, ...]) -> Basis | None:
    """The basis that meets all these needs, if there is one."""
    grid = min((need.grid for need in needs), key=len)
    asked = [kinds for need in needs if (kinds := seen_on(grid, need)) is not None]
    by_axis = [{*along} - {FREE} or {FREE} for along in zip(*asked, strict=True)]
    if len(asked) < len(needs) or any(len(along) > 1 for along in by_axis):
        return None
    return Basis(grid, tuple(map(min, by_axis)))


def own_basis(need: Basis, basis: Basis) -> Basis:
    """The common basis, on the grid of one of the needs that it meets."""
    extra = len(need.grid) - len(basis.grid)
    kinds = need.kinds[:extra] + basis.kinds if need.grid[extra:] == basis.grid else need.kinds
    return Basis(need.grid, kinds, basis.is_real)


def regridded(matrices: jax.Array, own: Basis, basis: Basis) -> Symbol:
    """A symbol in the common basis, from its matrices in ``own_basis``."""
    (rows, columns), extra = matrices.shape[:2], len(own.grid) - len(basis.grid)
    if own.grid == basis.grid:
        return Symbol.of(matrices)
    if own.grid[extra:] != basis.grid:
        matrices = jnp.broadcast_to(matrices, (rows, columns, *own.grid))
        return Symbol.of(matrices.reshape(rows, columns, *basis.grid))

    count, frequencies = math.prod(own.grid[:extra]), matrices.shape[2 + extra :]
    matrices = jnp.broadcast_to(matrices, (rows, columns, *own.grid[:extra], *frequencies))
    if (rows, columns) == (1, 1):
        return Symbol(matrices.reshape(count, 1, *frequencies), count)
    by_channel = matrices.reshape(rows, columns, count, *frequencies)
    spread = jnp.einsum("ijk...,kl->ikjl...", by_channel, jnp.eye(count, dtype=matrices.dtype))
    return Symbol(spread.reshape(rows * count, columns * count, *frequencies))
