"""Checking registrations and writing them to the table."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

import jax
import numpy

from .._catalog import CATALOG, Family, Trait
from .._errors import RegistrationError
from . import table
from .call import Call
from .function import FUNCTIONS, Function, function_behind
from .resolve import describe_target
from .table import Dense, Handler, Kind, Rule, Snapshot, Target, TypeRef, find_class, type_name

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=type)

_PLAIN = (jax.Array, numpy.ndarray, numpy.float64, bool, float, complex, list, tuple, str, Dense)


class _AnyFunction:
    def __repr__(self) -> str:
        return "extend.ANY"


ANY = _AnyFunction()


def _check_ref(ref: Any) -> None:
    if isinstance(ref, str):
        if "." not in ref or not all(part.isidentifier() for part in ref.split(".")):
            raise RegistrationError(f"{ref!r} is not a dotted name like 'package.module.Class'.")
    elif not isinstance(ref, type):
        raise RegistrationError(f"Expected a class or its dotted name, but {ref!r} is not a class.")
    cls = find_class(ref)
    if cls and (
        any(issubclass(plain, cls) for plain in (*_PLAIN, type(None)))
        or issubclass(cls, jax.Array | jax.core.Tracer | numpy.generic)
    ):
        raise RegistrationError(
            f"{cls.__name__} cannot be a container: plain values always go to JAX. "
            "In a signature, write extend.Dense."
        )


def _check_callable(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not callable(value):
            raise RegistrationError(f"{name} must be callable, not {value!r}.")


def _key(snapshot: Snapshot, ref: TypeRef) -> TypeRef | None:
    """The reference under which a type is declared, which may be its class or its name."""
    if ref in snapshot.kinds:
        return ref
    cls = find_class(ref)
    return next((known for known in snapshot.kinds if cls and find_class(known) is cls), None)


def declared(draft: Snapshot, ref: TypeRef) -> TypeRef:
    """The key of a type's declaration. A subclass with none gets a copy of its parent's."""
    if isinstance(ref, TypeRef) and ref in draft.kinds:
        return ref
    _check_ref(ref)
    if (key := _key(draft, ref)) is not None:
        return key
    if not (cls := find_class(ref)) or not (lineage := draft.lineage(cls)):
        name = type_name(ref)
        raise RegistrationError(f"{name} is not a container. Call extend.container on it first.")
    draft.kinds[ref] = lineage[0]._replace(ref=ref)
    return ref


def _check_declared(ref: TypeRef) -> None:
    declared(Snapshot(table.current), ref)


@overload
def container(cls: T, /, **declaration: Any) -> T: ...
@overload
def container(cls: str, /, **declaration: Any) -> str: ...
@overload
def container(**declaration: Any) -> Callable[[T], T]: ...
def container(  # type: ignore[misc]
    cls: TypeRef | None = None,
    /,
    *,
    layer: str = "storage",
    materialize: Handler | None = None,
    to_dense: Handler | None = None,
    to_coo: Handler | None = None,
    from_coo: Handler | None = None,
    outranks: Iterable[TypeRef | _AnyFunction] = (),
    remedy: str = "",
    warns: bool = False,
    alternatives: Mapping[str, str] | None = None,
    replace: bool = False,
) -> Any:
    """Declare a container type. With no ``cls``, return a class decorator.

    Args:
      cls: the class, or its dotted name. A name imports nothing, and takes effect once its
        module has been imported.
      layer: ``"collection"``, ``"wrapper"``, ``"lazy"`` or ``"storage"``, outermost first.
        The outermost operand owns a call.
      materialize: returns an instance without this layer, normally as a dense array. Calls
        with no rule use it, under the densify policy; without it they are refused.
      to_dense: what ``np.to_dense`` uses, for a type that must never be converted implicitly.
      to_coo: returns ``(values, coords, shape)``, or ``NotImplemented``.
      from_coo: builds an instance from those three.
      outranks: types of the same layer whose calls this type owns when both appear. ``ANY``
        stands for all of them, except those that name this type in their own ``outranks``.
      remedy: the advice in the error for a refused call.
      warns: whether the densify policy warns of it, or raises. It always does for a storage type
        and for a wrapper.
      alternatives: by a function's name, such as ``"linalg.lstsq"``, what to call in its place
        so that nothing is made dense. The densify policy's messages then name that.
      replace: allow replacing an earlier declaration. Its rules stay.

    Returns:
      ``cls`` itself, or else the decorator.

    Raises:
      RegistrationError: if the type is declared already, or is a plain one such as ``jax.Array``.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> print(Ones() + np.arange(3))
      [1. 2. 3.]
    """
    if layer not in table.LAYERS:
        raise RegistrationError(f"layer must be one of {table.LAYERS[::-1]}, not {layer!r}.")
    _check_callable(materialize=materialize, to_dense=to_dense, to_coo=to_coo, from_coo=from_coo)
    named = tuple(outranks)
    outranked = tuple(ref for ref in named if not isinstance(ref, _AnyFunction))
    ranking = outranked, remedy, warns or layer == "storage", len(outranked) < len(named)
    for ref in outranked:
        _check_ref(ref)

    def declare(ref: Any) -> Any:
        _check_ref(ref)
        with table.editing(ref, (None,)) as draft:
            key = _key(draft, ref)
            if key is not None and not replace:
                raise RegistrationError(
                    f"{type_name(ref)} is already a container. Pass replace=True to replace it."
                )
            key = key or ref
            dense = to_dense or materialize
            conversions = materialize, dense, to_coo, from_coo
            advice = tuple((alternatives or {}).items())
            draft.kinds[key] = Kind(key, layer, *conversions, *ranking, advice)
        return ref

    return declare if cls is None else declare(cls)


def as_targets(targets: Iterable[Any]) -> tuple[Target, ...]:
    found: list[Target] = []
    for target in targets:
        if target is ANY:
            found.append(None)
        elif isinstance(target, Trait | Family):
            found.append(target)
        elif function := function_behind(target):
            found.append(function.key)
        elif isinstance(target, str) and target in CATALOG:
            found.append(CATALOG[target].name)
        elif isinstance(target, str) and target in FUNCTIONS:
            found.append(FUNCTIONS[target].key)
        else:
            raise RegistrationError(
                f"{target!r} is not a function of jnpdispatch (such as np.sin, not jnp.sin), "
                "the name of one, a trait or a family."
            )
    if not found:
        raise RegistrationError("Name at least one function, trait or family.")
    return tuple(dict.fromkeys(found))


def _check_overlap(draft: Snapshot, key: TypeRef, trait: Trait) -> None:
    for other in Trait:
        if other is not trait and (key, other) in draft.rules:
            shared = {e.name for e in CATALOG.values() if e.traits >= {trait, other}}
            if contested := sorted(name for name in shared if (key, name) not in draft.rules):
                raise RegistrationError(
                    f"The traits {trait.name} and {other.name} overlap for {type_name(key)}, in "
                    f"{', '.join(contested)}. Register a rule for those functions first."
                )


def _check_accepts(handler: Any, count: int, what: str) -> None:
    if not callable(handler):
        raise RegistrationError(f"A handler must be callable, not {handler!r}.")
    code = getattr(handler, "__code__", None)
    if code and code.co_argcount > count - 1 + inspect.ismethod(handler):
        return  # the usual case, and far quicker to tell than by inspect.signature
    try:
        signature = inspect.signature(handler)
    except (TypeError, ValueError):
        return
    try:
        signature.bind_partial(*range(count))
    except TypeError:
        raise RegistrationError(f"The handler's arity is wrong: it must take {what}.") from None


def add_rule(cls: TypeRef, targets: Iterable[Any], new: Rule, replace: bool = False) -> None:
    names = as_targets(targets)
    with table.editing(cls, names) as draft:
        key = declared(draft, cls)
        for target in names:
            if (key, target) in draft.rules and not replace:
                raise RegistrationError(
                    f"{type_name(key)} already has a rule for {describe_target(target)}. "
                    "Pass replace=True to replace it."
                )
            draft.rules[key, target] = new
        for target in names:
            if isinstance(target, Trait):
                _check_overlap(draft, key, target)


def rule(
    cls: TypeRef,
    /,
    *targets: Any,
    note: str = "",
    parameters: Mapping[str, str] | None = None,
    via: TypeRef | None = None,
    explain: Callable[[Call], str | None] | None = None,
    replace: bool = False,
) -> Callable[[F], F]:
    """Return a decorator that registers ``handler(call)`` for the calls that ``cls`` owns.

    The handler gets a :class:`Call`, and may return ``NotImplemented`` to pass it on.

    Args:
      cls: a container type, or its dotted name.
      targets: functions (``np.sum`` or ``"sum"``), traits, families, or ``ANY``.
      note: a sentence for the docstrings of those functions.
      parameters: descriptions, by name, of extra keywords that the handler takes.
      via: for a rule that only converts, the type that it converts to, or ``Dense``. The support
        matrix then reports what that type does.
      explain: for a rule that has several methods, says which it would use for a call.
        ``np.explain`` shows the text, unless it is None.
      replace: allow replacing an earlier rule.

    Returns:
      The decorator, which returns the handler as it is.

    Raises:
      RegistrationError: if ``cls`` is no container, a target is unknown or has a rule already, or
        two of the type's traits would both cover a function.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, np.sum, note="is its size.")
      ... def count(call):
      ...     return call.operands[0].size if call.uses_only() else NotImplemented
      >>> np.sum(Ones())
      3
    """
    _check_declared(cls)
    if via not in (None, Dense):
        _check_declared(via)
    as_targets(targets)

    def decorate(handler: F) -> F:
        _check_accepts(handler, 1, "one Call")
        new = Rule(handler, note, dict(parameters or {}), via=via, explain=explain)
        add_rule(cls, targets, new, replace)
        return handler

    return decorate


def refuse(cls: TypeRef, /, *targets: Any, remedy: str, replace: bool = False) -> None:
    """Make functions raise ``DispatchError`` for a type, in place of converting it.

    Args:
      cls: a container type, or its dotted name.
      targets: functions, traits, families, or ``ANY``.
      remedy: the advice that ends the error's message.
      replace: allow replacing an earlier rule.

    Raises:
      RegistrationError: as :func:`rule` does.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> extend.refuse(Ones, extend.ORDERING, remedy="It is sorted already.")
      >>> np.sort(Ones())
      Traceback (most recent call last):
      jnpdispatch.DispatchError: np.sort(Ones): Ones does not ... It is sorted already.
    """

    def refusal(call: Call) -> Any:
        raise call.error(f"{type_name(cls)} does not support this function. {remedy}")

    add_rule(cls, targets, Rule(refusal, remedy, support="refuses"), replace)


def default(
    *targets: Any,
    note: str,
    support: str = "keeps structure",
    needs: str | None = None,
    explain: Callable[[Call], str | None] | None = None,
) -> Callable[[F], F]:
    """Register what every container does when its own rules pass a call on."""

    def decorate(handler: F) -> F:
        new = Rule(handler, note, {}, support, needs=needs, explain=explain)
        with table.editing() as draft:
            draft.defaults.update(dict.fromkeys(as_targets(targets), new))
        return handler

    return decorate


def claim(*targets: Any, parameter: str, when: Callable[[Any], bool]) -> Callable[[F], F]:
    """Return a decorator that gives ``handler(call)`` the calls whose argument passes a test.

    This is how ``np.zeros`` takes a nested shape. A claim is tried first, with or without a
    container in the call, so claim only arguments that JAX refuses.

    Args:
      targets: functions, traits or families.
      parameter: the name of the parameter to test.
      when: the test. It runs on every call of those functions, so keep it quick.

    Returns:
      The decorator, which returns the handler as it is.

    Raises:
      RegistrationError: if a target is unknown, or ``when`` is not callable.

    Examples:
      >>> @extend.claim(np.ones, parameter="shape", when=lambda shape: isinstance(shape, str))
      ... def from_text(call):
      ...     return call.apply(shape=[int(n) for n in call.options.shape.split("x")])
      >>> np.ones("2x3").shape
      (2, 3)
    """
    names = as_targets(targets)
    _check_callable(when=when)

    def decorate(handler: F) -> F:
        _check_accepts(handler, 1, "one Call")
        with table.editing(None, names) as draft:
            draft.claims += tuple(table.Claim(name, parameter, when, handler) for name in names)
        return handler

    return decorate


def route(name: str, /, *, replace: bool = False) -> Callable[[F], F]:
    """Return a decorator that gives ``solve``, ``inv`` and ``slogdet`` of maps a further route.

    The function is tried on each square sum or product in a map. It gets a list of terms, each a
    pair ``(scale, factors)`` that stands for the scale times the product of the factors. With no
    factors, that is a multiple of the identity. A factor is a matrix as the user gave it, or else a
    ``LinearMap``. The function returns None, or an equal matrix that is easier to solve with.

    Args:
      name: what ``np.explain`` calls the route.
      replace: allow replacing an earlier route of this name.

    Returns:
      The decorator, which returns the function as it is.

    Raises:
      RegistrationError: if the name is taken, or is no string.

    Examples:
      >>> @extend.route("adding sparse terms")
      ... def add_up(terms):
      ...     if all(len(x) == 1 and isinstance(x[0], np.SparseArray) for _, x in terms):
      ...         return sum(scale * factors[0] for scale, factors in terms)
      >>> A = np.lazy.aslinear(np.sparse.eye(3)) + np.sparse.eye(3, k=1)
      >>> "by adding sparse terms" in np.explain(np.linalg.solve, A, np.ones(3))
      True
    """
    if not isinstance(name, str):
        raise RegistrationError(f"A route needs a name, as in @extend.route('name'), not {name!r}.")

    def decorate(rewrite: F) -> F:
        _check_accepts(rewrite, 1, "one list of terms")
        with table.editing() as draft:
            if name in draft.routes and not replace:
                raise RegistrationError(
                    f"There is already a route {name!r}. Pass replace=True to replace it."
                )
            draft.routes[name] = rewrite
        return rewrite

    return decorate


def _check_arity(function: Function, count: int, repeats_last: bool) -> None:
    parameters = function.parameters
    most = len(parameters.primary)
    least = sum(name not in parameters.defaults for name in parameters.primary)
    if any(parameters.operands[name].is_sequence for name in parameters.primary):
        possible = count >= 1
    else:
        possible = 1 <= count <= most and (repeats_last or count >= least)
    if not possible:
        expected = f"{most}" if least == most else f"{max(least, 1)} to {most}"
        raise RegistrationError(
            f"Impossible arity: {function.label} takes {expected} array operand(s), but the "
            f"signature has {count}."
        )


def register_signature(
    function: Function,
    /,
    *types: Any,
    note: str = "",
    parameters: Mapping[str, str] | None = None,
    replace: bool = False,
) -> Callable[[F], F]:
    """``f.register``: return a decorator that registers a handler for operands of these types.

    Each type is a container type, a dotted name, ``extend.Dense``, ``object``, or a tuple of
    those. The last may be written ``[T]``, for one or more. The handler gets the operands by
    position and all later arguments by keyword.
    """
    repeats_last = bool(types) and isinstance(types[-1], list) and len(types[-1]) == 1
    types = (*types[:-1], types[-1][0]) if repeats_last else types
    _check_arity(function, len(types), repeats_last)
    choices = [ref if isinstance(ref, tuple) else (ref,) for ref in types]
    refs = [ref for ref in itertools.chain(*choices) if ref is not Dense and ref is not object]
    for ref in refs:
        _check_declared(ref)
    if not refs:
        raise RegistrationError("A signature needs a container: plain calls always go to JAX.")
    name = function.key

    def decorate(handler: F) -> F:
        if len(types) <= len(function.parameters.primary):
            _check_accepts(handler, len(types), f"{len(types)} operand(s) by position")
        with table.editing(None, (name,)) as draft:
            known = draft.signatures[name] = dict(draft.signatures.get(name, {}))
            for choice in itertools.product(*choices):
                keys = tuple(_key(draft, ref) or ref for ref in choice)
                signature = table.Signature(keys, repeats_last)
                if signature in known and not replace:
                    raise RegistrationError(
                        f"{function.label} already has a handler for "
                        f"({', '.join(map(type_name, keys))}). Pass replace=True to replace it."
                    )
                known[signature] = Rule(handler, note, dict(parameters or {}))
        return handler

    return decorate
