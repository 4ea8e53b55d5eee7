"""Arguments, results, the densify policy and ``np.explain``."""

import functools
import inspect
import typing
import warnings

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax import lax

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.helpers import assert_same, dense, primitives
from tests.lift.checks import N, X, check_lifted, matrix, of_kind


def test_with_no_container_nothing_is_traced():
    assert np.lift(lambda x, *, y: (x, y))(X, y="text")[0] is X
    assert np.lift(lambda x: float(x[0].sum()))(np.blockarray([X])) == X.sum()
    assert np.lift(jnp.sum).__doc__ == jnp.sum.__doc__
    with pytest.raises(TypeError, match=r"np\.lift\(f\)\(x\)"):
        np.lift(matrix())


def test_other_arguments_and_results_pass_untouched():
    notes, marker, A = [], object(), matrix()

    def f(tree, count, notes, *, mode):
        assert isinstance(tree["A"], jax.Array) and tree["marker"] is marker
        notes.append(mode)
        return {"y": tree["A"][:count] @ tree["x"], "name": mode, "count": count, "A": tree["A"]}

    found = np.lift(f)({"A": A, "x": X, "marker": marker}, 2, notes, mode="quick")
    assert (found["name"], found["count"], notes) == ("quick", 2, ["quick"]) and found["A"] is A
    assert_same(found["y"], np.to_dense(A)[:2] @ X)


def test_containers_in_a_partial_or_a_methods_owner(never_densify):
    class Layer(typing.NamedTuple):
        weight: object

        def apply(self, x):
            return jnp.dot(self.weight, x)

    A = matrix()
    for f in Layer(A).apply, functools.partial(jnp.dot, A), functools.partial(Layer(A).apply):
        assert_same(np.lift(f)(X), A @ X)


@pytest.mark.devices(2)
def test_in_a_shard_map(never_densify):
    def f(batch, B, x):
        A = jnp.where(batch[0] > 0, batch[0], 0)
        start = lax.pcast(jnp.zeros_like(x), "i", to="varying")
        y = lax.fori_loop(0, 2, lambda _, y: B @ (y + jax.nn.relu(A) @ x), start)
        return lax.psum(y, "i")

    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    spread = jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P(), jax.P()), out_specs=jax.P())
    args = np.sparse.batch([of_kind("dynamic"), -of_kind("dynamic")]), matrix(1), X

    def both(f, *args):
        return jax.jit(jax.value_and_grad(lambda *args: spread(f)(*args).sum(), 2))(*args)

    assert_same(both(np.lift(f), *args), both(f, *dense(args)))


def test_blocks_are_lifted_one_by_one(never_densify):
    x = np.blockarray([matrix(), np.blockarray([X, of_kind("dynamic")])])
    found = np.lift(lambda x: jax.tree.map(jax.nn.relu, x))(x)
    assert isinstance(found[0], np.SparseArray) and isinstance(found[1][1], np.sparse.DynamicArray)
    assert_same(found, np.maximum(np.to_dense(x), 0))


def test_scipys_matrices_are_seen_as_arrays(never_densify):
    def f(A):
        return A * A, A.sum(0), A[1], lax.fori_loop(0, 2, lambda _, B: -B, A)

    for A in sparse.csr_matrix(matrix()), sparse.csr_matrix(matrix()).to_scipy().tolil():
        assert_same(np.lift(f)(A), f(np.to_dense(matrix())))


def test_our_own_functions_and_nested_lifts(never_densify):
    B = matrix(1)
    check_lifted(lambda A, x: np.lift(jnp.tanh)(A) @ (B @ x) + np.sum(A, 0), matrix(), X)


def test_the_program_is_that_of_our_own_functions():
    def layer(xp):
        return lambda A, W, d: xp.tanh(xp.maximum(A * d[:, None], 0) @ W).sum()

    args = matrix(), jnp.ones((N, 3)), X
    costs = [
        jax.jit(f).lower(*args).compile().cost_analysis()["flops"]
        for f in (np.lift(layer(jnp)), layer(np))
    ]
    assert costs[0] == costs[1] > 0


def test_plain_steps_run_as_they_were_written():
    def f(A, x):
        return A, jnp.linalg.eigh(jnp.diag(x) + x[:, None])[0], jnp.eye(3), jnp.zeros(2)

    found = check_lifted(f, matrix(), X)
    assert all(isinstance(x, jax.Array) for x in found[1:])
    assert "iota" not in primitives(np.lift(lambda A: (jnp.eye(3), A)[1]), matrix())


def test_a_jitted_step_with_no_container_rounds_as_it_did():
    def edges(A):
        return jnp.linspace(0, A.max(), 11)

    A = np.sparse.asarray([0, 15, 25])
    assert_same(np.lift(edges)(A), edges(np.to_dense(A)), 0)


def test_a_long_chain():
    def f(A, x):
        y = x[:, None] + x
        for _ in range(300):
            y = 0.25 * (y + y) + jnp.ones(N)
        return A * y

    check_lifted(f, matrix(), X, eagerly=False)


def test_no_tracer_leaks():
    def f(A, x):
        mask = x[:, None] > x
        return (
            lax.fori_loop(0, 2, lambda _, y: jax.nn.relu(A * mask) @ y + jnp.eye(N) @ y, x) @ mask
        )

    with jax.checking_leaks():
        check_lifted(f, matrix(), X)


def densifying(A):
    B = A @ A
    return jnp.sort(B), inspect.currentframe().f_lineno


def test_the_warning_names_the_primitive_and_the_line():
    with np.options(densify="allow"):
        np.lift(lambda A: jnp.sort(A))(matrix())  # JAX keeps this line with its program for sort
    with pytest.warns(np.DensifyWarning) as caught:
        _, line = np.lift(densifying)(matrix())
    (warning,) = caught
    assert f"primitive sort, at {__file__}:{line}:" in str(warning.message)
    assert warning.filename == __file__
    with np.options(densify="raise"), pytest.raises(np.DensifyError, match=f"sort.*py:{line}:"):
        np.lift(jax.jit(lambda A: densifying(A)[0]))(matrix())
    with pytest.warns(np.DensifyWarning, match=f"primitive sort, at {__file__}"):
        np.lift(jnp.sort)(matrix())
    with warnings.catch_warnings(action="error"), pytest.raises(np.DensifyWarning) as raised:
        np.cos(matrix())
    assert "primitive" not in str(raised.value)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda A: jnp.cos(A).sum(), "cos"),
        (lambda A: A + jnp.tri(len(A)), "add"),
        (lambda A: jnp.fft.fft(A), "fft"),
        (lambda A: jnp.linalg.solve(A, jnp.ones(len(A))), "lu"),
    ],
)
def test_the_limit_holds_before_anything_is_allocated(f, name):
    with pytest.raises(np.DensifyError, match=f"densify_limit.*primitive {name}, at .*test_lift"):
        np.lift(f)(np.sparse.eye(10**6))


def test_explain(capsys):
    def f(A, x, *, view):
        jax.debug.print("it ran")
        return jnp.cos(A) @ x, lax.map(lambda s: jnp.sort(s * A)[0], x[:2]), A @ x, jnp.sort(view)

    n = 10**6
    text = np.explain(np.lift(f), np.sparse.eye(n), numpy.ones(n), view=np.ArrayView(X))
    head, *lines = text.splitlines()
    assert head == "np.lift(f)(SparseArray, ArrayView)" and not capsys.readouterr().out
    assert [line.split()[3] for line in lines] == ["cos,", "sort,", "sort,"]
    assert all(__file__ in line for line in lines)
    assert lines[0].endswith(f"densifies a SparseArray of shape ({n}, {n})")
    assert "keeps its structure" in np.explain(np.lift(jax.nn.gelu), matrix())
