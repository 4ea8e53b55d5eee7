"""Keeping long sums accurate.

A kernel adds terms to a total one at a time. In single precision each addition then loses more of
its term as the total grows: two million terms of 0.1 come out 1.5% wrong. So a sum that may have
more than ``LONGEST_SUM`` terms is made in double precision. ``csrc/sums.h`` does the same natively.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy

from ..coordinates import LONGEST_SUM

_DOUBLE = {numpy.dtype("float32"): "float64", numpy.dtype("complex64"): "complex128"}


def can_drift(dtype: Any, terms: Any) -> bool:
    """Whether a sum of up to this many terms needs double precision."""
    return dtype in _DOUBLE and (jax.export.is_symbolic_dim(terms) or terms > LONGEST_SUM)


def in_double(is_long: bool, add_up: Callable[..., Any], *operands: Any) -> Any:
    """``add_up(*operands)``, in double precision if ``is_long``, with or without x64."""
    dtype = operands[0].dtype
    if not is_long or dtype not in _DOUBLE:
        return add_up(*operands)
    with jax.enable_x64(True):
        return add_up(*(x.astype(_DOUBLE[dtype]) for x in operands)).astype(dtype)
