"""Finding the size of a matrix's rows from its products, and scaling a system by them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Part
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.simplify import terms

from . import meshes
from .vectors import Linear, epsilon, magnitude, power_of_two, probe_like, sums

_PROBES = 3  # With fewer, too many rows would seem small by chance.
_EVEN = 16  # Rows within this factor of the usual size are as even as probes can tell.


class Survey(NamedTuple):
    """What a few products with random vectors show of a matrix."""

    row_sizes: jax.Array
    seems_hermitian: jax.Array


def survey(a: Linear, like: jax.Array) -> Survey:
    """Survey the matrix of ``a``, whose operands are like ``like``."""
    probes = jax.vmap(functools.partial(probe_like, like))(numpy.arange(1, _PROBES + 1))
    images = jax.vmap(a)(probes)
    sizes = functools.reduce(jnp.maximum, abs(images))
    # For a Hermitian matrix, p @ (A @ q) is the conjugate of q @ (A @ p).
    asymmetry, total = sums(probes[0] * images[1] - images[0].conj() * probes[1], sizes)
    return Survey(sizes, abs(asymmetry) <= 100 * epsilon(like.dtype) * total / len(like) ** 0.5)


def row_sizes(part: Part, dtype: DTypeLike) -> jax.Array:
    """About the size of each row of a simplified part. A Kronecker product's are its factors'."""
    real = jnp.finfo(dtype).dtype
    if isinstance(part, parts.Identity):
        return jnp.ones(part.shape[0], real)
    if isinstance(part, parts.Kron):
        return functools.reduce(jnp.kron, (row_sizes(factor, dtype) for factor in part.parts))
    addends = terms(part)
    if all(isinstance(core, parts.Kron | parts.Identity) for _, core in addends):
        sizes = (jnp.abs(scale) * row_sizes(core, dtype) for scale, core in addends)
        return functools.reduce(jnp.maximum, sizes).astype(real)

    def step(seed: jax.Array, sizes: jax.Array) -> jax.Array:
        image = part.times(probe(part.shape[1], dtype, seed))
        return jnp.maximum(sizes, abs(image).astype(real))

    return meshes.fori_loop(1, _PROBES + 1, step, jnp.zeros(part.shape[0], real))  # type: ignore[no-any-return]


class ScaledSystem(NamedTuple):
    """A system in which the usual row, and the solution's elements, have a size near one.

    So no square is out of range. The scales are powers of two, which round nothing.
    """

    given_a: Linear
    given_b: jax.Array
    given_row_sizes: jax.Array
    gain: jax.Array  # what the matrix is divided by
    unit: jax.Array  # what the solution must be multiplied by

    @classmethod
    def of(cls, a: Linear, b: jax.Array, row_sizes: jax.Array) -> "ScaledSystem":
        (logs,) = sums(jnp.log(jnp.where(row_sizes == 0, 1, row_sizes)))
        gain = power_of_two(jnp.exp(logs / len(b)))
        system = cls(a, b, row_sizes, gain, jnp.ones_like(gain))
        return system._replace(unit=magnitude(system.b / system.row_sizes))

    def a(self, x: jax.Array) -> jax.Array:
        return self.given_a(x) * (1 / self.gain)

    @property
    def b(self) -> jax.Array:
        return self.given_b * (1 / self.gain) * (1 / self.unit)

    @property
    def row_sizes(self) -> jax.Array:
        return jnp.where(self.given_row_sizes == 0, 1, self.given_row_sizes * (1 / self.gain))

    def at_step(self, step: jax.Array) -> "ScaledSystem":
        """The same, for a loop's body. XLA would otherwise keep each scaled vector in memory."""
        _, b, row_sizes = lax.optimization_barrier((step, self.given_b, self.given_row_sizes))
        return self._replace(given_b=b, given_row_sizes=row_sizes)

    def balancing(self) -> jax.Array:
        """A weight for each row that brings it near the others. It is 1 for all but the outliers.

        Weights that followed the probes' chance errors would slow down a loop.
        """
        sizes = self.row_sizes
        return jnp.where(sizes > _EVEN, 1, jnp.maximum(sizes, 1 / _EVEN)) / sizes

    def has_even_rows(self) -> jax.Array:
        """Whether no row is far above the usual size. Chance makes some seem far below it."""
        return self.row_sizes.max() <= _EVEN
