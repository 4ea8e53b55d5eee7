"""Dense arrays that wait to be computed, since a container may need only a little of them.

``jnp.where(A > 0, A, 0)`` broadcasts its zero to the shape of ``A``, and ``jnp.eye(n)`` compares
two ``iota``s of that shape. So a step waits if its result is a constant, or larger than what it is
made from. What then meets a container is read in the cheapest way that serves:

    a column, broadcast         ``compact``       the column
    an index, or a threshold    ``known``         a NumPy array, even under ``jit``
    a mask, or ``1 + A``        ``sampling.py``   its elements at a sparse array's entries
    ``jnp.eye(n)``              ``sampling.py``   a sparse array

Anything else is ``force``d: it runs as it was written.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
from jax import lax

from .. import extend
from ..extend import namespace as np
from . import primitives
from .densify import densified
from .step import Step, on_host

Shape = tuple[int, ...]

MOST_STEPS = 100  # in one expression, so that reading it needs neither a memo nor a deep stack
MOVES = ("transpose", "reshape", "squeeze", "rev", "slice")  # of one number, they give that number


class Pending:
    """The one result of a step that has not run.

    Any container that it is made from has its shape, and reaches it by elementwise steps.

    Attributes:
      core: the smallest shape that it is a broadcast of.
      held: the size of the largest dense array that it is made from.
      has_match: whether it comes from ``i[:, None] == j[None, :]``, and so may be sparse.
      steps: how many it takes, counting a shared one each time.
    """

    def __init__(self, step: Step, operands: Sequence[Any]) -> None:
        self.step, self.operands = step, list(operands)
        (aval,) = step.avals
        self.shape: Shape = tuple(aval.shape)
        self.dtype, self.weak_type = aval.dtype, aval.weak_type
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.is_constant: bool = all(map(is_constant, operands))
        self.has_container: bool = any(map(has_container, operands))
        self.held: int = max(map(held, operands), default=0)
        self.steps: int = 1 + sum(x.steps for x in operands if isinstance(x, Pending))
        self.core = self._core()
        self.is_match = step.name == "eq" and self.is_constant and _are_crossed(*operands)
        self.has_match: bool = self.is_match or any(map(has_match, operands))
        self._trace, self._value = jax.extend.core.get_opaque_trace_state(), None

    def _core(self) -> Shape:
        step, cores = self.step, list(map(_core_of, self.operands))
        if step.name == "iota":
            lengths = {step.params["dimension"]: self.shape[step.params["dimension"]]}
        elif step.name == "broadcast_in_dim":
            lengths = dict(zip(step.params["broadcast_dimensions"], cores[0], strict=True))
        elif primitives.is_elementwise(step):
            return jnp.broadcast_shapes(*cores)
        elif step.name in MOVES and math.prod(cores[0]) == 1:
            lengths = {}
        else:
            return self.shape
        return tuple(lengths.get(axis, 1) for axis in range(self.ndim))

    def force(self) -> Any:
        """Its value. One that is a tracer is not kept where it could outlive its trace."""
        is_at_home = self._trace == jax.extend.core.get_opaque_trace_state()
        if is_at_home and self._value is not None:
            return self._value
        (value,) = densified(self.step, self.step.apply(self.operands, may_wait=False))
        if is_at_home and not (self.is_constant and isinstance(value, jax.core.Tracer)):
            self._value = value
        return value


def _are_crossed(a: Any, b: Any) -> bool:
    """Whether each varies along one axis, and not the same one."""
    axes = [[axis for axis, n in enumerate(_core_of(x)) if n > 1] for x in (a, b)]
    return len(axes[0]) == len(axes[1]) == 1 and axes[0] != axes[1]


def shape_of(x: Any) -> Shape:
    if hasattr(x, "shape"):
        return tuple(x.shape)
    return tuple(np.shape(x)) if extend.is_container(x) else ()


def _core_of(x: Any) -> Shape:
    return x.core if isinstance(x, Pending) else shape_of(x)


def held(x: Any) -> int:
    if isinstance(x, Pending):
        return x.held
    return 0 if extend.is_container(x) else math.prod(shape_of(x))


def has_container(x: Any) -> bool:
    return x.has_container if isinstance(x, Pending) else extend.is_container(x)


def has_match(x: Any) -> bool:
    return isinstance(x, Pending) and x.has_match


def is_constant(x: Any) -> bool:
    """Whether it is on the host, or may be an index or a mask. Other data stays on its device."""
    if isinstance(x, Pending):
        return x.is_constant
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return bool(jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool)
    return isinstance(x, numpy.ndarray | numpy.generic | int | float | complex)


def is_uniform(x: Any) -> bool:
    """Whether it is one known number throughout."""
    return is_constant(x) and math.prod(_core_of(x)) == 1


def is_zero(x: Any) -> bool:
    return is_uniform(x) and not known(x).any()


def force(x: Any) -> Any:
    return x.force() if isinstance(x, Pending) else x


def dense(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Plain arrays. The policy has its say before any is allocated."""
    operands = densified(step, operands, ignored=Pending)
    return list(map(force, operands))


def compact(x: Any) -> Any:
    """An array of the shape ``x.core``."""
    if not isinstance(x, Pending) or x.core == x.shape:
        return force(x)
    if x.step.name == "iota":
        return lax.broadcasted_iota(x.dtype, x.core, x.step.params["dimension"])
    if x.step.name == "broadcast_in_dim":
        axes = x.step.params["broadcast_dimensions"]
        return lax.broadcast_in_dim(compact(*x.operands), x.core, axes)
    if x.step.name in MOVES:
        return jnp.reshape(compact(*x.operands), x.core)
    return primitives.on_elements(x.step, list(map(compact, x.operands)))


def known(x: Any) -> numpy.ndarray[Any, Any]:
    """The compact form of a constant, on the host."""
    with on_host():
        return numpy.asarray(compact(x))
