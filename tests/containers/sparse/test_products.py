"""The tuned kernels, which only large patterns use."""

import jax
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from tests.helpers import KERNELS, assert_same, holey, temporaries

pytestmark = pytest.mark.usefixtures("never_densify")
S = np.sparse.asarray


@pytest.fixture(params=["native", "xla_gpu"])
def spelling(request):
    with np.options(**KERNELS[request.param]):
        yield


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


@pytest.mark.usefixtures("spelling")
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


@pytest.mark.usefixtures("spelling")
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
