"""A few eigenpairs of a Hermitian pencil, and their derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jnpdispatch.containers.linear.map import LinearMap
from jnpdispatch.containers.linear.parts import lacks_adjoint

from .. import derivatives, judge
from ..meshes import staying_split
from ..vectors import dot, magnitude, nan_unless, norm, normalised, same
from . import eigenvectors, lanczos, pencils
from .arnoldi import Operator
from .pencils import Limits, Pencil, Request

Pairs = tuple[jax.Array, jax.Array]


def _purified(pencil: Pencil, vectors: jax.Array, images: jax.Array) -> jax.Array:
    """Of each vector and its image under the operator, the one with the smaller residual.

    The loop cannot see what a singular ``M`` does not, and one more product removes that.
    """
    before, after = (
        norm(pencil.a._times(v) - pencil.quotients(v) * pencil.mass(v)) for v in (vectors, images)
    )
    return jnp.where(after < before, images, vectors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pairs(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs:
    times, weigh, sigma = pencil.operator(request.mode)
    times, gain = normalised(times, start)
    weigh, mass = (same, 1.0) if weigh is same else normalised(weigh, start)
    is_inverse = pencil.sigma is not None and request.mode == "normal"
    # With a shift, products are dear and few are needed, so a cycle should be short.
    ncv = request.ncv or (None if pencil.sigma is None else max(2 * request.k + 1, 20))
    search = lanczos.Search(request.k, request.which, ncv, is_inverse)
    tol, most = jnp.asarray(limits.tol, gain.dtype), jnp.asarray(limits.maxiter)
    found = lanczos.eigenpairs(search, Operator(times, weigh), start / magnitude(start), tol, most)
    v = found.vectors.T
    if is_inverse and pencil.m is not None:
        v = _purified(pencil, v, times(v) / found.values)
    v /= jnp.sqrt(abs(dot(v, weigh(v))) * mass)
    w = pencil.quotients(v).real
    if is_inverse:  # the factors know a tiny value better than a product does
        w = jnp.where(sigma == 0, 1 / (gain * found.values), w)
    tolerance = pencils.tolerance(tol, pencil.inverse is not None)
    is_sound = found.is_found.all() & judge.are_eigenpairs(
        pencil.a._times, pencil.mass, w, v, tolerance
    )
    order = pencils.order(request, pencil.sigma is not None, w)
    v = v * pencils.signs(v) if request.fixes_signs else v
    return nan_unless(is_sound, (w[order], v[:, order]))


def _change(a: LinearMap | None, moving: LinearMap | None, v: jax.Array) -> jax.Array:
    """``dA @ v``, such that a gradient in the matrix's entries is Hermitian too."""
    if a is None or moving is None:
        return jnp.zeros_like(v)
    if lacks_adjoint(a):
        return derivatives.change(lambda a: a._times(v), a, moving)
    return derivatives.change(lambda a: (a._times(v) + a.H._times(v)) / 2, a, moving)


def _derivative(
    request: Request,
    primals: tuple[Pencil, jax.Array, Limits],
    tangents: tuple[Pencil, jax.Array, Limits],
) -> tuple[Pairs, Pairs]:
    (pencil, *_), (moving, *_), (w, v) = primals, tangents, _pairs(request, *primals)
    dav, dmv, mv = _change(pencil.a, moving.a, v), _change(pencil.m, moving.m, v), pencil.mass(v)
    dw = dot(v, dav - w * dmv).real / dot(v, mv).real
    prepare = None if pencil.sigma is None else lambda: pencil.solver()[0]
    products = pencil.a._times, pencil.mass
    z = eigenvectors.tangents(request.who, products, prepare, w, v, dav - w * dmv - dw * mv)
    # The vectors keep their length, which is measured by A in the buckling mode.
    bv, dbv = (w * mv, dav) if request.mode == "buckling" else (mv, dmv)
    dv = z - (dot(bv, z) + dot(v, dbv) / 2).real / dot(v, bv).real * v
    return (w, v), (dw, dv + pencils.turn(v, dv) * v if request.fixes_signs else dv)


_pairs.defjvp(_derivative, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> jax.Array:
    return _pairs(request, pencil, start, limits)[0]


def _values_derivative(
    request: Request,
    primals: tuple[Pencil, jax.Array, Limits],
    tangents: tuple[Pencil, jax.Array, Limits],
) -> tuple[jax.Array, jax.Array]:
    """It needs no solve, so it holds at repeated values too."""
    (pencil, *_), (moving, *_), (w, v) = primals, tangents, _pairs(request, *primals)
    dav, dmv = _change(pencil.a, moving.a, v), _change(pencil.m, moving.m, v)
    return w, dot(v, dav - w * dmv).real / dot(v, pencil.mass(v)).real


_values.defjvp(_values_derivative, symbolic_zeros=True)


def solve(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs | jax.Array:
    """The values, with the vectors as columns if they are wanted. They are NaN if it fails."""
    if request.return_eigenvectors:
        return staying_split(start.shape, _pairs, request, pencil, start, limits)
    return staying_split(
        start.shape, _values, dataclasses.replace(request, fixes_signs=False), pencil, start, limits
    )
