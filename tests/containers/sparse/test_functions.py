"""Sparse functions against jnp and SciPy, with densifying forbidden."""

import jax
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from tests.helpers import assert_same, check, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S = np.sparse.asarray
PICKS = numpy.array([2, 0, 2, -1])

# Of two (4, 5) matrices and a (3, 4, 5) array.
SPARSE_RESULTS = {
    "unary": lambda a, b, t: (
        np.sin(a),
        a**2,
        a > 0,
        a != 0,
        np.maximum(a, 0),
        a.astype(bool),
        np.clip(a, -1, 1),
        np.divmod(a, 2),
    ),
    "binary": lambda a, b, t: (
        a + b,
        a * b,
        a < b,
        a + t,
        a * t,
        a[:1] * b[:, :1],
        a[0] - b,
        np.hypot(a, b),
    ),
    "with dense": lambda a, b, t: (
        numpy.ones((4, 5)) * a,
        a / np.arange(1.0, 6),
        a * np.ones((2, 1, 1)),
        a * np.sum(b),
    ),
    "where": lambda a, b, t: (
        np.where(a > 0, a, b),
        np.where(a > 0, 1.0, 0),
        np.where(numpy.eye(4, 5) > 0, a, 0),
        np.where(a > 0, 0, t),
    ),
    "reduce": lambda a, b, t: [
        f(t, axis=1) for f in (np.sum, np.max, np.var, np.prod, np.argmin, np.all, np.linalg.norm)
    ],
    "products": lambda a, b, t: (
        a @ b.T,
        t @ a.T,
        np.kron(a, b),
        np.kron(a, np.ones(2)),
        np.outer(a[0], b),
        np.tensordot(t, a, (1, 0)),
        np.linalg.matrix_power(a @ a.T, 3),
    ),
    "einsum": lambda a, b, t: (
        np.einsum("ij,ik,jk->ij", a, np.ones((4, 2)), np.ones((5, 2))),
        np.einsum("bii->bi", t[:, :, :4]),
        np.einsum("ij,bij,kj->bk", a, t, b),
        np.einsum(a, [0, 1], b[:1], [0, 1], [1, 0]),
    ),
    "convolve": lambda a, b, t: [
        f(x, y, mode)
        for f in (np.convolve, np.correlate)
        for x, y in [(a[1], b[:, 2]), (np.arange(2.0), a[2])]
        for mode in ("full", "same", "valid")
    ],
    "axes": lambda a, b, t: (
        t.T,
        np.moveaxis(t, 0, -1),
        t.reshape(6, -1, order="F"),
        a[None].squeeze(),
        np.broadcast_to(a[:1], (2, 3, 5)),
        np.rot90(t, 3, (0, 2)),
    ),
    "join": lambda a, b, t: (
        np.concatenate([a, np.ones((1, 5))]),
        np.stack([a, b], -1),
        np.block([[a, None], [None, b.T]]),
        np.split(t, [1, 3], 2),
        np.append(a, t),
    ),
    "shift": lambda a, b, t: (
        np.flip(t, (0, 2)),
        np.roll(a, 7),
        np.roll(t, (1, -2), (0, 2)),
        np.diff(a, 2),
        np.diff(a, axis=0, prepend=0.0),
        np.delete(a, PICKS[:2], 1),
    ),
    "grow": lambda a, b, t: (
        np.pad(a, ((1, 0), (2, 3))),
        np.pad(a, 6, "reflect"),
        np.tile(a, (2, 1, 2)),
        np.repeat(a, 2),
        np.repeat(a, numpy.array([0, 2, 1, 3]), 0),
    ),
    "diagonals": lambda a, b, t: (
        np.diag(a, 1),
        np.diag(a[0], -2),
        np.diagonal(t, -1, 2, 0),
        np.tril(t, -1),
        np.triu(a, 2),
        np.zeros_like(a, shape=(2, 2)),
    ),
    "take": lambda a, b, t: (
        np.take(t, PICKS.reshape(2, 2), 1),
        np.take(a, PICKS * 9, mode="wrap"),
        np.take(a, PICKS * 3, 0, mode="clip"),
    ),
    "update": lambda a, b, t: (
        a.at[0, 0].set(5.0),
        a.at[1].set(b[2]),
        a.at[PICKS, 1].add(np.arange(4.0)),
        a.at[:, ::2].multiply(3),
        a.at[1:].set(0),
        t.at[1, :, 9].add(1),
        a.at[PICKS].add(b),
        a.at[2].max(1),
    ),
}


@pytest.fixture
def operands(rng):
    return [S(holey(rng, shape)) for shape in [(4, 5), (4, 5), (3, 4, 5)]]


@pytest.mark.parametrize("name", SPARSE_RESULTS)
def test_sparse_results(name, operands):
    check(SPARSE_RESULTS[name], *operands, kind=np.SparseArray)


DENSE_RESULTS = {
    "products": lambda a, b, t: (
        a @ np.ones(5),
        np.ones(4) @ a,
        t @ np.ones((5, 2)),
        np.vdot(a, b),
        np.einsum("ij->j", a),
        np.linalg.multi_dot([a, b.T, np.ones(4)]),
        np.einsum("ij,ij,k->k", a, b, np.ones(2)),
    ),
    "norms": lambda a, b, t: (
        [np.linalg.norm(a, p) for p in (None, 1, -1, np.inf)]
        + [np.linalg.norm(a, p, axis=0) for p in (0, 3, -2, -np.inf)]
    ),
    "truth": lambda a, b, t: (
        np.allclose(a, b),
        np.allclose(a, a * 1.000001),
        np.array_equal(a, a + 0 * b),
        np.array_equal(a, t),
        np.allclose(0 * a, 0),
        np.allclose(a, 1, atol=0.9),
    ),
    "nonzero": lambda a, b, t: (
        np.nonzero(t, size=9),
        np.argwhere(a, size=20, fill_value=-1),
        np.flatnonzero(a - a, size=2),
        np.trace(a),
        np.ones_like(a),
    ),
    "masked": lambda a, b, t: (
        [
            f(a, axis=1, where=m)
            for f in (np.sum, np.mean, np.var, np.all, np.prod)
            for m in (b > 0, numpy.arange(5) > 1)
        ]
        + [np.min(a, 0, initial=9, where=b < 0)]
    ),
}


@pytest.mark.parametrize("name", DENSE_RESULTS)
def test_dense_results(name, operands):
    check(DENSE_RESULTS[name], *operands, kind=jax.Array)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "max", "min", "argmax", "argmin", "mean", "var", "std"]
)
def test_reductions_count_unstored_zeros(name):
    nan = numpy.nan
    values = numpy.array(
        [[-1, 0, -2], [-2, -3, -3], [0, 0, 0], [nan, 0, 1], [nan, nan, nan], [0, 5, 5]], "float32"
    )
    pair = getattr(np, name), getattr(np, f"nan{name}")
    check(lambda x: [f(x, axis=axis) for f in pair for axis in (None, 1)], S(values))
    check(lambda x: pair[0](x, axis=0, keepdims=True), S(numpy.array([[-1, 0], [-2, 3]], "int8")))


def test_reduction_gradients(operands):
    a = operands[0].with_values(np.linspace(-1.0, 2.0, operands[0].nnz))
    for f in np.max, np.var, np.prod, np.mean:
        gradient = jax.grad(lambda x, f=f: f(x, axis=0) @ np.arange(5.0))
        assert_same(gradient(a).values, gradient(np.to_dense(a))[a.coords])


def test_unstored_zeros_stay_zero():
    a = S([[1.0, 0.0]])
    assert np.to_dense(a * np.inf).tolist() == np.to_dense(a / 0).tolist() == [[np.inf, 0]]
    assert (a @ np.array([2.0, np.nan])).tolist() == [2]


def test_sparsity_never_depends_on_traced_values(operands):
    with pytest.raises(np.DensifyError):
        jax.jit(np.power)(operands[0], 2.0)
    with pytest.raises(np.DensifyError):
        operands[0] ** 0


def random_index(rng, shape):
    def item(n):
        bounds = [rng.choice([None, *range(-n - 1, n + 2)]) for _ in range(2)]
        return [
            int(rng.integers(-n, n)),
            slice(*bounds, rng.choice([None, 2, -1, -3])),
            rng.integers(-n, n, 2),
            rng.integers(n, size=(3, 1)),
            slice(None),
        ][rng.integers(5)]

    items = [item(n) for n in shape[: rng.integers(1, len(shape) + 1)]]
    for extra in None, ...:
        if rng.random() < 0.3:
            items.insert(rng.integers(len(items) + 1) if extra is None else len(items), extra)
    return tuple(items)


@pytest.mark.parametrize("seed", range(4))
def test_random_indices_agree_with_numpy(seed):
    rng = numpy.random.default_rng(seed)
    values = holey(rng, (4, 3, 5), 0.6)
    x = S(values)
    for _ in range(12):
        index = random_index(rng, values.shape)
        assert_same(x[index], values[index])
        added, expected = holey(rng, values[index].shape, 0.7), values.copy()
        numpy.add.at(expected, index, added)
        assert_same(x.at[index].add(S(added)), expected)


def test_masks_and_traced_indices(operands):
    a, _, t = operands
    dense = np.to_dense(a)
    assert_same(a[a > 0], dense[dense > 0])
    assert_same(a.at[a > 0].set(7.0), dense.at[dense > 0].set(7.0))
    assert_same(a[numpy.array([True, False, True, True]), 1:], dense[np.array([0, 2, 3]), 1:])
    assert_same(a[[0, 3]], dense[np.array([0, 3])])
    assert_same(np.nonzero(a), np.nonzero(dense))
    pick = jax.jit(lambda x, i: (x[i], x[1:, i], x[i, i, 0], x[i, :, PICKS]))
    for i in 1, -1, 99:
        assert_same(pick(t, i), pick(np.to_dense(t), i))
    for f in (
        lambda x: x[np.arange(2)],
        lambda x: np.take(x, np.arange(2)),
        lambda x: x[x > 0],
        lambda x: x.at[np.arange(2)].set(1),
    ):
        with pytest.raises(np.DispatchError, match="NumPy"):
            jax.jit(f)(a)
    with pytest.raises(ValueError, match="broadcast"):
        a.at[0].set(np.ones(3))


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_scipy(seed):
    rng = numpy.random.default_rng(seed)
    m, n = rng.integers(1, 40, 2)
    a, b = (scipy.sparse.csr_array(holey(rng, (m, n), rng.random() / 3)) for _ in range(2))
    pairs = [
        (S(a) @ S(b).T, a @ b.T),
        (S(a) - S(b), a - b),
        (S(a) * S(b), a * b),
        (np.kron(S(a), S(b)), scipy.sparse.kron(a, b, "csr")),
        (np.maximum(S(a), S(b)), a.maximum(b)),
    ]
    for ours, theirs in pairs:
        assert abs(ours.to_scipy() - theirs).sum() == 0
    assert pairs[0][0].nnz == (abs(a) @ abs(b).T).nnz


def test_cost_follows_nnz_not_shape(rng):
    n = 10**6
    coords = numpy.array([[0, 5, n - 1, 7], [5, 7, n - 1, 0]])
    a = np.sparse.from_coo(numpy.array([1, 2, 3, -4], "float32"), coords, (n, n))
    sparse = [
        a @ a,
        a + a.T,
        a * np.ones(n),
        a[:, 5:6] * a,
        a[::-1, 2:],
        a.reshape(10**3, -1),
        np.roll(a, 3),
        np.pad(a, 2),
        np.tile(a, 2),
        np.repeat(a, 2, 0),
        np.kron(a, a),
        np.block([[a, None], [a, a]]),
        np.diff(a),
        np.triu(a),
        np.where(a > 0, a, 0),
        a.at[:, 1:].multiply(2),
        a.at[1:].set(0),
        a.at[3, 3].set(1),
        a[numpy.ix_(numpy.arange(10**5), numpy.arange(10**5))],
        np.outer(a[0], a[5]),
        np.convolve(a[0], a[5]),
        np.zeros_like(a),
        np.flip(a),
        np.sparse.sampled_matmul(np.ones((n, 2)), np.ones((2, n)), a),
        np.einsum("ij,jk,kl->il", a, a, a),
    ]
    assert max(x.nnz for x in sparse) <= 16
    assert (
        a.sum(),
        a.min(),
        np.trace(a),
        np.count_nonzero(a),
        a.argmax(1)[5],
        jax.jit(lambda i: a[i])(5)[7],
    ) == (2, -4, 3, 4, 7, 2)
    assert a.var() == pytest.approx(30e-12, rel=1e-5) and a.mean() == pytest.approx(2e-12, rel=1e-5)
    assert np.allclose(a, a) and np.linalg.norm(a, np.inf) == 4
    with pytest.raises(np.DensifyError):
        np.ones_like(a)


def test_functions_that_write_stay_sparse(rng):
    assert np.fill_diagonal(np.sparse.eye(10**5), 2.0, inplace=False).nnz == 10**5
    at, values = numpy.array([-30, -2, 1, 7, 40]), numpy.array([5.0, 6.0], "float32")
    check(
        lambda x: (
            np.fill_diagonal(x, values, inplace=False),
            *(np.put(x, at[:4], values, mode, inplace=False) for mode in (None, "wrap")),
            *(np.put(x, at[2:], values, mode, inplace=False) for mode in (None, "clip")),
            np.put_along_axis(x, numpy.array([[3], [-1], [9]]), 2.0, 1, inplace=False),
            np.put_along_axis(x, at[1:3], values, None, inplace=False),
        ),
        np.sparse.asarray(holey(rng, (3, 4))),
        kind=np.SparseArray,
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "bfloat16"])
def test_the_dtypes_of_norms(dtype):
    x = np.sparse.asarray(numpy.array([[1, 2], [0, 3]]).astype(np.dtype(dtype)))
    orders = 1, 2, np.inf, -np.inf
    check(lambda x: [np.linalg.vector_norm(x, ord=order) for order in orders], x, tolerance=0.01)
    check(lambda x: [np.linalg.norm(x, order, axis=0) for order in orders], x, tolerance=0.01)
    for norm in np.linalg.norm, np.linalg.vector_norm:
        check(
            lambda v, f=norm: [f(v, ord=k) for k in orders], np.blockarray([x, x]), tolerance=0.01
        )
