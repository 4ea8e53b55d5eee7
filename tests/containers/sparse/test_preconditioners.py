"""``np.sparse.preconditioner``, alone and in other libraries' solvers."""

import pickle
import sys

import jax
import lineax
import numpy
import pyamg
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jax.scipy.sparse.linalg import cg

import jnpdispatch as np
from jnpdispatch.containers.sparse.linalg import preconditioners
from tests.helpers import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("never_densify")
S, preconditioner = np.sparse.asarray, np.sparse.preconditioner
POISSON = scipy.sparse.csr_array(pyamg.gallery.poisson((24, 24), dtype="float32"))
B = numpy.random.default_rng(0).normal(size=576).astype("float32")


def residual(matrix, x, b=B):
    return numpy.linalg.norm(matrix @ numpy.asarray(x) - b) / numpy.linalg.norm(b)


def band(*values):
    return scipy.sparse.diags_array(values, offsets=[-1, 0, 1], shape=POISSON.shape, dtype=None)


@pytest.fixture(scope="module")
def multigrid():
    return preconditioner(POISSON, "amg")


@pytest.mark.parametrize("kind", [S, np.sparse.DynamicArray, numpy.asarray])
@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_jacobi(kind, dtype):
    M = preconditioner(kind(numpy.array([[2, 1], [0, -4]], dtype)), "jacobi")
    assert M.shape == (2, 2) and M.dtype.kind == ("f" if dtype == "int32" else "c")
    numpy.testing.assert_array_equal(M(np.ones(2)), [0.5, -0.25])
    numpy.testing.assert_array_equal(M @ np.eye(2), [[0.5, 0], [0, -0.25]])


def test_a_cycle_is_symmetric_definite_and_near_the_inverse(multigrid):
    dense = numpy.asarray(multigrid(numpy.eye(576, dtype="float32")))
    assert repr(multigrid) == "Preconditioner(shape=(576, 576), levels=2)"
    numpy.testing.assert_allclose(dense, dense.T, atol=1e-5)
    spectrum = scipy.linalg.eigvalsh(dense, POISSON.toarray(), type=2)
    assert spectrum.min() > 0.5 and spectrum.max() < 1.001


def test_transforms(multigrid):
    x = multigrid(B)
    assert_same(jax.jit(jax.vmap(lambda M, b: M(b), (None, 0)))(multigrid, B[None]), x[None])
    assert_same(jax.jit(jax.grad(lambda b: b @ multigrid(b)))(B), 2 * x)
    assert_same(pickle.loads(pickle.dumps(multigrid))(B), x, 0)
    blocks = np.blockarray([B[:6].reshape(2, 3), B[6:]])
    assert multigrid(blocks).shape == blocks.shape
    assert_same(multigrid(blocks), x)


def test_in_jax_s_solvers(multigrid):
    A = S(POISSON)

    @jax.jit
    def energy_and_solution(scale, M):
        def energy(scale):
            x = cg(lambda v: scale * (A @ v), B, M=M, maxiter=8)[0]
            return x @ B, x

        return jax.value_and_grad(energy, has_aux=True)(scale)

    (energy, x), slope = energy_and_solution(numpy.float32(1), multigrid)
    plain = scipy.sparse.linalg.cg(POISSON, B, maxiter=8)[0]
    assert residual(POISSON, x) < 1e-4 < 0.05 < residual(POISSON, plain)
    assert_same(slope, -energy, 1e-4)


def test_in_lineax(multigrid):
    A, tag = S(POISSON), lineax.positive_semidefinite_tag
    operator, M = (lineax.FunctionLinearOperator(f, B, tag) for f in (lambda v: A @ v, multigrid))
    solver = lineax.CG(1e-4, 1e-4, max_steps=12)
    found = lineax.linear_solve(operator, B, solver, options={"preconditioner": M})
    assert residual(POISSON, found.value) < 1e-4


@pytest.mark.parametrize(
    ("matrix", "solver", "options"),
    [
        (POISSON + band(-0.3j, 0.6, 0.3j), scipy.sparse.linalg.cg, {}),
        (POISSON + band(-0.5, 0.5, 0.0), scipy.sparse.linalg.bicgstab, {}),
        (-POISSON, scipy.sparse.linalg.bicgstab, {"max_coarse": 10, "B": numpy.ones((576, 1))}),
    ],
    ids=["hermitian", "unsymmetric", "negative, with options"],
)
def test_in_scipy_s_solvers(matrix, solver, options):
    with jax.enable_x64(True):
        matrix = matrix.astype(numpy.promote_types(matrix.dtype, float))
        M = preconditioner(matrix, "amg", **options)
        x, info = solver(matrix, B.astype(M.dtype), M=M, rtol=1e-9, maxiter=15)
    assert M.dtype == matrix.dtype and info == 0 and residual(matrix, x) < 1e-8


def test_a_penalty_on_one_row_does_not_hide_the_others():
    dense = POISSON[:20, :20].toarray()
    dense[0, 0] = 1e12
    assert_same(preconditioner(dense, "amg")(B[:20]), numpy.linalg.solve(dense, B[:20]))


def test_a_singular_laplacian():
    matrix = (POISSON - scipy.sparse.diags_array(POISSON.sum(1))).astype("float32")
    b = B - B.mean()
    x, info = scipy.sparse.linalg.cg(
        matrix, b, M=preconditioner(matrix, "amg"), rtol=1e-4, maxiter=10
    )
    assert info == 0 and residual(matrix, x, b) < 2e-4


def test_a_large_coarsest_level_is_only_smoothed(monkeypatch):
    monkeypatch.setattr(preconditioners, "_MOST_DENSE", 100)
    M = preconditioner(POISSON, "amg", max_levels=1)
    assert max(leaf.size for leaf in jax.tree.leaves(M)) < 2 * POISSON.nnz
    assert residual(POISSON, M(B)) < 0.5


def test_building_is_repeatable_and_leaves_numpy_s_generator_alone(multigrid):
    numpy.random.random()  # noqa: NPY002
    before = pickle.dumps(numpy.random.get_state())  # noqa: NPY002
    assert_identical(preconditioner(POISSON, "amg"), multigrid)
    assert pickle.dumps(numpy.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("kind", ["jacobi", "amg"])
def test_an_empty_matrix_and_a_constant_under_jit(kind):
    assert preconditioner(numpy.zeros((0, 0)), kind)(np.zeros(0)).shape == (0,)
    A = 2 * np.sparse.eye(3)
    assert_same(jax.jit(lambda b: preconditioner(A, kind)(b))(np.ones(3)), np.ones(3) / 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: preconditioner(A, "ilu"), ValueError, "'jacobi' or 'amg', not 'ilu'"),
        (lambda A: preconditioner(A, "jacobi", B=1), TypeError, "no options"),
        (lambda A: preconditioner(A[:2], "amg"), ValueError, "square matrix"),
        (lambda A: preconditioner(A[::-1], "amg"), ValueError, "zero in row 0.*factorize"),
        (lambda A: preconditioner(A.with_values([1, numpy.inf, 1]), "amg"), ValueError, "finite"),
        (lambda A: preconditioner(A, "jacobi")(np.ones(1)), ValueError, r"the shape \(1,\)"),
        (jax.jit(lambda A: preconditioner(A, "jacobi")), TypeError, "cannot be traced.*outside"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.sparse.eye(3))


def test_only_multigrid_needs_pyamg(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyamg", None)
    assert_same(preconditioner(POISSON, "jacobi")(B), B / 4)
    with pytest.raises(ImportError, match=r"needs pyamg: pip install 'jnpdispatch\[amg\]'"):
        preconditioner(POISSON, "amg")
