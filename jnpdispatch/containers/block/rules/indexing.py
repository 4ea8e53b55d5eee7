"""``x[index]`` and ``x.at[index]``: whole blocks, or the elements under a mask."""

from typing import Any

import jax

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import labels
from ..array import BlockArray, is_mask
from ..structure import as_block, updated_block
from .creation import split_like
from .mapping import one_each


def _check_names(call: Call, x: BlockArray, other: BlockArray) -> None:
    if problem := labels.conflict([x._labels, other._labels]):
        raise call.error(problem, ValueError)


def _check_mask(call: Call, x: BlockArray, mask: BlockArray) -> None:
    if mask.shape != x.shape:
        raise call.error(
            f"a mask of shape {mask.shape} does not fit the shape {x.shape}.", IndexError
        )
    _check_names(call, x, mask)


def _selected(call: Call, x: BlockArray, mask: BlockArray) -> Any:
    """The positions in the flat vector."""
    _check_mask(call, x, mask)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask)):
        raise call.error(
            "the mask is traced, so the number of elements that it selects is unknown. Use "
            "np.where, or x.at[mask] with a scalar."
        )
    return np.nonzero(np.ravel(mask))


@extend.rule(BlockArray, extend.getitem, note="indexed in blocks, or by a mask.")
def get_blocks(call: Call) -> Any:
    x, index = call.options.array, call.options.index
    if not isinstance(x, BlockArray) or not call.uses_only():
        raise call.error("only whole blocks can be indexed. Use np.where, or index np.ravel(x).")
    return np.ravel(x)[_selected(call, x, index)] if is_mask(index) else x[index]


def _update_masked(call: Call, x: BlockArray, mask: BlockArray) -> Any:
    method, values = call.options.method, call.options.values
    if isinstance(values, BlockArray):
        raise call.error("a mask takes a scalar or a flat vector. Use np.where(mask, values, x).")
    values = np.asarray(values) if isinstance(values, list | tuple) else values
    if method != "apply" and np.ndim(values):
        at = _selected(call, x, mask)
        updated = split_like(extend.update_at(np.ravel(x), at, method, values), x)
    else:
        _check_mask(call, x, mask)
        # Elements outside the mask must not put NaN in a gradient.
        safe = np.where(mask, x, 1) if method in ("power", "apply") else x
        new = values if method == "set" else _each(lambda b: updated_block(b, method, values), safe)
        updated = np.where(mask, new, x)
    return _each(lambda old, new: np.astype(new, np.result_type(old)), x, updated)


def _each(f: Any, x: Any, *others: Any) -> Any:
    """``x.map``, through nested blocks."""
    if not isinstance(x, BlockArray):
        return f(x, *others)
    return x.map(lambda *blocks: _each(f, *blocks), *others)


@extend.rule(BlockArray, extend.update_at, note="updates whole blocks, or elements under a mask.")
def update_blocks(call: Call) -> Any:
    x, method, values = call.options.array, call.options.method, call.options.values
    if not isinstance(x, BlockArray) or not call.uses_only():
        raise call.error("only whole blocks can be updated. Use np.where, or update np.ravel(x).")
    if is_mask(index := call.options.index):
        return _update_masked(call, x, index)
    chosen = x._positions(index)
    if isinstance(chosen, int):
        news = {chosen: values}
    elif isinstance(values, BlockArray | list | tuple):
        given = one_each(call, tuple(values), len(chosen), "the value")
        if isinstance(values, BlockArray):
            _check_names(call, x[index], values)
        news = dict(zip(chosen, given, strict=True))
    else:
        news = dict.fromkeys(chosen, values)
    blocks = list(x.blocks)
    for i, value in news.items():
        value = as_block(value)
        if method == "set" and not extend.is_container(value) and not np.ndim(value):
            value = np.full_like(blocks[i], value)  # a scalar fills the block
        blocks[i] = updated_block(blocks[i], method, value)
    return x._like(blocks)
