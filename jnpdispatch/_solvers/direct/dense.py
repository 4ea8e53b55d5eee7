"""Dense factorisations: for small pieces of a map, and for the rescue."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.linear.parts import STATIC, Held, Part, Stored
from jnpdispatch.extend import accumulator

from .. import derivatives, judge
from ..batches import item_by_item, when_needed
from ..inverses import Inverse
from ..vectors import matmul, nan_unless, power_of_two
from . import determinants
from .determinants import Slogdet

# Before this version, a batch of triangular solves waits for the pool of threads that it runs on.
# So two such batches that do not depend on each other can hang.
_BATCHES_MAY_HANG = jax.__version_info__ < (0, 12)


def _triangle(factors: jax.Array, is_lower: bool) -> jax.Array:
    """``L`` or ``U``, out of the one array that holds both."""
    if is_lower:
        return jnp.tril(factors, -1) + jnp.eye(len(factors), dtype=factors.dtype)
    return jnp.triu(factors)


def _substitute(factors: jax.Array, b: jax.Array, is_lower: bool, is_transposed: bool) -> jax.Array:
    return jax.scipy.linalg.solve_triangular(
        factors, b, int(is_transposed), lower=is_lower, unit_diagonal=is_lower
    )


def _substitute_unbatched(
    factors: jax.Array, b: jax.Array, is_lower: bool, is_transposed: bool
) -> jax.Array:
    """``_substitute``, for which ``vmap`` over the factors makes a loop."""

    @jax.custom_batching.custom_vmap
    def run(factors: jax.Array, b: jax.Array) -> jax.Array:
        return _substitute(factors, b, is_lower, is_transposed)

    @run.def_vmap
    def _(
        _: int, are_batched: list[bool], factors: jax.Array, b: jax.Array
    ) -> tuple[jax.Array, bool]:
        if are_batched[0]:
            return item_by_item(run, are_batched, factors, b), True
        columns = jnp.moveaxis(b, 0, -1)
        x = run(factors, columns.reshape(len(columns), -1))
        return jnp.moveaxis(x.reshape(columns.shape), -1, 0), True

    return run(factors, b)  # type: ignore[no-any-return]


def _divided(
    factors: jax.Array, b: jax.Array, is_lower: bool, is_transposed: bool = False
) -> jax.Array:
    """Solve with ``L`` or ``U``, or with its transpose."""
    if not (_BATCHES_MAY_HANG and b.size and jax.default_backend() == "cpu"):
        return _substitute(factors, b, is_lower, is_transposed)

    def product(x: jax.Array) -> jax.Array:
        triangle = _triangle(factors, is_lower)
        return matmul(triangle.T if is_transposed else triangle, x)

    return derivatives.implicitly(
        product,
        b,
        lambda b: _substitute_unbatched(factors, b, is_lower, is_transposed),
        lambda b: _substitute_unbatched(factors, b, is_lower, not is_transposed),
    )


Factors = tuple[jax.Array, jax.Array, jax.Array]  # L and U in one array, the swaps, and the rows


@jax.custom_jvp
def _lu(matrix: jax.Array) -> Factors:
    """``lax.linalg.lu``, whose own derivative has triangular solves that may hang."""
    factors, swaps, rows = lax.linalg.lu(matrix)
    return factors, swaps, rows


@_lu.defjvp
def _change_of_lu(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Factors, Factors]:
    factors, swaps, rows = _lu(*primals)
    # inv(L) @ dA @ inv(U) = inv(L) @ dL + dU @ inv(U), which are its two triangles.
    left = _divided(factors, tangents[0][rows], is_lower=True)
    both = _divided(factors, left.T, is_lower=False, is_transposed=True).T
    of_lower = matmul(_triangle(factors, is_lower=True), jnp.tril(both, -1))
    of_upper = matmul(jnp.triu(both), _triangle(factors, is_lower=False))
    unmoved = derivatives.none_for(swaps), derivatives.none_for(rows)
    return (factors, swaps, rows), (of_lower + of_upper, *unmoved)


class LU(Inverse, kind="lu"):
    """``keys`` sort the rows as the pivots did. Integers could be no leaf under ``grad``."""

    factors: jax.Array
    keys: jax.Array
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def inverted(self) -> None:
        return None  # it holds only the factors

    @classmethod
    def of(cls, matrix: jax.Array) -> LU:
        factors, _, rows = _lu(matrix.astype(accumulator(matrix.dtype)))
        return cls(matrix.shape, factors, rows.argsort().astype(factors.real.dtype))  # type: ignore[arg-type]

    def times(self, x: jax.Array) -> jax.Array:
        rows, dtype = lax.stop_gradient(self.keys).argsort(), jnp.result_type(x, self.factors)
        x = x.astype(dtype)
        divided = functools.partial(
            _divided, self.factors.astype(dtype), is_transposed=self.is_transposed
        )
        if self.is_transposed:
            return divided(divided(x, is_lower=False), is_lower=True)[rows.argsort()]
        return divided(divided(x[rows], is_lower=True), is_lower=False)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def undone(self) -> Part:
        matrix = matmul(_triangle(self.factors, True), _triangle(self.factors, False))
        places = lax.stop_gradient(self.keys).argsort().argsort()
        return Stored(self.shape, matrix[places], self.is_transposed)

    def held(self) -> Sequence[Held]:
        return [(self.factors, self.shape), (self.keys, self.shape[:1])]


def refined_solve(matrix: jax.Array, sides: jax.Array) -> jax.Array:
    """Solve for each row of ``sides``. A solution in which no digit is right is NaN.

    With its rows balanced, and a step of refinement, the result does not depend on their scales.
    It has no derivative.
    """
    weights = 1 / power_of_two(abs(matrix).max(1, keepdims=True))
    matrix = weights * matrix
    size, multiples = len(matrix), numpy.array(judge.MULTIPLES, weights.dtype)
    b = (weights[..., None] * sides.T[..., None] * multiples).reshape(size, -1)

    def step(_: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = now[0] + now[1]
        # Beside the matrix, the residuals are pivoted and eliminated with it. That factorises
        # twice, in a rescue that seldom runs, but it is half as much to compile.
        factors = lax.linalg.lu(jnp.hstack([matrix, b - matmul(matrix, x)]))[0]
        return x, lax.linalg.triangular_solve(factors[:, :size], factors[:, size:], left_side=True)

    found = lax.fori_loop(0, 2, step, (jnp.zeros_like(b), jnp.zeros_like(b)))
    x, corrections = (columns.reshape(size, len(sides), len(multiples)) for columns in found)
    has_digits = jax.vmap(judge.has_digits, 1)(corrections, x)
    solutions: jax.Array = (x + corrections)[..., 0]
    return nan_unless(has_digits, solutions).T


def _inverse(factors: jax.Array, rows: jax.Array) -> jax.Array:
    units = jnp.eye(len(factors), dtype=factors.dtype)[rows]
    return _divided(factors, _divided(factors, units, is_lower=True), is_lower=False)


def _of_pivots(factors: jax.Array, swaps: jax.Array) -> Slogdet:
    sign, logabsdet = determinants.of_values(factors.diagonal())
    is_odd = (swaps != jnp.arange(len(swaps), dtype=swaps.dtype)).sum() % 2 == 1
    is_singular = (factors.diagonal() == 0).any()  # LAPACK may leave NaN after such a pivot
    sign = jnp.where(is_singular, 0, jnp.where(is_odd, -sign, sign))
    return Slogdet(sign, jnp.where(is_singular, -jnp.inf, logabsdet))


@jax.custom_jvp
def slogdet(matrix: jax.Array) -> Slogdet:
    """``jnp.linalg.slogdet``, whose own derivative has triangular solves that may hang."""
    return _of_pivots(*_lu(matrix)[:2])


@slogdet.defjvp
def _change_of_slogdet(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[Slogdet, Slogdet]:
    factors, _, rows = _lu(*primals)
    found = slogdet(*primals)
    return found, determinants.moved(found, (_inverse(factors, rows).T * tangents[0]).sum())


def _cofactors_by_svd(matrix: jax.Array) -> jax.Array:
    """The transposed adjugate, which a singular matrix has too. Only the least value can be 0."""
    u, values, vh = jnp.linalg.svd(matrix)
    shares = jnp.where(values[:-1] > 0, values[-1] / values[:-1], 0)
    products = jnp.exp(jnp.log(values[:-1]).sum()) * jnp.append(shares, 1)
    turn = slogdet(matmul(u, vh)).sign
    return turn * matmul(u * products, vh).conj()


@jax.custom_jvp
def cofactors(matrix: jax.Array) -> jax.Array:
    """The determinant's gradient, which ``jnp.linalg.det`` gets wrong at some singular matrices."""
    if not matrix.size:
        return matrix
    factors, swaps, rows = _lu(matrix)
    found = _of_pivots(factors, swaps)
    is_singular = found.sign == 0
    by_svd = when_needed(_cofactors_by_svd, is_singular, matrix)
    return jnp.where(is_singular, by_svd, found.determinant() * _inverse(factors, rows).T)


@cofactors.defjvp
def _change_of_cofactors(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """It is NaN at a singular matrix."""

    def by_inverse(matrix: jax.Array) -> jax.Array:
        factors, _, rows = _lu(matrix)
        return det(matrix) * _inverse(factors, rows).T

    return cofactors(*primals), jax.jvp(by_inverse, primals, tangents)[1]


@jax.custom_jvp
def det(matrix: jax.Array) -> jax.Array:
    """The determinant, with the right gradient at a singular matrix too."""
    return jnp.linalg.det(matrix)  # type: ignore[no-any-return]


@det.defjvp
def _change_of_det(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return det(*primals), (cofactors(*primals) * tangents[0]).sum()
