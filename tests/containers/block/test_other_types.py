"""A registered type beside the built-in ones, and block matrices with names."""

import dataclasses
import io
import pickle
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_identical, assert_same, check

D = numpy.float32([2, 3, 4])
EYE = np.sparse.eye(3, dtype="float32")


@pytest.fixture
def Diagonal(scope):
    return runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/diagonal.py"))["Diagonal"]


def grid(Diagonal):
    return np.BlockMatrix([[Diagonal(jnp.asarray(D)), EYE], [None, 5 * EYE]])


def test_two_storage_types_need_no_dense_form_for_sums_and_products(Diagonal, never_densify):
    x = np.blockarray([EYE, Diagonal(jnp.asarray(D))])
    check(np.sum, x)
    check(lambda x: np.mean(2 * x), x)
    check(np.matmul, grid(Diagonal), jnp.arange(6.0, dtype="float32"))
    check(np.lift(jnp.matmul), grid(Diagonal), jnp.arange(6.0, dtype="float32"))


@pytest.mark.parametrize(
    "f",
    [
        lambda M: M @ M,
        lambda M: M + M.T,
        lambda M: np.linalg.solve(M, jnp.ones(6, "float32")),
        lambda M: np.linalg.cholesky(M @ M.T),
        lambda M: np.trace(M),
        lambda M: M.max(0),
    ],
)
def test_two_storage_types_in_a_matrix(Diagonal, f):
    with np.options(densify="allow"):
        check(f, grid(Diagonal))


def test_two_storage_types_in_an_array(Diagonal):
    x = np.blockarray([EYE, Diagonal(jnp.asarray(D))])
    flat, flipped = np.to_dense(x), np.to_dense(x[::-1])
    with np.options(densify="allow"):
        assert_same(
            [np.ravel(x), x * x[::-1], np.vdot(x, x[::-1]), np.median(x)],
            [flat, flat * flipped, flat @ flipped, jnp.median(flat)],
        )
    with np.options(densify="raise"), pytest.raises(np.DensifyError, match="Diagonal"):
        x + x[::-1]


def test_a_handler_for_the_pair_or_a_conversion_comes_first(Diagonal, never_densify):
    x, y = np.blockarray([EYE]), np.blockarray([Diagonal(jnp.asarray(D))])
    np.add.register(np.SparseArray, Diagonal)(lambda a, b: b)
    assert (x + y)[0] is y[0]
    extend.container(
        Diagonal,
        materialize=lambda m: jnp.diag(m.entries),
        to_coo=lambda m: (m.entries, numpy.diag_indices(3), (3, 3)),
        replace=True,
    )
    assert isinstance((x - y)[0], np.SparseArray)
    assert_same(np.block(grid(Diagonal)), np.to_dense(grid(Diagonal)))


@pytest.mark.parametrize("derives", [False, True])
def test_products_follow_from_matmul(Diagonal, derives, never_densify):
    A, x = Diagonal(jnp.asarray(D)), jnp.arange(6.0, dtype="float32").reshape(2, 3)
    if derives:
        extend.derive(Diagonal, np.matmul)
        check(lambda A: np.linalg.matrix_power(A, 3), A, kind=Diagonal)
        check(lambda A, x: np.linalg.multi_dot([A, A, x.T]), A, x)
    check(lambda A, x: (np.dot(A, x.T), A.dot(x[0]), np.matvec(A, x), np.matvec(A, x[0])), A, x)
    # A new function, since JAX 0.10 may take another test's dataclass for this one in jit's cache.
    check(lambda A: np.dot(A, A), A, kind=Diagonal)
    level = extend.support_matrix([Diagonal], ["dot"])["dot"]["Diagonal"]
    assert level == ("keeps structure" if derives else "lifted")
    with np.options(densify="allow"):
        check(lambda A, x: (np.vecmat(1j * x, A), np.dot(A, 2.0)), A, x)


def test_the_manuals_type_is_right_under_vmap(Diagonal):
    entries = jnp.arange(9.0, dtype="float32").reshape(3, 3)
    batch = jax.vmap(Diagonal)(entries)
    assert_same(batch, jax.vmap(jnp.diag)(entries))
    with np.options(densify="allow"):
        check(lambda B: (np.trace(B), B @ D, np.sum(B), B + B), batch)


def test_check_container_catches_a_type_that_is_not(scope):
    @extend.container(materialize=lambda m: jnp.diag(m.entries))
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, eq=False)
    class Careless(extend.Operators):
        entries: jax.Array

    def make(values):
        return Careless(jnp.diag(values)) if values.shape == (4, 4) else None

    report = np.testing.check_container(make, functions=["sin"], checks=["vmap"])
    assert report.wrong["sin"].startswith("batch")


STATE = {"u": jnp.array([1.0, 2.0]), "p": jnp.array([3.0, 5.0])}


def residual(x):
    return np.blockarray({"u": x["u"] ** 2 + x["p"], "p": 7 * x["p"] + x["u"][::-1]})


def named_matrix():
    x = np.blockarray(STATE)
    return np.BlockMatrix.from_jacobian(jax.jacfwd(residual)(x), like=x)


@pytest.mark.parametrize(
    "f",
    [
        np.matmul,
        np.linalg.solve,
        lambda M, x: x @ M,
        lambda M, x: linalg.gmres(M, x, rtol=1e-6)[0],
        lambda M, x: linalg.lsqr(M, x)[0],
        linalg.spsolve,
        lambda M, x: linalg.aslinearoperator(M) @ x,
        lambda M, x: np.linalg.solve(2 * np.lazy.aslinear(M), x),
        lambda M, x: (2 * M + M @ M).T @ x,
        lambda M, x: np.linalg.solve_triangular(M.at[0, 1].set(None), x, lower=True),
    ],
)
def test_a_vector_is_paired_by_name(f):
    M, x = named_matrix(), np.blockarray(STATE)
    wanted = f(np.BlockMatrix(M.blocks), x).to_dict()
    found = jax.jit(lambda M, state: f(M, np.blockarray(state)))(M, STATE)  # it sorts the dict
    assert found.names == ("p", "u")
    assert_same(found.to_dict(), wanted)
    assert_same(f(M, x).to_dict(), wanted)


def test_rows_and_columns_have_their_own_names():
    def f(x):
        return {"b": x["u"] * x["p"], "a": x["u"].sum(keepdims=True)}

    M = np.BlockMatrix.from_jacobian(jax.jacfwd(f)(STATE), like=STATE)
    assert_same((M @ np.blockarray(STATE)).to_dict(), jax.jvp(f, (STATE,), (STATE,))[1])
    assert (M[1:] @ np.blockarray(STATE)).names == ("b",)


def test_names_that_cannot_be_paired_are_an_error():
    M, flipped = named_matrix(), np.blockarray(STATE)[::-1]
    other = np.BlockMatrix.from_jacobian(jax.jacfwd(lambda x: x)(flipped), like=flipped)
    for call in (
        lambda: M @ np.blockarray({"u": STATE["u"], "v": STATE["p"]}),
        lambda: M + other,
        lambda: M @ other,
        lambda: linalg.gmres(M, np.blockarray({"u": STATE["u"], "v": STATE["p"]})),
        lambda: np.interop.lineax.operator(M, input_structure=flipped),
    ):
        with pytest.raises(ValueError, match=r"\('u', 'p'\).* by position"):
            call()


def test_names_are_stored():
    M, file = named_matrix(), io.BytesIO()
    np.save(file, M)
    program = jax.export.deserialize(jax.export.export(jax.jit(lambda M: M))(M).serialize())
    for found in (
        np.load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(M)),
        program.call(M),
    ):
        assert_identical(found, M)


def test_a_registered_type_in_solvers(Diagonal, never_densify):
    """It has a product from one side only."""
    b = jnp.arange(6.0, dtype="float32")

    def solve(d):
        M = np.BlockMatrix([[Diagonal(d), None], [None, 5 * EYE]])
        return linalg.cg(M, b)[0]

    assert_same(solve(jnp.asarray(D)), b / numpy.float32([2, 3, 4, 5, 5, 5]))
    assert_same(jax.jit(jax.grad(lambda d: solve(d).sum()))(D), -b[:3] / D**2, 1e-4)
    assert_same(linalg.lsqr(Diagonal(jnp.asarray(D)), b[:3])[0], b[:3] / D, 1e-4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("factorize", lambda A: np.sparse.factorize(A)(D)),
        ("spsolve", lambda A: linalg.spsolve(A, D)),
        ("preconditioner", lambda A: np.sparse.preconditioner(A, "amg")(D)),
        ("diagonal", lambda A: np.sparse.preconditioner(A, "jacobi")(D)),
    ],
)
def test_what_needs_a_registered_types_entries_follows_the_policy(Diagonal, name, call):
    with np.options(densify="raise"), pytest.raises(np.DensifyError, match=f"{name}.*Diagonal"):
        call(Diagonal(jnp.asarray(D)))
    with np.options(densify="allow"):
        assert_same(call(Diagonal(jnp.asarray(D))), numpy.ones(3, "float32"))
