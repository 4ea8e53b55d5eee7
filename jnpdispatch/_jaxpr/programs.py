"""Walking over a traced program, and running one of its equations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

T = TypeVar("T")
Equation: TypeAlias = JaxprEqn
Program: TypeAlias = ClosedJaxpr | Jaxpr


def is_program(x: object) -> bool:
    return isinstance(x, ClosedJaxpr | Jaxpr)


def is_function(x: object) -> bool:
    return (callable(x) or hasattr(x, "call_wrapped")) and not isinstance(x, type)


def opened(program: Program) -> Jaxpr:
    return cast(Jaxpr, getattr(program, "jaxpr", program))


def types_of(variables: Sequence[Any]) -> list[Any]:
    """Their abstract values, which for arrays have a shape and a dtype."""
    return [x.aval for x in variables]


def shapes_of(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(x.aval, "shape", ())) for x in variables]


def live_equations(program: Program, keeps_effects: bool) -> list[tuple[Equation, set[Var]]]:
    """The equations that the results need, each with the variables that no later one reads."""

    def variables(atoms: Sequence[Any]) -> set[Var]:
        return {x for x in atoms if not isinstance(x, Literal)}

    jaxpr = opened(program)
    needed, found = variables(jaxpr.outvars), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars) or (keeps_effects and equation.effects):
            last_used = variables(equation.invars) - needed
            found.append((equation, last_used))
            needed |= last_used
    return found[::-1]


def walk(
    program: Program,
    operands: Sequence[T],
    step: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T] = lambda value, _: value,
    keeps_effects: bool = True,
) -> list[T]:
    """Run a program on values of any kind, and let go of each after its last use.

    Args:
      program: what to run. Equations that no result needs are left out.
      operands: a value for each of its arguments.
      step: gives an equation's results, from the equation and its operands.
      constant: gives the value for a constant of the program, from that and its type.
      keeps_effects: whether an equation with an effect counts as needed.
    """
    jaxpr = opened(program)
    constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
    values = {var: constant(x, var.aval) for var, x in constants}
    values.update(zip(jaxpr.invars, operands, strict=True))

    def look_up(x: Any) -> T:
        return constant(x.val, x.aval) if isinstance(x, Literal) else values[x]

    for equation, last_used in live_equations(jaxpr, keeps_effects):
        results = step(equation, list(map(look_up, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
        for var in last_used:
            del values[var]
    return list(map(look_up, jaxpr.outvars))


def _programs(x: object) -> Iterator[Any]:
    if isinstance(x, tuple | list):
        for item in x:
            yield from _programs(item)
    elif is_program(x):
        yield x


def within(*equations: Equation) -> Iterator[Equation]:
    """These equations, and those of the programs that they hold."""
    for equation in equations:
        yield equation
        for program in _programs(list(equation.params.values())):
            yield from within(*program.eqns)


@functools.cache
def _empty_program() -> Jaxpr:
    return opened(jax.make_jaxpr(lambda: ())())


def evaluate(equation: Equation, *operands: Any) -> list[Any]:
    """Run one equation on plain operands."""
    fresh: list[Any] = [Var(x.aval) for x in equation.invars]
    alone = equation.replace(invars=fresh)
    jaxpr = _empty_program().replace(invars=fresh, outvars=list(alone.outvars), eqns=[alone])
    return list(jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))(*operands))
