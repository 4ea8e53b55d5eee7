"""Running a rule: on the host while the call is new, and as a compiled program after that."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jnpdispatch import extend
from jnpdispatch.extend import Call

from ..array import SparseArray, is_sparse
from ..kernels import host, tiers
from ..pattern import Pattern
from ..plan import memo

Rule = Callable[[Call], Any]
Plan = TypeVar("Plan")

rule = functools.partial(extend.rule, SparseArray)


def _weight(x: Any) -> int:
    return x._state.pattern.weight if isinstance(x, SparseArray) else 0


def _outline(x: Any) -> Any:
    """What a program would be specialised to, found without a layout or a hash."""
    if isinstance(x, SparseArray):
        pattern, leaf, is_transposed = x._state
        return pattern.serial, is_transposed, tiers.outline(leaf)
    return getattr(x, "shape", None), getattr(x, "dtype", type(x))


def placement(call: Call) -> host.Placement | None:
    """Where the results go, if the host can answer this call."""
    if host.is_running():
        return host.Placement(host.committed_device())
    operands = [
        x for x, role in zip(call.operands, call.roles, strict=True) if not _is_static(x, role)
    ]
    leaves = [x._state.leaf for x in operands if is_sparse(x)]
    return tiers.placement(leaves, [x for x in operands if not is_sparse(x)])


def _is_static(operand: Any, role: Any) -> bool:
    return role is extend.INDEX and isinstance(operand, list | tuple)


def on_host(where: host.Placement | None, kernel: Callable[[], Any]) -> Any:
    with host.running(where):
        return jax.tree.map(host.as_result, kernel(), is_leaf=extend.is_container)


def planned(
    plan: Callable[[Call], Plan],
    kernel: Callable[[Call, Plan], Any],
    trace_scalars: bool = False,
    calls_on_host: Callable[[Pattern], int] = tiers.calls_on_host,
) -> Rule:
    """A rule in two steps. The first may pass the call on with ``NotImplemented``.

    Args:
      plan: looks only at patterns, shapes and static arguments. Its result is kept for later calls.
      kernel: does the work on values.
      trace_scalars: as for ``extend.compiled``. The plan must then not look at scalar operands.
      calls_on_host: how often a call runs on the host before it is compiled.
    """

    def finish(call: Call, made: Plan) -> Any:
        return NotImplemented if made is NotImplemented else kernel(call, made)

    def whole(call: Call) -> Any:
        return finish(call, plan(call))

    def while_new(call: Call, static: Hashable) -> Any:
        operands = call.operands
        if host.is_running():  # a step of another rule, which alone is counted and compiled
            return on_host(placement(call), lambda: whole(call))
        for first in operands:
            if isinstance(first, SparseArray):
                break
        pattern = first._state.pattern
        visits = memo.visits(pattern, (static, *map(_outline, operands)))
        if visits.count >= calls_on_host(pattern):
            visits.plan = None
        elif where := placement(call):
            settings = extend.get_options(), jax.config.read("jax_enable_x64")
            with host.running(where):
                made = memo.recall(pattern, visits, lambda: plan(call), settings)
            return on_host(where, lambda: finish(call, made))
        return None

    compiled = extend.compiled(
        whole, trace_scalars=trace_scalars, weight=_weight, shortcut=while_new
    )

    def run(call: Call) -> Any:
        if extend.INDEX in call.roles:
            call = call.with_operands(map(_index_on_host, call.operands, call.roles))
        return compiled(call)

    run.__name__ = kernel.__name__.lstrip("_")
    return run


def composite(steps: Rule, calls_on_host: Callable[[Pattern], int] = tiers.calls_on_host) -> Rule:
    """A rule that calls other functions, or interleaves its plans and kernels."""

    @functools.wraps(steps)
    def kernel(call: Call, _: None) -> Any:
        return steps(call)

    return planned(lambda _: None, kernel, calls_on_host=calls_on_host)


def _index_on_host(operand: Any, role: Any) -> Any:
    """A concrete index as NumPy data, so that it can shape a pattern."""
    is_concrete = isinstance(operand, jax.Array) and not isinstance(operand, jax.core.Tracer)
    return host.fetched(operand) if role is extend.INDEX and is_concrete else operand
