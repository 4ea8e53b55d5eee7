import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import lazy
from tests.helpers import assert_same, check, holey, slow, temporaries

N = 10**6


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("eye", (3, 5, 1)),
        ("eye", (3, None, -4)),
        ("tri", (4, 3, -1)),
        ("tri", (0,)),
        ("full", ((2, 3), 2.5)),
        ("zeros", (3,)),
        ("ones", ((),)),
        ("arange", (5,)),
        ("arange", (9, 2, -3)),
        ("arange", (3, 1)),
        ("arange", (0, 1, 0.1)),
        ("arange", (1000, 1001, 0.001)),
        ("arange", (0.5, 4, 1.5, "int32")),
    ],
)
def test_constructors_equal_numpys(name, args):
    ours = numpy.asarray(np.to_dense(getattr(lazy, name)(*args)))
    numpy.testing.assert_array_equal(
        ours, getattr(numpy, name)(*args).astype(ours.dtype), strict=True
    )


def random_reindexing(rng, x):
    def item(n):
        return (
            int(rng.integers(n))
            if rng.random() < 0.1
            else slice(rng.choice([None, 1, -2]), None, rng.choice([1, 1, 2, -1, -3]))
        )

    index = tuple(map(item, x.shape))
    order = rng.permutation(x[index].ndim).tolist()
    return lambda y: np.transpose(y[index], order)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_random_products(seed):
    rng = numpy.random.default_rng(seed)
    sources = [
        (lazy.eye(7, 9, 2), numpy.eye(7, 9, 2)),
        (lazy.tri(8, 6, -1), numpy.tri(8, 6, -1)),
        (lazy.delta((6, 7, 8)), numpy.einsum("ij,ik->ijk", numpy.eye(6, 7), numpy.eye(6, 8))),
        (lazy.ones((4, 5)), numpy.ones((4, 5))),
    ]
    for x, expected in sources * 2:
        reindex = random_reindexing(rng, x)
        x, expected = 2 * reindex(x), 2 * reindex(np.asarray(expected))
        assert isinstance(x, np.LazyArray)
        assert_same((x, x.sum()), (expected, expected.sum()))
        if x.ndim:
            right, left = holey(rng, (x.shape[-1], 2), 1), holey(rng, x.shape[0], 1)
            assert_same(
                (x @ right, np.tensordot(left, x, 1)),
                (expected @ right, np.tensordot(left, expected, 1)),
            )


def test_einsum_with_delta(rng):
    a, v = holey(rng, (3, 3), 1), holey(rng, 3, 1)
    check(
        lambda d: (
            np.einsum("ijk,j,k->i", d, v, v),
            np.einsum("ijk,ij->k", d, a),
            np.einsum("iij,j", d, v),
            np.einsum("ijk,k->ij", d, v),
            d.sum(0),
            np.trace(d),
        ),
        lazy.delta((3, 3, 3)),
    )


def test_huge_constants_are_never_built():
    x = np.arange(N, dtype="float32") % 3
    assert_same(lazy.eye(N, k=1, dtype="float32") @ x, np.append(x[1:], 0))
    assert_same(x @ lazy.eye(N, k=1, dtype="float32"), np.append(0, x[:-1]))
    assert (lazy.tri(N) @ x)[-1] == (lazy.tri(N).T @ x)[0] == (x @ lazy.tri(N))[0] == x.sum()
    assert (lazy.full((N, N), 2.0) @ x)[5] == 2 * x.sum()
    assert np.trace(3 * lazy.eye(N)) == np.sum(lazy.eye(N) * 3) == 3 * N
    assert lazy.tri(N).sum() == pytest.approx(N * (N + 1) / 2, rel=1e-5)
    assert np.einsum("ijk,j,k->i", lazy.delta((N, N, N)), x, x)[2] == 4
    assert_same(lazy.eye(10**12)[-2:, -3:], np.eye(2, 3, 1))
    assert lazy.eye(N)[numpy.array([5, 7]), 7].tolist() == [0, 1]
    assert jax.jit(lambda i: lazy.tri(N)[i])(4).sum() == 5
    for constant in lazy.eye(N), lazy.tri(N):
        assert constant.nbytes <= 8
        assert temporaries(np.matmul, constant, x) <= 8 * x.nbytes
    with pytest.raises(np.DensifyError):
        np.cos(lazy.eye(N))


def test_beside_sparse_arrays(never_densify):
    A = np.sparse.asarray([[1.0, 2.0], [0.0, 3.0]])
    check(
        lambda a, c, eye: (
            a + c * lazy.eye(2),
            np.kron(eye, a),
            lazy.eye(2, k=1) @ a,
            a * lazy.ones((2, 2)),
            a + lazy.zeros((2, 2)),
        ),
        A,
        np.array(2.0),
        lazy.eye(3),
        kind=np.SparseArray,
    )
    assert (np.sparse.eye(N, k=1) + 2 * lazy.eye(N)).nnz == 2 * N - 1


def test_narrow_integers_wrap_as_dense_ones_do():
    check(lambda x: (x * 100 * 1.5, -x * 1.0), lazy.arange(5, dtype="uint8"))


@pytest.mark.quick
def test_transforms():
    x = np.arange(3.0)
    assert jax.grad(lambda c: np.sum((c * lazy.tri(3)) @ x))(1.0) == 4
    batch = jax.vmap(lambda c: c * lazy.tri(3))(x)
    assert batch.shape == (3, 3, 3)
    check(lambda b: (b @ x, b[1], -b, b.sum(), b.T), batch)
    with pytest.raises(ValueError, match="to_dense"):
        jax.vmap(np.sum)(lazy.eye(3))


def test_the_scale_comes_before_the_sum():
    x = np.full(3, 2e38, "float32")
    for unit in (
        np.lazy.tri(3, dtype="float32"),
        np.lazy.tri(3, dtype="float32")[1],
        np.lazy.ones((3, 3), "float32"),
        np.broadcast_to(np.lazy.arange(3, dtype="float32"), (3, 3)).T,
        np.broadcast_to(np.lazy.eye(3, dtype="float32")[:, :1], (3, 3)),
    ):
        expected = numpy.asarray(np.to_dense(unit), float) @ numpy.full(3, 2e8)
        batch = jax.vmap(lambda t, unit=unit: unit * t)(np.array([1e-30, 2e-30], "float32"))
        assert_same(
            ((unit * 1e-30) @ x, batch @ x),
            (expected.astype("float32"), numpy.stack([expected, 2 * expected]).astype("float32")),
        )


@pytest.mark.parametrize("k", [-3, -1, 0])
def test_zeros_stay_zero_under_an_infinite_scale(k):
    for unit in np.lazy.tri(3, k=k), np.lazy.eye(3, k=k):
        x = unit * np.inf
        check(
            lambda x: (np.trace(x), x.sum(), x.sum(0), x[0].sum(), x[0, 2] * 1, x @ np.ones(3)), x
        )
    assert np.lazy.tri(3)[1] @ np.array([1.0, 2.0, np.nan]) == 3


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("arguments", [(0.3, 70, 0.007), (-5, 1e3, 1 / 3), (9.1, -2, -0.011)])
def test_arange_is_numpys(dtype, arguments):
    with jax.enable_x64(dtype == "float64"):
        x, expected = np.lazy.arange(*arguments), numpy.arange(*arguments).astype(dtype)
        for found in np.to_dense(x), jax.jit(np.to_dense)(x):
            rounding = numpy.spacing(abs(expected).max()) if dtype == "float32" else 0
            numpy.testing.assert_allclose(found, expected, 0, rounding)
