"""``np.lift``: trace a function on dense stand-ins, and replay its program on the containers."""

from . import fallback  # noqa: F401  (joins dispatch on import)
from .transform import lift

__all__ = ["lift"]
