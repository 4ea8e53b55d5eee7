import jax
import jax.scipy.linalg
import numpy
import pytest

import jnpdispatch as np
from tests.helpers import assert_same, check, holey, primitives

pytestmark = pytest.mark.usefixtures("never_densify")


@pytest.fixture
def M(rng):
    C = np.sparse.asarray(numpy.array([[1, 0, 2], [0, -1, 0]], "float32"))
    return np.BlockMatrix([[4 * np.lazy.eye(3, dtype="float32"), C.T], [C, None]])


def test_dense_form(M):
    expected = [
        [4, 0, 0, 1, 0],
        [0, 4, 0, 0, -1],
        [0, 0, 4, 2, 0],
        [1, 0, 2, 0, 0],
        [0, -1, 0, 0, 0],
    ]
    assert np.to_dense(M).tolist() == expected
    assert (M.shape, M.grid_shape, M.row_sizes) == ((5, 5), (2, 2), (3, 2))
    for assembled in np.block(M), np.block([list(row) for row in M.blocks]):
        assert (assembled.nnz, np.to_dense(assembled).tolist()) == (9, expected)
    assert np.block([[np.ones((1, 1)), None], [None, np.ones((1, 2))]]).tolist() == [
        [1, 0, 0],
        [0, 1, 1],
    ]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([[(2, 2), (3, 2)]], "row 0"),
        ([[(2, 2), (2, 1)], [(1, 2), (1, 3)]], "column 1"),
        ([[(1, 1), None]], "column 1 is all None"),
        ([[(1, 1)], [(1, 1), (1, 1)]], "row 1"),
        ([[(2,)]], "row 0, column 0"),
    ],
)
def test_blocks_must_line_up(grid, message):
    with pytest.raises(ValueError, match=message):
        np.BlockMatrix([[shape and np.ones(shape) for shape in row] for row in grid])


def test_operands_must_line_up(M):
    other = np.BlockMatrix.partition(np.eye(5), 2)
    for f in np.add, np.matmul:
        with pytest.raises(ValueError, match=r"(row|column) 0"):
            f(M, other)
    with pytest.raises(ValueError, match="column 1"):
        M @ np.ones(((3,), (3,)))
    with pytest.raises(ValueError, match="row 0, column 1"):
        M.at[0, 1].set(np.ones((2, 2)))


def test_partition_and_indexing(rng):
    values = holey(rng, (2, 5, 7), 1)
    M = np.BlockMatrix.partition(values, (2, 3))
    assert (M.row_sizes, M.column_sizes, M.shape) == ((2, 2, 1), (3, 3, 1), (2, 5, 7))
    assert_same(M[-1, 1], values[:, 4:, 3:6])
    assert_same(M[::-2, 1:], values[:, [4, 0, 1], 3:])
    assert_same(M[1], values[:, 2:4])
    assert_same(np.BlockMatrix.partition(M, ([1, 4], 4))[1, 0], values[:, 1:, :4])
    assert_same(M.at[1:, ::2].add(M[1:, ::2])[2, 2], 2 * values[:, 4:, 6:])
    assert_same(M.at[0, :].set(None), np.asarray(values).at[:, :2].set(0))
    assert_same(jax.vmap(lambda m: m.T)(M), values.mT)
    check(lambda m: (m @ m.mT, m @ np.ones(7, "float32")), M)
    with pytest.raises(ValueError, match="to_dense"):
        jax.vmap(np.sum)(M[0, 0:1].map(lambda block: block[0]))


def test_zero_blocks_survive(M):
    for result in (
        M.T,
        M.conj(),
        2 * M,
        M / 3,
        -M,
        M + M,
        M - M,
        np.sin(M),
        M * M,
        np.BlockMatrix.partition(M, ([1, 2, 2],) * 2),
    ):
        assert result[-1, -1] is None
    check(
        lambda m: (m + m.T, 2 * m - m, m @ m, m * m),
        M.at[0, 0].set(np.sparse.eye(3, dtype="float32")),
        kind=np.BlockMatrix,
    )
    diagonal = np.BlockMatrix([[np.ones((2, 2)), None], [None, np.ones((3, 3))]])
    assert (diagonal @ diagonal)[0, 1] is None
    assert primitives(np.matmul, diagonal, np.ones(5)).count("dot_general") == 2


def test_reductions(M):
    check(
        lambda m: [f(m, axis=a) for f in (np.sum, np.max, np.mean, np.all) for a in (None, 0, 1)], M
    )
    check(lambda m: (np.linalg.norm(m), np.linalg.norm(m, 1), np.trace(m)), M)


def test_products_return_the_kind_they_are_given(M):
    x = np.blockarray([[1.0, 2.0, 3.0], [4.0, 5.0]])
    check(lambda m, v: (m @ v, v @ m), M, x, kind=np.BlockArray)
    check(
        lambda m, v: (m @ v, v @ m, m @ np.outer(v, v), np.outer(v, v)[:2] @ m),
        M,
        np.ravel(x),
        kind=jax.Array,
    )
    assert_same(M.at[1, 0].set(None) @ x, np.to_dense(M).at[3:].set(0) @ np.ravel(x))


@pytest.mark.quick
def test_solve_stays_sparse(M):
    b = np.blockarray([[1.0, 2.0, 3.0], [4.0, 5.0]])
    check(np.linalg.solve, M, b, kind=np.BlockArray)
    check(np.linalg.solve, M, np.ravel(b), kind=jax.Array)
    n = 10**5
    big = np.BlockMatrix([[2 * np.sparse.eye(n), None], [np.lazy.eye(n), np.lazy.eye(n)]])
    assert np.tril(big, -1).nnz == n
    assert_same(np.linalg.solve(big, np.ones(((n,), (n,)))), np.full(2 * n, 0.5, float))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_cholesky_and_triangular_solves(rng, dtype):
    root = holey(rng, (7, 7), 1, dtype)
    values = root @ root.conj().T + 40 * numpy.eye(7, dtype=dtype)
    M = np.BlockMatrix.partition(values, 3).at[2, 0].set(None).at[0, 2].set(None)
    L = check(np.linalg.cholesky, M, kind=np.BlockMatrix)
    assert L[2, 0] is L[0, 1] is None
    check(lambda m: np.linalg.cholesky(m, upper=True), M)
    b = np.reshape(holey(rng, 7, 1, dtype), ((3,), (3,), (1,)))
    for options in (
        {"lower": True},
        {"lower": True, "trans": "C"},
        {"trans": 1, "unit_diagonal": True},
    ):
        expected = jax.scipy.linalg.solve_triangular(np.to_dense(M), np.ravel(b), **options)
        assert_same(np.linalg.solve_triangular(M, b, **options), expected, 1e-4)


def test_a_vector_times_a_batch():
    values = np.arange(48.0).reshape(3, 4, 4)
    assert_same(np.arange(4.0) @ np.BlockMatrix.partition(values, 3), np.arange(4.0) @ values)


def test_lstsq_takes_a_block_array_as_one_vector():
    M = np.BlockMatrix.partition(numpy.vander(numpy.arange(5, dtype="float32"), 3), (3, 2))
    x = np.blockarray([np.array([1, -2], "float32"), np.array([3], "float32")])
    found, _, rank, _ = np.linalg.lstsq(M, M @ x)
    assert (found.shape, rank) == (x.shape, 3)
    assert_same(found, x, 1e-4)


@pytest.mark.parametrize("nest", [lambda x: np.BlockMatrix([[x]]), lambda x: np.blockarray([x])])
def test_nesting_has_a_limit(nest):
    x = np.ones((2, 2))
    for _ in range(50):
        x = nest(x)
    assert np.to_dense(jax.jit(lambda x: x)(x)).sum() == 4
    with pytest.raises(ValueError, match=r"nested 50 levels deep.*unpack"):
        nest(x)
