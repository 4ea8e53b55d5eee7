"""The multifrontal kernel and its plan. The oracle is dense NumPy in double precision.

CI runs this file under AddressSanitizer, and also with no kernel, when the host answers.
"""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from jnpdispatch._solvers.direct import keeping, kernel, orderings, plan, tree
from jnpdispatch._solvers.direct.kernel import Step
from tests.helpers import HAS_NATIVE, primitives, slow
from tests.solvers.problems import S, error, line

pytestmark = pytest.mark.usefixtures("never_densify", "x64")
needs_kernel = pytest.mark.cpu_kernels
factorize, EPS = np.sparse.factorize, numpy.finfo(float).eps


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_host(monkeypatch):
    """A list that gains an item each time that the host is asked for factors."""
    calls, find = [], keeping.find
    monkeypatch.setattr(keeping, "find", lambda *given: calls.append(1) or find(*given))
    return calls


def grid(*shape):
    found = line(shape[0])
    for n in shape[1:]:
        found = scipy.sparse.kronsum(found, line(n))
    return scipy.sparse.csr_array(found)


def scattered(rng, rows, columns, each=2.0):
    return scipy.sparse.random_array((rows, columns), density=each / columns, rng=rng).tocsr()


def with_hubs(rng, n):
    found = scattered(rng, n, n, 1).tolil()
    found[3, :], found[:, [7, n - 2]] = 1, 1
    return found


def saddle(rng, side):
    ties = scipy.sparse.eye_array(side**2).tocsr()[::3] + scattered(
        rng, -(-(side**2) // 3), side**2
    )
    return scipy.sparse.block_array([[grid(side, side), ties.T], [ties, None]])


PATTERNS = {
    "tiny": lambda rng: scattered(rng, 11, 11),
    "random": lambda rng: scattered(rng, 300, 300),
    "2-D": lambda rng: grid(23, 27),
    "3-D": lambda rng: grid(9, 10, 11),  # large enough for BLAS's pieces and for threads
    "disconnected": lambda rng: scipy.sparse.block_diag([grid(20, 21), *[grid(2, 2)] * 30, [[1]]]),
    "hubs": lambda rng: with_hubs(rng, 400),
    "band": lambda rng: line(203) @ line(203),
    "shuffled band": lambda rng: line(203)[(order := rng.permutation(203))][:, order],
    "dense": lambda rng: numpy.ones((150, 150)),
}
VALUES = "definite", "negative", "dominant", "indefinite", "general", "scaled", "stored zeros"


def matrix_of(pattern, kind, dtype, seed):
    """Seeded values on a pattern, with its transpose's too unless they need no symmetry."""
    rng = numpy.random.default_rng(seed)
    a = scipy.sparse.csr_array(PATTERNS[pattern](rng), dtype=dtype)
    a.data = rng.normal(size=a.nnz) + (1j * rng.normal(size=a.nnz) if dtype is complex else 0)
    a = a + a.conj().T if kind in ("definite", "negative", "indefinite") else a
    size, is_dominant = a.shape[0], kind in ("definite", "negative", "dominant", "scaled")
    diagonal = 1.1 * abs(a).sum(1) + 0.1 if is_dominant else rng.normal(size=size)
    a = scipy.sparse.csr_array(a + scipy.sparse.diags_array(diagonal))
    if kind == "scaled":
        left, right = (scipy.sparse.diags_array(10 ** rng.uniform(-6, 6, size)) for _ in "lr")
        a = scipy.sparse.csr_array(left @ a @ right)
    if kind == "stored zeros":
        a.setdiag(a.diagonal() * (numpy.arange(size) % 9 > 0))
    a.sum_duplicates()
    return -a if kind == "negative" else a


def backward_error(dense, x, b):
    """In each row, so that no scaling hides one. It is in units of the precision."""
    x = numpy.asarray(x)
    return (abs(dense @ x - b) / (abs(dense) @ abs(x) + abs(b))).max() / EPS


def check_everything(a):
    """Solves, the determinant and the inverse on the pattern, by steps that compile nothing."""
    dense, size, rng = a.toarray(), a.shape[0], numpy.random.default_rng(0)
    b, solver = rng.normal(size=(size, 35)).astype(a.dtype), factorize(a)
    if numpy.linalg.slogdet(dense)[0] == 0 and numpy.linalg.matrix_rank(dense != 0) < size:
        assert numpy.isnan(solver(b)).all()
        return None
    for trans, seen in ("N", dense), ("T", dense.T):
        for sides in b[:, 0], b:
            assert backward_error(seen, solver.solve(sides, trans), sides) < 100
    if not HAS_NATIVE:
        return None
    planned, nothing = kernel.of(solver._matrix._pattern), numpy.zeros((1, 0, 1))
    given = a.data[None, :, None], numpy.reshape(solver._given.factors, (1, -1, 1)), nothing, None
    (found, is_exact), (weights, _) = (
        planned.on_host(x, *given) for x in (Step.SLOGDET, Step.INVERSE)
    )
    if is_exact[0]:
        assert error(found.ravel(), numpy.linalg.slogdet(dense)) < 1e-9
        wanted = numpy.linalg.inv(dense).T[a.tocoo().coords]
        assert error(weights.ravel() * a.data, wanted * a.data) < 1e-8
    return bool(is_exact[0])


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("seed", [0, slow(1)])
def test_seeded_patterns_and_values(pattern, dtype, seed, on_host):
    for kind in VALUES:
        on_host.clear()
        is_exact = check_everything(matrix_of(pattern, kind, dtype, seed))
        if HAS_NATIVE and kind in ("definite", "negative", "dominant"):
            assert is_exact and not on_host, kind


@pytest.mark.parametrize("seed", range(4))
def test_patterns_with_an_empty_diagonal(seed, on_host):
    rng = numpy.random.default_rng(seed)
    shuffled = matrix_of("random", "dominant", float, seed)[rng.permutation(300)]
    for a in saddle(rng, 12), shuffled, grid(14, 15)[numpy.roll(numpy.arange(210), 1)]:
        a = scipy.sparse.csr_array(a)
        a.sum_duplicates()
        check_everything(a)
        assert not (HAS_NATIVE and on_host and a.shape[0] == 192)  # the saddle point is ours


def test_a_grid_whose_rows_are_shuffled_is_matched_promptly(rng):
    a, b = grid(150, 150)[rng.permutation(22_500)], numpy.ones(22_500)
    assert error(a @ np.linalg.solve(S(a), b), b) < 1e-9


@pytest.mark.parametrize("pattern", ["tiny", "2-D", "band"])
def test_singular_and_unfinite_matrices_give_nan(pattern):
    a = matrix_of(pattern, "definite", float, 0)
    b, laplacian = numpy.arange(a.shape[0]) + 1.0, (a != 0) * -1.0
    laplacian.setdiag(laplacian.diagonal() - laplacian.sum(1))
    spoilt = [
        a.data * 0,
        laplacian.data,
        *(numpy.where(a.indices == 5, x, a.data) for x in (0, numpy.nan, numpy.inf)),
    ]
    for values in spoilt:
        solver = factorize(S(a).with_values(values))
        assert numpy.isnan(solver(b)).all()
    hollow = scipy.sparse.csr_array(a.toarray() * (numpy.arange(len(b)) != 2))
    assert numpy.isnan(np.linalg.solve(S(hollow), b)).all()


@needs_kernel
@pytest.mark.parametrize("kind", ["definite", "general"])
def test_stale_or_garbled_factors_cost_only_time(kind, rng):
    a = matrix_of("2-D", kind, float, 0)
    b, (leaves, structure) = rng.normal(size=a.shape[0]), jax.tree.flatten(factorize(a))
    values, factors = leaves[0], numpy.array(leaves[1])
    noise = rng.integers(0, 2**63, factors.shape).view(float)
    noise[0, 0] = factors[0, 0]  # which says that they are factors
    run = jax.jit(lambda solver: (solver(b), solver.slogdet()[1]))
    for scale, others in (2, factors), (1, 2 * factors), (1, noise), (1, factors[:, :-8]):
        solver = structure.unflatten([scale * values, jnp.asarray(others)])
        x, log = run(solver)
        assert max(backward_error(scale * a.toarray(), y, b) for y in (x, solver(b))) < 100
        assert error(log, numpy.linalg.slogdet(scale * a.toarray())[1]) < 1e-10


@needs_kernel
def test_a_program_factorises_each_matrix_once_and_never_calls_python(on_host):
    A, b = S(matrix_of("2-D", "dominant", float, 0)), numpy.ones(621)

    def loss(values):
        solver = factorize(A.with_values(values))
        x = jax.lax.scan(lambda x, _: (solver(x), None), b, length=2)[0]
        return (x**2).sum() + solver.slogdet()[1]

    def dense_loss(dense):
        return (jnp.linalg.solve(dense @ dense, b) ** 2).sum() + jnp.linalg.slogdet(dense)[1]

    gradients, batch = jax.vmap(jax.grad(loss)), jnp.stack([A.values, 2 * A.values])
    assert primitives(gradients, batch).count("Step.FACTORISE") == 1
    found = jax.jit(gradients)(batch)
    assert error(found[1], jax.grad(dense_loss)(2 * A.toarray())[A.coords]) < 1e-10
    assert not on_host


@needs_kernel
def test_only_the_items_of_a_batch_that_fail_go_to_the_host(on_host):
    A, b = S(grid(9, 9)), numpy.ones(81)
    found = jax.jit(jax.vmap(lambda t: np.linalg.solve(t * A, b)))(jnp.array([1.0, 0.0, 2.0]))
    assert numpy.isnan(found[1]).all() and error(A @ found[::2].T, b[:, None] * [1, 0.5]) < 1e-12
    assert len(on_host) == 1


@needs_kernel
def test_a_program_holds_no_large_factors_and_outlives_its_solver(on_host):
    a, b = grid(120, 121), numpy.ones(14_520)
    lowered = jax.jit(factorize(a).solve).lower(b)
    assert len(lowered.as_text()) < 40 * a.nnz  # the values, and not the factors
    program = lowered.compile()
    del lowered
    jax.clear_caches()
    gc.collect()
    assert error(a @ program(b), b) < 1e-10 and not on_host


def test_a_pickle_holds_only_the_matrix():
    solver = factorize(A := S(grid(30, 30)))
    stored = pickle.dumps(solver)
    assert len(stored) < len(pickle.dumps(A)) + 300
    assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(solver)


def test_single_precision_keeps_double_factors():
    a, b = grid(300, 3).astype("float32"), numpy.ones(900, "float32")
    with jax.enable_x64(False):
        found = jax.jit(lambda A: factorize(A))(S(a))(b * (1 + 1j))
    assert found.dtype == "complex64"
    assert error(found, numpy.linalg.solve(a.toarray().astype(float), b * (1 + 1j))) < 1e-7


@pytest.mark.parametrize("kind", ["definite", "general", "shuffled"])
def test_entries_of_the_inverse(kind, rng):
    a = matrix_of("random", kind.replace("shuffled", "dominant"), float, 0)
    A = S(a[rng.permutation(300)] if kind == "shuffled" else a)

    def entries(A):
        inverse = np.lazy.inv(A)
        return (
            np.diagonal(inverse),
            np.trace(inverse),
            np.sparse.extract(inverse.T, pattern=A).values,
        )

    dense = numpy.linalg.inv(A.toarray())
    for found in entries(A), jax.jit(entries)(A):
        for ours, wanted in zip(
            found, (dense.diagonal(), dense.trace(), dense.T[A.coords]), strict=True
        ):
            assert error(ours, wanted) < 1e-9
    if kind == "definite":
        slopes = jax.jit(jax.grad(lambda A: np.trace(np.lazy.inv(A))))(A)
        assert error(slopes.values, -(dense @ dense).T[A.coords]) < 1e-9


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
@pytest.mark.parametrize("kind", [S, np.sparse.DynamicArray], ids=["static", "dynamic"])
def test_draws_have_the_inverse_as_their_covariance(kind, dtype):
    """With more draws than unknowns, the map from the noise to the draws can be found exactly."""
    a = matrix_of("2-D", "definite", complex if dtype[0] == "c" else float, 0)[:120, :120].astype(
        dtype
    )
    a.data[1] *= 1 + numpy.finfo(dtype).eps  # as if it were assembled in another order
    key, solver = jax.random.key(0), factorize(kind(a))
    draws = jax.jit(lambda solver: solver.sample(key, (2, 100)))(solver)
    assert (draws.shape, draws.dtype, solver.sample(key).shape) == ((2, 100, 120), dtype, (120,))
    noise = jax.random.normal(key, (200, 120), dtype)
    root = numpy.linalg.lstsq(noise, draws.reshape(200, 120))[0].T
    assert error(root @ root.conj().T, numpy.linalg.inv(a.toarray())) < 1e3 * numpy.finfo(dtype).eps


def test_only_a_positive_definite_matrix_has_draws():
    A, key = S(grid(8, 8)), jax.random.key(0)
    values, is_diagonal = numpy.asarray(A.values), numpy.equal(*A.coords)
    draw = jax.jit(lambda values: factorize(A.with_values(values)).sample(key))
    singular = numpy.where(is_diagonal, numpy.bincount(A.coords[0])[A.coords[0]] - 1, values)
    for others in -values, values - is_diagonal, values + 0.1 * numpy.less(*A.coords), singular:
        assert numpy.isnan(draw(others)).all()
    assert numpy.isfinite(draw(values)).all()
    with pytest.raises(np.DispatchError, match="sample has no derivative in the matrix"):
        jax.grad(lambda values: draw(values).sum())(values)
    with pytest.raises(ValueError, match=r"Solver.sample.*is a batch"):
        factorize(np.sparse.batch([A, A])).sample(key)


def planner_of(a):
    a = scipy.sparse.csr_array(a)
    a.sum_duplicates()
    return plan.Planner(a.indptr, a.indices)


@pytest.mark.parametrize("pattern", ["random", "2-D", "disconnected", "hubs"])
def test_the_counts_are_those_of_a_dense_factor(pattern):
    a = matrix_of(pattern, "definite", float, 0)
    graph = orderings.graph_of(planner_of(a).pattern)
    order, _, counts = tree.eliminated(
        graph, orderings.with_hubs_last(orderings.minimum_degree, graph)
    )
    dominant = 1e-3 * graph.toarray() * -1.0 + numpy.eye(len(order))  # in which nothing cancels
    assert (counts == (numpy.linalg.cholesky(dominant[order][:, order]) != 0).sum(0)).all()


def stored_by(found):
    pivots = numpy.diff(found.tree.firsts)
    return (pivots * (pivots + found.tree.borders)).sum()


def test_chains_and_stars_do_not_become_dense():
    size = 20_000
    heads = {"chain": numpy.arange(size - 1), "star": 0 * numpy.arange(size - 1)}
    for name, head in (heads | {"tree": heads["chain"] // 2}).items():
        edges = scipy.sparse.coo_array((head + 1.0, (head, numpy.arange(1, size))), (size, size))
        found = planner_of(edges + edges.T + scipy.sparse.eye_array(size)).plan(by_metis=False)
        assert stored_by(found) < 16 * size, name


@pytest.mark.extra("pymetis")
def test_metis_orders_only_what_repays_it(monkeypatch):
    flat, solid = planner_of(grid(200, 200)), planner_of(grid(24, 24, 24))
    assert not flat.repays_metis(kernel.REPEATEDLY)
    assert solid.repays_metis(kernel.REPEATEDLY) and not solid.repays_metis(1)
    assert stored_by(solid.plan(by_metis=True)) < 0.8 * stored_by(solid.plan(by_metis=False))
    monkeypatch.setattr(orderings, "has_metis", lambda: False)
    assert not solid.repays_metis(kernel.REPEATEDLY)


@needs_kernel
def test_factors_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(plan, "_memory", lambda: 1e6)
    A = S(grid(13, 14, 15))
    for call in factorize, jax.jit(lambda A: np.linalg.solve(A, np.ones(2730))):
        with pytest.raises(MemoryError, match=r"\(2730, 2730\) needs at least .* GB.*iterative"):
            call(A)
    monkeypatch.setattr(plan, "_memory", lambda: 6e6)
    with pytest.raises(MemoryError, match="needs at least"):
        factorize(factorize(A)._matrix * 1j)


@needs_kernel
def test_the_library_checks_a_plan():
    pattern = S(grid(30, 30))._pattern
    good = planner_of(grid(30, 30)).plan(by_metis=False)
    orphans, twice = numpy.full_like(good.tree.parents, -1), numpy.zeros(900, int)
    for bad in good.tree._replace(parents=orphans), good.tree._replace(order=twice):
        with pytest.raises(ValueError, match=r"a root has a border|no permutation"):
            kernel.Kernel(pattern, good._replace(row_order=bad.order, tree=bad))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_diagonal_matrix_is_divided_by_exactly(sign):
    A, diagonal = S(grid(20, 20)), sign * 2.0 ** (numpy.arange(400) % 7)
    solver = factorize(A.with_values(numpy.diag(diagonal)[A.coords]))
    assert (solver(numpy.ones(400)) == 1 / diagonal).all()
    assert error(solver.slogdet(), numpy.linalg.slogdet(numpy.diag(diagonal))) < 1e-14
    variances = solver.sample(jax.random.key(0), (2000,)).var(0)
    assert error(variances, 1 / diagonal) < 0.05 if sign > 0 else numpy.isnan(variances).all()


def test_a_search_for_nans_finds_none_in_single_precision():
    A, b = S(grid(10, 10).astype("float32")), numpy.ones(100, "float32")
    with jax.debug_nans(True):
        slope = jax.grad(lambda t: np.linalg.solve(t * A, b).sum())(numpy.float32(1))
    assert error(slope, -numpy.linalg.solve(A.toarray(), b).sum()) < 1e-5


@pytest.mark.devices(2)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_may_have_its_own_matrix(kind):
    A, b = S(grid(10, 10)), numpy.ones(100)
    mapped = jax.vmap(lambda t: np.linalg.solve(t * A, b))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, kind),))):
        scales = jax.device_put(numpy.array([1.0, 2.0]), jax.P("x"))
        for f in mapped, jax.shard_map(mapped, in_specs=jax.P("x"), out_specs=jax.P("x")):
            found = numpy.asarray(jax.jit(f)(scales))
            assert error(grid(10, 10) @ found.T, b[:, None] * [1, 0.5]) < 1e-12
