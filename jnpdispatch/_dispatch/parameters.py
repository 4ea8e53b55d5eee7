"""Matching a call's arguments to a function's parameters, and finding its operands."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._catalog import AXIS_PARAMETERS, Entry, Family, Operand, Role
from . import table

_P = inspect.Parameter


class Slot(NamedTuple):
    """Where one operand sits in a call."""

    key: int | str  # position or keyword
    path: tuple[int, ...]  # the way down nested lists
    parameter: str
    role: Role | None  # None for a container in a parameter that takes no array


def _signature(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if hasattr(function, "nin"):  # a ufunc's own signature is only *args
        inputs = [_P(f"x{i + 1}", _P.POSITIONAL_ONLY) for i in range(function.nin)]
        return inputs + [_P(name, _P.KEYWORD_ONLY, default=None) for name in ("out", "where")]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [_P("args", _P.VAR_POSITIONAL), _P("kwargs", _P.VAR_KEYWORD)]


class Parameters:
    """A function's installed signature, with the catalog's roles laid over it."""

    def __init__(self, function: Callable[..., Any], entry: Entry) -> None:
        declared = _signature(function)
        self.signature = inspect.Signature(declared)
        self.order = {p.name: i for i, p in enumerate(declared)}
        self.positional = [p.name for p in declared if p.kind < _P.VAR_POSITIONAL]
        self.positional_only = {p.name for p in declared if p.kind is _P.POSITIONAL_ONLY}
        self.varargs = next((p.name for p in declared if p.kind is _P.VAR_POSITIONAL), None)
        self.varkw = next((p.name for p in declared if p.kind is _P.VAR_KEYWORD), None)
        self.defaults = {p.name: p.default for p in declared if p.default is not _P.empty}
        self.operands: dict[str, Operand] = {}
        self.primary: list[str] = []
        operands = entry.operands
        if entry.family is Family.UNCLASSIFIED:
            required = [p for p in declared if p.default is _P.empty and p.kind < _P.KEYWORD_ONLY]
            operands = tuple(Operand(i, Role.DATA, True) for i in range(len(required)))
        for operand in operands:
            if isinstance(operand.parameter, str):
                self.operands[operand.parameter] = operand
            else:
                self.primary.append(declared[operand.parameter].name)
                self.operands[self.primary[-1]] = operand

    def role(self, name: str) -> Role | None:
        if name in self.operands:
            return self.operands[name].role
        return Role.AXIS if name in AXIS_PARAMETERS else None

    def position(self, name: str) -> int:
        """Where a parameter is among the positional arguments. Past them all, if it cannot be."""
        return self.positional.index(name) if name in self.positional else sys.maxsize

    def name_at(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self.positional[key] if key < len(self.positional) else self.varargs or ""

    def check(self, label: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise for missing or doubled arguments. Unknown keywords are left to handlers."""
        try:
            self.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in self.order})
        except TypeError as error:
            raise TypeError(f"{label}: {error}") from None

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positional, args, strict=False))
        if self.varargs and len(args) > len(self.positional):
            given[self.varargs] = args[len(self.positional) :]
        return given | kwargs

    def slots(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Slot, ...]:
        """The operands of a call, in the order of the function's parameters."""
        keywords = sorted(kwargs.items(), key=lambda item: self.order.get(item[0], len(self.order)))
        found = []
        given: list[tuple[int | str, Any]] = [*enumerate(args), *keywords]
        for key, value in given:
            name = self.name_at(key)
            operand = self.operands.get(name if name in self.order else self.varkw or name)
            operand = self.operands.get(name, operand)
            if operand and (operand.is_sequence or not _is_sequence(value)):
                found += [
                    Slot(key, path, name, operand.role)
                    for path, item in _walk(value)
                    if not isinstance(item, _NEVER_OPERANDS)
                ]
            elif table.holds_container((value,)):
                found += [
                    Slot(key, path, name, None)
                    for path, item in _walk(value)
                    if table.is_container(item)
                ]
            elif operand:
                found.append(Slot(key, (), name, operand.role))
        return tuple(found)


_NEVER_OPERANDS = (type(None), type(...), slice, str)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) and not table.is_container(value)


def _walk(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if _is_sequence(value):
        for i, item in enumerate(value):
            yield from _walk(item, (*path, i))
    else:
        yield path, value


def read(slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    value = kwargs[slot.key] if isinstance(slot.key, str) else args[slot.key]
    for i in slot.path:
        value = value[i]
    return value


def substitute(value: Any, replacements: dict[tuple[int, ...], Any]) -> Any:
    """A copy of nested lists with the items at some paths replaced."""
    if () in replacements:
        return replacements[()]
    inner: dict[int, dict[tuple[int, ...], Any]] = {}
    for path, item in replacements.items():
        inner.setdefault(path[0], {})[path[1:]] = item
    items = [substitute(item, inner[i]) if i in inner else item for i, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)
