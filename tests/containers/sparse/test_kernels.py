"""The product primitive, on the native kernels and on XLA's. CI runs this under AddressSanitizer.

``JNPDISPATCH_EXPECT_NATIVE=0`` says that this install has no native kernels.
"""

import concurrent.futures
import functools
import gc
import json
import pickle
import shutil
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental import serialize_executable
from jax.test_util import check_grads

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.containers.sparse.kernels import forms, library, native
from jnpdispatch.containers.sparse.pattern import Pattern
from tests.helpers import HAS_NATIVE, KERNELS, assert_same, check, holey, slow, temporaries

pytestmark = pytest.mark.usefixtures("never_densify")
S = np.sparse.asarray
DTYPES = ["float32", "float64", "complex64", "complex128"]


@pytest.fixture(params=KERNELS)
def kernels(request):
    with np.options(**KERNELS[request.param]):
        yield


# A GPU has no spelling of its own for these.
two_families = pytest.mark.parametrize("kernels", ["native", "xla"], indirect=True)


def banded(n, count, shape=None):
    offsets = numpy.arange(count) * 2 - count
    return scipy.sparse.diags_array([1.0] * count, offsets=offsets, shape=shape or (n, n)).tocsr()


def scattered(rng, shape, per_row):
    return scipy.sparse.random_array(shape, density=per_row / shape[1], rng=rng, format="csr")


def filled(rng, pattern, dtype="float32"):
    matrix = scipy.sparse.csr_array(pattern).astype(dtype)
    matrix.sum_duplicates()
    matrix.data = holey(rng, matrix.nnz, 1, dtype)
    return matrix


def mixed(rng, n, dtype="float32"):
    """Diagonals with holes and without, chunks of every width, a long row and empty ones."""
    band = banded(n, 19, (n, n + 7))
    band.data[:: 19 * 3] = 0
    band.eliminate_zeros()
    lengths = rng.integers(0, 26, n) * (numpy.arange(n) != 5) + 300 * (numpy.arange(n) == 9)
    rows = numpy.arange(n).repeat(lengths)
    rest = scipy.sparse.coo_array((rows + 1, (rows, rng.integers(0, n + 7, len(rows)))), band.shape)
    return filled(rng, band + rest, dtype)


def lowered(f, *args):
    return jax.jit(f).lower(*args).as_text()


@pytest.mark.quick
def test_the_option_and_the_report(capsys):
    product, given = jax.jit(lambda a, x: a @ x), (np.sparse.eye(3), np.ones(3))
    np.show_config()
    shown = capsys.readouterr().out
    assert jax.__version__ in shown
    if jax.default_backend() == "cpu":
        assert ("kernels: loaded" in shown) == ("kernels: native" in shown) == HAS_NATIVE
        assert HAS_NATIVE or "C++17 compiler" in shown
    else:
        assert "kernels: plain JAX, spelt for a GPU" in shown
    assert (library.FORM_TARGET in product.lower(*given).as_text()) == HAS_NATIVE
    with np.options(native=False):
        assert "custom_call" not in product.lower(*given).as_text()
    with pytest.raises(ValueError, match="True or False"):
        np.set_options(native="no")


def test_the_kernels_may_load_before_jax_has_started():
    script = (
        "import jax, jnpdispatch as np; from jnpdispatch.containers.sparse.kernels import library;"
        "library.library(); print(jax.jit(np.matmul)(np.sparse.eye(2), np.ones(2)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1. 1.]\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"jaxlib": "99.0.0"}, "jaxlib 99.0.0 or later"), ({"sources": ""}, "have changed")],
)
@pytest.mark.cpu_kernels
def test_a_library_that_does_not_fit_is_not_loaded(change, reason, tmp_path, monkeypatch):
    record = json.loads((library._HERE / "build.json").read_text())
    shutil.copytree(library._HERE / "csrc", tmp_path / "csrc")
    (tmp_path / "build.json").write_text(json.dumps(record | change))
    monkeypatch.setattr(library, "_HERE", tmp_path)
    assert reason in library._problem()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [1, 31])
def test_every_role_of_a_matrix(kernels, rng, dtype, columns):
    with jax.enable_x64(True):
        matrix = mixed(rng, 9000 if columns == 1 else 600, dtype)  # enough for several threads
        x, y = (holey(rng, (n, columns), 1, dtype) for n in matrix.shape[::-1])
        A = S(matrix)
        assert len(A._pattern.layout.parts) == 2
        rows, at = A.coords

        def products(a, x, y):
            return a @ x, a.T @ y, np.sparse.sampled_matmul(y, x.T, a).values

        expected = matrix @ x, matrix.T @ y, (y[rows] * x[at]).sum(1)
        for run in products, jax.jit(products), products:  # the last is on the leaf
            assert_same(run(A, x, y), expected, 0)  # sums of halves are exact


@pytest.mark.parametrize("seed", range(6))
def test_shapes_at_the_edges(kernels, seed):
    rng = numpy.random.default_rng(seed)
    m, n, k = [(0, 3, 2), (3, 0, 2), (4, 3, 0), (1, 1, 1), (70, 5000, 3), (5000, 70, 16)][seed]
    for density in 0, 0.05:
        a = holey(rng, (m, n), density or 0.0)
        x, y = holey(rng, (n, k), 1), holey(rng, (m, k), 1)
        check(lambda a, x, y: (a @ x, a.T @ y, a.T @ a if n < m else a @ a.T), S(a), x, y)


@pytest.mark.parametrize("dtype", [*DTYPES, "int32"])
@two_families
def test_every_role_of_a_sparse_product(kernels, rng, dtype):
    with jax.enable_x64(True):
        a = mixed(rng, 400, dtype)
        b = filled(rng, banded(407, 21, (407, 350)) + scattered(rng, (407, 350), 3), dtype)
        A, B = S(a), S(b)
        C = A @ B
        ones = [x.with_values(numpy.ones(x.nnz)).to_scipy() for x in (A, B)]
        assert C.nnz == (ones[0] @ ones[1]).nnz
        assert_same((C, jax.jit(np.matmul)(A, B)), [(a @ b).toarray()] * 2, 0)
        if dtype != "int32":
            c = filled(rng, C.with_values(numpy.ones(C.nnz)).to_scipy(), dtype)
            in_a, in_b = jax.jit(lambda *ab: jax.vjp(np.matmul, *ab)[1](S(c)))(A, B)
            expected = (c @ b.T).toarray()[A.coords], (a.T @ c).toarray()[B.coords]
            assert_same((in_a.values, in_b.values), expected, 0)
            assert numpy.count_nonzero(jax.tree.leaves(in_b)[0]) == np.count_nonzero(in_b)


@two_families
def test_sparse_products_of_any_shape(kernels, rng):
    a, b = S(holey(rng, (3, 4, 5))), S(holey(rng, (3, 5, 2, 4)))
    for spec in "bij,bjkl->blik", "bij,cjki->kcb", "aij,ajkl->ik":
        check(functools.partial(np.einsum, spec), a, b, kind=np.SparseArray)
    far = np.sparse.from_coo([2.0, 3.0], ([5, 2**40], [2**40, 7]), (2**41, 2**41))
    for result in far @ far, jax.jit(np.matmul)(far, far):
        assert ([c.item() for c in result.coords], result.values.item()) == ([5, 7], 6)
    cancelling = S([[1.0, -1.0], [0.0, 2.0]]) @ S([[1.0, 3.0], [1.0, 0.0]])
    assert cancelling.values.tolist() == [0, 3, 2]


@pytest.mark.quick
def test_derivatives_of_any_order(kernels, rng):
    with jax.enable_x64(True):
        A, B = (S(holey(rng, shape, 0.6, "float64")) for shape in ((4, 3), (3, 4)))

        @jax.jit
        def f(a, b, x):
            left, right = A.with_values(a), B.with_values(b)
            return (left @ right) @ (left @ x) + np.sparse.sampled_matmul(left @ x, x.T, A) @ x

        check_grads(f, (A.values, B.values, jnp.asarray(rng.random((3, 2)))), 2)
        cubic = jax.grad(jax.grad(jax.grad(lambda t: np.sum((t * A) @ (t * B) @ np.full(4, t)))))
        assert_same(jax.jit(cubic)(2.0), 6 * np.sum(A @ B))


@pytest.mark.parametrize("outer", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("inner", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("kernels", ["native", "xla", slow("xla_gpu")], indirect=True)
def test_batches(kernels, rng, outer, inner):
    A = S(holey(rng, (4, 5), 0.6))
    batches = [(9,) * (o == 0) + (2,) * (i == 0) for o, i in zip(outer, inner, strict=True)]
    values, x = holey(rng, (*batches[0], A.nnz), 1), holey(rng, (*batches[1], 5), 1)

    def run(convert):
        def f(v, x):
            a = convert(A.with_values(v))
            return (a @ a.T) @ (a @ x) @ a

        mapped = jax.vmap(jax.vmap(f, inner), outer)
        return mapped(values, x), jax.grad(lambda *vx: mapped(*vx).sum(), (0, 1))(values, x)

    assert_same(jax.jit(lambda: run(lambda a: a))(), jax.jit(lambda: run(np.to_dense))())


def test_programs_do_not_grow(rng):
    gradient = jax.grad(
        lambda a, x: np.sum((a @ x) ** 2) + np.sum(jax.tree.leaves(a @ a)[0]), (0, 1)
    )
    matrices = [S(filled(rng, banded(n, count))) for n, count in ((400, 27), (4000, 127))]
    given = [(a, np.ones(len(a), "float32")) for a in matrices]
    if HAS_NATIVE:
        small, large = (len(lowered(gradient, *x)) for x in given)
        assert large < 1.1 * small
    with np.options(native=False):
        gradient = jax.grad(lambda a, x: np.sum((a @ x) ** 2), (0, 1))
        small, large = (lowered(gradient, *x).count("\n") for x in given)
        assert large <= small + 10


@two_families
def test_a_sparse_product_needs_no_memory_for_each_scalar_product(kernels):
    A = S(numpy.ones((200, 200), "float32"))
    assert temporaries(np.matmul, A, A) + len(lowered(np.matmul, A, A)) < 200**3
    assert_same(jax.jit(np.matmul)(A, A), numpy.full((200, 200), 200, "float32"))


@pytest.mark.cpu_kernels  # a GPU's transposed products scatter
def test_results_repeat_whatever_else_is_running(rng):
    A = S(scattered(rng, (3000, 3000), 60).astype("float32"))
    y = jnp.asarray(rng.standard_normal((3000, 3), "float32"))
    run = jax.jit(lambda a, y: (a @ y, a.T @ y, a.T @ y[:, 0]))
    first = run(A, y)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for again in pool.map(lambda _: jax.block_until_ready(run(A, y)), range(24)):
            assert_same(again, first, 0)


@pytest.mark.quick
def test_a_forward_product_repeats_bit_for_bit(kernels, rng):
    A, run = S(mixed(rng, 3000)) * 0.1, jax.jit(lambda a, x: (a @ x, a @ x[:, 0]))
    x = jnp.asarray(rng.standard_normal((3007, 3), "float32"))
    first = run(A, x)
    for _ in range(8):
        assert_same(run(A, x), first, 0)


def test_a_program_outlives_its_matrix_and_frees_it(rng):
    matrix = filled(rng, scattered(rng, (900, 901), 30))
    A, x = S(matrix), holey(rng, 901, 1)
    pattern, leaf = weakref.ref(A._pattern.interned), jax.tree.leaves(A)[0]
    structure = jax.tree.structure(A)
    program = jax.jit(lambda leaf, x, s=structure: s.unflatten([leaf]) @ x).lower(leaf, x)
    program = program.compile().runtime_executable()
    del A, structure
    with extend.scope():  # which empties our cache of programs
        gc.collect()
    gc.collect()
    assert pattern() is None
    assert_same(program.execute([leaf, jnp.asarray(x)])[0], matrix @ x)


def test_export_and_eager_transposition(rng):
    matrix = mixed(rng, 300)
    A, x = S(matrix), holey(rng, 307, 1)
    product = jax.jit(lambda v, x: A.with_values(v) @ x)
    product(A.values, x)
    exported = jax.export.deserialize(
        jax.export.export(product)(A.values, x).serialize(vjp_order=1)
    )
    assert "custom_call" not in exported.mlir_module()
    assert_same(exported.call(A.values, x), matrix @ x)
    assert_same(jax.grad(lambda x: exported.call(A.values, x).sum())(x), matrix.sum(0))
    with jax.disable_jit():
        assert_same(jax.grad(lambda x: (A @ x).sum())(x), matrix.sum(0))


@pytest.mark.cpu_kernels
def test_serialising_an_executable_names_the_remedy():
    def serialised():
        product = jax.jit(lambda x: np.sparse.eye(3) @ x)
        return serialize_executable.serialize(product.lower(np.ones(3)).compile())

    with pytest.raises(TypeError, match="native=False"):
        serialised()
    with np.options(native=False):
        assert serialised()[0]


def test_export_with_a_symbolic_number_of_columns(rng):
    matrix = filled(rng, scattered(rng, (6, 5), 2))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), "float32")
    exported = jax.export.export(jax.jit(jax.vmap(lambda x: S(matrix) @ x)))(like)
    x = holey(rng, (3, 5), 1)
    assert_same(exported.call(x), x @ matrix.T)
    like = jax.ShapeDtypeStruct((like.shape[0], matrix.nnz), "float32")
    batch = jax.export.export(jax.jit(lambda v: (2 * S(matrix).with_values(v)) @ x[0]))(like)
    assert_same(batch.call(numpy.stack([matrix.data] * 2)), numpy.stack([2 * matrix @ x[0]] * 2))


@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_meshes(kernels, rng, axis_type):
    mesh, matrix = jax.make_mesh((4,), ("x",), (axis_type,)), mixed(rng, 300)
    A, by_columns = S(matrix), jax.P(None, "x")
    x = jax.device_put(holey(rng, (307, 8), 1), jax.NamedSharding(mesh, by_columns))
    mapped = jax.shard_map(
        np.matmul, mesh=mesh, in_specs=(jax.P(), by_columns), out_specs=by_columns
    )
    in_a, in_x = jax.jit(jax.grad(lambda a, x: mapped(a, x).sum(), (0, 1)))(A, x)
    x_on_host = numpy.asarray(x)
    assert_same(jax.jit(mapped)(A, x), matrix @ x_on_host)
    assert_same(in_a.values, x_on_host.sum(1)[A.coords[1]])
    assert_same(in_x, matrix.T @ numpy.ones((300, 8), "float32"))
    whole = jax.device_put(x, jax.NamedSharding(mesh, jax.P()))
    assert_same((A @ whole, A @ whole[:, 0]), (matrix @ x_on_host, matrix @ x_on_host[:, 0]))


@pytest.mark.devices(2)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_runs_of_a_sharded_matrix_that_leave_the_operand(rng, dtype):
    """A band's chunks are read eight at a time. Shifted, some runs lie partly outside."""
    with jax.enable_x64(True):
        matrix = scipy.sparse.diags_array([1, 2, 3], offsets=[0, 1, 5], shape=(90, 90), dtype=dtype)
        A, x = np.sparse.shard(matrix, jax.sharding.Mesh(jax.devices()[:2], "x")), rng.random(90)
        assert_same(A @ x.astype(dtype), matrix @ x.astype(dtype))
        (values, at, rows, sends), structure = jax.tree.flatten(A)
        for shift in -3, 13:
            moved = structure.unflatten([values, at + shift, rows + shift, sends])
            with np.options(native=False):
                expected = jax.jit(lambda A: A @ x.astype(dtype))(moved)
            assert_same(moved @ x.astype(dtype), expected)


@pytest.mark.devices(4)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("columns", [1, 19])
@two_families
def test_a_sharded_matrix_with_any_indices(kernels, rng, dtype, columns):
    """Its indices are leaves, so ``tree.map`` can put anything there."""
    matrix = filled(rng, scattered(rng, (40, 30), 5), dtype)
    A = np.sparse.shard(matrix, jax.sharding.Mesh(jax.devices()[:4], "x"))
    x, y = holey(rng, (30, columns), 1, dtype), holey(rng, (40, columns), 1, dtype)
    is_native = HAS_NATIVE and native.is_wanted()
    assert ("jnpdispatch_shard" in lowered(np.matmul, A, x)) == is_native
    (values, at, rows, sends), structure = jax.tree.flatten(A)
    at, rows = numpy.array(at), numpy.array(rows)
    at.ravel()[::3] = rng.choice([-(2**31), -2, 32, 2**31 - 1], at.ravel()[::3].size)
    rows.ravel()[::5] = rng.choice([-(2**31), -1, 10, 2**31 - 1], rows.ravel()[::5].size)
    real = (at >= 0) & (at < 30) & ((rows >= 0) & (rows < 10))[:, None]
    rows_of = numpy.broadcast_to((rows + 10 * numpy.arange(4)[:, None])[:, None], at.shape)
    kept = scipy.sparse.csr_array(
        (numpy.asarray(values)[real], (rows_of[real], at[real])), (40, 30)
    )

    def product(values, x):
        return structure.unflatten([values, at, rows, sends]) @ x

    result, pull_back = jax.vjp(product, values, x)
    sampled = numpy.zeros(at.shape, dtype)
    sampled[real] = (y @ x.T)[rows_of[real], at[real]]
    assert_same((result, *pull_back(jnp.asarray(y))), (kept @ x, sampled, kept.T @ y))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    "coords", [([0, 1], [0, 3]), ([0, 1], [-1, 0]), ([0, 3], [0, 0]), ([2, 0], [0, 0])]
)
def test_a_forged_pattern_is_refused(coords):
    forged, good = (
        Pattern.of([numpy.array(c) for c in coords], (3, 3), 2),
        np.sparse.eye(3)._pattern,
    )
    with pytest.raises(ValueError, match=r"out of (range|order)"):
        native.matrix(forged)
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(pickle.dumps(forged))
    if coords[0] != [2, 0]:
        for pair in (forged, good), (good, forged):
            with pytest.raises(ValueError, match="sparse product"):
                native.product_pattern(*pair)


@pytest.mark.cpu_kernels
def test_buffers_of_the_wrong_shape_are_refused():
    handle, ones = (
        native.matrix(np.sparse.eye(3)._pattern),
        functools.partial(numpy.ones, dtype="f"),
    )
    for values, x, result in [
        ((1, 2, 1), (1, 3, 1), (1, 3, 1)),
        ((1, 3, 1), (1, 3, 1), (1, 3, 2)),
        ((2, 3, 1), (1, 3, 1), (3, 3, 1)),
    ]:
        with pytest.raises(ValueError, match="does not fit"):
            handle.contract(forms.Y, ones(values), ones(x), result)
