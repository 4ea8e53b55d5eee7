"""Choosing a factorisation, ``Solver``'s methods, and determinants."""

import gc
import os
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch._solvers.direct import factors, keeping, superlu
from tests.helpers import assert_identical, assert_same

pytestmark = pytest.mark.usefixtures("never_densify")
S, D, factorize = np.sparse.asarray, np.sparse.DynamicArray, np.sparse.factorize
either_type = pytest.mark.parametrize("kind", [S, D], ids=["static", "dynamic"])
HAS_PARDISO = os.environ.get("JNPDISPATCH_EXPECT_PARDISO") == "1"
NEEDS_CHOLMOD = pytest.mark.extra("cvxopt")
METHODS = [
    "superlu",
    pytest.param("cholmod", marks=NEEDS_CHOLMOD),
    *["pardiso"] * HAS_PARDISO,
]
SIZE = 81  # too large for a dense determinant


def poisson(side=9, shift=0.0):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return (scipy.sparse.kronsum(line, line) - shift * scipy.sparse.eye_array(side**2)).tocsr()


def band(*values):
    return scipy.sparse.diags_array(values, offsets=[-1, 0, 1], shape=(SIZE, SIZE), dtype=None)


def saddle(corner, side=8):
    ties = scipy.sparse.diags_array([1.0, -1], offsets=[0, 1], shape=(side**2,) * 2).tocsr()
    ties = ties[: (side**2 // 4 + 1) * 3 : 3]
    corner = -corner * scipy.sparse.eye_array(ties.shape[0])
    return scipy.sparse.block_array([[poisson(side), ties.T], [ties, corner]], format="csr")


def scaled(matrix):
    scales = scipy.sparse.diags_array(numpy.logspace(-2, 2, matrix.shape[0]))
    return scales @ matrix @ scales


MATRICES = {
    "definite": poisson(),
    "negative": -poisson(),
    "scaled": scaled(poisson()),
    "indefinite": poisson(shift=1.3),
    "pivots that cancel": poisson(shift=2),
    "a small diagonal": poisson(shift=3.99),
    "a tiny diagonal": saddle(1e-12),
    "a regularised saddle": saddle(1e-6),
    "a saddle": saddle(0),
    "unsymmetric values": poisson() + band(-3.0, 0, 3),
    "unsymmetric pattern": poisson() + scipy.sparse.eye_array(SIZE, k=5),
    "permuted": poisson()[numpy.random.default_rng(1).permutation(SIZE)],
    "hermitian": poisson() + band(-0.5j, 1, 0.5j),
    "complex symmetric": poisson(shift=1.3 + 0.2j),
    "complex": poisson() + band(1j, 0.3j, 0.5),
}


def narrow(matrix):
    return matrix.astype("complex64" if matrix.dtype.kind == "c" else "float32")


def backward_error(matrix, x, b):
    """In units of the precision of ``x``."""
    matrix, eps, x = matrix.toarray().astype(complex), jnp.finfo(x.dtype).eps, numpy.asarray(x)
    return abs(matrix @ x - b).max() / (abs(matrix).sum(1).max() * abs(x).max()) / eps


def factoriser_of(solver):
    """The name of the one that was kept."""
    kept = solver._keeper.factors._quick
    return {"_Factors": "Symmetric"}.get(name := type(kept).__name__, name[1:-7])


def fill_of(factorisation):
    return factorisation._lu.nnz


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_the_host():
    """Without the multifrontal kernel, which has tests of its own."""
    with np.options(native=False):
        yield


@pytest.fixture
def splu_calls(monkeypatch, on_the_host):
    """The ordering that each call asks for."""
    calls, splu = [], scipy.sparse.linalg.splu

    def counted(matrix, **options):
        calls.append(options.get("permc_spec"))
        return splu(matrix, **options)

    gc.collect()  # patterns of other tests, with their orderings
    monkeypatch.setattr(scipy.sparse.linalg, "splu", counted)
    return calls


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("method", ["multifrontal", *METHODS])
def test_any_method_and_assumption_solve_any_matrix(x64, rng, method, name):
    for matrix in MATRICES[name], narrow(MATRICES[name]):
        b = rng.normal(size=(SIZE, 2)).astype(matrix.dtype)
        b *= 1 + 2j if b.dtype.kind == "c" else 1
        for assume_a in None, "pos":
            solver = factorize(matrix, assume_a, method=method)
            for trans, seen in ("N", matrix), ("T", matrix.T), ("H", matrix.conj().T):
                x = solver.solve(b, trans=trans)
                assert x.dtype == matrix.dtype and backward_error(seen, x, b) < 50


@pytest.mark.parametrize("method", METHODS)
def test_the_chosen_method_is_the_one_used(x64, method):
    kind = {"superlu": "Symmetric", "cholmod": "Cholmod", "pardiso": "Pardiso"}[method]
    matrix, b = poisson(), numpy.ones(SIZE)
    solver = factorize(matrix, "pos", method=method)
    for twin, scale in (solver, 1), (solver.refactor(2 * matrix.data), 2):
        assert factoriser_of(twin) == kind
        assert backward_error(scale * matrix, twin(b), b) < 4
        assert "_pivoted" not in vars(twin._keeper.factors)
    loaded = pickle.loads(pickle.dumps(solver))
    assert_same(jax.jit(lambda s: s(b))(loaded), solver(b), 1e-13)
    assert loaded._settings == solver._settings
    assert_same(solver.slogdet(), jnp.linalg.slogdet(matrix.toarray()), 1e-13)


@pytest.mark.parametrize(("method", "package"), [("pardiso", "pypardiso"), ("cholmod", "cvxopt")])
def test_a_missing_package_is_named(monkeypatch, method, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"factorize.* needs {package}.*jnpdispatch\[{method}\]"):
        factorize(np.sparse.eye(3), method=method)
    with pytest.raises(ImportError, match=f"needs {package}"):  # as when it is unpickled
        np.sparse.Solver(np.sparse.eye(3), factors.Settings(method))(np.ones(3))


@pytest.mark.parametrize(
    "matrix",
    [poisson(40), scaled(poisson(40)), poisson(40, 1.3), saddle(1e-6, 40)],
    ids=["definite", "scaled", "indefinite", "regularised saddle"],
)
def test_symmetry_is_noticed_and_saves_fill(x64, on_the_host, matrix):
    assert (
        fill_of(factorize(matrix)._keeper.factors._quick)
        < 0.75 * scipy.sparse.linalg.splu(matrix.tocsc()).nnz
    )


def test_pivots_that_cancel_exactly_do_not_fill_in():
    definite, cancelling = (poisson(40, shift).tocsc() for shift in (0, 2))
    fills = [fill_of(superlu.Symmetric(x).factorise(x, False)) for x in (definite, cancelling)]
    assert fills[1] < 1.1 * fills[0]


def test_a_full_row_avoids_the_quadratic_ordering(splu_calls):
    edge, eye = scipy.sparse.csr_array(numpy.ones((1, 5000))), scipy.sparse.eye_array(5000)
    factorize(scipy.sparse.block_array([[eye, edge.T], [edge, 1e4 * edge[:, :1]]]))
    assert splu_calls == [None]


def test_each_quick_solution_is_checked(x64, on_the_host, monkeypatch):
    matrix, b = poisson(), numpy.ones(SIZE)
    solver = factorize(matrix)
    monkeypatch.setattr(solver._keeper.factors._quick, "solve", lambda b, is_transposed: b / 4)
    assert backward_error(matrix, solver(b), b) < 4


@pytest.mark.parametrize("method", ["auto", "superlu"])
def test_a_bad_right_hand_side_spoils_only_itself(method):
    b = numpy.ones((SIZE, 3), "float32") * numpy.float32([1, 0, numpy.nan])
    solver = factorize(narrow(poisson()), method=method)
    assert_same(solver(b), jnp.linalg.solve(narrow(poisson()).toarray(), b))
    assert solver._keeper.factors is None or "_pivoted" not in vars(solver._keeper.factors)


def singular_matrices():
    path = band(-1.0, 2, -1).toarray()
    path[0, 0] = path[-1, -1] = 1
    hollow = poisson().toarray()
    hollow[5] = hollow[:, 5] = 0
    return [narrow(x) for x in (path, hollow, 0 * path)]


@pytest.mark.parametrize("method", ["multifrontal", *METHODS])
def test_singular_matrices(method):
    for dense in singular_matrices():
        solver = factorize(dense, "sym", method=method)
        assert numpy.isnan(solver(numpy.ones(SIZE, "float32"))).all()
        assert tuple(solver.slogdet()) == (0, -numpy.inf)


@either_type
def test_determinants_that_have_no_logarithm(kind):
    A = kind(singular_matrices()[0])
    assert np.linalg.det(A) == 0
    f = jax.jit(jax.value_and_grad(lambda v: np.linalg.slogdet(A.with_values(v))[1]))
    size, slopes = jax.device_get(f(A.values))
    assert size == -numpy.inf and numpy.isnan(slopes[: 3 * SIZE - 2]).all()
    assert numpy.isnan(f(numpy.nan * slopes)[0])
    assert tuple(np.linalg.slogdet(kind(singular_matrices()[2]))) == (0, -numpy.inf)


@either_type
def test_empty_systems(kind):
    nothing = kind(numpy.zeros((0, 0), "float32"))
    assert factorize(nothing)(np.zeros(0)).shape == (0,)
    assert np.linalg.solve(nothing, np.zeros((0, 2))).shape == (0, 2)
    assert tuple(factorize(nothing).slogdet()) == (1, 0)
    assert factorize(kind(poisson()))(np.zeros((SIZE, 0))).shape == (SIZE, 0)


@either_type
def test_transforms_of_a_solver(x64, rng, kind):
    matrix = MATRICES["complex"]
    A, dense, b = kind(matrix), matrix.toarray(), rng.normal(size=(2, SIZE)) * (1 + 1j)
    coords = tuple(c[: matrix.nnz] for c in A.coords)

    def ours(values, b):
        solver = factorize(A).refactor(values)
        return abs(solver.solve(solver(b), "H")).sum()

    def theirs(dense, b):
        return abs(jnp.linalg.solve(dense.conj().T, jnp.linalg.solve(dense, b))).sum()

    def run(f, values):
        both = jax.vmap(jax.value_and_grad(f, (0, 1)))
        return jax.jit(both)(numpy.stack([values, 2 * values]), b)

    value, (in_a, in_b) = run(ours, A.values)
    wanted, (in_dense, in_dense_b) = run(theirs, dense)
    assert_same((value, in_b), (wanted, in_dense_b), 1e-11)
    assert_same(in_a[:, : matrix.nnz], in_dense[:, *coords], 1e-11)
    assert not in_a[:, matrix.nnz :].any()


def test_one_program_solves_with_any_pattern(x64, compiles):
    matrices = [MATRICES[name] for name in ("a saddle", "permuted", "unsymmetric pattern")]
    dynamic, b = [D(matrix, capacity=512) for matrix in matrices], numpy.ones(SIZE)
    solve = jax.jit(lambda A: (np.linalg.solve(A.T, b), np.linalg.slogdet(A.T)))
    solve(dynamic[0])
    compiles.clear()
    results = [solve(A) for A in dynamic]
    assert not compiles
    for matrix, (x, found) in zip(matrices, results, strict=True):
        assert backward_error(matrix.T, x, b) < 50
        assert_same(found, numpy.linalg.slogdet(matrix.toarray()), 1e-12)
    batch = np.sparse.batch(dynamic).mT
    together = jax.jit(lambda A: (np.linalg.solve(A, b), np.linalg.slogdet(A)))(batch)
    assert_same(together, jax.tree.map(lambda *xs: numpy.stack(xs), *results), 1e-12)


def test_refactor_reuses_the_ordering(splu_calls):
    matrix, b = narrow(poisson(11)), numpy.ones(121, "float32")
    solver = factorize(matrix)
    x = solver(b)
    assert_same(solver.refactor(2 * matrix.data)(b), x / 2)
    assert_same(solver.refactor(4 * matrix)(b), x / 4)
    assert_same(solver(b), x, 0)
    assert splu_calls == ["MMD_AT_PLUS_A", "NATURAL", "NATURAL"]


@either_type
def test_a_program_outlives_a_solver_that_it_made(splu_calls, kind):
    matrix = poisson(5) * (1 + (kind is D))  # the other case's factors may still be alive
    A, b = kind(narrow(matrix)), numpy.ones(25, "float32")

    def march(b):
        solver = factorize(A)
        return jax.lax.fori_loop(0, 3, lambda _, x: solver(x), b)

    program = jax.jit(march).lower(b).compile()
    gc.collect()
    assert backward_error(matrix @ matrix @ matrix, program(b), b) < 4
    assert len(splu_calls) == 1


def test_factors_are_freed_by_the_thread_that_made_them(monkeypatch):
    """SciPy leaks them otherwise."""
    seen, freed = [], threading.Event()

    class Made:
        shape, nnz, perm_r, perm_c = (1, 1), 1, numpy.zeros(1), numpy.zeros(1)

        def __init__(self, matrix):
            seen.append(threading.get_ident())

        def __del__(self):
            seen.append(threading.get_ident())
            freed.set()

    monkeypatch.setattr(scipy.sparse.linalg, "splu", Made)
    held = [superlu.Splu(None)]
    threading.Thread(target=held.clear).start()
    assert freed.wait(30) and seen[0] == seen[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: factorize(A[:2]), r"factorize takes a square matrix, not the shape \(2, 3\)"),
        (lambda A: factorize(A, "spd"), "assume_a must be 'gen', 'sym' or 'pos', not 'spd'"),
        (lambda A: factorize(A, method="lu"), "method must be one of .*superlu.*not 'lu'"),
        (lambda A: factorize(A).solve(np.ones(3), "X"), "trans must be 'N', 'T' or 'H'"),
        (lambda A: factorize(A).refactor(np.ones(4)), "refactor takes 3 values"),
        (lambda A: factorize(A).refactor(A[::-1]), "another pattern.*np.sparse.factorize"),
        (lambda A: factorize(D(A)).refactor(A[:2, :2]), "another shape.*np.sparse.factorize"),
        (lambda A: factorize(A)(np.ones(4)), r"Solver.solve: .* length 3, not the shape \(4,\)"),
        (lambda A: np.linalg.slogdet(A[:2]), "slogdet.* must have shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.sparse.eye(3))


def test_solvers_of_earlier_releases():
    A, b = S(narrow(MATRICES["unsymmetric pattern"])), numpy.ones(SIZE, "float32")
    solver = factorize(A)
    assert_identical(jax.tree.leaves(solver)[:1], jax.tree.leaves(A))
    doubled = jax.tree.map(lambda leaf: 2 * leaf, solver)
    assert_same(doubled(b), solver(b) / 2)
    # Solver(A, None), and Solver(A, np.linalg.solve) as the default pickling wrote it.
    matrix, program = (pickle.dumps(x, 0)[:-1] for x in (A, np.linalg.solve))
    name = b"cjnpdispatch.sparse\nSolver\n"
    called = name + b"(" + matrix + b"NtR."
    filled = name + b")\x81(V_matrix\n" + matrix + b"V_program\n" + program + b"db."
    with pytest.warns(UserWarning, match="solves directly"):
        with_function = pickle.loads(name + b"(" + matrix + program + b"tR.")
    with pytest.raises(TypeError, match="program"):
        np.sparse.Solver(A, program=np.linalg.solve)
    for loaded in *map(pickle.loads, (called, filled)), with_function:
        assert_same((loaded(b), loaded.solve(b, "T")), (solver(b), solver.solve(b, "T")))
        assert_same(loaded.slogdet(), solver.slogdet())


@either_type
def test_slogdet_and_its_gradient(x64, kind):
    """One pattern holds all the matrices, so that one program serves."""
    full = kind(sum(abs(matrix) for matrix in MATRICES.values()))
    coords = tuple(numpy.minimum(c, SIZE - 1) for c in full.coords)
    used = numpy.asarray(full.values) != 0

    @jax.jit
    def slogdet(values):
        return jax.value_and_grad(
            lambda v: tuple(np.linalg.slogdet(full.with_values(v)))[::-1], has_aux=True
        )(values)

    for matrix in MATRICES.values():
        dense = matrix.toarray()
        (size, sign), slopes = slogdet(dense[coords])
        assert_same((sign, size), numpy.linalg.slogdet(dense), 1e-11)
        assert_same(slopes, numpy.linalg.inv(dense).T[coords] * used, 1e-9)


@pytest.mark.parametrize("name", MATRICES)
def test_selected_inverses_from_a_matrix_s_own_ordering(x64, name):
    A = S(MATRICES[name])
    for scale in 1, 2:  # the second reuses the ordering
        values, dense = scale * numpy.asarray(A.values), scale * MATRICES[name].toarray()
        found = keeping.find(A._pattern, values, factors.Settings())
        weights = found.inverse_at(*map(numpy.asarray, A.coords[::-1]))
        assert_same(weights, numpy.linalg.inv(dense).T[A.coords], 1e-9)
        sign, size = found.slogdet()
        numpy.testing.assert_allclose([sign, size], numpy.linalg.slogdet(dense), 1e-11)


@either_type
def test_higher_derivatives_of_a_complex_determinant(x64, kind):
    matrix = MATRICES["complex"] / 3
    A, dense = kind(matrix), matrix.toarray()
    values = numpy.asarray(A.values)

    def f(t):
        return np.linalg.det(A.with_values(values + t * values**2))

    found = jax.jit(lambda t: jax.jvp(lambda t: jax.jvp(f, (t,), (1.0,)), (t,), (1.0,)))(0.0)
    ratio = numpy.linalg.solve(dense, dense**2)
    first, second = ratio.trace(), ratio.trace() ** 2 - (ratio @ ratio).trace()
    wanted = numpy.linalg.det(dense) * numpy.array([[1, first], [first, second]])
    numpy.testing.assert_allclose(found, wanted, 1e-10)


def test_determinants_of_a_batch_of_integers():
    dense = band(0.0, 1, 2).toarray()[::-1].astype("int32")
    dense[0] *= -3
    both = numpy.stack([dense, -dense.T])
    assert_same(np.linalg.det(np.sparse.batch([*map(S, both)])), numpy.float32([-3, 3]))


def test_a_small_singular_determinant_has_its_gradient():
    dense = numpy.float32([[1, 0, 0, 0], [0, 3, 0, 0], [0, 0, 1, 2], [0, 0, 2, 4]])
    A = S(dense)
    assert_same(jax.jit(jax.grad(np.linalg.det))(A).values, numpy.float32([0, 0, 12, -6, -6, 3]))


def test_a_large_determinant_needs_no_dense_array():
    size = 20_000
    A = np.sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], (size, size), "float32")
    value, slope = jax.jit(jax.value_and_grad(lambda t: np.linalg.slogdet(A * t)[1]))(1.0)
    numpy.testing.assert_allclose(
        [value, slope], [size * numpy.log(2) + numpy.log(4 / 3), size], 1e-5
    )
    with pytest.raises(np.DensifyError, match=r"slogdet.*export.*densify_limit"):
        jax.export.export(jax.jit(np.linalg.slogdet))(A)


def test_an_exported_determinant_is_dense():
    A = S(narrow(poisson()))
    f = jax.jit(jax.value_and_grad(lambda v: np.linalg.slogdet(A.with_values(v))[1]))
    assert_same(jax.export.export(f)(A.values).call(A.values), f(A.values))


@pytest.mark.parametrize(
    ("absent", "name", "kind", "word"),
    [
        *[([], "unsymmetric values", "Pardiso", "Pardiso")] * HAS_PARDISO,
        pytest.param([], "hermitian", "Cholmod", "CHOLMOD", marks=NEEDS_CHOLMOD),
        pytest.param(["pypardiso"], "definite", "Cholmod", "CHOLMOD", marks=NEEDS_CHOLMOD),
        pytest.param(
            ["pypardiso"], "indefinite", "Symmetric", "else by SuperLU", marks=NEEDS_CHOLMOD
        ),
        (["pypardiso", "cvxopt"], "definite", "Symmetric", ": by SuperLU"),
    ],
)
def test_the_default_is_the_best_that_is_installed(
    x64, on_the_host, monkeypatch, absent, name, kind, word
):
    A, b = S(MATRICES[name]), numpy.ones(SIZE)
    assert ": by SuperLU" in np.explain(np.linalg.solve, A, b)  # it is small
    monkeypatch.setattr(factors, "_LEAST_FOR_A_PACKAGE", 1)
    for package in absent:
        monkeypatch.setitem(sys.modules, package, None)
    solver = factorize(7 * A)
    assert factoriser_of(solver) == kind and word in np.explain(np.linalg.solve, A, b)
    assert backward_error(7 * MATRICES[name], solver(b), b) < 50


def test_single_precision_entries_are_exact():
    size = 10_000
    A = np.sparse.diags([-1, 2, -1], [-1, 0, 1], (size, size)).astype("float32")
    exact = numpy.arange(1, size + 1) * numpy.arange(size, 0, -1) / 2
    for solve in np.linalg.solve, jax.jit(np.linalg.solve):
        numpy.testing.assert_allclose(solve(A, np.ones(size, "float32")), exact, 1e-6)


@pytest.mark.parametrize("name", ["a path's Laplacian", "a shift", "rank two short"])
def test_the_gradient_of_a_large_singular_determinant(x64, name):
    path = singular_matrices()[0].astype(float)
    dense = {
        "a path's Laplacian": path,
        "a shift": numpy.eye(SIZE, k=1),
        "rank two short": numpy.diag(numpy.arange(SIZE) > 1.0) * 1.0,
    }[name]
    change = numpy.eye(SIZE) + 3 * numpy.eye(SIZE, k=1 - SIZE)
    u, s, vh = numpy.linalg.svd(dense)
    adjugate = numpy.linalg.det(u @ vh) * s[:-1].prod() * numpy.outer(vh[-1], u[:, -1])
    slope = jax.grad(lambda t: np.linalg.det(S(dense) + t * S(change)))(0.0)
    numpy.testing.assert_allclose(slope, (adjugate @ change).trace(), 1e-8, 1e-8)


@pytest.mark.parametrize(
    "f",
    [
        lambda A, t: np.linalg.slogdet(A * t)[1],
        lambda A, t: jax.grad(lambda t: np.scipy.sparse.linalg.spsolve(A * t, np.ones(SIZE)).sum())(
            t
        ),
        lambda A, t: jax.grad(lambda t: np.linalg.det(A * t))(t),
    ],
)
def test_an_eager_loop_compiles_nothing_and_keeps_few_factors(f, compiles):
    A = S(narrow(poisson()) / 4)
    for t in range(40):  # past the call at which a product is compiled
        f(A, 1.0 + t / 99)
    compiles.clear()
    gc.collect()
    before = sum(isinstance(x, factors.Factors) for x in gc.get_objects())
    for t in range(10):
        jax.block_until_ready(f(A, 2.0 + t / 99))
    gc.collect()
    assert not compiles
    assert sum(isinstance(x, factors.Factors) for x in gc.get_objects()) <= before


def test_a_script_that_ends_with_many_solvers_alive():
    script = """if True:
        import jnpdispatch as np
        matrices = [np.sparse.diags([-1.0, 3 + i, -1], [-1, 0, 1], (50, 50)) for i in range(200)]
        solvers = list(map(np.sparse.factorize, matrices))
        print("done")
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
