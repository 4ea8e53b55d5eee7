"""Inputs that once gave a wrong value, NaN, a hang or a refusal, each with its right value."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._solvers import rescue
from jnpdispatch._solvers.direct.factors import Factors
from jnpdispatch._solvers.direct.multifrontal import OnHost
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import temporaries
from tests.solvers.problems import S, error, line

pytestmark = pytest.mark.usefixtures("never_densify")
Z, solve, slogdet = np.lazy, np.linalg.solve, np.linalg.slogdet


def differences(n, corners=0.0):
    """The dense ``D.T @ D``, with a penalty on its corners."""
    d = numpy.diff(numpy.eye(n), axis=0)
    return (d.T @ d + numpy.diag([corners, *[0] * (n - 2), corners])).astype("float32")


def kronsum(a, b):
    a, b = a.astype(float), b.astype(float)
    return numpy.kron(a, numpy.eye(len(b))) + numpy.kron(numpy.eye(len(a)), b)


def noise(*shape):
    return numpy.random.default_rng(shape).normal(size=shape).astype("float32")


@pytest.mark.parametrize(("dtype", "penalty"), [("float32", 1e6), ("float64", 1e20)])
def test_a_penalty_does_not_hide_the_other_rows(dtype, penalty):
    weights, wanted = numpy.zeros(101, dtype), numpy.linspace(1, 3, 101, dtype=dtype)
    weights[[0, -1]] = penalty
    with jax.enable_x64(dtype == "float64"):
        D = Z.diff((101,), dtype=dtype)
        for run in solve, jax.jit(solve):
            found = run(D.T @ D + Z.diag(weights), weights * wanted)
            assert error(found, wanted) < 300 * numpy.finfo(dtype).eps


def test_scaled_rows():
    scales, column, b = numpy.logspace(0, 8, 50, dtype="f"), numpy.zeros(50, "f"), noise(50)
    column[:2] = 4, 1
    dense = scales[:, None] * scipy.linalg.toeplitz(column.astype(float))
    found = solve(Z.diag(scales) @ Z.toeplitz(column), scales * b)
    assert error(found, numpy.linalg.solve(dense, scales * b)) < 1e-6


def test_a_kronsum_with_a_penalty():
    factors, b = (differences(10), differences(12, 1e6)), noise(120)
    assert error(solve(Z.kronsum(*factors), b), numpy.linalg.solve(kronsum(*factors), b)) < 2e-6
    factors = differences(10), differences(12, 1e8)
    assert error(slogdet(Z.kronsum(*factors)), numpy.linalg.slogdet(kronsum(*factors))) < 1e-6


@pytest.mark.optimised
def test_inpainting_a_large_hole():
    weights, D = numpy.ones((64, 64), "float32"), Z.diff((64, 64))
    weights[8:56, 8:56] = 0
    laplacian = scipy.sparse.kronsum(*[scipy.sparse.csr_array(differences(64).astype(float))] * 2)
    matrix = scipy.sparse.diags_array(weights.ravel()) + 0.01 * laplacian @ laplacian
    b = (weights * noise(64, 64)).ravel()
    found = solve(Z.diag(weights) + 0.01 * (D.T @ D) @ (D.T @ D), b)
    assert error(found, scipy.sparse.linalg.spsolve(matrix.tocsc(), b)) < 1e-3


def test_exponentials_whose_squarings_would_magnify_rounding():
    stiff = 1e6 * Z.kronsum(-differences(20), -differences(20))
    assert error(linalg.expm_multiply(stiff, np.ones(400)), numpy.ones(400)) < 2e-5  # eps / gap
    cancelling = Z.kronsum(100 * np.eye(3), -100 * np.eye(3))
    assert error(linalg.expm_multiply(cancelling, np.ones(9)), numpy.ones(9)) < 1e-5


@pytest.mark.parametrize("size", [4, 65])
@pytest.mark.parametrize("make", [Z.diag, np.sparse.diags], ids=["map", "sparse"])
def test_the_gradient_of_a_singular_determinant(make, size):
    found = jax.grad(lambda d: np.linalg.det(make(d)))(np.ones(size).at[0].set(0))
    assert error(found, numpy.eye(size)[0]) < 1e-5


def test_matrices_on_which_restarted_loops_stall():
    column, row, b = noise(3, 300)
    dense = scipy.linalg.toeplitz(column, row).astype(float)
    assert error(solve(Z.toeplitz(column, row), b), numpy.linalg.solve(dense, b)) < 1e-4
    factors, b = noise(2, 40, 40), noise(1600)
    assert error(solve(Z.kronsum(*factors), b), numpy.linalg.solve(kronsum(*factors), b)) < 1e-3


def test_an_ill_conditioned_gaussian_process_keeps_its_answer():
    kernels = [
        numpy.exp(-(numpy.subtract(*numpy.indices((n, n))) ** 2) / 50).astype("f") for n in (24, 25)
    ]
    dense, b = numpy.kron(*(k.astype(float) for k in kernels)) + 1e-4 * numpy.eye(600), noise(600)
    assert (
        error(solve(Z.kron(*kernels) + 1e-4 * Z.eye(600), b), numpy.linalg.solve(dense, b)) < 0.02
    )


def test_where_a_formula_does_not_hold():
    d, u = numpy.arange(600, dtype="float32") / 300, noise(600, 3)
    dense = numpy.diag(d) + u.astype(float) @ u.T
    found, slopes = jax.value_and_grad(lambda d: slogdet(Z.diag(d) + Z.low_rank(u, u))[1])(d)
    assert error(found, numpy.linalg.slogdet(dense)[1]) < 1e-4
    assert error(slopes, numpy.linalg.inv(dense).diagonal()) < 1e-3
    a, b = (x - x.T for x in noise(2, 24, 24))
    assert error(np.linalg.eigvalsh(Z.kron(a, b)), numpy.linalg.eigvalsh(numpy.kron(a, b))) < 1e-5


def test_a_batch_of_kronecker_solves_finishes():
    """In a process of its own, whose pool of threads is as small as the machine."""
    script = """if True:
        import jax, numpy
        import jnpdispatch as np
        rng = numpy.random.default_rng(0)
        factors = [rng.normal(size=(64, n, n)) + 20 * numpy.eye(n) for n in (32, 31, 33)]
        solve = lambda *xs: np.linalg.solve(np.lazy.kron(*xs), np.ones(32 * 31 * 33))
        batched = jax.jit(jax.vmap(solve))
        print(all(np.isfinite(batched(*factors)).all() for _ in range(5)))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert done.stdout == b"True\n"


def test_a_rescue_runs_only_for_the_items_that_need_it(monkeypatch):
    calls, densified = [], rescue.densified

    def noted(matrix, dtype):
        jax.debug.callback(lambda: calls.append(1))
        return densified(matrix, dtype)

    monkeypatch.setattr(rescue, "densified", noted)
    first, b = differences(7) + numpy.eye(7, dtype="f"), noise(77)
    batched = jax.jit(jax.vmap(lambda second: solve(Z.kronsum(first, second), b)))
    for corners, count in ([0, 1, 2], 0), ([0, 1e9, 2], 1):
        seconds = numpy.stack([differences(11, x) for x in corners])
        wanted = [numpy.linalg.solve(kronsum(first, x), b) for x in seconds]
        assert error(batched(seconds), wanted) < 1e-6
        jax.effects_barrier()
        assert len(calls) == count


def test_a_batch_reserves_one_dense_matrix_for_its_rescue():
    batched = jax.vmap(lambda second: solve(Z.kronsum(differences(32), second), np.ones(1024)))
    assert temporaries(batched, noise(64, 32, 32)) < 8 * 4 * 1024**2


def test_only_the_last_matrix_keeps_its_factors():
    def alive():
        gc.collect()
        return sum(isinstance(x, Factors | OnHost) for x in gc.get_objects())

    before, matrices = alive(), [S(line(n)) for n in range(900, 910)]
    for i, matrix in enumerate(matrices):
        with np.options(native=bool(i % 2)):
            solve(matrix, np.ones(len(matrix)))
    assert alive() <= before + 1


def test_scipy_gets_numpy_values_as_they_are():
    values = 1e6 * numpy.r_[numpy.linspace(1, 2, 200), 50, 100]
    with pytest.raises(linalg.ArpackNoConvergence) as caught:
        linalg.eigsh(scipy.sparse.diags_array(values), 5, maxiter=2, v0=numpy.ones(202))
    numpy.testing.assert_allclose(sorted(caught.value.eigenvalues), [5e7, 1e8])

    matrix, b, ours, theirs = 1e6 * line(50), noise(50).astype(float), [], []
    linalg.gcrotmk(matrix, b, CU=ours)
    scipy.sparse.linalg.gcrotmk(matrix, b, CU=theirs)
    numpy.testing.assert_array_equal(ours[0][1], theirs[0][1])

    given = {"M": 1e-8 * scipy.sparse.eye_array(50).tocsc(), "v0": b}
    found, wanted = (x.eigs(matrix, 3, **given)[1] for x in (linalg, scipy.sparse.linalg))
    numpy.testing.assert_allclose(found, wanted)


def test_numpy_operators_in_single_precision():
    matrix, b = (line(50) + scipy.sparse.eye_array(50)).astype("float32").tocsc(), noise(50)
    M = linalg.LinearOperator(matrix.shape, scipy.sparse.linalg.spilu(matrix).solve, dtype="f")
    x, info = linalg.gmres(matrix, b, M=M)
    assert (info, x.dtype) == (0, "float32") and error(matrix @ x, b) < 1e-5
    X = noise(200, 40)
    gram = linalg.LinearOperator((40, 40), lambda v: X.T @ (X @ v), dtype="float32")
    assert error(linalg.eigsh(gram, 3)[0], numpy.linalg.eigvalsh(X.T @ X)[-3:]) < 1e-5


@pytest.mark.extra("cvxopt")
def test_a_shift_on_numpy_values_uses_no_factoriser_of_ours(monkeypatch):
    monkeypatch.setattr(Factors, "__init__", None)
    found = linalg.eigsh(line(100).tocsc(), 2, sigma=0)[0]
    assert error(found, 2 - 2 * numpy.cos(numpy.pi * numpy.arange(1, 3) / 101)) < 1e-10


def test_a_zero_shift():
    graph = kronsum(differences(12), differences(13))
    found = linalg.eigsh(S(graph.astype("float32")), 5, sigma=0.0)[0]
    assert error(found, numpy.linalg.eigvalsh(graph)[:5]) < 1e-5
    stiffness, masses = line(100).toarray(), numpy.diag(numpy.arange(100) % 10 == 3) * 1.0
    found = linalg.eigsh(S(stiffness.astype("f")), 4, S(masses.astype("f")), sigma=0.0)[0]
    assert error(found, 1 / scipy.linalg.eigvalsh(masses, stiffness)[:-5:-1]) < 1e-4


@pytest.mark.parametrize("drift", [0.01, 0.9])
def test_a_preconditioner_with_no_adjoint_is_not_applied_without_end(drift):
    steps = scipy.sparse.diags_array([-drift, drift], offsets=[-1, 1], shape=(30, 30))
    matrix = scipy.sparse.kronsum(line(30) + steps, line(30)).astype("float32").tocsc()
    ilu, calls, b = scipy.sparse.linalg.spilu(matrix), [], noise(900)

    def apply(x):
        calls.append(1)
        return ilu.solve(numpy.asarray(x, "float32"))

    M = linalg.LinearOperator(matrix.shape, apply, dtype="float32")
    found = jax.grad(lambda b: linalg.gmres(S(matrix), b, M=M)[0].sum())(jnp.asarray(b))
    assert error(found, scipy.sparse.linalg.spsolve(matrix.T, numpy.ones(900))) < 1e-3
    assert len(calls) < 60


def test_every_square_type_takes_a_route(scope):
    @jax.tree_util.register_pytree_node_class
    class Smoother(extend.Operators):
        shape, dtype = (20_000, 20_000), numpy.dtype("float32")

        def tree_flatten(self):
            return (), None

        @classmethod
        def tree_unflatten(cls, *_):
            return cls()

    def smooth(x):
        return 3 * x - jnp.roll(x, 1, 0)

    extend.container(Smoother, materialize=lambda _: smooth(jnp.eye(20_000)))
    np.matmul.register(Smoother, extend.Dense)(lambda _, x, **options: smooth(x))
    b, doubling = jnp.asarray(noise(20_000)), 2 * Z.eye(20_000)
    assert error(solve(doubling, b), b / 2) == 0
    assert error(slogdet(doubling)[1], 20_000 * numpy.log(2)) < 1e-6
    assert "by division" in np.explain(solve, doubling, b)
    for matrix in Smoother(), linalg.LinearOperator(Smoother.shape, smooth, dtype="float32"):
        assert error(smooth(solve(matrix, b)), b) < 1e-6
    assert "a checked loop" in np.explain(solve, Smoother(), b)


def test_odd_input():
    A, b = S(line(30).astype("float32")), np.ones(30)
    eigs = jax.jit(lambda A: linalg.eigs(A, 2)[0])
    assert (
        numpy.isnan(eigs(0 * A)).all()
        and numpy.isnan(eigs(A.with_values(numpy.nan * A.values))).all()
    )
    assert jax.jit(linalg.expm_multiply)(np.zeros((0, 0)), np.zeros(0)).shape == (0,)
    assert linalg.cg(A, b, maxiter=10**10)[1] == 0
    residuals = []
    options = {"maxiter": 3, "callback": residuals.append, "callback_type": "legacy"}
    info = jax.jit(lambda A: linalg.gmres(A, b, **options)[1])(A)
    jax.effects_barrier()
    assert info == len(residuals) == 3


def test_help_names_the_loop_that_runs():
    assert "it is LGMRES" in " ".join(linalg.gcrotmk.__doc__.split())
    assert "it is BiCGStab" in " ".join(linalg.tfqmr.__doc__.split())
