"""No solver reports a false success, and no finite gradient is wrong, on seeded hard problems.

The oracle is dense NumPy in double precision, on the very numbers that the solver gets.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy
import pytest

from jnpdispatch.scipy.sparse import linalg
from tests.solvers.problems import SQUARE, error, unitary

N, RTOL = 24, 1e-5
DTYPES = [
    "float32",
    *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("float64", "complex64")),
]
SCALES = [(1, 1), (1e-20, 1e-20), (1e20, 1e20), (1e-20, 1), (1, 1e20), (1e20, 1)]
KINDS = ["definite", "indefinite", "general", "singular"]
# The other names run the same loops on JAX values.
LOOPS = ["cg", "minres", "bicg", "bicgstab", "gmres", "lgmres"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's, as it diverges


@pytest.fixture(params=DTYPES)
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield numpy.dtype(request.param)


def problems(dtype, rows=N, columns=N):
    """A matrix, two vectors, its condition number, and what kind it is."""
    rng, is_complex, size = numpy.random.default_rng(0), dtype.kind == "c", min(rows, columns)
    conditions = [10, 1e3, 1e5, 1e9] if dtype.itemsize == 8 and not is_complex else [10, 1e3, 1e5]
    cases = itertools.product(KINDS, conditions, range(2))
    for (kind, condition, _), (gain, scale) in zip(cases, itertools.cycle(SCALES + SCALES[:1])):
        u, v = unitary(rng, rows, is_complex), unitary(rng, columns, is_complex)
        values = numpy.geomspace(1, 1 / condition, size)
        values *= rng.choice([-1, 1], size) if kind == "indefinite" else 1
        a = (
            u[:, :size]
            * values
            @ (u if rows == columns and kind != "general" else v)[:, :size].conj().T
        )
        if kind == "singular":  # exactly, also after rounding
            a[1], a[:, 1] = 0, 0
        b, weights = (unitary(rng, n, is_complex)[0] for n in (rows, columns))
        yield *(x.astype(dtype) for x in (gain * a, scale * b, scale * weights)), condition, kind


def wide(*arrays):
    return [numpy.asarray(x).astype(complex) for x in arrays]


def is_honest(a, b, x, rtol):
    """It meets the tolerance, or a few roundings of x account for its residual."""
    eps, (a, b, x) = numpy.finfo(x.dtype).eps, wide(a, b, x)
    rounding = 16 * eps * numpy.linalg.norm(abs(a) @ abs(x))
    residual, size = numpy.linalg.norm(a @ x - b), numpy.linalg.norm(b)
    return residual <= rtol * size + min(rounding, size / 2)


def suits_scipy(a, b):
    """Its routines compare some sizes with the precision itself, and may fail beyond this."""
    return all(1e-9 < abs(x).max() < 1e9 for x in (a, b))


def suits(name, kind):
    return kind != "singular" and kind in {"cg": KINDS[:1], "minres": KINDS[:2]}.get(
        name, KINDS[:1]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LOOPS)
def test_square_systems_in_a_program(name, dtype):
    @jax.jit
    def run(a, b, weights, t):
        (x, info), pull = jax.vjp(lambda t, b: getattr(linalg, name)(t * a, b, rtol=RTOL), t, b)
        return x, info, pull((weights, numpy.zeros((), jax.dtypes.float0)))

    eps = numpy.finfo(dtype).eps
    for a, b, weights, condition, kind in problems(dtype):
        x, info, (in_t, in_b) = run(a, b, weights, jnp.ones(N, dtype))
        case = kind, condition, abs(a).max(), abs(b).max()
        assert info != 0 or is_honest(a, b, x, RTOL), case
        if kind == "singular":
            assert info > 0 and not numpy.isfinite(in_b).any(), case
            continue
        exact, adjoint = (numpy.linalg.solve(*wide(m, v)) for m, v in ((a, b), (a.T, weights)))
        allowed = min(2 * condition * (RTOL + 16 * eps), 0.05)
        # The gradient in t goes through an outer product, which may not fit the dtype.
        fits = 1e-30 < abs(adjoint).max() * abs(exact).max() < 1e30
        for found, wanted in [(in_b, adjoint), (in_t, -(adjoint @ wide(a)[0]) * exact)][: 1 + fits]:
            is_finite = numpy.isfinite(found).all()
            assert not is_finite or error(found, wanted) < allowed, case
            assert is_finite or not (suits(name, kind) and condition <= 1e3), case
        assert info == 0 or not (suits(name, kind) and condition <= 1e3), case


@pytest.mark.parametrize("name", SQUARE)
def test_square_systems_in_scipy(name):
    with jax.enable_x64(True):
        for a, b, _, condition, kind in problems(numpy.dtype(float)):
            x, info = getattr(linalg, name)(a, b, rtol=RTOL, maxiter=24 if "gmres" in name else 240)
            case = kind, condition, abs(a).max(), abs(b).max()
            assert info != 0 or (is_honest(a, b, x, RTOL) and kind != "singular"), case
            assert info == 0 or not (
                kind == "definite" and condition == 10 and suits_scipy(a, b)
            ), case


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(N, 16), (16, N), (N, N)], ids=str)
@pytest.mark.parametrize("name", ["lsqr", "lsmr"])
def test_least_squares(name, shape, dtype):
    def solve(a, b):
        return getattr(linalg, name)(a, b, 0.0, 1e-6, 1e-6, 1e12, 2000)[:2]

    @jax.jit
    def run(a, b, weights):
        (x, istop), pull = jax.vjp(lambda b: solve(a, b), b)
        return x, istop, pull((weights, numpy.zeros((), jax.dtypes.float0)))[0]

    eps = numpy.finfo(dtype).eps
    for a, b, weights, condition, kind in problems(dtype, *shape):
        *found, in_b = run(a, b, weights)
        case, (m, v) = (kind, condition, abs(a).max(), abs(b).max()), wide(a, b)
        for (x, istop), must_solve in (found, True), (solve(a, b), suits_scipy(a, b)):
            x = x.astype(dtype)  # SciPy's is wider than its products are
            r, of_a = v - m @ wide(x)[0], numpy.linalg.norm(m, 2)
            noise = 100 * eps * of_a * (of_a * numpy.linalg.norm(wide(x)) + numpy.linalg.norm(v))
            is_least = (
                numpy.linalg.norm(m.conj().T @ r) <= 3e-5 * of_a * numpy.linalg.norm(r) + noise
            )
            assert istop in (3, 7) or (is_honest(a, b, x, 1e-6) if istop in (1, 4) else is_least), (
                case
            )
            assert istop in (1, 2, 4, 5) or condition > 1e3 or not must_solve, case
        values = numpy.linalg.svd(m, compute_uv=False)
        condition = values[0] / values[values > 1e-13 * values[0]][-1]
        wanted = numpy.linalg.pinv(m.T, 1e-13) @ weights
        allowed = min(2 * condition * (1e-6 + 16 * eps), 0.05)
        assert error(in_b, wanted) < allowed if numpy.isfinite(in_b).all() else condition > 2e3, (
            case
        )


@pytest.mark.parametrize("options", [{"which": "LM"}, {"which": "SA"}, {"sigma": 0}], ids=str)
def test_hermitian_eigenvalues(options, dtype):
    run = jax.jit(lambda a: linalg.eigsh(a, 3, ncv=12, **options))
    for a, *_, condition, kind in problems(dtype):
        w, v = run(a)
        case = kind, condition, abs(a).max()
        if kind == "general":
            assert numpy.isnan(w).all(), case
            continue
        values = numpy.linalg.eigvalsh(*wide(a))
        keys = {"LM": -abs(values), "SA": values}.get(options.get("which"), abs(values))
        if numpy.isnan(w).any():
            assert options == {"which": "SA"} and condition > 1e3, case
            continue
        tolerance = 200 * numpy.finfo(dtype).eps
        assert (
            abs(w - numpy.sort(values[keys.argsort()[:3]])).max() < tolerance * abs(values).max()
        ), case
        assert error(v.conj().T @ v, numpy.eye(3)) < tolerance, case


@pytest.mark.parametrize("shape", [(N, 16), (16, N)], ids=str)
def test_singular_values(shape, dtype):
    run = jax.jit(lambda a: linalg.svds(a, 9))
    for a, *_, condition, kind in problems(dtype, *shape):
        for u, s, vh in run(a), linalg.svds(jnp.asarray(a), 9):
            values, case = (
                numpy.linalg.svd(*wide(a), compute_uv=False),
                (kind, condition, abs(a).max()),
            )
            assert abs(s / values[8::-1] - 1).max() < 1e-3, case
            assert error(wide(a)[0] @ vh.conj().T, u * s) < 1e-4, case
