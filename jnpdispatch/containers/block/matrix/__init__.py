"""The ``BlockMatrix`` type and its rules."""

from jnpdispatch.containers.block.matrix import rules

from .array import BlockMatrix

__all__ = ["BlockMatrix"]
