"""Sums of Kronecker products in which each axis has one matrix, plus a multiple of the identity.

The eigenvectors of such a sum are products of those matrices' eigenvectors.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Identity, Kron, Part
from jnpdispatch.containers.linear.simplify import Term, terms, total
from jnpdispatch.extend import accumulator

from . import derivatives, determinants
from .determinants import Slogdet
from .inverses import Checked, number, reciprocal, stored, without_zeros
from .vectors import batch_max, epsilon, matmul, nan_unless

_SMALL, _OPERANDS = 1024, 8  # a factor may be made dense up to these rows, or this much memory
Factors = dict[int, jax.Array]  # by axis


def can_be_dense(factor: Part, size: int) -> bool:
    rows = factor.shape[0]
    return rows <= _SMALL or rows**2 <= _OPERANDS * size or parts.is_stored_densely(factor)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The length of each axis, and the axes on which each term acts."""

    grid: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]


class Separable(NamedTuple):
    layout: Layout
    factors: dict[int, Part]
    scales: list[jax.Array]  # of each term
    shift: jax.Array

    def along_its_axes(self, factors: dict[int, Part]) -> Part:
        eyes = map(parts.identity, self.layout.grid)
        return parts.kron(*(factors.get(axis, eye) for axis, eye in enumerate(eyes)))

    def matrices(self) -> Factors:
        return {axis: factor.dense(self.shift.dtype) for axis, factor in self.factors.items()}

    @property
    def is_small(self) -> bool:
        return all(can_be_dense(x, math.prod(self.layout.grid)) for x in self.factors.values())


def separated(part: Part, dtype: jnp.dtype) -> Separable | None:
    """Of a part that has been simplified."""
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


def _eigenvalues(
    layout: Layout, values: Factors, scales: Sequence[jax.Array], shift: jax.Array
) -> jax.Array:
    """Those of the sum from those of the factors, on a grid."""
    found = shift
    for axes, term in zip(layout.groups, scales, strict=True):
        for axis in axes:
            term *= values[axis].reshape(-1, *[1] * (len(layout.grid) - 1 - axis))
        found += term
    return jnp.broadcast_to(found, layout.grid)


def _eigh(matrices: Factors) -> tuple[Factors, Factors]:
    pairs = {axis: jnp.linalg.eigh(matrix) for axis, matrix in matrices.items()}
    return {i: w for i, (w, _) in pairs.items()}, {i: v for i, (_, v) in pairs.items()}


def inverse(part: Part, found: Separable, is_guess: bool) -> Part:
    """It takes the factors to be Hermitian, and the check tells if they are not."""
    matrices, scales, shift = lax.stop_gradient((found.matrices(), found.scales, found.shift))
    values, vectors = _eigh(matrices)
    spectrum = _eigenvalues(found.layout, values, scales, shift).ravel()
    guess = parts.product(
        found.along_its_axes({axis: stored(v) for axis, v in vectors.items()}),
        parts.Diagonal(part.shape, reciprocal(without_zeros(spectrum) if is_guess else spectrum)),
        found.along_its_axes({axis: stored(v.conj().T) for axis, v in vectors.items()}),
    )
    return guess if is_guess else Checked(part.shape, part, guess, abs(spectrum).max())


def _are_hermitian(matrices: Sequence[jax.Array]) -> jax.Array:
    tests = (
        abs(a - a.conj().T).max() <= 16 * epsilon(a.dtype) * abs(a).max()
        for a in lax.stop_gradient(list(matrices))
    )
    return functools.reduce(jnp.logical_and, tests, jnp.array(True))


Values = tuple[Factors, list[jax.Array], jax.Array]  # the matrices, the scales and the shift


def _slogdet_with_slopes(layout: Layout, given: Values) -> tuple[Slogdet, Values]:
    """The slopes are those of the complex logarithm, in each of the values."""
    matrices, scales, shift = given

    def of(values: Factors, vectors: Factors, inverses: Factors) -> tuple[Slogdet, Values]:
        dtype = jnp.result_type(shift, *values.values())
        inputs = jax.tree.map(lambda x: x.astype(dtype), (values, scales, shift))
        spectrum, pull = jax.vjp(functools.partial(_eigenvalues, layout), *inputs)
        in_values, *slopes = pull(1 / spectrum)
        in_matrices = {i: matmul(vectors[i] * in_values[i], inverses[i]).T for i in matrices}
        found = determinants.of_values(spectrum), (in_matrices, *slopes)
        if jnp.iscomplexobj(shift):
            return found  # type: ignore[return-value]
        return jax.tree.map(jnp.real, found)  # type: ignore[no-any-return]

    def in_general() -> tuple[Slogdet, Values]:
        pairs = {axis: jnp.linalg.eig(matrix) for axis, matrix in matrices.items()}
        values, vectors = ({i: pair[k] for i, pair in pairs.items()} for k in (0, 1))
        inverses = jax.tree.map(jnp.linalg.inv, vectors)
        found, slopes = of(values, vectors, inverses)
        # The value is sound even for a defective matrix, but the slopes are not.
        largest = jnp.stack([abs(x).max() for x in inverses.values()]).max()
        return found, nan_unless(largest < epsilon(shift.dtype) ** -0.4, slopes)

    values, vectors = _eigh(matrices)  # outside the cond, so that a solve can share it
    return lax.cond(  # type: ignore[no-any-return]
        ~batch_max(~_are_hermitian(list(matrices.values()))),
        lambda: of(values, vectors, {axis: v.conj().T for axis, v in vectors.items()}),
        in_general,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slogdet(layout: Layout, given: Values) -> Slogdet:
    return _slogdet_with_slopes(layout, given)[0]


@_slogdet.defjvp
def _change(
    layout: Layout, primals: tuple[Values], tangents: tuple[Values]
) -> tuple[Slogdet, Slogdet]:
    """It needs no derivative of an eigenvector, so it is finite at repeated eigenvalues."""
    fixed = derivatives.first_order(primals[0], "np.linalg.slogdet of a kron or a kronsum")
    found, slopes = _slogdet_with_slopes(layout, fixed)
    change = jax.tree.reduce(jnp.add, jax.tree.map(lambda a, b: (a * b).sum(), slopes, tangents[0]))
    turn = 1j * change.imag * found.sign if jnp.iscomplexobj(change) else jnp.zeros_like(found.sign)
    return found, Slogdet(turn, change.real)


def slogdet(found: Separable) -> Slogdet:
    return _slogdet(found.layout, (found.matrices(), found.scales, found.shift))


def _with_scales(found: Separable) -> Factors:
    matrices = found.matrices()
    for axes, scale in zip(found.layout.groups, found.scales, strict=True):
        matrices[axes[0]] *= scale
    return matrices


def hermitian_eigenvalues(found: Separable) -> tuple[jax.Array, jax.Array]:
    """Those of its Hermitian part, and whether they are: a product's factors must be Hermitian."""
    matrices, groups = _with_scales(found), found.layout.groups
    values = jax.tree.map(jnp.linalg.eigvalsh, matrices)
    ones = [jnp.ones_like(found.shift.real)] * len(groups)
    shared = [matrices[axis] for axes in groups if len(axes) > 1 for axis in axes]
    return _eigenvalues(found.layout, values, ones, found.shift.real), _are_hermitian(shared)


def exponential(found: Separable, time: jax.Array) -> Part:
    """Of a Kronecker sum, whose terms commute."""
    matrices, first = _with_scales(found), min(found.factors)
    matrices[first] += found.shift * jnp.eye(len(matrices[first]), dtype=found.shift.dtype)
    expm = functools.partial(jax.scipy.linalg.expm, max_squarings=48)
    return found.along_its_axes({axis: stored(expm(time * a)) for axis, a in matrices.items()})
