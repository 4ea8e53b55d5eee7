"""Proving from its program that a function is linear, whatever arrays it closes over.

A function with no such proof may still be linear. It then has to be tried on its real arrays.
"""

import enum
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import _jaxpr
from jnpdispatch._jaxpr import Closure, Equation, Program

from . import correlation, opaque


class Kind(enum.Enum):
    """How a variable depends on the function's operand."""

    ZERO = enum.auto()
    FIXED = enum.auto()  # not at all
    LINEAR = enum.auto()
    UNKNOWN = enum.auto()


# For each primitive, the operands in which it is linear together. Its others must be fixed.
_LINEAR_IN = {
    name: operands
    for names, operands in [
        (
            """add add_any sub neg concatenate stack unstack split pad reshape transpose squeeze
            broadcast_in_dim tile slice rev reduce_sum reduce_window_sum cumsum fft copy complex
            real imag conj convert_element_type device_put reshard sharding_constraint name
            optimization_barrier pvary""",
            slice(None),
        ),
        (f"div gather dynamic_slice {opaque.NAME}", slice(1)),
        ("select_n triangular_solve", slice(1, None)),
        ("dynamic_update_slice", slice(2)),
        ("scatter scatter-add scatter-sub", slice(0, 3, 2)),
    ]
    for name in names.split()
}
_LINEAR_IN_EACH = frozenset(
    {"mul", "dot_general", "conv_general_dilated", "sparse_product", correlation.NAME}
)
_NOT_OF_COMPLEX = frozenset({"real", "imag", "conj"})  # linear over the real numbers only


def _joined(*kinds: Kind) -> Kind:
    """The kind of a sum of these, or of a choice among them."""
    distinct = set(kinds) - {Kind.ZERO}
    return Kind.UNKNOWN if len(distinct) > 1 else next(iter(distinct), Kind.ZERO)


def _are_fixed(kinds: Sequence[Kind]) -> bool:
    return set(kinds) <= {Kind.ZERO, Kind.FIXED}


def _constant(value: jax.typing.ArrayLike, _: object) -> Kind:
    is_known = not isinstance(value, jax.core.Tracer) and jnp.result_type(value).kind in "biufc"
    return Kind.ZERO if is_known and not numpy.asarray(value).any() else Kind.FIXED


def _is_affine_gather(equation: Equation) -> bool:
    fill = equation.params.get("fill_value") or 0
    return equation.primitive.name == "gather" and fill != 0 and not numpy.isnan(fill)


def _of_primitive(equation: Equation, operands: list[Kind], is_complex: bool) -> Kind:
    name, results = equation.primitive.name, _jaxpr.types_of(equation.outvars)
    fallback = Kind.FIXED if _are_fixed(operands) else Kind.UNKNOWN
    if not (_jaxpr.is_understood(equation) or name == opaque.NAME):
        return fallback
    if name in _LINEAR_IN_EACH:
        moving = [kind for kind in operands if not _are_fixed([kind])]
        return Kind.LINEAR if moving == [Kind.LINEAR] else fallback
    if name not in _LINEAR_IN or _is_affine_gather(equation):
        return fallback
    others = operands.copy()
    del others[_LINEAR_IN[name]]
    found = _joined(*operands[_LINEAR_IN[name]]) if _are_fixed(others) else Kind.UNKNOWN
    wanted = jnp.complexfloating if is_complex else jnp.inexact
    is_rounded = not all(jnp.issubdtype(x.dtype, wanted) for x in results)
    if found is Kind.LINEAR and (is_rounded or (is_complex and name in _NOT_OF_COMPLEX)):
        return Kind.UNKNOWN
    return found


def _settled(carry: list[Kind], step: Callable[[list[Kind]], list[Kind]]) -> list[Kind]:
    """The kinds of a loop's carry, after any number of steps."""
    while (after := list(map(_joined, carry, step(carry)))) != carry:
        carry = after
    return carry


def _run(program: Program, operands: Sequence[Kind], is_complex: bool) -> list[Kind]:
    run = functools.partial(_run, is_complex=is_complex)

    def step(equation: Equation, kinds: list[Kind]) -> list[Kind]:
        count = len(equation.outvars)
        match _jaxpr.nested(equation, kinds):
            case _jaxpr.Called(inner, given):
                return run(inner, given)
            case _jaxpr.Cond(branches, index, given) if _are_fixed([index]):
                return list(map(_joined, *(run(branch, given) for branch in branches)))
            case _jaxpr.While(test, body, tested, fixed, carry):
                carry = _settled(carry, lambda now: run(body, fixed + now))
                return carry if _are_fixed(run(test, tested + carry)) else [Kind.UNKNOWN] * count
            case _jaxpr.Scan(body, _, _, fixed, carry, xs):
                carry = _settled(carry, lambda now: run(body, fixed + now + xs)[: len(now)])
                return carry + run(body, fixed + carry + xs)[len(carry) :]
            case _jaxpr.LinearSolve(_, held, b) if len(b) == count:
                if all(map(_are_fixed, held.values())):
                    return [_joined(*b)] * count
        return [_of_primitive(equation, kinds, is_complex)] * count

    return _jaxpr.walk(program, operands, step, _constant, keeps_effects=False)


def is_linear(f: Closure) -> bool:
    """Whether every step on the way from the operand to the result is a linear one."""
    operands = [*(Kind.FIXED for _ in f.constants), Kind.LINEAR]
    (result,) = _run(f.program, operands, jnp.iscomplexobj(f.operand))
    return result in (Kind.LINEAR, Kind.ZERO)
