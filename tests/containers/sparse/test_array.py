"""Construction, conversion and transforms."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy
import optax
import pytest
import scipy.sparse

import jnpdispatch as np
from tests.helpers import assert_same, check, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S, eye = np.sparse.asarray, np.sparse.eye


@pytest.fixture
def A():
    return S([[1.0, 2.0], [0.0, 3.0]])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 4), (2, 3, 2)])
def test_round_trip(rng, shape, dtype):
    values = numpy.abs(holey(rng, shape)).astype(jnp.dtype(dtype))
    x = S(values)
    assert (x.shape, x.dtype, x.nnz) == (shape, values.dtype, numpy.count_nonzero(values))
    assert_same(x, values)
    assert_same(x.values, values[values != 0])
    assert_same(S(x.to_bcoo()), values)
    check(
        lambda x: (x + x, x * x, x.T, np.sum(x), np.vdot(x, x)),
        x,
        tolerance=0.02 if dtype == "bfloat16" else 1e-5,
    )


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_scipy_formats(rng, format):
    values = holey(rng, (4, 6))
    for kind in scipy.sparse.csr_array, scipy.sparse.csr_matrix:
        matrix = kind(values).asformat(format)
        numpy.testing.assert_array_equal(S(matrix).to_scipy().toarray(), values)
        assert_same(np.multiply(matrix, S(values)), values * values)


def test_input_is_copied():
    values, rows = numpy.ones(64, "float32"), numpy.arange(64, dtype="int32")
    x = np.sparse.from_coo(values, (rows,), (64,))
    y = x.with_values(values)
    values[:], rows[:] = 5, 0
    assert (x.sum(), y.sum(), x.coords[0][-1]) == (64, 64, 63)


def test_from_coo():
    assert np.to_dense(np.sparse.from_coo([3.0, -1.0], ([0, 0],), (2,)) ** 2).tolist() == [4, 0]
    for bad in 2, -1:
        with pytest.raises(IndexError, match=f"index {bad} .* axis 1"):
            np.sparse.from_coo([8.0], ([0], [bad]), (2, 2))
    with pytest.raises(TypeError, match="integers"):
        np.sparse.from_coo([8.0], ([0.5],), (2,))
    with pytest.raises(ValueError, match="shape"):
        np.sparse.from_coo([8.0, 1.0], ([0],), (2,))
    with pytest.raises(np.DispatchError, match="NumPy"):
        jax.jit(lambda: np.sparse.from_coo(np.ones(3), (np.arange(3),), (3,)))()

    def assemble(v):
        return np.sum(np.sparse.from_coo(v, ([1, 0, 1], [1, 0, 1]), (2, 2)) ** 2)

    assert jax.jit(jax.grad(assemble))(np.array([1.0, 5.0, 2.0])).tolist() == [6, 10, 6]


def test_constructors(rng):
    assert_same(eye(3, 5, 1), np.eye(3, 5, 1))
    assert_same(eye(3, k=-7), np.zeros((3, 3)))
    assert_same(
        np.sparse.diags([[1.0, 2.0], -1.0], [1, 0]),
        np.array([[-1.0, 1, 0], [0, -1, 2], [0, 0, -1]]),
    )
    with pytest.raises(ValueError, match="diagonal 0"):
        np.sparse.diags([1.0, 2.0], 0, (3, 3))
    pattern, a, b = S(holey(rng, (4, 5))), holey(rng, (4, 3), 1), holey(rng, (3, 5), 1)
    expected = (a @ b) * (np.to_dense(pattern) != 0)
    assert_same(jax.jit(np.sparse.sampled_matmul)(a, b, pattern=pattern), expected)
    assert_same(jax.jit(np.sparse.extract)(a @ b, pattern=pattern), expected)
    assert (pattern - pattern).nnz == pattern.nnz and (pattern - pattern).prune().nnz == 0
    assert S(np.lazy.eye(10**6)).nnz == 10**6


def test_exact_nnz():
    for wrap in lambda f: f, jax.jit:
        assert wrap(lambda a: a @ a)(eye(50)).nnz == wrap(lambda a: a * a)(eye(50)).nnz == 50
        assert wrap(lambda a: a + a + a)(eye(3)).nnz == 3
        assert wrap(lambda a: a[numpy.arange(100)])(eye(200)).nnz == 100
        assert wrap(np.multiply)(eye(4) + eye(4, k=1), eye(4) + eye(4, k=-1)).nnz == 4


def test_transforms(A):
    assert np.trace(jax.lax.fori_loop(0, 2, lambda i, m: m + eye(3), eye(3))) == 9
    assert jax.grad(lambda t: np.sum((A * t) @ A))(1.0) == 18
    gradient = jax.grad(lambda a: np.sum(a**2))(A)
    assert jax.tree.structure(gradient) == jax.tree.structure(A)
    assert_same(gradient, 2 * A)
    assert_same(jax.jvp(np.sin, (A,), (A,))[1], A * np.cos(np.to_dense(A)))
    assert_same(jax.lax.cond(True, lambda a: a * 2, np.zeros_like, A), 2 * A)
    for jacobian in jax.jacfwd, jax.jacrev:
        assert_same(jacobian(lambda x: A @ x)(np.ones(2)), A)
    assert jax.eval_shape(np.transpose, A).shape == (2, 2)
    frozen = jax.custom_jvp(lambda a: a)
    frozen.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))
    assert jax.grad(lambda a: frozen(a).sum())(A).values.tolist() == [3, 3, 3]
    optimizer = optax.adam(0.5)
    updates, _ = optimizer.update(gradient, optimizer.init(A))
    assert_same(optax.apply_updates(A, updates).values, A.values - 0.5, 1e-4)


def test_batch_axes(A):
    batch = jax.vmap(lambda t: t * A)(np.arange(3.0))
    assert (batch.shape, batch.nnz, batch.values.shape) == ((3, 2, 2), 3, (3, 3))
    check(
        lambda b: (
            b @ np.ones(2),
            b @ b,
            b.mT,
            b + A,
            b.sum(0),
            b.T,
            b[1],
            b[:, 0],
            b * np.arange(3.0)[:, None, None],
        ),
        batch,
    )
    for keeps_batch in 2 * batch, batch @ batch, batch.mT, batch[1:]:
        assert_same(jax.vmap(np.sum)(keeps_batch), np.to_dense(keeps_batch).sum((1, 2)))
    assert jax.lax.scan(lambda total, a: (total + a, a.sum()), 0 * A, batch)[1].tolist() == [
        0,
        6,
        12,
    ]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda A: jax.jacfwd(A.with_values)(np.ones(3)),
        lambda A: jax.jacfwd(lambda t: A.with_values(t[0]))(np.ones((1, 3))),
        lambda A: jax.jacfwd(lambda a: a)(A),
        lambda A: jax.vmap(np.sum)(A),
        lambda A: jax.vmap(lambda t: t * A, out_axes=1)(np.ones(3)),
        lambda A: jax.vmap(lambda t: t * A, out_axes=-1)(np.ones(3)),
    ],
)
def test_misplaced_axes(A, misuse):
    with pytest.raises((TypeError, ValueError), match="to_dense"):
        np.sum(misuse(A))


def test_huge_shapes():
    x = np.sparse.from_coo([1.0], ([69999], [69998]), (70000, 70000))
    assert [c.tolist() for c in x.reshape(35000, 140000).coords] == [[34999], [139998]]
    y = np.sparse.from_coo([2.0], [[10**6 - 1]] * 4, (10**6,) * 4)
    assert (y + y.T)[-1, -1, -1, -1] == 4


def test_dropped_patterns_are_released(monkeypatch):
    monkeypatch.setattr("jnpdispatch._dispatch.programs._MOST_PROGRAMS", 10)
    monkeypatch.setattr("jnpdispatch.containers.sparse.kernels.tiers.MOST_CALLS", 0)
    alive = weakref.WeakSet()
    for n in range(25):
        x = np.sparse.from_coo(numpy.ones(1, "float32"), ([n],), (301,))
        alive.add(x._pattern)
        assert (2 * x) @ np.ones(301) == 2 * x.values[0]
    gc.collect()
    assert len(alive) <= 10


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16"])
def test_traced_values_of_any_dtype(dtype):
    assemble = jax.jit(lambda v: np.sparse.from_coo(v, [numpy.array([0, 1, 0])], (2,)))
    values = np.array([1, 0, 1], dtype)
    assert_same(assemble(values), np.array([2, 0]).astype(dtype))
    assert_same(jax.jit(lambda v, i: assemble(v)[i])(values, 0), np.array(2).astype(dtype))


def test_coordinates_with_several_axes(rng):
    nodes, values = rng.integers(0, 20, (128, 3)), holey(rng, (128, 3, 3), 1)
    rows, columns = nodes[:, :, None], nodes[:, None, :]
    full = numpy.broadcast_arrays(rows, columns)
    for given in values, values[0], numpy.float32(2), numpy.stack([values, -values]):
        expected = numpy.zeros((*given.shape[:-3], 20, 20), "float32")
        numpy.add.at(expected, (..., *full), given)
        for coords in full, (rows, columns):
            assemble = functools.partial(np.sparse.from_coo, coords=coords, shape=(20, 20))
            assert_same((assemble(given), jax.jit(assemble)(given)), (expected, expected))
    with pytest.raises(ValueError, match=r"shape \(128, 3, 3\).*\(128, 2, 1\)"):
        np.sparse.from_coo(values, (rows[:, :2], columns), (20, 20))


@pytest.mark.parametrize("shape", [(3, 3), (2, 3), (3, 1)])
def test_long_diagonals_are_trimmed_as_in_scipy(shape):
    e = numpy.arange(1, 4, dtype="float32")
    expected = scipy.sparse.diags_array([e, -2 * e, e], offsets=[-1, 0, 1], shape=shape)
    assert_same(np.sparse.diags([e, -2 * e, e], [-1, 0, 1], shape), expected.toarray())


def test_a_mask_or_a_mapping_is_never_dropped(A):
    masked = numpy.ma.array(numpy.ones((2, 2), "float32"), mask=numpy.eye(2))
    for use in (
        lambda: A * masked,
        lambda: A @ masked,
        lambda: S(masked),
        lambda: A.with_values(masked.ravel()[:3]),
        lambda: np.sparse.from_coo(masked[0], [[0, 1]], 2),
        lambda: np.sparse.extract(masked, A),
        lambda: np.sparse.factorize(A)(masked),
    ):
        with pytest.raises(ValueError, match="masked array"):
            use()
    with pytest.raises(TypeError, match="mapping"):
        np.sparse.diags({0: 5.0, 1: 6.0}, [0, 1], (2, 2))


@pytest.mark.parametrize("n", [2, 5000])
def test_abstract_leaves_give_abstract_results(n):
    x = jax.eval_shape(lambda a: a, eye(n, n + 1, dtype="float32"))
    assert jax.tree.leaves(x.T) == [jax.ShapeDtypeStruct((1, n), "float32")]
    assert ((2 * x).T.shape, x.values.shape, x.sum(0).shape) == ((n + 1, n), (n,), (n + 1,))
    with pytest.raises(TypeError):
        np.nonzero(x)


def test_scan_over_a_stack_names_the_way_to_a_batch(A):
    def scan(batch):
        return jax.lax.scan(lambda _, a: (None, a.sum()), None, batch)[1]

    with pytest.raises(ValueError, match=r"np.stack makes no batch axis.*jax.tree.map"):
        scan(np.stack([A, 2 * A]))
    assert scan(jax.tree.map(lambda *leaves: np.stack(leaves), A, 2 * A)).tolist() == [6, 12]
