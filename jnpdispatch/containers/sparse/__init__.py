"""Sparse arrays: a pattern fixed on the host, and values that JAX sees."""

from . import (
    contraction,
    elementwise,
    foreign,
    indexing,
    rearrange,
    reductions,
    sharded,
    solve,
    updates,
)
from .array import SparseArray

__all__ = ["SparseArray"]
