"""Glue for SCICO, lineax, diffrax and checkpoint libraries. Nothing else imports those."""

import importlib
from types import ModuleType

_MODULES = ["checkpoints", "diffrax", "lineax", "scico"]


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return _MODULES
