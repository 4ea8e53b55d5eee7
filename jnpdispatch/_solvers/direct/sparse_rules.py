"""How the functions of ``np.linalg`` read their arguments, for the two sparse types."""

import weakref
from typing import NamedTuple

import jax
import numpy
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.assembly import Values, as_values
from jnpdispatch.containers.sparse.construct import eye
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.containers.sparse.rules.planned import composite, rule
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import kernel, multifrontal, on_host, sparse, sparse_determinant
from .factors import Settings
from .keeping import Keeper
from .multifrontal import OnHost
from .on_host import Sparse
from .sparse import Factored, is_matrix

_DESCRIPTIONS = {
    "superlu": "by SuperLU",
    "pardiso": "by Pardiso, or by SuperLU if its result is not accurate",
    "cholmod": "by CHOLMOD if it is positive definite, and else by SuperLU",
}


def describe_factoriser(call: Call) -> str | None:
    matrix = call.operands[0]
    if not is_matrix(matrix):
        return None
    if call.name != "linalg.solve" and matrix.shape[-1] <= sparse_determinant.DENSE_UP_TO:
        return "as a dense matrix, since it is so small"
    if multifrontal.may_serve(matrix, Settings()):
        return "by the multifrontal kernel, or on the host if its result is not accurate"
    entries = matrix.nnz if isinstance(matrix, SparseArray) else matrix.capacity
    names = Settings().candidates(entries, matrix.shape[-1], np.result_type(*call.operands))
    return _DESCRIPTIONS[names[0]]


class _Latest(NamedTuple):
    """The last concrete matrix that was solved with, for as long as its owner lives."""

    owner: weakref.ref[object]
    pattern: Pattern
    values: NDArray
    by_kernel: tuple[OnHost, NDArray] | None
    keeper: Keeper


_latest: list[_Latest] = []  # at most one


def _kept(owner: object, matrix: SparseArray) -> _Latest:
    """The factors of a concrete matrix, which then take the place of the last one's."""
    pattern = matrix._pattern.interned
    values = on_host.values_of(matrix, multifrontal.working_dtype(matrix.dtype))
    for last in _latest[:]:
        is_alike = last.pattern is pattern and last.values.dtype == values.dtype
        if is_alike and numpy.array_equal(last.values, values):
            return last
    _latest.clear()
    is_wanted = multifrontal.may_serve(matrix, Settings())
    by_kernel = None
    if is_wanted and (planned := kernel.of(pattern, is_single_use=True)):
        system = OnHost(planned, values[None, :, None], None)
        by_kernel = system, system.factorise()[0]
    reference = weakref.ref(owner, lambda _: _latest.clear())
    found = _Latest(reference, pattern, values, by_kernel, Keeper())
    _latest[:] = [found]
    return found


def solve_once(owner: object, matrix: Sparse, b: Values) -> tuple[jax.Array, Keeper]:
    """Solve with a matrix that has no ``Solver``. The keeper has any factors of the host's."""
    settings, keeper = Settings(), Keeper()
    if isinstance(matrix, SparseArray) and sparse.placement(matrix, b):
        kept = _kept(owner, matrix)
        return sparse.at_once(matrix, kept.by_kernel, b, settings, kept.keeper), kept.keeper
    given = Factored(matrix)
    if on_host.is_concrete(matrix):  # a program then need not factorise at each call
        given = sparse.factorised(matrix, settings, keeper)
    return sparse.solve(given, b, settings, keeper), keeper


def _solve_for(call: Call, matrix: Sparse) -> jax.Array:
    owner, b = call.operands
    if extend.is_container(b) or matrix.ndim > 2:  # else the result is no larger than b
        result = call.abstract()
        call.check_dense(result.shape, result.dtype)
    return solve_once(owner, matrix, as_values(b, str(call)))[0]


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
    function = sparse_determinant.det if call.name == "linalg.det" else sparse_determinant.slogdet
    return function(
        Factored(matrix), Settings("multifrontal")
    )  # and then SuperLU, for the gradient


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


@rule("linalg.solve_triangular", note="by a sparse factorisation, with a dense result.")
def solve_triangular(call: Call) -> jax.Array:
    matrix = call.operands[0]
    if not isinstance(matrix, SparseArray) or matrix.ndim != 2:
        return NotImplemented  # type: ignore[no-any-return]
    return _solve_for(call, _triangle(call))
