"""Taking SciPy's signatures and docstrings, forwarding to its functions, and refusing the rest."""

import inspect
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

from ._convert import from_scipy, to_scipy

T = TypeVar("T")

TRACEABLE = "The values may be traced; indices and shapes must be concrete."
FORWARDED = "It runs in SciPy, so its arguments must be concrete, and it has no derivative."
_IMPORTS = {
    r"from scipy\.sparse": "from jnpdispatch.scipy.sparse",
    r"from scipy import sparse$": "from jnpdispatch.scipy import sparse",
    r"from scipy import sparse, ": "from jnpdispatch.scipy import sparse; from scipy import ",
    r"import scipy as sp$": "import scipy as sp; from jnpdispatch.scipy import sparse",
    r"\bsp\.sparse\.": "sparse.",
}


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


def arguments(source: types.ModuleType, name: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """Those that were passed, by the installed SciPy's names."""
    try:
        return dict(inspect.signature(getattr(source, name)).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"{label(source, name)}: {error}") from None


def forward(f: Callable[..., Any], who: str, *args: Any, **kwargs: Any) -> Any:
    options = {key: to_scipy(x, who) for key, x in kwargs.items()}
    return from_scipy(f(*to_scipy(args, who), **options))


def forwarded(source: types.ModuleType, name: str) -> Callable[..., Any]:
    @mirrors(source, FORWARDED, name)
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(getattr(source, name), label(source, name), *args, **kwargs)

    return call


def finish(source: types.ModuleType, namespace: dict[str, Any], made: dict[str, Any]) -> None:
    """Fill a module. ``made`` has a maker for each string of names that this SciPy may have."""
    for names, make in made.items():
        namespace.update({n: make(source, n) for n in names.split() if n in source.__all__})
    namespace["__all__"] = sorted(n for n in source.__all__ if n in namespace)

    def __getattr__(name: str) -> Any:
        message = f"module {namespace['__name__']!r} has no attribute {name!r}"
        if isinstance(vars(source).get(name), types.ModuleType) and name in source.__all__:
            message += f": SciPy has deprecated it. Import its names from {namespace['__name__']}."
        elif name in source.__all__:
            message += f". Use {source.__name__}.{name}, and pass it A.to_scipy()."
        raise AttributeError(message)

    namespace["__getattr__"] = __getattr__
