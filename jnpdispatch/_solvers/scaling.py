"""Finding the size of a matrix's rows from its products, and scaling a system by them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Part
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.simplify import terms

from .vectors import Linear, dot, epsilon, magnitude, power_of_two, probe_like

_PROBES = 3  # With fewer, too many rows would seem small by chance.
_EVEN = 16  # Rows within this factor of the usual size are as even as probes can tell.


class Survey(NamedTuple):
    """What a few products with random vectors show of a matrix."""

    row_sizes: jax.Array
    seems_hermitian: jax.Array


def survey(a: Linear, like: jax.Array) -> Survey:
    """Survey the matrix of ``a``, whose operands are like ``like``."""

    def step(seed: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        sizes, asymmetry, expected = now
        image = a(probe_like(like, seed))
        # For a Hermitian matrix, p @ (A @ q) is the conjugate of q @ (A @ p).
        found = dot(probe_like(like, seed - 1), image)
        asymmetry += jnp.where(seed > 1, abs(found - expected), 0)
        return jnp.maximum(sizes, abs(image)), asymmetry, dot(image, probe_like(like, seed + 1))

    zero = jnp.zeros((), like.dtype)
    start = jnp.zeros_like(like.real), zero.real, zero
    sizes, asymmetry, _ = lax.fori_loop(1, _PROBES + 1, step, start)
    rounding = 100 * epsilon(like.dtype) * len(like) ** 0.5 * sizes.mean()
    return Survey(sizes, asymmetry <= rounding)


def row_sizes(part: Part, dtype: DTypeLike) -> jax.Array:
    """About the size of each row of a simplified part. A Kronecker product's are its factors'."""
    real = jnp.finfo(dtype).dtype
    if isinstance(part, parts.Identity):
        return jnp.ones(part.shape[0], real)
    if isinstance(part, parts.Kron):
        return functools.reduce(jnp.kron, (row_sizes(factor, dtype) for factor in part.parts))
    addends = terms(part)
    if all(isinstance(core, parts.Kron | parts.Identity) for _, core in addends):
        sizes = (abs(scale) * row_sizes(core, dtype) for scale, core in addends)
        return functools.reduce(jnp.maximum, sizes).astype(real)

    def step(seed: jax.Array, sizes: jax.Array) -> jax.Array:
        image = part.times(probe(part.shape[1], dtype, seed))
        return jnp.maximum(sizes, abs(image).astype(real))

    return lax.fori_loop(1, _PROBES + 1, step, jnp.zeros(part.shape[0], real))  # type: ignore[no-any-return]


class ScaledSystem(NamedTuple):
    """A system in which the usual row, and the solution's elements, have a size near one.

    So no square is out of range. The scales are powers of two, which round nothing.
    """

    a: Linear
    b: jax.Array
    row_sizes: jax.Array
    gain: jax.Array  # what the matrix was divided by
    unit: jax.Array  # what the solution must be multiplied by

    @classmethod
    def of(cls, a: Linear, b: jax.Array, row_sizes: jax.Array) -> "ScaledSystem":
        is_empty = row_sizes == 0
        logs = jnp.log(jnp.where(is_empty, 1, row_sizes))
        gain = power_of_two(jnp.exp(logs.mean()))
        row_sizes = jnp.where(is_empty, 1, row_sizes / gain)
        unit = magnitude(b / gain / row_sizes)
        return cls(lambda x: a(x) * (1 / gain), b / gain / unit, row_sizes, gain, unit)

    def balancing(self) -> jax.Array:
        """A weight for each row that brings it near the others. It is 1 for all but the outliers.

        Weights that followed the probes' chance errors would slow down a loop.
        """
        sizes = self.row_sizes
        return jnp.where(sizes > _EVEN, 1, jnp.maximum(sizes, 1 / _EVEN)) / sizes
