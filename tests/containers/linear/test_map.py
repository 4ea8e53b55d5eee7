"""``np.LinearMap`` and its algebra. The oracle is the dense matrix."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax import lax
from jax.experimental.sparse import BCOO

import jnpdispatch as np
from jnpdispatch._samples import CASES
from jnpdispatch.scipy.sparse import linalg
from jnpdispatch.testing import check_container
from tests.helpers import assert_same, holey, slow

pytestmark = pytest.mark.usefixtures("never_densify")
S, aslinear = np.sparse.asarray, np.lazy.aslinear
RNG = numpy.random.default_rng(0)
A = holey(RNG, (6, 6), dtype="complex64") + 9 * numpy.eye(6, dtype="complex64")
B = holey(RNG, (6, 6)) + 9 * numpy.eye(6, dtype="float32")
X = jnp.linspace(1, 2, 6, dtype="float32")
IMAGE = X.reshape(2, 3)


def of_function(a):
    return np.LinearMap(lambda x: jnp.asarray(a) @ x, jnp.zeros(a.shape[1], a.dtype))


def in_a_loop(a, x):
    """JAX cannot transpose it."""
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, a @ s[1]), (0, x))[1]


def with_adjoint(a):
    a = jnp.asarray(a)
    like = jnp.zeros(a.shape[1], a.dtype)
    return np.LinearMap(functools.partial(in_a_loop, a), like, lambda y: a.conj().T @ y)


KINDS = {
    "function": of_function,
    "of real vectors": lambda a: np.LinearMap(lambda x: jnp.asarray(a) @ x, X),
    "with an adjoint": with_adjoint,
    "dense": aslinear,
    "sparse": lambda a: aslinear(S(a)),
    "dynamic": lambda a: aslinear(np.sparse.DynamicArray(a)),
    "view": lambda a: aslinear(np.ArrayView(a)),
    "blocks": lambda a: aslinear(np.BlockMatrix.partition(S(a), 4), 6, 6),
    "bcoo": lambda a: aslinear(BCOO.fromdense(a)),
    "scipy": lambda a: aslinear(scipy.sparse.csr_array(a)),
    "scipy's operator": lambda a: aslinear(scipy.sparse.linalg.aslinearoperator(a)),
    "our operator": lambda a: aslinear(
        linalg.LinearOperator(a.shape, lambda x: a @ x, dtype=a.dtype)
    ),
    "solver": lambda a: aslinear(np.sparse.factorize(numpy.linalg.inv(a))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_products_of_every_kind(kind):
    def products(a, x):
        columns = jnp.stack([x, 2j * x], 1)
        slope = jax.grad(lambda x: abs(a @ x).sum())(x)
        return a @ x, x @ a, a.T @ columns, columns.T @ np.conj(a), np.dot(a, x), slope

    a, wanted = KINDS[kind](A), products(jnp.asarray(A), X)
    assert (a.shape, a.dtype) == (A.shape, A.dtype)
    assert_same((products(a, X), jax.jit(products)(a, X)), (wanted, wanted), 1e-4)
    assert_same((a.H @ X, np.to_dense(a)), (A.conj().T @ X, A), 1e-4)


def expression(rng, depth, leaves):
    """A seeded formula in 6 by 6 matrices, as a function of which of the leaves to take."""
    if not depth:
        chosen = rng.integers(len(leaves))
        return lambda side: leaves[chosen][side]
    a, b = (expression(rng, depth - 1 - n * rng.integers(depth), leaves) for n in (0, 1))
    wide, thin = jnp.asarray(B[:2]) / 9, S(B[:3, :1] / 9)
    return rng.choice(
        [
            lambda s: a(s) + b(s),
            lambda s: a(s) - 0.5j * b(s),
            lambda s: a(s) @ b(s) / 9,
            lambda s: -np.conj(a(s)).T,
            lambda s: np.hstack([a(s), b(s)]) @ np.vstack([b(s), a(s)]) / 99,
            lambda s: (
                np.kron(aslinear(wide) @ a(s), thin) if s else np.kron(wide @ a(s), B[:3, :1] / 9)
            ),
            lambda s: np.linalg.matrix_power(a(s), 2) / 9 + (S(B) if s else B),
        ]
    )


@pytest.mark.parametrize("seed", [0, 1, 2, 3, *map(slow, range(4, 12))])
def test_seeded_algebra(seed):
    lazy = np.lazy.eye(6, k=1, dtype="float32")
    stored = [
        (jnp.asarray(A), aslinear(S(A))),
        (np.to_dense(lazy), aslinear(lazy)),
        (B, aslinear(B)),
    ]
    leaves = stored + [(jnp.asarray(B), of_function(B))] * (seed % 2) * 3
    formula = expression(numpy.random.default_rng(seed), 3, leaves)
    wanted, a = formula(0), formula(1)
    assert isinstance(a, np.LinearMap)
    found = jax.jit(lambda a: (a @ X, X @ a, np.to_dense(a)))(a)
    assert_same(found, (wanted @ X, X @ wanted, wanted), 1e-3)
    if not seed % 2:
        assert_same((S(a), np.diagonal(a)), (wanted, jnp.diagonal(wanted)), 1e-3)


def test_entries_never_go_through_a_dense_matrix():
    line = aslinear(np.sparse.diags([-1.0, 1.0], [0, 1], (299, 300), "float32"))
    eye = np.lazy.eye(300, dtype="float32")
    slopes = np.vstack([np.kron(line, eye), np.kron(eye, line)])
    found = jax.jit(lambda t: S(t * slopes.T @ slopes))(numpy.float32(2)).to_scipy()
    steps = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(299, 300))
    assert abs(found - 2 * scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps)).max() == 0


def test_shapes():
    down, across = (np.LinearMap(functools.partial(np.diff, axis=i), IMAGE) for i in (0, 1))
    both = np.vstack([down, across])
    assert (both.shape, both.input_shape, both.output_shape) == ((7, 6), (2, 3), ((1, 3), (2, 2)))
    assert (both.T.input_shape, both.H.output_shape) == (both.output_shape, (2, 3))
    y, dense = both @ IMAGE, np.to_dense(both)
    assert_same(y.blocks, (jnp.diff(IMAGE, axis=0), jnp.diff(IMAGE, axis=1)))
    assert_same(
        (both @ X, both.T @ y, y @ both), (np.ravel(y), *[(dense.T @ dense @ X).reshape(2, 3)] * 2)
    )
    for square in both.T @ both + S(B), S(B) @ (both.T @ both), (both.T @ both) @ S(B):
        assert square.input_shape == square.output_shape == (2, 3)
    assert repr(down) == "LinearMap(float32[3,6], (2, 3) -> (1, 3): function)"
    assert (aslinear(B, (3, 2), ((1,), (5,))) @ X.reshape(3, 2)).shape == ((1,), (5,))


def test_named_blocks():
    x = np.blockarray({"u": IMAGE, "p": X[:2]})
    a = np.LinearMap(lambda x: np.blockarray({"u": 2 * x["u"], "p": x["p"] + x["u"][:, 0]}), x)
    wanted = {"u": 2 * IMAGE, "p": X[:2] + IMAGE[:, 0]}
    for given in x, x[::-1]:
        assert (a @ given).names == given.names
        assert_same(
            ((a @ given).to_dict(), np.linalg.solve(a, a @ given).to_dict()), (wanted, x.to_dict())
        )
    with pytest.raises(ValueError, match=r"named \('u', 'p'\).*\('u', 'q'\)"):
        a @ np.blockarray({"u": IMAGE, "q": X[:2]})


def weighing(w, order=(2, 0, 1, 3, 4, 4)):
    inner = jax.jit(lambda x: w * x)
    return np.LinearMap(lambda x: inner(x.at[jnp.array([0])].set(0.0))[numpy.array(order)], X)


def test_closed_over_arrays_are_leaves(compiles):
    def oracle(w):
        return (w * X.at[0].set(0))[numpy.array([2, 0, 1, 3, 4, 4])]

    product, other = jax.jit(lambda a: a @ X), 2 * X
    jax.block_until_ready([product(weighing(X)), weighing(X) @ X, linalg.lsmr(weighing(X), X)])
    compiles.clear()
    found = product(weighing(other)), weighing(other) @ X
    linalg.lsmr(weighing(other), X)
    assert not compiles
    assert_same(found, [oracle(other)] * 2)
    assert jax.tree.structure(weighing(X)) != jax.tree.structure(weighing(X, range(6)))
    (slope,) = jax.tree.leaves(jax.grad(lambda a: (a @ X).sum())(weighing(X)))
    assert_same(slope, jax.grad(lambda w: oracle(w).sum())(X))
    weights = jnp.stack([X, X**2])
    batch = jax.vmap(weighing)(weights)
    results = jax.vmap(product)(batch), lax.scan(lambda _, a: (None, a @ X), None, batch)[1]
    assert_same(results, [jax.vmap(oracle)(weights)] * 2)
    with pytest.raises(ValueError, match="batch of maps"):
        batch @ X


@pytest.mark.exhaustive
def test_derivatives_where_the_adjoint_is_given():
    def loss(make, t):
        a = make(jnp.asarray(B) + t * B.T)
        return (np.linalg.solve(a, X) ** 2).sum() + (X @ a @ X) ** 2 / 1e4

    def make(a):
        return np.LinearMap(
            lambda x: a @ in_a_loop(jnp.eye(6, dtype="float32"), x), X, lambda y: a.T @ y
        )

    ours, dense = (
        jax.jit(jax.vmap(jax.hessian(functools.partial(loss, f)))) for f in (make, jnp.asarray)
    )
    assert_same(ours(X[:2]), dense(X[:2]), 1e-4)


def test_nested_shapes_in_a_grid_and_in_lstsq():
    across, both = np.lazy.diff((4, 4), 1, wrap=True), np.lazy.diff((4, 4), wrap=True)
    grid = np.block([[across, None], [None, both.T]])
    assert grid.input_shape == ((4, 4), ((4, 4), (4, 4)))
    assert_same(grid, jax.scipy.linalg.block_diag(np.to_dense(across), np.to_dense(both).T))
    stack, image = np.vstack([both, np.lazy.eye(16)]), jnp.arange(16.0).reshape(4, 4)
    with np.options(densify="allow"):
        assert_same(np.linalg.lstsq(stack, stack @ image)[0], image, 1e-4)


@pytest.mark.parametrize(
    "step",
    [
        lambda a: 0.5 * a + aslinear(B),
        lambda a: a + a,
        lambda a: (1j * a).H,
        lambda a: aslinear(np.BlockMatrix([[a]])),
        lambda a: 0.5 * linalg.aslinearoperator(a) + linalg.aslinearoperator(B),
    ],
)
def test_an_expression_that_grows_without_end_is_refused(step):
    a = aslinear(B)
    with pytest.raises(ValueError, match=r"100 levels deep and have 100,000 parts.*fori_loop"):
        for _ in range(500):
            a = step(a)


def test_an_expression_at_the_limit_of_depth():
    nested = aslinear(B)
    for _ in range(19):
        nested = aslinear(np.BlockMatrix([[nested]]))
    assert_same(pickle.loads(pickle.dumps(nested)) @ X, B @ X)
    a, dense = aslinear(B), B
    for _ in range(49):
        a, dense = 0.5 * a + np.lazy.diag(X), 0.5 * dense + numpy.diag(X)
    assert_same(pickle.loads(pickle.dumps(a)).T @ X, dense.T @ X)
    assert_same(np.linalg.solve(a, X), jnp.linalg.solve(dense, X))
    assert_same(np.diagonal(a), jnp.diagonal(dense))


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: aslinear(B) @ X[:5], TypeError, r"matmul.*takes the shape \(6,\).*\(5,\)"),
        (lambda: aslinear(B) @ aslinear(B[:5]), TypeError, r"\(6,\) and \(5,\) do not fit"),
        (
            lambda: aslinear(B, (2, 3)) + aslinear(B, (3, 2)),
            TypeError,
            r"\(2, 3\) and \(3, 2\).*aslinear",
        ),
        (lambda: aslinear(B, 5), ValueError, r"\(6, 6\) cannot map the input_shape \(5,\)"),
        (lambda: aslinear(B, assume_a="sym"), ValueError, "'her' or 'pos'"),
        (lambda: aslinear(jnp.sin), TypeError, r"np.LinearMap\(f, shape\)"),
        (lambda: aslinear(X), TypeError, r"takes a matrix.*\(6,\)"),
        (lambda: np.LinearMap(B, 6), TypeError, "aslinear"),
        (lambda: np.LinearMap(jnp.conj, A[0]), ValueError, "not linear in its complex64"),
        (lambda: np.LinearMap(lax.stop_gradient, 6), ValueError, "adjoint cannot be derived"),
        (
            lambda: np.LinearMap(jnp.diff, 6, jnp.diff),
            ValueError,
            r"adjoint gives the shape \(4,\)",
        ),
        (lambda: np.LinearMap(lambda x: in_a_loop(B, x), X).T @ X, NotImplementedError, "adjoint="),
        (lambda: np.linalg.solve(aslinear(B[:5]), X[:5]), ValueError, "not square.*lsmr"),
        (lambda: np.linalg.solve(aslinear(B), IMAGE), ValueError, r"needs a b of shape \(6,\)"),
        (lambda: pickle.dumps(of_function(B)), TypeError, "cannot be pickled"),
        (lambda: S(of_function(B)), np.DensifyError, "asarray: this makes a LinearMap"),
        (lambda: np.sin(of_function(B)), np.DensifyError, r"np.sin\(LinearMap\)"),
        (lambda: np.kron(np.lazy.eye(100), np.ones((100, 100))), np.DensifyError, r"kron.*10000"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_operators_compose_with_sparse_matrices():
    operator = linalg.LinearOperator(B.shape, lambda x: B @ x, dtype=B.dtype)
    solver, jacobi = np.sparse.factorize(B), np.sparse.preconditioner(B, "jacobi")
    for x, dense in (
        (operator, B),
        (solver, numpy.linalg.inv(B)),
        (jacobi, numpy.diag(1 / B.diagonal())),
    ):
        for matrix in S(B.T), np.scipy.sparse.csr_array(B.T), aslinear(B.T):
            found = matrix @ x, x @ matrix
            assert all(isinstance(y, np.LinearMap) for y in found)
            assert_same(found, (B.T @ dense, dense @ B.T), 1e-4)


@pytest.mark.parametrize(
    ("make", "route"),
    [
        (lambda a: aslinear(a), "dense factorisation"),
        (lambda a: aslinear(S(a)) / 2 + S(a / 2), "sparse factorisation"),
        (lambda a: aslinear(np.BlockMatrix.partition(S(a), 4), 6, 6), "sparse factorisation"),
        (lambda a: aslinear(np.BlockMatrix.partition(a, 4), 6, 6), "dense factorisation"),
        (of_function, "loop, gcr"),
        (lambda a: aslinear(of_function(a), assume_a="pos"), "loop, cg"),  # which is wrong
        (lambda a: aslinear(of_function(a), assume_a="her"), "loop, minres"),
    ],
)
def test_solves(make, route):
    def solve(a, t):
        return abs(np.linalg.solve(t * a if t is not None else a, jnp.asarray(B[:, :2]))).sum()

    a = make(A)
    assert route in np.explain(np.linalg.solve, a, X)
    assert_same(solve(a, None), solve(A, None))
    slope = jax.jit(jax.grad(solve, 1))
    assert_same(slope(a, X[1]), slope(A, X[1]), 1e-4)
    assert not jnp.isfinite(np.linalg.solve(make(A * (numpy.arange(6) > 0)[:, None]), X)).all()


def test_scipys_own_solvers_take_a_map():
    x, info = scipy.sparse.linalg.qmr(of_function(B), numpy.asarray(X))
    assert info == scipy.sparse.linalg.gmres(of_function(B), numpy.asarray(X))[1] == 0
    assert_same(B @ x, X, 1e-4)


def test_a_map_of_stored_matrices_can_be_pickled_and_exported():
    a = np.vstack([2 * aslinear(S(B), (2, 3)), aslinear(B).T])
    assert_same(pickle.loads(pickle.dumps(a)) @ IMAGE, a @ IMAGE, 0)
    assert_same(jax.export.export(jax.jit(np.matmul))(a, X).call(a, X), a @ X)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 8))]
)
def test_every_function_agrees_with_the_dense_matrix(part):
    def make(values):
        return aslinear(values) if values.ndim == 2 and values.dtype.kind in "fc" else None

    names = list(dict.fromkeys(case.name for case in CASES))[part::8]
    with np.options(densify="allow"):
        report = check_container(make, checks=["values", "keywords"], functions=names)
    report.assert_ok()
    assert not report.refused


def test_the_repr_shows_the_expression():
    H, D = np.lazy.convolve(np.ones(3), (4,), "wrap"), np.lazy.diff((4,), 0, wrap=True)
    S, eye = np.lazy.aslinear(np.sparse.eye(4)), np.lazy.eye(4)
    for A, expression in [
        (H.T @ H + 0.1 * D.T @ D, "convolve.T @ convolve + 0.1 * diff0.T @ diff0"),
        (H @ (S.T + 2 * eye), "convolve @ (SparseArray.T + 2 * I)"),
        (np.kron(np.vstack([H, S]), D), "kron(vstack(convolve, SparseArray), diff0)"),
        (np.lazy.inv(S), "inv(SparseArray)"),
        (jax.eval_shape(lambda: 2 * H), "c * convolve"),
    ]:
        assert repr(A).endswith(f": {expression})")
    assert len(repr(sum([H] * 300, H))) < 250
