"""Running a rule as one cached, compiled call.

A call is cut in two. What is static, with the structure of what is not, is the program's key::

    np.sum(A, axis=[0])  ->  leaves of A                               the program's arguments
                             (rule, np.sum, axis=[0], structure of A)  its key

Invariant: the rule runs once. Whether a call can be compiled is decided from its arguments, and
whatever the rule raises is the caller's to see.
"""

import functools
import itertools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy

from .._catalog import Role
from . import programs
from .call import Call
from .keys import NotStatic, freeze

Rule = Callable[[Call], Any]

_SCALARS = (bool, int, float, complex)
_flatten = jax.tree_util.default_registry.flatten


class _Traced:
    """Marks the place of an operand that is an argument of the compiled program."""


def _is_scalar(x: object) -> bool:
    return type(x) in _SCALARS or isinstance(x, numpy.generic)


def _detached(value: Any) -> Any:
    """A copy that shares no list or array with the caller, who may change theirs."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, numpy.ndarray) else x, value)


@jax.tree_util.register_static
class _Ticket(int):
    """Tells, from inside ``jit``, which of a program's result structures its arrays belong to."""


class _RuleProgram(programs.Program):
    """A rule as a function of its operands' leaves."""

    __slots__ = ("_results",)

    def __init__(self, rule: Rule, template: Call, structure: Any, weight: int) -> None:
        args = tuple(map(_detached, template.args))
        kwargs = {name: _detached(value) for name, value in template.kwargs.items()}
        template = Call(template._function, args, kwargs, template._slots, template._owner)
        results: dict[int, tuple[Any, dict[int, object]]] = {}
        tickets = itertools.count()

        def run(*leaves: Any) -> tuple[_Ticket, list[jax.Array]]:
            traced = iter(structure.unflatten(leaves))
            operands = [next(traced) if x is _Traced else x for x in template.operands]
            found, result_structure = _flatten(rule(template.with_operands(operands)))
            constants = {i: x for i, x in enumerate(found) if not isinstance(x, jax.Array)}
            ticket = _Ticket(next(tickets))
            results[ticket] = result_structure, constants
            return ticket, [x for i, x in enumerate(found) if i not in constants]

        run.__name__ = template.name.replace(".", "_")
        super().__init__(run, weight)
        self._results = results

    def __call__(self, arrays: list[Any], is_abstract: bool) -> Any:
        jitted = self.jitted
        ticket, leaves = jax.eval_shape(jitted, *arrays) if is_abstract else jitted(*arrays)
        structure, constants = self._results[ticket]
        for i in constants:
            leaves.insert(i, _detached(constants[i]))
        return structure.unflatten(leaves)


_UNPLACED = (*_SCALARS, numpy.ndarray, numpy.generic, jax.ShapeDtypeStruct, jax.core.Tracer)


class _LeafTypes(NamedTuple):
    are_arrays: bool
    is_abstract: bool
    placed: frozenset[type]  # those whose devices may differ


@functools.lru_cache(64)
def _leaf_types(types: frozenset[type]) -> _LeafTypes:
    has_one_device = jax.default_backend() == "cpu" and jax.device_count() == 1
    return _LeafTypes(
        all(issubclass(cls, (jax.Array, *_UNPLACED)) for cls in types),
        jax.ShapeDtypeStruct in types,
        frozenset(cls for cls in types if not (has_one_device or issubclass(cls, _UNPLACED))),
    )


def _are_apart(leaves: list[Any], placed: frozenset[type]) -> bool:
    shardings = {x.sharding for x in leaves if type(x) in placed and x.committed}
    return len(shardings) > 1 and len({frozenset(s.device_set) for s in shardings}) > 1


def compiled(
    rule: Rule,
    *,
    trace_scalars: bool = False,
    when: Callable[[Call], bool] | None = None,
    weight: Callable[[Any], int] | None = None,
    shortcut: Callable[[Call, Hashable], Any] | None = None,
) -> Rule:
    """Wrap a rule so that it runs as one compiled call, from a bounded cache.

    Containers and arrays are traced. Everything else is static, as are concrete indices, so what
    the rule works out from those on the host is cached too.

    The rule runs directly when an argument cannot be a key (a function), a leaf is no array, or
    operands are seen to be on different devices. Any error that it raises is the caller's, so use
    ``when`` to leave out the calls that need their operands' values.

    Args:
      rule: a pure function of a :class:`Call`.
      trace_scalars: trace Python scalars too, so that a new value does not compile again.
        Exponents stay static, as do the integers of a :func:`dispatchable` function.
      when: says whether to compile. It is asked once for each function, set of static arguments
        and pytree structure of the operands.
      weight: the bytes that a program keeps alive for an operand or a result, by its static data.
      shortcut: is asked first, before any operand is flattened, with the call and a key for its
        function and static arguments. What it returns is the result, unless that is None.

    Returns:
      A handler to register with :func:`rule`.

    Examples:
      >>> @extend.rule(np.BlockArray, np.hypot, replace=True)
      ... @extend.compiled
      ... def hypot(call):
      ...     x, y = call.operands
      ...     return np.sqrt(x * x + y * y)
      >>> print(np.hypot(np.blockarray([[3.0]]), 4.0)[0])
      [5.]
    """
    static_roles = (Role.INDEX, Role.EXPONENT)

    def is_static(call: Call, operand: object, role: Role | None) -> bool:
        if _is_scalar(operand):
            # The catalog does not know whether someone else's function takes it as a length.
            is_length = call._function.entry.is_foreign and isinstance(operand, numbers.Integral)
            return not trace_scalars or role in static_roles or is_length
        return role is Role.INDEX and isinstance(operand, numpy.ndarray | list | tuple)

    def split(call: Call) -> tuple[list[Any], Call]:
        """The traced operands, and a call that holds the rest."""
        traced, held = [], []
        for operand, slot in zip(call.operands, call._slots, strict=True):
            if not is_static(call, operand, slot.role):
                traced.append(operand)
                operand = _Traced
            held.append(operand)
        return traced, call.with_operands(held)

    @functools.wraps(rule)
    def run(call: Call) -> Any:
        args, slots = call.args, call._slots
        first, last = slots[0], slots[-1]
        traced: Sequence[Any]
        if (
            not call.kwargs
            and last.key == len(slots) - 1 == len(args) - 1 <= 1
            and not (last.path or first.path)
            and last.role is first.role is Role.DATA
            and not call._function.entry.is_foreign
            and (trace_scalars or not any(map(_is_scalar, args)))
        ):  # the common f(x) and f(x, y) have nothing static
            traced, fixed = args, None
        else:
            traced, template = split(call)
            try:
                fixed = freeze((template.args, *template.kwargs.items()))
            except NotStatic:
                return rule(call)
        if shortcut and (result := shortcut(call, (run, call._function, fixed))) is not None:
            return result
        leaves, structure = _flatten(traced)
        key = (run, call._function, fixed, structure)
        program: Any = programs.find(key)
        is_new = program is None
        if program is None:
            held = sum(map(weight, traced)) if weight else 0
            program = _RuleProgram(rule, split(call)[1], structure, held)
            program.is_usable = when is None or when(call)
            programs.keep(key, program)
        are_arrays, is_abstract, placed = _leaf_types(frozenset(map(type, leaves)))
        if program.is_usable and are_arrays and not (placed and _are_apart(leaves, placed)):
            result = program(leaves, is_abstract)
            if is_new and weight:
                program.weight += weight(result)
            return result
        return rule(call)

    return run
