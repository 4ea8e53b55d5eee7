"""The ``ArrayView`` type."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import checked_shape
from jnpdispatch.extend import namespace as np

from . import frame, reach
from .index_map import IndexMap, Shape, row_major_strides
from .mapped import Mapped, Static, axis_indices, position, register_pytree

_SMALL = 4096  # elements
# Re-indexing changes a view's number of axes, and reshaping the leaf to match would copy the base.
# So the leaf has markers to spare, and a negative axis of vmap falls on one of them.
_MARKERS = (1,) * 8


def _marked(base: jax.Array) -> jax.Array:
    return base.reshape(_MARKERS + base.shape)


def checked_map(
    shape: Shape, strides: Sequence[int], offset: int, base_size: int, who: str
) -> IndexMap:
    if len(strides) != len(shape):
        raise ValueError(
            f"{who}: the shape {shape} needs {len(shape)} strides, not {len(strides)}."
        )
    index_map = IndexMap(
        shape, tuple((operator.index(s),) for s in strides), (operator.index(offset),)
    )
    low, high = index_map.reach()
    if index_map.size and (low < 0 or high >= base_size):
        raise ValueError(
            f"{who}: these strides reach elements {low} to {high}, outside the base of "
            f"{base_size} elements."
        )
    return index_map


class ArrayView(Mapped):
    """A strided view of an array, as in NumPy. Re-indexing it computes nothing.

    Args:
      base: the array to read. Strides and the offset count its elements in row-major order.
      shape: the view's shape. By default, the base's.
      element_strides: the step along each axis. By default, row-major for ``shape``.
      offset: the position of the first element.

    Examples:
      >>> v = np.ArrayView(np.arange(12).reshape(3, 4))[::2, ::-1]
      >>> v.element_strides, v.offset
      ((8, -1), 3)
      >>> print(np.to_dense(v))
      [[ 3  2  1  0]
       [11 10  9  8]]
    """

    __module__ = "jnpdispatch"
    __slots__ = ()
    # The source is the base's shape. The leaves are the base and, after a traced index, a shift.

    def __init__(
        self,
        base: Any,
        shape: Any = None,
        element_strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        if isinstance(base, ArrayView) and shape is None and element_strides is None and not offset:
            self._leaves, self._source, self._map = base._leaves, base._source, base._map
            return
        if extend.is_container(base) and not isinstance(base, ArrayView):
            raise extend.DispatchError(
                f"ArrayView({type(base).__name__}): a view needs a dense base. Call np.to_dense "
                "first."
            )
        base = np.to_dense(base)
        shape = base.shape if shape is None else checked_shape(shape, "ArrayView")
        strides = row_major_strides(shape) if element_strides is None else element_strides
        self._map = checked_map(shape, strides, offset, base.size, "ArrayView")
        self._leaves, self._source = (_marked(base),), base.shape

    @classmethod
    def _static_from_json(cls, source: Any, index_map: Any) -> tuple[Any, IndexMap]:
        return tuple(source), IndexMap.from_json(index_map)

    @classmethod
    def _leaf_axes(cls, static: Static) -> tuple[int, int]:
        return len(_MARKERS), len(static[0])

    @property
    def _base_batch(self) -> Shape:
        core = _MARKERS[1:] + self._source
        return extend.batch_shape(self._leaves[0], core, self, len(self._map.shape))

    @property
    def _batch(self) -> Shape:
        batch = self._base_batch
        if len(self._leaves) == 1:
            return batch
        return jnp.broadcast_shapes(batch, extend.batch_shape(self._leaves[1], (), self))

    @property
    def weak_type(self) -> bool:
        """Whether the base is weakly typed."""
        return bool(getattr(self._leaves[0], "weak_type", False))

    @property
    def base(self) -> jax.Array:
        """The array that is read, after any batch axes."""
        first = len(self._base_batch)
        return jnp.squeeze(self._leaves[0], tuple(range(first, first + len(_MARKERS))))

    @property
    def element_strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements of the base."""
        batch = self._base_batch
        outer = row_major_strides(batch + self._source)[: len(batch)]
        return (
            (0,) * (len(self._batch) - len(batch)) + outer + tuple(s for (s,) in self._map.strides)
        )

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        return tuple(stride * self.dtype.itemsize for stride in self.element_strides)

    @property
    def offset(self) -> Any:
        """The first element's position in the base. After a traced index, it is an array."""
        (static,) = self._map.offset
        return static if len(self._leaves) == 1 else static + self._leaves[1][..., 0]

    def _unbatched(self) -> Self | None:
        batch = self._batch
        if not batch or len(self._leaves) > 1:
            return None if batch else self
        index_map = IndexMap(
            self.shape, tuple((s,) for s in self.element_strides), self._map.offset
        )
        return self._holding([_marked(self.base)], batch + self._source, index_map)

    def _with_base(self, base: Any) -> Self:
        return self._holding([_marked(base), *self._leaves[1:]], self._source, self._map)

    def _shifted(self, index_map: IndexMap, shifts: Sequence[Any]) -> Self:
        if math.prod(self._source) > jnp.iinfo(jnp.result_type(int)).max:
            raise OverflowError(
                "A traced index into a base of over 2**31 elements needs jax_enable_x64."
            )
        shift = sum(self._leaves[1:], jnp.reshape(shifts[0], (1,)))
        return self._holding([self._leaves[0], shift], self._source, index_map)

    def _positions(self, indices: Sequence[Any]) -> Any:
        """Positions in the flat base."""
        if math.prod(self._source) > jnp.iinfo(jnp.result_type(int)).max:
            raise OverflowError(
                "Index arrays into a base of over 2**31 elements need jax_enable_x64."
            )
        static = position(self._map, indices)
        shape = jnp.broadcast_shapes(*(index.shape for index in indices))
        return jnp.broadcast_to(sum((leaf[0] for leaf in self._leaves[1:]), static), shape)

    def _at(self, indices: Sequence[Any]) -> jax.Array:
        positions = self._positions(indices)
        if not positions.size:
            return jnp.zeros_like(self._leaves[0], shape=positions.shape)
        return jnp.ravel(self._leaves[0])[positions]

    def _static(self) -> Self:
        """A view with no traced offset, of just the stretch of the base that this one reaches."""
        if len(self._leaves) == 1 or not self._map.size:
            return self._holding(self._leaves[:1], self._source, self._map)
        low, high = self._map.reach()
        stretch = lax.dynamic_slice(
            jnp.ravel(self._leaves[0]), self._leaves[1] + low, [high - low + 1]
        )
        return self._holding(
            [_marked(stretch)],
            stretch.shape,
            self._map._replace(offset=(self._map.offset[0] - low,)),
        )

    def __jax_array__(self) -> jax.Array:
        return _to_dense(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray[Any, Any]:
        return numpy.array(_to_dense(self), dtype, copy=copy)

    def tolist(self) -> Any:
        """The values, as nested lists."""
        return _to_dense(self).tolist()

    def __reduce__(self) -> Any:
        """It holds only the elements in reach. The rest of the base comes back as zeros."""
        leaf, *shifts = self._to_one_marker((self._source, self._map), self._leaves)
        if not isinstance(leaf, jax.Array):
            return super().__reduce__()
        layout = leaf.shape, leaf.shape[: -1 - len(self._source)], self._map, shifts
        mask = reach.reached_in_leaf(*layout)
        if mask.all():
            return super().__reduce__()
        return _unpickle, (type(self), leaf[mask], *layout)

    def __copy__(self) -> Self:
        return self._holding(self._leaves, self._source, self._map)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._holding(copy.deepcopy(self._leaves, memo), self._source, self._map)

    def __repr__(self) -> str:
        strides = tuple(stride for (stride,) in self._map.strides)
        offset = self._map.offset[0] if len(self._leaves) == 1 else "traced"
        return (
            f"{type(self).__name__}({self._summary()}, base_shape={self._source}, "
            f"element_strides={strides}, offset={offset})"
        )


def _unpickle(
    cls: type[ArrayView],
    values: jax.Array,
    shape: Shape,
    batch: Shape,
    index_map: IndexMap,
    shifts: Sequence[Any],
) -> ArrayView:
    mask = reach.reached_in_leaf(shape, batch, index_map, shifts)
    leaf = jnp.zeros_like(values, shape=shape).at[mask].set(values)
    return cls._new([leaf, *shifts], shape[len(batch) + 1 :], index_map)


def _read_one(view: ArrayView) -> Any:
    if batch := view._batch:
        cores = (_MARKERS + view._source, (1,))
        leaves = [
            jnp.broadcast_to(x, batch + core) for x, core in zip(view._leaves, cores, strict=False)
        ]
        return jax.vmap(_read_one)(view._holding(leaves, view._source, view._map))
    low, high = view._map.reach()
    if len(view._leaves) > 1 and high - low > 4 * view._map.size:
        return view._at(axis_indices(view.shape))  # cheaper than slicing out all that lies between
    view = view._static()
    return frame.read(view.base, view._map)


_read = jax.jit(_read_one, inline=True)


def _to_dense(view: ArrayView) -> jax.Array:
    leaf, (offset,) = view._leaves[0], view._map.offset
    is_local = (
        isinstance(leaf, jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and len(leaf.devices()) == 1
    )
    if (
        is_local
        and offset
        and 0 < view._map.size <= _SMALL
        and leaf.size < 2**31
        and not view._batch
    ):
        # With the offset as an argument, a loop over rows compiles once.
        view = view._shifted(view._map._replace(offset=(0,)), [jax.device_put(numpy.int32(offset))])
    values: jax.Array = _read(view)
    return values


def _without_the_rest(view: ArrayView) -> ArrayView:
    """The same array, on a base that holds nothing which the view cannot read."""
    mask, moving = reach.reached(view._map), view._map.moving_axes()
    if mask.all() and len(mask) == math.prod(view._source):
        return view
    distinct = tuple(n if axis in moving else min(n, 1) for axis, n in enumerate(view.shape))
    if math.prod(distinct) <= len(mask):
        copied = ArrayView(_to_dense(view._with_map(view._map._replace(shape=distinct))))
        return copied._with_map(copied._map.broadcast_to(view.shape))
    # Overlapping windows: a copy would be larger than the stretch of the base that they lie in.
    start = int(view.offset) + view._map.reach()[0] - view._map.offset[0]
    stretch = numpy.asarray(view.base).ravel()[start : start + len(mask)].copy()
    stretch[~mask] = 0
    return ArrayView(stretch, view.shape, view.element_strides, int(view.offset) - start)


def _to_state(view: ArrayView) -> dict[str, Any]:
    unbatched = view._unbatched()
    view = ArrayView(_to_dense(view)) if unbatched is None else _without_the_rest(unbatched)
    return {
        "base": view.base,
        "shape": view.shape,
        "element_strides": view.element_strides,
        "offset": int(view.offset),
    }


register_pytree(ArrayView)
extend.container(ArrayView, layer="lazy", materialize=_to_dense)
extend.serializable(
    ArrayView,
    "ArrayView",
    to_state=_to_state,
    from_state=lambda state: ArrayView(**state),
    errors=(TypeError, ValueError, OverflowError),
)
