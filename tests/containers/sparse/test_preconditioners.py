"""``np.sparse.preconditioner``, alone and in other libraries' solvers."""

import copy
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
from jnpdispatch._solvers.preconditioners import preconditioner as preconditioners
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


def test_building_is_repeatable_and_never_touches_numpy_s_generator(multigrid, monkeypatch):
    for name in "rand", "random", "seed", "get_state", "set_state":
        monkeypatch.setattr(numpy.random, name, None)
    assert_identical(preconditioner(POISSON, "amg"), multigrid)


def steps(solver, matrix, M, rtol=1e-8):
    seen, b = [], numpy.random.default_rng(0).normal(size=matrix.shape[0])
    x, info = solver(matrix, b, M=M, rtol=rtol, callback=seen.append)
    assert info == 0 and residual(matrix, x, b) < 2 * rtol
    return len(seen)


@pytest.mark.parametrize("cell_number", [100, 100 / 61])
def test_convection(cell_number):
    upwind = [-1 - cell_number, 2 + cell_number, -1.0]
    line = scipy.sparse.diags_array(upwind, offsets=[-1, 0, 1], shape=(60, 60))
    with jax.enable_x64(True):
        matrix = scipy.sparse.kronsum(line, line, "csr")
        assert steps(scipy.sparse.linalg.bicgstab, matrix, preconditioner(matrix, "amg")) < 15


@pytest.mark.parametrize("kind", [scipy.sparse.bsr_array, np.scipy.sparse.bsr_array])
def test_elasticity(kind):
    matrix = scipy.sparse.bsr_array(pyamg.gallery.linear_elasticity((50, 50))[0])
    with jax.enable_x64(True):
        assert steps(scipy.sparse.linalg.cg, matrix, preconditioner(kind(matrix), "amg")) < 20


@pytest.mark.parametrize(
    "options",
    [
        {"smooth": "energy"},
        {"strength": [("symmetric", {"theta": 0.1}), "evolution"], "max_coarse": 5},
        {
            "aggregate": (
                "predefined",
                {"AggOp": scipy.sparse.kron(scipy.sparse.eye_array(288), numpy.ones((2, 1)))},
            )
        },
        {"max_levels": 3, "max_coarse": 1, "improve_candidates": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_pyamgs_keywords_give_its_levels(options):
    theirs = pyamg.smoothed_aggregation_solver(
        POISSON.astype(float), **{"max_coarse": 200} | copy.deepcopy(options)
    )
    M = preconditioner(POISSON, "amg", **options)
    assert [len(x.scales) for x in M._levels][:2] == [x.A.shape[0] for x in theirs.levels[:-1]][:2]
    assert len(M._levels) + 1 == len(theirs.levels)
    assert steps(scipy.sparse.linalg.cg, POISSON, M, 1e-4) < 12


def test_smoothers_are_heeded():
    def error_after(**options):
        return residual(POISSON, preconditioner(POISSON, "amg", **options)(B))

    more, fewer = (("jacobi", {"omega": 4 / 3, "iterations": n}) for n in (6, 1))
    errors = [error_after(presmoother=x, postsmoother=x) for x in (more, fewer, None)]
    assert errors[0] < errors[1] / 3 and errors[1] < errors[2] / 2


@pytest.mark.parametrize("kind", [S, np.sparse.DynamicArray, jax.numpy.asarray, np.lazy.aslinear])
def test_jacobi_on_traced_values(kind):
    A = kind(POISSON[:9, :9].toarray())
    found = jax.jit(jax.value_and_grad(lambda t: preconditioner(t * A, "jacobi")(B[:9]).sum()))
    assert_same(found(numpy.float32(2)), (B[:9].sum() / 8, -B[:9].sum() / 16))


def test_jacobi_of_a_product_of_maps():
    A = np.lazy.aslinear(S(POISSON[:, :9]))
    M = preconditioner(A.T @ A + 2 * np.lazy.eye(9, dtype="float32"), "jacobi")
    assert_same(M(B[:9]), B[:9] / ((POISSON.T @ POISSON).diagonal()[:9] + 2))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "options"),
    [("jacobi", {}), ("amg", {}), ("amg", {"max_coarse": 10}), ("amg", {"max_coarse": 999})],
)
def test_refresh(kind, options, compiles):
    def matrix(seed):
        weights = scipy.sparse.diags_array(numpy.random.default_rng(seed).uniform(0, 0.3, 576))
        return S((100 * (POISSON + weights)).astype("float32"))

    first, refresh = preconditioner(POISSON, kind, **options), jax.jit(lambda M, A: M.refresh(A))
    later, (A, other) = first, map(matrix, range(2))
    later = refresh(later, other)
    first.refresh(other)
    compiles.clear()
    found = refresh(later, A), first.refresh(A)
    assert not compiles
    fresh = steps(scipy.sparse.linalg.cg, A.to_scipy(), preconditioner(A, kind, **options), 1e-4)
    for M in found:
        assert jax.tree.structure(M) == jax.tree.structure(first)
        assert steps(scipy.sparse.linalg.cg, A.to_scipy(), M, 1e-4) <= fresh + 1
        assert residual(A.to_scipy(), M(B)) < 0.6


def test_refresh_takes_fewer_entries_but_no_others(multigrid):
    diagonal = 2 * np.sparse.eye(576, dtype="float32")
    assert residual(diagonal.to_scipy(), multigrid.refresh(diagonal)(B)) < 0.1
    with pytest.raises(ValueError, match="outside the first pattern"):
        multigrid.refresh(diagonal + diagonal[::-1])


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
        (jax.jit(lambda A: preconditioner(A, "amg")), TypeError, "cannot be traced.*refresh"),
        (lambda A: preconditioner(A, "amg", presmoother="sor"), ValueError, "presmoother='sor'"),
        (lambda A: preconditioner(A, "amg", coarse_solver="cg"), ValueError, "coarse_solver"),
        (lambda A: preconditioner(A, "amg", keep=True), TypeError, r"no use for \['keep'\]"),
        (
            lambda A: preconditioner(A, "jacobi").refresh(A[:2, :2]),
            ValueError,
            r"refresh.*\(2, 2\)",
        ),
        (lambda A: preconditioner(A, "jacobi").refresh(1j * A), ValueError, "refresh.*complex"),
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
