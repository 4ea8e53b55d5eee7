"""Running the solvers on a mesh, whose types JAX checks in every loop and branch.

On an explicit mesh, a loop runs with automatic axes, so that XLA keeps its vectors split. Inside
``shard_map``, a loop's state must vary over the devices from its start, if it ever will.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jnpdispatch import _varying
from jnpdispatch.containers.linear.map import compiled
from jnpdispatch.containers.sparse.kernels.binding import is_explicitly_sharded

T = TypeVar("T")


def whole(x: jax.Array) -> jax.Array:
    """``x``, with a copy on each device if it is split on an explicit mesh."""
    if not is_explicitly_sharded([x]):
        return x
    return jax.reshard(x, jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P()))  # type: ignore[no-any-return]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Job:
    f: Callable[..., object]
    lengths: tuple[int, ...]


def _with_automatic_axes(job: _Job, *trees: object) -> object:
    first = next(x for x in jax.tree.leaves(trees) if is_explicitly_sharded([x]))
    given = jax.typeof(first).sharding
    axis = next(filter(None, given.spec))
    devices = math.prod(given.mesh.shape[name] for name in jax.tree.leaves(axis))

    def on_the_mesh(x: jax.Array) -> jax.Array:
        """Else its cotangent would keep the automatic axes."""
        return jax.reshard(x, given.update(spec=jax.typeof(x).sharding.spec))  # type: ignore[no-any-return]

    def run(shardings: object) -> object:
        f = functools.partial(compiled, job.f)
        return jax.sharding.auto_axes(f, out_sharding=shardings)(*jax.tree.map(on_the_mesh, trees))

    def sharding_of(x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        is_split = x.ndim and x.shape[0] in job.lengths and x.shape[0] % devices == 0
        return jax.NamedSharding(given.mesh, jax.P(axis) if is_split else jax.P())

    results = jax.eval_shape(lambda: run(jax.NamedSharding(given.mesh, jax.P())))
    return run(jax.tree.map(sharding_of, results))


def staying_split(lengths: Sequence[int], f: Callable[..., T], *trees: object) -> T:
    """``compiled(f, *trees)``. On an explicit mesh, its results of these lengths are split."""
    if not is_explicitly_sharded(jax.tree.leaves(trees)):
        return compiled(f, *trees)
    return compiled(_with_automatic_axes, _Job(f, tuple(lengths)), *trees)  # type: ignore[return-value]


def while_loop(goes_on: Callable[[T], jax.Array], step: Callable[[T], T], start: T) -> T:
    if not _varying.is_in_shard_map():
        return lax.while_loop(goes_on, step, start)
    axes = _varying.axes_of(start, jax.eval_shape(lambda: (step(start), goes_on(start))))
    return lax.while_loop(
        goes_on, lambda now: _varying.cast(step(now), axes), _varying.cast(start, axes)
    )


def fori_loop(lower: ArrayLike, upper: ArrayLike, step: Callable[[jax.Array, T], T], start: T) -> T:
    if not _varying.is_in_shard_map():
        return lax.fori_loop(lower, upper, step, start)  # type: ignore[no-any-return]
    after_one = jax.eval_shape(lambda: step(jnp.asarray(lower), start))
    axes = _varying.axes_of(lower, upper, start, after_one)
    lower, start = _varying.like(lower, upper), _varying.cast(start, axes)
    return lax.fori_loop(lower, upper, lambda *x: _varying.cast(step(*x), axes), start)  # type: ignore[no-any-return]


def cond(
    is_first: jax.Array, first: Callable[..., T], second: Callable[..., T], *operands: object
) -> T:
    if not _varying.is_in_shard_map():
        return lax.cond(is_first, first, second, *operands)  # type: ignore[no-any-return]
    axes = _varying.axes_of(is_first, jax.eval_shape(lambda: (first(*operands), second(*operands))))
    branches = (lambda *x, f=f: _varying.cast(f(*x), axes) for f in (first, second))
    return lax.cond(is_first, *branches, *operands)  # type: ignore[no-any-return]
