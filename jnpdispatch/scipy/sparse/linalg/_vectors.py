"""The derivative of the eigenvectors of a Hermitian pencil, of which only a few are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy
import scipy.sparse
import scipy.sparse.linalg
from jax import lax
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jnpdispatch.containers.sparse.linalg import factors
from jnpdispatch.containers.sparse.pattern import Pattern

from . import _host
from ._derivatives import unless
from ._maps import Map

_norm = numpy.linalg.norm


def shifted_inverse(operators: dict[str, Any], sigma: Any) -> Any:
    """That of ``A - sigma M`` if it was given or both are sparse, by our own ordering."""
    a, m = operators["A"], operators.get("M")
    if "OPinv" in operators or sigma is None:
        return operators.get("OPinv")
    m = scipy.sparse.eye_array(a.shape[0]) if m is None else m
    if not (scipy.sparse.issparse(a) and scipy.sparse.issparse(m)):
        return None
    shifted = (a - sigma * m).tocsr()
    shifted.sum_duplicates()
    pattern = Pattern.of_rows(shifted.indptr, shifted.indices, shifted.shape)
    found = factors.Factors(pattern, shifted.data, factors.Method())
    if found.lu is None:
        raise RuntimeError(f"Factor is exactly singular: sigma={sigma} is an eigenvalue. Move it.")
    return LinearOperator(a.shape, lambda b: found.solve(b.astype(found.dtype)), dtype=found.dtype)


def _minres(product: Callable[[Any], Any], b: Any, rtol: Any) -> Any:
    """A Hermitian system is a symmetric one in the real and imaginary parts."""
    flat = numpy.ascontiguousarray(b).view(b.real.dtype)
    real = LinearOperator(
        (len(flat),) * 2,
        lambda x: product(x.astype(flat.dtype).view(b.dtype)).astype(b.dtype).view(flat.dtype),
        dtype=flat.dtype,
    )
    x, _ = scipy.sparse.linalg.minres(real, flat, rtol=rtol, maxiter=20 * len(flat))
    return x.astype(flat.dtype).view(b.dtype)


class _Deflated:
    """Solves ``(A - w[i] M) z = g`` without the part along vector ``i``, on the host.

    Along the known vectors that is a division. Only the rest needs an iteration.
    """

    def __init__(self, operators: dict[str, Any], sigma: Any, vectors: Any) -> None:
        self._a, self._operators, self._sigma = aslinearoperator(operators["A"]), operators, sigma
        self._m = aslinearoperator(operators.get("M", scipy.sparse.eye_array(len(vectors))))
        self._v, self._mv = vectors, (self._m @ vectors).astype(vectors.dtype)
        gram = vectors.conj().T @ self._mv
        self._dual = numpy.linalg.solve(gram, vectors.conj().T)
        # These quotients have the host's precision, which the program's values may not.
        self._w = ((vectors.conj() * (self._a @ vectors)).sum(0) / gram.diagonal()).real
        sample, self._eps = _host.probe(len(vectors), vectors.dtype), numpy.finfo(vectors.dtype).eps
        self._mass = _norm(self._m @ sample) / _norm(sample)
        self._scale = _norm(self._a @ sample) / _norm(sample) / self._mass or 1.0

    @functools.cached_property
    def _inverse(self) -> Any:
        return shifted_inverse(self._operators, self._sigma)

    def _without_vectors(self, z: Any) -> Any:
        return z - self._v @ (self._dual @ (self._m @ z))

    def _without_images(self, g: Any) -> Any:
        return g - self._mv @ (self._dual @ g)

    def _rest(self, value: Any, g: Any, least_gap: Any) -> Any:
        def shifted(z: Any) -> Any:
            z = self._without_vectors(z)
            return self._without_images(self._a @ z - value * (self._m @ z))

        def known(z: Any) -> Any:  # added so that the system is not singular
            return z - self._without_vectors(z)

        if self._inverse is None:
            z = _minres(lambda z: shifted(z) + self._scale * (self._m @ known(z)), g, self._eps)
        else:

            def inverse(g: Any) -> Any:
                return self._without_vectors(self._inverse @ g)

            system = LinearOperator(
                self._a.shape, lambda z: inverse(shifted(z)) + known(z), dtype=g.dtype
            )
            z, _ = scipy.sparse.linalg.gmres(
                system, inverse(g), rtol=self._eps**0.75, restart=100, maxiter=10
            )
        z = self._without_vectors(z)
        rounding = 1e3 * self._eps * (self._scale + abs(value)) * self._mass * _norm(z)
        is_solved = _norm(shifted(z) - g) <= self._eps**0.5 + rounding
        return z if is_solved and least_gap * self._mass * _norm(z) < 1 else z * numpy.nan

    def solve(self, i: int, g: Any) -> Any:
        """NaN if the eigenvalue is not simple."""
        size = _norm(g)
        if not 0 < size < numpy.inf:
            return g * (numpy.nan if size else 0)
        g, gaps = g / size, self._w - self._w[i]
        least_gap = max(self._eps ** (2 / 3) * abs(self._w[i]), 32 * self._eps * self._scale)
        gaps[i] = numpy.inf
        if (abs(gaps) < least_gap).any():
            return g * numpy.nan
        along = self._v @ (self._dual @ g / gaps)
        return size * (along + self._rest(self._w[i], self._without_images(g), least_gap))


def column_dots(x: Any, y: Any) -> Any:
    return (x.conj() * y).sum(0)


def tangents(who: str, maps: dict[str, Map], sigma: Any, w: Any, v: Any, change: Any) -> Any:
    """The solution ``z`` of ``(A - w M) z = -change`` that is M-orthogonal to ``v``, by columns.

    ``change`` has no part along ``v``.
    """
    a, m = maps["A"], maps.get("M", lambda x: x)
    mv = m(v)
    masses = column_dots(v, mv).real
    sample = _host.probe(len(v), v.dtype)
    gain = lax.stop_gradient(jnp.linalg.norm(a(sample)) / jnp.linalg.norm(m(sample)))
    gain = jnp.where(gain > 0, gain, 1)

    def regular(z: Any) -> Any:
        return a(z) - w * m(z) + gain * mv * (column_dots(mv, z) / masses)

    def routine(operators: dict[str, Any], arrays: Any) -> Any:
        v, g, sigma = arrays
        if not (g.any() and numpy.isfinite(v).all()):
            return g * v.sum()
        deflated = _Deflated(operators, sigma, v)
        return numpy.stack([deflated.solve(i, column) for i, column in enumerate(g.T)], 1)

    def solve(_: Any, g: Any) -> Any:
        z = _host.run(routine, _host.shaped(v.dtype, *v.shape), maps, (v, g, sigma))
        return z + v * (column_dots(v, g) / (gain * masses))

    def solve_transposed(_: Any, g: Any) -> Any:
        z = solve(_, g.conj()).conj()
        message = (
            f"{who}: a vector has no derivative, since its value is repeated or too close to "
            "another. Use only the values, or the vectors of simple ones."
        )
        return unless(jnp.isnan(z).any() & jnp.isfinite(g + v).all(), z, message)

    return lax.custom_linear_solve(regular, -change, solve, solve_transposed)
