"""Matrices that are not stored: constants that are formulas, and maps known by their products."""

from ._solvers.solve import inv
from .containers.linear import aslinear
from .containers.linear.structured import (
    convolve,
    diag,
    diff,
    fft,
    kron,
    kronsum,
    low_rank,
    toeplitz,
)
from .containers.view.constants import arange, delta, eye, full, ones, tri, zeros

__all__ = [
    "arange",
    "aslinear",
    "convolve",
    "delta",
    "diag",
    "diff",
    "eye",
    "fft",
    "full",
    "inv",
    "kron",
    "kronsum",
    "low_rank",
    "ones",
    "toeplitz",
    "tri",
    "zeros",
]
