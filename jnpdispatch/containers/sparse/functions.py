"""``np.sparse.softmax``, ``batch`` and ``matmul``, for both sparse types."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy
from numpy.lib.array_utils import normalize_axis_tuple

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import reducers
from .array import SparseArray, from_coo, to_coo
from .coordinates import can_broadcast
from .dynamic import reductions as dynamic
from .dynamic.array import DynamicArray, as_dynamic, either, is_any_sparse, is_dynamic
from .dynamic.assembly import checked_capacity
from .dynamic.contraction import multiply_pair
from .dynamic.failures import spreading
from .kernels import host, leaves, moves, tiers
from .pattern import Pattern
from .plan.groups import Groups
from .plan.supports import Operand, support
from .rules.reductions import Sorted


def _sparse(x: Any, who: str, remedy: str) -> SparseArray | DynamicArray:
    if not is_any_sparse(x):
        raise extend.DispatchError(f"{who}({type(x).__name__}): this is not sparse. {remedy}")
    return either(x)


@functools.cache
def _softmax_over(axes: tuple[int, ...]) -> Callable[[Pattern, Any], Any]:
    def softmax(pattern: Pattern, leaf: Any) -> Any:
        x = SparseArray._new(pattern, leaf)
        kept = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
        groups = Groups(pattern, x._batch, axes, kept)
        values = reducers.softmax(Sorted(x, groups))
        if groups.order is not None:
            values = moves.take(values, numpy.argsort(groups.order))
        return leaves.pack(pattern, values.reshape(*x._batch, pattern.nnz))

    return softmax


def softmax(x: Any, axis: int | tuple[int, ...] | None = -1) -> Any:
    """The softmax of the **stored** entries along an axis, as graph attention needs.

    The result has the same pattern, so an empty row stays empty. A stored zero counts.

    Args:
      x: a sparse array of either type.
      axis: the axis or axes along which the entries then add up to one, or None for all.

    Returns:
      A sparse array with the type and the entries of ``x``.

    Examples:
      >>> print(np.sparse.softmax(np.sparse.asarray([[3.0, 3.0], [0.0, 7.0]])))
      [[0.5 0.5]
       [0.  1. ]]
    """
    who = "np.sparse.softmax"
    x = _sparse(x, who, "Use jnpdispatch.nn.softmax, or np.sparse.extract first.")
    axes = tuple(sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, who)))
    if not is_dynamic(x):
        return SparseArray._new(x._pattern, x._run(_softmax_over(axes)))
    return x._derived(lambda x: (x._parts[0], dynamic.softmax(*x._unsorted(), axes)))


def batch(matrices: Iterable[Any]) -> Any:
    """Stack sparse arrays of one shape along a batch axis, which ``vmap`` and ``scan`` can take.

    If any is a ``DynamicArray``, so is the result, with the largest of their capacities. Otherwise
    it is a ``SparseArray`` on the union of their patterns, where an item has stored zeros for the
    entries of the others.

    Args:
      matrices: sparse arrays of one shape.

    Returns:
      One sparse array, whose first axis is the batch.

    Raises:
      TypeError: if it gets one array in place of a list.
      ValueError: if there are none, or their shapes differ.

    Examples:
      >>> both = np.sparse.batch([np.sparse.eye(2), np.sparse.eye(2, k=1)])
      >>> print(jax.vmap(np.sum)(both))
      [2. 1.]
    """
    who = "np.sparse.batch"
    if extend.is_container(matrices) or isinstance(matrices, Mapping):
        raise TypeError(f"{who}: pass a list of sparse arrays, not a {type(matrices).__name__}.")
    items = [_sparse(x, who, "Convert it with np.sparse.asarray.") for x in matrices]
    if len(shapes := {x.shape for x in items}) != 1:
        raise ValueError(f"{who} takes one or more arrays of one shape, not {sorted(shapes)}.")
    if any(map(is_dynamic, items)):
        return np.stack([as_dynamic(x, who) for x in items])
    return _united(items)  # type: ignore[arg-type]


def _united(items: list[SparseArray]) -> SparseArray:
    if len({x._batch for x in items}) > 1:
        items = [from_coo(*to_coo(x)) for x in items]
    operands = [Operand(x._pattern, ()) for x in items]
    pattern, sources = support(
        operands, [[i] for i in range(len(items))], operands[0].pattern.shape
    )
    dtype, stored = jnp.result_type(*(x.dtype for x in items)), [x._upright() for x in items]
    with host.running(tiers.placement([leaf for _, leaf in stored])):
        values = [moves.cast(leaves.unpack(*parts), dtype) for parts in stored]
        values = [
            x if source is None else moves.take_or(x, source, axis=-1)
            for x, source in zip(values, sources, strict=True)
        ]
        return SparseArray._new(pattern, leaves.pack(pattern, host.xp().stack(values)))


def matmul(a: Any, b: Any, *, capacity: int | None = None) -> Any:
    """The product of two sparse matrices, as a ``DynamicArray`` of this capacity.

    Their indices may be traced. Too small a capacity is an error. With none, this is ``a @ b``.

    Args:
      a: a sparse matrix of either type.
      b: another.
      capacity: the most entries that the result may have.

    Returns:
      The product. With a capacity it is a :class:`DynamicArray`.

    Raises:
      ValueError: if the shapes do not multiply, or the capacity is too small.

    Examples:
      >>> shift = np.sparse.eye(3, k=1)
      >>> print(np.sparse.matmul(shift, shift, capacity=4).capacity)
      4
    """
    who = "np.sparse.matmul"
    if capacity is None:
        return np.matmul(a, b)
    remedy = "A product with a dense operand has no capacity: write a @ b."
    a, b = (as_dynamic(_sparse(x, who, remedy), who) for x in (a, b))
    if a.shape[-1] != b.shape[-2] or not can_broadcast(a.shape[:-2], b.shape[:-2]):
        raise ValueError(f"{who}: the shapes {a.shape} and {b.shape} do not multiply.")
    multiply = functools.partial(multiply_pair, capacity=checked_capacity(capacity, who), who=who)
    return spreading(DynamicArray, multiply, a, b)
