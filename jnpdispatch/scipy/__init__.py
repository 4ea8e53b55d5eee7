"""Mirrors of ``jax.scipy.special`` and ``scipy.sparse``."""

import importlib
from typing import TYPE_CHECKING, Any

from . import special

__all__ = ["sparse", "special"]

if TYPE_CHECKING:
    from . import sparse
else:

    def __getattr__(name: str) -> Any:
        if name == "sparse":  # SciPy's is slow to import
            return importlib.import_module(f"{__name__}.sparse")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
