"""Nested shapes: in the creation functions, in ``reshape``, and in ``np.random``."""

import itertools
from typing import Any

import jax

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..array import BlockArray
from ..structure import is_nested, nested_size
from .mapping import collect, leading, one_each, ravel, rows


def _split(flat: Any, sizes: list[int]) -> list[Any]:
    return list(np.split(flat, list(itertools.accumulate(sizes))[:-1]))


def split_like(flat: Any, like: BlockArray) -> BlockArray:
    """A flat vector, cut into the blocks of another BlockArray."""
    pieces = _split(flat, [np.size(block) for block in like.blocks])
    return like._like(map(shaped_like, pieces, like.blocks))


def shaped_like(flat: Any, like: Any) -> Any:
    has_blocks = isinstance(like, BlockArray)
    return split_like(flat, like) if has_blocks else np.reshape(flat, np.shape(like))


def _per_block(call: Call, count: int) -> list[dict[str, Any]]:
    """Each block's share of the arguments that are given per block, or split among them."""
    shares = {}
    if is_nested(shape := call.options.shape):
        shares["shape"] = one_each(call, shape, count, "shape")
    for name in ("device", "out_sharding"):
        if isinstance(value := call.get(name), tuple) and not isinstance(value, jax.P):
            shares[name] = one_each(call, value, count, name)
    if call.family is extend.RANDOM:
        shares["key"] = list(jax.random.split(call.options.key, count))
    return [{name: share[i] for name, share in shares.items()} for i in range(count)]


@extend.rule(BlockArray, extend.RANDOM, note="block by block, with an independent key for each.")
@extend.claim(
    "zeros",
    "ones",
    "empty",
    "full",
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "broadcast_to",
    extend.RANDOM,
    parameter="shape",
    when=is_nested,
)
def make_blocks(call: Call) -> Any:
    if any(isinstance(x, BlockArray) for x in call.operands):
        like = leading(call)
    else:
        like = BlockArray([None] * len(call.options.shape))
    shares = zip(rows(call.operands, len(like)), _per_block(call, len(like)), strict=True)
    return collect(call, like, [call.apply(row, **share) for row, share in shares])


@extend.claim("reshape", parameter="shape", when=is_nested)
def reshape_to_blocks(call: Call) -> Any:
    (x,), shape, order = call.operands, call.options.shape, call.options.order
    sizes = [nested_size(item) for item in shape]
    if isinstance(x, BlockArray) and len(x) == len(shape):
        olds = [np.size(block) for block in x.blocks]
        if all(new < 0 or new == old for new, old in zip(sizes, olds, strict=True)):
            return make_blocks(call)
    if min(sizes) < 0 or sum(sizes) != np.size(x):
        raise call.error(
            f"cannot cut {np.size(x)} elements into the blocks {shape}. Give sizes that add up, "
            "without -1.",
            ValueError,
        )
    pieces = _split(np.ravel(ravel(x, order), order), sizes)
    blocks = [call.apply([piece], shape=item) for piece, item in zip(pieces, shape, strict=True)]
    return x._unflatten(None, blocks) if isinstance(x, BlockArray) else BlockArray(blocks)
