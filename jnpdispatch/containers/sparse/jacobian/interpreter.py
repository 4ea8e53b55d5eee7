"""Following dependence through a program, its calls, its branches and its loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy

from jnpdispatch import extend

from . import relations, rounding, rules
from .programs import (
    CALLS,
    evaluate,
    is_program,
    is_repeatable,
    live_equations,
    scan_counts,
    shapes_of,
)
from .values import Constant, Value

_MOST_STEPS = 2048  # of a scan that is followed one step at a time
_MOST_ROUNDS = 64  # of any other loop, before its carry is treated as dense


def _unite(a: Value, b: Value) -> Value:
    return Value(a.shape, relations.union([a.depends, b.depends]))


def _entries(values: Sequence[Value]) -> int:
    return sum(x.depends.nnz for x in values if x.depends is not None)


def _row(x: Value, index: int) -> Value:
    size = x.size // x.shape[0]
    depends = None if x.depends is None else x.depends[index * size : (index + 1) * size]
    return Value(x.shape[1:], depends, x.constant and x.constant.item(index))


def _any_row(x: Value) -> Value:
    labels = relations.grouped(x.shape, [0])
    return Value(
        x.shape[1:],
        None if x.depends is None else relations.merge(x.depends, labels, x.size // x.shape[0]),
    )


def _values(equation: Any, found: Sequence[relations.Relation | None]) -> list[Value]:
    return [
        Value(shape, x if x is not None and x.nnz else None)
        for shape, x in zip(shapes_of(equation.outvars), found, strict=True)
    ]


def _fits(program: Any, operands: Sequence[Value]) -> bool:
    return is_program(program) and shapes_of(getattr(program, "jaxpr", program).invars) == [
        x.shape for x in operands
    ]


class Interpreter:
    """``read`` is told of each constant of the program whose value is used.

    ``is_in_doubt`` says that rounding may have decided such a value. ``nudge`` is the sign of the
    direction to round in then.

    A ``_follow`` method returns None if the equation is not as it expects, to be treated as dense.
    """

    def __init__(self, who: str, read: Callable[[Any], None], nudge: int = 0) -> None:
        self._who, self._read, self._nudge = who, read, nudge
        self.is_in_doubt = False
        self._dense: list[str] = []  # the primitives that had no rule

    def _given(self, x: Any, aval: Any) -> Value:
        if isinstance(x, jax.core.Tracer):
            return Value(aval.shape)

        def get() -> Any:
            self._read(x)
            return x

        is_exact = not jnp.issubdtype(aval.dtype, numpy.inexact)
        return Value(aval.shape, constant=Constant(get, is_exact=is_exact))

    def run(self, program: Any, *operands: Value) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values = {var: self._given(x, var.aval) for var, x in constants}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def look_up(x: Any) -> Value:
            is_literal = isinstance(x, jax.extend.core.Literal)
            return self._given(x.val, x.aval) if is_literal else values[x]

        for equation in reversed(jaxpr.eqns):
            if any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars):
                raise extend.DispatchError(
                    f"{self._who}: cannot follow a jax.Ref, which the primitive "
                    f"{equation.primitive.name} takes. Use x.at[...], or pass pattern=."
                )
        for equation, last_used in live_equations(jaxpr, keeps_effects=False):
            results = self._step(equation, list(map(look_up, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
            for var in last_used:
                del values[var]
        return list(map(look_up, jaxpr.outvars))

    def _step(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, shapes = equation.primitive.name, shapes_of(equation.outvars)
        if _fits(called := equation.params.get(CALLS.get(name)), operands):
            return self.run(called, *operands)
        if all(x.depends is None for x in operands):
            constants = [x.constant for x in operands if x.constant]
            if len(constants) < len(operands) or not is_repeatable(equation):
                return list(map(Value, shapes))
            are_rounded = [x.is_rounded for x in constants]
            results = Constant(
                functools.partial(self._evaluate, equation, are_rounded),
                constants,
                is_rounded=rounding.rounds(equation, are_rounded),
            )
            return [Value(shape, constant=results.item(i)) for i, shape in enumerate(shapes)]
        try:
            return self._follow(equation, operands) or self._treat_as_dense(equation, operands)
        except relations.TooLarge:
            unknown = ", ".join(dict.fromkeys(self._dense))
            raise extend.DispatchError(
                f"{self._who}: at the primitive {name}, the pattern passes "
                f"{relations.MOST_ENTRIES:,} entries."
                + (f" These were treated as dense: {unknown}." if unknown else "")
                + " If the Jacobian is sparse, pass pattern=. If not, use jax.jvp or jax.jacfwd."
            ) from None

    def _follow(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        if not rules.is_understood(equation, operands):
            return None
        if follow := getattr(self, f"_follow_{equation.primitive.name}", None):
            results: list[Value] | None = follow(equation, operands)
            return results
        found = rules.apply(equation, operands)
        return None if found is None else _values(equation, found)

    def _treat_as_dense(self, equation: Any, operands: list[Value]) -> list[Value]:
        self._dense.append(equation.primitive.name)
        return _values(equation, rules.dense(operands, shapes_of(equation.outvars)))

    def _evaluate(self, equation: Any, are_rounded: list[bool], *operands: Any) -> list[Any]:
        self._read(equation)
        if rounding.may_jump(equation, are_rounded):
            self.is_in_doubt = True
            return evaluate(equation, *rounding.nudged(operands, are_rounded, self._nudge))
        return evaluate(equation, *operands)

    def _follow_cond(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        (which, *given), branches = operands, equation.params["branches"]
        if not all(_fits(branch, given) for branch in branches):
            return None
        if which.constant and which.constant.is_exact:
            chosen = min(max(int(which.constant.get()), 0), len(branches) - 1)
            return self.run(branches[chosen], *given)
        results = [self.run(branch, *given) for branch in branches]
        return [functools.reduce(_unite, each) for each in zip(*results, strict=True)]

    def _follow_custom_linear_solve(
        self, equation: Any, operands: list[Value]
    ) -> list[Value] | None:
        lengths, solve = equation.params["const_lengths"], equation.params["jaxprs"].solve
        start = lengths.matvec + lengths.vecmat
        used = operands[start : start + lengths.solve] + operands[sum(lengths) :]
        return self.run(solve, *used) if _fits(solve, used) else None

    def _settle(
        self, step: Callable[..., list[Value]], carry: list[Value], name: str
    ) -> list[Value]:
        """What the carry may depend on after any number of steps."""
        carry, before, rounds = [Value(x.shape, x.depends) for x in carry], -1, 0
        while before != (before := _entries(carry)):
            if (rounds := rounds + 1) > _MOST_ROUNDS:  # a stencil spreads by one element a round
                self._dense.append(name)
                carry = [
                    x if x.depends is None else Value(x.shape, *rules.dense([x], [x.shape]))
                    for x in carry
                ]
            carry = list(map(_unite, carry, step(*carry)))
        return carry

    def _follow_while(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        body, test = equation.params["body_jaxpr"], equation.params["cond_jaxpr"]
        first, count = equation.params["cond_nconsts"], equation.params["body_nconsts"]
        tested, fixed, carry = operands[:first], operands[first:][:count], operands[first + count :]
        if not (_fits(body, fixed + carry) and _fits(test, tested + carry)):
            return None
        carry = self._settle(functools.partial(self.run, body, *fixed), carry, "while")
        # An iterative solver stops by the size of the tangent itself.
        return None if _entries(self.run(test, *tested, *carry)) else carry

    def _follow_scan(self, equation: Any, operands: list[Value]) -> list[Value] | None:
        body, length, reverse = map(equation.params.get, ("jaxpr", "length", "reverse"))
        shapes, (first, count) = shapes_of(equation.outvars), scan_counts(equation)
        fixed, carry, xs = operands[:first], operands[first:][:count], operands[first + count :]
        if shapes[:count] != [x.shape for x in carry] or not _fits(
            body, [*fixed, *carry, *(Value(x.shape[1:]) for x in xs)]
        ):
            return None
        are_alike = not carry and not any(x.constant for x in xs)
        if length > (1 if are_alike else _MOST_STEPS):
            return self._long_scan(body, length, fixed, carry, xs)
        steps, shapes = [], shapes[count:]
        for index in range(length)[:: -1 if reverse else 1]:
            results = self.run(body, *fixed, *carry, *(_row(x, index) for x in xs))
            carry = results[:count]
            steps.append(results[count:])
        ys = [[step[i] for step in steps[:: -1 if reverse else 1]] for i in range(len(shapes))]
        stacked = [
            relations.stack([y.depends for y in each], [y.size for y in each]) for each in ys
        ]
        return [*carry, *map(Value, shapes, stacked)]

    def _long_scan(
        self, body: Any, length: int, fixed: list[Value], carry: list[Value], xs: list[Value]
    ) -> list[Value]:
        """The carry may hold anything that it ever holds, but each step sees only its own row."""
        import scipy.sparse

        rows = list(map(_any_row, xs))
        carry = self._settle(lambda *carry: self.run(body, *fixed, *carry, *rows), carry, "scan")
        given = [*fixed, *carry, *(Value(x.shape) for x in rows)]
        ys = []
        for y in self.run(body, *given)[len(carry) :]:
            labels = relations.grouped(shape := (length, *y.shape), [0])
            ys.append(
                Value(shape, None if y.depends is None else relations.pick(y.depends, labels))
            )
        for place, x in enumerate(xs, len(fixed) + len(carry)):
            if x.depends is not None:
                alone = [each._replace(depends=None) for each in given]
                alone[place] = Value(x.shape[1:], relations.identity(x.size // length))
                for i, y in enumerate(self.run(body, *alone)[len(carry) :]):
                    if y.depends is not None:
                        relations.check_size(length * y.depends.nnz)
                        local = scipy.sparse.kron(relations.identity(length), y.depends, "csr")
                        ys[i] = _unite(ys[i], Value((), relations.compose(local, x.depends)))
        return [*carry, *ys]
