"""Constants that the compiled program may round in another way than detection does.

XLA fuses and reorders arithmetic, so an index such as ``floor(0.7 * i + 0.3)`` can be off by one.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy

from jnpdispatch._jaxpr import Equation, within

_ULPS = 4
_TO_WHOLE_NUMBERS = {"ceil", "floor", "round", "sign"}
_WITHOUT_ARITHMETIC = """abs broadcast_in_dim clamp concatenate convert_element_type copy
    dynamic_slice gather iota max min neg pad reshape rev select_n slice split squeeze stack
    stop_gradient transpose unstack"""


def _is_real(variable: Any) -> bool:
    return bool(jnp.issubdtype(getattr(variable.aval, "dtype", bool), numpy.floating))


def rounds(equation: Equation, are_rounded: Sequence[bool]) -> bool:
    """Whether the last bits of its results are in doubt, given those of its operands."""
    name = equation.primitive.name
    if name in _TO_WHOLE_NUMBERS or not any(map(_is_real, equation.outvars)):
        return False
    return any(are_rounded) or name not in _WITHOUT_ARITHMETIC.split()


def may_jump(equation: Equation, are_rounded: Sequence[bool]) -> bool:
    """Whether a last bit can change its results by much."""
    _, *inner = equations = list(within(equation))
    return bool(inner or any(are_rounded)) and any(
        x.primitive.name in {*_TO_WHOLE_NUMBERS, "rem"} or not all(map(_is_real, x.outvars))
        for x in equations
        if any(map(_is_real, x.invars))
    )


def nudged(operands: Sequence[Any], are_rounded: Sequence[bool], sign: int) -> list[Any]:
    """With the first one that is in doubt a little larger or smaller."""
    operands = list(operands)
    if sign and any(are_rounded):
        x = jnp.asarray(operands[first := are_rounded.index(True)])
        if jnp.issubdtype(x.dtype, jnp.floating):
            operands[first] = x * (1 + sign * _ULPS * float(jnp.finfo(x.dtype).eps))
    return operands
