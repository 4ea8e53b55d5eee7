"""Letting SciPy arrange entries whose values it cannot see.

SciPy's own code runs on *labels*, the entries' numbers counted from 1, so its checks, formats and
orders are the ones that users know. The values, traced or not, are then gathered by label.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse

from jnpdispatch.containers.sparse.array import (
    SparseArray,
    from_coo,
    is_traced,
    staying_concrete,
    to_coo,
)
from jnpdispatch.containers.sparse.assembly import placement
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.kernels import host, leaves, moves, tiers
from jnpdispatch.containers.sparse.plan import memo

from ._convert import BUILDERS, Kind, as_sparse, in_format, kind_of, spell, values_of

LABEL = numpy.int64


def _labelled(coords: Any, shape: tuple[int, ...], kind: Kind, start: int = 1) -> Any:
    labels = numpy.arange(start, start + len(coords[0]), dtype=LABEL)
    return in_format(scipy.sparse.coo_array((labels, tuple(coords)), shape, copy=True), kind)


def twin(x: SparseArray, kind: Kind) -> Any:
    """SciPy's matrix of the labels of a pattern. It is kept, so nothing may write to it."""
    record = memo.visits(pattern := x._pattern, kind)
    if record.plan is None:
        record.plan = _labelled(pattern.coords, pattern.shape, kind)
    return record.plan


def values_at(x: SparseArray, labels: Any) -> jax.Array:
    """The values that the labels of its twin stand for, after any batch axes."""
    (pattern, leaf), labels = x._upright(), numpy.asarray(labels)
    with staying_concrete(x), host.running(tiers.placement([leaf])):
        found = leaves.gather(pattern, leaf, labels.ravel() - 1, len(x._batch))
        values: jax.Array = host.as_result(found.reshape(x._batch + labels.shape))
    return values


class Labeller:
    """Labels any number of operands, and puts their values into what SciPy makes of them."""

    def __init__(self, who: str) -> None:
        self._who, self._next = who, 1
        self._pieces: list[Any] = []

    @property
    def dtype(self) -> Any:
        return jnp.result_type(*self._pieces) if self._pieces else jnp.result_type(float)

    def _take(self, values: Any) -> int:
        self._pieces.append(values.ravel())
        self._next += values.size
        return int(self._next - values.size)

    def dense(self, x: Any, drops_zeros: bool = False) -> Any:
        values = values_of(x, self._who)
        labels = numpy.arange(values.size, dtype=LABEL).reshape(values.shape) + self._take(values)
        return (
            labels * (numpy.asarray(values) != 0)
            if drops_zeros and not is_traced(values)
            else labels
        )

    def nested(self, x: Any) -> Any:
        """Of sequences of matrices, of numbers and of None."""
        if x is None:
            return None
        if is_any_sparse(x):
            array = as_sparse(x)
            values, coords, shape = to_coo(array)
            kind = kind_of(x).to("csr") if kind_of(x).format in BUILDERS else kind_of(x)
            return _labelled(coords, shape, kind_of(spell(array, kind)), self._take(values))
        is_sequence = isinstance(x, list | tuple | Iterator) or getattr(x, "dtype", 0) == object
        if is_sequence and not all(map(numpy.isscalar, x := list(x))):
            return list(map(self.nested, x))
        return self.dense(x, drops_zeros=True)

    def filled(self, result: Any, dtype: Any = None) -> SparseArray:
        """A sparse array for SciPy's sparse result. Labels at one position are added up."""
        dtype = self.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        found = result.tocoo()
        kept = found.data != 0
        with staying_concrete(self._pieces):
            with host.running(placement(self._pieces)):
                pieces = [moves.cast(host.read(x), dtype) for x in self._pieces]
                whole = host.xp().concatenate(pieces or [numpy.zeros(0, dtype)])
                values = moves.take(whole, found.data[kept].astype(LABEL) - 1)
                values = values if host.committed_device() is None else host.as_result(values)
            return from_coo(values, [c[kept] for c in found.coords], result.shape)
