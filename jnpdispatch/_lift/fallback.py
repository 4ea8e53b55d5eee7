"""The last step of dispatch before a container is made dense: running the function lifted.

``np.einsum("ij,j", W, x)`` is, to JAX, one ``dot_general``. So a type with no rule for ``einsum``
still keeps its structure if it has one for ``matmul``. The attempt is given up, and the call passed
on, at the first step that would make any container dense.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy

from .. import _jaxpr, _samples, extend
from .._catalog import Family, Role, Trait
from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.definition import Definition
from .._dispatch.keys import NotStatic, freeze
from .._errors import DispatchError
from . import primitives, reuse, rules
from .densify import Declined, keeping_structure
from .flow import reach
from .step import setting
from .tracing import Parted, Traced, is_lifted, trace
from .transform import replay_whole

# What a replay calls for each primitive. Any one of several functions will do.
_CALLED_FOR = {
    name: functions.split() for name, functions in (primitives.FUNCTIONS | rules.FUNCTIONS).items()
}
# Lifting these would lead straight back to them. A product, though, can be arranged in many ways.
_BASIC = {name for names in _CALLED_FOR.values() for name in names} - {"matmul", "einsum"}
_DO_NOT_READ_VALUES = (Family.CREATION, Family.FILE, Family.RANDOM, Family.UTILITY)

# A loop is slow to try. A custom derivative may need the dense form after the call has returned.
_NOT_TRIED = ("while", "scan", "custom_linear_solve", "custom_jvp_call", "custom_vjp_call")
_CALLS_UNCOMPILED = 32  # together they take about as long as compiling one function's few steps
_MOST_STEPS = 200  # beyond these, it is a loop that JAX has unrolled

# For a wrapper, lifting may only respell a product or a move. Its mean, say, need not be its sum
# over its size, nor its roll a join of two slices.
_RESPELT_FAMILIES = (Family.CONTRACTION, Family.REARRANGEMENT)
_RESPELLING = frozenset(
    """dot_general mul conj reduce_sum convert_element_type pvary
    transpose reshape squeeze broadcast_in_dim rev concatenate stack""".split()  # noqa: SIM905
)
# After these, the data is usually a dense array.
_USUALLY_DENSE = ("dot_general", *rules.REDUCTIONS)

# The calls that are being lifted, by function and operand types. Meeting one again is a circle.
_under_way = contextvars.ContextVar[frozenset[Hashable]]("under_way", default=frozenset())


class _Refused(Declined):
    """A step has raised ``DispatchError``, whose text this has."""


def applies(function: Definition, kind: table.Kind) -> bool:
    """Whether lifting is ever tried for a function, on a type that is declared so."""
    entry, layer = function.entry, kind.layer
    if layer == "collection" and kind.materialize is None:
        return False  # it does not stand for one array
    if entry.is_foreign and entry.family is Family.UNCLASSIFIED:
        return False  # with no family, its author has not promised that it is pure
    if layer == "wrapper" and entry.family not in _RESPELT_FAMILIES:
        return False
    if entry.operands and all(operand.role is Role.INDEX for operand in entry.operands):
        return False  # its results are indices, which JAX takes only as plain arrays
    is_basic = entry.name in _BASIC and not entry.is_foreign
    return not (is_basic or entry.family in _DO_NOT_READ_VALUES or Trait.METADATA in entry.traits)


def _size(x: Any) -> int:
    return math.prod(getattr(x, "shape", ()))


def _is_worth_trying(program: _jaxpr.Program) -> bool:
    names = [equation.primitive.name for equation in _jaxpr.within(*program.eqns)]
    return len(names) <= _MOST_STEPS and not any(name in _NOT_TRIED for name in names)


def _check_program(call: Call, traced: Traced) -> None:
    """Decline what can be seen, before anything is computed, to be unsafe or no gain."""
    jaxpr = _jaxpr.opened(traced.program)
    if not _is_worth_trying(jaxpr):
        raise Declined("it has a loop or a custom derivative")
    reached = reach(traced.program, [True] * len(traced.operands))
    if any(extend.find_wrapper(x) is not None for x in traced.operands):
        names = {step.primitive.name for step in reached.steps}
        if call.family not in _RESPELT_FAMILIES or not names <= _RESPELLING:
            raise Declined("its steps could mean something else to a wrapper")
    arguments, results = _jaxpr.types_of(jaxpr.invars), _jaxpr.types_of(jaxpr.outvars)
    for result, is_reached in zip(results, reached.results, strict=True):
        if not is_reached and _size(result) >= min(map(_size, arguments)):
            raise Declined("its result is as large as the dense form")
    # XLA would fuse such a value away, but a replay step by step must hold it.
    largest = max(map(_size, (*arguments, *results, *filter(reuse.is_array, call.operands))))
    for step in reached.steps:
        if any(_size(x) > largest for x in _jaxpr.types_of(step.outvars)):
            raise Declined(f"its step {step.primitive.name} is larger than the dense form")


def _lifted(call: Call) -> Any:
    """The result of a call, from the rules for its steps."""

    def original(arguments: Any) -> Any:
        args, kwargs = arguments
        return call.original(*args, **kwargs)

    try:
        traced = trace(original, (call.args, call.kwargs))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        # If the arguments are bad, the call on the dense form says so in JAX's own words.
        raise Declined("JAX cannot trace it with these arguments") from error
    _check_program(call, traced)
    return traced.rebuild(replay_whole(traced.program, traced.operands))


class _Parts(NamedTuple):
    """A call as its arrays and containers, and a key for all the rest."""

    key: Hashable
    values: list[Any]
    joined: Callable[[Sequence[Any]], Call]


def _parts(call: Call) -> _Parts:
    function, slots, owner = call._function, call._slots, call._owner
    arguments = Parted((call.args, call.kwargs), extend.is_container)
    values = arguments.take(lambda x: extend.is_container(x) or reuse.is_array(x))
    try:
        have_shapes = all(is_lifted(x) for x in values if extend.is_container(x))
    except DispatchError:
        have_shapes = False
    if not have_shapes:
        raise Declined("an operand has no single shape")
    try:
        static = freeze(arguments.leaves)
    except NotStatic:
        raise Declined("an argument is a function or another object that may change") from None

    def joined(values: Sequence[Any]) -> Call:
        args, kwargs = arguments.filled(values)
        return Call(function, args, kwargs, slots, owner)

    return _Parts((function, arguments.structure, static), values, joined)


def _name_the_call(error: Exception, call: Call) -> None:
    """The user did not call the function that failed, so say which call of theirs led to it."""
    error.args = (f"{call}, in one of its steps: {error}",)


def _attempt(call: Call) -> Any:
    """The call's result, or ``Declined``. An eager loop pays for one failure only once."""
    circle = call._function, *map(type, call.operands)
    if circle in _under_way.get():
        raise Declined("its steps lead back to it")
    key, values, joined = _parts(call)
    digest = None if reuse.sparse_among(values) else reuse.summary(key, values)
    if earlier := table.current.memo.get((_attempt, key, digest)):
        failure, reason = earlier
        raise failure(reason)
    is_outermost = not _under_way.get()
    try:
        with setting(_under_way, _under_way.get() | {circle}), keeping_structure():
            return reuse.repeated(
                key, lambda given: _lifted(joined(given)), values, _CALLS_UNCOMPILED
            )
    except (Declined, DispatchError, jax.errors.JAXTypeError) as error:
        failure = _Refused if isinstance(error, DispatchError) else Declined
        if is_outermost and digest is not None:  # an inner one may fail for where it is
            table.current.remember((_attempt, key, digest), (failure, str(error)))
        raise failure(str(error)) from error
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        _name_the_call(error, call)
        raise


def run(call: Call, refusal: str | None = None) -> Any:
    """The result of a call as it is lifted, or else ``NotImplemented``.

    Args:
      call: one that no rule has answered.
      refusal: for a type that cannot be converted, the error to raise in place of passing it on.
    """
    try:
        return _attempt(call)
    except Declined as declined:
        if refusal is None:
            return NotImplemented
        cause = f" One of its steps failed too: {declined}" if type(declined) is _Refused else ""
        raise call.error(refusal + cause) from None


def explain(call: Call) -> str:
    """Whether lifting would answer a call, found without running it."""
    outcome = "it keeps the structure"

    def attempt(arrays: list[Any]) -> None:
        nonlocal outcome
        try:
            _attempt(call.with_operands(operands.filled(arrays)))
        except Declined as declined:
            outcome = f"it passes the call on, since {declined}"

    operands = Parted(list(call.operands))
    jax.eval_shape(attempt, operands.take(lambda leaf: isinstance(leaf, jax.Array)))
    return outcome


@functools.cache
def needs(function: Definition, layer: str) -> list[list[str]] | None:
    """The functions that lifting calls on the first operand, for typical arguments.

    Each item lists functions of which one is enough. It is None if lifting cannot succeed.
    """
    cases = [case for case in _samples.CASES if case.name == function.entry.name]
    if not cases:
        return None
    case = next((case for case in cases if case.args[0] is _samples.M), cases[0])
    arguments = Parted((case.args, case.kwargs))
    samples = arguments.take(lambda x: isinstance(x, _samples.Sample))
    rng = numpy.random.default_rng(0)

    def original(*arrays: Any) -> Any:
        args, kwargs = arguments.filled(arrays)
        return function.original(*args, **kwargs)

    try:
        program = jax.make_jaxpr(original)(*(sample.draw(rng) for sample in samples))
    except (TypeError, IndexError):  # the size of its result depends on the values
        return None
    if not _is_worth_trying(program):
        return None
    steps = reach(program, [i == 0 for i in range(len(samples))], _USUALLY_DENSE).steps
    names = {step.primitive.name for step in steps}
    allowed = _CALLED_FOR.keys() & _RESPELLING if layer == "wrapper" else _CALLED_FOR.keys()
    return [_CALLED_FOR[name] for name in names] if names <= allowed else None


table.lifting = table.Lifting(applies, run, explain, needs)
