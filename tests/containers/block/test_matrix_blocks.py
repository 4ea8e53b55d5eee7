"""Block matrices made from Jacobians, and with operators as blocks."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_same

U, P = jnp.arange(6.0).reshape(2, 3) / 5, jnp.array([1.0, -1.0])
ARGUMENTS = {
    "shaped": lambda: np.blockarray([U, P]),
    "named": lambda: np.blockarray({"u": U[0], "p": P, "scalar": 0.5}),
    "a column and a vector": lambda: np.blockarray([U[:, :1], P]),
    "nested": lambda: np.blockarray([U, np.blockarray({"p": P, "u": U})]),
    "a tree": lambda: np.BlockArray.from_tree({"u": [U], "p": P}),
}


def energy(x):
    return np.sum(np.cosh(x)) + np.sum(x) ** 2 / 8


def residual(x):
    return np.sinh(x) * 4 + np.sum(x * x) / 9


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARGUMENTS)
def test_newtons_step(name):
    x = ARGUMENTS[name]()
    flat = np.ravel(x)

    def step(x):
        J = np.BlockMatrix.from_jacobian(jax.jacfwd(residual)(x), like=x)
        return J, [J @ x, x @ J, np.linalg.solve(J, x)]

    J, vectors = jax.jit(step)(x)
    expected = jax.jacfwd(residual)(flat)
    assert J.row_sizes == J.column_sizes == tuple(map(np.size, x))
    assert_same(
        [J, *vectors],
        [expected, expected @ flat, flat @ expected, jnp.linalg.solve(expected, flat)],
        1e-4,
    )
    assert all(
        jax.tree.structure(y) == jax.tree.structure(x) and y.shape == x.shape for y in vectors
    )
    assert_same(np.BlockMatrix.from_jacobian(jax.hessian(energy)(x), x), jax.hessian(energy)(flat))


@pytest.mark.parametrize("like", [ARGUMENTS["shaped"], lambda: {"u": U, "p": P}, lambda: U])
@pytest.mark.parametrize(
    "f", [np.sum, lambda v: np.outer(v[:2], v[:3]), lambda v: [v[1], v[:2] ** 2]]
)
def test_rectangular_jacobians(f, like):
    x = like()
    J = np.BlockMatrix.from_jacobian(jax.jacrev(lambda x: f(ravel_pytree(x)[0]))(x), like=x)
    assert_same(J, jax.jacrev(lambda v: ravel_pytree(f(v))[0])(ravel_pytree(x)[0]))


def test_a_rectangular_product_has_no_names():
    M = np.BlockMatrix([[jnp.ones((1, 6)), None], [None, jnp.ones((3, 2))]])
    y = M @ np.blockarray({"u": U, "p": P})
    assert (y.names, y.shape) == (None, ((1,), (3,)))


def test_columns_and_rows_stay_matrices():
    M = np.BlockMatrix([[U, None], [None, P[None]]])
    assert (M @ np.ones(((1, 3, 1), (1, 2, 1)))).shape == ((1, 2, 1), (1, 1, 1))
    assert (np.ones(((1, 2), (1, 1))) @ M).shape == ((1, 3), (1, 2))


def test_the_wrong_argument():
    x = ARGUMENTS["shaped"]()
    for like in x[::-1], x[:1], ARGUMENTS["named"]():
        with pytest.raises(ValueError, match="no Jacobian in an argument like"):
            np.BlockMatrix.from_jacobian(jax.jacfwd(residual)(x), like)
    with pytest.raises(TypeError, match=r"np\.sparse\.jacobian"):
        np.BlockMatrix.from_jacobian(x, np.blockarray([np.sparse.eye(2)]))


K = numpy.array([[4, 1, 0], [2, 5, 1], [0, 1, 6]], "float32")
C = numpy.array([[1, 0, 2]], "float32")
WHOLE = numpy.block([[K, C.T], [C, numpy.zeros((1, 1), "float32")]])
B = numpy.arange(1, 5, dtype="float32")


def saddle(operator):
    return np.BlockMatrix([[operator, np.sparse.asarray(C.T)], [C, None]])


def ours(scale=1.0):
    return linalg.LinearOperator((3, 3), lambda v: scale * (K @ v), dtype="float32")


def test_products_with_an_operator():
    M, b = saddle(ours()), np.blockarray({"u": B[:3], "p": B[3:]})
    assert isinstance(M[0, 0], np.LinearMap) and (M.shape, M.dtype) == ((4, 4), "float32")
    assert "LinearMap" in repr(M) and (M @ b).names == b.names

    def products(M):
        return M @ b, B @ M, M.T @ WHOLE, np.lift(jnp.dot)(M, B), np.to_dense(M)

    for found in products(M), jax.jit(products)(M):
        assert_same(found, (WHOLE @ B, B @ WHOLE, WHOLE.T @ WHOLE, WHOLE @ B, WHOLE))
    assert_same((2 * linalg.aslinearoperator(M)).H @ B, 2 * B @ WHOLE)


@pytest.mark.parametrize("make", [ours, lambda: scipy.sparse.linalg.aslinearoperator(K)])
@pytest.mark.parametrize("solve", [linalg.gmres, linalg.bicg])
def test_iterative_solves_with_an_operator(solve, make):
    b, jacobi = np.blockarray([B[:3], B[3:]]), np.sparse.preconditioner(K, "jacobi")
    M = np.BlockMatrix([[jacobi, None], [None, np.eye(1, dtype="float32")]])

    def run(b):
        return solve(saddle(make()), b, M=M)

    for x, info in run(b), jax.jit(run)(b):
        assert info == 0 and x.shape == b.shape
        assert_same(x, numpy.linalg.solve(WHOLE, B), 1e-3)


def test_a_gradient_through_an_operator():
    found = jax.grad(lambda s: linalg.gmres(saddle(ours(s)), B)[0].sum())(jnp.float32(1))
    expected = jax.grad(lambda s: jnp.linalg.solve(np.block(saddle(s * K)).toarray(), B).sum())
    assert_same(found, expected(jnp.float32(1)), 1e-3)


@pytest.mark.parametrize(
    "f", [np.block, np.sum, lambda M: 2 * M - M.T, lambda M: M @ M, lambda M: np.linalg.solve(M, B)]
)
def test_the_algebra_of_operator_blocks(f, never_densify):
    assert_same(f(saddle(ours())), f(jnp.asarray(WHOLE)), 1e-4)


@pytest.mark.parametrize("f", [np.max, np.sort])
def test_the_elements_of_an_operator_follow_the_policy(f):
    with pytest.warns(np.DensifyWarning, match="makes a LinearMap"):
        assert_same(f(saddle(ours())), f(WHOLE))


def test_a_solver_as_a_block():
    M = np.BlockMatrix([[np.sparse.factorize(K), None], [C, jnp.ones((1, 1), "float32")]])
    whole = numpy.block([[numpy.linalg.inv(K), 0 * C.T], [C, numpy.ones((1, 1), "float32")]])
    assert_same(jax.jit(lambda M: (M @ B, M.T @ B))(M), (whole @ B, B @ whole))
