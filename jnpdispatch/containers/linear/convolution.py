"""Convolutions and finite differences, on operands that are grids in row-major order."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy
import scipy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.extend import accumulator

from .entries import Entries
from .parts import STATIC, Grid, Held, Part, by_columns

_MOST_DIRECT_TERMS = 96  # beyond which the FFT is quicker
_MOST_ENTRIES, _MOST_IN_A_ROW = 2**22, 32  # a list that is past both is as bad as a dense matrix


def for_fft(x: jax.Array) -> jax.Array:
    """XLA has no FFT in half precision."""
    return x.astype(accumulator(x.dtype))


def transforming_columns(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """``by_columns``. In jaxlib 0.10, an FFT fails if LAPACK's layout can spread back to it."""
    y = by_columns(product, x)
    return y if y.ndim == 1 else lax.optimization_barrier(y.ravel()).reshape(y.shape)


class Convolution(Part, kind="convolution"):
    """``y[i] = sum(kernel[k] * x[i + starts - k])``, where ``x`` wraps round or is zero outside."""

    kernel: jax.Array
    kernel_shape: Grid = dataclasses.field(metadata=STATIC)
    outputs: Grid = dataclasses.field(metadata=STATIC)
    inputs: Grid = dataclasses.field(metadata=STATIC)
    starts: Grid = dataclasses.field(metadata=STATIC)
    wraps: bool = dataclasses.field(metadata=STATIC)
    is_flipped: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def axes(self) -> tuple[int, ...]:
        """Those along which it mixes elements, counted from the end."""
        return tuple(i for i in range(-len(self.inputs), 0) if self.kernel_shape[i] > 1)

    @property
    def is_by_fft(self) -> bool:
        return self.kernel.size > _MOST_DIRECT_TERMS

    def weights(self) -> jax.Array:
        return jnp.flip(self.kernel) if self.is_flipped else jnp.asarray(self.kernel)

    def first_column(self, dtype: DTypeLike) -> jax.Array:
        """Of one that wraps, as a grid that has length one along the other axes."""
        column = self.weights().astype(dtype)
        for axis in self.axes:
            column, n = jnp.moveaxis(column, axis, 0), self.inputs[axis]
            column = jnp.pad(column, [(0, -len(column) % n)] + [(0, 0)] * (column.ndim - 1))
            column = column.reshape(-1, n, *column.shape[1:]).sum(0)
            column = jnp.moveaxis(jnp.roll(column, -self.starts[axis], 0), 0, axis)
        return column

    def _by_sums(self, x: jax.Array) -> jax.Array:
        sizes = zip(self.kernel_shape, self.starts, self.outputs, self.inputs, strict=True)
        margins = [(k - 1 - start, m + start - n) for k, start, m, n in sizes]
        if self.wraps:
            x = jnp.pad(x, margins, "wrap")
        else:
            x = lax.pad(x, jnp.zeros((), x.dtype), [(*margin, 0) for margin in margins])
        weights = jnp.flip(self.weights()).astype(x.dtype)
        terms = (
            weights[at] * lax.slice(x, at, tuple(map(operator.add, at, self.outputs)))
            for at in numpy.ndindex(self.kernel_shape)
        )
        return functools.reduce(operator.add, terms)

    def _by_fft(self, x: jax.Array) -> jax.Array:
        x, axes, is_real = for_fft(x), self.axes, not jnp.iscomplexobj(x)
        forward, back = (
            (jnp.fft.rfftn, jnp.fft.irfftn) if is_real else (jnp.fft.fftn, jnp.fft.ifftn)
        )
        if self.wraps:
            kernel, lengths = self.first_column(x.dtype), [self.inputs[i] for i in axes]
        else:
            kernel = self.weights().astype(x.dtype)
            lengths = [scipy.fft.next_fast_len(self._least_period(i), real=True) for i in axes]
        y = back(forward(kernel, lengths, axes) * forward(x, lengths, axes), lengths, axes)
        stops = tuple(map(operator.add, self.starts, self.outputs))
        return y if self.wraps else lax.slice(y, self.starts, stops)

    def _least_period(self, axis: int) -> int:
        """What wraps round then falls only on results that are cut away."""
        start, full = self.starts[axis], self.inputs[axis] + self.kernel_shape[axis] - 1
        return max(start + self.outputs[axis], full - start)

    def times(self, x: jax.Array) -> jax.Array:
        if 0 in self.shape:
            return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)
        part, marks = self._made_finite()
        return transforming_columns(
            lambda x: (marks * part._on_grid(x.reshape(self.inputs))).ravel(), x
        )

    def _on_grid(self, x: jax.Array) -> jax.Array:
        return self._by_fft(x) if self.is_by_fft else self._by_sums(x)

    def _made_finite(self) -> tuple[Convolution, jax.Array | int]:
        """With zeros for its inf and NaN, and a factor that is NaN for the rows that hold those.

        Otherwise they would meet the zeros outside the operand, and spoil the other rows too. Each
        weight of a small kernel is in all rows but a border, which does not repay the time.
        """
        is_small = all(
            4 * k <= n for k, n in zip(self.kernel_shape, self.inputs, strict=True) if k > 1
        )
        if self.wraps or is_small:
            return self, 1
        is_finite = jnp.isfinite(self.kernel)
        counting = dataclasses.replace(self, kernel=(~is_finite).astype("float32"))
        is_spoilt = lax.cond(
            is_finite.all(),
            lambda: jnp.zeros(self.outputs, bool),
            lambda: counting._on_grid(jnp.ones(self.inputs, "float32")) > 0.5,
        )
        finite = dataclasses.replace(self, kernel=jnp.where(is_finite, self.kernel, 0))
        return finite, jnp.where(is_spoilt, jnp.nan, 1.0)

    def transposed(self) -> Convolution:
        starts = tuple(k - 1 - n for k, n in zip(self.kernel_shape, self.starts, strict=True))
        return self.flipped(
            outputs=self.inputs, inputs=self.outputs, starts=starts, is_flipped=not self.is_flipped
        )

    def conjugated(self) -> Part:
        return dataclasses.replace(self, kernel=self.kernel.conj())

    def central_weight(self, dtype: DTypeLike) -> jax.Array:
        """What its diagonal holds, if its operands and results have one grid."""
        if self.wraps:
            return self.first_column(dtype).ravel()[0]
        return self.weights().astype(dtype)[self.starts]

    def dense(self, dtype: DTypeLike) -> jax.Array:
        # Free of the FFT's rounding, a symmetric Toeplitz matrix stays so.
        found = self.first_column(dtype) if self.wraps else self.weights().astype(dtype)
        rank = len(self.inputs)
        for axis in reversed(range(rank)):  # each becomes an axis of rows and one of columns
            offsets = jnp.arange(self.outputs[axis])[:, None] - jnp.arange(self.inputs[axis])
            places = offsets % self.inputs[axis] if self.wraps else offsets + self.starts[axis]
            places = jnp.where(places < 0, found.shape[axis], places)
            found = jnp.take(found, places, axis, mode="fill", fill_value=0)
        return found.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(self.shape)

    def entries(self, dtype: DTypeLike) -> Entries | None:
        count, rows = self.kernel.size, self.shape[0]
        if count > _MOST_IN_A_ROW and count * rows > _MOST_ENTRIES:
            return None
        columns, is_inside = numpy.zeros((count, rows), "int64"), numpy.ones((count, rows), bool)
        places = numpy.indices(self.outputs).reshape(len(self.outputs), 1, rows)
        offsets = numpy.indices(self.kernel_shape).reshape(len(self.outputs), count, 1)
        for i, k, start, n in zip(places, offsets, self.starts, self.inputs, strict=True):
            j = (i + start - k) % max(n, 1) if self.wraps else i + start - k
            columns, is_inside = columns * n + j, is_inside & (j >= 0) & (j < n)
        which, row = is_inside.nonzero()
        return Entries(self.weights().astype(dtype).ravel()[which], row, columns[is_inside])

    def held(self) -> Sequence[Held]:
        return [(self.kernel, self.kernel_shape)]


def convolution(
    kernel: jax.Array, outputs: Grid, inputs: Grid, starts: Sequence[int], wraps: bool = False
) -> Convolution:
    shape = math.prod(outputs), math.prod(inputs)
    return Convolution(shape, kernel, kernel.shape, outputs, inputs, tuple(starts), wraps)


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

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries | None:
        return self.as_convolution().entries(dtype)
