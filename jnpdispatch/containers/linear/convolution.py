"""Convolutions, on operands that are grids in row-major order."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy
import scipy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.extend import accumulator

from .correlation import Window, shifted_sum, transforms_for
from .entries import Entries, Indices
from .parts import STATIC, Grid, Held, Part, by_columns

MOST_DIRECT_TERMS = 96  # beyond which the FFT is quicker
_MOST_ENTRIES, _MOST_IN_A_ROW = 2**22, 32  # a list that is past both is as bad as a dense matrix


def for_fft(x: jax.Array) -> jax.Array:
    """XLA has no FFT in half precision."""
    return x.astype(accumulator(x.dtype))


def transforming_columns(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """``by_columns``. In jaxlib 0.10, an FFT fails if LAPACK's layout can spread back to it."""
    y = by_columns(product, x)
    return y if y.ndim == 1 else lax.optimization_barrier(y.ravel()).reshape(y.shape)


class Convolving(Part):
    """What a convolution and a bank of them share. The last axes of ``kernel`` are its taps.

    Along them, ``y[i] = sum(kernel[k] * x[i + starts - k])``, where ``x`` wraps round or is zero
    outside. The transpose keeps the same array, and has ``is_flipped`` set.
    """

    kernel: jax.Array
    kernel_shape: Grid = dataclasses.field(metadata=STATIC)  # of the taps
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
    def channels(self) -> tuple[int, int]:
        """How many grids a result and an operand have."""
        return 1, 1

    @property
    def is_by_fft(self) -> bool:
        return math.prod(self.kernel_shape) > MOST_DIRECT_TERMS

    @property
    def window(self) -> Window:
        sizes = zip(self.kernel_shape, self.starts, self.outputs, self.inputs, strict=True)
        return Window(tuple((k - 1 - start, m + start - n) for k, start, m, n in sizes), self.wraps)

    def weights(self) -> jax.Array:
        return jnp.flip(self.kernel, self.axes) if self.is_flipped else jnp.asarray(self.kernel)

    def bank(self) -> jax.Array:
        """The weights, with an axis for the channels of the result and one for the operand's."""
        return self.weights().reshape(*self.channels, *self.kernel_shape)

    def first_column(self, dtype: DTypeLike) -> jax.Array:
        """Of one that wraps, as a grid that has length one along the other axes."""
        column = self.weights().astype(dtype)
        for axis in self.axes:
            n, k = self.inputs[axis], self.kernel_shape[axis]
            margins = [(0, 0)] * column.ndim
            margins[axis] = 0, -k % n
            column = jnp.pad(column, margins)
            if k > n:
                before, after = column.shape[:axis], column.shape[axis:][1:]
                column = column.reshape(*before, -1, n, *after).sum(len(before))
            column = jnp.roll(column, -self.starts[axis], axis)
        return column

    def by_fft(self, x: jax.Array, mix: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """The product with grids. ``mix`` multiplies the transforms of the kernel and of those."""
        x, axes = for_fft(x), self.axes
        forward, back = transforms_for(x)
        if self.wraps:
            kernel, lengths = self.first_column(x.dtype), [self.inputs[i] for i in axes]
        else:
            kernel = self.weights().astype(x.dtype)
            lengths = [scipy.fft.next_fast_len(self._least_period(i), real=True) for i in axes]
        y = back(mix(forward(kernel, lengths, axes), forward(x, lengths, axes)), lengths, axes)
        kept = map(slice, self.starts, map(operator.add, self.starts, self.outputs))
        return y if self.wraps else y[..., *kept]  # type: ignore[no-any-return]

    def _least_period(self, axis: int) -> int:
        """What wraps round then falls only on results that are cut away."""
        start, full = self.starts[axis], self.inputs[axis] + self.kernel_shape[axis] - 1
        return max(start + self.outputs[axis], full - start)

    def transposed(self) -> Self:
        starts = tuple(k - 1 - n for k, n in zip(self.kernel_shape, self.starts, strict=True))
        return self.flipped(
            outputs=self.inputs, inputs=self.outputs, starts=starts, is_flipped=not self.is_flipped
        )

    def conjugated(self) -> Self:
        return dataclasses.replace(self, kernel=self.kernel.conj())

    def wrapped(self, grid: Grid) -> Self:
        """The same kernel on another grid, on which it wraps round."""
        rows, columns = (count * math.prod(grid) for count in self.channels)
        starts = tuple(k // 2 for k in self.kernel_shape)
        return dataclasses.replace(
            self, shape=(rows, columns), outputs=grid, inputs=grid, starts=starts, wraps=True
        )

    def central_weights(self, dtype: DTypeLike) -> jax.Array:
        """What the diagonal of each channel holds, if its operands and results have one grid."""
        if self.wraps:
            centres = self.first_column(dtype)[..., *[0] * len(self.inputs)]
        else:
            centres = self.weights().astype(dtype)[..., *self.starts]
        return centres.reshape(self.channels).diagonal()

    def dense(self, dtype: DTypeLike) -> jax.Array:
        # Free of the FFT's rounding, a symmetric Toeplitz matrix stays so.
        found = self.first_column(dtype) if self.wraps else self.weights().astype(dtype)
        rank = len(self.inputs)
        found = found.reshape(*self.channels, *found.shape[-rank:])
        for axis in reversed(range(rank)):  # each becomes an axis of rows and one of columns
            offsets = jnp.arange(self.outputs[axis])[:, None] - jnp.arange(self.inputs[axis])
            places = offsets % self.inputs[axis] if self.wraps else offsets + self.starts[axis]
            places = jnp.where(places < 0, found.shape[2 + axis], places)
            found = jnp.take(found, places, 2 + axis, mode="fill", fill_value=0)
        rows_first = *range(0, found.ndim, 2), *range(1, found.ndim, 2)
        return found.transpose(rows_first).reshape(self.shape)

    def _places(self) -> tuple[Indices, Indices, Indices]:
        """For each entry between two grids: its tap, its row and its column."""
        count, rows = math.prod(self.kernel_shape), math.prod(self.outputs)
        columns, is_inside = numpy.zeros((count, rows), "int64"), numpy.ones((count, rows), bool)
        places = numpy.indices(self.outputs).reshape(len(self.outputs), 1, rows)
        offsets = numpy.indices(self.kernel_shape).reshape(len(self.outputs), count, 1)
        for i, k, start, n in zip(places, offsets, self.starts, self.inputs, strict=True):
            j = (i + start - k) % max(n, 1) if self.wraps else i + start - k
            columns, is_inside = columns * n + j, is_inside & (j >= 0) & (j < n)
        tap, row = is_inside.nonzero()
        return tap, row, columns[is_inside]

    def entries(self, dtype: DTypeLike) -> Entries | None:
        in_a_row = self.channels[1] * math.prod(self.kernel_shape)
        if in_a_row > _MOST_IN_A_ROW and in_a_row * self.shape[0] > _MOST_ENTRIES:
            return None
        taps, rows, columns = self._places()
        output, operand = numpy.indices(self.channels).reshape(2, -1, 1)
        return Entries(
            self.weights().astype(dtype).reshape(len(output), -1)[:, taps].ravel(),
            (output * math.prod(self.outputs) + rows).ravel(),
            (operand * math.prod(self.inputs) + columns).ravel(),
        )


class Convolution(Convolving, kind="convolution"):
    """One kernel on one grid."""

    def times(self, x: jax.Array) -> jax.Array:
        if 0 in self.shape:
            return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)
        part, marks = self._made_finite()
        return transforming_columns(
            lambda x: (marks * part._on_grid(x.reshape(self.inputs))).ravel(), x
        )

    def _on_grid(self, x: jax.Array) -> jax.Array:
        if self.is_by_fft:
            return self.by_fft(x, operator.mul)
        return shifted_sum(jnp.flip(self.weights()).astype(x.dtype), x, self.window)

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

    def held(self) -> Sequence[Held]:
        return [(self.kernel, self.kernel_shape)]


def convolution(
    kernel: jax.Array, outputs: Grid, inputs: Grid, starts: Sequence[int], wraps: bool = False
) -> Convolution:
    shape = math.prod(outputs), math.prod(inputs)
    return Convolution(shape, kernel, kernel.shape, outputs, inputs, tuple(starts), wraps)
