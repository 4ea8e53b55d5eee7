"""Single blocks, indices of blocks and nested shapes, for both block types."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import jax
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

T = TypeVar("T")

_SEQUENCES = frozenset({list, tuple})
_MOST_SHOWN = 6
_MOST_DEPTH = 50  # each level takes many frames of Python's stack
_NUMBERS = (float, complex, numpy.ndarray, numpy.generic)


def as_block(value: Any) -> Any:
    """Convert data to an array, and leave what JAX's transforms pass in its place alone.

    A Python ``int`` may be either, as in ``in_axes=BlockArray([0, None])``, so it is left too.
    """
    if extend.is_container(value):
        return value
    return np.asarray(value) if isinstance(value, (*_NUMBERS, list, tuple, range)) else value


class HoldsBlocks:
    """A base of both block types."""

    __slots__ = ()

    def _present(self) -> Sequence[Any]:
        """Its blocks, without any zero ones."""
        raise NotImplementedError


def check_nesting(blocks: Iterable[Any], who: str) -> None:
    """Refuse blocks that hold blocks, and so on, too many times."""
    for _ in range(_MOST_DEPTH):
        nested = {id(x): x for x in blocks if isinstance(x, HoldsBlocks)}
        if not nested:
            return
        blocks = [block for x in nested.values() for block in x._present()]
    raise ValueError(
        f"{who}: blocks may be nested {_MOST_DEPTH} levels deep. To add a block to others, unpack "
        "them, as in np.blockarray([*x.blocks, y])."
    )


def summarize(block: Any) -> str:
    """A few characters that tell a block's type, dtype and shape."""
    is_array = hasattr(block, "shape") and hasattr(block, "dtype")
    if extend.is_container(block) or not is_array:
        return repr(block)
    return f"{block.dtype}[{','.join(map(str, block.shape))}]"


def abbreviate(items: Sequence[T], show: Callable[[T], str]) -> str:
    if len(items) <= _MOST_SHOWN:
        return ", ".join(map(show, items))
    return ", ".join([*map(show, items[:3]), f"... {len(items) - 4} more", show(items[-1])])


def listed(name: str, blocks: Iterable[Any], brackets: str = "[]") -> str:
    """``name([...])``, with the values of each block on lines of their own."""
    indent = "\n" + " " * (len(name) + 2)
    lines = ",\n".join(map(str, blocks)).replace("\n", indent)
    return f"{name}({brackets[0]}{lines}{brackets[1]})"


def in_order(blocks: Iterable[T], who: str) -> Iterable[T]:
    """The blocks, unless iterating would give keys, characters or no set order."""
    if isinstance(blocks, Mapping | Set | str | bytes):
        remedy = "blocks.values()" if isinstance(blocks, Mapping) else "a list"
        raise TypeError(
            f"{who} takes a sequence of blocks, not a {type(blocks).__name__}. Pass {remedy}."
        )
    return blocks


def on_one_device(values: Sequence[Any]) -> Sequence[Any]:
    """Values from different blocks, brought together if the blocks live on different devices.

    They are then committed to none, so that what is made of them can meet any block.
    """
    placements = {
        frozenset(leaf.devices())
        for leaf in jax.tree.leaves(values)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
    }
    moved: Sequence[Any] = (
        values if len(placements) <= 1 else jax.device_put(jax.device_get(values))
    )
    return moved


def combined(func: Callable[..., Any], a: Any, b: Any, **options: Any) -> Any:
    """A function of two blocks, whose types need not know of each other."""
    return func(*extend.compatible(func, [a, b]), **options)


def positions(index: object, count: int, owner: str) -> int | range:
    """The block or blocks that an index names."""
    if isinstance(index, slice):
        chosen = range(count)[index]
        if not chosen:
            raise IndexError(f"{index} selects no block, and a {owner} needs at least one.")
        return chosen
    if isinstance(index, bool) or not isinstance(index, int | numpy.integer):
        raise extend.DispatchError(
            f"A {owner} is indexed in blocks, by Python or NumPy integers and slices, not by "
            f"{type(index).__name__}. To reach elements, index np.ravel(x) or one block."
        )
    if not -count <= index < count:
        raise IndexError(f"Block {index} is out of range for a {owner} with {count} blocks.")
    return operator.index(index) % count


def updated_block(block: Any, method: str, value: Any) -> Any:
    if method == "set":
        return np.asarray(value)
    if method == "apply":
        return value(block)
    return getattr(np, {"min": "minimum", "max": "maximum"}.get(method, method))(block, value)


def is_nested(shape: Any) -> bool:
    return type(shape) in _SEQUENCES and not _SEQUENCES.isdisjoint(map(type, shape))


def nested_size(shape: Any) -> int:
    if is_nested(shape):
        return sum(map(nested_size, shape))
    return int(math.prod(shape) if type(shape) in _SEQUENCES else shape)
