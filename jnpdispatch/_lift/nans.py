"""Finding the products and quotients whose NaN a program goes on to look for.

A sparse array's unstored zeros stay zero when divided by zero or multiplied by inf, as in SciPy.
But code that was written for dense arrays may count on that NaN, and put something else in its
place: ``where(isnan(Q), 1 / 3, Q)``. Such a step must run on the dense form.

So each ``mul`` and ``div`` is a *site*, and marks follow its NaN through the program. A site is
reported if a test for NaN carries it to a result, as anything other than NaN.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy

from .. import _jaxpr
from .._jaxpr import Equation, Program
from . import primitives
from .flow import Flow, Path
from .pending import MOVES, Pending, compact, has_container, held, is_constant, known
from .step import Step

Sites = frozenset[Path | None]
EVERYWHERE: Sites = frozenset({None})

_SITES = ("mul", "div", "rem")
_COPIES = (*MOVES, "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient", "pvary")
_KEEP_ZERO = ("mul", "div", "neg", "abs", "sqrt", "square", "integer_pow", "log1p", "tanh", "sin")


class _Seen(enum.Enum):
    """What a dense array would have, where the site's lost NaN has a say."""

    NAN_FOR_ZERO = enum.auto()  # NaN, where we have zero
    NAN = enum.auto()  # NaN, where we have any number
    TRUE = enum.auto()  # the result of a test, where we may have the opposite
    FALSE = enum.auto()
    OTHER = enum.auto()  # a number that may not be ours


_NANS = _Seen.NAN_FOR_ZERO, _Seen.NAN


class _Mark(NamedTuple):
    site: Path
    is_quotient: bool
    seen: _Seen


class _Value(NamedTuple):
    marks: frozenset[_Mark] = frozenset()
    is_zero: bool = False


def _joined(*values: _Value) -> _Value:
    return _Value(frozenset().union(*(x.marks for x in values)), all(x.is_zero for x in values))


def _as(seen: _Seen, marks: Any) -> set[_Mark]:
    return {mark._replace(seen=seen) for mark in marks}


def _nans(x: _Value) -> set[_Mark]:
    return {mark for mark in x.marks if mark.seen in _NANS}


def _decided(*values: _Value) -> set[_Mark]:
    """The marks that a test has made."""
    return _as(_Seen.OTHER, (m for x in values for m in x.marks if m.seen not in _NANS))


def _tests_for_nan(equation: Equation) -> bool:
    name, given = equation.primitive.name, equation.invars
    return name == "is_finite" or (name in ("eq", "ne") and given[0] is given[1])


def _selected(which: _Value, otherwise: _Value, chosen: _Value) -> set[_Mark]:
    marks = set(otherwise.marks | chosen.marks)
    for mark in which.marks:
        dense, ours = (chosen, otherwise) if mark.seen is _Seen.TRUE else (otherwise, chosen)
        own = _as(_Seen.NAN, [mark]) | _as(_Seen.NAN_FOR_ZERO, [mark])
        if mark.seen is _Seen.OTHER:
            marks.add(mark)
        elif own.isdisjoint(dense.marks):
            marks -= own
            if not (dense.is_zero and mark._replace(seen=_Seen.NAN_FOR_ZERO) in ours.marks):
                marks.add(mark._replace(seen=_Seen.OTHER))
    return marks


def _marks(equation: Equation, operands: list[_Value]) -> set[_Mark]:
    name, everything = equation.primitive.name, _joined(*operands)
    if name in _COPIES:
        is_cast = name == "convert_element_type" and not _is_inexact(equation)
        return set(everything.marks) - (_nans(everything) if is_cast else set())
    if _tests_for_nan(equation):
        seen = _Seen.TRUE if name == "ne" else _Seen.FALSE
        return _as(seen, _nans(everything)) | _decided(everything)
    if name == "select_n" and len(operands) == 3:
        return _selected(*operands)
    if name in ("not", "or", "and"):
        flipped = {_Seen.TRUE: _Seen.FALSE, _Seen.FALSE: _Seen.TRUE}
        kept = {"not": flipped, "or": {_Seen.TRUE: _Seen.TRUE}, "and": {_Seen.FALSE: _Seen.FALSE}}
        return {m._replace(seen=kept[name].get(m.seen, _Seen.OTHER)) for m in everything.marks}
    nans = _nans(everything) if _is_inexact(equation) else set()
    if name not in primitives.ELEMENTWISE:  # a product with inf is followed no further
        return _as(_Seen.NAN, (m for m in nans if m.is_quotient)) | _decided(everything)
    keeps_zero = name in _KEEP_ZERO and not (name == "div" and _nans(operands[1]))
    absorbed = _as(_Seen.OTHER, nans)  # anything with NaN is NaN
    return (nans if keeps_zero else _as(_Seen.NAN, nans)) | (_decided(everything) - absorbed)


def _is_inexact(equation: Equation) -> bool:
    dtypes = (getattr(x.aval, "dtype", bool) for x in equation.outvars)
    return any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)


class _Search(Flow[_Value]):
    def __init__(self) -> None:
        self.in_effects: set[_Mark] = set()

    def of_constant(self, value: Any, aval: Any) -> _Value:
        is_scalar = not isinstance(value, jax.Array) and not numpy.shape(value)
        return _Value(is_zero=is_scalar and bool(numpy.asarray(value) == 0))

    def joined(self, *facts: _Value) -> _Value:
        return _joined(*facts)

    def steered(self, fact: _Value, choosers: list[_Value]) -> _Value:
        return _joined(fact, _Value(frozenset(_decided(*choosers))))

    def of_results(self, path: Path, equation: Equation, operands: list[_Value]) -> _Value:
        name = equation.primitive.name
        if equation.effects:
            self.in_effects |= _decided(*operands)
        marks = _marks(equation, operands)
        is_array = _jaxpr.shapes_of(equation.outvars) != [()]
        if name in _SITES and is_array and _is_inexact(equation):
            marks.add(_Mark(path, name != "mul", _Seen.NAN_FOR_ZERO))
        return _Value(frozenset(marks), is_zero=name in _COPIES and operands[0].is_zero)


def looked_for(program: Program) -> Sites:
    if not any(map(_tests_for_nan, _jaxpr.within(*program.eqns))):
        return frozenset()
    search = _Search()
    results = search.run(program, [_Value()] * len(_jaxpr.opened(program).invars))
    return frozenset(mark.site for mark in _decided(*results) | search.in_effects)


def inside(sites: Sites, equation: Equation) -> Sites:
    """Those that are at this equation or in its programs, by their paths from there."""
    if not sites or sites is EVERYWHERE:
        return sites
    return frozenset(path[1:] for path in sites if path and path[0] == id(equation))


def may_be_lost(step: Step, operands: Sequence[Any]) -> bool:
    """Whether a container's zero may meet something that would make it NaN."""
    if step.name not in _SITES or not _is_inexact(step.equation):
        return False
    pairs = [operands] if step.name != "mul" else [operands, operands[::-1]]
    return any(_may_be_sparse(x) and not _is_harmless(step, other) for x, other in pairs)


def _may_be_sparse(x: Any) -> bool:
    return has_container(x) or (isinstance(x, Pending) and x.has_match)


def _is_harmless(step: Step, factor: Any) -> bool:
    """Whether it is known to be finite or, for a divisor, to be neither zero nor NaN."""
    if has_container(factor):
        return False
    if isinstance(factor, Pending) and factor.core == factor.shape and held(factor) < factor.size:
        return False  # too large to look at
    values = known(factor) if is_constant(factor) else compact(factor)
    if isinstance(values, jax.core.Tracer):
        return False
    values = numpy.asarray(values)
    return bool((numpy.isfinite(values) if step.name == "mul" else abs(values) > 0).all())
