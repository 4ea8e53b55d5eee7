"""lineax on our matrices. The oracle is ``jax.numpy`` on the dense matrix."""

import functools

import jax
import jax.flatten_util
import jax.numpy as jnp
import lineax as lx
import numpy
import optimistix
import pytest

import jnpdispatch as np
from jnpdispatch.interop import lineax as glue
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_same, holey, primitives

pytestmark = pytest.mark.usefixtures("never_densify")
N = 6
B = jnp.linspace(1, 2, N, dtype="float32")
POSITIVE = lx.positive_semidefinite_tag


def system(dtype="float32", is_positive=False):
    dense = holey(numpy.random.default_rng(0), (N, N), dtype=dtype)
    return (dense + dense.conj().T if is_positive else dense) + 14 * numpy.eye(N, dtype=dtype)


MATRICES = {
    "sparse": np.sparse.asarray,
    "dynamic": np.sparse.DynamicArray,
    "view": np.ArrayView,
    "scipy": lambda a: np.sparse.asarray(a).to_scipy(),
    "operator": lambda a: linalg.LinearOperator(a.shape, lambda v: a @ v, dtype=a.dtype),
    "solver": lambda a: np.sparse.factorize(numpy.linalg.inv(a)),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_products(kind):
    dense, b = system("complex64"), (B + 1j).astype("complex64")
    A = glue.operator(MATRICES[kind](dense))
    forms = A, A.T, lx.conj(A), lx.conj(A.T), 2 * A + A.T
    expected = dense, dense.T, dense.conj(), dense.conj().T, 2 * dense + dense.T
    assert_same(jax.jit(lambda b: [x.mv(b) for x in forms])(b), [x @ b for x in expected], 1e-4)
    with np.options(densify="allow"):
        assert_same([x.as_matrix() for x in forms], expected, 1e-4)
        assert_same(lx.diagonal(lx.conj(A)), dense.diagonal().conj(), 1e-4)


SOLVERS = {
    "direct": glue.Direct(),
    "cg": lx.CG(1e-6, 1e-6),
    "gmres": lx.GMRES(1e-6, 1e-6),
    "lsmr": lx.LSMR(1e-6, 1e-6),
}


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        *((name, "sparse", "float32") for name in SOLVERS),
        ("direct", "sparse", "complex64"),
        ("direct", "dynamic", "float32"),
        ("cg", "dynamic", "float32"),
    ],
)
def test_solutions_and_gradients(name, kind, dtype):
    A, tags = MATRICES[kind](system(dtype, name == "cg")), [POSITIVE] * (name == "cg")

    def ours(A, b):
        return lx.linear_solve(glue.operator(A, tags), b, SOLVERS[name]).value

    def both(solve):
        def loss(values, b):
            return jnp.abs(solve(A.with_values(values), b) * 9 + B).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(A.values, B.astype(dtype))

    assert_same(both(ours), both(lambda A, b: jnp.linalg.solve(np.to_dense(A), b)), 1e-3)


def test_direct_solves_eagerly_and_mapped():
    A = glue.operator(np.sparse.asarray(system()))
    found = jax.vmap(lambda b: lx.linear_solve(A.T, b, glue.Direct()).value)(jnp.stack([B, B**2]))
    assert_same(found, jnp.linalg.solve(system().T, jnp.stack([B, B**2], 1)).T)
    singular = glue.operator(np.sparse.eye(N, k=1, dtype="float32"))
    assert lx.linear_solve(singular, B, glue.Direct(), throw=False).result == lx.RESULTS.singular
    assert_same(lx.linear_solve(A + A, B, glue.Direct()).value, jnp.linalg.solve(2 * system(), B))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_direct_finds_the_entries_of_a_function(dtype):
    b = {"u": B[:4].reshape(2, 2).astype(dtype), "v": B[4:].astype(dtype)}
    flat, unflatten = jax.flatten_util.ravel_pytree(b)
    A = np.sparse.asarray(system(dtype))
    f = lx.FunctionLinearOperator(lambda x: unflatten(A @ jax.flatten_util.ravel_pytree(x)[0]), b)
    found = jax.jit(lambda b: lx.linear_solve(f, b, glue.Direct()).value)(b)
    assert_same(found, unflatten(jnp.linalg.solve(system(dtype), flat)))
    assert_same(np.lazy.aslinear(f) @ flat, system(dtype) @ flat, 1e-4)
    assert_same(linalg.gmres(f, b)[0], found, 1e-4)


def test_an_integer_structure_is_promoted():
    A = glue.operator(np.sparse.eye(2, dtype="float32") / 2, input_structure=jnp.arange(2))
    assert_same(A.mv(jnp.ones(2, int)), jnp.full(2, 0.5, "float32"))


def reaction(_, u, rate):
    return 40 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + rate * u * (1 - u**2)


def test_newtons_method():
    def root(rate, solver):
        newton = optimistix.Newton(1e-10, 1e-10, linear_solver=solver)
        adjoint = optimistix.ImplicitAdjoint(solver)
        start = jnp.linspace(0, 1, 200)

        def residual(u, rate):
            return u - 0.1 * reaction(0, u, rate) - start

        return (
            optimistix.root_find(residual, newton, start, rate, adjoint=adjoint).value ** 3
        ).sum()

    with jax.enable_x64(True):
        ours, dense = (
            jax.value_and_grad(functools.partial(root, solver=s)) for s in (glue.Direct(), lx.LU())
        )
        assert_same(jax.jit(ours)(2.0), jax.jit(dense)(2.0), 1e-9)
        assert "[200,200]" in primitives(dense, 2.0) and "[200,200]" not in primitives(ours, 2.0)


def test_lineaxs_dense_solvers_follow_the_policy():
    A = np.sparse.diags([1.0, 4.0, 2.0], [-1, 0, 1], (N, N)).astype("float32")
    expected = jnp.linalg.solve(np.to_dense(A), B)
    assert_same(lx.linear_solve(glue.operator(A, lx.tridiagonal_tag), B).value, expected)
    with pytest.raises(np.DensifyError):
        lx.linear_solve(glue.operator(A), B)
    with np.options(densify="warn"), pytest.warns(np.DensifyWarning):
        lifted = np.lift(lambda A: lx.linear_solve(lx.MatrixLinearOperator(A), B).value)(A)
    assert_same(lifted, expected)


def test_blocks():
    M = np.BlockMatrix.partition(np.sparse.asarray(system()), 4)
    expected = jnp.linalg.solve(system(), B)
    plain, named = (
        np.blockarray([B[:4], B[4:]]),
        np.blockarray({"u": B[:4].reshape(2, 2), "p": B[4:]}),
    )
    for A, b in (glue.operator(M), plain), (glue.operator(M, input_structure=named), named):
        found = lx.linear_solve(A, b, glue.Direct()).value
        assert (found.names, found.shape) == (b.names, b.shape)
        assert_same(found, expected)
    with pytest.raises(ValueError, match="cannot map 4 elements"):
        glue.operator(M, input_structure=B[:4])
    with pytest.raises(TypeError, match="imaginary"):
        glue.operator(1j * M, input_structure=B)


@pytest.mark.parametrize(("sign", "tag"), [(1, POSITIVE), (-1, lx.negative_semidefinite_tag)])
def test_preconditioners(sign, tag):
    line = np.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (24, 24)).astype("float32")
    eye = np.sparse.eye(24, dtype="float32")
    K = sign * (np.kron(line, eye) + np.kron(eye, line))
    A, b = glue.operator(K, tag), jnp.sin(jnp.arange(24 * 24, dtype="float32") ** 2)

    def solve(b, **options):
        return lx.linear_solve(A, b, lx.CG(1e-3, 1e-3), options=options)

    M = glue.preconditioner(A, "amg")
    found = solve(b, preconditioner=M)
    assert found.stats["num_steps"] < solve(b).stats["num_steps"] / 3
    assert_same(found.value, np.linalg.solve(K, b), 2e-3)
    assert_same(jax.grad(lambda c: solve(c, preconditioner=M).value @ b)(b), found.value, 2e-3)


def on_a_graph(size):
    """The residual of a nonlinear network, which gathers by index arrays, and its pattern."""
    heads, tails = numpy.arange(2 * size) % size, (numpy.arange(2 * size) ** 2 + 1) % size

    def residual(u, load):
        flows = jnp.tanh(u[heads] - u[tails])
        return (u - load * jnp.cos(jnp.arange(size))).at[heads].add(flows).at[tails].add(-flows)

    return residual, np.sparse.jacobian_pattern(residual, jnp.zeros(size), 1.0)


def total_of_root(residual, size, solver, load):
    newton = optimistix.Newton(1e-6, 1e-6, linear_solver=solver)
    adjoint = optimistix.ImplicitAdjoint(solver)
    root = optimistix.root_find(residual, newton, jnp.zeros(size), load, adjoint=adjoint)
    return (root.value**2).sum()


def test_newtons_method_with_index_arrays_takes_a_pattern():
    residual, pattern = on_a_graph(300)
    total = functools.partial(total_of_root, residual, 300)
    ours, dense = (
        jax.value_and_grad(functools.partial(total, solver))
        for solver in (glue.Direct(pattern=pattern), lx.LU())
    )
    assert_same(jax.jit(ours)(0.5), jax.jit(dense)(0.5), 1e-4)
    assert "[300,300]" not in primitives(ours, 0.5) and "90000" not in primitives(ours, 0.5)
    with pytest.raises(np.DensifyError, match=r"Direct.*90,000 entries.*pattern="):
        total(glue.Direct(), 0.5)


def test_a_pattern_must_fit():
    operator = lx.FunctionLinearOperator(lambda x: 3 * x + x[::-1], B)
    with pytest.raises(ValueError, match=r"pattern= must be a square matrix"):
        glue.Direct(pattern=numpy.ones((2, 3)))
    with pytest.raises(ValueError, match=r"pattern= has the shape \(2, 2\)"):
        lx.linear_solve(operator, B, glue.Direct(pattern=numpy.eye(2)))
    with pytest.raises(Exception, match="pattern= lacks an entry"):
        jax.block_until_ready(lx.linear_solve(operator, B, glue.Direct(pattern=numpy.eye(N))))
    off_diagonal = glue.Direct(pattern=numpy.eye(N)[::-1])
    assert_same(operator.mv(lx.linear_solve(operator, B, off_diagonal).value), B)
