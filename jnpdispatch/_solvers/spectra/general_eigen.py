"""A few eigenpairs of any pencil: by ARPACK for stored entries, and else by a loop."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from numpy.typing import NDArray

from jnpdispatch._callback import call_host
from jnpdispatch.containers.linear.stored import stored_matrix
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .. import derivatives, judge, meshes
from ..meshes import staying_split
from ..vectors import epsilon, is_finite, magnitude, matmul, nan_unless, norm, normalised
from . import arnoldi, arpack, pencils
from .pencils import Limits, Pencil, Request

Pairs = tuple[jax.Array, jax.Array]
Arguments = tuple[Pencil, jax.Array, Limits]


def _is_stored(pencil: Pencil) -> bool:
    matrices = [stored_matrix(x) for x in (pencil.a, pencil.m) if x is not None]
    are_listed = all(is_any_sparse(x) or isinstance(x, jax.Array) for x in matrices)
    return are_listed and pencil.inverse is None


def _by_arpack(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs:
    size, dtype = len(start), jnp.result_type(start, 1j)
    k = size if request.k >= size - 1 else request.k  # SciPy then gives all of a dense matrix's
    like = jax.ShapeDtypeStruct((k,), dtype), jax.ShapeDtypeStruct((size, k), dtype)
    matrices = [x for x in (pencil.a, pencil.m) if x is not None]
    builders, entries = zip(*(arpack.parcel(stored_matrix(x)) for x in matrices), strict=True)

    def run(
        entries: list[list[NDArray]], sigma: NDArray | None, start: NDArray, limits: Limits
    ) -> tuple[NDArray, NDArray]:
        a, *m = (build(*arrays) for build, arrays in zip(builders, entries, strict=True))
        shift = None if sigma is None else sigma.item()
        found = arpack.eigenpairs(request, a, m[0] if m else None, shift, start, limits)
        return found or (numpy.full(k, numpy.nan), numpy.full((size, k), numpy.nan))

    return call_host(run, like, entries, pencil.sigma, start, limits)  # type: ignore[no-any-return]


class _Progress(NamedTuple):
    basis: arnoldi.Basis
    combinations: jax.Array  # of the basis's first rows, one for each pair
    is_accurate: jax.Array
    cycles: jax.Array | int = 0


def _by_loop(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs:
    """Arnoldi's method, restarted with the space of the best Ritz vectors."""
    is_real = not jnp.iscomplexobj(start) and not jnp.iscomplexobj(
        pencil.sigma if pencil.sigma is not None else 0
    )
    start = (start / magnitude(start)).astype(jnp.result_type(start, 1j))
    times, _ = normalised(pencil.operator("normal").times, start)
    operator, k, eps = arnoldi.Operator(times, is_hermitian=False), request.k, epsilon(start.dtype)
    width, kept = arnoldi.widths(len(start), k, request.ncv)

    def cycle(now: _Progress) -> _Progress:
        basis = arnoldi.filled(operator, now.basis, jnp.asarray(now.cycles + 1))
        projected = basis.projected[:-1]
        values, turn = jnp.linalg.eig(jnp.nan_to_num(arnoldi.decoupled(basis, projected)))
        imaginary = abs(values.imag) if is_real else values.imag
        keys = {"M": abs(values), "R": values.real, "I": imaginary}[request.which[1]]
        is_alive = arnoldi.are_alive(basis, turn)
        order = jnp.argsort(
            jnp.where(is_alive, -keys if request.which[0] == "L" else keys, jnp.inf)
        )
        noise = eps * jnp.where(is_alive, abs(values), 0).max()
        values, turn = values[order[:k]], turn[:, order[:kept]]
        residuals = abs(basis.projected[-1, -1] * turn[-1, :k])
        is_accurate = (residuals <= jnp.maximum(limits.tol * abs(values), noise)).all()
        space, triangle = jnp.linalg.qr(turn)
        projected = matmul(space.conj().T, matmul(projected, space))
        basis = arnoldi.restarted(basis, space, projected, is_alive[order[:kept]])
        return _Progress(basis, triangle[:k, :k], is_accurate, now.cycles + 1)

    def goes_on(now: _Progress) -> jax.Array:
        return (
            ~now.is_accurate
            & (now.cycles < jnp.asarray(limits.maxiter))
            & is_finite(now.basis.projected)
        )

    first = _Progress(
        arnoldi.started(operator, start, width), jnp.eye(k, dtype=start.dtype), jnp.array(False)
    )
    end = meshes.while_loop(goes_on, cycle, first)
    v = matmul(end.basis.vectors[:k].T, end.combinations)
    w, tolerance = pencil.quotients(v), pencils.tolerance(limits.tol, pencil.inverse is not None)
    is_sound = end.is_accurate & judge.are_eigenpairs(pencil.a._times, pencil.mass, w, v, tolerance)
    order = pencils.order(request, pencil.sigma is not None, w)
    v = v * pencils.signs(v) if request.fixes_signs else v
    return nan_unless(is_sound, (w[order], v[:, order]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pairs(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs:
    return (_by_arpack if _is_stored(pencil) else _by_loop)(request, pencil, start, limits)


def _left_vectors(request: Request, arguments: Arguments, v: jax.Array) -> jax.Array:
    """Those with ``left.T @ M @ v = I``, or NaN where an eigenvalue is defective."""
    (pencil, start, limits), (size, k) = arguments, v.shape
    mv, eps = pencil.mass(v), epsilon(v.dtype)
    candidates = jnp.eye(size, dtype=v.dtype) if k >= size - 1 else None
    if candidates is None:
        a, m, inverse = (None if x is None else x.T for x in (pencil.a, pencil.m, pencil.inverse))
        # A few more, since values that tie for the last place may be chosen differently.
        ncv = request.ncv and min(request.ncv + 4, size)
        wider = dataclasses.replace(request, k=min(k + 2, size - 2), ncv=ncv)
        candidates = _pairs(wider, Pencil(a, m, pencil.sigma, inverse), start, limits)[1]  # type: ignore[arg-type]
        if not jnp.iscomplexobj(start):  # nor need a conjugate pair be whole
            candidates = jnp.hstack([candidates, candidates.conj()])
    # Those of other eigenvalues are orthogonal to v, so they get no weight.
    left = matmul(candidates, jnp.linalg.pinv(matmul(candidates.T, mv), rtol=0).T)
    most = min(1e5, 0.01 / eps) if _is_stored(pencil) else eps ** (-1 / 3)  # ARPACK has doubles
    is_sound = (norm(left) * norm(mv) < most) & (abs((left * mv).sum(0) - 1) < 0.01)
    return jnp.where(is_sound, left, jnp.nan)


def _derivative(request: Request, primals: Arguments, tangents: Arguments) -> tuple[Pairs, Pairs]:
    fixed = derivatives.first_order(primals, request.who)
    w, v = _pairs(request, *fixed)
    left = _left_vectors(request, fixed, v)
    message = (
        f"{request.who}: an eigenvalue has no derivative, since it is defective or nearly so, or "
        "its left vector was not found. Ask for others, or for a larger k."
    )
    left = derivatives.unless(jnp.isnan(left).any() & is_finite(w), left, message)
    change = derivatives.change(lambda p: p.a._times(v) - w * p.mass(v), primals[0], tangents[0])
    dw = (left * change).sum(0)
    message = f"{request.who}: the vectors have no derivative. For a Hermitian matrix, use eigsh."
    return (w, v), (dw, derivatives.lacking(v, dw, message))


_pairs.defjvp(_derivative, symbolic_zeros=True)


def solve(request: Request, pencil: Pencil, start: jax.Array, limits: Limits) -> Pairs | jax.Array:
    """The values, with the vectors as columns if they are wanted. They are NaN if it fails."""
    found = staying_split(start.shape, _pairs, request, pencil, start, limits)
    return found if request.return_eigenvectors else found[0]
