"""Letting ``flax.serialization`` save our pytrees, whether it is imported before us or after.

A state holds the static data too, since leaves alone lack a pattern.
"""

import functools
import importlib.abc
import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from .._narrowing import check_fits
from .nodes import NODES, Earlier, Node, has_current_leaves

_MODULE = "flax.serialization"
_STRUCTURE, _DIGEST = "structure", "digest"


class _Static(numpy.ndarray):
    """Static data as bytes. Until it is written out, it knows the object that it came from."""

    source: int | None = None


def _as_array(data: bytes, source: object) -> _Static:
    array = numpy.frombuffer(data, "uint8").view(_Static)
    array.source = id(source)
    return array


def _for_flax(children: Sequence[Any]) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    """The children, with any pytree that flax does not know, such as a map's parts, opened up."""
    flax = sys.modules[_MODULE]
    known = {id(x) for x in children if x is None or flax.is_serializable(type(x))}
    return jax.tree.flatten(list(children), lambda x: id(x) in known or type(x) in NODES)


def _to_state(node: Node, x: Any) -> dict[str, Any]:
    children, static = node.flatten(x)
    state: dict[str, Any] = sys.modules[_MODULE].to_state_dict(_for_flax(children)[0])
    if node.from_bytes:
        state[_STRUCTURE] = _as_array(node.serialise(static), x)
    elif digest := node.digest(static):
        state[_DIGEST] = _as_array(digest.encode(), x)
    return state


def _from_state(node: Node, target: Any, state: Any) -> Any:
    name = node.cls.__name__
    if isinstance(state, node.cls):  # as flax leaves a type that it does not know
        return state
    if not isinstance(state, dict) or bool(node.from_bytes) != (_STRUCTURE in state):
        raise ValueError(
            f"flax.serialization: what was saved for this {name} is not one. Restore into a "
            "target of the type that was saved."
        )
    (children, static), state = node.flatten(target), dict(state)
    saved = state.pop(_STRUCTURE if node.from_bytes else _DIGEST, None)
    data = None if saved is None else numpy.asarray(saved).tobytes()
    if node.from_bytes and data is not None and not has_current_leaves(data):
        _, children = node.earlier(target)  # there may have been fewer
    has_fewer = node.migration and not node.from_bytes and len(state) != len(_for_flax(children)[0])
    if has_fewer:
        static, children = node.earlier(target)
    known, structure = _for_flax(children)
    children = structure.unflatten(sys.modules[_MODULE].from_state_dict(known, state))
    if node.from_bytes and data is not None:
        static, data = node.deserialise(data), None
    is_another = data is not None and data.decode() != node.digest(static, bool(has_fewer))
    if is_another or (node.meaning and _was_skipped(target, saved, children)):
        raise ValueError(
            f"flax: the checkpoint holds no {name} with the pattern or layout of this target. "
            "Restore into the one that was saved. If jnpdispatch 0.5 or earlier wrote the "
            "checkpoint, use np.interop.checkpoints.restore_old."
        )
    children = jax.tree.map(_on_device, children)
    if has_fewer:
        return node.from_earlier(static, children)
    return (
        static.rebuilt(children)
        if isinstance(static, Earlier)
        else node.unflatten(static, children)
    )


def _was_skipped(target: Any, saved: object, children: Any) -> bool:
    """Whether this state is of a copy of the target that still has the target's own arrays.

    ``flax.training.checkpoints`` makes one, silently, for a key that the checkpoint lacks.
    """
    if getattr(saved, "source", None) in (None, id(target)):
        return False
    own, restored = jax.tree.leaves(target), jax.tree.leaves(children)
    return bool(own) and all(map(operator.is_, own, restored))


def _on_device(leaf: Any) -> Any:
    if not isinstance(leaf, numpy.ndarray):
        return leaf
    check_fits(leaf, "flax.serialization: the saved values")
    return jnp.asarray(leaf)


_waiting: list[Node] = []


def _register_waiting() -> None:
    flax = sys.modules[_MODULE]
    while _waiting:
        node = _waiting.pop()
        if not flax.is_serializable(node.cls):
            handlers = (functools.partial(f, node) for f in (_to_state, _from_state))
            flax.register_serialization_state(node.cls, *handlers)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Finds nothing itself. It leaves once it has seen flax's module load."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        found = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        if (spec := next(filter(None, found), None)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_register(module: Any) -> None:
            load(module)
            _register_waiting()
            sys.meta_path[:] = [x for x in sys.meta_path if x is not self]

        loader.exec_module = load_and_register
        return spec


def register(node: Node) -> None:
    _waiting.append(node)
    if _MODULE in sys.modules:
        _register_waiting()


if _MODULE not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
