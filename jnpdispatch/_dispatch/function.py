"""One mirrored function: the check that lets plain calls through, and the loop over handlers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._catalog import Entry
from .._errors import KEY_ADVICE
from . import resolve, table
from .call import Call
from .definition import Definition
from .parameters import Slot
from .strangers import check_namesakes

_MOST_PLANS = 4096
_LONGEST_KEYED = 16
_SEQUENCES = frozenset({list, tuple})

# The functions made so far, by their names in the catalog. Companion modules join when imported.
FUNCTIONS: dict[str, Function] = {}
_EVERY_FUNCTION: weakref.WeakSet[Function] = weakref.WeakSet()  # also those that share a name


class Plan(NamedTuple):
    slots: tuple[Slot, ...]
    steps: tuple[resolve.Step, ...]


class Function(Definition):
    """The dispatching side of a mirrored function. Users only ever see ``public``."""

    def __init__(
        self, original: Callable[..., Any], entry: Entry, label: str, source: str | None = None
    ) -> None:
        super().__init__(original, entry, label, source)
        # Each claim, after its argument's position, name and test. ``public`` holds this list.
        self.claims: list[tuple[int, str, Callable[[Any], bool], table.Claim]] = []
        self.on_plain_arrays = self._choose_for_plain_arrays()
        self.public = self._make_public()
        _EVERY_FUNCTION.add(self)
        self.refresh_claims()

    def _choose_for_plain_arrays(self) -> Callable[..., Any]:
        """What runs a call that has no container, whichever path finds that out."""
        if self.source == "jax.random":
            return self._advising_on_keys
        # A ufunc's bound method is cheaper to call than the object.
        return self.original.__call__ if hasattr(self.original, "nin") else self.original  # type: ignore[operator]

    def _make_public(self) -> Callable[..., Any]:
        original, dispatch, claims = self.on_plain_arrays, self.dispatch, self.claims
        plain = table.plain_types

        # This is all that a plain call pays, so it is written out, with loops and no helpers.
        def mirrored(*args: Any, **kwargs: Any) -> Any:
            for value in args:
                if type(value) not in plain:
                    if type(value) not in _SEQUENCES:
                        return dispatch(args, kwargs)
                    for item in value:
                        if type(item) not in plain:
                            return dispatch(args, kwargs)
            if kwargs:
                for name in kwargs:
                    if type(value := kwargs[name]) not in plain:
                        if type(value) not in _SEQUENCES:
                            return dispatch(args, kwargs)
                        for item in value:
                            if type(item) not in plain:
                                return dispatch(args, kwargs)
            elif not claims:
                return original(*args)
            if claims:
                for position, name, when, _ in claims:
                    if position < len(args):
                        if when(args[position]):
                            return dispatch(args, kwargs)
                    elif name in kwargs and when(kwargs[name]):
                        return dispatch(args, kwargs)
            return original(*args, **kwargs)

        return mirrored

    def _advising_on_keys(self, *args: Any, **kwargs: Any) -> Any:
        """JAX's error for a call in NumPy's style is about some other argument."""
        try:
            return self.original(*args, **kwargs)
        except TypeError as error:
            key = args[0] if args else kwargs.get("key")
            if self.parameters.positional[:1] == ["key"] and not _is_key(key):
                error.args = (f"{str(error).rstrip('.')}. {KEY_ADVICE}",)
            raise

    def refresh_claims(self) -> None:
        self.claims[:] = [
            (self.parameters.position(claim.parameter), claim.parameter, claim.when, claim)
            for claim in table.current.claims
            if claim.target in self.targets
        ]

    def claimant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> table.Claim | None:
        for position, name, when, claim in self.claims:
            if (
                when(args[position])
                if position < len(args)
                else name in kwargs and when(kwargs[name])
            ):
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
            return self.on_plain_arrays(*args, **kwargs)
        for step in plan.steps:
            result = step.handler(Call(self, args, kwargs, plan.slots, step.owner))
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
        if self.key not in snapshot.signatures:  # one of those may be meant for the pair
            check_namesakes(call)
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


def _is_key(x: object) -> bool:
    if not isinstance(x, jax.Array):
        return False
    return x.dtype == "uint32" or jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def _refresh_claims(*_: object) -> None:
    global _claims_in_force
    if table.current.claims is not _claims_in_force:
        _claims_in_force = table.current.claims
        claimed = {claim.target for claim in _claims_in_force}
        for function in _EVERY_FUNCTION:
            if function.claims or not claimed.isdisjoint(function.targets):
                function.refresh_claims()


_claims_in_force = table.current.claims
table.listeners.append(_refresh_claims)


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


def has_handler(public: Callable[..., Any], *operands: Any) -> bool:
    """Whether a rule or a signature's handler would be the first to get a call on containers."""
    function = function_behind(public) if table.holds_container(operands) else None
    plan = None if function is None else function.plan(table.current, operands, {})
    return plan is not None and plan.steps[0].is_registered


def _reason(step: resolve.Step, call: Call) -> str:
    method = step.explain(call) if step.explain else None
    return f"{step.reason}: {method}" if method else step.reason


def explain(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Say which handler ``func(*args, **kwargs)`` takes and why, without running it.

    Args:
      func: a function of jnpdispatch, or the result of :func:`lift`.
      args: its positional arguments.
      kwargs: its keyword arguments.

    Returns:
      The handlers, in the order in which they are tried. One that returns ``NotImplemented`` passes
      the call to the next. For a lifted function, the steps that make a container dense.

    Raises:
      TypeError: if ``func`` is any other function.

    Examples:
      >>> print(np.explain(np.fft.fftshift, np.sparse.eye(4)))
      np.fft.fftshift(SparseArray)
        1. lift its steps onto the rules of SparseArray: it keeps the structure
        2. materialize SparseArray, under the densify policy
    """
    if explain_lifted := getattr(func, "_explain_lifted", None):
        return str(explain_lifted(args, kwargs))
    function = function_behind(func)
    if function is None:
        raise TypeError(
            f"np.explain takes a function of jnpdispatch, such as np.sum or np.lift(f), "
            f"not {func!r}."
        )
    reasons, call = [], Call(function, args, kwargs, function.parameters.slots(args, kwargs))
    if claim := function.claimant(args, kwargs):
        reasons.append(
            f"{resolve.handler_name(claim.handler)}, which claims this {claim.parameter}"
        )
    with table.lock:
        if table.holds_container((*args, *kwargs.values())):
            plan = function.plan(table.current, args, kwargs)
            assert plan is not None
            reasons += [_reason(step, call) for step in plan.steps]
        else:
            reasons.append("no container among the arguments: call the jax function")
    return "\n".join([repr(call), *(f"  {i}. {reason}" for i, reason in enumerate(reasons, 1))])
