"""Entries in any order: the form in which nearly every operation is written.

Moving coordinates on the host changes only ``coords`` and ``source``. The values are gathered
once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch.extend import accumulator

from .coordinates import (
    Coords,
    Indices,
    Shape,
    delinearize,
    every_position,
    group,
    linearize,
    locate,
)
from .device import add_at, take, take_or
from .pattern import Pattern


class Entries(NamedTuple):
    """Entry ``k`` is at ``coords[:][k]`` and has the value ``data[source[k]]``."""

    shape: Shape
    coords: Coords
    source: Indices
    data: Any

    @classmethod
    def of(cls, values: Any, coords: Coords, shape: Shape) -> Entries:
        return cls(shape, coords, numpy.arange(len(values)), values)

    @classmethod
    def of_dense(cls, dense: Any) -> Entries:
        """Every element: a pattern never depends on values that may be traced."""
        dense = jnp.asarray(dense)
        return cls.of(dense.ravel(), every_position(dense.shape), dense.shape)

    @classmethod
    def concatenate(cls, parts: Sequence[Entries], shape: Shape, dtype: DTypeLike) -> Entries:
        starts = numpy.cumsum([0, *(len(part.data) for part in parts)])
        return cls(
            shape,
            [
                numpy.concatenate(axis)
                for axis in zip(*(part.coords for part in parts), strict=True)
            ],
            numpy.concatenate(
                [part.source + start for part, start in zip(parts, starts, strict=False)]
            ),
            jnp.concatenate([part.data.astype(dtype) for part in parts]),
        )

    @property
    def nnz(self) -> int:
        return len(self.source)

    @property
    def values(self) -> Any:
        return take(self.data, self.source)

    def keys(self, axes: Sequence[int] | None = None) -> Indices:
        axes = range(len(self.shape)) if axes is None else axes
        return linearize([self.coords[a] for a in axes], [self.shape[a] for a in axes], self.nnz)

    def select(self, chosen: Indices) -> Entries:
        return self._replace(coords=[c[chosen] for c in self.coords], source=self.source[chosen])

    def moved(self, axis: int, coordinate: Indices, length: int) -> Entries:
        coords, shape = list(self.coords), list(self.shape)
        coords[axis], shape[axis] = coordinate, length
        return self._replace(coords=coords, shape=tuple(shape))

    def transpose(self, axes: Sequence[int]) -> Entries:
        """Keep these axes, in this order. Entries that then coincide add up when stored."""
        return self._replace(
            shape=tuple(self.shape[a] for a in axes), coords=[self.coords[a] for a in axes]
        )

    def reshape(self, shape: Shape) -> Entries:
        return self._replace(shape=shape, coords=delinearize(self.keys(), shape))

    def with_rank(self, ndim: int) -> Entries:
        missing = ndim - len(self.shape)
        zeros = [numpy.zeros(self.nnz, numpy.int64)] * missing
        return self._replace(shape=(1,) * missing + self.shape, coords=[*zeros, *self.coords])

    def broadcast_to(self, shape: Shape) -> Entries:
        entries = self.with_rank(len(shape))
        for axis, length in enumerate(shape):
            if entries.shape[axis] != length:
                copies = numpy.tile(numpy.arange(length if entries.nnz else 0), entries.nnz)
                entries = entries.select(numpy.arange(entries.nnz).repeat(length))
                entries = entries.moved(axis, copies, length)
        return entries

    def sample(self, coords: Coords, count: int) -> Any:
        """The values at positions of a shape that this broadcasts to. Entries must be in order."""
        mine = coords[len(coords) - len(self.shape) :]
        mine = [c if n != 1 else numpy.zeros_like(c) for c, n in zip(mine, self.shape, strict=True)]
        found = locate(linearize(mine, self.shape, count), self.keys())
        return take_or(self.data, numpy.append(self.source, -1)[found])

    def store(self) -> tuple[Pattern, Any]:
        """The pattern and the leaf, with coinciding entries added up."""
        order, firsts = group(self.keys())
        distinct = order[firsts]
        pattern = Pattern([c[distinct] for c in self.coords], self.shape, len(firsts))
        if pattern.nnz == self.nnz:
            return pattern, take_or(self.data, pattern.by_slot(self.source[order], -1))[None]
        slots = pattern.slots.repeat(numpy.diff(firsts, append=self.nnz))
        values = take(self.data, self.source[order]).astype(accumulator(self.data.dtype))
        total = add_at(jnp.zeros(pattern.layout.size, values.dtype), [slots], values)
        return pattern, total.astype(self.data.dtype)[None]

    def to_dense(self) -> Any:
        values = self.values
        if not self.shape or math.prod(self.shape) == 1:
            return values.sum(dtype=values.dtype).reshape(self.shape)
        return add_at(jnp.zeros(self.shape, values.dtype), self.coords, values)
