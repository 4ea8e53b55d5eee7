"""The host side of a direct solve: making factors, and finding them again.

A program hands the host only values, so factors are found again by the values' content. That index
is weak. Factors live for as long as one of these holds them:

- a ``Solver``, in its ``Keeper``;
- a concrete matrix that was the last of its pattern to be solved with (``keep_while``);
- a program whose values are traced, in its ``Keeper``: those of the last values that it saw.
"""

import functools
import hashlib
import itertools
import threading
import weakref
from typing import Any, NamedTuple

import numpy

from ..coordinates import Indices
from ..pattern import Pattern
from ..plan.matrices import as_scipy
from . import factorisers, pivots

# Backward errors, in units of the dtype's precision.
_MOST_ERROR = 32  # on trial
_MOST_ERROR_IN_USE = 256
_NUDGE = 2.0**-44
_LEAST_FOR_A_PACKAGE = 100_000  # entries. Below that, another saves less than its import takes.


class Method(NamedTuple):
    """How to factorise. Pickles of solvers name this class."""

    name: str = "auto"
    assume_a: str | None = None
    options: tuple[tuple[str, Any], ...] = ()  # for splu, and then there is no other attempt

    def candidates(self, entries: int, rows: int, dtype: numpy.dtype[Any]) -> list[str]:
        """The factorisers to try for a matrix of this size, in order. The last is SuperLU."""
        names = ["cholmod"] if dtype.kind == "c" else ["pardiso", "cholmod"]
        if self.name != "auto":
            return [self.name, "superlu"] if self.name in names else ["superlu"]
        # A tridiagonal matrix hardly fills in, and a five-point stencil little.
        least = _LEAST_FOR_A_PACKAGE * (1 if entries > 6 * rows else 5)
        if entries < least or entries <= 3 * rows or self.options:
            return ["superlu"]
        return [*itertools.islice(filter(factorisers.is_installed, names), 1), "superlu"]


class Factors:
    """The factors of one matrix. ``lu`` is None if it is singular.

    A quick method is tried on one right-hand side before it is kept, and each of its solutions is
    checked. Where it fails, SuperLU's partial pivoting takes over, so a wrong assumption costs only
    time. They have double precision whatever the values have, since the values are exact.
    """

    def __init__(self, pattern: Pattern, values: Indices, method: Method) -> None:
        self.dtype, self.method, self._lock = values.dtype, method, threading.Lock()
        self.size = pattern.shape[0]
        self.lu: Any = None
        self._checked: Any = None  # the matrix, if the factors are a quick method's
        self._unrefined_error = 0.0
        if not (len(values) and numpy.isfinite(values).all()):  # SuperLU can crash on these
            return
        matrix = as_scipy(pattern, values).tocsc()
        matrix = matrix.astype(numpy.promote_types(self.dtype, float), copy=False)
        for name in () if method.options else method.candidates(len(values), self.size, self.dtype):
            with numpy.errstate(all="ignore"):
                if self._try_quickly(name, matrix, _known_of(pattern)):
                    return
            self.lu, self._checked, self._unrefined_error = None, None, 0.0  # frees them first
        self.lu = _with_pivoting(matrix, method.options)

    def _try_quickly(self, name: str, matrix: Any, known: "_Known") -> bool:
        order, is_definite = known.orders.get(name), self.method.assume_a == "pos"
        attempt: Any
        if name == "pardiso":
            attempt = functools.partial(factorisers.Pardiso, matrix, order, is_definite)
        elif name == "cholmod" and factorisers.may_be_definite(matrix):
            attempt = functools.partial(factorisers.Cholmod, matrix)
        elif name == "superlu" and pivots.suits_symmetric_order(matrix, is_definite):
            attempt = functools.partial(factorisers.Symmetric, matrix, order, is_definite)
        else:
            return False
        try:
            self.lu = attempt()
        except ArithmeticError:
            return False
        if order is None:
            known.orders[name] = self.lu.order
        self._checked, sizes = matrix, abs(matrix)
        self._norms = {"N": float(sizes.sum(1).max()), "T": float(sizes.sum(0).max())}
        self._unrefined_error = self._trial_error(sizes)
        return self._unrefined_error <= _MOST_ERROR or self._trial_error(sizes) <= _MOST_ERROR

    def _trial_error(self, sizes: Any) -> float:
        """Elementwise, so that it does not depend on how the rows are scaled."""
        b = (
            numpy.random.default_rng(0)
            .uniform(1, 2, (sizes.shape[0], 1))
            .astype(self._checked.dtype)
        )
        x = self._refined(b, "N")
        rounding = numpy.finfo(float).eps * (sizes @ abs(x) + abs(b))
        if not rounding.max() < 1:  # it may be singular, and partial pivoting is the judge of that
            return numpy.inf
        return float((abs(self._checked @ x - b) / rounding).max())

    def _residual(self, x: Indices, b: Indices, trans: str) -> Any:
        return b - (self._checked if trans == "N" else self._checked.T) @ x

    def _refined(self, b: Indices, trans: str) -> Any:
        x = self.lu.solve(b, trans)
        if self._unrefined_error > _MOST_ERROR:
            x += self.lu.solve(self._residual(x, b, trans), trans)
        return x

    def _is_accurate(self, x: Indices, b: Indices, trans: str) -> bool:
        """In norm, as partial pivoting is."""
        error, of_x, of_b = (abs(y).max(0) for y in (self._residual(x, b, trans), x, b))
        limits = numpy.finfo(float)
        rounding = limits.eps * (self._norms[trans] * of_x + of_b) + limits.tiny
        return bool(((error / rounding <= _MOST_ERROR_IN_USE) | ~numpy.isfinite(of_b)).all())

    @functools.cached_property
    def _pivoted(self) -> Any:
        return _with_pivoting(self._checked.copy())

    @property
    def exact_lu(self) -> Any:
        """Factors that can be read as they are, since refinement cannot mend a determinant."""
        return self.lu if self._unrefined_error <= _MOST_ERROR_IN_USE else self._pivoted

    def solve(self, b: Indices, transposed: bool = False) -> Any:
        """For the columns of ``b``, which has the values' dtype."""
        wide = b.astype(numpy.promote_types(b.dtype, float), copy=False)
        with numpy.errstate(over="ignore"):
            return self._solve(wide, transposed).astype(b.dtype, copy=False)

    def _solve(self, b: Indices, transposed: bool) -> Any:
        trans = "T" if transposed else "N"
        if self.lu is not None and b.size:
            with self._lock, numpy.errstate(all="ignore"):
                x = self._refined(b, trans)
                if self._checked is None or self._is_accurate(x, b, trans):
                    return x
                if self._pivoted is not None:
                    return self._pivoted.solve(b, trans)
        return numpy.full(b.shape, numpy.nan, b.dtype)


def _with_pivoting(matrix: Any, options: tuple[tuple[str, Any], ...] = ()) -> Any:
    matrix.eliminate_zeros()
    return factorisers.superlu(matrix, **{k: dict(v) if k == "options" else v for k, v in options})


def near_singular(values: Indices, rows: Indices, columns: Indices, size: int) -> Factors:
    """The factors of a matrix that differs from a singular one by little more than rounding."""
    import scipy.sparse.csgraph

    values = values * numpy.random.default_rng(0).uniform(1 - _NUDGE, 1 + _NUDGE, len(values))
    matrix = scipy.sparse.csr_array((values, (rows, columns)), (size, size))
    matrix.eliminate_zeros()
    # If it is singular by its pattern, the rows and columns that are left over get an entry.
    partners = scipy.sparse.csgraph.maximum_bipartite_matching(matrix, "column")
    spare = numpy.flatnonzero(partners < 0), numpy.setdiff1d(numpy.arange(size), partners)
    added = numpy.full(len(spare[0]), _NUDGE * (abs(values).max(initial=0) or 1))
    matrix = matrix + scipy.sparse.csr_array((added, spare), matrix.shape)
    matrix.sum_duplicates()
    pattern = Pattern.of_rows(matrix.indptr, matrix.indices, matrix.shape)
    return Factors(pattern, matrix.data, Method("superlu", options=(("diag_pivot_thresh", 1.0),)))


class Keeper:
    """Holds factors, so that they are found again."""

    factors: Factors | None = None
    pattern: Pattern | None = None  # if nothing else holds it
    last: tuple[tuple[Pattern, Method, numpy.dtype[Any], bytes], Factors] | None = None


class _Known:
    """The living factors of one pattern, and its orderings. Only ``last`` holds the pattern."""

    def __init__(self) -> None:
        self.by_content: weakref.WeakValueDictionary[tuple[Any, ...], Factors]
        self.by_content = weakref.WeakValueDictionary()
        self.last: tuple[weakref.ref[object], Pattern, Factors | None] | None = None
        self.orders: dict[str, Indices | None] = {}

    def drop_last(self, _: object) -> None:
        self.last = None


_known: weakref.WeakKeyDictionary[Pattern, _Known] = weakref.WeakKeyDictionary()


def _known_of(pattern: Pattern) -> _Known:
    return _known.setdefault(pattern.interned, _Known())


def find(
    pattern: Pattern, values: Indices, method: Method, keeper: Keeper | None = None
) -> Factors:
    content = values.tobytes()
    given, last = (pattern, method, values.dtype, content), keeper and keeper.last
    # A program's next solve nearly always has the same values, and hashing them is slow.
    if last and last[0][0] is pattern and last[0][1:] == given[1:]:
        return last[1]
    by_content = _known_of(pattern).by_content
    name = method.candidates(len(values), pattern.shape[0], values.dtype)[0]
    key = values.dtype.name, hashlib.sha256(content).digest(), name, *method[1:]
    found = by_content.get(key) or by_content.setdefault(key, Factors(pattern, values, method))
    if keeper is not None:
        keeper.factors, keeper.last = found, (given, found)
    return found


def keep_while(owner: object, pattern: Pattern, kept: Factors | None) -> None:
    """Hold factors until their owner is deleted, or others of the pattern take their place.

    The pattern is held too, since it may not be the owner's own.
    """
    known = _known_of(pattern)
    known.last = weakref.ref(owner, known.drop_last), pattern.interned, kept
