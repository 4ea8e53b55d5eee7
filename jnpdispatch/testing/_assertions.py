"""NumPy's assertions, with a check of structure first."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.containers.block import BlockArray, BlockMatrix
from jnpdispatch.containers.sparse import SparseArray
from jnpdispatch.extend import namespace as np


def on_host(x: Any) -> Any:
    """A dense NumPy array, in a dtype that NumPy can compute with."""
    array = numpy.asarray(np.to_dense(x) if extend.is_container(x) else x)
    is_exotic = array.dtype.isbuiltin == 2 and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(numpy.float32) if is_exotic else array


def _is_scalar(x: object) -> bool:
    return not extend.is_container(x) and not isinstance(x, list | tuple) and not np.ndim(x)


def _shape(x: Any) -> Any:
    return np.shape(x) if extend.is_container(x) else numpy.shape(x)


def _compare(check: Callable[..., None], actual: Any, desired: Any, where: str) -> None:
    def require(condition: bool, message: str) -> None:
        if not condition:
            raise AssertionError(f"{message}. {where}".strip())

    pair = actual, desired
    if any(isinstance(x, BlockArray) for x in pair):
        require(
            all(isinstance(x, BlockArray) or _is_scalar(x) for x in pair),
            f"Structures differ: {type(actual).__name__} and {type(desired).__name__}",
        )
        counts = [len(x) for x in pair if isinstance(x, BlockArray)]
        require(counts[0] == counts[-1], f"Block counts differ: {counts[0]} and {counts[-1]}")
        names = [x.names for x in pair if isinstance(x, BlockArray) and x._labels is not None]
        require(len(set(names)) < 2, f"Block names differ: {' and '.join(map(str, names))}")
        for i in range(counts[0]):
            left, right = (x[i] if isinstance(x, BlockArray) else x for x in pair)
            # Only a scalar that stands for the whole is broadcast, not a scalar block.
            if len(counts) == 2:
                require(
                    _shape(actual[i]) == _shape(desired[i]),
                    f"Block {i} has the shapes {_shape(actual[i])} and {_shape(desired[i])}",
                )
            _compare(check, left, right, f"{where} In block {i}.")
        return
    if not any(map(_is_scalar, pair)):
        require(
            _shape(actual) == _shape(desired),
            f"Shapes differ: {_shape(actual)} and {_shape(desired)}",
        )
    if all(isinstance(x, BlockMatrix) for x in pair):
        sizes = [(x.row_sizes, x.column_sizes) for x in pair]
        require(sizes[0] == sizes[1], f"Partitions differ: {sizes[0]} and {sizes[1]}")
        pair = np.block(actual), np.block(desired)
    if all(isinstance(x, SparseArray) for x in pair) and math.prod(pair[0].shape) > 2**20:
        either = np.zeros_like(np.logical_or(*pair))  # to put both on one pattern
        pair = (pair[0] + either).values, (pair[1] + either).values
    check(*map(on_host, pair), err_msg=where.strip())


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: str = "",
) -> None:
    """Assert that two arrays or containers have one structure, and values that are close.

    Blocks and shapes must match, except that a scalar is compared with every element. How the
    values are stored (sparse, lazy, a view) does not count as structure.

    Args:
      actual: an array or any container.
      desired: what it should be.
      rtol: the tolerance, relative to ``desired``.
      atol: the absolute tolerance.
      equal_nan: whether NaN equals NaN.
      err_msg: is added to the error's message.

    Raises:
      AssertionError: if they differ.

    Examples:
      >>> np.testing.assert_allclose(np.sparse.eye(2), np.eye(2) + 1e-6, atol=1e-5)
    """
    check = functools.partial(
        numpy.testing.assert_allclose, rtol=rtol, atol=atol, equal_nan=equal_nan
    )
    _compare(check, actual, desired, err_msg)


def assert_array_equal(actual: Any, desired: Any, err_msg: str = "") -> None:
    """Assert that two arrays or containers have one structure, and equal values.

    Structure means what it does for :func:`assert_allclose`.

    Args:
      actual: an array or any container.
      desired: what it should be.
      err_msg: is added to the error's message.

    Raises:
      AssertionError: if they differ.

    Examples:
      >>> np.testing.assert_array_equal(np.blockarray([[1, 2]]), np.array([1, 2]))
      Traceback (most recent call last):
      AssertionError: Structures differ: BlockArray and ...
    """
    _compare(numpy.testing.assert_array_equal, actual, desired, err_msg)
