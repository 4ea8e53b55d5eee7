"""The constructors of ``np.lazy``."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch.extend import checked_shape

from .formulas import Formula
from .index_map import IndexMap, Shape
from .lazy import LazyArray


def _unit(formula: Formula, index_map: IndexMap, dtype: DTypeLike | None) -> LazyArray:
    return LazyArray._of(jnp.ones((), dtype), formula, index_map)


def constant(shape: Shape, value: Any) -> LazyArray:
    return LazyArray._of(value, Formula("full"), IndexMap(shape, ((),) * len(shape), ()))


def full(shape: Any, fill_value: Any, dtype: DTypeLike | None = None) -> LazyArray:
    """An array with one value everywhere. The value is a scalar, and may be traced.

    Args:
      shape: that of the array.
      fill_value: the value.
      dtype: by default, that of the value.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Raises:
      ValueError: if the value is no scalar.

    Examples:
      >>> print(np.sum(np.lazy.full((1000, 1000), 0.5)))
      500000.0
    """
    value = jnp.asarray(fill_value, dtype)
    if value.ndim:
        raise ValueError(
            f"np.lazy.full takes a scalar, not the shape {value.shape}. Broadcast an "
            "np.ArrayView instead."
        )
    return constant(checked_shape(shape, "np.lazy.full"), value)


def ones(shape: Any, dtype: DTypeLike | None = None) -> LazyArray:
    """An array of ones.

    Args:
      shape: that of the array.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Examples:
      >>> print(np.lazy.ones((2, 3)) @ np.arange(3.0))
      [3. 3.]
    """
    return full(shape, jnp.ones((), dtype))


def zeros(shape: Any, dtype: DTypeLike | None = None) -> LazyArray:
    """An array of zeros. Beside a sparse array, it has no entries.

    Args:
      shape: that of the array.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Examples:
      >>> np.sparse.eye(2) + np.lazy.zeros((2, 2))
      SparseArray(float32[2,2], nnz=2)
    """
    shape = checked_shape(shape, "np.lazy.zeros")
    return _unit(Formula("delta"), IndexMap(shape, ((0,),) * len(shape), (1,)), dtype)


def _band(kind: str, n: int, m: int | None, k: int, dtype: DTypeLike | None) -> LazyArray:
    who = "np.lazy.eye" if kind == "delta" else "np.lazy.tri"
    if isinstance(n, tuple | list):
        raise TypeError(
            f"{who} takes a number of rows, and not the shape {n}. For operands of that shape, "
            "pass math.prod(shape): a flat matrix takes on the shapes of the map that it meets."
        )
    shape = checked_shape((n, n if m is None else m), who)
    return _unit(Formula(kind), IndexMap(shape, ((1,), (-1,)), (operator.index(k),)), dtype)


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> LazyArray:
    """An ``N`` by ``M`` matrix with ones on diagonal ``k``. Multiplying by it is a shift.

    Args:
      N: the number of rows.
      M: that of columns, which by default is ``N``.
      k: 0 for the main diagonal, and positive above it.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Raises:
      TypeError: if ``N`` is a shape.

    Examples:
      >>> print(np.lazy.eye(3, k=1) @ np.array([1.0, 2.0, 3.0]))
      [2. 3. 0.]
    """
    return _band("delta", N, M, k, dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> LazyArray:
    """A matrix with ones on and below diagonal ``k``. Multiplying by it is a cumulative sum.

    Args:
      N: the number of rows.
      M: that of columns, which by default is ``N``.
      k: 0 for the main diagonal, and positive above it.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Raises:
      TypeError: if ``N`` is a shape.

    Examples:
      >>> print(np.lazy.tri(3) @ np.array([1.0, 2.0, 3.0]))
      [1. 3. 6.]
    """
    return _band("tri", N, M, k, dtype)


def delta(shape: Any, dtype: DTypeLike | None = None) -> LazyArray:
    """The Kronecker delta of any rank: one where all the indices are equal, and else zero.

    Args:
      shape: that of the array.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Examples:
      >>> print(np.sum(np.lazy.delta((3, 3, 3))))
      3.0
    """
    shape = checked_shape(shape, "np.lazy.delta")
    others = range(1, len(shape))
    strides = tuple(
        tuple((axis == 0) - (axis == other) for other in others) for axis in range(len(shape))
    )
    return _unit(Formula("delta"), IndexMap(shape, strides, (0,) * len(others)), dtype)


def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: DTypeLike | None = None
) -> LazyArray:
    """Evenly spaced values, as ``numpy.arange`` gives them. The arguments must be concrete.

    Args:
      start: the first value. If it is the only argument, it is ``stop``, and the values start at 0.
      stop: the values end before this.
      step: by default, 1.
      dtype: by default, an integer if all three are, and else JAX's float.

    Returns:
      A :class:`~jnpdispatch.LazyArray`.

    Raises:
      ValueError: if the step is zero.
      OverflowError: if a value does not fit an integer dtype.

    Examples:
      >>> print(np.lazy.arange(1, 7, 2))
      [1 3 5]
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (1 if x is None else numpy.asarray(x).item() for x in given)
    if not step:
        raise ValueError("np.lazy.arange: the step cannot be zero.")
    is_whole = all(isinstance(x, int) for x in (start, stop, step))
    length = max(-((start - stop) // step) if is_whole else math.ceil((stop - start) / step), 0)
    result = jax.dtypes.canonicalize_dtype((int if is_whole else float) if dtype is None else dtype)
    # NumPy rounds the first two values to the dtype, and steps by their difference.
    if jnp.issubdtype(result, jnp.integer):
        start, step = int(start), int(start + step) - int(start)
        ends, limits = (start, start + step * (length - 1)), jnp.iinfo(result)
        if length and not limits.min <= min(ends) <= max(ends) <= limits.max:
            raise OverflowError(f"np.lazy.arange: {ends[0]} to {ends[1]} does not fit in {result}.")
    else:
        first, second = numpy.array([start, start + step], float if dtype is None else result).real
        start, step = float(first), float(second - first)
    formula = Formula("arange", start, step, length, result.name)
    return _unit(formula, IndexMap((length,), ((1,),), (0,)), result)
