"""SciPy's binary operations: which results are sparse, what they store, and in what format."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike, DTypeLike

from jnpdispatch import extend
from jnpdispatch._typing import Operand
from jnpdispatch.containers.sparse.array import SparseArray, from_coo, is_traced, staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from ._base import spell
from ._convert import Kind, SciPyMatrix, as_sparse, kind_of, plain, pruned
from ._dense import DenseMatrix, is_dense_matrix

Binary = Callable[[Any, Any], Any]
_ARRAYS = (jax.Array, numpy.ndarray, numpy.generic, int, float, complex, list, tuple)


def is_operand(x: object) -> bool:
    return isinstance(x, _ARRAYS) or extend.is_container(x)


def is_scalar(x: object) -> bool:
    return numpy.isscalar(x) or (isinstance(x, jax.Array | numpy.ndarray) and not x.ndim)


def _leading(a: object, b: object) -> Kind:
    """The first sparse operand decides the result's class."""
    return kind_of(a if is_any_sparse(a) else b)


def compressed(kind: Kind) -> Kind:
    return kind if kind.format in ("csr", "csc", "bsr") else kind.to("csr")


def _of_two(a: object, b: object) -> Kind:
    kind = _leading(a, b)
    return kind if kind.format == kind_of(b).format == "dia" else compressed(kind)


def dense_result(x: object, kind: Kind) -> object:
    return DenseMatrix(x) if kind.is_matrix and isinstance(x, jax.Array) and x.ndim == 2 else x


def _evaluate(f: Binary, a: object, b: object) -> object:
    with staying_concrete(a, b):
        result = f(plain(a), plain(b))
        return pruned(result) if is_any_sparse(a) and is_any_sparse(b) else result


def additive(f: Binary) -> Binary:
    def combine(a: object, b: object) -> object:
        kind = _of_two(a, b) if is_any_sparse(a) and is_any_sparse(b) else _leading(a, b)
        return dense_result(spell(_evaluate(f, a, b), kind), kind)

    return combine


def subtract(a: Operand, b: Operand) -> object:
    """Of booleans, SciPy's is true where they differ."""
    are_boolean = is_any_sparse(a) and is_any_sparse(b) and np.result_type(a, b) == bool
    return np.not_equal(a, b) if are_boolean else np.subtract(a, b)


def _may_be_unbounded(x: SparseArray) -> bool:
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return is_inexact and (is_traced(x) or not numpy.isfinite(x.values).all())


def _times(a: Operand, b: Operand) -> object:
    """In SciPy's product of two matrices, a NaN or an inf meets the other's unstored zero."""
    if not (isinstance(a, SparseArray) and isinstance(b, SparseArray) and a.shape == b.shape):
        return np.multiply(a, b)
    return np.multiply(
        *(
            x + y.with_values(numpy.zeros(y.nnz, x.dtype)) if _may_be_unbounded(y) else x
            for x, y in ((a, b), (b, a))
        )
    )


def multiply(a: object, b: object, f: Binary = _times) -> object:
    kind = _leading(a, b)
    if is_any_sparse(a) and is_any_sparse(b):
        kind = _of_two(a, b)
    elif not (is_scalar(a) or is_scalar(b)):
        kind = kind.to("coo")
    return dense_result(spell(_evaluate(f, a, b), kind), kind)


def divide(a: object, b: object) -> object:
    if is_any_sparse(b):  # 0 / 0 is NaN wherever neither stores an entry
        return dense_result(np.to_dense(plain(a)) / np.to_dense(plain(b)), _leading(a, b))
    return multiply(a, b, np.divide)


def matmul(a: object, b: object) -> object:
    if is_any_sparse(a) and is_any_sparse(b):
        return spell(_evaluate(np.matmul, a, b), _of_two(a, b))
    result = np.matmul(plain(a), plain(b))
    stays = is_dense_matrix(a) or (is_dense_matrix(b) and kind_of(a).is_matrix)
    return DenseMatrix(result) if stays else spell(result, compressed(_leading(a, b)))


def star(a: object, b: object) -> object:
    is_product = _leading(a, b).is_matrix or is_dense_matrix(a)
    return matmul(a, b) if is_product and not (is_scalar(a) or is_scalar(b)) else multiply(a, b)


def selective(f: Binary) -> Binary:
    """A comparison, a maximum or a minimum: sparse unless an operand is a dense array."""

    def select(a: object, b: object) -> object:
        kind, are_sparse = compressed(_leading(a, b)), is_any_sparse(a) and is_any_sparse(b)
        if are_sparse and f in (operator.eq, operator.ne) and np.shape(a) != np.shape(b):
            return f is operator.ne
        with staying_concrete(a, b):
            result = f(plain(a), plain(b))
            if not all(is_any_sparse(x) or is_scalar(x) for x in (a, b)):
                return dense_result(np.to_dense(result), kind)
            return spell(
                pruned(as_sparse(result) if isinstance(result, jax.Array) else result), kind
            )

    return select


def power(x: SciPyMatrix, n: ArrayLike, dtype: DTypeLike | None = None) -> object:
    """Of the stored values."""
    if not is_scalar(n) or (not isinstance(n, jax.core.Tracer) and n == 0):
        raise NotImplementedError(
            f"{type(x).__name__}.power takes a scalar other than zero, since the result would be "
            "dense. Write A.toarray() ** n."
        )
    with staying_concrete(x, n):
        array = plain(x) if dtype is None else plain(x).astype(dtype)
        return spell(array.map(lambda values: values**n), kind_of(x))


def matrix_power(x: SciPyMatrix, n: int) -> object:
    if len(x.shape) != 2 or x.shape[0] != x.shape[1]:
        raise TypeError(f"matrix_power: the shape {x.shape} is not square.")
    if not (numpy.ndim(n) == 0 and n == int(n) >= 0):
        raise ValueError(f"matrix_power: the exponent must be an integer >= 0, not {n!r}. See inv.")
    kind = _leading(x, x)
    if n == 0:
        steps = numpy.arange(x.shape[0])
        ones = from_coo(numpy.ones(len(steps), x.dtype), (steps, steps), x.shape)
        return spell(ones, kind.to("dia"))
    if n == 1:
        return spell(plain(x), kind)
    half = matrix_power(x, n // 2)
    return matmul(matmul(x, half), half) if n % 2 else matmul(half, half)
