"""Keeping long sums accurate.

A kernel adds terms to a total one at a time. In single precision each addition then loses more of
its term as the total grows: two million terms of 0.1 come out 1.5% wrong. So a sum that may have
more than ``LONGEST_SUM`` terms is made in double precision. ``csrc/sums.h`` does the same natively.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from ..coordinates import LONGEST_SUM, SIGN_OF_MANY, sampled_places

_DOUBLE = {numpy.dtype("float32"): "float64", numpy.dtype("complex64"): "complex128"}


def can_drift(dtype: Any, terms: Any) -> bool:
    """Whether a sum of up to this many terms needs double precision."""
    return dtype in _DOUBLE and (jax.export.is_symbolic_dim(terms) or terms > LONGEST_SUM)


def in_double(is_long: bool, add_up: Callable[..., Any], *operands: Any) -> Any:
    """``add_up(*operands)``, in double precision if ``is_long``, with or without x64.

    It is for the host and for the inside of a primitive: with x64 off, JAX cannot transpose it.
    """
    dtype = operands[0].dtype
    if not is_long or dtype not in _DOUBLE:
        return add_up(*operands)
    with jax.enable_x64(True):
        return add_up(*(x.astype(_DOUBLE[dtype]) for x in operands)).astype(dtype)


@jax.custom_batching.custom_vmap
def _for_whole_batch(flag: jax.Array) -> jax.Array:
    """With a flag for each item, ``vmap`` would run both branches of a ``cond``."""
    return flag


_for_whole_batch.def_vmap(lambda _, __, flags: (_for_whole_batch(flags.any()), False))


def by_traced_places(at: jax.Array, length: int, add_up: Callable[[bool], Any], dtype: Any) -> Any:
    """``add_up(is_long)``, where a sample decides, as the program runs, if a place repeats often.

    A place that is not below ``length`` is padding.
    """
    if not can_drift(dtype, at.size):
        return add_up(False)
    if jax.export.is_symbolic_dim(at.size):
        return add_up(True)
    found = jnp.sort(at.ravel()[sampled_places(at.size).astype(numpy.int32)])
    first, last = found[: 1 - SIGN_OF_MANY], found[SIGN_OF_MANY - 1 :]
    is_long = jnp.any((first == last) & (first >= 0) & (first < length))
    return jax.lax.cond(_for_whole_batch(is_long), lambda: add_up(True), lambda: add_up(False))
