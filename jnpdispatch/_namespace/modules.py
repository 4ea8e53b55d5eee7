"""Filling a module with the twins of another module's public names."""

import types
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy

from .._errors import KEY_ADVICE, warn_at_caller
from .functions import entry_for, mirror_function
from .live_docs import document


def _public_names(source: types.ModuleType) -> list[str]:
    names = getattr(source, "__all__", None) or dir(source)
    return [name for name in names if not name.startswith("_")]


def _numpy_counterpart(source: types.ModuleType) -> Any:
    if source.__name__ == "jax.random":
        return numpy.random
    return {jnp: numpy, jnp.linalg: numpy.linalg}.get(source)


def mirror(
    source: types.ModuleType, into: dict[str, Any] | None = None, *, name: str | None = None
) -> types.ModuleType:
    """Mirror a module: every public function gets a twin that dispatches.

    Classes, constants and submodules stay the same objects. Your functions are in no family, so
    containers take the signatures and rules that you register for them, then ``materialize``.

    Args:
      source: the module to mirror.
      into: the ``globals()`` of a module to fill, which lets the twins be imported and pickled.
      name: the mirror's name, if not that of ``into``.

    Returns:
      A new module that holds the twins.

    Examples:
      >>> import jax.scipy.linalg
      >>> linalg = extend.mirror(jax.scipy.linalg)
      >>> print(linalg.det(2 * np.lazy.eye(3)))
      8.0
    """
    name = name or (into["__name__"] if into is not None else f"{source.__name__}_dispatch")
    module: types.ModuleType = undocumented_mirror(source, name)
    members = {key: getattr(module, key) for key in (*module.__all__, "__all__", "__getattr__")}
    for member in members.values():
        document(member)
    if into is not None:
        into.update(members)
    return module


def undocumented_mirror(source: types.ModuleType, name: str) -> Any:
    def twin(attribute: str, value: Any) -> Any:
        if callable(value) and not isinstance(value, type) and type(value).__module__ != "typing":
            entry = entry_for(name, attribute)
            return mirror_function(value, entry, name, attribute, source.__name__)
        return value

    module = types.ModuleType(name, f"A dispatching mirror of ``{source.__name__}``.")
    members = {key: twin(key, getattr(source, key)) for key in _public_names(source)}
    vars(module).update(members, __all__=list(members), __getattr__=_fallback(source, name, twin))
    return module


def export(module: Any, into: dict[str, Any]) -> None:
    """Offer a mirror's names from a real module, beside that module's own.

    Each docstring is written when its name is first looked up. Writing them all at once would
    more than double the time that importing takes.
    """
    names = set(module.__all__)

    def __getattr__(name: str) -> Any:
        if name not in names:
            return module.__getattr__(name)
        document(value := getattr(module, name))
        return into.setdefault(name, value)

    into["__all__"] = sorted({*names, *into.get("__all__", ())})
    into["__getattr__"], into["__dir__"] = __getattr__, lambda: sorted({*names, *into})


def _fallback(
    source: types.ModuleType, name: str, twin: Callable[[str, Any], Any]
) -> Callable[[str], Any]:
    twins: dict[str, Any] = {}

    def __getattr__(attribute: str) -> Any:
        message = f"module {name!r} has no attribute {attribute!r}"
        if attribute.startswith("_"):
            raise AttributeError(message)
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                value = getattr(source, attribute)
        except AttributeError as error:
            if attribute in dir(_numpy_counterpart(source)):
                message += (
                    f": only NumPy has it, and {source.__name__} does not. Import numpy for it."
                )
                message += f" {KEY_ADVICE}" if source.__name__ == "jax.random" else ""
            raise AttributeError(message) from error  # JAX's may say what replaces the name
        for warning in caught:  # Python shows a deprecation only if it is the user's own code
            warn_at_caller(warning.category(warning.message))
        if attribute not in twins:
            twins[attribute] = twin(attribute, value)
            document(twins[attribute])
        return twins[attribute]

    return __getattr__
