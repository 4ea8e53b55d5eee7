"""Elementwise functions: work out where the result can be nonzero, and evaluate only there."""

import functools
import math
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray, entries, planned
from .construct import sample_dense, zeros
from .coordinates import Indices, Shape, delinearize, group, join
from .entries import Entries
from .pattern import Pattern

rule = functools.partial(extend.rule, SparseArray)

# Zero wherever the first operand is, whatever the second.
_ZERO_WITH_FIRST = (
    "divide",
    "floor_divide",
    "remainder",
    "fmod",
    "divmod",
    "ldexp",
    "left_shift",
    "right_shift",
    "copysign",
)


def is_sparse(x: object) -> TypeGuard[SparseArray]:
    return isinstance(x, SparseArray)


def is_host_scalar(x: object) -> bool:
    return isinstance(x, int | float | complex | numpy.generic)


def is_host_zero(x: object) -> bool:
    return is_host_scalar(x) and bool(x == 0)


def sample(x: Any, pattern: Pattern) -> Any:
    """An operand's values at a pattern's positions. A scalar stays one, and so stays weak."""
    if is_sparse(x):
        return entries(x).sample(pattern.coords, pattern.nnz)
    return sample_dense(x, pattern.coords, pattern.nnz) if np.ndim(x) else x


def _pattern_of(keys: Indices, shape: Shape) -> Pattern:
    order, firsts = group(keys)
    return Pattern(delinearize(keys[order[firsts]], shape), shape, len(firsts))


def union(supports: list[Entries], shape: Shape) -> Pattern:
    return _pattern_of(numpy.concatenate([x.broadcast_to(shape).keys() for x in supports]), shape)


def _intersection(a: Entries, b: Entries) -> Entries:
    """The positions that both have. Neither is broadcast first, which could be enormous."""
    ndim = max(len(a.shape), len(b.shape))
    a, b = a.with_rank(ndim), b.with_rank(ndim)
    shared = [axis for axis in range(ndim) if a.shape[axis] == b.shape[axis]]
    left, right = join(a.keys(shared), b.keys(shared))
    both = a.select(left)
    for axis in range(ndim):
        if a.shape[axis] == 1 and axis not in shared:
            both = both.moved(axis, b.coords[axis][right], b.shape[axis])
    return both


def _evaluate(call: Call, pattern: Pattern) -> Any:
    values = call.apply([sample(x, pattern) for x in call.operands])

    def wrap(result: Any) -> SparseArray:
        result = jnp.broadcast_to(result, (pattern.nnz,))
        return SparseArray._new(pattern, pattern.pack(result.astype(result.dtype)))

    return jax.tree.map(wrap, values)


def _on_stored_values(call: Call, like: SparseArray) -> Any:
    """With one pattern and otherwise scalars, storage order and batch axes can stay as they are."""
    pattern = like._pattern
    rank = max(x._leaf.ndim for x in call.operands if is_sparse(x))

    def stored(x: SparseArray) -> Any:
        return pattern.without_padding(jax.lax.broadcast_to_rank(x._leaf, rank))

    def wrap(leaf: Any) -> SparseArray:
        return SparseArray._new(pattern, pattern.without_padding(leaf.astype(leaf.dtype)))

    return jax.tree.map(wrap, call.map(stored))


def _shares_one_pattern(call: Call, sparse: list[SparseArray]) -> bool:
    return all(
        x._pattern is sparse[0]._pattern if is_sparse(x) else not np.ndim(x) for x in call.operands
    )


def _sparse_result(call: Call) -> Any:
    sparse = [x for x in call.operands if is_sparse(x)]
    shape = jax.tree.leaves(call.abstract())[0].shape
    if _shares_one_pattern(call, sparse):
        return _on_stored_values(call, sparse[0])
    if extend.ZERO_ABSORBING in call.traits:
        supports = [functools.reduce(_intersection, map(entries, sparse))]
    elif call.name in _ZERO_WITH_FIRST:
        supports = [entries(sparse[0])]
    else:
        supports = list(map(entries, sparse))
    return _evaluate(call, union(supports, shape))


_planned_result = planned(_sparse_result, trace_scalars=True)


def _keeps_zero(call: Call) -> bool:
    if extend.ZERO_ABSORBING in call.traits or extend.ZERO_PRESERVING_UNARY in call.traits:
        return True
    if call.name in _ZERO_WITH_FIRST:
        return is_sparse(call.operands[0])
    if all(map(is_sparse, call.operands)) and extend.ZERO_PRESERVING_BINARY in call.traits:
        return True
    if not all(is_sparse(x) or is_host_scalar(x) for x in call.operands):
        return False
    with extend.probing():
        at_zero = call.map(lambda x: numpy.zeros((), x.dtype))
    return not any(numpy.asarray(leaf) != 0 for leaf in jax.tree.leaves(at_zero))


@rule(
    extend.ELEMENTWISE,
    note="sparse when zeros stay zeros, judging by the function and its Python scalars.",
)
def elementwise(call: Call) -> Any:
    if call.name in ("where", "select") or not _keeps_zero(call):
        return NotImplemented
    if call.options.device is not None:
        return jax.device_put(call.apply(device=None), call.options.device)
    return _planned_result(call)


@planned
def _select(call: Call) -> Any:
    condition, chosen, other = call.operands
    vanishes = [is_sparse(x) or is_host_zero(x) for x in (chosen, other)]
    if not vanishes[1] or not (vanishes[0] or is_sparse(condition)):
        return NotImplemented
    shape = call.abstract().shape
    sparse = [x for x in call.operands if is_sparse(x)]
    if _shares_one_pattern(call, sparse):
        return _on_stored_values(call, sparse[0])
    supports = [entries(other)] if is_sparse(other) else []
    if not is_host_zero(chosen):
        supports.append(
            functools.reduce(
                _intersection, [entries(x) for x in (condition, chosen) if is_sparse(x)]
            )
        )
    return _evaluate(call, union(supports or [entries(zeros(shape))], shape))


@rule("where", note="sparse when the result is zero outside the operands' patterns.")
def where(call: Call) -> Any:
    if len(call.operands) == 1:
        return np.nonzero(*call.operands, **call.kwargs)
    return _select(call) if len(call.operands) == 3 else NotImplemented


@rule(
    "zeros_like",
    "empty_like",
    "ones_like",
    "full_like",
    note="zeros keep the pattern; anything else is dense.",
)
def like(call: Call) -> Any:
    x, fill = call.operands[0], 1 if call.name == "ones_like" else call.get("fill_value", 0)
    if not is_sparse(x) or is_sparse(fill) or not call.uses_only("dtype", "shape", "device"):
        return NotImplemented
    result = call.with_arguments(device=None).abstract()
    if not is_host_zero(fill):
        call.check_dense(result.shape, result.dtype)
        return jnp.full(result.shape, fill, result.dtype, device=call.options.device)
    if call.options.shape is None:
        made = SparseArray._new(x._pattern, jnp.zeros_like(x._leaf, result.dtype))
    else:
        made = zeros(result.shape, result.dtype)
    return made if call.options.device is None else jax.device_put(made, call.options.device)


@rule("allclose", "array_equal", "array_equiv", note="compares the entries, and one unstored zero.")
@planned
def compare(call: Call) -> Any:
    shapes = [np.shape(x) for x in call.operands[:2]]
    if call.name == "array_equal" and shapes[0] != shapes[1]:
        return jnp.asarray(False)
    if not all(is_sparse(x) or not np.ndim(x) for x in call.operands) or not any(shapes):
        return NotImplemented
    call.abstract()
    try:
        shape = jnp.broadcast_shapes(*map(np.shape, call.operands))
    except ValueError:
        return jnp.asarray(False)
    pattern = union([entries(x) for x in call.operands if is_sparse(x)], shape)
    unstored = int(pattern.nnz < math.prod(shape))
    return call.map(lambda x: jnp.pad(sample(x, pattern), (0, unstored)))
