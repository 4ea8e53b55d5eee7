"""Following dependence through a program, its calls and its branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import _jaxpr
from jnpdispatch._jaxpr import Equation, Program

from . import loops, relations, rounding, rules
from .values import Constant, Value, unite

_WITH_DERIVATIVE_RULES = "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"


def _values(equation: Equation, found: Sequence[relations.Relation | None]) -> list[Value]:
    return [
        Value(shape, x if x is not None and x.nnz else None)
        for shape, x in zip(_jaxpr.shapes_of(equation.outvars), found, strict=True)
    ]


def _is_repeatable(equation: Equation) -> bool:
    """Whether its text and its operands settle its results, wherever and whenever it runs."""

    def is_settled(x: Equation) -> bool:
        name, has_function = x.primitive.name, any(map(_jaxpr.is_function, x.params.values()))
        calls_out = has_function and name not in _WITH_DERIVATIVE_RULES
        asks_where = "axis_name" in x.params or not (x.invars or name in ("iota", "jit"))
        is_collective = any(isinstance(axis, str) for axis in jax.tree.leaves(x.params.get("axes")))
        return not (x.effects or calls_out or asks_where or is_collective or name == "rng_uniform")

    return all(map(is_settled, _jaxpr.within(equation)))


def _index_depends(equation: Equation, operands: Sequence[Value]) -> bool:
    """Whether an index or a condition has a dependence, which no rule allows for."""
    return any(
        x.depends is not None and not jnp.issubdtype(aval.dtype, numpy.inexact)
        for x, aval in zip(operands, _jaxpr.types_of(equation.invars), strict=True)
    )


class Interpreter:
    """``read`` is told of each constant of the program whose value is used.

    ``is_in_doubt`` says that rounding may have decided such a value. ``nudge`` is the sign of the
    direction to round in then.
    """

    def __init__(self, read: Callable[[Any], None], nudge: int = 0) -> None:
        self.read, self._nudge = read, nudge
        self.is_in_doubt = False
        self.treated_as_dense: list[str] = []  # the primitives that had no rule
        self.primitive = ""  # the last one that had a dependence

    def run(self, program: Program, *operands: Value) -> list[Value]:
        return _jaxpr.walk(program, operands, self._step, self._given, keeps_effects=False)

    def _given(self, x: Any, aval: Any) -> Value:
        if isinstance(x, jax.core.Tracer):
            return Value(aval.shape)

        def get() -> Any:
            self.read(x)
            return x

        is_exact = not jnp.issubdtype(aval.dtype, numpy.inexact)
        return Value(aval.shape, constant=Constant(get, is_exact=is_exact))

    def _step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        inner, shapes = _jaxpr.nested(equation, operands), _jaxpr.shapes_of(equation.outvars)
        if isinstance(inner, _jaxpr.Called):
            return self.run(inner.program, *operands)
        if all(x.depends is None for x in operands):
            return self._independent(equation, operands)
        self.primitive = equation.primitive.name
        is_plain = _jaxpr.is_understood(equation) and not _index_depends(equation, operands)
        if is_plain and (results := self._follow(equation, operands, inner)):
            return results
        self.treated_as_dense.append(equation.primitive.name)
        return _values(equation, rules.dense(operands, shapes))

    def _independent(self, equation: Equation, operands: list[Value]) -> list[Value]:
        shapes = _jaxpr.shapes_of(equation.outvars)
        constants = [x.constant for x in operands if x.constant]
        if len(constants) < len(operands) or not _is_repeatable(equation):
            return list(map(Value, shapes))
        are_rounded = [x.is_rounded for x in constants]
        results = Constant(
            functools.partial(self._evaluate, equation, are_rounded),
            constants,
            is_rounded=rounding.rounds(equation, are_rounded),
        )
        return [Value(shape, constant=results.item(i)) for i, shape in enumerate(shapes)]

    def _evaluate(self, equation: Equation, are_rounded: list[bool], *operands: Any) -> list[Any]:
        self.read(equation)
        if rounding.may_jump(equation, are_rounded):
            self.is_in_doubt = True
            return _jaxpr.evaluate(equation, *rounding.nudged(operands, are_rounded, self._nudge))
        return _jaxpr.evaluate(equation, *operands)

    def _follow(
        self, equation: Equation, operands: list[Value], inner: object
    ) -> list[Value] | None:
        """None if there is no rule, so that it must be treated as dense."""
        match inner:
            case _jaxpr.Cond():
                return self._follow_cond(inner)
            case _jaxpr.While():
                return loops.follow_while(self, inner)
            case _jaxpr.Scan():
                return loops.follow_scan(self, equation, inner)
            case _jaxpr.LinearSolve():
                return self.run(inner.programs["solve"], *inner.fixed["solve"], *inner.b)
        found = rules.apply(equation, operands)
        return None if found is None else _values(equation, found)

    def _follow_cond(self, cond: _jaxpr.Cond[Value]) -> list[Value]:
        if (index := cond.index.constant) and index.is_exact:
            chosen = min(max(int(index.get()), 0), len(cond.branches) - 1)
            return self.run(cond.branches[chosen], *cond.operands)
        results = [self.run(branch, *cond.operands) for branch in cond.branches]
        return [functools.reduce(unite, each) for each in zip(*results, strict=True)]
