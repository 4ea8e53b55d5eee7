"""Matrices that at each frequency are a diagonal plus one of low rank: ``diag(b) + u @ w``.

A bank of many filters with few outputs has such a Gram matrix. So has a strided selection after a
convolution, once the aliases of each frequency count as its channels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jnpdispatch.containers.linear import parts, spectra
from jnpdispatch.containers.linear.banks import FEW_CHANNELS
from jnpdispatch.containers.linear.fourier import FOURIER, Basis, Transformed
from jnpdispatch.containers.linear.parts import STATIC, Grid, Held, Part
from jnpdispatch.containers.linear.selection import Comb, Kept
from jnpdispatch.containers.linear.simplify import Term, terms, total
from jnpdispatch.containers.linear.spectra import Spectrum
from jnpdispatch.containers.linear.symbols import Symbol, stacked

from ..direct import determinants
from ..direct.determinants import Slogdet
from ..inverses import without_zeros
from . import aliases, transforms


class ThinFilter(Transformed, kind="thin filter"):
    """``diag(diagonal) + left @ right`` at each frequency of a grid that ``steps`` makes coarse.

    The rank is the second axis of both ``left`` and ``right``.
    """

    steps: Grid = dataclasses.field(metadata=STATIC)
    diagonal: jax.Array
    left: jax.Array
    right: jax.Array
    shapes: tuple[Grid, ...] = dataclasses.field(metadata=STATIC)  # of those three

    def mixed(self, spectra: jax.Array) -> jax.Array:
        x = aliases.grouped(spectra, self.basis, self.steps)
        thin = (self.right * x[:, None]).sum(0)
        y = self.diagonal * x + (self.left * thin).sum(1)
        return aliases.ungrouped(y, self.basis, self.steps)

    def transposed(self) -> Part:
        arrays = self.diagonal.conj(), self.right.conj(), self.left.conj()
        adjoint = _filtering(self.shape, self.basis, self.steps, *arrays)
        return adjoint if self.is_real else adjoint.conjugated()

    def held(self) -> Sequence[Held]:
        return list(zip((self.diagonal, self.left, self.right), self.shapes, strict=True))


def _filtering(shape: tuple[int, int], basis: Basis, steps: Grid, *arrays: jax.Array) -> Part:
    diagonal, left, right = arrays
    return ThinFilter(shape, *basis, steps, diagonal, left, right, tuple(x.shape for x in arrays))


class _Update(NamedTuple):
    """The term ``u @ w``, with the mask of a comb between the two if it has one."""

    u: Spectrum
    w: Spectrum
    comb: Comb | None


def _strided(part: Part) -> Comb | None:
    comb = part.selection.comb() if isinstance(part, Kept) else None
    return comb if comb and aliases.strided_axes(comb.steps) else None


def _as_update(term: Term) -> _Update | None:
    """Cut a term at a comb, or else where it is thinnest, if that is thinner than its ends."""
    factors = term.core.parts if isinstance(term.core, parts.Product) else (term.core,)
    combs = [i for i, factor in enumerate(factors) if _strided(factor)]
    _, cut = min((factor.shape[0], i) for i, factor in enumerate(factors))
    if not (combs or cut):
        return None
    cut = combs[0] if combs else cut
    middle = parts.identity(factors[cut].shape[0])
    left = Term(term.scale, parts.product(*factors[:cut], middle)).part()
    right = parts.product(middle, *factors[cut + bool(combs) :])
    u, w = spectra.spectrum_of(left), spectra.spectrum_of(right)
    if not (u and w):
        return None
    if not (comb := _strided(factors[cut])):
        return _Update(u, w, None)
    mask = factors[cut]
    assert isinstance(mask, Kept)
    need = spectra.along(mask.selection.grid, aliases.strided_axes(comb.steps), FOURIER)
    return _Update(u, w._replace(needs=(*w.needs, need)), comb)


class Thin(NamedTuple):
    """The symbols. ``b`` has a row for each channel, or one for all. ``w`` is transposed."""

    shape: tuple[int, int]
    basis: Basis
    steps: Grid
    b: jax.Array
    u: jax.Array
    w: jax.Array

    @property
    def rank(self) -> int:
        return self.u.shape[1]

    @property
    def has_aliases(self) -> bool:
        return math.prod(self.steps) > 1

    @property
    def is_shifted(self) -> bool:
        """Whether the diagonal is a multiple of the identity."""
        return len(self.b) == 1


def _thin_pair(update: _Update, basis: Basis, steps: Grid, dtype: DTypeLike) -> list[jax.Array]:
    u, w = (spectra.evaluated(x, basis, dtype).matrices() for x in update[:2])
    pair = [aliases.grouped(x, basis, steps) for x in (u, w.swapaxes(0, 1))]
    if update.comb is None:
        return pair
    phases = aliases.phases(update.comb).repeat(len(u)).reshape(-1, *[1] * (u.ndim - 1))
    phases = phases.astype(parts.complex_for(u.dtype))
    return [pair[0] * phases, pair[1] * phases.conj()]


def of(part: Part, dtype: DTypeLike) -> Thin | None:
    """The symbols of a simplified sum, if it has this form and its whole symbol would do worse.

    Reflected kernels are taken to be symmetric.
    """
    whole = spectra.spectrum_of(part)
    has_whole = whole is not None and spectra.basis_for(part, [whole], dtype) is not None
    if whole and has_whole and whole.is_diagonal:
        return None
    found = [(term, _as_update(term)) for term in terms(part)]
    updates, rest = [x for _, x in found if x], [term for term, x in found if x is None]
    base = spectra.spectrum_of(total(part.shape, rest))
    if not (updates and rest and base and base.is_diagonal):
        return None
    basis = spectra.basis_for(part, [base, *(x for update in updates for x in update[:2])], dtype)
    if basis is None:
        return None
    rank = len(basis.grid)
    all_steps = {x.comb.steps[-rank:] if x.comb else (1,) * rank for x in updates}
    if len(all_steps) > 1:
        return None
    (steps,) = all_steps

    pairs = (_thin_pair(update, basis, steps, dtype) for update in updates)
    u, w = (stacked(1, *map(Symbol, side)).values for side in zip(*pairs, strict=True))
    if u.shape[1] >= len(u) or (has_whole and u.shape[1] > 1 and len(u) <= FEW_CHANNELS):
        return None
    b = spectra.evaluated(base, basis, dtype).values[:, 0]
    if len(b) > 1 or any(b.shape[axis] > 1 for axis in aliases.strided_axes(steps)):
        channels = len(u) // math.prod(steps)
        b = aliases.grouped(jnp.broadcast_to(b, (channels, *b.shape[1:])), basis, steps)
    return Thin(part.shape, basis, steps, b, u, w)


class _Pivoted(NamedTuple):
    """An update of rank one, in which the least element of the diagonal is never divided by.

    That one may be zero. The others are no less than the matrix's least singular value, so
    dividing by them loses no more than a dense solve does.
    """

    is_pivot: jax.Array
    reciprocals: jax.Array  # of the diagonal, with zero at the pivot
    b: jax.Array  # at the pivot, as the next two are
    u: jax.Array
    w: jax.Array
    others: jax.Array  # the determinant without the pivot's row and column, over their diagonal

    @classmethod
    def of(cls, b: jax.Array, u: jax.Array, w: jax.Array) -> _Pivoted:
        channels = jnp.arange(len(b)).reshape(-1, *[1] * (b.ndim - 1))
        is_pivot = channels == abs(b).argmin(0)
        reciprocals = jnp.where(is_pivot, 0, 1 / jnp.where(is_pivot, 1, b))
        at_pivot = (jnp.where(is_pivot, x, 0).sum(0) for x in (b, u, w))
        return cls(is_pivot, reciprocals, *at_pivot, 1 + (w * reciprocals * u).sum(0))  # type: ignore[call-arg, arg-type]

    @property
    def determinant(self) -> jax.Array:
        """Over the rest of the diagonal."""
        return self.b * self.others + self.u * self.w


def _of_rank_one(thin: Thin) -> tuple[jax.Array, ...]:
    b, u, w = thin.b, thin.u[:, 0], thin.w[:, 0]
    if thin.is_shifted:  # Sherman and Morrison's formula
        return 1 / b, -(u * (1 / b))[:, None], (w * (1 / (b + (w * u).sum(0))))[:, None]
    pivot = _Pivoted.of(b, u, w)
    weights, scale = w * pivot.reciprocals, 1 / pivot.determinant
    # The two unknowns that remain are w @ x and the pivot's element of x.
    of_product = (pivot.b * weights + pivot.w * pivot.is_pivot) * scale
    of_element = (pivot.others * pivot.is_pivot - pivot.u * weights) * scale
    left = jnp.broadcast_arrays(-u * pivot.reciprocals, pivot.is_pivot)
    return pivot.reciprocals, jnp.stack(left, 1), jnp.stack([of_product, of_element], 1)


def _shifted_gram(shift: jax.Array, w: jax.Array, u: jax.Array) -> jax.Array:
    """``shift * I + w @ u`` at each frequency."""
    small = Symbol(w.swapaxes(0, 1)).times(Symbol(u))
    return small.plus(Symbol(shift[None], u.shape[1])).values


def _by_woodbury(thin: Thin) -> tuple[jax.Array, ...]:
    reciprocals = 1 / without_zeros(thin.b)
    u, w = (x * reciprocals[:, None] for x in (thin.u, thin.w))
    inverses = transforms.inverted(_shifted_gram(jnp.ones_like(thin.b[:1]), w, thin.u))
    return reciprocals, -Symbol(u).times(Symbol(inverses)).values, w


def inverse(thin: Thin) -> Part:
    """For a rank of one. It is as accurate as a dense solve."""
    return _filtering(thin.shape, thin.basis, thin.steps, *_of_rank_one(thin))


def guess(thin: Thin) -> Part:
    """For any rank. It is finite if the diagonal is singular, and may cancel badly."""
    return _filtering(thin.shape, thin.basis, thin.steps, *_by_woodbury(thin))


def has_slogdet(thin: Thin) -> bool:
    return thin.rank == 1 or thin.is_shifted


def slogdet(thin: Thin) -> Slogdet:
    """The product of the determinants at each frequency of the coarse grid."""
    basis, (count, rank) = aliases.coarse(thin.basis, thin.steps), thin.u.shape[:2]
    if thin.is_shifted:  # det(b + u @ w) = b ** (count - rank) * det(b + w @ u)
        shifted = _shifted_gram(thin.b, thin.w, thin.u)
        of_diagonal = transforms.slogdet(thin.b[None], basis)
        powers = [(of_diagonal, count - rank), (transforms.slogdet(shifted, basis), 1)]
        return determinants.product(powers)
    pivot = _Pivoted.of(thin.b, thin.u[:, 0], thin.w[:, 0])
    factors = jnp.where(pivot.is_pivot, pivot.determinant, thin.b)
    return transforms.over_frequencies(
        determinants.unit(factors).prod(0), jnp.log(abs(factors)).sum(0), basis
    )
