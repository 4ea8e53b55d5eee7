"""The order in which a matrix's ``data`` lists its entries.

Our engine keeps entries in one order, and SciPy's formats in any. An order that is not SciPy's
canonical one joins the static data, so ``A.data`` inside a transform, and ``grad(f)(A).data``, line
up with the caller's.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy
import scipy.sparse

from jnpdispatch.containers.sparse.array import SparseArray, is_traced
from jnpdispatch.containers.sparse.assembly import Values, assembled, concrete
from jnpdispatch.containers.sparse.coordinates import Indices, Shape
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.plan.entries import Arrangement, arrange

from ._convert import Kind, SciPyMatrix, kind_of
from ._labels import LABEL, twin

Fields = Mapping[str, Any]  # a matrix's attributes
INDEX_FIELDS = {
    **dict.fromkeys(["csr", "csc", "bsr"], ("indices", "indptr")),
    "coo": ("coords",),
    "dia": ("offsets",),
}


def _indices(format: str, fields: Fields) -> list[Indices]:
    return list(fields["coords"]) if format == "coo" else [fields[x] for x in INDEX_FIELDS[format]]


def checked(kind: Kind, labels: Indices, indices: list[Any], shape: Shape | None) -> SciPyMatrix:
    """SciPy's matrix of these parts. Its own constructor trusts them, and then may crash."""
    indices = [concrete(x, kind.name, "the indices") for x in indices]
    parts = (labels, tuple(indices)) if kind.format == "coo" else (labels, *indices)
    made = getattr(scipy.sparse, kind.name)(parts, shape, copy=True)
    if hasattr(made, "indptr"):
        if (falls := numpy.diff(made.indptr) < 0).any():
            raise ValueError(
                f"{kind.name}: indptr must not decrease, but does after item {falls.argmax()}."
            )
        made.check_format(full_check=True)
    return made


def numbered(shape: Shape) -> Indices:
    return numpy.arange(1, math.prod(shape) + 1, dtype=LABEL).reshape(shape)


class Order:
    """SciPy's matrix of a pattern's labels. Of duplicates, the first has the label."""

    has_lost_duplicates = False

    def __init__(
        self, pattern: Pattern, labels: SciPyMatrix, plan: Arrangement | None = None
    ) -> None:
        self.pattern, self.labels, self.plan = pattern, labels, plan

    @classmethod
    def of(cls, kind: Kind, fields: Fields, values: Values, batch: int) -> Order:
        slots = numbered(values.shape[batch:])
        if kind.format == "dia" and not is_traced(values):  # its zeros are padding
            slots *= numpy.asarray(values).any(tuple(range(batch)))
        labels = checked(kind, slots, _indices(kind.format, fields), fields["_shape"][batch:])
        found = labels.tocoo(copy=False)
        pattern, source, firsts = arrange(found.coords, found.shape, found.nnz)
        source = found.data[source] - 1
        labels.data = numpy.zeros_like(labels.data)
        labels.data.put(source if firsts is None else source[firsts], numbered((pattern.nnz,)))
        return cls(pattern, labels, Arrangement(pattern, source, firsts))

    def describes(self, fields: Fields) -> bool:
        """Whether a matrix has these indices."""
        own, theirs = (_indices(self.labels.format, x) for x in (vars(self.labels), fields))
        is_shaped = fields["_shape"][-self.labels.ndim :] == self.labels.shape
        is_known = len(own) == len(theirs) and not is_traced(theirs)
        return is_shaped and is_known and all(map(numpy.array_equal, own, theirs))

    def filled(self, values: Values, batch: int) -> SparseArray:
        assert self.plan is not None
        return SparseArray._new(*assembled(self.plan, values, batch))

    @functools.cached_property
    def is_canonical(self) -> bool:
        canonical = twin(self.pattern, kind_of(self.labels))
        return self.describes(vars(canonical)) and numpy.array_equal(
            canonical.data, self.labels.data
        )

    @functools.cached_property
    def after_transform(self) -> Order:
        """An equal order, for a matrix that was rebuilt from its leaf, which holds only sums.

        A value may go to the first of its duplicates, but a gradient belongs to each, and nothing
        tells which of the two a leaf is.
        """
        has_duplicates = self.labels.format != "dia" and self.labels.nnz > self.pattern.nnz
        if self.has_lost_duplicates or not has_duplicates:
            return self
        marked = copy.copy(self)
        marked.has_lost_duplicates = True
        return marked

    def as_coo(self) -> Order:
        found = Order(self.pattern, self.labels.tocoo())
        found.has_lost_duplicates = self.has_lost_duplicates
        return found

    def to_bytes(self) -> bytes:
        arrays = self.labels.data, *_indices(self.labels.format, vars(self.labels))
        numpy.savez(stream := io.BytesIO(), *arrays)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, kind: Kind, pattern: Pattern, data: bytes) -> Order:
        labels, *indices = numpy.load(io.BytesIO(data)).values()
        return cls(pattern, checked(kind, labels, indices, pattern.shape))

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.labels.data.shape).encode())
        for array in self.labels.data, *_indices(self.labels.format, vars(self.labels)):
            digest.update(numpy.ascontiguousarray(array, LABEL).data)
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Order) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Order({self._digest[:4].hex()}, which sum_duplicates() would make canonical)"
