"""One equation of a program: where the user wrote it, and what a rule can do with it."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import functools
import inspect
import os
import site
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.extend.core
from jax.extend.source_info_util import SourceInfo, summarize

from .. import extend
from .._jaxpr import Equation, Program, evaluate, is_understood, opened, types_of

T = TypeVar("T")

# It gets the step, the operands by position and the parameters by keyword, and may decline with
# NotImplemented.
Rule = Callable[..., Any]

_MOST_FRAMES = 200
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_is_on_host = contextvars.ContextVar("is_on_host", default=False)

with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def is_under_transform() -> bool:
    """Whether JAX is tracing. Leaves cannot tell: a container that is no pytree hides tracers."""
    return bool(jax.extend.core.get_opaque_trace_state() != _UNTRACED)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return _OUR_FOLDER, os.path.dirname(jax.__file__), "<frozen", *installed


@functools.cache
def _keywords(rule: Rule) -> frozenset[str]:
    found = inspect.signature(rule).parameters.values()
    return frozenset(p.name for p in found if p.kind is p.KEYWORD_ONLY)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Evaluate constants at once, outside any ``jit`` or ``shard_map``."""
    with extend.probing(), setting(_is_on_host, True):
        yield


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of a ``shard_map`` over which a value of this type differs."""
    return frozenset(
        aval.manual_axis_type.varying if isinstance(aval, jax.core.ShapedArray) else ()
    )


def varied(x: Any, axes: frozenset[Any]) -> Any:
    """Containers and constants are marked as varying only where JAX insists on it."""

    def mark(leaf: Any) -> Any:
        missing = axes - varying_axes(jax.typeof(leaf))
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(mark, x) if axes and not _is_on_host.get() else x


class Step(abc.ABC):
    """An equation of ``program``, which is run by another step or by a line of the user's."""

    def __init__(self, equation: Equation, program: Program, caller: Step | SourceInfo) -> None:
        self.equation, self._caller = equation, caller
        debug_info = opened(program).debug_info
        self._file = debug_info.func_filename or _OUR_FOLDER  # a program may hold tracers
        self.is_understood = is_understood(equation)
        self.name: str = equation.primitive.name
        self.params: dict[str, Any] = equation.params
        self.operand_avals, self.avals = types_of(equation.invars), types_of(equation.outvars)

    @abc.abstractmethod
    def apply(self, operands: Sequence[Any], may_wait: bool = True) -> list[Any]:
        """The results on operands of any kind. Unless ``may_wait``, none is a ``Pending``."""

    @abc.abstractmethod
    def call(self, program: Program, *operands: Any) -> list[Any]:
        """Replay a program that this step holds."""

    @abc.abstractmethod
    def lifted(self, f: Callable[..., Any], *args: Any) -> Any:
        """Trace ``f`` and replay it. Its results may be ``Pending``."""

    def bind(self, *operands: Any) -> list[Any]:
        """The results that JAX gives on plain operands."""
        wanted = map(varying_axes, self.operand_avals)
        return evaluate(self.equation, *map(varied, operands, wanted))

    def follow(self, rule: Rule, operands: Sequence[Any]) -> Any:
        if not self.is_understood:
            return NotImplemented
        names = _keywords(rule)
        return rule(self, *operands, **{k: v for k, v in self.params.items() if k in names})

    def _frames(self) -> Iterator[str]:
        """The lines that led to it, innermost first."""
        # JAX keeps a library function's program, and with it the lines of its first caller.
        if self._file.startswith(_OUR_FOLDER) or not self._file.startswith(_library_folders()):
            yield from _frames_of(self.equation.source_info)
        caller = self._caller
        yield from caller._frames() if isinstance(caller, Step) else _frames_of(caller)

    def __str__(self) -> str:
        own = (x for x in self._frames() if not x.startswith(_library_folders()))
        installed = (x for x in self._frames() if not x.startswith(_OUR_FOLDER))
        return f"the primitive {self.name}, at {next(own, None) or next(installed, 'no line')}"


def _frames_of(source: SourceInfo) -> list[str]:
    return summarize(source, _MOST_FRAMES).splitlines()[::-1]
