"""Functions of a DynamicArray, against jax.numpy on the dense form."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.scipy.sparse.linalg import cg

import jnpdispatch as np
from jnpdispatch import extend, nn
from jnpdispatch.sparse import DynamicArray
from tests.helpers import assert_same, check, dense, holey, primitives
from tests.samples import spoiled

pytestmark = pytest.mark.usefixtures("never_densify")


def matrix(rng, shape=(5, 6), capacity=24, dtype="float32", density=0.5):
    """With an empty row, an empty column, and rubbish in the unused slots."""
    values = holey(rng, shape, density, dtype)
    values[..., 1, :] = values[..., 2] = 0
    return spoiled(DynamicArray(values, capacity))


def normal(rng, *shape):
    return jnp.asarray(rng.standard_normal(shape, "float32"))


def assert_canonical(x):
    (rows, columns), mask = numpy.asarray(x.coords, "int64"), numpy.asarray(x.mask)
    assert (mask == (numpy.arange(x.capacity) < numpy.asarray(x.nnz)[..., None])).all()
    assert (numpy.diff(rows * x.shape[-1] + columns) > 0)[mask[..., 1:]].all()
    assert (rows[~mask] == x.shape[-2]).all() and not numpy.asarray(x.values)[~mask].any()


def check_gradient(f, x, *others):
    """In the values of ``x``, and in the dense operands."""

    def loss(convert, values, *arrays):
        rest = iter(arrays)
        given = [y if extend.is_container(y) else next(rest) for y in others]
        results = jax.tree.leaves(dense(f(*convert((x.with_values(values), *given)))))
        floats = [y.ravel() for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(y @ numpy.cos(numpy.arange(y.size, dtype="float32")) for y in floats)

    arrays = x.values, *(y for y in others if not extend.is_container(y))
    found, wanted = (
        jax.jit(jax.grad(lambda arrays, convert=convert: loss(convert, *arrays)))(arrays)
        for convert in (tuple, dense)
    )
    assert all(numpy.isfinite(gradient).all() for gradient in wanted)
    assert_same(found, wanted, 1e-4)


def keeping(A, B, d, e, D):
    return (
        np.sin(A),
        nn.relu(A),
        A**2 - 3 * A,
        A / d[0],
        d[:, None] * A * e,
        A * D,
        A / (1 + D * D),
        np.where(D > 0, A, 0),
        np.where(A > 0, A, 2 * A),
        A.T * D.T + A.T,
        A.T.T,
        np.tril(A, 1),
        np.triu(A.T, -1),
        A[1:4],
        A[::-2, 1::2],
        np.zeros_like(A),
        A.astype("complex64").real,
    )


def merging(A, B, d, e, D):
    return (
        A + B,
        A * B,
        np.maximum(A, B),
        (A.T - B.T).T + A,
        np.where(A > 0, A, B),
        np.where(B != 0, A, 0),
        np.hstack([A, B]),
        np.vstack([A, D, B]),
        np.block([[A, None], [None, B.T]]),
        np.stack([A, B]).sum(0),
        np.stack([A, B]).mean(0, keepdims=True),
    )


def multiplying(A, B, d, e, D):
    return (
        A @ e,
        d @ A,
        A.T @ D,
        D @ A.T,
        np.vdot(A, B),
        np.vdot(D, A),
        np.einsum("i,ij,j", d, A, e),
        np.einsum("ij,ij->j", A, D),
        np.einsum("ij,kj,k->i", A, B, d),
        np.einsum("ij,bjk->bki", A, np.stack([D.T, -D.T])),
        np.einsum("ij->i", A),
        np.einsum("ii", A[:, 1:]),
        np.linalg.multi_dot([A, B.T, D]),
        np.diagonal(A, 1),
        np.diagonal(A.T, 2, 1, 0),
        np.diag(A, -9),
        np.trace(A),
        A[3],
        A[:, -1],
        A[numpy.array([0, 4, 4]), numpy.array([5, 0, -2])],
    )


def sampling(A, B, d, e, D):
    return (
        np.einsum("ij,ik,jk->ij", A, D[:, :3], D.T[:, :3]),
        np.einsum("ij,j->ji", A, e),
        np.einsum("ij,bi->bij", A, D.T),
        np.einsum("ij,ji->ij", A, B.T),
        np.dot(A, d[0]),
    )


def reducing(A, B, d, e, D):
    functions = np.sum, np.mean, np.prod, np.var, np.max, np.nanmin
    wide = A * (1 + D / 100)  # no ties, at which a derivative is a matter of choice
    return [f(wide, axis=axis) for f in functions for axis in (0, 1, None)], np.linalg.norm(A)


@pytest.fixture
def operands(rng):
    return matrix(rng), matrix(rng, capacity=19), normal(rng, 5), normal(rng, 6), normal(rng, 5, 6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (keeping, DynamicArray),
        (merging, DynamicArray),
        (multiplying, jax.Array),
        (sampling, DynamicArray),
        (reducing, jax.Array),
    ],
)
def test_values_and_gradients(f, kind, operands):
    results = check(f, *operands, kind=kind)
    for x in results if kind is DynamicArray else ():
        assert_canonical(x)
        assert f is not keeping or x.capacity == 24
    check_gradient(f, *operands)


@pytest.mark.parametrize("f", [keeping, merging, multiplying, sampling, reducing])
def test_over_different_graphs(f, operands, rng):
    _, *rest = operands
    full = DynamicArray(numpy.pad(normal(rng, 4, 6), [(0, 1), (0, 0)]), 24)
    graphs = [matrix(rng), DynamicArray(numpy.zeros((5, 6), "float32"), 24), full]
    batch = np.sparse.batch(graphs)
    assert batch.nnz.tolist()[1:] == [0, 24]

    def ours(A):
        return dense(f(A, *rest))

    expected = jax.jit(jax.vmap(lambda A: f(A, *dense(rest))))(np.to_dense(batch))
    assert_same(jax.jit(jax.vmap(ours))(batch), expected)


@pytest.mark.parametrize("f", [keeping, merging, multiplying, reducing])
def test_no_slots(f, operands):
    A = DynamicArray.from_coo(numpy.zeros(0, "float32"), ([], []), (5, 6))
    assert A.capacity == 0
    assert_same(jax.jit(f)(A, *operands[1:]), jax.jit(f)(*dense((A, *operands[1:]))))


def test_capacities(operands):
    A, B, *_ = operands

    def f(A, B):
        return A + B, A * B, A + 2 * np.abs(A), A.with_values(A.values) - A, np.hstack([A, B])

    for run in f, jax.jit(f):
        assert [x.capacity for x in run(A, B)] == [43, 19, 24, 24, 43]


def test_batch_axes(rng):
    A, X = matrix(rng, (2, 3, 5, 6)), normal(rng, 3, 6, 2)

    def f(A, X):
        heads = A[0, 0] * X[:, :5, :1]  # which share one pattern
        return (
            A @ X,
            A.mT @ X[0, :5],
            A + heads,
            heads @ X,
            heads.mean(0),
            heads.mT.max(-1),
            heads[1:, numpy.array([4, 0])],
            A.sum((0, 3)),
            A.min((1, 2, 3)),
            np.argmax(A, 2),
            np.einsum("abij,bjk->aik", A, X),
            A.swapaxes(0, 1),
            A.reshape(6, 5, 6)[numpy.array([5, 0])],
            A[1, 2, 3, 4],
            A[None, :, 1, ..., 0],
            np.diagonal(A, 1, -2, -1),
        )

    check(f, A, X)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "complex64"])
def test_dtypes(dtype, rng):
    A, B = (matrix(rng, dtype=dtype) for _ in "AB")

    def f(A, B):
        x = np.ones(6, dtype)
        return A @ x, A + B, A * B, A.sum(0), A.max(1), A.mean(1), A.any(0), np.triu(A.T)

    assert_same(jax.jit(f)(A, B), jax.jit(f)(*dense((A, B))), 1e-2)


def test_unstored_zeros_count():
    values = [[-1, -2, 0, -3], [0, 0, 0, 0], [-4, -5, -6, -7], [0, numpy.nan, 1, 0]]
    A = DynamicArray(numpy.array(values, "float32"))

    def f(A):
        names = "max argmax argmin nanargmax nanmax all count_nonzero nanmean nanprod ptp"
        results = [
            getattr(np, name)(A, axis=axis) for name in names.split() for axis in (0, 1, None)
        ]
        return results, np.mean(A, 1, where=A < 0), np.sum(A, 0, where=np.arange(4) > 1)

    assert_same(jax.jit(f)(A), jax.jit(f)(np.to_dense(A)))


def test_traced_selection(rng):
    A = matrix(rng)
    rows, columns = jnp.array([4, -5, 99, 1]), jnp.array([5, 0, 3], "uint8")

    def f(A, rows, columns):
        return (
            A[rows],
            A[:, columns],
            A[np.ix_(rows, columns)],
            A.T[columns, 1:],
            np.take(A, columns, 1),
            np.take(A, rows, 0, fill_value=0),
            np.take(A, rows, 0, mode="wrap"),
            np.take(A, rows, 0, mode="clip"),
        )

    for x in check(f, A, rows, columns, kind=DynamicArray):
        assert_canonical(x)
    assert jax.jit(lambda A, rows: A[rows])(A, rows).capacity == A.capacity
    check(lambda A, i, j: (A[i[0]], A[:, j[0]], A[i[:3], j], A[i[1], j[0]]), A, rows, columns)
    check(lambda A, both: jax.vmap(lambda i: A[i])(both), A, np.stack([rows, rows[::-1]]))
    assert_same(np.take(A, numpy.array([2**40]), 0, mode="wrap"), np.to_dense(A)[2**40 % 5][None])
    check_gradient(lambda A: f(A, rows % 5, columns * 1), A)  # JAX drops a clamped index there
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"index 99 is out of range.*fill_value=0"):
        jax.block_until_ready(jax.jit(lambda A, rows: np.take(A, rows, 0))(A, rows))


def test_a_repeated_row_needs_slots():
    A, rows = DynamicArray(numpy.tri(3, dtype="float32"), 6), jnp.array([2, 2, 2])
    assert_same(A[rows], jnp.ones((3, 3), "float32"))
    select = jax.jit(lambda A, rows: A[rows])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"at least 9 entries.*with_capacity"):
        jax.block_until_ready(select(A, rows))
    assert_same(select(A.with_capacity(9), rows), A[rows])


def test_other_sparse_types(rng):
    A, values = matrix(rng), holey(rng, (5, 6))
    S, row = np.sparse.asarray(values), np.sparse.asarray(values[0])

    def f(A, S, row, bcoo):
        return A + S, S * A, A * row, A @ S.T, S.T @ A, np.add(bcoo, A), np.vstack([S, A])

    check(f, A, S, row, S.to_bcoo(), kind=DynamicArray)
    assert_same(A - scipy.sparse.csr_array(values), np.to_dense(A) - values)
    assert isinstance(check(lambda A: A + np.lazy.eye(5, 6, dtype="float32"), A), DynamicArray)
    assert (A + S).capacity == A.capacity + S.nnz
    assert jax.jit(np.matmul)(np.sparse.eye(5), A).capacity == A.capacity


def test_a_block_of_a_block_matrix(rng):
    def f(A, S, x):
        M = np.BlockMatrix([[A, S], [None, A.T]])
        return M @ x, M.T @ x, (2 * M + M).sum(0), np.block(M), np.linalg.norm(M)

    A, S, x = matrix(rng), np.sparse.eye(5), normal(rng, 11)
    assert isinstance(check(f, A, S, x)[3], DynamicArray)


def test_conjugate_gradients(rng):
    def solve(A, b):
        K = A + A.T + 20 * np.sparse.eye(6, dtype="float32")
        return cg(lambda v: K @ v, b, tol=1e-7)[0]

    A, b = matrix(rng, (6, 6)), normal(rng, 6)
    D = np.to_dense(A)
    assert_same(jax.jit(solve)(A, b), jnp.linalg.solve(D + D.T + 20 * jnp.eye(6, dtype="f"), b))
    check_gradient(solve, A, b)


def test_a_huge_shape_needs_no_memory():
    n = 2**31 - 1

    def f(rows):
        A = DynamicArray.from_coo(jnp.array([1.0, 2.0, 4.0]), (rows, rows[::-1]), (n, n))
        square = np.sparse.matmul(A, A + A.T, capacity=8)
        return square.sum(), np.tril(A).sum(), A[rows][:, 1:].sum(), A[n - 1, 0], np.vdot(A, A.T)

    assert numpy.array(jax.jit(f)(jnp.array([0, 7, n - 1]))).tolist() == [33, 6, 3, 4, 12]


def test_a_transpose_is_not_sorted_for_a_product(operands):
    A, _, d, e, _ = operands
    assert "sparse_pattern" not in primitives(lambda A: (2 * A.T * e[:, None]) @ d, A)
    assert "sparse_pattern" in primitives(lambda A: A.T, A)


def test_other_functions_follow_the_densify_policy(operands):
    A = operands[0]
    for f in np.cos, np.sort, np.ravel, lambda A: A + 1, lambda A: A.at[0, 0].set(1):
        with pytest.raises(extend.DensifyError, match="DynamicArray"):
            f(A)
        with np.options(densify="allow"):
            assert_same(f(A), f(np.to_dense(A)))
    levels = extend.support_matrix([DynamicArray])
    assert [levels[name]["DynamicArray"] for name in ("matmul", "sort")] == [
        "keeps structure",
        "densifies",
    ]


@pytest.mark.exhaustive
def test_debugging_flags(operands):
    A, B, d, e, _ = operands
    A, B = A.with_values(A.values), B.with_values(B.values)  # without the NaN in unused slots

    def f(A, B):
        return np.sparse.softmax(A * d[:, None] + B.T.T).map(np.log) @ e, A[1:].var(1)

    expected = f(A, B)
    with jax.transfer_guard("disallow"):
        jax.block_until_ready((A @ e, A**2 + B, A.T.sum(0), A[1:], A[A.nnz], A.with_capacity(23)))
    with (
        jax.debug_nans(),
        jax.checking_leaks(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert_same(f(A, B), expected)
        with jax.disable_jit():
            assert_same(f(A, B), expected)
