"""Checkpoints that hold only leaves, as orbax, flax and equinox write them, and older exports.

A sparse array's pattern is not a leaf, nor is a view's layout or a block matrix's grid. So the keys
of their leaves hold a digest of it, and a checkpoint restores only into a target that matches. If
orbax reports two keys with different digests, the target has another pattern than the array that
was saved, or version 0.5 saved it. If the checkpoint's key has no digest, it is older still. For
either of those, use :func:`restore_old`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import IO, Any, Self, TypeVar

import jax
import numpy
from jax.tree_util import KeyPath

from .._derived.nodes import DIGEST_MARK, NODES, UseInteropCheckpointsCallOld
from .._solvers import migration

__all__ = ["call_old", "deserialise_spec", "restore_old", "serialise_spec"]

Tree = TypeVar("Tree")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class _AsStored:
    """A container's children, with the shapes and the keys that an earlier version gave them."""

    cls: type
    static: Hashable
    keys: tuple[Hashable, ...]
    children: Sequence[Any]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Any]], tuple[Any, ...]]:
        return list(zip(self.keys, self.children, strict=True)), (self.cls, self.static, self.keys)

    @classmethod
    def tree_unflatten(cls, fields: tuple[Any, ...], children: Sequence[Any]) -> Self:
        return cls(*fields, children)  # type: ignore[call-arg]


def _was_stored_otherwise(x: object) -> bool:
    node = NODES.get(type(x))
    return node is not None and (node.meaning or node.migration) is not None


def _as_stored(tree: Any, has_digests: bool) -> Any:
    def replace(x: Any) -> Any:
        if isinstance(x, UseInteropCheckpointsCallOld):
            x = x.static.rebuilt(x.children)
        if not _was_stored_otherwise(x):
            return x
        node = NODES[type(x)]
        static, children = node.earlier(x)
        if has_digests:
            keys = node.keys(static, len(children), is_earlier=True)
        else:
            keys = node.plain_keys(static, len(children))
        return _AsStored(type(x), static, tuple(keys), _as_stored(list(children), has_digests))

    def is_replaced(x: object) -> bool:
        return _was_stored_otherwise(x) or isinstance(x, UseInteropCheckpointsCallOld)

    return jax.tree.map(replace, tree, is_leaf=is_replaced)


def _as_today(tree: Any) -> Any:
    def replace(x: Any) -> Any:
        if not isinstance(x, _AsStored):
            return x
        return NODES[x.cls].from_earlier(x.static, _as_today(list(x.children)))

    return jax.tree.map(replace, tree, is_leaf=lambda x: isinstance(x, _AsStored))


def restore_old(restore: Callable[[Any], Any], target: Tree, version: str = "0.4") -> Tree:
    """Restore a checkpoint of orbax, ``flax.training`` or equinox that an earlier version wrote.

    One of version 0.4 or earlier does not record patterns, so nothing can check them: ``target``
    must have the patterns that were saved. Save the result again, and it restores directly.

    Args:
      restore: takes a target and restores into it, such as
        ``lambda target: checkpointer.restore(path, target)``.
      target: the pytree to restore into.
      version: that of the jnpdispatch that wrote it: ``"0.5"``, or ``"0.4"`` for any before.

    Returns:
      A pytree like ``target``, with the values that were saved. An inverse of
      ``np.lazy.inv`` comes back as an equal map, whose leaves may differ from the target's.

    Raises:
      ValueError: if the version is unknown, or is not the one that wrote the checkpoint.

    Examples:
      >>> from jnpdispatch.interop.checkpoints import restore_old
      >>> read = lambda target: jax.tree.map(np.ones_like, target)  # as a library would
      >>> print(restore_old(read, np.ArrayView(np.zeros(2)), "0.5"))
      [1. 1.]
    """
    if version not in ("0.4", "0.5"):
        raise ValueError(f"restore_old: version must be '0.4' or '0.5', not {version!r}.")
    target = migration.as_stored(target)
    stored = _as_stored(target, has_digests=version == "0.5")
    leaves, structure = jax.tree.flatten(stored)
    restored = jax.tree.leaves(restore(stored))
    kept = map(operator.is_, leaves, restored)
    paths = (path for path, _ in jax.tree.leaves_with_path(_as_stored(target, has_digests=True)))
    for path, is_kept in zip(paths, kept, strict=True):
        if is_kept and _digests(path):  # flax passes over a key that the checkpoint lacks
            raise ValueError(
                f"restore_old: the checkpoint has nothing for {jax.tree_util.keystr(path)}. Pass "
                "the version= that wrote it, or if that is 0.6 or later, restore it directly."
            )
    result: Tree = _as_today(jax.tree.unflatten(structure, restored))
    return migration.as_today(result)


def call_old(exported: jax.export.Exported, *args: Any, **kwargs: Any) -> Any:
    """``exported.call(*args, **kwargs)``, for a program that version 0.5 or earlier exported.

    It is needed where an argument is a view, a sparse or lazy array that is no matrix, or a
    ``BlockMatrix`` of dense blocks, whose leaves have changed since.

    Args:
      exported: what ``jax.export.deserialize`` returned.
      args: the program's arguments, with the patterns and layouts that it was exported for.
      kwargs: its keyword arguments.

    Returns:
      The program's results.

    Raises:
      ValueError: if the arguments' structure is not the one that the program takes.

    Examples:
      >>> from jnpdispatch.interop.checkpoints import call_old
      >>> exported = jax.export.export(jax.jit(np.sum))(np.sparse.eye(2))
      >>> print(call_old(exported, np.sparse.eye(2)))
      2.0
    """
    leaves, given = jax.tree.flatten(_as_stored((args, kwargs), has_digests=False))
    outline = jax.tree.unflatten(exported.in_tree, [object()] * len(exported.in_avals))
    wanted: object = jax.tree.structure(_as_stored(outline, has_digests=False))
    if wanted != given:
        raise ValueError(
            f"call_old: the program takes {exported.in_tree}, and these arguments have another "
            "structure, pattern or layout."
        )
    flat = jax.tree.structure((tuple(leaves), {}))
    return dataclasses.replace(exported, in_tree=flat).call(*leaves)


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
            else "it was saved with another pattern or layout. Load into the one that was saved, "
            "or if jnpdispatch 0.5 wrote it, use restore_old"
        )
        raise ValueError(f"deserialise_spec: cannot load {jax.tree_util.keystr(path)}: {cause}.")
    return equinox.default_deserialise_filter_spec(file, like)


def serialise_spec(tree: Any) -> Any:
    """Make equinox record the digest of each sparse pattern beside its values.

    Args:
      tree: the pytree to save.

    Returns:
      The ``filter_spec`` for ``equinox.tree_serialise_leaves``.

    Examples:
      >>> import equinox
      >>> from jnpdispatch.interop.checkpoints import serialise_spec
      >>> model = [np.sparse.eye(3)]
      >>> equinox.tree_serialise_leaves("model.eqx", model, serialise_spec(model))
    """
    return jax.tree.map_with_path(lambda path, _: functools.partial(_write, path), tree)


def deserialise_spec(like: Any) -> Any:
    """Make equinox check the digests that :func:`serialise_spec` had it record.

    Args:
      like: the pytree to restore into.

    Returns:
      The ``filter_spec`` for ``equinox.tree_deserialise_leaves``. Another pattern is an error.

    Examples:
      >>> import equinox
      >>> from jnpdispatch.interop.checkpoints import deserialise_spec, serialise_spec
      >>> model = [np.sparse.eye(3)]
      >>> equinox.tree_serialise_leaves("model.eqx", model, serialise_spec(model))
      >>> equinox.tree_deserialise_leaves("model.eqx", model, deserialise_spec(model))
      [SparseArray(float32[3,3], nnz=3)]
    """
    return jax.tree.map_with_path(lambda path, _: functools.partial(_read, path), like)


def __dir__() -> list[str]:
    return __all__
