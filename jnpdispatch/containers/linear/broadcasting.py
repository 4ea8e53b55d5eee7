"""Weights that broadcast over a grid, and sums over some of its axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from .entries import Entries
from .parts import STATIC, Grid, Held, Part, Pointwise, in_precision


class Weights(Pointwise, kind="weights"):
    """A diagonal that is the same along some axes, so that a transform may act along those."""

    values: jax.Array
    grid: Grid = dataclasses.field(metadata=STATIC)
    values_shape: Grid = dataclasses.field(metadata=STATIC)

    def layout(self) -> tuple[Grid, Grid]:
        return self.grid, (1,) * (len(self.grid) - len(self.values_shape)) + self.values_shape

    def multipliers(self, dtype: DTypeLike) -> jax.Array:
        return in_precision(self.values, dtype).reshape(self.layout()[1])

    def conjugated(self) -> Part:
        return dataclasses.replace(self, values=self.values.conj())

    def held(self) -> Sequence[Held]:
        return [(self.values, self.values_shape)]


def weights(values: jax.Array, grid: Grid) -> Weights:
    return Weights((math.prod(grid), math.prod(grid)), values, grid, values.shape)


class AxisSum(Part, kind="axis sum"):
    """``x.sum(axes)``. Its transpose broadcasts along them."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    axes: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def kept(self) -> Grid:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.grid))

    def times(self, x: jax.Array) -> jax.Array:
        columns = x.shape[1:]
        if self.is_transposed:
            y = jnp.broadcast_to(x.reshape(*self.kept, *columns), self.grid + columns)
        else:
            y = x.reshape(*self.grid, *columns).sum(self.axes)
        return y.reshape(self.shape[0], *columns)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries:
        sums = numpy.arange(math.prod(self.kept)).reshape(self.kept)
        rows = numpy.broadcast_to(sums, self.grid).ravel()
        found = Entries(jnp.ones(len(rows), dtype), rows, numpy.arange(len(rows)))
        return found.T if self.is_transposed else found


def axis_sum(grid: Grid, axes: Sequence[int]) -> AxisSum:
    sums = math.prod(n for axis, n in enumerate(grid) if axis not in axes)
    return AxisSum((sums, math.prod(grid)), grid, tuple(axes))
