"""What the primitives share. Each operand has one batch axis, which may have length 1."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import _varying

from .library import library


def is_explicitly_sharded(operands: Sequence[Any]) -> bool:
    return any(axis is not None for x in operands for axis in jax.typeof(x).sharding.spec)


def sharded_alike(operands: Sequence[Any]) -> Sequence[Any]:
    """If one's batch is explicitly sharded, then every one's, as a gather needs."""
    specs = [jax.typeof(x).sharding.spec for x in operands]
    axis = next((spec[0] for spec in specs if spec[0] is not None), None)
    if axis is None:
        return operands
    mesh = next(jax.typeof(x).sharding.mesh for x in operands if is_explicitly_sharded([x]))
    return [
        jax.reshard(
            jnp.broadcast_to(x, (batch_length(operands), *x.shape[1:])),
            jax.NamedSharding(mesh, jax.P(axis, *spec[1:])),
        )
        for x, spec in zip(operands, specs, strict=True)
    ]


def varying_alike(operands: Sequence[Any]) -> list[Any]:
    """In shard_map, this cast's transpose is the sum that a shared operand's gradient needs."""
    return _varying.cast(list(operands), _varying.axes_of(operands))


def batch_length(operands: Sequence[Any]) -> Any:
    # In an export a length may be a symbol, which only == can compare.
    return next((x.shape[0] for x in operands if not x.shape[0] == 1), 1)  # noqa: SIM201


def result_type(operands: Sequence[Any], *core: int) -> Any:
    like = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    shape = batch_length(operands), *core
    return like.update(shape=shape, dtype=operands[0].dtype, weak_type=False)


def by_item(kernel: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Map a kernel for one item over the batch."""
    axes = [None if x.shape[0] == 1 else 0 for x in operands]
    items = [x[0] if x.shape[0] == 1 else x for x in operands]
    if 0 in axes:
        return jax.vmap(kernel, axes)(*items)
    return jax.tree.map(lambda result: result[None], kernel(*items))


def folded(bind: Callable[..., Any], operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """Bind with the mapped axes folded into the batch. The results have them first."""
    pairs = zip(operands, axes, strict=True)
    both = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    outer, inner = jnp.broadcast_shapes(*(x.shape[:2] for x in both))

    def merged(x: Any) -> Any:
        if x.shape[:2] == (1, 1):
            return x[0]
        core = x.shape[2:]
        return jnp.broadcast_to(x, (outer, inner, *core)).reshape(outer * inner, *core)

    return jax.tree.map(lambda x: x.reshape(outer, inner, *x.shape[1:]), bind(*map(merged, both)))


def is_exported(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def can_call_native(ctx: Any, is_wide: bool = False) -> bool:
    """XLA can split its own kernels over devices by batch or by columns, but not a custom call."""
    is_split = is_wide and getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    return not (is_exported(ctx) or is_split) and library() is not None
