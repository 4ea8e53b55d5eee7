"""A few singular triplets, from the eigenvectors of ``A.H @ A``, and their derivatives."""

import functools

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear.map import LinearMap

from .. import derivatives, judge
from ..meshes import staying_split
from ..vectors import dot, magnitude, matmul, nan_unless, normalised, same
from . import eigenvectors, lanczos, pencils
from .arnoldi import Operator
from .pencils import Limits, Request

Triplets = tuple[jax.Array, jax.Array, jax.Array]
Arguments = tuple[LinearMap, jax.Array, Limits]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _triplets(request: Request, a: LinearMap, start: jax.Array, limits: Limits) -> Triplets:
    """``u``, ``s`` and ``v``, ascending."""
    is_wide = a.shape[0] < a.shape[1]
    tall = a.H if is_wide else a
    times, gain = normalised(tall._times, start)
    gram = Operator(lambda x: tall.H._times(times(x)) * (1 / gain))
    search = lanczos.Search(request.k, request.which, request.ncv, request.which == "LM")
    tol, most = jnp.asarray(limits.tol, gain.dtype), jnp.asarray(limits.maxiter)
    found = lanczos.eigenpairs(search, gram, start / magnitude(start), tol**2, most)
    basis = jnp.linalg.qr(found.vectors.T)[0]
    u, s, turn = jnp.linalg.svd(times(basis), full_matrices=False)
    u, s, v = u[:, ::-1], gain * s[::-1], matmul(basis, turn.conj().T)[:, ::-1]
    is_sound = found.is_found.all() & judge.are_triplets(tall.H._times, u, s, v, tol)
    u, v = (v, u) if is_wide else (u, v)
    factors = pencils.signs(u) if request.fixes_signs else 1
    return nan_unless(is_sound, (u * factors, s, v * factors))


def _doubled(a: LinearMap, x: jax.Array) -> jax.Array:
    """The triplets are the eigenpairs of ``[[0, A], [A.H, 0]]``."""
    return jnp.concatenate([a._times(x[a.shape[0] :]), a.H._times(x[: a.shape[0]])])


def _derivative(
    request: Request, primals: Arguments, tangents: Arguments
) -> tuple[Triplets, Triplets]:
    a, (u, s, v) = primals[0], _triplets(request, *primals)
    x = jnp.concatenate([u, v])
    change = derivatives.change(lambda a: _doubled(a, x), a, tangents[0])
    ds = dot(x, change).real / 2
    products = functools.partial(_doubled, a), same
    dx = eigenvectors.tangents(request.who, products, None, s, x, change - ds * x)
    dx += pencils.turn(u, dx[: len(u)]) * x if request.fixes_signs else 0
    return (u, s, v), (dx[: len(u)], ds, dx[len(u) :])


_triplets.defjvp(_derivative, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(request: Request, a: LinearMap, start: jax.Array, limits: Limits) -> jax.Array:
    return _triplets(request, a, start, limits)[1]


def _values_derivative(
    request: Request, primals: Arguments, tangents: Arguments
) -> tuple[jax.Array, jax.Array]:
    u, s, v = _triplets(request, *primals)
    return s, dot(u, derivatives.change(lambda a: a._times(v), primals[0], tangents[0])).real


_values.defjvp(_values_derivative, symbolic_zeros=True)


def solve(request: Request, a: LinearMap, start: jax.Array, limits: Limits) -> Triplets | jax.Array:
    """The values, or with the vectors ``u``, ``s`` and ``v``. They are NaN if it fails."""
    if request.return_eigenvectors:
        return staying_split(a.shape, _triplets, request, a, start, limits)
    return staying_split(a.shape, _values, request, a, start, limits)
