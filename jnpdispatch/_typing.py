"""The types that the generated stubs are written in. Only type checkers read this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

import numpy
from jax import Array
from jax.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    from .containers.block import BlockArray

_F = TypeVar("_F", bound=Callable[..., Any])
Blocks = TypeVar("Blocks", bound="BlockArray")


class Container(Protocol):
    """A checker cannot see what is registered, so anything with a shape passes for a container."""

    @property
    def shape(self) -> Any: ...


Operand: TypeAlias = ArrayLike | Container
# For an array parameter that JAX gives no type: anything that cannot hold a container.
Plain: TypeAlias = "ArrayLike | str | type | numpy.dtype[Any] | Sequence[Plain] | None"
Shape: TypeAlias = ArrayLike | Sequence[ArrayLike] | None
NestedShape: TypeAlias = Sequence[Any]
Routine: TypeAlias = Callable[..., Any]


class Dispatching(Protocol):
    __name__: str

    def register(
        self,
        *types: Any,
        note: str = "",
        parameters: Mapping[str, str] | None = None,
        replace: bool = False,
    ) -> Callable[[_F], _F]: ...


class _Reduce(Dispatching, Protocol):
    @overload
    def __call__(
        self,
        a: ArrayLike,
        axis: int | None = ...,
        dtype: DTypeLike | None = ...,
        out: None = ...,
        keepdims: bool = ...,
        initial: ArrayLike | None = ...,
        where: ArrayLike | None = ...,
    ) -> Array: ...
    @overload
    def __call__(
        self,
        a: Operand,
        axis: int | None = ...,
        dtype: DTypeLike | None = ...,
        out: None = ...,
        keepdims: bool = ...,
        initial: ArrayLike | None = ...,
        where: Operand | None = ...,
    ) -> Any: ...


class _Accumulate(Dispatching, Protocol):
    def __call__(
        self, a: Operand, axis: int = ..., dtype: DTypeLike | None = ..., out: None = ...
    ) -> Any: ...


class _Outer(Dispatching, Protocol):
    def __call__(self, A: Operand, B: Operand, /) -> Any: ...


class _At(Dispatching, Protocol):
    def __call__(
        self, a: Operand, indices: Any, b: Operand | None = ..., /, *, inplace: bool = ...
    ) -> Any: ...


class _ReduceAt(Dispatching, Protocol):
    def __call__(
        self,
        a: Operand,
        indices: Any,
        axis: int = ...,
        dtype: DTypeLike | None = ...,
        out: None = ...,
    ) -> Any: ...


class Ufunc(Dispatching, Protocol):
    nin: int
    nout: int
    nargs: int
    identity: Any
    reduce: _Reduce
    accumulate: _Accumulate
    outer: _Outer
    at: _At
    reduceat: _ReduceAt
