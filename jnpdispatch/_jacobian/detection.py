"""The pattern of a traced derivative, kept for programs that come again.

A function may close over data that changes, so the key is the program and not the function. Its
constants are no part of the key, but those that detection read must still be the same.
"""

import collections
import hashlib
import numbers
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch._jaxpr import is_function, is_program, within
from jnpdispatch.containers.sparse.kernels import forms
from jnpdispatch.containers.sparse.pattern import Pattern

from . import relations
from .interpreter import Interpreter
from .values import Value

_MOST_KEPT = 32
_MOST_ENTRIES = 2**25  # in all but the last pattern


class Found(NamedTuple):
    pattern: Pattern
    is_in_doubt: bool  # it rests on a constant that the compiled program may round otherwise
    digests: dict[int, bytes]  # of the constants that were read, by their place


_kept: collections.OrderedDict[Hashable, Found] = collections.OrderedDict()
_lock = threading.Lock()


class _Outline:
    """A program as a key, and its constants in order."""

    def __init__(self, program: Any) -> None:
        self.constants: list[Any] = []
        # By the id of a constant, or of an equation that holds constants.
        self.places = collections.defaultdict[int, list[int]](list)
        self.key = self._of(program)

    def _constant(self, x: Any) -> bool:
        self.places[id(x)].append(len(self.constants))
        self.constants.append(x)
        return isinstance(x, jax.core.Tracer)

    def _of(self, x: Any) -> Hashable:
        if is_program(x):
            return self._of_program(getattr(x, "jaxpr", x), getattr(x, "consts", ()))
        if isinstance(x, tuple | list):
            return tuple(map(self._of, x))
        if isinstance(x, forms.Matrix):  # a key must not keep a pattern alive
            return x.pattern.digest
        if isinstance(x, forms.Pair):
            return tuple(pattern.digest for pattern in x.patterns)
        if is_function(x):  # these are new in each trace, and detection runs none of them
            return None
        if isinstance(x, numpy.ndarray | jax.Array):
            return x.shape, x.dtype, self._constant(x)
        is_itself = isinstance(x, Hashable) and not isinstance(x, numbers.Number)
        return x if is_itself else repr(x)  # NaN is not equal to itself

    def _of_program(self, jaxpr: Any, consts: Any) -> Hashable:
        names: dict[Any, int] = {}

        def name(x: Any) -> Hashable:
            if isinstance(x, jax.extend.core.Literal):
                return x.aval, self._constant(x.val)
            return names[x] if x in names else (names.setdefault(x, len(names)), x.aval)

        parts: list[Hashable] = [
            *map(self._constant, consts),
            *map(name, jaxpr.constvars),
            *map(name, jaxpr.invars),
        ]
        for equation in jaxpr.eqns:
            first = len(self.constants)
            parts += equation.primitive, self._of(sorted(equation.params.items()))
            self.places[id(equation)] += range(first, len(self.constants))
            parts += map(name, (*equation.invars, *equation.outvars))
        return *parts, *map(name, jaxpr.outvars)

    def digest(self, place: int) -> bytes:
        x = self.constants[place]
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return hashlib.sha256(numpy.asarray(x).tobytes()).digest()


def _detect(who: str, program: Any, outline: _Outline, is_reverse: bool) -> Found:
    for equation in reversed(list(within(*program.eqns))):
        if any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars):
            raise extend.DispatchError(
                f"{who}: cannot follow a jax.Ref, which the primitive {equation.primitive.name} "
                "takes. Use x.at[...], or pass pattern=."
            )
    read: set[int] = set()
    *others, tangent = program.in_avals
    operands = [Value(x.shape) for x in others]
    operands.append(Value(tangent.shape, relations.identity(tangent.size)))

    def follow(nudge: int) -> tuple[relations.Relation | None, bool]:
        interpreter = Interpreter(lambda x: read.update(outline.places[id(x)]), nudge)
        try:
            (result,) = interpreter.run(program, *operands)
        except relations.TooLarge:
            unknown = ", ".join(dict.fromkeys(interpreter.treated_as_dense))
            raise extend.DispatchError(
                f"{who}: at the primitive {interpreter.primitive}, the pattern passes "
                f"{relations.MOST_ENTRIES:,} entries."
                + (f" These were treated as dense: {unknown}." if unknown else "")
                + " If the Jacobian is sparse, pass pattern=. If not, use jax.jvp or jax.jacfwd."
            ) from None
        return result.depends, interpreter.is_in_doubt

    found, is_in_doubt = follow(0)
    if found is None:
        found = relations.of_pairs(-1, -1, (program.out_avals[0].size, tangent.size))
    for nudge in (-1, 1) if is_in_doubt else ():
        if (more := follow(nudge)[0]) is not None:
            found = found + more
    found = found.T.tocsr() if is_reverse else found
    found.sort_indices()
    pattern = Pattern.of_rows(found.indptr, found.indices, tuple(map(int, found.shape))).interned
    return Found(pattern, is_in_doubt, {place: outline.digest(place) for place in read})


def pattern_of(who: str, program: Any, is_reverse: bool) -> Found:
    """Of a program with one flat result, in its last argument, which is a flat (co)tangent."""
    outline = _Outline(program)
    key = is_reverse, outline.key
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        found = _kept.get(key)
        if found is None or any(outline.digest(i) != d for i, d in found.digests.items()):
            found = _detect(who, program, outline, is_reverse)
    with _lock:
        _kept[key] = found
        _kept.move_to_end(key)
        while len(_kept) > _MOST_KEPT or (
            sum(x.pattern.nnz for x in _kept.values()) - found.pattern.nnz > _MOST_ENTRIES
        ):
            _kept.popitem(last=False)
    return found
