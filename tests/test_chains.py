"""Seeded chains of operations against NumPy and SciPy, compiled as users compile them.

Each step is written once, for a module ``xp`` that is ours or NumPy. Values are small multiples
of a power of two, so that sums are exact in any order and results can be compared tightly.
"""

import functools

import jax
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from tests.helpers import holey

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("never_densify")]

N = 400
ORDER = numpy.random.default_rng(1).permutation(N)
SIGNS = numpy.where(ORDER % 3, 1, -1).astype("float32")


def chain(steps, rng, length):
    names = [str(name) for name in rng.choice(list(steps), length, replace=False)]
    return names, lambda xp, x, y: functools.reduce(lambda x, n: steps[n](xp, x, y), names, x)


def agree(run, operands, expected, names):
    for found in run(*operands), jax.jit(run)(*operands):
        found = jax.tree.map(np.to_dense, found, is_leaf=np.extend.is_container)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert a.shape == numpy.shape(b), names
            numpy.testing.assert_allclose(a, b, 1e-5, 1e-5, err_msg=str(names))


def banded(rng):
    offsets = rng.choice(numpy.arange(-30, 30), 13, replace=False)
    return sum(numpy.eye(N, k=k, dtype=bool) for k in offsets) * (rng.random((N, N)) < 0.9)


def ragged(rng):
    return rng.random((N, N)) < numpy.minimum(rng.zipf(2, (N, 1)) / 70, 1)


def mixed(rng):
    return banded(rng) + (rng.random((N, N)) < 0.005)


SPARSE = {
    "add": lambda xp, a, b: a + b,
    "subtract the transpose": lambda xp, a, b: a - 2 * a.T,
    "multiply": lambda xp, a, b: a * (b != 0) + a,
    "transpose": lambda xp, a, b: a.T,
    "scale rows": lambda xp, a, b: SIGNS[:, None] * a,
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "where": lambda xp, a, b: xp.where(a > 0, a, b),
    "clip": lambda xp, a, b: xp.clip(a, -1, 2),
    "permute": lambda xp, a, b: a[ORDER],
    "flip": lambda xp, a, b: a[::-1, ::-1],
    "roll": lambda xp, a, b: xp.roll(a, 7, 1),
    "triangles": lambda xp, a, b: xp.tril(a, 2) + xp.triu(b, 3),
    "join": lambda xp, a, b: xp.vstack([a[: N // 2], b[N // 2 :]]),
    "reshape": lambda xp, a, b: a.reshape(N // 2, -1).T.reshape(N, N),
    "pad": lambda xp, a, b: xp.pad(a, 2)[1:-3, :-4],
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("pattern", [banded, ragged, mixed])
def test_sparse(pattern, seed):
    rng = numpy.random.default_rng([seed, *pattern.__name__.encode()])
    a, b = (holey(rng, (N, N), 1) * (pattern(rng) != 0) for _ in "ab")
    x, columns = holey(rng, N, 1), holey(rng, (N, 5), 1)
    A, B = np.sparse.asarray(a), np.sparse.asarray(b)
    assert A._pattern.layout.slots is not None
    names, steps = chain(SPARSE, rng, 3)

    def run(A, B, x):
        C = steps(np, A, B)
        gradient = jax.grad(lambda v: np.vdot(SIGNS, C @ v))(x)
        return C, C @ x, x @ C, C @ columns, C @ B, C.sum(0), C.max(1), gradient

    c = steps(numpy, a, b)
    C = scipy.sparse.csr_array(c)
    products = C @ x, x @ C, C @ columns, (C @ scipy.sparse.csr_array(b)).toarray()
    agree(run, (A, B, x), (c, *products, c.sum(0), c.max(1), C.T @ SIGNS), names)


ELEMENTWISE = {
    "add": lambda xp, x, y: x + y,
    "scale": lambda xp, x, y: -0.5 * x,
    "multiply": lambda xp, x, y: x * xp.sign(y),
    "where": lambda xp, x, y: xp.where(x > y, x, 2 * y),
    "clip": lambda xp, x, y: xp.clip(x, -2, 1),
    "shift by the maximum": lambda xp, x, y: x - xp.max(x),
    "floor": lambda xp, x, y: xp.floor(x),
    "roll": lambda xp, x, y: xp.roll(x, 5),
    "flip": lambda xp, x, y: xp.flip(x),
}


@pytest.mark.parametrize("seed", range(4))
def test_blocks(seed):
    rng = numpy.random.default_rng(seed)
    shapes = tuple(tuple(rng.integers(1, 40, rank).tolist()) for rank in rng.permutation(4))
    x, y = (np.blockarray([holey(rng, shape, 1) for shape in shapes]) for _ in "xy")
    names, steps = chain(ELEMENTWISE, rng, 4)

    def run(xp, x, y):
        z = steps(xp, x, y)
        return z, xp.sum(z), xp.argmin(z), xp.var(z), xp.vdot(z, y), xp.linalg.norm(z)

    flat = [numpy.concatenate([numpy.ravel(block) for block in v], dtype=float) for v in (x, y)]
    agree(functools.partial(run, np), (x, y), run(numpy, *flat), names)


REINDEXING = {
    "transpose": lambda xp, x, _: x.T,
    "reverse": lambda xp, x, _: x[::-1],
    "step": lambda xp, x, _: x[:, 1::2],
    "crop": lambda xp, x, _: x[3:-1, :-2],
    "rotate": lambda xp, x, _: xp.rot90(x),
    "scale": lambda xp, x, _: x * -2,
}


@pytest.mark.parametrize("seed", range(4))
def test_windows(seed):
    rng = numpy.random.default_rng(seed)
    image, window = holey(rng, (61, 70), 1), tuple(rng.integers(2, 7, 2).tolist())
    kernel, (names, steps) = holey(rng, window, 1), chain(REINDEXING, rng, 3)

    def run(xp, x):
        windows = xp.lib.stride_tricks.sliding_window_view(steps(xp, x, None), window)
        reduced = [f(windows, (2, 3)) for f in (xp.sum, xp.min, xp.var)]
        return *reduced, xp.einsum("ijkl,kl", windows[::2], kernel)

    agree(functools.partial(run, np), [np.ArrayView(image)], run(numpy, image.astype(float)), names)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["eye", "tri"])
def test_lazy_constants(name, seed):
    rng = numpy.random.default_rng([seed, *name.encode()])
    k, (names, steps) = int(rng.integers(-9, 9)), chain(REINDEXING, rng, 3)
    expected = steps(numpy, getattr(numpy, name)(61, 70, k), None)
    left, right = holey(rng, len(expected), 1), holey(rng, (expected.shape[1], 3), 1)

    def run(xp, x):
        m = steps(xp, x, None)
        return m, left @ m, m @ right, m[5] @ right, m.sum(1), xp.trace(m)

    lazy, dense = (getattr(module, name)(61, 70, k) for module in (np.lazy, numpy))
    agree(functools.partial(run, np), [lazy], run(numpy, dense), names)
