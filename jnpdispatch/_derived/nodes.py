"""The types of ``extend.pytree``, and the keys under which checkpoints hold their leaves.

A checkpoint holds leaves by key path and no static data. Where the static data says what the leaves
mean, as a sparse pattern does, a digest of it goes into each key. Then a checkpoint does not fit a
target that would read its leaves as another array.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from .leaves import is_placeholder

# orbax's error shows the keys that differ, and this is the only text of ours that it can show.
DIGEST_MARK = "_see_interop_checkpoints"
_CURRENT_LEAVES = b"leaves 2\n"  # starts the static data of an instance whose leaves have changed


class Migration(NamedTuple):
    """How to open what was stored before a type changed its leaves. See :func:`pytree`.

    Args:
      applies: from the static data, whether such an instance had other leaves before.
      to_earlier: from its static data and children, the pair that it had before.
      from_earlier: from that earlier pair, today's children.

    Examples:
      >>> gained_an_axis = np.extend.Migration(
      ...     lambda static: True,
      ...     lambda static, children: (static, [x[0] for x in children]),
      ...     lambda static, children: [x[None] for x in children],
      ... )
    """

    applies: Callable[[Any], bool]
    to_earlier: Callable[[Any, Sequence[Any]], tuple[Hashable, Sequence[Any]]]
    from_earlier: Callable[[Any, Sequence[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Earlier:
    """Static data that was stored beside leaves in their earlier form."""

    node: Node = dataclasses.field(hash=False)
    static: Hashable

    def rebuilt(self, children: Sequence[Any]) -> Any:
        return self.node.from_earlier(self.static, children)

    def __repr__(self) -> str:
        return repr(self.static)


@dataclasses.dataclass
class UseInteropCheckpointsCallOld:
    """A place in an old program's arguments or results. Filled with arrays, it is a container.

    If such a program is called directly, JAX's error shows this name.
    """

    static: Earlier
    children: Sequence[Any]


def _filled(static: Earlier, children: Sequence[Any]) -> Any:
    if any(map(is_placeholder, jax.tree.leaves(children))):
        return UseInteropCheckpointsCallOld(static, children)
    return static.rebuilt(children)


jax.tree_util.register_pytree_node(
    UseInteropCheckpointsCallOld, lambda x: (x.children, x.static), _filled
)


class Node(NamedTuple):
    """A pytree type. The fields are the arguments of ``extend.pytree``."""

    cls: type
    flatten: Callable[[Any], tuple[Sequence[Any], Hashable]]
    unflatten: Callable[[Hashable, Sequence[Any]], Any]
    key: Callable[[int], Hashable]
    names: Callable[[Any], Sequence[str] | None]
    meaning: Callable[[Any], bytes] | None
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Hashable] | None
    migration: Migration | None

    def has_changed(self, static: Hashable) -> bool:
        return self.migration is not None and self.migration.applies(static)

    def earlier(self, x: Any) -> tuple[Hashable, Sequence[Any]]:
        """The static data and the children of an instance, as they were before any migration."""
        children, static = self.flatten(x)
        if self.migration is None or not self.migration.applies(static):
            return static, children
        return self.migration.to_earlier(static, children)

    def from_earlier(self, static: Hashable, children: Sequence[Any]) -> Any:
        """The inverse of ``earlier``."""
        if self.migration is not None and self.migration.applies(static):
            children = self.migration.from_earlier(static, children)
        return self.unflatten(static, children)

    def serialise(self, static: Hashable) -> bytes:
        return _CURRENT_LEAVES * self.has_changed(static) + self.to_bytes(static)

    def deserialise(self, data: bytes) -> Hashable:
        assert self.from_bytes is not None
        static = self.from_bytes(data.removeprefix(_CURRENT_LEAVES))
        is_earlier = self.has_changed(static) and not has_current_leaves(data)
        return Earlier(self, static) if is_earlier else static

    def in_export(self, aux_data: Hashable, children: Sequence[Any]) -> Any:
        """JAX flattens this again, to get the structure of a program's arguments and results."""
        if isinstance(aux_data, Earlier):
            return UseInteropCheckpointsCallOld(aux_data, children)
        return self.unflatten(aux_data, children)

    def digest(self, static: Hashable, is_earlier: bool = False) -> str | None:
        if self.meaning is None:
            return None
        mark = _CURRENT_LEAVES if self.has_changed(static) and not is_earlier else b""
        return hashlib.sha256(mark + self.meaning(static)).hexdigest()[:16]

    def plain_keys(self, static: Hashable, count: int) -> list[Hashable]:
        names = self.names(static)
        return list(
            map(self.key, range(count)) if names is None else map(jax.tree_util.DictKey, names)
        )

    def keys(self, static: Hashable, count: int, is_earlier: bool = False) -> list[Hashable]:
        keys = self.plain_keys(static, count)
        if digest := self.digest(static, is_earlier):
            names = (jax.tree_util.keystr((key,), simple=True) for key in keys)
            return [jax.tree_util.GetAttrKey(f"{name}_{digest}{DIGEST_MARK}") for name in names]
        return keys

    def flatten_with_keys(self, x: Any) -> tuple[list[tuple[Hashable, Any]], Hashable]:
        children, static = self.flatten(x)
        return list(zip(self.keys(static, len(children)), children, strict=True)), static


def has_current_leaves(serialised: bytes) -> bool:
    """Whether this is the static data of an instance whose leaves have changed, stored since."""
    return serialised.startswith(_CURRENT_LEAVES)


NODES: dict[type, Node] = {}
