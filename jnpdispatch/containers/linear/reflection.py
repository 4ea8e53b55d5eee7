"""Convolutions whose operand is mirrored at its edges."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from . import parts
from .convolution import Convolving
from .entries import Entries
from .parts import STATIC, Grid, Part

_ROUNDINGS = 4  # by which a kernel that was computed may miss its mirror image


class Mirror(Part, kind="mirror"):
    """Extends a grid by its mirror images, in which the edge itself is repeated."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    margins: tuple[tuple[int, int], ...] = dataclasses.field(metadata=STATIC)
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def _extended(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x.reshape(self.grid), self.margins, "symmetric").ravel()

    def times(self, x: jax.Array) -> jax.Array:
        extend = functools.partial(parts.by_columns, self._extended)
        return parts.pulled_back(extend, x, self.shape[0]) if self.is_transposed else extend(x)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries:
        places = numpy.arange(math.prod(self.grid)).reshape(self.grid)
        sources = numpy.pad(places, self.margins, "symmetric").ravel()
        found = Entries(jnp.ones(len(sources), dtype), numpy.arange(len(sources)), sources)
        return found.T if self.is_transposed else found


class Reflected(Part, kind="reflected"):
    """``valid @ mirror``, where the kernel's centre is its element ``taps // 2``."""

    valid: Convolving
    mirror: Mirror
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def grid(self) -> Grid:
        return self.valid.outputs

    def _steps(self) -> Part:
        steps = parts.product(self.valid, self.mirror)
        return steps.transposed() if self.is_transposed else steps

    def times(self, x: jax.Array) -> jax.Array:
        return self._steps().times(x)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return dataclasses.replace(self, valid=self.valid.conjugated())

    def entries(self, dtype: DTypeLike) -> Entries | None:
        return self._steps().entries(dtype)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        found = self.mirror.transposed().times(self.valid.dense(dtype).T)
        return found if self.is_transposed else found.T

    def children(self) -> Sequence[Part]:
        return [self.valid, self.mirror]

    def is_symmetric(self) -> jax.Array:
        """Whether the kernel is its own mirror image about its centre, along every axis."""
        kernel = lax.stop_gradient(self.valid.bank())
        kernel = jnp.pad(kernel, [(0, 0)] * 2 + [(0, 1 - k % 2) for k in kernel.shape[2:]])
        allowed = _ROUNDINGS * jnp.finfo(kernel.dtype).eps * abs(kernel)
        checks = [abs(kernel - jnp.flip(kernel, axis)) <= allowed for axis in self.valid.axes]
        return jnp.array(checks, bool).all()


def reflected(valid: Convolving) -> Reflected:
    """For a convolution in the mode ``"valid"``, whose results have the operand's own grid."""
    margins = (0, 0), *((k - 1 - k // 2, k // 2) for k in valid.kernel_shape)
    grid = valid.channels[1], *valid.outputs
    mirror = Mirror((valid.shape[1], math.prod(grid)), grid, margins)
    return Reflected((valid.shape[0], mirror.shape[1]), valid, mirror)
