"""A sparse matrix split by rows over a mesh.

A ``SparseArray``'s indices are constants of the compiled program, which every device would hold
whole. Here they are leaves, so that each device holds only its share.
"""

from . import rules
from .construct import shard
from .matrix import ShardedMatrix, devices_of, holds_sharded

__all__ = ["ShardedMatrix", "devices_of", "holds_sharded", "rules", "shard"]
