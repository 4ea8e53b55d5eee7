"""Reading a map's elements, where its parts have narrow, mixed or non-finite values.

The oracle is NumPy in double precision, on the parts' exact values.
"""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg

import jnpdispatch as np
from tests.helpers import assert_same, slow, temporaries
from tests.solvers.expressions import DENSE, matrix_of, scipy_convolve

pytestmark = pytest.mark.usefixtures("never_densify")
Z, S = np.lazy, np.sparse.asarray
GRID, N = (2, 3), 6
NARROW = ["int8", "uint8", "bool", "float16", "bfloat16", "float32", "complex64"]


def exact(x):
    return numpy.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)


def convolution_matrix(kernel, mode):
    """Each weight goes to its places, with no product that could spread an inf."""
    found = numpy.zeros((N, N), kernel.dtype)
    for weight, unit in zip(kernel.ravel(), numpy.eye(kernel.size), strict=True):
        places = matrix_of(lambda x, k=unit: scipy_convolve(x, k.reshape(2, 2), mode), GRID)
        found[places != 0] += weight
    return found


def atom(rng, special):
    """A map of a random kind and dtype, and its matrix. ``special`` replaces one value."""
    dtype = jnp.dtype(rng.choice(NARROW if special is None else NARROW[3:]))

    def draw(*shape):
        values = rng.integers(0, 120, shape) * (rng.random(shape) < 0.7) * 1.0
        if special is not None:
            values.flat[rng.integers(values.size)] = special
        return (values * (1j if dtype.kind == "c" and special is None else 1)).astype(dtype)

    match int(rng.integers(8)):
        case 0 | 1 as kind:
            return Z.aslinear((S, jnp.asarray)[kind](a := draw(N, N))), exact(a)
        case 2:
            return Z.diag(d := draw(N)), numpy.diag(exact(d))
        case 3:
            c, r = draw(N), draw(N)
            return Z.toeplitz(c, r), scipy.linalg.toeplitz(exact(c), exact(r))
        case 4:
            kernel, mode = draw(2, 2), rng.choice(["same", "wrap"])
            return Z.convolve(kernel, GRID, mode), convolution_matrix(exact(kernel), mode)
        case 5:
            a, b = draw(2, 2), draw(3, 3)
            return Z.kron(a, S(b)), numpy.kron(exact(a), exact(b))
        case 6:
            a, b = draw(2, 2), draw(4, 4)
            blocks = np.BlockMatrix([[S(a), None], [None, jnp.asarray(b)]])
            return Z.aslinear(blocks, N, N), scipy.linalg.block_diag(exact(a), exact(b))
    difference = Z.diff(GRID, wrap=bool(wraps := rng.integers(2)))
    return difference.T @ difference, (d := DENSE.diff(GRID, wrap=wraps)).T @ d


def expression(rng, special):
    """In single precision at least, as the first atom makes it."""
    a, dense = Z.aslinear(Z.eye(N, dtype="float32")), numpy.eye(N)
    spoilt = rng.integers(3)
    for i in range(3):
        b, other = atom(rng, special if i == spoilt else None)
        if rng.integers(3) == 0 and special is None:
            b, other = b.astype(np.result_type(b, "float16")) * numpy.float16(300), other * 300
            b, other = (b.H, other.conj().T) if b.dtype.itemsize > 2 else (b, other)
        a, dense = (a + b, dense + other) if rng.integers(2) else (a @ b, dense @ other)
    return a, dense


def assert_agrees(found, wanted, scale):
    """Where a zero that is not stored meets an inf, ours may be finite, and NaN may be for inf."""
    found, is_finite = numpy.asarray(found), numpy.isfinite(wanted)
    numpy.testing.assert_allclose(found[is_finite], wanted[is_finite], atol=2e-5 * scale)
    assert not numpy.isfinite(found[numpy.isinf(wanted) & ~numpy.isnan(wanted)]).any()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("special", [None, numpy.inf, numpy.nan])
@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 16))])
def test_functions_of_seeded_expressions(seed, special):
    a, dense = expression(numpy.random.default_rng(seed), special)
    scale, x = abs(dense[numpy.isfinite(dense)]).max(initial=1), numpy.arange(1, 7, dtype="f")

    def read(a):
        direct = np.to_dense(a), np.to_dense(S(a)), np.diagonal(a), np.trace(a)
        with np.options(densify="allow"):
            return *direct, a @ x, x @ a, np.to_dense(a.H), np.sum(a, 0), np.triu(a, 1)

    wanted = dense, dense, dense.diagonal(), dense.trace(), dense @ x, x @ dense, dense.conj().T
    wanted += dense.sum(0), numpy.triu(dense, 1)
    for found, expected in zip(jax.jit(read)(a), wanted, strict=True):
        assert found.dtype == a.dtype
        assert_agrees(found, numpy.asarray(expected), 21 * scale)


@pytest.mark.parametrize("dtype", ["int8", "bool"])
def test_narrow_entries_do_not_overflow(dtype):
    D = Z.diff((40,))
    assert np.diagonal(np.linalg.matrix_power(D.T @ D, 5))[20] == 252
    assert S(np.linalg.matrix_power(D.T @ D, 5))[20, 20] == 252
    A = Z.aslinear(S((1 - numpy.eye(20)).astype(dtype)))
    assert np.trace(A @ A @ A) == 6840


@pytest.mark.parametrize("length", [3, 60])  # by sums, and by the FFT
def test_an_inf_stays_in_its_own_places(length):
    c, r = numpy.ones((2, length), "float32") * numpy.arange(1, length + 1, dtype="float32")
    c[1] = numpy.inf
    T, dense = Z.toeplitz(c, r), scipy.linalg.toeplitz(c, r)
    assert_same(np.to_dense(T), dense, 0)
    assert_same(np.to_dense(np.vstack([T, Z.diag(c)])), numpy.vstack([dense, numpy.diag(c)]), 0)
    for found, wanted in (T @ r, dense @ r), (r @ T, r @ dense):
        assert (numpy.isfinite(found) == numpy.isfinite(wanted)).all()
        assert_agrees(found, wanted, abs(r @ r))


def stencils(rng):
    """Products of small stencils, on grids whose lengths are no multiple of their reach."""
    grid = (7, 5)
    kernel, w = rng.normal(size=(3, 2)).astype("f"), Z.diag(rng.normal(size=grid).astype("f"))
    for mode in "full", "same", "valid", "wrap":
        H = Z.convolve(kernel, grid, mode)
        yield H.T @ Z.diag(rng.normal(size=H.output_shape).astype("f")) @ H @ w @ H.T @ H
    D, P = Z.diff(grid), Z.diff(grid, wrap=True)
    yield from (D @ D.T, D.T @ D @ P.T @ P, P @ w @ P.T, (D.T @ D + w) @ (D.T @ D - w))
    K = np.vstack([D, w])
    yield K.T @ Z.diag(rng.normal(size=K.shape[0]).astype("f")) @ K
    yield Z.diff(grid, 0)


def thin_products(rng):
    U, w = rng.normal(size=(30, 2)).astype("f"), Z.diag(rng.normal(size=30).astype("f"))
    low, band = Z.low_rank(U, U[::-1]), np.sparse.diags([1, 2], [0, 1], (30, 30), "float32")
    yield from (low @ w, w @ low @ band @ low, (low + w) @ (low + w), np.vstack([low, w]))
    yield from (np.hstack([low + w, low]), np.block([[low, w], [None, low @ w]]), Z.kron(U, U.T))


@pytest.mark.parametrize("maps", [stencils, thin_products])
def test_diagonals_that_list_no_entries(rng, maps):
    for a in maps(rng):
        found, columns = jax.jit(lambda a: (np.diagonal(a), a @ jnp.eye(a.shape[1], dtype="f")))(a)
        assert_same(found, jnp.diagonal(columns), 1e-4)


def test_the_gradient_of_a_probed_diagonal(rng):
    def trace(L, kernel):
        H = L.convolve(kernel, (5, 4), "same")
        return np.trace(H.T @ H)

    kernel = jnp.asarray(rng.normal(size=(2, 3)), "float32")
    assert_same(*(jax.jit(jax.grad(trace, 1), static_argnums=0)(L, kernel) for L in (Z, _Dense)))


class _Dense:
    convolve = staticmethod(lambda *args: DENSE.convolve(*args).astype("float32"))


def test_memory_follows_the_operands():
    n, D = 4000, Z.diff((2048, 2048))
    U, w = jnp.ones((n, 3), "float32"), Z.diag(jnp.ones(n, "float32"))
    low = Z.low_rank(U, U)
    for a in low @ w, low @ (w + w) @ low, np.block([[low, None], [None, low]]):
        assert temporaries(np.trace, a) < 4 * 40 * n
    assert temporaries(np.trace, (low + w) @ (low + w)) < n * n  # a quarter of the dense matrix
    assert temporaries(np.trace, D.T @ D) < 8 * D.dtype.itemsize * D.shape[1]
    assert len(jax.jit(np.trace).lower(D.T @ D).as_text()) < 200_000  # and it holds no indices


@pytest.mark.parametrize("seed", [*range(2), *map(slow, range(2, 8))])
def test_solves_and_determinants_with_narrow_parts(seed):
    a, dense = atom(numpy.random.default_rng(seed), None)
    shift = numpy.float32(2 * abs(dense).sum(1).max() + 1)  # it makes the diagonal dominant
    a, dense = a + shift * Z.eye(N, dtype="float32"), dense + shift * numpy.eye(N)
    b = numpy.arange(1, 7, dtype="float32")
    with np.options(densify="allow"):
        x, (_, log) = jax.jit(lambda a: (np.linalg.solve(a, b), np.linalg.slogdet(a)))(a)
    numpy.testing.assert_allclose(x, numpy.linalg.solve(dense, b), rtol=1e-4, atol=1e-4 / shift)
    numpy.testing.assert_allclose(log, numpy.linalg.slogdet(dense)[1], rtol=1e-5)
