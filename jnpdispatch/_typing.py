"""The types that the generated stubs give to mirrored functions. Only type checkers read this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

import numpy
from jax import Array
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from .containers.block import BlockArray

_F = TypeVar("_F", bound=Callable[..., Any])
_B = TypeVar("_B", bound="BlockArray")

# Arguments that cannot hold a container or a nested shape.
_Plain: TypeAlias = ArrayLike | str | type | numpy.dtype[Any] | Sequence[ArrayLike] | None
_Nested: TypeAlias = "_Plain | Sequence[_Nested]"

Routine: TypeAlias = Callable[..., Any]


class _Dispatching(Protocol):
    __name__: str

    def register(
        self,
        *types: Any,
        note: str = "",
        parameters: Mapping[str, str] | None = None,
        replace: bool = False,
    ) -> Callable[[_F], _F]: ...


class Function(_Dispatching, Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class ArrayFunction(_Dispatching, Protocol):
    @overload
    def __call__(self, *args: _Plain, **kwargs: _Plain) -> Array: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Elementwise(_Dispatching, Protocol):
    @overload
    def __call__(self, *args: _Plain, **kwargs: _Plain) -> Array: ...
    @overload
    def __call__(self, x: _B, /, *args: Any, **kwargs: Any) -> _B: ...
    @overload
    def __call__(self, x: _Plain, y: _B, /, *args: Any, **kwargs: Any) -> _B: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Ufunc(Elementwise, Protocol):
    nin: int
    nout: int
    nargs: int
    identity: Any
    reduce: ArrayFunction
    accumulate: ArrayFunction
    outer: ArrayFunction
    at: ArrayFunction
    reduceat: ArrayFunction


class Conversion(_Dispatching, Protocol):
    @overload
    def __call__(self, x: _Nested, /, *args: Any, **kwargs: Any) -> Array: ...
    @overload
    def __call__(self, x: _B, /, *args: Any, **kwargs: Any) -> _B: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Creation(_Dispatching, Protocol):
    @overload
    def __call__(self, *args: _Plain, **kwargs: _Plain) -> Array: ...
    @overload
    def __call__(
        self, shape: tuple[tuple[Any, ...], ...], *args: Any, **kwargs: Any
    ) -> BlockArray: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
