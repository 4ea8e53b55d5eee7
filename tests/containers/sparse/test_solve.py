"""Direct and iterative solves."""

import copy
import gc
import pickle
import weakref

import jax
import lineax
import numpy
import pytest
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch._solvers.direct import factors, keeping
from tests.helpers import assert_same, check, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S, factorize = np.sparse.asarray, np.sparse.factorize


@pytest.fixture(params=["float32", "complex64"])
def system(request, rng):
    values = holey(rng, (6, 6), 0.4, request.param) + 9 * numpy.eye(6, dtype=request.param)
    return S(values), holey(rng, (6, 3), 1)


def test_solve(system):
    A, B = system
    check(
        lambda a, b: (
            np.linalg.solve(a, b),
            np.linalg.solve(a, b[:, 0]),
            np.linalg.solve(a, np.stack([b, b])),
        ),
        A,
        B,
    )
    check(lambda a, b: jax.vmap(np.linalg.solve, (None, 1))(a, b), A, B)
    check(lambda a, b: jax.vmap(lambda t: np.linalg.solve(a * t, b))(np.arange(1.0, 3)), A, B)
    check(
        lambda a, b: np.linalg.solve_triangular(a, b, "C", lower=True, unit_diagonal=True),
        A,
        B,
        tolerance=1e-4,
    )
    twice = np.sparse.eye(2, dtype=int) + np.sparse.eye(2, dtype=int)
    assert_same(np.linalg.solve(twice, np.eye(2)), 0.5 * np.eye(2))


@pytest.mark.quick
def test_solve_derivatives(system):
    A, B = system
    gradient = jax.grad(lambda a, b: np.sum(np.abs(np.linalg.solve(a, b)) ** 2), (0, 1))
    (in_a, in_b), (dense_a, dense_b) = gradient(A, B), gradient(np.to_dense(A), B)
    assert_same((in_a.values, in_b), (dense_a[A.coords], dense_b))
    check(lambda a, b: jax.jvp(np.linalg.solve, (a, b), (a * a, b)), A, B)


def test_factorize_factors_once(system, monkeypatch):
    A, B = system
    solver = np.sparse.factorize(A)
    monkeypatch.setattr(scipy.sparse.linalg, "splu", None)
    for x in solver(B), solver.solve(B), jax.jit(lambda s, b: s(b))(solver, B):
        assert_same(x, np.linalg.solve(np.to_dense(A), B))


@pytest.mark.parametrize(
    "values",
    [
        [[1.0, 2.0], [2.0, 4.0]],
        [[1.0, 1.0], [0.0, 0.0]],
        [[0.0, 0.0], [0.0, 0.0]],
        [[numpy.nan, 1.0], [1.0, 1.0]],
    ],
)
def test_singular_matrices_give_nan(values):
    for solve in jax.jit(np.linalg.solve), lambda a, b: np.sparse.factorize(a)(b):
        assert not np.isfinite(solve(S(values), np.ones(2))).any()


def test_iterative_solvers():
    A, b = np.sparse.diags([-1.0, 3.0, -1.0], [-1, 0, 1], (20, 20)), np.arange(20.0)
    expected = np.linalg.solve(np.to_dense(A), b)
    for solver in jax.scipy.sparse.linalg.cg, jax.scipy.sparse.linalg.gmres:
        assert_same(solver(lambda x: A @ x, b)[0], expected, 1e-3)
    operator = lineax.FunctionLinearOperator(lambda x: A @ x, jax.eval_shape(lambda: b))
    assert_same(lineax.linear_solve(operator, b, lineax.GMRES(1e-5, 1e-5)).value, expected, 1e-3)


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each factorisation that the host makes, with the kernel turned off."""
    references = []

    class Factors(factors.Factors):
        def __init__(self, *args):
            super().__init__(*args)
            references.append(weakref.ref(self))

    monkeypatch.setattr(keeping, "Factors", Factors)
    with np.options(native=False):
        yield references


def test_solvers_are_values(system):
    A, B = system
    x, solver = np.linalg.solve(np.to_dense(A), B), factorize(A)
    for twin in pickle.loads(pickle.dumps(solver)), copy.deepcopy(solver), jax.jit(factorize)(A):
        assert_same(twin(B), x)
    halving = factorize(2 * A)
    choose = jax.jit(lambda first: jax.lax.cond(first, lambda: solver, lambda: halving)(B))
    assert_same((choose(True), choose(False)), (x, x / 2))


def test_a_known_pattern_compiles_nothing(system, compiles):
    A, B = system
    matrices = [A.with_values(numpy.asarray(A.values) * k) for k in (1, 2, 4)]
    first = factorize(matrices[0])(B)
    compiles.clear()
    later = [factorize(matrix)(B) for matrix in matrices[1:]]
    assert not compiles
    assert_same(later, [first / 2, first / 4])


@pytest.mark.parametrize("solve", [np.linalg.solve, np.linalg.solve_triangular])
def test_factors_live_as_long_as_their_matrix(made, solve):
    A = np.sparse.diags([2.0, 1.0], [0, 1], (5, 5))
    jax.block_until_ready([solve(A, np.ones(5) * k) for k in (1.0, 2.0)])
    assert len(made) == 1 and made[0]() is not None
    del A
    gc.collect()
    assert made[0]() is None


def test_traced_values_are_factorised_once(made, system):
    A, B = system

    def march(a):
        solvers = [factorize(k * a) for k in (6, 7, 8)]
        return jax.lax.fori_loop(0, 4, lambda _, x: sum(s(x) for s in solvers), B.astype(A.dtype))

    jax.block_until_ready(jax.jit(march)(A))
    assert len(made) == 3
    jax.block_until_ready(jax.grad(lambda a: np.abs(np.linalg.solve(a, B)).sum())(5 * A))
    assert len(made) == 4


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_x64_in_a_context_while_the_host_is_called_from_another_thread(dtype):
    with jax.enable_x64(True):
        A = np.sparse.diags([3.0, 1.0], [0, 1], (600, 600), dtype)
        slowly = jax.jit(lambda m: np.linalg.matrix_power(m, 8)[0] * 600 / 7)
        for _ in range(2):  # the second time, b is not ready while anything compiles
            x = np.linalg.solve(A, slowly(np.full((600, 600), 1 / 600)))
        assert_same(A @ x, np.full(600, 1 / 7, dtype), 1e-13)


def test_a_block_vector_comes_back_flat():
    b = np.blockarray([np.ones((2, 2)), np.arange(3.0)])
    x = factorize(2 * np.sparse.eye(7))(b)
    np.testing.assert_allclose(np.reshape(x, b.shape), b / 2)


@pytest.mark.parametrize("solve", [np.linalg.solve, np.linalg.solve_triangular])
def test_a_huge_dense_result_is_refused(solve):
    with pytest.raises(np.DensifyError, match="densify_limit"):
        solve(np.sparse.eye(10**5), np.sparse.eye(10**5))
