import copy
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch.testing import assert_allclose, assert_array_equal
from tests.helpers import assert_same, check, primitives


@pytest.fixture
def x():
    return np.blockarray([[[1.0, 2.0], [3.0, 4.0]], [5.0, 6.0, 7.0]])


def test_attributes(x):
    assert (x.shape, x.ndim, x.size, x.nbytes, len(x)) == (
        ((2, 2), (3,)),
        (2, 1),
        7,
        7 * x.dtype.itemsize,
        2,
    )
    assert (np.shape(x), np.size(x), np.size(x, 0)) == (x.shape, 7, (2, 3))
    assert np.blockarray([[1], [1j]]).dtype == np.asarray(1j).dtype
    assert repr(x.astype("float32")) == "BlockArray([float32[2,2], float32[3]])"
    assert len(repr(np.zeros(((2,),) * 100))) < 100
    with pytest.raises(ValueError, match="at least one"):
        np.BlockArray([])


def test_indexing_and_updates(x):
    assert x[numpy.int64(-1)].tolist() == [5, 6, 7]
    assert x[::-1].shape == ((3,), (2, 2))
    assert x.at[0].set(np.ones(1)).shape == ((1,), (3,))
    assert x.at[1].add(1)[1].tolist() == [6, 7, 8]
    assert_array_equal(x.at[:].set(0.0), 0 * x)
    assert_array_equal(x.map(np.add, x), 2 * x)
    for index in np.argmax(x), (0, 1), True, x:
        with pytest.raises(TypeError, match=r"np\.ravel"):
            x[index]
    with pytest.raises(IndexError):
        x[2]


def test_one_meaning(x):
    assert x.sum() == np.sum(x) == np.sum(x, axis=None) == np.sum(a=x) == jax.jit(np.sum)(x) == 28
    assert (np.mean(x), np.max(x), np.vdot(x, x)) == (4, 7, 140)
    assert not np.allclose(x, x + 1)
    assert np.iscomplexobj(x) is False
    assert np.array_equal(x, x) and not np.array_equal(x, x[:1])


@pytest.mark.parametrize(
    "f",
    [
        np.add,
        np.vdot,
        np.allclose,
        np.matmul,
        lambda a, b: np.stack([a, b]),
        lambda a, b: a.map(np.add, b),
        lambda a, b: np.sum(a, where=b > 0),
    ],
)
def test_block_counts_must_match(x, f):
    with pytest.raises(ValueError, match="block counts differ"):
        f(x, x[:1])


def test_refusals_name_the_remedy(x):
    with pytest.raises(np.DispatchError, match=r"np.roots\(BlockArray\).*np.ravel.*x.map"):
        np.roots(x)
    with pytest.raises(np.DispatchError, match=r"\.blocks"):
        np.concatenate(x)
    with pytest.raises(np.DispatchError, match="vdot"):
        x @ x


FLAT = {
    **{
        name: getattr(np, name)
        for name in [
            "sum",
            "prod",
            "max",
            "min",
            "mean",
            "var",
            "std",
            "median",
            "argmax",
            "argmin",
            "nansum",
            "nanmax",
            "nanmean",
            "nanvar",
            "nanargmin",
            "ptp",
            "any",
            "all",
            "count_nonzero",
            "cumsum",
            "average",
            "ravel",
        ]
    },
    **{
        f"norm {order}": lambda v, order=order: np.linalg.norm(v, order)
        for order in (None, 0, 1, 3, -2, np.inf, -np.inf)
    },
    "where": lambda v: (
        np.sum(v, where=v > 0),
        np.mean(v, where=v > 1),
        np.var(v, where=v < 2, ddof=1),
    ),
    "initial": lambda v: (
        np.max(v, where=v < 0, initial=-9),
        np.prod(v, initial=2),
        np.sum(v, initial=3),
    ),
    "keepdims": lambda v: (
        np.std(v, keepdims=True, ddof=1),
        np.argmax(v, keepdims=True),
        np.linalg.norm(v, keepdims=True),
    ),
    "dtype": lambda v: (np.sum(v, dtype="complex64"), np.mean(v, dtype="float32")),
    "two": lambda v: (np.vdot(v, 2 * v), np.average(v, weights=v * v), np.allclose(v, 0)),
    "ufunc": lambda v: (
        np.add.reduce(v, axis=None),
        np.maximum.reduce(v, None),
        np.logical_xor.reduce(v > 0, axis=None),
    ),
    "sort": lambda v: (np.sort(v, axis=None), np.quantile(v, 0.3), np.take(v, numpy.array([0, 3]))),
}
CONTENTS = {
    "awkward": lambda: [
        np.zeros((0, 2)),
        np.array([[3, -1], [3, 2]], "int8"),
        0.5,
        np.array([True, False]),
        np.array([-2.5, 3.0]),
    ],
    "nan": lambda: [np.array([np.nan]), np.array([[1.0, np.nan], [-2.0, 4.0]])],
    "mixed": lambda: [
        np.sparse.asarray([[0.0, 2.0], [-1.0, 0.0]]),
        np.blockarray([np.lazy.eye(2), np.ArrayView(np.arange(4.0))[::-2]]),
    ],
}


@pytest.mark.parametrize("contents", CONTENTS)
@pytest.mark.parametrize("name", FLAT)
def test_flat_functions(name, contents):
    x = np.blockarray(CONTENTS[contents]())
    with np.options(densify="allow"):
        assert_same(FLAT[name](x), FLAT[name](np.to_dense(x)))
        if contents == "awkward":
            check(FLAT[name], x)


def test_reductions_do_not_concatenate_or_densify(never_densify):
    x = np.blockarray([np.ones(17), np.ones(20)])
    for f in np.sum, np.var, np.linalg.norm, np.argmax, np.max, np.mean:
        assert "[37]" not in primitives(f, x)
    big = np.blockarray([np.sparse.eye(10**5), np.ones(4)])
    assert_allclose(np.var(big), 1e-5, rtol=1e-3)
    assert_allclose(np.linalg.norm(big) ** 2, 100004.0, rtol=1e-6)


def test_accuracy(rng):
    values = (1e4 + rng.standard_normal(3000)).astype("float32")
    assert_allclose(
        np.var(np.blockarray([values[:7], values[7:]])), values.astype(float).var(), rtol=1e-4
    )
    halves = np.blockarray([np.full(3000, 30, "float16"), np.full(3000, 10, "float16")])
    assert (np.mean(halves), np.var(halves)) == (20, 100)
    with_zero_block = np.blockarray([np.zeros(2), np.array([3.0, 4.0])])
    assert_same(jax.grad(np.linalg.norm)(with_zero_block), np.array([0, 0, 0.6, 0.8]))


def test_block_by_block(x):
    cases = [
        lambda b: np.sum(b, axis=0),
        lambda b: np.sort(-b),
        lambda b: np.fft.fft(b),
        lambda b: b.T,
        lambda b: np.stack([b, 2 * b]),
        lambda b: np.array([b, b]),
        lambda b: np.where(b > 2, b, 0),
        lambda b: np.add.reduce(b),
        lambda b: np.maximum.accumulate(b),
        lambda b: np.searchsorted(np.arange(4), b),
        lambda b: np.nn.relu(b - 3),
        lambda b: np.scipy.special.xlogy(b, 2),
        lambda b: np.nn.softmax(b),
        lambda b: 2**b,
        lambda b: b.astype(int) ** 2,
        lambda b: np.pad(b, 1),
    ]
    for f in cases:
        for result in f(x), jax.jit(f)(x):
            assert_allclose(result, x.map(f), rtol=1e-5)


def test_several_outputs():
    q, r = result = np.linalg.qr(np.blockarray([np.eye(2), np.eye(3)]))
    assert q.shape == r.shape == result.Q.shape == ((2, 2), (3, 3))
    assert [part.shape for part in np.divmod(q, 2)] == [q.shape] * 2


def test_flat_functions_that_keep_shapes(x):
    for f in np.flip, lambda v: np.roll(v, 2), np.scipy.special.softmax:
        assert f(x).shape == x.shape
        check(f, x)
    assert np.ravel(x, order="F").tolist() == [1, 3, 2, 4, 5, 6, 7]
    assert np.unique(x // 2).tolist() == [0, 1, 2, 3]


@pytest.mark.quick
def test_products():
    v = np.blockarray([[1.0, 2.0], [3j]])
    assert v @ v == np.dot(v, v) == 5 - 9
    assert np.vdot(v, v) == 14
    matrices = np.blockarray([2 * np.eye(2), np.ones((2, 1))])
    assert_array_equal(matrices @ v, np.blockarray([[2.0, 4.0], [3j, 3j]]))


def test_nested_shapes(x):
    for make in np.zeros, np.ones, np.empty, lambda s: np.full(s, 2.0):
        assert make(((2, 3), (), ((1,), (2,)))).shape == ((2, 3), (), ((1,), (2,)))
    assert_array_equal(np.reshape(np.ravel(x), x.shape), x)
    assert_array_equal(np.reshape(np.ravel(x, "F"), x.shape, "F"), x)
    assert x.reshape((-1,), (3, 1)).shape == ((4,), (3, 1))
    assert x.reshape(((1,), (6,)))[1].tolist() == [2, 3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="7 elements"):
        np.reshape(np.ravel(x), ((2,), (2,)))


def test_random():
    key = jax.random.key(0)
    a, b = np.random.normal(key, ((3,), (3,)))
    assert not np.allclose(a, b)
    assert_same(np.random.normal(key, (3,)), jax.random.normal(key, (3,)))
    a, b = np.random.bernoulli(key, np.full(((40,), (40,)), 0.5))
    assert not np.array_equal(a, b)
    assert np.random.randint(key, ((2,), ((1,), ())), 0, 5).shape == ((2,), ((1,), ()))


def test_subclasses_keep_their_type(x):
    class Fields(np.BlockArray):
        pass

    f = Fields(x)
    for result in (
        f + x,
        x * f,
        np.sin(f),
        jax.jit(lambda b: b)(f),
        jax.grad(np.sum)(f),
        f[:1],
        copy.deepcopy(f),
    ):
        assert type(result) is Fields


def test_scalars_keep_their_meaning(never_densify):
    with pytest.raises(TypeError, match="negative"):
        np.blockarray([[1, 2]]) ** -1
    mixed = np.blockarray([np.sparse.eye(3), np.ones(2)])
    assert isinstance(np.maximum(mixed**2, 0)[0], np.SparseArray)
    assert (2.0 * np.blockarray([np.ones(2, "bfloat16")])).dtype == jnp.bfloat16
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        np.blockarray([[1.0]]) + np.blockarray([np.ones(1, "int32")])


def test_an_eager_operation_is_one_cached_program(caplog):
    x = np.ones(((11,), (12,), (13,)))
    with jax.log_compiles():
        for factor in 1.5, 2.5, 3.5:
            assert np.hypot(factor, x)[2][0] == pytest.approx((factor**2 + 1) ** 0.5)
    programs = [r.getMessage() for r in caplog.records if r.getMessage().startswith("Compiling")]
    assert len([message for message in programs if "hypot" in message]) == 1


def test_a_callback_is_not_cached(x):
    factor = [1]

    def scale(row):
        return row * factor[0]

    np.apply_along_axis(scale, 0, x)
    factor[0] = 2
    assert_array_equal(np.apply_along_axis(scale, 0, x), 2 * x)


def test_value_dependent_shapes():
    (found,) = np.nonzero(np.blockarray([[0, 1, 1], [1]]))
    assert_array_equal(found, np.blockarray([[1, 2], [0]]))


def test_many_blocks():
    flat = np.arange(600.0)
    x = np.blockarray(numpy.asarray(flat).reshape(300, 2))
    assert len(x + x) == 300 and type(x + x) is np.BlockArray
    for f in np.sum, np.var, np.argmax, np.linalg.norm, lambda v: np.vdot(v, v + 1):
        assert_same(f(x), f(flat))


@pytest.mark.quick
def test_transforms(x):
    def double(b):
        return 2 * b

    jax.jit(double).lower(x).compile()
    for jacobian in jax.jacfwd, jax.jacrev:
        assert_array_equal(jacobian(double)(x)[1][1], 2 * np.eye(3))
    assert_array_equal(jax.hessian(lambda b: np.vdot(b, b))(x)[1][1], 2 * np.eye(3))
    assert_array_equal(jax.linear_transpose(double, x)(x)[0], 2 * x)
    assert jax.vmap(np.sum, in_axes=(np.BlockArray([0, None]),))(x).tolist() == [21, 25]
    assert jax.vmap(lambda t: t * x)(np.ones(5)).shape == ((5, 2, 2), (5, 3))
    assert jax.eval_shape(double, x).shape == x.shape
    assert_array_equal(pickle.loads(pickle.dumps(x)), x)

    clipped = jax.custom_vjp(double)
    clipped.defvjp(lambda b: (2 * b, None), lambda _, g: (np.clip(g, max=0.5),))
    assert_array_equal(jax.grad(lambda b: np.sum(clipped(b)))(x), 0.5)
