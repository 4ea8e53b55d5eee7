"""Mirrors of ``jax.scipy``."""

from . import special

__all__ = ["special"]
