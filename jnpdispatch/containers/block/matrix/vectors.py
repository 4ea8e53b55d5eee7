"""Cutting the other operand of a product or a solve into pieces that line up with the grid."""

import itertools
from collections.abc import Callable
from typing import Any

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import labels
from ..array import BlockArray
from ..rules.creation import shaped_like
from .array import Names, Sizes, spans


def check_sizes(call: Call, left: Sizes, right: Sizes, what: str) -> None:
    """Raise if two partitions differ, naming the first block row or column that does."""
    for i, (a, b) in enumerate(itertools.zip_longest(left, right)):
        if a != b:
            raise call.error(
                f"the blocks do not line up at {what} {i}: the sizes are {left} and {right}. "
                "Re-partition one side with BlockMatrix.partition or np.reshape.",
                ValueError,
            )


def common_names(call: Call, *given: Names) -> Names:
    """The names of block rows or columns that meet."""
    if len(found := list(dict.fromkeys(filter(None, given)))) > 1:
        raise call.error(
            f"the blocks have different names, or another order: {found[0]} and {found[1]}. To "
            "pair them by position, drop the names with np.BlockMatrix(M.blocks).",
            ValueError,
        )
    return next(iter(found), None)


def by_name(call: Call, names: tuple[Names, Names], x: Any, apply: Callable[[Any], Any]) -> Any:
    """``apply(x)``, with the blocks of ``x`` in the order of ``names[0]``.

    The result has the names ``names[1]``. If those are the names of ``x``, it has its order too.
    """
    (taken, given), own = names, labels.names_of(x._labels) if isinstance(x, BlockArray) else None
    if own is None:
        return apply(x)
    if taken and sorted(taken) != sorted(own):
        common_names(call, taken, own)
    ordered = x if taken in (None, own) else x._unflatten(taken, map(x.__getitem__, taken or ()))
    result = apply(ordered)
    given = given or labels.names_of(result._labels)
    if given and sorted(given) == sorted(own):
        return x._like(result.blocks[given.index(name)] for name in own)
    return result._unflatten(given, result.blocks)


def _flat_if_shapeless(block: Any) -> Any:
    return np.ravel(block) if isinstance(block, BlockArray) or not np.ndim(block) else block


def _height(piece: Any) -> int:
    return int(np.shape(piece)[-min(2, np.ndim(piece))])


def is_one_vector(x: BlockArray, sizes: Sizes) -> bool:
    """Whether shaped blocks are parts of one vector, and not the rows of several."""
    if tuple(map(np.size, x.blocks)) != sizes:
        return False
    pieces = list(map(_flat_if_shapeless, x.blocks))
    if all(np.ndim(piece) == 1 for piece in pieces):
        return x._labels is not None  # whose scalars and nested blocks must come back as they were
    return tuple(map(_height, pieces)) != sizes or any(np.ndim(piece) == 1 for piece in pieces)


def as_blocks(call: Call, x: Any, sizes: Sizes, what: str) -> list[Any]:
    """A BlockArray's blocks, or a plain vector's or matrix's rows, in pieces of these sizes."""
    if not isinstance(x, BlockArray):
        return [x[span] if np.ndim(x) == 1 else x[..., span, :] for span in spans(sizes)]
    pieces = list(map(np.ravel if is_one_vector(x, sizes) else _flat_if_shapeless, x.blocks))
    check_sizes(call, sizes, tuple(map(_height, pieces)), what)
    return pieces


def joined(pieces: list[Any]) -> Any:
    return np.concatenate(extend.compatible(np.concatenate, pieces), -min(2, np.ndim(pieces[0])))


def like_operand(pieces: list[Any], x: Any, sizes: Sizes) -> Any:
    """The inverse of ``as_blocks``. Shapes and names come back if the result has these sizes."""
    if not isinstance(x, BlockArray):
        return np.concatenate(extend.compatible(np.concatenate, pieces), -min(2, np.ndim(x)))
    if tuple(map(_height, pieces)) != sizes:
        return x._unflatten(None, pieces)
    if not is_one_vector(x, sizes) or any(np.ndim(piece) != 1 for piece in pieces):
        return x._like(pieces)
    return x._like(map(shaped_like, pieces, x.blocks))
