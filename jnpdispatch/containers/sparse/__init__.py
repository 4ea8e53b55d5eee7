"""Sparse arrays: a pattern fixed on the host, and values that JAX sees."""

import sys

from . import pytree, rules, sharded
from .array import SparseArray
from .interop import files, foreign
from .linalg import solve

# Pickles of np.sparse.load, save and factorize name these paths.
sys.modules.update({f"{__name__}.files": files, f"{__name__}.solve": solve})

__all__ = ["SparseArray"]
