"""Making the public, dispatching twin of a function or a ufunc."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._catalog import CATALOG, Entry, Family, Operand, Output, Role, Trait, ufunc_method_entry
from .._dispatch import table
from .._dispatch.function import FUNCTIONS, Function
from .._dispatch.parameters import Parameters
from .._dispatch.register import register_signature
from .._errors import DispatchError
from . import live_docs

PACKAGE = "jnpdispatch"
UFUNC_METHODS = ("reduce", "accumulate", "outer", "at", "reduceat")
_ABSENT = object()
_STAGES = ("trace", "lower", "eval_shape")


class _MirroredObject:
    """The twin of a jitted function or of a ``custom_jvp``, which has the methods of that too.

    It cannot be a function that holds those. ``jax.jit(np.tanh)`` would copy its ``lower``, and use
    that in place of its own.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, function: Function) -> None:
        general, original, claims = function.public, function.on_plain_arrays, function.claims
        plain = table.plain_types

        # Calling an object is slower than calling a function. This shortcut for one or two plain
        # arrays, which is what most jitted functions get, wins that time back.
        def call(x: Any = _ABSENT, y: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
            is_simple = type(x) in plain and not (args or kwargs or claims)
            if y is not _ABSENT:
                return (
                    original(x, y)
                    if is_simple and type(y) in plain
                    else general(x, y, *args, **kwargs)
                )
            if x is not _ABSENT:
                return original(x) if is_simple else general(x, **kwargs)
            return general(**kwargs)

        self.__call__ = call

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        return functools.partial(self._staged, name) if name in _STAGES else found

    def _staged(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if table.holds_container((*args, *kwargs.values())):
            label = self._dispatcher.label
            raise DispatchError(
                f"{label}.{name} takes plain arrays. For a container, use jax.jit({label}).{name}."
            )
        return getattr(self.__wrapped__, name)(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(x for x in dir(self.__wrapped__) if not x.startswith("_"))]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<function {self.__module__}.{self.__qualname__}>"


def _has_methods(original: object) -> bool:
    return hasattr(type(original), "lower") or isinstance(original, jax.custom_jvp | jax.custom_vjp)


def _publish(
    original: Callable[..., Any], entry: Entry, module: str, name: str, source: str | None
) -> Function:
    full_name = f"{module}.{name}"
    key = full_name.removeprefix(PACKAGE + ".")
    label = full_name if key == full_name else f"np.{key}"
    with table.lock:
        function = Function(original, entry, label, source)
        if not (entry.is_foreign and key in CATALOG):  # such as relu in a user's nn.py
            FUNCTIONS[key] = function
        if _has_methods(original):
            function.public = _MirroredObject(function)
        public = function.public
        public.__module__, public.__qualname__ = module, name
        public.__name__ = name.rpartition(".")[2]
        public.__wrapped__ = original
        public.__annotations__ = getattr(original, "__annotations__", {})
        public.register = functools.partial(register_signature, function)
        public._dispatcher = function
        public.__doc__ = getattr(original, "__doc__", None)  # until live_docs rewrites it
    return function


def entry_for(module: str, name: str) -> Entry:
    key = f"{module}.{name}".removeprefix(PACKAGE + ".")
    is_foreign = module.partition(".")[0] != PACKAGE
    unclassified = Entry(key, Family.UNCLASSIFIED, (), Output.OBJECT, is_foreign=is_foreign)
    return unclassified if is_foreign else CATALOG.get(key, unclassified)


class _MirroredUfunc(jnp.ufunc):
    """A ``jax.numpy.ufunc`` whose call and methods dispatch."""

    __name__: str

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<{self.__module__}.ufunc {self.__name__!r}>"


def mirror_function(original: Any, entry: Entry, module: str, name: str, source: str) -> Any:
    """The twin of ``source.name``, to be known as ``module.name``."""
    function = _publish(original, entry, module, name, source)
    if not isinstance(original, jnp.ufunc):
        return function.public
    # A class each, so that calling the object goes straight to the function.
    members = {"__call__": staticmethod(function.public), "__module__": module}
    ufunc: Any = type("ufunc", (_MirroredUfunc,), members)(
        original, original.nin, original.nout, name=name, identity=original.identity
    )
    ufunc.register, ufunc._dispatcher, ufunc.__qualname__ = function.public.register, function, name
    ufunc.__doc__, ufunc.__wrapped__ = function.public.__doc__, original
    function.public = ufunc
    for method in UFUNC_METHODS:
        method_entry = ufunc_method_entry(entry, method)
        twin = _publish(getattr(original, method), method_entry, module, f"{name}.{method}", source)
        setattr(ufunc, method, twin.public)
    return ufunc


def dispatchable(
    func: Callable[..., Any] | None = None,
    /,
    *,
    family: Family | None = None,
    traits: tuple[Trait, ...] = (),
    operands: tuple[str, ...] | None = None,
) -> Any:
    """Make your own function dispatch as a mirrored one does. Use it bare or with keywords.

    Plain arrays run the function's body. Containers take its signatures and rules, then
    ``materialize``. With a family, the body may be lifted, compiled and cached, so keep it pure.

    Args:
      func: the function.
      family: its family, so that the rules for that family apply to it.
      traits: its traits, likewise. They need a family.
      operands: the names of its array parameters. By default, those without a default value.

    Returns:
      The dispatching function or, without ``func``, a decorator that makes it.

    Raises:
      TypeError: if there are traits but no family, or ``operands`` names no parameter.

    Examples:
      >>> @extend.dispatchable(family=extend.ELEMENTWISE)
      ... def cube(x):
      ...     return x * x * x
      >>> cube(np.sparse.eye(2))
      SparseArray(float32[2,2], nnz=2)
    """

    def decorate(func: Callable[..., Any]) -> Any:
        entry = entry_for(func.__module__, func.__qualname__)
        if family is not None or operands is not None:
            parameters = Parameters(func, entry)
            names = parameters.primary if operands is None else operands
            if unknown := set(names) - set(parameters.order):
                raise TypeError(f"{entry.name} has no parameter {unknown.pop()!r}.")
            found = tuple(Operand(parameters.order[name], Role.DATA, True) for name in names)
            entry = entry._replace(
                family=family or entry.family, operands=found, traits=frozenset(traits)
            )
        function = _publish(func, entry, func.__module__, func.__qualname__, None)
        live_docs.write(function)
        return function.public

    if traits and family is None:
        raise TypeError("extend.dispatchable: traits= needs family= too.")
    return decorate if func is None else decorate(func)


def own_function(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Publish a function that JAX lacks under its name in the catalog."""
    module, _, short = f"{PACKAGE}.{name}".rpartition(".")
    return lambda func: _publish(func, CATALOG[name], module, short, None).public
