"""The preconditioner that normal equations get with no hint from the user.

It is the inverse of a near matrix that a transform makes diagonal, or else that of the diagonal.
The values decide which, while the program runs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear import diagonals, spectra, stencils
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.parts import Part

from .. import meshes
from ..batches import batch_max
from ..scaling import ScaledSystem
from ..structured import normal, thin_symbols, transforms
from ..vectors import Linear

_SHORT_ROW = 9  # entries. The diagonal of such a stencil takes a few quick products.
# A step with a transform then takes as long as ten without, and so must save as many.
_LEAST_CONDITION = 100


class _Guess(NamedTuple):
    inverse: Part
    condition: jax.Array | float  # of the near matrix


def _by_transform(part: Part, dtype: jnp.dtype) -> _Guess | None:
    for near in normal.nearest(part, dtype):
        if thin := thin_symbols.of(near, dtype):
            return _Guess(thin_symbols.guess(thin), jnp.inf)
        if found := spectra.symbol_if_symmetric(near, dtype):
            symbol, basis = found
            if len(symbol) > 1:
                return _Guess(transforms.inverse(symbol, basis, is_guess=True), jnp.inf)
            sizes = abs(symbol)
            inverse = transforms.inverse(sizes, basis, is_guess=True)
            return _Guess(inverse, sizes.max() / sizes.min())
    return None


def _quick_diagonal(part: Part, dtype: jnp.dtype) -> jax.Array | None:
    found = stencils.row_length(part)
    is_quick = found is not None and found[0] <= max(_SHORT_ROW, 3 ** found[1])
    return diagonals.diagonal(flat(part, dtype)) if is_quick else None


def preconditioner(part: Part, system: ScaledSystem) -> Linear:
    """For a simplified part that ``normal.is_normal``, once it has been scaled as ``system``."""
    dtype = system.given_b.dtype
    guess, diagonal = _by_transform(part, dtype), _quick_diagonal(part, dtype)
    if diagonal is None:
        weights, is_poor = system.balancing(), ~system.has_even_rows()
    else:
        weights = jnp.where(diagonal == 0, 1, system.gain / abs(diagonal))
        is_poor = ~system.has_even_rows() | (guess is None or guess.condition < _LEAST_CONDITION)

    def by_weights(r: jax.Array) -> jax.Array:
        return weights * r

    if guess is None:
        return by_weights
    inverse, is_skipped = flat(guess.inverse, dtype), batch_max(is_poor)
    return lambda r: meshes.cond(
        is_skipped, by_weights, lambda r: inverse._times(r * system.gain), r
    )
