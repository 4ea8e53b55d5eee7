"""The ``BlockArray`` type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import labels
from .structure import (
    HoldsBlocks,
    abbreviate,
    as_block,
    check_nesting,
    in_order,
    listed,
    on_one_device,
    positions,
    summarize,
)


def _flat_vector(x: BlockArray) -> Any:
    return np.concatenate(on_one_device([np.ravel(np.to_dense(block)) for block in x.blocks]))


class _Names:
    """The blocks' names, or None."""

    # Not a property, which would stop a subclass from storing a field of this name.
    def __get__(self, x: BlockArray | None, _: type) -> Any:
        return self if x is None else labels.names_of(x._labels)


@extend.container(
    layer="collection",
    to_dense=_flat_vector,
    remedy="Use np.ravel(x) for the flat vector, or x.map(f) to work block by block.",
)
class BlockArray(extend.Operators, HoldsBlocks):
    """One vector, cut into shaped blocks.

    Args:
      blocks: at least one array, nested list, scalar or container. Shapes and dtypes may differ.
        A dict gives named blocks, in its order.

    Examples:
      >>> x = np.BlockArray([np.ones((2, 3)), np.arange(4.0)])
      >>> x.shape
      ((2, 3), (4,))
      >>> float(np.sum(2 * x))
      24.0
      >>> np.sqrt(np.BlockArray({"u": [4.0, 9.0], "p": 1.0}))["u"].tolist()
      [2.0, 3.0]
    """

    __module__ = "jnpdispatch"
    __slots__ = ("_blocks", "_labels")
    _blocks: tuple[Any, ...]
    _labels: labels.Labels
    names = _Names()

    def __init__(self, blocks: Iterable[Any] | Mapping[str, Any]) -> None:
        self._labels = blocks._labels if isinstance(blocks, BlockArray) else None
        if isinstance(blocks, Mapping):
            self._labels, blocks = labels.checked_names(blocks), blocks.values()
        self._blocks = tuple(map(as_block, in_order(blocks, "BlockArray")))
        if not self._blocks:
            raise ValueError("A BlockArray needs at least one block.")
        if any(isinstance(block, str | bytes | Mapping | set) for block in self._blocks):
            raise TypeError("A BlockArray's blocks must be arrays, numbers or containers.")
        check_nesting(self._blocks, "BlockArray")
        if any(
            isinstance(block, jax.Array) or extend.is_container(block) for block in self._blocks
        ):
            self._blocks = tuple(jnp.asarray(b) if isinstance(b, int) else b for b in self._blocks)

    @classmethod
    def _unflatten(cls, static: labels.Labels, blocks: Iterable[Any]) -> Self:
        new = object.__new__(cls)
        new._labels, new._blocks = static, tuple(blocks)
        return new

    def _restore(self, static: labels.Labels, blocks: Sequence[Any]) -> None:
        self._labels, self._blocks = static, tuple(blocks)

    def _present(self) -> Sequence[Any]:
        return self._blocks

    def _like(self, blocks: Iterable[Any]) -> Self:
        return self._unflatten(self._labels, blocks)

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        """Make one vector of a pytree, such as a model's parameters.

        Args:
          tree: a pytree of arrays and containers.

        Returns:
          A ``BlockArray`` whose blocks are the leaves, in JAX's order, named by their key paths.
          Results of functions remember the tree, and :meth:`to_tree` gives it back.

        Raises:
          TypeError: if a leaf is no array.

        Examples:
          >>> x = np.BlockArray.from_tree({"layer": [np.ones(2), 3.0]})
          >>> print((2 * x).to_tree()["layer"][1])
          6.0
        """
        leaves, structure = jax.tree.flatten(tree, is_leaf=extend.is_container)
        blocks = [jnp.asarray(x) if isinstance(x, int) else as_block(x) for x in leaves]
        for block in blocks:
            if not (hasattr(block, "shape") or extend.is_container(block)):
                raise TypeError(
                    f"BlockArray.from_tree: a {type(block).__name__} is no array. Filter the tree "
                    "first, as equinox.filter(model, equinox.is_array) does."
                )
        return cls._unflatten(labels.Tree(structure), BlockArray(blocks).blocks)

    def to_tree(self) -> Any:
        """The pytree that :meth:`from_tree` took, with these blocks. Else a dict, or a list."""
        if labels.is_tree(self._labels):
            return self._labels.structure.unflatten(self._blocks)
        return list(self._blocks) if self._labels is None else self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """The blocks by name, in order.

        Raises:
          ValueError: if they have no names.
        """
        if (names := labels.names_of(self._labels)) is None:
            raise ValueError("BlockArray.to_dict: these blocks have no names. Use x.blocks.")
        return dict(zip(names, self._blocks, strict=True))

    def _positions(self, index: Any) -> int | range:
        if not isinstance(index, str):
            return positions(index, len(self), "BlockArray")
        if index not in (names := labels.names_of(self._labels) or ()):
            known = f"Its names are {names}" if names else "Make it from a dict to name its blocks"
            raise KeyError(f"This BlockArray has no block {index!r}. {known}.")
        return names.index(index)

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
        """Functional updates, of blocks as in ``x.at[i].set(b)``, or under a mask."""
        return super().at

    def map(self, f: Callable[..., Any], *others: Any) -> Self:
        """Apply a function to each block.

        Args:
          f: takes a block, and the matching block of each of ``others``.
          others: further ``BlockArray``\\ s. Any other value is passed whole, with every block.

        Returns:
          A ``BlockArray`` of the results.

        Raises:
          ValueError: if the blocks' counts or names differ.

        Examples:
          >>> print(*np.blockarray([[1, 2], [3]]).map(np.sum))
          3 3
        """
        for other in others:
            if isinstance(other, BlockArray) and len(other) != len(self):
                raise ValueError(
                    f"BlockArray.map: the block counts differ ({len(self)} and {len(other)})."
                )
        named = [x._labels for x in (self, *others) if isinstance(x, BlockArray)]
        if problem := labels.conflict(named):
            raise ValueError(f"BlockArray.map: {problem}")
        columns = [o.blocks if isinstance(o, BlockArray) else [o] * len(self) for o in others]
        rows = zip(self._blocks, *columns, strict=True)
        return self._unflatten(labels.common(named), (np.asarray(f(*row)) for row in rows))

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._blocks)

    @overload
    def __getitem__(self, index: slice) -> Self: ...
    @overload
    def __getitem__(self, index: int | numpy.integer[Any] | str | BlockArray) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        if is_mask(index):
            return extend.getitem(self, index)
        chosen = self._positions(index)
        if isinstance(chosen, int):
            return self._blocks[chosen]
        is_whole = self._labels is None or chosen == range(len(self))
        kept = self._labels if is_whole else tuple(self.to_dict())[index]
        return self._unflatten(kept, self._blocks[index])

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, str):
            return value in (labels.names_of(self._labels) or ())
        return super().__contains__(value)

    def __reduce__(self) -> Any:
        return self._unflatten, (self._labels, self._blocks)

    def __repr__(self) -> str:
        if self._labels is None:
            return f"{type(self).__name__}([{abbreviate(self._blocks, summarize)}])"
        items = abbreviate([*self.to_dict().items()], lambda x: f"{x[0]!r}: {summarize(x[1])}")
        return f"{type(self).__name__}({{{items}}})"

    def _values_text(self) -> str:
        if self._labels is None:
            return listed(type(self).__name__, self._blocks)
        items = (f"{name!r}: {block}" for name, block in self.to_dict().items())
        return listed(type(self).__name__, items, "{}")

    def __str__(self) -> str:
        return extend.show_values(self, BlockArray._values_text)


def is_mask(index: object) -> bool:
    return isinstance(index, BlockArray) and index.dtype == bool


def blockarray(blocks: Iterable[Any] | Mapping[str, Any]) -> BlockArray:
    """Make one vector of several shaped blocks.

    Args:
      blocks: at least one array, nested list, scalar or container. A dict gives named blocks.

    Returns:
      A :class:`BlockArray`.

    Examples:
      >>> x = np.blockarray({"image": np.ones((2, 2)), "offset": 3.0})
      >>> x.shape, float(np.sum(x))
      (((2, 2), ()), 7.0)
    """
    return BlockArray(blocks)


def _from_state(blocks: list[Any]) -> BlockArray:
    return BlockArray(map(np.asarray, in_order(blocks, "BlockArray")))


def _from_named_state(state: dict[str, Any]) -> BlockArray:
    static, blocks = labels.from_state(state), _from_state(state["blocks"]).blocks
    if len(labels.names_of(static) or ()) != len(blocks):
        raise ValueError("it has not one name for each block")
    return BlockArray._unflatten(static, blocks)


extend.pytree(
    BlockArray,
    flatten=lambda x: (x._blocks, x._labels),
    restore=BlockArray._restore,
    key=jax.tree_util.SequenceKey,
    names=labels.names_of,
    to_bytes=labels.to_bytes,
    from_bytes=labels.from_bytes,
)
extend.serializable(
    BlockArray,
    "BlockArray",
    to_state=lambda x: x.blocks,
    from_state=_from_state,
    errors=(TypeError, ValueError, OverflowError),
)
extend.serializable(
    BlockArray,
    "NamedBlockArray",
    to_state=lambda x: labels.to_state(x._labels) | {"blocks": x.blocks},
    from_state=_from_named_state,
    errors=(LookupError, TypeError, ValueError, OverflowError),
    when=lambda x: x._labels is not None,
)
