"""Eager calls on the host: they compile nothing, and cannot be told from compiled ones."""

import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.containers.sparse.kernels import tiers
from tests.helpers import assert_same, dense, holey

pytestmark = [pytest.mark.usefixtures("never_densify"), pytest.mark.filterwarnings("error")]
S = np.sparse.asarray
ROWS = numpy.array([3, -1, 3, 0, 10**4])

# Of two square matrices with different patterns, and a dense vector.
CALLS = {
    "elementwise": lambda a, b, x: (
        *(abs(2 * a - b.T), a * b, a * x, a / 3, np.sin(a), a**2, a > 1, a * 1e-38 * 1e-3 != 0),
        *(np.where(a != 0, b, 0), a.astype("int8"), np.zeros_like(a), a.copy(), np.modf(a.real)),
    ),
    "comparing": lambda a, b, x: (np.allclose(a, b), np.array_equal(a, a.T.T)),
    "rearranging": lambda a, b, x: (
        *(
            a.T,
            a.ravel(),
            np.roll(a, 2, 1),
            np.pad(a, 1),
            np.tril(a),
            a.diagonal(1),
            np.diag(a, -2),
        ),
        *(
            np.vstack([a, b]),
            np.stack([a, b]),
            np.flip(a),
            np.repeat(a, 2, 0),
            np.kron(a[:2, :2], b),
        ),
        np.nonzero(a, size=7),
    ),
    "indexing": lambda a, b, x: (
        *(a[ROWS], a[:, ROWS], a[ROWS, ROWS], a[2], a[1, 2], a[::-2, 1:5], a[:, 6:1:-2], a[None]),
        *(a.at[1].set(0), a.at[ROWS, 1].add(a[0, 0]), a.at[:, 2].multiply(x), a.at[:2].set(b[:2])),
    ),
    "reducing": lambda a, b, x: (
        *(
            a.sum(),
            a.sum(0),
            a.sum(1),
            a.mean(0),
            a.var(1),
            a.real.max(0),
            a.real.argmin(1),
            a.any(1),
        ),
        *(
            a[:3].prod(0),
            np.count_nonzero(a, 0),
            np.nanmin(a.real, 1),
            a.trace(),
            np.linalg.norm(a),
        ),
        *(a.sum(1, where=numpy.arange(len(x)) % 3 > 0), np.stack([a, b]).sum(0), np.ptp(a.real, 0)),
        *(
            np.linalg.norm(a, axis=1),
            np.linalg.norm(a, 1),
            np.average(a, 0),
            np.maximum.reduce(a.real, 1, where=b != 0, initial=-9),
        ),
    ),
    "products": lambda a, b, x: (
        *(a @ x, x @ a, a.T @ x, a @ b, a.T @ b, np.vdot(a, b), a[0] @ b, np.outer(a[0], b[1])),
        *(np.einsum("ij,i,j", a, x, x), np.stack([a, b]) @ b, np.linalg.matrix_power(a, 2)),
    ),
    "converting": lambda a, b, x: (
        *(np.to_dense(a), a.values, a.with_values(a.values), np.sparse.extract(x, a)),
        *(np.sparse.diags([x, 2], [0, 1]), np.sparse.from_coo(a.values, a.coords[:1], len(x))),
        np.sparse.sampled_matmul(np.to_dense(a), np.to_dense(b), a),
    ),
}


def operands(rng, n, dtype="float32"):
    a, b, x = (holey(rng, shape, dtype=jnp.dtype(dtype)) for shape in ((n, n), (n, n), n))
    return S(a), S(b), jax.device_put(x)


def assert_alike(actual, expected, tolerance=1e-5):
    """The same values, and also the same patterns, weak types and placement."""
    assert_same(actual, expected, tolerance)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.weak_type, a.committed, a.devices()) == (b.weak_type, b.committed, b.devices())


@pytest.mark.parametrize("kind", CALLS)
def test_a_new_pattern_or_size_compiles_nothing(kind, rng, compiles):
    CALLS[kind](*operands(rng, 9))
    compiles.clear()
    for n in 11, 113, 223:  # the last has more than one block of entries
        jax.block_until_ready(CALLS[kind](*operands(rng, n)))
    assert not compiles


@pytest.mark.parametrize(
    ("n", "dtype"), [(8, "int8"), (8, "bfloat16"), (8, "complex64"), (110, "float32")]
)
@pytest.mark.parametrize("kind", CALLS)
def test_results_are_those_of_jit(kind, n, dtype, rng):
    given = operands(rng, n, dtype)
    if dtype == "complex64" and kind == "elementwise":
        given = (given[0].real, *given[1:])
    eager = CALLS[kind](*given)
    tolerance = 0.01 if dtype == "bfloat16" else 1e-5
    expected = jax.jit(CALLS[kind])(*given)
    assert_alike(eager, expected, tolerance)
    assert_alike(CALLS[kind](*given), expected, tolerance)  # now from their leaves


@pytest.mark.devices(2)
@pytest.mark.parametrize("kind", CALLS)
def test_results_stay_on_the_device_of_a_committed_operand(kind, rng):
    a, b, x = operands(rng, 7)
    a, b, x = jax.device_put((a, b, x), jax.devices()[1])
    assert_alike(CALLS[kind](a, b, x), jax.jit(CALLS[kind])(a, b, x))


@pytest.mark.devices(4)
def test_placement(rng):
    (a, b, x), (first, second, *_) = operands(rng, 7), jax.devices()
    with jax.default_device(second):
        inside = 2 * a
        assert (a @ x).devices() == b.devices() ^ {first, second}
    assert inside.devices() == {second} and not jax.tree.leaves(inside)[0].committed
    assert (a * jax.device_put(x, second)).devices() == {second}
    with pytest.raises(ValueError, match="incompatible devices"):
        jax.device_put(a, first) @ jax.device_put(x, second)
    late = 3 * a
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert_same(late @ x, 3 * numpy.asarray(np.to_dense(a)) @ numpy.asarray(x))
    assert late.devices() == {first}


@pytest.mark.devices(4)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_a_leaf_that_is_first_needed_inside_a_transform_is_no_tracer(outer, rng):
    mesh, spec = jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x")
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    for transform in sharded, functools.partial(jax.vmap, in_axes=1, out_axes=1), jax.checkpoint:
        values, x = holey(rng, (5, 5)), holey(rng, (5, 4), 1)
        a = S(values)
        assert_same(outer(transform(lambda v, a=a: a @ v))(x), values @ x)
        assert_alike(a, S(values))


def test_weak_operands_and_jax_promotion():
    a = S(numpy.array([[1, 0], [2, 3]], "float16"))
    weak = jnp.full(2, 3.0)
    assert (a * weak).dtype == (a @ weak).dtype == a.at[0].set(weak).dtype == "float16"
    assert (a.astype("int32") * a).dtype == "float16"  # NumPy would say float64
    assert (a @ numpy.ones(2)).dtype == jnp.result_type(float)
    for _ in range(3):  # the last has a kept plan
        a.astype("int32") @ weak.astype("float32")
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        a.astype("int32") @ weak.astype("float32")
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        a * weak


def test_wide_values_outlive_their_context():
    with jax.enable_x64(True):
        a = S(numpy.array([1 + 2.0**-40]))
    assert numpy.asarray(jax.tree.leaves(a)[0]).item() == 1 + 2.0**-40


def test_no_warning_of_numpy_leaks():
    a = S(numpy.array([[numpy.inf, -numpy.inf, 3e38, 3e38], [numpy.nan] * 4], "float32"))

    def calls(a):
        return a.sum(1), a.var(1), np.nanmax(a, 1), np.nanmean(a, 1), a @ a.T, a.sum(0, "int32")

    with numpy.errstate(all="raise"):
        assert_same(calls(a), jax.jit(calls)(a))


def test_a_batch_stays_one(rng, compiles):
    def calls(a, x):
        return 2 * a, a.mT, a[1:], a[numpy.array([2, 9])], a @ a, a @ x, a[:0] @ a[:0], a.sum(-1)

    def batch(n):
        a, _, x = operands(rng, n)
        return a.with_values(holey(rng, (3, a.nnz))), x

    given = batch(6)
    assert_alike(calls(*given), jax.jit(calls)(*given))
    compiles.clear()
    calls(*batch(14))
    assert not compiles


def test_other_libraries_convert_without_compiling(rng, compiles):
    matrix = scipy.sparse.csr_array(holey(rng, (17, 19)))
    given = [matrix, BCOO.from_scipy_sparse(matrix), BCSR.from_scipy_sparse(matrix)]
    compiles.clear()
    results = [S(x) for x in given]
    results += [pickle.loads(pickle.dumps(results[0])), results[0].prune(), S(results[0].to_bcoo())]
    assert all((x.to_scipy() != matrix).nnz == 0 for x in results) and not compiles


def test_the_layout_and_the_hash_wait(rng):
    a, b, x = operands(rng, 110)
    results = [calls(a, b, x) for calls in CALLS.values()]
    found = jax.tree.leaves((a, b, results), is_leaf=extend.is_container)
    patterns = [x.block_until_ready()._state.pattern for x in found if extend.is_container(x)]
    assert not any({"layout", "digest"} & set(vars(pattern)) for pattern in patterns)
    assert jax.tree.structure(a + b) == jax.tree.structure(S(np.to_dense(abs(a) + abs(b))))


@pytest.mark.parametrize("n", [5, 110])
def test_no_result_shares_memory_with_the_caller(n, rng):
    # JAX uses a buffer with this alignment in place.
    spare = numpy.ones(n * n + 16, "float32")
    mine = spare[-spare.ctypes.data % 64 // 4 :][: n * n].reshape(n, n)
    full, matrix = S(mine), scipy.sparse.csr_array(mine)
    results = [full, S(matrix), full.with_values(mine.ravel()), np.sparse.extract(mine, full)]
    results += [np.where(full != 0, mine, 0), np.sparse.diags([mine[0]], [0]).sum(0), np.copy(full)]
    results += [np.einsum("ij,->ij", mine, S(numpy.float32(1)))]
    exported = full.to_scipy()
    for array in mine, matrix.data, matrix.indices, exported.data, exported.indices:
        array[:] = 0
    assert all((numpy.asarray(np.to_dense(x)) == 1).all() for x in results)


def test_donating_one_array_leaves_the_others(rng):
    a = operands(rng, 8)[0]
    expected, others = np.to_dense(a), [a.T.T, a.copy(), a.with_values(values := a.values)]
    negate = jax.jit(np.negative, donate_argnums=0)
    negate(a), negate(values)
    assert_same(others, [expected] * 3)
    with pytest.raises(RuntimeError, match="deleted"):
        a.sum()


def test_a_call_that_keeps_coming_is_compiled_once(rng, compiles):
    a, b, x = operands(rng, 110)
    expected, counts = (a + b).T @ x, []
    for _ in range(4 * tiers.MOST_CALLS):
        compiles.clear()
        result = (a + b).T @ x
        counts.append(len(compiles))
        numpy.testing.assert_allclose(result, expected, 1e-5)
    assert not any(counts[: tiers.MOST_CALLS - 1]) and sum(counts) == 2
    compiles.clear()
    rows = [a[i] for i in range(2 * tiers.MOST_CALLS)]  # each is another call
    assert not compiles and len(rows[-1]) == 110


def test_a_kept_plan_has_no_values_or_options_in_it(rng):
    a, b, _ = operands(rng, 8)
    index = numpy.array([1, 2])
    for step in range(5):
        c, index[0] = a.with_values(holey(rng, a.nnz, 1)), step // 3

        def calls(c, b, step=step):
            return c - b, c[index], c.sum(0), c.at[0, 0].set(step + 1.0), c * step

        assert_same(calls(c, b), calls(*dense((c, b))))
    with np.options(densify_limit=0), pytest.raises(np.DensifyError):
        wide = np.sparse.eye(1, 100)
        with np.options(densify_limit=10**6):
            [wide.sum(0) for _ in range(3)]
        wide.sum(0)


def test_patterns_are_not_kept(rng):
    a, b, x = operands(rng, 110)
    for _ in range(3):
        results = a + b, a @ b, a.T * 2, a @ x
    alive = [weakref.ref(y._pattern) for y in (a, b, *results[:3])]
    del a, b, results
    gc.collect()
    assert not any(reference() for reference in alive)


_SOME = numpy.random.default_rng(0).integers(-60, 60, 45)


@pytest.mark.parametrize(
    "index",
    [
        _SOME,
        (slice(None), _SOME),
        numpy.arange(90) % 3 > 0,
        numpy.ix_(_SOME, _SOME[:7]),
        (_SOME[:, None], numpy.sort(_SOME)),
        (_SOME, _SOME[:7, None]),
        (_SOME, _SOME),
        (_SOME[:, None], 3),
        (slice(20, 70), _SOME),
        (_SOME, slice(None, None, -2)),
        (slice(80, 10, -3), slice(5, 50)),
        slice(30, None),
        slice(None),
        (None, 4),
        (_SOME, None, 4),
        numpy.array([3, 200, -200]),
    ],
    ids=lambda _: "",
)
def test_rows_and_columns_of_a_large_matrix(index, rng):
    dense = rng.normal(size=(90, 70)).astype("float32") * (rng.random((90, 70)) < 0.5)
    a, wanted = np.sparse.asarray(dense), jax.numpy.asarray(dense)[index]
    for found in a[index], jax.jit(lambda a: a[index])(a):
        numpy.testing.assert_array_equal(np.to_dense(found), wanted, strict=True)
        assert found._pattern.equals(np.sparse.asarray(wanted)._pattern)


def test_sums_of_long_columns_on_a_new_pattern():
    rows = numpy.arange(300_000)
    a = np.sparse.from_coo(numpy.full(len(rows), 0.1, "float32"), (rows, rows % 2), (len(rows), 3))
    numpy.testing.assert_allclose(a.sum(0, keepdims=True), [[15_000, 15_000, 0]], rtol=1e-6)
