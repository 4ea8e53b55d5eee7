"""Products and algebra of a sharded matrix, against the dense one."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.spatial

import jnpdispatch as np
from benchmarks.collectives import traffic
from jnpdispatch._solvers.direct import orderings
from tests.helpers import assert_same, holey

pytestmark = [pytest.mark.devices(4), pytest.mark.usefixtures("never_densify")]
S, shard = np.sparse.asarray, np.sparse.shard


def banded(rng, shape, dtype="float32"):
    """With a few far entries, so that messages have several lengths."""
    rows, columns = numpy.indices(shape)
    is_near = abs(rows / shape[0] - columns / shape[1]) < 0.03
    return holey(rng, shape, 1, dtype) * (is_near | (rng.random(shape) < 0.002))


MATRICES = {
    "a band": lambda rng: banded(rng, (80, 80)),
    "uneven": lambda rng: banded(rng, (83, 61), "complex64"),
    "scattered": lambda rng: holey(rng, (41, 52), 0.3),
    "more devices than rows": lambda rng: holey(rng, (2, 3), 1, "int32"),
    "empty shares": lambda rng: banded(rng, (80, 80)) * (numpy.arange(80) < 30)[:, None],
    "no entries": lambda rng: numpy.zeros((8, 8), "float32"),
}


@pytest.mark.parametrize("name", MATRICES)
def test_products_and_values(name, mesh, rng):
    dense = MATRICES[name](rng)
    A, whole = shard(dense, mesh), S(dense)
    x, y = holey(rng, (dense.shape[1], 2), 1, dense.dtype), holey(rng, len(dense), 1, dense.dtype)

    def products(A):
        return A @ x, y @ A, A.T @ y, (2 * A) @ x[:, 0], A.sum(0), np.mean(A, 1, keepdims=True)

    assert_same(jax.jit(products)(A), products(jnp.asarray(dense)))
    assert_same((A, A.values, A.T.values), (dense, whole.values, whole.T.values))
    values = whole.values + 1
    assert_same(A.with_values(values), whole.with_values(values))
    assert_same(A.T.with_values(values), whole.T.with_values(values))
    for leaf in jax.tree.leaves(A):
        assert {shard.data.size for shard in leaf.addressable_shards} == {leaf.size // 4}


@pytest.mark.quick
@pytest.mark.parametrize("name", ["a band", "uneven", "scattered"])
def test_derivatives_through_assembly(name, mesh, rng):
    whole = S(MATRICES[name](rng))
    x = holey(rng, (whole.shape[1], 2), 1, whole.dtype)

    def loss(split, values, x):
        A = split(whole.with_values(values))
        return np.sum(abs(A.T @ (A @ x)) ** 2) / 1e4

    found, expected = (
        jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(split, whole.values, x)
        for split in (lambda A: shard(A, mesh), np.to_dense)
    )
    assert_same(found, expected, 1e-3)


@pytest.mark.usefixtures("in_the_mesh")
def test_a_gradient_can_be_read_and_used(mesh, rng):
    dense, x = banded(rng, (80, 80)), holey(rng, 80, 1)
    A, expected = shard(dense, mesh), numpy.outer(2 * dense @ x, x) * (dense != 0)
    gradient = jax.grad(lambda A: np.sum((A @ x) ** 2), allow_int=True)
    for g in gradient(A), jax.jit(gradient)(A):
        assert_same((S(g), g @ x, g.values), (expected, expected @ x, expected[dense != 0]))
        assert_same(A - 0.5 * g, dense - 0.5 * expected)
    stepped = jax.jit(lambda A: (-0.5 * gradient(A) + A) @ x)(A)
    assert_same(stepped, (dense - 0.5 * expected) @ x)
    zeros = jax.tree.map(np.zeros_like, A)
    assert_same(jax.jit(lambda total, A: (total + A) @ x)(zeros, A), dense @ x)


ALGEBRA = {
    "a sum": lambda A, d: A + 2 * A - A * A,
    "a diagonal": lambda A, d: np.sparse.diags([d], [0]) - A,
    "the identity": lambda A, d: A.T + 3 * np.lazy.eye(80),
    "rows": lambda A, d: d[:, None] * A / d[:, None] ** 2,
    "columns": lambda A, d: (A * d).T * d[None],
    "diagonal factors": lambda A, d: np.sparse.diags([d], [0]) @ A @ np.sparse.diags([1 / d], [0]),
    "a dtype": lambda A, d: abs(A).astype("complex64"),
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra_stays_split(name, mesh, rng):
    dense = banded(rng, (80, 80))
    A, d = shard(dense, mesh), rng.uniform(1, 2, 80).astype("float32")

    def results(A, d):
        B = ALGEBRA[name](A, d)
        return B, np.diagonal(B), np.trace(B), B.sum(0)

    split = jax.device_put(d, A.sharding)
    found = jax.jit(results)(A, split)
    assert isinstance(found[0], np.sparse.ShardedMatrix)
    assert_same(found, results(S(dense), d), 1e-4)
    assert "all-gather" not in jax.jit(results).lower(A, split).compile().as_text()


def test_other_patterns(mesh, rng):
    dense = numpy.triu(banded(rng, (80, 80)), 1)
    A, x = shard(dense, mesh), holey(rng, 80, 1)
    shifted = A - 2 * np.lazy.eye(80)
    assert isinstance(shifted, np.LinearMap)
    assert isinstance(S(dense) + A, np.sparse.ShardedMatrix)
    assert_same((shifted @ x, S(dense) + A), (dense @ x - 2 * x, 2 * dense))
    assert_same(jax.jit(lambda A: A + A.T)(A), dense + dense.T)
    assert_same(np.sum(A, 0, where=dense > 0), numpy.maximum(dense, 0).sum(0))
    full = holey(rng, (12, 12), 1)  # whose products gather
    assert_same(np.diagonal(shard(full, mesh) + np.sparse.eye(12)), full.diagonal() + 1)


def test_copies_batches_and_bad_input(mesh, rng):
    dense, x = banded(rng, (80, 80)), holey(rng, 80, 1)
    A = shard(dense, mesh)
    assert_same((pickle.loads(pickle.dumps(A)), copy.deepcopy(A)), (dense, dense))
    assert_same(jax.vmap(lambda t: (t * A) @ x)(np.arange(2.0)), np.outer(np.arange(2), dense @ x))
    assert_same(shard(dense, mesh, global_shape=(80, 80)), dense)
    with pytest.raises(ValueError, match=r"\(80, 80\).*add up.*\(90, 80\)"):
        shard(dense, mesh, global_shape=(90, 80))
    with pytest.raises(ValueError, match=r"with_values.*\(3,\)"):
        A.with_values(np.ones(3))
    with pytest.raises(ValueError, match=r"partition takes a square.*\(2, 3\)"):
        np.sparse.partition(np.ones((2, 3)), 2)


def test_one_axis_of_a_larger_mesh(rng):
    dense, x = banded(rng, (80, 80)), holey(rng, 80, 1)
    mesh = jax.make_mesh((2, 2), ("other", "x"))
    assert_same(shard(dense, mesh, "x").T @ x, dense.T @ x)


def triangulated(rng, points):
    corners = scipy.spatial.Delaunay(rng.random((points, 2))).simplices
    coords = corners.repeat(3, 1).ravel(), numpy.tile(corners, 3).ravel()
    return scipy.sparse.csr_array((numpy.ones(len(coords[0]), "float32"), coords))


@pytest.mark.parametrize("has_metis", [True, False])
def test_a_device_receives_little_more_than_its_halo(has_metis, rng, monkeypatch):
    monkeypatch.setattr(orderings, "has_metis", lambda: has_metis)
    matrix = triangulated(rng, 8000)
    order = np.sparse.partition(matrix, 4)
    assert sorted(order) == list(range(8000))
    matrix = matrix[order][:, order]
    A = shard(matrix, jax.make_mesh((4,), ("x",)))
    x = jax.device_put(np.ones(8000), A.sharding)
    columns = [numpy.unique(matrix[i : i + 2000].indices) for i in range(0, 8000, 2000)]
    halos = numpy.array([(x // 2000 != i).sum() for i, x in enumerate(columns)])
    assert halos.max() < (200 if has_metis else 1200)
    program = jax.jit(np.matmul).lower(A, x)
    assert len(program.as_text()) < 30_000  # no indices are in it
    received = traffic(program.compile().as_text(), 4).received
    assert (4 * halos <= received).all() and (received <= 1.5 * 4 * halos).all()
    returned = traffic(jax.jit(lambda A, y: y @ A).lower(A, x).compile().as_text(), 4).sent
    assert (returned == received).all()
