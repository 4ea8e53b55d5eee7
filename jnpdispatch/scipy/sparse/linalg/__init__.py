"""``scipy.sparse.linalg`` under ``jit``, ``vmap`` and ``grad``.

The functions take either sparse type, SciPy's matrices, dense arrays, a ``BlockMatrix`` and, where
products are enough, a ``LinearOperator``. A vector may be a ``BlockArray``.
"""

import scipy.sparse.linalg as _source

from .. import _mirror
from . import (
    _direct,
    _eigen,
    _exponential,
    _functions,
    _iterative,
    _least_squares,
    _operator,
)

_OURS = {
    "LinearOperator aslinearoperator": _operator,
    "SuperLU factorized inv spilu splu spsolve spsolve_triangular": _direct,
    "eigs eigsh svds": _eigen,
    "expm expm_multiply": _exponential,
    "matrix_power norm": _functions,
}

_mirror.finish(
    _source,
    globals(),
    {
        **{names: lambda _, name, home=home: getattr(home, name) for names, home in _OURS.items()},
        "bicg bicgstab cg cgs gcrotmk gmres lgmres minres qmr tfqmr": _iterative.solver,
        "lsmr lsqr": _least_squares.solver,
    },
)
