"""``LinearOperator`` and its algebra."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg

from jnpdispatch import extend
from jnpdispatch.containers.block.array import BlockArray
from jnpdispatch.containers.block.matrix.array import BlockMatrix
from jnpdispatch.containers.block.rules.creation import split_like
from jnpdispatch.containers.block.structure import is_operator as has_only_products
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from .._arithmetic import is_scalar
from .._convert import is_traced, plain
from .._mirror import mirrors
from . import _hooks
from ._hooks import dense

_NOTE = """Its functions may be written for JAX, and may close over traced values; a missing
``rmatvec`` is then derived. Functions that need NumPy run on the host. It has exactly two axes."""


def like_vector(y: Any, x: Any) -> Any:
    """A flat result in the blocks of an operand, if that has blocks and as many elements."""
    return split_like(y, x) if isinstance(x, BlockArray) and y.shape == (np.size(x),) else y


def check_names(who: str, matrix: Any, *vectors: Any, axes: Sequence[int] = (0, 1)) -> None:
    """Vectors are flattened here, so their blocks must be in a named block matrix's order."""
    if isinstance(matrix, MatrixLinearOperator):
        matrix = matrix.A
    for x in vectors if isinstance(matrix, BlockMatrix) else ():
        matrix._check_order(who, x, axes)


def _stack(columns: Sequence[Any]) -> Any:
    return (numpy if isinstance(columns[0], numpy.ndarray) else jnp).stack(columns, 1)


@mirrors(scipy.sparse.linalg, _NOTE)
class LinearOperator:
    ndim = 2
    __array_ufunc__ = None
    _has_users_functions: ClassVar[bool] = True

    def __new__(cls, *args: Any, **kwargs: Any) -> LinearOperator:
        return super().__new__(_CustomLinearOperator if cls is LinearOperator else cls)

    def _describe(self, dtype: Any, shape: Any) -> None:
        self.dtype: Any = None if dtype is None else jnp.dtype(dtype)
        self.shape: Any = tuple(map(operator.index, shape))
        if len(self.shape) != 2 or min(self.shape) < 0:
            raise ValueError(
                f"LinearOperator: the shape {self.shape} is no matrix's. For a batch, use jax.vmap."
            )

    if TYPE_CHECKING:  # called itself, the class takes the arguments of _CustomLinearOperator

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    else:
        __init__ = _describe

    def __class_getitem__(cls, _: Any) -> type:
        return cls

    def _init_dtype(self) -> None:
        if self.dtype is None:
            try:
                self.dtype = self.matvec(numpy.zeros(self.shape[1], "int8")).dtype
            except (TypeError, ValueError, OverflowError):  # much of JAX takes only floats
                self.dtype = self.matvec(numpy.zeros(self.shape[1], jnp.result_type(float))).dtype

    def _defines(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(LinearOperator, name)

    def _matvec(self, x: Any) -> Any:
        if not self._defines("_matmat"):
            raise NotImplementedError(f"{type(self).__name__} must define _matvec or _matmat.")
        return self._matmat(x[:, None])

    def _rmatvec(self, x: Any) -> Any:
        if self._defines("_adjoint"):
            return self.H.matvec(x)
        if self._defines("_rmatmat"):
            return self._rmatmat(x[:, None])
        return _hooks.derived_adjoint(self._matvec, x, self.shape[1], self.dtype or float)

    def _by_columns(self, product: Callable[[Any], Any], x: Any) -> Any:
        if isinstance(x, numpy.ndarray) and x.size:
            return _stack([product(column) for column in x.T])
        return jax.vmap(product, 1, 1)(x)

    def _matmat(self, x: Any) -> Any:
        return self._by_columns(self.matvec, x)

    def _rmatmat(self, x: Any) -> Any:
        return self.H.matmat(x) if self._defines("_adjoint") else self._by_columns(self.rmatvec, x)

    def _product(self, name: str, given: Any) -> Any:
        x, is_adjoint = dense(given), name.startswith("r")
        check_names(name, self, given, axes=[int(not is_adjoint)])
        rows, columns = self.shape[:: -1 if is_adjoint else 1]
        is_vector = name.endswith("vec")
        if x.shape[:1] != (columns,) or (
            x.shape[1:] not in ((), (1,)) if is_vector else x.ndim != 2
        ):
            raise ValueError(
                f"{name}: dimension mismatch between {self!r} and the shape {x.shape}."
            )
        hook, operand = getattr(self, f"_{name}"), x.ravel() if is_vector else x
        if self._has_users_functions:
            adjoint = getattr(self, name[1:] if is_adjoint else f"r{name}")
            y = dense(_hooks.call(hook, adjoint, operand, rows))
        else:
            y = dense(hook(operand))
        if y.size != rows * (x.shape[1] if x.ndim == 2 else 1):
            raise ValueError(f"{name} of {self!r} gave the shape {y.shape} for {x.shape}.")
        if not is_traced(y):  # SciPy's own solvers write to what they get
            y = (
                numpy.require(y, requirements="W")
                if isinstance(x, numpy.ndarray)
                else jnp.asarray(y)
            )
        return like_vector(y.reshape(rows, *x.shape[1:]), given)

    def matvec(self, x: Any) -> Any:
        """``A @ x`` for a vector or one column. NumPy in gives NumPy out."""
        return self._product("matvec", x)

    def rmatvec(self, x: Any) -> Any:
        """The same with the conjugate transpose."""
        return self._product("rmatvec", x)

    def matmat(self, X: Any) -> Any:
        """``A @ X`` for a matrix. The result is dense."""
        return self._product("matmat", X)

    def rmatmat(self, X: Any) -> Any:
        """The same with the conjugate transpose."""
        return self._product("rmatmat", X)

    def dot(self, x: Any) -> Any:
        """The product with an operator, a scalar, a vector or a matrix."""
        if is_operator(x):
            return _ProductLinearOperator(self, aslinearoperator(x))
        if is_scalar(x):
            return _ScaledLinearOperator(self, x)
        x = x if isinstance(x, BlockArray) else dense(x)
        is_vector = isinstance(x, BlockArray) or x.shape[1:] in ((), (1,))
        return self.matvec(x) if is_vector else self.matmat(x)

    def rdot(self, x: Any) -> Any:
        """The same with ``x`` on the left."""
        if is_operator(x):
            return aslinearoperator(x).dot(self)
        if is_scalar(x):
            return self.dot(x)
        return self.T.matvec(x) if isinstance(x, BlockArray) else self.T.dot(dense(x).T).T

    def __call__(self, x: Any) -> Any:
        return self @ x

    def __mul__(self, x: Any) -> Any:
        return self.dot(x)

    def __rmul__(self, x: Any) -> Any:
        return self.rdot(x)

    def __matmul__(self, x: Any) -> Any:
        return self.dot(_no_scalar(x))

    def __rmatmul__(self, x: Any) -> Any:
        return self.rdot(_no_scalar(x))

    def __truediv__(self, x: Any) -> Any:
        if not is_scalar(x):
            raise ValueError(
                f"A LinearOperator can be divided by a scalar, not a {type(x).__name__}."
            )
        return self.dot(1.0 / x)

    def __pow__(self, n: Any) -> Any:
        return _PowerLinearOperator(self, n)

    def __add__(self, x: Any) -> Any:
        if not is_operator(x):
            raise TypeError(
                f"A LinearOperator cannot be added to a {type(x).__name__}. Write "
                "aslinearoperator(x)."
            )
        return _SumLinearOperator(self, aslinearoperator(x))

    __radd__ = __add__

    def __neg__(self) -> Any:
        return self.dot(-1)

    def __sub__(self, x: Any) -> Any:
        return self + -x

    def __rsub__(self, x: Any) -> Any:
        return -self + x

    def _adjoint(self) -> Any:
        return _AdjointLinearOperator(self)

    def _transpose(self) -> Any:
        return _TransposedLinearOperator(self)

    def adjoint(self) -> Any:
        """The conjugate transpose, which is also ``.H``."""
        return self._adjoint()

    def transpose(self) -> Any:
        """The transpose, which is also ``.T``."""
        return self._transpose()

    H = property(lambda self: self.adjoint())
    T = property(lambda self: self.transpose())

    def __repr__(self) -> str:
        dtype = "unspecified dtype" if self.dtype is None else f"dtype={self.dtype}"
        return f"<{self.shape[0]}x{self.shape[1]} {type(self).__name__} with {dtype}>"


def _no_scalar(x: Any) -> Any:
    if is_scalar(x):
        raise ValueError("@ does not take a scalar. Use * to scale a LinearOperator.")
    return x


def is_operator(x: object) -> bool:
    return isinstance(x, LinearOperator | scipy.sparse.linalg.LinearOperator)


class _Composite(LinearOperator):
    """A pytree, whose children are ``args``."""

    _has_users_functions = False

    def __init__(self, dtype: Any, shape: Any, *args: Any) -> None:
        super().__init__(dtype, shape)
        self.args = args

    def _restore(self, static: Any, args: Sequence[Any]) -> None:
        self.args, (self.dtype, self.shape, *self._static) = tuple(args), static

    def _flatten(self) -> Any:
        return self.args, (self.dtype, self.shape, *self._static)

    _static: Sequence[Any] = ()

    def _matvec(self, x: Any) -> Any:
        return self._matmat(x)

    def _rmatvec(self, x: Any) -> Any:
        return self._rmatmat(x)


extend.pytree(_Composite, flatten=_Composite._flatten, restore=_Composite._restore)


def _common_dtype(*operators: LinearOperator) -> Any:
    return numpy.result_type(*(x.dtype or bool for x in operators))


def _adjoint_times(a: LinearOperator, x: Any) -> Any:
    return a.rmatvec(x) if x.ndim == 1 else a.rmatmat(x)


class _CustomLinearOperator(_Composite):
    _has_users_functions = True

    def __init__(
        self,
        shape: Any,
        matvec: Any,
        rmatvec: Any = None,
        matmat: Any = None,
        dtype: Any = None,
        rmatmat: Any = None,
    ) -> None:
        # The arguments of a Partial stay leaves, and other functions are static.
        functions = [
            f if f is None or isinstance(f, jax.tree_util.Partial) else jax.tree_util.Partial(f)
            for f in (matvec, rmatvec, matmat, rmatmat)
        ]
        super().__init__(dtype, shape, *functions)
        self._init_dtype()

    def matvec(self, x: Any) -> Any:
        is_column = self.args[2] and getattr(x, "shape", None) == (self.shape[1], 1)
        return self.matmat(x) if is_column else super().matvec(x)

    def _matvec(self, x: Any) -> Any:
        return self.args[0](x) if self.args[0] else self.args[2](x[:, None])

    def _rmatvec(self, x: Any) -> Any:
        if self.args[1] or self.args[3]:
            return self.args[1](x) if self.args[1] else self.args[3](x[:, None])
        return _hooks.derived_adjoint(self._matvec, x, self.shape[1], self.dtype)

    def _matmat(self, x: Any) -> Any:
        return self.args[2](x) if self.args[2] else self._by_columns(self.matvec, x)

    def _rmatmat(self, x: Any) -> Any:
        return self.args[3](x) if self.args[3] else self._by_columns(self.rmatvec, x)


class MatrixLinearOperator(_Composite):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.dtype, matrix.shape, matrix)

    A = property(lambda self: self.args[0])

    def _matmat(self, x: Any) -> Any:
        return plain(self.A) @ x

    def _rmatmat(self, x: Any) -> Any:
        return dense(plain(self.A).T @ x.conj()).conj()

    def _adjoint(self) -> Any:
        return MatrixLinearOperator(self.A.T.conj())

    def _transpose(self) -> Any:
        return MatrixLinearOperator(self.A.T)


class _BlockLinearOperator(_Composite):
    """A ``BlockMatrix`` with operators among its blocks."""

    def __init__(self, matrix: BlockMatrix) -> None:
        ours = matrix.map(lambda b: aslinearoperator(b) if has_only_products(b) else b)
        super().__init__(ours.dtype, ours.shape, ours)

    def _matmat(self, x: Any) -> Any:
        return self.args[0] @ x

    def _rmatmat(self, x: Any) -> Any:
        return (self.args[0].T @ x.conj()).conj()


class _AdjointLinearOperator(_Composite):
    def __init__(self, a: LinearOperator) -> None:
        super().__init__(a.dtype, a.shape[::-1], a)

    def _matmat(self, x: Any) -> Any:
        return _adjoint_times(self.args[0], x)

    def _rmatmat(self, x: Any) -> Any:
        return self.args[0].dot(x)


class _TransposedLinearOperator(_AdjointLinearOperator):
    def _matmat(self, x: Any) -> Any:
        return super()._matmat(x.conj()).conj()

    def _rmatmat(self, x: Any) -> Any:
        return super()._rmatmat(x.conj()).conj()


class _SumLinearOperator(_Composite):
    def __init__(self, a: LinearOperator, b: LinearOperator) -> None:
        if a.shape != b.shape:
            raise ValueError(f"cannot add {a!r} and {b!r}: shape mismatch")
        super().__init__(_common_dtype(a, b), a.shape, a, b)

    def _matmat(self, x: Any) -> Any:
        return self.args[0].dot(x) + self.args[1].dot(x)

    def _rmatmat(self, x: Any) -> Any:
        return _adjoint_times(self.args[0], x) + _adjoint_times(self.args[1], x)


class _ProductLinearOperator(_Composite):
    def __init__(self, a: LinearOperator, b: LinearOperator) -> None:
        if a.shape[1] != b.shape[0]:
            raise ValueError(f"cannot multiply {a!r} and {b!r}: shape mismatch")
        super().__init__(_common_dtype(a, b), (a.shape[0], b.shape[1]), a, b)

    def _matmat(self, x: Any) -> Any:
        return self.args[0].dot(self.args[1].dot(x))

    def _rmatmat(self, x: Any) -> Any:
        return _adjoint_times(self.args[1], _adjoint_times(self.args[0], x))


class _ScaledLinearOperator(_Composite):
    def __init__(self, a: LinearOperator, factor: Any) -> None:
        super().__init__(jnp.result_type(a.dtype or bool, factor), a.shape, a, factor)

    def _matmat(self, x: Any) -> Any:
        return self.args[1] * self.args[0].dot(x)

    def _rmatmat(self, x: Any) -> Any:
        return self.args[1].conjugate() * _adjoint_times(self.args[0], x)


class _PowerLinearOperator(_Composite):
    def __init__(self, a: LinearOperator, n: Any) -> None:
        if a.shape[0] != a.shape[1] or not (is_scalar(n) and n == int(n) >= 0):
            raise ValueError(
                f"** takes a square operator and an integer >= 0, not {a!r} and {n!r}."
            )
        super().__init__(a.dtype, a.shape, a)
        self._static = [int(n)]

    def _repeat(self, product: Callable[[Any, Any], Any], x: Any) -> Any:
        for _ in range(self._static[0]):
            x = product(self.args[0], x)
        return x.copy()

    def _matmat(self, x: Any) -> Any:
        return self._repeat(operator.matmul, x)

    def _rmatmat(self, x: Any) -> Any:
        return self._repeat(_adjoint_times, x)


def is_matrix(x: Any) -> bool:
    if isinstance(x, BlockMatrix):
        return not x._has_operators
    return (
        isinstance(x, numpy.ndarray | jax.Array | list)
        or is_any_sparse(x)
        or extend.is_container(x)
    )


@mirrors(scipy.sparse.linalg, "It takes any of our matrices too, and SciPy's own operators.")
def aslinearoperator(A: Any) -> LinearOperator:
    if isinstance(A, LinearOperator):
        return A
    if is_matrix(A):
        matrix = A if extend.is_container(A) and not is_any_sparse(A) else plain(A)
        return MatrixLinearOperator(matrix.reshape(1, -1) if matrix.ndim < 2 else matrix)
    if isinstance(A, BlockMatrix):
        return _BlockLinearOperator(A)
    if not (hasattr(A, "shape") and hasattr(A, "matvec")):
        raise TypeError(
            f"aslinearoperator: the type {type(A).__name__} is not understood. For a function, "
            "write LinearOperator(shape, matvec=f)."
        )
    others = {name: getattr(A, name, None) for name in ("rmatvec", "matmat", "rmatmat", "dtype")}
    return _CustomLinearOperator(A.shape, A.matvec, **others)
