"""The one judge of success. It goes by the true residual, and takes NumPy's arrays or JAX's.

A loop's own residual drifts from the true one, and SciPy's flags often mean something weaker.
"""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jnpdispatch.containers.linear.probing import probe

from .vectors import Linear, epsilon, module_of, norm

_ROUNDINGS = 8


class Claim(NamedTuple):
    """What the last run of a loop says."""

    has_converged: jax.Array  # by its own residual
    change: jax.Array  # the norm of what it added to x


def is_small(
    residual: jax.Array,
    target: ArrayLike,
    noise: jax.Array,
    size: jax.Array,
    x: jax.Array,
    claim: Claim,
) -> jax.Array:
    """Whether a residual's norm meets the target, or is no more than rounding leaves.

    A residual of the size of rounding may still hide a large error, so the loop must have
    converged too. And a singular system has huge vectors with such residuals, so the residual
    must be small beside ``size``, or else a further run must have left ``x`` nearly as it was.

    Args:
      residual: the true norm.
      target: the tolerance, as a norm.
      noise: the residual that an error in ``x`` as large as ``x`` would give.
      size: the residual of a vector of zeros.
      x: the solution.
      claim: that of the last run.
    """
    eps = epsilon(x.dtype)
    is_rounding = claim.has_converged & (residual <= _ROUNDINGS * eps * (noise + size))
    is_settled = (claim.change <= eps ** (1 / 3) * norm(x)) & (residual < size / 2)
    is_trusted: jax.Array = is_settled | (residual <= eps ** (1 / 3) * size)
    return (residual <= target) | (is_rounding & is_trusted)


def _noise(a: Linear, x: jax.Array) -> jax.Array:
    """Rounding errors have no pattern, so they do not cancel in a product as ``x`` itself may."""
    return norm(a(x * probe(len(x), x.dtype, xp=module_of(x))))


def solves(
    a: Linear, b: jax.Array, x: jax.Array, residual: jax.Array, target: ArrayLike, claim: Claim
) -> jax.Array:
    """Whether ``a(x) = b``, given the norm of the difference."""
    return is_small(residual, target, _noise(a, x), norm(b), x, claim)


def is_stationary(
    slope: jax.Array,
    residual: jax.Array,
    gain: jax.Array,
    tolerance: ArrayLike,
    x: jax.Array,
    claim: Claim,
) -> jax.Array:
    """Whether ``x`` minimises a residual ``r``, given the norms of ``A.H @ r``, ``r`` and ``A``."""
    size = gain * residual
    return is_small(slope, tolerance * size, gain * gain * norm(x), size, x, claim)


def are_eigenpairs(
    a: Linear, m: Linear, values: jax.Array, vectors: jax.Array, tolerance: ArrayLike
) -> jax.Array:
    """Whether ``a(v) = w * m(v)`` for each column, beside the size of the two sides."""
    sample = probe(len(vectors), vectors.dtype, xp=module_of(vectors))
    of_a, of_m = (norm(f(sample)) / norm(sample) for f in (a, m))
    residuals = norm(a(vectors) - values * m(vectors)) / norm(vectors)
    return _meet(residuals, of_a + of_m * abs(values).max(), tolerance)


def are_triplets(
    adjoint: Linear, u: jax.Array, s: jax.Array, v: jax.Array, tolerance: ArrayLike
) -> jax.Array:
    """The same for singular values, where ``A @ v = s * u`` holds by construction."""
    sample = probe(len(u), u.dtype, xp=module_of(u))
    residuals = norm(adjoint(u) - s * v)
    # For a singular value of zero, nothing determines u.
    errors = module_of(u).minimum(residuals, s)
    return _meet(errors, norm(adjoint(sample)) / norm(sample) + s.max(), tolerance)


def _meet(residuals: jax.Array, size: jax.Array, tolerance: ArrayLike) -> jax.Array:
    # A value's error goes with the square of the residual.
    allowed: jax.Array = (10 * tolerance + epsilon(residuals.dtype) ** 0.5) * size
    return (residuals <= allowed).all()
