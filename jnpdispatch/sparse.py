"""Making, solving with, splitting and storing sparse arrays."""

from .containers.sparse.array import from_coo
from .containers.sparse.construct import asarray, diags, extract, eye, sampled_matmul, zeros
from .containers.sparse.interop.files import load, save
from .containers.sparse.linalg.solve import Solver, factorize
from .containers.sparse.sharded import ShardedMatrix, shard

__all__ = [
    "ShardedMatrix",
    "Solver",
    "asarray",
    "diags",
    "extract",
    "eye",
    "factorize",
    "from_coo",
    "load",
    "sampled_matmul",
    "save",
    "shard",
    "zeros",
]
