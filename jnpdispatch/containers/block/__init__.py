"""Block arrays and block matrices."""

from . import array_rules, creation, matrix_linalg, matrix_rules, reductions
from .array import BlockArray, blockarray
from .matrix import BlockMatrix

__all__ = ["BlockArray", "BlockMatrix", "blockarray"]
