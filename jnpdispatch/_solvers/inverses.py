"""The parts that an inverse is made of, beside those that any map has."""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.map import compiled
from jnpdispatch.containers.linear.parts import STATIC, Held, Part, Stored, by_columns
from jnpdispatch.containers.linear.spaces import dense
from jnpdispatch.containers.sparse.linalg.solve import factorize
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from . import derivatives, judge, square
from .vectors import epsilon, matmul, nan_unless, norm

_RESCUE_ELEMENTS, _RESCUE_RESTARTS = 2**19, (30, 200)  # of GMRES; BiCGSTAB needs no basis


@jax.custom_jvp
def reciprocal(x: jax.Array) -> jax.Array:
    """JAX's own derivative squares ``x``, which halves the range of scales."""
    return 1 / x


reciprocal.defjvps(lambda change, result, _: -(change * result) * result)


def without_zeros(values: jax.Array) -> jax.Array:
    """Eigenvalues, for a guess at the inverse of a matrix that may be singular."""
    largest = abs(values).max()
    is_zero = abs(values) <= 4 * epsilon(values.dtype) * largest
    return jnp.where(is_zero, jnp.where(largest > 0, largest, 1), values)


class Inverse(Part):
    @abc.abstractmethod
    def undone(self) -> Part:
        """What it is the inverse of."""


class LU(Inverse, kind="lu"):
    """``keys`` sort the rows as the pivots did. Integers could be no leaf under ``grad``."""

    factors: jax.Array
    keys: jax.Array
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    @classmethod
    def of(cls, matrix: jax.Array) -> LU:
        factors, _, rows = lax.linalg.lu(matrix.astype(accumulator(matrix.dtype)))
        return cls(matrix.shape, factors, rows.argsort().astype(factors.real.dtype))  # type: ignore[arg-type]

    def times(self, x: jax.Array) -> jax.Array:
        rows, dtype = lax.stop_gradient(self.keys).argsort(), jnp.result_type(x, self.factors)
        solve = functools.partial(
            jax.scipy.linalg.solve_triangular, self.factors.astype(dtype), trans=+self.is_transposed
        )
        if self.is_transposed:
            return solve(solve(x.astype(dtype)), lower=True, unit_diagonal=True)[rows.argsort()]
        return solve(solve(x.astype(dtype)[rows], lower=True, unit_diagonal=True))

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)

    def undone(self) -> Part:
        lower = jnp.tril(self.factors, -1) + jnp.eye(len(self.factors), dtype=self.factors.dtype)
        places = lax.stop_gradient(self.keys).argsort().argsort()
        return Stored(self.shape, matmul(lower, jnp.triu(self.factors))[places], self.is_transposed)

    def held(self) -> Sequence[Held]:
        return [(self.factors, self.shape), (self.keys, self.shape[:1])]


class Solved(parts.Applied, Inverse, kind="solved"):
    """By the ``np.linalg.solve`` of a matrix's own type."""

    def apply(self, x: jax.Array) -> jax.Array:
        return dense(np.linalg.solve(self.matrix, x), "np.linalg.solve")

    def undone(self) -> Part:
        return Stored(self.shape, self.matrix, self.is_transposed)

    def held(self) -> Sequence[Held]:
        return [(self.matrix, self.shape)]


class Factorised(parts.Applied, Inverse, kind="factorised"):
    """By a sparse ``Solver``. Its factors are on the host, and are not stored."""

    def undone(self) -> Part:
        return Stored(self.shape, self.matrix._matrix, self.is_transposed)

    def held(self) -> Sequence[Held]:
        return self.undone().held()

    def fields(self) -> dict[str, Any]:
        return self.undone().fields()

    @classmethod
    def of_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "matrix": factorize(fields["matrix"])})


class Iterated(Inverse, kind="iterated"):
    """By a checked loop, to the dtype's precision."""

    matrix: Part
    loop: str = dataclasses.field(metadata=STATIC)

    def times(self, x: jax.Array) -> jax.Array:
        method, system = square.Method(self.loop, 30, 3), square.System(flat(self.matrix, x.dtype))
        return by_columns(lambda b: square.exact(method, system, b, epsilon(b.dtype)), x)

    def transposed(self) -> Part:
        system = square.System(flat(self.matrix, complex)).transposed(square.Method(self.loop))
        return self.flipped(matrix=system.a._part)

    def undone(self) -> Part:
        return self.matrix

    def children(self) -> Sequence[Part]:
        return [self.matrix]


class Checked(Inverse, kind="checked"):
    """By a formula whose premises only the values can tell, or that rounding may spoil.

    ``gain`` is about the matrix's norm. The derivative is implicit, so it never meets the guess.
    """

    matrix: Part
    guess: Part
    gain: jax.Array

    def _solve(self, b: jax.Array) -> jax.Array:
        """If the residual is not small, a loop takes over, with the guess and then without."""
        a, guess = (flat(part, b.dtype)._times for part in (self.matrix, self.guess))
        x, eps, size = guess(b), epsilon(b.dtype), norm(b)
        claim = judge.Claim(jnp.array(True), norm(x))
        is_solved = judge.is_small(norm(b - a(x)), eps * size, self.gain * norm(x), size, x, claim)
        restart = min(_RESCUE_ELEMENTS // len(b), _RESCUE_RESTARTS[1])
        method = square.Method(
            "gmres" if restart >= _RESCUE_RESTARTS[0] else "bicgstab", restart, 3
        )

        def rescue(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            attempt = state[0]
            products = square.Products(a, lambda v: lax.cond(attempt == 0, guess, lambda v: v, v))
            x, info = square.iterate(method, None, products, b, None, square.Limits(eps))
            return attempt + 1, info == 0, x

        def rescued() -> jax.Array:
            start: tuple[jax.Array, ...] = jnp.int32(0), is_solved, x
            _, is_done, y = lax.while_loop(lambda state: (state[0] < 2) & ~state[1], rescue, start)
            return nan_unless(is_done, y)

        # The cond keeps XLA from moving the loop's set-up to where it would always run.
        return lax.cond(is_solved, lambda: x, rescued)  # type: ignore[no-any-return]

    def times(self, x: jax.Array) -> jax.Array:
        solve = functools.partial(
            lax.custom_linear_solve,
            derivatives.transposable(flat(self.matrix, x.dtype)._times),
            solve=lambda _, b: compiled(Checked._solve, self, b),
            transpose_solve=lambda _, b: compiled(Checked._solve, self.transposed(), b),
        )
        return by_columns(solve, x)

    def transposed(self) -> Part:
        return self.flipped(matrix=self.matrix.transposed(), guess=self.guess.transposed())

    def undone(self) -> Part:
        return self.matrix

    def children(self) -> Sequence[Part]:
        return [self.matrix, self.guess]

    def held(self) -> Sequence[Held]:
        return [(self.gain, ())]


class Substitution(Part, kind="substitution"):
    """Of a block-triangular matrix, whose diagonal blocks are replaced by their inverses."""

    blocks: tuple[tuple[Part, ...], ...]
    order: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # in which the rows can be solved

    def times(self, x: jax.Array) -> jax.Array:
        pieces = lax.split(x, [row[0].shape[0] for row in self.blocks])
        solved: dict[int, jax.Array] = {}
        for i in self.order:
            row = self.blocks[i]
            known = (row[j].times(y) for j, y in solved.items() if type(row[j]) is not parts.Zero)
            solved[i] = row[i].times(functools.reduce(operator.sub, known, pieces[i]))
        return jnp.concatenate([solved[i] for i in sorted(solved)])

    def transposed(self) -> Part:
        columns = zip(*self.blocks, strict=True)
        blocks = tuple(tuple(block.transposed() for block in column) for column in columns)
        return self.flipped(blocks=blocks, order=self.order[::-1])

    def children(self) -> Sequence[Part]:
        return [block for row in self.blocks for block in row]


def stored(matrix: jax.Array) -> Stored:
    return Stored(matrix.shape, matrix)  # type: ignore[arg-type]


def number(x: jax.Array | int, dtype: DTypeLike) -> jax.Array:
    """In this precision, and complex only if it was."""
    return jnp.asarray(x, dtype if jnp.iscomplexobj(x) else jnp.finfo(dtype).dtype)
