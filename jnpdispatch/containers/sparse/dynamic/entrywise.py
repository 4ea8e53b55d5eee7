"""Calling a function on stored values, so that the unused slots cannot spoil any result."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from jnpdispatch import extend

from ..kernels import checks
from . import slot_axis
from . import slots as kernels
from .slots import Parts, Slots, kernel

_WHO = "DynamicArray.map"
_DIFFERENT = f"{_WHO}: the arrays must have one pattern"
_REMEDY = "Put one on the other's with np.sparse.extract, or use an elementwise function."


@jax.custom_jvp  # not stop_gradient, which JAX cannot transpose where x is itself a tangent
def _fill(mask: jax.Array, x: jax.Array) -> jax.Array:
    first = jnp.where(mask[..., :1], x[..., :1], jnp.ones_like(x[..., :1]))
    return jnp.where(mask, x, first)


_fill.defjvps(None, lambda tangent, _, mask, x: jnp.where(mask, tangent, 0))


@kernel()
def filled(slots: Slots, operands: Sequence[Any]) -> list[jax.Array]:
    """Operands of one shape, whose unused slots repeat the first entry, or are one if none is used.

    A function is finite there if it is at that entry. At a zero it might not be, and then a zero
    cotangent would give its other arguments NaN.
    """
    mask = slots.mask
    shape = jnp.broadcast_shapes(mask.shape, *(x.shape for x in operands))

    return [_fill(mask, jnp.broadcast_to(x, shape)) for x in operands]


def _check_by_slot(program: Any, capacity: int) -> None:
    if capacity < 2:
        return
    try:
        (axis,) = slot_axis.follow(program, [x.ndim - 1 for x in program.in_avals])
    except slot_axis.Combines as error:
        step = error.args[0]
    else:
        shape = program.out_avals[0].shape
        if axis in (None, len(shape) - 1) or shape[-1] != capacity:  # the caller names a bad shape
            return
        step = "transpose"
    raise extend.DispatchError(
        f"{_WHO}: the function combines or reorders the values, with {step}, and so would see the "
        "unused slots. Use A.values, A.mask and A.with_values, or reduce A itself."
    )


@kernel()
def _differences(slots: Slots, other: Slots) -> jax.Array:
    (rows, columns), (other_rows, other_columns) = slots.coords, other.coords
    differs = (rows != other_rows) | (columns != other_columns)
    count = differs.sum(-1, jnp.int32, keepdims=True) + jnp.maximum(other.count - slots.capacity, 0)
    return checks.finding(count > 0, count)


def apply(f: Callable[..., Any], slots: Slots, values: Any, others: Sequence[Parts]) -> Parts:
    operands, found = [values], []
    for other, theirs in others:
        if other.shape != slots.shape:
            raise ValueError(f"{_DIFFERENT}, but have the shapes {slots.shape} and {other.shape}.")
        if not other.is_same(slots):
            other, theirs = kernels.resized(other, theirs, slots.capacity)
            found.append(_differences(slots, other))
        operands.append(theirs)
    given = [x[..., 0, :] for x in filled(slots, operands)]
    program = jax.make_jaxpr(lambda *given: jnp.asarray(f(*given)))(*given)
    _check_by_slot(program, slots.capacity)
    (result,) = jax.extend.core.jaxpr_as_fun(program)(*given)
    if result.shape[-1:] != (slots.capacity,):
        raise ValueError(
            f"{_WHO}: the function must keep the last axis of the values, {given[0].shape}, but "
            f"gave the shape {result.shape}."
        )
    parts = slots, kernels.used(slots, result[..., None, :])
    problem = checks.Problem(ValueError, f"{_DIFFERENT}, but {{}} of their slots differ. {_REMEDY}")
    for finding in found:
        parts = kernels.checked(*parts, {problem: finding})
    return parts
