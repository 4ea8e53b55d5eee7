"""A checkpoint of leaves restores the array that was saved, or is refused."""

import traceback

import equinox
import flax.serialization
import flax.training.checkpoints
import jax
import numpy
import orbax.checkpoint
import pytest

import jnpdispatch as np
from jnpdispatch.interop.checkpoints import deserialise_spec, serialise_spec
from tests.helpers import assert_identical

S = np.sparse.asarray
A, B = numpy.array([[1.0, 2, 0], [0, 0, 3]]), numpy.array([[0.0, 0, 9], [9, 9, 0]])


def sharded(x):
    return np.sparse.shard(x, jax.make_mesh((1,), ("x",)))


# Each pair has leaves of the same shapes.
PAIRS = {
    "sparse": lambda: (S(A), S(B)),
    "nested": lambda: (np.blockarray({"u": S(A)}), np.blockarray({"u": S(B)})),
    "solver": lambda: tuple(np.sparse.factorize(S(x[:, 1:])) for x in (A, A[::-1])),
    "dynamic": lambda: (np.sparse.DynamicArray(A), np.sparse.DynamicArray(B.T)),
    "view": lambda: (np.ArrayView(A)[0], np.ArrayView(B)[1]),
    "lazy": lambda: (2.0 * np.lazy.eye(3), np.lazy.tri(3)),
    "grid": lambda: (np.BlockMatrix([[A, B]]), np.BlockMatrix([[B], [B]])),
    "sharded": lambda: (sharded(A), sharded(A).T),
}


def with_orbax(path, saved):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, saved)
    return lambda target: orbax.checkpoint.StandardCheckpointer().restore(path, target)


def with_flax(path, saved):
    flax.training.checkpoints.save_checkpoint(path, saved, step=0)
    return lambda target: flax.training.checkpoints.restore_checkpoint(path, target)


def with_equinox(path, saved):
    equinox.tree_serialise_leaves(path, saved, serialise_spec(saved))
    return lambda target: equinox.tree_deserialise_leaves(path, target, deserialise_spec(target))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("save", [with_orbax, with_flax, with_equinox])
@pytest.mark.parametrize("name", PAIRS)
def test_another_target_is_refused(tmp_path, save, name):
    saved, other = ({"w": x, "b": np.ones(2)} for x in PAIRS[name]())
    restore = save(tmp_path / "checkpoint", saved)
    before = contents(tmp_path)
    assert_identical(restore(jax.tree.map(np.zeros_like, saved)), saved)
    with pytest.raises((ValueError, RuntimeError), match=r"interop.checkpoints"):
        restore(other)
    assert contents(tmp_path) == before


def test_flaxs_bytes_carry_the_pattern():
    assert_identical(flax.serialization.from_bytes(S(B), flax.serialization.to_bytes(S(A))), S(A))
    x = S(A)
    assert_identical(flax.serialization.from_state_dict(x, flax.serialization.to_state_dict(x)), x)
    saved, other = PAIRS["sharded"]()
    with pytest.raises(ValueError, match="ShardedMatrix"):
        flax.serialization.from_bytes(other, flax.serialization.to_bytes(saved))


def test_flax_does_not_wrap_large_values():
    with jax.enable_x64(True):
        data = flax.serialization.to_bytes(S([[2**40 + 5]]))
    with jax.enable_x64(False), pytest.raises(OverflowError, match="jax_enable_x64"):
        flax.serialization.from_bytes(S([[1]]), data)


def test_a_file_without_digests_says_so(tmp_path):
    equinox.tree_serialise_leaves(tmp_path / "plain", S(A))
    with pytest.raises(RuntimeError) as caught:
        equinox.tree_deserialise_leaves(tmp_path / "plain", S(A), deserialise_spec(S(A)))
    assert "without serialise_spec" in "".join(traceback.format_exception(caught.value))


def test_a_matrix_with_no_entries(tmp_path):
    """orbax refuses every empty array, so the manual advises one stored zero."""
    empty = S(numpy.zeros((3, 3)))
    assert_identical(
        flax.serialization.from_bytes(empty, flax.serialization.to_bytes(empty)), empty
    )
    zero = {"w": np.sparse.from_coo([0.0], ([0], [0]), empty.shape)}
    assert_identical(with_orbax(tmp_path / "zero", zero)(zero), zero)
