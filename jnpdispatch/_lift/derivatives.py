"""``custom_jvp`` and ``custom_vjp`` calls, rebuilt on the containers' leaves.

Their rules are private, but ``jax.jvp`` or ``jax.vjp`` of the step traces them, and that program is
lifted in turn. A derivative has the structure of its value. So a result stays a container only if
the rule cannot reach outside that structure, since what lay outside would be dropped.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.custom_derivatives import SymbolicZero

from .. import extend
from .._dispatch.table import kind_of
from .._errors import origin
from .._jaxpr import Program, live_equations, within
from ..containers.block import BlockMatrix
from . import primitives
from .densify import as_call, densified
from .pending import Pending, dense, is_constant, is_zero
from .step import Step, is_under_transform, setting
from .structure import common_form, conformed, forms_of, is_ours, outline, portable, zeros_of
from .tracing import Parted, trace


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.inexact))


def _indices(x: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(x) if not _is_inexact(leaf)]


def _is_aligned(x: Any, y: Any) -> bool:
    """Whether two containers are known to store the same elements in the same places."""
    return (
        is_ours(x)
        and outline(x) == outline(y)
        and all(mine is theirs for mine, theirs in zip(_indices(x), _indices(y), strict=True))
    )


def _rebuilt(like: Any, leaves: Iterable[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _with_tangents(x: Any, tangents: Sequence[Any]) -> Any:
    """The tangent of a dense array or of one of our containers, from those of its leaves."""
    pairs = zip(jax.tree.leaves(x), tangents, strict=True)
    return _rebuilt(x, [_instantiated(t) if _is_inexact(leaf) else leaf for leaf, t in pairs])


def _instantiated(tangent: Any) -> Any:
    if not isinstance(tangent, SymbolicZero):
        return tangent
    return (numpy if tangent.dtype == jax.dtypes.float0 else jnp).zeros(
        tangent.shape, tangent.dtype
    )


def _no_tangent(leaf: Any) -> Any:
    return numpy.zeros(jnp.shape(leaf), jax.dtypes.float0)


class _Call:
    """A step as a function of leaves. Constants stay out of those, and so stay known."""

    def __init__(self, step: Step, operands: Sequence[Any], program: Program) -> None:
        self.step, self._program = step, program
        self._constants = {i: x for i, x in enumerate(operands) if is_constant(x)}
        self._leaves: list[Any] = []
        self._parts: dict[int, tuple[Any, list[int]]] = {}
        seen: dict[int, int] = {}  # arrays that share their indices must be seen to
        for i, x in enumerate(operands):
            if i not in self._constants:
                leaves, structure = jax.tree.flatten(portable(step, x))
                self._parts[i] = structure, []
                for leaf in leaves:
                    if _is_inexact(leaf) or id(leaf) not in seen:
                        seen[id(leaf)] = len(self._leaves)
                        self._leaves.append(leaf)
                    self._parts[i][1].append(seen[id(leaf)])
        self.count = len(self._leaves)
        self.forms: list[Any] | None = None  # the results', once JAX has seen them
        self._forwarded: dict[int, int] = {}

    def operands(self, leaves: Sequence[Any]) -> list[Any]:
        found = {i: tree.unflatten(leaves[j] for j in at) for i, (tree, at) in self._parts.items()}
        return [x for _, x in sorted((found | self._constants).items())]

    def places(self, flags: Sequence[bool]) -> dict[int, list[int]]:
        """The leaves of each operand that has a flagged one."""
        return {i: at for i, (_, at) in self._parts.items() if any(flags[j] for j in at)}

    def on(self, operands: Sequence[Any], chosen: dict[int, Any]) -> list[Any]:
        return self.step.bind(*(jnp.asarray(chosen.get(i, x)) for i, x in enumerate(operands)))

    def primal(self, *leaves: Any) -> list[Any]:
        results = self.step.call(self._program, *self.operands(leaves))
        results = list(map(self.kept, results))
        return self.flat(self.fitted(results, self.forms or results), leaves)

    def kept(self, x: Any) -> Any:
        """A view's or a lazy array's elements share their leaves, and their derivatives do not."""
        if isinstance(x, BlockMatrix):
            return x.map(self.kept)
        kind = kind_of(type(x))
        is_lazy = kind is not None and kind.layer == "lazy"
        return densified(self.step, [x])[0] if is_lazy else portable(self.step, x)

    def fitted(self, values: Sequence[Any], forms: Sequence[Any]) -> list[Any]:
        found = [conformed(self.step, x, form) for x, form in zip(values, forms, strict=True)]
        if any(x is None for x in found):
            raise self.refusal()
        return found

    def refusal(self) -> Exception:
        with setting(origin, self.step):
            return as_call(list(filter(extend.is_container, self.forms or ()))).error(
                "a custom derivative may reach outside the structure of its result, which jit or "
                "a loop has already fixed. Call np.to_dense on the argument, or differentiate "
                "inside the jit or the loop."
            )

    def flat(self, results: list[Any], given: Sequence[Any]) -> list[Any]:
        leaves = jax.tree.leaves(results)
        places = {id(x): j for j, x in enumerate(given)}
        indices = {id(x) for y in results if extend.is_container(y) for x in _indices(y)}
        forwarded = {
            i: places[id(x)] for i, x in enumerate(leaves) if id(x) in places.keys() & indices
        }
        if self.forms is None:
            self.forms, self._forwarded = jax.eval_shape(lambda: results), forwarded
        elif not self._forwarded.items() <= forwarded.items():
            raise self.refusal()
        return leaves

    def through(self, function: Callable[..., Any]) -> list[Any]:
        """The results, with the operands' own index arrays where those were passed through."""
        given, self._leaves = self._leaves, []  # JAX keeps the rules, which must hold no tracer
        leaves = function(*given)
        shared = {i: given[j] for i, j in self._forwarded.items()}
        return list(_rebuilt(self.forms, (shared.get(i, x) for i, x in enumerate(leaves))))


def _tangent_of(step: Step, x: Any, tangents: Sequence[Any]) -> Any:
    if is_ours(x) or not extend.is_container(x):
        return _with_tangents(x, tangents)
    along = _rebuilt(x, map(_instantiated, tangents))
    return jax.jvp(lambda x: densified(step, [x])[0], (x,), (along,))[1]


def _form_with_tangent(step: Step, x: Any, tangent: Any, aval: Any) -> Any:
    if not (is_ours(x) and _is_inexact(aval.dtype)):
        return x if is_ours(x) else common_form([], aval)
    if is_zero(tangent) or _is_aligned(x, tangent):
        return x
    if _indices(x) or isinstance(tangent, Pending):
        return common_form([], aval)
    return common_form(forms_of(step, lambda: [x, tangent]), aval)


def custom_jvp(step: Step, program: Program, operands: Sequence[Any]) -> Any:
    if not is_under_transform():
        return step.call(program, *operands)
    call = _Call(step, operands, program)

    def differentiate(operands: list[Any], tangents: dict[int, Any]) -> Any:
        chosen = {i: operands[i] for i in tangents}
        return jax.jvp(lambda chosen: call.on(operands, chosen), (chosen,), (tangents,))

    def rule(leaves: Sequence[Any], tangents: Sequence[Any]) -> Any:
        operands = call.operands(leaves)
        places = call.places([not isinstance(t, SymbolicZero) for t in tangents])
        moved = {
            i: _tangent_of(step, operands[i], [tangents[j] for j in at]) for i, at in places.items()
        }
        results, derivatives = step.lifted(differentiate, operands, moved)
        forms = call.forms or [
            _form_with_tangent(step, *triple)
            for triple in zip(results, derivatives, step.avals, strict=True)
        ]
        results = call.fitted(results, forms)
        found = [
            leaf
            for x, tangent in zip(results, derivatives, strict=True)
            for leaf in _tangent_leaves(call, x, tangent)
        ]
        return call.flat(results, leaves), found

    function = jax.custom_jvp(call.primal)
    function.defjvp(rule, symbolic_zeros=True)
    return call.through(function)


def _tangent_leaves(call: _Call, x: Any, tangent: Any) -> list[Any]:
    leaves = jax.tree.leaves(x)
    if not any(map(_is_inexact, leaves)):
        return list(map(_no_tangent, leaves))
    fitted = zeros_of(x) if is_zero(tangent) else call.fitted([tangent], [x])[0]
    if extend.is_container(x) and not (is_zero(tangent) or _is_aligned(x, fitted)):
        raise call.refusal()
    return [t if _is_inexact(t) else _no_tangent(t) for t in jax.tree.leaves(fitted)]


def _pulled_back(pullback: Any, cotangents: Sequence[Any]) -> Any:
    """A constant among the residuals is NumPy's by now, and the user's rule expects JAX's."""
    return jax.tree.map(jnp.asarray, pullback)(cotangents)


def _is_local(step: Step, pullback: Any, results: Sequence[Any]) -> bool:
    """Whether the backward rule takes each element by itself."""
    jaxpr = trace(_pulled_back, pullback, results).program.jaxpr
    return all(
        x.primitive.name in ("jit", "custom_jvp_call", "broadcast_in_dim", *primitives.ELEMENTWISE)
        for equation, _ in live_equations(jaxpr, keeps_effects=True)
        for x in within(equation)
    )


def _cotangent_leaves(step: Step, x: Any, cotangent: Any) -> list[Any]:
    """Those of any container, by pairing it with the dense array's cotangent."""
    if not extend.is_container(x):
        return dense(step, [cotangent])
    parted, leaves = Parted(x), jax.tree.leaves(x)

    def paired(floats: list[Any]) -> Any:
        total = step.lifted(lambda x, y: jnp.sum(x * y), parted.filled(floats), cotangent)
        return dense(step, [total])[0]

    total, pullback = jax.vjp(paired, parted.take(_is_inexact))
    found = iter(*pullback(jnp.ones_like(total)))
    return [next(found) if _is_inexact(leaf) else None for leaf in leaves]


def custom_vjp(step: Step, program: Program, operands: Sequence[Any]) -> Any:
    if not is_under_transform():
        return step.call(program, *operands)
    call = _Call(step, operands, program)
    inexact = [i for i, aval in enumerate(step.avals) if _is_inexact(aval.dtype)]

    def differentiate(operands: list[Any], numbers: list[int]) -> Any:
        def run(chosen: dict[int, Any]) -> Any:
            results = call.on(operands, chosen)
            return [results[i] for i in inexact], results

        return jax.vjp(run, {i: operands[i] for i in numbers}, has_aux=True)[1:]

    def forward(*marked: Any) -> Any:
        leaves = [x.value for x in marked]
        operands = call.operands(leaves)
        numbers = list(call.places([x.perturbed and _is_inexact(x.value) for x in marked]))
        pullback, results = step.lifted(differentiate, operands, numbers)
        pullback = jax.tree.map(lambda x: portable(step, x), pullback, is_leaf=extend.is_container)
        results = call.fitted(results, call.forms) if call.forms else list(map(call.kept, results))
        floats, chosen = [results[i] for i in inexact], {i: operands[i] for i in numbers}
        if any(map(extend.is_container, floats)) and not (
            all(_is_aligned(floats[0], x) for x in (*floats, *chosen.values()))
            and _is_local(step, pullback, floats)
        ):
            if call.forms:
                raise call.refusal()
            results = [densified(step, [x])[0] for x in results]
        # The cotangents need the results' indices, but not their values.
        patterns = {i: x for i, x in enumerate(results) if extend.is_container(x)}
        containers = {i: x if extend.is_container(x) else None for i, x in chosen.items()}
        return call.flat(results, leaves), (pullback, containers, patterns)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        pullback, containers, patterns = residuals
        rest = iter(cotangents)
        grouped = [[next(rest) for _ in jax.tree.leaves(form)] for form in call.forms or ()]
        given = [
            _with_tangents(patterns[i], grouped[i]) if i in patterns else _instantiated(*grouped[i])
            for i in inexact
        ]
        (found,) = step.lifted(_pulled_back, pullback, given)
        results: dict[int, Any] = {}
        for i, at in call.places([True] * call.count).items():
            if i in found:
                results.update(
                    zip(at, _cotangent_leaves(step, containers[i], found[i]), strict=True)
                )
        return tuple(map(results.get, range(call.count)))

    function = jax.custom_vjp(call.primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return call.through(function)
