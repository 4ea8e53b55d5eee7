"""Changes that a lifted function makes to its arguments, such as a model's batch statistics.

An argument that holds a container reaches the function as a copy, with a stand-in in the
container's place. What the function changes in that copy is written back to the original.
"""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .._errors import DispatchError
from .tracing import is_lifted


class Change(NamedTuple):
    node: object  # what it changes
    write: Callable[[Any], object]
    value: Any  # still traced


def _is_variable(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Variable)


def _variables(tree: Any) -> list[Any]:
    if "flax.nnx" not in sys.modules:
        return []
    return list(filter(_is_variable, jax.tree.leaves(tree, _is_variable)))


def _copied(tree: Any) -> Any:
    return jax.tree.map(lambda x: x, tree)


def watching(
    f: Callable[..., Any], originals: Sequence[Any], given: Sequence[Any]
) -> tuple[Any, list[Change]]:
    """``f(*given)``, and the changes that it would have made to the originals."""
    # nnx lets a variable change only in the trace that made it.
    given = [
        _copied(x) if x is y and _variables(x) else x for x, y in zip(given, originals, strict=True)
    ]
    watched = [(y, _copied(x), x) for x, y in zip(given, originals, strict=True) if x is not y]
    result, changes = f(*given), []
    for original, before, after in watched:
        if (found := _changes(original, before, after)) is None:
            raise _refusal(f"a {type(original).__name__} that holds a container")
        changes += found
    if changes:
        uses = collections.Counter(map(id, _variables(originals)))
        if any(uses[id(change.node)] > 1 for change in changes):
            raise _refusal("an nnx.Variable that it reaches by several paths")
    return result, changes


def _refusal(what: str) -> DispatchError:
    return DispatchError(
        f"np.lift: the function changes {what}, and that change cannot be passed back. Return the "
        "new state instead. For flax.nnx, use nnx.split and nnx.merge."
    )


def _is_unchanged(before: Any, after: Any) -> bool:
    (old, structure), (new, other) = jax.tree.flatten(before), jax.tree.flatten(after)
    return bool(structure == other) and all(map(operator.is_, old, new))  # type: ignore[operator]


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda x: x is not node or is_lifted(x))


def _changes(original: Any, before: Any, after: Any) -> list[Change] | None:
    """None if this node cannot be changed in place, so that its parent must replace it."""
    if _is_unchanged(before, after):
        return []
    if type(before) is not type(after) or jax.tree_util.all_leaves([before]):
        return None
    if _is_variable(original):
        return [Change(original, original.update_from_state, after)]
    if isinstance(original, dict):
        return _changed_items(original, before, after)
    if isinstance(original, list):
        if len(before) != len(after):
            return [Change(original, functools.partial(original.__setitem__, slice(None)), after)]
        return _changed_items(original, dict(enumerate(before)), dict(enumerate(after)))
    (own, _), (old, structure), (new, other) = map(_children, (original, before, after))
    if structure != other:
        return None
    found = list(map(_changes, own, old, new))
    return None if None in found else [change for some in found for change in some or ()]


def _changed_items(original: Any, before: dict[Any, Any], after: dict[Any, Any]) -> list[Change]:
    found = [
        Change(original, functools.partial(original.pop, key), None)
        for key in before.keys() - after
    ]
    for key, value in after.items():
        inner = _changes(original[key], before[key], value) if key in before else None
        replace = Change(original, functools.partial(original.__setitem__, key), value)
        found += [replace] if inner is None else inner
    return found
