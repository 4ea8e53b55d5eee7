"""Letting SciPy arrange entries whose values it cannot see.

SciPy's own code runs on *labels*, the entries' numbers counted from 1, so its checks, formats and
orders are the ones that users know. The values, traced or not, are then gathered by label. The
label 0 stands for a known zero.
"""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jnpdispatch.containers.sparse.array import (
    SparseArray,
    from_coo,
    is_traced,
    staying_concrete,
    to_coo,
)
from jnpdispatch.containers.sparse.assembly import Values, placement
from jnpdispatch.containers.sparse.coordinates import Coords, Indices, Shape
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.kernels import host, leaves, moves, tiers
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan import memo

from ._convert import Kind, SciPyMatrix, as_sparse, in_format, kind_of, values_of

LABEL = numpy.int64


def _labelled(coords: Coords, shape: Shape, kind: Kind, start: int = 1) -> SciPyMatrix:
    labels = numpy.arange(start, start + len(coords[0]), dtype=LABEL)
    coo = scipy.sparse.coo_array((labels, tuple(coords)), shape, copy=True)
    return in_format(coo, kind.fitting(shape))


def twin(pattern: Pattern, kind: Kind) -> SciPyMatrix:
    """SciPy's matrix of the labels of a pattern. It is kept, so nothing may write to it."""
    record = memo.visits(pattern, kind)
    if record.plan is None:
        record.plan = _labelled(pattern.coords, pattern.shape, kind)
    return record.plan


def values_at(x: SparseArray, labels: ArrayLike) -> jax.Array:
    """The values that the labels of its twin stand for, after any batch axes."""
    (pattern, leaf), labels = x._upright(), numpy.asarray(labels)
    with staying_concrete(x), host.running(tiers.placement([leaf])):
        found = leaves.gather(pattern, leaf, labels.ravel() - 1, len(x._batch))
        values: jax.Array = host.as_result(found.reshape(x._batch + labels.shape))
    return values


class Labeller:
    """Labels any number of operands, and puts their values into what SciPy makes of them."""

    def __init__(self, who: str) -> None:
        self._who, self._starts = who, [1]
        self.pieces: list[Values] = []

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.result_type(*self.pieces) if self.pieces else jnp.result_type(float)

    def _take(self, values: Values) -> int:
        # The caller may use a NumPy array again, for other values.
        self.pieces.append(values.copy() if isinstance(values, numpy.ndarray) else values)
        self._starts.append(self._starts[-1] + values.size)
        return self._starts[-2]

    @contextlib.contextmanager
    def forgetting_on_failure(self) -> Iterator[None]:
        """A refused value may be a tracer, which must not stay."""
        count = len(self.pieces)
        try:
            yield
            count = len(self.pieces)
        finally:
            del self.pieces[count:], self._starts[count + 1 :]

    def dense(self, x: object) -> Indices:
        values = values_of(x, self._who)
        labels = numpy.arange(values.size, dtype=LABEL).reshape(values.shape) + self._take(values)
        return labels if is_traced(values) else labels * (numpy.asarray(values) != 0)

    def sparse(self, x: object, kind: Kind) -> SciPyMatrix:
        array = as_sparse(x)
        with staying_concrete(array):
            values, coords, shape = to_coo(array)
        return _labelled(coords, shape, kind, self._take(values))

    def nested(self, x: Any) -> object:
        """Of sequences of matrices, of numbers and of None."""
        if x is None:
            return None
        if is_any_sparse(x):
            return self.sparse(x, kind_of(x))
        is_sequence = isinstance(x, list | tuple | Iterator) or getattr(x, "dtype", 0) == object
        if is_sequence and not all(map(numpy.isscalar, x := list(x))):
            return list(map(self.nested, x))
        return self.dense(x)

    def value(self, label: int, dtype: DTypeLike) -> jax.Array:
        number = bisect.bisect(self._starts, label) - 1
        piece = self.pieces[number] if label else numpy.zeros(())
        with staying_concrete(piece):
            found = piece.ravel()[label - self._starts[number]] if piece.ndim else piece
            return jnp.asarray(found).astype(dtype)

    def filled(
        self, result: SciPyMatrix, dtype: DTypeLike | None = None, keeps_zeros: bool = False
    ) -> SparseArray:
        """A sparse array for SciPy's sparse result. Labels at one position are added up."""
        dtype = self.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        found = result.tocoo()
        kept = slice(None) if keeps_zeros else found.data != 0
        with staying_concrete(self.pieces):
            with host.running(placement(self.pieces)):
                pieces = [moves.cast(host.read(x), dtype).ravel() for x in self.pieces]
                whole = host.xp().concatenate(pieces or [numpy.zeros(0, dtype)])
                values = moves.take_or(whole, found.data[kept].astype(LABEL) - 1)
                values = values if host.committed_device() is None else host.as_result(values)
            return from_coo(values, [c[kept] for c in found.coords], result.shape)
