"""Other libraries' code, as they ship it, with sparse inputs and with sparse weights."""

import functools
import importlib
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from jax.experimental.ode import odeint
from jax.scipy.sparse import linalg

import jnpdispatch as np
from tests import released
from tests.helpers import assert_identical, assert_same, dense, temporaries
from tests.lift.checks import N, X, check_gradient, check_lifted, matrix, of_kind

pytestmark = pytest.mark.usefixtures("never_densify")
both_types = pytest.mark.parametrize("kind", ["sparse", "dynamic"])
KEY = jax.random.key(0)
BATCH = jnp.outer(X[:3], X - 1)


@pytest.fixture
def nnx():
    """It imports JAX's internals, so a new JAX can break it. It must load on the oldest."""
    if jax.__version__.startswith("0.10."):
        return importlib.import_module("flax.nnx")
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def check(f, *args):
    check_lifted(f, *args)
    check_gradient(f, *args)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.3, deterministic=False)(nn.relu(x))
        return nn.Dense(2)(nn.LayerNorm()(nn.remat(nn.Dense)(N, name="first")(x)))


@both_types
def test_linen(kind):
    A, model = of_kind(kind), Network()
    variables = np.lift(model.init)(KEY, A)
    assert_identical(variables, model.init(KEY, np.to_dense(A)))
    apply = functools.partial(model.apply, rngs={"dropout": KEY})
    check(apply, variables, A)
    variables["params"]["first"]["kernel"] = A
    check(apply, variables, BATCH)


@both_types
def test_nnx(kind, nnx):
    A, model = of_kind(kind), nnx.Linear(N, N, rngs=nnx.Rngs(0))
    assert_same(np.lift(model)(A), model(np.to_dense(A)))
    model.kernel = nnx.Param(A)
    assert_same(np.lift(model)(BATCH), BATCH @ np.to_dense(A))
    graph, state = nnx.split(model)
    check(lambda state, x: nnx.merge(graph, state)(x), state, BATCH)


@pytest.mark.parametrize("is_weight", [True, False], ids=["sparse weight", "sparse input"])
def test_nnx_state_is_updated(is_weight, nnx):
    def make(kernel):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(N, N, rngs=rngs), nnx.BatchNorm(N, rngs=rngs)
        layers[0].kernel = nnx.Param(kernel)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    kernel, x = (matrix(), BATCH) if is_weight else (jnp.outer(X, X), matrix())
    ours, theirs = make(kernel), make(dense(kernel))
    np.explain(np.lift(ours), x)
    for _ in range(2):
        assert_same(np.lift(ours)(x), theirs(dense(x)), 1e-4)
    nnx.jit(lambda model, x: np.lift(model)(x))(ours, x)
    theirs(dense(x))
    assert_same(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat))
    assert nnx.state(ours, nnx.Param)["layers"][0]["kernel"].get_value().shape == (N, N)


def test_nnx_state_is_never_dropped_silently(nnx):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(np.DispatchError, match=r"several paths.*nnx\.split"):
        np.lift(nnx.Sequential(dropout, dropout))(matrix())
    graph, state = nnx.split(dropout)

    @np.lift
    def step(state, A):
        model = nnx.merge(graph, state, copy=True)
        return model(A), nnx.state(model)

    first, state = step(state, matrix())
    assert not np.array_equal(first, step(state, matrix())[0])


@both_types
def test_equinox(kind):
    A, model = of_kind(kind), eqx.nn.MLP(N, 2, N, 1, key=KEY)
    arrays, rest = eqx.partition(model, eqx.is_array)
    check(lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), arrays, A)
    pruned = eqx.tree_at(lambda m: m.layers[0].weight, model, A)
    assert_same(np.lift(pruned)(X), eqx.tree_at(lambda m: m.layers[0].weight, model, dense(A))(X))
    arrays, rest = eqx.partition(pruned, eqx.is_array)
    check(lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), arrays, BATCH)


def test_training_a_sparse_weight():
    model = eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(N, N, key=KEY), matrix())
    loss = np.lift(lambda model: optax.l2_loss(jax.vmap(model)(BATCH), BATCH).mean())
    optimiser = optax.adam(0.1)

    @eqx.filter_jit
    def step(model, state):
        updates, state = optimiser.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    trained, state = model, optimiser.init(model)
    for _ in range(50):
        trained, state = step(trained, state)
    assert loss(trained) < loss(model) / 10 and trained.weight.nnz == model.weight.nnz


@both_types
def test_optax_losses(kind):
    def losses(logits, labels):
        names = "l2_loss huber_loss log_cosh softmax_cross_entropy safe_softmax_cross_entropy"
        found = [getattr(optax.losses, name)(logits, labels) for name in names.split()]
        return found, optax.l2_loss(labels), optax.cosine_similarity(labels, logits, epsilon=0.1)

    check(losses, jnp.outer(X, X - 1), abs(of_kind(kind)))


@both_types
@pytest.mark.parametrize("solve", [linalg.cg, linalg.bicgstab, linalg.gmres])
def test_iterative_solvers(solve, kind):
    B = matrix()
    A = (B + B.T if solve is linalg.cg else B) + 12 * np.sparse.eye(N, dtype=B.dtype)
    A = np.sparse.DynamicArray(A) if kind == "dynamic" else A
    check_lifted(lambda A, b: solve(A, b)[0], A, X, eagerly=False)
    check_gradient(lambda A, b: solve(A, b, M=lambda r: r / jnp.diag(A).sum())[0], A, X)


def test_odeint():
    def solve(A, y):
        return odeint(lambda y, t, A: A @ y, y, jnp.array([0, 0.1], y.dtype), A)

    check_gradient(solve, matrix(), X)


def test_a_wide_layer_needs_no_dense_features():
    layer, A = nn.Dense(8), np.sparse.eye(100_000, 50_000)
    gradient = jax.grad(np.lift(lambda variables, A: layer.apply(variables, A).var()))
    assert temporaries(gradient, np.lift(layer.init)(KEY, A), A) < 30e6


@pytest.mark.parametrize("name", released.containers())
def test_flax_saves_every_container(name):
    model = {"params": {"kernel": released.containers()[name], "bias": X}}
    blank = jax.tree.map(jnp.zeros_like, model)
    assert_identical(serialization.from_bytes(blank, serialization.to_bytes(model)), model)


def test_flax_restores_the_pattern_that_was_saved():
    saved = serialization.to_bytes([matrix(0)])
    assert_identical(serialization.from_bytes([matrix(1)], saved), [matrix(0)])
    with pytest.raises(ValueError, match="SparseArray is not one"):
        serialization.from_bytes([matrix()], serialization.to_bytes([X]))


def test_flax_saves_an_nnx_model(nnx):
    model = nnx.Linear(N, N, rngs=nnx.Rngs(0))
    model.kernel = nnx.Param(matrix())
    state = nnx.to_pure_dict(nnx.state(model))
    assert_identical(serialization.from_bytes(state, serialization.to_bytes(state)), state)


@pytest.mark.parametrize("order", ["jnpdispatch as np, flax", "flax, jnpdispatch as np"])
def test_flax_may_be_imported_first_or_last(order):
    code = f"import {order}; flax.serialization.to_bytes(np.sparse.eye(2))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
