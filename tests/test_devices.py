"""Containers on four virtual CPU devices."""

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax.sharding import AxisType, NamedSharding

import jnpdispatch as np
from tests.helpers import assert_same, holey

P = jax.P


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(request.param,))
    with jax.set_mesh(mesh):
        yield mesh


@pytest.mark.devices(4)
def test_a_sharding_per_block(mesh, rng):
    plain = np.blockarray([holey(rng, (8, 3), 1), holey(rng, (2, 12), 1), holey(rng, 5, 1)])
    shardings = [NamedSharding(mesh, spec) for spec in (P("x"), P(None, "x"), P())]
    x = jax.device_put(plain, np.BlockArray(shardings))
    for result in x, 2 * x + x, np.zeros(x.shape, device=tuple(shardings)):
        assert all(
            s.is_equivalent_to(t, n)
            for s, t, n in zip(result.sharding, shardings, x.ndim, strict=True)
        )
    for f in np.sum, np.linalg.norm, np.var, np.max, lambda v: np.vdot(v, v):
        assert_same(f(x), f(numpy.concatenate([numpy.ravel(block) for block in plain])))
        program = jax.jit(f).lower(x).compile().as_text()
        assert "all-reduce" in program and "all-gather" not in program


@pytest.mark.devices(4)
def test_shard_map(mesh):
    x = jax.device_put(
        np.blockarray([np.arange(8.0), np.ones((4, 2))]), NamedSharding(mesh, P("x"))
    )
    total = jax.shard_map(
        lambda v: jax.lax.psum(np.sum(v * 2), "x"), in_specs=P("x"), out_specs=P()
    )
    assert total(x) == 72
    A = np.sparse.diags([1.0, 2.0], [0, 1], (3000, 3000))
    batch = jax.device_put(
        jax.vmap(lambda t: (t * A, t * np.lazy.tri(3000)))(np.arange(4.0)),
        NamedSharding(mesh, P("x")),
    )
    products = jax.shard_map(
        lambda ms: [(m @ np.ones(3000))[:, 1] for m in ms], in_specs=P("x"), out_specs=P("x")
    )
    assert [y.tolist() for y in products(batch)] == [[0, 3, 6, 9], [0, 2, 4, 6]]


@pytest.mark.devices(4)
def test_replicated_containers(mesh):
    for x in (
        np.sparse.eye(4),
        np.lazy.tri(4),
        np.ArrayView(np.eye(4)).T,
        np.BlockMatrix.partition(np.eye(4), 2),
    ):
        assert_same(
            jax.device_put(x, NamedSharding(mesh, P())) @ np.arange(4.0),
            np.to_dense(x) @ np.arange(4.0),
        )


@pytest.mark.devices(4)
def test_blocks_on_different_devices():
    devices = tuple(jax.devices()[1:3])
    x = np.full(((2,), (3,)), 2.0, device=devices).at[0].add(1)
    assert (x + x).device == np.sin(2.0 * x).device == devices
    flat = np.array([3.0, 3, 2, 2, 2])
    for f in (
        np.sum,
        np.var,
        np.linalg.norm,
        np.argmin,
        np.median,
        lambda v: v @ v,
        lambda v: v / np.linalg.norm(v),
    ):
        assert_same(f(x), f(flat))


@pytest.mark.devices(4)
@pytest.mark.parametrize("size", [8, 2000])  # in row-major order, and by diagonals
def test_columns_that_are_split_on_an_explicit_mesh(size):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    A = np.sparse.diags([-1.0, 3, 2], [-1, 0, 1], (size, size), "float32")
    X = jnp.arange(8.0 * size, dtype="float32").reshape(size, 8) % 5

    def products(A, X):
        return A @ X, A.T @ X, jax.grad(lambda X: (A @ X).sum())(X)

    split = jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "x")))
    found = jax.jit(products)(A, split)
    assert_same(found, products(np.to_dense(A), X))
    assert {jax.typeof(x).sharding.spec for x in found} == {jax.P(None, "x")}


@pytest.mark.devices(4)
def test_a_batch_of_dense_blocks_on_an_explicit_mesh():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))

    def totals(blocks):
        return jax.vmap(np.sum)(np.BlockMatrix([[blocks, blocks]]))

    with jax.set_mesh(mesh):
        blocks = jax.device_put(numpy.ones((4, 2, 2), "float32"), jax.P("x"))
        for run in totals, jax.jit(totals):
            assert run(blocks).tolist() == [8] * 4
