"""Matrices that are not stored: constants that are formulas, and maps known by their products."""

from ._solvers.solve import inv
from .containers.linear import aslinear
from .containers.linear.structured import (
    convolve,
    diag,
    diff,
    fft,
    filter_bank,
    kron,
    kronsum,
    low_rank,
    select,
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
    "filter_bank",
    "full",
    "inv",
    "kron",
    "kronsum",
    "low_rank",
    "ones",
    "select",
    "toeplitz",
    "tri",
    "zeros",
]
