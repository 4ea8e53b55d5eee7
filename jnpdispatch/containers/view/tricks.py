"""``as_strided`` and ``sliding_window_view``."""

import math
import operator
from typing import Any

import numpy
from numpy.lib.array_utils import normalize_axis_tuple

from jnpdispatch.extend import checked_shape
from jnpdispatch.extend import namespace as np

from .index_map import IndexMap, row_major_strides
from .view import ArrayView, checked_map


def _as_view(x: Any) -> ArrayView:
    view = ArrayView(x)._unbatched()
    return ArrayView(np.to_dense(x)) if view is None else view


def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> ArrayView:
    """A view of ``x`` with any shape and strides.

    Args:
      x: an array, or an :class:`~jnpdispatch.ArrayView`, whose base and offset are kept.
      shape: the view's shape. By default, that of ``x``.
      strides: the steps in bytes, as in NumPy. Reaching outside the base, or between its
        elements, is an error.
      subok: ignored.
      writeable: ignored, since every update makes a new array.

    Returns:
      An :class:`~jnpdispatch.ArrayView`.

    Raises:
      ValueError: if the view would reach outside the base, or between its elements.

    Examples:
      >>> print(np.lib.stride_tricks.as_strided(np.arange(5), (2, 3), (8, 4)))
      [[0 1 2]
       [2 3 4]]
    """
    who = "as_strided"
    if isinstance(x, numpy.ndarray) and not x.flags.c_contiguous:
        if not x.flags.f_contiguous:
            raise ValueError(
                f"{who}: the memory around a non-contiguous NumPy array is not copied with it. "
                "Slice an np.ArrayView instead."
            )
        view: ArrayView = _as_view(x.T).T
    else:
        view = _as_view(x)
    view = view._static()
    # A NumPy array's strides count its own bytes, even where JAX narrows its dtype.
    itemsize = (x if isinstance(x, numpy.ndarray) else view).dtype.itemsize
    shape = view.shape if shape is None else checked_shape(shape, who)
    if strides is not None and any(operator.index(stride) % itemsize for stride in strides):
        raise ValueError(
            f"{who}: the strides {tuple(strides)} fall between elements of {itemsize} bytes."
        )
    if strides is not None:
        steps = [stride // itemsize for stride in strides]
    else:
        is_contiguous = view._map.reshape((view.size,)) == IndexMap(
            (view.size,), ((1,),), view._map.offset
        )
        steps = list(row_major_strides(shape) if is_contiguous else view.element_strides)
    return view._with_map(checked_map(shape, steps, view.offset, math.prod(view._source), who))


def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> ArrayView:
    """Every window of a shape, as a view that stores none of them.

    Reductions over the window axes, and contractions with a kernel, never build the windows.
    Slice the result for stepped windows.

    Args:
      x: an array or a view.
      window_shape: the window's length along each of ``axis``.
      axis: the axes to slide along. By default, all of them.
      subok: ignored.
      writeable: ignored, since every update makes a new array.

    Returns:
      An :class:`~jnpdispatch.ArrayView`, whose last axes are those of a window.

    Raises:
      ValueError: if a window is longer than its axis.

    Examples:
      >>> windows = np.lib.stride_tricks.sliding_window_view(np.arange(5), 3)
      >>> print(windows.sum(axis=-1))
      [3 6 9]
    """
    who, view = "sliding_window_view", _as_view(x)
    window = checked_shape(window_shape, who)
    axes = (
        range(view.ndim)
        if axis is None
        else normalize_axis_tuple(axis, view.ndim, allow_duplicate=True)
    )
    if len(window) != len(axes):
        raise ValueError(f"{who}: window_shape has {len(window)} lengths for {len(axes)} axes.")
    shape = list(view.shape)
    for along, length in zip(axes, window, strict=True):
        if length > shape[along]:
            raise ValueError(
                f"{who}: a window of {length} is larger than axis {along}, of length "
                f"{shape[along]}."
            )
        shape[along] -= length - 1
    strides = view._map.strides
    return view._with_map(
        IndexMap((*shape, *window), (*strides, *(strides[a] for a in axes)), view._map.offset)
    )
