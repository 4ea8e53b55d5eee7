import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse import linalg
from tests.scipy_sparse.systems import (
    FORMS,
    LACKS,
    N,
    T,
    assert_close,
    assert_same_gradient,
    general,
    hermitian,
    varied,
    vector,
)
from tests.scipy_sparse.test_solvers import poisson

MASS = hermitian(seed=4) / 10


def outer(u, v):
    """Of each pair of columns, which no choice of sign or phase changes."""
    return u[:, None] * v.conj()


def dense_pairs(a, m):
    inverse = jnp.linalg.inv(jnp.linalg.cholesky(m))
    w, v = jnp.linalg.eigh(inverse @ a @ inverse.conj().T)
    return w, inverse.conj().T @ v


@pytest.mark.parametrize(
    ("form", "dtype", "has_mass", "options"),
    [
        ("csr", float, False, {"which": "SA"}),
        ("csr", float, True, {"which": "SA"}),
        ("csr", float, True, {"sigma": 0}),
        ("csr", complex, False, {"sigma": 0}),
        ("csr", complex, False, {"which": "SA"}),
        ("dynamic", float, False, {"sigma": 0}),
        ("dense", float, True, {"sigma": 0}),
        ("function", float, False, {"which": "SA"}),
    ],
)
def test_eigsh_and_its_gradient(form, dtype, has_mass, options):
    a = hermitian(dtype)

    def ours(t):
        m = FORMS[form](varied(MASS, t[::-1]), MASS) if has_mass else None
        w, v = linalg.eigsh(FORMS[form](varied(a, t), a), 3, m, **options)
        order = jnp.argsort(w)
        return w[order], outer(v, v)[..., order]

    def oracle(t):
        w, v = dense_pairs(varied(a, t), varied(MASS, t[::-1]) if has_mass else jnp.eye(N))
        return w[:3], outer(v, v)[..., :3]

    assert_close(ours(T), oracle(T))
    assert_same_gradient(ours, oracle)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["normal", "buckling", "cayley"])
def test_modes_against_differences(mode):
    a = hermitian()

    def f(t):
        m = FORMS["csr"](varied(MASS, t), MASS)
        return linalg.eigsh(FORMS["csr"](varied(a, -t), a), 2, m, sigma=5.0, mode=mode)

    differences = jax.tree.map(
        lambda x, y: (x - y) / 2e-6, *(f(jnp.asarray(T + h)) for h in (1e-6, -1e-6))
    )
    assert_close(jax.jvp(f, [T], [numpy.ones(2)])[1], differences, 1e-6)


@pytest.mark.parametrize("which", ["LM", "SM", "SA", "BE"])
def test_values_alone_keep_scipys_order_in_a_derivative(which):
    a, options = (
        hermitian() - 12 * numpy.eye(N),
        {"k": 4, "which": which, "return_eigenvectors": False},
    )
    wanted = scipy.sparse.linalg.eigsh(a, **options)
    assert_close(linalg.eigsh(sparse.csr_array(a), **options), wanted)
    assert_close(jax.jvp(lambda t: linalg.eigsh(t * a, **options), [1.0], [1.0]), (wanted, wanted))


@pytest.mark.exhaustive
def test_second_derivatives_and_batches():
    a = hermitian()

    def ours(t):
        return linalg.eigsh(FORMS["csr"](varied(a, t), a), 1, return_eigenvectors=False)[0]

    def oracle(t):
        return jnp.linalg.eigvalsh(varied(a, t))[-1]

    assert_close(*(jax.jit(jax.vmap(jax.hessian(f)))(numpy.stack([T, -T])) for f in (ours, oracle)))


def test_a_gradient_in_the_entries_is_symmetric():
    a = sparse.csr_array(hermitian())
    found = jax.grad(lambda a: (linalg.eigsh(a, 1)[1] ** 4).sum())(a)
    wanted = jax.grad(lambda a: (jnp.linalg.eigh(a)[1][:, -1] ** 4).sum())(hermitian())
    assert_close(found.toarray(), wanted * (hermitian() != 0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_x64", [True, False])
@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "SA"}])
@pytest.mark.parametrize("k", [2, 3])
def test_only_the_vectors_of_repeated_values_are_refused(k, options, is_x64):
    """The second and third values on a square are equal."""
    with jax.enable_x64(is_x64):
        a, weights = poisson(7), vector(49)

        def pairs(t):
            return linalg.eigsh(sparse.csr_array(a) + t * sparse.diags_array(weights), k, **options)

        first = jax.grad(lambda t: (found := pairs(t))[0][0] + (found[1][:, 0] ** 4).sum())(0.0)

        def oracle(t):
            w, v = numpy.linalg.eigh(a.toarray() + numpy.diag(t * weights))
            return w[0] + (v[:, 0] ** 4).sum()

        assert_close(first, (oracle(1e-6) - oracle(-1e-6)) / 2e-6, 1e-5)
        with pytest.raises(LACKS, match="its value is repeated"):
            jax.block_until_ready(jax.grad(lambda t: pairs(t)[1][:, 1] @ weights)(0.0))


def test_the_fiedler_vector_of_a_singular_laplacian():
    def laplacian(t):
        weights = 1 + t[0] * numpy.arange(N - 1) + t[1]
        steps = numpy.diff(numpy.eye(N), axis=0)
        return steps.T * weights @ steps

    assert_same_gradient(
        lambda t: (
            linalg.eigsh(FORMS["csr"](laplacian(t), laplacian(T)), 2, sigma=-1e-13)[1][:, 1] ** 2
        ),
        lambda t: jnp.linalg.eigh(laplacian(t))[1][:, 1] ** 2,
        1e-6,
    )


@pytest.mark.parametrize(
    ("form", "dtype", "options"),
    [
        ("csr", float, {"k": 3}),
        ("csr", float, {"k": 2, "which": "LI"}),
        ("csr", complex, {"k": 3, "sigma": 5 + 1j}),
        ("csr", float, {"k": 1, "M": MASS, "sigma": 3}),
        ("function", complex, {"k": 2}),
    ],
)
@pytest.mark.quick
def test_eigs_and_its_gradient(form, dtype, options):
    a, m = (
        general(dtype=dtype) + numpy.eye(N, k=1) - numpy.eye(N, k=-1),
        options.get("M", numpy.eye(N)),
    )

    def ours(t):
        return linalg.eigs(FORMS[form](varied(a, t), a), **options)[0]

    found = ours(T)
    assert_close(
        *(numpy.sort(abs(w)) for w in (found, scipy.sparse.linalg.eigs(varied(a, T), **options)[0]))
    )

    def oracle(t):
        w = jnp.linalg.eigvals(jnp.linalg.solve(m, varied(a, t)))
        return w[abs(found[:, None] - w).argmin(1)]

    assert_same_gradient(ours, oracle)


def test_eigs_refuses_what_has_no_derivative():
    a = general()
    with pytest.raises(LACKS, match="the vectors have no derivative"):
        jax.block_until_ready(jax.grad(lambda t: abs(linalg.eigs(t * a, 2)[1]).sum())(1.0))
    assert jnp.isnan(jax.jvp(lambda t: linalg.eigs(t * a, 2)[1], [1.0], [1.0])[1]).all()
    with pytest.raises(np.DispatchError, match="no second derivative"):
        jax.hessian(lambda t: abs(linalg.eigs(t * a, 2)[0]).sum())(1.0)
    jordan = numpy.diag([9.0, 9, 1, 2, 3, 4, 5]) + numpy.eye(7, k=1)
    with pytest.raises(LACKS, match="defective"):
        jax.block_until_ready(jax.grad(lambda t: abs(linalg.eigs(t * jordan, 2)[0][0]))(1.0))


@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [("csr", (N, 8), float), ("csr", (8, N), complex), ("function", (N, 8), float)],
)
def test_svds_and_its_gradient(form, shape, dtype):
    a = general(shape, dtype)

    def ours(t):
        u, s, vh = linalg.svds(FORMS[form](varied(a, t), a), 2)
        return s, outer(u, vh.conj().T)

    def oracle(t):
        u, s, vh = jnp.linalg.svd(varied(a, t), full_matrices=False)
        return s[1::-1], outer(u, vh.conj().T)[..., 1::-1]

    assert_close(ours(T), oracle(T))
    assert_same_gradient(ours, oracle)


def test_failure_to_converge():
    a, options = sparse.csr_array(poisson(20)), {"k": 3, "which": "SM", "maxiter": 1}
    for f in linalg.eigsh, linalg.eigs, linalg.svds:
        with pytest.raises(linalg.ArpackNoConvergence):
            f(a, **options)
        assert jnp.isnan(jax.jit(lambda a, f=f: f(a, **options)[1])(a)).all()
    with pytest.raises(RuntimeError, match="exactly singular"):  # as SciPy's
        linalg.eigsh(sparse.diags_array(numpy.arange(9.0)), 2, sigma=3)


def test_an_error_on_the_host_reaches_the_caller():
    def solve(t):
        return linalg.eigsh(linalg.LinearOperator((9, 9), lambda x: t * x), 2, which="XX")

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="which must be"):
        jax.block_until_ready(jax.jit(solve)(1.0))


@pytest.mark.parametrize(
    ("form", "dtype"), [("csr", float), ("dynamic", complex), ("function", float)]
)
def test_expm_multiply_and_its_gradient(form, dtype):
    a, b = -3 * general(dtype=dtype) + 18 * numpy.eye(N), general((N, 2))

    def ours(t):
        return linalg.expm_multiply(FORMS[form](varied(a, t), a), b * t[0], 0.1, 4 * t[1], 3)

    def oracle(t):
        exponential = jax.vmap(lambda time: jax.scipy.linalg.expm(time * varied(a, t)))
        return exponential(jnp.linspace(0.1, 4 * t[1], 3)) @ b * t[0]

    assert_close(ours(T), oracle(T))
    assert_same_gradient(ours, oracle)


@pytest.mark.parametrize("is_x64", [True, False])
def test_expm_multiply_takes_as_many_steps_as_each_of_a_batch_needs(is_x64):
    with jax.enable_x64(is_x64):
        a, b, times = sparse.csr_array(-poisson(9)), vector(81), jnp.array([0, 1, 15.0])
        run = jax.jit(jax.vmap(lambda t: linalg.expm_multiply(t * a, b)))
        wanted = numpy.stack([scipy.linalg.expm(-t * poisson(9).toarray()) @ b for t in (0, 1, 15)])
        assert_close(run(times), wanted, 1e-12 if is_x64 else 1e-5)
        with pytest.raises((*LACKS, ValueError), match="too large"):
            jax.block_until_ready(run(times * 1e6))


def test_expm():
    a = scipy.linalg.block_diag(general((3, 3)) + 1, 2.0) / 4
    assert_close(linalg.expm(sparse.csc_array(a)).toarray(), scipy.linalg.expm(a))
    assert_same_gradient(
        lambda t: linalg.expm(FORMS["csr"](varied(a, t), a)).toarray(),
        lambda t: jax.scipy.linalg.expm(varied(a, t)),
    )


@pytest.mark.parametrize("form", ["csr", "dynamic"])
def test_norm(form, never_densify):
    a = general((N, 7), complex)
    cases = [
        (ord, axis) for ord in (None, 1, -1, 2, numpy.inf, -numpy.inf) for axis in (None, 0, (1, 0))
    ]
    cases += [("fro", None), (0, 1), (3, -1)]

    def norms(module, x):
        return [module.norm(x, *case) for case in cases]

    wanted = norms(scipy.sparse.linalg, scipy.sparse.csr_array(a))
    assert_close(jax.jit(lambda x: norms(linalg, FORMS[form](x, a)))(a), wanted)
    assert_same_gradient(
        lambda t: [linalg.norm(FORMS[form](varied(a, t), a), ord) for ord in (None, 2)],
        lambda t: [jnp.linalg.norm(varied(a, t), ord) for ord in (None, 2)],
    )
    # Two complex rows are too few for ARPACK, which SciPy 1.17 uses for NumPy's values.
    for thin in jnp.asarray(a[:2]), a[:3], a[:2].real:
        assert_close(linalg.norm(sparse.csr_array(thin), 2), numpy.linalg.norm(thin, 2))


@pytest.mark.parametrize("power", [0, 1, 5])
def test_matrix_power(power):
    a = general() / 5
    assert_same_gradient(
        lambda t: linalg.matrix_power(FORMS["csr"](varied(a, t), a), power).toarray(),
        lambda t: jnp.linalg.matrix_power(varied(a, t), power),
    )
    for other in a, linalg.aslinearoperator(a):
        assert_close(
            linalg.matrix_power(other, power) @ vector(),
            numpy.linalg.matrix_power(a, power) @ vector(),
        )
