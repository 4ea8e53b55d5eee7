"""Sparse Jacobians and Hessians, against JAX's dense ones."""

import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg
import scipy.sparse
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._jacobian import (
    colouring,
    detection,
    interpreter,
    loops,
    relations,
    rounding,
    transforms,
)
from jnpdispatch._jaxpr import parameters
from jnpdispatch.scipy.sparse.linalg import expm_multiply
from jnpdispatch.sparse import DynamicArray, hessian, jacobian, jacobian_pattern
from tests.helpers import assert_same, dense, holey

N = 12
RNG = numpy.random.default_rng(0)
POINTS = jax.device_put(RNG.uniform(-1, 1, (2, N)).astype("float32"))
X = POINTS[0]
M = holey(RNG, (N, N), 0.2)
BAND = (4 * numpy.eye(N) + numpy.eye(N, k=1)).astype("float32")
KERNEL = holey(RNG, (4, 1, 2), 0.7)
PICKS = numpy.array([3, 3, 0, 11, 7])


def flat_jacobian(f, mode=jax.jacfwd):
    return mode(lambda x: ravel_pytree(dense(f(x)))[0])


def assert_close(found, expected):
    """On the host, which compiles nothing."""
    assert isinstance(found, np.SparseArray)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    numpy.testing.assert_allclose(found.to_scipy().toarray(), expected, rtol=1e-5, atol=1e-5)


def compare(f, nnz=None, mode=jax.jacfwd, eagerly=False):
    """At two points, with one program for ours and JAX's, since compiling is slow."""
    both = jax.jit(lambda x: (jacobian(f)(x), flat_jacobian(f, mode)(x)))
    for x in POINTS:
        found, expected = both(x)
        found = jacobian(f)(x) if eagerly else found
        assert_close(found, expected)
        assert nnz is None or found.nnz == nnz


def grid(x):
    return x.reshape(3, 4)


def differences(x):
    return x[1:] * x[:-1]


def spread(x):
    return x + jnp.pad(x[1:], (0, 1)) / 2


def place(x):
    return jnp.argmax(x) % 3


@jax.custom_jvp
def reversed_tangent(x):
    return x


reversed_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0][::-1]))


def with_cotangent(rule):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return f


_flip = jax.extend.core.Primitive("flip_of_a_user")
_flip.def_impl(lambda x: x[::-1])
_flip.def_abstract_eval(lambda x: x)
ad.deflinear2(_flip, lambda cotangent, _: [_flip.bind(cotangent)])
batching.primitive_batchers[_flip] = lambda xs, axes: (jnp.moveaxis(xs[0], axes[0], 0)[:, ::-1], 0)
mlir.register_lowering(_flip, mlir.lower_fun(lambda x: x[::-1], multiple_results=False))


def repeated(step):
    def f(x):
        start = jnp.float32(0), x
        return lax.while_loop(lambda s: s[0] < 2 + x[0], lambda s: (s[0] + 1, step(s[1])), start)[1]

    return f


def running(x, **options):
    return lax.scan(
        lambda total, row: (total * x[0] + row, total), jnp.zeros_like(x[:4]), grid(x), **options
    )


def convolved(x):
    return lax.conv_general_dilated(
        x.reshape(1, 2, 6), KERNEL, (2,), [(1, -1)], (2,), (3,), feature_group_count=2
    )


# Each function, and the entries of its pattern.
FUNCTIONS = {
    "elementwise": (lambda x: jnp.sin(x) / (2 + x) - jax.nn.relu(-x) * jnp.abs(x), N),
    "constant": (lambda x: lax.stop_gradient(x) + jnp.floor(x), 0),
    "empty": (lambda x: (x[:0], jnp.concatenate([x[:0], x[:2]])), 2),
    "complex": (lambda x: jnp.conj(lax.complex(x[:6], x[6:])) ** 2, N),
    "parts": (lambda x: jnp.exp(1j * x).real + jnp.exp(1j * x[::-1]).imag, 2 * N),
    "barriers": (lambda x: lax.optimization_barrier((jnp.copy(x), jax.device_put(x[:2]))), N + 2),
    "broadcast": (lambda x: x[:3, None] * x[3:7] + x[11], 3 * N),
    "broadcast that transposes": (
        lambda x: lax.broadcast_in_dim(grid(x), (4, 2, 3), (2, 0)),
        2 * N,
    ),
    "slices": (lambda x: jnp.roll(x, 2)[::2] * x[::-2], N),
    "pad": (lambda x: lax.pad(x[:4], x[5], [(2, -1, 1)]), 8),
    "reshape": (
        lambda x: lax.reshape(grid(x), (N,), (1, 0)) * grid(x).T[None].squeeze().ravel(),
        N,
    ),
    "stack": (lambda x: (jnp.stack(jnp.split(x, 3)[::-1], 1), jnp.unstack(grid(x))[1]), N + 4),
    "tile": (lambda x: jnp.tile(grid(x), (2, 1)), 2 * N),
    "mask": (lambda x: x * (numpy.arange(N) < 5), 5),
    "coefficient of zero": (lambda x: x * numpy.zeros(N, "float32"), N),
    "tril": (lambda x: jnp.tril(grid(x)), 6),
    "where": (lambda x: jnp.where(x > 0, x, x[::-1]), 2 * N),
    "max": (lambda x: grid(x).max(1), N),
    "sum": (lambda x: grid(x).sum(0) ** 2, N),
    "softmax": (lambda x: jax.nn.softmax(grid(x)), 4 * N),
    "cumsum": (lambda x: (grid(x).cumsum(1), lax.cumsum(grid(x), 0, reverse=True)), 30 + 24),
    "gather": (lambda x: x[PICKS] ** 2, 5),
    "gather outside": (lambda x: jnp.take(x, PICKS + 5, mode="fill", fill_value=7), 3),
    "gather by data": (lambda x: grid(x)[place(x)], N),
    "sort": (lambda x: jnp.sort(grid(x)), 4 * N),
    "dynamic slice": (lambda x: lax.dynamic_slice(grid(x), (1, 9), (2, 2)), 4),
    "dynamic slice by data": (lambda x: lax.dynamic_slice(grid(x), (1, place(x)), (2, 2)), 16),
    "update": (lambda x: lax.dynamic_update_slice(x, x[:2] ** 2, (5,)), N),
    "update by data": (
        lambda x: lax.dynamic_update_slice(grid(x), x[None, 4:6], (0, place(x))),
        N + 8,
    ),
    "set": (lambda x: x.at[PICKS[1:]].set(x[4:8], unique_indices=True), N),
    "set twice": (lambda x: x.at[PICKS].set(x[4:9]), N),
    "add": (lambda x: x.at[PICKS + 1].add(x[5:10]).at[PICKS[2:]].subtract(x[1]), N + 4 + 3),
    "multiply": (lambda x: x.at[PICKS[1:]].multiply(x[1], unique_indices=True), N + 4),
    "scatter by data": (lambda x: x.at[place(x)[None]].add(x[5]), 2 * N - 1),
    "segment max": (lambda x: jax.ops.segment_max(x, numpy.arange(N) // 3, 4), N),
    "constant matrix": (lambda x: (M @ x, x @ M), 2 * numpy.count_nonzero(M)),
    "matmul": (lambda x: x[:6].reshape(2, 3) @ x[6:].reshape(3, 2), 24),
    "batched matmul": (
        lambda x: jnp.einsum("ijb,bj->bi", x[:8].reshape(2, 2, 2), x[8:].reshape(2, 2)),
        16,
    ),
    "fft": (lambda x: jnp.fft.irfft(jnp.fft.rfft(grid(x), axis=0) ** 2, 3, axis=0), 3 * N),
    "triangular": (lambda x: lax.linalg.triangular_solve(BAND[:4, :4], grid(x)), 4 * N),
    "dense solve": (lambda x: jnp.linalg.solve(BAND[:3, :3], grid(x)), 3 * N),
    "iterative solve": (lambda x: jax.scipy.sparse.linalg.cg(BAND + BAND.T, x, tol=1e-7)[0], N * N),
    "convolve": (lambda x: jnp.convolve(x, numpy.float32([1, 0, 2]), "valid"), 20),
    "convolve in groups": (convolved, 16),
    "convolve in the kernel": (lambda x: jnp.convolve(x[:8], x[8:], "valid"), 5 * 8),
    "sum pool": (lambda x: lax.reduce_window(x, 0.0, lax.add, (3,), (2,), "SAME"), 17),
    "max pool": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID"), N),
    "calls": (lambda x: jax.checkpoint(jax.jit(differences))(x), 22),
    "custom_jvp": (lambda x: reversed_tangent(x) * x, 2 * N),
    "unknown primitive": (lambda x: (_flip.bind(x[:4]), x), 16 + N),
    "cond": (lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.flip, x), 2 * N),
    "known cond": (lambda x: lax.switch(1, [jnp.sin, jnp.flip, spread], x), N),
    "while": (repeated(lambda x: jax.vmap(spread)(grid(x)).ravel()), 30),
    "fori_loop": (lambda x: lax.fori_loop(1, 4, lambda i, x: x.at[i].add(x[i - 1]), x), N + 6),
    "scan": (running, 33),
    "reverse scan": (functools.partial(running, reverse=True), None),
    "map": (lambda x: lax.map(differences, grid(x)), 18),
    "map of indices": (lambda x: lax.map(lambda i: x[i], PICKS), 5),
    "counter after a loop": (
        lambda x: x[lax.scan(lambda c, _: ((c[0] + 2, c[1] * 2), None), (1, x), length=3)[0][0]],
        1,
    ),
    "branch on the counter": (
        lambda x: lax.fori_loop(0, 3, lambda i, x: lax.cond(i == 1, spread, jnp.sin, x), x),
        2 * N - 1,
    ),
    "nested counters": (
        lambda x: lax.fori_loop(
            0,
            3,
            lambda i, x: lax.fori_loop(0, 2, lambda j, x: x.at[4 * i + j].add(x[4 * i + 3]), x),
            x,
        ),
        N + 6,
    ),
    "stencil": (lambda x: lax.fori_loop(0, 3, lambda _, x: spread(x), x), 4 * N - 6),
    "carry that starts at zero": (
        lambda x: lax.scan(
            lambda c, row: ((row, c[0]), c[1]), (jnp.zeros(4, x.dtype),) * 2, grid(x)
        ),
        N,
    ),
    "scan of nothing": (lambda x: lax.scan(lambda c, y: (c[::-1], y), x, x[:0]), N),
    "random": (lambda x: x[jax.random.permutation(jax.random.key(1), N)], N),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    compare(*FUNCTIONS[name])


SPARSE = np.sparse.asarray(M)
BANDED = np.sparse.asarray(BAND)
ROWS, COLUMNS = SPARSE.coords


def on_the_band(x):
    return BANDED + np.sparse.diags([x], [0])


def listed(values, rows):
    return DynamicArray.from_coo(values, (rows, PICKS), (N, N), capacity=8)


CONTAINERS = {
    "products": (lambda x: (SPARSE @ x**2, x @ SPARSE), 2 * SPARSE.nnz),
    "columns": (lambda x: SPARSE[:, :3] @ grid(x), 4 * SPARSE[:, :3].nnz),
    "values": (lambda x: on_the_band(x) @ x, 2 * N - 1),
    "sparse result": (lambda x: on_the_band(x) @ BANDED, 2 * N - 1),
    "sampled": (lambda x: np.sparse.sampled_matmul(x[:, None], x[None], BANDED), 3 * N - 2),
    "dynamic": (lambda x: DynamicArray(M) @ x**2, SPARSE.nnz),
    "dynamic values": (lambda x: listed(x[:5], numpy.arange(5)) @ x, 10),
    "dynamic by data": (lambda x: listed(x[:5], jnp.argsort(x)[:5]) @ x, None),
    "views": (lambda x: np.lib.stride_tricks.sliding_window_view(x**2, 3).sum(-1), 30),
    "solve": (lambda x: np.linalg.solve(on_the_band(x), x), N * N),
    "blocks": (lambda x: np.sin(np.blockarray([x[:2], grid(x)])), N + 2),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers(name, never_densify):
    compare(*CONTAINERS[name])


# Eagerly, JAX compiles each primitive apart, so the whole table is a long sweep.
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("where", "products") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in FUNCTIONS | CONTAINERS
    ],
)
def test_eagerly(name, never_densify):
    compare(*(FUNCTIONS | CONTAINERS)[name], eagerly=True)


def test_a_solve_in_float64_sends_integers_to_the_host():
    with jax.enable_x64(True):
        A = np.sparse.asarray(BAND.astype("float64"))
        found = jax.jit(jacobian(lambda b: np.linalg.solve(A, b)))(numpy.ones(N))
        assert_same(found, numpy.linalg.inv(BAND.astype("float64")), 1e-12)


def test_large_products(rng, never_densify):
    n = 3000
    matrix = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 7], shape=(n, n))
    matrix = (matrix + scipy.sparse.random_array((n, n), density=5e-4, rng=rng)).astype("float32")
    A, x = np.sparse.asarray(matrix), rng.random(n, "float32")
    wanted = matrix * (2 * x) + matrix.T
    found = jax.jit(jacobian(lambda x, A: A @ x**2 + A.T @ x))(x, A)
    assert found.nnz == wanted.nnz and abs(found.to_scipy() - wanted).max() < 1e-5


def test_containers_as_arguments():
    def f(x):
        return np.blockarray([x[0] * x[1][0, :2], np.sin(x[1])])

    x = np.blockarray([X[:2], grid(X)])
    wanted = jax.jit(flat_jacobian(lambda v: f(np.blockarray([v[:2], grid(v[2:])]))))
    assert_close(jax.jit(jacobian(f))(x), wanted(numpy.concatenate([X[:2], X])))
    wanted = (numpy.eye(N, dtype="float32")[..., None] * 2 * M * numpy.asarray(X)).reshape(N, -1)
    for pattern in None, numpy.ones((N, N * N)):
        assert_close(jax.jit(jacobian(lambda A: A**2 @ X, pattern=pattern))(SPARSE), wanted)


@pytest.mark.parametrize(
    ("rule", "nnz"),
    [
        (lambda t: jnp.roll(t, 1), 22),
        (lambda t: jnp.clip(t, -0.1, 0.1), 11 * N),
        (lambda t: jnp.where(t.sum() > 0, t, 0), 11 * N),
    ],
    ids=["linear", "clipped", "switched"],
)
def test_custom_vjp(rule, nnz):
    compare(lambda x: differences(with_cotangent(rule)(x)), nnz, jax.jacrev)


def test_long_loops(monkeypatch):
    monkeypatch.setattr(loops, "_MOST_STEPS", 2)
    monkeypatch.setattr(loops, "_MOST_ROUNDS", 4)
    monkeypatch.setattr(detection, "_kept", type(detection._kept)())
    compare(running)
    compare(repeated(spread), N * N)


@pytest.mark.parametrize(("name", "rows"), [("cumsum", 24), ("scan", 16)])
def test_changed_parameters_make_a_primitive_dense(name, rows, monkeypatch):
    monkeypatch.delitem(parameters.PARAMETERS[name], "reverse")
    monkeypatch.setattr(detection, "_kept", type(detection._kept)())
    compare(FUNCTIONS[name][0], rows * N)


def energy(x):
    return jnp.sum(jnp.sin(differences(x)))


@pytest.mark.parametrize(
    ("f", "nnz"),
    [
        (energy, 3 * N - 2),
        (lambda x: jnp.sum(x[PICKS] ** 3), 4),
        (lambda x: jnp.sum((BANDED @ x) ** 4), 3 * N - 2),
        (lambda x: jnp.sum(running(x)[0] ** 2), None),
    ],
    ids=["chain", "gather", "sparse", "scan"],
)
def test_hessian(f, nnz):
    found, wanted = jax.jit(lambda x: (hessian(f)(x), jax.hessian(f)(x)))(X)
    assert_close(found, wanted)
    assert nnz is None or found.nnz == nnz


def colours(pattern, mode):
    plan = colouring.colour(pattern._pattern, mode)
    return plan.columns.max() + 1, plan.rows.max() + 1


@pytest.mark.parametrize("step", [jnp.sin, repeated(jnp.sin)], ids=["reversible", "while"])
def test_a_full_row_and_column(step, rng):
    def f(x):
        return jnp.append(step(x)[1:] * x[0], jnp.sum(x**2))

    x = rng.random(40, "float32")
    found, wanted = jax.jit(lambda x: (jacobian(f)(x), jax.jacfwd(f)(x)))(x)
    assert_close(found, wanted)
    assert colours(found, "mixed") == (2, 1) and colours(found, "forward") == (40, 0)


@pytest.mark.parametrize(("side", "most"), [(32, 5), (20, 6), (30, 7)])
def test_a_stencil_needs_few_colours(side, most):
    line = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(side, side))
    A = np.sparse.asarray(scipy.sparse.kronsum(line, line).astype("float32"))
    found = jax.jit(jacobian(lambda x: A @ x))(numpy.ones(side**2, "float32"))
    assert colours(found, "mixed")[0] <= most
    assert (found.to_scipy() != A.to_scipy()).nnz == 0


def test_many_colours_are_taken_in_turns(monkeypatch):
    monkeypatch.setattr(transforms, "_ELEMENTS_AT_ONCE", 100)
    compare(jax.nn.softmax, N * N)


@pytest.mark.parametrize("eagerly", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_under_transforms(eagerly):
    def f(x, scale):
        return differences(jnp.sin(scale * x))

    def loss(derivative, x, scale):
        return np.sum((derivative(lambda x: f(x, scale))(x) @ X) ** 2)

    ours, theirs = (jax.grad(functools.partial(loss, d), (0, 1)) for d in (jacobian, jax.jacfwd))
    run = (lambda f: f) if eagerly else jax.jit
    assert_same(run(ours)(X, 2.0), jax.jit(theirs)(X, 2.0))
    wanted = jax.jit(jax.vmap(jax.jacfwd(f)))(POINTS, POINTS)
    assert_same(run(jax.vmap(jacobian(f)))(POINTS, POINTS), wanted)
    assert_same(run(jax.vmap(jacobian(f, pattern=BANDED[:-1])))(POINTS, POINTS), wanted)


def test_an_index_of_a_mapped_axis_is_unknown():
    def f(x):
        return x[lax.axis_index("points")][None]

    found = jax.jit(jax.vmap(jacobian(f), axis_name="points"))(POINTS)
    assert_same(found, numpy.eye(2, N, dtype="float32")[:, None])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[jnp.floor(jnp.arange(400) * 0.7 + 0.3).astype(int)],
        lambda x: jax.image.resize(x, (123,), "nearest"),
    ],
    ids=["floor", "resize"],
)
def test_an_index_on_the_edge_of_rounding(f):
    """Fused, these round otherwise than one primitive at a time."""
    x = numpy.arange(400, dtype="float32")
    found, wanted = jax.jit(lambda x: (jacobian(f)(x), jax.jacfwd(f)(x)))(x)
    assert_close(found, wanted)
    assert found.nnz <= 2 * len(wanted)


def test_an_index_that_rounds_unexpectedly_is_an_error(monkeypatch):
    monkeypatch.setattr(rounding, "nudged", lambda operands, *_: [operands[0] + 1])
    monkeypatch.setattr(detection, "_kept", type(detection._kept)())
    with pytest.raises(jax.errors.JaxRuntimeError, match="row 2 depends on how floating"):
        jax.jit(jacobian(lambda x: x[(jnp.arange(3) * 1.5).astype(int)]))(X).block_until_ready()


def test_the_function_is_traced_once(rng):
    draws = []

    def f(x, y):
        draws.append(rng.permutation(N))
        return x[draws[-1]] ** 2 + y[draws[-1]], "a label"

    (in_x, in_y), label = jacobian(f, (0, 1), has_aux=True)(X, X)
    (order,) = draws
    assert_close(in_x, numpy.diag(2 * X)[order])
    assert_close(in_y, numpy.eye(N, dtype="float32")[order])
    assert label == "a label"
    patterns = iter([BANDED, BANDED.T])
    assert_close(
        jacobian(lambda x: next(patterns) * x)(X), jax.jacfwd(lambda x: (BAND * x).ravel())(X)
    )


@pytest.mark.devices(4)
def test_sharded_arguments():
    explicit, automatic = (
        jax.device_put(X, jax.NamedSharding(jax.make_mesh((4,), ("i",), (kind,)), jax.P("i")))
        for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto)
    )
    wanted = numpy.float32(numpy.eye(N) + numpy.eye(N, k=1) / 2)
    assert_close(jax.jit(jacobian(spread))(automatic), wanted)
    with jax.set_mesh(explicit.sharding.mesh):
        with pytest.raises(extend.DispatchError, match=r"jacobian: .* jax\.reshard"):
            jacobian(spread)(explicit)
        assert_close(jax.jit(lambda x: jacobian(spread)(jax.reshard(x, jax.P())))(explicit), wanted)


def on_host(data):
    return jax.pure_callback(lambda: data, jax.ShapeDtypeStruct(data.shape, data.dtype))


@pytest.mark.parametrize(
    ("f", "first", "second"),
    [
        (lambda x, at: x[at], PICKS, PICKS[::-1]),
        (lambda x, at: x[at], 2, 3),
        (lambda x, at: jax.jit(lambda x: x[at])(x), PICKS, PICKS[::-1]),
        (lambda x, k: x[lax.fori_loop(0, 2, lambda _, i: i + k, 0)], 2, 3),
        (
            lambda x, at: x[lax.map(lambda i: on_host(at)[i], numpy.arange(2))],
            *numpy.int32([[1, 2], [3, 4]]),
        ),
        (lambda x, matrix: matrix @ x, M, M.T),
        (lambda x, matrix: matrix @ x, SPARSE, np.sparse.asarray(M.T)),
        (lambda x, matrix: matrix @ x, DynamicArray(M), DynamicArray(M.T)),
    ],
    ids=["indices", "index", "in jit", "in a loop", "callback", "dense", "sparse", "dynamic"],
)
def test_a_closure_over_data_that_changes(f, first, second):
    def closure(x):
        return f(x, data)

    for data in first, second:  # noqa: B007
        wanted = numpy.asarray(jax.jit(jax.jacfwd(closure))(X)).reshape(-1, N) != 0
        found = jacobian_pattern(closure, X).to_scipy().toarray()
        assert wanted.any() and found[wanted].all()


def test_a_pattern_is_found_once(monkeypatch):
    def f(x, scale):
        moved = running(jax.nn.relu(x.at[PICKS].add(scale)))[1].ravel()
        return np.linalg.solve(BANDED, scale * (SPARSE @ repeated(jnp.sin)(moved)))[PICKS]

    first = jacobian_pattern(lambda x: f(x, 0.0), X)
    monkeypatch.delattr(detection, "_detect")
    assert_same(jacobian_pattern(lambda x: f(x, 2.0), POINTS[1]), first)


def test_jacobian_pattern():
    found = jacobian_pattern(differences, jnp.zeros(N))
    assert_same(found, BAND[:-1] != 0)
    assert jacobian_pattern(lambda x, matrix: matrix @ x, X, jnp.asarray(M)).nnz == N * N


def test_argnums_and_has_aux():
    def f(x, y, *, power):
        return x[:3] ** power * y, {"total": x.sum()}

    y = POINTS[1, :3]
    for argnums in -1, (1, 0):
        found, wanted = (
            jax.jit(d(f, argnums, has_aux=True), static_argnames="power")(X, y, power=2)
            for d in (jacobian, jax.jacfwd)
        )
        assert_same(found, wanted)

    def g(scale, x):
        return scale * energy(x), x[0]

    wanted = jax.jit(jax.hessian(g, 1, has_aux=True))(2.0, X)
    assert_same(jax.jit(hessian(g, 1, has_aux=True))(2.0, X), wanted)
    assert_close(jax.jit(jacobian(lambda x: x * X))(2.0), X[:, None])


def test_a_given_pattern():
    wanted, wide = jax.jit(jax.jacfwd(differences))(X), (BAND + M)[:-1]
    for pattern in wide, scipy.sparse.csr_array(wide), np.sparse.asarray(wide):
        found = jacobian(differences, pattern=pattern)(X)
        assert found.nnz == numpy.count_nonzero(wide)
        assert_same(found, wanted)
    backward = with_cotangent(lambda t: t)
    assert_same(jacobian(lambda x: differences(backward(x)), pattern=wide)(X), wanted)


@pytest.mark.parametrize(
    ("f", "pattern", "line"),
    [
        (spread, numpy.eye(N), "row"),
        (spread, numpy.zeros((N, N)), "row"),
        (lambda x: spread(x).at[-1].set(jnp.inf * x[-1]), numpy.eye(N), "row"),
        (lambda x: spread(x).at[-1].set(1e3 * x[-1]), numpy.eye(N), "row"),
        (with_cotangent(spread), numpy.eye(N), "column"),
    ],
    ids=["diagonal", "empty", "beside infinity", "beside a large row", "reverse"],
)
def test_too_small_a_pattern_is_an_error(f, pattern, line):
    derivative, message = jacobian(f, pattern=pattern), f"pattern= lacks an entry of {line}"
    with pytest.raises(ValueError, match=message):
        derivative(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(derivative)(X).block_until_ready()


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x[::-1]
    return ref[...]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jacobian(jnp.sin)(PICKS), TypeError, "jacobian: cannot .* of int"),
        (lambda: jacobian(jnp.sin)(X * 1j), TypeError, "of complex64. Pass real"),
        (lambda: jacobian(jnp.sin)("x"), TypeError, "in the str"),
        (lambda: jacobian(jnp.sin)(None), TypeError, "in the NoneType"),
        (lambda: jacobian(np.sin)(DynamicArray(M)), TypeError, "in the DynamicArray"),
        (lambda: jacobian(lambda x: DynamicArray(M))(X), TypeError, "returns a DynamicArray"),
        (lambda: jacobian(jnp.argsort)(X), TypeError, "returns int.*no derivative"),
        (lambda: jacobian_pattern(jnp.argsort, X), TypeError, "jacobian_pattern: .* returns int"),
        (lambda: jacobian(jnp.sin, 1)(X), TypeError, "argnums=1 needs more"),
        (lambda: jacobian(jnp.sin, ()), TypeError, "argnums must"),
        (lambda: jacobian(jnp.sin, 0.5), TypeError, "argnums must"),
        (lambda: jacobian(jnp.sin, has_aux=True)(X[:2]), TypeError, "must return a pair"),
        (lambda: jacobian(jnp.add, (0, 1), pattern=M), TypeError, "for one argument"),
        (lambda: hessian(energy, pattern=M[1:])(X), ValueError, r"hessian: .* shape \(11, 12\)"),
        (lambda: hessian(energy, (0,)), TypeError, "one number"),
        (lambda: hessian(jnp.sin)(X), TypeError, "scalar-output"),
        (
            lambda: jacobian(lambda x: 1j * with_cotangent(jnp.flip)(x))(X),
            TypeError,
            "real results",
        ),
        (lambda: jacobian_pattern(through_a_ref, X), extend.DispatchError, "jax.Ref"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_too_large_a_pattern_names_the_primitive(monkeypatch):
    monkeypatch.setattr(relations, "MOST_ENTRIES", 100)
    with pytest.raises(extend.DispatchError, match=r"dense: flip_of_a_user\. .* pass pattern="):
        jacobian(_flip.bind)(X)
    assert_same(
        jacobian(_flip.bind, pattern=numpy.eye(N)[::-1])(X), jnp.eye(N, dtype=X.dtype)[::-1]
    )


@pytest.fixture
def walks(monkeypatch):
    """A list that gains an item for each program that detection walks."""
    seen, run = [], interpreter.Interpreter.run
    monkeypatch.setattr(interpreter.Interpreter, "run", lambda *args: seen.append(0) or run(*args))
    return seen


@pytest.mark.parametrize(
    "step",
    [
        lambda i, x: x.at[i].set(x[i + 1] ** 2),
        lambda i, x: lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), jnp.roll(x, 1)),
    ],
    ids=["counter", "nested"],
)
def test_a_longer_loop_is_not_walked_more_often(step, walks):
    counts = []
    for steps in 3, 300:
        walks.clear()
        found = jacobian_pattern(functools.partial(lax.fori_loop, 0, steps, step), jnp.ones(400))
        assert found.nnz == 400
        counts.append(len(walks))
    assert counts[0] == counts[1] < 30


def test_a_loop_too_large_for_one_walk(monkeypatch):
    monkeypatch.setattr(loops, "_ELEMENTS_AT_ONCE", N)
    monkeypatch.setattr(detection, "_kept", type(detection._kept)())
    compare(*FUNCTIONS["fori_loop"])
    compare(lambda x: lax.scan(lambda c, i: (c.at[i].add(c[0]), c[i]), x, PICKS, reverse=True))
    monkeypatch.setattr(loops, "_MOST_WALKS", 1)
    compare(lambda x: lax.fori_loop(2, 9, lambda i, x: x.at[i].add(x[i - 1]), x), N * N)


def test_the_nested_loops_of_an_exponential():
    A = np.sparse.asarray(BAND[:4, :4] / 4)
    found = jax.jit(jacobian(lambda x: expm_multiply(A, x)))(X[:4])
    assert_close(found, scipy.linalg.expm(BAND[:4, :4] / 4))


def safe_root(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


@pytest.mark.parametrize(
    "rows",
    [
        safe_root,
        lambda x: jnp.where(x != 0, 1 / x, 0),
        lambda x: lax.map(safe_root, x),
        lambda x: jnp.sqrt(x),
    ],
    ids=["root", "reciprocal", "in a loop", "a true NaN"],
)
def test_a_nan_in_one_row_stays_out_of_a_long_one(rows):
    def f(x):
        return jnp.append(rows(x), jnp.sum(x**2))

    x = jnp.arange(20.0, dtype="float32") - 2
    for run in jacobian(f), jax.jit(jacobian(f)):
        found = run(x)
        assert colours(found, "mixed")[1] > 0
        assert_same(found.values, jax.jacfwd(f)(x)[found.coords])
    assert_same(np.to_dense(jax.jit(jacobian(f))(x))[-1], 2 * x)


def test_a_long_row_has_derivatives():
    def loss(derivative, x, scale):
        return np.sum(derivative(lambda x: jnp.append(x**3, jnp.sum(scale * x**2)))(x) ** 2)

    x = jnp.linspace(0, 1, 20, dtype="float32")
    ours, theirs = (jax.grad(functools.partial(loss, d), (0, 1)) for d in (jacobian, jax.jacfwd))
    assert_same(jax.jit(ours)(x, 2.0), theirs(x, 2.0))
    assert_same(
        jax.grad(jax.jit(functools.partial(loss, jacobian)), (0, 1))(x, 2.0), theirs(x, 2.0)
    )


def test_a_long_row_that_is_really_nan():
    found = jax.jit(jacobian(lambda x: jnp.append(x, jnp.sqrt(x).sum())))(jnp.arange(20.0) - 2)
    assert numpy.isnan(found.values[20:22]).all()
    assert_same(found.values[23:], 0.5 / jnp.sqrt(jnp.arange(1.0, 18)))


def ring(u):
    return jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)


def test_a_large_row_does_not_hide_missing_entries():
    derivative = jacobian(lambda u: ring(u).at[0].set(1e8 * u[0]), pattern=np.sparse.eye(100))
    with pytest.raises(ValueError, match="lacks an entry"):
        derivative(jnp.ones(100, "float32"))


def test_a_small_missing_entry_shows_in_every_place():
    u, pattern = jnp.ones(100, "float32"), jacobian_pattern(ring, jnp.ones(100))
    run = jax.jit(
        lambda at: jacobian(lambda u: ring(u).at[0].add(0.02 * u[at]), pattern=pattern)(u)
    )
    for at in range(2, 99):
        with pytest.raises(jax.errors.JaxRuntimeError, match="lacks an entry of row 0"):
            run(at).block_until_ready()


@pytest.mark.parametrize(
    "f",
    [
        lambda u: jnp.fft.irfft(jnp.fft.rfft(ring(u)), 100),
        lambda u: (ring(u) + 1e3 * u[::-1]) - 1e3 * u[::-1],
        lambda u: ring(u) * jnp.logspace(-15, 15, 100, dtype=u.dtype),
    ],
    ids=["fft", "cancelling terms", "badly scaled"],
)
def test_rounding_is_not_taken_for_a_missing_entry(f):
    u = jnp.ones(100, "float32")
    derivative, wanted = jacobian(f, pattern=jacobian_pattern(ring, u)), jax.jacfwd(f)(u)
    scale = abs(wanted).max(1, keepdims=True)
    for run in derivative, jax.jit(derivative):
        assert_same(np.to_dense(run(u)) / scale, wanted / scale, 1e-4)
