"""The routes of solve, inv and slogdet, against the dense matrix."""

import functools
import io
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.scipy.sparse.linalg import eigsh, expm_multiply
from tests.helpers import slow
from tests.solvers.expressions import DENSE, LAZY, NAMES, Values, expression, gram, square_matrices

pytestmark = pytest.mark.usefixtures("never_densify")
L, solve, slogdet = np.lazy, np.linalg.solve, np.linalg.slogdet


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def close(found, expected, tolerance=1e-9):
    found, expected = numpy.asarray(found), numpy.asarray(expected)
    assert found.shape == expected.shape and numpy.isfinite(expected).all()
    assert abs(found - expected).max() <= tolerance * max(abs(expected).max(), 1e-300)


def parameters(seed, dtype):
    real, imaginary = numpy.random.default_rng(seed).uniform(-1, 1, (2, Values.SIZE))
    return (real + 1j * imaginary if numpy.dtype(dtype).kind == "c" else real).astype(dtype)


def route_of(a, f=solve):
    return str(np.explain(f, a, *[numpy.ones(a.shape[0], "float32")] * (f is solve)))


def results(make, library, has_gradient=True):
    """Products, solves and the determinant, and the gradient of a mixture of them."""

    def run(vector):
        a = make(library, vector)
        b = numpy.cos(numpy.arange(2 * a.shape[0])).reshape(-1, 2).astype(vector.real.dtype)
        if library is LAZY:
            a = L.aslinear(a, a.shape[0], a.shape[0])
        with np.options(densify="allow"):
            sign, log = slogdet(a)
        found = [a @ b, a.conj().T @ b[:, 0], solve(a, b[:, 0]), sign, 1 + abs(log)]
        return sum(
            (x * numpy.sin(1 + numpy.arange(x.size)).reshape(x.shape)).sum().real for x in found
        ), found

    return jax.jit(jax.grad(run, has_aux=True) if has_gradient else lambda x: run(x)[1])


def compare(make, vector, tolerance=1e-9, has_gradient=True):
    found, expected = (results(make, x, has_gradient)(vector) for x in (LAZY, DENSE))
    jax.tree.map(functools.partial(close, tolerance=tolerance), found, expected)


def named(name, grid):
    return lambda library, vector: square_matrices(library, Values(vector), grid)[name]()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("grid", "dtype"), [((3, 4), "float64"), slow((4, 5), "complex128")])
def test_each_route_gives_the_dense_values_and_gradients(name, grid, dtype, x64):
    vector, make = parameters(0, dtype), named(name, grid)
    a = make(LAZY, vector)
    assert name.partition(",")[0] in route_of(a)
    assert ("no route" in route_of(a, slogdet)) == name.startswith("checked loop")
    compare(make, vector)


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, len(NAMES)))])
def test_random_expressions(seed, x64):
    vector = parameters(seed, ["float64", "complex128"][seed % 2])
    compare(functools.partial(expression, seed=seed), vector, 1e-8, has_gradient=seed % 3 == 0)


DIRECT = [name for name in NAMES if not name.startswith("checked loop")]


@pytest.mark.parametrize(
    "name", [x if x in ("FFT", "eigenvectors", "blocks in turn") else slow(x) for x in NAMES]
)
def test_an_inverse_is_a_map_that_can_be_kept(name, x64):
    vector, make = parameters(1, "float64"), named(name, (3, 4))
    a, dense = make(LAZY, vector), numpy.asarray(make(DENSE, vector))
    inverse, expected = np.linalg.inv(a), numpy.linalg.inv(dense)
    np.save(file := io.BytesIO(), inverse)
    for kept in np.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(inverse)):
        assert (kept.input_shape, kept.output_shape) == (a.output_shape, a.input_shape)
        close(np.to_dense(kept), expected)
    close(np.to_dense(inverse.H), expected.conj().T)
    close(np.to_dense(L.inv(inverse)), dense)
    if name in DIRECT:
        close(slogdet(inverse), numpy.linalg.slogdet(expected))


@pytest.mark.quick
@pytest.mark.parametrize(
    "name", [x if x in ("cosine transform", "eigenvectors, of a sum") else slow(x) for x in DIRECT]
)
def test_batches_loops_and_second_derivatives(name, x64):
    vectors, make = numpy.stack([parameters(i, "float64") for i in (2, 3)]), named(name, (2, 3))
    b = numpy.arange(6.0)

    def by(library, inv):
        inverses = jax.vmap(lambda v: inv(make(library, v)))(vectors)
        scanned = jax.lax.scan(lambda x, inverse: (inverse @ x, x), b + 0j, inverses)[0]
        logs = jax.vmap(lambda v: slogdet(make(library, v))[1])(vectors)
        along = lambda t: abs(solve(make(library, vectors[0] + t * vectors[1]), b))[0]  # noqa: E731
        return scanned, logs, jax.hessian(along)(0.1)

    found, expected = (
        jax.jit(functools.partial(by, *x))() for x in [(LAZY, L.inv), (DENSE, jnp.linalg.inv)]
    )
    jax.tree.map(close, found, expected)


@pytest.mark.parametrize("name", [x if x in ("FFT", "eigenvectors") else slow(x) for x in NAMES])
def test_float32_at_any_scale(name):
    vector, make = parameters(4, "float32"), named(name, (4, 3))
    b, dense = numpy.cos(numpy.arange(12.0)), numpy.asarray(make(DENSE, vector), "complex128")

    @jax.jit
    def run(scale):
        a = L.aslinear(make(LAZY, vector), 12, 12)
        return jax.value_and_grad(lambda s: solve(s * scale * a, b).real.sum() * scale)(1.0)

    expected = numpy.linalg.solve(dense, b).real.sum()
    for scale in 1e-20, 1.0, 1e20:
        close(run(scale), [expected, -expected], 1e-4)


def test_the_fft_is_real_where_all_is_real_and_is_set_up_once(rng):
    H, D = L.convolve(rng.random((9, 9)), (16, 16), "wrap"), L.diff((16, 16), wrap=True)
    a, y = H.T @ H + 0.1 * D.T @ D, np.ones((16, 16))
    assert "the real FFT" in route_of(a) and "the FFT" in route_of(1j * a)
    program = jax.jit(np.matmul).lower(L.inv(a), y).as_text()
    assert [program.count(f"type = {kind},") for kind in ("RFFT", "IRFFT", "FFT")] == [1, 1, 0]


def test_a_sparse_inverse_factorises_once(monkeypatch, rng):
    """On the host. The kernel's factors are among its leaves."""
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **k: calls.append(1) or splu(*a, **k)
    )
    dense = [numpy.triu(numpy.tril(rng.random((9, 9)), 1), -1) + 3 * numpy.eye(9) for _ in "ab"]
    with np.options(native=False):
        inverses = [L.inv(np.sparse.asarray(x)) for x in dense]
        for b in rng.random((3, 9)):
            for inverse, matrix in zip(inverses, dense, strict=True):
                close(inverse @ b, numpy.linalg.solve(matrix, b), 1e-5)
    assert len(calls) == 2


def test_several_channels_share_the_fft(rng, x64):
    def make(library, vector):
        d = library.diff((3, 4), wrap=True)
        return d @ library.convolve(
            vector[:6].reshape(2, 3), (3, 4), "wrap"
        ) @ d.T + 30 * library.eye(24)

    vector = parameters(0, "float64")
    assert "real FFT" in route_of(make(LAZY, vector))
    compare(make, vector)


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (4,), (5,), (6,), (7,), (8,), (3, 2), (3, 5)])
def test_the_determinant_of_the_fft(shape, x64):
    close(slogdet(L.fft(shape)), numpy.linalg.slogdet(DENSE.fft(shape)))


def test_gradients_are_finite_at_repeated_eigenvalues(x64):
    def make(library, vector):
        draw = Values(vector)
        a, b = numpy.eye(3) + draw(3, 3), 2 * numpy.eye(4) + draw(4, 4)
        return library.kron(a, b) + (1 + draw()) * library.eye(12)

    compare(make, numpy.zeros(30))


def test_a_defective_factor_has_a_determinant_and_no_wrong_slope():
    jordan = numpy.eye(5, dtype="float32") + numpy.eye(5, k=1, dtype="float32")
    log, slope = jax.value_and_grad(lambda a: slogdet(L.kronsum(a, 2 * a))[1])(jordan)
    close(log, 25 * numpy.log(3), 1e-5)
    assert numpy.isnan(slope).all()
    with pytest.raises(np.DispatchError, match="kronsum has no second derivative"):
        jax.hessian(lambda t: slogdet(L.kronsum(jordan, jordan) + t * L.eye(25))[1])(1.0)


@pytest.mark.parametrize("assume_a", ["her", "pos"])
def test_a_wrong_assumption_gives_no_wrong_value(assume_a, rng, x64):
    skew = 3 * numpy.eye(4, k=1) - 3 * numpy.eye(4, k=-1) + numpy.diag([0.5, 0.0, -1.0, 0.0])
    wrong, b = L.aslinear(skew, assume_a=assume_a), rng.random(16)
    a, dense = L.kron(wrong, wrong) + L.eye(16), numpy.kron(skew, skew) + numpy.eye(16)
    close(solve(a, b), numpy.linalg.solve(dense, b))
    close(slogdet(a), numpy.linalg.slogdet(dense))


def test_a_singular_system_has_no_finite_solution():
    b, second = np.arange(30.0).reshape(5, 6) + 1, lambda n: gram(L.diff(n, 0))
    box = L.convolve(np.ones((1, 3)) / 3, (5, 6), "wrap")
    for a in gram(L.diff((5, 6))), gram(L.diff((5, 6), wrap=True)), box, L.diag(b - 1):
        assert not np.isfinite(solve(a, b)).all()
        assert tuple(slogdet(a)) == (0, -numpy.inf)
    assert np.isnan(solve(L.kronsum(second(5), second(6)), b)).all()


def test_an_update_may_make_a_singular_matrix_regular(x64):
    def make(library, size):
        mean = numpy.full(size, size**-0.5)[:, None]
        return gram(library.diff((size // 20, 20))) + library.low_rank(mean, mean)

    small, large, b = make(LAZY, 60), make(LAZY, 600), numpy.arange(600.0)
    assert "Woodbury's identity and the cosine" in route_of(large)
    close(solve(large, b), numpy.linalg.solve(make(DENSE, 600), b))
    close(slogdet(small), numpy.linalg.slogdet(make(DENSE, 60)))
    close(slogdet(large), numpy.linalg.slogdet(make(DENSE, 600)))
    assert numpy.isnan(slogdet(make(LAZY, 2060))[1])  # the lemma needs the rest to be regular


def test_the_determinant_lemma(rng, x64):
    def log(library, d, u):
        return slogdet(library.diag(d) + library.low_rank(u, u[::-1]))[1]

    given = 1 + rng.random(600), rng.normal(size=(600, 3))
    found, expected = (jax.value_and_grad(log, (1, 2))(x, *given) for x in (LAZY, DENSE))
    jax.tree.map(close, found, expected)


def test_woodbury_stays_accurate_beside_a_tiny_diagonal(rng):
    d, u = numpy.r_[1e-7, 1e-6, numpy.ones(38)], rng.normal(size=(40, 3))
    b, dense = rng.random(40), numpy.diag(d) + u @ u.T
    close(solve(L.diag(d) + L.low_rank(u, u), b), numpy.linalg.solve(dense, b), 1e-3)


def test_a_float32_map_solves_a_float64_or_complex_system_in_that_precision(x64):
    draw, b = Values(parameters(0, "float32")), numpy.exp(1j * numpy.arange(12.0))
    kernel, factor, d = draw.kernel(2, 2), draw.regular(3).astype("float32"), draw(4)
    for a, dense in [
        (L.convolve(kernel, (3, 4), "wrap"), DENSE.convolve(kernel.astype(float), (3, 4), "wrap")),
        (L.kron(factor, L.diag(d)), numpy.kron(factor.astype(float), numpy.diag(d))),
    ]:
        assert a.dtype == "float32"
        close(solve(a, b), numpy.linalg.solve(dense, b))


@pytest.mark.parametrize(
    "name",
    ["FFT, along one axis", "cosine transform", "eigenvectors", "eigenvectors, not Hermitian"],
)
def test_closed_forms(name, x64):
    vector, make, b = parameters(5, "float64"), named(name, (3, 4)), numpy.arange(12.0)
    a, dense = make(LAZY, vector), numpy.asarray(make(DENSE, vector))
    close(np.diagonal(a), dense.diagonal())
    close(np.trace(a), dense.trace())
    close(np.linalg.eigvalsh(a), numpy.linalg.eigvalsh((dense + dense.T) / 2))
    close(expm_multiply(-a, b), scipy.linalg.expm(-dense) @ b)


def test_closed_forms_need_no_matrix_and_no_steps():
    a, spike = gram(L.diff((300, 300), wrap=True)), np.zeros((300, 300)).at[0, 0].set(9e4)
    close(jax.jit(lambda t: expm_multiply(-t * a, spike))(1e7), numpy.ones((300, 300)), 1e-4)
    close(np.trace(a), 4 * 9e4, 1e-5)
    second = gram(L.diff(300, 0))
    close(
        np.linalg.eigvalsh(L.kronsum(second, second))[-1], 8 * numpy.cos(numpy.pi / 600) ** 2, 1e-5
    )


def test_eigenvalues_of_a_large_product_are_right_or_nan(rng, x64):
    a, b = rng.normal(size=(2, 24, 24))
    found = np.linalg.eigvalsh(L.kron(a + a.T, b + b.T))
    close(found, numpy.linalg.eigvalsh(numpy.kron(a + a.T, b + b.T)))
    close(np.linalg.eigvalsh(L.kron(a, b)), jnp.linalg.eigvalsh(numpy.kron(a, b)))
    assert numpy.isnan(np.linalg.eigvalsh(L.kron(a, b, np.eye(4) + 1))).all()


def test_a_shift_of_eigsh_keeps_the_route(x64):
    a = gram(L.diff((6, 7)))
    found = eigsh(a, 2, sigma=0.22, return_eigenvectors=False)
    close(numpy.sort(found), numpy.linalg.eigvalsh(gram(DENSE.diff((6, 7))))[1:3])


def test_a_triangular_block_matrix_is_solved_block_by_block(rng):
    n = 300 * 300
    smooth, b = L.eye(n) + gram(L.diff((300, 300))), rng.random(2 * n + 2).astype("float32")
    corner = np.array([[0.0, 2.0], [3.0, 0.0]])
    matrix = np.BlockMatrix(
        [
            [2 * L.eye(n), None, None],
            [np.sparse.eye(n), smooth, np.ones((n, 2))],
            [None, None, corner],
        ]
    )
    assert "its diagonal blocks in turn" in route_of(matrix)
    close(matrix @ solve(matrix, b), b, 1e-5)
    sign, log = slogdet(matrix)
    close([sign, log], [-1, n * numpy.log(2) + slogdet(smooth)[1] + numpy.log(6)], 1e-5)


def test_a_types_author_can_add_a_route(scope):
    @jax.tree_util.register_pytree_node_class
    class Reversal(extend.Operators):
        """a * I + b * J, where J reverses a vector."""

        shape, dtype = (5, 5), numpy.dtype("float32")

        def __init__(self, a, b):
            self.a, self.b = a, b

        def tree_flatten(self):
            return (self.a, self.b), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    extend.container(Reversal, materialize=lambda m: m.a * jnp.eye(5) + m.b * jnp.eye(5)[::-1])
    np.matmul.register(Reversal, extend.Dense)(lambda m, x, **_: m.a * x + m.b * x[::-1])
    np.linalg.solve.register(Reversal, extend.Dense)(
        lambda m, y: (m.a * y - m.b * y[::-1]) / (m.a**2 - m.b**2)
    )
    matrix, b = Reversal(np.array(1.0), np.array(0.5)), np.arange(5.0)
    a = L.kron(np.eye(1), L.aslinear(matrix)).T @ L.eye(5), 2 * L.aslinear(matrix) + 3 * L.eye(5)
    close(solve(a[0], b), solve(np.to_dense(matrix), b), 1e-5)
    assert "the solve of Reversal" in route_of(a[0]) and "checked loop" in route_of(a[1])

    @extend.route("a sum of reversals")
    def merged(terms):
        if any(len(f) > 1 or not all(isinstance(m, Reversal) for m in f) for _, f in terms):
            return None
        a = sum(scale * (f[0].a if f else 1) for scale, f in terms)
        return Reversal(a, sum(scale * f[0].b for scale, f in terms if f))

    assert "a sum of reversals, and then the solve of Reversal" in route_of(a[1])
    close(solve(a[1], b), solve(np.to_dense(a[1]), b), 1e-5)
    with pytest.raises(extend.RegistrationError, match="already a route"):
        extend.route("a sum of reversals")(merged)
    extend.route("a sum of reversals", replace=True)(lambda terms: np.eye(2))
    with pytest.raises(
        ValueError, match=r"'a sum of reversals' gave the shape \(2, 2\) for \(5, 5\)"
    ):
        solve(a[1], b)


def test_a_factor_may_itself_multiply_by_the_fft(rng):
    kernel, b = rng.random(120).astype("float32") / 60, rng.random(16).astype("float32")
    a, dense = (x.convolve(kernel, (4,), "wrap") + 3 * x.eye(4) for x in (LAZY, DENSE))
    close(solve(L.kronsum(a, a.T), b), solve(DENSE.kronsum(dense, dense.T), b), 1e-5)


def test_a_large_float32_poisson_problem_is_solved_accurately(rng, n=300):
    line, b = np.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n)), rng.random((n, n))
    w = 2 - 2 * numpy.cos(numpy.pi * numpy.arange(1, n + 1) / (n + 1))
    expected = scipy.fft.idstn(scipy.fft.dstn(b, 1) / (w[:, None] + w), 1)
    close(solve(L.kronsum(line, line), b.astype("float32")), expected, 1e-3)


def test_sums_and_products_of_identities_are_identities():
    eye, blur = L.eye(400), L.convolve(np.ones((3, 3)) / 9, (20, 20), "wrap")
    for found, scale in (2 * eye + 3 * eye, 5), (eye - 4 * eye, -3), (2 * eye.T @ (3 * eye), 6):
        assert "real FFT" in route_of(blur + found)
        close(np.to_dense(found), scale * numpy.eye(400))


def test_det_of_a_large_map_and_its_slope_at_a_small_singular_one():
    close(np.linalg.det(L.kron(-L.eye(99), 1.01 * np.eye(3))), -(1.01**297), 1e-4)
    close(
        jax.grad(lambda d: np.linalg.det(L.diag(d)))(np.array([2.0, 3, 4, 0])), [0, 0, 0, 24], 1e-5
    )
