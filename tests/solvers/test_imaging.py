"""The routes of imaging problems, at sizes that have no dense rescue, against SciPy in doubles."""

import jax
import numpy
import pytest
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch._solvers.iterative import krylov
from jnpdispatch._solvers.vectors import same
from tests.helpers import slow
from tests.solvers.expressions import DENSE, LAZY, gram
from tests.solvers.test_routes import close, compare, parameters, route_of, x64  # noqa: F401

pytestmark = pytest.mark.usefixtures("never_densify")
L, solve = np.lazy, np.linalg.solve
GRID = 40, 56
SIZE = 40 * 56


def blur(taps=5):
    line = numpy.exp(-(numpy.linspace(-1.5, 1.5, taps) ** 2))
    return (numpy.outer(line, line) / line.sum() ** 2).astype("float32")


def assert_as_good_as_dense(a, b):
    dense = np.to_dense(a)
    with jax.enable_x64(True):
        wide = numpy.asarray(np.to_dense(a.astype(numpy.result_type(a.dtype, float))))
    exact = numpy.linalg.solve(wide, b.ravel())
    ours, lapacks = (
        numpy.linalg.norm(numpy.ravel(x) - exact) for x in (solve(a, b), solve(dense, b.ravel()))
    )
    assert ours <= 10 * lapacks


@pytest.fixture
def steps(monkeypatch):
    """Those of each run of CG."""
    counts, cg = [], krylov.cg

    def counted(task):
        run = cg(task)
        jax.debug.callback(lambda n: counts.append(int(n)), run.steps)
        return run

    monkeypatch.setattr(krylov, "cg", counted)
    return counts


def coils(rng):
    maps = numpy.exp(2j * rng.normal(size=(2, 1, 1)) * numpy.linspace(0, 1, SIZE).reshape(GRID))
    sampled = L.select(GRID, rng.random(GRID) < 0.4) @ L.fft(GRID, norm="ortho")
    return np.vstack([sampled @ L.diag(x.astype("complex64")) for x in maps])


def masked(rng, a):
    return L.diag((rng.random(a.shape[0]) < 0.7).astype("float32")) @ a


def smoothing(weight, **options):
    return weight * gram(L.diff(GRID, **options))


NORMAL_EQUATIONS = {
    "a mask": lambda rng: gram(masked(rng, L.convolve(blur(), GRID, "wrap"))) + smoothing(0.01),
    "reflecting edges": lambda rng: (
        gram(L.select(GRID, numpy.s_[::2, ::2]) @ L.convolve(blur(7), GRID, "reflect"))
        + smoothing(1e-3, pad=True)
    ),
    "coils": lambda rng: gram(coils(rng)) + smoothing(20.0, wrap=True),
    "the real part": lambda rng: np.real(gram(coils(rng))) + smoothing(20.0),
    "a bank": lambda rng: (
        gram(L.diag(rng.uniform(0.8, 1, 56)) @ L.filter_bank(rng.random((1, 40, 5)), 56, "wrap"))
        + L.eye(SIZE)
    ),
}


@pytest.mark.parametrize(
    "name", [x if x in ("a mask", "coils") else slow(x) for x in NORMAL_EQUATIONS]
)
def test_normal_equations_are_preconditioned(name, rng, steps):
    a, b = NORMAL_EQUATIONS[name](rng), rng.random(SIZE).astype("float32")
    assert "preconditioned cg" in route_of(a)
    assert_as_good_as_dense(a, b)
    b = np.asarray(b, a.dtype)
    krylov.cg(krylov.Task(a._times, same, b, 1e-9 * np.linalg.norm(b), 10_000, 0))
    jax.effects_barrier()
    assert 0 < steps[0] < 0.6 * steps[-1]


def test_a_large_stencil_is_preconditioned_by_a_transform_or_its_diagonal(rng, steps, n=160):
    d, b = L.diff((n, n)), rng.random(n * n).astype("float32")
    conductances = L.diag(rng.uniform(1, 2, d.shape[0]))
    for weights in numpy.full(n * n, 1e-3), 10 ** rng.uniform(0, 6, n * n):
        a = d.T @ conductances @ d + L.diag(weights)
        assert "preconditioned cg" in route_of(a)
        matrix = np.sparse.asarray(a).to_scipy().astype(float)
        close(solve(a, b), scipy.sparse.linalg.spsolve(matrix.tocsc(), b), 1e-3)
    jax.effects_barrier()
    assert 0 < max(steps) < 40


@pytest.mark.parametrize("flaw", ["negative weights", "two kernels", slow("complex weights")])
def test_what_only_looks_like_normal_equations_is_solved(flaw, rng):
    first = second = L.convolve(blur(), GRID, "wrap")
    weights = rng.uniform(0.5, 1, GRID)
    if flaw == "negative weights":
        weights[10:30, 10:30] *= -1
    elif flaw == "complex weights":
        weights = weights * numpy.exp(1j * rng.uniform(0, 1, GRID))
    else:
        second = L.convolve(rng.random((5, 5)) / 12, GRID, "wrap")
    a = first.T @ L.diag(weights) @ second + 0.2 * L.eye(SIZE)
    assert "preconditioned cg" in route_of(a)
    assert_as_good_as_dense(a, rng.random(SIZE).astype("float32"))


def test_a_reflected_kernel_need_not_be_symmetric(rng):
    b = rng.random(SIZE).astype("float32")
    kernels = numpy.stack([blur(), blur() + numpy.eye(5, dtype="float32") / 9])

    def make(kernel):
        return gram(L.convolve(kernel, GRID, "reflect")) + smoothing(0.01, pad=True)

    assert "the cosine transform if" in route_of(make(kernels[1]))
    assert_as_good_as_dense(make(kernels[1]), b)
    together = jax.vmap(lambda kernel: solve(make(kernel), b))(kernels)
    close(together, [solve(make(kernel), b) for kernel in kernels], 1e-4)
    logs = jax.vmap(lambda kernel: np.linalg.slogdet(make(kernel))[1])(kernels)
    close(logs[0], numpy.linalg.slogdet(numpy.asarray(np.to_dense(make(kernels[0]))))[1], 1e-5)
    assert numpy.isnan(logs[1])


@pytest.mark.parametrize("scale", [0.0, 1.0], ids=["symmetric", "not"])
def test_derivatives_that_break_the_symmetry(scale, x64):  # noqa: F811
    def make(library, vector):
        kernel = blur(3) + vector[:9].reshape(3, 3)
        return gram(library.convolve(kernel, (3, 4), "reflect")) + library.eye(12)

    compare(make, scale * parameters(0, "float64"))


def subsampled(library, vector, grid, starts, steps):
    index = tuple(map(slice, starts, [None] * len(grid), steps))
    kernel = vector[: 3 ** len(grid)].reshape([3] * len(grid))
    return library.select(grid, index) @ library.convolve(kernel, grid, "wrap")


THIN = {
    "odd steps": lambda L, v: gram(subsampled(L, v, (6, 9), (1, 2), (2, 3))) + L.eye(54),
    "the first axis": lambda L, v: gram(subsampled(L, v, (8, 3), (3, 0), (4, 1))) - L.eye(24) / 7,
    "three axes": lambda L, v: gram(subsampled(L, v, (2, 3, 8), (1, 0, 1), (2, 1, 2))) + L.eye(48),
    "two frames": lambda L, v: (
        gram(subsampled(L, v, (4, 6), (0, 1), (2, 2)))
        + gram(subsampled(L, v[9:], (4, 6), (1, 0), (2, 2)))
        + L.eye(24)
    ),
    "a singular diagonal": lambda L, v: (
        gram(subsampled(L, v, (4, 10), (0, 1), (2, 2))) + gram(L.diff((4, 10), wrap=True))
    ),
    "no blur": lambda L, v: (
        gram(L.select((12,), numpy.s_[2::3])) + v[0] * gram(L.diff((12,), wrap=True))
    ),
    "a bank with two outputs": lambda L, v: (
        gram(L.filter_bank(v[:54].reshape(2, 9, 3), (4,), "wrap")) + L.eye(36)
    ),
    "a subsampled bank": lambda L, v: (
        gram(
            L.select((1, 6), numpy.s_[:, 1::2])
            @ L.filter_bank(v[:9].reshape(1, 3, 3), (6,), "wrap")
        )
        + L.diag(3 + v[9:12, None], (3, 6))
    ),
}


@pytest.mark.parametrize("name", THIN)
@pytest.mark.parametrize("dtype", ["float64", slow("complex128")])
def test_thin_symbols(name, dtype, x64):  # noqa: F811
    vector = parameters(1, dtype)
    assert "with Woodbury's identity at" in route_of(THIN[name](LAZY, vector))
    compare(THIN[name], vector, has_gradient=name in ("odd steps", "a singular diagonal"))


@pytest.mark.parametrize("weight", [1e-4, 1.0])
def test_super_resolution_in_single_precision(weight, rng):
    a = L.select(GRID, numpy.s_[::4, 1::4]) @ L.convolve(blur(7), GRID, "wrap")
    for penalty in smoothing(weight, wrap=True), weight * L.eye(SIZE):
        assert "the coarse grid" in route_of(gram(a) + penalty)
        assert_as_good_as_dense(gram(a) + penalty, rng.random(SIZE).astype("float32"))


def test_a_cheap_stencil_is_factorised(rng):
    weights = numpy.ones((64, 64), "float32")
    weights[8:56, 8:56] = 0
    laplacian = gram(L.diff((64, 64)))
    a = L.diag(weights) + 0.01 * laplacian @ laplacian
    assert "a sparse factorisation" in route_of(a)
    assert_as_good_as_dense(a, weights * rng.random((64, 64)).astype("float32"))
    line = gram(L.diff(100_000, 0)) + L.diag(np.arange(100_000) % 999 == 0)
    assert "a sparse factorisation" in route_of(line)
    cube = gram(L.diff((40,) * 3)) + L.diag(rng.random((40,) * 3))
    assert "preconditioned cg" in route_of(cube)


def test_the_inverse_of_a_stencil_gives_its_diagonal(rng):
    weights = rng.uniform(1, 2, (5, 6))
    a, dense = (gram(x.diff((5, 6))) + x.diag(weights) for x in (LAZY, DENSE))
    close(np.diagonal(L.inv(a)), numpy.linalg.inv(dense).diagonal(), 1e-5)
