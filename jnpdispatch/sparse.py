"""Making, solving with, splitting and storing sparse arrays."""

from ._jacobian.transforms import hessian, jacobian, jacobian_pattern
from ._solvers.direct.solver import Solver, factorize
from ._solvers.partition import partition
from ._solvers.preconditioners.preconditioner import preconditioner
from .containers.sparse.array import from_coo
from .containers.sparse.construct import asarray, diags, eye, zeros
from .containers.sparse.dynamic.array import DynamicArray
from .containers.sparse.functions import batch, matmul, softmax
from .containers.sparse.interop.files import load, save
from .containers.sparse.sampling import extract, sampled_matmul
from .containers.sparse.sharded import ShardedMatrix, shard

__all__ = [
    "DynamicArray",
    "ShardedMatrix",
    "Solver",
    "asarray",
    "batch",
    "diags",
    "extract",
    "eye",
    "factorize",
    "from_coo",
    "hessian",
    "jacobian",
    "jacobian_pattern",
    "load",
    "matmul",
    "partition",
    "preconditioner",
    "sampled_matmul",
    "save",
    "shard",
    "softmax",
    "zeros",
]
