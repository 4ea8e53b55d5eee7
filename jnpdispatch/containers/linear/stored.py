"""The matrices that a map holds, as their own types."""

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import parts
from .map import LinearMap
from .parts import Matrix, Part


def matrix_of(part: Part) -> Matrix | None:
    """The matrix, if that is all that the part is, and it need not be made dense for that."""
    function: str | None
    if isinstance(part, parts.Conjugated):
        matrix, function = matrix_of(part.part), "conjugate"
    elif isinstance(part, parts.Stored):
        matrix, function = part.matrix, "transpose" if part.is_transposed else None
    else:
        return None
    if matrix is None or function is None:
        return matrix
    is_kept = not extend.is_container(matrix) or extend.has_rule(matrix, function)
    return getattr(np, function)(matrix) if is_kept else None


def stored_matrix(a: LinearMap) -> Matrix | None:
    return matrix_of(a._part)
