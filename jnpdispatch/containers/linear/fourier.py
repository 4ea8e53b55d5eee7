"""The Fourier transform, and the matrices that it or the cosine transform makes diagonal."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .convolution import for_fft, transforming_columns
from .parts import STATIC, Grid, Held, Part, in_halves

# What is done along an axis. A free one may be transformed in any way, and a plain one in none.
FREE, PLAIN, COSINE, FOURIER = "free", "plain", "cosine", "fourier"


class Fourier(Part, kind="fourier"):
    """``np.fft.fftn`` with no scaling, which is a symmetric matrix."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    axes: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # counted from the end

    @property
    def points(self) -> int:
        """``F.H @ F`` is this multiple of the identity."""
        return math.prod(self.grid[axis] for axis in self.axes)

    def times(self, x: jax.Array) -> jax.Array:
        if not (self.axes and x.size):
            return x
        return transforming_columns(
            lambda x: jnp.fft.fftn(x.reshape(self.grid), axes=self.axes).ravel(), x
        )

    def transposed(self) -> Part:
        return self


class Basis(NamedTuple):
    """A transform of grids. A real one keeps half the frequencies of its last Fourier axis."""

    grid: Grid
    kinds: tuple[str, ...]
    is_real: bool = False

    def axes(self, kind: str) -> tuple[int, ...]:
        return tuple(axis for axis in range(-len(self.grid), 0) if self.kinds[axis] == kind)

    @property
    def halved_axis(self) -> int | None:
        return max(self.axes(FOURIER), default=None) if self.is_real else None

    @property
    def frequencies(self) -> Grid:
        axes = range(-len(self.grid), 0)
        return tuple(self.grid[i] // 2 + 1 if i == self.halved_axis else self.grid[i] for i in axes)

    @property
    def varying(self) -> Grid:
        """The frequencies, with length one along the axes that no symbol depends on."""
        sizes = zip(self.frequencies, self.kinds, strict=True)
        return tuple(1 if kind == FREE else n for n, kind in sizes)

    def fft(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        """Along some of its Fourier axes."""
        transform = jnp.fft.rfftn if self.halved_axis in axes else jnp.fft.fftn
        return transform(x, axes=axes) if axes else x

    def ifft(self, x: jax.Array) -> jax.Array:
        axes, transform = self.axes(FOURIER), jnp.fft.irfftn if self.is_real else jnp.fft.ifftn
        return transform(x, [self.grid[axis] for axis in axes], axes) if axes else x

    def cosines(self, transform: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        for axis in self.axes(COSINE):
            x = in_halves(jax.tree_util.Partial(transform, axis=x.ndim + axis, norm="ortho"), x)
        return x

    def mirrored(self, symbol: jax.Array) -> jax.Array:
        """Its values at the opposite frequencies."""
        if self.is_real:
            return symbol.conj()
        axes = self.axes(FOURIER)
        return jnp.roll(jnp.flip(symbol, axes), 1, axes) if axes else symbol


class Transformed(Part):
    """Between stacks of grids: a transform, a small matrix at each frequency, and the way back."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    kinds: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    is_real: bool = dataclasses.field(metadata=STATIC)

    @abc.abstractmethod
    def mixed(self, spectra: jax.Array) -> jax.Array:
        """The transforms of the result's grids, from those of the operand's."""

    @property
    def basis(self) -> Basis:
        return Basis(self.grid, self.kinds, self.is_real)

    def _apply(self, x: jax.Array) -> jax.Array:
        basis = self.basis
        x = basis.cosines(jax.scipy.fft.dct, x.reshape(-1, *self.grid))
        y = self.mixed(basis.fft(x, basis.axes(FOURIER)))
        return basis.cosines(jax.scipy.fft.idct, basis.ifft(y)).ravel()

    def times(self, x: jax.Array) -> jax.Array:
        if self.is_real:
            return transforming_columns(lambda x: in_halves(self._apply, x), for_fft(x))
        return transforming_columns(self._apply, x)


class Filter(Transformed, kind="filter"):
    """``symbol[i, j]`` takes the transform of grid ``j`` to that of grid ``i``."""

    symbol: jax.Array

    def mixed(self, spectra: jax.Array) -> jax.Array:
        return (self.symbol * spectra).sum(1)

    def transposed(self) -> Part:
        return self.flipped(symbol=self.basis.mirrored(self.symbol).swapaxes(0, 1))

    def conjugated(self) -> Part:
        return dataclasses.replace(self, symbol=self.basis.mirrored(self.symbol).conj())

    def held(self) -> Sequence[Held]:
        channels = [n // math.prod(self.grid) for n in self.shape]
        return [(self.symbol, (*channels, *self.basis.varying))]


def filtering(symbol: jax.Array, basis: Basis) -> Filter:
    rows, columns = (n * math.prod(basis.grid) for n in symbol.shape[:2])
    found = Filter((rows, columns), *basis, symbol)
    return dataclasses.replace(found, symbol=jnp.broadcast_to(symbol, found.held()[0][1]))
