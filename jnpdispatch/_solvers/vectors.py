"""Sizes and scales of vectors. The judge's helpers take NumPy's arrays as well as JAX's."""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike, DTypeLike

from jnpdispatch.containers.linear.probing import probe

Linear = Callable[[jax.Array], jax.Array]
T = TypeVar("T")


def module_of(x: ArrayLike) -> ModuleType:
    return jnp if isinstance(x, jax.Array) else numpy


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def dot(x: jax.Array, y: jax.Array) -> jax.Array:
    """Of two vectors, or of each pair of columns."""
    return (x.conj() * y).sum(0)


def length(x: jax.Array) -> jax.Array:
    """The norm of a vector that has been scaled, so that its squares are in range."""
    return jnp.sqrt(dot(x, x).real)


def magnitude(x: jax.Array) -> jax.Array:
    """A power of two near the largest element, or 1. Dividing by it rounds nothing."""
    xp, largest = module_of(x), abs(x).max(initial=0)
    largest = xp.where((largest > 0) & xp.isfinite(largest), largest, 1)
    return largest / (2 * xp.frexp(largest)[0])  # type: ignore[no-any-return]


def norm(x: jax.Array) -> jax.Array:
    """That of a vector or of each column, at any scale."""
    scaled = x / (scale := magnitude(x))
    return scale * dot(scaled, scaled).real ** 0.5


def probe_like(x: jax.Array, seed: ArrayLike = 0) -> jax.Array:
    """Sharded as ``x`` is."""
    return jnp.zeros_like(x) + probe(len(x), x.dtype, seed)


def normalised(f: Linear, like: jax.Array) -> tuple[Linear, jax.Array]:
    """``f`` over its gain, and that gain. It then keeps the elements of a vector near one."""
    gain = magnitude(f(probe_like(like)))
    return lambda x: f(x) * (1 / gain), gain


def over(a: jax.Array, b: jax.Array) -> jax.Array:
    """``a / b``, or zero where ``b`` is."""
    return a * jnp.where(b == 0, 0, 1 / b)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    is_sharded_sum = jax.typeof(a).sharding.spec[-1] is not None
    return jnp.matmul(a, b, precision="highest", out_sharding=jax.P() if is_sharded_sum else None)


def is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def nan_unless(is_sound: jax.Array, results: T) -> T:
    """A product and not a selection, so that derivatives are NaN too."""
    return jax.tree.map(lambda x: x * jnp.where(is_sound, 1, jnp.nan).astype(x.dtype), results)  # type: ignore[no-any-return]


@jax.custom_batching.custom_vmap
def batch_max(x: jax.Array) -> jax.Array:
    """One value for a whole batch, since a batched ``cond`` would run both of its branches."""
    return x


batch_max.def_vmap(lambda _, __, batch: (batch_max(batch.max()), False))
