"""Writing a mirrored function's signature as the overloads that a type checker reads.

The first overload is JAX's own, on plain arrays. The last takes containers too. Both have JAX's
parameter names, so a misspelt keyword or a missing argument matches neither.
"""

import collections.abc
import inspect
import re
import types
import typing
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jnpdispatch import extend
from jnpdispatch._dispatch import table
from jnpdispatch._namespace.support import lineage_of, support

Parameter = inspect.Parameter

_SIMPLE = {bool: "bool", int: "int", float: "float", complex: "complex", str: "str"}
_SIMPLE |= {type(None): "None", slice: "slice", jax.Array: "Array"}
_ALIASES = {"ArrayLike": ArrayLike, "DTypeLike": DTypeLike}
_NESTED_SHAPES = ("zeros", "ones", "empty", "full")
_CONVERSIONS = ("array", "asarray")


class Argument(NamedTuple):
    name: str
    kind: Any  # one of inspect.Parameter's
    has_default: bool
    plain: str  # its type in JAX
    general: str  # its type where containers are allowed


def _spelled(hint: Any) -> str:
    """A type as a stub writes it. One that is private to JAX becomes ``Any``."""
    origin, items = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        names = []
        for name, alias in _ALIASES.items():
            if all(member in items for member in typing.get_args(alias)):
                names.append(name)
                items = tuple(x for x in items if x not in typing.get_args(alias))
        names += map(_spelled, items)
        return "Any" if "Any" in names else " | ".join(dict.fromkeys(names))
    if origin is Literal:
        return " | ".join(dict.fromkeys(_spelled(type(item)) for item in items))
    if origin in (tuple, list, collections.abc.Sequence):
        kinds = {_spelled(item) for item in items if item is not ...}
        return f"Sequence[{kinds.pop() if len(kinds) == 1 else 'Any'}]"
    if origin is collections.abc.Callable:
        return "Callable[..., Any]"
    return _SIMPLE.get(hint, "Any")


def _hint(function: Any, annotation: Any) -> str:
    if isinstance(annotation, str):
        definition = inspect.unwrap(function)
        try:
            annotation = eval(annotation, getattr(definition, "__globals__", {}))
        except NameError:  # JAX imports the name only for type checkers
            return "Any"
    return _spelled(annotation)


def _argument(function: Any, parameter: Parameter) -> Argument:
    plain = general = _hint(function, parameter.annotation)
    role = extend.info(function).roles.get(parameter.name)
    if role not in (None, extend.AXIS):
        if plain == "Any":
            plain = "Plain"
        elif re.search(r"\bArray", plain):
            general = re.sub(r"\bArray(Like)?\b", "Operand", plain)
        if "Operand" not in general.split(" | ") and general != "Any":
            general += " | Container"
        if role is extend.INDEX and general != "Any":
            general += " | Sequence[Any]"
    elif parameter.name == "ord":  # JAX's type leaves out inf
        plain = general = "float | str | None"
    elif parameter.name == "shape":
        plain = "Shape" if plain == "Any" else plain
        general = "Any" if general == "Any" else f"{general} | NestedShape"
    has_default = parameter.default is not Parameter.empty
    return Argument(parameter.name, parameter.kind, has_default, plain, general)


def _extra_keywords(function: Any) -> set[str]:
    """Those that the built-in types' rules take, besides JAX's."""
    snapshot = table.current
    lineages = (lineage_of(snapshot, kind) for kind in snapshot.kinds.values())
    rules = (rule for x in lineages for rule in support(snapshot, x, function._dispatcher).rules)
    return {name for rule in rules for name in rule.parameters}


def _overload(arguments: list[Argument], spellings: list[str], result: str) -> str:
    words, previous = ["self"], None
    for argument, spelling in zip(arguments, spellings, strict=True):
        if previous is Parameter.POSITIONAL_ONLY and argument.kind is not previous:
            words.append("/")
        starts_keywords = previous not in (Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL)
        if argument.kind is Parameter.KEYWORD_ONLY and starts_keywords:
            words.append("*")
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(argument.kind, "")
        words.append(f"{stars}{argument.name}: {spelling}{' = ...' * argument.has_default}")
        previous = argument.kind
    if previous is Parameter.POSITIONAL_ONLY:
        words.append("/")
    return f"    def __call__({', '.join(words)}) -> {result}: ..."


def _arguments(function: Any, also: set[str]) -> list[Argument]:
    parameters = function._dispatcher.parameters.signature.parameters
    arguments = [_argument(function, parameter) for parameter in parameters.values()]
    if isinstance(function, jnp.ufunc):  # it has no annotations, and refuses its two keywords
        return [x._replace(plain="ArrayLike", general="Operand") for x in arguments[: function.nin]]
    if not any(x.kind is Parameter.VAR_KEYWORD for x in arguments):
        extra = sorted((also | _extra_keywords(function)) - parameters.keys())
        arguments += [Argument(x, Parameter.KEYWORD_ONLY, True, "Any", "Any") for x in extra]
    return arguments


def protocol_body(function: Any, also: set[str]) -> str:
    """The overloads of ``__call__``, which ``also`` take these keywords of another JAX."""
    info, arguments = extend.info(function), _arguments(function, also)
    plain, general = [x.plain for x in arguments], [x.general for x in arguments]
    if info.name == "block":  # JAX's type allows for only one level of lists, and for no None
        return _overload(arguments, ["Operand | Sequence[Any]"], "Any")
    if info.output is not extend.Output.ARRAY:
        return _overload(arguments, general, "Any")

    def with_one(place: int, spelling: str, result: str) -> str:
        """The overload in which one argument has this type, and those before it are plain."""
        return _overload(arguments, [*plain[:place], spelling, *general[place + 1 :]], result)

    overloads = [_overload(arguments, plain, "Array")]
    if info.name in _NESTED_SHAPES:
        overloads.append(with_one(0, "tuple[tuple[Any, ...], ...]", "BlockArray"))
    elif info.family is extend.ELEMENTWISE or info.name in _CONVERSIONS:
        places = [i for i, x in enumerate(arguments[:2]) if x.name in info.roles]
        required = [i for i in places if i == 0 or not arguments[i].has_default]
        overloads += [with_one(place, "Blocks", "Blocks") for place in required]
    if general != plain:
        overloads.append(_overload(arguments, general, "Any"))
    if len(overloads) == 1:
        return overloads[0]
    return "\n".join(f"    @overload\n{overload}" for overload in overloads)


def parameter_names(body: str) -> set[str]:
    return set(re.findall(r"[ *](\w+): (?!\.\.\.)", body))
