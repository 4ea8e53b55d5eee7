"""Replaying a program: each step runs as it is, waits, or follows a rule, or else densifies."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.source_info_util import SourceInfo

from .. import extend
from .._errors import origin
from .._jaxpr import PLAIN_CALLS, Equation, Program, nested, types_of, walk, within
from ..extend import namespace as np
from . import control, elementwise, nans, primitives, rules
from .pending import (
    MOST_STEPS,
    MOVES,
    Pending,
    dense,
    force,
    has_container,
    has_match,
    held,
    is_constant,
    shape_of,
)
from .sampling import as_sparse, has_sparse
from .step import Step, setting
from .tracing import trace

_LARGEST_PRODUCT = 2**26  # elements
_SPREADING = ("iota", "broadcast_in_dim", "transpose", "dot_general")
_CAN_WAIT = frozenset({"iota", "pvary", *primitives.ELEMENTWISE, *rules.PURE, *PLAIN_CALLS})
_EXACT = (
    *MOVES,
    "pvary",
    *PLAIN_CALLS,
    "broadcast_in_dim",
    "pad",
    "select_n",
    "convert_element_type",
)


def _is_simple(equation: Equation) -> bool:
    """Whether it can wait, and rounds no differently for being taken out of its ``jit``."""
    name, dtypes = equation.primitive.name, (x.dtype for x in types_of(equation.outvars))
    return name in _CAN_WAIT and (
        name in _EXACT or not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
    )


def replay(
    program: Program, operands: Sequence[Any], caller: Step | SourceInfo, exact: nans.Sites
) -> list[Any]:
    """``exact`` has the steps that must give NaN at unstored zeros, as a dense array would."""

    def step(equation: Equation, given: list[Any]) -> list[Any]:
        return _Replayed(equation, program, caller, nans.inside(exact, equation)).apply(given)

    return walk(program, operands, step)


class _Replayed(Step):
    def __init__(
        self, equation: Equation, program: Program, caller: Step | SourceInfo, exact: nans.Sites
    ) -> None:
        super().__init__(equation, program, caller)
        self._exact = exact

    def call(self, program: Program, *operands: Any) -> list[Any]:
        return replay(program, operands, self, self._exact)

    def lifted(self, f: Callable[..., Any], *args: Any) -> Any:
        program, operands, rebuild = trace(f, *args)
        exact = nans.EVERYWHERE if self._exact else nans.looked_for(program)
        return rebuild(replay(program, operands, self, exact))

    def apply(self, operands: Sequence[Any], may_wait: bool = True) -> list[Any]:
        if self.name == "pvary" and all(
            isinstance(x, Pending) or has_container(x) or is_constant(x) for x in operands
        ):
            return list(operands)  # bind marks them, if it comes to that
        if self._exact and nans.may_be_lost(self, operands):
            return self.bind(*dense(self, operands))
        if any(map(extend.is_container, operands)):
            with setting(origin, self):
                results = self._by_rule(operands, may_wait)
        elif may_wait and self._waits(operands):
            results = [Pending(self, operands)]
        elif self._is_worth_entering(operands):
            results = control.rebuilt(self, nested(self.equation, operands))
        else:
            results = NotImplemented
        return self.bind(*dense(self, operands)) if results is NotImplemented else results

    def _size(self) -> int:
        return max((math.prod(getattr(x, "shape", ())) for x in self.avals), default=0)

    def _waits(self, operands: Sequence[Any]) -> bool:
        """For plain and waiting operands."""
        steps = sum(x.steps for x in operands if isinstance(x, Pending))
        if len(self.avals) != 1 or steps >= MOST_STEPS or not self.is_understood:
            return False
        is_known = all(map(is_constant, operands))
        if primitives.is_elementwise(self):
            return is_known or elementwise.may_wait(self, operands)
        if any(map(has_container, operands)):
            return False
        if self.name not in _SPREADING:
            return self.name in rules.PURE and (is_known or any(map(has_match, operands)))
        if self.name == "dot_general":  # read element by element, it is slower unless very sparse
            (inner, _), (batch, _) = self.params["dimension_numbers"]
            is_matrix = [len(shape_of(x)) for x in operands] == [2, 2] and len(inner) == 1
            too_large = self._size() > _LARGEST_PRODUCT
            return is_matrix and not len(batch) and too_large
        return is_known or max(map(held, operands)) < self._size()

    def _is_worth_entering(self, operands: Sequence[Any]) -> bool:
        """Whether the program of a call with no container may give a result that waits."""
        if self.name not in PLAIN_CALLS:
            return False
        if any(map(has_container, operands)):
            return True
        if not (all(map(is_constant, operands)) or max(map(held, operands)) < self._size()):
            return False
        shardings = *self.params.get("in_shardings", ()), *self.params.get("out_shardings", ())
        inner = list(itertools.islice(within(self.equation), MOST_STEPS))
        return (
            len(inner) < MOST_STEPS
            and all(map(_is_simple, inner))
            and not any(isinstance(x, jax.sharding.Sharding) for x in shardings)
        )

    def _by_rule(self, operands: Sequence[Any], may_wait: bool) -> Any:
        if inner := nested(self.equation, operands):
            return control.rebuilt(self, inner)
        is_elementwise = primitives.is_elementwise(self)
        if not (is_elementwise or self.name in rules.RULES):
            return NotImplemented
        if not self._size():  # functions refuse some empty arrays that primitives take
            return [jnp.zeros(x.shape, x.dtype) for x in self.avals]
        if any(0 in shape_of(x) for x in operands if extend.is_container(x)):
            return self.apply(
                [x if 0 not in shape_of(x) else np.to_dense(force(x)) for x in operands]
            )
        operands = rules.on_one_grid(self, operands)
        if is_elementwise:
            found = elementwise.elementwise(self, operands, is_urgent=not may_wait)
        else:
            given = list(map(as_sparse, operands)) if has_sparse(operands) else operands
            found = self.follow(rules.RULES[self.name], given)
        if found is NotImplemented:
            return found
        return list(map(self._as_promised, found if type(found) is list else [found], self.avals))

    def _as_promised(self, x: Any, aval: Any) -> Any:
        """Functions widen some dtypes, and a small operand may have left an axis short."""
        if isinstance(x, Pending) or (is_constant(x) and not isinstance(x, jax.Array)):
            return x
        if np.result_type(x) != aval.dtype:
            x = np.astype(x, aval.dtype)
        return x if shape_of(x) == aval.shape else np.broadcast_to(x, aval.shape)
