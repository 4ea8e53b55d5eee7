"""Finite differences, on operands that are grids in row-major order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from .convolution import Convolution, convolution
from .entries import Entries
from .parts import STATIC, Grid, Part, are_alike


def differenced(grid: Grid, axis: int, wraps: bool) -> Grid:
    return tuple(max(n - 1, 0) if i == axis and not wraps else n for i, n in enumerate(grid))


class Difference(Part, kind="difference"):
    """``x[i + 1] - x[i]`` along an axis. Unlike a kernel's values, it is known under ``jit``."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    axis: int = dataclasses.field(metadata=STATIC)
    wraps: bool = dataclasses.field(metadata=STATIC)
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def as_convolution(self) -> Convolution:
        starts = [int(i == self.axis) for i in range(len(self.grid))]
        kernel = jnp.asarray(numpy.array([1, -1], "int8").reshape([1 + n for n in starts]))
        outputs = differenced(self.grid, self.axis, self.wraps)
        found = convolution(kernel, outputs, self.grid, starts, self.wraps)
        return found.transposed() if self.is_transposed else found

    def times(self, x: jax.Array) -> jax.Array:
        if 0 in self.shape:
            return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)
        axis, columns = self.axis, x.shape[1:]
        grid = differenced(self.grid, axis, self.wraps) if self.is_transposed else self.grid
        x = x.reshape(*grid, *columns)
        if self.wraps:
            y = jnp.roll(x, 1 if self.is_transposed else -1, axis) - x
        elif self.is_transposed:
            y = -jnp.diff(jnp.pad(x, [(int(i == axis),) * 2 for i in range(x.ndim)]), axis=axis)
        else:
            y = jnp.diff(x, axis=axis)
        return y.reshape(self.shape[0], *columns)

    def is_gram_with(self, right: Part) -> bool:
        """Whether ``self @ right`` is ``D.T @ D``."""
        return self.is_transposed and are_alike(self.transposed(), right)

    def after(self, right: Part) -> Callable[[jax.Array], jax.Array] | None:
        return self._second if self.is_gram_with(right) and all(self.shape) else None

    def _second(self, x: jax.Array) -> jax.Array:
        """XLA makes one pass of these flat shifts, where it would store the pieces of each roll."""
        length, stride = self.grid[self.axis], math.prod(self.grid[self.axis + 1 :])
        places = lax.broadcasted_iota("uint32", x.shape, 0) // stride % length

        def shifted(steps: int) -> jax.Array:
            widths = [(steps * stride, -steps * stride, 0)] + [(0, 0, 0)] * (x.ndim - 1)
            return lax.pad(x, jnp.zeros((), x.dtype), widths)

        previous = jnp.where(places == 0, shifted(1 - length) if self.wraps else x, shifted(1))
        last = length - 1
        following = jnp.where(places == last, shifted(last) if self.wraps else x, shifted(-1))
        return (x - previous) + (x - following)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries | None:
        return self.as_convolution().entries(dtype)


class PaddedDifference(Difference, kind="padded difference"):
    """With zeros before and after the results, which leave ``D.T @ D`` as it is."""

    margins: tuple[int, int] = dataclasses.field(default=(0, 0), metadata=STATIC)

    @property
    def plain(self) -> Difference:
        """Without those zeros, and not transposed."""
        return difference(self.grid, self.axis, wraps=False)

    @property
    def results(self) -> Grid:
        inner = differenced(self.grid, self.axis, False)
        return tuple(n + sum(self.margins) * (i == self.axis) for i, n in enumerate(inner))

    def times(self, x: jax.Array) -> jax.Array:
        plain, columns, zero = self.plain, x.shape[1:], jnp.zeros((), x.dtype)
        widths = [(0, 0, 0)] * (len(self.grid) + len(columns))
        before, after = self.margins
        if self.is_transposed:
            widths[self.axis] = -before, -after, 0
            x = lax.pad(x.reshape(*self.results, *columns), zero, widths)
            return plain.transposed().times(x.reshape(plain.shape[0], *columns))
        widths[self.axis] = before, after, 0
        y = plain.times(x).reshape(*differenced(self.grid, self.axis, False), *columns)
        return lax.pad(y, zero, widths).reshape(self.shape[0], *columns)

    def entries(self, dtype: DTypeLike) -> Entries | None:
        found = self.plain.entries(dtype)
        assert found is not None
        places = numpy.arange(math.prod(self.results)).reshape(self.results)
        kept = range(self.margins[0], self.results[self.axis] - self.margins[1])
        found = found._replace(rows=places.take(kept, self.axis).ravel()[found.rows])
        return found.T if self.is_transposed else found


def difference(grid: Grid, axis: int, wraps: bool) -> Difference:
    shape = math.prod(differenced(grid, axis, wraps)), math.prod(grid)
    return Difference(shape, grid, axis, wraps)
