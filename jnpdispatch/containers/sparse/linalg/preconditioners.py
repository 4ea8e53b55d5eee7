"""Where the pickle of a preconditioner from version 0.5 or earlier looks for its classes."""

import importlib


def __getattr__(name: str) -> type:
    if name not in ("Preconditioner", "_Level"):
        raise AttributeError(name)
    home = importlib.import_module("jnpdispatch._solvers.preconditioners.preconditioner")
    found: type = getattr(home, name)
    return found
