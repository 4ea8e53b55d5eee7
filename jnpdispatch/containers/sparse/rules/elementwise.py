"""Elementwise functions: work out where the result can be nonzero, and evaluate only there."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import vanishing
from ..array import SparseArray, is_sparse
from ..assembly import is_host_zero
from ..construct import zeros
from ..kernels import host, leaves, moves
from ..plan.supports import Operand, Support, support
from .operands import from_values, gather, values
from .planned import composite, placement, planned, rule


def _support(call: Call, terms: vanishing.Terms) -> Support | None:
    """None if there is one pattern and otherwise scalars. Then batch axes can stay as they are."""
    sparse, shape = list(filter(is_sparse, call.operands)), vanishing.result_shape(call)
    first = sparse[0]._pattern
    if all(first.equals(x._pattern) if is_sparse(x) else not np.ndim(x) for x in call.operands):
        return None
    return support([Operand(x._pattern, x._batch) for x in sparse], terms, shape)


def _samples(call: Call, plan: Support) -> list[Any]:
    """Each operand's values on the support. A scalar stays one, and so stays weak."""
    sources = iter(plan.sources)

    def sample(x: Any) -> Any:
        if is_sparse(x):
            return values(x) if (source := next(sources)) is None else gather(x, source)
        return moves.sample(x, plan.pattern.coords, plan.pattern.nnz) if np.ndim(x) else x

    return list(map(sample, call.operands))


def _is_plain_sum(call: Call) -> bool:
    """Whether it adds or subtracts sparse arrays of one dtype, which NumPy does as JAX would."""
    if call.name not in ("add", "subtract") or not all(map(is_sparse, call.operands)):
        return False
    a, b = (x.dtype for x in call.operands)
    return a == b and a.char in "fdFD"


def _apply(call: Call, operands: Sequence[Any]) -> Any:
    if host.is_running() and _is_plain_sum(call):
        return getattr(numpy, call.name)(*operands)
    weak = [i for i, x in enumerate(call.operands) if getattr(x, "weak_type", False)]
    return host.each(lambda *given: call.apply(given), *operands, weak=weak)


def _evaluate(call: Call, plan: Support | None) -> Any:
    if jax.config.jax_numpy_rank_promotion != "allow":  # type: ignore[attr-defined]
        call.abstract()  # only that sees the operands' ranks
    if plan is None:
        return _on_one_pattern(call)
    pattern = plan.pattern
    return jax.tree.map(
        lambda result: from_values(
            pattern, host.xp().broadcast_to(result, (pattern.nnz,)) if not result.ndim else result
        ),
        _apply(call, _samples(call, plan)),
    )


def _on_one_pattern(call: Call) -> Any:
    sparse = list(filter(is_sparse, call.operands))
    pattern = sparse[0]._pattern
    if host.is_running():
        operands = [leaves.unpack(*x._upright()) if is_sparse(x) else x for x in call.operands]
        return jax.tree.map(lambda result: from_values(pattern, result), _apply(call, operands))
    rank = max(x._leaf.ndim for x in sparse)

    def stored(x: SparseArray) -> Any:  # a program can leave the values in storage order
        return leaves.without_padding(pattern, jax.lax.broadcast_to_rank(x._leaf, rank))

    def wrap(leaf: Any) -> SparseArray:
        return SparseArray._new(pattern, leaves.without_padding(pattern, leaf.astype(leaf.dtype)))

    return jax.tree.map(wrap, call.map(stored))


def _plan(call: Call) -> Support | None:
    return _support(call, vanishing.terms(call, is_sparse))


_planned_result = planned(_plan, _evaluate, trace_scalars=True)


@rule(
    extend.ELEMENTWISE,
    note="sparse when zeros stay zeros, judging by the function and its Python scalars.",
)
def elementwise(call: Call) -> Any:
    if not vanishing.keeps_zero(call, is_sparse) or vanishing.divides_by_gaps(call):
        return NotImplemented
    if call.kwargs.get("device") is not None:
        return jax.device_put(call.apply(device=None), call.options.device)
    return _planned_result(call)


def _plan_choice(call: Call) -> Support | None:
    terms = vanishing.choice_terms(call, is_sparse)
    return NotImplemented if terms is None else _support(call, terms)


_select = planned(_plan_choice, _evaluate)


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
    if call.options.shape is not None:
        made = zeros(result.shape, result.dtype)
    elif where := placement(call):
        with host.running(where):
            made = from_values(x._pattern, numpy.zeros((*x._batch, x.nnz), result.dtype))
    else:
        made = SparseArray._new(x._pattern, jnp.zeros_like(x._leaf, result.dtype))
    return made if call.options.device is None else jax.device_put(made, call.options.device)


@rule("array", "asarray", "copy", note="stays what it is; a list of them is stacked.")
def copy(call: Call) -> Any:
    """The default rule would copy the leaf, which compiles for each size."""
    x, is_copy = call.get(call.operand_names[0]), call.name == "copy" or call.options.copy
    if not (
        is_copy and is_sparse(x) and call.uses_only("copy", "dtype") and (where := placement(call))
    ):
        return NotImplemented
    x = x if call.options.dtype is None else x.astype(call.options.dtype)
    with host.running(where):
        return from_values(x._pattern, leaves.unpack(*x._upright()))


@rule("allclose", "array_equal", "array_equiv", note="compares the entries, and one unstored zero.")
@composite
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
    sparse = [Operand(x._pattern, x._batch) for x in call.operands if is_sparse(x)]
    plan = support(sparse, [[i] for i in range(len(sparse))], shape)
    unstored = int(plan.pattern.nnz < math.prod(shape))
    operands = [
        host.xp().pad(found, (0, unstored)) if is_sparse(x) else found
        for x, found in zip(call.operands, _samples(call, plan), strict=True)
    ]
    if not (host.is_running() and math.prod(shape)):
        return call.apply(operands)
    return numpy.bool_(all(map(host.fetched, host.by_blocks(lambda *x: call.apply(x), operands))))
