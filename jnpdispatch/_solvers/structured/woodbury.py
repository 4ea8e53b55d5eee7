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

from ..direct import dense, determinants
from ..direct.determinants import Slogdet
from ..inverses import stored
from ..vectors import epsilon, matmul, nan_unless, norm, squares

_LOW_RANK = 32  # for factors that must first be made dense
_MOST_DOUBT = 4  # times the error that a dense factorisation would make


class Update(NamedTuple):
    u: Part
    w: Part


def as_update(term: Term) -> Update | None:
    """A term as ``U @ W``, if it is a thin product. It is cut where it is thinnest."""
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
    correction = parts.product(stored(-solved), dense.LU.of(small), stored(w))
    corrected = parts.Sum(of_base.shape, (parts.identity(len(u)), correction))
    return parts.product(corrected, of_base), solved, small


def guess(of_base: Part, updates: Sequence[Update], dtype: jnp.dtype) -> Part:
    """The inverse, from that of ``B``. It cancels badly where ``B`` is the worse conditioned."""
    of_base, updates = lax.stop_gradient((of_base, updates))
    return _formula(of_base, *_thin_factors(updates, dtype))[0]


def slogdet(
    part: Part, of_base: Part, base: Slogdet, updates: Sequence[Update], dtype: jnp.dtype
) -> Slogdet:
    """By the determinant lemma, or NaN where cancellation would cost more than a dense one loses.

    Args:
      part: the whole matrix.
      of_base: the inverse of ``B``.
      base: the determinant of ``B``.
      updates: what is added to it.
      dtype: that of the matrix.
    """
    u, w = _thin_factors(updates, jnp.dtype(accumulator(dtype)))
    inverse, solved, small = _formula(of_base, u, w)
    of_small = dense.slogdet(small)
    found = determinants.product([(base, 1), (of_small, 1)])

    part, inverse, of_base, solved, small, w = lax.stop_gradient(
        (part, inverse, of_base, solved, small, w)
    )
    first, second = (probe(len(u), u.dtype, seed) for seed in (0, 1))
    solution = inverse.times(first)
    has_digits = norm(of_base.times(first)) <= epsilon(u.dtype) ** -0.5 * norm(solution)
    # Both are in units of the precision. The noise is what rounding the entries would cause.
    roundings = jnp.sqrt(matmul(squares(w), squares(solved)) + squares(small))
    doubt = norm((dense.LU.of(small).dense(small.dtype).T * roundings).ravel())
    doubt += abs(base.logabsdet) + abs(of_small.logabsdet)
    noise = 3 * norm(part.times(second) * solution) + abs(found.logabsdet)
    is_sound = has_digits & (doubt <= _MOST_DOUBT * noise) & jnp.isfinite(found.logabsdet)
    return nan_unless(is_sound, found)
