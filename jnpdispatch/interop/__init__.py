"""Glue for SCICO and lineax. Each module imports its library, and nothing else does."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("lineax", "scico"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
