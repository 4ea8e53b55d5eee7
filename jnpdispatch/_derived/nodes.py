"""The types of ``extend.pytree``, and the keys under which checkpoints hold their leaves.

A checkpoint holds leaves by key path and no static data. Where the static data says what the leaves
mean, as a sparse pattern does, a digest of it goes into each key. Then a checkpoint does not fit a
target that would read its leaves as another array.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

# orbax's error shows the keys that differ, and this is the only text of ours that it can show.
DIGEST_MARK = "_see_interop_checkpoints"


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

    def digest(self, static: Hashable) -> str | None:
        return self.meaning and hashlib.sha256(self.meaning(static)).hexdigest()[:16]

    def plain_keys(self, static: Hashable, count: int) -> list[Hashable]:
        names = self.names(static)
        return list(
            map(self.key, range(count)) if names is None else map(jax.tree_util.DictKey, names)
        )

    def flatten_with_keys(self, x: Any) -> tuple[list[tuple[Hashable, Any]], Hashable]:
        children, static = self.flatten(x)
        keys = self.plain_keys(static, len(children))
        if digest := self.digest(static):
            names = (jax.tree_util.keystr((key,), simple=True) for key in keys)
            keys = [jax.tree_util.GetAttrKey(f"{name}_{digest}{DIGEST_MARK}") for name in names]
        return list(zip(keys, children, strict=True)), static


NODES: dict[type, Node] = {}
