"""What views and lazy constants have in common."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from .index_map import IndexMap, Shape

Static = tuple[Any, IndexMap]  # the source, and the map


class Mapped(extend.Operators):
    """A source, read through an index map. Leaves may have leading batch axes."""

    __slots__ = ("_leaves", "_map", "_source")
    _leaves: tuple[Any, ...]
    _map: IndexMap
    _source: Any  # static data that describes the source

    @classmethod
    def _holding(cls, leaves: Sequence[Any], source: Any, index_map: IndexMap) -> Self:
        new = object.__new__(cls)
        new._leaves, new._source, new._map = tuple(leaves), source, index_map
        return new

    @classmethod
    def _new(cls, leaves: Sequence[Any], source: Any, index_map: IndexMap) -> Self:
        """From leaves with one marker axis. Pickles name this method."""
        return cls._holding(cls._from_one_marker((source, index_map), leaves), source, index_map)

    @classmethod
    def _leaf_axes(cls, static: Static) -> tuple[int, int]:
        """How many marker axes the first leaf has, and how many axes follow them."""
        raise NotImplementedError

    @classmethod
    def _to_one_marker(cls, static: Static, leaves: Sequence[Any]) -> list[Any]:
        """The leaves as pickles hold them, and as they were up to version 0.5."""
        markers, core_rank = cls._leaf_axes(static)
        return [extend.with_markers(leaves[0], core_rank, markers, 1), *leaves[1:]]

    @classmethod
    def _from_one_marker(cls, static: Static, leaves: Sequence[Any]) -> list[Any]:
        markers, core_rank = cls._leaf_axes(static)
        return [extend.with_markers(leaves[0], core_rank, 1, markers), *leaves[1:]]

    @classmethod
    def _static_from_json(cls, source: Any, index_map: Any) -> tuple[Any, IndexMap]:
        raise NotImplementedError

    @property
    def _batch(self) -> Shape:
        raise NotImplementedError

    def _unbatched(self) -> Self | None:
        """The same array with its batch axes in the map, if that can be done."""
        return None if self._batch else self

    def _shifted(self, index_map: IndexMap, shifts: Sequence[Any]) -> Any:
        """The array at a map whose offset is moved by traced amounts, one for each source axis."""
        raise NotImplementedError

    def _at(self, indices: Sequence[Any]) -> jax.Array:
        """The values at in-range index arrays, one for each axis, that broadcast together."""
        raise NotImplementedError

    def _with_map(self, index_map: IndexMap) -> Self:
        return self._holding(self._leaves, self._source, index_map)

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the array's own."""
        return self._batch + self._map.shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the elements."""
        leaf = self._leaves[0]
        if not hasattr(leaf, "dtype"):
            extend.batch_shape(leaf, (), self)  # raises, with advice
        dtype: numpy.dtype[Any] = leaf.dtype
        return dtype

    @property
    def sharding(self) -> Any:
        """The sharding of the leaf."""
        return self._leaves[0].sharding

    def collapse(self, start: int, stop: int | None = None) -> Any:
        """Merge a run of axes into one.

        Args:
          start: the first axis to merge.
          stop: the axis after the last. By default, the run goes to the end.

        Returns:
          The reshaped array, which is a view whenever ``reshape`` gives one.

        Raises:
          ValueError: if ``stop`` lies before ``start``.
        """
        axes = range(self.ndim)[start:stop]
        if axes.stop < axes.start:
            raise ValueError(
                f"collapse({start}, {stop}) names no range of the axes of {self.shape}."
            )
        before, after = self.shape[: axes.start], self.shape[axes.stop :]
        return np.reshape(self, (*before, math.prod(self.shape[axes.start : axes.stop]), *after))

    def __reduce__(self) -> Any:
        static = self._source, self._map
        return self._new, (self._to_one_marker(static, self._leaves), *static)

    def _restore(self, static: Static, leaves: Sequence[Any]) -> None:
        self._leaves, (self._source, self._map) = tuple(leaves), static

    def _summary(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    __str__ = extend.show_values


def register_pytree(cls: type[Mapped]) -> None:
    extend.pytree(
        cls,
        flatten=lambda x: (x._leaves, (x._source, x._map)),
        restore=Mapped._restore,
        meaning=lambda static: json.dumps(static).encode(),
        from_bytes=lambda data: cls._static_from_json(*json.loads(data)),
        rank=lambda static: sum(cls._leaf_axes(static)),
        migration=extend.Migration(
            lambda static: cls._leaf_axes(static)[0] != 1,
            lambda static, leaves: (static, cls._to_one_marker(static, leaves)),
            cls._from_one_marker,
        ),
    )


def axis_indices(shape: Shape) -> list[jax.Array]:
    """An open grid: each axis's indices, shaped to broadcast against the others'."""
    return [
        jax.lax.broadcasted_iota(int, [n if i == axis else 1 for i, n in enumerate(shape)], axis)
        for axis in range(len(shape))
    ]


def position(index_map: IndexMap, indices: Sequence[Any], source_axis: int = 0) -> Any:
    """The source positions of index arrays, along one axis of the source."""
    if max(map(abs, index_map.reach(source_axis))) > jnp.iinfo(jnp.result_type(int)).max:
        raise OverflowError(
            "This needs positions beyond 2**31 on the device. Enable jax_enable_x64, or take "
            "slices with Python integers first."
        )
    total = jnp.asarray(index_map.offset[source_axis], int)
    for axis in index_map.moving_axes():
        if stride := index_map.strides[axis][source_axis]:
            total = total + indices[axis] * stride
    return total
