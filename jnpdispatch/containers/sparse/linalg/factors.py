"""The host side of a direct solve: making factors, and finding them again.

A program hands the host only values, so factors are found again by the values' content. That index
is weak. Factors live for as long as one of these holds them:

- a ``Solver``, in its ``Keeper``;
- a concrete matrix that was the last of its pattern to be solved with (``keep_while``);
- a program whose values are traced, in its ``Keeper``: those of the last values that it saw.
"""

import functools
import hashlib
import threading
import weakref
from typing import Any, NamedTuple

import numpy

from ..coordinates import Indices
from ..pattern import Pattern
from ..plan.matrices import as_scipy
from . import factorisers

_MOST_ERROR = 32  # backward, in units of the dtype's precision


class Method(NamedTuple):
    """How to factorise. Pickles of solvers name this class."""

    name: str = "superlu"
    assume_a: str | None = None
    options: tuple[tuple[str, Any], ...] = ()  # for splu, and then there is no other attempt


class Factors:
    """The factors of one matrix. ``lu`` is None if it is singular.

    A quick method is tried on one right-hand side before it is trusted. If it fails, SuperLU's
    partial pivoting takes over, so a wrong assumption costs only time.
    """

    def __init__(self, pattern: Pattern, values: Indices, method: Method) -> None:
        self.dtype, self.method, self._lock = values.dtype, method, threading.Lock()
        self.lu: Any = None
        self._refining: Any = None  # the matrix, if solves need a step of refinement
        if not (len(values) and numpy.isfinite(values).all()):  # SuperLU can crash on these
            return
        matrix = as_scipy(pattern, values).tocsc()
        if method.options or not self._try_quickly(matrix, _known_of(pattern)):
            matrix.eliminate_zeros()
            options = {k: dict(v) if k == "options" else v for k, v in method.options}
            self.lu, self._refining = factorisers.superlu(matrix, **options), None

    def _try_quickly(self, matrix: Any, known: "_Known") -> bool:
        name, is_definite = self.method.name, self.method.assume_a == "pos"
        attempt: Any
        if name == "pardiso" and self.dtype.kind == "f":
            attempt = functools.partial(factorisers.Pardiso, matrix, is_definite)
        elif name == "cholmod":
            attempt = functools.partial(factorisers.Cholmod, matrix)
        elif factorisers.suits_symmetric_order(matrix, is_definite):
            attempt = functools.partial(factorisers.Symmetric, matrix, known.order, is_definite)
        else:
            return False
        try:
            self.lu = attempt()
        except ArithmeticError:
            return False
        if isinstance(self.lu, factorisers.Symmetric) and known.order is None:
            known.order = numpy.argsort(self.lu.perm_c)
        if not self._is_accurate(matrix):
            self._refining = matrix
        return self._refining is None or self._is_accurate(matrix)

    def _is_accurate(self, matrix: Any) -> bool:
        b = numpy.random.default_rng(0).uniform(1, 2, (matrix.shape[0], 1)).astype(self.dtype)
        with numpy.errstate(all="ignore"):
            x = self.solve(b)
            error = abs(matrix @ x - b) / (abs(matrix) @ abs(x) + abs(b))
        return bool(error.max() <= _MOST_ERROR * numpy.finfo(self.dtype).eps)

    def solve(self, b: Indices, transposed: bool = False) -> Any:
        """For the columns of ``b``, which has the factors' dtype."""
        if self.lu is None or not b.size:
            return numpy.full(b.shape, numpy.nan, b.dtype)
        trans, matrix = "T" if transposed else "N", self._refining
        with self._lock:
            x = self.lu.solve(b, trans)
            if matrix is not None:
                x += self.lu.solve(b - (matrix.T if transposed else matrix) @ x, trans)
        return x


class Keeper:
    """Holds factors, so that they are found again."""

    factors: Factors | None = None
    pattern: Pattern | None = None  # if nothing else holds it


class _Known:
    """The living factors of one pattern, and its ordering. Nothing here refers to the pattern."""

    def __init__(self) -> None:
        self.by_content: weakref.WeakValueDictionary[tuple[Any, ...], Factors]
        self.by_content = weakref.WeakValueDictionary()
        self.last: tuple[weakref.ref[object], Factors | None] | None = None
        self.order: Indices | None = None

    def drop_last(self, _: object) -> None:
        self.last = None


_known: weakref.WeakKeyDictionary[Pattern, _Known] = weakref.WeakKeyDictionary()


def _known_of(pattern: Pattern) -> _Known:
    return _known.setdefault(pattern.interned, _Known())


def find(
    pattern: Pattern, values: Indices, method: Method, keeper: Keeper | None = None
) -> Factors:
    by_content = _known_of(pattern).by_content
    digest = hashlib.sha256(numpy.ascontiguousarray(values).data).digest()
    key = values.dtype.name, digest, method
    found = by_content.get(key) or by_content.setdefault(key, Factors(pattern, values, method))
    if keeper is not None:
        keeper.factors = found
    return found


def keep_while(owner: object, pattern: Pattern, kept: Factors | None) -> None:
    """Hold factors until their owner is deleted, or others of the pattern take their place."""
    known = _known_of(pattern)
    known.last = weakref.ref(owner, known.drop_last), kept
