"""The ``LazyArray`` type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend

from ..linear import LinearMap, conversion, parts
from ..linear.map import inexact
from .formulas import Formula, evaluate, ones_of_delta
from .index_map import IndexMap, Shape
from .mapped import Mapped, Static, axis_indices, register_pytree
from .view import ArrayView

_SOURCE_AXES = {"full": 0, "tri": 1, "arange": 1}


class LazyArray(Mapped):
    """A constant that is a formula, times a scale factor. Make one with :mod:`jnpdispatch.lazy`.

    The scale is the only leaf, whatever the shape.

    Examples:
      >>> shift = np.lazy.eye(10**6, k=1)
      >>> print((shift @ np.arange(1e6))[:3])
      [1. 2. 3.]
    """

    __module__ = "jnpdispatch"
    __slots__ = ()
    _source: Formula

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a LazyArray with a function of np.lazy, such as np.lazy.eye.")

    @classmethod
    def _of(cls, scale: Any, formula: Formula, index_map: IndexMap) -> Self:
        scale = jnp.asarray(scale)
        shape = scale.shape + (1,) * extend.leaf_rank(len(index_map.shape))
        return cls._holding([scale.astype(scale.dtype).reshape(shape)], formula, index_map)

    @classmethod
    def _leaf_axes(cls, static: Static) -> tuple[int, int]:
        return extend.leaf_rank(len(static[1].shape)) - 1, 1

    def _with_map(self, index_map: IndexMap) -> Self:
        had, wanted = (extend.leaf_rank(len(x.shape)) for x in (self._map, index_map))
        leaf = extend.with_markers(self._leaves[0], 0, had, wanted)
        return self._holding([leaf], self._source, index_map)

    @classmethod
    def _static_from_json(cls, source: Any, index_map: Any) -> tuple[Formula, IndexMap]:
        formula, checked = Formula(*source), IndexMap.from_json(index_map)
        if formula.kind != "delta" and _SOURCE_AXES[formula.kind] != len(checked.offset):
            raise ValueError(f"the index map does not suit a lazy {formula.kind}")
        if formula.kind == "arange":
            jnp.result_type(formula.dtype, formula.start + formula.step * formula.length)
        return formula, checked

    @property
    def _batch(self) -> Shape:
        ndim = len(self._map.shape)
        return extend.batch_shape(self._leaves[0], (1,) * (extend.leaf_rank(ndim) - 1), self, ndim)

    @property
    def _scale(self) -> Any:
        return jnp.reshape(self._leaves[0], self._batch)

    def _shifted(self, index_map: IndexMap, shifts: Sequence[Any]) -> Any:
        values = evaluate(
            self._source, index_map, axis_indices(index_map.shape), self._scale, shifts
        )
        return jnp.broadcast_to(values, index_map.shape)

    def _at(self, indices: Sequence[Any]) -> jax.Array:
        shape = jnp.broadcast_shapes(*(index.shape for index in indices))
        return jnp.broadcast_to(evaluate(self._source, self._map, indices, self._scale), shape)

    @property
    def _is_zero(self) -> bool:
        is_fixed = self._source.kind == "delta" and not self._map.moving_axes()
        return is_fixed and any(self._map.offset)

    @property
    def _is_identity(self) -> bool:
        """Whether it is a multiple of one identity matrix."""
        shape, strides, offset = self._map
        is_main = strides in (((1,), (-1,)), ((-1,), (1,))) and offset == (0,)
        return self._source.kind == "delta" and is_main and shape[0] == shape[1] and not self._batch

    def __repr__(self) -> str:
        kind = "zeros" if self._is_zero else self._source.kind
        return f"{type(self).__name__}({self._summary()}, {kind})"


def _build(x: LazyArray) -> Any:
    scale = x._scale.reshape(x._batch + (1,) * len(x._map.shape))
    return jnp.broadcast_to(evaluate(x._source, x._map, axis_indices(x._map.shape), scale), x.shape)


def _to_coo(x: LazyArray) -> Any:
    line = ones_of_delta(x._map) if x._source.kind == "delta" else None
    if line is None:
        return NotImplemented
    shape = x._map.shape
    free = [axis for axis in range(len(shape)) if axis not in line.starts]
    if not line.count:
        coords: Any = {axis: numpy.zeros(0, int) for axis in range(len(shape))}
        count = 0
    else:
        along, *others = numpy.indices((line.count, *(shape[a] for a in free))).reshape(
            len(free) + 1, -1
        )
        coords = {axis: line.indices(axis)[along] for axis in line.starts} | dict(
            zip(free, others, strict=True)
        )
        count = line.count * math.prod(shape[a] for a in free)
    values = jnp.broadcast_to(x._scale[..., None], (*x._batch, count))
    return values, [coords[axis] for axis in range(len(shape))], shape


@conversion.converts(LazyArray)
def _as_map(x: LazyArray, _: jax.typing.DTypeLike) -> LinearMap:
    """The routes of a solve must see an identity or a zero for what it is."""
    (rows, columns), dtype = x.shape, inexact(x.dtype)
    if x._is_zero:
        return conversion.flat(parts.Zero((rows, columns)), dtype)
    if not x._is_identity:
        return conversion.stored(x)
    scaled = parts.Scaled((rows, rows), parts.identity(rows), x._scale.astype(dtype))
    is_real = not jnp.iscomplexobj(scaled.factor)
    return conversion.flat(scaled, dtype)._with(assume_a="her" if is_real else None)


def _to_state(x: LazyArray) -> dict[str, Any]:
    return {"scale": x._scale, "formula": x._source, "map": x._map}


def _from_state(state: dict[str, Any]) -> LazyArray:
    formula, index_map = LazyArray._static_from_json(state["formula"], state["map"])
    if formula.kind == "arange" and numpy.dtype(formula.dtype).itemsize == 8:
        ends = [formula.start + formula.step * at for at in index_map.reach()]
        extend.check_fits(numpy.array(ends), "np.load: the values of a lazy range", formula.dtype)
    return LazyArray._of(state["scale"], formula, index_map)


register_pytree(LazyArray)
extend.container(
    LazyArray,
    layer="lazy",
    materialize=jax.jit(_build, inline=True),
    to_coo=_to_coo,
    outranks=[ArrayView],
)
extend.serializable(
    LazyArray,
    "LazyArray",
    to_state=_to_state,
    from_state=_from_state,
    errors=(LookupError, TypeError, ValueError),
)
