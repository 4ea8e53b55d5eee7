"""The last step of importing the package."""

import importlib
from typing import Any

import jax.numpy as jnp

from .._dispatch.function import FUNCTIONS
from . import live_docs
from .functions import PACKAGE
from .mirrored import np
from .modules import export

# Imported on first use: they are slow to import, or rarely needed.
_ON_DEMAND = {name: name for name in ("interop", "nn", "random", "scipy", "testing")}
_ON_DEMAND["special"] = "scipy.special"  # where SciPy's array API support looks for it
_ARRAY_API = ("__array_api_version__", "__array_namespace_info__")


def finish(package: dict[str, Any]) -> None:
    export(np, package)
    package.update({name: getattr(jnp, name) for name in _ARRAY_API})
    look_up, list_names = package["__getattr__"], package["__dir__"]

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            return importlib.import_module(f"{PACKAGE}.{_ON_DEMAND[name]}")
        return look_up(name)

    package["__getattr__"] = __getattr__
    package["__dir__"] = lambda: sorted({*list_names(), *_ON_DEMAND})
    for function in FUNCTIONS.values():
        if function.source is None:
            live_docs.write(function)
