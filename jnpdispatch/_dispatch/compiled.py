"""Running a rule as one cached, compiled call."""

import collections
import enum
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy

from .._catalog import Role
from . import table
from .call import Call

_MOST_PROGRAMS = 256
_MOST_BYTES = 2**29
_ALWAYS_KEPT = 8  # a solver's few large programs must not evict each other

_SCALARS = (bool, int, float, complex)
_VALUES = (
    bool,
    int,
    str,
    type(None),
    type(...),
    type,
    numpy.dtype,
    enum.Enum,
    jax.sharding.Sharding,
)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class _Traced:
    """Marks the place of an operand that is an argument of the compiled program."""


class _Unhashable(Exception):
    """An argument, such as a function, whose effect may change while it stays equal."""


def _freeze(value: Any) -> Any:
    if value is _Traced or isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, float | complex | numpy.generic):
        return type(value), repr(value)  # tells -0.0 from 0.0, and makes NaN equal itself
    if isinstance(value, list | tuple):
        return type(value), *map(_freeze, value)
    if isinstance(value, slice):
        return slice, *map(_freeze, (value.start, value.stop, value.step))
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    raise _Unhashable


@jax.tree_util.register_static
class _Ticket(int):
    """Tells, from inside ``jit``, which of a program's result structures its arrays belong to."""


class _Programs:
    """The most recently used programs. Each has its own ``jit``, whose caches die with it."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[Hashable, list[Any]] = collections.OrderedDict()
        self.lock = threading.Lock()

    def add(self, key: Hashable, program: Any, weight: int) -> list[Any]:
        with self.lock:
            entry = self.entries[key] = [program, weight]
            total = sum(weight for _, weight in list(self.entries.values()))
            while len(self.entries) > _MOST_PROGRAMS or (
                total > _MOST_BYTES and len(self.entries) > _ALWAYS_KEPT
            ):
                total -= self.entries.popitem(last=False)[1][1]
        return entry

    def forget(self, *_: Any) -> None:
        with self.lock:
            self.entries.clear()


_programs = _Programs()
table.listeners.append(_programs.forget)  # a program has the handlers of its day traced into it


def _program(rule: Callable[[Call], Any], template: Call, structure: Any) -> Any:
    """The rule as a function of leaves.

    Only flat arrays cross ``jit``: JAX's global caches would keep a result's structure, and with
    it any sparse pattern, long after the program is dropped.
    """
    results: dict[int, tuple[Any, list[Any]]] = {}
    tickets = itertools.count()

    def run(*leaves: Any) -> Any:
        traced = iter(jax.tree.unflatten(structure, leaves))
        operands = [next(traced) if x is _Traced else x for x in template.operands]
        found, result_structure = _flatten(rule(template.with_operands(operands)))
        arrays = [leaf for leaf in found if isinstance(leaf, jax.Array)]
        if 0 < len(arrays) < len(found):
            raise _Unhashable
        ticket = _Ticket(next(tickets))
        results[ticket] = result_structure, [] if arrays else found  # such as NotImplemented
        return ticket, arrays

    run.__name__ = template.name.replace(".", "_")
    jitted = jax.jit(run, inline=True)

    def program(leaves: list[Any]) -> Any:
        ticket, arrays = jitted(*leaves)
        result_structure, constants = results[ticket]
        return result_structure.unflatten(arrays or constants)

    return program


def compiled(
    rule: Callable[[Call], Any],
    *,
    trace_scalars: bool = False,
    when: Callable[[Call], bool] | None = None,
    weight: Callable[[Any], int] | None = None,
) -> Callable[[Call], Any]:
    """Wrap a rule so that it runs as one compiled call, from a bounded cache.

    Containers and arrays are traced. Everything else is static, as are concrete indices, so what
    the rule works out from those on the host is cached too. A call that cannot be compiled, such
    as one with a value-dependent shape or operands on different devices, runs the rule directly.

    Args:
      rule: a pure function of a :class:`Call`.
      trace_scalars: trace Python scalars too, except exponents, so that a new value does not
        compile again.
      when: says whether to compile. It is asked once for each pytree structure of the operands.
      weight: the bytes that a program keeps alive for an operand or a result, by its static data.
    """
    static_roles = (Role.INDEX, Role.EXPONENT)

    def is_static(operand: Any, role: Role | None) -> bool:
        if type(operand) in _SCALARS or isinstance(operand, numpy.generic):
            return not trace_scalars or role in static_roles
        return role is Role.INDEX and isinstance(operand, numpy.ndarray | list | tuple)

    def split(call: Call) -> tuple[Any, Any]:
        """The traced operands, and a call that holds the rest."""
        operands = call.operands
        static = [is_static(x, slot.role) for x, slot in zip(operands, call._slots, strict=True)]
        kept = [
            (x.copy() if isinstance(x, numpy.ndarray) else x) if fixed else _Traced
            for x, fixed in zip(operands, static, strict=True)
        ]
        traced = [x for x, fixed in zip(operands, static, strict=True) if not fixed]
        return traced, call.with_operands(kept)

    @functools.wraps(rule)
    def run(call: Call) -> Any:
        args, slots = call.args, call._slots
        last = slots[-1]
        try:
            if (
                trace_scalars
                and not call.kwargs
                and last.key == len(slots) - 1 == len(args) - 1
                and not (last.path or slots[0].path)
                and last.role is Role.DATA
                and len(args) <= 2
                and slots[0].role is Role.DATA
            ):  # the common f(x) and f(x, y) have nothing static
                traced, fixed = args, None
            else:
                traced, template = split(call)
                fixed = _freeze((template.args, *template.kwargs.items()))
        except _Unhashable:
            return rule(call)
        leaves, structure = _flatten(traced)
        key = (run, call._function, fixed, structure)
        entry = _programs.entries.get(key)
        is_new = entry is None
        if entry is None:
            wanted = when is None or when(call)
            program = _program(rule, split(call)[1], structure) if wanted else None
            entry = _programs.add(key, program, sum(map(weight, traced)) if weight else 0)
        if entry[0] is None or (
            not table.plain_types.issuperset(map(type, leaves)) and table.holds_container(leaves)
        ):
            return rule(call)
        try:
            _programs.entries.move_to_end(key)
            result = entry[0](leaves)
        except (_Unhashable, *_NEEDS_VALUES):
            entry[0] = None
        except (KeyError, TypeError, ValueError):
            pass  # if the fault is the caller's, running directly raises it with a plain traceback
        else:
            if is_new and weight:
                entry[1] += weight(result)
            return result
        return rule(call)

    return run


_flatten = jax.tree_util.default_registry.flatten
