"""Checkpoints that hold only leaves, as orbax, flax and equinox write them.

A sparse array's pattern is not a leaf, nor is a view's layout or a block matrix's grid. So the keys
of their leaves hold a digest of it, and a checkpoint restores only into a target that matches. If
orbax reports two keys with different digests, the target has another pattern than the array that
was saved. If the checkpoint's key has no digest, it is older than version 0.5: use
:func:`restore_old`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any, Self, TypeVar

import jax
import numpy
from jax.tree_util import KeyPath

from .._derived.nodes import DIGEST_MARK, NODES

__all__ = ["deserialise_spec", "restore_old", "serialise_spec"]

Tree = TypeVar("Tree")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class _PlainKeys:
    """A container's children, under the keys that they had before those held a digest."""

    keys: tuple[Hashable, ...]
    children: Sequence[Any]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Any]], tuple[Hashable, ...]]:
        return list(zip(self.keys, self.children, strict=True)), self.keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[Hashable, ...], children: Sequence[Any]) -> Self:
        return cls(keys, children)


def _has_digest(x: object) -> bool:
    return type(x) in NODES and NODES[type(x)].meaning is not None


def _with_plain_keys(tree: Any) -> Any:
    def replace(x: Any) -> Any:
        if not _has_digest(x):
            return x
        node = NODES[type(x)]
        children, static = node.flatten(x)
        keys = tuple(node.plain_keys(static, len(children)))
        return _PlainKeys(keys, _with_plain_keys(list(children)))

    return jax.tree.map(replace, tree, is_leaf=_has_digest)


def restore_old(restore: Callable[[Any], Any], target: Tree) -> Tree:
    """Restore an orbax or ``flax.training`` checkpoint that version 0.4 or earlier wrote.

    Such a checkpoint does not record patterns, so nothing can check them: ``target`` must have the
    patterns that were saved. Save the result again, and later restores are checked.

    Args:
      restore: takes a target and restores into it, such as
        ``lambda target: checkpointer.restore(path, target)``.
      target: the pytree to restore into.
    """
    leaves, structure = jax.tree.flatten(target)
    restored = jax.tree.leaves(restore(_with_plain_keys(target)))
    kept = map(operator.is_, leaves, restored)
    for (path, _), is_kept in zip(jax.tree.leaves_with_path(target), kept, strict=True):
        if is_kept and _digests(path):  # flax passes over a key that the checkpoint lacks
            raise ValueError(
                f"restore_old: the checkpoint has nothing for {jax.tree_util.keystr(path)}. If "
                "jnpdispatch 0.5 or later wrote it, restore it directly."
            )
    result: Tree = jax.tree.unflatten(structure, restored)
    return result


def _digests(path: KeyPath) -> bytes:
    return "".join(name for name in map(str, path) if name.endswith(DIGEST_MARK)).encode()


def _write(path: KeyPath, file: IO[bytes], leaf: Any) -> None:
    import equinox

    file.write(_digests(path))
    equinox.default_serialise_filter_spec(file, leaf)


def _read(path: KeyPath, file: IO[bytes], like: Any) -> Any:
    import equinox

    expected = _digests(path)
    found = file.read(len(expected))
    if found != expected:
        cause = (
            "it was saved without serialise_spec, so load it without deserialise_spec"
            if found.startswith(numpy.lib.format.MAGIC_PREFIX)
            else "it was saved with another pattern or layout. Load into the one that was saved"
        )
        raise ValueError(f"deserialise_spec: cannot load {jax.tree_util.keystr(path)}: {cause}.")
    return equinox.default_deserialise_filter_spec(file, like)


def serialise_spec(tree: Any) -> Any:
    """The ``filter_spec`` with which ``equinox.tree_serialise_leaves`` records each digest."""
    return jax.tree.map_with_path(lambda path, _: functools.partial(_write, path), tree)


def deserialise_spec(like: Any) -> Any:
    """The ``filter_spec`` with which ``equinox.tree_deserialise_leaves`` checks those digests."""
    return jax.tree.map_with_path(lambda path, _: functools.partial(_read, path), like)
