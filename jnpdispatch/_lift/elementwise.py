"""Replaying an elementwise step, so that its dense operands cost no more than they hold."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy

from .. import extend
from ..extend import namespace as np
from . import primitives
from .densify import as_call, unreported
from .pending import MOST_STEPS, Pending, compact, held, is_uniform, is_zero, known
from .sampling import as_sparse, has_entries, has_sparse, sample
from .step import Step

# The operands at whose zeros a primitive is zero.
_ABSORBING = {"mul": (0, 1), "and": (0, 1), "div": (0,), "rem": (0,)}


def small(x: Any) -> Any:
    """The least that broadcasts to an operand. A known number is Python's, as rules expect."""
    if is_uniform(x):
        number = known(x).reshape(())[()]
        is_wide = isinstance(number, numpy.integer) and not -(2**31) <= int(number) < 2**31
        return number if is_wide else number.item()
    if not isinstance(x, Pending):
        return x
    return jnp.reshape(compact(x), ()) if math.prod(x.core) == 1 else compact(x)


def _is_full(x: Any, shape: tuple[int, ...]) -> bool:
    """Whether computing it would take as much memory as the dense result."""
    return isinstance(x, Pending) and x.core == shape and x.held < x.size


def _support(step: Step, operands: Sequence[Any]) -> Any:
    """A sparse array, outside whose pattern no waiting operand has a say in the result."""
    shape = step.avals[0].shape
    is_sparse = [has_entries(x) and x.shape == shape for x in operands]
    if step.name == "div" and jnp.issubdtype(step.avals[0].dtype, jnp.integer):
        return None  # no rule keeps its zeros, and XLA's 0 / 0 is -1
    if step.name != "select_n":
        return next((operands[i] for i in _ABSORBING.get(step.name, ()) if is_sparse[i]), None)
    cases = [x for x, sparse in zip(operands[1:], is_sparse[1:], strict=True) if sparse]
    if cases and len(cases) + sum(map(is_zero, operands[1:])) == len(operands) - 1:
        return cases[0] if len(cases) == 1 else functools.reduce(np.add, map(np.zeros_like, cases))
    return operands[0] if is_sparse[0] and (is_sparse[1] or is_zero(operands[1])) else None


def may_wait(step: Step, operands: Sequence[Any]) -> bool:
    """Whether a later step could still read the result at a sparse array's entries alone."""
    shape, size = step.avals[0].shape, math.prod(step.avals[0].shape)

    def suits(x: Any) -> bool:
        if extend.is_container(x):
            return has_entries(x) and x.shape == shape
        return held(x) < size and not (getattr(x, "has_container", False) and x.shape != shape)

    steps = sum(x.steps for x in operands if isinstance(x, Pending))
    return steps < MOST_STEPS and all(map(suits, operands))


def elementwise(step: Step, operands: Sequence[Any], is_urgent: bool) -> Any:
    """The result, where a container is among the operands. A dense one waits if it can."""
    shape, given = step.avals[0].shape, operands
    if (like := _support(step, operands)) is not None and any(_is_full(x, shape) for x in operands):
        operands = [sample(x, like) if _is_full(x, shape) else x for x in operands]
        if step.name in ("div", "rem"):  # the divisor's other elements are left out, and not zero
            return like.map(lambda *values: primitives.on_elements(step, values), operands[1])
    elif has_sparse(operands):
        found = list(map(as_sparse, operands))
        if any(new is not old for new, old in zip(found, operands, strict=True)):
            return elementwise(step, found, is_urgent)
    waits = not is_urgent and may_wait(step, given)
    for x in operands:
        if _is_full(x, shape):
            if waits:
                return Pending(step, given)
            as_call(list(filter(extend.is_container, operands))).check_dense(shape, x.dtype)
    operands = list(map(small, operands))
    if not waits:
        return primitives.through_table(step, operands)
    try:
        with unreported("raise"):
            return primitives.through_table(step, operands)
    except extend.DensifyError:
        return Pending(step, given)
