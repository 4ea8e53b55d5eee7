"""Following dependence through a loop, whose body is walked a bounded number of times.

A walk of the body gives its *local* relation: which results depend on which of that step's own
operands. The steps are then chained by products of sparse matrices. Where a step's pattern rests on
the loop's counter, as that of ``x[i]`` does, the body is walked under ``vmap``, for many steps at
once. A loop that is too long or too large for this gets all that any number of steps could reach.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import _jaxpr
from jnpdispatch._jaxpr import Equation, Program, Scan, While

from . import relations, rules
from .relations import Relation
from .values import Constant, Value, unite

_MOST_STEPS = 2048  # of a scan whose steps are chained
_MOST_ROUNDS = 64  # in which a carry may spread, before it is treated as dense
_MOST_WALKS = 32  # under vmap
_ELEMENTS_AT_ONCE = 2**22  # in the operands of the steps of one such walk
_LOCAL_PER_ELEMENT = 64  # entries; a fuller local relation is too slow to chain
_LOCAL_ANYWAY = 2**16


class Walker(Protocol):
    read: Callable[[Any], None]
    treated_as_dense: list[str]

    def run(self, program: Program, *operands: Value) -> list[Value]: ...


def _entries(values: Sequence[Value]) -> int:
    return sum(x.depends.nnz for x in values if x.depends is not None)


def _settle(
    walker: Walker, step: Callable[..., list[Value]], carry: list[Value], name: str, steps: float
) -> list[Value]:
    """What the carry may depend on after any number of steps, up to ``steps``."""
    carry, before, rounds = [Value(x.shape, x.depends) for x in carry], -1, 0
    while rounds < steps and before != (before := _entries(carry)):
        if (rounds := rounds + 1) > _MOST_ROUNDS:  # a stencil spreads by one element a round
            walker.treated_as_dense.append(name)
            carry = [
                x if x.depends is None else Value(x.shape, *rules.dense([x], [x.shape]))
                for x in carry
            ]
        carry = list(map(unite, carry, step(*carry)))
    return carry


def follow_while(walker: Walker, loop: While[Value]) -> list[Value] | None:
    step = functools.partial(walker.run, loop.body, *loop.fixed)
    carry = _settle(walker, step, loop.carry, "while", math.inf)
    # An iterative solver stops by the size of the tangent itself.
    return None if _entries(walker.run(loop.test, *loop.tested, *carry)) else carry


def follow_scan(walker: Walker, equation: Equation, loop: Scan[Value]) -> list[Value]:
    shapes = _jaxpr.shapes_of(equation.outvars)[len(loop.carry) :]
    if not loop.length:
        return [*loop.carry, *map(Value, shapes)]
    if loop.length <= _MOST_STEPS and (loop.carry or any(x.constant for x in loop.xs)):
        try:
            return _Chain(walker, equation, loop).results()
        except relations.TooLarge:
            pass
    return _any_step(walker, loop)


def _any_row(x: Value) -> Value:
    labels, size = relations.grouped(x.shape, [0]), x.size // x.shape[0]
    return Value(
        x.shape[1:], None if x.depends is None else relations.merge(x.depends, labels, size)
    )


def _any_step(walker: Walker, loop: Scan[Value]) -> list[Value]:
    """The carry may hold anything that it ever holds, but each step sees only its own row."""
    import scipy.sparse

    run, length = functools.partial(walker.run, loop.body), loop.length
    rows = list(map(_any_row, loop.xs))
    carry = _settle(walker, lambda *c: run(*loop.fixed, *c, *rows), loop.carry, "scan", length)
    given = [*loop.fixed, *carry, *(Value(x.shape) for x in rows)]
    ys = []
    for y in run(*given)[len(carry) :]:
        labels = relations.grouped(shape := (length, *y.shape), [0])
        ys.append(Value(shape, None if y.depends is None else relations.pick(y.depends, labels)))
    for place, x in enumerate(loop.xs, len(loop.fixed) + len(carry)):
        if x.depends is not None and ys:
            alone = [each._replace(depends=None) for each in given]
            alone[place] = Value(x.shape[1:], relations.identity(x.size // length))
            for i, y in enumerate(run(*alone)[len(carry) :]):
                if y.depends is not None:
                    relations.check_size(length * y.depends.nnz)
                    local = scipy.sparse.kron(relations.identity(length), y.depends, "csr")
                    ys[i] = unite(ys[i], Value((), relations.compose(local, x.depends)))
    return [*carry, *ys]


class _Varies(Exception):
    """A rule has asked for a constant that differs from step to step of ``args[0]``."""


class _Chain:
    """The exact dependence of a scan.

    The *state* of a step is its carry and its rows of ``xs``, end to end. A local relation has a
    column for each input of the whole function, which the fixed operands bring in, and then one
    for each element of the state.
    """

    def __init__(self, walker: Walker, equation: Equation, loop: Scan[Value]) -> None:
        self._walker, self._equation, self._loop = walker, equation, loop
        self._count = len(loop.carry)
        self._shapes = [x.shape for x in loop.carry] + [x.shape[1:] for x in loop.xs]
        self._sizes = list(map(math.prod, self._shapes))
        self._starts = list(itertools.accumulate(self._sizes, initial=0))
        given = [*loop.fixed, *loop.carry, *loop.xs]
        self._width = next(x.depends.shape[1] for x in given if x.depends is not None)
        self._columns = self._width + self._starts[-1]
        if self._starts[self._count] > _LOCAL_PER_ELEMENT * self._width:
            raise relations.TooLarge  # so few inputs need few colours anyway
        self._fixed = [x._replace(depends=self._widened(x.depends)) for x in loop.fixed]
        self._active = {i for i, x in enumerate(loop.carry + loop.xs) if x.depends is not None}
        self._counters = self._find_counters()
        self._history = Constant(self._count_through)

    def _widened(self, relation: Relation | None) -> Relation | None:
        return None if relation is None else relations.widened(relation, self._columns)

    def _stand_in(self, like: Constant | None) -> Constant | None:
        def refuse() -> None:
            raise _Varies(self)

        return like and Constant(refuse, is_exact=like.is_exact, is_rounded=like.is_rounded)

    def _constants_after(self, carry: dict[int, Any], rows: Sequence[Any]) -> list[Any]:
        """The constants in the next carry, given those of the state. It evaluates none of them."""
        fixed = [x._replace(depends=None) for x in self._fixed]
        constants = [*map(carry.get, range(self._count)), *rows]
        state = [Value(shape, None, x) for shape, x in zip(self._shapes, constants, strict=True)]
        return [x.constant for x in self._walker.run(self._loop.body, *fixed, *state)]

    def _find_counters(self) -> dict[int, Constant]:
        """The items of the carry that follow from exact constants at every step."""

        def is_counter(x: Constant | None) -> bool:
            return x is not None and x.is_exact and not x.is_rounded

        found: dict[int, Any] = {
            i: x.constant for i, x in enumerate(self._loop.carry) if is_counter(x.constant)
        }
        while found:
            after = self._constants_after(found, [x.constant for x in self._loop.xs])
            if not (lost := [i for i in found if not is_counter(after[i])]):
                break
            found = {i: x for i, x in found.items() if i not in lost}
        return found

    def _count_through(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """The counters' last values, and those before each step."""

        def known(x: Any) -> Constant | None:
            return None if x is None else Constant(lambda: x)

        def step(carry: dict[int, Any], rows: list[Any]) -> Any:
            given = {i: known(x) for i, x in carry.items()}
            after = self._constants_after(given, list(map(known, rows)))
            return {i: after[i].get() for i in carry}, carry

        loop, avals = self._loop, _jaxpr.types_of(self._equation.outvars)
        start = {i: jnp.asarray(x.get(), avals[i].dtype) for i, x in self._counters.items()}
        xs = [x.constant.get() if x.constant and x.constant.is_exact else None for x in loop.xs]
        for x in loop.fixed:  # now, so that none is left holding a tracer
            if x.constant and x.constant.is_exact:
                x.constant.get()
        return lax.scan(step, start, xs, loop.length, loop.reverse)

    def _stacked_constants(self) -> list[Constant | None]:
        """For each item of the state, its values at all the steps."""
        history = self._history.item(1)
        counters = [history.item(i) if i in self._counters else None for i in range(self._count)]
        return [*counters, *(x.constant for x in self._loop.xs)]

    def _local(
        self, body: Program, batch: tuple[int, ...], constants: Sequence[Any]
    ) -> list[Value]:
        """The results of a body whose state has these batch axes. All items share the columns."""
        while True:
            state = []
            for i, (shape, constant) in enumerate(zip(self._shapes, constants, strict=True)):
                depends = None
                if i in self._active:
                    rows = relations.numbered((*batch, self._sizes[i]))
                    own = relations.numbered((self._sizes[i],)) + self._width + self._starts[i]
                    depends = relations.of_pairs(rows, own, (rows.size, self._columns))
                state.append(Value(batch + shape, depends, constant))
            results = self._walker.run(body, *self._fixed, *state)
            reached = {i for i, x in enumerate(results[: self._count]) if x.depends is not None}
            if reached <= self._active:
                break
            self._active |= reached
        own_entries = sum(
            int((x.depends.indices >= self._width).sum()) for x in results if x.depends is not None
        )
        elements = sum(x.size for x in (*state, *results))
        if own_entries > _LOCAL_ANYWAY * math.prod(batch) + _LOCAL_PER_ELEMENT * elements:
            raise relations.TooLarge
        return results

    def _mapped_body(self, steps: int) -> Program:
        def one(fixed: list[Any], state: list[Any]) -> list[Any]:
            return _jaxpr.walk(
                self._loop.body,
                [*fixed, *state],
                lambda equation, operands: _jaxpr.evaluate(equation, *operands),
                keeps_effects=False,
            )

        avals, first = _jaxpr.types_of(self._equation.invars), len(self._fixed)
        shapes = [x.shape for x in self._fixed] + [(steps, *shape) for shape in self._shapes]
        forms = [
            jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)
            for shape, aval in zip(shapes, avals, strict=True)
        ]
        try:
            return jax.make_jaxpr(jax.vmap(one, (None, 0)))(forms[:first], forms[first:])
        except NotImplementedError:  # a primitive, or a callback, has no rule for vmap
            raise relations.TooLarge from None

    def _split(self, results: list[Value], steps: int) -> Callable[[int], tuple[Any, Any]]:
        """For each step, what its results take from the inputs directly, and from the state."""
        whole = relations.stack([x.depends for x in results], [x.size for x in results])
        total = sum(x.size for x in results)
        if whole is None:
            whole = relations.of_pairs(-1, -1, (total, self._columns))
        if steps > 1:
            whole = whole[relations.interleaved([x.size for x in results], steps)]
        direct, through = whole[:, : self._width], whole[:, self._width :]
        if steps == 1:
            return lambda _: (direct, through)
        size = total // steps
        return lambda i: (direct[i * size : (i + 1) * size], through[i * size : (i + 1) * size])

    def _each_step(self, order: range) -> Any:
        """Yield the two parts of each step's local relation."""
        constants = self._stacked_constants()
        try:
            alike = self._local(self._loop.body, (), list(map(self._stand_in, constants)))
        except _Varies as error:
            if error.args[0] is not self:
                raise
        else:
            yield from map(self._split(alike, 1), order)
            return
        self._walker.read(self._equation)  # the mapped body holds copies of its constants
        at_once = _ELEMENTS_AT_ONCE // (self._starts[-1] + 1) + 1
        if len(order) > _MOST_WALKS * at_once:
            raise relations.TooLarge
        for first in range(0, len(order), at_once):
            some = order[first : first + at_once]
            span = slice(min(some), max(some) + 1)
            given = [x and x.item(span) for x in constants]
            local = self._local(self._mapped_body(len(some)), (len(some),), given)
            yield from map(self._split(local, len(some)), (i - span.start for i in some))

    def results(self) -> list[Value]:
        loop, count, carried = self._loop, self._count, self._starts[self._count]
        order = range(loop.length)[:: -1 if loop.reverse else 1]
        carry, rows = self._joined(loop.carry), self._joined(loop.xs)
        rows = rows[relations.interleaved([x.size for x in loop.xs], loop.length)]
        size, ys, entries = self._starts[-1] - carried, [], 0
        for i, (direct, through) in zip(order, self._each_step(order), strict=True):
            state = carry
            if size:
                state = relations.stack([carry, rows[i * size : (i + 1) * size]], [carried, size])
            found = direct + relations.compose(through, state)
            carry = found[:carried]
            ys.append(found[carried:])
            relations.check_size(carry.nnz + (entries := entries + ys[-1].nnz))
        shapes = _jaxpr.shapes_of(self._equation.outvars)
        stacked: Any = relations.stack(ys[:: order.step], [y.shape[0] for y in ys])
        places = relations.interleaved(list(map(math.prod, shapes[count:])), loop.length)
        whole: Any = relations.stack([carry, stacked[places.argsort()]], [carried, len(places)])
        bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        pieces, last = [whole[start:stop] for start, stop in bounds], self._history.item(0)
        return [
            Value(shape, x if x.nnz else None, last.item(i) if i in self._counters else None)
            for i, (shape, x) in enumerate(zip(shapes, pieces, strict=True))
        ]

    def _joined(self, values: Sequence[Value]) -> Relation:
        sizes = [x.size for x in values]
        found = relations.stack([x.depends for x in values], sizes)
        return relations.of_pairs(-1, -1, (sum(sizes), self._width)) if found is None else found
