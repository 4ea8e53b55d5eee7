"""Whether an eager call runs on the host, or as a compiled program.

The host starts at once, and a program is quicker per call. So a call is compiled when it has come
often enough to repay that. It goes by a count and not by the clock, so that every run of a script
does the same arithmetic.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy

from jnpdispatch import extend

from ..pattern import Pattern
from ..plan import memo
from . import host
from .leaves import Deferred

MOST_CALLS = 32
_FEWEST_CALLS = 3
_ENTRIES_PER_COMPILATION = 2**20  # that the host goes through in the time of one


def calls_on_host(pattern: Pattern) -> int:
    if pattern.nnz * MOST_CALLS <= _ENTRIES_PER_COMPILATION:
        return MOST_CALLS
    return max(_ENTRIES_PER_COMPILATION // pattern.nnz, _FEWEST_CALLS)


def products_on_host(pattern: Pattern) -> int:
    """On a CPU they are as quick there as in a program. From a GPU, operands must be copied."""
    return MOST_CALLS if jax.default_backend() == "cpu" else calls_on_host(pattern)


def placement(leaves: Iterable[Any], dense: Iterable[Any] = ()) -> host.Placement | None:
    """Where results go, if the host can work on these leaves and dense operands."""
    arrays = [leaf.held if type(leaf) is Deferred else leaf for leaf in leaves]
    for x in arrays:
        # Only a program can tell what becomes of a weak leaf, or of a wide one without x64.
        is_array = isinstance(x, jax.Array | numpy.ndarray)
        if not is_array or getattr(x, "weak_type", False) or _is_too_wide(x.dtype):
            return None
    return host.placement([*arrays, *dense])


def _is_too_wide(dtype: numpy.dtype[Any]) -> bool:
    return dtype.itemsize >= 8 and jax.dtypes.canonicalize_dtype(dtype) != dtype


def outline(leaf: Any) -> Any:
    """What a program would be specialised to, of a leaf."""
    if type(leaf) is Deferred:
        return leaf.batch, leaf.dtype
    return getattr(leaf, "shape", ())[:-2], getattr(leaf, "dtype", None)


def run(function: Callable[..., Any], pattern: Pattern, leaf: Any, *dense: Any) -> Any:
    """``function(pattern, leaf, *dense)``, a dense array or a leaf. ``leaf`` may be None."""
    if host.is_running():
        return host.as_result(function(pattern, leaf, *dense))
    key = function, outline(leaf), *[(x.shape, x.dtype) for x in dense]
    visits = memo.visits(pattern, key)
    if visits.count < calls_on_host(pattern) and (
        where := placement([] if leaf is None else [leaf], dense)
    ):
        visits.count += 1
        with host.running(where):
            return host.as_result(function(pattern, leaf, *dense))
    return compiled(
        function, pattern, leaf.leaf(pattern) if type(leaf) is Deferred else leaf, *dense
    )


def compiled(function: Callable[..., Any], pattern: Pattern, *arrays: Any) -> Any:
    return extend.run_compiled(function, pattern.interned, *arrays, weight=pattern.weight)
