"""What release 0.1.0 named and stored still works. ``released.py`` wrote the fixture."""

import json
import pickle
import zipfile
from pathlib import Path

import jax
import pytest

import jnpdispatch as np
from tests import released
from tests.helpers import assert_identical, assert_same

FIXTURE = zipfile.Path(Path(__file__).parent / "data" / "release-0.1.0.zip")
LEAVES = json.loads((FIXTURE / "leaves.json").read_text())
EXPORTED = [path.stem for path in FIXTURE.iterdir() if path.suffix == ".export"]


@pytest.mark.parametrize("name", LEAVES)
def test_the_order_and_shape_of_a_sparse_leaf(name):
    assert released.leaf_record(released.LAYOUTS[name]()) == LEAVES[name]


@pytest.mark.parametrize("name", EXPORTED)
def test_pickles_and_exports(name):
    x = released.containers()[name]
    assert_identical(pickle.loads((FIXTURE / f"{name}.pickle").read_bytes()), x)
    exported = jax.export.deserialize(bytearray((FIXTURE / f"{name}.export").read_bytes()))
    doubled, values = exported.call(x)
    assert_identical(doubled, 2 * x)
    assert_same(values, np.to_dense(x).ravel()[::-1], 0)


def test_a_pickled_sharded_matrix():
    loaded = pickle.loads((FIXTURE / "sharded.pickle").read_bytes())
    assert_identical(loaded, released.containers()["sparse"])


@pytest.mark.parametrize("path", ["construct\nasarray", "files\nload", "solve\nfactorize"])
def test_pickled_functions(path):
    found = pickle.loads(f"cjnpdispatch.containers.sparse.{path}\n.".encode())
    assert found is getattr(np.sparse, path.split()[1])


def test_names_and_arguments():
    today = released.public_names()
    for name, parameters in json.loads((FIXTURE / "names.json").read_text()).items():
        assert name in today
        if parameters is not None:
            now = {p[0]: p for p in today[name]}
            positional = [p[:2] for p in parameters if p[1].startswith("POSITIONAL")]
            assert [p[:2] for p in today[name][: len(positional)]] == positional, name
            assert all(p[0] in now for p in parameters), name
            assert all(p in parameters for p in now.values() if p[2]), name  # none newly required
