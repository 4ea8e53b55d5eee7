import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch.lib.stride_tricks import as_strided
from tests.helpers import assert_same, check, primitives, slow


@pytest.fixture
def u():
    return np.ArrayView(np.arange(6.0))


@pytest.fixture
def v():
    return np.ArrayView(np.arange(12.0).reshape(3, 4))


def random_step(rng, shape):
    """A view operation, as a function of a namespace and an array."""
    ndim, size = len(shape), int(numpy.prod(shape))

    def item(n):
        if n and rng.random() < 0.2:
            return int(rng.integers(-n, n))
        bounds = (
            rng.choice([None, None, None, *range(-n - 1, n + 2)]) if rng.random() < 0.4 else None
            for _ in "ab"
        )
        return slice(*bounds, rng.choice([None, None, 2, -1, -2, 3]))

    index = (*map(item, shape[: rng.integers(ndim + 1)]), ..., *[None] * (rng.random() < 0.2))
    order, axis = rng.permutation(ndim).tolist(), int(rng.integers(max(ndim, 1)))
    factor = int(rng.choice([k for k in range(1, max(size, 1) + 1) if size % k == 0]))
    layout, offset = rng.choice(["C", "F"]), int(rng.integers(-1, 2))
    steps = [
        lambda xp, x: x[index],
        lambda xp, x: xp.transpose(x, order),
        lambda xp, x: xp.reshape(x, (factor, size // factor), order=layout, copy=False),
        lambda xp, x: xp.broadcast_to(x, (2, *shape)) if ndim < 3 else xp.squeeze(x),
    ]
    if ndim:
        steps += [lambda xp, x: xp.flip(x, axis), lambda xp, x: xp.array_split(x, 2, axis)[0]]
    if ndim and shape[axis] > 1:
        steps.append(lambda xp, x: xp.lib.stride_tricks.sliding_window_view(x, 2, axis))
    if ndim > 1:
        steps.append(lambda xp, x: xp.diagonal(x, offset, *order[:2]))
    return steps[rng.integers(len(steps))]


def random_chain(rng, ours, theirs, length=4):
    for _ in range(length):
        operation = random_step(rng, theirs.shape)
        try:
            theirs = operation(numpy, theirs)
        except ValueError:  # NumPy would have to copy
            with pytest.raises(ValueError, match="copy"):
                operation(np, ours)
        else:
            ours = operation(np, ours)
    return ours, theirs


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_random_chains_agree_with_numpy(seed):
    rng = numpy.random.default_rng(seed)
    for _ in range(8):
        base = numpy.arange(120, dtype="float32").reshape(4, 5, 6)
        view, expected = random_chain(rng, np.ArrayView(base), base)
        assert isinstance(view, np.ArrayView)
        assert_same(view, expected)
        positions, values = (
            expected.astype(int),
            rng.integers(9, size=expected.shape).astype("float32"),
        )
        written = base.ravel().copy()
        numpy.add.at(written, positions, values)
        assert_same(view.at[...].add(values).base.ravel(), written)
        if len(numpy.unique(positions)) < positions.size:
            with pytest.raises(ValueError, match="overlapping"):
                view.at[...].set(values)
            axes = tuple(rng.permutation(view.ndim)[: rng.integers(1, view.ndim + 1)].tolist())
            assert_same((view.max(axes), view.var(axes)), (expected.max(axes), expected.var(axes)))
        else:
            written = base.ravel().copy()
            written[positions] = values
            assert_same(view.at[...].set(values).base.ravel(), written)


def test_attributes_and_edges(u, v):
    assert u[4:2].shape == u[6:].shape == u[-9::-1].shape == (0,)
    assert v[:, ::3].tolist() == [[0, 3], [4, 7], [8, 11]]
    w = v.astype("float32")[1:, ::-2]
    assert (w.element_strides, w.strides, w.offset, w.base.shape) == ((4, -2), (16, -8), 7, (3, 4))
    assert v.collapse(0, 2).element_strides == (1,)
    assert isinstance(v.T.collapse(0, 2), jax.Array)
    assert_same(numpy.asarray(v.T), np.ones(()) * v.T)
    assert_same(np.ArrayView(np.arange(6), (2, 2), (-1, 2), 1), np.array([[1, 3], [0, 2]]))


def test_errors(u, v):
    for bad in lambda: v.transpose((0, 0)), lambda: v.reshape(-2, -6), lambda: v.transpose(0):
        with pytest.raises((TypeError, ValueError)):
            bad()
    with pytest.raises(IndexError, match="out of bounds"):
        v[3]
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        u[:2].at[...].set(np.ones(4))
    with pytest.raises(ValueError, match="outside the base"):
        as_strided(u, (7,), u.strides)
    with pytest.raises(ValueError, match="between elements"):
        as_strided(u, (2,), (3,))
    with pytest.raises(ValueError, match="larger than axis 0"):
        np.lib.stride_tricks.sliding_window_view(u, 7)


def test_as_strided_counts_numpys_bytes():
    for x in numpy.arange(12.0).reshape(3, 4), numpy.arange(12, dtype="int16").reshape(3, 4).T:
        arguments = x, (2, 3), (x.strides[1], x.strides[0])
        assert (
            as_strided(*arguments).tolist()
            == numpy.lib.stride_tricks.as_strided(*arguments).tolist()
        )


def test_traced_indices(v):
    assert v[np.array(-1)].tolist() == v[np.array(9)].tolist() == [8, 9, 10, 11]

    def pick(x, i):
        return (
            x[i],
            x[::-1, i],
            x[i][i],
            x[:, jax.ds(i, 2)],
            x.T[i, 1:] * 2,
            x[np.array([i, 0]), 1:],
        )

    compiled = jax.jit(pick)
    for i in 1, -1, 7, -9:
        assert_same(compiled(v, i), compiled(v.base, i))
    row = jax.jit(lambda x, i: x[i])(v, 1)
    assert isinstance(row, np.ArrayView) and row.offset == 4 and len(jax.tree.leaves(row)) == 2
    assert row.at[0].set(-1.0).base[1, 0] == -1
    assert_same(jax.vmap(lambda i: v[:, i])(np.arange(4)), v.T)


def test_writing(u, v):
    assert u[:3].at[...].set(9.0).base.tolist() == [9, 9, 9, 3, 4, 5]
    updates = [
        lambda x, i: x.at[i].set(-1.0),
        lambda x, i: x.at[np.array([0, 0, 9]), i].add(1.0),
        lambda x, i: x.at[1:, ::2].multiply(2.0),
        lambda x, i: x.at[i + 9].max(50.0),
        lambda x, i: x.at[0].apply(np.negative),
    ]
    for update in updates:
        check(update, v.T[::-1], np.array(1), kind=np.ArrayView)
    repeated = np.broadcast_to(u, (2, 6))
    assert repeated.at[0].set(1.0).base.tolist() == [1] * 6
    with pytest.raises(ValueError, match="overlapping"):
        repeated.at[numpy.array([0, 1]), 2].set(1.0)


def test_reindexing_computes_nothing(v):
    def reindex(x):
        return (
            np.flip(x.T[::2, None].squeeze(1)).diagonal(),
            np.split(x.reshape(6, 2), 2),
            np.broadcast_to(x, (2, 3, 4)),
        )

    assert not jax.make_jaxpr(reindex)(v).eqns
    assert jax.tree.leaves(reindex(v))[0] is jax.tree.leaves(v)[0]


def test_reading_does_not_gather(v):
    for view in (
        v.T[::-1],
        v[1:, ::2],
        v.diagonal(1),
        v.reshape(2, 6)[:, 1::2],
        np.broadcast_to(v[0], (5, 4)),
    ):
        assert "gather" not in primitives(np.to_dense, view)


@pytest.mark.quick
def test_transforms(v):
    assert jax.vmap(lambda m: np.ArrayView(m).T)(np.ones((5, 3, 4))).shape == (5, 4, 3)
    batch = jax.vmap(lambda t: np.ArrayView(t * v.base).T)(np.arange(3.0))
    assert_same(batch[::-1, 1].sum(1), np.array([30.0, 15.0, 0.0]))
    assert jax.grad(lambda x: np.sum(x[1:, 0] ** 2))(v).base[:, 0].tolist() == [0, 8, 16]
    for misuse in (
        lambda: jax.vmap(np.sum)(v),
        lambda: jax.vmap(lambda t: v.at[0].set(t), out_axes=1)(np.ones(3)).sum(),
    ):
        with pytest.raises(ValueError, match="to_dense"):
            misuse()


def test_bases_beyond_int32():
    huge = jax.ShapeDtypeStruct((2**16, 2**16), "int8")
    with jax.enable_x64(False):
        assert jax.eval_shape(lambda x: np.to_dense(np.ArrayView(x)[-1, -3:]), huge).shape == (3,)
        for index in np.array(1), np.array([1]):
            with pytest.raises(OverflowError, match="x64"):
                jax.eval_shape(lambda x, i: np.to_dense(np.ArrayView(x)[i]), huge, index)
