"""What each release named and stored still works. ``released.py`` wrote the fixtures."""

import json
import pickle
import zipfile
from pathlib import Path

import jax
import pytest

import jnpdispatch as np
from tests import released
from tests.helpers import assert_identical, assert_same

FIXTURES = [zipfile.Path(p) for p in sorted(Path(__file__).parent.glob("data/release-*.zip"))]
LEAVES = json.loads((FIXTURES[0] / "leaves.json").read_text())
EXPORTED = [path for root in FIXTURES for path in root.iterdir() if path.suffix == ".export"]


@pytest.fixture(params=FIXTURES, ids=lambda root: Path(root.root.filename).stem)
def release(request):
    return request.param


@pytest.mark.parametrize("name", LEAVES)
def test_the_order_and_shape_of_a_sparse_leaf(name):
    assert released.leaf_record(released.LAYOUTS[name]()) == LEAVES[name]


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_pickles_and_exports(path):
    x = released.containers()[path.stem]
    assert_identical(pickle.loads((path.parent / f"{path.stem}.pickle").read_bytes()), x)
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    doubled, values = exported.call(x)
    assert_identical(doubled, 2 * x)
    assert_same(values, np.to_dense(x).ravel()[::-1], 0)


def test_a_pickled_sharded_matrix(release):
    loaded = pickle.loads((release / "sharded.pickle").read_bytes())
    assert_identical(loaded, released.containers()["sparse"])


@pytest.mark.parametrize(
    "path", ["construct\nasarray", "construct\nextract", "files\nload", "solve\nfactorize"]
)
def test_pickled_functions(path):
    found = pickle.loads(f"cjnpdispatch.containers.sparse.{path}\n.".encode())
    assert found is getattr(np.sparse, path.split()[1])


def test_names_and_arguments(release):
    today = released.public_names()
    for name, parameters in json.loads((release / "names.json").read_text()).items():
        assert name in today
        if parameters is not None:
            now = {p[0]: p for p in today[name]}
            positional = [p[:2] for p in parameters if p[1].startswith("POSITIONAL")]
            assert [p[:2] for p in today[name][: len(positional)]] == positional, name
            assert all(p[0] in now for p in parameters), name
            assert all(p in parameters for p in now.values() if p[2]), name  # none newly required
