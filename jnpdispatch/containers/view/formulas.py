"""What a lazy constant reads, and where an indicator formula is nonzero.

``eye`` and ``tri`` depend only on ``i - j``, so that difference is their source axis. It is never
larger than the shape's lengths, whereas a flat index into ``eye(10**6)`` would overflow int32.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .index_map import IndexMap
from .mapped import position


class Formula(NamedTuple):
    """``full`` is 1, ``delta`` is 1 where all positions are 0, and ``tri`` where its one is >= 0.

    ``arange`` is ``start + step * position``, in ``dtype``.
    """

    kind: str
    start: float = 0
    step: float = 0
    length: int = 0
    dtype: str = ""


def near_zero(index_map: IndexMap, slack: int = 1) -> IndexMap:
    """The map with offsets that are too far out to ever reach zero brought in, to fit int32."""
    offset = []
    for axis, start in enumerate(index_map.offset):
        low, high = index_map.reach(axis)
        offset.append(start - max(low - slack, 0) - min(high + slack, 0))
    return index_map._replace(offset=tuple(offset))


def evaluate(
    formula: Formula,
    index_map: IndexMap,
    indices: Sequence[Any],
    scale: jax.Array,
    shifts: Sequence[Any] = (),
) -> jax.Array:
    if formula.kind != "arange" and not shifts:
        index_map = near_zero(index_map)
    positions = [position(index_map, indices, axis) for axis in range(len(index_map.offset))]
    positions = list(map(jnp.add, positions, shifts)) if shifts else positions
    if formula.kind == "arange":
        return jnp.astype(_arange(formula, positions[0]), scale.dtype) * scale
    is_set = jnp.asarray(True)
    for at in positions:
        is_set &= at >= 0 if formula.kind == "tri" else at == 0
    return jnp.where(is_set, scale, jnp.zeros((), scale.dtype))


def _arange(formula: Formula, at: jax.Array) -> Any:
    _, start, step, length, dtype = formula
    if not jnp.issubdtype(dtype, jnp.inexact):
        first, stride = numpy.array([start, step]).astype(dtype)
        return first + at.astype(dtype) * stride
    if jnp.finfo(dtype).bits > 32:
        # The clip changes nothing, but stops XLA fusing the product and the sum into one rounding.
        reach = abs(step) * length
        return (start + jnp.clip(at.astype(float) * step, -reach, reach)).astype(dtype)
    # NumPy works in float64. Coarse parts that float32 adds exactly, plus small remainders, give
    # the same result to within its rounding.
    grid = 2.0 ** (
        math.frexp(max(abs(start), abs(start + step * length), abs(step * length)))[1] - 23
    )
    coarse_start, coarse_step = (math.trunc(x / grid) * grid for x in (start, step))
    at = at.astype(jnp.float32)
    fine = (start - coarse_start) + at * (step - coarse_step)
    return (lax.optimization_barrier(coarse_start + at * coarse_step) + fine).astype(dtype)


class Line(NamedTuple):
    """Positions ``starts[axis] + t * steps[axis]``, for ``t < count``. Other axes are free."""

    starts: dict[int, int]
    steps: dict[int, int]
    count: int  # type: ignore[assignment]

    def restricted(self, kept: range) -> "Line":
        starts = {
            axis: start + kept.start * self.steps[axis] for axis, start in self.starts.items()
        }
        return Line(
            starts, {axis: step * kept.step for axis, step in self.steps.items()}, len(kept)
        )

    def indices(self, axis: int) -> numpy.ndarray[Any, Any]:
        return self.starts[axis] + self.steps[axis] * numpy.arange(self.count)


def _within(start: int, step: int, length: int, count: int) -> range:
    """The ``t`` below ``count`` with ``0 <= start + t * step < length``."""
    if step < 0:
        start, step = length - 1 - start, -step
    if not step:
        return range(count if 0 <= start < length else 0)
    return range(max(-(start // step), 0), min(-((start - length) // step), count))


def ones_of_tri_row(index_map: IndexMap) -> Line:
    """Where a ``tri`` with at most one axis is one."""
    (start,) = index_map.offset
    if not index_map.shape:
        return Line({}, {}, int(start >= 0))
    (length,), ((step,),) = index_map.shape, index_map.strides
    ones = _within(start, step, max(index_map.reach()[1] + 1, 0), length)
    return Line({0: 0}, {0: 1}, length).restricted(ones)


def ones_of_delta(index_map: IndexMap) -> Line | None:
    """Where a ``delta`` is one, or None if reshaping has made that more than a line."""
    moving = index_map.moving_axes()
    empty = Line(dict.fromkeys(moving, 0), dict.fromkeys(moving, 1), 0)
    line = Line({}, {}, 1)
    equations = [
        ({k: index_map.strides[k][s] for k in moving if index_map.strides[k][s]}, constant)
        for s, constant in enumerate(index_map.offset)
    ]
    for weights, constant in sorted(equations, key=lambda equation: len(equation[0])):
        unknown = [axis for axis in weights if axis not in line.starts]
        if len(unknown) == 2 and not any(line.steps.values()):
            free = unknown.pop()
            line = Line(line.starts | {free: 0}, line.steps | {free: 1}, index_map.shape[free])
        if len(unknown) > 1:
            return None

        def known(
            line: Line, weights: dict[int, int] = weights, constant: int = constant
        ) -> tuple[int, int]:
            """The known terms, as ``p + q * t``."""
            p = constant + sum(weights.get(axis, 0) * start for axis, start in line.starts.items())
            return p, sum(weights.get(axis, 0) * step for axis, step in line.steps.items())

        p, q = known(line)
        if unknown:
            (axis,) = unknown
            weight = weights[axis]
            divisor = math.gcd(q, weight)
            if p % divisor:
                return empty
            period = abs(weight) // divisor
            line = line.restricted(
                range(-p // divisor * pow(q // divisor, -1, period) % period, line.count, period)
            )
            p, q = known(line)
            line = Line(
                line.starts | {axis: -p // weight}, line.steps | {axis: -q // weight}, line.count
            )
            line = line.restricted(
                _within(-p // weight, -q // weight, index_map.shape[axis], line.count)
            )
        else:
            line = line.restricted(_within(p, q, 1, line.count))
        if not line.count:
            return empty
    return line
