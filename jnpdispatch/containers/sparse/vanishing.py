"""Where an elementwise function of sparse operands is sure to be zero, for both sparse types.

The answer is a list of terms, each of which numbers some of the sparse operands. The result can be
nonzero only where, for some term, all of those have an entry.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray
from .assembly import is_host_scalar, is_host_zero

Terms = Sequence[Sequence[int]]
IsSparse = Callable[[object], bool]

DIVISIONS = ("divide", "floor_divide", "remainder", "fmod", "divmod")
# Zero wherever the first operand stores nothing and the second has any value.
_ZERO_WITH_FIRST = (*DIVISIONS, "ldexp", "left_shift", "right_shift", "copysign")


def result_shape(call: Call) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] = jnp.broadcast_shapes(*map(np.shape, call.operands))
    except ValueError:
        call.abstract()  # the function has its own error
        raise
    return shape


def keeps_zero(call: Call, is_sparse: IsSparse) -> bool:
    if call.name in ("where", "select"):
        return False
    if extend.ZERO_ABSORBING in call.traits or extend.ZERO_PRESERVING_UNARY in call.traits:
        return True
    if call.name in _ZERO_WITH_FIRST:
        return is_sparse(call.operands[0])
    if all(map(is_sparse, call.operands)) and extend.ZERO_PRESERVING_BINARY in call.traits:
        return True
    if not all(is_sparse(x) or is_host_scalar(x) for x in call.operands):
        return False
    with extend.probing():
        return _is_zero(call.map(lambda x: numpy.zeros((), x.dtype)))


def _is_zero(results: object) -> bool:
    return not any(numpy.asarray(leaf) != 0 for leaf in jax.tree.leaves(results))


def may_have_gaps(x: object) -> bool:
    """Whether an operand is a container that is not known to store every element."""
    if isinstance(x, SparseArray):
        return x.nnz < math.prod(x._state.pattern.shape)
    return extend.is_container(x)


def divides_by_gaps(call: Call) -> bool:
    """Whether an unstored zero may be divided by another, and give something other than zero.

    That is NaN for floats. Only a remainder of integers is zero.
    """
    if call.name not in DIVISIONS or not all(map(may_have_gaps, call.operands)):
        return False
    dtypes = list(map(np.result_type, call.operands))
    with extend.probing():
        return not _is_zero(call.apply(numpy.zeros((), dtype) for dtype in dtypes))


def terms(call: Call, is_sparse: IsSparse) -> Terms:
    """For a call that keeps zero."""
    numbers = range(sum(map(is_sparse, call.operands)))
    if extend.ZERO_ABSORBING in call.traits:
        return [numbers]
    return [[0]] if call.name in _ZERO_WITH_FIRST else [[i] for i in numbers]


def choice_terms(call: Call, is_sparse: IsSparse) -> Terms | None:
    """For ``where`` with three operands, or None if its result is dense."""
    condition, chosen, other = call.operands
    vanishes = [is_sparse(x) or is_host_zero(x) for x in (chosen, other)]
    if not vanishes[1] or not (vanishes[0] or is_sparse(condition)):
        return None
    leading = is_sparse(condition) + is_sparse(chosen)
    found: Terms = [[leading]] if is_sparse(other) else []
    return found if is_host_zero(chosen) else [*found, range(leading)]
