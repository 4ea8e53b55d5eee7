"""Letting ``flax.serialization`` save our pytrees, whether it is imported before us or after."""

import importlib.abc
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy

_MODULE = "flax.serialization"
_STRUCTURE = "structure"


class Node(NamedTuple):
    """A pytree type. Its state holds the static data too, since leaves alone lack a pattern."""

    cls: type
    flatten: Callable[[Any], tuple[Sequence[Any], Hashable]]
    unflatten: Callable[[Hashable, Sequence[Any]], Any]
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Hashable] | None

    def to_state(self, x: Any) -> dict[str, Any]:
        children, static = self.flatten(x)
        state: dict[str, Any] = sys.modules[_MODULE].to_state_dict(list(children))
        if self.from_bytes:
            state[_STRUCTURE] = numpy.frombuffer(self.to_bytes(static), "uint8")
        return state

    def from_state(self, target: Any, state: Any) -> Any:
        if isinstance(state, self.cls):  # as flax leaves a type that it does not know
            return state
        if not isinstance(state, dict) or bool(self.from_bytes) != (_STRUCTURE in state):
            raise ValueError(
                f"flax.serialization: what was saved for this {self.cls.__name__} is not one. "
                "Restore into a target of the type that was saved."
            )
        (children, static), state = self.flatten(target), dict(state)
        if self.from_bytes:
            static = self.from_bytes(numpy.asarray(state.pop(_STRUCTURE)).tobytes())
        children = sys.modules[_MODULE].from_state_dict(list(children), state)
        return self.unflatten(static, jax.tree.map(_on_device, children))


def _on_device(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, numpy.ndarray) else leaf


_waiting: list[Node] = []


def _register_waiting() -> None:
    flax = sys.modules[_MODULE]
    while _waiting:
        node = _waiting.pop()
        if not flax.is_serializable(node.cls):
            flax.register_serialization_state(node.cls, node.to_state, node.from_state)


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
