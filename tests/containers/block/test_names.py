"""Named blocks, trees and masks."""

import collections
import copy
import io
import json
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy
import optax
import pytest

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_identical, assert_same

U, P = numpy.array([[1, -2], [3, -4]], "float32"), numpy.array([-5, 6, 7], "float32")
FLAT = numpy.append(U, P)
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def x():
    return np.blockarray({"u": U, "p": P})


def tree():
    return {"layers": [jnp.asarray(U), (jnp.asarray(P), None)], "b": np.sparse.eye(2)}


def test_names_index_blocks(x):
    assert x.names == ("u", "p") == tuple(x.to_dict()) and np.blockarray([U]).names is None
    assert x["p"] is x[1] is x.at["p"].get() is x.to_tree()["p"]
    assert "u" in x and "v" not in x and 6 in x
    assert (x[::-1].names, x[1:].names, np.blockarray(x).names) == (("p", "u"), ("p",), x.names)
    assert_identical(x.at["p"].add(1), np.blockarray({"u": U, "p": P + 1}))
    assert repr(x) == "BlockArray({'u': float32[2,2], 'p': float32[3]})"
    assert "'p': [-5.  6.  7.]})" in str(x)
    assert [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(x)] == ["['u']", "['p']"]
    with pytest.raises(KeyError, match=r"no block 'v'.*\('u', 'p'\)"):
        x["v"]
    with pytest.raises(ValueError, match="no names"):
        np.blockarray([U]).to_dict()
    with pytest.raises(TypeError, match="must be a string, not 0"):
        np.blockarray({0: U})


KEEP_NAMES = [
    lambda x: np.blockarray(x.blocks) * 2 - x,
    lambda x: np.where(x > 0, np.blockarray(x.blocks), 0),
    lambda x: np.blockarray(x.blocks).map(np.add, x),
    lambda x: np.modf(x)[1],
    lambda x: np.sum(x, axis=0),
    lambda x: np.stack([np.blockarray(x.blocks), x]),
    lambda x: np.flip(x),
    lambda x: np.reshape(x, x.shape),
    lambda x: np.zeros_like(x),
    lambda x: np.random.beta(jax.random.key(0), abs(x), 1),
    lambda x: x.at[:1].set(0),
    lambda x: jax.grad(lambda y: np.vdot(y, y))(x),
    lambda x: jax.vmap(lambda t: t * x)(jnp.ones(2)),
    lambda x: optax.apply_updates(x, x),
    lambda x: linalg.cg(np.sparse.eye(7, dtype=x.dtype), x)[0],
    lambda x: np.sparse.preconditioner(numpy.eye(7), "jacobi")(x),
]


@pytest.mark.parametrize("f", KEEP_NAMES)
def test_results_keep_names(f, x):
    expected = f(np.blockarray(x.blocks))
    for result in f(x), jax.jit(f)(x):
        assert result.names == x.names
        assert_same(result, expected)
    assert isinstance(jax.eval_shape(f, np.BlockArray.from_tree(Pair(*x))).to_tree(), Pair)


def test_names_with_many_blocks():
    many = np.blockarray({str(i): numpy.float32(i) for i in range(300)})
    assert (np.blockarray(many.blocks) + many)["299"] == 598
    with pytest.raises(ValueError, match="different names"):
        many + many[::-1]


def test_a_new_cut_has_no_names(x):
    assert np.reshape(x, ((3,), (4,))).names is None


@pytest.mark.parametrize(
    "f",
    [
        np.add,
        np.vdot,
        np.allclose,
        lambda a, b: np.sum(a, where=b > 0),
        lambda a, b: np.median(np.blockarray([a]) - np.blockarray([b])),
        lambda a, b: a.map(np.add, b),
        lambda a, b: a[b > 0],
        lambda a, b: a.at[b > 0].set(0),
        lambda a, b: a.at[:].set(b),
    ],
)
def test_other_names_are_refused(f):
    a, b = np.blockarray({"u": P, "v": P}), np.blockarray({"v": P, "u": P})
    with pytest.raises(ValueError, match=r"different names.*\('u', 'v'\).*\('v', 'u'\)"):
        f(a, b)
    assert not np.array_equal(a, b)
    with pytest.raises(AssertionError, match="names differ"):
        np.testing.assert_allclose(a, b)


def test_a_subclass_may_still_have_its_own_names():
    class Fields(np.BlockArray):
        def __init__(self, blocks, names):
            super().__init__(blocks)
            self.names = names

    assert Fields([U], ["mine"]).names == ["mine"]


def test_trees(never_densify):
    x = np.BlockArray.from_tree(tree())
    assert x.names == ("b", "layers.0", "layers.1.0") and x.size == 11
    assert_identical(jax.jit(lambda x: x + x)(x).to_tree(), jax.tree.map(lambda v: 2 * v, tree()))
    assert x[1:].to_tree().keys() == {"layers.0", "layers.1.0"}
    assert len(set(np.BlockArray.from_tree({"a.b": U, "a": {"b": P}}).names)) == 2
    with pytest.raises(TypeError, match="function is no array"):
        np.BlockArray.from_tree([U, lambda: 0])


def saved(x):
    np.save(stream := io.BytesIO(), x)
    return io.BytesIO(stream.getvalue())


def test_names_are_stored(x):
    for y in x, np.BlockArray.from_tree(tree()), np.blockarray([x, P]):
        exported = jax.export.export(jax.jit(lambda y: y))(y).serialize()
        copies = np.load(saved(y)), pickle.loads(pickle.dumps(y)), copy.deepcopy(y)
        for found in *copies, jax.export.deserialize(exported).call(y):
            assert_identical(found, y)
    with pytest.raises(TypeError, match=r"Pair in it cannot be saved.*to_dict"):
        saved(np.BlockArray.from_tree(Pair(U, P)))


def test_unnamed_blocks_are_stored_as_released(x):
    plain = np.blockarray(x.blocks)
    manifest = json.loads(zipfile.ZipFile(saved(plain)).read("jnpdispatch.json"))
    assert manifest["version"] == 1
    assert manifest["root"] == {"type": "BlockArray", "state": [{"array": 0}, {"array": 1}]}
    assert jax.tree.structure(plain).node_data() == (np.BlockArray, None)
    assert [path for path, _ in jax.tree.leaves_with_path(plain)][1] == (
        jax.tree_util.SequenceKey(1),
    )


@pytest.mark.parametrize(
    "state",
    [
        {"names": ["u"]},
        {"names": ["u", "u"]},
        {"names": "up"},
        {"names": [0, 1]},
        {"tree": [1]},
        {},
    ],
)
def test_damaged_names(state, x):
    with zipfile.ZipFile(saved(x)) as old, zipfile.ZipFile(damaged := io.BytesIO(), "w") as new:
        manifest = json.loads(old.read("jnpdispatch.json"))
        manifest["root"]["state"]["dict"] = {"blocks": [{"array": 0}, {"array": 1}]} | state
        new.writestr("jnpdispatch.json", json.dumps(manifest))
        for name in "0.bin", "1.bin":
            new.writestr(name, old.read(name))
    with pytest.raises(np.FileFormatError, match="NamedBlockArray is corrupt"):
        np.load(io.BytesIO(damaged.getvalue()))


@pytest.mark.parametrize(
    "method", ["set", "add", "subtract", "multiply", "divide", "power", "min", "max", "apply"]
)
def test_updates_under_a_mask(method, x):
    def update(x, values=jnp.sqrt if method == "apply" else 2.5):
        return getattr(x.at[x > 0], method)(values)

    flat, nested = jnp.asarray(FLAT), np.blockarray([x[:1], P])
    assert_same(update(x), update(flat))
    assert_same(jax.jit(update)(nested), update(flat))
    gradient = jax.grad(lambda x: update(x).sum())
    if method == "apply":  # which JAX cannot differentiate
        assert_same(gradient(x), numpy.where(FLAT > 0, 0.5 / abs(FLAT) ** 0.5, 1))
    else:
        assert_same(gradient(x), gradient(flat))
        assert_same(update(x, [1.0, 2, 3, 4]), update(flat, jnp.arange(1.0, 5, dtype="float32")))


def test_selection_by_a_mask(x):
    assert_same(x[x > 0], FLAT[FLAT > 0])
    with pytest.raises(np.DispatchError, match=r"mask is traced.*np\.where"):
        jax.jit(lambda x: x[x > 0])(x)
    with pytest.raises(IndexError, match="does not fit"):
        x.at[x.reshape(-1) > 0].set(0)


def test_a_mask_keeps_dtypes_and_structure(never_densify):
    x = np.blockarray([np.sparse.asarray(U), P.astype("int8")])
    found = jax.jit(lambda x: x.at[x > 0].set(0))(x)
    assert isinstance(found[0], np.SparseArray) and found[1].dtype == "int8"
    assert_same(found, numpy.minimum(FLAT, 0))
    assert_same(x[x > 0], FLAT[FLAT > 0])
