"""The tuned kernels, which only large patterns use, and the solvers."""

import jax
import lineax
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from tests.helpers import assert_same, check, holey, temporaries

pytestmark = pytest.mark.usefixtures("never_densify")
S = np.sparse.asarray


def stencil(rng):
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(34, 34))
    return scipy.sparse.kronsum(line, line)


def bordered(rng):
    matrix = stencil(rng).tolil()
    matrix[5, :] = 1
    return matrix


def tall(rng):
    return scipy.sparse.vstack(
        [scipy.sparse.eye_array(1500) - scipy.sparse.eye_array(1500, k=k) for k in (1, -30)]
    )


def irregular(rng):
    lengths = numpy.minimum(rng.zipf(1.6, 600) - 1, 500)
    return scipy.sparse.csr_array(rng.random((600, 500)).argsort(1) < lengths[:, None])


def hybrid(rng):
    return stencil(rng) @ stencil(rng) + scipy.sparse.random_array(
        (34**2,) * 2, density=0.004, rng=rng
    )


@pytest.fixture(params=[stencil, bordered, tall, irregular, hybrid])
def matrix(request, rng):
    matrix = scipy.sparse.csr_array(request.param(rng)).astype("float32")
    matrix.sum_duplicates()
    matrix.data = holey(rng, matrix.nnz, 1)
    assert S(matrix)._pattern.layout.slots is not None
    return matrix


def test_products(matrix, rng):
    A, (m, n) = S(matrix), matrix.shape
    x, y, X = holey(rng, n, 1), holey(rng, m, 1), holey(rng, (n, 37), 1)

    def products(a):
        return a @ x, a.T @ y, y @ a, a @ X, a.T @ (a @ X[:, :5])

    for result in products(A), jax.jit(products)(A):
        assert_same(result, products(matrix))
    assert_same(A.values, matrix.data)
    assert_same(jax.jit(lambda a: a)(A.T), matrix.T.toarray())
    assert_same(jax.vmap(lambda v: A @ v, 1, 1)(X[:, :2]), matrix @ X[:, :2])


@pytest.mark.parametrize("columns", [(), (23,)])
def test_derivatives(matrix, rng, columns):
    A, (m, n) = S(matrix), matrix.shape
    x, y = holey(rng, (n, *columns), 1), holey(rng, (m, *columns), 1)
    outer = (y.reshape(m, -1) @ x.reshape(n, -1).T)[A.coords]

    @jax.jit
    def derivatives(a, x, y):
        forward = jax.grad(lambda a, x: np.vdot(y, a @ x), (0, 1))(a, x)
        backward = jax.grad(lambda a, y: np.vdot(y.T @ a, x.T), (0, 1))(a, y)
        return forward, backward, jax.jvp(np.matmul, (a, x), (a, x))[1]

    (in_a, in_x), (in_a_too, in_y), tangent = derivatives(A, x, y)
    assert_same(
        (in_a.values, in_a_too.values, in_x, in_y, tangent),
        (outer, outer, matrix.T @ y, matrix @ x, 2 * (matrix @ x)),
    )


def test_second_derivatives_and_other_dtypes(rng):
    matrix = scipy.sparse.csr_array(hybrid(rng)).astype("float32")
    A, x = S(matrix), holey(rng, matrix.shape[1], 1)
    curvature = jax.jvp(jax.grad(lambda v: np.sum((A @ v) ** 2) / 2), (x,), (x,))[1]
    assert_same(curvature, matrix.T @ (matrix @ x), 1e-3)
    assert_same(
        jax.linear_transpose(lambda v: (A * 1j) @ v, x + 0j)(x + 0j)[0], 1j * (matrix.T @ x), 1e-4
    )
    whole = (2 * x).astype("int32")
    assert_same(A.astype("int32") @ whole, matrix.astype("int32") @ whole)


def test_padding_is_never_read(rng):
    matrix = scipy.sparse.csr_array(stencil(rng)).astype("float32")
    A = S(matrix)
    (leaf,) = jax.tree.leaves(A)
    assert leaf.size > A.nnz
    poisoned = jax.tree.map(lambda v: np.where(v == 0, np.nan, v), A)
    x = numpy.ones(matrix.shape[1], "float32")
    x[34] = numpy.inf
    assert_same(
        (poisoned @ x, x @ poisoned, poisoned.sum(), poisoned * 2),
        (matrix @ x, x @ matrix, matrix.sum(), 2 * matrix.toarray()),
    )
    (gradient,) = jax.tree.leaves(
        jax.grad(lambda a: np.sum(np.sqrt(a)) + np.sum(a @ np.ones(len(x))))(A)
    )
    assert not gradient[leaf == 0].any()


def test_many_columns_need_no_nnz_by_columns_temporary(rng):
    A = S(scipy.sparse.random_array((1000, 1000), density=0.2, dtype="float32", rng=rng))
    X = np.ones((1000, 200), "float32")
    for f in np.matmul, jax.grad(lambda a, x: np.sum((a @ x) ** 2), (0, 1)):
        assert temporaries(f, A, X) < 8 * (A.nbytes + 2 * X.nbytes) < A.nnz * 200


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
