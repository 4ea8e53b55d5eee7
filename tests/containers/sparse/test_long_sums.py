"""Sums of very many terms, which single precision would get wrong if it added them one by one."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np

N = 300_000  # terms of 0.1, added one by one, come out 0.3% wrong
TYPES = [np.sparse.asarray, np.sparse.DynamicArray]
pytestmark = pytest.mark.usefixtures("never_densify")


@pytest.fixture(autouse=True, params=[True, False], ids=["native", "xla"])
def _kernels(request):
    with np.options(native=request.param):
        yield


def hub(dtype="float32"):
    """A matrix with one full column, and one more entry in every third row."""
    rows = numpy.concatenate([numpy.arange(N), numpy.arange(0, N, 3)])
    columns = numpy.concatenate([numpy.full(N, 7), 8 + numpy.arange(0, N, 3) % 5000])
    return scipy.sparse.csr_array((numpy.full(len(rows), 0.1, dtype), (rows, columns)))


def assert_accurate(found, expected):
    found = np.to_dense(found)
    assert found.dtype.itemsize == (8 if jnp.iscomplexobj(found) else 4)
    numpy.testing.assert_allclose(found, expected, rtol=1e-4)


def everywhere(f, *args):
    """The results on the host, of the eager program that takes over, and under jit."""
    return [f(*args), [f(*args) for _ in range(12)][-1], jax.jit(f)(*args)]


@pytest.mark.parametrize("make", TYPES)
@pytest.mark.parametrize(
    ("columns", "dtype"), [((), "float32"), ((5,), "float32"), ((), "complex64")]
)
def test_products_with_dense_operands(make, columns, dtype):
    matrix, ones = hub(dtype), jnp.ones((N, *columns), dtype)
    expected = matrix.T.astype(complex) @ numpy.asarray(ones)
    for found in everywhere(lambda A, x: (x.T @ A).T, make(matrix), ones):
        assert_accurate(found, expected)
    for found in everywhere(np.matmul, make(matrix.T), ones):
        assert_accurate(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", TYPES)
def test_reductions_and_exports(make):
    matrix = hub()
    expected, ones = matrix.astype(float).sum(0), jnp.ones(N, "float32")
    for A, axis in (make(matrix), 0), (make(matrix.T), 1), (make(matrix) * (1 + 0j), 0):
        for found in everywhere(lambda A, axis=axis: A.sum(axis), A):
            numpy.testing.assert_allclose(found, expected, rtol=1e-4)
    A = make(matrix)
    program = jax.export.export(jax.jit(lambda x: x @ A))(ones)
    assert_accurate(program.call(ones), expected)
    start = jnp.ones(A.shape[1], "float32")
    assert_accurate(jax.grad(lambda x: (A @ x).sum())(start), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", TYPES)
def test_products_of_two_matrices(make):
    column = scipy.sparse.csr_array(numpy.full((N, 1), 0.1, "float32"))
    ones, one = make(column > 0).astype("float32"), make(numpy.ones((1, 1), "float32"))

    def multiply(a, b, size):
        return np.sparse.matmul(a, b, capacity=None if make is TYPES[0] else size)

    for found in everywhere(lambda a, b: multiply(a, b, 1), make(column.T), ones):
        assert_accurate(found, [[N / 10]])
    gradients = [
        jax.grad(lambda t: multiply(make(column), one * t, N).sum()),
        jax.grad(lambda t: multiply(one * t, make(column.T), N).sum()),
    ]
    for gradient in gradients:
        assert_accurate(gradient(jnp.float32(1)), N / 10)


@pytest.mark.parametrize("make", TYPES)
def test_a_sampled_product(make):
    y, x = jnp.full((2, N), 0.1, "float32"), jnp.ones((N, 2), "float32")
    A = make(numpy.eye(2, dtype="float32"))
    for found in everywhere(lambda A, y, x: np.einsum("ij,ik,kj->ij", A, y, x), A, y, x):
        assert_accurate(found, numpy.eye(2) * N / 10)


def test_duplicates():
    values, zeros = jnp.full(N, 0.1, "float32"), numpy.zeros(N, "int32")
    one = np.sparse.asarray(numpy.full((1, 1), 1e-9, "float32"))
    builders = [
        lambda values: np.sparse.from_coo(values, (zeros, zeros), (1, 1)),
        lambda values: np.sparse.DynamicArray.from_coo(values, (zeros, zeros), (1, 1)),
        lambda values: np.sparse.DynamicArray.from_coo(values, (values.astype(int),) * 2, (1, 1)),
        lambda values: one.at[zeros, zeros].add(values),
        lambda values: one.at[zeros, zeros].subtract(-values),
    ]
    for build in builders:
        for run in build, jax.jit(build):
            assert_accurate(run(values), [[N / 10]])


@pytest.mark.devices(2)
def test_a_sharded_matrix():
    mesh, matrix = jax.sharding.Mesh(jax.devices()[:2], "x"), hub()
    expected, ones = matrix.astype(float).sum(0), jnp.ones(N, "float32")
    assert_accurate(np.sparse.shard(matrix.T, mesh) @ ones, expected)
    assert_accurate(ones @ np.sparse.shard(matrix, mesh), expected)


def test_a_batch_in_which_one_item_has_a_hub():
    rows = jnp.stack([jnp.arange(N) % 1000, jnp.zeros(N, int)])

    def total(scale, rows):
        values = jnp.full(N, 0.1, "float32") * scale
        return np.sparse.DynamicArray.from_coo(values, (rows, rows), (1000, 1000)).sum(0)[0]

    found = jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(jnp.float32(1), rows)
    assert_accurate(found[0], [N / 10_000, N / 10])


@pytest.mark.parametrize("make", TYPES)
@pytest.mark.parametrize(
    "scaled",
    [
        lambda A, x: A * x,
        lambda A, x: A.T / (1 / x[:, None]),
        lambda A, x: np.einsum("ij,j->ij", A, x),
        np.lift(lambda A, x: A * (x + jnp.zeros(N, x.dtype)[:, None].at[0].set(0))),
    ],
)
def test_the_gradient_of_a_broadcast_factor(make, scaled):
    matrix = hub()
    gradient = jax.grad(lambda A, x: scaled(A, x).sum(), 1)
    found = jax.jit(gradient)(make(matrix), jnp.ones(matrix.shape[1], "float32"))
    assert_accurate(found, matrix.astype(float).sum(0))


def test_second_derivatives_in_reverse_mode():
    rows = jnp.zeros(N, int)

    def squared(t, rows):
        values = jnp.full(N, 0.1 / N, "float32") * t
        fixed = np.sparse.from_coo(values, (numpy.zeros(N, int),) * 2, (1, 1))
        traced = np.sparse.DynamicArray.from_coo(values, (rows, rows), (1, 1))
        return (fixed.sum() + traced.sum()) ** 2

    assert_accurate(jax.jit(jax.grad(jax.grad(squared)))(jnp.float32(1), rows), 0.08)


@pytest.mark.devices(2)
def test_derivatives_on_an_explicit_mesh():
    A, n = np.sparse.DynamicArray(hub()[:6000]), 6000
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))

    def slope(t, A, x):
        return jax.grad(lambda t: ((A.T @ (t * x))[7] ** 2).sum())(t)

    def of_each(t, A, x):
        return jax.vmap(slope, (None, 0, None))(t, A, x).sum()

    x, batch = jnp.ones((n, 2), "float32"), np.sparse.batch([A, A])
    with jax.set_mesh(mesh):
        columns = jax.device_put(x, jax.P(None, "x"))
        assert_accurate(jax.jit(jax.grad(slope))(jnp.float32(1), A, columns), 4 * 600**2)
        items = jax.device_put(batch, jax.P("x"))
        assert_accurate(jax.jit(jax.grad(of_each))(jnp.float32(1), items, x), 8 * 600**2)
