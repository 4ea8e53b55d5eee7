"""Vectors in no special direction, for estimates and checks."""

from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike


def probe(length: int, dtype: DTypeLike, seed: ArrayLike = 0, xp: ModuleType = jnp) -> jax.Array:
    """Real numbers between -1 and 1, which are the same in every call, with JAX or with NumPy.

    It is a hash of the position, which unlike ``jax.random`` takes no time to compile.
    """
    offset = xp.asarray([seed]).astype("uint32") * xp.uint32(0x9E3779B9)
    # XLA would store a range that starts at one, for as long as a loop runs.
    bits = xp.arange(length, dtype="uint32") + (offset + xp.uint32(1))
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's constants
        bits = (bits ^ bits >> shift) * xp.uint32(factor)
    return (((bits >> 8).astype("float32") + 0.5) * 2.0**-23 - 1).astype(dtype)  # type: ignore[no-any-return]
