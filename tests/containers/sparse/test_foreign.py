"""BCOO, BCSR and SciPy's matrices as operands."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch import extend
from tests import samples
from tests.helpers import assert_same, check, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S, eye = np.sparse.asarray, np.sparse.eye


def test_results_stay_bcoo(rng):
    x = samples.bcoo(holey(rng, (4, 4), 1))
    check(
        lambda x: (
            np.sin(x),
            np.power(x, 2),
            np.add(x, x),
            np.multiply(x, x),
            np.transpose(x),
            np.matmul(x, x),
        ),
        x,
        kind=BCOO,
    )
    check(lambda x: np.matmul(x, np.arange(4.0)), BCSR.fromdense(holey(rng, (4, 4))))


@pytest.mark.parametrize(("n_batch", "n_dense"), [(1, 0), (0, 1), (1, 1)])
def test_batch_and_dense_axes(rng, n_batch, n_dense):
    values = holey(rng, (3, 4, 2))
    x = BCOO.fromdense(values, n_batch=n_batch, n_dense=n_dense)
    assert_same(S(x), values)
    assert (np.tanh(x).n_batch, np.tanh(x).n_dense) == (n_batch, n_dense)
    assert_same(np.max(x, axis=1), values.max(1))
    check(lambda x: (np.sum(x, 1), np.multiply(x, 2.0)), x)


def test_traced_indices_densify(rng):
    x = BCOO.fromdense(holey(rng, (4, 4)))
    assert isinstance(np.tril(x), np.SparseArray)
    with pytest.raises(np.DensifyError):
        jax.jit(np.tril)(x)
    check(np.add, x, eye(4))


def test_negative_indices():
    b = BCOO((np.array([1.0, 2.0]), np.array([[0, 0], [-1, -1]])), shape=(2, 3))
    assert np.vdot(b, b) == 5
    check(lambda b: (np.ravel(b), np.flip(b), np.multiply(b, b), np.expm1(b)), b)


def test_padding():
    R = BCSR((np.array([1.0, 2, 9]), np.array([0, 1, 0]), np.array([0, 1, 2])), shape=(2, 2))
    assert np.to_dense(np.vstack([R, R]))[2].tolist() == [1, 0]

    def total(data, f):
        return np.sum(f(BCOO((data, np.array([[0], [2]])), shape=(2,))))

    for f in lambda b: b, np.sqrt, lambda b: np.concatenate([b, b]):
        assert jax.grad(total)(np.array([1.0, 0.0]), f)[1] == 0


def test_narrow_indices():
    b = BCOO((np.array([1.0]), np.array([[199, 1]], "uint8")), shape=(200, 2))
    assert np.argwhere(np.to_dense(np.vstack([b, b]))).tolist() == [[199, 1], [399, 1]]
    pointers = numpy.zeros(301, "uint8")
    pointers[-1] = 1
    tall = BCSR((np.ones(1), np.zeros(1, "uint8"), np.asarray(pointers)), shape=(300, 1))
    assert S(tall).coords[0].tolist() == [299]


def test_duplicates_add_in_their_own_dtype():
    at = np.zeros((2, 1), int)
    assert np.sum(BCOO((np.array([True, True]), at), shape=(3,))) == 1
    assert np.sum(BCOO((np.array([100, 100], "int8"), at), shape=(3,))) == -56


def test_cases_that_jax_only_asserts_against():
    assert np.sum(eye(3).with_values(np.ones((2, 3))).to_bcoo()) == 6
    X = BCOO.fromdense(np.arange(4.0).reshape(2, 2), n_dense=1)
    assert np.to_dense(np.matmul(X, X)).tolist() == [[2, 3], [6, 11]]


def untidy(rng, n_batch, n_dense):
    """With duplicates, negative indices, padding, and a broadcast batch axis."""
    shape, n_sparse = (3, 3, 3), 3 - n_batch - n_dense
    indices = rng.integers(-4, 4, (*(1, 3)[:n_batch], 5, n_sparse)).astype("int8")
    data = holey(rng, (*(3, 1)[:n_batch], 5, *shape[3 - n_dense :]), 1)
    return BCOO((jnp.asarray(data), jnp.asarray(indices)), shape=shape)


NATIVE = {
    "add": lambda x, y: (np.add(x, y), np.subtract(x, x), np.add(x, y[0])),
    "multiply": lambda x, y: (np.multiply(x, x), np.multiply(x, y), np.divide(x, 2.0), np.tanh(x)),
    "products": lambda x, y: (np.matmul(x, x), np.matmul(y, x), np.vdot(x, x), np.dot(x, y[0])),
    "einsum": lambda x, y: (np.einsum("ijk,kj", x, y[0]), np.tensordot(x, x), np.outer(x, y[0, 0])),
    "sum": lambda x, y: (np.sum(x), np.sum(x, 0), np.sum(x, (1, 2)), np.sum(x, -1)),
    "transpose": lambda x, y: (np.transpose(x), np.swapaxes(x, 0, 1), np.matrix_transpose(x)),
    "reshape": lambda x, y: (np.ravel(x), np.reshape(x, (3, 9)), np.reshape(x, (9, 3))),
    "broadcast": lambda x, y: (np.broadcast_to(x, (2, 3, 3, 3)), np.expand_dims(x, 2)),
    "join": lambda x, y: [np.concatenate([x, x], axis) for axis in range(3)] + [np.stack([x, x])],
    "flip": lambda x, y: (np.flip(x), np.flip(x, 0), np.flip(x, 2)),
    "index": lambda x, y: [
        extend.getitem(x, index) for index in (1, numpy.s_[::2, 1:], numpy.s_[..., -1], (0, 1, 2))
    ],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("n_batch", "n_dense"), [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (1, 2)])
def test_every_layout_of_a_bcoo(rng, name, n_batch, n_dense):
    x, y = untidy(rng, n_batch, n_dense), holey(rng, (3, 3, 3), 1)
    with np.options(densify="allow"):
        found = jax.jit(NATIVE[name])(x, y)
    expected = jax.jit(lambda x, y: NATIVE[name](x.todense(), y))(x, y)
    is_bcoo = lambda v: isinstance(v, BCOO)  # noqa: E731
    read = jax.jit(
        lambda tree: jax.tree.map(lambda v: v.todense() if is_bcoo(v) else v, tree, is_leaf=is_bcoo)
    )
    assert_same(read(found), expected)


@pytest.mark.devices(2)
def test_unrelated_types_meet_in_the_one_that_both_outrank(rng):
    values = holey(rng, (4, 4))
    sharded = np.sparse.shard(values, jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)))
    for other in scipy.sparse.csr_array(values), BCOO.fromdense(values), BCSR.fromdense(values):
        assert_same(
            (np.add(sharded, other), np.matmul(other, sharded)), (2 * values, values @ values)
        )
    with np.options(densify="allow"):
        assert_same(jax.jit(np.add)(sharded, BCOO.fromdense(values)), 2 * values)


def test_the_support_matrix_follows_conversions():
    matrix = extend.support_matrix()
    for name in "BCOO", "BCSR", "sparray", "ShardedMatrix":
        assert matrix["fft.fft"][name] == matrix["linalg.svd"][name] == "densifies"
        assert matrix["tril"][name] == matrix["shape"][name] == "keeps structure"
    assert matrix["fft.fft"]["BlockMatrix"] == "densifies"
    assert matrix["fft.fftshift"]["sparray"] == "lifted"
