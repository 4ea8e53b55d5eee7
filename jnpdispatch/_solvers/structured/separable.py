"""Sums of Kronecker products in which each axis has one matrix, plus a multiple of the identity.

The eigenvectors of such a sum are products of those matrices' eigenvectors.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import STATIC, Grid, Held, Identity, Kron, Part
from jnpdispatch.containers.linear.simplify import Term, terms, total
from jnpdispatch.extend import accumulator

from ..inverses import stored, without_zeros
from ..vectors import epsilon, number, reciprocal

_SMALL, _OPERANDS = 1024, 8  # a factor may be made dense up to these rows, or this much memory
Factors = dict[int, jax.Array]  # by axis


def can_be_dense(factor: Part, size: int) -> bool:
    """Whether a factor or a block is cheap to make dense, in a matrix of ``size`` rows."""
    rows = factor.shape[0]
    return rows <= _SMALL or rows**2 <= _OPERANDS * size or parts.is_stored_densely(factor)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The length of each axis, and the axes on which each term acts."""

    grid: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]


class Separable(NamedTuple):
    """``shift * I``, plus for each group its scale times the product of its axes' factors."""

    layout: Layout
    factors: dict[int, Part]
    scales: list[jax.Array]  # of each term
    shift: jax.Array

    def along_its_axes(self, factors: dict[int, Part]) -> Part:
        eyes = map(parts.identity, self.layout.grid)
        return parts.kron(*(factors.get(axis, eye) for axis, eye in enumerate(eyes)))

    def matrices(self) -> Factors:
        return {axis: factor.dense(self.shift.dtype) for axis, factor in self.factors.items()}

    def scaled_matrices(self) -> Factors:
        """With each term's scale taken into its first factor."""
        matrices = self.matrices()
        for axes, scale in zip(self.layout.groups, self.scales, strict=True):
            matrices[axes[0]] *= scale
        return matrices

    @property
    def is_small(self) -> bool:
        return all(can_be_dense(x, math.prod(self.layout.grid)) for x in self.factors.values())


def separated(part: Part, dtype: jnp.dtype) -> Separable | None:
    """The terms of a simplified part, if it is such a sum."""
    dtype = jnp.dtype(accumulator(dtype))
    every = terms(part)
    shifts = [term.scale for term in every if isinstance(term.core, Identity)]
    krons = [term for term in every if not isinstance(term.core, Identity)]
    if not krons or not all(isinstance(term.core, Kron) for term in krons):
        return None
    shapes, *others = {tuple(x.shape for x in term.core.children()) for term in krons}
    if others or any(rows != columns for rows, columns in shapes):
        return None
    by_axes: dict[tuple[int, ...], list[Term]] = {}
    for term in krons:
        axes = tuple(i for i, x in enumerate(term.core.children()) if not isinstance(x, Identity))
        by_axes.setdefault(axes, []).append(term)
    factors: dict[int, Part] = {}
    scales = []
    for axes, (first, *rest) in by_axes.items():
        if set(axes) & set(factors) or (rest and len(axes) > 1):
            return None
        for axis in axes:
            addends = [Term(scale, core.children()[axis]) for scale, core in (first, *rest)]
            factors[axis] = total(shapes[axis], addends) if rest else addends[0].core
        scales.append(number(1 if rest else first.scale, dtype))
    layout = Layout(tuple(rows for rows, _ in shapes), tuple(by_axes))
    return Separable(layout, factors, scales, jnp.asarray(sum(shifts), dtype))


def spectrum(
    layout: Layout, values: Factors, scales: Sequence[jax.Array], shift: jax.Array
) -> jax.Array:
    """The eigenvalues of the sum, on a grid, from those of its factors."""
    found = shift
    for axes, term in zip(layout.groups, scales, strict=True):
        for axis in axes:
            term *= values[axis].reshape(-1, *[1] * (len(layout.grid) - 1 - axis))
        found += term
    return jnp.broadcast_to(found, layout.grid)


def eigh(matrices: Factors) -> tuple[Factors, Factors]:
    """The eigenvalues and the eigenvectors of each matrix's Hermitian part."""
    pairs = {axis: jnp.linalg.eigh(matrix) for axis, matrix in matrices.items()}
    return {i: w for i, (w, _) in pairs.items()}, {i: v for i, (_, v) in pairs.items()}


def is_hermitian(matrix: jax.Array) -> jax.Array:
    """To rounding. Each element is judged by its own row and column, or a penalty would hide it."""
    matrix = lax.stop_gradient(matrix)
    roots = jnp.sqrt(abs(matrix).max(1))
    allowed = 16 * epsilon(matrix.dtype) * roots * roots[:, None]
    return (abs(matrix - matrix.conj().T) <= allowed).all()


class Diagonalised(Part, kind="diagonalised"):
    """``V @ diag(values) @ V.H``, where ``V`` is the Kronecker product of one matrix for each axis.

    An axis whose matrix is the identity has None.
    """

    vectors: tuple[jax.Array | None, ...]
    values: jax.Array
    grid: Grid = dataclasses.field(metadata=STATIC)

    def factors(self) -> tuple[Part, Part, Part]:
        lefts = [
            parts.identity(n) if v is None else stored(v)
            for n, v in zip(self.grid, self.vectors, strict=True)
        ]
        rights = [left.transposed().conjugated() for left in lefts]
        return parts.kron(*lefts), parts.Diagonal(self.shape, self.values), parts.kron(*rights)

    def times(self, x: jax.Array) -> jax.Array:
        return parts.product(*self.factors()).times(x)

    def transposed(self) -> Part:
        return self.flipped(vectors=jax.tree.map(jnp.conj, self.vectors))

    def held(self) -> Sequence[Held]:
        pairs = zip(self.vectors, self.grid, strict=True)
        return [*((v, (n, n)) for v, n in pairs if v is not None), (self.values, self.shape[:1])]


def guess(found: Separable, must_be_finite: bool) -> Part:
    """The inverse if the factors are Hermitian and rounding is kind, so it must be checked."""
    matrices, scales, shift = lax.stop_gradient((found.matrices(), found.scales, found.shift))
    values, vectors = eigh(matrices)
    whole, grid = spectrum(found.layout, values, scales, shift).ravel(), found.layout.grid
    inverses = reciprocal(without_zeros(whole) if must_be_finite else whole)
    by_axis = tuple(map(vectors.get, range(len(grid))))
    return Diagonalised((len(whole), len(whole)), by_axis, inverses, grid)


def hermitian_eigenvalues(found: Separable) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues of the Hermitian part, in no order, and whether they are right.

    They are unless a product has a factor that is not Hermitian.
    """
    matrices, groups = found.scaled_matrices(), found.layout.groups
    values = jax.tree.map(jnp.linalg.eigvalsh, matrices)
    ones = [jnp.ones_like(found.shift.real)] * len(groups)
    tests = [is_hermitian(matrices[axis]) for axes in groups if len(axes) > 1 for axis in axes]
    return spectrum(found.layout, values, ones, found.shift.real).ravel(), jnp.array(tests).all()
