"""Every solver and route as users run it: in float32, with XLA's optimiser and fusions on.

The oracle is NumPy in double precision. The sparse matrix is large enough for the tuned kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg
from tests.solvers.expressions import DENSE, LAZY, NAMES, Values, square_matrices
from tests.solvers.problems import SQUARE, S, error, line

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("never_densify")]
GRID = 28, 31
MATRIX = scipy.sparse.kronsum(*map(line, GRID)) + scipy.sparse.eye_array(GRID[0] * GRID[1]) / 2
B = numpy.cos(numpy.arange(MATRIX.shape[0]) ** 2.0).astype("float32")


@functools.cache
def spectrum():
    return scipy.linalg.eigh(MATRIX.toarray())


def function_of_matrix(f):
    values, vectors = spectrum()
    return vectors @ (f(values) * (vectors.T @ B))


def iterative(name, **options):
    return lambda A, b: getattr(linalg, name)(A, b, **options)[0]


def preconditioned(kind):
    return lambda A, b: linalg.cg(A, b, M=np.sparse.preconditioner(matrix(), kind))[0]


@functools.cache
def matrix():
    return S(MATRIX.astype("float32"))


SOLVERS = {
    **{name: iterative(name) for name in SQUARE},
    **{name: iterative(name, atol=1e-6, btol=1e-6) for name in ("lsqr", "lsmr")},
    **{kind: preconditioned(kind) for kind in ("jacobi", "amg")},
    "solve": np.linalg.solve,
    "spsolve": linalg.spsolve,
    "factorize": lambda A, b: np.sparse.factorize(A)(b),
    "dynamic": lambda A, b: np.linalg.solve(np.sparse.DynamicArray(A), b),
}
WITH_GRADIENT = "cg", "gmres", "lsmr", "solve"  # one for each way to state a derivative


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers(name):
    solve, wanted = SOLVERS[name], function_of_matrix(numpy.reciprocal)
    if name not in WITH_GRADIENT:
        assert error(jax.jit(solve)(matrix(), B), wanted) < 2e-4
        return

    def energy(A, b):
        return b @ (x := solve(A, b)), x

    (of_matrix, of_b), x = jax.jit(jax.grad(energy, (0, 1), has_aux=True))(matrix(), B)
    rows, columns = of_matrix.coords
    assert max(error(x, wanted), error(of_b, 2 * wanted)) < 2e-4
    assert error(of_matrix.values, -wanted[rows] * wanted[columns]) < 1e-3


OTHERS = {
    "eigsh": (lambda A: linalg.eigsh(A, 3)[0], lambda: spectrum()[0][-3:]),
    "shifted eigsh": (lambda A: linalg.eigsh(A, 3, sigma=0.0)[0], lambda: spectrum()[0][:3]),
    "svds": (lambda A: linalg.svds(A, 3)[1].sort(), lambda: spectrum()[0][-3:]),
    "eigs": (
        lambda A: linalg.eigs(np.LinearMap(lambda x: A @ x, B), 2)[0].real.sort(),
        lambda: spectrum()[0][-2:],
    ),
    "expm_multiply": (
        lambda A: linalg.expm_multiply(-A, B),
        lambda: function_of_matrix(lambda x: numpy.exp(-x)),
    ),
    "slogdet": (lambda A: np.linalg.slogdet(A)[1], lambda: numpy.log(spectrum()[0]).sum()),
}


@pytest.mark.parametrize("name", OTHERS)
def test_spectra_and_functions(name):
    ours, oracle = OTHERS[name]
    assert error(jax.jit(ours)(matrix()), oracle()) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_routes(name):
    grid, vector = (4, 5), numpy.random.default_rng(0).uniform(-1, 1, Values.SIZE).astype("float32")

    def make(library, vector):
        return square_matrices(library, Values(vector), grid)[name]()

    @jax.jit
    def run(vector):
        a = make(LAZY, vector)
        has_route = not name.startswith("checked loop")
        return np.linalg.solve(a, B[:20]), np.linalg.slogdet(a)[1] if has_route else None

    with jax.enable_x64(True):
        dense = numpy.asarray(jax.jit(functools.partial(make, DENSE))(vector.astype(float)))
    x, log = run(jnp.asarray(vector))
    assert error(x, numpy.linalg.solve(dense, B[:20])) < 1e-4
    assert log is None or abs(log - numpy.linalg.slogdet(dense)[1]) < 1e-3
