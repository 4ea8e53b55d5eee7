"""Where the pickle of a ``Solver`` from version 0.5 looks for its settings."""

import importlib


def __getattr__(name: str) -> type:
    if name != "Method":
        raise AttributeError(name)
    found: type = importlib.import_module("jnpdispatch._solvers.direct.factors").Settings
    return found
