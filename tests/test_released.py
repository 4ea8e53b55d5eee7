"""What each release named and stored still works. ``released.py`` wrote the fixtures."""

import functools
import io
import json
import pickle
import zipfile
from pathlib import Path

import equinox
import flax.serialization
import flax.training.checkpoints
import jax
import orbax.checkpoint
import pytest

import jnpdispatch as np
from tests import released
from tests.helpers import assert_identical, assert_same
from tests.scipy_sparse.older_exports import matrices

FIXTURES = [zipfile.Path(p) for p in sorted(Path(__file__).parent.glob("data/release-*.zip"))]
LEAVES = json.loads((FIXTURES[0] / "leaves.json").read_text())
EXPORTED = [path for root in FIXTURES for path in root.iterdir() if path.suffix == ".export"]
WHOLE = [root for root in FIXTURES if (root / "all.npz").exists()]  # the earliest hold less
NEVER_DOCUMENTED = {"tree_flatten", "tree_flatten_with_keys", "tree_unflatten"}
WITH_RESHAPED_LEAVES = {"view", "range", "matrix", "blocks", "named", "windows"}
RESHAPED = zipfile.Path(Path(__file__).parent / "data/reshaped-0.5.0.zip")
CHANGED = {"jnpdispatch.sparse.Solver.__init__"}  # each has its upgrade step in the changelog


def name_of(root):
    return Path(root.root.filename).stem


@pytest.fixture(params=FIXTURES, ids=name_of)
def release(request):
    return request.param


@pytest.mark.parametrize("name", LEAVES)
def test_the_order_and_shape_of_a_sparse_leaf(name):
    found = released.leaf_record(released.LAYOUTS[name]())
    markers = [1] if name == "three axes" else []  # one more, since version 0.6
    assert found == LEAVES[name] | {"shape": markers + LEAVES[name]["shape"]}


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_pickles_and_exports(path):
    x = (released.containers() | released.more_containers())[path.stem]
    loaded = pickle.loads((path.parent / f"{path.stem}.pickle").read_bytes())
    assert jax.tree.structure(loaded) == jax.tree.structure(x)
    assert_same(loaded, x, 0)
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    if path.stem in WITH_RESHAPED_LEAVES:
        with pytest.raises(ValueError, match="UseInteropCheckpointsCallOld"):
            exported.call(x)
        doubled, values = np.interop.checkpoints.call_old(exported, x)
    else:
        doubled, values = exported.call(x)
    assert_identical(doubled, 2 * x)
    assert_same(values, np.to_dense(x).ravel()[::-1], 0)


@pytest.mark.parametrize("name", ["unsorted", "blocks"])
def test_scipys_spelling_in_any_order_or_block_size(name):
    root, x = zipfile.Path(Path(__file__).parent / "data/spellings-0.4.0.zip"), matrices()[name]
    doubled = jax.export.deserialize(bytearray((root / f"{name}.export").read_bytes())).call(x)
    loaded, dense = pickle.loads((root / f"{name}.pickle").read_bytes())
    for found in doubled / 2, loaded:
        assert (type(found), found.data.shape) == (type(x), x.data.shape)
        assert_same(found, dense, 0)
    assert_same(x, dense, 0)


def test_a_pickled_sharded_matrix(release):
    loaded = pickle.loads((release / "sharded.pickle").read_bytes())
    assert_identical(loaded, released.containers()["sparse"])


@pytest.mark.parametrize("root", WHOLE, ids=name_of)
def test_saved_files(root):
    loaded, saved = np.load(io.BytesIO((root / "all.npz").read_bytes())), released.savable()
    assert list(loaded) == list(saved)
    for name, x in saved.items():
        assert_same(loaded[name], x, 0)


@pytest.mark.parametrize("name", released.SOLVERS)
@pytest.mark.parametrize("root", WHOLE, ids=name_of)
def test_pickled_solvers(root, name):
    solver, expected = pickle.loads((root / f"{name}.solver").read_bytes())
    assert_same(released.applied(solver), expected)


def check_checkpoints(root, state, tmp_path):
    root.root.extractall(tmp_path)
    folder, glue = tmp_path / "checkpoints", np.interop.checkpoints
    blank = jax.tree.map(np.zeros_like, state)
    version, other = ("0.5", "0.4") if (folder / "checked.eqx").exists() else ("0.4", "0.5")
    packed = (folder / "flax.msgpack").read_bytes()
    assert_identical(flax.serialization.from_bytes(blank, packed), state)

    def with_equinox(target):
        return equinox.tree_deserialise_leaves(folder / "leaves.eqx", target)

    def with_digests(target):
        spec = glue.deserialise_spec(target)
        return equinox.tree_deserialise_leaves(folder / "checked.eqx", target, spec)

    for restore in [with_equinox, with_digests][: 1 + (version == "0.5")]:
        assert_identical(glue.restore_old(restore, blank, version), state)
        with pytest.raises(Exception, match=r"Error at leaf|has changed shape"):
            restore(blank)
    for restore in (
        lambda target: orbax.checkpoint.StandardCheckpointer().restore(folder / "orbax", target),
        lambda target: flax.training.checkpoints.restore_checkpoint(folder / "flax", target),
    ):
        assert_identical(glue.restore_old(restore, blank, version), state)
        for wrong in restore, functools.partial(glue.restore_old, restore, version=other):
            with pytest.raises(ValueError, match=r"interop.checkpoints|do not match|restore it d"):
                wrong(blank)


@pytest.mark.parametrize("root", WHOLE, ids=name_of)
def test_checkpoints(root, tmp_path):
    check_checkpoints(root, released.training_state(), tmp_path)


def test_checkpoints_of_leaves_that_were_reshaped(tmp_path):
    check_checkpoints(RESHAPED, released.reshaped_in_0_6(), tmp_path)
    saved = released.maps()["map"]
    restore = functools.partial(equinox.tree_deserialise_leaves, tmp_path / "map.eqx")
    blank = jax.tree.map(np.zeros_like, saved)
    assert_identical(np.interop.checkpoints.restore_old(restore, blank, "0.5"), saved)


def test_a_checkpoint_of_matrices_needs_no_migration(tmp_path):
    WHOLE[-1].root.extractall(tmp_path)
    state = {name: released.training_state()[name] for name in ("sparse", "dynamic", "lazy")}
    blank = jax.tree.map(np.zeros_like, state)
    found = flax.training.checkpoints.restore_checkpoint(tmp_path / "checkpoints/flax", blank)
    assert_identical(found, state)


def test_the_rest_of_what_was_stored_with_such_leaves():
    state, maps = released.reshaped_in_0_6(), released.maps()
    pickled = pickle.loads((RESHAPED / "all.pickle").read_bytes())
    containers = {name: pickled[name] for name in state}
    assert jax.tree.structure(containers) == jax.tree.structure(state)
    assert_same(containers, state, 0)
    for name, x in maps.items():
        assert_same(pickled[name] @ np.eye(2, dtype="f"), x @ np.eye(2, dtype="f"), 0)
    loaded = np.load(io.BytesIO((RESHAPED / "all.npz").read_bytes()))
    assert_same(dict(loaded), state | {"map": maps["map"]}, 0)
    exported = jax.export.deserialize(bytearray((RESHAPED / "all.export").read_bytes()))
    found = np.interop.checkpoints.call_old(exported, state)
    assert_identical(found, {name: released.program(x) for name, x in state.items()})
    with pytest.raises(ValueError, match="another structure, pattern or layout"):
        np.interop.checkpoints.call_old(exported, state | {"row": state["row"][::-1]})


def test_inverses_whose_leaves_have_changed(tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "data/inverses-0.5.0.zip").extractall(tmp_path)
    folder, state = tmp_path / "checkpoints", released.inverses()
    blank, b = jax.tree.map(np.ones_like, state), np.cos(np.arange(12, dtype="float32"))
    restores = (
        lambda target: equinox.tree_deserialise_leaves(folder / "leaves.eqx", target),
        lambda target: orbax.checkpoint.StandardCheckpointer().restore(folder / "orbax", target),
    )
    restored = [np.interop.checkpoints.restore_old(f, blank, "0.5") for f in restores]
    pickled = pickle.loads((tmp_path / "all.pickle").read_bytes())
    for name, x in state.items():
        for found in pickled, np.load(tmp_path / "all.npz"), *restored:
            assert_same(found[name] @ b, x @ b)
    for restore in restores:
        with pytest.raises(Exception, match=r"Error at leaf|changed shape|do not match"):
            restore(blank)


def test_inverses_that_have_gained_a_route(tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "data/imaging-0.5.0.zip").extractall(tmp_path)
    folder, state = tmp_path / "checkpoints", released.imaging_inverses()
    blank, b = jax.tree.map(np.ones_like, state), np.cos(np.arange(12, dtype="float32"))
    for restore in (
        lambda target: equinox.tree_deserialise_leaves(folder / "leaves.eqx", target),
        lambda target: orbax.checkpoint.StandardCheckpointer().restore(folder / "orbax", target),
    ):
        found = np.interop.checkpoints.restore_old(restore, blank, "0.5")
        for name, x in state.items():
            assert_same(found[name] @ b, x @ b)


@pytest.mark.devices(4)
def test_sharded_matrices_from_before_the_halo_exchange(tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "data/sharded-0.5.0.zip").extractall(tmp_path)
    folder, state = tmp_path / "checkpoints", released.on_four_devices()
    blank, data = jax.tree.map(np.zeros_like, state), (folder / "flax.msgpack").read_bytes()
    restores = (
        lambda target: equinox.tree_deserialise_leaves(folder / "leaves.eqx", target),
        lambda target: orbax.checkpoint.StandardCheckpointer().restore(folder / "orbax", target),
        lambda target: flax.training.checkpoints.restore_checkpoint(folder / "flax", target),
    )
    restored = [np.interop.checkpoints.restore_old(f, blank, "0.5") for f in restores]
    for found in *restored, flax.serialization.from_bytes(blank, data):
        assert_identical(found, state)
    with pytest.raises(ValueError, match="another pattern"):
        np.interop.checkpoints.restore_old(restores[0], released.on_four_devices(1), "0.5")


def test_solvers_from_before_their_factors_were_leaves(tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "data/solvers-0.5.0.zip").extractall(tmp_path)
    folder, state = tmp_path / "checkpoints", released.solvers()
    blank = jax.tree.map(np.zeros_like, state)
    restores = (
        lambda target: equinox.tree_deserialise_leaves(folder / "leaves.eqx", target),
        lambda target: orbax.checkpoint.StandardCheckpointer().restore(folder / "orbax", target),
        lambda target: flax.training.checkpoints.restore_checkpoint(folder / "flax", target),
    )
    restored = [np.interop.checkpoints.restore_old(f, blank, "0.5") for f in restores]
    for packed in (folder / "flax.msgpack").read_bytes(), flax.serialization.to_bytes(state):
        restored.append(flax.serialization.from_bytes(blank, packed))
    for found in restored:
        assert jax.tree.structure(found) == jax.tree.structure(state)
        for name, solver in state.items():
            assert_same(released.applied(found[name]), released.applied(solver), 0)


def test_names_and_arguments(release):
    today = released.public_names()
    for name, parameters in json.loads((release / "names.json").read_text()).items():
        if name.rpartition(".")[2] in NEVER_DOCUMENTED or name in CHANGED:
            continue
        assert name in today
        if parameters is not None:
            now = {p[0]: p for p in today[name]}
            positional = [p[:2] for p in parameters if p[1].startswith("POSITIONAL")]
            assert [p[:2] for p in today[name][: len(positional)]] == positional, name
            assert all(p[0] in now for p in parameters), name
            assert all(p in parameters for p in now.values() if p[2]), name  # none newly required
