"""One mirrored function: the check that lets plain calls through, and the loop over handlers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._catalog import Entry
from . import resolve, table
from .call import Call
from .parameters import Parameters, Slot

_MOST_PLANS = 4096
_LONGEST_KEYED = 16
_SEQUENCES = frozenset({list, tuple})

# Every function made so far, by its name in the catalog. Companion modules join when imported.
FUNCTIONS: dict[str, Function] = {}


class Plan(NamedTuple):
    slots: tuple[Slot, ...]
    steps: tuple[resolve.Step, ...]


class Function:
    """The dispatching side of a mirrored function. Users only ever see ``public``."""

    def __init__(
        self, original: Callable[..., Any], entry: Entry, label: str, source: str | None = None
    ) -> None:
        self.original = original
        self.entry = entry
        self.label = label  # how messages spell it
        self.source = source  # the module that it mirrors a name of
        self.targets = resolve.targets_of(entry)
        self.claims: tuple[table.Claim, ...] = ()
        self.public: Any = self._make_public()
        if table.current.claims:
            self.refresh_claims()

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.original, self.entry)

    def _make_public(self) -> Callable[..., Any]:
        # A ufunc's bound method is cheaper to call than the object.
        original = self.original.__call__ if hasattr(self.original, "nin") else self.original  # type: ignore[operator]
        dispatch = self.dispatch
        all_plain = table.plain_types.issuperset
        plain = table.plain_types

        def mirrored(*args: Any, **kwargs: Any) -> Any:
            for value in args:
                if type(value) not in plain and not (
                    type(value) in _SEQUENCES and plain and all_plain(map(type, value))
                ):
                    return dispatch(args, kwargs)
            if not kwargs:
                return original(*args)
            for value in kwargs.values():
                if type(value) not in plain and not (
                    type(value) in _SEQUENCES and plain and all_plain(map(type, value))
                ):
                    return dispatch(args, kwargs)
            return original(*args, **kwargs)

        def skip_shortcut(skip: bool) -> None:
            nonlocal plain
            plain = set() if skip else table.plain_types

        self._skip_shortcut = skip_shortcut
        return mirrored

    def refresh_claims(self) -> None:
        self.claims = tuple([c for c in table.current.claims if c.target in self.targets])
        self._skip_shortcut(bool(self.claims))

    def claimant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> table.Claim | None:
        positional = self.parameters.positional
        for claim in self.claims:
            position = self.parameters.order.get(claim.parameter, len(positional))
            if position < len(args) and position < len(positional):
                if claim.when(args[position]):
                    return claim
            elif claim.parameter in kwargs and claim.when(kwargs[claim.parameter]):
                return claim
        return None

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.claims and (claim := self.claimant(args, kwargs)):
            self.parameters.check(self.label, args, kwargs)
            result = claim.handler(Call(self, args, kwargs, self.parameters.slots(args, kwargs)))
            if result is not NotImplemented:
                return result
        # Plain loops are the quickest way to build this, and it runs on every container call.
        key: tuple[Any, ...] = (self,)
        for value in args:
            key += (type(value),) if type(value) not in _SEQUENCES else _sequence_key(value)
        if kwargs:
            for name, value in kwargs.items():
                key += (
                    name,
                    type(value) if type(value) not in _SEQUENCES else _sequence_key(value),
                )
        plan = table.current.plans.get(key) or self._new_plan(key, args, kwargs)
        if plan is None:
            return self.original(*args, **kwargs)
        for handler, owner, _ in plan[1]:
            result = handler(Call(self, args, kwargs, plan[0], owner))
            if result is not NotImplemented:
                break
        return result

    def _new_plan(
        self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Plan | None:
        """The plan for types that were not seen before, or None for a plain call."""
        snapshot, values = table.current, (*args, *kwargs.values())
        if not table.holds_container(values):
            return None
        plan = self.plan(snapshot, args, kwargs)
        if plan is None:  # a registration overtook this call
            return self._new_plan(key, args, kwargs)
        if all(map(_is_told_by_key, values)):
            snapshot.plans[key] = plan
        return plan

    def plan(
        self, snapshot: table.Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Plan | None:
        call = Call(self, args, kwargs, self.parameters.slots(args, kwargs))
        classes = resolve.operand_classes(snapshot, call.operands)
        if snapshot is not table.current:
            return None
        if "out" in self.parameters.order and call.arguments.get("out") is not None:
            raise call.error("out= is not supported: arrays are immutable. Use the result.")
        key = (self, call._slots, classes, len(args), *kwargs)
        plan: Plan | None = snapshot.plans.get(key)
        if plan is None:
            self.parameters.check(self.label, args, kwargs)
            if len(snapshot.plans) >= _MOST_PLANS:
                snapshot.plans.clear()
            steps = tuple(resolve.steps(snapshot, self, call._slots, classes))
            plan = snapshot.plans[key] = Plan(call._slots, steps)
        return plan


def _sequence_key(value: Any) -> tuple[Any, ...]:
    return (len(value), *map(type, value)) if len(value) <= _LONGEST_KEYED else (None,)


def _is_told_by_key(value: Any) -> bool:
    """Whether a plan's key has the type of everything in an argument."""
    if type(value) not in _SEQUENCES:
        return not isinstance(value, list | tuple)
    return len(value) <= _LONGEST_KEYED and not any(
        isinstance(item, list | tuple) for item in value
    )


def function_behind(public: Any) -> Function | None:
    found = getattr(public, "_dispatcher", None)
    # Wrappers such as jax.jit copy the attribute.
    return found if isinstance(found, Function) and found.public is public else None


def explain(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Say which handler ``func(*args, **kwargs)`` takes and why, without running it.

    The handlers are listed in the order in which they are tried. One that returns
    ``NotImplemented`` passes the call to the next.
    """
    function = function_behind(func)
    if function is None:
        raise TypeError(
            f"np.explain takes a function of jnpdispatch, such as np.sum, not {func!r}."
        )
    reasons = []
    if claim := function.claimant(args, kwargs):
        reasons.append(
            f"{resolve.handler_name(claim.handler)}, which claims this {claim.parameter}"
        )
    with table.lock:
        if table.holds_container((*args, *kwargs.values())):
            plan = function.plan(table.current, args, kwargs)
            assert plan is not None
            reasons += [step.reason for step in plan.steps]
        else:
            reasons.append("no container among the arguments: call the jax function")
    call = Call(function, args, kwargs, function.parameters.slots(args, kwargs))
    return "\n".join([repr(call), *(f"  {i}. {reason}" for i, reason in enumerate(reasons, 1))])
