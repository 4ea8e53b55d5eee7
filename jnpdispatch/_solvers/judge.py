"""The only tests of success. Each goes by the true residual, and never by a method's own flag.

``np.linalg.solve`` promises the accuracy of a dense solve, which is the first part of this file.
The solvers with SciPy's names promise a tolerance on a norm, which is the second.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jnpdispatch.containers.linear.probing import probe

from .vectors import Linear, epsilon, module_of, norm, probe_like, squares, sums

Columns = TypeVar("Columns", jax.Array, NDArray)

# As good as a dense solve
#
# A dense solve leaves in each row a residual of about ``eps`` times the terms of that row, which
# we call its noise. So a residual is compared with the noise, and not with ``b``.

_MOST_RESIDUAL, _MOST_IF_FILLED = 2.5, 16  # times the noise
_MOST_ERROR = 12  # times the error that the noise would cause
_SMALL_SHARE, _SETTLED = 0.05, 0.01
_NO_DIGITS = 0.3  # the relative error from which a result is NaN
_MOST_IN_ANY_ROW = 8  # for a sparse solve, times the noise
# Solving for these multiples of b gives one solution several times, each rounded in another way.
MULTIPLES = 1.0, 0.83, 0.71, 0.57


class Errors(NamedTuple):
    """For each row: what a solution leaves over, and about what a dense solve would."""

    residual: jax.Array
    noise: jax.Array


def errors_of(a: Linear, b: jax.Array, x: jax.Array, seed: ArrayLike) -> Errors:
    """Take two products. With random signs, the terms of a row add up and do not cancel."""
    terms = abs(a(x * probe_like(x, seed))) * 3**0.5  # a probe's mean square is a third
    return Errors(b - a(x), epsilon(x.dtype) * (terms + abs(b)))


class Verdict(NamedTuple):
    is_accurate: jax.Array
    is_regular: jax.Array  # the matrix does not seem singular


def of_solve(
    errors: Errors,
    b: jax.Array,
    x: jax.Array,
    change: jax.Array,
    row_sizes: jax.Array,
    fill: int = 1,
    is_by_loop: bool = False,
) -> Verdict:
    """Whether ``x`` is about as accurate as a dense solve's.

    Args:
      errors: those of ``x``.
      b: the right-hand side.
      x: the solution, scaled so that its squares are in range.
      change: the last correction to ``x``, which at first is all of it.
      row_sizes: about the size of each row of the matrix.
      fill: the least length of a row of its dense factors. Longer sums round more.
      is_by_loop: whether a loop has converged to ``x``, so that only rounding is left over.
    """
    residual, noise = errors
    # As it is, the system hides its small rows. With rows of one size, it may hide large columns.
    of_largest = 1 / row_sizes.max()
    plain = [abs(v) * of_largest for v in (residual, noise, b)]
    even = [abs(v) * (1 / row_sizes) for v in (residual, noise, b)]
    # Between the two lies the scaling that suits a matrix whose columns are scaled as its rows are.
    pairs = (plain, plain), (even, even), (plain, even)
    terms = [u * v for first, second in pairs for u, v in zip(first, second, strict=True)]
    # Along x lies the error of a formula that has got a small eigenvalue wrong. No norm shows it.
    weighted = x.conj() * of_largest
    along = weighted * residual, squares(weighted * noise), weighted * b
    *totals, of_r, of_noise, of_b, of_change, of_x = sums(
        *terms, *along, squares(change), squares(x)
    )
    views = jnp.stack([*totals, squares(of_r), of_noise, squares(of_b)]).reshape(4, 3)
    residuals, noises, sides = views.T
    allowed = min(max(_MOST_RESIDUAL, fill**0.5 / 6), _MOST_IF_FILLED)
    is_noise = residuals <= allowed**2 * noises
    if is_by_loop:  # an FFT's rounding follows x, and a further round would not lessen it
        is_noise = is_noise.at[-1].max(residuals[-1] <= epsilon(x.dtype) ** 2 * sides[-1])
    is_clear = noises <= _SMALL_SHARE**2 * sides
    # Where the noise is near b, the system may be singular, with huge solutions whose residuals
    # are noise. Those do not settle, and they leave the part of b that lies along them.
    has_settled = (
        (of_change <= _SETTLED**2 * of_x)
        & (residuals[0] <= sides[0] / 4)
        & (residuals[-1] <= _SMALL_SHARE**2 * sides[-1])
    )
    is_good = (is_noise & is_clear).all() | (is_noise[:-1].all() & has_settled)
    return Verdict(is_good & jnp.isfinite(of_x), is_clear[:-1].all() | has_settled)


def has_the_error_of_noise(change: jax.Array, of_noise: jax.Array, size: jax.Array) -> jax.Array:
    """Whether a solution is as accurate as a dense one, though its residual is too large.

    That happens where products are by the FFT, whose rounding spreads over all rows.

    Args:
      change: the norm of the correction that its residual called for.
      of_noise: the norm of the correction that its noise would call for.
      size: the norm of the solution.
    """
    allowed = _MOST_ERROR * jnp.maximum(of_noise, 2 * epsilon(size.dtype) * size)
    return (change <= allowed) & (change <= _SMALL_SHARE * size)


def has_digits(corrections: Columns, solutions: Columns) -> Columns:
    """Whether a factorisation's solution has a digit right, which a singular system's has not.

    Args:
      corrections: what refinement adds to each of the solutions.
      solutions: a column for each of the ``MULTIPLES``, whose rounding errors may not all cancel.
    """
    return abs(corrections).mean() <= _NO_DIGITS * abs(solutions).mean()  # type: ignore[no-any-return]


class SparseVerdict(NamedTuple):
    is_accurate: bool  # in every row, so that no scaling of rows or columns matters
    is_stable: bool  # in norm, which is all that partial pivoting promises
    may_be_singular: NDArray  # for each column


def of_sparse_solve(
    residual: NDArray, terms: NDArray, b: NDArray, row_sizes: NDArray, precision: float
) -> SparseVerdict:
    """Judge a solution on the host, where the terms of each row are known exactly.

    Args:
      residual: ``b - A @ x``, for finite columns ``b``.
      terms: ``abs(A) @ abs(x)``.
      b: the right-hand sides.
      row_sizes: the sum of each row of ``abs(A)``, as a column.
      precision: the relative error that one rounding may make.
    """
    residual, b = abs(residual), abs(b)
    allowed = _MOST_IN_ANY_ROW * precision * (terms + b) + numpy.finfo(float).tiny
    is_accurate = bool((residual <= allowed).all())
    is_stable = is_accurate or bool((residual.max(0) <= 32 * allowed.max(0)).all())
    cancels = (terms / row_sizes).max(0) > 1e9 * (b / row_sizes).max(0)
    return SparseVerdict(is_accurate, is_stable, cancels)


class KernelStandards(NamedTuple):
    """What the multifrontal kernel holds its results to. It measures them itself, in doubles.

    A solution passes if in each row ``abs(b - A @ x)`` is within the tolerance of
    ``abs(A) @ abs(x) + abs(b)``. Whatever does not pass goes to the factorisers on the host.
    """

    tolerance: float
    tolerance_in_single: float  # such a result does not repay a refinement for its last few bits
    floor: float  # once refined, each element of x counts as this share of the largest, or more
    most_growth: float  # of a row's terms over b. Beyond it, the matrix may be singular.
    most_growth_on_trial: float  # once a pivot has been tiny
    most_refinements: int


def of_kernel(longest_row: int) -> KernelStandards:
    """The standards for factors with rows this long. Longer sums round more, dense ones too."""
    tolerance = max(_MOST_IN_ANY_ROW, 2 * longest_row**0.5) * epsilon(float)
    return KernelStandards(tolerance, 32 * tolerance, 1e-8, 1e13, 1e12, most_refinements=8)


# Within a tolerance. These take NumPy's arrays too.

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
    # The zeros make XLA split the sample as the vectors are.
    sample = 0 * vectors[:, 0] + probe(len(vectors), vectors.dtype, xp=module_of(vectors))
    of_a, of_m = (norm(f(sample)) / norm(sample) for f in (a, m))
    residuals = norm(a(vectors) - values * m(vectors)) / norm(vectors)
    return _meet(residuals, of_a + of_m * abs(values).max(), tolerance)


def are_triplets(
    adjoint: Linear, u: jax.Array, s: jax.Array, v: jax.Array, tolerance: ArrayLike
) -> jax.Array:
    """Whether ``adjoint(u) = s * v`` for each column. ``A @ v = s * u`` holds by construction."""
    sample = probe(len(u), u.dtype, xp=module_of(u))
    residuals = norm(adjoint(u) - s * v)
    # For a singular value of zero, nothing determines u.
    errors = module_of(u).minimum(residuals, s)
    return _meet(errors, norm(adjoint(sample)) / norm(sample) + s.max(), tolerance)


def _meet(residuals: jax.Array, size: jax.Array, tolerance: ArrayLike) -> jax.Array:
    # A value's error goes with the square of the residual.
    allowed: jax.Array = (10 * tolerance + epsilon(residuals.dtype) ** 0.5) * size
    return (residuals <= allowed).all()
