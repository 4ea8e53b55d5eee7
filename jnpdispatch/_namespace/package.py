"""The last step of importing the package."""

import importlib
from typing import Any

import jax.numpy as jnp

from . import live_docs
from .functions import PACKAGE
from .mirrored import export, np

# Imported on first use: they are slow to import, or rarely needed.
_ON_DEMAND = ("nn", "random", "scipy", "testing")
_ARRAY_API = ("__array_api_version__", "__array_namespace_info__")


def finish(package: dict[str, Any]) -> None:
    export(np, package)
    package.update({name: getattr(jnp, name) for name in _ARRAY_API})

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            return importlib.import_module(f"{PACKAGE}.{name}")
        return np.__getattr__(name)

    package["__getattr__"] = __getattr__
    package["__dir__"] = lambda: sorted({*package, *_ON_DEMAND})
    live_docs.start()
