"""SCICO 0.0.7, as it ships, on our matrices and blocks. The oracle is SCICO on its own types."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_identical, assert_same, holey

pytestmark = pytest.mark.usefixtures("never_densify")
U, P = numpy.array([[1, 2], [3, 4]], "float32"), numpy.array([5, 6, 7], "float32")
DENSE = holey(numpy.random.default_rng(0), (7, 7)) + 9 * numpy.eye(7, dtype="float32")


@pytest.fixture
def glue(scico):
    return np.interop.scico


@pytest.fixture
def x():
    return np.blockarray({"u": U, "p": P})


def test_nothing_else_imports_these_libraries():
    code = "import sys, jnpdispatch.interop; print({'scico', 'lineax', 'flax'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_blocks_both_ways(scico, glue, x):
    theirs = glue.to_scico({"x": x, "step": 2})
    assert isinstance(theirs["x"], scico.numpy.BlockArray) and theirs["step"] == 2
    assert_identical(glue.from_scico(theirs["x"]), np.blockarray(x.blocks))
    assert_identical(glue.from_scico(theirs["x"], like=[x[:1], x]), x)
    assert glue.to_scico(np.blockarray([U, P.astype("int8")])).dtype == "float32"
    with pytest.raises(np.DensifyError):
        glue.to_scico(np.blockarray([np.sparse.eye(3)]))
    with pytest.raises(TypeError, match="nested"):
        glue.to_scico(np.blockarray([x, P]))
    with pytest.raises(TypeError, match=r"SparseArray.*operator\(A\)"):
        glue.wrap(scico.solver.cg)(np.sparse.eye(7), x)


def test_functionals(scico, glue, x):
    groups = scico.functional.L21Norm(l2_axis=None)
    for run in glue.wrap(groups), jax.jit(glue.wrap(groups)):
        assert run(x) == pytest.approx(30**0.5 + 110**0.5)
    theirs = scico.numpy.blockarray([U, P])
    for g in groups, scico.functional.L1Norm(), 2 * scico.functional.SquaredL2Norm():
        found = glue.wrap(g.prox)(x, 0.5)
        assert found.names == x.names and glue.wrap(g)(x) == g(theirs)
        assert_same(found.blocks, g.prox(theirs, 0.5).arrays)
    assert_same(jax.grad(glue.wrap(groups))(x), x.map(lambda b: b / np.linalg.norm(b)))


MATRICES = {
    "sparse": np.sparse.asarray,
    "dynamic": np.sparse.DynamicArray,
    "view": np.ArrayView,
    "scipy": lambda a: np.sparse.asarray(a).to_scipy(),
    "operator": linalg.aslinearoperator,
    "solver": lambda a: np.sparse.factorize(numpy.linalg.inv(a)),
}


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("kind", MATRICES)
def test_operators(kind, dtype, scico, glue, rng):
    dense = holey(rng, (6, 6), dtype=dtype) + 9 * numpy.eye(6, dtype=dtype)
    A = glue.operator(MATRICES[kind](dense), input_shape=(2, 3), output_shape=6)
    image = jnp.asarray(holey(rng, (2, 3), 1, dtype))
    flat = image.ravel()
    expected = (
        dense @ flat,
        (dense.conj().T @ flat).reshape(2, 3),
        (dense.conj().T @ dense @ flat).reshape(2, 3),
    )
    assert_same((A(image), A.H(flat), jax.jit(A.gram)(image)), expected, 1e-3)
    assert isinstance(A, scico.linop.LinearOperator) and scico.linop.valid_adjoint(A, A.H, 1e-5)


def test_operators_on_blocks(scico, glue, x):
    M = glue.operator(np.BlockMatrix.partition(np.sparse.asarray(DENSE), ((2, 5), (7,))))
    assert M.shape == (((2,), (5,)), (7,))
    y = M(np.ravel(x))
    assert isinstance(y, scico.numpy.BlockArray)
    assert_same(glue.from_scico(y), DENSE @ np.ravel(x))
    with pytest.raises(ValueError, match=r"cannot map the input_shape \(2, 3\)"):
        glue.operator(np.sparse.eye(7), (2, 3))
    with pytest.raises(TypeError, match="takes a matrix"):
        glue.operator(x)


def test_cg(scico, glue, x):
    K = np.sparse.asarray(DENSE @ DENSE.T)
    A, M = (glue.operator(a, x.shape, x.shape) for a in (K, np.sparse.preconditioner(K, "jacobi")))
    found, _ = glue.wrap(scico.solver.cg)(A, x, tol=1e-7, M=M)
    assert found.names == x.names
    assert_same(found, numpy.linalg.solve(DENSE @ DENSE.T, np.ravel(x)), 1e-4)


@pytest.mark.parametrize("method", ["ADMM", "PDHG"])
def test_splitting_methods(method, scico, glue, x):
    """Group-sparse least squares, whose optimality condition is known."""
    A = glue.operator(np.sparse.asarray(DENSE / 9), x.shape, x.shape)
    identity = glue.operator(np.lazy.eye(7, dtype="float32"), x.shape, x.shape)
    f = glue.wrap(scico.loss.SquaredL2Loss)(y=x, A=A)
    g, options = 2 * scico.functional.L21Norm(l2_axis=None), {"x0": 0 * x, "maxiter": 60}
    if method == "ADMM":
        inner = scico.optimize.admm.LinearSubproblemSolver({"tol": 1e-6})
        solver = glue.wrap(scico.optimize.ADMM)(
            f, [g], [identity], [1.0], subproblem_solver=inner, **options
        )
    else:
        solver = glue.wrap(scico.optimize.PDHG)(f, g, identity, 0.9, 0.9, **options)
    found = glue.from_scico(solver.solve(), like=x)
    slope = DENSE.T / 9 @ (DENSE / 9 @ np.ravel(found) - np.ravel(x))
    assert found.names == x.names
    assert_same(found.map(lambda b: -2 * b / np.linalg.norm(b)), slope, 5e-3)


def test_wrap_pairs_blocks_by_name(scico):
    x = np.blockarray({"u": [1.0, 2.0], "v": [10.0, 20.0]})
    subtract = np.interop.scico.wrap(scico.numpy.subtract)
    assert not np.any(subtract(x, x[::-1]))
    with pytest.raises(ValueError, match=r"scico\.wrap: the blocks have different names"):
        subtract(x, np.blockarray({"a": x[0], "b": x[1]}))


def test_the_adjoint_for_a_real_operand_is_real(glue):
    dense = (DENSE + 1j * DENSE.T).astype("complex64")
    A, y = glue.operator(np.sparse.asarray(dense), dtype="float32"), jnp.asarray(dense[0])
    assert_same(A.adj(y), (dense.conj().T @ y).real, 1e-4)
    assert_same(np.lazy.aslinear(A).H @ y, dense.conj().T @ y, 1e-4)


def test_scicos_operators_are_maps(scico):
    theirs = scico.linop.FiniteDifference((3, 4), input_dtype=numpy.float32)
    D, image = np.lazy.aslinear(theirs), jnp.arange(12, dtype="float32").reshape(3, 4) ** 2
    assert (D.input_shape, D.output_shape) == ((3, 4), ((2, 4), (3, 3)))
    assert_same((D @ image).blocks, (jnp.diff(image, axis=0), jnp.diff(image, axis=1)))
    assert_same(linalg.aslinearoperator(theirs) @ image.ravel(), np.ravel(D @ image))
    x, info = linalg.cg(D.T @ D + np.lazy.eye(12, dtype="float32"), image, rtol=1e-6)
    assert info == 0
    assert_same(theirs.gram(x) + x, image, 1e-3)


def known_operators(linop, rng):
    shape, h = (4, 5), jnp.asarray(rng.random((2, 3)), "float32")
    blur = linop.CircularConvolve(h, shape, h_center=[0.5, 1])
    steps = linop.FiniteDifference(shape, circular=True)
    return [
        (blur, "real FFT"),
        (linop.CircularConvolve(h * (1 + 2j), shape), "the FFT"),
        (linop.CircularConvolve(jnp.stack([h, h**2]), shape, ndims=2), "real FFT"),
        (linop.CircularConvolve(jnp.vstack([h, h**2]), shape, ndims=1), "real FFT"),
        (linop.CircularConvolve(h[:1, :1] * 1j + np.arange(5), shape, h_is_dft=True), "real FFT"),
        (steps @ blur, "real FFT"),
        (linop.FiniteDifference(shape), "cosine"),
        (linop.FiniteDifference(shape, append=0), "cosine"),
        (linop.SingleAxisFiniteDifference(shape, axis=-1, prepend=0), "cosine"),
        (linop.VerticalStack([blur, 3 * linop.Identity(shape)]), "real FFT"),
        (linop.Diagonal(h[0, :1] * 1j + np.arange(5), shape, "float32"), "division"),
        (linop.Slice(numpy.s_[:, 1::5], shape) @ blur, "the coarse grid"),
        (linop.Slice(numpy.s_[1:3], shape), "division"),
        (
            linop.Sum(shape, axis=0)
            @ linop.CircularConvolve(jnp.vstack([h, h**2]), shape, ndims=1),
            "at each frequency",
        ),
        (linop.FiniteDifference(shape, append=1), "loop"),
    ]


def test_scicos_operators_keep_their_structure(scico, rng):
    units, b = numpy.eye(20, dtype="float32").reshape(20, 4, 5), np.arange(20.0)
    for theirs, route in known_operators(scico.linop, rng):
        columns = jax.vmap(theirs)(units)
        dense = numpy.hstack([x.reshape(20, -1) for x in jax.tree.leaves(columns)]).T
        a = np.lazy.aslinear(theirs)
        assert (a.input_shape, a.output_shape) == (theirs.input_shape, theirs.output_shape)
        system = a.H @ a + np.lazy.eye(20)
        assert route in np.explain(np.linalg.solve, system, b)
        assert_same(np.to_dense(a), dense, 1e-4)
        expected = numpy.linalg.solve(dense.conj().T @ dense + numpy.eye(20, dtype="float32"), b)
        assert_same(np.linalg.solve(system, b), expected, 1e-3)


@pytest.mark.parametrize("is_fourier", [False, True])
def test_admm_takes_maps_and_finds_the_fft(is_fourier, scico, glue, rng):
    shape, image = (6, 8), jnp.asarray(rng.random((6, 8)), "float32")
    D, A = np.lazy.diff(shape, wrap=True), np.lazy.convolve(rng.random((3, 3)) / 4, shape, "wrap")
    A = (
        np.lazy.diag(np.arange(48).reshape(shape) % 5 < 3) @ np.lazy.fft(shape, norm="ortho")
        if is_fourier
        else A
    )

    def run(subproblem_solver):
        fit = scico.loss.SquaredL2Loss(y=A @ image, A=glue.operator(A, dtype="float32"))
        penalty = 0.05 * scico.functional.L1Norm()
        options = {"x0": image, "maxiter": 4, "subproblem_solver": subproblem_solver}
        return glue.wrap(scico.optimize.ADMM)(fit, [penalty], [D], [0.5], **options).solve()

    ours, theirs = (
        glue.SubproblemSolver(),
        scico.optimize.admm.LinearSubproblemSolver({"tol": 1e-6}),
    )
    assert_same(run(ours), run(theirs), 1e-3)
    assert "FFT" in np.explain(np.linalg.solve, ours.matrix, image)


def test_pdhg_and_pgm_take_maps(scico, glue, rng):
    shape, kernel = (6, 8), jnp.asarray(rng.random((3, 3)) / 5, "float32")
    y, penalty = jnp.asarray(rng.random(shape), "float32"), 0.05 * scico.functional.L1Norm()

    def run(wrap, H, D):
        fit, start = wrap(scico.loss.SquaredL2Loss), {"x0": y, "maxiter": 5}
        return (
            wrap(scico.optimize.PDHG)(fit(y=y), penalty, D, 0.3, 0.3, **start).solve(),
            scico.optimize.PGM(fit(y=y, A=H), penalty, 2.0, **start).solve(),
        )

    H = scico.linop.CircularConvolve(kernel, shape, h_center=[1, 1])
    expected = run(lambda f: f, H, scico.linop.FiniteDifference(shape))
    assert_same(
        run(glue.wrap, np.lazy.convolve(kernel, shape, "wrap"), np.lazy.diff(shape)), expected, 1e-4
    )


def test_an_operator_that_understates_its_dtype(scico):
    blur = scico.linop.CircularConvolve(jnp.array([1 + 1j, 2j], "complex64"), (4,))
    found = np.lazy.aslinear(blur.H).H @ jnp.array([1j, 0, 0, 0], "complex64")
    assert_same(found, jnp.array([-1 + 1j, -2, 0, 0], "complex64"))
