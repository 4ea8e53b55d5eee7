"""Steps 2 to 7 of dispatch: the handlers that a call tries, in order, given its operands' types."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._catalog import Family, Trait
from . import table
from .call import Call
from .definition import Definition
from .parameters import Parameters, Slot
from .policy import check_policy
from .table import LAYERS, Dense, Handler, Kind, Rule, Snapshot, Target, find_class, type_name


class Step(NamedTuple):
    handler: Handler  # takes a Call, and returns NotImplemented to pass it on
    owner: Any
    reason: str
    explain: Handler | None = None
    is_registered: bool = False  # whether it is a rule or a signature's handler


def describe_target(target: Target) -> str:
    if isinstance(target, Trait | Family):
        return f"the {type(target).__name__.lower()} {target.name}"
    return f"the function {target}" if target else "any function"


def handler_name(handler: Handler) -> str:
    return getattr(handler, "__name__", type(handler).__name__)


def steps(
    snapshot: Snapshot, function: Definition, slots: tuple[Slot, ...], classes: tuple[type, ...]
) -> Iterator[Step]:
    """Yield every step for a call. The last one never passes the call on."""
    yield from _signature_steps(snapshot, function, slots, classes)
    lineages = [lineage for cls in dict.fromkeys(classes) if (lineage := snapshot.lineage(cls))]
    outermost = max(LAYERS.index(lineage[0].layer) for lineage in lineages)
    rivals = [lineage for lineage in lineages if lineage[0].layer == LAYERS[outermost]]
    lineage = _owner_among(rivals)
    if not lineage and Trait.METADATA in function.targets:
        lineage = rivals[0]  # each type answers for itself, and so in any order
    if not lineage:
        yield from _meeting_steps(snapshot, rivals)
        yield _ambiguity(function, slots, classes, rivals)
        return
    owner, cls = lineage[0], find_class(lineage[0].ref)
    are_operands = all(slot.role is not None for slot in slots)
    if are_operands:
        targets = function.targets
        for kind in lineage:
            for target in targets:
                if rule := snapshot.rules.get((kind.ref, target)):
                    yield Step(
                        rule.handler,
                        find_class(kind.ref),
                        f"{handler_name(rule.handler)}, the rule of {type_name(kind.ref)} for "
                        f"{describe_target(target)} ({owner.layer} is the outermost layer)",
                        rule.explain,
                        is_registered=True,
                    )
        for target in targets:
            if rule := default_for(snapshot, lineage, target):
                reason = f"{handler_name(rule.handler)}, the default for every container"
                yield Step(rule.handler, cls, reason, rule.explain)
    for other, *_ in lineages:
        if owner.to_coo and other.from_coo and other is not owner:
            yield _conversion_step(owner, owner.to_coo, other, other.from_coo)
    refusal = None if owner.materialize else _refusal(owner, function)
    if are_operands and table.lifting and table.lifting.applies(function, owner):
        lift = functools.partial(table.lifting.run, refusal=refusal)
        reason = f"lift its steps onto the rules of {type_name(owner.ref)}"
        yield Step(lift, cls, reason, table.lifting.explain)
    if refusal is None:
        yield _materializing_step(owner)
    else:
        yield _raising(refusal)._replace(reason="DispatchError: nothing handles it")


def default_for(snapshot: Snapshot, lineage: tuple[Kind, ...], target: Target) -> Rule | None:
    """The default, unless it goes through a function for which the type has nothing of its own."""
    rule = snapshot.defaults.get(target)
    if rule is None or rule.needs is None:
        return rule
    refs, signatures = [kind.ref for kind in lineage], snapshot.signatures.get(rule.needs, {})
    has_rule = any((ref, rule.needs) in snapshot.rules for ref in refs)
    has_signature = any(ref in signature.types for signature in signatures for ref in refs)
    return rule if has_rule or has_signature else None


def _names(lineage: tuple[Kind, ...], other: tuple[Kind, ...]) -> bool:
    outranked = {find_class(ref) for kind in lineage for ref in kind.outranks}
    return other[0] in lineage or any(find_class(kind.ref) in outranked for kind in other)


def _outranks(lineage: tuple[Kind, ...], other: tuple[Kind, ...]) -> bool:
    outranks_any = lineage[0].outranks_any and not other[0].outranks_any
    return _names(lineage, other) or (outranks_any and not _names(other, lineage))


def _owner_among(rivals: list[tuple[Kind, ...]]) -> tuple[Kind, ...]:
    """The lineage that owns a call among those of one layer, or () if they are unrelated."""
    for lineage in rivals:
        if all(_outranks(lineage, other) for other in rivals):
            return lineage
    return tuple(kind for kind in rivals[0] if all(kind in other for other in rivals))


def _meeting_steps(snapshot: Snapshot, rivals: list[tuple[Kind, ...]]) -> Iterator[Step]:
    """Unrelated types that all outrank a third are converted to that, one at a time."""
    for common in snapshot.kinds.values():
        if common.from_coo and all(_outranks(lineage, (common,)) for lineage in rivals):
            kinds = [lineage[0] for lineage in rivals if lineage[0] is not common]
            for kind in kinds:
                if kind.to_coo:
                    yield _conversion_step(kind, kind.to_coo, common, common.from_coo)
            yield from (_materializing_step(kind) for kind in kinds if kind.materialize)


def _conversion_step(source: Kind, to_coo: Handler, target: Kind, from_coo: Handler) -> Step:
    reason = f"convert {type_name(source.ref)} to {type_name(target.ref)} through to_coo"
    return Step(functools.partial(_convert, to_coo, from_coo), find_class(source.ref), reason)


def _materializing_step(kind: Kind) -> Step:
    reason = f"materialize {type_name(kind.ref)}, under the densify policy"
    return Step(functools.partial(_materialize, kind), find_class(kind.ref), reason)


def _raising(reason: str) -> Step:
    def refuse(call: Call) -> Any:
        raise call.error(reason)

    return Step(refuse, (), f"DispatchError: {reason}")


def _ambiguity(
    function: Definition,
    slots: tuple[Slot, ...],
    classes: tuple[type, ...],
    rivals: list[tuple[Kind, ...]],
) -> Step:
    names = " and ".join(dict.fromkeys(type_name(lineage[0].ref) for lineage in rivals))
    primary = function.parameters.primary
    signature = [c.__name__ for s, c in zip(slots, classes, strict=True) if s.parameter in primary]
    return _raising(
        f"{names} are unrelated types of the {rivals[0][0].layer} layer, so the call is "
        f"ambiguous. Convert one of them, or add a handler with "
        f"@{function.label}.register({', '.join(signature)})."
    )


def _convert(to_coo: Handler, from_coo: Handler, call: Call) -> Any:
    operands = list(call.operands)
    for i, operand in enumerate(operands):
        if isinstance(operand, call._owner):
            entries = to_coo(operand)
            if entries is NotImplemented:
                return NotImplemented
            operands[i] = from_coo(*entries)
    return call.apply(operands)


def _materialize(kind: Kind, call: Call) -> Any:
    assert kind.materialize is not None
    for operand in call.operands:
        if isinstance(operand, call._owner):
            check_policy(call, call.operands, operand)
    return call.map(kind.materialize)


def _refusal(kind: Kind, function: Definition) -> str:
    name = type_name(kind.ref)
    remedy = kind.remedy or (
        f"Register a handler with extend.rule({name}, {function.label}), or pass "
        "materialize= to extend.container."
    )
    return f"{name} does not support this call. {remedy}"


def _signature_steps(
    snapshot: Snapshot, function: Definition, slots: tuple[Slot, ...], classes: tuple[type, ...]
) -> Iterator[Step]:
    registered = snapshot.signatures.get(function.key, {})
    if not registered:
        return
    from multipledispatch import Dispatcher  # on first use, to keep importing quick
    from multipledispatch.conflict import supercedes

    parameters = function.parameters
    for covered in _covered_parameters(parameters, slots):
        types = tuple(c for s, c in zip(slots, classes, strict=True) if s.parameter in covered)
        parents = {parent for cls in types for parent in cls.__mro__}
        # Only signatures that could match go in: multipledispatch orders them in quadratic time.
        candidates: dict[tuple[Any, ...], Rule] = {}
        for signature in sorted(registered, key=lambda s: not s.repeats_last):
            wanted = tuple(map(find_class, signature.types))
            if signature.repeats_last:
                wanted += wanted[-1:] * (len(types) - len(wanted))
            if len(wanted) == len(types) and parents.issuperset(wanted):
                candidates[wanted] = registered[signature]
        dispatcher = Dispatcher(function.entry.name)
        for wanted in candidates:
            dispatcher.add(wanted, wanted)
        dispatcher.reorder(on_ambiguity=lambda *_: None)
        matches = list(dispatcher.dispatch_iter(*types))
        for i, match in enumerate(matches):
            if tied := [other for other in matches[i + 1 :] if not supercedes(match, other)]:
                yield _raising(
                    f"the signatures {_spell(match)} and {_spell(tied[0])} are ambiguous here. "
                    f"Add a handler with @{function.label}.register{_spell(types)}."
                )
                return
            handler = candidates[match].handler
            yield Step(
                _with_plain_arguments(handler, parameters, covered),
                (),
                f"{handler_name(handler)}, registered for the signature {_spell(match)}",
                is_registered=True,
            )


def _spell(types: tuple[Any, ...]) -> str:
    return f"({', '.join(cls.__name__ for cls in types)})"


def _covered_parameters(parameters: Parameters, slots: tuple[Slot, ...]) -> Iterator[list[str]]:
    """The runs of leading array parameters that a signature may stand for, longest first."""
    present = {slot.parameter for slot in slots}
    for count in range(len(parameters.primary), 0, -1):
        covered, rest = parameters.primary[:count], parameters.primary[count:]
        optional = parameters.defaults.keys() - parameters.positional_only
        skipped = any(name in parameters.defaults and name not in present for name in covered)
        if (
            covered[-1] in present
            and not skipped
            and optional.issuperset(present.intersection(rest))
        ):
            yield covered


def _with_plain_arguments(handler: Handler, parameters: Parameters, covered: list[str]) -> Handler:
    """Adapt a handler that takes its operands by position and everything else by keyword."""
    leading = parameters.positional[: parameters.order[covered[-1]] + 1]

    def run(call: Call) -> Any:
        if len(call.args) == len(leading):
            return handler(*call.args, **call.kwargs) if call.kwargs else handler(*call.args)
        given = call.arguments
        args = [given.pop(name, parameters.defaults.get(name)) for name in leading]
        return handler(*args, *given.pop(parameters.varargs or "", ()), **given)

    return run


def operand_classes(snapshot: Snapshot, operands: tuple[Any, ...]) -> tuple[type, ...]:
    types = tuple(map(type, operands))
    containers = {cls for cls in set(types) if snapshot.lineage(cls)}
    return tuple(cls if cls in containers else Dense for cls in types)


def call_on(function: Definition, values: list[Any]) -> Call:
    """A call with these as its leading operands, for resolving and for messages."""
    parameters = function.parameters
    takes_a_list = any(parameters.operands[name].is_sequence for name in parameters.primary)
    args = (values,) if takes_a_list and not parameters.varargs else tuple(values)
    return Call(function, args, {}, parameters.slots(args, {}))


def strays(snapshot: Snapshot, function: Definition, values: list[Any]) -> tuple[Any, list[Any]]:
    """Of values that would make a call ambiguous: the one whose type to keep, and the others."""
    lineages = {id(x): found for x in values if (found := snapshot.lineage(type(x)))}
    layer = max((found[0].layer for found in lineages.values()), key=LAYERS.index, default="")
    rivals = [x for x in values if id(x) in lineages and lineages[id(x)][0].layer == layer]
    kinds = list({lineages[id(x)][0].ref: lineages[id(x)] for x in rivals}.values())
    if len(kinds) < 2 or layer not in ("storage", "lazy") or _owner_among(kinds):
        return None, []
    call = call_on(function, values)
    classes = operand_classes(snapshot, call.operands)
    has_handler = any(_signature_steps(snapshot, function, call._slots, classes))
    if has_handler or any(_meeting_steps(snapshot, kinds)):
        return None, []
    kept = next((x for x in rivals if lineages[id(x)][0].from_coo), rivals[0])
    own = lineages[id(kept)]
    return kept, [x for x in rivals if not _owner_among([own, lineages[id(x)]])]
