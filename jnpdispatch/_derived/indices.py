"""Reading an index expression."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from .._dispatch.densify import to_dense
from .._dispatch.table import is_container
from .._namespace.mirrored import np

DynamicSlice: Any = type(jax.ds(0, 1))


def expand_index(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """Write an index out, with one item for each axis, besides ``None`` for new axes.

    Args:
      index: whatever may stand between square brackets.
      shape: that of the array. Bounds are not checked against it.

    Returns:
      A list. An item is an ``int``, a ``slice``, a ``jax.ds``, a NumPy integer array, or a traced
      integer array of any rank. Masks become the arrays of their true positions. An ellipsis that
      covers no axis stays, since it separates index arrays, and so does a scalar ``bool``.

    Raises:
      IndexError: if there are too many indices or ellipses, or a mask does not fit.

    Examples:
      >>> extend.expand_index((..., 1), (4, 5))
      [slice(None, None, None), 1]
    """
    items = [_read(item) for item in (index if isinstance(index, tuple) else (index,))]
    if sum(item is ... for item in items) > 1:
        raise IndexError("An index can only have a single ellipsis ('...').")
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(
            f"Too many indices: the array has {len(shape)} axes, but {used} were indexed."
        )
    rest = [slice(None)] * (len(shape) - used)
    expanded: list[Any] = []
    axis = 0
    for item in items:
        if item is ... and rest:
            expanded += rest
            axis, rest = axis + len(rest), []
        elif _is_mask(item):
            if item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(
                    f"A mask of shape {item.shape} does not fit axis {axis} of {shape}."
                )
            expanded += map(numpy.asarray, (np if is_container(item) else numpy).nonzero(item))
        else:
            expanded.append(item)
        axis += _axes_used(item)
    return expanded + rest


def _is_mask(item: object) -> bool:
    return getattr(item, "dtype", None) == numpy.dtype(bool)


def _axes_used(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return int(item.ndim) if _is_mask(item) else 1


def _read(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, int | DynamicSlice):
        return item
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
            raise IndexError(
                "Slice bounds must be static. For a traced start use jax.ds(start, size)."
            )
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if is_container(item):
        if _is_mask(item) and np.shape(item):
            return item
        item = to_dense(item)
    if isinstance(item, jax.core.Tracer):
        if _is_mask(item):
            raise jax.errors.NonConcreteBooleanIndexError(item)
    else:
        item = numpy.asarray(jax.device_get(item) if isinstance(item, jax.Array) else item)
    if not (_is_mask(item) or jnp.issubdtype(item.dtype, jnp.integer)):
        raise TypeError(f"An index must be an integer or boolean, not of type {item.dtype}.")
    return item.item() if isinstance(item, numpy.ndarray) and not item.ndim else item
