"""Our matrices and blocks in SCICO.

SCICO's code always gets SCICO's own ``BlockArray``. Ours cannot stand in for it: ``x.sum()`` goes
block by block there, and ``L21Norm`` and others rely on that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import scico.linop
import scico.numpy
from jax.typing import DTypeLike

from .. import extend
from ..containers.block import BlockArray
from ..containers.block.labels import conflict
from ..containers.block.structure import nested_size
from ..extend import namespace as np
from ._operands import as_dense, as_operator, vector_dtype, vector_shapes

__all__ = ["from_scico", "operator", "to_scico", "wrap"]


def _is_theirs(x: Any) -> bool:
    return isinstance(x, scico.numpy.BlockArray)


def _is_whole(x: Any) -> bool:
    return extend.is_container(x) or _is_theirs(x)


def to_scico(x: Any) -> Any:
    """Convert each of our ``BlockArray``\\ s in a pytree to SCICO's.

    SCICO's blocks have no names, and share a dtype. They are dense, under the densify policy.
    """

    def convert(x: Any) -> Any:
        if not extend.is_container(x):
            return x
        if not isinstance(x, BlockArray):
            raise TypeError(
                f"interop.scico: SCICO has no type for a {type(x).__name__}. Pass operator(A) for "
                "a linear map, or np.to_dense(A) for data."
            )
        if any(isinstance(block, BlockArray) for block in x.blocks):
            raise TypeError(
                "interop.scico: SCICO's blocks cannot be nested. Use "
                "np.blockarray(jax.tree.leaves(x)), or np.ravel on the nested block."
            )
        return scico.numpy.blockarray([as_dense(block).astype(x.dtype) for block in x.blocks])

    return jax.tree.map(convert, x, is_leaf=_is_whole)


def from_scico(x: Any, like: Any = None) -> Any:
    """Convert each of SCICO's ``BlockArray``\\ s in a pytree to ours.

    One gets the names of the first ``BlockArray`` in the pytree ``like`` that has its shape.
    """
    models = [y for y in jax.tree.leaves(like, _is_whole) if isinstance(y, BlockArray)]

    def convert(x: Any) -> Any:
        if not _is_theirs(x):
            return x
        model = next((y for y in models if y.shape == x.shape), None)
        return BlockArray(x.arrays) if model is None else model._like(x.arrays)

    return jax.tree.map(convert, x, is_leaf=_is_whole)


def _paired_by_name(arguments: Any) -> Any:
    """SCICO pairs blocks by position, so arrays with the same names must have one order."""
    seen: list[BlockArray] = []

    def ordered(x: Any) -> Any:
        if not isinstance(x, BlockArray) or x.names is None:
            return x
        for first in seen:
            if set(first.names) == set(x.names):
                return first._like(x[name] for name in first.names)
            if first.shape == x.shape:
                raise ValueError(f"interop.scico.wrap: {conflict([first._labels, x._labels])}")
        seen.append(x)
        return x

    return jax.tree.map(ordered, arguments, is_leaf=_is_whole)


def wrap(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function, a functional, a method or a class of SCICO's take and return our blocks.

    Arguments with the same names are paired by name, in the order of the first.
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, values = _paired_by_name((args, [*kwargs.values()]))
        kwargs = dict(zip(kwargs, values, strict=True))
        return from_scico(f(*to_scico(args), **to_scico(kwargs)), like=(args, values))

    return wrapped


def operator(
    A: Any, input_shape: Any = None, output_shape: Any = None, dtype: DTypeLike | None = None
) -> Any:
    """A ``scico.linop.LinearOperator`` that multiplies by a matrix, without making it dense.

    Args:
      A: a matrix of any type, a ``LinearOperator``, a preconditioner or a ``Solver``.
      input_shape: the shape of the operand, such as an image's, or a nested one. Its elements are
        read in row-major order. By default it is flat, or has the blocks of a ``BlockMatrix``.
      output_shape: likewise, for the result.
      dtype: that of both. By default, the matrix's as a floating-point type.
    """
    matrix = as_operator(A, "interop.scico.operator")
    rows, columns = (
        default if given is None else (given,) if isinstance(given, int) else tuple(given)
        for given, default in zip(
            (output_shape, input_shape), vector_shapes(A, matrix.shape), strict=True
        )
    )
    if (nested_size(rows), nested_size(columns)) != matrix.shape:
        raise ValueError(
            f"interop.scico.operator: a matrix of shape {matrix.shape} cannot map the input_shape "
            f"{columns} to the output_shape {rows}."
        )
    dtype = vector_dtype(matrix) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)

    def times(product: Callable[[Any], Any], shape: Any, x: Any) -> Any:
        return to_scico(np.reshape(product(np.ravel(from_scico(x))), shape))

    return scico.linop.LinearOperator(
        columns,
        rows,
        eval_fn=functools.partial(times, matrix.matvec, rows),
        adj_fn=functools.partial(times, matrix.rmatvec, columns),
        input_dtype=dtype,
        output_dtype=jax.numpy.result_type(dtype, vector_dtype(matrix)),
    )
