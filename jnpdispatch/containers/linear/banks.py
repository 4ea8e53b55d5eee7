"""Banks of filters: a convolution from each grid of the operand to each grid of the result."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from . import parts
from .convolution import MOST_DIRECT_TERMS, Convolving, transforming_columns
from .parts import Grid, Held, Part, Scaled, Stack

FEW_CHANNELS = 8


class FilterBank(Convolving, kind="filter bank"):
    """Its ``kernel`` has the shape ``(outputs, inputs, *taps)``, before any transpose."""

    @property
    def channels(self) -> tuple[int, int]:
        return self.shape[0] // math.prod(self.outputs), self.shape[1] // math.prod(self.inputs)

    @property
    def is_by_fft(self) -> bool:
        """XLA's convolution is quick only with many channels. The FFT's memory then grows most."""
        is_wide = min(self.channels) > FEW_CHANNELS
        return bool(self.axes) and (not is_wide or math.prod(self.kernel_shape) > MOST_DIRECT_TERMS)

    def weights(self) -> jax.Array:
        return super().weights().swapaxes(0, 1) if self.is_flipped else super().weights()

    def times(self, x: jax.Array) -> jax.Array:
        def of_vector(x: jax.Array) -> jax.Array:
            return self._on_grids(x.reshape(self.channels[1], *self.inputs)).ravel()

        return transforming_columns(of_vector, x)

    def _on_grids(self, x: jax.Array) -> jax.Array:
        if self.is_by_fft:
            return self.by_fft(x, lambda kernels, grids: (kernels * grids).sum(1))
        weights = jnp.flip(self.weights(), self.axes).astype(x.dtype)
        if not self.axes:
            return jnp.tensordot(weights.reshape(self.channels), x, 1, precision="highest")
        strides = [1] * len(self.inputs)
        return lax.conv(self.window.extended(x)[None], weights, strides, "VALID", "highest")

    def held(self) -> Sequence[Held]:
        given = self.transposed() if self.is_flipped else self
        return [(self.kernel, given.channels + self.kernel_shape)]


def filter_bank(
    kernels: jax.Array, outputs: Grid, inputs: Grid, starts: Sequence[int], wraps: bool
) -> FilterBank:
    shape = kernels.shape[0] * math.prod(outputs), kernels.shape[1] * math.prod(inputs)
    return FilterBank(shape, kernels, kernels.shape[2:], outputs, inputs, tuple(starts), wraps)


def of_stack(stack: Stack) -> FilterBank | None:
    """One bank for a long stack of convolutions on the same grids, so that programs stay small.

    A short stack is left as it is, since its products by sums are the quicker.
    """
    pieces = [piece.part if isinstance(piece, Scaled) else piece for piece in stack.parts]
    filters = [piece for piece in pieces if isinstance(piece, Convolving)]
    if len(filters) < len(pieces) or len({(x.outputs, x.inputs, x.wraps) for x in filters}) > 1:
        return None
    first = filters[0]
    if sum(x.channels[stack.axis] for x in filters) <= FEW_CHANNELS or 0 in stack.shape:
        return None
    if all(x.is_flipped for x in filters):  # so that a stack and its transpose have one kernel
        found = of_stack(stack.transposed())  # type: ignore[arg-type]
        return found and found.transposed()

    # Kernels of different sizes are padded, so that they all start at the same tap.
    starts = numpy.max([x.starts for x in filters], 0)
    taps = starts + numpy.max([numpy.subtract(x.kernel_shape, x.starts) for x in filters], 0)
    banks = []
    for piece, one in zip(stack.parts, filters, strict=True):
        before = starts - one.starts
        margins = [(0, 0), (0, 0), *zip(before, taps - before - one.kernel_shape, strict=True)]
        bank = piece.factor * one.bank() if isinstance(piece, Scaled) else one.bank()
        banks.append(jnp.pad(bank, margins) if numpy.any(margins) else bank)
    kernels = jnp.concatenate(banks, stack.axis)
    return filter_bank(kernels, first.outputs, first.inputs, starts.tolist(), first.wraps)


def with_banks(part: Part) -> Part:
    """An equal part, in which each such stack is a bank."""
    if isinstance(part, Scaled | parts.Conjugated | parts.RealPart):
        return dataclasses.replace(part, part=with_banks(part.part))
    if isinstance(part, parts.Sum | parts.Product | parts.Kron | Stack):
        part = dataclasses.replace(part, parts=tuple(map(with_banks, part.parts)))
    return (isinstance(part, Stack) and of_stack(part)) or part
