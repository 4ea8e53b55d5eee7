import copy
import gzip
import io
import json
import os
import pickle
import stat
import threading
import types
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from tests.helpers import assert_identical, assert_same

FIXTURE = Path(__file__).parent / "data" / "format-1.npz"


def everything():
    """What the fixture holds. Keep these values as they are."""
    sparse = np.sparse.from_coo(numpy.array([1.5, -2], jnp.bfloat16), ([0, 1], [2, 0]), (2, 3))
    view = np.ArrayView(np.arange(12, dtype="int16").reshape(3, 4))[::-1, 1::2]
    return {
        "sparse": sparse,
        "view": view,
        "lazy": 2 * np.lazy.tri(3, 4, 1, "float32").T,
        "range": np.lazy.arange(2, 9, 3, "int32"),
        "matrix": np.BlockMatrix([[sparse, None], [np.lazy.eye(3, dtype="float32"), view]]),
        "blocks": np.blockarray(
            [np.ones((2, 0), bool), np.blockarray([sparse, np.array(1j, "complex64")])]
        ),
    }


def through_a_file(x):
    stream = io.BytesIO()
    np.save(stream, x)
    stream.seek(0)
    return np.load(stream)


def through_export(x):
    exported = jax.export.export(jax.jit(lambda y: y))(x)
    return jax.export.deserialize(exported.serialize()).call(x)


@pytest.mark.parametrize(
    "trip", [through_a_file, through_export, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_round_trips(trip):
    batch = jax.vmap(lambda t: t * np.sparse.eye(2))(np.arange(3.0))
    for x in (*everything().values(), batch, np.sparse.eye(5000, k=1).T):
        found = trip(x)
        assert type(found) is type(x)
        assert_same(found, x, 0)
        # A file cuts a view's base down, and a pickle blanks what is out of its reach.
        holds_view = "ArrayView" in repr(x)
        if not (holds_view and trip is through_a_file):
            assert jax.tree.structure(found) == jax.tree.structure(x)
        if not holds_view or trip in (through_export, copy.deepcopy):
            assert_identical(found, x)


def views_of(base):
    windows = np.lib.stride_tricks.sliding_window_view
    flat, image = np.ArrayView(base), np.ArrayView(base.reshape(40, 25))
    return {
        "start": flat[:2],
        "nothing": flat[5:5],
        "backwards": flat[900:100:-70],
        "column": image[:, 3],
        "repeated": np.broadcast_to(image[7, :3], (10**4, 3)),
        "windows with gaps": windows(flat[500:560:3], 8),
        "patches of a crop": windows(image[3:19, 2:17], (6, 6))[:, ::-1],
        "traced offset": jax.jit(lambda i: windows(image[i, :20], 5))(4),
        "batch of offsets": jax.vmap(lambda i: image[i, :2])(np.array([3, 9])),
        "batch of bases": jax.vmap(lambda x: np.ArrayView(x)[1:3])(base.reshape(4, 250)),
    }


@pytest.mark.parametrize("name", views_of(numpy.arange(1000)))
def test_a_stored_view_holds_only_what_it_can_reach(name):
    view = views_of(np.arange(1, 1001, dtype="float32"))[name]
    shown = numpy.unique(np.to_dense(view))
    np.save(stream := io.BytesIO(), np.blockarray([view]))
    for data, load in (stream.getvalue(), np.load), (pickle.dumps([view]), pickle.load):
        (loaded,) = load(io.BytesIO(data))
        assert_same(loaded, view, 0)
        assert numpy.setdiff1d(loaded.base, [0]).tolist() == shown.tolist()
        assert len(data) < 2500


WIDE = {
    "blocks": lambda x: np.blockarray([np.blockarray({"u": x})]),
    "matrix": lambda x: np.BlockMatrix([[x]]),
    "sparse": np.sparse.asarray,
    "dynamic": np.sparse.DynamicArray,
    "view": np.ArrayView,
    "lazy": lambda x: np.lazy.full((2, 2), x[0, 0]),
}


@pytest.mark.parametrize("value", [2**40 + 5, 1e300, 1e300j])
@pytest.mark.parametrize("name", WIDE)
def test_values_too_large_for_32_bits(name, value):
    streams = io.BytesIO(), io.BytesIO()
    with jax.enable_x64(True):
        for stream, x in zip(streams, (value, value * 0 + 3), strict=True):
            np.save(stream, WIDE[name](np.array([[x]])))
    with jax.enable_x64(False):
        with pytest.raises(OverflowError, match=r"np\.load.*jax_enable_x64"):
            np.load(io.BytesIO(streams[0].getvalue()))
        assert np.max(np.abs(np.load(io.BytesIO(streams[1].getvalue())))) == 3


def test_a_lazy_range_too_large_for_32_bits():
    with jax.enable_x64(True):
        np.save(stream := io.BytesIO(), np.lazy.arange(2**40, 2**40 + 3))
    with jax.enable_x64(False), pytest.raises(OverflowError, match="jax_enable_x64"):
        np.load(io.BytesIO(stream.getvalue()))


def test_large_coordinates_need_no_x64():
    with jax.enable_x64(False):
        x = np.sparse.from_coo([1.0], (numpy.array([2**40 + 5]),), (2**41,))
        assert through_a_file(x).coords[0].tolist() == [2**40 + 5]


def test_views_with_batches_and_traced_offsets():
    view = everything()["view"]
    for x in (
        jax.jit(lambda i: view[i])(1),
        jax.vmap(lambda i: view[i])(np.arange(2)),
        jax.vmap(np.ArrayView)(np.eye(2)),
    ):
        assert_same(through_a_file(x), x)


def test_version_1_still_opens():
    with np.load(FIXTURE) as archive:
        assert archive.files == [*everything(), "plain"]
        assert_identical({name: archive[name] for name in everything()}, everything())
        assert archive["plain"].tolist() == [1, 2]


def test_paths_and_names(tmp_path):
    x = everything()["blocks"]
    np.save(tmp_path / "a", x)
    np.savez(str(tmp_path / "b"), x, numpy.arange(2), text=numpy.array(["é"]), out=1)
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.npz"]
    assert_identical(np.load(tmp_path / "a.npy"), x)
    loaded = np.load(tmp_path / "b.npz")
    assert (sorted(loaded), loaded["text"].tolist()) == (["arr_0", "arr_1", "out", "text"], ["é"])


def test_plain_arrays_are_as_in_jnp(tmp_path):
    np.save(tmp_path / "ours", np.arange(3))
    jnp.save(tmp_path / "theirs", np.arange(3))
    assert (tmp_path / "ours.npy").read_bytes() == (tmp_path / "theirs.npy").read_bytes()
    assert isinstance(np.load(tmp_path / "ours.npy"), jax.Array)
    np.savez(tmp_path / "plain", a=np.ones(2))
    with np.load(tmp_path / "plain.npz") as archive:
        assert isinstance(archive, numpy.lib.npyio.NpzFile)
    with pytest.raises(FileNotFoundError):
        np.load(tmp_path / "missing.npy")


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch, scope):
    path = tmp_path / "x.npy"
    np.save(path, np.sparse.eye(2))
    before = path.read_bytes()
    with pytest.raises(np.DispatchError, match="serializable"):
        np.save(path, np.blockarray([extend.container(type("Opaque", (), {}))()]))

    def disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        np.save(path, np.sparse.eye(3))
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["x.npy"])


def test_damage_is_an_error_or_harmless(rng, tmp_path):
    data = FIXTURE.read_bytes()
    for length in range(4, len(data), 97):
        with pytest.raises(np.FileFormatError, match="truncated or corrupt"):
            np.load(io.BytesIO(data[:length]))
    expected = np.load(FIXTURE)
    for position in *range(46), *rng.integers(46, len(data), 60):
        damaged = bytearray(data)
        damaged[position] ^= 0x10
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            loaded = np.load(tmp_path / "damaged")
        except np.FileFormatError:
            continue
        assert not isinstance(loaded, numpy.lib.npyio.NpzFile)
        assert_identical(dict(loaded), dict(expected))


def crafted(root, shape=(1,), version=1, dtype="<f4", compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        arrays = json.dumps([{"dtype": dtype, "shape": shape}])
        root = root if isinstance(root, str) else json.dumps(root)
        archive.writestr(
            "jnpdispatch.json", f'{{"version": {version}, "arrays": {arrays}, "root": {root}}}'
        )
        archive.writestr("0.bin", bytes(4))
    stream.seek(0)
    return stream


BLOCKS = {"type": "BlockArray", "state": [{"array": 0}]}
VIEW = {
    "type": "ArrayView",
    "state": {"dict": {"base": {"array": 0}, "shape": [9], "element_strides": [1]}},
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"root": BLOCKS, "version": 2}, "version 2.*Upgrade"),
        ({"root": BLOCKS, "shape": [10**15]}, "declares the shape"),
        ({"root": BLOCKS, "dtype": "|O", "shape": []}, "cannot read"),
        ({"root": BLOCKS, "compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"root": "[" * 200 + "]" * 200}, "nested"),
        ({"root": "[" * 10**5 + "]" * 10**5}, "corrupt"),
        ({"root": {"type": "os.system", "state": "true"}}, "not registered"),
        ({"root": VIEW}, "outside the base"),
    ],
)
def test_absurd_files(arguments, message):
    assert np.load(crafted(BLOCKS)).shape == ((1,),)
    with pytest.raises(np.FileFormatError, match=message):
        np.load(crafted(**arguments))


@pytest.mark.parametrize("opener", [open, gzip.open])
@pytest.mark.parametrize("modes", [["wb"], ["wb", "ab"]])
def test_several_saves_in_one_stream(tmp_path, opener, modes):
    A, path = everything()["sparse"], tmp_path / "log"
    saved = [A, np.arange(3), 7 * A, everything()["blocks"]]
    for mode in modes:
        with opener(path, mode) as stream:
            for x in saved:
                np.save(stream, x)
    with opener(path, "rb") as stream:
        assert_identical([np.load(stream) for _ in saved * len(modes)], saved * len(modes))
        assert not stream.read()
    if opener is open:
        assert_identical(np.load(path), A)


def test_streams_that_release_one_wrote():
    """It put offsets from the start of the stream, and on a pipe, sizes after the data."""
    with zipfile.ZipFile(FIXTURE) as source:
        members = {name: source.read(name) for name in source.namelist()}
    for is_pipe in False, True:
        stream = io.BytesIO()
        stream.write(b"before")
        target = (
            types.SimpleNamespace(write=stream.write, flush=stream.flush) if is_pipe else stream
        )
        with zipfile.ZipFile(target, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        stream.seek(6)
        assert_identical(dict(np.load(stream)), dict(np.load(FIXTURE)))


def test_the_draft_is_never_more_open_than_the_file(tmp_path):
    path = tmp_path / "secret"
    path.touch()
    for mode in 0o600, 0o640:
        path.chmod(mode)
        with extend.open_for_saving(path) as stream:
            assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == 0o600
        assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [("a.npy", np.save, np.load), ("a.mtx", np.sparse.save, np.sparse.load)],
)
def test_a_pipe_is_written_to(tmp_path, name, save, load):
    path, received = tmp_path / name, []
    os.mkfifo(path)
    reader = threading.Thread(target=lambda: received.append(path.read_bytes()), daemon=True)
    reader.start()
    save(path, np.sparse.eye(2))
    reader.join(30)
    assert path.is_fifo()
    assert_same(load(io.BytesIO(received[0])), np.eye(2))


@pytest.mark.parametrize("error", [AttributeError, KeyError, TypeError, ValueError])
def test_a_fault_in_a_codec_is_not_called_corruption(scope, error):
    def from_state(state):
        raise error("its own")

    Mine = extend.container(type("Mine", (), {}))
    extend.serializable(Mine, "tests.Mine", to_state=lambda x: 1, from_state=from_state)
    with pytest.raises(Exception, match="its own") as caught:
        through_a_file(Mine())
    assert caught.type is (np.FileFormatError if error is ValueError else error)


def spoilt(node):
    """Copies of a JSON tree, each with one part missing or of another type."""
    yield from (None, "text", -1, 0.5, [], [[1]], {"dict": {}})
    if isinstance(node, dict):
        for key, value in node.items():
            yield {k: v for k, v in node.items() if k != key}
            yield from (node | {key: other} for other in spoilt(value))
    elif isinstance(node, list):
        for i, value in enumerate(node):
            yield from ([*node[:i], other, *node[i + 1 :]] for other in spoilt(value))


@pytest.mark.filterwarnings("ignore:shape requires ndarray")
@pytest.mark.parametrize("name", ["sparse", "view", "lazy", "range", "matrix", "blocks"])
def test_a_senseless_manifest_raises_only_our_error(name):
    np.save(stream := io.BytesIO(), everything()[name])
    with zipfile.ZipFile(stream) as source:
        members = {name: source.read(name) for name in source.namelist()}
    refused = 0
    for manifest in spoilt(json.loads(members["jnpdispatch.json"])):
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for member, data in (members | {"jnpdispatch.json": json.dumps(manifest)}).items():
                archive.writestr(member, data)
        stream.seek(0)
        try:
            np.load(stream)
        except np.FileFormatError:
            refused += 1
    assert refused > 50
