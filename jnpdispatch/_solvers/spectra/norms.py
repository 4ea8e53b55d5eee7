"""The norms of a map that form no matrix: the greatest singular value, and Frobenius's."""

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import extend
from jnpdispatch.containers.linear import diagonals, parts, spectra
from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.extend import Call, accumulator

from ..vectors import MOST_STEPS, magnitude, norm
from . import singular
from .pencils import Limits, Request

_THIN = 16  # rows or columns. The dense form is then no larger than a loop's basis.


def _by_symbol(a: LinearMap) -> jax.Array | None:
    """At each frequency the map must be a row or a column, or its Gram matrix a number."""
    found = spectra.symbol_of(a._simplified(), a.dtype)
    if found and 1 in found[0].shape[:2]:
        return norm(lax.collapse(found[0], 0, 2)).max()
    gain = magnitude(lax.stop_gradient(a._times(probe(a.shape[1], a.dtype))))
    scaled = a / gain  # so that its squares are in range
    found = spectra.symbol_of((scaled.H @ scaled)._simplified(), a.dtype)
    if found and len(found[0]) == 1:
        return gain * jnp.sqrt(abs(found[0]).max())
    return None


def _spectral(a: LinearMap) -> jax.Array:
    if min(a.shape) <= _THIN:
        return jnp.linalg.norm(a._part.dense(a.dtype), 2)  # type: ignore[no-any-return]
    if (found := _by_symbol(a)) is not None:
        return found
    request = Request("np.linalg.norm", k=1, which="LM", return_eigenvectors=False)
    limits = Limits(tol=0.0, maxiter=min(10 * min(a.shape), MOST_STEPS))
    return singular.solve(request, a, probe(min(a.shape), a.dtype), limits)[0]


def _frobenius(a: LinearMap) -> jax.Array | None:
    squares = diagonals.diagonal(a.H @ a)
    return None if squares is None else jnp.sqrt(squares.real.sum())


@extend.rule(
    LinearMap,
    "linalg.norm",
    "linalg.matrix_norm",
    note="of order 2 is by a transform or by Lanczos's method, and Frobenius's from a diagonal.",
)
def matrix_norm(call: Call) -> jax.Array:
    (a,), result, order = call.operands, call.abstract(), call.options.ord
    is_of_matrix = call.name == "linalg.matrix_norm" or len(call.options.all_axes(2)) == 2
    if not is_of_matrix or order not in (2, None, "fro") or parts.lacks_adjoint(a._part):
        return NotImplemented  # type: ignore[no-any-return]
    wide = flat(a._part, jnp.dtype(accumulator(a.dtype)))
    found = compiled(_spectral if order == 2 else _frobenius, wide)
    return NotImplemented if found is None else found.reshape(result.shape).astype(result.dtype)  # type: ignore[no-any-return]
