import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse.linalg import LinearOperator, aslinearoperator
from tests.scipy_sparse.systems import FORMS, N, assert_close, general, vector

A, B = general(dtype=complex), general(seed=3)
ALGEBRA = {
    "sum": (lambda a, b: a + b - 2 * b, A - B),
    "product": (lambda a, b: a @ b * a, A @ B @ A),
    "scaled": (lambda a, b: -(a * 2j) / 4, -A * 0.5j),
    "power": (lambda a, b: a**3 + b**0, A @ A @ A + numpy.eye(N)),
    "adjoint": (lambda a, b: (a @ b).H, (A @ B).conj().T),
    "transpose": (lambda a, b: (a + b).T.H.T, (A + B).conj().T),
}


def in_numpy(a, **options):
    def times(matrix):
        def product(x):
            y = numpy.zeros(len(matrix), matrix.dtype if x.dtype.kind != "c" else complex)
            y[:] = matrix @ numpy.asarray(x)
            return y

        return product

    return LinearOperator(a.shape, **{"matvec": times(a), "rmatvec": times(a.conj().T)} | options)


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra(name):
    combine, expected = ALGEBRA[name]
    op = combine(FORMS["function"](jnp.asarray(A), A), aslinearoperator(sparse.csr_array(B)))
    x, columns = vector(dtype=complex), general((N, 3))

    def products(op, x, columns):
        return op @ x, op.rmatvec(x), op @ columns, op.rmatmat(columns), x @ op, columns.T @ op

    adjoint = expected.conj().T
    wanted = expected @ x, adjoint @ x, expected @ columns, adjoint @ columns
    for run in products, jax.jit(products):
        assert_close(run(op, x, columns), (*wanted, x @ expected, columns.T @ expected))


@pytest.mark.parametrize("form", FORMS)
def test_every_matrix_is_an_operator(form):
    a = general((N, 9), complex)
    op = aslinearoperator(FORMS[form](jnp.asarray(a), a))
    assert_close(
        (op @ vector(9), op.H @ vector(), op.T @ vector()),
        (a @ vector(9), a.conj().T @ vector(), a.T @ vector()),
    )
    assert op.matvec(vector(9)[:, None]).shape == (N, 1)


def test_numpy_functions_run_under_transforms():
    a = general((N, 9), complex)
    op, x = in_numpy(a), jnp.asarray(vector(9))
    assert_close((op @ x, jax.jit(op.matvec)(x)), (a @ x, a @ x))
    assert_close(jax.jit(op.matmat)(jnp.eye(9)), a)
    assert_close(*(jax.grad(lambda x, a=m: abs(a @ x).sum())(x) for m in (op, a)))


def test_jax_functions_take_numpy_vectors_and_leave_them_alone():
    def doubled(x):
        x *= 2
        return x.at[0].set(0)

    x = numpy.ones(3)
    assert_close((LinearOperator((3, 3), doubled) @ x, x), (numpy.array([0, 2, 2]), numpy.ones(3)))


@pytest.mark.parametrize("hook", ["_matvec", "_matmat"])
def test_subclasses(hook):
    Mine = type("Mine", (LinearOperator,), {hook: lambda self, x: B @ x})
    op, x = Mine(float, B.shape), jnp.asarray(vector())
    assert_close((op * x, op.T @ x, op @ jnp.eye(N)), (B @ x, B.T @ x, B))
    assert repr(op) == "<12x12 Mine with dtype=float64>"


def test_the_arguments_of_a_partial_are_leaves():
    op = LinearOperator((3, 3), jax.tree_util.Partial(jnp.multiply, jnp.arange(3.0)))
    (gradient,) = jax.tree.leaves(jax.grad(lambda op: (op @ jnp.full(3, 2.0)).sum())(op))
    assert_close(gradient, numpy.full(3, 2.0))


def test_blocks_come_back_in_kind():
    x = np.blockarray([jnp.ones((2, 4)), jnp.ones(4)])
    y = aslinearoperator(B) @ x
    assert y.shape == x.shape
    assert_close(np.to_dense(y), B.sum(1))


def test_scipy_and_our_operators_mix():
    ours, theirs = aslinearoperator(sparse.csr_array(B)), scipy.sparse.linalg.aslinearoperator(B)
    x, info = scipy.sparse.linalg.gmres(ours + theirs, vector(), rtol=1e-12)
    assert info == 0
    assert_close(2 * B @ x, vector())


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda op: op @ numpy.ones(5), ValueError, "dimension mismatch"),
        (lambda op: op + aslinearoperator(numpy.eye(3)), ValueError, "shape mismatch"),
        (lambda op: op @ 2, ValueError, r"Use \*"),
        (lambda op: op**-1, ValueError, "integer >= 0"),
        (lambda op: op + B, TypeError, "aslinearoperator"),
        (lambda op: aslinearoperator(jnp.sin), TypeError, r"LinearOperator\(shape"),
        (lambda op: LinearOperator((2, 3, 3), jnp.sin), ValueError, "vmap"),
        (lambda op: LinearOperator((4, 3), jnp.sin), ValueError, r"gave the shape \(3,\)"),
        (lambda op: in_numpy(B, rmatvec=None).H @ vector(), NotImplementedError, "rmatvec="),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(aslinearoperator(B))
