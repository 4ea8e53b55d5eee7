"""Evaluating dense arrays on the pattern of either sparse type."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ..linear import LinearMap
from .array import SparseArray
from .assembly import as_values
from .coordinates import can_broadcast
from .dynamic import products as dynamic_products
from .dynamic import slots as dynamic_slots
from .dynamic.array import DynamicArray, either, is_any_sparse, is_dynamic
from .dynamic.elementwise import values_on
from .kernels import host, leaves, products, tiers
from .kernels.moves import cast, sample
from .pattern import Pattern


def _extract(pattern: Pattern, _: None, dense: Any) -> Any:
    dense = host.read(dense)
    batch_rank = max(dense.ndim - len(pattern.shape), 0)
    return leaves.pack(pattern, sample(dense, pattern.coords, pattern.nnz, batch_rank))


def _on_slots(
    pattern: DynamicArray, who: str, kernel: Callable[..., Any], *dense: Any
) -> DynamicArray:
    batches = [x.shape[:-2] for x in (pattern, *dense)]
    if not can_broadcast(*batches):
        raise ValueError(f"{who}: the batch axes {batches} do not broadcast.")
    batch = jnp.broadcast_shapes(*batches)
    slots = pattern._unsorted()[0]
    values = dynamic_slots.used(slots, kernel(slots, *dense))
    return DynamicArray._new(slots, jnp.broadcast_to(values, (*batch, 1, slots.capacity)))


def extract(dense: Any, pattern: Any) -> Any:
    """The elements of ``dense`` on the pattern of a sparse array, as an array of its type.

    ``dense`` may be traced. Its leading axes are batch axes. It may also be the ``np.lazy.inv`` of
    a ``SparseArray``, whose elements then come from its factors.

    Args:
      dense: an array whose last axes have the pattern's shape.
      pattern: a sparse array. Its values do not matter.

    Returns:
      A sparse array with the entries of ``pattern``.

    Raises:
      ValueError: if the shape does not fit the pattern's.

    Examples:
      >>> print(np.sparse.extract(np.array([[1.0, 2.0], [3.0, 4.0]]), np.sparse.eye(2)))
      [[1. 0.]
       [0. 4.]]
    """
    who, pattern = "np.sparse.extract", either(pattern)
    if isinstance(dense, LinearMap) and not is_dynamic(pattern) and dense.shape == pattern.shape:
        found = dense._simplified().elements(*pattern._pattern.coords)
        if found is not None:
            return pattern.with_values(found.astype(dense.dtype))
    if not (is_dynamic(pattern) and is_any_sparse(dense)):
        dense = as_values(dense, who)
    shape = pattern.shape[-2:] if is_dynamic(pattern) else pattern._pattern.shape
    if any(n not in (1, m) for n, m in zip(dense.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{who}: the shape {dense.shape} does not fit the pattern's, {shape}.")
    if is_dynamic(pattern):
        return _on_slots(pattern, who, lambda slots, x: values_on(slots, x, who), dense)
    where = pattern._pattern
    return SparseArray._new(where, tiers.run(_extract, where, None, dense))


def _sampled_matmul(pattern: Pattern, _: None, a: Any, b: Any) -> Any:
    dtype = jnp.result_type(a, b)
    y, x = (cast(host.read(factor), products.summed_in(dtype)) for factor in (a, b))
    return leaves.converted(pattern, products.sampled(pattern, y, x.mT), dtype)


@dynamic_slots.kernel()
def _sampled_on_slots(slots: dynamic_slots.Slots, a: Any, b: Any) -> Any:
    dtype = jnp.result_type(a, b)
    y, x = (factor.astype(products.summed_in(dtype)) for factor in (a, b))
    return dynamic_products.sampled(slots, y, x.mT).astype(dtype)


def sampled_matmul(a: Any, b: Any, pattern: Any) -> Any:
    """``a @ b`` for dense matrices, evaluated only on the pattern of a sparse one, of either type.

    Leading axes of ``a`` and ``b``, such as attention heads, broadcast and become batch axes.

    Args:
      a: of the shape ``(..., m, k)``.
      b: of the shape ``(..., k, n)``.
      pattern: a sparse matrix of the shape ``(m, n)``. Its values do not matter.

    Returns:
      A sparse array with the type and the entries of ``pattern``.

    Raises:
      ValueError: if the product does not have the pattern's shape.

    Examples:
      >>> a = np.array([[1.0], [2.0]])
      >>> print(np.sparse.sampled_matmul(a, a.T, np.sparse.eye(2)))
      [[1. 0.]
       [0. 4.]]
    """
    who, pattern = "np.sparse.sampled_matmul", either(pattern)
    a, b = as_values(a, who), as_values(b, who)
    shape = pattern.shape[-2:] if is_dynamic(pattern) else pattern._pattern.shape
    if (
        min(a.ndim, b.ndim) < 2
        or (a.shape[-1], a.shape[-2], b.shape[-1]) != (b.shape[-2], *shape)
        or not can_broadcast(a.shape[:-2], b.shape[:-2])
    ):
        raise ValueError(
            f"{who}: the shapes {a.shape} and {b.shape} do not multiply to the pattern's, {shape}."
        )
    if is_dynamic(pattern):
        return _on_slots(pattern, who, _sampled_on_slots, a, b)
    where = pattern._pattern
    return SparseArray._new(where, tiers.run(_sampled_matmul, where, None, a, b))
