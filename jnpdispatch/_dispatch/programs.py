"""The one cache of compiled programs.

Invariant: nothing else keeps a program, or what it closes over, alive. Each program has a ``jit``
of its own, whose caches die with it, and only flat arrays cross that ``jit``: JAX's global caches
would hold a pytree's structure, and so a sparse pattern, long after the program was dropped.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from . import table

_MOST_PROGRAMS = 256
_MOST_BYTES = 2**29
_ALWAYS_KEPT = 8  # a solver's few large programs must not evict each other


class Program:
    """A function of arrays, compiled on first use. ``weight`` is the bytes that it keeps alive."""

    __slots__ = ("_jitted", "is_usable", "weight")

    def __init__(self, function: Callable[..., Any], weight: int = 0) -> None:
        self._jitted = jax.jit(function, inline=True)
        self.weight = weight
        self.is_usable = True  # false once it is known that the function must run uncompiled

    def __call__(self, arrays: Sequence[Any]) -> Any:
        if jax.ShapeDtypeStruct in map(type, arrays):
            return jax.eval_shape(self._jitted, *arrays)
        return self._jitted(*arrays)


_programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
_lock = threading.RLock()  # dropping a program may run a finaliser that calls one


def find(key: Hashable) -> Program | None:
    with _lock:
        found = _programs.get(key)
        if found is not None:
            _programs.move_to_end(key)
    return found


def keep(key: Hashable, program: Program) -> Program:
    """Add a program, and drop the least recently used ones that no longer fit."""
    with _lock:
        _programs[key] = program
        total = sum(kept.weight for kept in _programs.values())
        while len(_programs) > _MOST_PROGRAMS or (
            total > _MOST_BYTES and len(_programs) > _ALWAYS_KEPT
        ):
            total -= _programs.popitem(last=False)[1].weight
    return program


def _forget(*_: object) -> None:
    with _lock:
        _programs.clear()


table.listeners.append(_forget)  # a program has the handlers of its day traced into it


def run_compiled(
    function: Callable[..., Any], static: Hashable, /, *arrays: Any, weight: int = 0
) -> Any:
    """Run ``function(static, *arrays)`` as one program, from the cache that rules share.

    Args:
      function: a pure function of arrays. It is part of the cache's key, so make it only once.
      static: hashable, unchanging data that the program is specialised to.
      arrays: the program's arguments.
      weight: the bytes that ``static`` and the program keep alive.
    """
    key = function, type(static), static
    return (find(key) or keep(key, Program(functools.partial(function, static), weight)))(arrays)
