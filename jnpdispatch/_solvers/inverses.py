"""An inverse is a part of a map, whose products are solves. This is what they all share."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Held, Part, Stored
from jnpdispatch.containers.linear.spaces import dense
from jnpdispatch.extend import namespace as np

from .vectors import epsilon


class Inverse(Part):
    @abc.abstractmethod
    def undone(self) -> Part:
        """What it is the inverse of."""

    def inverted(self) -> Part | None:
        return self.undone()


class Solved(parts.Applied, Inverse, kind="solved"):
    """An inverse by the ``np.linalg.solve`` of a matrix's own type."""

    def apply(self, x: jax.Array) -> jax.Array:
        return dense(np.linalg.solve(self.matrix, x), "np.linalg.solve")

    def undone(self) -> Part:
        return Stored(self.shape, self.matrix, self.is_transposed)

    def held(self) -> Sequence[Held]:
        return [(self.matrix, self.shape)]


def without_zeros(values: jax.Array) -> jax.Array:
    """Eigenvalues, for a guess at the inverse of a matrix that may be singular."""
    largest = abs(values).max()
    is_zero = abs(values) <= 4 * epsilon(values.dtype) * largest
    return jnp.where(is_zero, jnp.where(largest > 0, largest, 1), values)


def stored(matrix: jax.Array) -> Stored:
    return Stored(matrix.shape, matrix)  # type: ignore[arg-type]
