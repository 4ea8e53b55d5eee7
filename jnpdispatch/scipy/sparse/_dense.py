"""What stands for ``numpy.matrix`` among the dense results of the ``*_matrix`` classes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.containers.sparse.spellings import array_like, refuse_out
from jnpdispatch.extend import namespace as np

_ELEMENTWISE = "add sub truediv floordiv mod and or xor"
_COMPARISONS = "lt le gt ge eq ne"
_REDUCTIONS = "sum prod mean std var max min argmax argmin any all"


class DenseMatrix:
    """A JAX array that stays 2-D, and whose ``*`` is the matrix product. ``.A`` is the array."""

    __slots__ = ("A",)
    __array_priority__ = 100  # with no __array_ufunc__, so that numpy.multiply is not our *
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, x: object) -> None:
        self.A = jnp.atleast_2d(np.to_dense(numpy.asarray(x) if type(x) is numpy.matrix else x))

    def _restore(self, _: None, children: Sequence[Any]) -> None:
        (self.A,) = children

    A1 = property(lambda self: self.A.ravel())
    H = property(lambda self: DenseMatrix(self.A.conj().T))
    I = property(lambda self: DenseMatrix(jnp.linalg.inv(self.A)))  # noqa: E741

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "A":
            raise AttributeError(name)
        if name in ("getA", "getA1", "getH", "getI", "getT"):
            return lambda: getattr(self, name[3:])
        found = getattr(self.A, name)
        if name in _REDUCTIONS.split():
            return lambda axis=None, out=None, **options: self._reduce(name, axis, out, options)
        if callable(found):
            return lambda *args, **kwargs: _in_kind(found(*map(array_of, args), **kwargs))
        return _in_kind(found)

    def _reduce(self, name: str, axis: int | None, out: None, options: dict[str, Any]) -> object:
        refuse_out(self, name, out)
        return _in_kind(getattr(self.A, name)(axis, **options | {"keepdims": axis is not None}))

    def __getitem__(self, key: Any) -> object:
        is_pair = type(key) is tuple
        found = self.A[tuple(array_of(k) for k in key) if is_pair else array_of(key)]
        is_column = is_pair and len(key) == 2 and isinstance(key[1], int | numpy.integer)
        return _in_kind(found[:, None] if is_column and found.ndim == 1 else found)

    def __setitem__(self, key: object, value: object) -> None:
        raise TypeError("A DenseMatrix is immutable. Write x = x.A.at[index].set(value).")

    def __len__(self) -> int:
        return len(self.A)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.A)

    def __float__(self) -> float:
        return float(self.A.reshape(()))

    def __matmul__(self, other: ArrayLike) -> object:
        return _in_kind(self.A @ array_of(other))

    def __rmatmul__(self, other: ArrayLike) -> object:
        return _in_kind(np.matmul(array_of(other), self.A))

    def __mul__(self, other: ArrayLike) -> object:
        return self @ other if numpy.ndim(other) else DenseMatrix(self.A * other)

    def __rmul__(self, other: ArrayLike) -> object:
        return self.__rmatmul__(other) if numpy.ndim(other) else self * other

    def __pow__(self, n: int) -> DenseMatrix:
        return DenseMatrix(jnp.linalg.matrix_power(self.A, n))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> numpy.ndarray:
        return numpy.array(self.A, dtype, copy=copy is not False)  # callers often write to it

    def __array_wrap__(
        self, result: numpy.ndarray, context: object = None, scalar: bool = False
    ) -> object:
        return result.view(numpy.matrix) if result.ndim == 2 else result[()]

    def __jax_array__(self) -> jax.Array:
        return self.A

    def __reduce__(self) -> tuple[object, ...]:
        return DenseMatrix, (self.A,)

    def __repr__(self) -> str:
        return f"DenseMatrix({self.A!r})"

    def __str__(self) -> str:
        return str(self.A)


def is_dense_matrix(x: object) -> bool:
    return isinstance(x, DenseMatrix | numpy.matrix)


def array_of(x: object) -> Any:
    return x.A if isinstance(x, DenseMatrix | numpy.matrix) else array_like(x)


def _in_kind(x: object) -> object:
    return DenseMatrix(x) if isinstance(x, jax.Array) and x.ndim in (1, 2) else x


def _operator(f: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    step = -1 if is_reflected else 1
    return lambda *operands: _in_kind(f(*map(array_of, operands[::step])))


for _name in f"{_ELEMENTWISE} {_COMPARISONS} neg pos abs invert".split():
    setattr(DenseMatrix, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ELEMENTWISE.split():
    setattr(DenseMatrix, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))

extend.pytree(DenseMatrix, flatten=lambda x: ((x.A,), None), restore=DenseMatrix._restore)
extend.container(DenseMatrix, layer="wrapper", materialize=lambda x: x.A)


@extend.rule(DenseMatrix, extend.ANY, via=extend.Dense)
def _on_the_array(call: extend.Call) -> object:
    result = call.map(array_of)
    stays = call.family in (extend.ELEMENTWISE, extend.CONTRACTION) or call.name == "transpose"
    return _in_kind(result) if stays and getattr(result, "ndim", 0) == 2 else result
