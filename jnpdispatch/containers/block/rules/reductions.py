"""Whole-vector reductions, which combine one partial result per block and never concatenate."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from ..array import BlockArray
from ..structure import on_one_device
from .functions import aligned, is_flat_call
from .mapping import Rule, block_by_block, fused, leading, ravel, rows

_COMMON = ("axis", "keepdims", "where")
_DIVIDING_BY_A_COUNT = ("mean", "var", "std", "nanmean", "nanvar", "nanstd", "average")


def _of_one_wrapper(call: Call, name: str) -> Any:
    """Only a wrapper, such as a masked array, knows which of its elements count."""
    call = aligned(call, (call.operand_names[0], "where", "weights"))
    flat, *others = map(ravel, call.operands)
    if extend.find_wrapper(flat) is None:
        raise call.error(
            f"only {name} knows which of its elements count, and its blocks cannot be joined into "
            "one. Give it rules for np.ravel and np.concatenate."
        )
    return call.apply([flat, *others])


def whole_vector(*names: str, options: tuple[str, ...] = ()) -> Callable[[Rule], Rule]:
    """Register a rule that gives a scalar, for calls with no axis."""

    def register(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def reduce(call: Call) -> Any:
            if not is_flat_call(call):
                return block_by_block(call)
            if not call.uses_only(*_COMMON, *options):
                return NotImplemented
            if not isinstance(call.operands[0], BlockArray) and "where" in call.operand_names:
                call = aligned(call, (call.operand_names[0], "where"))
            leading(call)
            needs_count = call.name in _DIVIDING_BY_A_COUNT
            if needs_count and (wrapper := extend.find_wrapper(call.operands[0])) is not None:
                return _of_one_wrapper(call, type(wrapper).__name__)
            result = rule(call)
            if result is NotImplemented or not call.options.keepdims:
                return result
            return jax.tree.map(lambda x: np.reshape(x, (1,)), result, is_leaf=extend.is_container)

        note = "with no axis, over the whole vector; else block by block."
        extend.rule(BlockArray, *names, note=note)(fused(reduce))
        return rule

    return register


def _stack(partials: list[Any]) -> Any:
    return np.stack(on_one_device(partials))


def _flat_result(call: Call) -> Any:
    """The dtype that the call gives on the flat vector. It raises what that would raise."""
    x = call.operands[0]
    flat = jax.ShapeDtypeStruct((x.size,), x.dtype)
    unmasked: dict[str, Any] = {"where": True} if call.options.where is not None else {}
    unmasked |= {name: 0 for name in ("initial", "mean") if call.get(name) is not None}
    return jax.eval_shape(
        lambda v: call.with_arguments(**unmasked, **{call.operand_names[0]: v}).apply(),
        flat,
    ).dtype


def _parts(call: Call) -> list[tuple[Any, Any]]:
    """Each block, in the flat vector's dtype, with its mask."""
    x = call.operands[0]
    dtype = x.dtype
    return [
        (block if np.result_type(block) == dtype else np.astype(block, dtype), mask)
        for block, mask in rows([x, call.options.where], len(x))
    ]


def _in_dtype(dtype: DTypeLike, x: BlockArray) -> dict[str, Any]:
    """A dtype as a keyword, unless it changes nothing: a block's simple rule may not take one."""
    promotes = x.dtype.kind in "biu" and x.dtype.itemsize < jnp.result_type(int).itemsize
    return {} if dtype == x.dtype and not promotes else {"dtype": dtype}


def _masked(mask: Any) -> dict[str, Any]:
    return {} if mask is None else {"where": mask}


@whole_vector("sum", "prod", "nansum", "nanprod", options=("dtype", "initial", "promote_integers"))
def accumulate(call: Call) -> Any:
    dtype = _flat_result(call)
    wide = accumulator(dtype) if call.options.dtype is None else dtype
    how = _in_dtype(wide, call.operands[0])
    partials = [call.func(block, **how, **_masked(mask)) for block, mask in _parts(call)]
    combine = np.sum if call.name.endswith("sum") else np.prod  # a partial's NaN is a real one
    return np.astype(combine(_stack(partials), dtype=wide, initial=call.options.initial), dtype)


@whole_vector("max", "min", "nanmax", "nanmin", options=("initial",))
def extreme(call: Call) -> Any:
    _flat_result(call)
    initial = {} if call.options.initial is None else {"initial": call.options.initial}
    parts = [part for part in _parts(call) if initial or np.size(part[0])]
    return call.func(
        _stack([call.func(block, **initial, **_masked(mask)) for block, mask in parts])
    )


@whole_vector("all", "any", "count_nonzero")
def count_truth(call: Call) -> Any:
    partials = [call.func(block, **_masked(mask)) for block, mask in _parts(call)]
    return (np.sum if call.name == "count_nonzero" else call.func)(_stack(partials))


@whole_vector("argmax", "argmin", "nanargmax", "nanargmin")
def locate(call: Call) -> Any:
    dtype = _flat_result(call)
    blocks = [block for block, _ in _parts(call) if np.size(block)]
    starts = list(itertools.accumulate(map(np.size, blocks), initial=0))
    if starts.pop() - 1 > jnp.iinfo(dtype).max:
        raise call.error(
            f"the position may not fit in {dtype}. Enable jax_enable_x64.", OverflowError
        )
    best = getattr(np, call.name.replace("arg", ""))
    with jax.debug_nans(False):  # here NaN only marks a block with no number
        winner = call.func(_stack([best(block) for block in blocks]))
    within = _stack([call.func(block) for block in blocks]) + jnp.asarray(starts, dtype)
    return jnp.where(winner < 0, winner, within[winner])


def _count(block: Any, mask: Any, skip_nan: bool, dtype: DTypeLike) -> Any:
    """How many of a block's elements a reduction sees. An int, unless the values decide."""
    if isinstance(block, BlockArray):
        if mask is None and not skip_nan:
            return block.size
        inner = rows([block, mask], len(block))
        return np.sum(_stack([jnp.asarray(_count(b, m, skip_nan, dtype), dtype) for b, m in inner]))
    if mask is None and not skip_nan:
        return np.size(block)
    mask = None if mask is None else np.broadcast_to(mask, np.shape(block))
    count = (
        jnp.asarray(float(np.size(block)), dtype)
        if mask is None
        else np.count_nonzero(mask).astype(dtype)
    )
    if skip_nan:
        nans = np.isnan(block) if mask is None else np.logical_and(np.isnan(block), mask)
        count = count - np.count_nonzero(nans).astype(dtype)
    return count


def _total_count(call: Call, dtype: DTypeLike) -> Any:
    count = _count(call.operands[0], call.options.where, call.name.startswith("nan"), dtype)
    return jnp.asarray(float(count), dtype) if isinstance(count, int) else count


@whole_vector("mean", "nanmean", options=("dtype",))
def mean(call: Call) -> Any:
    dtype = _flat_result(call)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return NotImplemented
    add, wide = np.nansum if call.name == "nanmean" else np.sum, accumulator(dtype)
    total = add(
        call.operands[0], **_in_dtype(wide, call.operands[0]), **_masked(call.options.where)
    )
    return np.astype(total / _total_count(call, wide), dtype)


@whole_vector("var", "std", "nanvar", "nanstd", options=("dtype", "ddof", "correction", "mean"))
def spread(call: Call) -> Any:
    dtype, x, centre = _flat_result(call), call.operands[0], call.options.mean
    if not jnp.issubdtype(dtype, jnp.floating) or isinstance(centre, BlockArray):
        return NotImplemented
    skip_nan, wide = call.name.startswith("nan"), accumulator(dtype)
    average, variance = (np.nanmean, np.nanvar) if skip_nan else (np.mean, np.var)
    if centre is None:
        centre_dtype = x.dtype if np.iscomplexobj(x) else wide
        centre = average(x, dtype=centre_dtype, **_masked(call.options.where))
    # Two passes, as in jnp: every block measures from the mean of the whole.
    centre = np.reshape(centre, ())
    squares = [jnp.zeros((), wide)] * (x.size == 0)
    for block, mask in _parts(call):
        if np.size(block):
            count = _count(block, mask, skip_nan, wide)
            count = float(count) if isinstance(count, int) else count
            block = block if np.iscomplexobj(block) else np.astype(block, wide)
            part = variance(block, mean=centre, **_masked(mask))
            squares.append(
                part * count if isinstance(count, float) else np.where(count > 0, part, 0) * count
            )
    result = np.sum(_stack(squares)) / extend.degrees_of_freedom(call, _total_count(call, wide))
    return np.astype(np.sqrt(result) if call.name.endswith("std") else result, dtype)


@whole_vector("average", options=("weights", "returned"))
def average(call: Call) -> Any:
    x, weights = aligned(call, ("a", "weights")).operands[0], call.options.weights
    if weights is None:
        result = np.mean(x)
        total = jnp.full((), float(x.size), np.result_type(result))
    else:
        x, weights = np.broadcast_arrays(x, weights)
        dtype = jax.eval_shape(
            jnp.mean, jax.ShapeDtypeStruct((1,), np.result_type(x, weights))
        ).dtype
        x, weights = np.astype(x, dtype), np.astype(weights, dtype)
        total = np.sum(weights)
        result = np.sum(x * weights) / total
    return (result, total) if call.options.returned else result


@whole_vector("ptp", "linalg.vector_norm", "linalg.norm", options=("ord",))
def norm(call: Call) -> Any:
    if call.name == "linalg.norm":
        x = call.operands[0]  # unlike vector_norm, this never has an integer result
        x = x if jnp.issubdtype(x.dtype, jnp.inexact) else np.astype(x, _flat_result(call))
        return np.linalg.vector_norm(x, ord=call.options.ord)
    return extend.derived(call.with_arguments(keepdims=False))


@whole_vector("allclose", options=("rtol", "atol", "equal_nan"))
def all_close(call: Call) -> Any:
    return jnp.all(_stack(list(block_by_block(call).blocks)))


@whole_vector("vdot", options=("precision", "preferred_element_type"))
def inner_product(call: Call) -> Any:
    dtype = call.options.preferred_element_type or np.result_type(*call.operands)
    partials = []
    for a, b in rows(call.operands, len(leading(call))):
        a, b = extend.compatible(np.vdot, [a, b])
        nested = isinstance(a, BlockArray) or isinstance(b, BlockArray)
        plain = not all(isinstance(x, BlockArray) for x in call.operands)
        if plain and not nested:
            a, b = np.broadcast_arrays(a, b)
        if not extend.is_container(a) and not extend.is_container(b) and np.shape(a) == np.shape(b):
            # Not jnp.vdot, whose flattening would gather a sharded block.
            a, b = (jnp.asarray(x, accumulator(dtype)) for x in (a, b))
            partials.append(
                jnp.sum(jnp.conj(a) * b if jnp.iscomplexobj(a) else a * b, dtype=accumulator(dtype))
            )
        elif np.result_type(a, b) == accumulator(dtype):
            partials.append(call.apply([a, b]))
        else:
            partials.append(call.apply([a, b], preferred_element_type=accumulator(dtype)))
    return np.astype(np.sum(_stack(partials), dtype=accumulator(dtype)), dtype)


extend.rule(
    BlockArray,
    "add.reduce",
    "multiply.reduce",
    "maximum.reduce",
    "minimum.reduce",
    "logical_and.reduce",
    "logical_or.reduce",
    note="with ``axis=None``, over the whole vector; else block by block.",
)(extend.derived)
