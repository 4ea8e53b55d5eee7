"""Questions about a traced program, and running one of its equations."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core

_WITH_DERIVATIVE_RULES = "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"


def is_program(x: Any) -> bool:
    return isinstance(x, jax.extend.core.ClosedJaxpr | jax.extend.core.Jaxpr)


def is_function(x: Any) -> bool:
    return (callable(x) or hasattr(x, "call_wrapped")) and not isinstance(x, type)


def _parameters(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list):
        for item in x:
            yield from _parameters(item)
    else:
        yield x


def within(equation: Any) -> Iterator[Any]:
    """An equation, and those of the programs that it holds."""
    yield equation
    for program in filter(is_program, _parameters(list(equation.params.values()))):
        for inner in program.eqns:
            yield from within(inner)


def lacks_forward_mode(derivative: Any) -> bool:
    """``jax.custom_vjp`` leaves an equation that can be transposed, but not run."""
    return any(x.primitive.name == "custom_lin" for top in derivative.eqns for x in within(top))


def is_repeatable(equation: Any) -> bool:
    """Whether its text and its operands settle its results, wherever and whenever it runs."""

    def is_settled(x: Any) -> bool:
        name = x.primitive.name
        calls_out = name not in _WITH_DERIVATIVE_RULES and any(map(is_function, x.params.values()))
        asks_where = "axis_name" in x.params or not (x.invars or name in ("iota", "jit"))
        is_collective = any(isinstance(axis, str) for axis in _parameters(x.params.get("axes")))
        return not (x.effects or calls_out or asks_where or is_collective or name == "rng_uniform")

    return all(map(is_settled, within(equation)))


def evaluate(equation: Any, *operands: Any) -> list[Any]:
    """Run one equation on concrete operands."""
    fresh = [jax.extend.core.Var(x.aval) for x in equation.invars]
    alone = equation.replace(invars=fresh)
    jaxpr = jax.make_jaxpr(lambda: ())().jaxpr
    jaxpr = jaxpr.replace(invars=fresh, outvars=list(alone.outvars), eqns=[alone])
    return list(jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(jaxpr, ()))(*operands))
