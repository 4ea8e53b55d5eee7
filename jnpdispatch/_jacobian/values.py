"""What detection knows of a variable: what it depends on and, for a constant, its value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from jnpdispatch.containers.sparse.coordinates import Indices, Shape

from .relations import Relation, union


class Constant:
    """A value that no input changes. It is computed only if a rule asks for it.

    ``is_exact`` says that no floating-point data went into it. Only then do its zeros count in an
    elementwise product: a coefficient that is zero now should not shrink a pattern that is kept.
    ``is_rounded`` says that its last bits may differ in the compiled program.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        inputs: Sequence[Constant] = (),
        is_exact: bool = True,
        is_rounded: bool = False,
    ) -> None:
        self._make: Callable[..., Any] | None = make
        self._inputs, self._value = inputs, None
        self.is_exact: bool = is_exact and all(x.is_exact for x in inputs)
        self.is_rounded = is_rounded

    def get(self) -> Any:
        pending = [self]  # an unrolled loop makes a chain too long for recursion
        while pending:
            last = pending[-1]
            if missing := [x for x in last._inputs if x._make is not None]:
                pending += missing
                continue
            if last._make is not None:
                last._value = last._make(*(x._value for x in last._inputs))
                last._make, last._inputs = None, ()
            pending.pop()
        return self._value

    def item(self, index: int | slice) -> Constant:
        return Constant(lambda whole: whole[index], [self], is_rounded=self.is_rounded)


class Value(NamedTuple):
    shape: Shape
    depends: Relation | None = None
    constant: Constant | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def known(self) -> Indices | None:
        return None if self.constant is None else numpy.asarray(self.constant.get())


def unite(a: Value, b: Value) -> Value:
    return Value(a.shape, union([a.depends, b.depends]))
