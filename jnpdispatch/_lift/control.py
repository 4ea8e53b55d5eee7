"""Branches, loops and other steps that hold a program, rebuilt around a replay of it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import extend
from .._jaxpr import Called, Cond, LinearSolve, Scan, While, opened, shapes_of
from . import derivatives
from .densify import densified
from .pending import Pending, dense, force, is_constant, known
from .step import Step, varied, varying_axes
from .structure import common_form, conformed, forms_of, is_ours, outline, portable

Body = Callable[..., list[Any]]


def rebuilt(step: Step, inner: object) -> Any:
    """The results of a step that holds programs, as ``_jaxpr.nested`` has unpacked it."""
    match inner:
        case Called() if step.name in ("checkpoint", "remat2"):
            return _checkpoint(step, inner)
        case Called() if step.name == "custom_jvp_call":
            return derivatives.custom_jvp(step, inner.program, inner.operands)
        case Called() if step.name == "custom_vjp_call":
            return derivatives.custom_vjp(step, inner.program, inner.operands)
        case Called():
            return step.call(inner.program, *inner.operands)
        case Cond():
            return _cond(step, inner)
        case While():
            return _while(step, inner)
        case Scan():
            return _scan(step, inner)
        case LinearSolve():
            return _linear_solve(step, inner)
    return NotImplemented


def _checkpoint(step: Step, call: Called[Any]) -> Any:
    def run() -> list[Any]:
        return [portable(step, x) for x in step.call(call.program, *call.operands)]

    prevent_cse = step.params["prevent_cse"] is not False
    return jax.checkpoint(run, prevent_cse=prevent_cse, policy=step.params["policy"])()


def _in_forms(step: Step, values: Sequence[Any], forms: Sequence[Any]) -> list[Any]:
    triples = zip(values, forms, step.avals, strict=False)
    return [varied(conformed(step, x, form), varying_axes(aval)) for x, form, aval in triples]


def _cond(step: Step, cond: Cond[Any]) -> Any:
    index, operands, branches = cond.index, cond.operands, cond.branches
    branches_platforms = step.params.get("branches_platforms")
    if branches_platforms is not None:  # no container reaches the kernel language
        kept = [platforms != ("mosaic",) for platforms in branches_platforms]
        branches = list(itertools.compress(branches, kept))
        branches_platforms = list(itertools.compress(branches_platforms, kept))
        if branches_platforms == [None]:
            return step.call(branches[0], *operands)
    elif is_constant(index):
        return step.call(branches[int(known(index).clip(0, len(branches) - 1))], *operands)
    bodies = [functools.partial(step.call, branch, *operands) for branch in branches]
    found = zip(*(forms_of(step, body) for body in bodies), strict=True)
    forms = list(map(common_form, found, step.avals))
    runs = [lambda body=body: _in_forms(step, body(), forms) for body in bodies]
    if branches_platforms is None:
        return lax.switch(*dense(step, [index]), runs)
    pairs = zip(branches_platforms, runs, strict=True)
    return lax.platform_dependent(
        **{name: run for platforms, run in pairs for name in platforms or ["default"]}
    )


def _outside_loop(x: Any) -> Any:
    """What would be computed again at each step is computed once, unless that costs structure."""
    is_costly = isinstance(x, Pending) and x.core == x.shape
    return force(x) if is_costly and not (x.is_constant or x.has_match) else x


def _carry_forms(step: Step, body: Body, init: Sequence[Any], *forms_of_rest: Any) -> list[Any]:
    """Forms that the carry keeps from step to step. A pattern may grow once, and is then dense."""
    avals = step.avals[: len(init)]
    plain = [common_form([], aval) for aval in avals]
    starts = forms_of(step, lambda: init)
    forms = [p if f is None and p.ndim < 2 else f for f, p in zip(starts, plain, strict=True)]
    grown: set[int] = set()

    def one_step(carry: list[Any], *rest: Any) -> list[Any]:
        given = [x if y is None else y for x, y in zip(init, carry, strict=True)]
        return body(given, *rest)[: len(init)]

    while not all(isinstance(form, jax.ShapeDtypeStruct) for form in forms):
        before, found = list(forms), forms_of(step, one_step, forms, *forms_of_rest)
        for i, pair in enumerate(zip(before, found, strict=True)):
            wider = common_form(pair, avals[i])
            if outline(wider) != outline(before[i]):
                forms[i] = plain[i] if i in grown else wider
                grown |= set() if before[i] is None else {i}
        if all(new is old for new, old in zip(forms, before, strict=True)):
            break
    return forms


def _where_running(is_running: jax.Array, new: list[Any], old: list[Any]) -> list[jax.Array]:
    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return lax.select(
            lax.broadcast_in_dim(is_running, new.shape, range(is_running.ndim)), new, old
        )

    return list(map(choose, new, old))


def _while(step: Step, loop: While[Any]) -> Any:
    tested, fixed = (list(map(_outside_loop, xs)) for xs in (loop.tested, loop.fixed))
    init, is_batched = loop.carry, shapes_of(opened(loop.test).outvars) != [()]

    def test(carry: list[Any]) -> Any:
        return dense(step, step.call(loop.test, *tested, *carry))[0]

    def goes_on(carry: list[Any]) -> Any:
        return jnp.any(test(carry)) if is_batched else test(carry)

    def body(carry: list[Any]) -> list[Any]:
        new = step.call(loop.body, *fixed, *carry)
        return step.lifted(_where_running, test(carry), new, carry) if is_batched else new

    forms = _carry_forms(step, body, init)
    return lax.while_loop(
        goes_on, lambda carry: _in_forms(step, body(carry), forms), _in_forms(step, init, forms)
    )


def _is_batch(x: Any) -> bool:
    """Whether ``scan`` can take it apart itself."""
    return not extend.is_container(x) or (is_ours(x) and bool(getattr(x, "_batch", ())))


def _scan(step: Step, loop: Scan[Any]) -> Any:
    fixed, init, count = list(map(_outside_loop, loop.fixed)), loop.carry, len(loop.carry)
    xs, length = list(map(force, loop.xs)), loop.length
    batches = [x if _is_batch(x) else jnp.arange(length) for x in xs]

    def body(carry: list[Any], items: list[Any]) -> list[Any]:
        rows = [
            item if _is_batch(x) else step.lifted(lambda x, i: x[i], x, item)
            for x, item in zip(xs, items, strict=True)
        ]
        return step.call(loop.body, *fixed, *carry, *rows)

    def one_step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(carry, items)
        ys = [y if is_ours(y) else densified(step, [force(y)])[0] for y in results[count:]]
        return _in_forms(step, results[:count], forms), ys

    item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
    forms = _carry_forms(step, body, init, item)
    start, unroll = _in_forms(step, init, forms), step.params["unroll"]
    carry, ys = lax.scan(one_step, start, batches, length, loop.reverse, unroll)
    return [*carry, *ys]


def _linear_solve(step: Step, system: LinearSolve[Any]) -> Any:
    fixed = {name: list(map(_outside_loop, xs)) for name, xs in system.fixed.items()}
    programs, b = system.programs, dense(step, system.b)

    def run(name: str, x: list[Any]) -> list[Any]:
        return dense(step, step.call(programs[name], *fixed[name], *x))

    def solve(name: str, _: Any, x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(name, x)
        return results[: len(b)], results[len(b) :]

    is_transposable = "transpose_solve" in programs
    x, aux = lax.custom_linear_solve(
        functools.partial(run, "matvec"),
        b,
        functools.partial(solve, "solve"),
        functools.partial(solve, "transpose_solve") if is_transposable else None,
        symmetric=programs.get("vecmat") is programs["matvec"],
        has_aux=True,
    )
    return [*x, *aux]
