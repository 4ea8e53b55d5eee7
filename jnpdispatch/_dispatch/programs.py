"""The one cache of compiled programs.

Invariant: nothing else keeps a program, or what it closes over, alive. Each program has a ``jit``
of its own, whose caches die with it, and only flat arrays cross that ``jit``: JAX's global caches
would hold a pytree's structure, and so a sparse pattern, long after the program was dropped.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from . import table

_MOST_PROGRAMS = 256
_MOST_BYTES = 2**29
_ALWAYS_KEPT = 8  # a solver's few large programs must not evict each other


class Program:
    """A function of arrays, compiled on first use. ``weight`` is the bytes that it keeps alive."""

    __slots__ = ("is_usable", "jitted", "last_use", "weight")

    def __init__(self, function: Callable[..., Any], weight: int = 0) -> None:
        self.jitted = jax.jit(function, inline=True)
        self.weight = weight
        self.is_usable = True  # false once it is known that the function must run uncompiled
        self.last_use = next(_clock)


_programs: dict[Hashable, Program] = {}
_clock = itertools.count()  # stamping a program takes no lock, unlike moving it in a queue
_lock = threading.RLock()  # dropping a program may run a finaliser that calls one


def find(key: Hashable) -> Program | None:
    found = _programs.get(key)
    if found is not None:
        found.last_use = next(_clock)
    return found


def keep(key: Hashable, program: Program) -> Program:
    """Add a program, and drop the least recently used ones that no longer fit."""
    with _lock:
        _programs[key] = program
        total = sum(kept.weight for kept in _programs.values())
        while len(_programs) > _MOST_PROGRAMS or (
            total > _MOST_BYTES and len(_programs) > _ALWAYS_KEPT
        ):
            oldest, _ = min(_programs.items(), key=lambda item: item[1].last_use)
            total -= _programs.pop(oldest).weight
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
      arrays: the program's arguments. If one is a ``jax.ShapeDtypeStruct``, so is the result.
      weight: the bytes that ``static`` and the program keep alive.

    Returns:
      What the function returns.

    Examples:
      >>> def power(n, x):
      ...     return x**n
      >>> print(extend.run_compiled(power, 3, np.arange(3)))
      [0 1 8]
    """
    key = function, type(static), static
    jitted = (find(key) or keep(key, Program(functools.partial(function, static), weight))).jitted
    is_abstract = jax.ShapeDtypeStruct in map(type, arrays)
    return jax.eval_shape(jitted, *arrays) if is_abstract else jitted(*arrays)
