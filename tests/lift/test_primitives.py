"""What each primitive becomes."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
import pytest
from jax import lax

import jnpdispatch as np
from jnpdispatch._lift import primitives, rules
from tests.helpers import assert_same
from tests.lift.checks import N, X, check_gradient, check_lifted, matrix, of_kind, slow

ROWS = numpy.array([3, -1, 3, 0])

STAYS_SPARSE = {
    "where": lambda A: jnp.where(A > 0, A, 0),
    "maximum": lambda A: jnp.maximum(A, 0),
    "relu": jax.nn.relu,
    "scaled rows": lambda A: A * X[:, None] / X,
    "slices": lambda A: A[2:, ::2],
    "plus eye": lambda A: A + jnp.eye(N),
    "band": lambda A: 2 * jnp.eye(N, k=1) - A - jnp.diag(X),
    "normalised": lambda A: jnp.diag(X) @ A @ jnp.diag(X).T,
    "triangles": lambda A: jnp.tril(A, 1) + jnp.triu(A) * jnp.tri(N),
    "off the diagonal": lambda A: jnp.where(jnp.eye(N, dtype=bool), 0, A) * (1 - jnp.eye(N, k=1)),
    "outer sum": lambda A: jnp.where(A != 0, X[:, None] + X, 0),
    "through dense steps": lambda A: jax.nn.gelu(A) + jax.nn.leaky_relu(A) + A * jnp.exp(A.T),
    "nameless": lambda A: lax.erf(A) + jnp.round(A) + lax.clamp(-1.0, A, 1.0).astype(A.dtype),
    "powers": lambda A: A**3 + jnp.abs(A) ** 1.5 + jnp.clip(A, -1, 2) + jnp.nan_to_num(A),
    "rows": lambda A: A[ROWS][:, ROWS],
    "joined": lambda A: jnp.block([[A, jnp.zeros((N, 2))], [A.T, A[:, :2]]]),
}
ONLY_STATIC = {
    "reshaped": lambda A: lax.reshape(A, (1, N * N), (1, 0)).squeeze(0)[::-2],
    "stacked": lambda A: jnp.moveaxis(jnp.stack([A, -A], 1), 0, 2).max(1),
    "spread": lambda A: lax.broadcast_in_dim(A, (N, 2, N), (0, 2)) + jnp.tile(A[:, None], (2, 1)),
    "padded": lambda A: lax.pad(jnp.pad(A, 1), jnp.zeros((), A.dtype), [(-2, 1, 0), (0, -1, 0)]),
    "split": lambda A: (jnp.split(A, [2]), jnp.unstack(A, axis=1), jnp.roll(A, 2, 0)),
    "diagonal": lambda A: jnp.diag(A, 1),
    "kron": lambda A: jnp.kron(jnp.eye(2), A),
    "apart": lambda A: jnp.stack([A, A.T])[ROWS % 2, 1:3, ROWS],
    "taken": lambda A: (jnp.take(A, ROWS[:, None], 1), A[jnp.arange(3), 1], A[1:4, ROWS]),
    "window": lambda A: lax.dynamic_slice(A, (4, 1), (2, 3)),
    "updated": lambda A: A.at[1, 2].set(3).at[ROWS, 1:3].add(X[:2]).at[:, 0].multiply(2),
    "cleared": lambda A: A.at[:, ROWS[:2]].set(0).at[2].max(1),
    "placed": lambda A: lax.dynamic_update_slice(jnp.zeros((7, 7), A.dtype), A, (4, 1)),
    "scattered": lambda A: jnp.zeros((N, 9), A.dtype).at[:, ROWS].add(A[:, 1:]),
}
REDUCES = {
    "products": lambda A: (A @ X, X @ A, A.T @ X, jnp.outer(X, X) @ A.T),
    "mapped over rows": lambda A: jax.vmap(lambda row: jnp.outer(X[:2], X) @ row)(A),
    "einsum": lambda A: jnp.einsum("ij,bjk->kib", A, jnp.arange(30.0).reshape(2, N, 3)),
    "sums": lambda A: (A.sum(), A.mean(0), A.max(1), A.min(), jnp.linalg.norm(A), jnp.trace(A)),
}
DENSE = {
    "squared": lambda A: A @ A,
    "cos": lambda A: jnp.cos(A) + 1,
    "out of range": lambda A: jnp.take(A, jnp.array([7, 1]), 0, fill_value=2),
    "dropped": lambda A: A.at[jnp.array([7, 1])].set(2),
    "applied": lambda A: A.at[1].apply(jnp.cos),
    "interior": lambda A: lax.pad(A, jnp.ones((), A.dtype), [(0, 1, 1), (0, 0, 0)]),
    "scans": lambda A: (jnp.cumsum(A, 1), lax.cumsum(A, 0, reverse=True)),
    "traced index": lambda A: (A[jnp.argmax(A @ X)], A[jnp.argsort(A @ X)], jnp.sort(A)),
    "along an axis": lambda A: jnp.take_along_axis(A, ROWS[None] % N, 1),
    "traced window": lambda A: lax.dynamic_slice(A, (jnp.argmax(A @ X), 1), (2, 1)),
    "empty": lambda A: (jnp.max(A[:0], 0, initial=-1), jnp.concatenate([A[:0], A]), A[:, :0].T),
}
KINDS = ["sparse", "dynamic", "blocks", "factored", *slow("view", "windows", "lazy", "bcoo")]


@pytest.mark.parametrize("name", STAYS_SPARSE | ONLY_STATIC)
def test_sparse_results(name, never_densify):
    check_lifted((STAYS_SPARSE | ONLY_STATIC)[name], matrix(), kind=np.SparseArray)


@pytest.mark.parametrize("name", STAYS_SPARSE)
def test_dynamic_results(name, never_densify):
    check_lifted(STAYS_SPARSE[name], of_kind("dynamic"), kind=np.sparse.DynamicArray, eagerly=False)


def together(*tables):
    return lambda A: [f(A) for table in tables for f in table.values()]


@pytest.mark.parametrize("kind", ["sparse", "dynamic"])
def test_dense_results_need_no_dense_matrix(kind, never_densify):
    check_lifted(together(REDUCES), of_kind(kind), kind=jax.Array)
    check_gradient(together(REDUCES), of_kind(kind))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_values_of_every_type(kind, scope):
    with np.options(densify="allow"):
        f = together(STAYS_SPARSE, ONLY_STATIC, REDUCES, DENSE)
        check_lifted(f, of_kind(kind), eagerly=False)


@pytest.mark.parametrize("kind", ["sparse", "dynamic", "blocks"])
def test_gradients(kind):
    smooth = {name: f for name, f in STAYS_SPARSE.items() if name != "powers"}
    with np.options(densify="allow"):
        check_gradient(together(smooth), of_kind(kind))


@pytest.mark.parametrize("name", list(STAYS_SPARSE)[:12])
def test_a_million_rows(name, never_densify, monkeypatch):
    n = 10**6
    monkeypatch.setitem(globals(), "N", n)
    monkeypatch.setitem(globals(), "X", jnp.ones(n))
    A = np.sparse.from_coo([-1.0, 2.0, 3.0], ([2, 4, n - 1], [4, 2, n - 2]), (n, n))
    result = jax.eval_shape(np.lift(STAYS_SPARSE[name]), A)
    assert isinstance(result, np.SparseArray) and result.nnz <= 2 * n + 3


def test_values_at_a_million_rows(never_densify):
    n = 10**6
    A = np.sparse.diags([-1.0, 2.0], [-1, 1], (n, n))
    result = np.lift(lambda A: jax.nn.relu(jnp.tril(A, 1)) + jnp.eye(n))(A)
    assert (result.to_scipy() != np.sparse.diags([1.0, 2.0], [0, 1], (n, n)).to_scipy()).nnz == 0


def test_a_mask_stores_only_what_it_keeps():
    assert np.lift(jnp.tril)(matrix()).nnz == np.tril(matrix()).nnz


def test_a_large_product_is_read_only_at_the_entries(never_densify, rng):
    n = 10**5
    A, U = np.sparse.diags([2.0], [3], (n, n)), rng.random((n, 2), "float32")
    found = jax.jit(np.lift(lambda A, U: A * (U @ (2 * U).T).T))(A, U)
    assert_same(found.values, 4 * (U[:-3] * U[3:]).sum(1).astype(A.dtype))


def test_primitives_that_differ_from_their_namesakes():
    def f(A):
        narrow, counts = (40 * A).astype("int8"), jnp.arange(1, N + 1, dtype="int32")
        return (
            *(g(A, jnp.full_like(A, n)) for g in (lax.div, lax.rem) for n in (-3, 0)),
            *(A // -3, A % 3, lax.shift_right_logical(A, jnp.ones_like(A)), A.astype("uint32") * 2),
            *(lax.reduce_sum(narrow, (0, 1)), lax.reduce_or(A, (0,)), lax.reduce_and(~A, (1,))),
            *(g(A, counts[:, None] + counts) for g in (lax.div, lax.rem)),
            lax.select_n(abs(A) % 3, A, -A, 2 * A),
            lax.dot(narrow, narrow, preferred_element_type="int32"),
            lax.argmax(A, 1, "int8"),
            jnp.minimum(A.astype("uint32"), jnp.uint32(4 * 10**9)),
        )

    with np.options(densify="allow"):
        check_lifted(f, (2 * matrix()).astype("int32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "bool"])
def test_dtypes(dtype):
    def f(A):
        return A * 2, A.conj() @ A.T, jnp.where(A != 0, 1, A), A.real + jnp.eye(N, dtype=A.dtype)

    with np.options(densify="allow"):
        check_lifted(f, matrix(dtype=dtype))


def test_functions_of_other_types_are_used(Diagonal, Quantity, never_densify):
    D = Diagonal(X)
    check_lifted(lambda D: 2 * jnp.sin(D) @ D - D, D, kind=Diagonal)
    check_lifted(lambda D: (D @ X, D.sum(), jax.vmap(lambda x: D @ x)(jnp.outer(X[:2], X))), D)
    speed = np.lift(lambda s, t: jnp.linalg.norm(s / t))(
        Quantity(X, (1, 0, 0)), Quantity(X, (0, 0, 1))
    )
    assert (speed.value, speed.unit) == (pytest.approx(N**0.5), (1, 0, -1))
    with pytest.raises(np.DispatchError, match=r"Quantity as a dense.*\.value.*primitive sort"):
        np.lift(jnp.sort)(Quantity(X, (1, 0, 0)))


@pytest.mark.parametrize("name", ["sin", "transpose"])
def test_what_a_newer_jax_changes_costs_only_structure(name):
    """A known name with a new parameter, and an unknown name."""
    for called, params in (name, {"permutation": (1, 0), "shift": 1}), (f"{name}2", {"shift": 1}):
        primitive = jax.extend.core.Primitive(called)
        primitive.def_abstract_eval(lambda x, **_: x)
        primitive.def_impl(lambda x, shift, **_: x + shift)
        with pytest.warns(np.DensifyWarning, match=f"primitive {called}"):
            found = np.lift(primitive.bind)(matrix(), **params)
        assert_same(found, np.to_dense(matrix()) + 1)


def test_the_tables_name_real_primitives():
    known = {getattr(x, "name", None) for x in vars(jax.extend.core.primitives).values()}
    known |= {getattr(x, "name", None) for x in vars(lax).values()}
    unlisted = {*rules.RULES, *primitives.ELEMENTWISE} - known
    assert unlisted <= {"log2", "one_minus_square", "stack", "unstack", "tile", "scatter-sub"}
