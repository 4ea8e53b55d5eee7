"""Making sparse arrays."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch.extend import checked_shape

from .array import SparseArray, from_coo
from .assembly import as_values, concrete, placement
from .coordinates import can_broadcast
from .dynamic import products as dynamic_products
from .dynamic import slots as dynamic_slots
from .dynamic.array import DynamicArray, has_traced_indices, is_dynamic
from .dynamic.elementwise import values_on
from .interop.convert import asarray as asarray  # pickles name it here
from .interop.convert import is_foreign
from .kernels import host, leaves, products, tiers
from .kernels.moves import cast, sample
from .pattern import Pattern


def _host_dtype(dtype: DTypeLike | None) -> numpy.dtype[Any]:
    return jnp.result_type(float if dtype is None else dtype)


def zeros(shape: Any, dtype: DTypeLike | None = None) -> SparseArray:
    """A sparse array with no entries."""
    shape = checked_shape(shape, "np.sparse.zeros")
    return from_coo(numpy.zeros(0, _host_dtype(dtype)), [numpy.zeros(0, int)] * len(shape), shape)


def diagonal_rows(shape: Sequence[int], offset: int) -> Any:
    return numpy.arange(max(0, -offset), max(min(shape[0], shape[1] - offset), 0, -offset))


def eye(n: int, m: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> SparseArray:
    """An ``n`` by ``m`` matrix with ones on diagonal ``k``."""
    shape = checked_shape((n, n if m is None else m), "np.sparse.eye")
    rows = diagonal_rows(shape, operator.index(k))
    return from_coo(numpy.ones(len(rows), _host_dtype(dtype)), (rows, rows + k), shape)


def diags(
    diagonals: Any, offsets: Any = 0, shape: Any = None, dtype: DTypeLike | None = None
) -> SparseArray:
    """A matrix from its diagonals, as ``scipy.sparse.diags_array`` makes it.

    Args:
      diagonals: an array or a scalar for each offset, or just one if ``offsets`` is an integer.
        They may be traced. One that is too long loses its end.
      offsets: 0 for the main diagonal, and positive above it.
      shape: by default, the square that the first diagonal fits.
      dtype: by default, that of the diagonals.
    """
    who = "np.sparse.diags"
    if isinstance(diagonals, Mapping):
        raise TypeError(f"{who}: pass the diagonals and their offsets as two lists, not a mapping.")
    offsets = concrete(offsets, who, "the offsets")
    diagonals = [as_values(d, who) for d in (diagonals if offsets.ndim else [diagonals])]
    offsets = list(map(operator.index, offsets.ravel()))
    if len(diagonals) != len(offsets) or len(set(offsets)) != len(offsets) or not offsets:
        raise ValueError(
            f"{who}: {len(diagonals)} diagonals need as many distinct offsets, not {offsets}."
        )
    if shape is None and not diagonals[0].ndim:
        raise ValueError(f"{who}: with scalar diagonals, pass shape=.")
    shape = checked_shape(
        (len(diagonals[0]) + abs(offsets[0]),) * 2 if shape is None else shape, who
    )
    if len(shape) != 2:
        raise ValueError(f"{who} makes a matrix, not the shape {shape}.")
    rows = [diagonal_rows(shape, offset) for offset in offsets]
    for diagonal, offset, along in zip(diagonals, offsets, rows, strict=True):
        if diagonal.ndim > 1 or 1 != diagonal.size < len(along):
            raise ValueError(
                f"{who}: diagonal {offset} of the shape {shape} has {len(along)} elements, "
                f"but its values have shape {diagonal.shape}."
            )
    dtype = jnp.result_type(*diagonals) if dtype is None else jnp.result_type(dtype)
    with host.running(placement(diagonals)):
        fitted = [
            host.xp().broadcast_to(cast(host.read(d), dtype).ravel()[: len(r)], r.shape)
            for d, r in zip(diagonals, rows, strict=True)
        ]
        values = host.xp().concatenate(fitted)
        values = values if host.committed_device() is None else host.as_result(values)
    columns = numpy.concatenate(list(map(operator.add, rows, offsets)))
    return from_coo(values, (numpy.concatenate(rows), columns), shape)


def _extract(pattern: Pattern, _: None, dense: Any) -> Any:
    dense = host.read(dense)
    batch_rank = max(dense.ndim - len(pattern.shape), 0)
    return leaves.pack(pattern, sample(dense, pattern.coords, pattern.nnz, batch_rank))


def is_any_sparse(x: object) -> bool:
    return isinstance(x, SparseArray | DynamicArray) or is_foreign(x)


def either(x: Any) -> SparseArray | DynamicArray:
    """A ``DynamicArray`` if it is one or must be, and else a ``SparseArray``."""
    return DynamicArray(x) if is_dynamic(x) or has_traced_indices(x) else asarray(x)


def _on_slots(pattern: DynamicArray, who: str, kernel: Any, *dense: Any) -> DynamicArray:
    batches = [x.shape[:-2] for x in (pattern, *dense)]
    if not can_broadcast(*batches):
        raise ValueError(f"{who}: the batch axes {batches} do not broadcast.")
    batch = jnp.broadcast_shapes(*batches)
    slots = pattern._unsorted()[0]
    values = dynamic_slots.used(slots, kernel(slots, *dense))
    return DynamicArray._new(slots, jnp.broadcast_to(values, (*batch, 1, slots.capacity)))


def extract(dense: Any, pattern: Any) -> Any:
    """The elements of ``dense`` on the pattern of a sparse array, as an array of its type.

    ``dense`` may be traced. Its leading axes are batch axes.
    """
    who, pattern = "np.sparse.extract", either(pattern)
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
