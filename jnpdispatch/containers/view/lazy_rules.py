"""Scaling a lazy constant, and other functions that never build it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import constants
from .lazy import LazyArray

rule = functools.partial(extend.rule, LazyArray)


def _is_scalar(x: object) -> bool:
    return not extend.is_container(x) and not np.ndim(x)


def _acts_on_scale(call: Call, x: LazyArray) -> bool:
    """Whether the function of the scaled formula is the formula scaled by the function."""
    # Narrow and unsigned integers wrap, which a later change of dtype would undo.
    wraps = (
        x._source.kind == "arange" and x.dtype.kind in "iu" and x.dtype not in ("int32", "int64")
    )
    if wraps and jax.tree.leaves(call.abstract())[0].dtype != x.dtype:
        return False
    if call.name in ("multiply", "negative", "positive") or (
        call.name == "divide" and call.operands[0] is x
    ):
        return True
    return x._source.kind == "full" or (
        x._source.kind != "arange" and extend.ZERO_PRESERVING_UNARY in call.traits
    )


def are_like_identities(operands: Sequence[Any]) -> bool:
    """Their sum or product stays lazy, so that the routes of a solve still see an identity."""
    are_identities = all(isinstance(x, LazyArray) and x._is_identity for x in operands)
    return are_identities and len({x.shape for x in operands}) == 1


@rule(extend.ELEMENTWISE, note="stays lazy when scaled; a ``full`` acts as its value.")
def elementwise(call: Call) -> Any:
    if call.name == "where" and len(call.operands) == 1:
        return NotImplemented
    arrays = [x for x in call.operands if not _is_scalar(x)]
    x = arrays[0]
    is_sum = call.name in ("add", "subtract") and are_like_identities(call.operands)
    if is_sum or (len(arrays) == 1 and _acts_on_scale(call, x)):
        return jax.tree.map(
            lambda scale: x._of(scale, x._source, x._map), call.map(lambda x: x._scale)
        )
    lazies = [x for x in arrays if isinstance(x, LazyArray)]
    if not all(x._source.kind == "full" and not x._batch for x in lazies):
        return NotImplemented
    shape = jnp.broadcast_shapes(*map(np.shape, arrays))
    if len(lazies) == len(arrays):
        return jax.tree.map(
            functools.partial(constants.constant, shape), call.map(lambda x: x._scale)
        )
    if shape != jnp.broadcast_shapes(
        *(np.shape(x) for x in arrays if not isinstance(x, LazyArray))
    ):
        return NotImplemented
    return call.map(lambda x: x._scale)


@rule("zeros_like", "empty_like", "ones_like", "full_like", note="stays lazy.")
def like(call: Call) -> Any:
    fill = call.get("fill_value", 1)
    if not call.uses_only("dtype", "shape") or not _is_scalar(fill):
        return NotImplemented
    result = call.abstract()
    if call.name in ("zeros_like", "empty_like"):
        return constants.zeros(result.shape, result.dtype)
    return constants.full(result.shape, fill, result.dtype)


@rule("sum", "mean", note="uses the structure.")
@extend.compiled
def add_up(call: Call) -> Any:
    x = call.operands[0]
    if not call.uses_only("axis", "keepdims", "dtype"):
        return NotImplemented
    result = call.abstract()
    changes_values = call.options.dtype is not None and call.options.dtype != x.dtype
    if changes_values:
        x = x.astype(result.dtype)
    axes = call.options.all_axes(x.ndim)
    kept = [a for a in range(x.ndim) if a not in axes]
    wide = jnp.promote_types(result.dtype, "float32") if call.name == "mean" else result.dtype
    total = np.einsum(x, list(range(x.ndim)), kept, preferred_element_type=wide)
    if call.name == "mean":
        total = total / float(math.prod(x.shape[a] for a in axes))
    return total.astype(result.dtype).reshape(result.shape)
