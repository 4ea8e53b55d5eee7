"""Deciding whether an expression of stencils and diagonals repays a sparse factorisation."""

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear import stencils
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.parts import Part
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.construct import asarray

from . import kernel

# The entries' places become constants of the program, and take time to compile. Along one axis
# more of them pay, since a loop might need a step for each unknown.
_MOST_ENTRIES, _MOST_ALONG_ONE_AXIS = 2**17, 2**21
_LONGEST_ROW = 32
_MOST_WORK = 20_000  # operations for each unknown, which take as long as 50 steps of a loop


def if_cheap(part: Part, dtype: jnp.dtype) -> SparseArray | None:
    """The matrix of a simplified part, if it is a stencil whose factors are cheap."""
    if jax.default_backend() != "cpu" or (found := stencils.row_length(part)) is None:
        return None
    (length, axes), size = found, part.shape[0]
    most = _MOST_ENTRIES if axes > 1 else _MOST_ALONG_ONE_AXIS
    if length > _LONGEST_ROW or length * size > most:
        return None
    matrix = asarray(flat(part, dtype))
    return matrix if kernel.work_of(matrix._pattern) <= _MOST_WORK * size else None
