"""The contract: an error within ten times a dense solve's, and NaN only where that has no digit.

Each route meets each of the seeded hardships, on both sides of each size at which a route changes.
"""

import functools

import jax
import numpy
import pytest
import scipy.linalg

import jnpdispatch as np
from jnpdispatch._solvers import rescue
from tests.helpers import slow
from tests.solvers import hardships
from tests.solvers.hardships import KINDS, LAZY, ROUTES

pytestmark = pytest.mark.usefixtures("never_densify")
SMALL = 6, 8
LARGEST_RESCUED, NOT_RESCUED = (32, 64), (3, 683)
WITH_A_RESCUE = [
    "factors in turn",
    "Woodbury",
    "loop",
    "loop, cg",
    "loop, for normal equations",
    "eigenvectors, of a sum",
]
WITH_DETERMINANT = [name for name in ROUTES if not name.startswith("loop")]
NO_DIGIT = 0.1  # a relative error


def problems(route, grid, dtype, seeds):
    for seed in range(seeds):
        rng = numpy.random.default_rng(seed)
        for kind in KINDS:
            lines = hardships.lines_for(route, rng, grid, kind, dtype)
            yield (kind, seed), rng, lines, hardships.exact_matrix(route, lines)


def check_solves(route, grid, dtype, seeds):
    @jax.jit
    def solve(lines, b):
        return np.linalg.solve(ROUTES[route](LAZY, *lines), b)

    is_rescued, eps = grid[0] * grid[1] <= rescue.DENSE_UP_TO, numpy.finfo(dtype).eps
    failures, solved = [], 0
    for case, rng, lines, matrix in problems(route, grid, dtype, seeds):
        b = hardships.right_hand_sides(rng, matrix, dtype)
        exact = hardships.exact_solution(matrix, b)
        with jax.enable_x64(dtype == "float64"):
            found = numpy.stack([solve(lines, column) for column in b.T], 1)
        ours, dense = hardships.errors(found, exact), hardships.dense_errors(rng, matrix, b, exact)
        is_wrong = ours > 10 * numpy.maximum(dense, eps)
        is_lost = ~numpy.isfinite(ours) & (dense < NO_DIGIT) & is_rescued
        failures += [(case, ours, dense)] * bool((is_wrong | is_lost).any())
        solved += numpy.isfinite(ours).all()
    assert not failures
    assert solved >= seeds * len(KINDS) / 2  # NaN is no way out


@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
@pytest.mark.parametrize("route", ROUTES)
def test_small_systems(route, dtype):
    check_solves(route, SMALL, dtype, seeds=6)


@pytest.mark.optimised
@pytest.mark.parametrize("grid", [LARGEST_RESCUED, NOT_RESCUED], ids=str)
@pytest.mark.parametrize("route", WITH_A_RESCUE)
def test_either_side_of_the_dense_rescue(route, grid):
    check_solves(route, grid, "float32", seeds=1)


@pytest.mark.optimised
@pytest.mark.parametrize("rows", [1024, 1025])
def test_either_side_of_a_dense_factor(rows):
    check_solves("Kronecker factors in turn", (2, rows), "float32", seeds=1)


def dense_error(f, rng, matrix, exact):
    found = [f(*rounded) for rounded in hardships.roundings(rng, matrix, "float32")]
    return abs(numpy.array(found) - exact).max()


def log_by_lapack(matrix, scale):
    pivots = scipy.linalg.lu_factor(matrix)[0].diagonal()
    return numpy.log(abs(pivots)).sum() - len(matrix) * numpy.log(scale)


@pytest.mark.parametrize("grid", [(8, 8), slow((5, 13))], ids=str)  # a sparse one is dense to 64
@pytest.mark.parametrize("route", WITH_DETERMINANT)
def test_determinants(route, grid):
    slogdet = jax.jit(lambda lines: np.linalg.slogdet(ROUTES[route](LAZY, *lines)))
    failures = []
    for case, rng, lines, matrix in problems(route, grid, "float32", seeds=4):
        sign, exact = numpy.linalg.slogdet(matrix)
        logs = numpy.log(abs(scipy.linalg.lu_factor(matrix)[0].diagonal()))
        dense = dense_error(log_by_lapack, rng, matrix, exact)
        # Rounding each pivot and its logarithm costs this much, however well they are known.
        dense = max(dense, numpy.finfo("float32").eps * (abs(logs).sum() + len(logs) ** 0.5))
        found = slogdet(lines)
        if dense < NO_DIGIT and not (abs(found[1] - exact) <= 10 * dense and found[0] == sign):
            failures.append((case, float(found[1] - exact), dense))
    assert not failures


@pytest.mark.parametrize(
    "route", ["FFT", "cosine transform", "eigenvectors, of a sum", "eigenvectors, of a product"]
)
def test_eigenvalues(route):
    def by_lapack(matrix, scale):
        return scipy.linalg.eigvalsh((matrix + matrix.T) / 2) / scale

    eigvalsh = jax.jit(lambda lines: np.linalg.eigvalsh(ROUTES[route](LAZY, *lines)))
    for case, rng, lines, matrix in problems(route, SMALL, "float32", seeds=4):
        exact = by_lapack(matrix, 1)
        dense = dense_error(by_lapack, rng, matrix, exact)
        assert abs(eigvalsh(lines) - exact).max() <= 10 * dense, case


@pytest.mark.optimised
@pytest.mark.parametrize("size", [30, 60])  # of the grid: only the smaller has a dense rescue
@pytest.mark.parametrize("is_hermitian", [True, False])
def test_a_singular_system_with_no_solution_is_nan(size, is_hermitian):
    @functools.partial(jax.vmap, in_axes=(0, 0, 0))
    def solve(rows, conductances, b):
        D = np.lazy.diff((size, size))
        return np.linalg.solve(np.lazy.diag(rows) @ D.T @ np.lazy.diag(conductances) @ D, b)

    rng, points = numpy.random.default_rng(0), size * size
    rows = rng.uniform(1, 1 if is_hermitian else 2, (4, size, size))
    conductances = rng.integers(1, 5, (4, 2 * (points - size))) / 4
    b = rng.normal(size=(4, points)) + numpy.array([[0.0], [0.1], [1.0], [10.0]])
    assert numpy.isnan(jax.jit(solve)(rows, conductances, b)).all()
