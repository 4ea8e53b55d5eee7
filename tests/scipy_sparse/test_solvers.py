import pickle
import warnings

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
from tests.helpers import slow
from tests.scipy_sparse.spellings import lines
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
from tests.scipy_sparse.test_operators import in_numpy

ITERATIVE = [
    "cg",
    "bicgstab",
    "gmres",
    "minres",
    "bicg",
    "cgs",
    "qmr",
    "tfqmr",
    "lgmres",
    "gcrotmk",
]
SOLVERS = {
    **{name: lambda a, b, f=name: getattr(linalg, f)(a, b, rtol=1e-12)[0] for name in ITERATIVE},
    "lsqr": lambda a, b: linalg.lsqr(a, b, atol=1e-13, btol=1e-13, iter_lim=99)[0],
    "lsmr": lambda a, b: linalg.lsmr(a, b, atol=1e-13, btol=1e-13, maxiter=99)[0],
    "spsolve": linalg.spsolve,
    "splu": lambda a, b: linalg.splu(a).solve(b),
    "factorized": lambda a, b: linalg.factorized(a)(b),
}
SAME_LOOP = "cgs", "tfqmr", "qmr", "gcrotmk"  # as another name
SINGULAR = numpy.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 1]])


def poisson(n):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    return scipy.sparse.kronsum(line, line, "csr")


def matrix_for(name, dtype=float):
    return hermitian(dtype) if name in ("cg", "minres") else general(dtype=dtype)


@pytest.mark.parametrize(
    ("name", "form", "dtype"),
    [
        *[(slow if name in SAME_LOOP else pytest.param)(name, "csr", float) for name in SOLVERS],
        *[(name, "csr", complex) for name in ("cg", "gmres", "lsmr", "spsolve")],
        *[(name, "function", complex) for name in ("cg", "bicgstab", "qmr", "lsqr")],
        *[(name, "dynamic", float) for name in ("cg", "minres", "spsolve")],
        *[(name, form, float) for name in ("cg", "spsolve") for form in ("blocks", "dense")],
    ],
)
def test_values_and_gradients(name, form, dtype):
    a, b, solve = matrix_for(name, dtype), vector(dtype=dtype), SOLVERS[name]
    assert_close(solve(FORMS[form](jnp.asarray(a), a), b), numpy.linalg.solve(a, b))
    assert_same_gradient(
        lambda t: solve(FORMS[form](varied(a, t), a), b + t[1]),
        lambda t: jnp.linalg.solve(varied(a, t), b + t[1]),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "form"),
    [("cg", "csr"), ("bicgstab", "csr"), ("minres", "function"), ("spsolve", "csr")],
)
def test_batches_and_second_derivatives(name, form):
    a, b = matrix_for(name), vector()

    def ours(t):
        return (SOLVERS[name](FORMS[form](varied(a, t), a), b) ** 2).sum()

    def oracle(t):
        return (jnp.linalg.solve(varied(a, t), b) ** 2).sum()

    found, wanted = (
        jax.jit(jax.vmap(jax.hessian(f)))(numpy.stack([T, -T])) for f in (ours, oracle)
    )
    assert_close(found, wanted)


@pytest.mark.parametrize("name", ITERATIVE)
@pytest.mark.parametrize("options", [{}, {"maxiter": 2, "x0": numpy.ones(64)}], ids=["", "stopped"])
def test_eager_results_are_scipys(name, options):
    a, b = poisson(8), vector(64)
    x, info = getattr(linalg, name)(sparse.csr_array(a), b, **options)
    assert type(info) is int
    if name == "minres" and not options:  # SciPy's stops short of the tolerance
        assert info == 0 and numpy.linalg.norm(a @ x - b) <= 1e-5 * numpy.linalg.norm(b)
    else:
        assert_close((x, info), getattr(scipy.sparse.linalg, name)(a, b, **options), 1e-10)


@pytest.mark.parametrize("has_stray", [False, True])
def test_a_large_stencil_with_or_without_an_entry_off_its_diagonals(has_stray):
    a, b = poisson(40).multiply(2 + vector(1600) / 9).tocsr(), vector(1600)
    a += scipy.sparse.eye_array(1600) + has_stray * scipy.sparse.eye_array(1600, k=1599)
    assert_close(a @ SOLVERS["bicgstab"](sparse.csr_array(a), b), b)
    (w,), v = linalg.eigs(sparse.csr_array(a), 1)
    assert_close(a @ v, w * v)


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres", "minres"])
def test_info_under_jit(name):
    a, solve = sparse.csr_array(-poisson(16)), getattr(linalg, name)
    sides = numpy.stack([vector(256) * scale for scale in (1, 1e-30, 0)])
    x, info = jax.jit(jax.vmap(lambda b: solve(a, b, rtol=1e-10)))(sides)
    assert not info.any()
    assert_close(x[:2] @ a * numpy.array([[1], [1e30]]), sides[[0, 0]], 1e-6)
    assert not x[2].any()
    assert jax.jit(lambda b: solve(a, b, rtol=1e-10, maxiter=2)[1])(sides[0]) == 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
def test_single_precision_converges_as_far_as_it_can(name):
    with jax.enable_x64(False):
        a, b = sparse.csr_array(poisson(24)), jnp.ones(576)
        exact = scipy.sparse.linalg.spsolve(poisson(24), numpy.ones(576))
        solve = getattr(linalg, name)
        for x, info in solve(a, b), jax.jit(solve)(a, b):
            assert (x.dtype, info) == (numpy.float32, 0)
            assert_close(x, exact, 1e-3)
        assert_close(jax.grad(lambda b: solve(a, b)[0].sum())(jnp.ones(576)), exact, 1e-3)
        with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
            solve(a, b, rtol=1e-10)


def test_a_derivative_does_not_depend_on_the_start_or_on_atol():
    a, b = hermitian(), vector()
    exact = numpy.linalg.solve(a, b)
    gradient = jax.grad(lambda b: 1e-9 * linalg.cg(a, b, exact, rtol=0, atol=1e-8)[0].sum())(b)
    assert_close(gradient * 1e9, numpy.linalg.solve(a, numpy.ones(N)))


def test_a_derivative_that_does_not_converge_is_nan():
    a = sparse.csr_array(SINGULAR)
    assert jnp.isnan(jax.grad(lambda b: linalg.gmres(a, b)[0][0])(jnp.array([1.0, 2, 1]))).all()


@pytest.mark.parametrize("kind", ["jacobi", "amg", "spilu", "matrix"])
def test_preconditioners(kind):
    scales = scipy.sparse.diags_array(numpy.geomspace(1, 100, 100))
    a, b = sparse.csr_array(scales @ poisson(10) @ scales), vector(100)
    if kind == "spilu":
        m = linalg.LinearOperator(a.shape, linalg.spilu(a).solve)
    else:
        m = (
            sparse.diags(1 / a.diagonal())
            if kind == "matrix"
            else np.sparse.preconditioner(a, kind)
        )
    solve = linalg.bicgstab if kind == "spilu" else linalg.cg
    assert solve(a, b, maxiter=45)[1] == 45
    assert solve(a, b, maxiter=45, M=m)[1] == 0
    gradient, info = jax.jit(
        jax.grad(
            lambda b: ((y := solve(a, b, "Mb", rtol=1e-9, maxiter=45, M=m))[0].sum(), y[1]),
            has_aux=True,
        )
    )(b)
    assert info == 0
    assert_close(gradient, numpy.linalg.solve(a.toarray(), numpy.ones(100)))


def test_operators_that_jax_cannot_trace_or_transpose():
    a, b = general(), jnp.asarray(vector())
    exact = numpy.linalg.solve(a, b)
    differences = linalg.LinearOperator(a.shape, lambda x: a @ jnp.sin(1e-7 * x) / 1e-7)
    assert_close(jax.jit(lambda b: SOLVERS["gmres"](differences, b))(b), exact)
    gradient = jax.grad(lambda b, op: SOLVERS["gmres"](op, b).sum())
    assert_close(gradient(b, in_numpy(a)), numpy.linalg.solve(a.T, numpy.ones(N)))
    with pytest.raises(NotImplementedError, match="rmatvec="):
        gradient(b, in_numpy(a, rmatvec=None))


@pytest.mark.parametrize("theirs", [False, True])
def test_a_hermitian_system_and_a_preconditioner_need_no_adjoint(theirs):
    def operator(a):
        ours = in_numpy(a, rmatvec=None)
        return scipy.sparse.linalg.LinearOperator(a.shape, a.dot) if theirs else ours

    a, m = hermitian(), operator(numpy.diag(1 / hermitian().diagonal()))
    slope = jax.grad(lambda b: linalg.cg(operator(a), b, M=m, rtol=1e-12)[0].sum())(vector())
    assert_close(slope, numpy.linalg.solve(a, numpy.ones(N)))


def test_an_operator_in_a_loop_starts_afresh_each_time():
    a, b = hermitian(), vector()

    def solve(t):
        return SOLVERS["minres"](linalg.LinearOperator(a.shape, lambda x: a @ x + t * x), b)

    wanted = [numpy.linalg.solve(a + t * numpy.eye(N), b) for t in range(3)]
    assert_close(jax.lax.map(solve, jnp.arange(3.0)), numpy.stack(wanted))


def test_callbacks_see_each_iterate():
    a, b, counts = poisson(6), vector(36), []
    for solve in (
        scipy.sparse.linalg.cg,
        linalg.cg,
        lambda a, b, **k: jax.jit(lambda b: linalg.cg(a, b, **k))(b),
    ):
        seen = []
        jax.block_until_ready(solve(a, b, callback=seen.append))
        counts.append(len(seen))
    assert counts == counts[:1] * 3


def test_the_shift_of_minres_has_a_derivative():
    a, b = hermitian(), vector()
    assert_same_gradient(
        lambda t: linalg.minres(a, b, shift=100 * t[0], rtol=1e-13)[0],
        lambda t: jnp.linalg.solve(a - 100 * t[0] * numpy.eye(N), b),
    )


@pytest.mark.parametrize("name", ["cg", "lsmr", "spsolve", "splu"])
def test_blocks_come_back_in_kind(name):
    a, b = hermitian(), np.blockarray([jnp.ones((2, 4)), jnp.ones(4)])
    x = SOLVERS[name](FORMS["blocks"](a, a), b)
    assert x.shape == b.shape
    assert_close(np.to_dense(x), numpy.linalg.solve(a, numpy.ones(N)))


@pytest.mark.parametrize(("shape", "damp"), [((N, 7), 0), ((7, N), 0), ((7, N), 1)])
def test_least_squares(shape, damp):
    a, b, x0 = general(shape, complex), vector(shape[0]), vector(shape[1], seed=5)

    def ours(t):
        options = {"damp": damp * t[0], "x0": x0 * t[1], "atol": 1e-13, "btol": 1e-13}
        return linalg.lsqr(FORMS["csr"](varied(a, t), a), b * t[0], **options)[0]

    def oracle(t):
        stacked = jnp.vstack([m := varied(a, t), damp * t[0] * jnp.eye(shape[1])])
        return x0 * t[1] + jnp.linalg.pinv(stacked)[:, : len(b)] @ (b * t[0] - m @ x0 * t[1])

    assert_same_gradient(ours, oracle)


@pytest.mark.parametrize("name", ["lsqr", "lsmr"])
def test_the_other_results_of_least_squares(name):
    a, b, solve = general((N, 7)), vector(), getattr(linalg, name)
    wanted = tuple(getattr(scipy.sparse.linalg, name)(a, b))
    assert_close((solve(a, b), jax.jit(solve)(a, b)), (wanted, wanted))
    with pytest.raises(LACKS, match="only x has a derivative"):
        jax.block_until_ready(jax.grad(lambda b: solve(a, b)[3])(b))
    with pytest.raises(np.DispatchError, match="no second derivative"):
        jax.hessian(lambda t: solve(t * a, b)[0].sum())(1.0)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(("form", "unit"), [("csr", False), ("csr", True), ("dynamic", True)])
def test_spsolve_triangular(form, lower, unit):
    a, b, options = general(), general((N, 2)), {"lower": lower, "unit_diagonal": unit}
    assert_same_gradient(
        lambda t: linalg.spsolve_triangular(FORMS[form](varied(a, t), a), b * t[0], **options),
        lambda t: jax.scipy.linalg.solve_triangular(varied(a, t), b * t[0], **options),
    )


def test_sparse_results_stay_within_the_components():
    order = numpy.random.default_rng(0).permutation(9)
    a = scipy.linalg.block_diag(*(general((n, n)) + 1 for n in (2, 4, 3)))[order][:, order]
    b = sparse.csc_array(general((9, 4)))
    inverse = linalg.inv(sparse.csc_array(jnp.asarray(a)))
    assert (inverse.format, inverse.nnz) == ("csc", 29)
    assert_close(linalg.spsolve(jnp.asarray(a), b).toarray(), numpy.linalg.solve(a, b.toarray()))
    assert jax.jit(linalg.inv)(sparse.csr_array(a)).nnz == 29
    assert_same_gradient(
        lambda t: linalg.inv(FORMS["csr"](varied(a, t), a)).toarray(),
        lambda t: jnp.linalg.inv(varied(a, t)),
    )
    assert linalg.inv(sparse.eye_array(10**5) * jnp.array(2)).sum() == 5e4
    assert linalg.inv(sparse.csr_array(jnp.array([[4]]))).toarray().tolist() == [[0.25]]


@pytest.mark.parametrize("xp", [numpy, jnp])
def test_splu(xp):
    a, b = general(dtype=complex), vector()
    ours, theirs = (
        linalg.splu(sparse.csc_array(xp.asarray(a))),
        scipy.sparse.linalg.splu(scipy.sparse.csc_array(a)),
    )
    assert_close(
        *([x.L.toarray(), x.U.toarray(), x.perm_r, x.perm_c, x.nnz] for x in (ours, theirs))
    )
    assert isinstance(ours.solve(b), xp.ndarray)
    for lu in ours, pickle.loads(pickle.dumps(ours)):
        assert_close(jax.jit(lambda lu: lu.solve(b, "H"))(lu), theirs.solve(b + 0j, "H"))
    assert_close(jax.jit(lambda f: f(b))(linalg.factorized(a)), theirs.solve(b + 0j))


@pytest.mark.parametrize("trans", ["N", "T", "H"])
def test_spilu(trans):
    a, b = general(dtype=complex), vector()
    ours = linalg.spilu(sparse.csc_array(a), drop_tol=0.1)
    theirs = scipy.sparse.linalg.spilu(scipy.sparse.csc_array(a), drop_tol=0.1)
    inverse = theirs.solve(numpy.eye(N, dtype=complex), trans)
    assert_close([ours.solve(b, trans), ours.L.toarray()], [inverse @ b, theirs.L.toarray()])
    assert_same_gradient(lambda t: ours.solve(t[0] * b, trans), lambda t: inverse @ (t[0] * b))


@pytest.mark.parametrize("xp", [numpy, jnp])
def test_singular_matrices_are_reported_as_scipy_does(xp):
    a, b = sparse.csc_array(xp.asarray(SINGULAR)), numpy.ones(3)
    with pytest.warns(linalg.MatrixRankWarning, match="exactly singular"):
        assert jnp.isnan(linalg.spsolve(a, b)).all()
    for f in linalg.splu, linalg.factorized, linalg.inv:
        with pytest.raises(RuntimeError, match="exactly singular"):
            f(a)
    with pytest.raises(numpy.linalg.LinAlgError, match="zero entry on diagonal"):
        linalg.spsolve_triangular(sparse.tril(a, -1), b)
    with warnings.catch_warnings(action="error"):
        assert jnp.isnan(jax.jit(linalg.spsolve)(a, b)).all()


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda b: linalg.cg(general((N, 3)), b), ValueError, "square"),
        (lambda b: linalg.cg(general(), jnp.outer(b, b)), ValueError, "vmap"),
        (lambda b: linalg.cg(general(), b, M=numpy.eye(3)), ValueError, r"M has the shape"),
        (lambda b: linalg.cg(general(), b, tol=1), TypeError, "cg: .*'tol'"),
        (lambda b: linalg.cg(jnp.sin, b), TypeError, r"LinearOperator\(shape"),
        (lambda b: linalg.spsolve(general(), b[:3]), ValueError, "dimension mismatch"),
        (lambda b: linalg.spsolve(in_numpy(general()), b), TypeError, "gmres"),
        (lambda _: jax.jit(lambda a: linalg.splu(a).L)(general()), np.DispatchError, "outside jit"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(jnp.ones(N))


@pytest.mark.parametrize(
    "mistake",
    lines("""
        L.cg(A[:, :3], b); L.gmres(A, D); L.bicg(A, b, M=D[:3, :3]); L.cg(sum, b); L.cg(A, b, b[:3])
        L.lgmres(A, b, atol=-1); L.lsqr(A, b[:3]); L.eigsh(A[:3], 1); L.eigs(A, 2, which="?")
        L.eigsh(A, 0); L.eigsh(A, 12); L.svds(A, 12); L.svds(A, solver="?"); L.spsolve(A, b[:3])
        L.splu(A[:3]); L.expm_multiply(A, b[:3]); L.norm(A, "?"); A[12, 0]; A + A[:3]; A @ b[:3]
        A + 1; sparse.hstack([A, A[:3]]); sparse.csr_array((b, (b, b)), shape=(1, 1))
    """),
)
def test_bad_numpy_values_get_scipys_own_error(mistake):
    def error(module):
        names = {"A": module.csc_array(hermitian()), "D": hermitian(), "b": vector()}
        with pytest.raises(Exception) as raised, warnings.catch_warnings(action="ignore"):
            eval(mistake, {"sparse": module, "L": module.linalg, **names})
        return repr(raised.value)

    assert error(sparse) == error(scipy.sparse)


@pytest.mark.parametrize("name", ITERATIVE)
def test_numpy_values_in_single_precision_give_scipys_results(name):
    a, b = scipy.sparse.csc_array(matrix_for(name, float), dtype="f"), vector().astype("f")
    (x, info), (wanted, flag) = (getattr(m, name)(a, b) for m in (linalg, scipy.sparse.linalg))
    assert (info, x.dtype) == (flag, wanted.dtype)
    assert info or numpy.linalg.norm(a @ x - b) <= 1.1e-5 * numpy.linalg.norm(b)
    assert name == "minres" or numpy.array_equal(
        x, wanted, equal_nan=True
    )  # SciPy's stops too early, and is continued


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in SOLVERS for dtype in ("float64", "complex128")),
        *((name, "float32") for name in SOLVERS if name not in ITERATIVE),
    ],
)
def test_numpy_values_give_numpy_results_in_their_own_precision(name, dtype, compiles):
    a = matrix_for(name, complex if dtype == "complex128" else float).astype(dtype)
    b = vector().astype(dtype)
    with jax.enable_x64(False):
        x = SOLVERS[name](sparse.csc_array(a), b)
    assert type(x) is numpy.ndarray and x.flags.writeable and not compiles
    assert x.dtype == (numpy.promote_types(dtype, float) if name[:2] == "ls" else dtype)
    assert_close(x, numpy.linalg.solve(a, b), 1e-6 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("lower", [True, False])
def test_a_triangular_solve_of_numpy_values_ignores_the_other_triangle(lower):
    a, b = general(), vector()
    x = linalg.spsolve_triangular(sparse.csr_array(a), b, lower)
    assert_close(x, scipy.linalg.solve_triangular(a, b, lower=lower))
