import copy
import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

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
        assert_identical(trip(x), x)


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


def test_damage_is_an_error_or_harmless(rng):
    data = FIXTURE.read_bytes()
    for length in range(4, len(data), 97):
        with pytest.raises(np.FileFormatError, match="truncated or corrupt"):
            np.load(io.BytesIO(data[:length]))
    expected = np.load(FIXTURE)
    for position in rng.integers(46, len(data), 60):
        damaged = bytearray(data)
        damaged[position] ^= 0x10
        try:
            loaded = np.load(io.BytesIO(damaged))
        except np.FileFormatError:
            continue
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


@pytest.mark.parametrize("name", ["a.npz", "a.mtx", "a.mtx.gz", "a.npz.gz"])
@pytest.mark.parametrize("dtype", ["float32", "complex64", "int32"])
def test_scipy_formats(tmp_path, name, dtype):
    values = (numpy.array([[10, 0, -25], [0, 1, 0]]) / 3).astype(dtype)
    np.sparse.save(tmp_path / name, np.sparse.asarray(values))
    assert_same(np.sparse.load(tmp_path / name).astype(dtype), values, 0)
    if name == "a.npz":
        numpy.testing.assert_array_equal(scipy.sparse.load_npz(tmp_path / name).toarray(), values)


MARKET = (
    "%%MatrixMarket matrix coordinate real symmetric\n% a comment, é\n2 2 2\n1 1 1.5\n2 1 -2e0\n"
)


@pytest.mark.parametrize(
    "data",
    [
        MARKET.encode(),
        MARKET.replace("\n", "\r\n").encode("utf-8-sig"),
        MARKET.encode("utf-16"),
        MARKET.rstrip().encode("latin-1"),
        gzip.compress(MARKET.replace("\n", "\r\n").encode()),
        MARKET.replace("e0", "D0").encode(),
    ],
    ids=["plain", "windows", "utf-16", "unterminated", "gzip", "fortran"],
)
def test_matrix_market_as_people_save_it(data):
    assert np.to_dense(np.sparse.load(io.BytesIO(data))).tolist() == [[1.5, -2], [-2, 0]]


@pytest.mark.parametrize(
    "text",
    [
        MARKET.replace("1.5", "1,5"),
        MARKET.replace("1.5", "1 500.5"),
        MARKET.replace("1.5", "1.500.5"),
        MARKET.replace("2 2 2", "2 2 3"),
        MARKET.replace("2 2 2", f"2 2 {10**14}"),
        MARKET.replace("2 1 -", "3 1 -"),
        MARKET.replace("real", "integer"),
        "",
        "hello",
    ],
)
def test_bad_matrix_market(text):
    with pytest.raises(np.FileFormatError, match="load cannot read"):
        np.sparse.load(io.BytesIO(text.encode()))
