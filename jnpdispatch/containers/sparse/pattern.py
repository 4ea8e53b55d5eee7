"""The positions of a sparse array's entries, which are static pytree data."""

from __future__ import annotations

import functools
import hashlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend

from .coordinates import Coords, Indices, Shape, index_dtype, linearize
from .device import constant, take, take_or
from .layout import Layout

_alive: weakref.WeakValueDictionary[bytes, Pattern] = weakref.WeakValueDictionary()
_alive_lock = threading.Lock()


class Pattern:
    """Distinct positions in row-major order.

    Equal patterns are one object, so comparing is by content and yet costs nothing.
    """

    shape: Shape
    nnz: int
    _axes: list[Indices]
    _row_lengths: Indices | None  # replaces the first axis where that is smaller

    def __new__(cls, coords: Coords, shape: Shape, nnz: int) -> Pattern:
        shape = tuple(map(int, shape))
        axes = [numpy.array(c, index_dtype(n)) for c, n in zip(coords, shape, strict=True)]
        row_lengths = None
        if shape and 0 < shape[0] < nnz:
            bounds = numpy.arange(shape[0] + 1, dtype=index_dtype(shape[0] + 1))
            row_lengths = numpy.diff(numpy.searchsorted(axes.pop(0), bounds))
            row_lengths = row_lengths.astype(index_dtype(nnz))
        digest = hashlib.sha256(repr((shape, nnz)).encode())
        for array in axes if row_lengths is None else [row_lengths, *axes]:
            array.flags.writeable = False
            digest.update(array.data)
        new = super().__new__(cls)
        new.shape, new.nnz, new._axes, new._row_lengths = shape, nnz, axes, row_lengths
        with _alive_lock:
            return _alive.setdefault(digest.digest(), new)

    @property
    def coords(self) -> tuple[Indices, ...]:
        if self._row_lengths is None:
            return tuple(self._axes)
        rows = numpy.arange(self.shape[0], dtype=index_dtype(self.shape[0])).repeat(
            self._row_lengths
        )
        rows.flags.writeable = False
        return (rows, *self._axes)

    @property
    def keys(self) -> Indices:
        return linearize(self.coords, self.shape, self.nnz)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.coords, self.shape, self.nnz)

    @property
    def slots(self) -> Indices:
        """Where each entry is stored."""
        return numpy.arange(self.nnz) if self.layout.slots is None else self.layout.slots

    def by_slot(self, by_entry: Indices, padding: Any) -> Indices:
        """Host data in storage order. Its last axis is the entries."""
        if self.layout.slots is None:
            return by_entry
        stored = numpy.full((*by_entry.shape[:-1], self.layout.size), padding, by_entry.dtype)
        stored[..., self.layout.slots] = by_entry
        return stored

    def without_padding(self, data: jax.Array) -> jax.Array:
        """Stored values with any padding set to zero."""
        if self.layout.size == self.nnz:
            return data
        is_entry = constant(self.by_slot(numpy.ones(self.nnz, bool), False))
        return jnp.where(jnp.broadcast_to(is_entry, data.shape), data, jnp.zeros((), data.dtype))

    @property
    def weight(self) -> int:
        """The bytes that a program for this pattern keeps alive: it, its layout, and indices."""
        return 24 * self.nnz

    def run(self, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
        """``function(self, *arrays)``, compiled."""
        result: jax.Array = extend.run_compiled(function, self, *arrays, weight=self.weight)
        return result

    def pack(self, values: jax.Array) -> jax.Array:
        """The leaf for values in row-major order."""
        if self.layout.slots is not None:
            values = take_or(values, self.by_slot(numpy.arange(self.nnz), -1), axis=-1)
        return values[..., None, :]

    def unpack(self, leaf: jax.Array) -> jax.Array:
        data = leaf[..., 0, :]
        return data if self.layout.slots is None else take(data, self.layout.slots, -1)

    def __reduce__(self) -> Any:
        return Pattern, (self.coords, self.shape, self.nnz)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz}, id={id(self):#x})"
