"""Constants that are formulas: they take no memory at any size."""

from .containers.view.constants import arange, delta, eye, full, ones, tri, zeros

__all__ = ["arange", "delta", "eye", "full", "ones", "tri", "zeros"]
