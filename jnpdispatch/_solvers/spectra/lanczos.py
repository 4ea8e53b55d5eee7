"""A few eigenpairs of a Hermitian operator, by Lanczos's method with thick restarts.

One Krylov space holds only one vector for each eigenvalue. So the pairs that a round finds are
locked, and a further round looks beside them, from a new start, until one finds nothing better.
At an end of the spectrum, ``completeness.py`` can usually show for less that none would.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear.probing import probe

from .. import meshes
from ..iterative.bases import components
from ..vectors import epsilon, is_finite, matmul, over, same
from . import arnoldi, completeness
from .arnoldi import Basis, Operator

# A round may end once its best value's residual is this small beside its way to the locked ones.
_DECISIVE = 0.03


class Search(NamedTuple):
    """For ``k`` pairs, chosen as SciPy's ``which`` says.

    An operator is graded if its products are accurate beside their own size once the largest
    pairs are removed, as an inverse's are. Its small values are then left to later rounds.
    """

    k: int
    which: str
    ncv: int | None = None
    is_graded: bool = False


class Pairs(NamedTuple):
    """The vectors are rows."""

    values: jax.Array
    vectors: jax.Array
    is_found: jax.Array


def preference(which: str, values: jax.Array, is_real: jax.Array) -> jax.Array:
    """The positions of the values, best first."""
    if which == "BE":
        above = jnp.argsort(jnp.argsort(jnp.where(is_real, -values, jnp.inf)))
        keys = jnp.minimum(2 * above, 2 * (is_real.sum() - above) - 1)
    else:
        keys = {"LM": -abs(values), "SM": abs(values), "LA": -values, "SA": values}[which]
    return jnp.argsort(jnp.where(is_real, keys, jnp.inf), stable=True)


class _Round(NamedTuple):
    basis: Basis
    is_wanted: jax.Array  # for each of the basis's first k rows
    is_accurate: jax.Array  # all that are wanted
    is_over: jax.Array
    cycles: jax.Array | int = 0


def _tolerances(search: Search, values: jax.Array, scales: jax.Array, tol: jax.Array) -> jax.Array:
    """``scales`` are the largest values of this round, and of all rounds."""
    eps = epsilon(values.dtype)
    noise = eps * jnp.maximum(scales[0], scales[1] * (eps if search.is_graded else 1))
    return jnp.maximum(tol * abs(values), noise)


def _round(
    search: Search,
    operator: Operator,
    locked: Pairs,
    start: jax.Array,
    seed: jax.Array,
    tol: jax.Array,
    most: jax.Array,
) -> _Round:
    k, (width, kept) = search.k, arnoldi.widths(len(start), search.k, search.ncv)
    measure = abs if search.which in ("LM", "SM") else jnp.positive

    def cycle(now: _Round) -> _Round:
        basis = arnoldi.filled(operator, now.basis, seed + now.cycles)
        projected = arnoldi.decoupled(basis, basis.projected[:-1])
        values, turn = jnp.linalg.eigh(projected, UPLO="L", symmetrize_input=False)
        is_alive = arnoldi.are_alive(basis, turn)
        values = jnp.where(is_alive, values, 0)
        largest = abs(values).max()
        known = jnp.append(locked.values, values), jnp.append(locked.is_found, is_alive)
        ranks = jnp.argsort(preference(search.which, *known))[k:]
        order = jnp.argsort(ranks)[:kept]
        values, turn, is_alive = values[order], turn[:, order], is_alive[order]
        is_wanted = is_alive & (ranks[order] < k)
        if search.is_graded and search.which == "LM":
            is_wanted &= abs(values) >= epsilon(values.dtype) ** 0.25 * largest
        residuals = abs(basis.projected[-1, -1] * turn[-1])
        scales = jnp.stack([largest, abs(locked.values).max()])
        is_accurate = residuals <= _tolerances(search, values, scales, tol)
        ways = abs(measure(values)[:, None] - measure(locked.values)).min(1)
        is_decided = (is_accurate | (residuals <= _DECISIVE * ways))[: 1 + (search.which == "BE")]
        are_accurate = (is_accurate | ~is_wanted).all() & is_finite(projected)
        is_over = (are_accurate & (is_wanted.any() | is_decided.all())) | ~is_finite(projected)
        basis = arnoldi.restarted(basis, turn, jnp.diag(values), is_alive)
        return _Round(basis, is_wanted[:k], are_accurate, is_over, now.cycles + 1)

    no = jnp.array(False)
    first = _Round(arnoldi.started(operator, start, width), jnp.zeros(k, bool), no, no)
    return meshes.while_loop(lambda now: ~now.is_over & (now.cycles < most), cycle, first)


def _beside(operator: Operator, locked: Pairs) -> Operator:
    def deflate(w: jax.Array) -> jax.Array:
        return w - matmul(components(locked.vectors, operator.weigh(w)), locked.vectors)

    return operator._replace(deflate=deflate)


def _is_complete(
    search: Search,
    operator: Operator,
    found: Pairs,
    margins: jax.Array,
    seed: jax.Array,
    most_steps: jax.Array,
) -> jax.Array:
    """Whether no better value has a copy that was missed. One of the last value would not count."""
    sides = {"LA": (1,), "SA": (-1,), "LM": (1, -1)}[search.which]
    merits = abs(found.values) if search.which == "LM" else sides[0] * found.values
    next_best = jnp.where(merits > merits[-1] + margins, merits, jnp.inf).min()
    bounds = jnp.asarray(sides, merits.dtype) * (0.9 * next_best + 0.1 * merits[-1])
    start = probe(found.vectors.shape[1], found.vectors.dtype, seed)
    most_steps = jnp.where(jnp.isfinite(next_best), most_steps, 0)
    is_shown = completeness.has_none_beyond(
        _beside(operator, found), start, bounds, sides, most_steps
    )
    return is_shown | jnp.isinf(next_best)


def eigenpairs(
    search: Search, operator: Operator, start: jax.Array, tol: jax.Array, most_cycles: jax.Array
) -> Pairs:
    """Best first. The operator has been scaled to a size near one."""
    k, (width, kept) = search.k, arnoldi.widths(len(start), search.k, search.ncv)

    def one_round(state: tuple[Pairs, jax.Array, jax.Array]) -> tuple[Pairs, jax.Array, jax.Array]:
        locked, number, _ = state
        deflate, seed = _beside(operator, locked).deflate, 7919 * (number + 1)
        beside = operator._replace(deflate=lambda w: meshes.cond(number > 0, deflate, same, w))
        first = jnp.where(number == 0, start, probe(len(start), start.dtype, seed))
        basis, is_wanted, is_accurate, _, cycles = _round(
            search, beside, locked, first, seed, tol, most_cycles
        )
        values, vectors = jnp.diagonal(basis.projected)[:k], basis.vectors[:k]
        if search.is_graded:  # one more product, for free, removes what a singular M cannot see
            shares = over(basis.projected[kept, :k], values)
            vectors += jnp.where(abs(shares) < 0.01, shares, 0)[:, None] * basis.vectors[kept]
        both = Pairs(*map(jnp.concatenate, zip(locked, (values, vectors, is_wanted), strict=True)))
        chosen = preference(search.which, both.values, both.is_found)[:k]
        is_found = both.is_found[chosen] & is_accurate
        new = Pairs(
            both.values[chosen] * is_found, both.vectors[chosen] * is_found[:, None], is_found
        )
        scales = jnp.stack([abs(values).max(), abs(new.values).max()])
        margins = 16 * _tolerances(search, new.values, scales, tol)
        is_same = (abs(new.values - locked.values) <= margins) & locked.is_found
        goes_on = ~is_same.all() & is_wanted.any() & is_accurate & (k > 1) & (number <= 2 * k)
        if k > 1 and search.which in ("LA", "SA", "LM"):
            steps = jnp.where(goes_on & is_found.all(), 2 * width * cycles, 0)
            goes_on &= ~(
                is_found.all() & _is_complete(search, operator, new, margins, seed - 1, steps)
            )
        return new, number + 1, goes_on

    none = Pairs(
        jnp.zeros(k, start.real.dtype), jnp.zeros((k, len(start)), start.dtype), jnp.zeros(k, bool)
    )
    return meshes.while_loop(
        lambda state: state[2], one_round, (none, jnp.zeros((), int), jnp.array(True))
    )[0]
