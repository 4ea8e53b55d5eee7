"""Seeded expressions over the constructors of np.lazy, each beside its dense matrix.

One recipe runs on two sets of constructors. The dense set is plain jax.numpy, with the places of
a kernel's elements taken from SciPy.
"""

import functools
import math
import types

import jax.numpy as jnp
import numpy
import scipy.linalg
import scipy.ndimage
import scipy.signal

import jnpdispatch as np


def matrix_of(f, shape):
    columns = numpy.eye(math.prod(shape)).reshape(-1, *shape)
    return numpy.stack([numpy.ravel(f(x)) for x in columns], 1)


def scipy_convolve(x, kernel, mode):
    if mode == "wrap":
        return scipy.ndimage.convolve(x, kernel, mode="wrap")
    if mode == "reflect":  # padded here, since a kernel may be several times the longer
        margins = [(k, k) for k in kernel.shape]
        extended = scipy.ndimage.convolve(numpy.pad(x, margins, "symmetric"), kernel)
        return extended[tuple(slice(k, -k) for k in kernel.shape)]
    return scipy.signal.convolve(x, kernel, mode, method="direct")


def _convolve(kernel, shape, mode):
    units = numpy.eye(kernel.size).reshape(-1, *kernel.shape)
    parts = [
        matrix_of(functools.partial(scipy_convolve, kernel=k, mode=mode), shape) for k in units
    ]
    return jnp.tensordot(kernel.ravel(), numpy.stack(parts), 1)


def _filter_bank(kernels, shape, mode):
    return jnp.block([[_convolve(kernel, shape, mode) for kernel in row] for row in kernels])


def _diff(shape, axis=None, wrap=False, pad=False):
    if axis is None:
        return numpy.vstack([_diff(shape, i, wrap, pad) for i in range(len(shape))])
    if wrap:
        return matrix_of(lambda x: numpy.roll(x, -1, axis) - x, shape)
    if pad:
        return matrix_of(lambda x: numpy.diff(x, axis=axis, append=x.take([-1], axis)), shape)
    return matrix_of(lambda x: numpy.diff(x, axis=axis), shape)


def _toeplitz(c, r=None):
    r = c.conj() if r is None else r
    places = scipy.linalg.toeplitz(numpy.arange(len(c)), len(c) + numpy.arange(len(r)))
    return jnp.concatenate([c, r])[places]


def _kronsum(*matrices):
    eyes = [numpy.eye(len(a)) for a in matrices]
    terms = ([*eyes[:i], a, *eyes[i + 1 :]] for i, a in enumerate(matrices))
    return sum(functools.reduce(jnp.kron, term) for term in terms)


def _block(rows):
    sizes = [len(row[i]) for i, row in enumerate(rows)]
    return jnp.block(
        [
            [numpy.zeros((m, n)) if x is None else x for x, n in zip(row, sizes, strict=True)]
            for row, m in zip(rows, sizes, strict=True)
        ]
    )


def _band(values):
    return numpy.nonzero(abs(numpy.subtract(*numpy.indices(values.shape))) <= 1)


DENSE = types.SimpleNamespace(
    diag=lambda d, shape=None: jnp.diag(jnp.broadcast_to(d, shape or d.shape).ravel()),
    select=lambda shape, index: matrix_of(lambda x: x[index], shape),
    filter_bank=_filter_bank,
    kron=lambda *matrices: functools.reduce(jnp.kron, matrices),
    kronsum=_kronsum,
    low_rank=lambda u, v: u @ v.T,
    convolve=_convolve,
    toeplitz=_toeplitz,
    diff=_diff,
    fft=lambda shape, axes=None, norm=None: matrix_of(
        lambda x: numpy.fft.fftn(x, axes=axes, norm=norm), shape
    ),
    inv=jnp.linalg.inv,
    eye=numpy.eye,
    aslinear=lambda a: a,
    banded=lambda a: jnp.triu(jnp.tril(a, 1), -1),
    block=_block,
    stacked=jnp.block,
    zeros=numpy.zeros,
)
LAZY = types.SimpleNamespace(
    **{name: getattr(np.lazy, name) for name in np.lazy.__all__},
    banded=lambda a: np.sparse.from_coo(a[_band(a)], _band(a), a.shape),
    block=lambda rows: np.lazy.aslinear(np.BlockMatrix(rows)),
    stacked=np.block,
)


class Values:
    """Hands out pieces of one vector, so that a gradient in it covers every parameter."""

    SIZE = 1200

    def __init__(self, vector):
        self.vector, self.used = vector, 0

    def __call__(self, *shape):
        start, self.used = self.used, self.used + math.prod(shape)
        return self.vector[start : self.used].reshape(shape)

    def hermitian(self, n):
        a = self(n, n)
        return a @ a.conj().T / n + numpy.eye(n)

    def regular(self, n):
        return self(n, n) / n + 2 * numpy.eye(n)

    def kernel(self, *shape):
        return self(*shape) / math.prod(shape)


def gram(a):
    return a.conj().T @ a


def square_matrices(L, draw, grid):
    """Well-conditioned ones on a grid of two axes, by the route of their solve."""
    (m, n), size = grid, math.prod(grid)
    eye = L.eye(size)

    def blur(*shape):
        return L.convolve(draw.kernel(*shape), grid, "wrap")

    def smoothing():
        return eye + abs(draw()) * gram(L.diff(grid))

    def mirrored(kernel):
        kernel = kernel + kernel[::-1]
        return L.convolve((kernel + kernel[:, ::-1]) / 4, grid, "reflect")

    def bank(outputs):
        """Each row of the grid is a channel."""
        return L.filter_bank(draw.kernel(outputs, m, 3), (n,), "wrap")

    def subsampled():
        """The step is the length of an axis, or its half."""
        steps = [k if k % 2 else 2 for k in grid]
        return L.select(grid, numpy.s_[1 :: steps[0], :: steps[1]]) @ blur(3, 2)

    def masked(a):
        return a.conj().T @ L.diag(abs(draw(a.shape[0]))) @ a

    def in_blocks(assemble, empty):
        low = L.low_rank(draw(n, 1), draw(size - n, 1))
        rest = L.kron(draw.regular(m - 1), L.banded(draw.regular(n)))
        return assemble([[L.diag(4 + draw(n)), low], [empty, rest]])

    return {
        "division": lambda: L.diag(5 + draw(m, n)) @ L.diag(5 + draw(size)) / 25 + eye,
        "FFT": lambda: gram(blur(3, 2)) + gram(L.diff(grid, wrap=True)) / 3 + eye,
        "FFT, of a large kernel": lambda: blur(3 * m + 1, 3 * n) - 2 * eye,
        "FFT, along one axis": lambda: 2 * eye + blur(4, 1).T,
        "FFT, between transforms": lambda: (
            L.fft(grid).conj().T @ gram(L.diag(draw(m, n))) @ L.fft(grid) / size
            + 2 * eye
            + blur(2, 2)
        ),
        "cosine transform": smoothing,
        "cosine transform and the": lambda: gram(L.diff(grid, 1)) + 2 * eye + blur(3, 1),
        "inverse FFT": lambda: L.fft(grid, norm="ortho") * (3 + draw()),
        "factors in turn": lambda: (
            L.fft(grid, (1,), "ortho") @ L.diag(5 + draw(m, n)) @ smoothing()
        ),
        "Kronecker factors in turn": lambda: L.kron(
            L.banded(draw.regular(m)), L.toeplitz(draw.kernel(n), draw.kernel(n)) + 3 * L.eye(n)
        ),
        "Kronecker factors in turn, shifted": lambda: L.kron(L.eye(m), draw.regular(n)) + eye,
        "eigenvectors": lambda: L.kron(draw.hermitian(m), draw.hermitian(n)) + abs(draw()) * eye,
        "eigenvectors, of a sum": lambda: (
            L.kronsum(draw.hermitian(m), gram(L.diff((n,), 0))) * (4 + draw()) + eye
        ),
        "eigenvectors, not Hermitian": lambda: L.kronsum(draw.regular(m), draw.regular(n)),
        "Woodbury": lambda: smoothing() + L.low_rank(draw(size, 2) / size, draw(size, 2) / 2),
        "blocks in turn": lambda: in_blocks(L.block, None),
        "blocks in turn, stacked": lambda: in_blocks(L.stacked, L.zeros((size - n, n))).T,
        "sparse": lambda: L.banded(draw.regular(size)) + L.diag(abs(draw(size))),
        "dense": lambda: L.convolve(draw.kernel(2, 3), grid, "same") + draw.regular(size),
        "sparse, of a stencil": lambda: gram(L.convolve(draw.kernel(2, 3), grid, "full")) + eye,
        "sparse, of padded differences": lambda: masked(L.diff(grid, pad=True)) + eye,
        "FFT, with weights": lambda: gram(L.diag(draw(m, 1), grid) @ blur(1, 3)) + eye,
        "FFT, of a selection": lambda: (
            gram(L.select(grid, numpy.array([0, 1, 1])) @ L.fft(grid, norm="ortho"))
            + gram(blur(2, 2))
            + eye
        ),
        "each frequency": lambda: gram(bank(1)) + eye,
        "each frequency, with weights": lambda: gram(bank(1)) + L.diag(2 + draw(m, 1), grid),
        "coarse grid": lambda: gram(subsampled()) + eye,
        "coarse grid, with differences": lambda: (
            9 * gram(subsampled()) + gram(L.diff(grid, wrap=True)) + eye / 9
        ),
        "cosine transform if": lambda: gram(mirrored(draw.kernel(3, 5))) + smoothing(),
        "checked loop": lambda: L.convolve(draw.kernel(6, 7), grid, "same") + 2 * eye,
        "checked loop, for normal equations": lambda: (
            masked(L.convolve(draw.kernel(4, 5), grid, "full")) + smoothing()
        ),
    }


NAMES = list(square_matrices(DENSE, None, (1, 1)))


def expression(L, vector, seed):
    """Two of those matrices, each changed in a way that keeps it regular, and then combined."""
    rng, draw = numpy.random.default_rng(seed), Values(vector)
    grid = tuple(map(int, rng.integers(2, 5, 2)))
    makers = square_matrices(L, draw, grid)
    changes = [lambda a: a.T, lambda a: a.conj().T, lambda a: a * (4 + draw()), L.inv, lambda a: -a]
    a, b = (
        changes[rng.integers(len(changes))](makers[NAMES[i]]())
        for i in (seed % len(NAMES), rng.integers(len(NAMES)))
    )
    if L is LAZY:
        a, b = (np.lazy.aslinear(x, x.shape[0], x.shape[0]) for x in (a, b))
    ways = [lambda: a @ b, lambda: gram(a) + gram(b), lambda: L.inv(a) @ b, lambda: L.kron(a, b)]
    return ways[rng.integers(len(ways) - (math.prod(grid) > 9))]()
