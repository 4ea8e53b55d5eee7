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
from . import factorisers, pivots

# Backward errors, in units of the dtype's precision.
_MOST_ERROR = 32  # on trial
_MOST_ERROR_IN_USE = 256


class Method(NamedTuple):
    """How to factorise. Pickles of solvers name this class."""

    name: str = "superlu"
    assume_a: str | None = None
    options: tuple[tuple[str, Any], ...] = ()  # for splu, and then there is no other attempt


class Factors:
    """The factors of one matrix. ``lu`` is None if it is singular.

    A quick method is tried on one right-hand side before it is kept, and each of its solutions is
    checked. Where it fails, SuperLU's partial pivoting takes over, so a wrong assumption costs only
    time.
    """

    def __init__(self, pattern: Pattern, values: Indices, method: Method) -> None:
        self.dtype, self.method, self._lock = values.dtype, method, threading.Lock()
        self.lu: Any = None
        self._checked: Any = None  # the matrix, if the factors are a quick method's
        self._unrefined_error = 0.0
        if not (len(values) and numpy.isfinite(values).all()):  # SuperLU can crash on these
            return
        matrix = as_scipy(pattern, values).tocsc()
        with numpy.errstate(all="ignore"):
            is_done = not method.options and self._try_quickly(matrix, _known_of(pattern))
        if not is_done:
            self.lu, self._checked, self._unrefined_error = None, None, 0.0  # frees them first
            self.lu = _with_pivoting(matrix, method.options)

    def _try_quickly(self, matrix: Any, known: "_Known") -> bool:
        name, is_definite = self.method.name, self.method.assume_a == "pos"
        if name == "pardiso" and self.dtype.kind != "f":
            name = "superlu"
        order = known.orders.get(name)
        attempt: Any
        if name == "pardiso":
            attempt = functools.partial(factorisers.Pardiso, matrix, order, is_definite)
        elif name == "cholmod":
            attempt = functools.partial(factorisers.Cholmod, matrix)
        elif pivots.suits_symmetric_order(matrix, is_definite):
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
        b = numpy.random.default_rng(0).uniform(1, 2, (sizes.shape[0], 1)).astype(self.dtype)
        x = self._refined(b, "N")
        rounding = numpy.finfo(self.dtype).eps * (sizes @ abs(x) + abs(b))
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
        limits = numpy.finfo(self.dtype)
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
        """For the columns of ``b``, which has the factors' dtype."""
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


class Keeper:
    """Holds factors, so that they are found again."""

    factors: Factors | None = None
    pattern: Pattern | None = None  # if nothing else holds it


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
    by_content = _known_of(pattern).by_content
    digest = hashlib.sha256(numpy.ascontiguousarray(values).data).digest()
    key = values.dtype.name, digest, method
    found = by_content.get(key) or by_content.setdefault(key, Factors(pattern, values, method))
    if keeper is not None:
        keeper.factors = found
    return found


def keep_while(owner: object, pattern: Pattern, kept: Factors | None) -> None:
    """Hold factors until their owner is deleted, or others of the pattern take their place.

    The pattern is held too, since it may not be the owner's own.
    """
    known = _known_of(pattern)
    known.last = weakref.ref(owner, known.drop_last), pattern.interned, kept
