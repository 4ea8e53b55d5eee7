"""Block arrays and block matrices."""

from . import rules
from .array import BlockArray, blockarray
from .matrix import BlockMatrix

__all__ = ["BlockArray", "BlockMatrix", "blockarray"]
