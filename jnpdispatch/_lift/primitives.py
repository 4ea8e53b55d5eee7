"""The elementwise primitives, and the functions of ours that mean the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import extend
from .._catalog import CATALOG
from ..extend import namespace as np
from .step import Step


def _pairs(text: str) -> dict[str, str]:
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in text.split()}


# primitive=function, or one name for both. Integer div truncates, and jnp guards an integer rem.
_FUNCTIONS = _pairs("""
    abs neg=negative sign floor ceil sqrt cbrt square exp exp2 expm1 log log2 log1p real imag conj
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh is_finite=isfinite not=invert
    add add_any=add sub=subtract mul=multiply div=divide rem=fmod pow=power atan2 nextafter
    max=maximum min=minimum and=bitwise_and or=bitwise_or xor=bitwise_xor
    eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal
""")
_INEXACT_ONLY = ("div", "rem")

# Rules for the whole family still apply to these, which run as the primitives that they are.
_NAMELESS = """
    rsqrt logistic erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e round reduce_precision
    clamp complex clz population_count shift_left shift_right_arithmetic shift_right_logical
    one_minus_square
"""
_SPECIAL = {"select_n": "where", "integer_pow": "power", "convert_element_type": "astype"}
ELEMENTWISE = frozenset({*_FUNCTIONS, *_NAMELESS.split(), *_SPECIAL})

# The function that each primitive becomes, by its name in the catalog.
FUNCTIONS = _SPECIAL | {
    primitive: CATALOG[name].name for primitive, name in _FUNCTIONS.items() if name in CATALOG
}


def is_elementwise(step: Step) -> bool:
    avals = [*step.operand_avals, *step.avals]
    return (
        step.name in ELEMENTWISE
        and step.is_understood
        and not any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in avals)
    )


def _signature(step: Step) -> tuple[Any, ...]:
    params = {name: x for name, x in step.params.items() if not name.endswith("sharding")}
    params |= dict.fromkeys(step.params.keys() - params.keys())  # those are for the full shape
    dtypes = tuple(x.dtype for x in step.operand_avals)
    return step.equation.primitive, tuple(params.items()), dtypes


def _bound(signature: tuple[Any, ...], operands: Sequence[Any]) -> Any:
    primitive, params, dtypes = signature
    arrays = jnp.broadcast_arrays(*map(jnp.asarray, operands, dtypes))
    return primitive.bind(*arrays, **dict(params))


def on_elements(step: Step, operands: Sequence[Any]) -> Any:
    """An elementwise step on plain arrays of any shapes that broadcast."""
    return _bound(_signature(step), operands)


@functools.lru_cache(256)
def _as_function(signature: tuple[Any, ...]) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        return _bound(signature, operands)

    function.__qualname__ = f"lax.{signature[0].name}"
    made: Callable[..., Any] = extend.dispatchable(
        function, family=extend.ELEMENTWISE, operands=("operands",)
    )
    return made


def through_table(step: Step, operands: Sequence[Any]) -> Any:
    """An elementwise step as the function that the containers have rules for."""
    name, first = step.name, step.operand_avals[0].dtype
    if name == "select_n" and first == bool and len(operands) == 3:
        condition, otherwise, chosen = operands
        return np.where(condition, chosen, otherwise)
    if name == "integer_pow":
        return np.power(operands[0], step.params["y"])
    if name == "convert_element_type" and not jnp.issubdtype(first, jnp.complexfloating):
        return np.astype(operands[0], step.params["new_dtype"])
    if name in _FUNCTIONS and (name not in _INEXACT_ONLY or jnp.issubdtype(first, jnp.inexact)):
        return getattr(np, _FUNCTIONS[name])(*operands)
    return _as_function(_signature(step))(*operands)
