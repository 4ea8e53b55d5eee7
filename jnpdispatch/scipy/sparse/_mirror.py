"""Taking SciPy's names, signatures and docstrings, and falling through to its functions."""

import abc
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ._base import from_scipy, involves_jax, to_scipy

T = TypeVar("T")
Function = Callable[..., object]
Maker = Callable[[types.ModuleType, str], object]

TRACEABLE = "The values may be traced; indices and shapes must be concrete."
FORWARDED = "It runs in SciPy, so its arguments must be concrete, and it has no derivative."
_IMPORTS = {
    r"from scipy\.sparse": "from jnpdispatch.scipy.sparse",
    r"from scipy import sparse$": "from jnpdispatch.scipy import sparse",
    r"from scipy import sparse, ": "from jnpdispatch.scipy import sparse; from scipy import ",
    r"import scipy as sp$": "import scipy as sp; from jnpdispatch.scipy import sparse",
    r"\bsp\.sparse\.": "sparse.",
}


class Namesake(abc.ABCMeta):
    """Of a class that stands for SciPy's, whose instances other libraries go on making."""

    def __instancecheck__(cls, x: object) -> bool:
        return cls in type(x).__mro__ or isinstance(x, vars(cls).get("_scipy", ()))


def change_imports(text: str) -> str:
    for old, new in _IMPORTS.items():
        text = re.sub(old, new, text, flags=re.MULTILINE)
    return text


def label(source: types.ModuleType, name: str) -> str:
    return f"{source.__name__.removeprefix('scipy.')}.{name}"


def mirrors(source: types.ModuleType, note: str, name: str = "") -> Callable[[T], T]:
    """Give a function or a class the docstring of its namesake, with a note on what differs."""

    def decorate(ours: Any) -> Any:
        original = getattr(source, own := name or ours.__name__)
        summary, _, body = change_imports(inspect.getdoc(original) or "").partition("\n\n")
        origin = f"Mirrors ``{source.__name__}.{own}``. {note}"
        ours.__doc__ = "\n\n".join(filter(None, (summary, origin, body)))
        ours.__name__ = ours.__qualname__ = own
        ours.__module__ = f"jnpdispatch.{source.__name__}"
        if inspect.isfunction(ours) and ours.__code__.co_flags & inspect.CO_VARKEYWORDS:
            try:
                ours.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
            except ValueError:  # it is written in Cython
                return ours
        return ours

    return decorate


def arguments(
    source: types.ModuleType, name: str, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Those that were passed, by the installed SciPy's names."""
    try:
        return dict(inspect.signature(getattr(source, name)).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"{label(source, name)}: {error}") from None


def falls_through(
    source: types.ModuleType,
    note: str,
    name: str = "",
    is_ours: Callable[[tuple[object, ...]], bool] = involves_jax,
) -> Callable[[Function], Callable[..., Any]]:
    """Make a function answer only where a JAX value takes part. SciPy's answers the rest."""

    def decorate(on_jax: Function) -> Function:
        original = getattr(source, own := name or on_jax.__name__)

        @mirrors(source, note, own)
        def call(*args: object, **kwargs: object) -> object:
            args = tuple(list(x) if isinstance(x, Iterator) else x for x in args)
            if is_ours((*args, *kwargs.values())):
                return on_jax(*args, **kwargs)
            return from_scipy(original(*args, **kwargs))

        return call

    return decorate


def forwarded(source: types.ModuleType, name: str) -> Function:
    original, who = getattr(source, name), label(source, name)

    @falls_through(source, FORWARDED, name)
    def on_host(*args: object, **kwargs: object) -> object:
        options = {key: to_scipy(x, who) for key, x in kwargs.items()}
        return from_scipy(original(*to_scipy(args, who), **options))

    return on_host


def finish(
    source: types.ModuleType, namespace: dict[str, object], made: Mapping[str, Maker]
) -> None:
    """Fill a module. ``made`` has a maker for each string of names that are more than forwarded."""
    makers = {name: make for names, make in made.items() for name in names.split()}
    offered = [name for name in source.__all__ if name not in namespace]
    for name in offered:
        if not inspect.ismodule(found := vars(source).get(name, source)):
            default = getattr if inspect.isclass(found) else forwarded
            namespace[name] = makers.get(name, default)(source, name)
    namespace["__all__"] = sorted(name for name in source.__all__ if name in namespace)

    def __getattr__(name: str) -> object:
        if name in source.__all__:  # a submodule that SciPy has deprecated
            return getattr(source, name)
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    namespace["__getattr__"] = __getattr__
