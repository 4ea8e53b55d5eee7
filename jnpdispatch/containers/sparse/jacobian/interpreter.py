"""Following dependence through a program, its calls, its branches and its loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy

from jnpdispatch import extend

from . import relations, rules
from .values import Constant, Value, evaluate

_MOST_STEPS = 2048  # of a scan that is followed one step at a time
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}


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


class Interpreter:
    """``read`` is told of each constant of the program whose value is used."""

    def __init__(self, read: Callable[[Any], None]) -> None:
        self._read = read
        self._dense: list[str] = []  # the primitives that had no rule

    def _given(self, x: Any, aval: Any) -> Value:
        if isinstance(x, jax.core.Tracer):
            return Value(aval.shape)

        def get() -> Any:
            self._read(x)
            return x

        is_exact = not jax.dtypes.issubdtype(aval.dtype, numpy.inexact)
        return Value(aval.shape, constant=Constant(get, is_exact=is_exact))

    def run(self, program: Any, *operands: Value) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values = {var: self._given(x, var.aval) for var, x in constants}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def variables(atoms: Sequence[Any]) -> list[Any]:
            return [x for x in atoms if not isinstance(x, jax.extend.core.Literal)]

        def look_up(x: Any) -> Value:
            is_literal = isinstance(x, jax.extend.core.Literal)
            return self._given(x.val, x.aval) if is_literal else values[x]

        needed, steps = set(variables(jaxpr.outvars)), []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                last_used = set(variables(equation.invars)) - needed
                steps.append((equation, last_used))
                needed |= last_used
        for equation, last_used in reversed(steps):
            results = self._step(equation, list(map(look_up, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
            for var in last_used:
                del values[var]
        return list(map(look_up, jaxpr.outvars))

    def _step(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, shapes = (
            equation.primitive.name,
            [getattr(x.aval, "shape", ()) for x in equation.outvars],
        )
        if _CALLS.get(name) in equation.params:
            return self.run(equation.params[_CALLS[name]], *operands)
        if all(x.depends is None for x in operands):
            constants = [x.constant for x in operands if x.constant]
            if (
                len(constants) < len(operands)
                or equation.effects
                or "callback" in str(equation.primitive)
            ):
                return list(map(Value, shapes))
            results = Constant(functools.partial(self._evaluate, equation), constants)
            return [Value(shape, constant=results.item(i)) for i, shape in enumerate(shapes)]
        try:
            if follow := getattr(self, f"_follow_{name}", None):
                return follow(operands, **equation.params)  # type: ignore[no-any-return]
            is_empty = any(0 in shape for shape in shapes) and len(shapes) == 1
            found = (
                [None] if is_empty else rules.RULES.get(name, lambda *_: None)(equation, *operands)
            )
            if found is None:
                self._dense.append(name)
                found = rules.dense(equation, *operands)
        except relations.TooLarge:
            unknown = ", ".join(dict.fromkeys(self._dense))
            raise extend.DispatchError(
                f"np.sparse.jacobian: at the primitive {name}, the pattern passes "
                f"{relations.MOST_ENTRIES:,} entries."
                + (f" These were treated as dense: {unknown}." if unknown else "")
                + " If the Jacobian is sparse, pass pattern=. If not, use jax.jvp or jax.jacfwd."
            ) from None
        return [
            Value(shape, x if x is not None and x.nnz else None)
            for shape, x in zip(shapes, found, strict=True)
        ]

    def _evaluate(self, equation: Any, *operands: Any) -> list[Any]:
        self._read(equation)
        return evaluate(equation, *operands)

    def _follow_cond(self, operands: list[Value], branches: Any, **_: Any) -> list[Value]:
        which, *given = operands
        if which.constant and which.constant.is_exact:
            return self.run(branches[int(numpy.clip(which.known(), 0, len(branches) - 1))], *given)  # type: ignore[arg-type]
        results = [self.run(branch, *given) for branch in branches]
        return [functools.reduce(_unite, each) for each in zip(*results, strict=True)]

    def _follow_custom_linear_solve(
        self, operands: list[Value], const_lengths: Any, jaxprs: Any
    ) -> list[Value]:
        start = const_lengths.matvec + const_lengths.vecmat
        used = operands[start : start + const_lengths.solve] + operands[sum(const_lengths) :]
        return self.run(jaxprs.solve, *used)

    def _settle(
        self, step: Callable[..., list[Value]], carry: list[Value], most: float
    ) -> list[Value]:
        """What the carry may depend on after any number of steps, up to ``most``."""
        carry, before = [Value(x.shape, x.depends) for x in carry], -1
        while most and before != (before := _entries(carry)):
            carry, most = list(map(_unite, carry, step(*carry))), most - 1
        return carry

    def _follow_while(
        self, operands: list[Value], body_jaxpr: Any, body_nconsts: int, cond_nconsts: int, **_: Any
    ) -> list[Value]:
        given = operands[cond_nconsts:]
        step = functools.partial(self.run, body_jaxpr, *given[:body_nconsts])
        return self._settle(step, given[body_nconsts:], numpy.inf)

    def _follow_scan(
        self, operands: list[Value], jaxpr: Any, length: int, reverse: bool, **params: Any
    ) -> list[Value]:
        first, count = params["num_consts"], params["num_carry"]
        fixed, carry, xs = operands[:first], operands[first:][:count], operands[first + count :]
        shapes = [(length, *x.shape) for x in jaxpr.out_avals[count:]]
        if length > _MOST_STEPS:
            return self._long_scan(jaxpr, length, fixed, carry, xs)
        steps = []
        for index in range(length)[:: -1 if reverse else 1]:
            results = self.run(jaxpr, *fixed, *carry, *(_row(x, index) for x in xs))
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
        carry = self._settle(lambda *carry: self.run(body, *fixed, *carry, *rows), carry, length)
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
