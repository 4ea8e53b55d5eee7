"""Strided views and lazy constants: a source, and an affine map of indices."""

from . import lazy_products, lazy_rules, reindexing, view_rules, window_products, window_reductions
from .lazy import LazyArray
from .view import ArrayView

__all__ = ["ArrayView", "LazyArray"]
