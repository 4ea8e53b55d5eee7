"""What a release's fixture holds, and the program that writes it.

Run ``python tests/released.py tests/data/release-X.zip`` once for each release, with that release
installed and on its oldest JAX. Never change a value here, nor regenerate a fixture: add new ones.
"""

import hashlib
import inspect
import io
import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch.scipy import sparse as spelled


def numbered(rows, columns, shape):
    """A matrix whose values count its entries in row-major order, from 1."""
    keys = numpy.unique(numpy.asarray(rows, "int64") * shape[1] + columns)
    values = numpy.arange(1, len(keys) + 1, dtype="float32")
    return np.sparse.from_coo(values, divmod(keys, shape[1]), shape)


def band(n, offsets):
    rows = numpy.tile(numpy.arange(n), len(offsets))
    columns = rows + numpy.repeat(offsets, n)
    kept = (columns >= 0) & (columns < n) & (rows * columns % 31 != 5)  # with holes
    return rows[kept], columns[kept]


def scattered(n, longest):
    rows = numpy.arange(n).repeat(numpy.arange(n) * 7 % (longest + 1))
    return rows, numpy.arange(len(rows)) ** 2 // 3 % n


def mixed(n, *parts):
    return numbered(*map(numpy.concatenate, zip(*parts, strict=True)), (n, n))


def with_diagonal_of(length):
    rows = 2 * numpy.arange(length)
    return mixed(5000, band(5000, [0]), (rows, rows + 9))


def exactly(count, width=5000):
    """Rows of several lengths, with no well-filled diagonal."""
    return numbered(numpy.arange(count) ** 0.7 // 1, numpy.arange(count)[::-1], (400, width))


def beside_a_diagonal(count):
    off = numpy.arange(count)
    return mixed(4000, (numpy.arange(4000),) * 2, (off // 3 + 1, off % 3 + 3000))


# Each kind of storage order, and both sides of each threshold between them.
LAYOUTS = {
    "row-major": lambda: mixed(40, scattered(40, 9)),
    "diagonals": lambda: mixed(1500, band(1500, [-40, -1, 0, 1, 40])),
    "chunks": lambda: mixed(401, scattered(401, 29)),
    "diagonals and row-major": lambda: mixed(1500, band(1500, range(4)), scattered(1500, 2)),
    "diagonals and chunks": lambda: mixed(701, band(701, range(-9, 9)), scattered(701, 26)),
    "4095 entries": lambda: exactly(4095),
    "4096 entries": lambda: exactly(4096),
    "as wide as can be tuned": lambda: exactly(4096, 64 * 4096),
    "too wide to tune": lambda: exactly(4096, 64 * 4096 + 1),
    "a diagonal filled enough": lambda: with_diagonal_of(2000),
    "a diagonal not filled enough": lambda: with_diagonal_of(1999),
    "128 diagonals": lambda: mixed(300, band(300, range(128))),
    "129 diagonals": lambda: mixed(300, band(300, range(129))),
    "half on diagonals": lambda: beside_a_diagonal(4000),
    "under half on diagonals": lambda: beside_a_diagonal(4001),
    "transposed": lambda: mixed(401, scattered(401, 29)).T,
    "three axes": lambda: mixed(401, scattered(401, 29)).reshape(401, 1, 401),
    "a batch": lambda: jax.vmap(lambda t: t * mixed(1500, band(1500, [-1, 0, 1])))(
        numpy.arange(2, dtype="float32")
    ),
}


def containers():
    """One of each, by name."""
    small = np.sparse.from_coo(numpy.array([1.5, -2], "float32"), ([0, 1], [2, 0]), (2, 3))
    view = np.ArrayView(np.arange(12, dtype="float32").reshape(3, 4))[::-1, 1::2]
    eye = np.lazy.eye(3, dtype="float32")
    return {
        "sparse": small,
        "dynamic": np.sparse.DynamicArray(small, capacity=3),
        "tuned": LAYOUTS["diagonals and chunks"](),
        "view": view,
        "lazy": 2 * np.lazy.tri(3, 4, 1, "float32").T,
        "range": np.lazy.arange(2, 9, 3, "float32"),
        "matrix": np.BlockMatrix([[small, None], [eye, view]]),
        "blocks": np.blockarray([np.ones((2, 3), "float32"), np.blockarray([small, view])]),
        "named": np.blockarray({"u": small, "p": np.BlockArray.from_tree({"w": [view, None]})}),
    }


def sharded():
    return np.sparse.shard(containers()["sparse"], jax.make_mesh((1,), ("x",)))


def on_four_devices(shift=0):
    """A matrix with halos, and one whose products gather. A shift gives other patterns."""
    mesh, steps = jax.make_mesh((4,), ("x",)), numpy.arange(1, 42, dtype="float32")
    band = np.sparse.diags([steps, -steps[2:]], [0, 2 - 4 * shift])
    full = numpy.sin(steps[:30]).reshape(5, 6)
    return {"band": np.sparse.shard(band, mesh), "full": np.sparse.shard(full, mesh).T}


def more_containers():
    """Those that the earliest fixtures lack."""
    small = containers()["sparse"]
    values = numpy.arange(16, dtype="float32").reshape(4, 4) % 3
    return {
        **{
            name: getattr(spelled, name)(values)
            for name in ("csr_array", "csc_matrix", "coo_array", "bsr_array", "dia_array")
        },
        "empty": np.sparse.zeros((2, 3), "float32"),
        "batch": jax.vmap(lambda t: t * small)(numpy.arange(2, dtype="float32")),
        "windows": np.lib.stride_tricks.sliding_window_view(np.arange(6, dtype="float32"), 3),
    }


def reshaped_in_0_6():
    """One of each kind whose leaves changed in that version, alone and as a batch of one."""
    cube = numpy.arange(8, dtype="float32").reshape(2, 2, 2) % 3
    items = {
        "vector": np.sparse.asarray(cube.ravel()),
        "cube": np.sparse.asarray(cube),
        "coo vector": spelled.coo_array(cube.ravel()),
        "row": np.ArrayView(cube)[1, :, 1],
        "lazy cube": np.lazy.full((2, 2, 2), 3, "float32"),
        "square blocks": np.BlockMatrix.partition(cube.reshape(2, 4), 2),
    }
    items["nested"] = np.BlockMatrix([[items["square blocks"], np.ArrayView(cube[0])]])
    batches = jax.tree.map(lambda leaf: leaf[None], items)
    return items | {f"batch of {name}": x for name, x in batches.items()}


def maps():
    """Whose pickles and leaves hold parts."""
    cube = numpy.arange(8, dtype="float32").reshape(2, 2, 2) % 3
    operator = spelled.linalg.aslinearoperator(cube[0])
    blocks = np.lazy.aslinear(np.BlockMatrix.partition(cube[1], 1), 2, 2)
    return {
        "map": 2 * blocks @ np.lazy.diag(cube[1, 1]) + np.lazy.toeplitz(cube[0, 1]),
        "operator": (3 * operator + operator.H @ operator) ** 2,
    }


def inverses():
    """Matrices for each route of ``np.lazy.inv``, and maps that hold the inverse, by name."""
    Z, steps = np.lazy, numpy.arange(1, 13, dtype="float32")
    line, thin = numpy.diag(steps[:4]) + 1, numpy.sin(steps)[:, None]
    wrapped = Z.convolve(numpy.array([1, 4, 2], "float32"), 12, "wrap")
    separable = Z.kronsum(line, line[1:, 1:])
    matrices = {
        "FFT": wrapped,
        "factors": Z.diag(steps) @ wrapped @ Z.diag(steps[::-1]),
        "kron": Z.kron(line, line[1:, 1:]),
        "eigenvectors": separable,
        "factors with eigenvectors": 2 * separable @ wrapped,
        "Woodbury": Z.diag(steps) + Z.low_rank(thin, thin**2),
        "Woodbury and eigenvectors": separable + Z.low_rank(thin, thin**2),
        "sparse": Z.aslinear(np.sparse.diags([steps, steps[1:]], [0, 1])),
        "loop": wrapped + Z.diag(steps),
    }
    found = {name: Z.inv(A) for name, A in matrices.items()}
    return found | {f"{name}, transposed": x.T @ Z.diag(steps) for name, x in found.items()}


def imaging_inverses():
    """Those that were a whole symbol, or a loop, in version 0.5."""
    Z, steps = np.lazy, numpy.arange(1, 13, dtype="float32")
    row = np.hstack([Z.convolve(steps[i : i + 2] / 9, 4, "wrap") for i in range(3)])
    wide = Z.convolve(numpy.sin(numpy.arange(40, dtype="float32")) / 9, 12, "same")
    matrices = {"bank": row.T @ row + Z.eye(12), "normal": wide.T @ wide + Z.diag(steps)}
    return {name: Z.inv(A) for name, A in matrices.items()}


def savable():
    """What ``np.savez`` is given."""
    values = numpy.array([[0, 1.5], [2, 0]], "float32")
    foreign = {
        "BCOO": BCOO.fromdense(values),
        "BCSR": BCSR.fromdense(values),
        "sparray": scipy.sparse.csr_array(values),
        "spmatrix": scipy.sparse.coo_matrix(values),
    }
    return containers() | more_containers() | foreign | {"sharded": sharded()}


def system():
    """A positive definite matrix that is large enough for two levels of multigrid."""
    return np.sparse.diags([-1, 3, -1], [-1, 0, 1], (600, 600)).astype("float32")


SOLVERS = {
    "lu": lambda: np.sparse.factorize(system()),
    "positive": lambda: np.sparse.factorize(system(), "pos"),
    "dynamic": lambda: np.sparse.factorize(np.sparse.DynamicArray(system())),
    "splu": lambda: spelled.linalg.splu(spelled.csc_array(system())),
    "jacobi": lambda: np.sparse.preconditioner(system(), "jacobi"),
    "amg": lambda: np.sparse.preconditioner(system(), "amg"),
}


def applied(solver):
    return getattr(solver, "solve", solver)(np.arange(600, dtype="float32") % 7)


def training_state():
    """What the checkpoints hold."""
    spelling = more_containers()["csc_matrix"]
    others = {"spelled": spelling, "sharded": sharded(), "plain": np.arange(3, dtype="float32")}
    return containers() | others


def checkpoints(state, prefix="checkpoints", by_flax=True):
    """Each file of each library's checkpoint, by its path."""
    import equinox
    import flax.serialization
    import flax.training.checkpoints
    import orbax.checkpoint

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "orbax", state)
        if by_flax:  # which could not save a map before version 0.6
            flax.training.checkpoints.save_checkpoint(folder / "flax", state, step=0)
            (folder / "flax.msgpack").write_bytes(flax.serialization.to_bytes(state))
        equinox.tree_serialise_leaves(folder / "leaves.eqx", state)
        if np.__version__ != "0.4.0":
            spec = np.interop.checkpoints.serialise_spec(state)
            equinox.tree_serialise_leaves(folder / "checked.eqx", state, spec)
        for mark in folder.rglob("commit_success.txt"):
            mark.write_text("")  # it names this folder
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {f"{prefix}/{p.relative_to(folder).as_posix()}": p.read_bytes() for p in files}


def program(x):
    """What is exported: it reads every value, and returns a container too."""
    return 2 * x, np.to_dense(x).ravel()[::-1]


def leaf_record(x):
    (leaf,) = jax.tree.leaves(x)
    digest = hashlib.sha256(numpy.asarray(leaf, "<f4").tobytes()).hexdigest()
    return {"nnz": x.nnz, "shape": list(leaf.shape), "sha256": digest}


def _parameters(thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, p.default is p.empty] for p in parameters]


def public_names():
    """Each name that is ours and not JAX's, with its parameters."""
    found = {}
    for module in np, np.extend, np.sparse, np.lazy, np.testing, np.lib.stride_tricks:
        for name in set(module.__all__) - set(dir(jax.numpy) if module is np else ()):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = isinstance(thing, type)
            found[path] = _parameters(thing) if inspect.isfunction(thing) else None
            for parent in thing.__mro__ if is_class else ():
                for member in vars(parent) if parent.__module__.startswith("jnpdispatch") else ():
                    if not member.startswith("_") or member == "__init__":
                        value = getattr(thing, member)
                        found[f"{path}.{member}"] = _parameters(value) if callable(value) else None
    return dict(sorted(found.items()))


def write(path):
    members = {
        "names.json": json.dumps(public_names()),
        "leaves.json": json.dumps({name: leaf_record(make()) for name, make in LAYOUTS.items()}),
        "sharded.pickle": pickle.dumps(sharded()),
    } | checkpoints(training_state())
    np.savez(stream := io.BytesIO(), **savable())
    members["all.npz"] = stream.getvalue()
    for name, make in SOLVERS.items():
        members[f"{name}.solver"] = pickle.dumps((solver := make(), applied(solver)))
    for name, x in (containers() | more_containers()).items():
        members[f"{name}.pickle"] = pickle.dumps(x)
        members[f"{name}.export"] = jax.export.export(jax.jit(program))(x).serialize()
    save(path, members)


def write_reshaped(path):
    """``data/reshaped-0.5.0.zip``, with commit cf06492 installed."""
    import equinox

    state = reshaped_in_0_6()
    members = checkpoints(state)
    equinox.tree_serialise_leaves(stream := io.BytesIO(), maps()["map"])
    members["map.eqx"] = stream.getvalue()
    members["all.pickle"] = pickle.dumps(state | maps())
    np.savez(stream := io.BytesIO(), **state, map=maps()["map"])
    members["all.npz"] = stream.getvalue()
    doubling = jax.jit(lambda state: {name: program(x) for name, x in state.items()})
    members["all.export"] = jax.export.export(doubling)(state).serialize()
    save(path, members)


def solvers():
    return {name: SOLVERS[name]() for name in ("lu", "positive", "dynamic")}


def write_solvers(path):
    """``data/solvers-0.5.0.zip``, with commit cf06492 installed."""
    save(path, checkpoints(solvers()))


def write_sharded(path):
    """``data/sharded-0.5.0.zip``, with commit cf06492 installed, and four devices."""
    save(path, checkpoints(on_four_devices()))


def write_imaging(path):
    """``data/imaging-0.5.0.zip``, with commit cf06492 installed."""
    save(path, checkpoints(imaging_inverses(), by_flax=False))


def write_inverses(path):
    """``data/inverses-0.5.0.zip``, with commit cf06492 installed."""
    state = inverses()
    members = checkpoints(state, by_flax=False) | {"all.pickle": pickle.dumps(state)}
    np.savez(stream := io.BytesIO(), **state)
    save(path, members | {"all.npz": stream.getvalue()})


def save(path, members):
    with zipfile.ZipFile(path, "x") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # else exports hold file paths
    writers = {
        "release": write,
        "reshaped": write_reshaped,
        "inverses": write_inverses,
        "solvers": write_solvers,
        "imaging": write_imaging,
        "sharded": write_sharded,
    }
    writers[Path(sys.argv[1]).name.partition("-")[0]](sys.argv[1])
