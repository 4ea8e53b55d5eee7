"""Sparse arrays: a pattern fixed on the host, and values that JAX sees."""

from . import pytree, rules, sharded
from .array import SparseArray
from .interop import files, foreign

__all__ = ["SparseArray"]
