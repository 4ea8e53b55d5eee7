"""Equations that hold programs: which programs, and which operands go to each."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .parameters import is_understood
from .programs import Equation, Program, is_program, opened, shapes_of

T = TypeVar("T")

PLAIN_CALLS = ("jit", "pjit", "closed_call", "eval_jaxpr")
_CALLS = (*PLAIN_CALLS, "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


@dataclass(frozen=True)
class Called(Generic[T]):
    """Its values are those of a program. Unless it is a plain call, its derivatives may not be."""

    program: Program
    operands: list[T]


@dataclass(frozen=True)
class Cond(Generic[T]):
    branches: Sequence[Program]
    index: T
    operands: list[T]


@dataclass(frozen=True)
class While(Generic[T]):
    """``test`` takes ``tested`` and the carry, and ``body`` takes ``fixed`` and the carry.

    After ``vmap``, the test gives an array, over the leading axes of each item of the carry. The
    loop then goes on while any element is true, and changes the carry only where that is so.
    """

    test: Program
    body: Program
    tested: list[T]
    fixed: list[T]
    carry: list[T]


@dataclass(frozen=True)
class Scan(Generic[T]):
    """``body`` takes ``fixed``, the carry and a row of each of ``xs``. It gives the carry first."""

    body: Program
    length: int
    reverse: bool
    fixed: list[T]
    carry: list[T]
    xs: list[T]


@dataclass(frozen=True)
class LinearSolve(Generic[T]):
    """Each program takes its own fixed operands, and then a vector like ``b``.

    Their names are ``matvec``, ``vecmat``, ``solve`` and, if there is one, ``transpose_solve``.
    """

    programs: dict[str, Program]
    fixed: dict[str, list[T]]
    b: list[T]


def nested(
    equation: Equation, operands: Sequence[T]
) -> Called[T] | Cond[T] | While[T] | Scan[T] | LinearSolve[T] | None:
    """An equation's programs and their operands, or None if it has none that we understand."""
    name, params, given = equation.primitive.name, equation.params, list(operands)
    if name not in (*_CALLS, "cond", "while", "scan", "custom_linear_solve"):
        return None
    if not is_understood(equation):
        return None
    shapes = shapes_of(equation.invars)
    if name in _CALLS:
        program: Any = params.get("jaxpr", params.get("call_jaxpr"))
        return Called(program, given) if _takes(program, shapes) else None
    if name == "cond":
        fits = all(_takes(branch, shapes[1:]) for branch in params["branches"])
        return Cond(params["branches"], given[0], given[1:]) if fits else None
    if name == "while":
        test, body = params["cond_jaxpr"], params["body_jaxpr"]
        lengths = params["cond_nconsts"], params["body_nconsts"]
        tested, fixed, carry = _cut(shapes, lengths)
        fits = _takes(test, tested + carry) and _takes(body, fixed + carry)
        return While(test, body, *_cut(given, lengths)) if fits else None
    return _scan(equation, given) if name == "scan" else _linear_solve(equation, given)


def _takes(program: Program, shapes: list[tuple[int, ...]]) -> bool:
    return is_program(program) and shapes_of(opened(program).invars) == shapes


def _cut(items: list[T], lengths: Sequence[int]) -> list[list[T]]:
    """Groups of these lengths, and then the rest."""
    bounds = *itertools.accumulate(lengths, initial=0), len(items)
    return [items[start:stop] for start, stop in itertools.pairwise(bounds)]


def _scan(equation: Equation, operands: list[T]) -> Scan[T] | None:
    # Versions of JAX count the groups in different ways, but only xs and ys gain an axis.
    body, length = equation.params["jaxpr"], equation.params["length"]
    outer = shapes_of(equation.invars), shapes_of(equation.outvars)
    inner = shapes_of(opened(body).invars), shapes_of(opened(body).outvars)
    unmapped, carried = (sum(map(operator.eq, *pair)) for pair in zip(outer, inner, strict=True))
    for shapes, own, count in zip(outer, inner, (unmapped, carried), strict=True):
        if shapes != own[:count] + [(length, *shape) for shape in own[count:]]:
            return None
    groups = _cut(operands, (unmapped - carried, carried))
    return Scan(body, length, equation.params["reverse"], *groups)


def _linear_solve(equation: Equation, operands: list[T]) -> LinearSolve[T] | None:
    lengths, held = equation.params["const_lengths"], equation.params["jaxprs"]
    programs = {name: x for name, x in held._asdict().items() if x is not None}
    *own_shapes, b_shapes = _cut(shapes_of(equation.invars), lengths)
    if not _takes(programs["solve"], own_shapes[held._fields.index("solve")] + b_shapes):
        return None
    *fixed, b = _cut(operands, lengths)
    return LinearSolve(programs, dict(zip(held._fields, fixed, strict=True)), b)
