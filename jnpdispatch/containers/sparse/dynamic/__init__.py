"""Sparse matrices whose indices are leaves, so that one program serves every pattern."""

from . import contraction, elementwise, indexing, pytree, rearrange, reductions
