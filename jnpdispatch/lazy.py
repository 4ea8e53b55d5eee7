"""Matrices that are not stored: constants that are formulas, and maps known by their products."""

from .containers.linear import aslinear
from .containers.view.constants import arange, delta, eye, full, ones, tri, zeros

__all__ = ["arange", "aslinear", "delta", "eye", "full", "ones", "tri", "zeros"]
