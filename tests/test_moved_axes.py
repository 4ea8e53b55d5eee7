"""Whichever axis a transform maps or adds, the result is the dense one's, or an error."""

import itertools

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.helpers import assert_same

N = 2  # every length is the same, or one, so that shapes hide as much as they can


def numbered(*shape):
    return numpy.arange(1.0, numpy.prod(shape, dtype=int) + 1, dtype="float32").reshape(shape)


def of_rank(ndim):
    values = numbered(*[N] * ndim)
    return {
        "sparse": lambda t: np.sparse.asarray(values) * t,
        "view": lambda t: np.ArrayView(t * values).T,
        "view of a vector": lambda t: np.ArrayView(t * values.ravel()).reshape(values.shape),
        "lazy": lambda t: np.lazy.arange(1.0, values.size + 1).reshape(values.shape) * t,
    }


KINDS = {
    f"{name}, {ndim}": (name, ndim)
    for ndim, name in itertools.product(range(4), ["sparse", "view", "view of a vector", "lazy"])
}
MATRICES = {
    "dynamic": lambda t: np.sparse.DynamicArray(numbered(N, N)) * t,
    "scipy": lambda t: sparse.coo_array(numbered(N, N)) * t,
    "square blocks": lambda t: np.BlockMatrix.partition(t * numbered(2 * N, 2 * N), N),
    "blocks of one height": lambda t: np.BlockMatrix.partition(t * numbered(N, 3), (N, [2, 1])),
    "blocks of one element": lambda t: np.BlockMatrix.partition(t * numbered(2, 2), 1),
}


def maker(name):
    return MATRICES.get(name) or of_rank(KINDS[name][1])[KINDS[name][0]]


def batched(make, batch):
    for _ in batch:
        make = jax.vmap(make)
    return make(numbered(*batch))


def outcome(ours, dense):
    """Whether it gave a value, which is then right. JAX may refuse it before we do."""
    try:
        found = np.to_dense(ours())
    except ValueError:
        return False
    assert_same(found, dense())
    return True


@pytest.mark.parametrize("name", [*KINDS, *MATRICES])
def test_any_axis_that_is_mapped(name):
    for batch in (N,), (1,), (N, N), (N, 1):
        x = batched(maker(name), batch)
        dense = np.to_dense(x)
        for axis in range(-dense.ndim, dense.ndim):
            works = outcome(
                lambda x=x, axis=axis: jax.vmap(lambda item: item, axis)(x),
                lambda dense=dense, axis=axis: jnp.moveaxis(dense, axis, 0),
            )
            assert works or not 0 <= axis < len(batch)


@pytest.mark.parametrize("name", [*KINDS, *MATRICES])
def test_any_place_for_a_new_axis(name):
    # A new axis of length one leaves no trace in a leaf, unless blocks have a marker.
    lengths = (N, 1) if "blocks" in name else (N,)
    for length, inner in itertools.product(lengths, [(), (N,)]):
        x = batched(maker(name), (length, *inner))
        dense = np.to_dense(x)
        for axis in range(-dense.ndim, dense.ndim):
            works = outcome(
                lambda x=x, axis=axis: jax.vmap(lambda item: item, out_axes=axis)(x),
                lambda dense=dense, axis=axis: jnp.moveaxis(dense, 0, axis),
            )
            assert works or not 0 <= axis <= len(inner)


@pytest.mark.parametrize("name", ["sparse, 2", "sparse, 3", "lazy, 3", "square blocks"])
def test_a_negative_batch_axis_works_where_leaves_have_the_arrays_rank(name):
    x = batched(maker(name), (N, N))
    dense = np.to_dense(x)
    found = jax.vmap(lambda item: item, 1 - dense.ndim, -dense.ndim)(x)
    assert_same(found, dense.swapaxes(0, 1))


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(("name", "length"), [("square blocks", N), ("blocks of one element", 1)])
def test_a_jacobian_of_square_blocks(name, length, transform):
    with pytest.raises(ValueError, match=r"np\.to_dense\(M\)"):
        np.to_dense(transform(lambda v: MATRICES[name](v.sum()))(jnp.ones(length)))


@pytest.mark.parametrize("f", [np.sum, jax.jit(np.sum)])
def test_the_rows_of_a_batch_of_one(f):
    with pytest.raises(ValueError, match=r"mapping axis 1 .*np\.to_dense"):
        jax.vmap(f, 1)(np.sparse.batch([np.sparse.asarray(numbered(2, 3))]))


@pytest.mark.parametrize("name", ["sparse, 1", "sparse, 2", "view, 2", "lazy, 2", "dynamic"])
def test_a_batch_of_one_that_is_made_inside_vmap_is_not_refused(name):
    def f(weights):
        x = jax.jit(maker(name))(weights @ jnp.ones(N))
        return jax.jit(lambda x: x * (jnp.ones((1, N)) @ weights[:, None])[0, 0])(x)

    weights = numbered(N, 1)
    assert_same(np.to_dense(jax.vmap(f, 1)(weights))[0], f(weights[:, 0]))


def test_a_batch_too_deep_to_check_is_refused():
    vector = np.sparse.asarray([1.0, 2.0])
    assert vector.with_values(jnp.ones((2, 2, 2, 2, 2))).shape == (2,) * 5
    with pytest.raises(ValueError, match=r"5 batch axes.*can have 4.*to_dense"):
        jax.vmap(lambda t: vector.with_values(t))(jnp.ones((2,) * 6)).shape  # noqa: B018
