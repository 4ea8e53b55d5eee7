"""Running a call block by block, and running a block rule as one compiled call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from .. import labels
from ..array import BlockArray
from ..structure import on_one_device

Rule = Callable[[extend.Call], Any]

# XLA's compile time grows faster than the number of blocks in a program.
_MOST_IN_ONE_PROGRAM = 256
_GROUP = 128
# JAX cannot trace these, or not for all arguments.
_NEED_VALUES = """argwhere bincount choose compress delete extract flatnonzero insert nonzero
    ravel_multi_index repeat split array_split hsplit vsplit dsplit trim_zeros unique
    scipy.special.sph_harm scipy.special.sph_harm_y"""


def leading(call: extend.Call) -> BlockArray:
    """An operand with the result's type and names, once the blocks are seen to match."""
    arrays = [x for x in call.operands if isinstance(x, BlockArray)]
    if len(counts := {len(x) for x in arrays}) > 1:
        raise call.error(
            f"the block counts differ ({' and '.join(map(str, sorted(counts)))}). Pass "
            "BlockArrays with the same blocks, or flatten them with np.ravel.",
            ValueError,
        )
    if problem := labels.conflict(named := [x._labels for x in arrays]):
        raise call.error(problem, ValueError)
    first = functools.reduce(
        lambda a, b: b if type(b) is not type(a) and isinstance(b, type(a)) else a, arrays
    )
    return first._unflatten(labels.common(named), first.blocks)


def rows(operands: Sequence[Any], count: int) -> list[tuple[Any, ...]]:
    """For each block, the operands that meet there. A plain operand meets every block."""
    columns = [x.blocks if isinstance(x, BlockArray) else (x,) * count for x in operands]
    return list(zip(*columns, strict=True)) if columns else [()] * count


def collect(call: extend.Call, like: BlockArray, results: list[Any]) -> Any:
    """The blocks' results as a BlockArray, or as a tuple of them if there are several each."""
    first = results[0]
    if not isinstance(first, list | tuple):
        return None if first is None else like._like(results)
    if len({len(result) for result in results}) > 1:
        raise call.error(
            "the blocks give different numbers of results. Loop over x.blocks, or use np.ravel(x).",
            ValueError,
        )
    outputs = [collect(call, like, list(column)) for column in zip(*results, strict=True)]
    return type(first)(*outputs) if hasattr(first, "_fields") else type(first)(outputs)


def block_by_block(call: extend.Call) -> Any:
    like = leading(call)
    changes: list[dict[str, Any]] = [{}] * len(like)
    if isinstance(devices := call.options.device, tuple):
        changes = [{"device": device} for device in one_each(call, devices, len(like), "device")]
    rows_that_meet = [extend.compatible(call.func, row) for row in rows(call.operands, len(like))]
    return collect(
        call, like, [call.apply(row, **c) for row, c in zip(rows_that_meet, changes, strict=True)]
    )


def one_each(call: extend.Call, items: Sequence[Any], count: int, name: str) -> Sequence[Any]:
    if len(items) != count:
        raise call.error(f"{name} has {len(items)} items for {count} blocks.", ValueError)
    return items


def ravel(x: Any, order: str = "C") -> Any:
    if not isinstance(x, BlockArray):
        return x
    pieces = extend.compatible(np.concatenate, [np.ravel(block, order) for block in x.blocks])
    return np.concatenate(on_one_device(pieces))


def _needs_values(call: extend.Call) -> bool:
    """A user's function may do anything. The integers of an einsum are its subscripts."""
    return (
        call.is_foreign
        or call.name in _NEED_VALUES.split()
        or (call.name == "where" and len(call.operands) == 1)
        or (call.name == "einsum" and not isinstance(call.args[0], str))
    )


def _can_compile(call: extend.Call) -> bool:
    """Blocks that are containers look at Python scalars, and have their own caches."""
    return not _needs_values(call) and all(
        len(x) <= _MOST_IN_ONE_PROGRAM and not any(map(extend.is_container, x.blocks))
        if isinstance(x, BlockArray)
        else not extend.is_container(x)
        for x in call.operands
    )


@functools.cache
def _has_one_device() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def _hides_devices(call: extend.Call) -> bool:
    """Under an eager ``grad`` or ``vmap``, a tracer does not show its block's device."""
    return not _has_one_device() and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(call.operands)
    )


class _Groups(BlockArray):
    """A long BlockArray as a few nested ones, each small enough to compile."""

    __slots__ = ()


def _grouped(x: Any) -> Any:
    if not isinstance(x, BlockArray):
        return x
    groups = (x._unflatten(None, x.blocks[i : i + _GROUP]) for i in range(0, len(x), _GROUP))
    return _Groups._unflatten(None, groups)


def _ungrouped(like: BlockArray, x: Any) -> Any:
    if not isinstance(x, _Groups):
        return x
    return like._like(itertools.chain.from_iterable(x.blocks))


def fused(rule: Rule) -> Rule:
    """Run a rule as one compiled call, or as one for each group when the blocks are many."""

    @functools.wraps(rule)
    def in_groups(call: extend.Call) -> Any:
        counts = {len(x) for x in call.operands if isinstance(x, BlockArray)}
        if len(counts) > 1 or max(counts) <= _MOST_IN_ONE_PROGRAM:
            return rule(call)
        result = rule(call.with_operands(map(_grouped, call.operands)))
        ungrouped = functools.partial(_ungrouped, leading(call))
        return jax.tree.map(ungrouped, result, is_leaf=extend.is_container)

    compiled = extend.compiled(in_groups, trace_scalars=True, when=_can_compile)

    @functools.wraps(rule)
    def run(call: extend.Call) -> Any:
        # A compiled call puts all its results on one device.
        return rule(call) if "device" in call.kwargs or _hides_devices(call) else compiled(call)

    return run
