"""From a user's values and coordinates to a pattern and a leaf."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import checked_shape

from .coordinates import Indices, Shape
from .kernels import host, leaves, tiers
from .kernels.moves import take_or
from .pattern import Pattern
from .plan.entries import Arrangement, arrange

Values = jax.Array | numpy.ndarray[Any, Any]


class IndexRangeError(IndexError, ValueError):
    """An entry lies outside the shape."""


def is_host_scalar(x: object) -> bool:
    return isinstance(x, int | float | complex | numpy.generic)


def is_host_zero(x: object) -> bool:
    return is_host_scalar(x) and bool(x == 0)


def _without_mask(x: object, who: str) -> None:
    if isinstance(x, numpy.ma.MaskedArray):
        raise ValueError(f"{who}: a masked array would lose its mask. Use x.filled(0).")


def concrete(x: Any, who: str, what: str = "the values") -> Indices:
    _without_mask(x, who)
    try:
        return host.fetched(x)
    except jax.errors.TracerArrayConversionError as error:
        raise extend.DispatchError(
            f"{who}: a SparseArray's pattern is fixed on the host, so {what} cannot be traced. "
            "Inside jit even np.arange(3) is traced: use NumPy arrays (numpy.arange), do this "
            "outside the transform, or use np.sparse.DynamicArray."
        ) from error


def as_values(values: Any, who: str) -> Values:
    """A JAX array as it is, and a NumPy array in the dtype that JAX would give it."""
    _without_mask(values, who)
    if isinstance(values, numpy.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("="))
        return numpy.asarray(values, dtype)
    return extend.values_of(values, who)


def _packed(pattern: Pattern, _: None, values: Any) -> Any:
    return leaves.pack(pattern, host.read(values))


def leaf_of(pattern: Pattern, values: Values) -> Any:
    """The leaf for values in row-major order."""
    if not isinstance(values, numpy.ndarray):
        return tiers.run(_packed, pattern, None, values)
    with host.running(host.Placement()):
        return _packed(pattern, None, values)


def placement(values: Sequence[Any]) -> host.Placement | None:
    """As ``host.placement``. But uncommitted values go to the host inside a transform too."""
    if any(isinstance(x, jax.core.Tracer) or getattr(x, "committed", False) for x in values):
        return host.placement(values)
    return host.Placement()


def nonzeros(x: Any, dtype: DTypeLike | None = None) -> tuple[Values, Sequence[Indices], Shape]:
    """The values, coordinates and shape of a dense array, without its zeros."""
    who = "np.sparse.asarray"
    dense = concrete(x, who, "a dense array (see np.sparse.extract), or another array's indices,")
    values = as_values(dense, who) if dtype is None else dense.astype(jnp.result_type(dtype))
    kept = values != 0
    return values[kept], numpy.nonzero(kept) if dense.ndim else (), dense.shape


def flattened(values: Values, axes: list[Any], who: str) -> tuple[Values, list[Indices]]:
    """The values with one axis of entries, after any batch axes, and an index array to match."""
    if not axes:
        return values if values.ndim else values[None], axes
    rank = max(1, *(c.ndim for c in axes))
    shapes = [values.shape[-rank:], *(c.shape for c in axes)]
    mismatch = ValueError(
        f"{who}: the values have shape {values.shape}, but the indices have the shapes "
        f"{', '.join(map(str, shapes[1:]))}."
    )
    # Lists of different lengths are a slip, even where one of them has length one.
    if rank == 1 and len(set(shapes) - {()}) > 1:
        raise mismatch
    try:
        entries = numpy.broadcast_shapes(*shapes)
    except ValueError:
        raise mismatch from None
    batch = values.shape[:-rank]
    if values.shape != (*batch, math.prod(entries)):
        values = host.xp().broadcast_to(values, batch + entries).reshape(*batch, math.prod(entries))
    return values, [c.__array_namespace__().broadcast_to(c, entries).ravel() for c in axes]


def index_arrays(coords: Any, who: str) -> list[Any]:
    if isinstance(coords, Mapping):
        raise TypeError(f"{who}: pass a sequence of index arrays, not a {type(coords).__name__}.")
    return list(coords)


def check_index_types(axes: list[Any], shape: Shape, who: str) -> None:
    if len(axes) != len(shape):
        raise ValueError(
            f"{who}: the shape {shape} needs {len(shape)} index arrays, not {len(axes)}."
        )
    for axis, c in enumerate(axes):
        if c.size and c.dtype.kind not in "iu":
            raise TypeError(
                f"{who}: indices must be integers, but those of axis {axis} are {c.dtype}."
            )


def check_indices(axes: list[Indices], shape: Shape, who: str) -> None:
    check_index_types(axes, shape, who)
    for axis, (c, length) in enumerate(zip(axes, shape, strict=True)):
        if c.size and not 0 <= c.min() <= c.max() < length:
            bad = c.min() if c.min() < 0 else c.max()
            raise IndexRangeError(
                f"{who}: the index {bad} is out of range for axis {axis} of the shape {shape}."
            )


def assemble(values: Any, coords: Sequence[Any], shape: Any) -> tuple[Pattern, Any]:
    who = "np.sparse.from_coo"
    axes = [concrete(c, who, "the coordinates") for c in index_arrays(coords, who)]
    shape = checked_shape(shape, who)
    check_indices(axes, shape, who)
    values = as_values(values, who)
    with host.running(placement([values])):
        values, axes = flattened(host.read(values), axes, who)
        return _gathered(arrange(axes, shape, values.shape[-1]), values)


def assembled(plan: Arrangement, values: Values, batch: int) -> tuple[Pattern, Any]:
    """For a plan that numbers the values through all but ``batch`` leading axes."""
    with host.running(placement([values])):
        shape = *values.shape[:batch], math.prod(values.shape[batch:])
        return _gathered(plan, host.read(values).reshape(shape))


def _gathered(plan: Arrangement, values: Values) -> tuple[Pattern, Any]:
    return plan.pattern, leaves.arrange(plan, lambda source: take_or(values, source, axis=-1))
