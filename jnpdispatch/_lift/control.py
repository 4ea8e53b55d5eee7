"""Branches, loops and other steps that hold a program, rebuilt around a replay of it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import extend
from ..containers.sparse.jacobian.programs import scan_counts, shapes_of
from . import derivatives
from .densify import densified
from .pending import Pending, dense, force, is_constant, known
from .step import Rule, Step, varied, varying_axes
from .structure import common_form, conformed, forms_of, is_ours, outline, portable

Body = Callable[..., list[Any]]


def _call(step: Step, *operands: Any, jaxpr: Any = None, call_jaxpr: Any = None, **_: Any) -> Any:
    return step.call(call_jaxpr if jaxpr is None else jaxpr, *operands)


def _checkpoint(
    step: Step, *operands: Any, jaxpr: Any, prevent_cse: Any, differentiated: bool, policy: Any
) -> Any:
    def run() -> list[Any]:
        return [portable(step, x) for x in step.call(jaxpr, *operands)]

    return jax.checkpoint(run, prevent_cse=prevent_cse is not False, policy=policy)()


def _in_forms(step: Step, values: Sequence[Any], forms: Sequence[Any]) -> list[Any]:
    triples = zip(values, forms, step.avals, strict=False)
    return [varied(conformed(step, x, form), varying_axes(aval)) for x, form, aval in triples]


def _cond(
    step: Step, index: Any, *operands: Any, branches: Any, branches_platforms: Any = None
) -> Any:
    if branches_platforms is not None:  # no container reaches the kernel language
        kept = [platforms != ("mosaic",) for platforms in branches_platforms]
        branches = list(itertools.compress(branches, kept))
        branches_platforms = list(itertools.compress(branches_platforms, kept))
        if branches_platforms == [None]:
            return step.call(branches[0], *operands)
    elif is_constant(index):
        return step.call(branches[known(index).clip(0, len(branches) - 1)], *operands)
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


def _while(
    step: Step,
    *operands: Any,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> Any:
    count = cond_nconsts + body_nconsts
    fixed, init = list(map(_outside_loop, operands[:count])), operands[count:]

    def goes_on(carry: list[Any]) -> Any:
        return dense(step, step.call(cond_jaxpr, *fixed[:cond_nconsts], *carry))[0]

    def body(carry: list[Any]) -> list[Any]:
        return step.call(body_jaxpr, *fixed[cond_nconsts:], *carry)

    forms = _carry_forms(step, body, init)
    return lax.while_loop(
        goes_on, lambda carry: _in_forms(step, body(carry), forms), _in_forms(step, init, forms)
    )


def _is_batch(x: Any) -> bool:
    """Whether ``scan`` can take it apart itself."""
    return not extend.is_container(x) or (is_ours(x) and bool(getattr(x, "_batch", ())))


def _scan(
    step: Step,
    *operands: Any,
    jaxpr: Any,
    length: int,
    reverse: bool,
    unroll: int,
    num_consts: Any = None,
    num_carry: Any = None,
    ft_in: Any = None,
    ft_out: Any = None,
) -> Any:
    first, count = scan_counts(step.equation)
    outer, inner = step.equation, jaxpr.jaxpr
    mapped = [(length, *shape) for shape in shapes_of(inner.invars)[first + count :]]
    stacked = [(length, *shape) for shape in shapes_of(inner.outvars)[count:]]
    if (mapped, stacked) != (
        shapes_of(outer.invars)[first + count :],
        shapes_of(outer.outvars)[count:],
    ):
        return NotImplemented
    fixed, init = list(map(_outside_loop, operands[:first])), operands[first:][:count]
    xs = list(map(force, operands[first + count :]))
    batches = [x if _is_batch(x) else jnp.arange(length) for x in xs]

    def body(carry: list[Any], items: list[Any]) -> list[Any]:
        rows = [
            item if _is_batch(x) else step.lifted(lambda x, i: x[i], x, item)
            for x, item in zip(xs, items, strict=True)
        ]
        return step.call(jaxpr, *fixed, *carry, *rows)

    def one_step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(carry, items)
        ys = [y if is_ours(y) else densified(step, [force(y)])[0] for y in results[count:]]
        return _in_forms(step, results[:count], forms), ys

    item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
    forms = _carry_forms(step, body, init, item)
    carry, ys = lax.scan(one_step, _in_forms(step, init, forms), batches, length, reverse, unroll)
    return [*carry, *ys]


def _linear_solve(step: Step, *operands: Any, const_lengths: Any, jaxprs: Any) -> Any:
    ends = itertools.accumulate(const_lengths, initial=0)
    fixed = {
        name: list(map(_outside_loop, operands[start:stop]))
        for name, (start, stop) in zip(jaxprs._fields, itertools.pairwise(ends), strict=True)
    }
    b = dense(step, operands[sum(const_lengths) :])

    def run(name: str, x: list[Any]) -> list[Any]:
        return dense(step, step.call(getattr(jaxprs, name), *fixed[name], *x))

    def solve(name: str, _: Any, x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(name, x)
        return results[: len(b)], results[len(b) :]

    is_transposable = jaxprs.transpose_solve is not None
    x, aux = lax.custom_linear_solve(
        functools.partial(run, "matvec"),
        b,
        functools.partial(solve, "solve"),
        functools.partial(solve, "transpose_solve") if is_transposable else None,
        symmetric=jaxprs.vecmat is jaxprs.matvec,
        has_aux=True,
    )
    return [*x, *aux]


CALLS = ("jit", "pjit", "closed_call", "eval_jaxpr")
RULES: dict[str, Rule] = {
    **dict.fromkeys(CALLS, _call),
    **dict.fromkeys(["checkpoint", "remat2"], _checkpoint),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
    "custom_jvp_call": derivatives.custom_jvp,
    "custom_vjp_call": derivatives.custom_vjp,
}
