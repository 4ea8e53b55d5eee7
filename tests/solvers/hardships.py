"""Matrices for each route that are hard in seeded ways, and the errors of a dense solve on them.

The hardships are values, so one compiled program meets them all.
"""

import types
from typing import NamedTuple

import jax.numpy as jnp
import numpy
import scipy.linalg
import scipy.sparse

import jnpdispatch as np

KINDS = (
    "plain",
    "penalty rows",
    "scaled rows",
    "scaled columns",
    "scaled on both sides",
    "no symmetry",
    "indefinite",
    "nearly singular",
)


class Line(NamedTuple):
    """The matrix ``rows * (stencil + diag(extra)) * columns``, and vectors to build others."""

    rows: numpy.ndarray
    columns: numpy.ndarray
    stencil: numpy.ndarray
    extra: numpy.ndarray
    thin: numpy.ndarray


def line(rng, size, kind, dtype, orders):
    """``orders`` is how many orders of magnitude the scales span."""
    scales = numpy.logspace(-orders / 2, orders / 2, size)
    scales = rng.permutation(scales) if rng.integers(2) else scales
    ones, extra = numpy.ones(size), rng.uniform(0.5, 1.5, size)
    skew = rng.uniform(0.5, 2) * (kind == "no symmetry")
    shift = {"indefinite": -1.7, "nearly singular": 1e-4}.get(kind, 0.5)
    extra *= abs(shift) / 4
    if kind == "penalty rows":
        shift, extra = 0, 0 * extra
        extra[[0, -1]] = 10.0**orders
    if kind == "nearly singular":
        extra[[0, -1]] -= 1
    rows = {"scaled rows": scales, "scaled on both sides": scales**0.5}.get(kind, ones)
    columns = {"scaled columns": scales, "scaled on both sides": scales**0.5}.get(kind, ones)
    stencil = numpy.array([-1 - skew, 2 + shift, -1 + skew])
    thin = rng.normal(size=(2, size, 3)) / size**0.5
    return Line(*(x.astype(dtype) for x in (rows, columns, stencil, extra, thin)))


def _band(values):
    places = numpy.nonzero(abs(numpy.subtract(*numpy.indices(values.shape))) <= 1)
    return np.sparse.from_coo(values[places], places, values.shape)


def _convolve(kernel, size, mode):
    column = numpy.roll(numpy.pad(kernel, (0, size)), -(len(kernel) // 2))
    if mode == "same":
        return scipy.linalg.toeplitz(column[:size], numpy.append(column[0], column[:-size:-1]))
    wrapped = numpy.zeros(size, kernel.dtype)
    numpy.add.at(wrapped, (numpy.arange(len(kernel)) - len(kernel) // 2) % size, kernel)
    return scipy.linalg.circulant(wrapped)


def _second_differences(size):
    differences = scipy.sparse.csr_array(numpy.diff(numpy.eye(size), axis=0))
    return (differences.T @ differences).toarray()


DENSE = types.SimpleNamespace(
    xp=numpy,
    eye=lambda n, dtype: numpy.eye(n),
    diag=numpy.diag,
    scaled=lambda rows, a, columns: rows[:, None] * a * columns,
    convolve=_convolve,
    second_differences=lambda n, dtype: _second_differences(n),
    kron=numpy.kron,
    kronsum=lambda a, b: numpy.kron(a, numpy.eye(len(b))) + numpy.kron(numpy.eye(len(a)), b),
    low_rank=lambda u, v: u @ v.T,
    every=lambda n, step, dtype: numpy.eye(n)[1::step],
    sparse=lambda a: a,
    stored=lambda a: a,
    function=lambda a, dtype: a,
    assuming=lambda a, _: a,
    triangular=lambda a, b, c: numpy.block([[a, b], [0 * a, c]]),
)
LAZY = types.SimpleNamespace(
    xp=jnp,
    eye=lambda n, dtype: np.lazy.eye(n, dtype=dtype),
    diag=np.lazy.diag,
    scaled=lambda rows, a, columns: np.lazy.diag(rows) @ a @ np.lazy.diag(columns),
    convolve=np.lazy.convolve,
    second_differences=lambda n, dtype: (d := np.lazy.diff(n, 0, dtype=dtype)).T @ d,
    kron=np.lazy.kron,
    kronsum=np.lazy.kronsum,
    low_rank=np.lazy.low_rank,
    every=lambda n, step, dtype: np.lazy.select(n, slice(1, None, step), dtype=dtype),
    sparse=_band,
    stored=np.lazy.aslinear,
    function=lambda a, dtype: np.LinearMap(lambda x: a @ x, jnp.zeros(a.shape[1], dtype)),
    assuming=lambda a, what: np.lazy.aslinear(a, assume_a=what),
    triangular=lambda a, b, c: np.BlockMatrix([[a, b], [None, c]]),
)


def _entries(L, p):
    size, (below, middle, above) = len(p.rows), p.stencil
    bands = below * L.xp.eye(size, k=-1, dtype=p.rows.dtype)
    bands += above * L.xp.eye(size, k=1, dtype=p.rows.dtype)
    return p.rows[:, None] * (bands + L.xp.diag(middle + p.extra)) * p.columns


def _of_stencil(L, p, taps=3):
    """Past 32 taps it is not factorised, and past 96 its products are by the FFT."""
    kernel = L.xp.pad(p.stencil, taps // 2 - 1)
    return L.scaled(p.rows, L.convolve(kernel, len(p.rows), "same") + L.diag(p.extra), p.columns)


def _circulant(L, p, taps=3):
    return L.convolve(L.xp.pad(p.stencil, taps // 2 - 1), len(p.rows), "wrap")


def _updated(L, p):
    u, v = p.thin
    diagonal = L.diag(p.rows * (p.stencil.sum() + p.extra) * p.columns)
    return diagonal + L.low_rank(p.rows[:, None] * u, p.columns[:, None] * v)


def _smoothing(L, p):
    size, dtype = len(p.rows), p.rows.dtype
    return L.second_differences(size, dtype) + (p.stencil.sum() + 1e-5) * L.eye(size, dtype)


def _subsampled(L, p):
    size, dtype = len(p.rows), p.rows.dtype
    a = L.every(size, 2 + size % 2, dtype) @ _circulant(L, p)
    d = L.convolve(L.xp.array([1, -1], dtype), size, "wrap")
    return a.T @ a + 1e-3 * (d.T @ d)


def _normal(L, p):
    """Its weights have both signs where the stencil is indefinite."""
    a = L.convolve(L.xp.pad(p.stencil, 8), len(p.rows), "same")
    weights = L.diag(p.rows * p.columns * (1 + L.xp.sign(p.stencil.sum()) * 4 * p.extra))
    return a.T @ weights @ a + L.diag(p.rows * p.extra)


# Each makes a matrix of one Line, by the name of its route.
OF_ONE_LINE = {
    "FFT": lambda L, p: _circulant(L, p) + 1e-5 * L.eye(len(p.rows), p.rows.dtype),
    "cosine transform": _smoothing,
    "factors in turn": lambda L, p: L.scaled(p.rows, _smoothing(L, p), p.columns),
    "factors in turn, by the FFT": lambda L, p: L.scaled(
        p.rows, _circulant(L, p, 101) + 1e-5 * L.eye(len(p.rows), p.rows.dtype), p.columns
    ),
    "Woodbury": _updated,
    "sparse": lambda L, p: L.sparse(_entries(L, p)),
    "dense": lambda L, p: L.stored(_entries(L, p)),
    "sparse, of a stencil": _of_stencil,
    "coarse grid": _subsampled,
    "loop": lambda L, p: _of_stencil(L, p, 35),
    "loop, for normal equations": _normal,
    "loop, by the FFT": lambda L, p: _of_stencil(L, p, 101),
    "loop, of a function": lambda L, p: L.function(_of_stencil(L, p), p.rows.dtype),
    "loop, cg": lambda L, p: L.assuming(_of_stencil(L, p, 35), "pos"),
    "loop, minres": lambda L, p: L.assuming(_of_stencil(L, p, 35), "her"),
}
# And of two, whose sizes multiply. Only the second is hard, unless it is indefinite or singular.
OF_TWO_LINES = {
    "Kronecker factors in turn": lambda L, p, q: L.kron(_entries(L, p), _of_stencil(L, q)),
    "eigenvectors, of a sum": lambda L, p, q: L.kronsum(_entries(L, p), _entries(L, q)),
    "eigenvectors, of a product": lambda L, p, q: (
        L.kron(_entries(L, p), _entries(L, q))
        + 1e-3 * L.eye(len(p.rows) * len(q.rows), p.rows.dtype)
    ),
    "blocks in turn": lambda L, p, q: L.triangular(
        L.kronsum(_entries(L, p), _entries(L, q)),
        L.kron(_entries(L, p), L.diag(q.columns)),
        L.kron(_entries(L, p), _entries(L, q)),
    ),
}
ROUTES = OF_ONE_LINE | OF_TWO_LINES


def lines_for(route, rng, grid, kind, dtype):
    """The arguments of a route's matrix, which has a row for each point of the grid."""
    if route in OF_ONE_LINE:
        return [line(rng, grid[0] * grid[1], kind, dtype, 8)]
    first = kind if kind in ("indefinite", "nearly singular", "no symmetry") else "plain"
    return [line(rng, grid[0], first, dtype, 0), line(rng, grid[1], kind, dtype, 8)]


def exact_matrix(route, lines):
    """In more precision than the values have."""
    wide = float if lines[0].rows.dtype == "float32" else numpy.longdouble
    return ROUTES[route](DENSE, *(Line(*(x.astype(wide) for x in p)) for p in lines))


def right_hand_sides(rng, matrix, dtype):
    """Columns: noise, ones, and what gives noise as its solution."""
    noise = rng.normal(size=(len(matrix), 2))
    return numpy.stack([noise[:, 0], 1 + 0 * noise[:, 0], matrix @ noise[:, 1]], 1).astype(dtype)


def exact_solution(matrix, b):
    """By double precision, refined in the matrix's own."""
    weights = 1 / abs(matrix).max(1, keepdims=True)
    factors = scipy.linalg.lu_factor((weights * matrix).astype(float))
    x = numpy.zeros(b.shape, matrix.dtype)
    for _ in range(4):
        x += scipy.linalg.lu_solve(factors, (weights * (b - matrix @ x)).astype(float))
    return x


def errors(found, exact):
    """The relative error of each column."""
    difference = numpy.asarray(found) - exact
    return ((difference**2).sum(0) / (exact**2).sum(0)).astype(float) ** 0.5


def roundings(rng, matrix, dtype):
    """Multiples of the matrix in this dtype, with their scales. Several even out LAPACK's luck."""
    scales = [1, *rng.uniform(0.6, 0.9, 7 if len(matrix) < 100 else 2)]
    return (((scale * matrix).astype(dtype), scale) for scale in scales)


def dense_errors(rng, matrix, b, exact):
    """The errors of LAPACK's solve in the dtype of ``b``."""
    found = []
    for rounded, scale in roundings(rng, matrix, b.dtype):
        x = scipy.linalg.lu_solve(scipy.linalg.lu_factor(rounded), b)
        found.append(errors(scale * x.astype(exact.dtype), exact))
    return numpy.max(found, 0)
