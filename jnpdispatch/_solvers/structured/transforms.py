"""Matrices that the FFT or the cosine transform makes diagonal, and the FFT itself.

Their eigenvalues are their symbol, which ``containers/linear/spectra.py`` finds. The rows of such a
matrix are all alike and its transform is orthogonal, so these formulas need no check.
"""

import math

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.fourier import COSINE, FOURIER, Basis, Fourier, filtering
from jnpdispatch.containers.linear.parts import Part

from ..direct import determinants
from ..direct.determinants import Slogdet
from ..inverses import without_zeros
from ..vectors import reciprocal


def name_of(basis: Basis) -> str:
    """What ``np.explain`` calls a solve in this basis."""
    fft = "the real FFT" if basis.is_real else "the FFT"
    names = {COSINE: "the cosine transform", FOURIER: fft}
    return " and ".join(name for kind, name in names.items() if kind in basis.kinds) or "division"


def _matrices(symbol: jax.Array) -> jax.Array:
    """The small matrix at each frequency, on the last two axes."""
    return jnp.moveaxis(symbol, (0, 1), (-2, -1))


def inverted(symbol: jax.Array) -> jax.Array:
    """The inverse of the small matrix at each frequency."""
    if len(symbol) == 1:
        return reciprocal(symbol)
    return jnp.moveaxis(jnp.linalg.inv(_matrices(symbol)), (-2, -1), (0, 1))


def inverse(symbol: jax.Array, basis: Basis, is_guess: bool) -> Part:
    """The inverse. A guess is finite even if the matrix is singular."""
    if len(symbol) > 1:
        return filtering(inverted(symbol), basis)
    values = reciprocal(without_zeros(symbol) if is_guess else symbol)
    if COSINE in basis.kinds or FOURIER in basis.kinds:
        return filtering(values, basis)
    identity = parts.identity(math.prod(basis.grid))
    if values.size == 1:
        return parts.Scaled(identity.shape, identity, values.reshape(()))
    return parts.Diagonal(identity.shape, jnp.broadcast_to(values[0, 0], basis.grid).ravel())


def slogdet(symbol: jax.Array, basis: Basis) -> Slogdet:
    if len(symbol) == 1:
        signs, logs = symbol[0, 0], jnp.log(abs(symbol[0, 0]))
    else:
        signs, logs = jnp.linalg.slogdet(_matrices(symbol))
    return over_frequencies(signs, logs, basis)


def over_frequencies(signs: jax.Array, logs: jax.Array, basis: Basis) -> Slogdet:
    """The whole determinant, from that of the small matrix at each frequency."""
    signs, logs = (jnp.broadcast_to(x, basis.frequencies) for x in (signs, logs))
    if basis.halved_axis is None:
        return Slogdet(determinants.of_values(signs).sign, logs.sum())
    # Conjugate pairs have a positive product, so the sign is that of the unpaired frequencies.
    for axis in basis.axes(FOURIER):
        is_unpaired = 2 * numpy.arange(basis.frequencies[axis]) % basis.grid[axis] == 0
        signs = signs.take(numpy.flatnonzero(is_unpaired), axis)
        if axis == basis.halved_axis:
            logs *= (2 - is_unpaired.astype(logs.dtype)).reshape(-1, *[1] * (-1 - axis))
    logabsdet = logs.sum()
    return Slogdet(jnp.where(logabsdet == -jnp.inf, 0, jnp.sign(signs.real).prod()), logabsdet)


def hermitian_eigenvalues(symbol: jax.Array, basis: Basis) -> jax.Array:
    """The eigenvalues of the Hermitian part, in no order. The basis must be complex."""
    matrices = _matrices(symbol)
    values = matrices[..., 0].real if len(symbol) == 1 else jnp.linalg.eigvalsh(matrices)
    return jnp.broadcast_to(values, (*basis.grid, len(symbol))).ravel()


def slogdet_of_fft(part: Fourier, dtype: jnp.dtype) -> Slogdet:
    """The eigenvalues along an axis are 1, -1, -i and i times the root of its length."""
    size, turns = part.shape[0], 0
    for n in (part.grid[axis] for axis in part.axes):
        turns += (2 * ((n + 2) // 4) - (n + 1) // 4 + (n - 1) // 4) * (size // n)
    sign = jnp.asarray(1j ** (turns % 4), dtype)
    return Slogdet(sign, jnp.asarray(size / 2 * math.log(part.points)))
