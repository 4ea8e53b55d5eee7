"""The kernels for traced indices, against SciPy, at sizes that use several threads."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch.sparse import DynamicArray
from tests.helpers import HAS_NATIVE, assert_same, temporaries


@pytest.fixture(params=["native", "xla"])
def is_native(request):
    with np.options(native=request.param == "native"):
        yield request.param == "native" and HAS_NATIVE


def triplets(rng, shape, count, skew=1, dtype="float32"):
    """Small whole numbers, so that every order of adding gives the same sums."""
    coords = [(n * rng.random(count) ** skew).astype("int32") for n in shape]
    return whole(rng, count, dtype), tuple(coords)


def whole(rng, shape, dtype="float32"):
    values = rng.integers(1, 4, shape) + 1j * rng.integers(-1, 2, shape)
    return (values if "complex" in dtype else values.real).astype(dtype)


def assert_equal(A, expected):
    expected, nnz = scipy.sparse.coo_array(expected), int(A.nnz)
    expected.sum_duplicates()
    for found, wanted in zip((A.values, *A.coords), (expected.data, *expected.coords), strict=True):
        numpy.testing.assert_array_equal(numpy.asarray(found)[:nnz], wanted)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "skew"),
    [((3000, 2000), 1), ((3000, 2000), 8), ((1, 5), 1), ((2**31 - 1, 2**31 - 1), 30)],
)
def test_assembly(is_native, shape, skew, rng):
    values, coords = triplets(rng, shape, 40_000, skew)
    make = jax.jit(lambda *given: DynamicArray.from_coo(*given[:2], shape, given[2]))
    assert ("jnpdispatch_ordering" in make.lower(values, coords, values > 1).as_text()) == is_native
    by_row = numpy.lexsort(coords[::-1])
    runs = [numpy.concatenate([by_row[i::n] for i in range(n)]) for n in (1, 2, 3)]
    for order in numpy.arange(len(values)), *runs:
        v, c = values[order], tuple(indices[order] for indices in coords)
        kept = scipy.sparse.coo_array((v[v > 1], tuple(indices[v > 1] for indices in c)), shape)
        assert_equal(make(v, c, v > 1), kept)


def every_role(A, x, y):
    return A @ x, A.T @ y, np.sparse.sampled_matmul(y, x.T, A)


@pytest.mark.parametrize(
    ("shape", "skew", "columns", "dtype"),
    [
        ((30_000, 9000), 1, 1, "float32"),
        ((300, 5000), 4, 1, "float32"),
        ((4000, 3000), 3, 95, "float32"),
        ((2, 60_000), 1, 3, "float64"),
        ((2000, 3000), 2, 7, "complex64"),
    ],
)
@pytest.mark.quick
def test_every_role(is_native, shape, skew, columns, dtype, rng):
    matrix = scipy.sparse.csr_array(triplets(rng, shape, 150_000, skew, dtype), shape)
    y, x = (whole(rng, (n, columns), dtype) for n in shape)
    with jax.enable_x64(dtype == "float64"):
        forward, backward, sampled = jax.jit(every_role)(DynamicArray(matrix), x, y)
        assert_same((forward, backward), (matrix @ x, matrix.T @ y), 0)
        rows, picked = coords = matrix.tocoo().coords
        assert_equal(sampled, scipy.sparse.coo_array(((y[rows] * x[picked]).sum(1), coords), shape))


@pytest.mark.parametrize("order", ["sorted", "nearly", "random"])
def test_bcoo_and_bcsr(is_native, order, rng):
    matrix = scipy.sparse.coo_array(triplets(rng, (5000, 4000), 150_000), (5000, 4000))
    at = numpy.arange(matrix.nnz) if order == "random" else numpy.argsort(matrix.row)
    if order == "nearly":
        at[[70_001, -5]] = at[[-5, 70_001]]
    indices = numpy.stack(matrix.coords, 1)[at]
    indices[::7] -= matrix.shape
    padded = numpy.append(matrix.data[at], numpy.float32("nan")), numpy.vstack([indices, [5000, 0]])
    operands = [BCOO(tuple(map(jnp.asarray, padded)), shape=matrix.shape)]
    operands += [BCSR.from_scipy_sparse(matrix.tocsr())] * (order == "sorted")
    x, Y = whole(rng, 4000), whole(rng, (3, 5000))
    products = jax.jit(lambda A: (np.matmul(A, x), np.matmul(Y, A)))
    for A in operands:
        assert ("jnpdispatch_listed" in products.lower(A).as_text()) == is_native
        assert_same(products(A), (matrix @ x, Y @ matrix), 0)


@pytest.mark.quick
def test_a_product_of_two(is_native, rng):
    a, b = (scipy.sparse.csr_array(triplets(rng, s, 3000, 2), s) for s in ((200, 90), (90, 300)))
    A, B, c = DynamicArray(a), DynamicArray(b), a @ b

    def product(left, right):
        return np.sparse.matmul(A.with_values(left), B.with_values(right), capacity=c.nnz + 5)

    assert_equal(jax.jit(product)(A.values, B.values), c)
    weights = whole(rng, c.shape)
    gradient = jax.grad(lambda *values: np.vdot(product(*values), weights), (0, 1))
    expected = (
        np.sparse.extract(weights @ b.T, A).values,
        np.sparse.extract(a.T @ weights, B).values,
    )
    assert_same(jax.jit(gradient)(A.values, B.values), expected, 0)
    with pytest.raises(ValueError, match="too small"):
        np.sparse.matmul(A, B, capacity=c.nnz - 1)


@pytest.mark.quick
def test_any_indices_stay_in_bounds(is_native, rng):
    """Under AddressSanitizer too. An entry outside the shape is no entry."""
    shape, capacity = (700, 900), 70_000
    structure = jax.tree.structure(DynamicArray(numpy.zeros(shape), capacity))
    values, (y, x) = whole(rng, capacity), (whole(rng, (n, 5)) for n in shape)

    @jax.jit
    def run(A):
        return (
            *every_role(A, x, y),
            A @ x[:, 0],
            A.T,
            A[np.arange(9)].sum(),
            A.max(0),
            np.argmin(A, 1),
        )

    for count, spread in (2**31 - 1, 1000), (-3, 1000), (capacity, 2**31), (50_000, 950):
        rows, columns = rng.integers(-spread // 9, spread, (2, capacity), dtype="int32")
        for indices in rows, numpy.sort(rows), numpy.sort(rows)[::-1]:
            leaves = values, indices, columns, numpy.int32([count])
            A = structure.unflatten([jnp.asarray(leaf[None]) for leaf in leaves])
            real = (indices >= 0) & (indices < 700) & (columns >= 0) & (columns < 900)
            real &= numpy.arange(capacity) < count
            matrix = scipy.sparse.coo_array((values[real], (indices[real], columns[real])), shape)
            forward, backward, _, vector, transposed, *_ = jax.block_until_ready(run(A))
            assert_same(
                (forward, backward, vector), (matrix @ x, matrix.T @ y, matrix @ x[:, 0]), 0
            )
            assert_equal(transposed, matrix.T)
    if is_native:
        with pytest.raises(jax.errors.JaxRuntimeError, match="index is out of range"):
            jax.block_until_ready(np.sparse.matmul(A, A.T, capacity=10))


def test_no_temporary_has_a_row_for_each_edge(is_native, rng):
    A = DynamicArray(scipy.sparse.coo_array(triplets(rng, (100, 100), 20_000), (100, 100)))

    def loss(x, A):
        return np.sum(np.sparse.softmax(np.sparse.sampled_matmul(x, x.T, A)) @ (A @ x))

    size = temporaries(jax.grad(loss), whole(rng, (100, 256)), A)
    assert (size < A.capacity * 256) == is_native  # a quarter of one such array
