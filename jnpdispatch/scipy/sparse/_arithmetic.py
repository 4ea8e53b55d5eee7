"""SciPy's binary operations: which results are sparse, what they store, and in what format."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import SparseArray, from_coo, staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from ._convert import BUILDERS, Kind, as_sparse, kind_of, plain, pruned, spell
from ._dense import DenseMatrix, is_dense_matrix

Binary = Callable[[Any, Any], Any]
_ARRAYS = (jax.Array, numpy.ndarray, numpy.generic, int, float, complex, list, tuple)


def is_operand(x: object) -> bool:
    return isinstance(x, _ARRAYS) or extend.is_container(x)


def is_scalar(x: Any) -> bool:
    return numpy.isscalar(x) or (isinstance(x, jax.Array | numpy.ndarray) and not x.ndim)


def _leading(a: Any, b: Any) -> Kind:
    """The first sparse operand decides the result's class."""
    kind = kind_of(a if is_any_sparse(a) else b)
    return kind.to("csr") if kind.format in BUILDERS else kind


def compressed(kind: Kind) -> Kind:
    return kind if kind.format in ("csr", "csc", "bsr") else kind.to("csr")


def _of_two(a: Any, b: Any) -> Kind:
    kind = _leading(a, b)
    return kind if kind.format == kind_of(b).format == "dia" else compressed(kind)


def dense_result(x: Any, kind: Kind) -> Any:
    return DenseMatrix(x) if kind.is_matrix and isinstance(x, jax.Array) and x.ndim == 2 else x


def _evaluate(f: Binary, a: Any, b: Any) -> Any:
    with staying_concrete(a, b):
        result = f(plain(a), plain(b))
        return pruned(result) if is_any_sparse(a) and is_any_sparse(b) else result


def additive(f: Binary) -> Binary:
    def combine(a: Any, b: Any) -> Any:
        kind = _of_two(a, b) if is_any_sparse(a) and is_any_sparse(b) else _leading(a, b)
        return dense_result(spell(_evaluate(f, a, b), kind), kind)

    return combine


def multiply(a: Any, b: Any, f: Binary = np.multiply) -> Any:
    kind = _leading(a, b)
    if is_any_sparse(a) and is_any_sparse(b):
        kind = _of_two(a, b)
    elif not (is_scalar(a) or is_scalar(b)):
        kind = kind.to("coo")
    return dense_result(spell(_evaluate(f, a, b), kind), kind)


def divide(a: Any, b: Any) -> Any:
    if is_any_sparse(b):  # 0 / 0 is NaN wherever neither stores an entry
        return dense_result(np.to_dense(plain(a)) / np.to_dense(plain(b)), _leading(a, b))
    return multiply(a, b, np.divide)


def matmul(a: Any, b: Any) -> Any:
    if is_any_sparse(a) and is_any_sparse(b):
        return spell(_evaluate(np.matmul, a, b), _of_two(a, b))
    result = np.matmul(plain(a), plain(b))
    stays = is_dense_matrix(a) or (is_dense_matrix(b) and kind_of(a).is_matrix)
    return DenseMatrix(result) if stays else spell(result, compressed(_leading(a, b)))


def star(a: Any, b: Any) -> Any:
    is_product = _leading(a, b).is_matrix or is_dense_matrix(a)
    return matmul(a, b) if is_product and not (is_scalar(a) or is_scalar(b)) else multiply(a, b)


def selective(f: Binary) -> Binary:
    """A comparison, a maximum or a minimum: sparse unless an operand is a dense array."""

    def select(a: Any, b: Any) -> Any:
        kind, are_sparse = compressed(_leading(a, b)), is_any_sparse(a) and is_any_sparse(b)
        if are_sparse and f in (operator.eq, operator.ne) and a.shape != b.shape:
            return f is operator.ne
        with staying_concrete(a, b):
            result = f(plain(a), plain(b))
            if not all(is_any_sparse(x) or is_scalar(x) for x in (a, b)):
                return dense_result(np.to_dense(result), kind)
            return spell(
                pruned(as_sparse(result) if isinstance(result, jax.Array) else result), kind
            )

    return select


def power(x: SparseArray, n: Any, dtype: Any = None) -> Any:
    """Of the stored values."""
    if not is_scalar(n) or (not isinstance(n, jax.core.Tracer) and n == 0):
        raise NotImplementedError(
            f"{type(x).__name__}.power takes a scalar other than zero, since the result would be "
            "dense. Write A.toarray() ** n."
        )
    with staying_concrete(x, n):
        array = plain(x) if dtype is None else plain(x).astype(dtype)
        return spell(array.map(lambda values: values**n), kind_of(x))


def matrix_power(x: Any, n: Any) -> Any:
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
