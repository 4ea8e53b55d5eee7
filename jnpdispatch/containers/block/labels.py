"""The names of a ``BlockArray``'s blocks, or the pytree that they came from.

They are its static data: None, a tuple of names, or a ``Tree``, whose key paths are the names.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import jax

Labels = Any


def checked_names(names: Iterable[Any]) -> tuple[str, ...]:
    found = tuple(names)
    for name in found:
        if not isinstance(name, str):
            raise TypeError(
                "BlockArray takes a sequence of blocks, or a dict of named ones. A name must be a "
                f"string, not {name!r}. Pass blocks.values(), or use BlockArray.from_tree."
            )
    return found


@dataclasses.dataclass(frozen=True)
class Tree:
    """A ``PyTreeDef`` itself cannot be compared with None."""

    structure: Any

    def filled(self, value: Any) -> Any:
        return self.structure.unflatten([value] * self.structure.num_leaves)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self.filled(0))]
        short = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        return tuple(short if len(set(short)) == len(short) else map(jax.tree_util.keystr, paths))


def is_tree(labels: Labels) -> bool:
    return isinstance(labels, Tree)


def names_of(labels: Labels) -> tuple[str, ...] | None:
    return labels.names if isinstance(labels, Tree) else labels


def conflict(labels: Sequence[Labels]) -> str | None:
    """Why blocks with these labels cannot be paired, if they cannot."""
    names = list(dict.fromkeys(names_of(x) for x in labels if x is not None))
    if len(names) < 2:
        return None
    return (
        f"the blocks have different names, or another order: {names[0]} and {names[1]}. To pair "
        "them by position, drop the names with np.blockarray(x.blocks)."
    )


def common(labels: Sequence[Labels]) -> Labels:
    """Those of a result. A tree says more than names do."""
    given = [x for x in labels if x is not None]
    return next(iter([*filter(is_tree, given), *given]), None)


def _outline(tree: Any) -> Any:
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return ["dict", list(tree), *map(_outline, tree.values())]
    if type(tree) in (list, tuple):
        return [type(tree).__name__, *map(_outline, tree)]
    if tree is None or type(tree) is int:
        return tree
    raise TypeError(
        f"A BlockArray from a tree with a {type(tree).__name__} in it cannot be saved: only lists, "
        "tuples and dicts with string or integer keys can. Save np.blockarray(x.to_dict())."
    )


def _tree(outline: Any) -> Any:
    match outline:
        case ["dict", list(keys), *items]:
            return dict(zip(keys, map(_tree, items), strict=True))
        case ["list" | "tuple" as kind, *items]:
            return (list if kind == "list" else tuple)(map(_tree, items))
        case None | 0:
            return outline
    raise ValueError("its tree is malformed")


def to_state(labels: Labels) -> dict[str, Any]:
    if is_tree(labels):
        return {"tree": _outline(labels.filled(0))}
    return {"names": labels}


def from_state(state: dict[str, Any]) -> Labels:
    match state:
        case {"tree": outline}:
            return Tree(jax.tree.structure(_tree(outline)))
        case {"names": list(names)} if len(set(checked_names(names))) == len(names):
            return tuple(names)
    raise ValueError("its names are missing or repeated")


def to_bytes(labels: Labels) -> bytes:
    return b"" if labels is None else json.dumps(to_state(labels)).encode()


def from_bytes(data: bytes) -> Labels:
    return from_state(json.loads(data)) if data else None
