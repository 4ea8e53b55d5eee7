"""Making, transforming and storing a DynamicArray."""

import copy
import io
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.sparse import DynamicArray
from tests import samples
from tests.helpers import assert_identical, assert_same, holey

pytestmark = pytest.mark.usefixtures("never_densify")
from_coo = DynamicArray.from_coo
ONES = numpy.ones(3, "float32")


def under_jit(f):
    return lambda *args: jax.block_until_ready(jax.jit(f)(*args))


def test_the_canonical_form():
    def make(values, rows, columns, where):
        return from_coo(values, (rows, columns), (3, 4), where)

    values = numpy.array([1, 2, 4, numpy.nan, 0, 8], "float32")
    given = values, [2, 0, 2, -7, 1, 0], [1, 3, 1, 99, 1, 0], values == values
    for A in (
        make(*given),
        under_jit(make)(*given),
        jax.jvp(lambda v: make(v, *given[1:]), [values], [values])[0],
    ):
        assert (A.shape, A.capacity, A.dtype) == ((3, 4), 6, "float32")
        assert isinstance(A.nnz, jax.Array) and A.nnz == 4
        assert A.values.tolist() == [8, 2, 0, 5, 0, 0]
        assert [c.tolist() for c in A.coords] == [[0, 0, 1, 2, 3, 3], [0, 3, 1, 1, 4, 4]]
        assert A.mask.tolist() == [True] * 4 + [False] * 2
    assert A.prune().values.tolist() == [8, 2, 5, 0, 0, 0]
    assert A.T.with_capacity(4).values.tolist() == [8, 0, 5, 2]
    assert A.with_values(np.arange(1.0, 7)).values.tolist() == [1, 2, 3, 4, 0, 0]
    assert_identical(from_coo(A.values, A.coords, A.shape, A.mask), A)
    assert repr(A.T) == "DynamicArray(float32[4,3], capacity=6)"
    assert str(A) == str(np.to_dense(A))


def test_a_neighbour_list_with_heads(rng):
    neighbours, weights = rng.integers(0, 6, (5, 3)), rng.random((2, 5, 3), "float32")

    def make(weights, neighbours):
        return from_coo(weights, (np.arange(5)[:, None], neighbours), (5, 5), neighbours < 5)

    expected = numpy.zeros((2, 5, 6), "float32")
    numpy.add.at(expected, (slice(None), numpy.arange(5)[:, None], neighbours), weights)
    for A in make(weights, neighbours), under_jit(make)(weights, neighbours):
        assert_same(A, expected[..., :5])
        assert (A.nnz.shape, A.mask.shape, A.coords[0].shape) == ((2,), (2, 15), (2, 15))
        assert_same(jax.lax.map(np.sum, A), expected[..., :5].sum((1, 2)))
    assert_same(jax.vmap(make, (0, None))(weights, neighbours), A)


def test_conversions(rng):
    values = holey(rng, (6, 8), 0.5)
    nnz, S = numpy.count_nonzero(values), np.sparse.asarray(values)
    traceable = [samples.bcoo(values), samples.bcsr(values), BCOO.fromdense(values, n_batch=1)]
    for x in values, values.tolist(), S, S.to_scipy(), np.ArrayView(values), *traceable:
        A = DynamicArray(x)
        assert_same(A.astype("float32"), np.to_dense(x).astype("float32"))
        assert A.capacity in (16, 32, 64) and A.capacity / 2 < max(A.nnz, 9) <= A.capacity
    for x in jnp.asarray(values), S, A, *traceable:
        assert_same(under_jit(lambda x: DynamicArray(x, 48))(x), x)
    A = DynamicArray(values, nnz + 3)
    assert_identical(np.sparse.asarray(A), S)
    assert_identical(np.SparseArray(A.T), S.T)
    assert (A.to_scipy() != S.to_scipy()).nnz == 0
    assert_same(under_jit(lambda A: A.to_bcoo().todense())(A), values)
    assert_same(BCSR.from_bcoo(A.to_bcoo()), values)
    for x in holey(rng, (2, 3, 4, 5)), S.with_values(np.stack([S.values, -S.values])):
        batch = DynamicArray(x)
        for found in batch, np.sparse.asarray(batch), batch.to_bcoo():
            assert_same(found, x)


def test_one_program_serves_every_graph(rng, compiles):
    step = jax.jit(lambda A, x: np.sparse.softmax(A + A.T) @ x)
    x = jax.device_put(rng.random((30, 2), "float32"))
    for edges in 40, 0, 7, 64:
        coords, values = rng.integers(30, size=(2, edges)), numpy.ones(edges, "float32")
        step(from_coo(values, coords, (30, 30), capacity=64), x)
        step(DynamicArray(scipy.sparse.coo_array((values, coords), (30, 30)), 64), x)
    assert len(compiles) == 1


BAD_ENTRIES = [
    ([0, 1, 2], 2, ValueError, "the capacity 2 is too small, since there are at least 3 entries"),
    ([0, 3, 2], 3, IndexError, r"the index 3 is out of range for axis 1 of the shape \(4, 3\)"),
    ([0, -1, 2], 3, IndexError, "the index -1 is negative"),
    (numpy.array([0, 2**32 - 1, 2], "uint32"), 3, IndexError, r"the index \d+ is out of range"),
]


@pytest.mark.parametrize("native", [True, False], ids=["native", "xla"])
@pytest.mark.parametrize(("columns", "capacity", "kind", "message"), BAD_ENTRIES)
def test_bad_entries(columns, capacity, kind, message, native):
    def make(columns, values=ONES):
        return from_coo(values, ([1, 1, 1], columns), (4, 3), capacity=capacity)

    columns = numpy.asarray(columns)
    both = numpy.stack([numpy.zeros_like(columns), columns])
    message = f"DynamicArray.from_coo: {message}"
    with np.options(native=native):
        for eager in lambda: make(columns), lambda: jax.vmap(make)(both):
            with pytest.raises(kind, match=message):
                eager()
        for f, given in [
            (lambda c: make(c).nnz, columns),
            (lambda c: jax.grad(lambda v: make(c, v).sum())(ONES), columns),
            (jax.vmap(lambda c: make(c) @ ONES), both),
            (lambda both: jax.lax.map(make, both), both),
        ]:
            with pytest.raises(jax.errors.JaxRuntimeError, match=message):
                under_jit(f)(given)
        assert under_jit(make)(both[0]).values[0] == 3  # three entries, in one slot


@pytest.mark.optimised
@pytest.mark.parametrize("native", [True, False], ids=["native", "xla"])
def test_the_optimiser_keeps_the_checks(native):
    for bad in BAD_ENTRIES[:2]:
        test_bad_entries(*bad, native)


def test_other_ways_to_lack_capacity():
    A = DynamicArray(numpy.tri(3, dtype="float32"))
    for f in (
        lambda A: A.with_capacity(5),
        lambda A: DynamicArray(np.to_dense(A), 5),
        lambda A: DynamicArray(A.to_bcoo(), 5),
        lambda A: np.sparse.matmul(A, A, capacity=5),
    ):
        for run, kind in (f, ValueError), (under_jit(f), jax.errors.JaxRuntimeError):
            with pytest.raises(kind, match=r"capacity 5 is too small.* 6 entries"):
                run(A)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: DynamicArray(ONES), ValueError, "use a SparseArray"),
        (lambda: from_coo([], ([], []), (2**31, 2)), ValueError, "shorter than 2"),
        (lambda: from_coo([], ([], [], []), (2, 2, 2)), ValueError, "use jax.vmap"),
        (lambda: from_coo([1], ([0],), (2, 2)), ValueError, "needs 2 index arrays"),
        (lambda: from_coo(ONES, ([0, 1], [0, 1]), (2, 2)), ValueError, "values have shape"),
        (lambda: from_coo([1], ([0.0], [0]), (2, 2)), TypeError, "must be integers"),
        (lambda: from_coo([1], ([0], [0]), (2, 2), [1]), TypeError, "must be boolean"),
        (lambda: from_coo([1], ([2**32], [0]), (2, 2)), IndexError, "4294967296 is out of range"),
        (lambda: DynamicArray([[1]], -1), ValueError, "capacity must be from 0"),
        (lambda: DynamicArray([[1]], 2.0), TypeError, "static integer"),
        (lambda: jax.jit(lambda n: DynamicArray([[1]], n))(2), TypeError, "static integer"),
        (lambda: jax.jit(DynamicArray)(np.eye(2)), TypeError, "Pass capacity="),
        (lambda: DynamicArray([[1]]).with_values(ONES), ValueError, r"the shape \(16,\)"),
        (lambda: jax.jit(np.sparse.asarray)(DynamicArray([[1]])), TypeError, "array's indices"),
        (lambda: jax.jit(lambda A: A @ A)(DynamicArray([[1]])), TypeError, "np.sparse.matmul"),
        (lambda: jax.vmap(np.sum)(DynamicArray([[1]])), ValueError, "to_dense"),
        (
            lambda: jax.tree.map(lambda x: x / 2, DynamicArray([[1]])).sum(),
            TypeError,
            "with_values",
        ),
    ],
)
def test_bad_calls(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_gradients(rng):
    values, x = holey(rng, (4, 3)), rng.random(3, "float32")
    A = samples.spoiled(DynamicArray(values, 10))

    def loss(A):
        return np.sum(np.sin(A @ x)) + np.sum(np.abs(A) ** 1.5)

    expected = np.sparse.extract(jax.grad(loss)(values), A).values
    for gradient in jax.grad(loss, allow_int=True), jax.jit(jax.grad(loss, allow_int=True)):
        assert_same(gradient(A).values, expected)
    with pytest.raises(extend.DispatchError, match=r"with_values\(gradient.values\)"):
        A - gradient(A)

    def assembled(v, coords, where):
        return from_coo(v, coords, A.shape, where) @ x

    def by_transposing(coords, where):
        return jax.linear_transpose(lambda v: assembled(v, coords, where), A.values)(
            np.ones(4, "f")
        )

    wanted = np.sparse.extract(x, A).values
    assert_same(under_jit(by_transposing)(A.coords, A.mask), wanted)
    hessian = jax.jit(jax.hessian(lambda v: np.sum(A.with_values(v) ** 2)))(A.values)
    assert_same(hessian, 2 * np.diag(A.mask.astype("float32")))


@pytest.mark.parametrize("filled", [0, 1], ids=["empty", "an empty row and no spare slot"])
def test_gradients_are_finite(filled, rng):
    A = DynamicArray(filled * numpy.array([[1, 2, 0], [0, 0, 0], [3, 0, 4]], "float32"), 4)

    def loss(values, x, scale):
        B = A.with_values(values)
        scores = np.sparse.sampled_matmul(x, x.T, B) + B / B.sum() + np.sqrt(B)
        potential = B.map(lambda r: scale / r + np.log(r))
        return (
            np.sum(np.sparse.softmax(scores) @ x) + potential.sum() + (B / B.sum(1)[:, None]).max()
        )

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(A.values, rng.random((3, 2), "float32"), 2.0)
    assert all(numpy.isfinite(gradient).all() for gradient in gradients)
    assert all(numpy.any(gradient) == filled for gradient in gradients)


def test_as_a_carry_whose_pattern_changes(rng):
    def step(A, edge):
        new = from_coo(np.ones(1, "float32"), edge[:, None], (5, 5))
        A = np.where(A > 0.3, A / 2, 0).prune().T + new
        return A.with_capacity(3), A.nnz

    edges, expected = rng.integers(5, size=(9, 2)), numpy.zeros((5, 5), "float32")
    for i, j in edges:
        expected = numpy.where(expected > 0.3, expected / 2, 0).T
        expected[i, j] += 1
    A, counts = jax.lax.scan(step, DynamicArray(0 * expected, 3), edges)
    assert_same(A, expected)
    assert counts[0] == 1 and counts[-1] == numpy.count_nonzero(expected)
    assert_same(jax.lax.fori_loop(0, 3, lambda _, A: A + 2 * A, A), 27 * expected)


@pytest.mark.parametrize("dtype", ["float32", "bool", "bfloat16"])
def test_saving_and_pickling(dtype, rng):
    A = samples.spoiled(DynamicArray(holey(rng, (2, 4, 5), dtype=dtype), 17)).mT
    np.save(stream := io.BytesIO(), np.blockarray([A]))
    stream.seek(0)
    for found in np.load(stream)[0], pickle.loads(pickle.dumps(A)), copy.deepcopy(A):
        assert_identical(found, A)
    np.sparse.save(stream := io.BytesIO(), A[0].astype("float32"))
    assert_same(np.sparse.load(io.BytesIO(stream.getvalue())), A[0].astype("float32"))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(A)]
    assert [path.split("_")[0] for path in paths] == [".values", ".rows", ".columns", ".nnz"]
    assert [x.shape for x in jax.tree.leaves(jax.eval_shape(lambda A: A, A).mT)] == [
        *[(2, 1, 17)] * 3,
        (2, 1, 1),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"rows": [0, 2]}, "out of range"),
        ({"rows": [1, 0]}, "out of order"),
        ({"rows": [0, 0], "columns": [1, 1]}, "out of order"),
        ({"nnz": 3}, "more entries than slots"),
        ({"columns": [0]}, "different shapes"),
    ],
)
def test_a_corrupt_file(damage, message):
    class Forged(DynamicArray):
        values = ONES[:2]
        coords = tuple(numpy.int32(damage.get(name, [0, 1])) for name in ("rows", "columns"))
        nnz = numpy.int32(damage.get("nnz", 2))

    np.save(stream := io.BytesIO(), Forged(numpy.eye(2), 2))
    with pytest.raises(extend.FileFormatError, match=message):
        np.load(io.BytesIO(stream.getvalue()))


def test_a_batch_may_be_shaped_like_a_leaf():
    A = DynamicArray(numpy.eye(2, dtype="float32"), 3)
    batch = A.with_values(np.ones((1, 3, 3), "float32"))
    assert_same(under_jit(lambda A: A.sum((2, 3)))(batch), np.full((1, 3), 2, "float32"))
    with pytest.raises(extend.DispatchError, match="Jacobian"):
        jax.jacfwd(lambda v: A.with_values(v[0]))(A.values[None]).values  # noqa: B018


@pytest.mark.devices(4)
def test_explicitly_sharded_dense_operands(rng):
    values, x = holey(rng, (5, 6)), rng.random((8, 6), "float32")
    A = DynamicArray(values)

    def f(A, x):
        return jax.vmap(lambda v: A @ v)(x), A.T @ (A @ x.T)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        found = jax.jit(f)(A, jax.device_put(x, jax.P("x")))
    assert_same(jax.device_get(found), f(jnp.asarray(values), x))


def test_export(rng):
    def f(A, rows, x):
        B = from_coo(A.values, (rows, A.coords[1]), A.shape, A.mask)
        return np.sparse.softmax(B + A.T), np.sparse.matmul(A, B, capacity=16) @ x

    A, x = DynamicArray(holey(rng, (4, 4)), 12), rng.random(4, "float32")
    rows = rng.integers(4, size=12, dtype="int32")
    program = jax.export.deserialize(jax.export.export(jax.jit(f))(A, rows, x).serialize())
    other = DynamicArray(holey(rng, (4, 4)), 12)
    assert_same(program.call(other, rows, x), f(other, rows, x))
    assert numpy.isnan(program.call(other, rows + 4, x)[0].sum())
    with pytest.raises(extend.DispatchError, match="floating-point"):
        jax.export.export(jax.jit(lambda A: A.with_capacity(3)))(A > 0)


@pytest.mark.devices(4)
@pytest.mark.parametrize("kind", jax.sharding.AxisType.__members__.values(), ids=lambda x: x.name)
def test_a_graph_on_each_device(kind, rng):
    def f(A, x):
        return np.sparse.softmax((A + A.T).with_capacity(25)) @ x

    A, x = DynamicArray(holey(rng, (4, 5, 5)), 20), rng.random((5, 2), "float32")
    is_manual = kind.name == "Manual"
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto if is_manual else kind,))

    def gradient(A, x):
        run = jax.vmap(f, (0, None))
        if is_manual:
            run = jax.shard_map(
                run, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
            )
        return jax.value_and_grad(lambda x: jnp.sum(run(A, x) ** 2))(x)

    expected = jax.value_and_grad(lambda x: sum(jnp.sum(f(item, x) ** 2) for item in A))(x)
    with jax.set_mesh(mesh):
        found = jax.jit(gradient)(jax.device_put(A, jax.P("x")), x)
    assert_same(jax.device_get(found), expected)


def overflowing(values, rows):
    return from_coo(values, (rows, rows), (4, 4), capacity=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "use",
    [
        lambda A, x: A @ x,
        lambda A, x: x @ A,
        lambda A, x: np.to_dense(A) * x,
        lambda A, x: A.max(1) * x,
        lambda A, x: A[3, 3] * x,
        lambda A, x: np.diagonal(A.T.prune().with_capacity(9)) * x,
        lambda A, x: (A + np.sparse.eye(4))[2:] @ x,
        lambda A, x: np.sparse.softmax(np.sparse.matmul(A, A.T, capacity=8)) @ x,
        lambda A, x: jax.jit(lambda A: np.vstack([A, A]).sum(0))(A.T) * x,
    ],
)
def test_an_exported_overflow_spoils_every_result(use):
    def f(values, rows, x):
        result, pull_back = jax.vjp(lambda v, x: use(overflowing(v, rows), x), values, x)
        return result, pull_back(jnp.ones_like(result))

    ones, rows = jnp.ones(4), jnp.arange(4)
    program = jax.export.export(jax.jit(f))(ones, rows, ones)
    for found in jax.tree.leaves(program.call(ones, rows, ones)):
        assert numpy.isnan(found).all()
    assert_same(program.call(ones, rows // 2, ones), f(ones, rows // 2, ones))


@pytest.mark.parametrize(
    "f",
    [
        lambda v: v.at[jnp.argsort(v)[:-2]].set(0),
        lambda v: v * (jnp.argsort(jnp.argsort(-v)) < 2),
        jnp.sort,
        jnp.cumsum,
        lambda v: v[::-1],
        lambda v: v[numpy.arange(8)[::-1]],
        lambda v: jnp.pad(v, (1, 0))[:-1],
        lambda v: jnp.ones((8, 8)) @ v,
        lambda v: v[:, None] * v,
        lambda v: jnp.fft.fft(v).real,
        lambda v: jnp.convolve(v, jnp.ones(3), "same"),
        lambda v: jax.lax.scan(lambda c, x: (x, c), v.dtype.type(0), v)[1],
        lambda v: jax.lax.fori_loop(0, 2, lambda _, v: jnp.flip(v), v),
        lambda v: jnp.broadcast_to(v, (8, 8)).T,
    ],
)
def test_map_refuses_a_function_of_several_slots(f):
    with pytest.raises(extend.DispatchError, match=r"map: .* unused slots\. Use A\.values"):
        DynamicArray(numpy.diag([1.0, 5, 3, 4, 2]), 8).map(f)


@pytest.mark.parametrize(
    "f",
    [
        lambda v: jnp.tanh(v[:, None] * jnp.arange(8.0)) @ jnp.ones(8),
        lambda v: jnp.sort(jnp.outer(jnp.linspace(-1, 1, 8), v), 0).cumsum(0)[3],
        lambda v: jnp.interp(v, jnp.arange(8.0), jnp.arange(8.0) ** 2),
        lambda v: jnp.polyval(jnp.arange(3.0), v),
        lambda v: jnp.stack([v, -v]).at[1].set(v**2).max(0),
        lambda v: jax.lax.map(jnp.sin, v),
        lambda v: jax.vmap(lambda x: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x))(v),
        lambda v: jax.vmap(lambda x: jnp.array([x, 2 * x])[(x > 2).astype(int)])(v),
        jax.scipy.special.i0,
    ],
)
def test_map_takes_any_function_of_one_slot(f):
    values = jnp.array([1.0, 5, 3, 4, 2])
    assert_same(DynamicArray(jnp.diag(values), 8).map(f), jnp.diag(f(values)))
