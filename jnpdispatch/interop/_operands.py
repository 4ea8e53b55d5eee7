"""Any of our matrices as products on flat vectors, and the shapes that those vectors come in."""

import operator
from typing import Any

import jax

from .. import extend
from ..containers.block import BlockMatrix
from ..containers.sparse.linalg.preconditioners import Preconditioner
from ..containers.sparse.linalg.solve import Solver
from ..extend import namespace as np
from ..scipy.sparse.linalg import LinearOperator, aslinearoperator

Shape = tuple[Any, ...]  # perhaps nested


def as_operator(matrix: Any, who: str) -> LinearOperator:
    """A pytree, if the matrix is one."""
    described = matrix._matrix if isinstance(matrix, Solver) else matrix
    shape = np.shape(matrix) if extend.is_container(matrix) else getattr(described, "shape", None)
    if shape is None or len(shape) != 2 or not all(isinstance(n, int) for n in shape):
        raise TypeError(
            f"{who} takes a matrix, a LinearOperator, a preconditioner or a Solver, not a "
            f"{type(matrix).__name__} of shape {shape}. For a batch, use jax.vmap."
        )
    if not isinstance(matrix, Solver | Preconditioner):
        return aslinearoperator(matrix)
    call = jax.tree_util.Partial(operator.call, matrix)
    adjoint = jax.tree_util.Partial(_solve_adjoint, matrix) if isinstance(matrix, Solver) else None
    return LinearOperator(shape, call, adjoint, dtype=described.dtype)


def _solve_adjoint(solver: Solver, b: Any) -> Any:
    return solver.solve(b, "H")


def vector_shapes(matrix: Any, shape: Shape) -> tuple[Shape, Shape]:
    """Those of the result and the operand: flat, or in the blocks of a ``BlockMatrix``."""
    cuts = (
        (matrix.row_sizes, matrix.column_sizes) if isinstance(matrix, BlockMatrix) else zip(shape)
    )
    rows, columns = (tuple((n,) for n in sizes) if len(sizes) > 1 else sizes for sizes in cuts)
    return rows, columns


def vector_dtype(matrix: LinearOperator) -> Any:
    return jax.numpy.result_type(jax.dtypes.canonicalize_dtype(matrix.dtype or float), 1.0)


@extend.dispatchable
def as_dense(x: Any) -> jax.Array:
    """As ``np.to_dense``, but under the densify policy."""
    return jax.numpy.asarray(x)
