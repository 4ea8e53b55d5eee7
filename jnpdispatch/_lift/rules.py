"""The primitives that rearrange, reduce and multiply, as functions of ours."""

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .. import extend
from .._dispatch.function import has_handler
from ..containers.block import BlockMatrix
from ..containers.sparse.dynamic.array import has_traced_indices, is_dynamic
from ..extend import namespace as np
from . import indexing
from .elementwise import small
from .indexing import along, read
from .pending import force, shape_of
from .sampling import has_sparse, zeros_as_sparse
from .step import Rule, Step
from .structure import is_portable

Axes = Sequence[int]


def _broadcast(step: Step, x: Any, *, shape: Axes, broadcast_dimensions: Axes) -> Any:
    lengths = dict(zip(broadcast_dimensions, shape_of(x), strict=True))
    if list(lengths) != sorted(lengths):
        x = np.transpose(x, tuple(numpy.argsort(broadcast_dimensions).tolist()))
    ranked = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    x = x if ranked == shape_of(x) else np.reshape(x, ranked)
    return x if ranked == tuple(shape) else np.broadcast_to(x, shape)


def _reshape(step: Step, x: Any, *, new_sizes: Axes, dimensions: Axes | None) -> Any:
    return np.reshape(x if dimensions is None else np.transpose(x, dimensions), new_sizes)


def _transpose(step: Step, x: Any, *, permutation: Axes) -> Any:
    return np.transpose(x) if tuple(permutation) == (1, 0) else np.transpose(x, permutation)


def _split(step: Step, x: Any, *, sizes: Axes, axis: int) -> Any:
    ends = itertools.accumulate(map(int, sizes), initial=0)
    return [read(x, along(axis, slice(*bounds))) for bounds in itertools.pairwise(ends)]


def _unstack(step: Step, x: Any, *, axis: int) -> Any:
    return [read(x, along(axis, i)) for i in range(len(step.avals))]


def _parts(parts: Sequence[Any]) -> list[Any]:
    """Joined to a sparse array, dense zeros would all be stored."""
    return list(map(force, map(zeros_as_sparse, parts) if has_sparse(parts) else parts))


def _pad(step: Step, x: Any, value: Any, *, padding_config: Sequence[Axes]) -> Any:
    if not extend.is_container(x) or any(interior for *_, interior in padding_config):
        return NotImplemented
    widths = [(max(int(low), 0), max(int(high), 0)) for low, high, _ in padding_config]
    padded = np.pad(x, widths, constant_values=small(value))
    starts = [max(-int(low), 0) for low, *_ in padding_config]
    if shape_of(padded) == (shape := step.avals[0].shape):
        return padded
    return read(padded, tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True)))


def _reduction(function: Callable[..., Any], dtype: Any = None) -> Rule:
    def reduce(step: Step, x: Any, *, axes: Axes) -> Any:
        if dtype is not None and step.avals[0].dtype != dtype:
            return NotImplemented
        if len(axes) == len(shape_of(x)):
            return function(x)
        return function(x, axis=int(axes[0]) if len(axes) == 1 else tuple(axes))

    return reduce


def _cumulative(function: Callable[..., Any]) -> Rule:
    def accumulate(step: Step, x: Any, *, axis: int, reverse: bool) -> Any:
        return NotImplemented if reverse else function(x, axis=axis)

    return accumulate


def _in_dtype(factors: list[Any], dtypes: list[Any], dtype: Any) -> list[Any]:
    """A container that cannot be cast stays as it is, since its dense partner promotes it."""

    def cast(x: Any, own: Any) -> Any:
        if own == dtype:
            return x
        has_dense = not all(map(extend.is_container, factors))
        is_promoted = has_dense and extend.is_container(x) and not extend.has_rule(x, "astype")
        return x if is_promoted else np.astype(x, dtype)

    return list(map(cast, factors, dtypes))


def _product(
    step: Step, *factors: Any, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Any:
    dtypes = [x.dtype for x in step.operand_avals]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*dtypes, step.avals[0].dtype)
    a, b = _in_dtype(list(map(force, factors)), dtypes, dtype)
    # Importing SCICO sets this default, and a simple rule takes no keywords.
    is_implied = precision is None or jax.config.jax_default_matmul_precision == "highest"  # type: ignore[attr-defined]
    options = {} if is_implied else {"precision": precision}
    (inner, batch), ranks = dimension_numbers, [len(shape_of(x)) for x in (a, b)]
    has_free_axes = min(ranks) > len(inner[0]) + len(batch[0])
    if has_free_axes and all(map(is_dynamic, (a, b))) and any(map(has_traced_indices, (a, b))):
        return NotImplemented  # the product's capacity is unknown
    if len(inner[0]) == 1 and not len(batch[0]) and _suits_matmul(a, b):
        return _flattened_product(a, inner[0][0], b, inner[1][0], options)
    left, right = string.ascii_letters[: ranks[0]], list(string.ascii_letters[-ranks[1] - 1 : -1])
    for i, j in zip((*inner[0], *batch[0]), (*inner[1], *batch[1]), strict=True):
        right[j] = left[i]
    free = [k for k in left if k not in right] + [k for k in right if k not in left]
    output = "".join([left[i] for i in batch[0]] + free)
    return np.einsum(f"{left},{''.join(right)}->{output}", a, b, **options)


def _suits_matmul(a: Any, b: Any) -> bool:
    """Whether a product over one axis is better written with ``matmul`` than with ``einsum``."""
    beyond_matrices = [x for x in (a, b) if len(shape_of(x)) > 2]
    if any(map(extend.is_container, beyond_matrices)):
        return False
    containers = list(filter(extend.is_container, (a, b)))
    if not any(extend.has_rule(x, "einsum") for x in containers):
        return True
    return not beyond_matrices and any(extend.has_rule(x, "matmul") for x in containers)


def _flattened_product(a: Any, i: int, b: Any, j: int, options: dict[str, Any]) -> Any:
    """The product over axis ``i`` of ``a`` and ``j`` of ``b``. A dense stack becomes a matrix."""
    a_shape, b_shape = shape_of(a), shape_of(b)
    a_free, b_free = a_shape[:i] + a_shape[i + 1 :], b_shape[:j] + b_shape[j + 1 :]
    if len(a_free) > 1:
        a, i = jnp.moveaxis(a, i, -1).reshape(math.prod(a_free), a_shape[i]), 1
    if len(b_free) > 1:
        b, j = jnp.moveaxis(b, j, 0).reshape(b_shape[j], math.prod(b_free)), 0
    product = _matrix_product(a, i, b, j, options)
    is_flattened = max(len(a_free), len(b_free)) > 1
    return np.reshape(product, a_free + b_free) if is_flattened else product


def _matrix_product(a: Any, i: int, b: Any, j: int, options: dict[str, Any]) -> Any:
    """The product as ``a @ b`` or as ``(b @ a).T``, with each factor transposed as needed.

    Of the two, it takes the order that has a handler, and then that which transposes no container.
    """
    a_turns, b_turns = i != len(shape_of(a)) - 1, j != 0
    turns_container = (a_turns and extend.is_container(a)) or (b_turns and extend.is_container(b))
    is_swapped = turns_container and not all(map(extend.is_container, (a, b)))
    has_order = has_handler(np.matmul, a, b), has_handler(np.matmul, b, a)
    if has_order[not is_swapped] and not has_order[is_swapped]:
        is_swapped = not is_swapped
    if is_swapped:
        a, i, b, j = b, j, a, i
    left = a if i == len(shape_of(a)) - 1 else np.transpose(a)
    right = b if j == 0 else np.transpose(b)
    product = np.matmul(left, right, **options)
    return np.transpose(product) if is_swapped else product


def on_one_grid(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """Block matrices whose partitions do not meet are assembled: each is just a matrix here."""
    grids = [(x.row_sizes, x.column_sizes) for x in operands if isinstance(x, BlockMatrix)]
    if len(grids) < 2:
        return operands
    if step.name == "dot_general" and list(map(len, step.params["dimension_numbers"][0])) == [1, 1]:
        (i,), (j,) = step.params["dimension_numbers"][0]
        meet = grids[0][i] == grids[1][j]
    elif step.name == "concatenate":
        meet = len({grid[1 - step.params["dimension"]] for grid in grids}) == 1
    else:
        meet = len(set(grids)) == 1
    return operands if meet else list(map(indexing.by_elements, operands))


def _unchanged(step: Step, *operands: Any) -> Any:
    return list(operands)


def _placed(step: Step, *operands: Any, devices: Sequence[Any]) -> Any:
    """The sharding of a dense array says nothing of a container's leaves."""
    return [
        x if device is None or extend.is_container(x) else jax.device_put(force(x), device)
        for x, device in zip(operands, devices, strict=True)
    ]


def _on_leaves(function: Callable[[Any], Any]) -> Rule:
    def apply(step: Step, *operands: Any) -> Any:
        forced = list(map(force, operands))
        return function(forced) if all(map(is_portable, forced)) else NotImplemented

    return apply


REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "all",
    "reduce_or": "any",
    "argmax": "argmax",
    "argmin": "argmin",
}
# The function that each rule below calls, by its name in the catalog, or the two that it may call.
FUNCTIONS = REDUCTIONS | {
    "broadcast_in_dim": "reshape broadcast_to",
    "dot_general": "matmul einsum",
    "rev": "flip",
    **{name: name for name in ("reshape", "transpose", "squeeze", "tile", "pad")},
    **{name: name for name in ("concatenate", "stack", "cumsum", "cumprod")},
    **dict.fromkeys(("split", "unstack", "slice", "dynamic_slice", "gather"), "getitem"),
    **dict.fromkeys(("dynamic_update_slice", *indexing.UPDATES), "update_at"),
}

# These give a constant on constants, and what they do to a waiting array can wait too.
PURE: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "squeeze": lambda _, x, *, dimensions: np.squeeze(x, dimensions),
    "rev": lambda _, x, *, dimensions: np.flip(x, dimensions),
    "tile": lambda _, x, *, reps: np.tile(x, reps),
    "concatenate": lambda _, *parts, dimension: np.concatenate(_parts(parts), dimension),
    "stack": lambda _, *parts, axis: np.stack(_parts(parts), axis),
    "split": _split,
    "unstack": _unstack,
    "pad": _pad,
    "slice": indexing.static_slice,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.update_slice,
    "gather": indexing.gather,
    **dict.fromkeys(indexing.UPDATES, indexing.scatter),
    "reduce_sum": _reduction(np.sum),
    "reduce_prod": _reduction(np.prod),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "reduce_and": _reduction(np.all, bool),
    "reduce_or": _reduction(np.any, bool),
    "argmax": _reduction(np.argmax),
    "argmin": _reduction(np.argmin),
    "cumsum": _cumulative(np.cumsum),
    "cumprod": _cumulative(np.cumprod),
    "copy": _unchanged,
}
RULES: dict[str, Rule] = PURE | {
    "dot_general": _product,
    "device_put": _placed,
    "name": _unchanged,
    "sharding_constraint": _unchanged,
    "stop_gradient": _on_leaves(lax.stop_gradient),
    "optimization_barrier": _on_leaves(lax.optimization_barrier),
}
