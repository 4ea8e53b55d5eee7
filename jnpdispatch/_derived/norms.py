"""The norms that need no SVD, in terms of elementwise functions and reductions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from .._dispatch.call import Call
from .._namespace.mirrored import np


def norm(call: Call) -> Any:
    (x,) = call.operands
    order, axis, keepdims = call.options.ord, call.options.axis, call.options.keepdims
    if not jnp.issubdtype(dtype := np.result_type(x), jnp.inexact):
        # The dtype of jnp's vector_norm of integers depends on the order.
        like: Any = jnp.mean
        if call.name == "linalg.vector_norm" and order in (None, 1, 2, math.inf, -math.inf):
            like = functools.partial(call.original, ord=order)
        result = jax.eval_shape(like, jax.ShapeDtypeStruct((1,), dtype)).dtype
        x = np.astype(x, result) if jnp.issubdtype(result, jnp.inexact) else x
    if call.name == "linalg.vector_norm":
        if isinstance(order, str):
            raise call.error(f"invalid order {order!r} for a vector norm.", ValueError)
        return _vector_norm(x, order, axis, keepdims)
    call.abstract()
    ndim = np.ndim(x)
    axes = (
        normalize_axis_tuple((-2, -1), ndim)
        if call.name == "linalg.matrix_norm"
        else call.options.all_axes(ndim)
    )
    if order in (None, "fro", "f") or len(axes) == 1:
        order = None if isinstance(order, str) else order
        return _vector_norm(x, order, _plainest(axes, ndim), keepdims)
    if order not in (1, -1, math.inf, -math.inf):
        return NotImplemented
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = np.sum(np.abs(x), summed, keepdims=True)
    extreme = (
        np.max(sums, compared, keepdims=True, initial=0)
        if order > 0
        else np.min(sums, compared, keepdims=True)
    )
    return extreme if keepdims else np.squeeze(extreme, axes)


def _plainest(axes: tuple[int, ...], ndim: int) -> int | tuple[int, ...] | None:
    """Axes as a user would write them, since a simple rule may take no tuple."""
    if len(axes) == ndim:
        return None
    return axes[0] if len(axes) == 1 else axes


def _vector_norm(x: Any, order: Any, axis: Any, keepdims: bool) -> Any:
    over = {"axis": axis, "keepdims": keepdims}
    if order is None or order == 2:
        if not np.iscomplexobj(x):
            return np.sqrt(np.sum(np.square(x), **over))
        return np.sqrt(
            np.sum(np.square(np.real(x)), **over) + np.sum(np.square(np.imag(x)), **over)
        )
    size = np.abs(x)
    if order == math.inf:
        return np.max(size, initial=0, **over)
    if order == -math.inf:
        return np.min(size, **over)
    if order == 0:
        return np.sum(np.not_equal(x, 0), dtype=np.result_type(size), **over)
    if order == 1:
        return np.sum(size, **over)
    if order > 0:
        return np.power(np.sum(np.power(size, order), **over), 1 / order)
    # Written so that zeros stay zeros throughout: any zero makes the norm zero.
    nonzero = np.not_equal(size, 0)
    inverse = np.divide(np.astype(nonzero, np.result_type(size)), np.power(size, -order))
    total = np.sum(np.where(nonzero, inverse, 0), **over)
    return np.where(np.min(size, initial=1, **over) == 0, 0, np.power(total, 1 / order))
