"""Operators, methods and NumPy's protocols, all routed to the dispatch table."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy

from ._catalog import Entry, Family, Output
from ._dispatch.function import FUNCTIONS, Function
from ._dispatch.policy import values_of
from ._dispatch.strangers import is_namesake
from ._dispatch.table import holds_container, is_container, kind_of
from ._errors import DispatchError
from ._namespace.mirrored import getitem, np, update_at

Method = Callable[..., Any]

_ARRAY_LIKE = (float, int, complex, numpy.ndarray, numpy.generic, jax.Array)
_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max"}  # of clip


def _is_operand(value: object) -> bool:
    return is_container(value) or isinstance(value, _ARRAY_LIKE) or hasattr(value, "__jax_array__")


def _takes(container: object, other: object) -> bool:
    """Whether an operator is ours to answer. One with a namesake is, if only to refuse it."""
    return _is_operand(other) or is_namesake(type(other), type(container))


def _binary(function: Method) -> Method:
    def forward(self: Any, other: Any) -> Any:
        known = type(other) is type(self) or _takes(self, other)
        return function(self, other) if known else NotImplemented

    return forward


def _reflected(function: Method) -> Method:
    def reflected(self: Any, other: Any) -> Any:
        return function(other, self) if _takes(self, other) else NotImplemented

    return reflected


def _equality(function: Method) -> Method:
    def compare(self: Any, other: Any) -> Any:
        if type(other) in (list, tuple):  # else Python would quietly compare identities
            raise TypeError(f"Cannot compare {type(self).__name__} with a {type(other).__name__}.")
        return function(self, other) if _takes(self, other) else NotImplemented

    return compare


def _method(function: Method) -> Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"The same as :func:`jnpdispatch.{function.__name__}`."
    return method


def _lists_as_arrays(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_lists_as_arrays, index))
    if not isinstance(index, list):
        return index
    if any(isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(index)):
        return np.asarray(index)
    array = numpy.asarray(index)
    return array if array.size else array.astype(int)


def _update(name: str) -> Method:
    def update(self: "_Reference", values: Any, **options: Any) -> Any:
        return update_at(self.array, self.index, name, values, **options)

    return update


class _Reference:
    """``x.at[index]``."""

    def __init__(self, array: Any, index: Any) -> None:
        self.array, self.index = array, index

    def get(self, **options: Any) -> Any:
        return getitem(self.array, self.index, **options)

    set = _update("set")
    add = _update("add")
    subtract = _update("subtract")
    multiply = mul = _update("multiply")
    divide = _update("divide")
    power = _update("power")
    min = _update("min")
    max = _update("max")
    apply = _update("apply")


class _Indexer:
    """``x.at``."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> _Reference:
        return _Reference(self.array, _lists_as_arrays(index))


def _overrides(cls: type, protocol: str) -> bool:
    """Whether a type that is no container has its own say in one of NumPy's protocols."""
    inherited = getattr(numpy.ndarray, protocol)
    return kind_of(cls) is None and getattr(cls, protocol, inherited) is not inherited


def _check_readable(name: str, x: object) -> None:
    if getattr(type(x), "__array__", Operators.__array__) is Operators.__array__:
        raise DispatchError(
            f"numpy.{name}({type(x).__name__}): jax.numpy has no such function. "
            "Convert the argument with np.to_dense first."
        )


def _read_for_numpy(name: str, x: Any) -> Any:
    if type(x) in (list, tuple) and holds_container(x):
        return type(x)(_read_for_numpy(name, item) for item in x)
    if not is_container(x):
        return x
    _check_readable(name, x)
    values = numpy.asarray(x).view()
    values.flags.writeable = False  # a function that writes to it must not seem to succeed
    return values


def _from_numpy(name: str, func: Method, owner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    function = FUNCTIONS.get(name)
    if function is None or function.entry.is_foreign:
        _check_readable(name, owner)
        read = functools.partial(_read_for_numpy, name)
        return func(*read(args), **{key: read(value) for key, value in kwargs.items()})
    if kwargs.get("out") is not None:
        raise DispatchError(
            f"numpy.{name}({type(owner).__name__}): out= is not supported, and nor are in-place "
            "operators on a NumPy array. Write a = a + x."
        )
    kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    return function.public(*args, **kwargs)


class Operators:
    """A base class that gives a container the operators and methods of a JAX array.

    Each one calls the mirrored function, as do NumPy's functions, so a type's rules serve them
    all. A subclass that defines no ``shape`` or ``dtype`` gets those of its dense form.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> print(np.arange(3) - Ones(), Ones().ndim)
      [-1.  0.  1.] 1
    """

    __module__ = "jnpdispatch.extend"
    __slots__ = ()
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    argpartition, argsort = _method(np.argpartition), _method(np.argsort)
    astype, choose, clip = _method(np.astype), _method(np.choose), _method(np.clip)
    conj, conjugate, copy = _method(np.conj), _method(np.conjugate), _method(np.copy)
    cumprod, cumsum = _method(np.cumprod), _method(np.cumsum)
    diagonal, dot, trace = _method(np.diagonal), _method(np.dot), _method(np.trace)
    max, min, ptp = _method(np.max), _method(np.min), _method(np.ptp)
    mean, std, var = _method(np.mean), _method(np.std), _method(np.var)
    nonzero, repeat, round = _method(np.nonzero), _method(np.repeat), _method(np.round)
    prod, sum = _method(np.prod), _method(np.sum)
    ravel, flatten = _method(np.ravel), _method(np.ravel)
    searchsorted, sort = _method(np.searchsorted), _method(np.sort)
    squeeze, swapaxes, take = _method(np.squeeze), _method(np.swapaxes), _method(np.take)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        """The same as :func:`jnpdispatch.compress`."""
        return np.compress(condition, self, *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        """The same as :func:`jnpdispatch.reshape`. The shape may be spread out."""
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        """The same as :func:`jnpdispatch.transpose`. The axes may be spread out."""
        spread = len(axes) != 1 or isinstance(axes[0], int | numpy.integer)
        return np.transpose(self, (axes or None) if spread else axes[0])

    @property
    def T(self) -> Any:
        """The transpose."""
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        """The transpose of the last two axes."""
        return np.matrix_transpose(self)

    @property
    def real(self) -> Any:
        """The real part."""
        return np.real(self)

    @property
    def imag(self) -> Any:
        """The imaginary part."""
        return np.imag(self)

    @property
    def at(self) -> _Indexer:
        """Functional updates, as in ``x.at[index].set(values)``."""
        return _Indexer(self)

    if TYPE_CHECKING:

        @property
        def shape(self) -> Any: ...
        @property
        def dtype(self) -> Any: ...
        @property
        def ndim(self) -> Any: ...
        @property
        def size(self) -> int: ...
        @property
        def device(self) -> Any: ...

    else:
        # Not properties, which would stop a subclass from storing fields of these names.
        def __getattr__(self, name: str) -> Any:
            if name in _DERIVED_ATTRIBUTES:
                return _DERIVED_ATTRIBUTES[name](self)
            return object.__getattribute__(self, name)

    def block_until_ready(self) -> Any:
        """Wait until the values are computed, and return the container."""
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(self) if leaf is not self])
        return self

    def to_device(self, device: Any, /, *, stream: None = None) -> Any:
        """A copy on a device, or with a sharding."""
        return jax.device_put(self, device)

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        if self.size != 1:
            raise ValueError(f"A {type(self).__name__} of {self.size} elements is not a scalar.")
        return values_of(self, "item()").item()

    def __getitem__(self, index: Any) -> Any:
        return getitem(self, _lists_as_arrays(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(f"{type(self).__name__} is immutable. Write x = x.at[index].set(value).")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(np.equal(self, value)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of a {type(self).__name__} of {self.size} elements is "
                "ambiguous. Use np.any or np.all."
            )
        return bool(values_of(self, "bool()").reshape(()))

    def _scalar(self) -> jax.Array:
        if self.shape != ():
            raise TypeError(f"A {type(self).__name__} of shape {self.shape} is not a scalar.")
        return values_of(self, "Conversion to a Python scalar")

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        return operator.index(self._scalar())

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return np.round(self).astype(int) if ndigits is None else np.round(self, ndigits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray:
        raise TypeError(
            f"A {type(self).__name__} is not converted to a dense array implicitly. Call "
            "np.to_dense on it, or use the function from jnpdispatch."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(_overrides(type(x), "__array_ufunc__") for x in inputs):
            return NotImplemented
        if method != "at":
            inputs = tuple(numpy.asarray(x) if type(x) in (list, tuple) else x for x in inputs)
            if not all(map(_is_operand, inputs)):
                return NotImplemented
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _from_numpy(name, getattr(ufunc, method), self, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(_overrides(cls, "__array_function__") for cls in types):
            return NotImplemented
        name = f"{func.__module__}.{func.__name__}".removeprefix("numpy.")
        return _from_numpy(name, func, self, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        supported = jax.numpy.__array_api_version__
        if api_version not in (None, supported):
            raise ValueError(f"api_version={api_version!r} is not available; use {supported!r}.")
        return sys.modules["jnpdispatch"]


def _arrays(x: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array)]


def _on_dense_form(name: str) -> Method:
    """A method of ``jax.Array`` that no function mirrors. It densifies as any call would."""

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    entry = Entry(name, Family.UNCLASSIFIED, (), Output.OBJECT, is_foreign=True)
    dispatching = Function(method, entry, f"x.{name}").public
    return lambda x: functools.partial(dispatching, x)


def _on_leaves(name: str, combine: Method) -> Method:
    return lambda x: lambda: combine([getattr(leaf, name)() for leaf in _arrays(x)])


_DERIVED_ATTRIBUTES: dict[str, Method] = {
    "shape": np.shape,
    "dtype": np.result_type,
    "ndim": lambda x: len(x.shape),
    "size": lambda x: math.prod(x.shape),
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: sum(
        getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(x) if leaf is not x
    ),
    "device": lambda x: jax.tree.leaves(x)[0].device,
    "devices": _on_leaves("devices", lambda found: set().union(*found)),
    "is_deleted": _on_leaves("is_deleted", any),
    "is_ready": _on_leaves("is_ready", all),
    **{name: _on_dense_form(name) for name in ("view", "byteswap", "tobytes", "tolist")},
}
