"""How the functions of ``np.linalg`` read their arguments, for the two sparse types."""

import jax

from jnpdispatch import extend
from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.sparse.array import SparseArray, is_sparse
from jnpdispatch.containers.sparse.assembly import as_values
from jnpdispatch.containers.sparse.construct import eye
from jnpdispatch.containers.sparse.dynamic.array import is_dynamic
from jnpdispatch.containers.sparse.rules.planned import composite, rule
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import keeping, sparse, sparse_determinant
from .factors import Settings
from .sparse import Sparse, is_matrix

_DESCRIPTIONS = {
    "superlu": "by SuperLU",
    "pardiso": "by Pardiso, or by SuperLU if its result is not accurate",
    "cholmod": "by CHOLMOD if it is positive definite, and else by SuperLU",
}


def describe_factoriser(call: Call) -> str | None:
    matrix = call.operands[0]
    if not is_matrix(matrix):
        return None
    if call.name != "linalg.solve":
        is_dense = matrix.shape[-1] <= sparse_determinant.DENSE_UP_TO
        return "as a dense matrix, since it is so small" if is_dense else _DESCRIPTIONS["superlu"]
    entries = matrix.capacity if is_dynamic(matrix) else matrix.nnz
    names = Settings().candidates(entries, matrix.shape[-1], np.result_type(*call.operands))
    return _DESCRIPTIONS[names[0]]


def _solve_for(call: Call, matrix: Sparse) -> jax.Array:
    """Solve, and keep the factors while the call's matrix lives or, if traced, in the program."""
    owner, b = call.operands
    if extend.is_container(b) or matrix.ndim > 2:  # else the result is no larger than b
        result = call.abstract()
        call.check_dense(result.shape, result.dtype)
    keeper = keeping.Keeper()
    x = sparse.solve(matrix, as_values(b, str(call)), Settings(), keeper)
    if is_sparse(matrix) and keeper.factors:
        keeping.keep_while(owner, matrix._pattern, keeper.factors)
    return x


def solve(call: Call) -> jax.Array:
    if not is_matrix(call.operands[0]):
        return NotImplemented  # type: ignore[no-any-return]
    return _solve_for(call, call.operands[0])


def slogdet(call: Call) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The rule for ``slogdet`` and for ``det``."""
    (matrix,) = call.operands
    if not (is_matrix(matrix) and call.uses_only()):
        return NotImplemented  # type: ignore[no-any-return]
    call.abstract()
    if matrix.shape[-1] <= sparse_determinant.DENSE_UP_TO:
        call.check_dense(matrix.shape, matrix.dtype)
    settings = Settings("superlu")  # the gradient needs the inverse, which the others do not give
    if call.name == "linalg.det":
        return sparse_determinant.det(matrix, settings)
    return sparse_determinant.slogdet(matrix, settings)


@composite
def _triangle(call: Call) -> Matrix:
    """The matrix that ``solve_triangular`` solves with."""
    call.abstract()
    matrix = call.operands[0]
    unit, trans = bool(call.options.unit_diagonal), call.options.trans
    matrix = np.tril(matrix, -unit) if call.options.lower else np.triu(matrix, int(unit))
    if unit:
        matrix = matrix + eye(len(matrix), dtype=matrix.dtype)
    if trans in (0, "N"):
        return matrix
    return matrix.T if trans in (1, "T") else matrix.conj().T


@rule("linalg.solve_triangular", note="by SuperLU on the host, with a dense result.")
def solve_triangular(call: Call) -> jax.Array:
    matrix = call.operands[0]
    if not isinstance(matrix, SparseArray) or matrix.ndim != 2:
        return NotImplemented  # type: ignore[no-any-return]
    return _solve_for(call, _triangle(call))
