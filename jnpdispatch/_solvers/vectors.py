"""Sizes and scales of vectors. Those that the judge uses take NumPy's arrays as well as JAX's."""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jnpdispatch.containers.linear.probing import probe

Linear = Callable[[jax.Array], jax.Array]
T = TypeVar("T")

MOST_STEPS = 2**30  # of any loop, so that its counter fits 32 bits
_SHORT = 4096  # XLA leaves longer sums to a library, which has nothing to compile


def same(x: jax.Array) -> jax.Array:
    """The identity. Loops test for this very function, to leave out a preconditioner's work."""
    return x


def module_of(x: ArrayLike) -> ModuleType:
    return jnp if isinstance(x, jax.Array) else numpy


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def dot(x: jax.Array, y: jax.Array) -> jax.Array:
    """The inner product of two vectors, or of each pair of columns."""
    return (x.conj() * y).sum(0)


def squares(x: jax.Array) -> jax.Array:
    return (x.conj() * x).real


def sums(*terms: jax.Array) -> list[jax.Array]:
    """The sum of each vector, to a few digits. It is one pass, and one kernel to compile."""
    zeros = [numpy.zeros((), x.dtype) for x in terms]
    return list(lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,)))


def dots(*pairs: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
    """The inner product of each pair of vectors, in the way that compiles soonest."""
    if len(pairs[0][0]) <= _SHORT:
        return sums(*(x.conj() * y for x, y in pairs))
    return [dot(x, y) for x, y in pairs]


def length(x: jax.Array) -> jax.Array:
    """The norm of a vector that has been scaled, so that its squares are in range."""
    return jnp.sqrt(dot(x, x).real)


def power_of_two(size: jax.Array) -> jax.Array:
    """A power of two just below each size, so that dividing by it rounds nothing.

    It is 1 where the size is zero or not finite.
    """
    rounded = lax.reduce_precision(0.7 * size, jnp.finfo(size.dtype).nexp, 0)
    return jnp.where((rounded > 0) & (rounded < jnp.inf), rounded, 1)


def magnitude(x: jax.Array) -> jax.Array:
    """A power of two near the largest element, or 1."""
    return power_of_two(abs(x).max(initial=0))


def norm(x: jax.Array) -> jax.Array:
    """The norm of a vector or of each column, at any scale."""
    scale = magnitude(x) if isinstance(x, jax.Array) else abs(x).max(initial=0) or 1
    scaled = x / scale
    return scale * dot(scaled, scaled).real ** 0.5


def probe_like(x: jax.Array, seed: ArrayLike = 0) -> jax.Array:
    """A vector in no special direction, which is sharded as ``x`` is."""
    return jnp.zeros_like(x) + probe(len(x), x.dtype, seed)


def normalised(f: Linear, like: jax.Array) -> tuple[Linear, jax.Array]:
    """``f`` over its gain, and that gain. It then keeps the elements of a vector near one."""
    gain = magnitude(f(probe_like(like)))
    return lambda x: f(x) * (1 / gain), gain


def over(a: ArrayLike, b: jax.Array) -> jax.Array:
    """``a / b``, or zero where ``b`` is."""
    return a * jnp.where(b == 0, 0, 1 / b)


@jax.custom_jvp
def reciprocal(x: jax.Array) -> jax.Array:
    """``1 / x``. JAX's own derivative squares ``x``, which halves the range of scales."""
    return 1 / x


reciprocal.defjvps(lambda change, result, _: -(change * result) * result)


def number(x: jax.Array | int, dtype: DTypeLike) -> jax.Array:
    """``x`` in the precision of ``dtype``, and complex only if it was."""
    return jnp.asarray(x, dtype if jnp.iscomplexobj(x) else jnp.finfo(dtype).dtype)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    is_sharded_sum = jax.typeof(a).sharding.spec[-1] is not None
    return jnp.matmul(a, b, precision="highest", out_sharding=jax.P() if is_sharded_sum else None)


def is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def nan_unless(is_sound: jax.Array, results: T) -> T:
    """``results``, or NaN. It is a product and not a selection, so that derivatives are NaN too."""
    return jax.tree.map(lambda x: x * jnp.where(is_sound, 1, jnp.nan).astype(x.dtype), results)  # type: ignore[no-any-return]
