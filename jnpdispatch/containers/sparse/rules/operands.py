"""An operand, sparse or dense, as a plan sees it and as a kernel does."""

import functools
from typing import Any

from jnpdispatch.extend import namespace as np

from ..array import SparseArray, is_sparse
from ..coordinates import Coords, Indices
from ..kernels import host, leaves, moves
from ..pattern import Pattern
from ..plan.entries import Arrangement, Entries


def entries(x: Any) -> Entries:
    """An operand's entries in row-major order, with any batch axes folded into the pattern."""
    return (
        Entries.of_pattern(x._pattern, x._batch) if is_sparse(x) else Entries.of_dense(np.shape(x))
    )


def values(x: Any) -> Any:
    """The value of each of those entries."""
    return (leaves.unpack(*x._upright()) if is_sparse(x) else host.read(x)).ravel()


def gather(x: Any, source: Indices) -> Any:
    """The values of the entries with these numbers. -1 gives zero."""
    return (
        leaves.gather(*x._upright(), source) if is_sparse(x) else moves.take_or(values(x), source)
    )


def sample(x: Any, coords: Coords, count: int) -> Any:
    """The elements at positions of a shape that the operand broadcasts to."""
    return (
        gather(x, entries(x).find(coords, count))
        if is_sparse(x)
        else moves.sample(x, coords, count)
    )


def from_values(pattern: Pattern, values: Any) -> SparseArray:
    return SparseArray._new(pattern, leaves.pack(pattern, values))


def arranged(x: Any, plan: Arrangement) -> SparseArray:
    return SparseArray._new(plan.pattern, leaves.arrange(plan, functools.partial(gather, x)))


def scattered(x: Any, found: Entries) -> Any:
    """A dense array of some entries, with those that coincide added up."""
    terms = gather(x, found.source)
    if all(length == 1 for length in found.shape):
        return terms.sum(dtype=terms.dtype).reshape(found.shape)
    return moves.add_at(host.xp().zeros(found.shape, terms.dtype), found.coords, terms)
