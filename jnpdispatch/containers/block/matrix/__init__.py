"""The ``BlockMatrix`` type and its rules."""

from . import linalg, rules
from .array import BlockMatrix

__all__ = ["BlockMatrix"]
