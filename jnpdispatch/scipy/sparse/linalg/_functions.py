"""``norm`` and ``matrix_power``."""

from typing import Any

import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from numpy.lib.array_utils import normalize_axis_tuple

from jnpdispatch.containers.linear import LinearMap
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from .. import _arithmetic
from .._base import involves_jax
from .._convert import is_matrix_of_blocks, plain
from .._mirror import falls_through
from . import _operands
from ._direct import sparse_operand
from ._eigen import svds
from ._operator import LinearOperator

_SOURCE, _WHO = scipy.sparse.linalg, "sparse.linalg.norm"


def _is_ours(values: tuple[object, ...]) -> bool:
    """SciPy's take only its sparse matrices."""
    return involves_jax(values) or not any(map(is_any_sparse, values))


def _vector_norms(x: SparseArray, ord: float | str, axis: int | tuple[int, ...]) -> Any:
    if ord == 0:
        return np.count_nonzero(x, axis)
    if ord in (numpy.inf, -numpy.inf):
        return (np.max if ord > 0 else np.min)(abs(x), axis)
    if isinstance(ord, str):
        raise ValueError(f"{_WHO}: {ord!r} is no order for vectors. Pass a number.")
    if ord == 2:
        return jnp.sqrt(np.to_dense(x.map(lambda v: (v * v.conj()).real).sum(axis)))
    return np.to_dense(x.map(lambda v: abs(v) ** ord).sum(axis)) ** (1 / ord)


def _spectral_norm(x: SparseArray | LinearOperator | LinearMap) -> object:
    if min(x.shape) > 2:
        return svds(x, k=1, return_singular_vectors=False)[0]
    thin = x if x.shape[1] <= 2 else x.T  # too small for ARPACK
    return jnp.linalg.norm(thin @ jnp.eye(thin.shape[1]), 2)


@falls_through(_SOURCE, "With ``ord=2``, it takes a ``LinearOperator`` too.", is_ours=_is_ours)
def norm(
    x: Any, ord: float | str | None = None, axis: int | tuple[int, ...] | None = None
) -> object:
    if isinstance(x, numpy.ndarray):
        return _SOURCE.norm(scipy.sparse.csr_array(x), ord, axis)
    if isinstance(x, LinearOperator | LinearMap) and ord == 2 and axis is None:
        return _spectral_norm(x)
    if is_any_sparse(x):
        x = plain(x).astype(_operands.working_dtype(x))
    else:
        x = sparse_operand(x, _WHO, is_square=False)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if ord in (None, "fro", "f") and (axis is None or len(axes) == 2):
        return _vector_norms(x, 2, axes)
    if len(axes) == 1:
        return np.to_dense(_vector_norms(x, 2 if ord is None else ord, axes[0]))
    if x.ndim != 2:
        raise ValueError(f"{_WHO}: the order {ord!r} needs a matrix, not the shape {x.shape}.")
    if ord == 2:
        return _spectral_norm(x)
    if ord not in (1, -1, numpy.inf, -numpy.inf):
        raise (NotImplementedError if ord == -2 else ValueError)(
            f"{_WHO}: {ord!r} is no order for sparse matrices. Use svds for singular values."
        )
    sums = np.to_dense(abs(x).sum(axes[abs(ord) != 1]))
    return sums.max() if ord > 0 else sums.min()


@falls_through(_SOURCE, "It takes a ``LinearOperator`` too.", is_ours=_is_ours)
def matrix_power(A: object, power: int) -> object:
    if isinstance(A, LinearOperator):
        return A**power
    if is_matrix_of_blocks(A):
        A = np.block(A)  # type: ignore[arg-type]
    matrix = A if is_any_sparse(A) else plain(A)
    if is_any_sparse(matrix):
        return _arithmetic.matrix_power(matrix, power)
    return (numpy if isinstance(matrix, numpy.ndarray) else np).linalg.matrix_power(matrix, power)
