"""``LinearOperator``, which is SciPy's spelling of a linear map."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.containers.block.array import BlockArray
from jnpdispatch.containers.linear import LinearMap, conversion, foreign, parts
from jnpdispatch.containers.linear.map import inexact, of_function
from jnpdispatch.containers.linear.parts import STATIC, Part
from jnpdispatch.containers.linear.spaces import Space, Vector, result_space
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from .._arithmetic import is_scalar
from .._base import from_scipy, involves_jax
from .._convert import SciPyMatrix, plain
from .._mirror import Namesake, mirrors
from . import _hooks
from ._hooks import Hook, dense

_NOTE = """Its functions may be written for JAX, and may close over traced values; a missing
``rmatvec`` is then derived. Functions that need NumPy run on the host. It has exactly two axes."""


def _stack(columns: Sequence[Values]) -> Values:
    return (numpy if isinstance(columns[0], numpy.ndarray) else jnp).stack(columns, 1)


class _Ours(scipy.sparse.linalg.LinearOperator):
    """SciPy's own functions know it for an operator. ``LinearOperator`` stands for theirs too."""

    ndim = 2
    _xp = getattr(
        scipy.sparse.linalg.aslinearoperator(numpy.eye(1)), "_xp", None
    )  # from SciPy 1.18
    __getstate__ = object.__getstate__

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)


@mirrors(scipy.sparse.linalg, _NOTE)
class LinearOperator(_Ours, metaclass=Namesake):
    _scipy = scipy.sparse.linalg.LinearOperator
    _has_users_functions: ClassVar[bool] = True

    def __new__(cls, *args: object, **kwargs: object) -> LinearOperator:
        return object.__new__(_CustomLinearOperator if cls is LinearOperator else cls)

    def _describe(self, dtype: DTypeLike | None, shape: Sequence[int], xp: object = None) -> None:
        self.dtype: Any = None if dtype is None else jnp.dtype(dtype)
        self.shape: Any = tuple(map(operator.index, shape))
        if len(self.shape) != 2 or min(self.shape) < 0:
            raise ValueError(
                f"LinearOperator: the shape {self.shape} is no matrix's. For a batch, use jax.vmap."
            )

    if TYPE_CHECKING:  # called itself, the class takes the arguments of _CustomLinearOperator

        def __init__(self, *args: object, **kwargs: object) -> None: ...

    else:
        __init__ = _describe

    def __class_getitem__(cls, _: object) -> type:
        return cls

    def _init_dtype(self) -> None:
        if self.dtype is None:
            try:
                self.dtype = self.matvec(numpy.zeros(self.shape[1], "int8")).dtype
            except (TypeError, ValueError, OverflowError):  # much of JAX takes only floats
                self.dtype = self.matvec(numpy.zeros(self.shape[1], jnp.result_type(float))).dtype

    def _defines(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(LinearOperator, name)

    def _matvec(self, x: Values) -> Values:
        if not self._defines("_matmat"):
            raise NotImplementedError(f"{type(self).__name__} must define _matvec or _matmat.")
        return self._matmat(x[:, None])

    def _rmatvec(self, x: Values) -> Values:
        if self._defines("_adjoint"):
            return self.H.matvec(x)
        if self._defines("_rmatmat"):
            return self._rmatmat(x[:, None])
        return _hooks.derived_adjoint(self._matvec, x, self.shape[1], self.dtype or float)

    def _by_columns(self, product: Hook, x: Values) -> Values:
        if isinstance(x, numpy.ndarray) and x.size:
            return _stack([product(column) for column in x.T])
        return jax.vmap(product, 1, 1)(x)

    def _matmat(self, x: Values) -> Values:
        return self._by_columns(self.matvec, x)

    def _rmatmat(self, x: Values) -> Values:
        return self.H.matmat(x) if self._defines("_adjoint") else self._by_columns(self.rmatvec, x)

    def _product(self, name: str, given: Vector) -> Vector:
        is_adjoint = name.startswith("r")
        rows, columns = self.shape[:: -1 if is_adjoint else 1]
        if isinstance(given, BlockArray):
            outputs, inputs = self._spaces()[:: -1 if is_adjoint else 1]
            y = self._product(name, inputs.flat(given, name))
            return (result_space(inputs, outputs, given, name) or outputs).shaped(y, given)
        x = dense(given)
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
        return y.reshape(rows, *x.shape[1:])

    def _spaces(self) -> tuple[Space, Space]:
        return Space.of_shape(self.shape[0]), Space.of_shape(self.shape[1])

    def _as_part(self) -> Part:
        return _Untraced(self.shape, self)

    def matvec(self, x: Vector) -> Vector:
        """``A @ x`` for a vector or one column. NumPy in gives NumPy out."""
        return self._product("matvec", x)

    def rmatvec(self, x: Vector) -> Vector:
        """The same with the conjugate transpose."""
        return self._product("rmatvec", x)

    def matmat(self, X: Vector) -> Vector:
        """``A @ X`` for a matrix. The result is dense."""
        return self._product("matmat", X)

    def rmatmat(self, X: Vector) -> Vector:
        """The same with the conjugate transpose."""
        return self._product("rmatmat", X)

    def dot(self, x: Vector) -> Vector:
        """The product with an operator, a scalar, a vector or a matrix."""
        if isinstance(x, LinearOperator):
            return _joined(parts.Product, self, aslinearoperator(x))
        if is_scalar(x):
            part = parts.Scaled(self.shape, self._as_part(), x)
            promote = jnp.result_type if involves_jax([x]) else numpy.result_type
            return _Expression(part, promote(self.dtype or bool, x), self, x)
        if _is_factor(x):
            return np.matmul(conversion.as_map(self, "LinearOperator.dot"), x)
        x = x if isinstance(x, BlockArray) else dense(x)
        is_vector = isinstance(x, BlockArray) or x.shape[1:] in ((), (1,))
        return self.matvec(x) if is_vector else self.matmat(x)

    def rdot(self, x: Vector) -> Vector:
        """The same with ``x`` on the left."""
        if isinstance(x, LinearOperator):
            return aslinearoperator(x).dot(self)
        if is_scalar(x):
            return self.dot(x)
        if _is_factor(x):
            return np.matmul(plain(x), conversion.as_map(self, "LinearOperator.rdot"))
        return self.T.matvec(x) if isinstance(x, BlockArray) else self.T.dot(dense(x).T).T

    def __rmul__(self, x: Vector) -> Vector:
        return self.rdot(x)

    def __matmul__(self, x: Vector) -> Vector:
        return self.dot(_no_scalar(x))

    def __rmatmul__(self, x: Vector) -> Vector:
        return self.rdot(_no_scalar(x))

    def __truediv__(self, x: complex | jax.Array) -> Vector:
        if not is_scalar(x):
            raise ValueError(
                f"A LinearOperator can be divided by a scalar, not a {type(x).__name__}."
            )
        return self.dot(1.0 / x)

    def __pow__(self, n: int) -> LinearOperator:
        if self.shape[0] != self.shape[1] or not (is_scalar(n) and n == int(n) >= 0):
            raise ValueError(
                f"** takes a square operator and an integer >= 0, not {self!r} and {n!r}."
            )
        power = parts.Product(self.shape, (self._as_part(),) * int(n))
        return _Expression(power, self.dtype, self, n)

    def __add__(self, x: Vector) -> Vector:
        if isinstance(x, LinearMap):
            return conversion.as_map(self, "LinearOperator.__add__") + x
        if not isinstance(x, LinearOperator):
            raise TypeError(
                f"A LinearOperator cannot be added to a {type(x).__name__}. Write "
                "aslinearoperator(x)."
            )
        return _joined(parts.Sum, self, aslinearoperator(x))

    __radd__ = __add__

    def __neg__(self) -> LinearOperator:
        return self.dot(-1)

    def __rsub__(self, x: Vector) -> Vector:
        return -self + x

    def _adjoint(self) -> LinearOperator:
        part = parts.Conjugated(self.shape[::-1], self._as_part().transposed())
        return _Expression(part, self.dtype, self)

    def _transpose(self) -> LinearOperator:
        return _Expression(self._as_part().transposed(), self.dtype, self)


def _no_scalar(x: object) -> object:
    if is_scalar(x):
        raise ValueError("@ does not take a scalar. Use * to scale a LinearOperator.")
    return x


def _is_factor(x: object) -> bool:
    """Whether a product with it is a map, since evaluating that would make it dense."""
    return extend.is_container(x) and not hasattr(x, "__jax_array__") and np.ndim(x) == 2


class _Untraced(Part):
    """An operator whose functions are simply called, so that NumPy's arrays reach them."""

    operator: LinearOperator
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def times(self, x: jax.Array) -> jax.Array:
        if not self.is_transposed:
            return self.operator.matvec(x) if x.ndim == 1 else self.operator.matmat(x)
        adjoint = self.operator.rmatvec if x.ndim == 1 else self.operator.rmatmat
        return adjoint(x.conj()).conj()

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)


class _Composite(LinearOperator):
    """An operator that is a pytree."""

    _has_users_functions = False

    def __init__(self, dtype: DTypeLike | None, shape: Sequence[int], *children: object) -> None:
        super().__init__(dtype, shape)
        self._children: tuple[Any, ...] = children

    @functools.cached_property
    def args(self) -> tuple[object, ...]:
        """What it was made of, as in SciPy."""
        return self._operands()

    def _operands(self) -> tuple[object, ...]:
        return ()

    def _restore(self, static: Any, children: Sequence[Any]) -> None:
        self._children, (self.dtype, self.shape) = tuple(children), static

    def _flatten(self) -> tuple[Sequence[object], Hashable]:
        return self._children, (self.dtype, self.shape)

    def __getstate__(self) -> dict[str, object]:
        """Pickles have the children under the name ``args``."""
        state = vars(self).copy()
        state["args"] = state.pop("_children")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._children = self.__dict__.pop("args")

    def _matvec(self, x: Values) -> Values:
        return self._matmat(x)

    def _rmatvec(self, x: Values) -> Values:
        return self._rmatmat(x)


extend.pytree(_Composite, flatten=_Composite._flatten, restore=_Composite._restore)


class _CustomLinearOperator(_Composite):
    _has_users_functions = True

    def __init__(
        self,
        shape: Sequence[int],
        matvec: Hook | None,
        rmatvec: Hook | None = None,
        matmat: Hook | None = None,
        dtype: DTypeLike | None = None,
        rmatmat: Hook | None = None,
        xp: object = None,  # each operand says what it is
    ) -> None:
        # The arguments of a Partial stay leaves, and other functions are static.
        functions = [
            f if f is None or isinstance(f, jax.tree_util.Partial) else jax.tree_util.Partial(f)
            for f in (matvec, rmatvec, matmat, rmatmat)
        ]
        super().__init__(dtype, shape, *functions)
        self._init_dtype()

    def matvec(self, x: Vector) -> Vector:
        is_column = self._children[2] and getattr(x, "shape", None) == (self.shape[1], 1)
        return self.matmat(x) if is_column else super().matvec(x)

    def _matvec(self, x: Values) -> Values:
        return self._children[0](x) if self._children[0] else self._children[2](x[:, None])

    def _rmatvec(self, x: Values) -> Values:
        if self._children[1] or self._children[3]:
            return self._children[1](x) if self._children[1] else self._children[3](x[:, None])
        return _hooks.derived_adjoint(self._matvec, x, self.shape[1], self.dtype)

    def _matmat(self, x: Values) -> Values:
        return self._children[2](x) if self._children[2] else self._by_columns(self.matvec, x)

    def _rmatmat(self, x: Values) -> Values:
        return self._children[3](x) if self._children[3] else self._by_columns(self.rmatvec, x)


class MatrixLinearOperator(_Composite):
    """Of a matrix of any type, or of a map."""

    def __init__(self, matrix: Any) -> None:
        dtype = np.result_type(matrix) if involves_jax([matrix]) else matrix.dtype
        super().__init__(dtype, np.shape(matrix), matrix)

    A = property(lambda self: self._children[0])

    def _operands(self) -> tuple[object, ...]:
        return self._children

    def _spaces(self) -> tuple[Space, Space]:
        if hasattr(self.A, "input_shape") or hasattr(self.A, "grid_shape"):
            return conversion.as_map(self.A, "aslinearoperator")._outline[:2]
        return super()._spaces()

    def _matmat(self, x: Values) -> Values:
        # A map may give blocks, or an image.
        is_ours = extend.is_container(self.A) and not isinstance(self.A, SciPyMatrix)
        y = dense(np.matmul(self.A, x) if is_ours else self.A @ x)
        return y.reshape(self.shape[0], *x.shape[1:])

    def _rmatmat(self, x: Values) -> Values:
        if is_any_sparse(self.A) or not extend.is_container(self.A):
            return (self.A.T @ x.conj()).conj()
        return np.to_dense(conversion.as_map(self.A, "aslinearoperator").H @ x)


class _Expression(_Composite):
    """Operators that the parts of a map join."""

    def __init__(self, part: Part, dtype: DTypeLike | None, *operands: object) -> None:
        super().__init__(dtype, part.shape, parts.within_limits(part, "LinearOperator"))
        if operands:
            self.args = operands

    def _operands(self) -> tuple[object, ...]:
        """After a transform or a pickle, they are read from the parts."""
        match part := self._as_part():
            case parts.Scaled():
                return self._of(part.part), part.factor
            case parts.Conjugated():
                return (self._of(part.part.transposed()),)
            case _Untraced():
                return (part.operator,)
        return tuple(map(self._of, part.children()))

    def _of(self, part: Part) -> LinearOperator:
        is_plain = isinstance(part, _Untraced) and not part.is_transposed
        return part.operator if is_plain else _Expression(part, self.dtype)  # type: ignore[attr-defined]

    def _as_part(self) -> Part:
        return self._children[0]

    def _matmat(self, x: Values) -> Values:
        return self._children[0].times(x.copy())

    def _rmatmat(self, x: Values) -> Values:
        return self._children[0].transposed().times(x.conj().copy()).conj()


def _joined(
    kind: type[parts.Sum | parts.Product], a: LinearOperator, b: LinearOperator
) -> _Expression:
    if not (a.shape == b.shape if kind is parts.Sum else a.shape[1] == b.shape[0]):
        verb = "add" if kind is parts.Sum else "multiply"
        raise ValueError(f"cannot {verb} {a!r} and {b!r}: shape mismatch")
    part = parts.chain(kind, (a.shape[0], b.shape[1]), a._as_part(), b._as_part())
    return _Expression(part, numpy.result_type(a.dtype or bool, b.dtype or bool), a, b)


def _gives_adjoint(x: LinearOperator) -> bool:
    if isinstance(x, _CustomLinearOperator):
        return bool(x._children[1] or x._children[3])
    return any(map(x._defines, ("_rmatvec", "_rmatmat", "_adjoint")))


@conversion.converts(_Ours)
def _as_map(x: LinearOperator, dtype: jax.typing.DTypeLike) -> LinearMap:
    if isinstance(x, MatrixLinearOperator):
        return conversion.as_map(x.A, "aslinearoperator", dtype)
    x._init_dtype()
    if isinstance(x, _Expression):

        def traced(part: jax.Array | _Untraced) -> object:
            if not isinstance(part, _Untraced):  # a factor
                return jnp.asarray(part, jnp.result_type(inexact(dtype), part))
            found = _as_map(part.operator, dtype)._part
            return found.transposed() if part.is_transposed else found

        whole = jax.tree.map(traced, x._as_part(), is_leaf=lambda p: isinstance(p, _Untraced))
        return conversion.flat(whole, x.dtype)
    like = jax.ShapeDtypeStruct(x.shape[1:], inexact(x.dtype, dtype))
    has_adjoint = _gives_adjoint(x) and foreign.is_implemented(x.rmatvec, x.shape[0], like.dtype)
    return of_function(x.matvec, like, x.rmatvec if has_adjoint else None, "LinearOperator")


@mirrors(scipy.sparse.linalg, "It takes whatever ``np.lazy.aslinear`` takes.")
def aslinearoperator(A: Any) -> LinearOperator:
    if isinstance(A, _Ours):
        return A
    if isinstance(A, numpy.ndarray | jax.Array | list) or extend.is_container(A):
        matrix = from_scipy(A) if isinstance(A, SciPyMatrix) else plain(A)
        return MatrixLinearOperator(matrix.reshape(1, -1) if np.ndim(matrix) in (0, 1) else matrix)
    if conversion.is_operator(A) and not isinstance(A, LinearOperator):
        return MatrixLinearOperator(conversion.as_map(A, "aslinearoperator"))
    if not (hasattr(A, "shape") and hasattr(A, "matvec")):
        raise TypeError(
            f"aslinearoperator: the type {type(A).__name__} is not understood. For a function, "
            "write LinearOperator(shape, matvec=f)."
        )
    others = {name: getattr(A, name, None) for name in ("rmatvec", "matmat", "rmatmat", "dtype")}
    return _CustomLinearOperator(A.shape, A.matvec, **others)
