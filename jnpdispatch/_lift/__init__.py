"""``np.lift``: trace a function on dense stand-ins, and replay its program on the containers."""

from .transform import lift

__all__ = ["lift"]
