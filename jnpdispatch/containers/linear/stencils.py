"""How far an expression of convolutions, differences and diagonals reaches on its grids.

Columns that are further apart than that never meet in a row, so one product can read them all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from numpy.typing import NDArray

from . import parts
from .convolution import Convolving
from .differences import Difference, PaddedDifference
from .parts import Grid, Part
from .reflection import Reflected

Grids = tuple[Grid, ...]  # of a vector's blocks, end to end
_ALGEBRA = parts.Scaled, parts.Conjugated, parts.RealPart, parts.Sum, parts.Product


class Stencil(NamedTuple):
    """Along each axis, the result at ``i`` reads the operand from ``i + low`` to ``i + high``."""

    outputs: Grids
    inputs: Grids
    low: NDArray[numpy.integer]
    high: NDArray[numpy.integer]

    def transposed(self) -> Stencil:
        return Stencil(self.inputs, self.outputs, -self.high, -self.low)


class Colouring(NamedTuple):
    """For each grid, a vector for each axis. An element's colour is the sum of its items."""

    by_axis: list[list[NDArray[numpy.int32]]]
    colours: int


def _is_pointwise(part: Part) -> bool:
    """Whether it suits any grid, since it moves nothing."""
    if isinstance(part, _ALGEBRA):
        return all(map(_is_pointwise, part.children()))
    return isinstance(part, parts.Identity | parts.Pointwise)


def _of_one_step(part: Part) -> Stencil | None:
    match part:
        case PaddedDifference():
            along = (numpy.arange(len(part.grid)) == part.axis).astype(int)
            low = -part.margins[0] * along
            found = Stencil((part.results,), (part.grid,), low, low + along)
            return found.transposed() if part.is_transposed else found
        case Difference():
            return _of_one_step(part.as_convolution())
        case Convolving(channels=(rows, columns)):
            high = numpy.array(part.starts)
            low = high + 1 - part.kernel_shape
            return Stencil((part.outputs,) * rows, (part.inputs,) * columns, low, high)
        case Reflected():  # a mirror image is no further away than the element that it stands for
            rows, columns = part.valid.channels
            reach = numpy.array(part.valid.kernel_shape) // 2
            found = Stencil((part.grid,) * rows, (part.grid,) * columns, -reach, reach)
            return found.transposed() if part.is_transposed else found
    return None


def _stencil(part: Part) -> Stencil | None:
    if not isinstance(part, (*_ALGEBRA, parts.Stack)):
        return _of_one_step(part)
    moving = [child for child in part.children() if not _is_pointwise(child)]
    inner = [found for child in moving if (found := _stencil(child))]
    if not inner or len(inner) < len(moving) or len({len(x.low) for x in inner}) > 1:
        return None
    if isinstance(part, parts.Product):
        return _in_turn(inner)
    if len(moving) < len(part.children()):
        shared = inner[0].outputs if getattr(part, "axis", 0) else inner[0].inputs
        still, rest = Stencil(shared, shared, 0 * inner[0].low, 0 * inner[0].low), iter(inner)
        inner = [still if _is_pointwise(child) else next(rest) for child in part.children()]
    return _side_by_side(inner, part.axis if isinstance(part, parts.Stack) else None)


def _in_turn(factors: Sequence[Stencil]) -> Stencil | None:
    if any(left.inputs != right.outputs for left, right in itertools.pairwise(factors)):
        return None
    low, high = (numpy.sum(ends, 0) for ends in zip(*(x[2:] for x in factors), strict=True))
    return Stencil(factors[0].outputs, factors[-1].inputs, low, high)


def _side_by_side(pieces: Sequence[Stencil], axis: int | None) -> Stencil | None:
    """A stack along an axis, or with None a sum."""
    outputs, inputs, lows, highs = zip(*pieces, strict=True)
    if (axis != 0 and len(set(outputs)) > 1) or (axis != 1 and len(set(inputs)) > 1):
        return None
    return Stencil(
        sum(outputs, ()) if axis == 0 else outputs[0],
        sum(inputs, ()) if axis == 1 else inputs[0],
        numpy.min(lows, 0),
        numpy.max(highs, 0),
    )


def _wraps_evenly(part: Part) -> bool:
    """Whether distances round the ends are the same in every step, or nothing wraps."""
    steps = [found for x in part.within() if (found := _of_one_step(x))]
    grids = {grid for step in steps for grid in step.inputs + step.outputs}
    wraps = any(isinstance(x, Convolving | Difference) and x.wraps for x in part.within())
    return len(grids) == 1 or not wraps


def row_length(part: Part) -> tuple[int, int] | None:
    """The most entries in a row of a stencil, and along how many axes they lie."""
    if (found := _stencil(part)) is None:
        return None
    box = found.high - found.low + 1
    return len(found.inputs) * int(box.prod()), int((box > 1).sum())


def _along(length: int, period: int) -> NDArray[numpy.int32]:
    """Colours that repeat with a period. Those left over, which might wrap, get their own."""
    places = numpy.arange(length, dtype="int32")
    whole = length - length % period
    return numpy.where(places < whole, places % period, places - whole + min(period, whole))


def colouring(part: Part) -> Colouring | None:
    """Colours for the columns, such that no row meets its own column's colour in another."""
    found = _stencil(part) if all(part.shape) else None
    if found is None or found.outputs != found.inputs or not _wraps_evenly(part):
        return None
    periods = numpy.maximum(abs(found.low), abs(found.high)) + 1
    by_axis, count = [], 0
    for grid in found.inputs:
        vectors, step = [], 1
        for length, period in zip(grid, periods.tolist(), strict=True):
            colours = _along(length, period)
            vectors.append(colours * step)
            step *= int(colours.max(initial=0)) + 1
        vectors[0] += count
        by_axis.append(vectors)
        count += step
    return Colouring(by_axis, count)


def all_different(length: int) -> Colouring:
    return Colouring([[numpy.arange(length, dtype="int32")]], length)


def flat_colours(by_axis: Sequence[Sequence[jax.Array]]) -> jax.Array:
    grids = [functools.reduce(jnp.add.outer, vectors).ravel() for vectors in by_axis]
    return jnp.concatenate(grids)
