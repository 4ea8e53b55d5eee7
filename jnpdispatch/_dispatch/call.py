"""The object that a rule receives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy
from jax.typing import DTypeLike

from .._catalog import Family, Role, Trait
from .._errors import DispatchError, with_origin
from . import densify, policy, table
from .abstract import SIZE_BLIND, for_any_size
from .call_options import Options
from .definition import Definition
from .keys import NotStatic, freeze
from .parameters import Slot, read, substitute


def _is_plain_array(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):  # one on a mesh has more to its type than a shape and dtype
        return bool(jax.typeof(x).sharding.mesh.empty)
    return isinstance(x, jax.Array) or type(x) is numpy.ndarray


class Call:
    """One call of a mirrored function, as a rule sees it.

    Attributes:
      args: the positional arguments, as given.
      kwargs: the keyword arguments, as given.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, extend.REDUCTION)
      ... def describe(call):
      ...     return call.name, call.options.axis, call.uses_only("axis")
      >>> np.amax(Ones(), axis=0, keepdims=True)
      ('max', 0, False)
    """

    __module__ = "jnpdispatch.extend"
    __slots__ = ("_function", "_owner", "_slots", "args", "kwargs")

    def __init__(
        self,
        function: Definition,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        slots: tuple[Slot, ...],
        owner: type | tuple[()] = (),
    ) -> None:
        self._function = function
        self.args = args
        self.kwargs = kwargs
        self._slots = slots
        self._owner = owner

    @property
    def func(self) -> Callable[..., Any]:
        """The mirrored function. Calling it dispatches again."""
        func: Callable[..., Any] = self._function.public
        return func

    @property
    def original(self) -> Callable[..., Any]:
        """The function that is mirrored, such as ``jax.numpy.sin``."""
        return self._function.original

    @property
    def name(self) -> str:
        """The catalog's name for the function, such as ``"linalg.norm"``. Aliases share one."""
        return self._function.entry.name

    @property
    def family(self) -> Family:
        """The function's family."""
        return self._function.entry.family

    @property
    def traits(self) -> frozenset[Trait]:
        """The function's traits."""
        return self._function.entry.traits

    @property
    def is_foreign(self) -> bool:
        """Whether the function is a user's, from ``dispatchable`` or ``mirror``."""
        return self._function.entry.is_foreign

    @property
    def has_default(self) -> bool:
        """Whether every container answers this function unconverted, as it does ``np.shape``.

        A rule for ``ANY`` that converts its operands should pass such a call on.
        """
        rules = map(table.current.defaults.get, self._function.targets)
        return any(rule and not rule.needs for rule in rules)

    @property
    def operands(self) -> tuple[Any, ...]:
        """The array arguments, plain ones too, in parameter order and taken out of any lists."""
        args, kwargs = self.args, self.kwargs
        return tuple([read(slot, args, kwargs) for slot in self._slots])

    @property
    def roles(self) -> tuple[Role | None, ...]:
        """The role of each operand."""
        return tuple([slot.role for slot in self._slots])

    @property
    def operand_names(self) -> tuple[str, ...]:
        """The name of the parameter that each operand was passed in."""
        return tuple(slot.parameter for slot in self._slots)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that were given, by parameter name."""
        return self._function.parameters.by_name(self.args, self.kwargs)

    @property
    def options(self) -> Options:
        """The arguments as typed attributes, such as ``call.options.axis``."""
        return Options(self.get)

    def get(self, name: str, default: Any = None) -> Any:
        """Read an argument by name.

        Args:
          name: the parameter's name.
          default: for an argument that was not given, and has no default in the function.

        Returns:
          The argument as given, else the function's default, else ``default``.
        """
        return self.arguments.get(name, self._function.parameters.defaults.get(name, default))

    def uses_only(self, *names: str) -> bool:
        """Whether every optional argument but these is at its default.

        A rule that checks this cannot silently ignore a keyword, even one from a newer JAX.

        Args:
          names: the optional parameters that the rule handles.

        Returns:
          False if the rule should pass the call on.
        """
        parameters = self._function.parameters
        for name, value in self.arguments.items():
            required = name in parameters.order and name not in parameters.defaults
            if not (required or name in names or name in parameters.primary):
                default = parameters.defaults.get(name, NotImplemented)
                if not (type(value) is type(default) and value == default):
                    return False
        return True

    def map(self, f: Callable[[Any], Any]) -> Any:
        """Take the rule's own type off the operands, and dispatch again.

        Args:
          f: gives the replacement for each operand of the rule's own type.

        Returns:
          The function's result on the new operands.
        """
        return self.apply([f(x) if isinstance(x, self._owner) else x for x in self.operands])

    def apply(self, operands: Iterable[Any] | None = None, /, **changes: Any) -> Any:
        """Dispatch again, with other operands, other arguments, or both.

        Args:
          operands: a replacement for each of :attr:`operands`. By default they stay.
          changes: arguments to set, by parameter name.

        Returns:
          The function's result.
        """
        call = self if operands is None else self.with_operands(operands)
        call = call.with_arguments(**changes) if changes else call
        return self._function.public(*call.args, **call.kwargs)

    def with_operands(self, operands: Iterable[Any]) -> Call:
        """Copy this call, with other operands.

        Args:
          operands: a replacement for each of :attr:`operands`.

        Returns:
          The new call, which has not run.
        """
        grouped: dict[int | str, dict[tuple[int, ...], Any]] = {}
        for slot, operand in zip(self._slots, operands, strict=True):
            grouped.setdefault(slot.key, {})[slot.path] = operand
        args, kwargs = list(self.args), dict(self.kwargs)
        for key, replacements in grouped.items():
            holder: Any = kwargs if isinstance(key, str) else args
            holder[key] = substitute(holder[key], replacements)
        return Call(self._function, tuple(args), kwargs, self._slots, self._owner)

    def with_arguments(self, **changes: Any) -> Call:
        """Copy this call, with other arguments.

        Args:
          changes: arguments to set, by parameter name.

        Returns:
          The new call, which has not run.
        """
        parameters = self._function.parameters
        passed = parameters.positional[: len(self.args)]
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if name in passed:
                args[passed.index(name)] = value
            else:
                kwargs[name] = value
        slots = parameters.slots(tuple(args), kwargs)
        return Call(self._function, tuple(args), kwargs, slots, self._owner)

    def abstract(self) -> Any:
        """Find what JAX would return on the dense equivalents, without computing it.

        Bad arguments raise what they would raise in JAX.

        Returns:
          A ``jax.ShapeDtypeStruct`` for each of the results.
        """
        operands = self.operands
        stand_ins = {
            i: densify.describe(x) for i, x in enumerate(operands) if table.is_container(x)
        }

        def evaluate(traced: dict[int, Any]) -> Any:
            call = self.with_operands(traced.get(i, x) for i, x in enumerate(operands))
            return self.original(*call.args, **call.kwargs)

        if self.name in SIZE_BLIND and not self._function.entry.is_foreign:
            arrays = {i: x for i, x in enumerate(operands) if _is_plain_array(x)} | stand_ins
            places = sorted(arrays)
            rest = self.with_operands(... if i in arrays else x for i, x in enumerate(operands))
            try:
                key = self._function, freeze((rest.args, *rest.kwargs.items()))
            except NotStatic:
                return jax.eval_shape(evaluate, stand_ins)
            found = for_any_size(
                key,
                lambda given: evaluate(dict(zip(places, given, strict=True))),
                [arrays[i] for i in places],
            )
            if found is not None:
                return found
        return jax.eval_shape(evaluate, stand_ins)

    def check_dense(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        """Check a dense array that the rule is about to make against the densify limit.

        Args:
          shape: the array's shape.
          dtype: its dtype.

        Raises:
          DensifyError: if it would pass the limit.
        """
        policy.check_limit(self, self.operands, jax.ShapeDtypeStruct(shape, dtype))

    def error(self, reason: str, kind: type[Exception] = DispatchError) -> Exception:
        """Make an exception whose message names the function and the operands' types.

        Args:
          reason: what is wrong, and the remedy.
          kind: the exception's class.

        Returns:
          The exception, for the rule to raise.
        """
        return kind(with_origin(f"{self}: {reason}"))

    def __repr__(self) -> str:
        names = [type(x).__name__ if table.is_container(x) else "Dense" for x in self.operands]
        shown = names if len(names) <= 6 else [*dict.fromkeys(names), "..."]
        return f"{self._function.label}({', '.join(shown)})"
