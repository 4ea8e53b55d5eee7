"""softmax, map, batch, sampled_matmul and extract, which take either sparse type."""

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.sparse import DynamicArray
from tests.helpers import assert_same, holey
from tests.samples import spoiled

pytestmark = pytest.mark.usefixtures("never_densify")


@pytest.fixture(params=[np.SparseArray, DynamicArray], ids=["static", "dynamic"])
def kind(request):
    return request.param


@pytest.fixture
def values(rng):
    values = holey(rng, (5, 6), 0.6)
    values[1] = values[:, 2] = 0
    return values


def make(kind, values):
    return spoiled(kind(values)) if kind is DynamicArray else kind(values)


def agree(f, expected, *args, kind):
    for run in f, jax.jit(f):
        assert_same(result := run(*args), expected)
        assert type(result) is kind
    return result


def masked_softmax(x, stored, axis=-1):
    return jnp.where(stored, jax.nn.softmax(jnp.where(stored, x, -1e30), axis), 0)


@pytest.mark.parametrize("axis", [-1, 0, None])
def test_softmax(kind, values, axis):
    A, expected = make(kind, 100 * values), masked_softmax(100 * values, values != 0, axis)
    assert agree(lambda A: np.sparse.softmax(A, axis), expected, A, kind=kind).nnz == A.nnz
    even = masked_softmax(0 * values, values != 0, axis)
    assert_same(np.sparse.softmax(0 * A, axis), even)  # stored zeros count
    assert_same(np.sparse.softmax(0 * A.astype("int8"), axis).astype("float32"), even)


@pytest.mark.quick
def test_attention_with_heads(kind, values, rng):
    A, (q, k, v) = make(kind, values), (rng.random((3, n, 4), "float32") for n in (5, 6, 6))

    def ours(q, k, v, A):
        return np.sparse.softmax(np.sparse.sampled_matmul(q, k.mT, A)) @ v

    def theirs(q, k, v, A):
        return masked_softmax(q @ k.mT, values != 0) @ v

    def with_gradients(f):
        return jax.value_and_grad(lambda *args: jnp.sum(f(*args) ** 2), (0, 1, 2))

    assert_same(ours(q, k, v, A), theirs(q, k, v, A))
    assert_same(jax.jit(with_gradients(ours))(q, k, v, A), with_gradients(theirs)(q, k, v, A), 1e-4)
    expected = (q[:, None] @ k[:2].mT) * (values != 0)
    heads = agree(np.sparse.sampled_matmul, expected, q[:, None], k[:2].mT, A, kind=kind)
    assert_same(jax.vmap(np.sum)(heads), expected.sum((1, 2, 3)))
    assert_same(np.sparse.softmax(heads, (0, 3)), masked_softmax(expected, values != 0, (0, 3)))
    for a, b in (q, k), (q, k[:2].mT), (q[0, 0], k[0].T):
        with pytest.raises(ValueError, match="do not multiply"):
            np.sparse.sampled_matmul(a, b, A)


def test_extract(kind, values, rng):
    A, x = make(kind, values), rng.random((2, 5, 6), "float32")
    for given in x, x[0, 0], x[:, :, :1], np.sparse.asarray(np.triu(x[0])):
        agree(np.sparse.extract, np.to_dense(given) * (values != 0), given, A, kind=kind)
    with pytest.raises(ValueError, match="does not fit"):
        np.sparse.extract(x.mT, A)


def test_map(kind, values):
    A, B = make(kind, values), kind(2 * values)
    expected = jnp.where(values != 0, jnp.cos(values) + 2 * values, 0)
    agree(lambda A, B: A.map(lambda a, b: np.cos(a) + b, B), expected, A, B, kind=kind)
    assert_same(A.T.map(lambda v: np.stack([v, -v])), numpy.stack([values.T, -values.T]))
    for other in kind(values[::-1]), kind(values.T), kind(values + 1):
        with pytest.raises(ValueError, match="one pattern"):
            A.map(np.add, other)
    with pytest.raises(ValueError, match="shape"):
        A.map(lambda v: np.ones(2))


def test_map_never_shows_an_unused_slot(values):
    A = DynamicArray(values)
    for f in (
        lambda v: v / v.sum(),
        jax.nn.softmax,
        lambda v: v - v[-1],
        jax.jit(jax.nn.standardize),
    ):
        with pytest.raises(extend.DispatchError, match=r"unused slots. Use A.values"):
            A.map(f)
    assert_same(A.map(lambda v: np.tanh(v[:, None] * np.ones(3, "f")).sum(1)), 3 * np.tanh(values))
    assert_same(A.map(lambda v: jax.lax.map(np.sin, v)), np.sin(values))
    assert_same(A.map(np.add, A.with_capacity(99)), 2 * values)
    with pytest.raises(jax.errors.JaxRuntimeError, match="one pattern"):
        jax.block_until_ready(jax.jit(lambda A: A.map(np.add, A[::-1]))(A))


def test_batch(kind, rng):
    items = [holey(rng, (5, 6), density) for density in (0.9, 0, 0.3)]
    matrices = [kind(items[0]), np.sparse.asarray(items[1]), kind(items[2].astype("float16"))]
    batch = agree(np.sparse.batch, numpy.stack(items), matrices, kind=kind)
    sums = numpy.sum(items, (1, 2))
    assert_same((jax.vmap(np.sum)(batch), jax.lax.map(np.sum, batch)), (sums, sums))
    assert_same(np.sparse.batch([batch, -batch]), numpy.stack([items, numpy.negative(items)]))
    for bad in [], [kind(items[0]), kind(items[0].T)]:
        with pytest.raises(ValueError, match="one or more arrays of one shape"):
            np.sparse.batch(bad)
    with pytest.raises(extend.DispatchError, match="not sparse"):
        np.sparse.batch(items)


@pytest.mark.quick
def test_a_new_static_pattern_compiles_nothing(rng, compiles):
    for n in 5, 6, 7:
        before = len(compiles)
        A, B = (np.sparse.asarray(holey(rng, (n, n))) for _ in "AB")
        x = rng.random((2, n, 3), "float32")
        np.sparse.softmax(np.sparse.sampled_matmul(x, x.mT, A), 1), np.sparse.batch([A, B])
    assert len(compiles) == before


@pytest.mark.quick
def test_matmul(kind, rng):
    a, b = holey(rng, (2, 4, 5)), holey(rng, (5, 3))
    A, B = make(kind, a), make(kind, b)
    C = agree(lambda A, B: np.sparse.matmul(A, B, capacity=12), a @ b, A, B, kind=DynamicArray)
    assert C.capacity == 12
    assert C.nnz.tolist() == numpy.count_nonzero(abs(a) @ abs(b), (1, 2)).tolist()
    assert_same(np.sparse.matmul(A, B), a @ b)
    assert type(A @ B) is kind
    with pytest.raises(extend.DispatchError, match="dense operand"):
        np.sparse.matmul(A, b, capacity=12)
    with pytest.raises(ValueError, match=r"np.sparse.matmul: the shapes \(5, 3\) and \(5, 3\)"):
        np.sparse.matmul(B, B, capacity=12)
