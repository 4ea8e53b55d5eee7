"""A matrix that has a route, plus one of low rank: ``B + U @ W``."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.parts import Part, Product
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.simplify import Term
from jnpdispatch.extend import accumulator

from . import determinants
from .determinants import Slogdet
from .inverses import LU, Checked, stored
from .vectors import epsilon, matmul, nan_unless, norm

_LOW_RANK = 32  # for factors that must first be made dense
_DENSE_DETERMINANT = 512  # rows, up to which it costs little and needs no invertible B


class Update(NamedTuple):
    u: Part
    w: Part


def as_update(term: Term) -> Update | None:
    """A product, cut where it is thinnest."""
    factors, size = term.core.children(), term.core.shape[0]
    if not isinstance(term.core, Product):
        return None
    rank, cut = min((factor.shape[0], i) for i, factor in enumerate(factors) if i)
    is_stored = any(parts.is_stored_densely(x) and size in x.shape for x in factors)
    if not 0 < rank < size or not (is_stored or rank <= min(_LOW_RANK, size // 2)):
        return None
    return Update(
        Term(term.scale, parts.product(*factors[:cut])).part(), parts.product(*factors[cut:])
    )


def _thin_factors(updates: Sequence[Update], dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    columns = [(u.dense(dtype), w.transposed().dense(dtype)) for u, w in updates]
    u, v = (jnp.concatenate(side, 1) for side in zip(*columns, strict=True))
    return u, v.T


def _formula(of_base: Part, u: jax.Array, w: jax.Array) -> tuple[Part, jax.Array, jax.Array]:
    """The inverse, with ``inv(B) @ U`` and the small matrix ``I + W @ inv(B) @ U``."""
    solved = of_base.times(u)
    small = jnp.eye(len(w), dtype=w.dtype) + matmul(w, solved)
    correction = parts.product(stored(-solved), LU.of(small), stored(w))
    corrected = parts.Sum(of_base.shape, (parts.identity(len(u)), correction))
    return parts.product(corrected, of_base), solved, small


def inverse(part: Part, of_base: Part, updates: Sequence[Update], dtype: jnp.dtype) -> Part:
    """The formula cancels badly where ``B`` is worse conditioned than the sum, so it is checked."""
    fixed, of_base, updates = lax.stop_gradient((part, of_base, updates))
    sample = fixed.times(probe(part.shape[0], dtype))
    gain = norm(fixed.times(sample / norm(sample)))
    return Checked(part.shape, part, _formula(of_base, *_thin_factors(updates, dtype))[0], gain)


def slogdet(
    part: Part, of_base: Part, base: Slogdet, updates: Sequence[Update], dtype: jnp.dtype
) -> Slogdet:
    """By the determinant lemma, or NaN where cancellation would cost half the digits."""
    if part.shape[0] <= _DENSE_DETERMINANT:
        return Slogdet(*jnp.linalg.slogdet(part.dense(accumulator(dtype))))
    u, w = _thin_factors(updates, jnp.dtype(accumulator(dtype)))
    whole, solved, small = _formula(of_base, u, w)
    found = determinants.product([(base, 1), (Slogdet(*jnp.linalg.slogdet(small)), 1)])
    whole, of_base, solved, small, w = lax.stop_gradient((whole, of_base, solved, small, w))
    sample, most = probe(len(u), u.dtype), epsilon(u.dtype) ** -0.5
    growth = (abs(jnp.linalg.inv(small)).T * matmul(abs(w), abs(solved))).sum()
    is_sound = norm(of_base.times(sample)) <= most * norm(whole.times(sample))
    return nan_unless(is_sound & (growth <= most * (1 + abs(found.logabsdet))), found)
