"""Elementwise functions: find where the result can be nonzero, and evaluate only there."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import vanishing
from ..assembly import is_host_scalar, is_host_zero
from ..coordinates import Shape
from . import assembly, entrywise
from . import slots as kernels
from .array import DynamicArray, as_dynamic, is_dynamic
from .pytree import rule
from .slots import Parts, Slots, kernel


def _is_whole(x: Any, shape: Shape) -> bool:
    return extend.is_container(x) and np.shape(x)[-2:] == shape[-2:]


def _unified(call: Call) -> Call | None:
    """With each sparse matrix as a ``DynamicArray``, and each sparse row or column dense."""
    shape = vanishing.result_shape(call)
    if not any(is_dynamic(x) and _is_whole(x, shape) for x in call.operands):
        return None

    def unify(x: Any) -> Any:
        if _is_whole(x, shape):
            return as_dynamic(x, str(call))
        return np.to_dense(x) if extend.is_container(x) else x

    return call.with_operands(map(unify, call.operands))


@kernel("terms", "capacity")
def _support(
    operands: Sequence[Parts], terms: vanishing.Terms, capacity: int
) -> tuple[Slots, list[Any]]:
    slots, targets = kernels.unite([x.coords for x, _ in operands], operands[0][0].shape)
    if capacity < slots.capacity:
        has = [kernels.collect(jnp.ones(at.shape, bool), at, slots.capacity) for at in targets]
        reached = [functools.reduce(operator.and_, [has[i] for i in term]) for term in terms]
        slots, moved = kernels.select(
            slots, functools.reduce(operator.or_, reached, False), capacity
        )
        targets = [kernels.take(moved + 1, at) - 1 for at in targets]  # -1 for an unused slot
    pairs = zip(operands, targets, strict=True)
    return slots, [kernels.collect(values, at, slots.capacity) for (_, values), at in pairs]


def _on_support(matrices: Sequence[DynamicArray], terms: vanishing.Terms) -> Parts:
    operands = [x._unsorted() for x in matrices]
    first = operands[0][0]
    if terms and all(first.is_same(slots) for slots, _ in operands):
        return first, [values for _, values in operands]
    capacity = sum(min(matrices[i].capacity for i in term) for term in terms)
    capacity = assembly.checked_capacity(capacity, "A sum of DynamicArrays")
    found: Parts = _support(operands, tuple(map(tuple, terms)), capacity)
    return found


def values_on(slots: Slots, x: Any, who: str) -> Any:
    """The elements of an operand of any type, at a pattern's positions."""
    if not _is_whole(x, slots.shape):
        return kernels.sample(slots, np.to_dense(x))
    other, values = as_dynamic(x, who)._unsorted()
    return values if other.is_same(slots) else kernels.look_up(other, values, slots.coords)


def _evaluate(call: Call, terms: vanishing.Terms) -> Any:
    if jax.config.jax_numpy_rank_promotion != "allow":  # type: ignore[attr-defined]
        call.abstract()  # only that sees the operands' ranks
    slots, stored = _on_support(list(filter(is_dynamic, call.operands)), terms)
    rest = iter(stored)
    arrays = [
        next(rest) if is_dynamic(x) else kernels.sample(slots, np.to_dense(x))
        for x in call.operands
        if not is_host_scalar(x)
    ]
    rest = iter(entrywise.filled(slots, arrays))
    results = call.apply([x if is_host_scalar(x) else next(rest) for x in call.operands])
    return jax.tree.map(lambda x: DynamicArray._new(slots, kernels.used(slots, x)), results)


def _as_dense_division(call: Call) -> Any:
    """Leave the call to the densify policy, which makes only the ``DynamicArray`` operands dense.

    So a numerator of another type is converted first. Over a dense divisor it would stay sparse.
    """
    top, bottom = call.operands
    if is_dynamic(top):
        return NotImplemented
    return call.apply(
        [as_dynamic(top, str(call)) if np.ndim(top) > 1 else np.to_dense(top), bottom]
    )


@rule(
    extend.ELEMENTWISE,
    note="sparse when zeros stay zeros, judging by the function and its Python scalars.",
)
def elementwise(call: Call) -> Any:
    if vanishing.divides_by_gaps(call):
        return _as_dense_division(call)
    unified = _unified(call) if call.name != "select" else None
    if unified is None or not vanishing.keeps_zero(unified, is_dynamic):
        return NotImplemented
    if call.kwargs.get("device") is not None:
        return jax.device_put(call.apply(device=None), call.options.device)
    return _evaluate(unified, vanishing.terms(unified, is_dynamic))


@rule("where", note="sparse when the result is zero outside the operands' patterns.")
def where(call: Call) -> Any:
    unified = _unified(call) if len(call.operands) == 3 else None
    if unified is None or (terms := vanishing.choice_terms(unified, is_dynamic)) is None:
        return NotImplemented
    return _evaluate(unified, terms)


@rule("zeros_like", "empty_like", "full_like", note="zeros keep the pattern.")
def zeros_like(call: Call) -> Any:
    x, fill = call.operands[0], call.get("fill_value", 0)
    if not (is_dynamic(x) and is_host_zero(fill) and call.uses_only("dtype", "shape", "device")):
        return NotImplemented
    result, (slots, values) = call.with_arguments(device=None).abstract(), x._unsorted()
    if call.options.shape is None:
        made = DynamicArray._new(slots, jnp.zeros_like(values, result.dtype))
    elif result.ndim >= 2:
        coords = [numpy.zeros(0, int)] * result.ndim
        empty = numpy.zeros(0, result.dtype)
        made = DynamicArray._new(*assembly.from_host(empty, coords, result.shape, 0, str(call)))
    else:
        return jnp.zeros(result.shape, result.dtype, device=call.options.device)
    return made if call.options.device is None else jax.device_put(made, call.options.device)
