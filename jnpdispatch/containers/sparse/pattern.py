"""The positions of a sparse array's entries, which are static pytree data."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
import weakref
from typing import Any

import numpy

from .coordinates import (
    LONGEST_SUM,
    Coords,
    Indices,
    Shape,
    delinearize,
    index_dtype,
    linearize,
    repeats_often,
)
from .layout import Layout

_alive: weakref.WeakValueDictionary[bytes, Pattern] = weakref.WeakValueDictionary()
_alive_lock = threading.Lock()
_serials = itertools.count()


class Pattern:
    """Distinct positions in row-major order.

    Invariant: JAX only ever sees ``interned``, which is one object for all equal patterns. So it
    compares them by content, at no cost. The hash and the layout wait until then.
    """

    shape: Shape
    nnz: int
    serial: int  # names this object in a key, without keeping it alive
    memo: dict[Any, Any]  # for plan/memo.py
    _axes: list[Indices]
    _pointers: Indices | None  # replaces the first axis where that is smaller
    _is_interned = False
    _twin: Pattern | None = None

    def __new__(cls, coords: Coords, shape: Shape, nnz: int) -> Pattern:
        """The interned pattern of stored coordinates. Pickles call this."""
        keys = linearize(coords, shape, nnz)
        is_inside = all(((c >= 0) & (c < n)).all() for c, n in zip(coords, shape, strict=True))
        if not (is_inside and len(keys) == nnz and (keys[1:] > keys[:-1]).all()):
            raise ValueError("This sparse pattern is damaged: an index is out of range or order.")
        return cls.of(coords, shape, nnz).interned

    @classmethod
    def of(cls, coords: Coords, shape: Shape, nnz: int) -> Pattern:
        shape = tuple(map(int, shape))
        pointers = _row_pointers(coords[0], shape[0]) if shape and 0 < shape[0] < nnz else None
        kept = list(zip(coords, shape, strict=True))[pointers is not None :]
        return cls._holding(pointers, [numpy.array(c, index_dtype(n)) for c, n in kept], shape, nnz)

    @classmethod
    def of_keys(cls, keys: Indices, shape: Shape) -> Pattern:
        """From row-major positions, which must be distinct and in order."""
        return cls.of(delinearize(keys, shape), shape, len(keys))

    @classmethod
    def of_rows(cls, pointers: Indices, columns: Indices, shape: Shape) -> Pattern:
        """A matrix in compressed rows. It keeps the arrays, so nothing else may write to them."""
        if not 0 < shape[0] < len(columns):
            return cls.of([_row_numbers(pointers), columns], shape, len(columns))
        columns = columns.astype(index_dtype(shape[1]), copy=False)
        return cls._holding(pointers, [columns], shape, len(columns))

    @classmethod
    def _holding(
        cls, pointers: Indices | None, axes: list[Indices], shape: Shape, nnz: int
    ) -> Pattern:
        new = super().__new__(cls)
        new.shape, new.nnz, new.serial, new.memo, new._axes = shape, nnz, next(_serials), {}, axes
        new._pointers = (
            None if pointers is None else pointers.astype(index_dtype(nnz + 1), copy=False)
        )
        for array in new._arrays:
            array.flags.writeable = False
        return new

    @property
    def _arrays(self) -> list[Indices]:
        return self._axes if self._pointers is None else [self._pointers, *self._axes]

    @functools.cached_property
    def digest(self) -> bytes:
        """Checkpoints' keys hold this, so it must be the same in every release."""
        digest = hashlib.sha256(repr((self.shape, self.nnz)).encode())
        for array in self._arrays:
            digest.update(array.data)
        return digest.digest()

    @property
    def interned(self) -> Pattern:
        if not self._is_interned and self._twin is None:
            digest = self.digest
            with _alive_lock:
                found = _alive.setdefault(digest, self)
                found._is_interned = True
            self._twin = None if found is self else found
        return self._twin or self

    def equals(self, other: Pattern) -> bool:
        if self is other or (self._is_interned and other._is_interned):
            return self is other
        return (self.shape, self.nnz) == (other.shape, other.nnz) and all(
            map(numpy.array_equal, self._arrays, other._arrays)
        )

    @property
    def coords(self) -> tuple[Indices, ...]:
        if self._pointers is None:
            return tuple(self._axes)
        rows = _row_numbers(self._pointers)
        rows.flags.writeable = False
        return (rows, *self._axes)

    @property
    def has_pointers(self) -> bool:
        """Whether ``pointers`` is at hand. If not, it may be far longer than ``nnz``."""
        return self._pointers is not None

    @property
    def pointers(self) -> Indices:
        """Where the entries of each index of the first axis start, and then ``nnz``."""
        return (
            _row_pointers(self._axes[0], self.shape[0])
            if self._pointers is None
            else self._pointers
        )

    @property
    def trailing(self) -> list[Indices]:
        """The coordinates along every axis but the first."""
        return self._axes[self._pointers is None :]

    @property
    def keys(self) -> Indices:
        return linearize(self.coords, self.shape, self.nnz)

    @functools.cached_property
    def has_long_rows(self) -> bool:
        """Whether a matrix may have a row of more than ``LONGEST_SUM`` entries."""
        if min(self.nnz, self.shape[1]) <= LONGEST_SUM:
            return False
        if self._pointers is None:
            return repeats_often(self._axes[0])
        return bool(numpy.diff(self._pointers).max() > LONGEST_SUM)

    @functools.cached_property
    def has_long_columns(self) -> bool:
        return self.shape[0] > LONGEST_SUM and repeats_often(self.trailing[0])

    @functools.cached_property
    def layout(self) -> Layout:
        if self.interned is not self:
            return self.interned.layout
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

    @property
    def weight(self) -> int:
        """The bytes that a program for this pattern keeps alive: it, its layout, and indices."""
        return 24 * self.nnz

    def __reduce__(self) -> Any:
        return Pattern, (self.coords, self.shape, self.nnz)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz}, id={id(self):#x})"


def _row_pointers(rows: Indices, height: int) -> Indices:
    bounds = numpy.arange(
        height + 1, dtype=numpy.promote_types(rows.dtype, index_dtype(height + 1))
    )
    return numpy.searchsorted(rows, bounds).astype(index_dtype(len(rows) + 1))


def _row_numbers(pointers: Indices) -> Indices:
    height = len(pointers) - 1
    return numpy.arange(height, dtype=index_dtype(height)).repeat(pointers[1:] - pointers[:-1])
