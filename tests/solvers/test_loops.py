"""Inputs on which a solver's own flags, thresholds or derivatives go wrong."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jax import lax

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import primitives, slow
from tests.solvers.problems import SQUARE, S, error, line, parabola

pytestmark = pytest.mark.usefixtures("never_densify")


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def any_precision(request):
    with jax.enable_x64(request.param):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["lsqr", "lsmr"])
def test_a_gradient_does_not_trust_a_stopping_flag(name, any_precision):
    A, b = sparse.diags_array([1e4, 1, 1e-2]), jnp.array([1e4, 0, 0])
    slope = jax.grad(lambda b: getattr(linalg, name)(A, b)[0].sum())(b)
    numpy.testing.assert_allclose(slope, [1e-4, 1, 100], 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "scale"), [("minres", 1e3), ("bicg", 1e-20)])
def test_a_gradient_does_not_depend_on_its_scale(name, scale, any_precision):
    slope = jax.grad(lambda b: scale * getattr(linalg, name)(S(line(50)), b)[0].sum())(jnp.ones(50))
    assert error(slope, scale * parabola(50)) < 1e-4


@pytest.mark.parametrize(
    ("name", "n"), [("minres", 200), slow("gmres", 500), ("cg", 2000), slow("lsqr", 200)]
)
def test_success_means_the_solution(name, n, any_precision):
    def solve(A, b):
        return getattr(linalg, name)(A, b, **({"iter_lim": 10**5} if name == "lsqr" else {}))[:2]

    runs = [
        jax.jit(solve)(S(line(n)), jnp.ones(n)),
        solve(sparse.csr_array(line(n)), numpy.ones(n)),
    ]
    for x, info in runs:
        assert info == (name == "lsqr") and error(x, parabola(n)) < 2e-4


@pytest.mark.exhaustive
def test_a_breakdown_is_restarted(any_precision):
    dense = line(10).toarray()
    dense[[0, -1]] = numpy.eye(10)[[0, -1]]
    b = numpy.eye(10)[0]
    x, info = linalg.bicgstab(S(dense), jnp.asarray(b))
    assert info == 0 and error(x, numpy.linalg.solve(dense, b)) < 1e-4
    assert linalg.bicgstab(dense, b)[1] == scipy.sparse.linalg.bicgstab(dense, b)[1] < 0
    slope = jax.grad(lambda b: linalg.bicgstab(S(dense), b)[0].sum())(jnp.ones(10))
    assert error(slope, numpy.linalg.solve(dense.T, numpy.ones(10))) < 1e-4
    b = numpy.random.default_rng(0).uniform(size=2000)
    x, _ = jax.jit(linalg.bicgstab)(S(line(2000)), b)
    assert error(x, scipy.sparse.linalg.spsolve(line(2000), b)) < 1e-2


@pytest.mark.parametrize("name", ["bicg", "bicgstab", "gmres"])
def test_a_skew_matrix(name, x64):
    dense = numpy.eye(8, k=1) - numpy.eye(8, k=-1)
    x, info = getattr(linalg, name)(S(dense), jnp.ones(8), maxiter=500)
    assert info == 0 and error(dense @ x, numpy.ones(8)) < 1e-5


def test_a_solve_that_is_cut_short_has_the_exact_solutions_gradient(x64):
    slope = jax.grad(lambda t: linalg.cg(t * S(line(40)), jnp.ones(40), maxiter=3)[0].sum())(1.0)
    assert error(slope, -parabola(40).sum()) < 1e-5


@pytest.mark.parametrize("name", ["cg", "gmres"])
def test_as_the_tangent_solve_of_custom_root(name):
    A = S(line(9))

    def root(tangent_solve, t):
        def newton(f, x):
            return lax.fori_loop(
                0, 20, lambda _, x: x - jnp.linalg.solve(jax.jacfwd(f)(x), f(x)), x
            )

        return lax.custom_root(
            lambda x: A @ x + x**3 - t, jnp.zeros(9), newton, tangent_solve
        ).sum()

    def ours(g, y):
        return getattr(linalg, name)(linalg.LinearOperator((9, 9), g, dtype=y.dtype), y)[0]

    def dense(g, y):
        return jnp.linalg.solve(jax.jacfwd(g)(y), y)

    found, wanted = (
        jax.grad(functools.partial(root, f))(jnp.linspace(1, 2, 9)) for f in (ours, dense)
    )
    assert error(found, wanted) < 1e-4


CALLS = {
    **{
        name: lambda A, b, name=name: getattr(linalg, name)(A, b)[0]
        for name in (*SQUARE, "lsqr", "lsmr")
    },
    "eigsh": lambda A, b: linalg.eigsh(A, 2, v0=b)[1],
    "svds": lambda A, b: linalg.svds(A, 2, v0=b)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_no_solver_calls_the_host(name):
    A = np.LinearMap(lambda x: 3 * x + jnp.roll(x, 1) + jnp.roll(x, -1), 30)
    assert "callback" not in primitives(CALLS[name], A, jnp.ones(30))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["minres", "lsmr", "eigsh", "svds"])
def test_exported_and_batched(name):
    A, b = S(line(30) + scipy.sparse.eye_array(30)), jnp.linspace(1, 2, 30)
    batched = jax.jit(jax.vmap(lambda t: CALLS[name](t * A, b)))
    scales = jnp.array([1.0, 1e-9])
    found = jax.export.export(batched)(scales).call(scales)
    wanted = CALLS[name](A.to_scipy(), numpy.asarray(b))
    units = scales if name in ("minres", "lsmr") else [1, 1]
    assert all(error(abs(x * t), abs(wanted)) < 1e-3 for x, t in zip(found, units, strict=True))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["cg", "minres", "qmr", "bicgstab", "gcrotmk"])
def test_a_solver_is_a_preconditioner(name):
    A = S(line(300) + scipy.sparse.eye_array(300) / 99)
    M = {"M1" if name == "qmr" else "M": np.sparse.factorize(A)}
    x, info = getattr(linalg, name)(A, jnp.ones(300), maxiter=3, rtol=1e-4, **M)
    assert info == 0 and error(A @ x, numpy.ones(300)) < 1e-4


def test_images_come_back_as_images():
    D = np.LinearMap(lambda u: np.blockarray([np.diff(u, axis=0), np.diff(u, axis=1)]), (4, 5))
    A, image = D.T @ D + np.lazy.eye(20), jnp.arange(20.0).reshape(4, 5) ** 2
    for x in (
        linalg.cg(A, A @ image, 0 * image)[0],
        linalg.lsmr(D, D @ image, maxiter=99)[0] + image.mean(),
    ):
        assert x.shape == (4, 5) and error(x, image) < 1e-3
    assert linalg.cg(A, image.ravel())[0].shape == (20,)
    assert linalg.expm_multiply(-A, image).shape == (4, 5)


def test_a_callback_runs_though_the_solution_is_unused():
    seen = []
    jax.jit(lambda b: linalg.cg(S(line(6)), b, callback=seen.append) and None)(jnp.ones(6))
    jax.effects_barrier()
    assert len(seen) == 3 and error(seen[-1], parabola(6)) < 1e-5


def test_a_function_that_raises_leaves_nothing_behind():
    def failing(x):
        if numpy.asarray(x).any():
            raise KeyError("the user's own")
        return x

    solve = jax.jit(lambda b: linalg.minres(linalg.LinearOperator((4, 4), failing, dtype=float), b))
    counts = []
    for _ in range(3):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the user's own"):
            jax.block_until_ready(solve(jnp.ones(4)))
        counts.append(sum(thread.name.startswith("Thread") for thread in threading.enumerate()))
    assert counts[0] == counts[-1]
    assert scipy.sparse.linalg.eigsh(line(9), 1)[0] > 3.9


def ring(n):
    steps = numpy.roll(numpy.eye(n), 1, 0)
    return -(steps + steps.T)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_repeated_eigenvalue_is_found_twice(dtype, any_precision):
    H = S(ring(30).astype(dtype))

    def lowest(e):
        return linalg.eigsh(H + np.sparse.diags(e), 3, which="SA")[0].sum()

    value, slope = jax.value_and_grad(lowest)(jnp.zeros(30))
    assert error(value, numpy.linalg.eigvalsh(ring(30))[:3].sum()) < 1e-5
    assert error(slope, numpy.full(30, 0.1)) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"which": x} for x in ("LM", "SM", "LA", "SA", "BE")] + [{"sigma": 3.1}], ids=str
)
def test_the_many_repeated_values_of_a_cube(options, x64):
    dense = scipy.sparse.kronsum(scipy.sparse.kronsum(line(6), line(6)), line(6)).toarray()
    values, which = numpy.linalg.eigvalsh(dense), options.get("which")
    wanted = {"L": values[-7:], "S": values[:7], "B": [*values[:3], *values[-4:]]}.get(
        which and which[0]
    )
    wanted = numpy.sort(values[abs(values - 3.1).argsort()[:7]]) if wanted is None else wanted
    w, v = linalg.eigsh(S(dense), 7, **options)
    assert max(error(w, wanted), error(dense @ v, v * w), error(v.T @ v, numpy.eye(7))) < 1e-11


@pytest.mark.parametrize(
    "dense", [numpy.eye(40), numpy.zeros((40, 40)), numpy.ones((40, 40)), numpy.eye(4)]
)
def test_operators_with_few_distinct_values(dense):
    w, v = linalg.eigsh(jnp.asarray(dense), 3, which="LA")
    numpy.testing.assert_allclose(w, numpy.linalg.eigvalsh(dense)[-3:], atol=1e-4)
    numpy.testing.assert_allclose(v.T @ v, numpy.eye(3), atol=1e-5)
    s = linalg.svds(jnp.asarray(dense), 3, return_singular_vectors=False)
    numpy.testing.assert_allclose(s, w, atol=1e-4)


def test_a_singular_mass_matrix(x64):
    mass = numpy.diag(numpy.arange(60) % 2 * 1.0)
    w, v = linalg.eigsh(S(line(60)), 4, S(mass), sigma=0)
    wanted = 1 / scipy.linalg.eigvalsh(mass, line(60).toarray())[:-5:-1]
    assert max(error(w, wanted), error(line(60) @ v, mass @ v * w)) < 1e-10


@pytest.mark.exhaustive
def test_shifts_of_a_singular_matrix(any_precision):
    laplacian = ring(40) + 2 * numpy.eye(40)
    lowest = jax.jit(lambda sigma: linalg.eigsh(S(laplacian), 3, sigma=sigma)[0])
    numpy.testing.assert_allclose(lowest(-1e-10), numpy.linalg.eigvalsh(laplacian)[:3], atol=1e-6)
    diagonal = np.sparse.diags(jnp.arange(9.0))

    def nearest(A):
        return linalg.eigsh(A, 3, sigma=3)[0]

    for run in nearest, jax.jit(nearest):
        numpy.testing.assert_allclose(run(diagonal), [2, 3, 4], 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [1e-10, 1e-20, 1e20])
def test_the_scale_of_a_spectrum(scale, any_precision):
    wanted, matrix = scale * numpy.linalg.eigvalsh(line(90).toarray())[-2:], scale * line(90)

    def of_operator(t):
        return linalg.svds(linalg.LinearOperator((90, 90), lambda x: t * (S(line(90)) @ x)), 2)[1]

    for found in (
        linalg.eigsh(matrix, 2)[0],
        linalg.eigsh(S(matrix), 2)[0],
        jax.jit(of_operator)(scale),
    ):
        assert error(found, wanted) < 1e-5


@pytest.mark.exhaustive
def test_complex_vectors_have_the_derivative_of_what_is_returned(x64):
    hops = numpy.exp(0.3j) * numpy.eye(9, k=1)

    def f(t):
        dense = hops + hops.conj().T + jnp.diag(t * jnp.arange(9.0) ** 2)
        return linalg.eigsh(dense, 2)[1], linalg.svds(dense[:7], 2)[0]

    f = jax.jit(f)
    differences = jax.tree.map(lambda x, y: (x - y) / 2e-6, f(0.1 + 1e-6), f(0.1 - 1e-6))
    assert max(map(error, jax.jvp(f, [0.1], [1.0])[1], differences)) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize("interval", [(50, 51), (30, 0), (-3, 2)])
def test_expm_multiply_over_any_interval(interval, x64):
    matrix, start = -1j * line(12), numpy.eye(12)[0]
    wanted = [scipy.linalg.expm(t * matrix.toarray()) @ start for t in numpy.linspace(*interval, 3)]
    assert error(linalg.expm_multiply(matrix, start, *interval, 3), wanted) < 1e-10
