"""Questions about a traced program, and running one of its equations."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.extend.core

# The primitives that only run a program, and the parameter that holds it.
CALLS = {
    **dict.fromkeys(["jit", "pjit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(
        ["closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"
    ),
}
_WITH_DERIVATIVE_RULES = "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"


def is_program(x: Any) -> bool:
    return isinstance(x, jax.extend.core.ClosedJaxpr | jax.extend.core.Jaxpr)


def shapes_of(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(x.aval, "shape", ())) for x in variables]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried.

    Versions of JAX count the groups in different ways, but only xs and ys gain an axis.
    """
    body = equation.params["jaxpr"].jaxpr
    carried = sum(map(operator.eq, shapes_of(equation.outvars), shapes_of(body.outvars)))
    unmapped = sum(map(operator.eq, shapes_of(equation.invars), shapes_of(body.invars)))
    return unmapped - carried, carried


def live_equations(jaxpr: Any, keeps_effects: bool) -> list[tuple[Any, set[Any]]]:
    """The equations that the results need, each with the variables that no later one reads."""

    def variables(atoms: Sequence[Any]) -> set[Any]:
        return {x for x in atoms if not isinstance(x, jax.extend.core.Literal)}

    needed, found = variables(jaxpr.outvars), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars) or (keeps_effects and equation.effects):
            last_used = variables(equation.invars) - needed
            found.append((equation, last_used))
            needed |= last_used
    return found[::-1]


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


@functools.cache
def _empty_program() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr


def evaluate(equation: Any, *operands: Any) -> list[Any]:
    """Run one equation on plain operands."""
    fresh = [jax.extend.core.Var(x.aval) for x in equation.invars]
    alone = equation.replace(invars=fresh)
    jaxpr = _empty_program().replace(invars=fresh, outvars=list(alone.outvars), eqns=[alone])
    return list(jax.extend.core.jaxpr_as_fun(jax.extend.core.ClosedJaxpr(jaxpr, ()))(*operands))
