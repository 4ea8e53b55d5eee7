"""The host side of a direct solve, by SciPy's SuperLU.

A program hands the host only values, so factors are found again by the values' content. That index
is weak. Factors live for as long as one of these holds them:

- a ``Solver``, in its ``Keeper``;
- a concrete matrix that was the last of its pattern to be solved with (``keep_while``);
- a program whose values are traced, in its ``Keeper``: those of the last values that it saw.
"""

import hashlib
import threading
import weakref
from typing import Any

import numpy

from ..coordinates import Indices
from ..pattern import Pattern


class Factors:
    """The LU factors of one matrix. ``lu`` is None if it is singular."""

    def __init__(self, pattern: Pattern, values: Indices) -> None:
        import scipy.sparse.csgraph
        import scipy.sparse.linalg

        self.dtype, self.lock = values.dtype, threading.Lock()
        self.lu: Any = None
        matrix = scipy.sparse.csc_array((values, pattern.coords), shape=pattern.shape)
        matrix.eliminate_zeros()
        # SuperLU can crash on non-finite values, and on a matrix that is singular by its pattern.
        is_finite = numpy.isfinite(values).all()
        if is_finite and scipy.sparse.csgraph.structural_rank(matrix) == matrix.shape[0]:
            try:
                self.lu = scipy.sparse.linalg.splu(matrix)
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise


class Keeper:
    """Holds factors, so that they are found again."""

    factors: Factors | None = None


class _Known:
    """The living factors of one pattern. Nothing here refers to the pattern."""

    def __init__(self) -> None:
        self.by_content: weakref.WeakValueDictionary[tuple[str, bytes], Factors]
        self.by_content = weakref.WeakValueDictionary()
        self.last: tuple[weakref.ref[object], Factors | None] | None = None

    def drop_last(self, _: object) -> None:
        self.last = None


_known: weakref.WeakKeyDictionary[Pattern, _Known] = weakref.WeakKeyDictionary()


def factors(pattern: Pattern, values: Indices) -> Factors:
    by_content = _known.setdefault(pattern.interned, _Known()).by_content
    key = values.dtype.name, hashlib.sha256(numpy.ascontiguousarray(values).data).digest()
    return by_content.get(key) or by_content.setdefault(key, Factors(pattern, values))


def keep_while(owner: object, pattern: Pattern, kept: Factors | None) -> None:
    """Hold factors until their owner is deleted, or others of the pattern take their place."""
    known = _known.setdefault(pattern.interned, _Known())
    known.last = weakref.ref(owner, known.drop_last), kept


def solve(
    pattern: Pattern, values: Indices, b: Indices, transposed: bool, keeper: Keeper | None
) -> Indices:
    """Both arrays have the same leading axes, of length one in ``values`` where it is shared."""
    batch = numpy.broadcast_shapes(values.shape[:-1], b.shape[:-2])
    b = numpy.broadcast_to(b, batch + b.shape[-2:])
    x = numpy.full(b.shape, numpy.nan, b.dtype)
    for item in numpy.ndindex(values.shape[:-1]):
        shared = tuple(
            slice(None) if n == 1 else i for i, n in zip(item, values.shape, strict=False)
        )
        sides, found = numpy.moveaxis(b[shared], -2, 0), factors(pattern, values[item])
        if keeper is not None:
            keeper.factors = found
        if found.lu is not None and sides.size:
            with found.lock:
                solved = found.lu.solve(sides.reshape(len(sides), -1), "T" if transposed else "N")
            x[shared] = numpy.moveaxis(solved.reshape(sides.shape), 0, -2)
    return x
