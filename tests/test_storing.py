"""Every way to store or copy a container gives back its values and dtype, after any changes."""

import copy
import io
import pickle

import equinox
import flax.serialization
import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.io
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.helpers import holey
from tests.scipy_sparse.spellings import lines

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")


def through(save, load):
    def round_trip(x):
        save(stream := io.BytesIO(), x)
        return load(io.BytesIO(stream.getvalue()), x)

    return round_trip


def blank(x):
    return jax.tree.map(jnp.zeros_like, x)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}
OF_LEAVES = {
    "np.copy": np.copy,
    "tree": lambda x: jax.tree.map(lambda leaf: leaf, x),
    "np.save": through(np.save, lambda file, _: np.load(file)),
    "flax": lambda x: flax.serialization.from_bytes(blank(x), flax.serialization.to_bytes(x)),
    "equinox": through(
        equinox.tree_serialise_leaves,
        lambda file, x: equinox.tree_deserialise_leaves(file, blank(x)),
    ),
}
OF_SCIPYS = {
    ".copy()": lambda x: x.copy(),
    "to_scipy": lambda x: x.to_scipy(),
    "constructor": lambda x: type(x)(x, copy=True),
    "np.sparse.save": through(np.sparse.save, lambda file, _: np.sparse.load(file)),
}

# Each runs on our matrix and on SciPy's. `to` makes an array of the kind that the test is for.
CHANGES = lines("A *= 2; A.setdiag(to([5, 6]), 1); A.resize(5, 4); A = A.T; A.shape; A.nnz")
OF_ARRAYS = lines("""
    A.data = numpy.abs(A.data); A.data = to(numpy.asarray(A.data) + (A.data != 0)); A.data
""")
OF_COMPRESSED = lines("""
    A[0, 3] = 7; A.indices; A.indptr = A.indptr.copy(); A.eliminate_zeros(); A.sum_duplicates()
""")
CHANGES_BY_FORMAT = {
    **dict.fromkeys(["csr", "csc"], CHANGES + OF_ARRAYS + OF_COMPRESSED),
    "coo": [*CHANGES, "A = -A", *OF_ARRAYS, "A.coords", "A.eliminate_zeros()"],
    "bsr": ["A *= 2", "A = A.T", "A.indices", *OF_ARRAYS],
    "dia": ["A *= 2", "A.offsets", *OF_ARRAYS],
    "lil": [*CHANGES, "A[0, 3] = 7", "A.rows"],
    "dok": [*CHANGES, "A[0, 3] = 7", "A.keys()"],
}


def assert_holds(found, wanted, dtype, context):
    dense = found.toarray() if scipy.sparse.issparse(found) else np.to_dense(found)
    assert found.dtype == dtype, context
    numpy.testing.assert_array_equal(numpy.asarray(dense), wanted, str(context))


@pytest.mark.parametrize("format", CHANGES_BY_FORMAT)
@pytest.mark.parametrize("xp", [jnp, numpy])
def test_scipys_spelling_after_seeded_changes(format, xp):
    rng = numpy.random.default_rng(0)
    for dtype in ["float32", "int32", "complex64"] * 3:
        start = holey(rng, (4, 4), dtype=dtype)
        changes = rng.choice(CHANGES_BY_FORMAT[format], rng.integers(1, 5)).tolist()
        changes = [x for x in changes if dtype != "complex64" or "abs" not in x]

        def changed(module, xp, changes=changes, start=start, dtype=dtype):
            names = {"numpy": numpy, "to": lambda values: xp.array(values, dtype)}
            names["A"] = getattr(module, f"{format}_array")(xp.array(start))
            exec("\n".join(changes), names)
            return names["A"]

        wanted = changed(scipy.sparse, numpy).toarray()
        for name, way in (COPIES | OF_LEAVES | OF_SCIPYS).items():
            original = changed(sparse, xp)  # anew, since reading it changes what it holds
            assert_holds(way(original), wanted, dtype, (name, changes))
            assert_holds(original, wanted, dtype, (name, changes))


KINDS = {
    "sparse": np.sparse.asarray,
    "dynamic": np.sparse.DynamicArray,
    "view": np.ArrayView,
    "lazy": lambda a: np.lazy.tri(4, dtype=a.dtype) * a.max(),
    "blocks": lambda a: np.blockarray({"u": np.sparse.asarray(a), "v": np.ArrayView(a)}),
    "block matrix": lambda a: np.BlockMatrix.partition(a, 2),
    "map": lambda a: np.lazy.aslinear(np.sparse.asarray(a)) + np.lazy.toeplitz(a[0]),
}
STEPS = [np.transpose, np.negative, np.conj, lambda x: x + x, lambda x: x.astype("float32")]
OF_OWN_AXES = [np.flip, lambda x: x[None], lambda x: x[-1], lambda x: x.reshape(-1)]


@pytest.mark.filterwarnings("ignore:Casting complex", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_containers_after_seeded_steps(kind):
    rng = numpy.random.default_rng(1)
    steps = STEPS + OF_OWN_AXES * (kind in ("sparse", "view", "lazy"))
    for dtype in "int8", "float16", "complex64":
        x = KINDS[kind](holey(rng, (4, 4), dtype=dtype))
        with np.options(densify="allow"):
            for step in rng.choice(steps, 3):
                x = step(x) if np.size(x) > 1 else x
        wanted = numpy.asarray(np.to_dense(x))
        for name, way in (COPIES | OF_LEAVES).items():
            assert_holds(way(x), wanted, wanted.dtype, name)


WIDE = [numpy.array([[1 + 2**-40, 0], [0, 1e-60]]), numpy.array([[2**40 + 1, 0], [0, -3]])]


@pytest.mark.parametrize("values", WIDE, ids=["float64", "int64"])
def test_64_bit_values_are_saved_whole_with_x64_off(values, tmp_path):
    with jax.enable_x64(True):
        made_wide = np.sparse.asarray(values)
    with jax.enable_x64(False):
        matrices = (
            sparse.csr_array(values),
            sparse.lil_array(values),
            scipy.sparse.coo_matrix(values),
        )
        for i, x in enumerate([*matrices, made_wide]):
            np.save(tmp_path / f"{i}.npy", x)
            (tmp_path / f"{i}.pickle").write_bytes(pickle.dumps(x))
        for x in *matrices, made_wide, values:
            for name, read in ("a.npz", scipy.sparse.load_npz), ("a.mtx", scipy.io.mmread):
                np.sparse.save(tmp_path / name, x)
                assert_holds(read(tmp_path / name), values, values.dtype, (name, type(x)))
    with jax.enable_x64(True):
        for i in range(4):
            assert_holds(np.load(tmp_path / f"{i}.npy"), values, values.dtype, i)
            pickled = pickle.loads((tmp_path / f"{i}.pickle").read_bytes())
            assert_holds(pickled, values, values.dtype, i)


@pytest.mark.parametrize("save", [np.save, np.sparse.save])
def test_a_refused_save_changes_nothing(save, tmp_path):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    path.write_bytes(b"old")
    with pytest.raises((TypeError, np.DispatchError), match=r"traced|cannot be pickled or saved"):
        jax.jit(
            lambda t: save(
                path, np.LinearMap(lambda x: t * x, 2) if save is np.save else t * np.sparse.eye(2)
            )
        )(1.0)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]
