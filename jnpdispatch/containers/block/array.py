"""The ``BlockArray`` type."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from .structure import abbreviate, as_block, in_order, listed, on_one_device, positions, summarize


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
        self._blocks = tuple(map(as_block, in_order(blocks, "BlockArray")))
        if not self._blocks:
            raise ValueError("A BlockArray needs at least one block.")
        if any(isinstance(block, str | bytes | Mapping | set) for block in self._blocks):
            raise TypeError("A BlockArray's blocks must be arrays, numbers or containers.")
        if any(
            isinstance(block, jax.Array) or extend.is_container(block) for block in self._blocks
        ):
            self._blocks = tuple(jnp.asarray(b) if isinstance(b, int) else b for b in self._blocks)

    @classmethod
    def _unflatten(cls, _: None, blocks: Iterable[Any]) -> Self:
        new = object.__new__(cls)
        new._blocks = tuple(blocks)
        return new

    def _restore(self, _: None, blocks: Sequence[Any]) -> None:
        self._blocks = tuple(blocks)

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
        # The size of SciPy's classes, and of their namesakes here, counts only what is stored.
        return sum(b.size if isinstance(b, jax.Array) else np.size(b) for b in self._blocks)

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

    def __str__(self) -> str:
        return extend.show_values(self, functools.partial(listed, type(self).__name__))


def blockarray(blocks: Iterable[Any]) -> BlockArray:
    """Make a :class:`BlockArray`."""
    return BlockArray(blocks)


def _from_state(blocks: list[Any]) -> BlockArray:
    return BlockArray(map(np.asarray, in_order(blocks, "BlockArray")))


extend.pytree(
    BlockArray,
    flatten=lambda x: (x._blocks, None),
    restore=BlockArray._restore,
    key=jax.tree_util.SequenceKey,
    to_bytes=lambda _: b"",
    from_bytes=lambda _: None,
)
extend.serializable(
    BlockArray,
    "BlockArray",
    to_state=lambda x: x.blocks,
    from_state=_from_state,
    errors=(TypeError, ValueError, OverflowError),
)
