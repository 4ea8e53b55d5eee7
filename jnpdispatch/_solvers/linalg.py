"""The functions of ``np.linalg`` for a map. ``routes`` chooses how each is answered."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.containers.linear.conversion import as_map
from jnpdispatch.containers.linear.map import LinearMap, compiled, inexact
from jnpdispatch.containers.linear.parts import Matrix, within_limits
from jnpdispatch.containers.linear.spaces import Vector, dense, has_blocks, result_space
from jnpdispatch.containers.linear.spectra import symbol_of
from jnpdispatch.containers.sparse.linalg.determinant import DENSE_UP_TO
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import inverses, routes, separable
from .determinants import Slogdet
from .vectors import nan_unless

_DENSE_EIGENVALUES = 512  # rows, up to which a product of Kronecker factors needs no assumption
rule = functools.partial(extend.rule, LinearMap)


def _explaining(find: Callable[[LinearMap], routes.Route | None]) -> Callable[[Call], str | None]:
    def explain(call: Call) -> str | None:
        a, found = call.operands[0], []
        if not isinstance(a, LinearMap) or a.shape[0] != a.shape[1]:
            return None
        jax.eval_shape(lambda a: found.append(find(a)), a)  # so that nothing is computed
        return f"by {found[0].name}" if found[0] else "it has no route, so it is made dense"

    return explain


def _check_square(a: LinearMap, who: str) -> None:
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"{who}: {a!r} is not square. For least squares, use lsmr.")


def _solve(a: LinearMap, b: jax.Array) -> jax.Array:
    b = b.astype(inexact(a.dtype, b.dtype))
    return routes.inverse(a._with(dtype=inexact(a.dtype, jnp.finfo(b.dtype).dtype)))._times(b)


@rule(
    "linalg.solve",
    note="goes by the map's structure, and else by a checked loop.",
    explain=_explaining(routes.for_solve),
)
def solve(call: Call) -> Vector:
    (a, b), who = call.operands, str(call)
    if not isinstance(a, LinearMap):
        return NotImplemented
    _check_square(a, who)
    outputs, inputs, *_ = a._outline
    if space := result_space(outputs, inputs, b, who):
        return space.shaped(compiled(_solve, a, outputs.flat(b, who)), b)
    if has_blocks(b) or np.ndim(b) != 2 or np.shape(b)[0] != outputs.size:
        raise call.error(
            f"{a!r} needs a b of shape {outputs}, or {outputs.size} elements as a vector or as "
            f"columns, and not the shape {np.shape(b)}. For a batch, use jax.vmap.",
            ValueError,
        )
    return compiled(_solve, a, jnp.asarray(dense(b, who)))


def inv(A: Matrix) -> LinearMap:
    """The inverse of a square matrix of any type, as a map whose products are solves.

    The set-up of ``np.linalg.solve`` is done here, once, so this is what a loop should hold.
    """
    a = as_map(A, "np.lazy.inv")
    _check_square(a, "np.lazy.inv")
    found = compiled(routes.inverse, a)
    within_limits(found._part, "np.lazy.inv")
    for part in found._part.within():
        if isinstance(part, inverses.Factorised):
            part.matrix._factorised()  # a program keeps only its latest factors
    return found


@rule("linalg.inv", note="is ``np.lazy.inv``.", explain=_explaining(routes.for_solve))
def _inv(call: Call) -> LinearMap:
    _check_square(call.operands[0], str(call))
    return inv(call.operands[0])


def _slogdet(a: LinearMap) -> Slogdet | None:
    if (route := routes.for_slogdet(a)) is None:
        return None
    sign, logabsdet = route.slogdet()
    return Slogdet(sign.astype(a.dtype), logabsdet.astype(jnp.finfo(a.dtype).dtype))


def _det(a: LinearMap) -> jax.Array | None:
    if a.shape[0] > DENSE_UP_TO:
        found = _slogdet(a)
        return None if found is None else found.sign * jnp.exp(found.logabsdet)
    if routes.for_slogdet(a) is None:
        return None
    # JAX's has a gradient at a singular matrix.
    return jnp.linalg.det(a._part.dense(extend.accumulator(a.dtype))).astype(a.dtype)  # type: ignore[no-any-return]


@rule(
    "linalg.slogdet",
    "linalg.det",
    note="goes by the map's structure, if it has one.",
    explain=_explaining(routes.for_slogdet),
)
def slogdet(call: Call) -> jax.Array | tuple[jax.Array, jax.Array]:
    result, is_det = call.abstract(), call.name == "linalg.det"
    found = compiled(_det if is_det else _slogdet, call.operands[0]) if call.uses_only() else None
    if found is None:
        return NotImplemented  # type: ignore[no-any-return]
    return found if is_det else type(result)(*found)  # type: ignore[no-any-return]


def _eigenvalues(a: LinearMap) -> jax.Array | None:
    """Those of the Hermitian part, as ``eigvalsh`` gives by default."""
    part = a._simplified()
    if found := symbol_of(part, jnp.result_type(a.dtype, 1j)):
        symbol, basis = found
        matrices = jnp.moveaxis(symbol, (0, 1), (-2, -1))
        values = matrices[..., 0].real if len(symbol) == 1 else jnp.linalg.eigvalsh(matrices)
        return jnp.sort(jnp.broadcast_to(values, (*basis.grid, len(symbol))), axis=None)
    if not ((factors := separable.separated(part, a.dtype)) and factors.is_small):
        return None
    if max(map(len, factors.layout.groups)) > 1 and a.shape[0] <= _DENSE_EIGENVALUES:
        return jnp.linalg.eigvalsh(part.dense(a.dtype))  # type: ignore[no-any-return]
    values, is_sound = separable.hermitian_eigenvalues(factors)
    return nan_unless(is_sound, jnp.sort(values, axis=None))


@rule("linalg.eigvalsh", note="is in closed form where a transform or Kronecker factors give it.")
def eigvalsh(call: Call) -> jax.Array:
    result = call.abstract()
    if not call.uses_only() or (found := compiled(_eigenvalues, call.operands[0])) is None:
        return NotImplemented  # type: ignore[no-any-return]
    return found.astype(result.dtype)
