"""Other JAX libraries, with a BlockArray as their state."""

import diffrax
import jax
import lineax
import optax
import optimistix
import pytest

import jnpdispatch as np
from jnpdispatch.testing import assert_allclose


@pytest.fixture
def b():
    return np.blockarray([[[1.0, 2.0], [3.0, 4.0]], [5.0, 6.0, 7.0]])


def operator(x):
    return 2 * x + np.mean(x)


@pytest.mark.parametrize("solver", [jax.scipy.sparse.linalg.cg, jax.scipy.sparse.linalg.gmres])
def test_jax_solvers(b, solver):
    assert_allclose(solver(operator, operator(b))[0], b, rtol=1e-4)


@pytest.mark.parametrize("solver", [lineax.CG(1e-6, 1e-6), lineax.LU()])
def test_lineax(b, solver):
    linear = lineax.FunctionLinearOperator(
        operator, jax.eval_shape(lambda: b), lineax.positive_semidefinite_tag
    )
    assert_allclose(lineax.linear_solve(linear, operator(b), solver).value, b, rtol=1e-4)


def test_optax(b):
    optimizer = optax.chain(optax.clip_by_global_norm(100), optax.adam(0.1))
    updates, _ = optimizer.update(b, optimizer.init(b))
    assert_allclose(optax.apply_updates(b, updates), b - 0.1, rtol=1e-4)


def test_optimistix(b):
    root = optimistix.root_find(
        lambda x, _: x**2 - b, optimistix.Newton(1e-6, 1e-6), np.ones_like(b)
    )
    assert_allclose(root.value, np.sqrt(b), rtol=1e-4)
    best = optimistix.minimise(
        lambda x, _: np.sum((x - b) ** 2), optimistix.BFGS(1e-6, 1e-6), 0 * b
    )
    assert_allclose(best.value, b, rtol=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
def test_diffrax(b, sparse):
    start = np.sparse.eye(3) if sparse else b
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: -y), diffrax.Tsit5(), 0, 1, 0.1, start
    )
    assert_allclose(jax.tree.map(lambda y: y[0], solution.ys), start * np.exp(-1), rtol=1e-4)
