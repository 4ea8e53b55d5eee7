"""The inverses whose results must pass the judge: formulas that rounding may spoil, and loops."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch import _varying
from jnpdispatch.containers.linear import spectra
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.correlation import unfused
from jnpdispatch.containers.linear.map import compiled
from jnpdispatch.containers.linear.parts import (
    STATIC,
    Held,
    Kron,
    Part,
    by_columns,
    is_stored_densely,
    lacks_adjoint,
)
from jnpdispatch.containers.linear.simplify import terms
from jnpdispatch.containers.sparse.kernels.binding import is_explicitly_sharded
from jnpdispatch.extend import accumulator

from . import derivatives, judge, meshes, rescue, scaling
from .batches import batch_max
from .direct.solver import Factorised
from .inverses import Inverse
from .iterative import precision
from .iterative.precision import Attempt, Loops
from .iterative.square import default_steps
from .preconditioners import nearest
from .scaling import ScaledSystem
from .structured import woodbury
from .vectors import Linear, nan_unless, squares, sums

_MOST_REFINEMENTS = 5
_DEPTH_IF_SMALL = 32
_LEAST_DEPTH = 4  # of the loop that is held in reserve for normal equations
_HERMITIAN_LOOPS = {"cg": "cg", "pcg": "cg", "minres": "minres"}


class _Judged(Inverse):
    """An inverse that holds its matrix. Its derivative is implicit, so it meets only that."""

    matrix: Part

    @abc.abstractmethod
    def solve(self, b: jax.Array) -> jax.Array:
        """The solution for one vector, or NaN."""

    def times(self, x: jax.Array) -> jax.Array:
        if is_explicitly_sharded(jax.tree.leaves((self, x))):
            return meshes.staying_split(self.shape, _Judged.times, self, x)
        wide = _varying.like(x.astype(accumulator(x.dtype)), self)
        solve = type(self).solve
        of_vector = functools.partial(
            derivatives.implicitly,
            derivatives.transposable(flat(self.matrix, wide.dtype)._times),
            solve=lambda b: compiled(solve, self, b),
            solve_transposed=lambda b: compiled(solve, self.transposed(), b),
        )
        return by_columns(of_vector, wide).astype(x.dtype)

    def undone(self) -> Part:
        return self.matrix


class _Refinement(NamedTuple):
    x: jax.Array
    residual: jax.Array
    last_change: jax.Array  # the square of its norm
    steps: jax.Array
    is_solved: jax.Array
    is_gaining: jax.Array


def _refined(scaled: ScaledSystem, guess: Linear, fill: int, least_steps: int) -> Attempt:
    """Apply the guess to the residual, until the judge is content or it gains too little."""

    def step(now: _Refinement) -> _Refinement:
        system = scaled.at_step(now.steps)
        change = guess(now.residual * system.gain)
        x = now.x + change
        errors = judge.errors_of(system.a, system.b, x, now.steps)
        is_solved, _ = judge.of_solve(errors, system.b, x, change, system.row_sizes, fill)
        is_solved &= now.steps + 1 >= least_steps
        (size,) = sums(squares(change))
        is_gaining = size < now.last_change / 4
        return _Refinement(x, errors.residual, size, now.steps + 1, is_solved, is_gaining)

    def goes_on(now: _Refinement) -> jax.Array:
        return ~now.is_solved & now.is_gaining & (now.steps <= _MOST_REFINEMENTS)

    start = _Refinement(
        x=jnp.zeros_like(scaled.b),
        residual=scaled.b,
        last_change=jnp.full_like(scaled.unit, jnp.inf),
        steps=jnp.int32(0),
        is_solved=jnp.array(False),
        is_gaining=jnp.array(True),
    )
    end = meshes.while_loop(goes_on, step, start)
    return Attempt(end.x * scaled.unit, end.is_solved)


class Checked(_Judged, kind="checked"):
    """An inverse by a formula whose premises only the values can tell, or that rounding may spoil.

    If the sizes of the matrix's rows and columns are not given, each solve finds them.
    """

    guess: Part
    row_sizes: jax.Array | None = None
    column_sizes: jax.Array | None = None

    @classmethod
    def surveyed(cls, matrix: Part, guess: Part, dtype: DTypeLike) -> Checked:
        """With those sizes found once, since that takes several products."""
        fixed, dtype = lax.stop_gradient(matrix), accumulator(dtype)
        rows = scaling.row_sizes(fixed, dtype)
        columns = None if lacks_adjoint(fixed) else scaling.row_sizes(fixed.transposed(), dtype)
        return cls(matrix.shape, matrix, guess, rows, columns)

    def _fill(self) -> int:
        """The least length of a row of its dense factors, if those are too large to make."""
        size, addends = self.shape[0], terms(self.matrix)
        if rescue.is_small(self.matrix):
            return 1
        krons = [core.parts for _, core in addends if isinstance(core, Kron)]
        is_full = any(all(map(is_stored_densely, factors)) for factors in krons)
        if is_full or any(map(woodbury.as_update, addends)):
            return size
        return size // max(
            (factor.shape[0] for factors in krons for factor in factors), default=size
        )

    def solve(self, b: jax.Array) -> jax.Array:
        if self.row_sizes is None:
            row_sizes = scaling.row_sizes(self.matrix, b.dtype)
        else:
            row_sizes = self.row_sizes.astype(b.real.dtype)
        a, guess = (flat(part, b.dtype)._times for part in (self.matrix, self.guess))
        # A stencil's own products round far less than its entries, so a second step gains digits.
        least_steps = 2 if isinstance(self.guess, Factorised) else 1
        first = _refined(ScaledSystem.of(a, b, row_sizes), guess, self._fill(), least_steps)
        system = rescue.System(self.matrix, rescue.reserve_depth(len(b)), self.guess, row_sizes)
        return rescue.of_solve(system, b, first)

    def transposed(self) -> Part:
        return self.flipped(
            matrix=self.matrix.transposed(),
            guess=self.guess.transposed(),
            row_sizes=self.column_sizes,
            column_sizes=self.row_sizes,
        )

    def elements(self, rows: NDArray, columns: NDArray) -> jax.Array | None:
        """Only sparse factors give them, and those check their own."""
        return self.guess.elements(rows, columns)

    def children(self) -> Sequence[Part]:
        return [self.matrix, self.guess]

    def held(self) -> Sequence[Held]:
        return [(x, self.shape[:1]) for x in (self.row_sizes, self.column_sizes) if x is not None]

    @classmethod
    def of_fields(cls, fields: Mapping[str, object]) -> Self:
        # Version 0.5 stored the matrix's norm, which tells nothing of its small rows.
        return super().of_fields({name: x for name, x in fields.items() if name != "gain"})


class Direct(_Judged, kind="direct"):
    """An inverse by a method that needs no check, but is a poor one to differentiate through."""

    method: Part

    def solve(self, b: jax.Array) -> jax.Array:
        return flat(self.method, b.dtype)._times(b)

    def transposed(self) -> Part:
        return self.flipped(matrix=self.matrix.transposed(), method=self.method.transposed())

    def children(self) -> Sequence[Part]:
        return [self.matrix, self.method]


class Iterated(_Judged, kind="iterated"):
    """An inverse by a loop: ``"cg"``, ``"minres"``, ``"pcg"``, or ``"gmres"`` for any matrix.

    Files hold that last word. The loop is GCR, which is a form of GMRES. ``"pcg"`` is CG with a
    preconditioner for normal equations.
    """

    loop: str = dataclasses.field(metadata=STATIC)

    def _loops(self) -> Loops:
        size, hermitian = self.shape[0], _HERMITIAN_LOOPS.get(self.loop)
        if not rescue.is_small(self.matrix):
            # The rescue is a loop too, so it takes its turn in the same rounds.
            depth = rescue.working_depth(size)
            if self.loop == "pcg":
                depth = max(rescue.reserve_depth(2 * size), _LEAST_DEPTH)
            return Loops(default_steps(size), depth, hermitian)
        # A loop gets about as long as the dense rescue would take.
        if hermitian:
            return Loops(20 + 2 * size, hermitian=hermitian)
        return Loops(40 + size, _DEPTH_IF_SMALL)

    def solve(self, b: jax.Array) -> jax.Array:
        a = flat(self.matrix, b.dtype)._times
        if self.loop == "pcg":
            a = functools.partial(unfused, a)  # else XLA repeats a stencil in each of its uses
            precondition = functools.partial(nearest.preconditioner, self.matrix)
            first = precision.solve(a, b, self._loops(), precondition=precondition)
        else:
            first = precision.solve(a, b, self._loops())
        if rescue.is_small(self.matrix):
            return rescue.of_solve(rescue.System(self.matrix), b, first)
        return nan_unless(first.is_solved, first.x)

    def transposed(self) -> Part:
        if self.loop != "gmres" and lacks_adjoint(self.matrix):  # it is assumed to be Hermitian
            return self.flipped(matrix=self.matrix.conjugated())
        return self.flipped(matrix=self.matrix.transposed())

    def children(self) -> Sequence[Part]:
        return [self.matrix]


class IfSymmetric(Iterated, kind="if symmetric"):
    """An inverse that holds if the reflected kernels are symmetric. Otherwise the loop runs."""

    formula: Part

    def solve(self, b: jax.Array) -> jax.Array:
        needs_loop = batch_max(~spectra.are_symmetric(self.matrix))
        by_formula = flat(self.formula, b.dtype)._times
        return meshes.cond(needs_loop, super().solve, by_formula, b)  # type: ignore[no-any-return]

    def transposed(self) -> Part:
        return self.flipped(matrix=self.matrix.transposed(), formula=self.formula.transposed())

    def children(self) -> Sequence[Part]:
        return [self.matrix, self.formula]
