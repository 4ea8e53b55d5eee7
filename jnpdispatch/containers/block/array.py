"""The ``BlockArray`` type."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

_MOST_SHOWN = 6
_NUMBERS = (float, complex, numpy.ndarray, numpy.generic)


def as_block(value: Any) -> Any:
    """Convert data to an array, and leave what JAX's transforms pass in its place alone.

    A Python ``int`` may be either, as in ``in_axes=BlockArray([0, None])``, so it is left too.
    """
    if extend.is_container(value):
        return value
    return np.asarray(value) if isinstance(value, (*_NUMBERS, list, tuple, range)) else value


def summarize(block: Any) -> str:
    """A few characters that tell a block's type, dtype and shape."""
    if extend.is_container(block) or not hasattr(block, "shape") or not hasattr(block, "dtype"):
        return repr(block)
    return f"{block.dtype}[{','.join(map(str, block.shape))}]"


def abbreviate(items: Any, show: Callable[[Any], str]) -> str:
    if len(items) <= _MOST_SHOWN:
        return ", ".join(map(show, items))
    return ", ".join([*map(show, items[:3]), f"... {len(items) - 4} more", show(items[-1])])


def register_pytree(cls: Any, name: str, aux_to_bytes: Any, aux_from_bytes: Any) -> None:
    jax.tree_util.register_pytree_with_keys(
        cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
    )
    with contextlib.suppress(ValueError):  # a class defined twice under one name, as in a notebook
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=aux_to_bytes,
            deserialize_auxdata=aux_from_bytes,
        )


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


def _flat_vector(x: BlockArray) -> Any:
    return np.concatenate(on_one_device([np.ravel(np.to_dense(block)) for block in x.blocks]))


@extend.container(
    layer="collection",
    to_dense=_flat_vector,
    remedy="Use np.ravel(x) for the flat vector, or x.map(f) to work block by block.",
)
class BlockArray(extend.Operators):
    """One vector, cut into shaped blocks.

    Args:
      blocks: at least one array, nested list, scalar or container. Shapes and dtypes may differ.

    Examples:
      >>> x = np.BlockArray([np.ones((2, 3)), np.arange(4.0)])
      >>> x.shape
      ((2, 3), (4,))
      >>> float(np.sum(2 * x))
      24.0
    """

    __module__ = "jnpdispatch"
    __slots__ = ("_blocks",)
    _blocks: tuple[Any, ...]

    def __init__(self, blocks: Iterable[Any]) -> None:
        self._blocks = tuple(map(as_block, blocks))
        if not self._blocks:
            raise ValueError("A BlockArray needs at least one block.")
        if any(isinstance(block, str | bytes | dict | set) for block in self._blocks):
            raise TypeError("A BlockArray's blocks must be arrays, numbers or containers.")
        if any(
            isinstance(block, jax.Array) or extend.is_container(block) for block in self._blocks
        ):
            self._blocks = tuple(jnp.asarray(b) if isinstance(b, int) else b for b in self._blocks)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

    @classmethod
    def _unflatten(cls, _: None, blocks: Iterable[Any]) -> Self:
        new = object.__new__(cls)
        new._blocks = tuple(blocks)
        return new

    def _flatten(self) -> tuple[tuple[Any, ...], None]:
        return self._blocks, None

    def _flatten_with_keys(self) -> tuple[list[Any], None]:
        return [(jax.tree_util.SequenceKey(i), b) for i, b in enumerate(self._blocks)], None

    def _like(self, blocks: Iterable[Any]) -> Self:
        return self._unflatten(None, blocks)

    @property
    def blocks(self) -> tuple[Any, ...]:
        """The blocks."""
        return self._blocks

    @property
    def shape(self) -> tuple[tuple[Any, ...], ...]:
        """Each block's shape."""
        return tuple(b.shape if hasattr(b, "shape") else np.shape(b) for b in self._blocks)

    @property
    def ndim(self) -> tuple[Any, ...]:
        """Each block's number of axes."""
        return tuple(b.ndim if hasattr(b, "ndim") else np.ndim(b) for b in self._blocks)

    @property
    def sharding(self) -> tuple[Any, ...]:
        """Each block's sharding."""
        return tuple(block.sharding for block in self._blocks)

    @property
    def device(self) -> Any:
        """The device of all the blocks, or a tuple of them if they differ."""
        devices = tuple(block.device for block in self._blocks)
        return devices[0] if len(set(devices)) == 1 else devices

    @property
    def size(self) -> int:
        """The number of elements in all blocks."""
        return sum(b.size if hasattr(b, "size") else np.size(b) for b in self._blocks)

    @property
    def nbytes(self) -> int:
        """The bytes that all blocks store."""
        return sum(np.asarray(block).nbytes for block in self._blocks)

    @property
    def dtype(self) -> Any:
        """The dtype of the flat vector."""
        return np.result_type(*self._blocks)

    @property
    def at(self) -> Any:
        """Functional updates of whole blocks, as in ``x.at[i].set(block)``."""
        return super().at

    def map(self, f: Callable[..., Any], *others: Any) -> Self:
        """Apply ``f`` to each block, along with the matching blocks of ``others``."""
        for other in others:
            if isinstance(other, BlockArray) and len(other) != len(self):
                raise ValueError(
                    f"BlockArray.map: the block counts differ ({len(self)} and {len(other)})."
                )
        columns = [o.blocks if isinstance(o, BlockArray) else [o] * len(self) for o in others]
        return self._like(np.asarray(f(*row)) for row in zip(self._blocks, *columns, strict=True))

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._blocks)

    @overload
    def __getitem__(self, index: slice) -> Self: ...
    @overload
    def __getitem__(self, index: int | numpy.integer[Any]) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        chosen = positions(index, len(self), "BlockArray")
        if isinstance(chosen, int):
            return self._blocks[chosen]
        return self._like(self._blocks[i] for i in chosen)

    def __reduce__(self) -> Any:
        return self._unflatten, (None, self._blocks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}([{abbreviate(self._blocks, summarize)}])"


def positions(index: Any, count: int, owner: str) -> int | range:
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


def blockarray(blocks: Iterable[Any]) -> BlockArray:
    """Make a :class:`BlockArray`."""
    return BlockArray(blocks)


def _register(cls: type) -> None:
    register_pytree(cls, f"{cls.__module__}.{cls.__qualname__}", lambda _: b"", lambda _: None)


def _from_state(blocks: list[Any]) -> BlockArray:
    return BlockArray(map(np.asarray, blocks))


_register(BlockArray)
extend.serializable(BlockArray, "BlockArray", to_state=lambda x: x.blocks, from_state=_from_state)
