"""Making sparse arrays."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch.extend import checked_shape

from .array import SparseArray, from_coo
from .assembly import as_values, concrete, placement
from .interop.convert import asarray as asarray  # pickles name these three here
from .kernels import host
from .kernels.moves import cast
from .sampling import extract as extract
from .sampling import sampled_matmul as sampled_matmul


def _host_dtype(dtype: DTypeLike | None) -> numpy.dtype[Any]:
    return jnp.result_type(float if dtype is None else dtype)


def zeros(shape: Any, dtype: DTypeLike | None = None) -> SparseArray:
    """A sparse array with no entries.

    Args:
      shape: that of the array.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Examples:
      >>> np.sparse.zeros((2, 3))
      SparseArray(float32[2,3], nnz=0)
    """
    shape = checked_shape(shape, "np.sparse.zeros")
    return from_coo(numpy.zeros(0, _host_dtype(dtype)), [numpy.zeros(0, int)] * len(shape), shape)


def diagonal_rows(shape: Sequence[int], offset: int) -> Any:
    return numpy.arange(max(0, -offset), max(min(shape[0], shape[1] - offset), 0, -offset))


def eye(n: int, m: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> SparseArray:
    """An ``n`` by ``m`` matrix with ones on diagonal ``k``.

    Args:
      n: the number of rows.
      m: that of columns, which by default is ``n``.
      k: 0 for the main diagonal, and positive above it.
      dtype: by default, JAX's float.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Examples:
      >>> print(np.sparse.eye(2, 3, k=1))
      [[0. 1. 0.]
       [0. 0. 1.]]
    """
    shape = checked_shape((n, n if m is None else m), "np.sparse.eye")
    rows = diagonal_rows(shape, operator.index(k))
    return from_coo(numpy.ones(len(rows), _host_dtype(dtype)), (rows, rows + k), shape)


def diags(
    diagonals: Any, offsets: Any = 0, shape: Any = None, dtype: DTypeLike | None = None
) -> SparseArray:
    """A matrix from its diagonals, as ``scipy.sparse.diags_array`` makes it.

    Args:
      diagonals: an array or a scalar for each offset, or just one if ``offsets`` is an integer.
        They may be traced. One that is too long loses its end.
      offsets: 0 for the main diagonal, and positive above it.
      shape: by default, the square that the first diagonal fits.
      dtype: by default, that of the diagonals.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Raises:
      ValueError: if the diagonals and the offsets differ in number, or a diagonal is too short.

    Examples:
      >>> print(np.sparse.diags([-1.0, 2.0], [-1, 0], (2, 2)))
      [[ 2.  0.]
       [-1.  2.]]
    """
    who = "np.sparse.diags"
    if isinstance(diagonals, Mapping):
        raise TypeError(f"{who}: pass the diagonals and their offsets as two lists, not a mapping.")
    offsets = concrete(offsets, who, "the offsets")
    diagonals = [as_values(d, who) for d in (diagonals if offsets.ndim else [diagonals])]
    offsets = list(map(operator.index, offsets.ravel()))
    if len(diagonals) != len(offsets) or len(set(offsets)) != len(offsets) or not offsets:
        raise ValueError(
            f"{who}: {len(diagonals)} diagonals need as many distinct offsets, not {offsets}."
        )
    if shape is None and not diagonals[0].ndim:
        raise ValueError(f"{who}: with scalar diagonals, pass shape=.")
    shape = checked_shape(
        (len(diagonals[0]) + abs(offsets[0]),) * 2 if shape is None else shape, who
    )
    if len(shape) != 2:
        raise ValueError(f"{who} makes a matrix, not the shape {shape}.")
    rows = [diagonal_rows(shape, offset) for offset in offsets]
    for diagonal, offset, along in zip(diagonals, offsets, rows, strict=True):
        if diagonal.ndim > 1 or 1 != diagonal.size < len(along):
            raise ValueError(
                f"{who}: diagonal {offset} of the shape {shape} has {len(along)} elements, "
                f"but its values have shape {diagonal.shape}."
            )
    dtype = jnp.result_type(*diagonals) if dtype is None else jnp.result_type(dtype)
    with host.running(placement(diagonals)):
        fitted = [
            host.xp().broadcast_to(cast(host.read(d), dtype).ravel()[: len(r)], r.shape)
            for d, r in zip(diagonals, rows, strict=True)
        ]
        values = host.xp().concatenate(fitted)
        values = values if host.committed_device() is None else host.as_result(values)
    columns = numpy.concatenate(list(map(operator.add, rows, offsets)))
    return from_coo(values, (numpy.concatenate(rows), columns), shape)
