"""One more leaf, for a ``BlockMatrix`` whose blocks would not show that an axis has moved.

If dense blocks all have ``n`` rows, a transform that puts a new axis of length ``n`` among their
own leaves them with valid shapes. The marker is a tiny matrix of another height, which it does not.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnpdispatch import extend

# JAX's error for mapped axes of different lengths shows a leaf's key, and no other text of ours.
NAME = "map_only_batch_axes_or_use_to_dense"


def _core_shape(heights: Sequence[int]) -> tuple[int, int]:
    return next(n for n in itertools.count(1) if n not in heights), 1


def made_for(
    blocks: Sequence[object], heights: Sequence[int]
) -> list[jax.Array | jax.ShapeDtypeStruct]:
    """The marker for these blocks, or nothing if they need none."""
    if any(map(extend.is_placeholder, blocks)):  # as a container is
        return []
    arrays: Sequence[jax.Array] = blocks  # type: ignore[assignment]
    if len({x.shape[-2:-1] for x in arrays}) != 1 or (first := arrays[0]).ndim < 2:
        return []
    shape = first.shape[:-2] + _core_shape(heights)
    if isinstance(first, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(shape, first.dtype)]
    if any(map(jax.export.is_symbolic_dim, shape)):
        return [jnp.zeros(shape, first.dtype)]
    # It is concrete, since JAX may flatten a pytree where nothing can be traced.
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return [jnp.zeros(shape, first.dtype, out_sharding=_batch_sharding(first))]


def _batch_sharding(block: jax.Array) -> jax.NamedSharding | None:
    """On an explicit mesh, ``vmap`` needs every leaf's batch axes to be split alike."""
    sharding = jax.typeof(block).sharding
    if not any(batch := sharding.spec[:-2]):
        return None
    sharding = sharding if isinstance(block, jax.core.Tracer) else block.sharding
    return sharding.update(spec=jax.P(*batch))  # type: ignore[no-any-return, union-attr]


def check(leaf: jax.Array, heights: Sequence[int]) -> None:
    if not extend.is_placeholder(leaf) and leaf.shape[-2:] != _core_shape(heights):
        raise ValueError(
            "A transform has put an axis among those of this BlockMatrix's blocks. Only leading "
            "batch axes can be mapped: otherwise use np.to_dense(M)."
        )
