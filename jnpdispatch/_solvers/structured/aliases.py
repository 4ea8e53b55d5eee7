"""Regrouping a spectrum by the frequencies that a coarser grid cannot tell apart.

Taking every second element mixes each frequency with one other, its alias. With the aliases as
channels of the coarse grid, that is again a small matrix at each frequency.
"""

import functools

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from numpy.typing import NDArray

from jnpdispatch.containers.linear.fourier import FOURIER, Basis
from jnpdispatch.containers.linear.parts import Grid
from jnpdispatch.containers.linear.selection import Comb


def coarse(basis: Basis, steps: Grid) -> Basis:
    return basis._replace(grid=tuple(n // step for n, step in zip(basis.grid, steps, strict=True)))


def strided_axes(steps: Grid) -> list[int]:
    """Counted from the end, with the last first, since a real basis may have halved it."""
    return [axis for axis in range(-1, -len(steps) - 1, -1) if steps[axis] > 1]


def _missing_half(half: jax.Array, basis: Basis, length: int) -> jax.Array:
    """What a real transform leaves out of its halved axis, which has this length in full."""
    axis = basis.halved_axis
    assert axis is not None
    others = [other for other in basis.axes(FOURIER) if other != axis]
    paired = lax.slice_in_dim(half, 1, length - length // 2, axis=axis)
    paired = jnp.flip(paired, [axis, *others]).conj()
    return jnp.roll(paired, 1, others) if others else paired


def grouped(spectra: jax.Array, basis: Basis, steps: Grid) -> jax.Array:
    """From ``(channels, ..., *frequencies)`` to ``(aliases * channels, ..., *coarse ones)``."""
    kept = coarse(basis, steps).frequencies
    for axis in strided_axes(steps):
        shape = list(spectra.shape)
        shape[axis] = basis.frequencies[axis]
        spectra = jnp.broadcast_to(spectra, shape)
        if axis == basis.halved_axis:
            missing = _missing_half(spectra, basis, basis.grid[axis])
            spectra = jnp.concatenate([spectra, missing], axis)
        bands = jnp.split(spectra, steps[axis], axis)
        spectra = jnp.concatenate([lax.slice_in_dim(x, 0, kept[axis], axis=axis) for x in bands])
    return spectra


def ungrouped(spectra: jax.Array, basis: Basis, steps: Grid) -> jax.Array:
    """The inverse of ``grouped``."""
    for axis in reversed(strided_axes(steps)):
        bands = jnp.split(spectra, steps[axis])
        if axis == basis.halved_axis:  # each band lacks what lies in the opposite one
            length = basis.grid[axis] // steps[axis]
            missing = [_missing_half(band, basis, length) for band in reversed(bands)]
            bands = [piece for pair in zip(bands, missing, strict=True) for piece in pair]
        joined = jnp.concatenate(bands, axis)
        spectra = lax.slice_in_dim(joined, 0, basis.frequencies[axis], axis=axis)
    return spectra


def phases(comb: Comb) -> NDArray[numpy.complexfloating]:
    """In each group, the comb's mask is the outer product of this vector with its conjugate."""
    along_axes = [
        numpy.exp(-2j * numpy.pi * start / step * numpy.arange(step)) / step**0.5
        for step, start in zip(*comb, strict=True)
    ]
    return functools.reduce(numpy.kron, along_axes)
